"""Expressions that rank rows by kernel distance, without losing the digits that decide the rank.

The squared distance k(x, x) + k(z, z) - 2 k(x, z) rounds to 2 for every distant row under a narrow
Gaussian kernel, and cancels for rows with a large offset under the linear kernel.
"""

from collections.abc import Callable
from math import log
from typing import NamedTuple

import numpy as np

from widemargin.kernels.expressions import (
    DISTANCES,
    Expression,
    Metric,
    MetricType,
    Number,
    Operation,
)
from widemargin.kernels.pairwise import evaluate_expression
from widemargin.runtime.arrays import Matrix


class RankingDistance(NamedTuple):
    """An increasing function of kernel distance, and the conversion back to squared distance."""

    expression: Expression
    to_squared_distances: Callable[[Matrix], Matrix]


def build_ranking_distance(kernel: Expression) -> RankingDistance | None:
    """Return None if no expression is more accurate than the definition of kernel distance."""
    if (distance := _build_euclidean_distance(kernel)) is not None:
        return RankingDistance(distance, lambda values: values)
    metrics = kernel.find_metrics()
    if any(metric.metric_type not in DISTANCES for metric in metrics):
        return None
    # Here k(x, x) is constant, so any increasing function of k ranks the rows as k does.
    diagonal = evaluate_expression(kernel, dict.fromkeys(metrics, np.zeros(1)))
    inner = _strip_increasing_functions(kernel)
    logarithm = _build_logarithm(inner)

    def to_squared_distances(values: Matrix) -> Matrix:
        inner_values = -values if logarithm is None else np.exp(-values)
        return 2 * (diagonal - evaluate_expression(kernel, {inner: inner_values}))

    return RankingDistance(-(inner if logarithm is None else logarithm), to_squared_distances)


def _build_euclidean_distance(kernel: Expression) -> Expression | None:
    """Return the squared kernel distance, if `kernel` is a linear combination of dot products."""
    match kernel:
        case Metric(MetricType.DOT, transforms):
            return Metric(MetricType.SQUARED_DISTANCE, transforms)
        case Operation("add", (operand, Number())):
            return _build_euclidean_distance(operand)
        case Operation("multiply", (operand, Number(factor))):
            distance = _build_euclidean_distance(operand)
            return None if distance is None else distance * factor
        case Operation("add", operands):
            left, right = map(_build_euclidean_distance, operands)
            return None if left is None or right is None else left + right
    return None


def _strip_increasing_functions(kernel: Expression) -> Expression:
    """Remove the outermost operations that preserve order: exp, shifts and positive factors."""
    match kernel:
        case Operation("exp", (operand,)) | Operation("add", (operand, Number())):
            return _strip_increasing_functions(operand)
        case Operation("multiply", (operand, Number(factor))) if factor > 0:
            return _strip_increasing_functions(operand)
    return kernel


def _build_logarithm(kernel: Expression) -> Expression | None:
    """Return log(k) in a form that cannot underflow, for sums and products of exponentials."""
    match kernel:
        case Number(value) if value > 0:
            return Number(log(value))
        case Operation("exp", (operand,)):
            return operand
        case Operation("pow", (operand, Number(exponent))):
            return None if (base := _build_logarithm(operand)) is None else base * exponent
        case Operation("add" | "multiply" as function, operands):
            left, right = map(_build_logarithm, operands)
            if left is None or right is None:
                return None
            if function == "multiply":
                return left + right
            ratio = (-abs(left - right)).exp()  # log-sum-exp
            return Operation("maximum", (left, right)) + Operation("log", (1 + ratio,))
    return None
