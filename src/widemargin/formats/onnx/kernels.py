"""A model's raw scores and its kernel's formula, in ONNX's operators."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from widemargin.estimators.decision_model import DecisionModel
from widemargin.formats.files import FormatError
from widemargin.formats.onnx.graph import DOUBLE, Graph, Tensor
from widemargin.kernels import Kernel, Linear
from widemargin.kernels.expressions import Expression, Metric, MetricType, Number, Operation
from widemargin.kernels.inputs import ColumnSelector, normalize_rows
from widemargin.kernels.learned import Projection, Warp
from widemargin.runtime.arrays import Matrix, to_dense

OPERATORS = {"add": "Add", "multiply": "Mul", "divide": "Div", "minimum": "Min", "maximum": "Max"}
MIN_DIVISOR = float(np.finfo(np.float64).smallest_normal)  # so that 0 / 0 is zero


def build_scores(model: DecisionModel, X: Tensor) -> Tensor:
    """Return the raw scores, `[row, function]`."""
    if model.weights is not None:
        X.graph.check_capacity(8 * model.weights.shape[0] * model.weights.shape[1])
        return X @ to_dense(model.weights).T + model.intercepts
    if not (
        model.is_precomputed or (isinstance(model.kernel, Kernel) and model.kernel.takes_tables)
    ):
        raise FormatError(
            f"ONNX can express a kernel that is a formula on rows of numbers, and {model.kernel!r} "
            "is not one. Build it from widemargin.kernels, or use kernel='precomputed'."
        )
    group_sums = [
        _build_kernel_sums(
            model.kernel, X, model.vectors[start:stop], model.dual_coef[:, start:stop]
        )
        for start, stop in pairwise(model.layout.group_offsets)
    ]
    sums = X.graph.add_node("Concat", *group_sums, axis=1)  # [row, (group, row of dual_coef)]
    if model.layout.is_grouped:
        i, j = np.triu_indices(len(model.classes), 1)
        stride = len(model.dual_coef)
        sums = sums.take(i * stride + j - 1) + sums.take(j * stride + i)
    if model.is_svdd:
        sums = sums - _build_diagonal(model.kernel, X, model.vectors.shape[1])
    return sums + model.intercepts


def _build_kernel_sums(kernel: Any, X: Tensor, vectors: Any, coef: Matrix) -> Tensor:
    """Return `kernel(X, vectors) @ coef.T`."""
    if not coef.size:  # runtimes disagree on empty products
        return X.take([0]) @ np.zeros((1, len(coef)))
    if kernel == "precomputed":
        return X.take(vectors) @ coef.T
    if type(kernel) is Linear:
        return X @ np.asarray(coef @ vectors).T
    X.graph.check_capacity(8 * vectors.shape[0] * vectors.shape[1])
    vectors = to_dense(vectors)

    def build_metric(metric: Metric, factor: float) -> Tensor:
        rows = _transform_rows(metric, X, vectors.shape[1])
        return _build_pairwise(metric.metric_type, rows, metric.transform_rows(vectors), factor)

    return _build_expression(kernel.expression(), build_metric, X.graph) @ coef.T


def _build_diagonal(kernel: Kernel, X: Tensor, feature_count: int) -> Tensor:
    """Return k(x, x), as `[row, 1]`."""

    def build_metric(metric: Metric, factor: float) -> Tensor:
        if metric.metric_type == MetricType.DOT:
            return _build_squared_norms(_transform_rows(metric, X, feature_count)) * factor
        return X.graph.add_constant(factor * (metric.metric_type == MetricType.DICE))

    return _build_expression(kernel.expression(), build_metric, X.graph)


def _build_expression(
    node: Expression, build_metric: Callable[..., Tensor], graph: Graph
) -> Tensor:
    """Translate a kernel's expression tree, with `build_metric(metric, factor)` at its leaves."""
    match node:
        case Number(value):
            return graph.add_constant(value)
        # The factor goes into the vectors. A runtime would fuse it into the product, as a float32.
        case Operation("multiply", (Metric() as metric, Number(factor))):
            return build_metric(metric, factor)
        case Operation(function, operands):
            inputs = (_build_expression(operand, build_metric, graph) for operand in operands)
            return graph.add_node(OPERATORS.get(function, function.capitalize()), *inputs)
    return build_metric(node, 1.0)


def _transform_rows(metric: Metric, X: Tensor, feature_count: int) -> Tensor:
    for transform in metric.transforms:
        if isinstance(transform, ColumnSelector):
            X = X.take(np.array(transform.indices) % feature_count)
            feature_count = len(transform.indices)
        elif isinstance(transform, Projection):
            X = X @ transform.matrix
            feature_count = transform.matrix.shape[1]
        elif isinstance(transform, Warp):
            features = transform.active_features
            knots, increments = transform.knots[features], transform.increments[features]
            offsets = X.take(features).unsqueeze(2) - knots[:, :-1]
            fractions = offsets / np.where(np.diff(knots) > 0, np.diff(knots), 1)
            X = (fractions.apply("Clip", 0, 1) * increments).sum(2)
            feature_count = len(features)
        elif transform is normalize_rows:
            X = X / _build_squared_norms(X).apply("Sqrt").apply("Max", MIN_DIVISOR)
        else:
            raise FormatError(
                f"The kernel runs the Python function {transform!r} on rows, which ONNX cannot. "
                "Apply it to X yourself, or use kernel='precomputed'."
            )
    return X


def _build_pairwise(metric_type: MetricType, X: Tensor, Z: Matrix, factor: float) -> Tensor:
    """Return `factor` times the metric between each row of X and each row of Z."""
    if metric_type == MetricType.DOT:
        return X @ (factor * Z.T)
    if metric_type == MetricType.DICE:
        norm_sums = _build_squared_norms(X) + (Z**2).sum(axis=1)
        return (1 - (norm_sums - X @ (2 * Z.T)) / norm_sums.apply("Max", MIN_DIVISOR)) * factor
    if metric_type != MetricType.SQUARED_DISTANCE:
        return _build_column_scan(metric_type, X, Z) * factor
    # |x|^2 - 2 x.z + |z|^2 cancels on columns with a large offset, so both sides are centred.
    center = np.median(Z, axis=0)
    X, Z = X - center, Z - center
    augmented = X.apply("Concat", _build_squared_norms(X), X.take([0]) * 0 + 1, axis=1)
    distances = augmented @ (factor * np.vstack([-2 * Z.T, np.ones(len(Z)), (Z**2).sum(axis=1)]))
    return distances.apply("Max" if factor > 0 else "Min", 0)  # rounding may cross zero


def _build_column_scan(metric_type: MetricType, X: Tensor, Z: Matrix) -> Tensor:
    """Sum the Manhattan or chi-squared terms in a loop, whose memory is that of one column."""
    body = X.graph.create_subgraph()
    total, x, z = (body.add_input(DOUBLE) for _ in range(3))
    x = x.unsqueeze(1)
    terms = (x - z).apply("Abs")
    if metric_type == MetricType.CHI_SQUARED:
        terms = terms * (terms / (x + z).apply("Max", MIN_DIVISOR))
    # onnxruntime needs this shape, and cannot infer it after some of skl2onnx's transformers.
    body.add_output(total + terms, DOUBLE, [None, len(Z)])
    zeros = X.take([0]) @ np.zeros((1, len(Z)))
    return zeros.apply("Scan", X.apply("Transpose"), Z.T, body=body.to_proto(), num_scan_inputs=2)


def _build_squared_norms(X: Tensor) -> Tensor:
    return (X * X).sum(1, keepdims=True)
