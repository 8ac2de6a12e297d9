import pytest
from table_samples import format_csv, open_source

from widemargin.tables.cells.batch import Conventions, Options
from widemargin.tables.errors import TableWarning
from widemargin.tables.reading.sources import read_table


def read_text(content, **options):
    return read_table(open_source(content), Options(header=True, **options))


@pytest.mark.parametrize("separator", ["\t", "|"])
@pytest.mark.parametrize("note_column", [0, 1, 2])
@pytest.mark.parametrize(
    "notes",
    [
        ['"open', "plain", 'closed"', "plain"],
        ['"Hi" she said', '"', 'a 5" nail', '"last'],
        ['"one, two', '"three', '"four', '"a" and "b"'],
    ],
)
def test_unpaired_quotes_are_literal_in_unquoted_formats(notes, note_column, separator):
    rows = [["a", "b"], *([str(index), "7"] for index in range(4))]
    for row, note in zip(rows, ["note", *notes], strict=True):
        row.insert(note_column, note)
    batch = read_text("".join(separator.join(row) + "\r\n" for row in rows))
    assert batch.columns["note"] == tuple(notes)


@pytest.mark.parametrize("step", [1, -1])
def test_tab_separated_file_with_spreadsheet_quoting_is_unquoted(step):
    notes = ["two\nlines", 'a 5" nail', "a\ttab", "plain", "two\n\nparagraphs"]
    rows = [["n", "note"], *enumerate(notes)]
    batch = read_text(format_csv([row[::step] for row in rows], delimiter="\t"))
    assert batch.columns["note"] == tuple(notes)


def test_messages_with_no_header_keep_every_row():
    lines = ['ham\t"Ok, see you', "spam\tWin, now", 'ham\the said "no"', 'ham\t"A" or b'] * 9
    batch = read_table(open_source("\n".join(lines)), Options())
    assert list(batch.columns["column2"]) == [line.split("\t")[1] for line in lines]


def test_quoted_cell_that_spans_rows_of_a_csv_file_is_reported():
    batch = read_text('note,a,b\n"big,1,2\nquiet,3,4\n55",5,6\nx,7,8\n')
    assert "look like rows (1 row: 2)" in batch.source_info.format_warnings()[0]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        *((word, "cp1252") for word in ("Évora", "à", "año", "Ærø", "5°C", "Größe", "£5")),
        ("Évora", "utf-16-le"),
        ("東京の天気は晴れです", "cp932"),
        ("北京上海", "gb18030"),
        ("서울부산", "cp949"),
    ],
)
def test_encoding_is_detected(word, encoding):
    text = "city,n\n" + f"{word},1\nOslo,2\n" * 20
    assert read_text(text.encode(encoding)).columns["city"][0] == word


def test_encoding_option_is_used():
    batch = read_text("имя,n\nЧили,1\n".encode("cp1251"), encoding="cp1251")
    assert batch.columns["имя"] == ("Чили",)


@pytest.mark.parametrize("training_encoding", ["", "cp1252"])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Éire", "cp1252"), ("Москва", "cp1251"), ("Αθήνα", "cp1253"), ("Gdańsk", "cp1250")],
)
def test_assumed_encoding_is_a_warning_that_quotes_the_text(word, encoding, training_encoding):
    content = f"city,n\n{word},1\nOslo,2\n".encode(encoding)
    batch = read_text(content, conventions=Conventions(encoding=training_encoding))
    (message,) = batch.source_info.format_warnings()
    assert repr(batch.columns["city"][0]) in message
    assert encoding in message


@pytest.mark.parametrize(
    ("encoding", "options"),
    [
        ("utf-8", {}),
        ("cp1251", {"encoding": "cp1251"}),
        ("cp1251", {"conventions": Conventions(encoding="cp1251")}),
    ],
)
def test_known_encoding_gives_no_warning(encoding, options):
    batch = read_text("city,n\nЧили,1\n".encode(encoding), **options)
    assert not batch.source_info.format_warnings()


def test_warning_is_attributed_to_the_caller():
    batch = read_text("city,n\nÉire,1\n".encode("cp1252"))
    with pytest.warns(TableWarning, match="'Éire'") as records:
        batch.source_info.emit_warnings()
    assert records[0].filename == __file__
