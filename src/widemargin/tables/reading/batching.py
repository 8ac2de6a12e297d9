"""Extraction of the data rows from a sheet or a text file, and their grouping into batches."""

from collections import Counter, deque
from collections.abc import Collection, Iterator
from itertools import chain, islice, repeat
from typing import Any

from widemargin.tables.cells.batch import Batch, SourceInfo, make_unique_names
from widemargin.tables.cells.numbers import parse_number
from widemargin.tables.cells.text import to_text
from widemargin.tables.errors import TableError, format_count
from widemargin.tables.reading.header_detection import (
    COMMENT_PREFIXES,
    SAMPLE_ROWS,
    Row,
    count_filled,
    find_table_start,
    is_units_row,
)
from widemargin.tables.reading.totals import (
    has_subtotal_label,
    has_total_label,
    is_sum_of_rows,
    is_unlabelled_total,
)

MAX_SUMMED_ROWS = 4096  # kept to verify a subtotal, so that streaming uses constant memory
MAX_FOOTNOTE_ROWS = 5
TOTALS_WARNING = "skipped totals"


class TableExtractor:
    """Removes the titles, header, units, comments, subtotals and empty rows of a table.

    With `keep_empty_rows`, each row removed between the header and the last data row is replaced
    by a row of None, so that predictions stay aligned with the file.
    """

    def __init__(self, info: SourceInfo, keep_empty_rows: bool) -> None:
        self.info = info
        self.keep_empty_rows = keep_empty_rows
        self._removed_rows: set[int] = set()

    def extract(
        self, rows: Iterator[Row], expected_names: Collection[str]
    ) -> tuple[list[str], Iterator[Row]]:
        """Return the column names, and the data rows with one cell for each."""
        info = self.info
        rows = self._remove_empty_rows(rows)
        if not (head := list(islice(rows, SAMPLE_ROWS))):
            raise TableError(f"{info.name} is empty.")
        head_cells = [cells for _, cells in head]
        start, info.has_header = find_table_start(head_cells, expected_names, info.options.header)
        info.record_rows("skipped a title above the table", [number for number, _ in head[:start]])
        first_number = head[start][0]
        if info.has_header:
            header = list(map(to_text, head_cells[start]))
            start += 1
            if head[start:] and is_units_row(head_cells[start], head_cells[start + 1 :]):
                self._record_removed("skipped the units below the header", [head[start][0]])
                start += 1
        else:
            header = [""] * Counter(map(len, head_cells[start:])).most_common(1)[0][0]
            info.notes.append("There is no header, so the columns go by number.")
        # Spreadsheets leave empty columns on either side of a table.
        used_columns = [
            index
            for index, name in enumerate(header)
            if name.strip() or any(count_filled(c[index : index + 1]) for c in head_cells[start:])
        ]
        span = slice(used_columns[0], used_columns[-1] + 1)
        rows = self._crop_rows(chain(head[start:], rows), len(header), span)
        rows = self._remove_subtotals(rows)
        if self.keep_empty_rows:
            rows = self._restore_removed_rows(rows, first_number)
        return make_unique_names(header[span], info.notes), rows

    def _record_removed(self, description: str, row_numbers: range | list[int]) -> None:
        self.info.record_rows(description, row_numbers)
        if self.keep_empty_rows:
            self._removed_rows.update(row_numbers)

    def _remove_empty_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Empty rows at the ends of a sheet are not part of the table, and are not reported."""
        description = "there are empty rows" if self.keep_empty_rows else "skipped empty rows"
        first_empty = None
        has_started = False
        for row in rows:
            number, cells = row
            if (cells and to_text(cells[0]).strip()) or count_filled(cells):
                if first_empty:
                    self._record_removed(description, range(first_empty, number))
                    first_empty = None
                has_started = True
                yield row
            elif has_started:
                first_empty = first_empty or number

    def _crop_rows(self, rows: Iterator[Row], header_length: int, span: slice) -> Iterator[Row]:
        for number, cells in rows:
            if len(cells) == header_length or (
                len(cells) >= span.stop and not count_filled(cells[header_length:])
            ):
                yield number, cells[span]
            elif len(cells) < span.stop and to_text(cells[0]).startswith(COMMENT_PREFIXES):
                self._record_removed("skipped comments", [number])
            else:
                hint = "Complete the row or remove it. The file may have been cut short."
                if len(cells) > header_length:
                    hint = "Put quotes around any value that contains the separator."
                raise TableError(
                    f"{self.info.name}, row {number}: it has {format_count(len(cells), 'cell')}, "
                    f"but the table has {format_count(span.stop, 'column')}. {hint}"
                )

    def _remove_subtotals(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Remove each labelled row that holds the sums of the rows since the previous one."""
        group = deque[list[Any]](maxlen=MAX_SUMMED_ROWS)
        has_subtotals = False
        for row in rows:
            number, cells = row
            if not has_subtotal_label(cells):
                group.append(cells)
                yield row
                continue
            # An outer total, or that of a single row, has nothing to be verified against.
            is_unverifiable = has_subtotals and len(group) < 2
            if is_unverifiable or is_sum_of_rows(cells, group, len(group) < MAX_SUMMED_ROWS):
                self._record_removed(TOTALS_WARNING, [number])
                has_subtotals = True
            else:
                yield row
                if not has_subtotals and len(group) > 1:  # the label is a value in this table
                    yield from rows
            group.clear()

    def _restore_removed_rows(self, rows: Iterator[Row], previous_number: int) -> Iterator[Row]:
        for row in rows:
            if self._removed_rows:
                for number in range(previous_number, row[0]):
                    if number in self._removed_rows:
                        self._removed_rows.remove(number)
                        yield number, [None] * len(row[1])
            previous_number = row[0]
            yield row


