import pytest
from table_samples import format_csv, format_workbook, open_source

from widemargin.tables.cells.batch import Options
from widemargin.tables.reading.sources import read_batches

HEADER = ["name", "staff", "sites"]
ROWS = [[f"firm {index}x", 10 + index, index % 3] for index in range(30)]


def read_names(source, batch_size=None):
    batches = read_batches(open_source(source), Options(), HEADER, batch_size, keep_empty_rows=True)
    return [name for batch in batches for name in batch.columns["name"]]


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("removed_row", [[], ["", "", ""], [" "], ["# a comment"]])
def test_rows_removed_within_the_table_become_empty_rows(removed_row, batch_size):
    rows = [["Title"], [], HEADER, removed_row, ROWS[0], removed_row, removed_row, *ROWS[1:5], []]
    actual = read_names(format_csv(rows), batch_size)
    assert actual == [None, "firm 0x", None, None, *(row[0] for row in ROWS[1:5])]


def test_empty_row_of_a_sheet_is_kept():
    workbook = format_workbook({"S": [HEADER, ROWS[0], [], ROWS[1]]})
    assert read_names(workbook) == ["firm 0x", None, "firm 1x"]


def test_multiline_cell_adds_no_empty_row():
    assert read_names('name,staff,sites\n"a\n\nb",1,2\nc,3,4\n') == ["a\n\nb", "c"]


@pytest.mark.parametrize("batch_size", [None, 12, 15])
@pytest.mark.parametrize(
    ("last_row", "is_data"),
    [
        (["Total", 735, 30], False),
        (["Grand total", "735.0", 1], False),
        (["Sum:", "", ""], False),
        (["Total", 39, 2], True),
        (["TOTAL", 12, ""], True),
    ],
)
def test_row_named_total_is_removed_only_if_it_holds_sums(last_row, is_data, batch_size):
    actual = read_names(format_csv([HEADER, *ROWS, last_row]), batch_size)
    assert actual == [row[0] for row in ROWS] + [last_row[0]] * is_data


def test_one_coincidental_sum_in_a_short_table_is_not_a_total():
    rows = [HEADER, ["Acme", 50, 1], ["Bolt", 90, 2], ["Total", 9000, 3]]
    assert read_names(format_csv(rows))[-1] == "Total"
    assert read_names(format_csv([*rows[:3], [], ["Total", 140, 3]])) == ["Acme", "Bolt"]


@pytest.mark.parametrize("label", ["Итого", "Total général", "Yhteensä", "Total (30)", ""])
def test_totals_are_removed_whatever_their_label(label):
    assert read_names(format_csv([HEADER, *ROWS, [label, 735, 30]])) == [row[0] for row in ROWS]


@pytest.mark.parametrize("label", ["Total", "Yhteensä"])
def test_totals_above_a_footnote_are_removed(label):
    rows = [HEADER, *ROWS, [label, 735, 30], [], ["Source: annual report"]]
    assert label not in read_names(format_workbook({"S": rows}))


def test_large_last_row_is_not_a_total():
    assert read_names(format_csv([HEADER, *ROWS, ["Acme", 900, 50]]))[-1] == "Acme"


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("label", ["North Total", "Subtotal", "Nord Ergebnis"])
def test_subtotals_become_empty_rows(label, batch_size):
    rows = [HEADER, *ROWS[:3], [label, 33, 3], ROWS[3], [label, 13, 0], *ROWS[4:6], [label, 29, 3]]
    actual = read_names(format_csv([*rows, ["Grand Total", 75, 6]]), batch_size)
    names = [row[0] for row in ROWS]
    assert actual == [*names[:3], None, names[3], None, *names[4:6]]


def test_category_with_the_word_total_is_data():
    rows = [["partial loss", 1, 2], ["partial loss", 2, 2]]
    rows = [*rows, ["total loss", 1, 1], *rows, ["total loss", 3, 4], *rows]
    assert read_names(format_csv([HEADER, *rows])) == [row[0] for row in rows]


def test_periods_may_be_column_names():
    (batch,) = read_batches(open_source("Jan-24,Feb-24\n1,2\n3,5\n"), Options())
    assert list(batch.columns) == ["Jan-24", "Feb-24"]
