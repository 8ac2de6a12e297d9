import io
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from table_samples import format_workbook, open_source, read_dataset

from widemargin.tables.cells.batch import Options
from widemargin.tables.errors import TableError
from widemargin.tables.reading.sources import read_batches, read_table

FRAME = pd.DataFrame(
    {"x": [row / 4 for row in range(20)], "y": ["0100"] * 10 + ["a/b"] * 10, "part": ["p"] * 20}
)


@pytest.mark.parametrize(
    "index",
    [[*range(14), *range(6)], list("ab") * 10, pd.MultiIndex.from_product([range(4), range(5)])],
)
def test_unnamed_pandas_index_is_dropped(index):
    dataset = read_dataset(FRAME.set_axis(index).to_parquet(), "y")
    assert [column.name for column in dataset.columns] == ["x"]


def test_named_pandas_index_is_a_column():
    assert read_dataset(FRAME.set_index("x").to_parquet(), "y").columns[0].name == "x"


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("keys", [[], ["y"], ["part", "y"]])
def test_parquet_directory_is_one_table(keys, batch_size, tmp_path):
    pq.write_to_dataset(pa.Table.from_pandas(FRAME), tmp_path, partition_cols=keys)
    (tmp_path / "_SUCCESS").touch()
    batches = list(read_batches(tmp_path, Options(), batch_size=batch_size))
    assert [number for batch in batches for number in batch.row_numbers] == list(range(1, 21))
    for name in FRAME:
        assert [cell for batch in batches for cell in batch.columns[name]] == list(FRAME[name])


def test_directory_without_parquet_files_raises(tmp_path):
    with pytest.raises(TableError, match="no Parquet files"):
        read_table(tmp_path, Options())
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    with pytest.raises(TableError, match="not a directory of Parquet files"):
        read_table(tmp_path, Options())


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "+02:00", None])
def test_maximum_timestamp_is_read(zone):
    table = pa.table({"end": pa.array([datetime(9999, 12, 31, 23)], pa.timestamp("s", zone))})
    pq.write_table(table, file := io.BytesIO())
    for source in (table, open_source(file.getvalue())):
        assert read_table(source, Options()).columns["end"][0].year == 9999


@pytest.mark.parametrize(
    ("expected_names", "options", "expected"),
    [
        ([], {}, "New"),
        (["x", "y"], {}, "New"),
        (["y"], {}, "Old"),
        (["x"], {"sheet": "old"}, "Old"),
    ],
)
def test_hidden_sheet_is_read_only_if_named_or_the_only_match(expected_names, options, expected):
    sheets = {"Old": [["x", "y"], *[[1, 2]] * 20], "New": [["x", "z"], [3, 4]]}
    source = open_source(format_workbook(sheets, hidden=["Old"]))
    assert read_table(source, Options(**options), expected_names).source_info.sheet == expected


def test_merged_cells_hold_their_value_in_every_row():
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:B1", "A title")
        sheet.write_column("B2", ["sales", 1, 2, 3])
        sheet.write("A2", "region")
        sheet.merge_range("A3:A4", "North")
    batch = read_table(open_source(file.getvalue()), Options())
    assert batch.columns == {"region": ("North", "North", ""), "sales": (1, 2, 3)}
