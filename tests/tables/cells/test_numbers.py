from math import nan

import numpy as np
import pytest
from table_samples import make_cells

from widemargin.tables.cells.numbers import read_numbers
from widemargin.tables.errors import TableError


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", " 2 ", "1e3", ".5", "-0.25"], [1.5, 2, 1000, 0.5, -0.25]),
        (["1,234.5", "1,234", "12,34,567", "1'234"], [1234.5, 1234, 1234567, 1234]),
        (["1.234,5", "1.234", "0,5", "1\u00a0234,5", "1,5E+3"], [1234.5, 1234, 0.5, 1234.5, 1500]),
        (["(12)", "12-", "\u221212", "-$5", "$1,200.50", "7 €"], [-12, -12, -12, -5, 1200.5, 7]),
        (["USD 5", "USD1,200.50", "-USD 5", "USD -5", "5 USD"], [5, 1200.5, -5, -5, 5]),
        (["CHF 1'250.50", "(CHF 3)"], [1250.5, -3]),
        (["R$ 1.234,50", "R$ 7"], [1234.5, 7]),
        (["\uff11\uff12", "", "?", "NA", "n/a", "#DIV/0!", "NaN", None], [12, *[nan] * 7]),
        ([True, 3, 2.5, nan], [1, 3, 2.5, nan]),
    ],
)
def test_number_formats_are_parsed(cells, expected):
    np.testing.assert_array_equal(read_numbers(make_cells(*cells)), expected)


def test_decimal_mark_of_file_applies_to_ambiguous_column():
    assert read_numbers(make_cells("1.234", "987", decimal=",")) == [1234, 987]
    assert read_numbers(make_cells("1,234", decimal=",")) == [1.234]
    assert read_numbers(make_cells("1.234", "5.678", decimal=None)) == [1.234, 5.678]


@pytest.mark.parametrize("cells", [("7", "1,234"), ("987", "1.234")])
def test_ambiguous_number_raises(cells):
    with pytest.raises(TableError, match=r"t.csv, row 3, column 'x'.*--decimal"):
        read_numbers(make_cells(*cells, decimal=None))


@pytest.mark.parametrize("text", ["about 5", "inf", "1e999", "1.2.3", "5 kg", "12%", "SKU 5"])
def test_invalid_number_raises_with_location(text):
    with pytest.raises(TableError, match=f"row 3, column 'x': '{text}'"):
        read_numbers(make_cells("1", text))


def test_units_must_match_the_column():
    assert read_numbers(make_cells("5 kg", "6"), "kg") == [5, 6]
    assert read_numbers(make_cells("5 kg", name="Weight (kg)")) == [5]
    assert read_numbers(make_cells("$5", "USD 6"), "USD") == [5, 6]
    with pytest.raises(TableError, match="'300 g' is in 'g'"):
        read_numbers(make_cells("5 kg", "300 g"), "kg")
    with pytest.raises(TableError, match="'EUR 6' is in 'EUR'"):
        read_numbers(make_cells("USD 5", "EUR 6"), "USD")
    with pytest.raises(TableError, match="percentage or a fraction"):
        read_numbers(make_cells(0.12, 0.5), "%")
