"""The Gram matrix of any kernel expression: a tile for each metric, combined by bytecode."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from widemargin.gram.base import RaggedIndices
from widemargin.gram.elementwise import Bytecode
from widemargin.gram.error_bounds import compute_expression_bound, compute_metric_bound
from widemargin.gram.microkernels import MANHATTAN_TERM, PRODUCT_TERM, ComposedKernel
from widemargin.gram.preprocessing import (
    L1_NORM_METRICS,
    MAX_MAGNITUDE,
    Operand,
    PreprocessedRows,
    RowPreprocessor,
    prefers_sparse_layout,
    stack_rows,
)
from widemargin.gram.tiled import (
    MAX_FLOAT64_ERROR,
    SUMMATION_ULPS,
    TERM_COSTS,
    TiledGram,
    TileLayout,
)
from widemargin.kernels.expressions import DISTANCES, Expression, Metric
from widemargin.kernels.inputs import check_finite_values, count_rows
from widemargin.kernels.pairwise import compute_diagonal_from_norms
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Floats,
    Matrix,
    Precision,
    Vector,
    compute_offsets,
)
from widemargin.runtime.parallel import ThreadPool

MAX_FLOAT32_CONSTANT = 1e30  # nonzero bytecode constants must lie between this and its reciprocal


@dataclass(frozen=True)
class _KernelPlan:
    """The part of a `ComposedGram` that is reused for new rows and columns."""

    expression: Expression
    metrics: list[Metric]
    preprocessors: list[RowPreprocessor]  # one for each metric
    bytecode: Bytecode
    layout: TileLayout
    recomputes_distances: bool = False

    def preprocess(self, matrices: list[FeatureMatrix]) -> Operand:
        """Preprocess each metric's matrix, and stack the results with disjoint sparse columns."""
        operands = list(map(RowPreprocessor.transform, self.preprocessors, matrices))
        if len(operands) == 1:
            return operands[0]
        shifts = compute_offsets(np.array([len(each.center) for each in self.preprocessors]))
        parts = [
            (rows.values, rows.offsets, None if rows.columns is None else rows.columns + shift)
            for rows, shift in zip((each.rows for each in operands), shifts.tolist(), strict=False)
        ]
        norm_terms = np.concatenate([each.rows.norm_terms for each in operands])
        stacked = PreprocessedRows(*stack_rows(parts), norm_terms)
        squared_norms = np.concatenate([each.squared_norms for each in operands])
        return Operand(stacked, squared_norms, max(each.max_squared_norm for each in operands))

    def get_raw_rows(self, matrices: list[FeatureMatrix], centered: Operand) -> PreprocessedRows:
        """Return the uncentred rows if distances are recomputed from them, or else `centered`."""
        if not (
            self.recomputes_distances and any(each.center.any() for each in self.preprocessors)
        ):
            return centered.rows
        uncentered = [
            replace(each, center=np.zeros_like(each.center)) for each in self.preprocessors
        ]
        return replace(self, preprocessors=uncentered).preprocess(matrices).rows


