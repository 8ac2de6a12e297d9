"""A standard kernel between a few new rows and many dense rows, which are stored in panels.

The tiles pack the new rows into a panel, which a few rows cannot fill. Here the support vectors are
packed instead, once, and a prediction is one compiled call that also preprocesses its rows.
"""

from math import inf, prod
from typing import NamedTuple, Self

import numpy as np

from widemargin.gram.elementwise import ELEMENTWISE_BYTES, apply_elementwise
from widemargin.gram.microkernels import Term
from widemargin.gram.preprocessing import PreprocessedRows, RowPreprocessor
from widemargin.kernels.standard import KernelType
from widemargin.runtime import simd
from widemargin.runtime.arrays import Indices, Matrix, Vector, allocate_aligned, make_read_only
from widemargin.runtime.jit import jit_reassociate

_LANE_COUNT = ELEMENTWISE_BYTES // 8
_REGISTERS = (0,) * (ELEMENTWISE_BYTES // simd.REGISTER_BYTES)
_GAUSSIAN = int(KernelType.GAUSSIAN)


class DenseIndex(NamedTuple):
    """Preprocessed rows as `panels[panel, feature, lane]`. The last feature is the norm term."""

    panels: Matrix
    preprocessor: RowPreprocessor

    @classmethod
    def from_rows(cls, rows: PreprocessedRows, preprocessor: RowPreprocessor) -> Self:
        row_count, feature_count = len(rows.norm_terms), len(preprocessor.center)
        shape = -(-row_count // _LANE_COUNT), feature_count + 1, _LANE_COUNT
        panels = allocate_aligned(prod(shape), np.float64, np.zeros).reshape(shape)
        panel_indices, lanes = np.divmod(np.arange(row_count), _LANE_COUNT)
        panels[panel_indices, :-1, lanes] = rows.values.reshape(row_count, feature_count)
        panels[panel_indices, -1, lanes] = rows.norm_terms
        return cls(panels, preprocessor)

    def multiply(
        self,
        X: Matrix,
        term: Term,
        kernel_type: int,
        degree: int,
        weights: Matrix,
        group_offsets: Indices,
    ) -> tuple[Matrix, float]:
        """Return `sums[output, group, row of X]`, the weighted sums over groups of indexed rows,
        and the largest squared norm of X's rows after preprocessing."""
        panels, preprocessor = self
        sums = np.empty((len(weights), len(group_offsets) - 1, len(X)))
        max_squared_norm = _sum_rows(
            make_read_only(X),
            preprocessor.center,
            preprocessor.scale,
            preprocessor.shift,
            panels,
            term,
            kernel_type,
            degree,
            weights,
            group_offsets,
            np.empty(len(panels) * _LANE_COUNT + X.shape[1]),
            sums,
        )
        return sums, max_squared_norm


@jit_reassociate
def _sum_rows(
    X: Matrix,
    center: Vector,
    scale: float,
    shift: float,
    panels: Matrix,
    term: Term,
    kernel_type: int,
    degree: int,
    weights: Matrix,
    group_offsets: Indices,
    buffer: Vector,
    sums: Matrix,
) -> float:
    """`buffer` holds one row's kernel values, followed by the preprocessed row."""
    feature_count = len(center)
    value_count = len(panels) * _LANE_COUNT
    row = buffer[value_count:]
    max_norm = 0.0
    for i in range(len(X)):
        for feature in range(feature_count):
            row[feature] = scale * (X[i, feature] - center[feature])
        norm = 0.0
        for feature in range(feature_count):
            norm += row[feature] * row[feature]
        if not norm <= max_norm:
            max_norm = norm if norm == norm else inf
        norm_term = norm * -0.5 if kernel_type == _GAUSSIAN else shift / 2
        for panel in range(len(panels)):
            start = panel * (feature_count + 1) * _LANE_COUNT
            total = simd.load_registers(panels, start + feature_count * _LANE_COUNT, _REGISTERS)
            total = simd.broadcast(total, 0) if len(term) else total + norm_term
            for feature in range(feature_count):
                z = simd.load_registers(panels, start + feature * _LANE_COUNT, _REGISTERS)
                # The Manhattan distance sums differences, so it needs no norm terms.
                total += 0 - simd.absolute(z - row[feature]) if len(term) else row[feature] * z
            simd.store(buffer, panel * _LANE_COUNT, total)
        apply_elementwise(kernel_type, degree, buffer, 0, value_count)
        for output in range(len(weights)):
            for group in range(len(group_offsets) - 1):
                group_sum = 0.0
                for k in range(np.uintp(group_offsets[group]), np.uintp(group_offsets[group + 1])):
                    group_sum += weights[output, k] * buffer[k]
                sums[output, group, i] = group_sum
    return max_norm
