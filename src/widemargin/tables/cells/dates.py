"""Parsing of dates and times, as days since 1970 in UTC."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from math import nan
from typing import Any

from dateutil import parser

from widemargin.tables.cells.batch import DATE_ORDERS, Cells
from widemargin.tables.cells.text import is_missing, memoize, normalize_text
from widemargin.tables.errors import quote

EPOCH = datetime(1970, 1, 1)
SECONDS_PER_DAY = 86400
EPOCH_SERIAL = 25569  # spreadsheets count days from the end of 1899
MIN_SERIAL, MAX_SERIAL = 10_000, 80_000  # the years 1927 and 2119
FIRST_TWO_DIGIT_YEAR = 1950  # as in RFC 5322: 50 is 1950, and 49 is 2049

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_ZONE = r"(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)"
_TIMESTAMP = re.compile(
    rf"""(?P<day>
        \d{{4}}[-/.]\d\d?[-/.]\d\d? | \d{{4}}-\d\d
      | \d{{8}}T\d\d(?:\d\d(?:\d\d(?:[.,]\d+)?)?)?{_ZONE}? | \d{{8}}(?=[T\ ]\d\d:)
      | (?P<first>\d\d?)[-/](?P<second>\d\d?)[-/](?:\d{{4}}|\d\d)
      | (?P<dotted>\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d)
      | (?:[a-z]{{3,9}},?\ )?
        (?:\d\d?(?:\.|st|nd|rd|th)?[-\ ]?{_MONTH}[-\ ,]*(?:\d{{4}}|\d\d)
          |{_MONTH}[-\ ](?:\d\d?(?:st|nd|rd|th)?,?\ )?\d{{4}})
    )?
    (?:(?:^|T|,?\ )(?P<time>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\ ?[ap]m)?(?:\ ?{_ZONE})?))?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# In English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH_NAMES = (
    "january januar jänner janvier enero gennaio janeiro januari",
    "february februar février febrero febbraio fevereiro februari",
    "march märz mrz mars marzo março maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre diciembre dicembre dezembro",
)
_MONTH_NUMBERS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, None)
    if name[:length] != "jui"  # juin or juillet
}
_NAMED_MONTH = r"(?P<month>[^\W\d]{3,10})\.?"
_CLOCK = r"(?P<clock>,? \d.*)?"
# Other locales' formats, which `_convert_to_iso` rewrites.
_LOCAL_DATES = (
    rf"(?P<year>\d{{4}})[.年년] ?(?P<month>\d\d?)[.月월] ?(?P<day>\d\d?)[.日일]?{_CLOCK}",
    rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{{4}})\.?{_CLOCK}",
    rf"(?P<day>\d\d?)\.?[- ](?:de )?{_NAMED_MONTH}[- ](?:de )?(?P<year>\d{{4}}|\d\d){_CLOCK}",
)
_PERIODS = (
    rf"{_NAMED_MONTH}(?:[- ](?=\d{{4}})|-)(?P<year>\d{{4}}|\d\d)",
    r"(?P<month>\d\d)/(?P<year>(?:19|20)\d\d)",
    r"(?P<year>(?:19|20)\d\d)(?:/(?=\d\d)|M|年)(?P<month>\d\d?)月?",
    r"(?P<year>\d{4})[- ]?Q(?P<quarter>[1-4])",
    r"Q(?P<quarter>[1-4])[-/ ](?P<year>\d{4})",
    r"(?P<year>\d{4})-?W(?P<week>\d\d)",
)
_LOCAL_PATTERNS = [re.compile(pattern) for pattern in _LOCAL_DATES + _PERIODS]


