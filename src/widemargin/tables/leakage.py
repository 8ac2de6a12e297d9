"""Detecting target leakage: columns that nearly determine the target."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg
from sklearn.tree import DecisionTreeClassifier

from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.columns.kinds import Category, Column, Date, Number, Text
from widemargin.tables.dataset import Dataset
from widemargin.tables.errors import format_list, quote
from widemargin.tables.splitting import Split

MIN_ROW_COUNT = 30
MAX_ROW_COUNT = 20_000  # a sample of this size shows any leak
MIN_CLASS_SIZE = 8  # a smaller class can match a column by chance
MAX_DISAGREEMENT_RATIO = 0.02  # against rows in random order
MAX_ERROR_RATIO = 0.05  # against a constant prediction
MAX_WORD_COUNT = 15  # in a rule that predicts the target from a text
MAX_TERM_COUNT = 8  # in a sum that equals the target
MAX_CANDIDATE_TERMS = 200
SUM_TOLERANCE = 0.02  # in standard deviations of the target, which allows for rounding
MIN_MATCHING_FRACTION = 0.9  # of the rows


def detect_target_leakage(data: Dataset, split: Split) -> Iterator[str]:
    """Yield a warning for each column, and for a sum of columns, that determines the target."""
    # Rows of one group agree on every column that describes the group, so one stands for all.
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(data.y))
    if len(np.unique(split.groups)) >= MIN_ROW_COUNT:
        rows = rows[np.unique(split.groups[rows], return_index=True)[1]]
    rows = rng.permutation(split.subsample_rows(rows, MAX_ROW_COUNT))
    if len(rows) < MIN_ROW_COUNT:
        return
    y = data.y[rows]
    target_name = quote(data.target.name)
    numbers = {}
    for column, values in zip(data.columns, data.values, strict=True):
        if column.name == split.time_column or not isinstance(column, Number | Category | Text):
            continue
        if cause := _find_leak(data, column, values[rows], y):
            yield (
                f"Column {quote(column.name)} gives away {target_name} {cause}. If it will not be "
                f"known when you predict, the score is too good: pass --drop {quote(column.name)}."
            )
        elif isinstance(column, Number) and not isinstance(column, Date):
            numbers[column.name] = np.nan_to_num(values[rows])
    if len(numbers) > 1 and not data.target.is_classification:
        terms = _find_summed_columns(np.column_stack(list(numbers.values())), y)
        if names := [quote(name) for index, name in enumerate(numbers) if index in terms]:
            yield (
                f"{target_name} is a sum or difference of {format_list(names)}. If they will not "
                "be known when you predict, the score is too good: pass --drop for each."
            )


def _find_leak(data: Dataset, column: Column, values: Any, y: Vector) -> str | None:
    """Return how `values` determine `y`, as the end of a sentence, or None if they do not."""
    missing = np.isnan(values) if isinstance(column, Number) else values == ""
    if _matches_one_value(missing, y):
        return "by whether it is missing"
    if not isinstance(column, Text):
        keys = values if isinstance(column, Number) else values.astype(str)
        return "on its own" if _sorts_target(keys, y, data.target.is_classification) else None
    if len(data.columns) == 1:  # predicting from the text is then the whole task
        return None
    if data.target.is_classification:
        return "through a few words" if _has_predictive_words(column, values, y) else None
    pairs = zip(values, np.abs(y), strict=True)
    quoted = [f"{number:.12g}" in text.replace(",", "") for text, number in pairs]
    by_chance = [f"{number:.12g}" in text for text, number in zip(values[1:], y, strict=False)]
    is_quoted = np.mean(quoted) >= MIN_MATCHING_FRACTION and np.mean(by_chance) < 0.5
    return "by quoting it" if is_quoted else None


def _matches_one_value(mask: Any, y: Vector) -> bool:
    """Return whether `mask`, or its complement, marks the rows that have one value of `y`."""
    _, codes, sizes = np.unique(y, return_inverse=True, return_counts=True)
    error_counts = sizes + mask.sum() - 2 * np.bincount(codes, mask)
    error_counts = np.minimum(error_counts, len(y) - error_counts)
    sizes = np.minimum(sizes, len(y) - sizes)
    return bool(((sizes >= MIN_CLASS_SIZE) & (error_counts <= MAX_ERROR_RATIO * sizes)).any())


def _sorts_target(keys: Any, y: Vector, is_classification: bool) -> bool:
    """Return whether neighbors nearly always agree on `y`, once the rows are sorted by `keys`."""
    ranks = np.sort(y).searchsorted(y)  # limits the effect of outliers
    steps = np.diff([ranks[keys.argsort(kind="stable")], ranks])
    if is_classification:  # Even a perfect order steps from each class to the next.
        in_order, by_chance = np.count_nonzero(steps, axis=1) - (len(np.unique(y)) - 1)
    else:
        in_order, by_chance = np.square(steps, dtype=np.float64).sum(axis=1)
    return bool(in_order < MAX_DISAGREEMENT_RATIO * by_chance)


def _has_predictive_words(column: Text, texts: Any, y: Vector) -> bool:
    """Return whether a small decision tree on word counts predicts held-out classes `y`."""
    train_count = 2 * len(y) // 3
    column = column.fit(texts[:train_count])
    baseline_error_count = len(y[train_count:]) - np.bincount(y[train_count:].astype(int)).max()
    if not column.words or baseline_error_count < MIN_CLASS_SIZE:
        return False
    X = Encoder([column]).transform([texts], len(y)) > 0
    tree = DecisionTreeClassifier(max_leaf_nodes=MAX_WORD_COUNT + 1, random_state=0)
    predicted = tree.fit(X[:train_count], y[:train_count]).predict(X[train_count:])
    return bool(np.sum(predicted != y[train_count:]) <= MAX_ERROR_RATIO * baseline_error_count)


def _find_summed_columns(X: Matrix, y: Vector) -> Indices:
    """Return the indices of a few columns of `X` that add up to `y`, with signs, or none."""
    X, y = X - X.mean(axis=0), y - y.mean()
    scales = np.abs(X).max(axis=0).clip(np.finfo(float).tiny)
    covariances = np.abs(y @ (X / scales)) / np.linalg.norm(X / scales, axis=0).clip(1)
    candidates = np.argsort(-covariances)[: min(MAX_CANDIDATE_TERMS, len(y) // 2)]
    # A column that is itself a combination of others would make the coefficients ambiguous.
    _, triangle, pivots = scipy.linalg.qr((X / scales)[:, candidates], mode="raw", pivoting=True)
    candidates = candidates[pivots[np.abs(triangle.diagonal()) > 1e-8]]
    design = np.column_stack([(X / scales)[:, candidates], np.ones(len(y))])
    inliers = np.arange(len(y))
    for _ in range(3):  # Least trimmed squares, because a few totals may be wrong.
        coefficients = np.linalg.lstsq(design[inliers], y[inliers])[0]
        inliers = np.abs(design @ coefficients - y).argsort()[: int(MIN_MATCHING_FRACTION * len(y))]
    signs = np.round(coefficients[:-1] / scales[candidates])
    terms, signs = candidates[np.abs(signs) == 1], signs[np.abs(signs) == 1]
    residuals = y - X[:, terms] @ signs
    matches = np.abs(residuals - np.median(residuals)) <= SUM_TOLERANCE * y.std()
    is_sum = 2 <= len(terms) <= MAX_TERM_COUNT and matches.mean() >= MIN_MATCHING_FRACTION
    return terms if is_sum else terms[:0]
