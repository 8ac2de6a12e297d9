"""The Gram matrix of a standard kernel. Its gamma and coef0 are folded into the rows."""

from functools import cached_property, partial
from math import e, log, log2, sqrt
from threading import Lock
from typing import Any, Self

import numpy as np

from widemargin.gram.base import ColumnWriter, Gram
from widemargin.gram.dense_index import DenseIndex
from widemargin.gram.inverted_index import InvertedIndex, is_faster_than_tiles
from widemargin.gram.microkernels import MANHATTAN_TERM, PAIR_PRODUCT_TERM, PRODUCT_TERM
from widemargin.gram.preprocessing import MAX_MAGNITUDE, Operand, RowPreprocessor
from widemargin.gram.quantization import RANDOM_ERROR, QuantizedRows, is_worth_quantizing
from widemargin.gram.tiled import (
    MAX_FLOAT64_ERROR,
    SIMD_SLOWDOWN,
    SUMMATION_ULPS,
    TERM_COSTS,
    TiledGram,
    TileLayout,
)
from widemargin.kernels.expressions import MetricType
from widemargin.kernels.inputs import make_overflow_error
from widemargin.kernels.standard import KernelParameters, KernelType
from widemargin.runtime import costs
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Indices,
    Matrix,
    Precision,
    Vector,
    compute_sizes,
    find_min,
    to_dense,
)
from widemargin.runtime.parallel import ThreadPool

_UNIT_ROUNDOFF = {np.float32: 2.0**-24, np.float64: 2.0**-53}
_DISTANCE_KERNELS = (KernelType.GAUSSIAN, KernelType.LAPLACIAN)


