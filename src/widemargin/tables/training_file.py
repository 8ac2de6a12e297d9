"""What a model stores of its training file, and the matching of a new table's columns to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from widemargin.runtime.arrays import Indices, Vector
from widemargin.tables.cells.batch import DECIMAL_MARKS, Batch, Cells, Conventions, Options
from widemargin.tables.cells.numbers import select_majority_mark
from widemargin.tables.errors import TableError, quote
from widemargin.tables.stored_record import StoredRecord


@dataclass
class TrainingFile(Conventions, StoredRecord):
    """The model file's `layout`."""

    columns: list[str] = field(default_factory=list)  # in order, with the target and dropped ones
    has_header: bool = True
    feature_means: Vector = field(default_factory=lambda: np.zeros(0))  # empty if X is sparse
    support_rows: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # row numbers

    @classmethod
    def from_batch(cls, batch: Batch, feature_means: Vector, support_rows: Indices) -> Self:
        """Record the layout and conventions of a training table whose columns have been read."""
        info = batch.source_info
        missing, column_missing = batch.resolve_missing_texts()
        decimal = info.options.decimal or select_majority_mark(info.column_decimals)
        return cls(
            list(batch.columns),
            info.has_header,
            feature_means,
            support_rows,
            missing=missing,
            column_missing=column_missing,
            decimal=decimal,
            column_decimals={
                n: mark for n, mark in info.column_decimals.items() if mark != decimal
            },
            encoding=info.encoding,
            separator=info.separator,
            sheet=info.sheet,
        )

    def __post_init__(self) -> None:
        text_lists = [self.columns, self.missing, *self.column_missing.values()]
        if not (
            all(type(texts) is list for texts in text_lists)
            and all(type(text) is str for text in chain(self.column_missing, *text_lists))
            and all(
                m in DECIMAL_MARKS for m in (self.decimal or ".", *self.column_decimals.values())
            )
            and len(self.separator) <= 1
        ):
            raise ValueError("its layout has invalid conventions")

    def create_options(self, keywords: Mapping[str, Any]) -> Options:
        """Return the caller's reading options, with this file's conventions as the defaults."""
        return Options.from_keywords(keywords, (), self) if keywords else self._default_options

    @cached_property
    def _default_options(self) -> Options:
        return Options(conventions=self)

    def select_cells(self, batch: Batch, names: list[str], target: str) -> list[Cells]:
        """Return the batch's cells for each of the training columns `names`."""
        if all(map(batch.columns.__contains__, names)) and self._matches_by_name(batch):
            return list(map(batch.__getitem__, names))
        matches: Mapping[str, str | None] = self._match_by_position(batch, names, target)
        matches = matches or {name: batch.find_column(name) for name in names}
        if absent_names := [name for name in names if matches[name] is None]:
            raise batch.create_absent_columns_error(absent_names)
        return [batch[str(matches[name])] for name in names]

    def find_target_column(self, batch: Batch, names: list[str], target: str) -> str:
        matches = self._match_by_position(batch, names, target)
        if (name := matches.get(target) if matches else batch.find_column(target)) is None:
            raise TableError(
                f"{batch.source_info.name} has no column {quote(target)} to check predictions "
                "against. If it has another name, pass that as --target."
            )
        return name

    def _matches_by_name(self, batch: Batch) -> bool:
        return (batch.source_info.has_header and self.has_header) or batch.source_info.is_libsvm

    def _match_by_position(self, batch: Batch, names: list[str], target: str) -> dict[str, str]:
        """Map training names to the batch's in order, with or without the target, if either
        table has no header. Otherwise return an empty dict."""
        info = batch.source_info
        if self._matches_by_name(batch) or (info.has_header and all(map(batch.find_column, names))):
            return {}
        for candidates in (self.columns, [name for name in self.columns if name != target]):
            if len(candidates) == len(batch.columns):
                if info.has_header != self.has_header:
                    header = "a header" if info.has_header else "no header"
                    info.messages.add(
                        f"it has {header}, unlike the training file, so columns match by position"
                    )
                info.positional_names = dict(zip(candidates, batch.columns, strict=True))
                return info.positional_names
        if not info.has_header:
            raise TableError(
                f"{info.name} seems to have no header, so it needs the training file's "
                f"{len(self.columns)} columns in order, with or without the target. It has "
                f"{len(batch.columns)}. If its first row is a header, pass --header."
            )
        return {}
