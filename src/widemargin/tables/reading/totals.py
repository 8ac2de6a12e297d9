"""Detection of rows of totals and subtotals, by their labels and by their sums."""

import re
from collections.abc import Collection, Iterator
from math import isclose
from typing import Any

from widemargin.tables.cells.numbers import parse_number
from widemargin.tables.cells.text import is_missing, normalize_name, to_text

type Rows = Collection[list[Any]]

TOTAL_TOLERANCE = 0.005  # relative; the cells may be rounded for display
MIN_ROWS_FOR_ONE_SUM = 10  # with fewer, one column can equal its sum by chance
LABEL_COLUMN_COUNT = 3  # the leading columns, in which a subtotal's label is searched for

_TOTAL_WORD = (
    r"(?:grand|sub|sous-?)?(?:total[es]?|totaal)|sum|suma|(?:zwischen|gesamt)?(?:summe|ergebnis)"
    r"|gesamt|razem|celkem|toplam|итого?|всего|σύνολο|[合小総总][計计]|集計|汇总|합계|소계"
)
_TOTAL_LABEL = re.compile(rf"(?:{_TOTAL_WORD}):?", re.I)
# "North Total" or "Total for North"
_SUBTOTAL_LABEL = re.compile(rf"(?:.{{1,40}} )?(?:{_TOTAL_WORD})\b.{{0,40}}", re.I)


def _is_subtotal_label(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_SUBTOTAL_LABEL.fullmatch(cell))


def has_subtotal_label(row: list[Any]) -> bool:
    """Return whether `row` has numbers, and no text but a label with a word such as "Total"."""
    return (
        any(map(_is_subtotal_label, row[:LABEL_COLUMN_COUNT]))
        and len(_find_text_columns(row)) == 1
        and any(map(parse_number, row))
    )


def has_total_label(row: list[Any], rows_above: Rows) -> bool:
    """Return whether `row` is a label such as "Total" followed only by numbers."""
    first_filled = next(filter(str.strip, map(to_text, row)), "")
    is_total = _TOTAL_LABEL.fullmatch(normalize_name(first_filled))
    return bool(is_total) and _has_only_unique_label(row, rows_above)


def is_unlabelled_total(row: list[Any], rows_above: Rows) -> bool:
    """Return whether the sums alone show `row` to be a total, whatever its label is."""
    if len(rows_above) < MIN_ROWS_FOR_ONE_SUM or not _has_only_unique_label(row, rows_above):
        return False
    columns = _find_number_columns(row)
    for mark in ".,":
        sum_count = 0
        for column in columns:
            total = _read_number(row[column], mark)
            # In a row of data this fails after a few rows, so the column is seldom parsed.
            if all(abs(value) < abs(total) for value in _read_nonzeros(rows_above, column, mark)):
                values = list(_read_nonzeros(rows_above, column, mark))
                is_sum = isclose(total, sum(values), rel_tol=TOTAL_TOLERANCE)
                sum_count += is_sum and len(values) >= MIN_ROWS_FOR_ONE_SUM
        if 2 * sum_count > len(columns):
            return True
    return False


def is_sum_of_rows(row: list[Any], rows_above: Rows, is_complete: bool) -> bool:
    """Return whether the numbers in `row` are column sums.

    Unless `is_complete`, `rows_above` are only the last of the rows, so a sum may be exceeded.
    """
    columns = _find_number_columns(row)
    for mark in ".,":
        match_count = 0
        for column in columns:
            total = _read_number(row[column], mark)
            values = list(_read_nonzeros(rows_above, column, mark))
            column_sum = sum(values)
            is_largest = abs(total) > max(map(abs, values), default=0)
            is_sum = isclose(total, column_sum, rel_tol=TOTAL_TOLERANCE)
            if is_sum or (not is_complete and is_largest and abs(total) > abs(column_sum)):
                if is_largest and len(values) >= MIN_ROWS_FOR_ONE_SUM:
                    return True
                match_count += len(values) > 1
        if 2 * match_count > len(columns):
            return True
    return not columns


def _has_only_unique_label(row: list[Any], rows_above: Rows) -> bool:
    """Return whether `row` has at most one text, and no row above has it in that column."""
    columns = _find_text_columns(row)
    return len(columns) < 2 and all(cells[i] != row[i] for i in columns for cells in rows_above)


def _find_text_columns(row: list[Any]) -> list[int]:
    return [i for i, cell in enumerate(row) if not is_missing(cell) and not parse_number(cell)]


def _find_number_columns(row: list[Any]) -> list[int]:
    return [i for i, cell in enumerate(row) if not is_missing(cell) and parse_number(cell)]


def _read_number(cell: Any, mark: str) -> float:
    number = parse_number(cell)
    return number.values.get(mark, 0.0) if number else 0.0


def _read_nonzeros(rows: Rows, column: int, mark: str) -> Iterator[float]:
    values = (_read_number(cells[column], mark) for cells in rows)
    return (value for value in values if abs(value) > 0)  # also drops NaN