class _FixedCentury(parser.parserinfo):
    """dateutil's default century depends on the current year, so predictions would drift."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        return FIRST_TWO_DIGIT_YEAR + (year - FIRST_TWO_DIGIT_YEAR) % 100


_PARSER = parser.parser(_FixedCentury())


@memoize
def _parse_seconds(text: str, day_first: bool = False) -> float:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        timestamp = _PARSER.parse(text, default=EPOCH, dayfirst=day_first)
    return (timestamp - EPOCH.replace(tzinfo=timestamp.tzinfo and UTC)) / timedelta(seconds=1)


def is_period(cell: Any) -> bool:
    """Return whether a cell is written as a month, a quarter or a week."""
    return any(re.fullmatch(pattern, normalize_text(cell)) for pattern in _PERIODS)


def _convert_to_iso(text: str) -> str:
    """Return a local date, or a period's first day, as year-month-day, or else ""."""
    if not (match := next(filter(None, (p.fullmatch(text) for p in _LOCAL_PATTERNS)), None)):
        return ""
    fields = match.groupdict("")
    year = _PARSER.info.convertyear(int(fields["year"]), len(fields["year"]) == 4)
    if "week" in fields:
        with suppress(ValueError):
            return str(date.fromisocalendar(year, int(fields["week"]), 1))
        return ""
    month = fields.get("month") or str(3 * int(fields["quarter"]) - 2)
    month_number = int(month) if month.isdecimal() else _MONTH_NUMBERS.get(month.lower(), 0)
    if not 1 <= month_number <= 12:
        return ""
    clock = fields.get("clock", "")
    clock = clock if ":" in clock else clock.replace(".", ":")  # 18.30 in Finland
    return f"{year:04}-{month_number:02}-{int(fields.get('day', 1)):02}{clock}"


@memoize
def parse_date(cell: Any) -> dict[str, float] | None:
    """Return the cell's value under each of `DATE_ORDERS` that is valid, or None if none is."""
    text = normalize_text(cell)
    return _parse_timestamp(text) or _parse_timestamp(_convert_to_iso(text))


def _parse_timestamp(text: str) -> dict[str, float] | None:
    if not text or not (match := _TIMESTAMP.fullmatch(text)):
        return None
    try:
        # Day and time are parsed separately, because each repeats far more often than the pair.
        time = _parse_seconds(f"1970-01-01 {match['time']}") if match["time"] else 0.0
        if not match["first"]:
            day = _parse_seconds(match["day"], bool(match["dotted"])) if match["day"] else 0.0
            return dict.fromkeys(DATE_ORDERS, (day + time) / SECONDS_PER_DAY)
        months = zip(DATE_ORDERS, (match["second"], match["first"]), strict=True)
        return {
            order: (_parse_seconds(match["day"], order == "day-first") + time) / SECONDS_PER_DAY
            for order, month in months
            if int(month) <= 12
        } or None
    except ValueError, OverflowError:
        return None


def parse_numeric_date(cell: Any) -> float | None:
    """Parse a spreadsheet's serial number, 20240131 or 20240131183000, in a column of dates."""
    text = normalize_text(cell)
    with suppress(ValueError):
        if MIN_SERIAL < (serial := float(text.replace(",", "."))) < MAX_SERIAL:
            return round((serial - EPOCH_SERIAL) * SECONDS_PER_DAY) / SECONDS_PER_DAY
        if re.fullmatch(r"[1-9]\d{7}(\d{6})?", text):
            return _parse_seconds(f"{text[:8]}T{text[8:] or '00'}") / SECONDS_PER_DAY
    return None


def detect_date_order(cells: Cells) -> str:
    """Return the `dates` option, or the order of the first unambiguous date, or else ""."""
    detected_orders = cells.source_info.date_orders
    if order := cells.source_info.options.dates or detected_orders.get(cells.name):
        return order
    for cell in cells.values:
        if (values := parse_date(cell)) and len(values) == 1:
            return detected_orders.setdefault(cells.name, next(iter(values)))
    return ""


def read_dates(cells: Cells, training_order: str = "") -> list[float]:
    """Return each cell's value, or NaN. `training_order` applies if the column shows no order."""
    if not (order := detect_date_order(cells)) and (order := training_order):
        candidates = filter(None, map(parse_date, cells.values))
        if any(len(set(values.values())) > 1 for values in candidates):
            cells.source_info.messages.add(f"read {quote(cells.name)} as {order}, as in training")
    days = {cell: _read_date(cell, cells, order) for cell in dict.fromkeys(cells.values)}
    return list(map(days.__getitem__, cells.values))


def _read_date(cell: Any, cells: Cells, order: str) -> float:
    if is_missing(cell):
        return nan
    if not (values := parse_date(cell)):
        if (value := parse_numeric_date(cell)) is not None:
            return value
        problem = "is not a date. Write it like 2024-01-31, or empty the cell."
    elif order in values:
        return values[order]
    elif order:
        problem = f"cannot be {order}, as the column's other dates are. Correct it."
    elif len(set(values.values())) == 1:
        return next(iter(values.values()))
    else:
        problem = (
            "could have the day or the month first, and no other date shows which. "
            "Pass --dates day-first or --dates month-first."
        )
    raise cells.create_error(cell, problem)
