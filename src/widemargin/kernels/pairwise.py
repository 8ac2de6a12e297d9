"""Evaluation of a kernel's expression with NumPy and SciPy, as a dense matrix."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from widemargin.kernels.expressions import Expression, Metric, MetricType, Number, Operation
from widemargin.kernels.inputs import (
    check_finite_values,
    compute_squared_norms,
    select_sparse_columns,
)
from widemargin.runtime.arrays import FeatureMatrix, Matrix, Vector, to_dense

# A distance below this fraction of its rows' norms has lost too many digits to cancellation, and is
# recomputed from differences. The other distances keep about eleven digits in float64.
CANCELLATION_THRESHOLD = 2.0**-14
MAX_TEMPORARY_VALUES = 2**20


def compute_block(expression: Expression, X: Any, Z: Any) -> Matrix:
    """Return the value of `expression` between every row of `X` and every row of `Z`."""
    metric_values = {}
    with np.errstate(all="ignore"):
        for metric in expression.find_metrics():
            left = metric.transform_rows(X)
            right = left if Z is X else metric.transform_rows(Z)
            metric_values[metric] = _compute_metric(metric.metric_type, left, right)
    return evaluate_expression(expression, metric_values)


def compute_diagonal(expression: Expression, X: Any) -> Vector:
    """Return the value of `expression` between each row of `X` and itself."""
    metrics = expression.find_metrics()
    squared_norms = {metric: compute_squared_norms(metric.transform_rows(X)) for metric in metrics}
    return compute_diagonal_from_norms(expression, squared_norms)


def compute_diagonal_from_norms(
    expression: Expression, squared_norms: Mapping[Metric, Vector]
) -> Vector:
    """Like `compute_diagonal`, given the squared norms of each metric's transformed rows."""
    metric_values = {
        metric: norms
        if metric.metric_type == MetricType.DOT
        else np.full_like(norms, metric.metric_type == MetricType.DICE)
        for metric, norms in squared_norms.items()
    }
    return evaluate_expression(expression, metric_values)


def evaluate_expression(expression: Expression, node_values: Mapping[Any, Any]) -> Any:
    """Evaluate `expression`, given arrays for its metrics or for larger subexpressions."""
    with np.errstate(all="ignore"):
        return check_finite_values(_evaluate_node(expression, node_values))


def _evaluate_node(node: Expression, node_values: Mapping[Any, Any]) -> Any:
    # A recursive closure would be a reference cycle, and keep the arrays until garbage collection.
    if isinstance(node, Number):
        return node.value
    if isinstance(node, Operation) and node not in node_values:
        operands = (_evaluate_node(operand, node_values) for operand in node.operands)
        return getattr(np, node.function)(*operands)
    return node_values[node]


def _compute_metric(metric_type: MetricType, X: FeatureMatrix, Z: FeatureMatrix) -> Matrix:
    if X.shape[1] != Z.shape[1]:
        raise ValueError(
            f"A kernel compares rows of one length, but got {X.shape[1]} and {Z.shape[1]} columns."
        )
    if sp.issparse(X) or sp.issparse(Z):
        X, Z = sp.csr_array(X), sp.csr_array(Z)
        used_columns = np.union1d(X.indices, Z.indices)
        X, Z = select_sparse_columns(X, used_columns), select_sparse_columns(Z, used_columns)
    if metric_type == MetricType.DOT:
        return to_dense(X @ Z.T)
    if metric_type == MetricType.SQUARED_DISTANCE:
        return _compute_squared_distances(X, Z)
    if metric_type == MetricType.DICE:
        norm_sums = compute_squared_norms(X)[:, None] + compute_squared_norms(Z)
        return np.where(norm_sums > 0, 2 * to_dense(X @ Z.T) / norm_sums, 1.0)
    return _compute_additive_distances(metric_type, X, Z)


def _compute_squared_distances(X: FeatureMatrix, Z: FeatureMatrix) -> Matrix:
    """Expand |x - z|^2 about the column medians, and recompute the distances that cancel."""
    left, right = X, Z
    if not sp.issparse(X) and len(Z):
        center = np.quantile(Z[:: len(Z) // 31 + 1], 0.5, axis=0, method="higher")
        left, right = X - center, Z - center
    norm_sums = compute_squared_norms(left)[:, None] + compute_squared_norms(right)
    distances = norm_sums - 2 * to_dense(left @ right.T)
    rows, columns = (distances < CANCELLATION_THRESHOLD * norm_sums).nonzero()
    max_row_nnz = np.diff(X.indptr).max(initial=1) if sp.issparse(X) else X.shape[1]
    batch_size = MAX_TEMPORARY_VALUES // max_row_nnz + 1
    for start in range(0, len(rows), batch_size):
        i, j = rows[start : start + batch_size], columns[start : start + batch_size]
        distances[i, j] = compute_squared_norms(X[i] - Z[j])
    return distances


def _compute_additive_distances(
    metric_type: MetricType, X: FeatureMatrix, Z: FeatureMatrix
) -> Matrix:
    """Sum the Manhattan or chi-squared terms over batches of columns."""
    if sp.issparse(X):
        X, Z = X.tocsc(), Z.tocsc()
    distances = np.zeros((X.shape[0], Z.shape[0]))
    batch_size = MAX_TEMPORARY_VALUES // max(distances.size, 1) + 1
    for start in range(0, X.shape[1], batch_size):
        x = to_dense(X[:, start : start + batch_size]).T[:, :, None]
        z = to_dense(Z[:, start : start + batch_size]).T[:, None, :]
        terms = abs(x - z)
        if metric_type == MetricType.CHI_SQUARED:
            terms *= terms / (x + z + np.finfo(np.float64).smallest_normal)
        distances += terms.sum(axis=0)
    return distances
