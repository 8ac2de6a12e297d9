"""Readers for workbooks, Parquet files and partitioned Parquet directories."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Any

from widemargin.tables.cells.batch import Batch, SourceInfo, make_unique_names
from widemargin.tables.cells.text import normalize_name
from widemargin.tables.errors import TableError, format_list, quote
from widemargin.tables.reading.frames import convert_column
from widemargin.tables.reading.header_detection import MAX_TITLE_ROWS, Row

MIN_DATA_SHEET_ROWS = 11  # a shorter sheet is more likely a cover page


def read_workbook_rows(
    stream: IO[bytes], info: SourceInfo, expected_names: Collection[str]
) -> Iterator[Row]:
    """Return the rows of the `sheet` option, or else of the sheet that `rank_sheet` prefers."""
    from python_calamine import (
        CalamineError,
        CalamineWorkbook,
        MergedCellsNotSupported,
        SheetVisibleEnum,
    )

    expected_keys = set(map(normalize_name, expected_names))

    def rank_sheet(sheet: Any) -> tuple[int, ...]:
        head = sheet.to_python(nrows=MAX_TITLE_ROWS)
        matches = (expected_keys.intersection(map(normalize_name, row)) for row in head)
        match_count = max(map(len, matches), default=0)
        return (
            match_count > 0,
            visibility[sheet.name] == SheetVisibleEnum.Visible,
            match_count,
            sheet.name == info.options.conventions.sheet,
            sheet.width > 1,
            sheet.height >= MIN_DATA_SHEET_ROWS,
        )

    try:
        workbook = CalamineWorkbook.from_filelike(stream)
        visibility = {sheet.name: sheet.visible for sheet in workbook.sheets_metadata}
        names = list(visibility)
        if (requested := info.options.sheet) is not None:
            names = [name for name in names if normalize_name(name) == normalize_name(requested)]
        if not names:
            raise TableError(
                f"{info.name} has no sheet {quote(requested)}. Its sheets are "
                f"{format_list(map(quote, visibility))}."
            )
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names)
        sheet = max(sheets, key=rank_sheet)
        rows = sheet.to_python(skip_empty_area=False)
        with suppress(MergedCellsNotSupported):  # OpenDocument
            # A cell that is merged downwards holds its value for each of its rows.
            for (top, left), (bottom, _) in sheet.merged_cell_ranges:
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
    except (CalamineError, OverflowError) as error:
        raise TableError(
            f"{info.name} cannot be read as a workbook ({error}). Save it with no password, "
            "or unpack it if it is an archive."
        ) from None
    if len(names) > 1:
        info.notes.append(f"The sheet {quote(sheet.name)} was read; --sheet picks another.")
    info.sheet = sheet.name
    info.clear_default_decimal()
    return enumerate(rows, 1)


def read_parquet_batches(
    source: IO[bytes] | str, info: SourceInfo, batch_size: int | None
) -> Iterator[Batch]:
    """Yield the batches of an open Parquet file, or of the directory at the path `source`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def convert(column: Any) -> list[Any]:
        if pa.types.is_float32(column.type):  # through text, so that 0.1 stays 0.1
            column = column.cast(pa.string()).cast(pa.float64())
        return convert_column(column)

    try:
        if isinstance(source, str):
            dataset = _open_parquet_directory(source)
            schema = dataset.schema
            if batch_size and dataset.count_rows():
                parts = filter(len, dataset.to_batches(batch_size=batch_size, use_threads=False))
            else:
                parts = [dataset.to_table()]  # type: ignore[assignment]
        else:
            file = pq.ParquetFile(source, pre_buffer=False, buffer_size=2**20)
            schema = file.schema_arrow
            is_streamed = batch_size and file.metadata.num_rows
            parts = file.iter_batches(batch_size) if is_streamed else [file.read()]  # type: ignore[assignment]
        names = make_unique_names(schema.names, info.notes)
        info.categorical_columns = frozenset(
            field.name for field in schema if pa.types.is_dictionary(field.type)
        )
        first_row = 1
        for part in parts:
            columns = dict(zip(names, map(convert, part.columns), strict=True))
            yield Batch(info, columns, range(first_row, first_row + len(part)))
            first_row += len(part)
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
        kind = "not a directory of Parquet files" if isinstance(source, str) else None
        raise TableError(
            f"{info.name} is {kind or 'a damaged Parquet file'} ({error}). Write or copy it again."
        ) from None


def _open_parquet_directory(path: str) -> Any:
    """Open a dataset in which each subdirectory called KEY=VALUE supplies a column."""
    import pyarrow as pa
    import pyarrow.dataset as ds

    dataset = ds.dataset(path, format="parquet", partitioning="hive")
    if not dataset.files:
        raise TableError(f"{path} is a directory with no Parquet files. Name a file in it.")
    schemas = [fragment.physical_schema for fragment in dataset.get_fragments()]
    # The keys stay text, since Arrow would infer the integer 100 from 0100.
    keys = pa.schema((n, pa.string()) for n in dataset.schema.names if n not in schemas[0].names)
    schema = pa.unify_schemas([*schemas, keys], promote_options="permissive")
    return ds.dataset(path, schema, "parquet", partitioning=ds.partitioning(keys, flavor="hive"))
