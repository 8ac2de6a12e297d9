"""Selecting a table's `Split` from its duplicate rows, repeated identifiers and date order."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from widemargin.runtime.arrays import Indices, Vector
from widemargin.tables.cells.text import split_name
from widemargin.tables.columns.inference import (
    IDENTIFIER_REASON,
    IDENTIFIER_WORDS,
    infer_column,
    is_identifier_name,
)
from widemargin.tables.columns.kinds import Category, Column, Date, Features, Number, Text
from widemargin.tables.dataset import DROPPED_BY_USER, Dataset
from widemargin.tables.errors import TableError, quote
from widemargin.tables.splitting import Split

MAX_CATEGORY_COUNT = 20  # so few distinct values or rows will all recur in new data
MIN_ENTITY_COUNT = 10  # the same limit for a column that is named after a person
MIN_CATEGORY_SIZE = 20  # rows per value of a well-filled category
MAX_GROUP_FRACTION = 0.25  # of the rows; a larger group would unbalance the folds
MAX_CHANCE_COPIES = 0.1  # expected copies of a row, above which equal rows are a coincidence
MIN_ORDERED_FRACTION = 0.9  # of the changes of date, which allows late entries and sorted blocks
MIN_TIME_COUNT = 4
MIN_TIME_SERIES_ROWS = 20

ENTITY_WORDS = frozenset(
    {"customer", "cust", "client", "user", "patient", "subject", "participant", "person", "member"}
    | {"employee", "student", "account", "household", "respondent", "speaker", "visitor"}
    | {"kunde", "kunden", "cliente", "klant", "klient", "клиент", "paciente", "paziente"}
    | {"usuario", "utente", "utilisateur", "mitarbeiter"}
)
IDENTIFIER_SUFFIXES = IDENTIFIER_WORDS | {"", "no", "nr", "num", "number", "code", "name"}
IDENTIFIER_SUFFIXES |= {"nummer", "numero", "número"}
CATEGORY_WORDS = frozenset(
    {"shop", "store", "branch", "region", "country", "state", "county", "city", "town", "district"}
    | {"neighborhood", "neighbourhood", "zip", "zipcode", "postcode", "postal", "department"}
    | {"category", "type", "class", "brand", "make", "model", "product", "occupation", "job"}
)
TIME_WORDS = frozenset({"year", "month", "week", "day", "date", "period", "timestamp"})


def select_split(data: Dataset, request: str | None, kinds: Collection[str], seed: int) -> Split:
    """Return the split that `request` names or else the table implies, as `fit_table` describes.

    The split's group columns are dropped from `data`. Columns in `kinds` are never identifiers.
    """
    kind, _, name = str(request).partition("=")
    if request in (None, "random"):
        name = ""
    elif kind in ("group", "time") and name:
        name = data.batch.resolve_column(name)
    else:
        raise TableError(
            f"split must be 'random', 'group=COLUMN' or 'time=COLUMN', not {quote(request)}."
        )
    if name == data.target.name:
        raise TableError(f"{quote(name)} is the target, so --split needs another column.")

    split = Split(
        data.y, data.target.is_classification, seed, np.arange(len(data.y)), reason="as asked"
    )
    if request is None:
        split = _infer_split(data, split, set(map(data.batch.resolve_column, kinds)))
    elif kind == "group":
        if [column.name for column in data.columns] == [name]:
            raise TableError(f"--split {request} leaves no column to learn from.")
        keys = _read_keys(data, name)
        groups = _separate_rows(_factorize(keys), keys == "")
        split = replace(split, groups=groups, group_columns=(name,))
    elif kind == "time":
        split = replace(split, times=_read_times(data, name), time_column=name)
    if not split.create_scoring_folds():
        raise TableError(
            f"--split {request} leaves too few rows, or too few of a second class, to train on. "
            "Add rows, or choose another split."
        )
    for name in split.group_columns:
        data.drop_column(name, "it identifies a group of rows")
    deduplicated = replace(split, groups=_merge_groups(split.groups, *_find_duplicates(data)))
    if deduplicated.create_scoring_folds():
        return deduplicated
    data.batch.source_info.messages.add(
        "it has too few distinct rows to keep equal rows on one side, so the score may be too good"
    )
    return split


def _infer_split(data: Dataset, random_split: Split, declared_names: set[str]) -> Split:
    """Return a split by the repeated identifiers and the date order, if the table allows one."""
    columns = _infer_candidate_columns(data)
    split = random_split
    reasons = []
    if time_column := _find_time_column(data, columns.values()):
        split = replace(split, times=_read_times(data, time_column), time_column=time_column)
        reasons.append("the rows are in date order")
    # Entities come first, because merging the groups of a second identifier often fails.
    for name in sorted(columns, key=lambda name: not _is_entity_name(name)):
        features = {column.name for column in data.columns} - {name, *split.group_columns}
        if name in declared_names or not features or not _may_be_identifier(name, columns[name]):
            continue
        keys = _read_keys(data, name)
        codes = _factorize(keys)
        max_size = MAX_GROUP_FRACTION * len(keys)
        # A value that fills much of the column is a placeholder, such as "guest".
        anonymous = (keys == "") | (np.bincount(codes)[codes] > max_size)
        if not _is_repeated_identifier(name, codes[keys != ""]):
            continue
        merged = _merge_groups(split.groups, _separate_rows(codes, anonymous))
        if 1 < np.bincount(merged).max() <= max_size:
            split = replace(split, groups=merged, group_columns=(*split.group_columns, name))
    if split.group_columns:
        reasons.append("an identifier repeats")
    if not reasons:
        return replace(split, reason="because no identifier repeats and no date orders them")
    reason = "because " + " and ".join(reasons)
    if split.create_scoring_folds():
        return replace(split, reason=reason)
    data.batch.source_info.messages.add(
        f"the score may be too good, {reason} but the rows are split at random"
    )
    return replace(random_split, reason="because another split leaves too little to train on")


def _infer_candidate_columns(data: Dataset) -> dict[str, Column | str]:
    """Return each column, or the reason to drop it. `--drop` does not make rows independent."""
    columns: dict[str, Column | str] = {column.name: column for column in data.columns}
    for name, reason in data.dropped.items():
        with suppress(TableError):  # the user may have dropped it because it is malformed
            columns[name] = infer_column(data.batch[name]) if reason == DROPPED_BY_USER else reason
    return columns


# Identifiers


def _is_entity_name(name: str) -> bool:
    """Return whether `name` is like "patient", "customer_no", "userid" or "id_cliente"."""
    joined = "".join(split_name(name))
    return any(
        word in joined and joined.replace(word, "", 1) in IDENTIFIER_SUFFIXES
        for word in ENTITY_WORDS
    )


def _may_be_identifier(name: str, column: Column | str) -> bool:
    if isinstance(column, str):
        return column == IDENTIFIER_REASON
    has_identifier_name = is_identifier_name(name) or _is_entity_name(name)
    return type(column) is Category or (type(column) is not Date and has_identifier_name)


def _is_repeated_identifier(name: str, codes: Indices) -> bool:
    """Return whether the column `name` has many values, of which new rows will bring others."""
    _, groups, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    if len(sizes) == len(codes):
        return False
    if _is_entity_name(name):
        return len(sizes) >= MIN_ENTITY_COUNT
    evidence = (
        is_identifier_name(name),
        CATEGORY_WORDS.isdisjoint(split_name(name)),
        np.median(sizes[groups]) < MIN_CATEGORY_SIZE,
    )
    return len(sizes) > MAX_CATEGORY_COUNT and sum(map(bool, evidence)) >= 2


def _read_keys(data: Dataset, name: str) -> Any:
    """Return the column `name` as an array of normalized strings, with "" where it is missing."""
    if data.batch.source_info.is_libsvm:
        raise TableError("LIBSVM text has no column to split by. Use --split random.")
    column = infer_column(data.batch[name], "category")
    assert isinstance(column, Category)
    return data.read_values(column)


def _separate_rows(groups: Indices, mask: Any) -> Indices:
    """Return `groups`, renumbered so that each row in `mask` is a group of one."""
    return np.unique(np.where(mask, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]


def _factorize(keys: Iterable[Any]) -> Indices:
    """Return an integer code for each hashable key, in order of first occurrence."""
    codes: dict[Any, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys], np.intp)


def _merge_groups(*groupings: Indices) -> Indices:
    """Return the finest grouping that joins any two rows that one of `groupings` joins."""
    row_count = len(groupings[0])
    leaders = []
    for groups in groupings:
        _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
        leaders.append(first_rows[inverse])
    edges = np.tile(np.arange(row_count), len(leaders)), np.concatenate(leaders)
    graph = sp.coo_array((np.ones(len(edges[0])), edges), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1].astype(np.intp)


# Duplicates


def _find_duplicates(data: Dataset) -> list[Indices]:
    """Return the groups of rows with equal features, and with equal features and target.

    Rows that are equal by chance, as in a table of a few categories, are not grouped: new rows
    will equal them too. A row's chance is the product of its values' frequencies in distinct rows.
    """
    row_count = len(data.y)
    groups = np.zeros(row_count, np.intp)
    column_codes = []
    has_content = np.zeros(row_count, bool)
    for column, values in zip(data.columns, data.values, strict=True):
        if isinstance(column, Features):
            bounds = zip(values.indptr[:-1], values.indptr[1:], strict=True)
            codes = _factorize(
                (values.indices[start:end].tobytes(), values.data[start:end].tobytes())
                for start, end in bounds
            )
            has_content |= np.diff(values.indptr) > 0
        elif isinstance(column, Number):
            codes = np.unique(values, return_inverse=True)[1]
        else:
            codes = _factorize(values)
            has_content |= isinstance(column, Text) & (values != "")
        column_codes.append(codes)
        groups = np.unique(groups * row_count + codes, return_inverse=True)[1]
        if groups.max() == row_count - 1:  # every row is distinct
            return []
    if groups.max() < MAX_CATEGORY_COUNT:
        return []
    distinct_rows = np.unique(groups, return_index=True)[1]
    log_copy_count = np.full(row_count, np.log(row_count))
    log_copy_count[has_content] = -np.inf  # texts and sparse vectors are never equal by chance
    for codes in column_codes:
        log_copy_count += np.log(np.bincount(codes[distinct_rows])[codes] / len(distinct_rows))
    y_codes = np.unique(data.y, return_inverse=True)[1]
    log_y_frequency = np.log(np.bincount(y_codes)[y_codes] / row_count)
    threshold = np.log(MAX_CHANCE_COPIES)
    return [
        _separate_rows(groups, log_copy_count > threshold),
        _separate_rows(groups * row_count + y_codes, log_copy_count + log_y_frequency > threshold),
    ]


# Time


def _find_time_column(data: Dataset, columns: Iterable[Column | str]) -> str | None:
    """Return the name of the column of dates that best orders the rows, in either direction."""
    candidates = []
    for column in columns:
        is_date = isinstance(column, Date)
        if not isinstance(column, Number) or len(data.y) < MIN_TIME_SERIES_ROWS:
            continue
        if not is_date and TIME_WORDS.isdisjoint(split_name(column.name)[-1:]):
            continue
        times = data.read_values(column)
        times = times[~np.isnan(times)]
        time_count = len(np.unique(times))
        if time_count < MIN_TIME_COUNT or len(times) < MIN_ORDERED_FRACTION * len(data.y):
            continue
        steps = np.sign(np.diff(times))
        ordered_fraction = max(np.sum(steps > 0), np.sum(steps < 0)) / np.count_nonzero(steps)
        # Times of day, months and weekdays that restart are cycles, and give no order.
        is_absolute = np.abs(times).max() > 1 if is_date else times.min() > 1000
        if ordered_fraction >= (MIN_ORDERED_FRACTION if is_absolute else 1):
            candidates.append((is_date, ordered_fraction, time_count, column.name))
    return max(candidates)[-1] if candidates else None


def _read_times(data: Dataset, name: str) -> Vector:
    """Return the column `name` as numbers. A missing time is -inf, so its row is never tested."""
    column = next((column for column in data.columns if column.name == name), None)
    inferred = column or infer_column(data.batch[name])
    if isinstance(inferred, str):  # a serial number is an order too
        inferred = infer_column(data.batch[name], "number")
    if not isinstance(inferred, Number):
        raise TableError(f"--split time needs dates or numbers, and {quote(name)} has neither.")
    times = data.read_values(inferred)
    return np.where(np.isnan(times), -np.inf, times)
