import numpy as np
import pytest
from table_samples import read_dataset

from widemargin.tables.errors import TableError

ROWS = np.arange(60)
NOISE = np.random.default_rng(0).normal(size=60)


def read_target(cells, **options):
    return read_dataset({"y": cells, "noise": NOISE}, "y", **options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["10", "9", "8"] * 20, [8, 9, 10]),
        (["+1", "-1"] * 30, ["-1", "+1"]),
        (["1", "1", "1.0", "2"] * 15, [1, 2]),
        (["Yes", "No", "Yes", "No", "y", "NA"] * 10, ["No", "Yes"]),
        (["oak", "elm"] * 29 + ["NA"] * 2, ["elm", "oak"]),
        (["3", "4", "NA"] * 20, [3, 4]),
        ([0, 1, 0, 1, -999] * 12, [0, 1]),
        (["None", "Mild"] * 30, ["Mild", "None"]),
        ([True, False] * 30, [False, True]),
        (NOISE, []),
        (ROWS % 30, []),
    ],
)
def test_task_and_labels_are_inferred(cells, expected):
    dataset = read_target(cells)
    assert dataset.target.labels == expected
    assert dataset.target.is_classification == bool(expected)
    assert not expected or dataset.y.max() == len(expected) - 1


@pytest.mark.parametrize("task", [None, "classification"])
@pytest.mark.parametrize(
    "labels",
    [
        ["3.1", "3.10", "3.11", "3.9"],
        ["0", "00", "1"],
        ["007", "012"],
        ["0010", "0200", "3000", "4400", "5550", "9990"],
        ["1000", "1E3", "x"],
        ["APAC", "EU", "NA"],
        ["Asia", "Europe", "NA"],
        ["Europe", "NA"],
        ["A", "a"],
    ],
    ids=" ".join,
)
def test_distinct_labels_stay_distinct(labels, task):
    dataset = read_target(np.resize(labels, 60), task=task)
    assert dataset.target.labels == labels
    np.testing.assert_array_equal(dataset.y, ROWS % len(labels))


def test_ambiguous_na_class_is_reported_with_the_option_that_removes_it():
    cells = ["oak", "elm", "NA"] * 20
    assert "--missing 'y=NA'" in read_target(cells).batch.source_info.format_warnings()[0]
    assert read_target(cells, missing="y=NA").target.labels == ["elm", "oak"]


def test_task_can_be_overridden():
    assert not read_target(ROWS % 3, task="regression").target.is_classification
    assert read_target(["01", "02", "10"] * 20, task="regression").y.max() == 10
    assert read_target(ROWS % 15, task="classification").target.labels == list(range(15))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["a"] * 60, "same in every row"),
        (["a"] * 59 + ["b"], "two classes"),
        ([f"name {row}x" for row in ROWS], "too many to learn"),
        ([None] * 56 + ["a", "b"] * 2, "a value in 4 rows"),
    ],
)
def test_unusable_target_raises(cells, message):
    with pytest.raises(TableError, match=message):
        read_target(cells)
