from datetime import UTC, date, datetime

import pytest
from table_samples import make_cells

from widemargin.tables.cells.dates import parse_date, read_dates
from widemargin.tables.errors import TableError


def count_days(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp() / 86400


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31", "2024/1/31", "31/01/2024", "1/31/2024", "31.01.2024", "31-Jan-24"),
        *("31 Jan 2024", "January 31, 2024", "20240131", 45322, date(2024, 1, 31)),
    ],
)
def test_date_formats_are_parsed(cell):
    assert read_dates(make_cells(cell)) == [count_days(2024, 1, 31)]


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31T18:30:00Z", "2024-02-01 00:00:00+05:30", "1/31/2024 6:30 PM"),
        *("20240131T1830", "20240131T183000.000Z", "20240201T000000+0530", "20240131 18:30"),
        20240131183000,
    ],
)
def test_timestamps_are_converted_to_utc(cell):
    assert read_dates(make_cells(cell)) == [count_days(2024, 1, 31, 18, 30)]


@pytest.mark.parametrize(
    ("cell", "year"),
    [("31/01/50", 1950), ("1/31/49", 2049), ("31-Jan-72", 1972), ("31.01.00", 2000)],
)
def test_two_digit_years_are_between_1950_and_2049(cell, year):
    assert read_dates(make_cells(cell)) == [count_days(year, 1, 31)]


def test_order_of_day_and_month_is_detected_or_requested():
    assert read_dates(make_cells("01/02/2024", "13/02/2024"))[0] == count_days(2024, 2, 1)
    assert read_dates(make_cells("01/02/2024", "02/13/2024"))[0] == count_days(2024, 1, 2)
    assert read_dates(make_cells("01/02/2024", dates="day-first")) == [count_days(2024, 2, 1)]
    with pytest.raises(TableError, match=r"row 2.*--dates day-first"):
        read_dates(make_cells("01/02/2024"))
    with pytest.raises(TableError, match=r"row 3.*cannot be day-first"):
        read_dates(make_cells("13/02/2024", "02/13/2024"))
    with pytest.raises(TableError, match="'2024-02-30' is not a date"):
        read_dates(make_cells("2024-02-30"))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((cell, (2024, 3, 5)) for cell in ("2024年3月5日", "2024년 3월 5일", "2024. 03. 05.")),
        *((cell, (2024, 3, 5)) for cell in ("5. 3. 2024", "05. Mär 24", "5 de marzo de 2024")),
        *((cell, (2024, 7, 1)) for cell in ("Jul-24", "07/2024", "2024M07", "2024Q3", "Q3 2024")),
        ("1 juil. 2024", (2024, 7, 1)),
        ("5.3.2024 18.30.00", (2024, 3, 5, 18, 30)),
        ("2024-W11", (2024, 3, 11)),
    ],
)
def test_local_dates_and_periods_are_parsed(cell, expected):
    assert read_dates(make_cells(cell)) == [count_days(*expected)]


@pytest.mark.parametrize("cell", ["SKU-24", "13/2024", "2024-W60", "1.2.10", "2024. 13. 01."])
def test_codes_are_not_dates(cell):
    assert parse_date(cell) is None