def create_batches(
    names: list[str], rows: Iterator[Row], info: SourceInfo, batch_size: int | None
) -> Iterator[Batch]:
    """Yield at least one batch of up to `batch_size` rows, without a final row of totals."""
    previous_chunk: list[Row] = []
    chunk = list(islice(rows, batch_size))
    while True:
        next_chunk = list(islice(rows, batch_size))
        if not next_chunk:
            _remove_totals(chunk, previous_chunk, info)
        columns = zip(*(cells for _, cells in chunk), strict=True) if chunk else repeat(())
        yield Batch(info, dict(zip(names, columns, strict=False)), [number for number, _ in chunk])
        if not next_chunk:
            return
        previous_chunk, chunk = chunk, next_chunk


def _remove_totals(chunk: list[Row], previous_chunk: list[Row], info: SourceInfo) -> None:
    """Remove a row of totals that ends `chunk`, or is followed only by footnotes."""
    if not chunk:
        return
    index = len(chunk) - 1
    while index > max(len(chunk) - 1 - MAX_FOOTNOTE_ROWS, 0) and _is_footnote(chunk[index][1]):
        index -= 1
    number, row = chunk[index]
    if not (rows_above := [cells for _, cells in previous_chunk + chunk[:index]]):
        return
    if has_total_label(row, rows_above):
        if not is_sum_of_rows(row, rows_above, is_complete=not previous_chunk):
            description = "kept a row named like a total, which is not the columns' sums"
            info.record_rows(description, [number])
            return
    elif previous_chunk or not is_unlabelled_total(row, rows_above):
        return
    info.record_rows(TOTALS_WARNING, [number])
    footnote_numbers = [number for number, cells in chunk[index + 1 :] if count_filled(cells)]
    info.record_rows("skipped notes below the totals", footnote_numbers)
    del chunk[index:]
    while chunk and all(cell is None for cell in chunk[-1][1]):
        chunk.pop()


def _is_footnote(row: list[Any]) -> bool:
    return not count_filled(row[1:]) and not parse_number(row[0]) and not has_total_label(row, [])
