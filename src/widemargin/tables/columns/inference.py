"""Inference of a column's kind from its cells and its name, or of a reason to drop it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import islice
from typing import Any

import numpy as np

from widemargin.tables.cells.batch import Cells
from widemargin.tables.cells.dates import detect_date_order, parse_date, parse_numeric_date
from widemargin.tables.cells.numbers import (
    is_implied_unit,
    is_same_unit,
    parse_number,
    read_numbers,
)
from widemargin.tables.cells.text import (
    BOOLEAN_TEXTS,
    is_missing,
    normalize_category,
    normalize_text,
    split_name,
    split_words,
)
from widemargin.tables.columns.kinds import Boolean, Category, Column, Date, Number, Text
from widemargin.tables.columns.sentinels import detect_sentinels
from widemargin.tables.errors import TableError, quote

type CellCounts = dict[Any, int]

KIND_NAMES = ("number", "category", "boolean", "date", "text")
IDENTIFIER_REASON = "it looks like an identifier"
MAX_SAMPLED_VALUES = 2000  # distinct ones; reading the column then validates the rest
MIN_ROWS_FOR_UNIQUENESS = 20  # in fewer rows, values are all distinct by chance
MAX_INVALID_FRACTION = 0.02  # of cells; so few words among numbers are errors, not categories
MAX_SMALL_CARDINALITY = 20
MIN_ROWS_PER_CODE = 5  # on average
MIN_ROWS_PER_SPELLING = 3  # a rarer spelling is a typing error

# The last word of a column's name.
IDENTIFIER_WORDS = frozenset({"id", "uuid", "guid", "key", "ref", "phone", "email"})
SERIAL_WORDS = frozenset({"no", "nr", "num", "number", "row", "code", "index", "idx"})
CODE_WORDS = frozenset({"id", "code", "zip", "zipcode", "postcode"})
QUANTITY_WORDS = frozenset(
    {"x", "t", "time", "year", "month", "week", "day", "hour", "age", "step"}
)


def infer_column(cells: Cells, kind: str | None = None) -> Column | str:
    """Return the unfitted column, or the reason to drop it. `kind` overrides the inference."""
    if not kind and _holds_fractional_floats(cells):
        return _create_number(cells, np.array(read_numbers(cells)), "", is_requested=False)
    counts = Counter(cells.values)
    if kind:
        return _create_column(cells, counts, kind)
    present = {cell: count for cell, count in counts.items() if normalize_text(cell)}
    sample = list(islice(present, MAX_SAMPLED_VALUES))
    keys = {normalize_category(cell, exact_codes=True) for cell in sample}
    if not keys:
        return "it is empty"
    if len(keys) == 1 and len(present) == len(counts) and not is_case_sensitive(counts):
        return "it is the same in every row"
    if _is_saved_index(cells, keys):
        return "it is a data frame's index"
    if are_booleans(keys) and not keys <= {"0", "1"}:
        return Boolean(cells.name)
    row_count = sum(present.values())
    uniqueness = len(present) / row_count if row_count >= MIN_ROWS_FOR_UNIQUENESS else 0
    has_fractions = any("." in key and parse_number(key) for key in keys)
    if uniqueness > 0.5 and is_identifier_name(cells.name) and not has_fractions:
        return IDENTIFIER_REASON
    is_categorical = cells.name in cells.source_info.categorical_columns
    if not is_categorical and _is_date_column(cells, present):
        return _create_column(cells, counts, "date")
    is_categorical = (
        is_categorical
        or (_get_last_word(cells.name) in CODE_WORDS and uniqueness <= 0.5 and not has_fractions)
        or (len(keys) * MIN_ROWS_PER_CODE <= row_count and are_codes(present, min_digits=3))
    )
    if not is_categorical and (unit := infer_number_unit(cells, present)) is not None:
        values = np.array(read_numbers(cells, unit))
        if uniqueness == 1 and not has_fractions and _is_serial_number(cells.name, values, unit):
            return IDENTIFIER_REASON
        return _create_number(cells, values, unit, is_requested=False)
    texts = list(map(normalize_text, sample))
    if (
        len(present) > MAX_SMALL_CARDINALITY
        and uniqueness > 0.1
        and any(" " in text or not text.isascii() for text in texts[:100])
        and np.mean([len(split_words(text)) for text in texts]) >= 3
    ):
        return Text(cells.name)
    return IDENTIFIER_REASON if uniqueness > 0.9 else _create_column(cells, counts, "category")


def _holds_fractional_floats(cells: Cells) -> bool:
    """Return whether the cells are plainly measurements, which need not be examined as text."""
    if cells.name in cells.source_info.categorical_columns or set(map(type, cells.values)) != {
        float
    }:
        return False
    sample = Counter(cells.values[:MAX_SAMPLED_VALUES])
    return sum(value % 1 > 0 for value in sample) > 1 and not _is_date_column(cells, sample)


def _create_column(cells: Cells, counts: CellCounts, kind: str) -> Column:
    match kind:
        case "number":
            unit = find_most_common_unit(counts)
            values = np.array(read_numbers(cells, unit))
            return _create_number(cells, values, unit, is_requested=True)
        case "date":
            return Date(cells.name, order=detect_date_order(cells))
        case "category":
            return Category(cells.name, is_case_sensitive(counts), has_colliding_codes(counts))
        case "boolean":
            return Boolean(cells.name)
        case "text":
            return Text(cells.name)
    raise TableError(f"{quote(kind)} is not a kind of column. Use one of {', '.join(KIND_NAMES)}.")


def _create_number(cells: Cells, values: Any, unit: str, is_requested: bool) -> Number:
    override = f"--kind {quote(cells.name + '=number')}"
    sentinels = detect_sentinels(cells, values, override, is_requested)
    return Number(cells.name, unit, sentinels=sentinels)


def _get_last_word(name: str) -> str:
    return "".join(split_name(name)[-1:])


def is_identifier_name(name: str) -> bool:
    return _get_last_word(name) in IDENTIFIER_WORDS


def are_booleans(keys: set[str]) -> bool:
    """Return whether all `keys` mean yes or no. F, N and T together are three categories."""
    letters = {key for key in keys if len(key) == 1 and key.isalpha()}
    return keys <= BOOLEAN_TEXTS.keys() and (letters <= {"t", "f"} or letters <= {"y", "n"})


def is_case_sensitive(counts: CellCounts) -> bool:
    """Return whether letter case distinguishes short values, as in "Aa" and "AA"."""
    spellings = defaultdict(set)
    for cell, count in counts.items():
        if count >= MIN_ROWS_PER_SPELLING and len(key := normalize_category(cell)) <= 2:
            spellings[key].add(normalize_category(cell, case_sensitive=True))
    colliding_keys = {key for key, variants in spellings.items() if len(variants) > 1}
    return bool(colliding_keys - BOOLEAN_TEXTS.keys() - {"m", "ok"})


def has_colliding_codes(cells: Collection[Any]) -> bool:
    """Return whether two cells are different codes with the same value, as 1.1 and 1.10 are."""
    exact_keys = {normalize_category(cell, exact_codes=True) for cell in cells}
    return len(exact_keys) > len(set(map(normalize_category, cells)))


def are_codes(counts: CellCounts, min_digits: int) -> bool:
    """Return whether numbers are written as codes: integers of at least `min_digits` digits with
    leading zeros, or a small set of values in which two collide."""
    texts = [normalize_text(cell) for cell in _sample_present_cells(counts)]
    if all(map(str.isdecimal, texts)) and any(t[0] == "0" and len(t) >= min_digits for t in texts):
        return True
    return len(counts) <= MAX_SMALL_CARDINALITY and has_colliding_codes(
        [cell for cell, count in counts.items() if count >= MIN_ROWS_PER_SPELLING]
    )


def _sample_present_cells(counts: CellCounts) -> CellCounts:
    present = ((cell, count) for cell, count in counts.items() if not is_missing(cell))
    return dict(islice(present, MAX_SAMPLED_VALUES))


def find_most_common_unit(counts: CellCounts) -> str:
    units = Counter[str]()
    for cell, count in _sample_present_cells(counts).items():
        if number := parse_number(cell):
            units[number.unit] += count
    return units.most_common(1)[0][0] if units else ""


def _are_all_valid(cells: Cells, counts: CellCounts, invalid_cells: list[Any], kind: str) -> bool:
    """Return whether no cell is invalid, and raise if only a few among many valid ones are."""
    if not invalid_cells:
        return bool(counts)
    invalid_row_count = sum(counts[cell] for cell in invalid_cells)
    valid_count = len(counts) - len(invalid_cells)
    is_rare = invalid_row_count <= max(1, MAX_INVALID_FRACTION * sum(counts.values()))
    if (is_rare and valid_count > max(4, 2 * len(invalid_cells))) or (
        len(invalid_cells) <= 3 and valid_count > MAX_SMALL_CARDINALITY
    ):
        raise cells.create_error(
            invalid_cells[0],
            f"is not a {kind} like the rest. Correct it, pass --missing {quote(invalid_cells[0])} "
            f"if it stands for a missing value, or pass --kind {quote(cells.name + '=category')} "
            "(for the target, --task classification).",
        )
    return False


def infer_number_unit(cells: Cells, counts: CellCounts) -> str | None:
    """Return the unit of a column of numbers, usually "", or None for any other column."""
    counts = _sample_present_cells(counts)
    unit = find_most_common_unit(counts)
    valid_units = {unit, ""} if unit == "%" or is_implied_unit(unit, cells.name) else {unit}

    def is_valid(cell: Any) -> bool:
        number = parse_number(cell)
        return number is not None and (
            any(is_same_unit(number.unit, valid_unit) for valid_unit in valid_units)
            or (not unit and is_implied_unit(number.unit, cells.name))
        )

    invalid_cells = [cell for cell in counts if not is_valid(cell)]
    return unit if _are_all_valid(cells, counts, invalid_cells, "number") else None


def _is_date_column(cells: Cells, counts: CellCounts) -> bool:
    counts = _sample_present_cells(counts)
    has_date_name = {"date", "datetime", "timestamp"}.intersection(split_name(cells.name))
    if has_date_name and counts and all(parse_numeric_date(cell) is not None for cell in counts):
        return True
    if not any(map(parse_date, islice(counts, 20))):
        return False
    return _are_all_valid(cells, counts, [cell for cell in counts if not parse_date(cell)], "date")


def _is_saved_index(cells: Cells, keys: set[str]) -> bool:
    """Return whether this is an unnamed pandas index, which repeats after a concatenation."""
    if re.fullmatch(r"__index_level_\d+__", cells.name):
        return True
    is_unnamed = cells.source_info.has_header and cells.name in ("column1", "Unnamed: 0")
    if not is_unnamed or not all(map(str.isdecimal, keys)):
        return False
    values = np.array(read_numbers(cells))
    return len(np.unique(values)) > len(values) / 2 or np.mean(np.diff(values) == 1) > 0.8


def _is_serial_number(name: str, values: Any, unit: str) -> bool:
    """Return whether distinct integers number the rows, by their name or their density."""
    last_word = _get_last_word(name)
    if last_word in SERIAL_WORDS:
        return True
    is_dense = np.nanmax(values) - np.nanmin(values) < 1.1 * len(values)
    return bool(is_dense) and not unit and last_word not in QUANTITY_WORDS
