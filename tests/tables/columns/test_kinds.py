"""Validation of the values at prediction, against the statistics of the training rows."""

import numpy as np
import pytest
from table_samples import make_cells

from widemargin.tables.columns.kinds import Category, Date, Number, Text
from widemargin.tables.errors import TableError

AREA = Number("x").fit(np.linspace(40, 200, 50))
INCOME = Number("x").fit(np.linspace(0, 1e6, 50))
DATE = Date("x").fit(np.linspace(19_000, 19_500, 50))
CATEGORY = Category("x").fit(["p", "q"])


def collect_warnings(column, *values):
    cells = make_cells(*values)
    cells.source_info.row_count = len(values)
    column.read_checked(cells)
    return cells.source_info.format_warnings()


@pytest.mark.parametrize("column", [AREA, DATE, CATEGORY, Text("x").fit(["a b", "a c"])])
def test_column_with_no_value_raises(column):
    with pytest.raises(TableError, match="column 'x' has no value in any of its 3 rows"):
        collect_warnings(column, "", "#N/A", None)


def test_column_that_was_often_empty_in_training_only_warns():
    column = Category("x").fit(["yes", ""])
    assert collect_warnings(column, *[""] * 20) == ["t.csv: column 'x' has no value in any row."]
    assert collect_warnings(column, "") == []


@pytest.mark.parametrize(("column", "cell"), [(AREA, "50"), (DATE, "2023-01-01"), (CATEGORY, "p")])
def test_missing_values_are_reported_if_training_had_none(column, cell):
    expected = "t.csv: column 'x' has missing values, unlike in training (1 row: 3)."
    assert collect_warnings(column, cell, "") == [expected]


@pytest.mark.parametrize(
    ("column", "plausible", "implausible"),
    [
        (AREA, "260", "1076"),
        (AREA, "25", "0.012"),
        (INCOME, "0", "-99"),
        (DATE, "2030-01-01", "1900-01-01"),
    ],
)
def test_values_far_outside_the_training_range_are_reported(column, plausible, implausible):
    assert collect_warnings(column, plausible) == []
    (message,) = collect_warnings(column, plausible, implausible)
    assert "column 'x' has values far outside" in message
    assert message.endswith("(1 row: 3).")
