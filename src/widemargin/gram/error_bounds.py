"""Bounds on the rounding error of a kernel expression, by interval arithmetic over its tree."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from widemargin.kernels.expressions import Expression, MetricType, Number, Operation
from widemargin.kernels.pairwise import CANCELLATION_THRESHOLD
from widemargin.runtime.arrays import Precision, Vector

FUNCTION_ULPS = 8  # for one bytecode instruction, including its constants


class ErrorBound(NamedTuple):
    """For each row: a value v in [low, high] has an error of at most `absolute + relative |v|`."""

    low: Any
    high: Any
    absolute: Any = 0.0
    relative: float = 0.0

    @property
    def size(self) -> Any:
        """The largest magnitude in the interval."""
        return np.maximum(abs(self.low), abs(self.high))

    @property
    def error(self) -> Any:
        return self.absolute + self.relative * self.size


def compute_metric_bound(
    metric_type: MetricType,
    left: Vector,
    right: Vector,
    term_count: int,
    precision: Precision,
    recomputes_distances: bool,
) -> ErrorBound:
    """Bound a metric, a sum of `term_count` terms, between each left row and any right row.

    `left` and `right` hold the rows' L1 norms for the Manhattan and chi-squared metrics, and
    otherwise their squared norms. `recomputes_distances` is as in `ComposedKernel`.
    """
    limits = np.finfo(precision)
    max_right = right.max(initial=0)
    sum_error = term_count * float(limits.eps) / 2
    underflow = term_count * float(limits.tiny)
    max_dot = np.sqrt(left) * np.sqrt(max_right)
    if metric_type == MetricType.DOT:
        absolute = np.where(np.maximum(left, max_right) < limits.max, sum_error * max_dot, np.inf)
        absolute = absolute + underflow * (1 + np.sqrt(left) + np.sqrt(max_right))
        return ErrorBound(-max_dot, max_dot, absolute)
    if max(left.max(initial=0), max_right) > limits.max / 8:
        return ErrorBound(0.0, np.inf, np.inf)
    if metric_type == MetricType.DICE:
        min_norm = np.where(left > 0, left, right[right > 0].min(initial=1))
        return ErrorBound(-1.0, 1.0, 4 * sum_error + underflow / min_norm)
    high = left + max_right + 2 * max_dot * (metric_type == MetricType.SQUARED_DISTANCE)
    if recomputes_distances:
        return ErrorBound(0.0, high, underflow, 4 * sum_error / CANCELLATION_THRESHOLD)
    # At distance d from x, the terms' magnitudes sum to at most 8 norm(x) + 2 d.
    return ErrorBound(0.0, high, 8 * sum_error * left + underflow, 2 * sum_error)


def compute_expression_bound(
    expression: Expression, metric_bounds: Mapping[Expression, ErrorBound], precision: Precision
) -> ErrorBound:
    """Propagate the metrics' bounds. The error is not finite where an operation could fail."""
    limits = np.finfo(precision)
    unit = FUNCTION_ULPS * float(limits.eps) / 2
    bounds = dict(metric_bounds)

    def bound_node(node: Expression) -> ErrorBound:
        if isinstance(node, Number):
            return ErrorBound(np.float64(node.value), np.float64(node.value))
        if node not in bounds:
            assert isinstance(node, Operation)
            operands = map(bound_node, node.operands)
            low, high, absolute, relative = _bound_operation(node.function, *operands)
            if node.function == "exp":  # whose result is clamped at sqrt(tiny)
                absolute = absolute + 2 * float(limits.tiny) ** 0.5
            elif node.function in ("tanh", "log"):
                absolute = absolute + unit
            absolute = np.where(ErrorBound(low, high).size < limits.max / 8, absolute, np.inf)
            bounds[node] = ErrorBound(low, high, absolute, relative + unit)
        return bounds[node]

    with np.errstate(all="ignore"):
        return bound_node(expression)


def _bound_operation(
    function: str,
    a: ErrorBound,
    b: ErrorBound = ErrorBound(0.0, 0.0),  # noqa: B008
) -> ErrorBound:
    match function:
        case "add":
            return ErrorBound(a.low + b.low, a.high + b.high, a.error + b.error)
        case "multiply":
            return _bound_product(a, b)
        case "divide":
            min_divisor = np.maximum(np.maximum(b.low, -b.high) - b.error, 0)
            return _bound_product(a, ErrorBound(1 / b.high, 1 / b.low, b.error / min_divisor**2))
        case "minimum" | "maximum":
            ufunc = getattr(np, function)
            return ErrorBound(
                ufunc(a.low, b.low), ufunc(a.high, b.high), np.maximum(a.error, b.error)
            )
        case "abs":
            return ErrorBound(
                np.maximum(np.maximum(a.low, -a.high), 0), a.size, a.absolute, a.relative
            )
        case "pow":
            power = b.low
            base = a if power % 2 else _bound_operation("abs", a)
            slope = power * (a.size + a.error) ** max(power - 1, 0)
            return ErrorBound(base.low**power, base.high**power, slope * a.error)
        case "exp":  # below zero, the relative error's factor |v| exp(v) is less than 1
            error = a.absolute + a.relative * np.maximum(a.high, 1)
            absolute = np.exp(np.maximum(a.high, 0)) * np.expm1(error)
            return ErrorBound(np.exp(a.low), np.exp(a.high), absolute)
        case "tanh":
            return ErrorBound(np.tanh(a.low), np.tanh(a.high), a.error)
        case "sqrt":
            return ErrorBound(np.sqrt(a.low), np.sqrt(a.high), np.sqrt(a.absolute), a.relative)
    assert function == "log"
    return ErrorBound(np.log(a.low), np.log(a.high), a.error / np.maximum(a.low - a.error, 0))


def _bound_product(a: ErrorBound, b: ErrorBound) -> ErrorBound:
    corners = [x * y for x in a[:2] for y in b[:2]]
    low, high = reduce(np.minimum, corners), reduce(np.maximum, corners)
    absolute = a.absolute * (b.size + b.error) + b.absolute * a.size * (1 + a.relative)
    return ErrorBound(low, high, absolute, a.relative + b.relative + a.relative * b.relative)
