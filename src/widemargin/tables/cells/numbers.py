"""Parsing of numbers: 1,234.5 and 1.234,5, (12) and 12-, $5, USD 5, 5% and 5 kg."""

import re
from collections.abc import Iterable
from math import nan
from typing import Any, NamedTuple

from widemargin.tables.cells.batch import DECIMAL_MARKS, Batch, Cells
from widemargin.tables.cells.text import is_missing, memoize, normalize_text, split_name
from widemargin.tables.errors import quote

MAX_MAGNITUDE = 1e150  # its square is still finite
DECIMAL_SAMPLE_ROWS = 200
# Each symbol, with the ISO 4217 codes that it stands for.
CURRENCY_CODES = {
    "$": ("USD", "CAD", "AUD", "NZD", "HKD", "SGD", "TWD", "MXN", "ARS", "CLP", "COP"),
    "€": ("EUR",),
    "£": ("GBP",),
    "¥": ("JPY", "CNY"),
    "₹": ("INR",),
    "₩": ("KRW",),
    "₽": ("RUB",),
    "R$": ("BRL",),
    "US$": ("USD",),
}
# Not any three letters, which would make a number of SKU 123.
CURRENCIES = frozenset(CURRENCY_CODES).union(
    *CURRENCY_CODES.values(),
    ("AED", "CHF", "CZK", "DKK", "EGP", "HUF", "IDR", "ILS", "KES", "MYR", "NGN", "NOK", "PHP"),
    ("PKR", "PLN", "RON", "SAR", "SEK", "THB", "TRY", "UAH", "VND", "ZAR"),
)

