"""A parsed training table: its target, its feature columns, and why other columns were dropped."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from widemargin.runtime.arrays import FeatureMatrix, Indices, Vector
from widemargin.tables.cells.batch import Batch, Options
from widemargin.tables.cells.text import normalize_name
from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.columns.inference import infer_column
from widemargin.tables.columns.kinds import Column, Features, Number
from widemargin.tables.columns.target import Target, infer_target
from widemargin.tables.errors import TableError, format_count, format_list, quote
from widemargin.tables.reading.sources import read_table

MIN_ROW_COUNT = 10
MIN_CLASS_SIZE = 3  # leaves one training row in each tuning fold of each scoring fold
DROPPED_BY_USER = "as asked"


@dataclass
class Dataset:
    """The rows of `batch` whose target is known.

    `y`, `batch_indices`, `row_numbers` and each array of `values` have one entry per row.
    """

    batch: Batch
    target: Target
    task_reason: str
    y: Vector
    batch_indices: Indices
    columns: list[Column]  # sorted by name, so that their order in the file has no effect
    values: list[Any]
    dropped: dict[str, str]  # the reason for each dropped column

    @classmethod
    def read(
        cls,
        source: Any,
        target: str | int | None,
        task: str | None,
        kinds: Mapping[str, str],
        drop: Iterable[str],
        options: Options,
    ) -> Dataset:
        """Read `source` and infer the task and each column's kind. See `fit_table`."""
        batch = read_table(source, options, [] if target is None else [str(target)])
        target_name = _select_target_name(batch, target)
        kinds = {batch.resolve_column(name): kind for name, kind in kinds.items()}
        drop = set(map(batch.resolve_column, [drop] if isinstance(drop, str) else drop))
        if target_name in drop or target_name in kinds:
            raise TableError(
                f"{quote(target_name)} is the target. Use --task to say how to treat it."
            )
        target_column, task_reason = infer_target(batch[target_name], task)
        y, batch_indices = read_known_targets(target_column, batch, target_name)
        _check_target_values(batch, target_column, y)

        data = cls(batch, target_column, task_reason, y, batch_indices, [], [], {})
        for name in sorted(sorted(batch.columns.keys() - {target_name}), key=normalize_name):
            if name in drop:
                data._add_column(name, DROPPED_BY_USER)
            elif batch.source_info.is_libsvm:
                data._add_column(name, Features(name))
            else:
                data._add_column(name, infer_column(batch[name], kinds.get(name)))
        if not data.columns:
            reasons = format_list(f"{quote(name)}: {why}" for name, why in data.dropped.items())
            raise TableError(
                f"{batch.source_info.name} has no column to learn from"
                + (f" ({reasons}). Keep one with --kind NAME=number." if reasons else ".")
            )
        return data

    def _add_column(self, name: str, column_or_reason: Column | str) -> None:
        if isinstance(column_or_reason, str):
            self.dropped[name] = column_or_reason
        else:
            self.columns.append(column_or_reason)
            self.values.append(self.read_values(column_or_reason))

    @property
    def row_numbers(self) -> Indices:
        """Each row's number in the source, as an editor or a spreadsheet shows it."""
        return np.asarray(self.batch.row_numbers)[self.batch_indices]

    def read_values(self, column: Column) -> Any:
        """Return the parsed values of `column`, as an array or a sparse matrix."""
        values = column.read(self.batch[column.name])
        if not sp.issparse(values):
            values = np.array(values, np.float64 if isinstance(column, Number) else object)
        return values[self.batch_indices]

    def drop_column(self, name: str, reason: str) -> None:
        """Stop using the column `name` as a feature, if it is one."""
        names = [column.name for column in self.columns]
        if name in names:
            del self.columns[names.index(name)], self.values[names.index(name)]
        self.dropped[name] = reason

    def fit_encoder(self, rows: Indices) -> Encoder:
        """Return an encoder that is fitted on the indices `rows` only."""
        pairs = zip(self.columns, self.values, strict=True)
        encoder = Encoder([column.fit(values[rows]) for column, values in pairs])
        if not encoder.feature_count:
            raise TableError(
                f"{self.batch.source_info.name} has nothing to learn from: no word recurs."
            )
        return encoder

    def encode(self, encoder: Encoder, rows: Indices) -> FeatureMatrix:
        """Return the feature matrix of the indices `rows`."""
        return encoder.transform([values[rows] for values in self.values], len(rows))


def read_known_targets(target: Target, batch: Batch, name: str) -> tuple[Vector, Indices]:
    """Return the non-missing values of the column `name`, and their indices in `batch`."""
    y = target.read(batch[name])
    missing = np.isnan(y)
    batch.source_info.record_rows(
        f"skipped rows with no {quote(name)}", np.asarray(batch.row_numbers)[missing].tolist()
    )
    return y[~missing], np.flatnonzero(~missing)


def count_second_class(y: Vector) -> int:
    """Return the size of the second largest class among the class indices `y`."""
    return int(np.sort(np.bincount(y.astype(np.intp), minlength=2))[-2])


def _select_target_name(batch: Batch, target: str | int | None) -> str:
    if target is not None:
        return batch.resolve_column(target)
    if batch.source_info.is_libsvm:
        return "label"
    names = format_list(map(quote, batch.columns), None, 30)
    raise TableError(
        f"Say which column of {batch.source_info.name} to predict, with --target and a name, a "
        f"number or 'last'. Its columns are {names}."
    )


def _check_target_values(batch: Batch, target: Target, y: Vector) -> None:
    location = f"{batch.source_info.name}: column {quote(target.name)}"
    if len(y) < MIN_ROW_COUNT:
        raise TableError(
            f"{location} has a value in {format_count(len(y), 'row')}. Tuning and testing a model "
            f"takes at least {MIN_ROW_COUNT}."
        )
    if np.ptp(y) == 0:
        raise TableError(f"{location} is the same in every row, so there is nothing to predict.")
    if target.is_classification and count_second_class(y) < MIN_CLASS_SIZE:
        raise TableError(f"{location} needs two classes with at least {MIN_CLASS_SIZE} rows each.")
