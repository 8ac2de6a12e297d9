"""Every way to save a table must give the features and targets of the clean table."""

import bz2
import csv
import gzip
import io
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_samples import (
    format_csv,
    format_workbook,
    make_customers,
    open_source,
    read_dataset,
    to_rows,
)

from widemargin.tables.cells.batch import Options
from widemargin.tables.errors import TableError
from widemargin.tables.reading.sources import read_batches, read_table

COLUMNS = make_customers()
ROWS = to_rows(COLUMNS)
CLEAN = format_csv(ROWS)


def read_customers(source, target="churn", **options):
    return read_dataset(source() if callable(source) else source, target, **options)


def encode_customers(source, **options):
    data = read_customers(source, **options)
    rows = np.arange(len(data.y))
    return np.column_stack([data.encode(data.fit_encoder(rows), rows), data.y])


def format_with_conversion(cell_type, convert, **dialect):
    return format_csv(
        [[convert(c) if type(c) is cell_type else c for c in row] for row in ROWS], **dialect
    )


def format_german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


TEXTS = {
    "semicolons": format_csv(ROWS, delimiter=";"),
    "tabs": format_csv(ROWS, delimiter="\t"),
    "bars": format_csv(ROWS, delimiter="|"),
    "quoted": format_csv(ROWS, quoting=csv.QUOTE_ALL),
    "quoted and padded": format_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "padded": CLEAN.replace(",", ", "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "separator line": "sep=;\n" + format_csv(ROWS, delimiter=";"),
    "title": "Churn,,,,,,,\n,,,,,,,\n" + CLEAN,
    "comments": "# Exported: 2024-01-31, 12:00\n" + CLEAN + "# end\n",
    "group names": "Who,,,What,,,,\n" + CLEAN,
    "units": format_csv([ROWS[0], ["", "USD", "years"] + [""] * 5, *ROWS[1:]]),
    "totals": CLEAN + f"Total,{sum(COLUMNS['price']):.2f},49,,,,,\n",
    "empty rows": format_csv([*ROWS[:5], [], ["  "], *ROWS[5:], [""] * 8]),
    "empty columns": format_csv([["", *row, ""] for row in ROWS]),
    "reversed": format_csv([row[::-1] for row in ROWS]),
    "uppercase header": format_csv([[f"{name.upper()} " for name in ROWS[0]], *ROWS[1:]]),
    "question marks": format_with_conversion(type(None), lambda _: "?"),
    "decimal commas": format_with_conversion(float, format_german, delimiter=";"),
    "accounting": format_with_conversion(
        float, lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})"
    ),
    "yes and no": format_with_conversion(bool, lambda value: "Yes" if value else "no"),
    "day first": format_with_conversion(date, lambda day: f"{day:%d/%m/%Y}"),
    "month first": format_with_conversion(date, lambda day: f"{day:%m/%d/%Y}"),
    "typing variations": CLEAN.replace("plus", " Plus.", 1)
    .replace("Left", "left", 1)
    .replace("è", "e\u0300", 1),
}


