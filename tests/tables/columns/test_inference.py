from datetime import timedelta

import numpy as np
import pytest
from table_samples import make_reviews, read_dataset

from widemargin.tables.columns.inference import IDENTIFIER_REASON
from widemargin.tables.errors import TableError

ROWS = np.arange(60)
NOISE = np.random.default_rng(0).normal(size=60)
SPARSE_INTEGERS = np.random.default_rng(0).permutation(10**5)[:60]
INDEX_REASON = "it is a data frame's index"


def read_columns(columns, **options):
    return read_dataset({"y": ["a", "b"] * 30, "noise": NOISE} | columns, "y", **options)


def read_values(name, cells, **options):
    return read_columns({name: cells}, drop=["noise"], **options).values[0].tolist()


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", [f"{value} kg" for value in ROWS % 30], "number"),
        ("x", [f"EUR {value}" for value in ROWS % 30], "number"),
        ("x", ["1", "2", "3", "4+"] * 15, "category"),
        ("x", ["9th", "10th", "1st"] * 20, "category"),
        ("x", ["Y", "no", "yes", ""] * 15, "boolean"),
        ("x", ["F", "N", "T"] * 20, "category"),
        ("x", ["0100", "0420", "1250"] * 20, "category"),
        ("x", ["1.1", "1.10", "1.2"] * 20, "category"),
        ("x", [f"{value:05}" for value in ROWS * 7], "number"),
        ("zip", [1010, 6011, 8013] * 20, "category"),
        ("x", [f"2024-03-{1 + row % 28:02}" for row in ROWS], "date"),
        ("x", [f"202403{1 + row % 28:02}T0915Z" for row in ROWS], "date"),
        ("timestamp", 20240301120000 + ROWS, "date"),
        ("order date", 45000 + ROWS % 30, "date"),
        ("x", make_reviews(60)["review"], "text"),
        ("income", SPARSE_INTEGERS, "number"),
        ("year", 1960 + ROWS, "number"),
        ("price index", NOISE, "number"),
        ("x", [timedelta(days) for days in NOISE], "number"),
        ("x", [([1],), ([2],)] * 30, "category"),
        ("x", ["yes", ""] * 30, "boolean"),
        ("Unnamed: 0", ROWS, INDEX_REASON),
        ("Unnamed: 0", ROWS % 20, INDEX_REASON),
        ("__index_level_1__", ["p", "q"] * 30, INDEX_REASON),
        ("userID", SPARSE_INTEGERS, IDENTIFIER_REASON),
        ("x", [f"ab{row}@example.org" for row in ROWS], IDENTIFIER_REASON),
        ("x", ["same", "Same"] * 30, "it is the same in every row"),
        ("x", ["", "?"] * 30, "it is empty"),
    ],
)
def test_kind_or_drop_reason_is_inferred(name, cells, expected):
    dataset = read_columns({name: cells})
    assert ({c.name: c.kind for c in dataset.columns} | dataset.dropped)[name] == expected


@pytest.mark.parametrize(
    "template",
    ["{} kg", "{}kg", "${}", "{}%", "{} kilograms", "{} lbs.", "{} sq ft", "{} m²", "{} km/hour"],
)
def test_consecutive_numbers_with_a_unit_are_a_quantity(template):
    assert read_values("weight", list(map(template.format, ROWS))) == list(ROWS)


def test_unit_may_be_singular_or_plural():
    assert read_values("wait", [f"{n} day{'s' * (n != 1)}" for n in range(60)]) == list(ROWS)
    with pytest.raises(TableError, match="'1 m' is not a number like the rest"):
        read_values("wait", [f"{n} m{'s' * (n != 1)}" for n in range(60)])


@pytest.mark.parametrize("cells", [["AA", "Aa", "aa"], ["01", "001", "A1"], ["2.1", "2.10", "3"]])
def test_distinct_categories_stay_distinct(cells):
    assert len(set(read_values("x", cells * 20))) == 3


def test_inferred_kinds_can_be_overridden():
    kinds = {"ID": "number", "n": "category"}
    dataset = read_columns({"id": ROWS, "n": ROWS % 3}, kinds=kinds, drop=["noise"])
    assert {c.name: c.kind for c in dataset.columns} == {"id": "number", "n": "category"}
    assert dataset.dropped == {"noise": "as asked"}
    with pytest.raises(TableError, match="not a kind of column"):
        read_columns({}, kinds={"noise": "colour"})


def test_word_among_numbers_raises_unless_declared_missing():
    cells = ["refused", *map(str, NOISE[1:])]
    with pytest.raises(TableError, match=r"row 0, column 'x': 'refused'.*--missing 'refused'"):
        read_values("x", cells)
    actual = read_values("x", cells, missing=["Refused"])
    np.testing.assert_array_equal(actual, [np.nan, *NOISE[1:]])