class ComposedGram(TiledGram):
    def __init__(
        self, plan: _KernelPlan, left: Operand, right: Operand, *raw_rows: PreprocessedRows
    ) -> None:
        self._plan = plan
        self._kernel = ComposedKernel(plan.bytecode, plan.recomputes_distances, *raw_rows)
        self._roundoffs: dict[Precision, Vector | None] = {}
        has_l1_metric = any(metric.metric_type in L1_NORM_METRICS for metric in plan.metrics)
        term = MANHATTAN_TERM if has_l1_metric or plan.recomputes_distances else PRODUCT_TERM
        super().__init__(plan.layout, left, right, (term, 0, 0, self._kernel))

    @classmethod
    def from_rows(cls, X: Any, expression: Expression, exact_distances: bool = False) -> Self:
        """Return the Gram matrix of `X`.

        Distances that cancel are recomputed if that affects K, or always with `exact_distances`.
        """
        metrics = expression.find_metrics()
        matrices = [metric.transform_rows(X) for metric in metrics]
        preprocessors = [
            RowPreprocessor.fit(matrix, np.arange(count_rows(X)), metric.metric_type)
            for matrix, metric in zip(matrices, metrics, strict=True)
        ]
        feature_counts = [len(each.center) for each in preprocessors]
        row_nnz = np.array([each.mean_row_nnz for each in preprocessors])
        is_sparse = prefers_sparse_layout(row_nnz.sum(), sum(feature_counts))
        preprocessors = [replace(each, is_sparse=is_sparse) for each in preprocessors]
        term_costs = [TERM_COSTS.get(metric.metric_type, 1) for metric in metrics]
        term_cost = np.average(term_costs, weights=row_nnz + 1 if is_sparse else feature_counts)
        bytecode = Bytecode.from_expression(expression)
        layout = TileLayout(
            sum(feature_counts), len(metrics), bytecode.tile_count, float(term_cost)
        )
        plan = _KernelPlan(expression, metrics, preprocessors, bytecode, layout)
        operand = plan.preprocess(matrices)
        gram = cls(plan, operand, operand, operand.rows, operand.rows)
        has_distances = any(metric.metric_type in DISTANCES for metric in metrics)
        if has_distances and (exact_distances or gram._has_cancellation()):
            plan = replace(plan, recomputes_distances=True)
            raw_rows = plan.get_raw_rows(matrices, operand)
            return cls(plan, operand, operand, raw_rows, raw_rows)
        return gram

    def with_rows(self, X: Any) -> "ComposedGram":
        left, raw_left = self._preprocess(X)
        return ComposedGram(self._plan, left, self._right, raw_left, self._kernel.raw_right)

    def with_columns(self, Z: Any) -> "ComposedGram":
        right, raw_right = self._preprocess(Z)
        return ComposedGram(self._plan, self._left, right, self._kernel.raw_left, raw_right)

    def _preprocess(self, X: Any) -> tuple[Operand, PreprocessedRows]:
        matrices = [metric.transform_rows(X) for metric in self._plan.metrics]
        operand = self._plan.preprocess(matrices)
        return operand, self._plan.get_raw_rows(matrices, operand)

    def multiply(
        self,
        rows: RaggedIndices,
        columns: RaggedIndices,
        weights: Matrix,
        precision: Precision,
        thread_pool: ThreadPool,
    ) -> Matrix:
        return check_finite_values(super().multiply(rows, columns, weights, precision, thread_pool))

    def compute_block(
        self, rows: RaggedIndices, columns: RaggedIndices, out: Floats, thread_pool: ThreadPool
    ) -> None:
        super().compute_block(rows, columns, out, thread_pool)
        if self.estimate_roundoff(np.float64) is None:  # an error bound proves finite values
            for column_slice, row_count in zip(columns.iter_slices(), rows.sizes, strict=True):
                check_finite_values(out[column_slice, :row_count])

    def compute_diagonal(self) -> Vector:
        return self._diagonal.copy()

    @cached_property
    def _diagonal(self) -> Vector:
        metrics = self._plan.metrics
        norms = zip(metrics, self._left.squared_norms.reshape(len(metrics), -1), strict=True)
        return compute_diagonal_from_norms(self._plan.expression, dict(norms))

    def estimate_roundoff(self, precision: Precision) -> Vector | None:
        if precision not in self._roundoffs:
            with np.errstate(all="ignore"):
                self._roundoffs[precision] = self._compute_roundoff(precision)
        return self._roundoffs[precision]

    def _compute_roundoff(self, precision: Precision) -> Vector | None:
        plan = self._plan
        constants = abs(plan.bytecode.constants[plan.bytecode.constants != 0])
        in_range = (constants >= 1 / MAX_FLOAT32_CONSTANT) & (constants <= MAX_FLOAT32_CONSTANT)
        if precision is np.float32 and not in_range.all():
            return None
        is_exact = plan.recomputes_distances and precision is np.float64
        term_count = self._right.max_row_nnz + 4
        left_norms, right_norms = self._get_norms(self._left), self._get_norms(self._right)
        metric_bounds: dict[Expression, Any] = {
            metric: compute_metric_bound(
                metric.metric_type, left, right, term_count, precision, is_exact
            )
            for metric, left, right in zip(plan.metrics, left_norms, right_norms, strict=True)
        }
        bound = compute_expression_bound(plan.expression, metric_bounds, precision)
        error = bound.error + SUMMATION_ULPS * float(np.finfo(precision).eps) / 2 * bound.size
        is_finite = (error < np.inf).all() and (bound.size < MAX_MAGNITUDE).all()
        return error + np.zeros(left_norms.shape[1]) if is_finite else None

    def _get_norms(self, operand: Operand) -> Matrix:
        """Return `norms[metric, row]`: L1 norms for `L1_NORM_METRICS`, or else squared norms."""
        is_l1 = [[metric.metric_type in L1_NORM_METRICS] for metric in self._plan.metrics]
        l1_norms = -operand.rows.norm_terms.reshape(len(is_l1), -1)
        return np.where(is_l1, l1_norms, operand.squared_norms.reshape(len(is_l1), -1))

    def _has_cancellation(self) -> bool:
        if (error := self.estimate_roundoff(np.float64)) is None:
            return True
        return bool(error.max(initial=0) > MAX_FLOAT64_ERROR * abs(self._diagonal).max(initial=0))