def format_parquet(columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


ARFF = (
    "% A comment\n@RELATION customers\n@attribute customer_id string\n@attribute price real\n"
    "@attribute 'age' integer\n@attribute plan {basic, plus, crème}\n"
    "@attribute active {True, False}\n@attribute joined date 'yyyy-MM-dd'\n"
    "@attribute country {NZ}\n@attribute churn {Left, Stayed}\n@data\n"
) + TEXTS["question marks"].partition("\n")[2]

SOURCES = {
    **{name: text.encode() for name, text in TEXTS.items()},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")},
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "arff": ARFF.encode(),
    "excel": format_workbook({"Notes": [["Read me"]], "Data": [["Customers"], [], *ROWS]}),
    "parquet": format_parquet(COLUMNS),
    "gzipped parquet": gzip.compress(format_parquet(COLUMNS)),
    "text file": lambda: io.StringIO(CLEAN),
    "pandas": pd.DataFrame(COLUMNS),
    "nullable pandas": pd.DataFrame(COLUMNS).convert_dtypes().astype({"joined": "datetime64[ns]"}),
    "polars": pl.DataFrame(COLUMNS),
    "arrow": pa.table(COLUMNS),
    "records": [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]],
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_gives_the_clean_table(name):
    np.testing.assert_array_equal(encode_customers(SOURCES[name]), encode_customers(COLUMNS))
    assert read_customers(SOURCES[name]).target.labels == ["Left", "Stayed"]


def test_columns_are_numbered_without_a_header():
    data = read_customers(format_csv(ROWS[1:]).encode(), "last")
    assert data.target.name == "column8"
    np.testing.assert_array_equal(data.y, read_customers(COLUMNS).y)


def test_cell_equal_to_the_target_name_is_not_a_header():
    with pytest.raises(TableError, match=r"no column 'Stayed'.*no header"):
        read_customers(format_csv(ROWS[1:]).encode(), "Stayed")


def test_header_may_consist_of_numbers():
    assert list(read_table(open_source(b"0,1,2\n5,3,1\n2,9,4\n"), Options()).columns) == list("012")
    forced = read_table(open_source(b"7,3\n5,3\n"), Options(header=True))
    assert forced.columns == {"7": ("5",), "3": ("3",)}


def test_every_skipped_row_is_reported():
    rows = [["Title"], ROWS[0], ROWS[1], [], [*ROWS[2][:-1], ""], *ROWS[3:], ["Total"] + [""] * 7]
    assert read_customers(format_csv(rows).encode()).batch.source_info.format_warnings() == [
        "the file: skipped empty rows (1 row: 4).",
        "the file: skipped a title above the table (1 row: 1).",
        "the file: skipped totals (1 row: 124).",
        "the file: skipped rows with no 'churn' (1 row: 5).",
    ]


@pytest.mark.parametrize("name", ["totals", "excel", "parquet", "arff"])
def test_batches_hold_every_row_once(name):
    batches = list(read_batches(io.BytesIO(SOURCES[name]), Options(), ["churn"], batch_size=11))
    assert max(len(batch.row_numbers) for batch in batches) == 11
    assert [cell for b in batches for cell in b.columns["customer_id"]] == COLUMNS["customer_id"]


def test_rows_are_numbered_as_in_the_file():
    assert read_table(open_source(b'a,b\n"x\ny",1\n\nz,2\n'), Options()).row_numbers == [2, 5]
    assert read_table(io.BytesIO(format_workbook({"S": ROWS})), Options()).row_numbers[0] == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_libsvm_text_is_read(encoding):
    text = "".join(f"{(-1) ** row:+} 1:{row / 20} 2000000000:1\n" for row in range(20))
    data = read_customers(gzip.compress(text.encode(encoding)), None)
    assert data.target.labels == [-1, 1]
    X = data.encode(data.fit_encoder(np.arange(20)), np.arange(20))
    np.testing.assert_array_equal(X, np.column_stack([np.arange(20) / 20, np.ones(20)]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,churn\n", "a header but no rows"),
        (CLEAN[:-22].encode(), "row 121: it has 5 cells, but the table has 8"),
        (CLEAN.replace("C000004", "a,b").encode(), "row 6: it has 9 cells"),
        (CLEAN.replace("C000004", '"open').encode(), "row 6: its quotes"),
        (CLEAN.replace("Left", '"Left', 2).encode(), "its quotes do not pair up"),
        (CLEAN.replace("C000004", "x" * 200_000).encode(), "row 6: field larger"),
        (CLEAN.replace(str(ROWS[7][1]), "oops").encode(), "row 8, column 'price': 'oops'"),
        (ARFF.replace(",plus,", ",gold,", 1).encode(), r"row \d+: this line breaks the ARFF"),
        (SOURCES["gzip"][:-30], "damaged or cut short"),
        (SOURCES["parquet"][:-30], "damaged Parquet"),
        (SOURCES["excel"][:-300], "cannot be read as a workbook"),
        (bytes(range(256)) * 4, "not a table"),
        (b"1 1:0.5\n" * 9 + b"1 1:x\n", "line 10 of the file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_raises_with_location(content, message):
    with pytest.raises(ValueError, match=message) as caught:
        read_customers(content)
    assert "the file" in str(caught.value)


def test_invalid_options_raise():
    with pytest.raises(TableError, match="is not all utf-8 text"):
        read_customers(CLEAN.encode("cp1252"), encoding="utf-8")
    with pytest.raises(TableError, match="not an encoding"):
        read_customers(CLEAN.encode(), encoding="klingon")
    with pytest.raises(TableError, match=r"no sheet 'Other'. Its sheets are 'Notes', 'Data'"):
        read_customers(SOURCES["excel"], sheet="Other")