class StandardGram(TiledGram):
    def __init__(
        self,
        parameters: KernelParameters,
        preprocessor: RowPreprocessor,
        left: Operand,
        right: Operand,
    ) -> None:
        _check_no_overflow(parameters, left.max_squared_norm, right)
        metric_type = preprocessor.metric_type
        term = MANHATTAN_TERM if metric_type == MetricType.MANHATTAN else PRODUCT_TERM
        layout = TileLayout(len(preprocessor.center), term_cost=TERM_COSTS.get(metric_type, 1))
        kernel_arguments = term, int(parameters.kernel_type), parameters.degree, None
        super().__init__(layout, left, right, kernel_arguments)
        self.parameters = parameters
        self._preprocessor = preprocessor
        self._quantized: QuantizedGram | None = None
        self._lock = Lock()

    @classmethod
    def from_rows(
        cls,
        X: FeatureMatrix,
        parameters: KernelParameters,
        indices: Indices,
        thread_pool: ThreadPool | None = None,
    ) -> Self:
        """Return the Gram matrix of `X[indices]`."""
        kernel_type, gamma, coef0, _ = parameters
        if kernel_type == KernelType.GAUSSIAN:  # the tiles compute 2 ** (-|x - z|^2 / 2)
            scale = sqrt(gamma * 2 * log2(e))
            preprocessor = RowPreprocessor.fit(X, indices, MetricType.SQUARED_DISTANCE, scale)
        elif kernel_type == KernelType.LAPLACIAN:
            preprocessor = RowPreprocessor.fit(X, indices, MetricType.MANHATTAN, gamma * log2(e))
        else:
            preprocessor = RowPreprocessor.fit(X, indices, MetricType.DOT, sqrt(gamma), coef0)
        operand = preprocessor.transform(X, indices, thread_pool)
        return cls(parameters, preprocessor, operand, operand)

    def with_rows(self, X: FeatureMatrix) -> "StandardGram":
        left = self._preprocessor.transform(X)
        return StandardGram(self.parameters, self._preprocessor, left, self._right)

    def with_columns(self, Z: FeatureMatrix) -> "StandardGram":
        right = self._preprocessor.transform(Z)
        return StandardGram(self.parameters, self._preprocessor, self._left, right)

    def without_elementwise(self) -> "StandardGram":
        """Return the input of the elementwise function, which is log2(K) for a Gaussian kernel."""
        identity = KernelParameters(KernelType.POWER)
        return StandardGram(identity, self._preprocessor, self._left, self._right)

    def quantize(self, max_roundoff: float, thread_pool: ThreadPool) -> Gram:
        if not (self._can_quantize and self._mean_quantized_roundoff <= max_roundoff):
            return self
        with self._lock:  # otherwise each thread would make a copy
            self._quantized = self._quantized or QuantizedGram(self, None, thread_pool)
        return self._quantized

    @cached_property
    def _can_quantize(self) -> bool:
        is_worthwhile = is_worth_quantizing(self._right.rows, self._layout.feature_count)
        return is_worthwhile and self._kernel_arguments[0] == PRODUCT_TERM and self.supports_float32

    @cached_property
    def _mean_quantized_roundoff(self) -> float:
        return float(self._bound_quantized_roundoff(RANDOM_ERROR).mean())

    def multiply_rowwise(self, X: FeatureMatrix, weights: Matrix, offsets: Indices) -> Matrix:
        """Return `sums[output, group, row]` for a few new rows, which would underfill a panel.

        `offsets` delimits the groups among this matrix's columns.
        """
        term, kernel_type, degree, _ = self._kernel_arguments
        if self._is_sparse:
            left = self._preprocessor.transform(X)
            max_squared_norm = left.max_squared_norm
            index = self._inverted_index
            sums = index.multiply(left.rows, term, kernel_type, degree, weights, offsets)
        else:
            X = to_dense(self._preprocessor.select_columns(X))
            sums, max_squared_norm = self._dense_index.multiply(
                X, term, kernel_type, degree, weights, offsets
            )
        _check_no_overflow(self.parameters, max_squared_norm, self._right)
        return sums

    @cached_property
    def _dense_index(self) -> DenseIndex:
        return DenseIndex.from_rows(self._right.rows, self._preprocessor)

    @cached_property
    def _inverted_index(self) -> InvertedIndex:
        return InvertedIndex.from_rows(self._right.rows, slice(None), self._layout.feature_count)

    def create_column_writer(self, row_indices: Indices, precision: Precision) -> ColumnWriter:
        if not self.prefers_inverted_index:
            return super().create_column_writer(row_indices, precision)
        left, right = self._left.get_rows(precision), self._right.get_rows(precision)
        index = InvertedIndex.from_rows(left, row_indices, self._layout.feature_count)
        return partial(index.write_columns, right, *self._kernel_arguments[:3])

    @cached_property
    def prefers_inverted_index(self) -> bool:  # type: ignore[override]
        return is_faster_than_tiles(self._right.rows)

    @property
    def has_cancellation(self) -> bool:
        """Whether a row is so far from the centre that its squared distances lose digits."""
        norm_terms = self._right.rows.norm_terms
        if self.parameters.kernel_type not in _DISTANCE_KERNELS or not len(norm_terms):
            return False
        term_error = _UNIT_ROUNDOFF[np.float64] * -5.6 * find_min(norm_terms)
        return bool(
            term_error * (self._layout.feature_count + 4) > MAX_FLOAT64_ERROR  # a cheap bound
            and term_error * (self._right.max_row_nnz + 4) > MAX_FLOAT64_ERROR
        )

    def compute_diagonal(self) -> Vector:
        kernel_type, _, coef0, degree = self.parameters
        if kernel_type in _DISTANCE_KERNELS:
            return np.ones(len(self._left.squared_norms))
        _check_no_overflow(self.parameters, self._left.max_squared_norm, self._left)
        affine = self._left.squared_norms + coef0
        return np.tanh(affine) if kernel_type == KernelType.TANH else affine**degree

    def estimate_roundoff(self, precision: Precision) -> Vector:
        """The error of a sum of t products is at most t roundoffs times their summed magnitudes."""
        nnz: Any = self._right.max_row_nnz
        if self._is_sparse:  # a product with zero adds no error
            if self.parameters.kernel_type != KernelType.LAPLACIAN:
                nnz = np.minimum(compute_sizes(self._left.rows.offsets), nnz)
            else:  # each nonzero of a column takes two additions
                nnz *= 2
        return self._propagate_roundoff(_UNIT_ROUNDOFF[precision], nnz + 4)

    def _propagate_roundoff(self, unit: float, term_count: Any) -> Vector:
        """Bound the kernel's error, if its metric is a sum of `term_count` terms."""
        kernel_type, _, coef0, degree = self.parameters
        if kernel_type in _DISTANCE_KERNELS:
            # For the value 2^-v, the magnitudes sum to at most 8 |norm term| + 2 v. A dense
            # Manhattan tile sums differences, so only the rounding of the rows involves the norms.
            is_direct = kernel_type == KernelType.LAPLACIAN and not self._is_sparse
            norm_factor = unit * -5.6 * (1 if is_direct else term_count)
            return norm_factor * self._left.rows.norm_terms + unit * (
                0.8 * term_count + SUMMATION_ULPS
            )
        magnitude = np.sqrt(self._left.squared_norms) * sqrt(self._right.max_squared_norm) + abs(
            coef0
        )
        if kernel_type == KernelType.TANH:
            return unit * (term_count * magnitude + SUMMATION_ULPS)
        return unit * (degree * (term_count + 1) + SUMMATION_ULPS) * magnitude**degree

    def _bound_quantized_roundoff(self, relative_error: float) -> Vector:
        """Bound a float32 value's error, if each row has moved by `relative_error` of its norm."""
        unit = _UNIT_ROUNDOFF[np.float32]
        if self.parameters.kernel_type != KernelType.GAUSSIAN:
            return self._propagate_roundoff(unit, 8 + 2 * relative_error / unit)
        # A distance r changes by at most relative_error * (2 |x| + r). The slope of 2^(-r^2 / 2) is
        # at most 0.51, and r times the slope is at most 0.74.
        sensitivity = 1.1 * np.sqrt(self._left.squared_norms) + 0.8
        return self._propagate_roundoff(unit, 8) + relative_error * sensitivity


