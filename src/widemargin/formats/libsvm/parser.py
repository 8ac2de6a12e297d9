"""Parsing and formatting of LIBSVM's lines: leading numbers, and then `index:value` pairs."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from widemargin.formats.files import FormatError, PathLike
from widemargin.formats.libsvm.scanner import EMPTY_LINE, scan_text
from widemargin.runtime.arrays import Indices, Matrix, Vector, compute_offsets, concatenate_ranges

type Source = PathLike | BinaryIO

# Small enough that the allocator reuses the temporary arrays, and does not map new pages.
BATCH_CHARACTERS = 2**20  # parsed at once
CHUNK_PAIRS = 2**16  # formatted at once
MAX_LINE_LENGTH = 2**27
MAX_FEATURE_INDEX = 2**31 - 1  # LIBSVM stores an index in a C int

NUMBER = re.compile(r"[-+]?+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?+[0-9]++)?+")


class ParsedRows(NamedTuple):
    """Parsed lines. Row i has the pairs from `offsets[i]` to `offsets[i + 1]`, as in CSR."""

    leading_values: Matrix  # [row, value]: a label, or a support vector's coefficients
    offsets: Indices
    indices: NDArray[np.int32]
    values: Vector

    @property
    def max_index(self) -> int:
        return int(self.indices.max(initial=0))

    def take(self, row_indices: Indices) -> ParsedRows:
        sizes = self.offsets[row_indices + 1] - self.offsets[row_indices]
        pairs = concatenate_ranges(self.offsets[row_indices], sizes)
        return ParsedRows(
            self.leading_values[row_indices],
            compute_offsets(sizes),
            self.indices[pairs],
            self.values[pairs],
        )

    def iter_chunks(self, added_pair_count: int = 0) -> Iterator[ParsedRows]:
        """Yield chunks of about `CHUNK_PAIRS` pairs, counting `added_pair_count` more per row."""
        row_indices = np.arange(len(self.leading_values))
        overhead = added_pair_count + self.leading_values.shape[1]
        chunk_indices = (self.offsets[:-1] + row_indices * overhead) // CHUNK_PAIRS
        return map(self.take, np.split(row_indices, np.flatnonzero(np.diff(chunk_indices)) + 1))

    def to_csr(self, first_index: int, feature_count: int) -> sp.csr_array:
        """Return the matrix whose column 0 is the feature `first_index`."""
        shape = len(self.leading_values), feature_count
        offsets = self.offsets.astype(np.int32 if len(self.values) < 2**31 else np.int64)
        return sp.csr_array((self.values, self.indices - first_index, offsets), shape)


def concatenate_rows(batches: list[ParsedRows], leading_count: int = 1) -> ParsedRows:
    return ParsedRows(
        np.concatenate([np.empty((0, leading_count)), *(rows.leading_values for rows in batches)]),
        np.concatenate([[0], *(np.diff(rows.offsets) for rows in batches)]).cumsum(),
        np.concatenate([np.empty(0, np.int32), *(rows.indices for rows in batches)]),
        np.concatenate([np.empty(0), *(rows.values for rows in batches)]),
    )


@dataclass
class LineReader:
    """A text file, with its name and the number of lines read so far for error messages."""

    text: TextIO
    name: str
    line_count: int = 0

    def make_error(self, cause: str, line_number: int | None = None) -> FormatError:
        """Return the error for `line_number`, which is by default the last line read."""
        line_number = line_number or max(self.line_count, 1)
        return FormatError(f"Wrong input format at line {line_number} of {self.name}: {cause}.")

    def read_tokens(self) -> list[str]:
        """Return the tokens of the next line that has any, or [] at the end of the file."""
        while line := self._read_line(self.line_count + 1):
            self.line_count += 1
            if tokens := line.split():
                return tokens
        return []

    def parse_floats(
        self, tokens: list[str], count: int, line_number: int | None = None
    ) -> list[float]:
        if len(tokens) != count:
            expected = "one number" if count == 1 else f"{count} numbers"
            raise self.make_error(f"expected {expected}, and found {len(tokens)}", line_number)
        for token in tokens:
            if not _is_number(token):
                raise self.make_error(f"{_quote_token(token)} is not a finite number", line_number)
        return list(map(float, tokens))

    def parse_integers(
        self, tokens: list[str], count: int, min_value: int = 0, line_number: int | None = None
    ) -> list[int]:
        values = self.parse_floats(tokens, count, line_number)
        if not all(x.is_integer() and min_value <= x <= MAX_FEATURE_INDEX for x in values):
            cause = f"expected integers from {min_value} to {MAX_FEATURE_INDEX}"
            raise self.make_error(cause, line_number)
        return list(map(int, values))

    def read_batches(self, leading_count: int = 1, first_index: int = 0) -> Iterator[ParsedRows]:
        """Yield the remaining lines, each of which starts with `leading_count` numbers."""
        empty_line = 0  # the first one: harmless at the end, but before a row it may be a lost row
        while text := self.text.read(BATCH_CHARACTERS):
            first_line = self.line_count + 1
            if not text.endswith("\n"):
                text += self._read_line(first_line + text.count("\n")).rstrip("\n") + "\n"
            self.line_count += text.count("\n")
            numbers, pair_counts = scan_text(text, leading_count)
            is_row = pair_counts >= 0
            rows, valid_count = _build_rows(
                numbers, pair_counts[is_row], leading_count, first_index
            )
            # The line number of each row, and then that of the line at which the scan stopped.
            row_lines = first_line + np.flatnonzero(np.append(is_row, True))
            if not empty_line and (pair_counts == EMPTY_LINE).any():
                empty_line = first_line + int((pair_counts == EMPTY_LINE).argmax())
            if empty_line and valid_count and empty_line < row_lines[valid_count - 1]:
                raise self.make_error("the line is empty. Delete it", empty_line)
            if (invalid_line := int(row_lines[valid_count])) <= self.line_count:
                line = text.split("\n")[invalid_line - first_line].partition("#")[0]
                cause = _diagnose_line(line, leading_count, first_index)
                raise self.make_error(cause, invalid_line)
            if valid_count:
                yield rows

    def _read_line(self, line_number: int) -> str:
        if len(line := self.text.readline(MAX_LINE_LENGTH)) == MAX_LINE_LENGTH:
            cause = f"the line is longer than {MAX_LINE_LENGTH >> 20} MB"
            raise self.make_error(cause, line_number)
        return line


@contextmanager
def open_reader(source: Source) -> Iterator[LineReader]:
    """Open a path or a binary file in UTF-8 or UTF-16, with any line endings."""
    with ExitStack() as stack:
        file: Any = source
        if isinstance(source, str | os.PathLike):
            file = stack.enter_context(Path(source).open("rb"))
        elif not hasattr(file, "peek"):
            file = io.BufferedReader(file)
            stack.callback(file.detach)  # the caller's file stays open
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")
        stack.callback(text.detach)
        yield LineReader(text, str(getattr(file, "name", "the input")))


def _build_rows(
    numbers: Vector, pair_counts: Indices, leading_count: int, first_index: int
) -> tuple[ParsedRows, int]:
    """Return the rows, and how many precede the first with an invalid index or value."""
    offsets = compute_offsets(pair_counts)
    row_offsets = 2 * offsets[:-1] + leading_count * np.arange(len(pair_counts))
    leading_indices = row_offsets[:, None] + np.arange(leading_count)
    leading_values = numbers[leading_indices]
    indices, values = np.delete(numbers, leading_indices).reshape(-1, 2).T
    min_indices = np.append(0, indices + 1)  # indices must ascend within a row
    min_indices[offsets] = first_index
    is_invalid = (indices < min_indices[:-1]) | (indices > MAX_FEATURE_INDEX) | ~np.isfinite(values)
    is_invalid_row = np.append(~np.isfinite(leading_values).all(axis=1), True)
    is_invalid_row[offsets.searchsorted(np.flatnonzero(is_invalid), "right") - 1] = True
    columns = np.minimum(indices, MAX_FEATURE_INDEX).astype(np.int32)
    return ParsedRows(leading_values, offsets, columns, values.copy()), int(is_invalid_row.argmax())


def _diagnose_line(line: str, leading_count: int, first_index: int) -> str:
    """Return the cause of the error in a line that is known to be invalid."""
    if "\ufffd" in line or "\0" in line:
        return "this is not text. If the file is compressed, unpack it"
    tokens = re.split(r"[ \t]+", re.sub(r":[ \t]+", ":", line).strip(" \t"))
    for token in [*tokens, ""][:leading_count]:
        if not _is_number(token):
            expected = "a numeric label" if leading_count == 1 else f"{leading_count} coefficients"
            return f"the line must start with {expected}, but has {_quote_token(token)}"
    previous_index = -1.0
    for token in tokens[leading_count:]:
        index, colon, value = token.partition(":")
        if not (colon and re.fullmatch(r"\+?[0-9]+", index)):
            return f"{_quote_token(token)} is not of the form index:value"
        if not _is_number(value):
            return f"the value in {_quote_token(token)} is not a finite number such as -1.5"
        if float(index) > MAX_FEATURE_INDEX:
            return f"the index in {_quote_token(token)} is above {MAX_FEATURE_INDEX}"
        if float(index) < first_index:
            return "indices start at 1. If this file counts from 0, pass zero_based=True"
        if float(index) <= previous_index:
            return f"indices must ascend, but {float(index):.0f} comes after {previous_index:.0f}"
        previous_index = float(index)
    return "expected numbers, and then index:value pairs"


def _is_number(token: str) -> bool:
    return bool(NUMBER.fullmatch(token)) and isfinite(float(token))


def _quote_token(token: str) -> str:
    return ascii(token if len(token) <= 40 else token[:40] + "...")


def format_rows(rows: ParsedRows, leading_format: str, value_format: str) -> str:
    """Return `rows` as lines, with the given printf formats and a space after each item."""
    leading_count = rows.leading_values.shape[1]
    pairs = np.column_stack([rows.indices, rows.values]).ravel()
    row_offsets = 2 * rows.offsets[:-1]
    numbers = np.insert(pairs, row_offsets.repeat(leading_count), rows.leading_values.ravel())
    prefix = f"{leading_format} " * leading_count
    pair = f"%d:{value_format} "
    template = "".join(f"{prefix}{pair * size}\n" for size in np.diff(rows.offsets).tolist())
    return template % tuple(numbers.tolist())
