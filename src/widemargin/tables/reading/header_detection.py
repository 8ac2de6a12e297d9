"""Detection of the rows that are not data: titles, the header and units."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median_high
from typing import Any

from widemargin.tables.cells.dates import is_period, parse_date
from widemargin.tables.cells.numbers import parse_number
from widemargin.tables.cells.text import is_missing, normalize_name, normalize_text, to_text

type Row = tuple[int, list[Any]]  # its number, and its cells

SAMPLE_ROWS = 200  # from which the separator and the header are detected
MAX_TITLE_ROWS = 50
MAX_UNIT_LENGTH = 7
MIN_VALUE_FRACTION = 0.8  # of the cells in a column of numbers or dates
COMMENT_PREFIXES = ("#", "```")


def count_filled(cells: Sequence[Any]) -> int:
    return sum(bool(to_text(cell).strip()) for cell in cells)


def find_table_start(
    rows: list[list[Any]], expected_names: Collection[str], header: bool | None
) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row is a header."""
    filled_counts = list(map(count_filled, rows))
    if header is not False:
        start = _find_expected_header(rows, filled_counts, expected_names)
        if start is not None:
            return start, True
    median_filled = median_high(filled_counts)
    median_length = median_high(map(len, rows))

    def is_title(row: list[Any], filled_count: int) -> bool:
        if len(row) < median_length:
            is_comment = to_text(row[0]).startswith(COMMENT_PREFIXES)
            return is_comment or filled_count <= min(2, median_filled - 1)
        return 2 * filled_count <= median_filled and not any(map(_is_value, row))

    start = next((i for i, row in enumerate(rows) if not is_title(row, filled_counts[i])), 0)
    # A model that was trained with no header expects none.
    is_unnamed = expected_names and all(re.fullmatch(r"column\d+", n) for n in expected_names)
    return start, _is_header(rows[start:], not is_unnamed) if header is None else header


def _find_expected_header(
    rows: list[list[Any]], filled_counts: list[int], expected_names: Collection[str]
) -> int | None:
    """Return the index of the row with the most `expected_names`, if it can be the header."""
    all_keys = set(map(normalize_name, expected_names))
    keys = {normalize_name(name) for name in expected_names if not _is_value(name)}
    # Names that are numbers prove nothing singly. One of the names, the target, may be absent.
    if len(all_keys.intersection(map(normalize_name, rows[0]))) >= max(len(all_keys) - 1, 2):
        keys = all_keys
    matches = [
        [index for index, cell in enumerate(row) if normalize_name(cell) in keys]
        for row in rows[:MAX_TITLE_ROWS]
    ]
    best = max(range(len(matches)), key=lambda index: (len(matches[index]), filled_counts[index]))
    is_header = (
        any(not _is_repeated_below(rows[best:], column) for column in matches[best])
        and 2 * filled_counts[best] > median_high(filled_counts[best:])
        and all(
            filled_counts[index] < filled_counts[best] or not any(map(_is_value, rows[index]))
            for index in range(best)
        )
    )
    return best if is_header else None


def _is_header(rows: list[list[Any]], default: bool) -> bool:
    """`default` decides for a table of only text, where nothing distinguishes a header."""
    first_row = list(enumerate(rows[0]))
    if any(_is_repeated_below(rows, column) and not _is_value(cell) for column, cell in first_row):
        return False
    cells_above_values = [
        cell
        for column, cell in first_row
        if not is_missing(cell) and (_is_value_column(rows[1:], column) or len(rows) == 1)
    ]
    values = [normalize_text(cell) for cell in cells_above_values if _is_value(cell)]
    if len(values) > 2 and all(map(str.isdecimal, values)):  # 0, 1, 2 or 2021, 2022, 2023
        return all(int(right) == int(left) + 1 for left, right in pairwise(values))
    if len(rows) == 1 or not cells_above_values:
        return default and not values
    return 2 * len(values) <= len(cells_above_values)


def is_units_row(row: list[Any], rows_below: list[list[Any]]) -> bool:
    """Return whether `row` has text above the numeric columns, and nothing above the others."""
    texts = {column: text for column, text in enumerate(map(normalize_text, row)) if text}
    return (
        not any(map(_is_value, row))
        and any(not is_missing(text) or text == "-" for text in texts.values())
        and all(_is_value_column(rows_below, column) or texts[column] == "-" for column in texts)
        and any(_is_value_column(rows_below, column) for column in texts)
    )


def _is_value(cell: Any) -> bool:
    """Return whether a cell is a number or a date, which a column's name seldom is."""
    if number := parse_number(cell):  # but "2019 population" is a name
        return len(number.unit.partition("/")[0]) <= MAX_UNIT_LENGTH
    return bool(parse_date(cell)) and not is_period(cell)  # "Jan-24" often names a column


def _is_value_column(rows: list[list[Any]], column: int) -> bool:
    cells = [row[column] for row in rows if column < len(row) and not is_missing(row[column])]
    return bool(cells) and sum(map(_is_value, cells)) >= MIN_VALUE_FRACTION * len(cells)


def _is_repeated_below(rows: list[list[Any]], column: int) -> bool:
    """Return whether the first row's cell occurs again in its column."""
    cell = rows[0][column]
    return bool(normalize_text(cell)) and any(r[column : column + 1] == [cell] for r in rows[1:])
