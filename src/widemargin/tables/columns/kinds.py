"""The kinds of column. Each parses its cells, and fits its encoding to the training rows.

Model files store the fields, and pickles also this module's path. `docs/model-file.md` gives the
arithmetic.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import hypot, inf, isnan, log, nan
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp

from widemargin.runtime.arrays import Indices, Vector, compute_sizes
from widemargin.tables.cells.batch import Cells
from widemargin.tables.cells.dates import read_dates
from widemargin.tables.cells.numbers import MAX_MAGNITUDE, read_numbers
from widemargin.tables.cells.text import (
    BOOLEAN_TEXTS,
    normalize_category,
    normalize_text,
    split_words,
    to_text,
)
from widemargin.tables.errors import TableError, format_count, quote
from widemargin.tables.stored_record import StoredRecord

type SparseEntries = tuple[Indices, Indices, Vector]  # row indices, feature indices, values

MAX_CATEGORIES = 1000
MAX_WORDS = 50_000
HEAVY_TAIL_KURTOSIS = 10  # the normal distribution's is 3 and the exponential's 9
PERIOD_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}
# An empty column is refused unless training had this fraction missing, or it could be chance.
MIN_OPTIONAL_MISSING_FRACTION = 0.25
MIN_EMPTY_COLUMN_PROBABILITY = 0.01


@dataclass
class _CellColumn(StoredRecord):
    """A column whose cells can be missing."""

    name: str
    missing_fraction: float = field(default=1.0, kw_only=True)  # of the training rows

    def _check_missing(self, cells: Cells, row_numbers: list[int]) -> None:
        """Warn of missing values if training had none, and refuse a column of nothing else."""
        info = cells.source_info
        name = quote(cells.name)
        count = info.missing_counts.get(cells.name, 0) + len(row_numbers)
        info.missing_counts[cells.name] = count
        if count == info.row_count and count > 1:
            fraction = self.missing_fraction
            is_improbable = fraction**count < MIN_EMPTY_COLUMN_PROBABILITY
            if is_improbable and fraction < MIN_OPTIONAL_MISSING_FRACTION:
                raise TableError(
                    f"{info.name}: column {name} has no value in any of its {count:,} rows, and "
                    "the model needs it. Fill it in, or fit a model with --drop for that column."
                )
            info.messages.add(f"column {name} has no value in any row")
        elif not self.missing_fraction:
            row_numbers = [number for number in row_numbers if number not in info.empty_row_numbers]
            info.record_rows(f"column {name} has missing values, unlike in training", row_numbers)


@dataclass
class Number(_CellColumn):
    """One standardised feature, and optionally a second that indicates missing values."""

    kind: ClassVar[str] = "number"
    unit: str = ""
    fill_value: float = 0.0
    asinh_scale: float = 0.0  # 0 for no asinh transform
    center: float = 0.0
    scale: float = 1.0
    has_missing_indicator: bool = False
    sentinels: list[float] = field(default_factory=list)
    minimum: float = -inf
    maximum: float = inf
    # Far from all support vectors an RBF model predicts its intercept. Clipping a time column to
    # [minimum, maximum] holds its trend at the last training value instead.
    is_clipped: bool = False

    def read(self, cells: Cells) -> list[float]:
        values = read_numbers(cells, self.unit)
        return [nan if v in self.sentinels else v for v in values] if self.sentinels else values

    def read_checked(self, cells: Cells) -> list[float]:
        """`read` for prediction, which also reports missing and implausible values."""
        low, high = self._plausible_range
        if len(cells.values) == 1 and type(cell := cells.values[0]) in (float, int):
            # A dict's number needs no parsing, which would add to the latency of one prediction.
            is_plain = self.kind == "number" and self.unit != "%" and cell not in self.sentinels
            if is_plain and low <= cell <= high and abs(cell) < MAX_MAGNITUDE:
                return [float(cell)]
        values = self.read(cells)
        for value in values:
            if not low <= value <= high:
                self._check_missing(cells, cells.select_row_numbers(map(isnan, values)))
                cells.source_info.record_rows(
                    f"column {quote(cells.name)} has values far outside {self._format_range()}",
                    cells.select_row_numbers(v < low or v > high for v in values),
                )
                break
        return values

    @cached_property
    def _plausible_range(self) -> tuple[float, float]:
        """The training range, extended by its length on each side."""
        length = self.maximum - self.minimum or abs(self.maximum) or 1.0
        low = self.minimum - length
        if self.minimum > length / 10:  # A change to a larger unit gives values near 0.
            low = max(low, self.minimum / 3)
        elif self.minimum >= 0:  # Sentinels such as -99 are small beside a large range.
            low = max(low, -length / 10, -90.0)
        return low, self.maximum + length

    def _format_range(self) -> str:
        return f"the training range of {self.minimum:.6g} to {self.maximum:.6g}"

    def create_example_values(self) -> Any:
        """Return the values of one row, with which a loaded model is validated."""
        return [nan]

    def fit(self, values: Vector) -> Self:
        is_missing = np.isnan(values)
        present = values[~is_missing] if not is_missing.all() else np.zeros(1)
        column = replace(
            self,
            fill_value=float(np.median(present)),
            has_missing_indicator=bool(is_missing.any()),
            missing_fraction=float(is_missing.mean()),
            minimum=float(present.min()),
            maximum=float(present.max()),
        )
        if len(np.unique(present)) <= 2:  # Standardising would inflate a rare 1.
            return replace(column, center=column.minimum, scale=float(np.ptp(present)) or 1.0)
        offsets = present - column.fill_value
        if asinh_scale := self._select_asinh_scale(offsets):
            present = np.arcsinh(offsets / asinh_scale)
        length = np.ptp(present) or 1.0  # divided out first, because tiny squares underflow
        scale = float((present / length).std() * length) or 1.0
        return replace(column, asinh_scale=asinh_scale, center=float(present.mean()), scale=scale)

    def _select_asinh_scale(self, offsets: Vector) -> float:
        """Return the median absolute offset if the tails are heavy, and otherwise 0. Beyond it
        asinh is logarithmic, so that outliers do not compress all the other rows."""
        magnitudes = np.abs(offsets[offsets != 0])
        relative = offsets / magnitudes.max()
        if np.mean(relative**4) <= HEAVY_TAIL_KURTOSIS * np.mean(relative**2) ** 2:
            return 0.0
        return float(max(np.median(magnitudes), magnitudes.max() * 1e-100))

    @property
    def feature_names(self) -> list[str]:
        return [self.name] + [f"{self.name} is missing"] * self.has_missing_indicator

    def describe(self) -> str:
        parts = [f"in {self.unit}"] * bool(self.unit) + ["scaled"]
        parts += ["long tails compressed"] * bool(self.asinh_scale)
        parts += [f"{sentinel:.12g} is missing" for sentinel in self.sentinels]
        imputation = f"missing values marked and filled with {self.fill_value:.6g}"
        return ", ".join(parts + [imputation] * self.has_missing_indicator)


@dataclass
class Date(Number):
    """A number of days, followed by a sine and a cosine for each of its `periods`."""

    kind: ClassVar[str] = "date"
    order: str = ""
    periods: list[float] = field(default_factory=list)

    def read(self, cells: Cells) -> list[float]:
        return read_dates(cells, self.order)

    @cached_property
    def _plausible_range(self) -> tuple[float, float]:
        """New rows are usually later than the training rows, so at least ten years are allowed."""
        margin = max(self.maximum - self.minimum, 10 * PERIOD_DAYS["year"])
        return self.minimum - margin, self.maximum + margin

    def _format_range(self) -> str:
        return "the range of the training dates"

    def fit(self, values: Vector) -> Self:
        present = values[~np.isnan(values)]
        span = np.ptp(present) if len(present) else 0
        # A period is informative only if the dates span it and vary in phase.
        periods = [d for d in PERIOD_DAYS.values() if span > 0.9 * d and np.ptp(present % d) > 1e-6]
        return replace(super().fit(values), periods=periods)

    def _select_asinh_scale(self, offsets: Vector) -> float:
        spans_a_century = np.ptp(offsets) > 100 * PERIOD_DAYS["year"]
        return super()._select_asinh_scale(offsets) if spans_a_century else 0.0

    @property
    def _period_names(self) -> list[str]:
        return [f"time of {name}" for name, days in PERIOD_DAYS.items() if days in self.periods]

    @property
    def feature_names(self) -> list[str]:
        cyclic_names = [f"{self.name}: {name}" for name in self._period_names for _ in range(2)]
        return super().feature_names + cyclic_names

    def describe(self) -> str:
        parts = [self.order] * bool(self.order) + ["trend", *self._period_names]
        return ", ".join(parts + ["missing values marked"] * self.has_missing_indicator)


@dataclass
class Category(_CellColumn):
    """A one-hot encoding of `categories`, in which "" is missing. Other values are all zeros."""

    kind: ClassVar[str] = "category"
    case_sensitive: bool = False
    exact_codes: bool = False
    categories: list[str] = field(default_factory=list)
    raw_value_codes: dict[str, int] = field(
        default_factory=dict
    )  # for ONNX, which has no `get_key`

    def get_key(self, cell: Any) -> str:
        return normalize_category(cell, self.case_sensitive, self.exact_codes)

    def read(self, cells: Cells) -> list[str]:
        if len(cells.values) == 1:
            return [self.get_key(cells.values[0])]
        keys = {cell: self.get_key(cell) for cell in set(cells.values)}
        return list(map(keys.__getitem__, cells.values))

    def read_checked(self, cells: Cells) -> list[str]:
        """`read` for prediction, which also reports missing values and unseen categories."""
        keys = self.read(cells)
        if "" in keys or not self.codes.keys() >= set(keys):
            self._check_missing(cells, cells.select_row_numbers(not key for key in keys))
            cells.source_info.record_rows(
                f"column {quote(self.name)} has values that training never saw",
                cells.select_row_numbers(key and key not in self.codes for key in keys),
            )
        return keys

    def create_example_values(self) -> Any:
        return self.categories[-1:]

    def fit(self, values: Any) -> Self:
        counts = Counter(values)
        categories = sorted(key for key, _ in counts.most_common(MAX_CATEGORIES))
        return replace(self, categories=categories, missing_fraction=counts[""] / len(values))

    def with_raw_value_codes(self, cells: Cells) -> Self:
        """Return a copy that records how the training file spelled each category."""
        codes = {to_text(cell): self.codes.get(self.get_key(cell)) for cell in set(cells.values)}
        known_codes = {text: code for text, code in sorted(codes.items()) if code is not None}
        return replace(self, raw_value_codes=known_codes)

    @cached_property
    def codes(self) -> dict[str, int]:
        return {key: code for code, key in enumerate(self.categories)}

    @property
    def feature_names(self) -> list[str]:
        name = self.name
        return [f"{name} = {key}" if key else f"{name} is missing" for key in self.categories]

    def describe(self) -> str:
        prefix = "the commonest " * (len(self.categories) == MAX_CATEGORIES)
        value_count = format_count(sum(map(bool, self.categories)), "value")
        return prefix + value_count + ", and missing" * ("" in self.codes)


@dataclass
class Boolean(Category):
    """A category in which yes, Y, true and 1 are one value, as are their opposites."""

    kind: ClassVar[str] = "boolean"

    def get_key(self, cell: Any) -> str:
        return BOOLEAN_TEXTS.get(key := normalize_category(cell), key)

    def describe(self) -> str:
        return "yes or no" + ", and missing" * ("" in self.codes)


@dataclass
class Text(_CellColumn):
    """TF-IDF: each word's (1 + log count) times its weight, with rows scaled to unit norm."""

    kind: ClassVar[str] = "text"
    words: list[str] = field(default_factory=list)
    idf_weights: Vector = field(default_factory=lambda: np.zeros(0))

    def read(self, cells: Cells) -> list[str]:
        return list(map(normalize_text, cells.values))

    def read_checked(self, cells: Cells) -> list[str]:
        """`read` for prediction, which also reports missing values."""
        if "" in (texts := self.read(cells)):
            self._check_missing(cells, cells.select_row_numbers(not text for text in texts))
        return texts

    def create_example_values(self) -> Any:
        return [" ".join(self.words)]

    def fit(self, values: Any) -> Self:
        row_counts = Counter(word for text in values for word in dict.fromkeys(split_words(text)))
        words = sorted(word for word, count in row_counts.most_common(MAX_WORDS) if count > 1)
        frequencies = np.array([row_counts[word] for word in words], np.float64)
        return replace(
            self,
            words=words,
            idf_weights=1 + np.log((1 + len(values)) / (1 + frequencies)),
            missing_fraction=sum(not text for text in values) / len(values),
        )

    @cached_property
    def _vocabulary(self) -> dict[str, tuple[int, float]]:
        return dict(zip(self.words, enumerate(self.idf_weights.tolist()), strict=True))

    def encode(self, values: Any) -> SparseEntries:
        rows: list[int] = []
        features: list[int] = []
        data: list[float] = []
        for row, text in enumerate(values):
            counts = Counter(filter(None, map(self._vocabulary.get, split_words(text))))
            scores = [weight * (1 + log(count)) for (_, weight), count in counts.items()]
            norm = hypot(*scores)
            rows += [row] * len(scores)
            features += [feature for feature, _ in counts]
            data += [score / norm for score in scores]
        return np.array(rows, np.intp), np.array(features, np.intp), np.array(data)

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}: {word}" for word in self.words]

    def describe(self) -> str:
        return f"{format_count(len(self.words), 'word')}, weighted by rarity"


