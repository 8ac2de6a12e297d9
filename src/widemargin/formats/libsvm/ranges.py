"""The ranges of `svm-scale`: computing them, applying them, and their file format."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from widemargin.formats.files import FormatError, PathLike, open_atomic
from widemargin.formats.libsvm.parser import LineReader, ParsedRows, open_reader


class MinMaxScale(NamedTuple):
    """The affine map from `[minimum, maximum]` to `[lower, upper]`."""

    lower: float
    upper: float
    minimum: Any  # a number, or one for each feature
    maximum: Any

    def transform(self, values: Any, columns: Any = ()) -> NDArray[np.float64]:
        """Scale `values` of `columns`, with LIBSVM's order of operations so that digits agree."""
        low, high = np.asarray(self.minimum)[columns], np.asarray(self.maximum)[columns]
        with np.errstate(all="ignore"):
            interior = self.lower + (self.upper - self.lower) * (values - low) / (high - low)
        scaled = np.where(values == low, self.lower, np.where(values == high, self.upper, interior))
        if not np.isfinite(scaled).all():
            raise FormatError("A scaled value is not finite: its range is empty, or it overflows.")
        return scaled


class Ranges(NamedTuple):
    indices: NDArray[np.int32]  # of the features that are not constant, ascending
    features: MinMaxScale
    target: MinMaxScale | None

    @classmethod
    def from_rows(
        cls, rows: ParsedRows, bounds: list[float], target_bounds: list[float] | None
    ) -> Self:
        y = rows.leading_values
        indices, columns, counts = np.unique(rows.indices, return_inverse=True, return_counts=True)
        minimum = np.where(counts < len(y), 0.0, np.inf)  # an absent value is zero
        maximum = 0 - minimum
        np.minimum.at(minimum, columns, rows.values)
        np.maximum.at(maximum, columns, rows.values)
        varies = minimum != maximum
        features = MinMaxScale._make([*bounds, minimum[varies], maximum[varies]])
        limit = np.finfo(np.float64).max  # LIBSVM's initial values, which it writes for no rows
        y_range = y.min(initial=limit), y.max(initial=-limit)
        target = MinMaxScale._make([*target_bounds, *y_range]) if target_bounds else None
        return cls(indices[varies], features, target)

    def apply(self, rows: ParsedRows) -> Iterator[ParsedRows]:
        """Yield the scaled rows in chunks, omitting zeros and features that have no range."""
        column_count = max(len(self.indices), 1)
        # The columns in which an absent value, which is zero, becomes nonzero.
        dense_columns = np.flatnonzero(self.features.transform(np.zeros(len(self.indices))))
        for chunk in rows.iter_chunks(len(dense_columns)):
            # Entries are identified by their flat index in the matrix [row, column].
            row_offsets = np.arange(len(chunk.leading_values) + 1) * column_count
            columns = self.indices.searchsorted(chunk.indices)
            has_range = np.append(self.indices, -1)[columns] == chunk.indices
            stored = (row_offsets[:-1].repeat(np.diff(chunk.offsets)) + columns)[has_range]
            entries = np.append(stored, row_offsets[:-1, None] + dense_columns)
            entries, sources = np.unique(entries, return_index=True)
            values = np.append(chunk.values[has_range], 0.0)[np.minimum(sources, len(stored))]
            values = self.features.transform(values, entries % column_count)
            entries, values = entries[values != 0], values[values != 0]
            y = self.target.transform(chunk.leading_values) if self.target else chunk.leading_values
            indices = self.indices[entries % column_count]
            yield ParsedRows(y, entries.searchsorted(row_offsets), indices, values)


def write_ranges(ranges: Ranges, path: PathLike) -> None:
    x, y = ranges.features, ranges.target
    pair = "{:.17g} {:.17g}\n"
    lines = [f"y\n{pair}{pair}".format(*y)] if y else []
    lines.append(f"x\n{pair}".format(x.lower, x.upper))
    lines += map(f"{{}} {pair}".format, ranges.indices, x.minimum, x.maximum, strict=True)
    with open_atomic(path) as file:
        file.write("".join(lines).encode())


def read_ranges(path: PathLike) -> Ranges:
    with open_reader(path) as reader:
        target = None
        if (tokens := reader.read_tokens()) == ["y"]:
            bounds = _parse_interval(reader, reader.read_tokens())
            target = MinMaxScale(*bounds, *_parse_interval(reader, reader.read_tokens()))
            tokens = reader.read_tokens()
        if tokens != ["x"]:
            raise reader.make_error("expected the line x. Pass a file that the option -s wrote")
        bounds = _parse_interval(reader, reader.read_tokens())
        features: list[tuple[int, float, float]] = []
        while tokens := reader.read_tokens():
            (index,) = reader.parse_integers(tokens[:1], 1)
            if features and index <= (previous := features[-1][0]):
                raise reader.make_error(f"indices must ascend, but {index} comes after {previous}")
            features.append((index, *_parse_interval(reader, tokens[1:])))
    table = np.array(features).reshape(-1, 3)
    indices, minimum, maximum = table[table[:, 1] != table[:, 2]].T
    return Ranges(indices.astype(np.int32), MinMaxScale(*bounds, minimum, maximum), target)


def _parse_interval(reader: LineReader, tokens: list[str]) -> tuple[float, float]:
    low, high = reader.parse_floats(tokens, 2)
    if low > high:
        raise reader.make_error(f"the lower end, {low:g}, is above the upper end, {high:g}")
    return low, high
