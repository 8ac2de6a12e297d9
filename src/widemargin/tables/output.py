"""Predictions as CSV or JSON, written one batch at a time."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from widemargin.tables.cells.batch import Batch, make_unique_names
from widemargin.tables.cells.text import memoize, to_text
from widemargin.tables.errors import TableError, escape_control_characters
from widemargin.tables.intervals import compute_bounds, compute_half_width
from widemargin.tables.model import TableModel

type OutputColumns = dict[str, list[Any]]

SIGNIFICANT_DIGITS = 10  # rounding in the later digits differs between machines

_FORMULA_START = re.compile(r'[\s"]*(?:[=\uff1d]|[+\-@\uff0b\uff0d\uff20].)', re.DOTALL)
_SIGNED_NUMBER = re.compile(r"\s*[-+][\d.,]+([eE][-+]?\d+|%)?\s*|[-+]+|=")
# A spreadsheet that splits on semicolons or tabs ignores our quotes, and starts a cell here.
_INNER_CELL = re.compile(r"(?<=[;\t\r\n])[^;\t\r\n]+")


def predict_columns(
    model: TableModel,
    batches: Iterable[Batch],
    proba: bool,
    keep: Sequence[str],
    coverage: float | None = None,
    threshold: float | None = None,
) -> Iterator[OutputColumns]:
    """Yield for each batch the `keep` columns, the prediction, and with `proba` each label's
    probability or with `coverage` an interval. An empty input row gives a row of None."""
    if proba:
        model.check_probabilities()
    result_names = [model.target, *(f"probability_{label}" for label in model.labels if proba)]
    if coverage is not None:
        half_width = compute_half_width(model._target, model.summary, coverage)
        result_names += [f"{model.target}_lower", f"{model.target}_upper"]
    for batch in batches:
        kept_names = list(dict.fromkeys(map(batch.resolve_column, keep)))
        if batch.source_info.is_libsvm and "features" in kept_names:
            raise TableError("Only the column 'label' of a LIBSVM file can be kept.")
        X = model.encode(batch)
        arrays = [
            model.predict_encoded(X, threshold),
            *(model.predict_proba_encoded(X).T if proba else ()),
        ]
        if coverage is not None:
            arrays.extend(compute_bounds(model._target, arrays[0], half_width).T)
        results = list(map(_round_values, arrays))
        for index in batch.find_empty_rows():
            for values in results:
                values[index] = None
        kept_columns = [list(map(to_text, batch.columns[name])) for name in kept_names]
        input_names = [f"{name} (input)" if name in result_names else name for name in kept_names]
        names = make_unique_names(result_names + input_names, [])
        names = names[len(results) :] + names[: len(results)]
        yield dict(zip(names, kept_columns + results, strict=True))


def _round_values(values: Any) -> list[Any]:
    if values.dtype != np.float64:
        return values.tolist()
    return [float(f"{value:.{SIGNIFICANT_DIGITS}g}") for value in values.tolist()]


@memoize
def escape_formulas(text: str) -> str:
    """Insert ' wherever a spreadsheet could start a formula. Signed numbers are unchanged."""

    def get_prefix(cell: str) -> str:
        return "'" if _FORMULA_START.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else ""

    return get_prefix(text) + _INNER_CELL.sub(lambda match: get_prefix(match[0]) + match[0], text)


def write_csv(parts: Iterable[OutputColumns], file: IO[str]) -> None:
    is_terminal = file.isatty()

    def escape_cells(cells: Iterable[Any]) -> list[Any]:
        cells = [escape_formulas(cell) if type(cell) is str else cell for cell in cells]
        return [escape_control_characters(to_text(c)) for c in cells] if is_terminal else cells

    writer = csv.writer(file, lineterminator="\n")
    for index, columns in enumerate(parts):
        if not index:
            writer.writerow(escape_cells(columns))
        writer.writerows(zip(*map(escape_cells, columns.values()), strict=True))


def write_json(parts: Iterable[OutputColumns], file: IO[str]) -> None:
    """Write one array, with a row's object on each line."""
    delimiter = "["
    for columns in parts:
        for row in zip(*columns.values(), strict=True):
            record = dict(zip(columns, row, strict=True))
            file.write(f"{delimiter}\n{json.dumps(record, default=str)}")
            delimiter = ","
    file.write("[]\n" if delimiter == "[" else "\n]\n")