_CURRENCY = "|".join(map(re.escape, sorted(CURRENCIES)))
_NUMBER = re.compile(
    rf"""(?P<bracket>\()? (?P<sign>[-+])? (?:(?P<prefix>{_CURRENCY})\ ?(?P<inner_sign>-)?)?
    (?P<digits>[.,]?\d(?:[\d.,'\ ]{{0,400}}[\d.])?) (?P<exponent>[eE][-+]?\d+)? (?P<last_sign>-)?
    \ ?(?P<suffix>% | {_CURRENCY} |
        (?:(?:sq|square|cu|cubic|fl)\.?\ )? (?:°|[^\W\d_]){{1,12}}[23]?
        (?:/[^\W\d_]{{1,6}}[23]?)? \.?)?
    (?(bracket)\))""",
    re.VERBOSE,
)
_DIGIT_PATTERNS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([, ']\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?"),
}
_TO_FLOAT_SYNTAX = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


class ParsedNumber(NamedTuple):
    values: dict[str, float]  # under each decimal mark for which the text is valid
    unit: str


@memoize
def parse_number(cell: Any) -> ParsedNumber | None:
    if isinstance(cell, int | float):
        return ParsedNumber(dict.fromkeys(DECIMAL_MARKS, float(cell)), "")
    if not (match := _NUMBER.fullmatch(normalize_text(cell))):
        return None
    digits = match["digits"]
    exponent = match["exponent"] or ""
    sign = "-" if match["bracket"] or "-" in match.group("sign", "inner_sign", "last_sign") else ""
    values = {}
    for mark, pattern in _DIGIT_PATTERNS.items():
        mantissa = digits.translate(_TO_FLOAT_SYNTAX[mark])
        # Scientific notation has no thousands separators.
        if pattern.fullmatch(digits) and not (exponent and len(mantissa) != len(digits)):
            values[mark] = float(sign + mantissa + exponent)
    unit = (match["prefix"] or "") + (match["suffix"] or "")
    return ParsedNumber(values, unit) if values else None


def find_decimal_mark(values: Iterable[Any]) -> str | None:
    """Return the mark of the first number that is valid under only one."""
    for cell in values:
        has_mark = isinstance(cell, str) and ("." in cell or "," in cell)
        if has_mark and (number := parse_number(cell)) and len(number.values) == 1:
            return next(iter(number.values))
    return None


def select_majority_mark(column_decimals: dict[str, str]) -> str:
    """Return the decimal mark of most columns, or "" if there are none."""
    return max(DECIMAL_MARKS, key=list(column_decimals.values()).count) if column_decimals else ""


def detect_decimal_marks(batch: Batch) -> None:
    """Record the mark that each column shows. The other columns get the training file's marks,
    or, if any column contradicts those, the mark of the majority."""
    info = batch.source_info
    if info.options.decimal or info.is_libsvm:
        return
    for name, values in batch.columns.items():
        if mark := find_decimal_mark(values[:DECIMAL_SAMPLE_ROWS]):
            info.column_decimals[name] = mark
    training = info.options.conventions
    marks = info.column_decimals
    if all(marks[name] == training.column_decimals.get(name, training.decimal) for name in marks):
        info.column_decimals = training.column_decimals | marks
    else:
        info.decimal = select_majority_mark(marks)


def is_same_unit(first: str, second: str) -> bool:
    """Return whether two units are equal, as day and days or $ and USD are, but not m and ms."""
    shorter, longer = sorted((first.rstrip("."), second.rstrip(".")), key=len)
    return (
        longer == shorter
        or (len(shorter) > 2 and longer == shorter + "s")
        or first in CURRENCY_CODES.get(second, ())
        or second in CURRENCY_CODES.get(first, ())
    )


def is_implied_unit(unit: str, column_name: str) -> bool:
    """Return whether numbers with no unit in this column can be assumed to be in `unit`."""
    name_words = split_name(column_name)
    if unit == "%":
        return "%" in column_name or bool({"pct", "percent", "percentage"} & set(name_words))
    unit_words = split_name(unit)
    return not unit or unit in CURRENCIES or name_words[-len(unit_words) :] == unit_words


def read_numbers(cells: Cells, unit: str = "") -> list[float]:
    """Return each cell's value in `unit`, or NaN where it is missing."""
    info = cells.source_info
    mark = info.column_decimals.get(cells.name, info.decimal)
    if mark == "." and unit != "%":
        try:
            values = list(map(float, cells.values))
            if sum(map(abs, values)) < MAX_MAGNITUDE:
                return values
        except TypeError, ValueError, OverflowError:
            pass
    if not info.options.decimal and (column_mark := find_decimal_mark(cells.values)):
        mark = info.column_decimals[cells.name] = column_mark
    numbers = {cell: _read_number(cell, cells, mark, unit) for cell in dict.fromkeys(cells.values)}
    if unit == "%" and not is_implied_unit(unit, cells.name):
        _check_not_fractions(cells, numbers)
    return list(map(numbers.__getitem__, cells.values))


def _read_number(cell: Any, cells: Cells, mark: str | None, unit: str) -> float:
    if mark == "." or type(cell) is float:
        try:
            if abs(value := float(cell)) < MAX_MAGNITUDE:
                return value
        except TypeError, ValueError, OverflowError:
            pass
    if is_missing(cell):
        return nan
    if not (number := parse_number(cell)):
        hint = f"Correct it, or pass --missing {quote(cell)} if it stands for a missing value."
        raise cells.create_error(cell, f"is not a number. {hint}")
    has_other_unit = number.unit and not is_same_unit(number.unit, unit)
    if has_other_unit and (unit or not is_implied_unit(number.unit, cells.name)):
        expected = f"are in {quote(unit)}" if unit else "have no unit"
        problem = f"is in {quote(number.unit)}, but the column's numbers {expected}."
        raise cells.create_error(cell, problem)
    if len(set(number.values.values())) > 1:
        value = number.values[mark or _assume_decimal_point(cell, cells, number)]
    else:
        value = next(iter(number.values.values()))
    if abs(value) >= MAX_MAGNITUDE:
        raise cells.create_error(cell, f"exceeds {MAX_MAGNITUDE:g}. Correct it, or empty the cell.")
    return value


def _assume_decimal_point(cell: str, cells: Cells, number: ParsedNumber) -> str:
    """1.234 is a fraction among values like it, but beside 987 it could equally be 1234."""
    texts = map(normalize_text, cells.values)
    if "," in cell or any(len(text) > 1 and text.isdecimal() for text in texts):
        raise cells.create_error(
            cell,
            f"could be {number.values['.']:g} or {number.values[',']:g}, and no other number "
            "shows which mark is the decimal one. Pass --decimal . or --decimal ,",
        )
    return "."


def _check_not_fractions(cells: Cells, numbers: dict[Any, float]) -> None:
    """A workbook stores 12% as 0.12, and its CSV export as 12%."""
    nonzero_cells = [cell for cell, value in numbers.items() if abs(value) > 0]
    if nonzero_cells and all(
        "%" not in normalize_text(cell) and abs(numbers[cell]) < 1 for cell in nonzero_cells
    ):
        raise cells.create_error(
            nonzero_cells[0],
            "could be a percentage or a fraction, and the model was trained on percentages. "
            "Write the column with % signs.",
        )
