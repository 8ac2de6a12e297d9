"""The conventions of the training file apply wherever a new file does not show otherwise."""

import pickle
from dataclasses import asdict

import numpy as np
import pytest
from table_samples import format_workbook, open_source

from widemargin.tables.cells.batch import Options
from widemargin.tables.cells.numbers import read_numbers
from widemargin.tables.errors import TableError
from widemargin.tables.reading.sources import read_table
from widemargin.tables.training_file import TrainingFile

GERMAN = "a;b;y\n20.000;1,5;1\n31.000;2;2\n"


def select_cells(training_source, new_source, names, **options):
    """Return the new source's cells, read after the training file was saved and restored."""
    batch = read_table(open_source(training_source), Options(**options), ["y"])
    file = TrainingFile.from_batch(batch, np.zeros(0), np.zeros(0, np.intp))
    file = pickle.loads(pickle.dumps(TrainingFile.from_state(asdict(file))))
    new_batch = read_table(open_source(new_source), file.create_options({}), [*names, "y"])
    return file.select_cells(new_batch, names, "y")


@pytest.mark.parametrize(
    ("training_source", "new_source", "options", "expected"),
    [
        (GERMAN, "a;b\n180.000;1,250\n", {}, [180_000, 1.25]),
        (GERMAN, "A\tB\n180.000\t2\n", {}, [180_000, 2]),
        (GERMAN, {"a": "180.000", "b": 1.125}, {}, [180_000, 1.125]),
        (GERMAN, "a,b\n180.125,1.5\n", {}, [180.125, 1.5]),
        (GERMAN, {"a": "180.125", "b": "1.5"}, {}, [180.125, 1.5]),
        ("a;b;y\n1.000;2;1\n", "a;b\n1.250;2\n", {"decimal": ","}, [1250, 2]),
        ("a\tb\ty\n1,000.5\t2\t1\n", "a\tb\n1,250\t2\n", {}, [1250, 2]),
        ("a;b;y\n1.5;2,5;1\n", "a;b\n1.250;1,250\n", {}, [1.25, 1.25]),
        ("a:b:y\n1:2:3\n", "a:b\n4:5\n", {"separator": ":"}, [4, 5]),
    ],
)
def test_decimal_mark_and_separator_are_remembered(training_source, new_source, options, expected):
    columns = select_cells(training_source, new_source, ["a", "b"], **options)
    assert [read_numbers(cells)[0] for cells in columns] == expected


def test_single_column_with_decimal_commas_is_not_split():
    assert read_numbers(*select_cells(GERMAN, "b\n1,5\n2,25\n3,5\n", ["b"])) == [1.5, 2.25, 3.5]


def test_header_of_numbers_is_remembered():
    (cells, _) = select_cells("450,620,y\n1,2,3\n", "620,450\n4,5\n", ["450", "620"], header=True)
    assert cells.values == ("5",)


@pytest.mark.parametrize("new_encoding", ["cp1250", "utf-8", "utf-16"])
def test_encoding_is_remembered_but_unicode_is_still_detected(new_encoding):
    text = "a,y\nŁódź,1\n"
    (cells,) = select_cells(
        text.encode("cp1250"), text.encode(new_encoding), ["a"], encoding="cp1250"
    )
    assert cells.values == ("Łódź",)


def test_sheet_is_remembered():
    workbook = format_workbook({"Raw": [["a", "y"], [1, 2]], "Clean": [["a", "y"], [3, 4]]})
    assert select_cells(workbook, workbook, ["a"], sheet="clean")[0].values == (3,)


@pytest.mark.parametrize("selector", ["a", "A", "1"])
@pytest.mark.parametrize("new_source", ["B,A\n0,0.0\n7,7\n", "0,0\n7,7\n"])
def test_missing_text_of_one_column_is_remembered(selector, new_source):
    a, b = select_cells("a,b,y\n0,0,1\n", new_source, ["a", "b"], missing=[f"{selector}=0"])
    assert (list(a.values), list(b.values)) == ([None, "7"], ["0", "7"])


def test_missing_text_with_an_equals_sign_must_name_a_column_or_a_cell():
    assert select_cells("a,y\nk=?,1\n", "a,y\nk=?,2\n", ["a"], missing="k=?")[0].values == [None]
    with pytest.raises(TableError, match="no column 'aa'"):
        select_cells(GERMAN, GERMAN, ["a"], missing="aa=0")
