"""The target column: its task, its class labels, and its encoding for the estimator."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import compress
from math import inf, nan
from statistics import median_low
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from widemargin.inspection.task import MAX_CLASS_COUNT, infer_task
from widemargin.runtime.arrays import Vector
from widemargin.tables.cells.batch import Cells
from widemargin.tables.cells.numbers import parse_number, read_numbers
from widemargin.tables.cells.text import (
    BOOLEAN_TEXTS,
    is_missing,
    normalize_category,
    normalize_text,
    to_text,
)
from widemargin.tables.columns import inference
from widemargin.tables.columns.kinds import Number
from widemargin.tables.columns.sentinels import detect_sentinels
from widemargin.tables.errors import TableError, quote
from widemargin.tables.stored_record import StoredRecord

TASKS = ("classification", "regression")
MIN_LOG_SKEWNESS = 1.0  # from which a log scale is tried; the exponential distribution's is 2
LOG_OFFSET_QUANTILE = 0.1  # of the positive values, so that those near 0 do not dominate
MAX_EXTRAPOLATION = 100  # times the largest training value, on a log scale
MAX_CLASSES = 500
MAX_INTEGER_CLASSES = 12  # more distinct integers are a quantity, except in LIBSVM files


@dataclass
class Target(StoredRecord):
    """The estimator sees a class as its index in `labels`, and a number as (y - center) / scale.

    If `is_logarithmic`, it sees log((y + log_offset) / (center + log_offset)) / log_scale.
    """

    name: str
    task: str
    labels: list[Any] = field(default_factory=list)
    class_priors: list[float] = field(default_factory=list)
    case_sensitive: bool = False
    unit: str = ""
    center: float = 0.0
    scale: float = 1.0
    exact_codes: bool = False
    sentinels: list[float] = field(default_factory=list)
    is_logarithmic: bool = False
    log_offset: float = 0.0
    log_scale: float = 1.0
    minimum: float = -inf  # of a prediction
    max_log_ratio: float = 0.0  # caps the logarithm, since extrapolating it grows exponentially

    @property
    def is_classification(self) -> bool:
        return self.task == "classification"

    def read(self, cells: Cells) -> Vector:
        """Return numbers or class indices, with NaN if missing and len(labels) if unknown."""
        if not self.is_classification:
            return np.array(Number(self.name, self.unit, sentinels=self.sentinels).read(cells))
        get_key = self.create_key_function(self.labels)
        indices = dict.fromkeys(map(get_key, self.sentinels), nan)
        indices |= {get_key(label): index for index, label in enumerate(self.labels)}
        cell_indices = {
            cell: indices.get(get_key(cell), nan if is_missing(cell) else len(self.labels))
            for cell in set(cells.values)
        }
        return np.array(list(map(cell_indices.__getitem__, cells.values)), np.float64)

    def create_key_function(self, labels: Collection[Any]) -> Callable[[Any], str]:
        """Return a function that maps all spellings of one of `labels` to the same key."""

        def get_key(cell: Any) -> str:
            return normalize_category(cell, self.case_sensitive, self.exact_codes)

        if not self.case_sensitive and inference.are_booleans(set(map(get_key, labels))):
            return lambda cell: BOOLEAN_TEXTS.get(key := get_key(cell), key)
        return get_key

    def fit(self, y: Vector) -> Self:
        if self.is_classification:
            counts = np.bincount(y.astype(np.intp), minlength=len(self.labels))
            return replace(self, class_priors=(counts[: len(self.labels)] / len(y)).tolist())
        target = replace(self, center=float(y.mean()), scale=float(y.std()) or 1.0)
        if self.minimum > y.min():  # The scale was selected on other rows.
            return replace(target, is_logarithmic=False, minimum=-inf)
        if not self.is_logarithmic:
            return target
        offset = float(np.quantile(y[y > 0], LOG_OFFSET_QUANTILE)) if y.any() else 1.0
        return replace(
            target,
            log_offset=offset,
            log_scale=float(np.log(y + offset).std()) or 1.0,
            max_log_ratio=float(
                np.log(MAX_EXTRAPOLATION * (y.max() + offset) / (y.mean() + offset))
            ),
        )

    def is_skewed(self, y: Vector) -> bool:
        """Return whether the numbers `y` are nonnegative, with a long upper tail."""
        if self.is_classification or y.min() < 0:
            return False
        return bool(np.mean(((y - y.mean()) / (y.std() or 1)) ** 3) > MIN_LOG_SKEWNESS)

    def create_variants(self) -> list[Self]:
        """Return a skewed target on a log scale and on a linear one. Neither predicts below 0."""
        return [replace(self, minimum=0.0, is_logarithmic=flag) for flag in (True, False)]

    def encode(self, y: Vector) -> Any:
        if self.is_logarithmic:
            return np.log((y + self.log_offset) / (self.center + self.log_offset)) / self.log_scale
        return y.astype(np.intp) if self.is_classification else (y - self.center) / self.scale

    def decode(self, raw: Any) -> Any:
        """Convert a regressor's outputs to the target's units."""
        if not self.is_logarithmic:
            return np.maximum(self.center + self.scale * raw, self.minimum)
        factors = np.exp(np.minimum(self.log_scale * raw, self.max_log_ratio))
        return np.maximum((self.center + self.log_offset) * factors - self.log_offset, self.minimum)


def infer_target(cells: Cells, task: str | None) -> tuple[Target, str]:
    """Return the unfitted target, and the reason for its task. `task` overrides the inference."""
    if task not in (None, *TASKS):
        raise TableError(f"The task must be {' or '.join(TASKS)}, not {quote(task)}.")
    info = cells.source_info
    counts = Counter(cell for cell in cells.values if normalize_text(cell))
    max_classes = min(MAX_CLASSES, max(counts.total() / 2, 2))
    reason = "as asked" if task else "because the target holds labels"
    unit = None
    if task == "regression":
        unit = inference.find_most_common_unit(counts)
    elif not task and len(counts) <= max_classes and inference.are_codes(counts, min_digits=2):
        reason = "because the target holds codes, whose zeros are significant"
    elif not task and cells.name not in info.categorical_columns:
        unit = inference.infer_number_unit(cells, counts)
    sentinels = []
    if unit is None:
        _remove_missing_na(cells, counts)
    else:
        values = np.array(read_numbers(cells, unit))
        sentinels = detect_sentinels(cells, values, "--task", is_overridden=bool(task))
        is_present = ~(np.isnan(values) | np.isin(values, sentinels))
        if not task:
            limit = MAX_CLASS_COUNT if info.is_libsvm else MAX_INTEGER_CLASSES
            task, reason = infer_task(values[is_present], limit)
        if task == "regression":
            return Target(cells.name, task, unit=unit, sentinels=sentinels), reason
        counts = Counter(compress(cells.values, is_present))
    target = Target(
        cells.name,
        "classification",
        case_sensitive=inference.is_case_sensitive(counts),
        exact_codes=inference.has_colliding_codes(counts),
        sentinels=sentinels,
    )
    get_key = target.create_key_function(counts)
    # The most common spelling of each class is its label.
    labels = {get_key(cell): cell for cell, _ in reversed(counts.most_common())}
    if len(labels) > max_classes:
        raise TableError(
            f"{info.name}: column {quote(cells.name)} has {len(labels):,} different values "
            f"in {counts.total():,} rows, too many to learn as classes (at most {MAX_CLASSES}, "
            "with two rows each). Choose another target, or group its values."
        )
    target.labels = _convert_labels([labels[key] for key in sorted(labels, key=_get_sort_key)])
    return target, reason


def _remove_missing_na(cells: Cells, counts: Counter[Any]) -> None:
    """Remove "NA" from `counts` where it is R's missing value, and not a class."""
    na_cells = [cell for cell in counts if normalize_text(cell) == "NA"]
    other_counts = Counter[str]()
    for cell in counts.keys() - na_cells:
        other_counts[normalize_text(cell)] += counts[cell]
    if not na_cells or len(other_counts) < 2:
        return
    keys = set(map(normalize_category, other_counts))
    if not (inference.are_booleans(keys) or all(map(parse_number, keys))):
        if any(re.fullmatch("[A-Z]{2,5}", text) for text in other_counts):
            return  # one abbreviation among others
        if 2 * sum(map(counts.__getitem__, na_cells)) >= median_low(other_counts.values()):
            option = f"--missing {quote(cells.name + '=NA')}"
            cells.source_info.messages.add(f"'NA' is used as a class; {option} makes it missing")
            return
    for cell in na_cells:
        del counts[cell]


def _get_sort_key(key: str) -> tuple[float, str]:
    return (float(key) if re.fullmatch(r"-?\d+(\.\d+)?", key, re.A) else inf), key


def _convert_labels(cells: list[Any]) -> list[Any]:
    """Return booleans and integers as such where that changes no spelling, and others as text."""
    if all(isinstance(cell, bool) for cell in cells):
        return cells
    texts = [normalize("NFC", to_text(cell).strip()) for cell in cells]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text, re.A) for text in texts):
        return list(map(int, texts))
    return cells if all(type(cell) is float for cell in cells) else texts