class QuantizedGram(StandardGram):
    """Computes its float32 values from rows that are rounded to int16."""

    prefers_inverted_index = False

    def __init__(
        self, source: StandardGram, right: QuantizedRows | None, thread_pool: ThreadPool
    ) -> None:
        """`right` holds the quantized columns of `source`, if they are already known."""
        super().__init__(source.parameters, source._preprocessor, source._left, source._right)
        feature_count = self._layout.feature_count
        is_distance = self.parameters.kernel_type == KernelType.GAUSSIAN
        arguments = feature_count, is_distance, thread_pool
        right = left = right or QuantizedRows.from_operand(self._right, *arguments)
        is_sparse = right.rows.columns is not None
        if self._left is not self._right:
            left = QuantizedRows.from_operand(self._left, *arguments, is_sparse)
        self._quantized_left, self._quantized_right = left, right
        pair_count = len(right.rows.values) / max(len(right.rows.norm_terms), 1)
        term_seconds = pair_count * costs.SECONDS_PER_DENSE_TERM * (2 if is_sparse else 1)
        self.seconds_per_value = SIMD_SLOWDOWN * (costs.SECONDS_PER_ELEMENTWISE + term_seconds)

    def with_rows(self, X: FeatureMatrix) -> "QuantizedGram":
        return QuantizedGram(super().with_rows(X), self._quantized_right, ThreadPool())

    def estimate_roundoff(self, precision: Precision) -> Vector:
        if precision is np.float64:
            return super().estimate_roundoff(precision)
        return self._bound_quantized_roundoff(RANDOM_ERROR)

    def bound_roundoff(self, precision: Precision) -> Vector:
        if precision is np.float64:
            return super().estimate_roundoff(precision)
        error = max(self._quantized_left.relative_error, self._quantized_right.relative_error)
        return self._bound_quantized_roundoff(error)

    def _get_operands(self, precision: Precision) -> tuple[Any, ...]:
        if precision is np.float64:
            return super()._get_operands(precision)
        left, right = self._quantized_left.rows, self._quantized_right.rows
        return left, right, PAIR_PRODUCT_TERM, *self._kernel_arguments[1:]


def _check_no_overflow(parameters: KernelParameters, squared_norm: float, right: Operand) -> None:
    """Raise ValueError if the kernel could overflow between `right` and a row of `squared_norm`."""
    if squared_norm > MAX_MAGNITUDE:
        raise make_overflow_error()
    if parameters.kernel_type == KernelType.POWER:
        magnitude = sqrt(squared_norm) * sqrt(right.max_squared_norm) + abs(parameters.coef0)
        if magnitude > 1 and parameters.degree * log(magnitude) > log(MAX_MAGNITUDE):
            raise make_overflow_error()
