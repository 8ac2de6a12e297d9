"""Encoding of all columns as one feature matrix, with a block of features for each column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from widemargin.runtime.arrays import FeatureMatrix, Matrix, compute_offsets
from widemargin.tables.columns.kinds import Category, Column, Date, Features, Number, Text

MAX_DENSE_FEATURES = 512


class Encoder:
    """Encodes all columns of a kind together, so that one row costs only a few NumPy calls."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)
        offsets = compute_offsets(np.array([len(c.feature_names) for c in columns], np.intp))
        self._offsets = offsets
        self.feature_count = int(offsets[-1])
        indexed = list(enumerate(columns))
        self._number_indices = [i for i, c in indexed if isinstance(c, Number)]
        self._categories = [(i, c.codes) for i, c in indexed if isinstance(c, Category)]
        self._sparse_columns = [(i, c) for i, c in indexed if isinstance(c, Text | Features)]
        self._category_offsets = offsets[[index for index, _ in self._categories], None]
        is_all_numbers = len(self._number_indices) == len(columns)
        self.is_sparse = self.feature_count > MAX_DENSE_FEATURES and not is_all_numbers

        # The arrays below have one row for each number or date column.
        numbers = [column for column in columns if isinstance(column, Number)]
        self._fill_value, asinh_scale, self._center, self._scale, minimum, maximum = (
            np.array([getattr(column, name) for column in numbers], np.float64)[:, None]
            for name in ("fill_value", "asinh_scale", "center", "scale", "minimum", "maximum")
        )
        self._uses_asinh = asinh_scale > 0
        self._has_asinh = bool(self._uses_asinh.any())
        self._asinh_scale = np.where(self._uses_asinh, asinh_scale, 1)
        is_clipped = np.array([column.is_clipped for column in numbers], bool)[:, None]
        self._minimum = np.where(is_clipped, minimum, -np.inf)
        self._maximum = np.where(is_clipped, maximum, np.inf)
        self._indicator_rows = np.flatnonzero([column.has_missing_indicator for column in numbers])
        value_features = offsets[self._number_indices]
        cycles = [
            (row, period, value_features[row] + 1 + column.has_missing_indicator + 2 * cycle)
            for row, column in enumerate(numbers)
            if isinstance(column, Date)
            for cycle, period in enumerate(column.periods)
        ]
        self._cycle_rows = np.array([row for row, _, _ in cycles], np.intp)
        self._periods = np.array([period for _, period, _ in cycles], np.float64)[:, None]
        sine_features = np.array([feature for _, _, feature in cycles], np.intp)
        indicator_features = value_features[self._indicator_rows] + 1
        self._numeric_features = np.concatenate(
            [value_features, indicator_features, sine_features, sine_features + 1]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Recompute the derived arrays, whose names differ in older pickles."""
        Encoder.__init__(self, state["columns"])

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    @property
    def clipped_features(self) -> list[int]:
        """The features that hold the trend of a time column."""
        indices = [i for i, c in enumerate(self.columns) if isinstance(c, Number) and c.is_clipped]
        return self._offsets[indices].tolist()

    def get_feature_groups(self, by_word: bool = False) -> list[str]:
        """Return each feature's column name. LIBSVM features, and words if `by_word`, keep
        their feature names."""
        ungrouped_types = (Features, Text) if by_word else Features
        return [
            feature_name if isinstance(column, ungrouped_types) else column.name
            for column in self.columns
            for feature_name in column.feature_names
        ]

    def transform(self, values: Sequence[Any], row_count: int) -> FeatureMatrix:
        """Encode `values`, which holds the result of each column's `read`."""
        numbers = self._encode_numbers([values[i] for i in self._number_indices], row_count)
        entries: list[tuple[Any, Any, Any]] = []  # row indices, feature indices and values
        if self._categories:
            codes = np.array(
                [[codes.get(key, -1) for key in values[i]] for i, codes in self._categories],
                np.intp,
            )
            is_known = codes >= 0
            entries.append((is_known.nonzero()[1], (codes + self._category_offsets)[is_known], 1.0))
        for index, column in self._sparse_columns:
            rows, features, data = column.encode(values[index])
            entries.append((rows, features + self._offsets[index], data))
        if self.is_sparse and row_count != 1:  # For one row, SciPy is slower than the prediction.
            features, rows = numbers.nonzero()
            entries.append((rows, self._numeric_features[features], numbers[features, rows]))
            broadcast_entries = (np.broadcast_arrays(*entry) for entry in entries)
            rows, features, data = map(np.concatenate, zip(*broadcast_entries, strict=True))
            coordinates = rows.astype(np.int32), features.astype(np.int32)
            return sp.csr_array((data, coordinates), (row_count, self.feature_count))
        X = np.zeros((row_count, self.feature_count))
        X[:, self._numeric_features] = numbers.T
        for rows, features, data in entries:
            X[rows, features] = data
        return X

    def _encode_numbers(self, values: list[Any], row_count: int) -> Matrix:
        """Return one row for each of `_numeric_features`."""
        raw = np.array(values, np.float64).reshape(len(values), row_count)
        is_missing = np.isnan(raw)
        np.copyto(raw, self._fill_value, where=is_missing)
        scaled = np.minimum(np.maximum(raw, self._minimum), self._maximum)
        if self._has_asinh:
            offsets = (scaled - self._fill_value) / self._asinh_scale
            np.arcsinh(offsets, out=scaled, where=self._uses_asinh)
        blocks = [(scaled - self._center) / self._scale, is_missing.take(self._indicator_rows, 0)]
        if len(self._cycle_rows):
            angles = 2 * np.pi * (raw.take(self._cycle_rows, 0) / self._periods % 1)
            is_present = ~is_missing.take(self._cycle_rows, 0)
            blocks += [np.sin(angles) * is_present, np.cos(angles) * is_present]
        return np.concatenate(blocks)
