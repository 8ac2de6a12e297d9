"""Conversion of tables in memory: data frames, arrays, dicts and lists of dicts."""

from collections.abc import Hashable, Iterable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from widemargin.tables.cells.batch import Batch, Options, SourceInfo, make_unique_names
from widemargin.tables.cells.numbers import detect_decimal_marks
from widemargin.tables.errors import TableError

_SEQUENCE_TYPES = (list, tuple, np.ndarray)
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def is_record(source: Any) -> bool:
    """Return whether `source` is one row as a dict, and not a dict of columns."""
    if not isinstance(source, Mapping):
        return False
    return not source or not all(
        isinstance(value, _SEQUENCE_TYPES) or hasattr(value, "to_list") for value in source.values()
    )


def convert_column(column: Any) -> list[Any]:
    """Return the cells of a pandas, Polars or Arrow column, or of any iterable."""
    if hasattr(column, "to_list"):
        column = column.to_list()
    elif hasattr(column, "to_pylist"):
        import pyarrow as pa

        if pa.types.is_timestamp(column.type):
            # datetime has no nanoseconds, and a time zone's offset can overflow the year 9999.
            column = column.cast(pa.timestamp("us", column.type.tz and "UTC"), safe=False)
        column = column.to_pylist()
    return _convert_cells(column)


def _convert_cells(values: Iterable[Any]) -> list[Any]:
    """Return hashable Python values, with durations in seconds and containers as text."""
    return [cell if type(cell) in _SCALAR_TYPES else _convert_cell(cell) for cell in values]


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, np.number | np.bool_):
        return cell.item()
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    return cell if isinstance(cell, Hashable) and not isinstance(cell, tuple) else str(cell)


def convert_frame(source: Any, options: Options) -> Batch:
    """Return all of the rows as one batch, numbered from 0."""
    if is_record(source):
        record = dict(zip(map(str, source), zip(_convert_cells(source.values())), strict=True))
        batch = Batch(SourceInfo("the dict", options), record, (0,))
    else:
        batch = _convert_table(source, SourceInfo("the table", options))
    batch.source_info.row_count = len(batch.row_numbers)
    if options.conventions.decimal == "," or options.conventions.column_decimals:
        detect_decimal_marks(batch)
    return batch


def _convert_table(source: Any, info: SourceInfo) -> Batch:
    if hasattr(source, "column_names"):  # Arrow
        labels, columns = source.column_names, source.columns
    elif hasattr(source, "get_columns"):  # Polars
        labels = source.columns
        columns = source.get_columns()
    elif hasattr(source, "items") and not hasattr(source, "to_list"):  # pandas, or a dict
        labels = list(source)
        columns = [column for _, column in source.items()]
    elif isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        labels = list(dict.fromkeys(label for row in source for label in row))
        columns = [[row.get(label) for row in source] for label in labels]
    elif isinstance(source, _SEQUENCE_TYPES) and (array := np.asarray(source, object)).ndim == 2:
        labels = [""] * array.shape[1]
        columns = array.T
    else:
        raise TypeError(
            f"A {type(source).__name__} is not a table. Pass a file's path, a data frame, a dict, "
            "or a list of dicts. For one row of a data frame, use its to_dict()."
        )
    names = make_unique_names(map(str, labels), info.notes)
    info.has_header = any(map(str, labels))
    info.categorical_columns = frozenset(
        name
        for name, column in zip(names, columns, strict=True)
        if str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum"))
    )
    cell_lists = list(map(convert_column, columns))
    if len(lengths := set(map(len, cell_lists))) != 1:
        problem = "columns of different lengths" if lengths else "no columns"
        raise TableError(f"The table has {problem}.")
    return Batch(info, dict(zip(names, cell_lists, strict=True)), range(lengths.pop()))