@dataclass
class Features(StoredRecord):
    """A LIBSVM file's features: those with the given `indices`, divided by `scales`."""

    kind: ClassVar[str] = "features"
    name: str
    indices: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    scales: Vector = field(default_factory=lambda: np.zeros(0))

    def read(self, cells: Cells) -> Any:
        return cells.values

    read_checked = read

    def create_example_values(self) -> Any:
        return sp.csr_array((self.scales, self.indices, [0, len(self.scales)]))

    def fit(self, values: Any) -> Self:
        indices, features = np.unique(values.indices.astype(np.intp), return_inverse=True)
        max_abs = np.zeros(len(indices))
        np.maximum.at(max_abs, features, np.abs(values.data))
        if max_abs.max(initial=0) <= 1:  # already scaled
            return replace(self, indices=indices, scales=np.ones(len(indices)))
        row_count = values.shape[0]
        nnz = np.bincount(features)
        mean = np.bincount(features, values.data) / row_count
        squares = np.bincount(features, (values.data - mean[features]) ** 2)
        std = np.sqrt((squares + (row_count - nnz) * mean**2) / row_count)
        # Standardising would inflate a feature that is mostly zero.
        scales = np.where((2 * nnz > row_count) & (std > 1e-12 * max_abs), std, max_abs)
        return replace(self, indices=indices, scales=np.where(scales, scales, 1))

    def encode(self, values: Any) -> SparseEntries:
        rows = np.arange(values.shape[0]).repeat(compute_sizes(values.indptr))
        features = self.indices.searchsorted(values.indices).clip(max=len(self.indices) - 1)
        is_known = self.indices[features] == values.indices
        return rows[is_known], features[is_known], (values.data / self.scales[features])[is_known]

    @property
    def feature_names(self) -> list[str]:
        return [f"feature {index}" for index in self.indices]

    def describe(self) -> str:
        scaling = "already scaled" if (self.scales == 1).all() else "scaled"
        return f"{format_count(len(self.indices), 'feature')}, {scaling}"


type Column = Number | Category | Text | Features
COLUMN_TYPES: dict[str, type[Column]] = {
    cls.kind: cls for cls in (Number, Date, Category, Boolean, Text, Features)
}


def restore_column(state: dict[str, Any]) -> Column:
    return COLUMN_TYPES[state["kind"]].from_state(state)
