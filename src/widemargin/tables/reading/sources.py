"""Opening a table in any format, which is detected from the content and never from the name."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Any

from widemargin.tables.cells.batch import Batch, Options, SourceInfo
from widemargin.tables.cells.numbers import detect_decimal_marks
from widemargin.tables.errors import TableError
from widemargin.tables.reading.batching import TableExtractor, create_batches
from widemargin.tables.reading.binary_files import read_parquet_batches, read_workbook_rows
from widemargin.tables.reading.frames import convert_frame
from widemargin.tables.reading.text_files import open_text, read_arff_rows, read_delimited_rows

BATCH_ROWS = 4096
COMPRESSION_MODULES: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh91AY": bz2, b"\xfd7zXZ": lzma}
WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
PARQUET_MAGIC = b"PAR1\x15"

_LIBSVM_LINE = re.compile(r"[-+.\d][-+.\deE]*(\s+(\d+|qid):[^\s:]+)*+")


def read_table(source: Any, options: Options, expected_names: Collection[str] = ()) -> Batch:
    """Return a whole table, which has at least one row."""
    (batch,) = read_batches(source, options, expected_names, None)
    if not len(batch.row_numbers):
        raise TableError(f"{batch.source_info.name} has a header but no rows.")
    return batch


def read_batches(
    source: Any,
    options: Options,
    expected_names: Collection[str] = (),
    batch_size: int | None = BATCH_ROWS,
    keep_empty_rows: bool = False,
) -> Iterator[Batch]:
    """Yield at least one batch of a path, "-" for stdin, an open file, or a table in memory.

    `expected_names` identify the header and a workbook's sheet. For `keep_empty_rows`, see
    `TableExtractor`.
    """
    if not isinstance(source, str | os.PathLike | io.IOBase):
        yield convert_frame(source, options)
        return
    batches = _read_file_batches(source, options, expected_names, batch_size, keep_empty_rows)
    row_count = 0
    batch: Any
    for batch, next_batch in pairwise(chain(batches, [None])):
        row_count += len(batch.row_numbers)
        if next_batch is None:
            batch.source_info.row_count = row_count
        if keep_empty_rows:
            empty_rows = (batch.row_numbers[index] for index in batch.find_empty_rows())
            batch.source_info.empty_row_numbers = frozenset(empty_rows)
        detect_decimal_marks(batch)
        yield batch


def _read_file_batches(
    source: Any,
    options: Options,
    expected_names: Collection[str],
    batch_size: int | None,
    keep_empty_rows: bool,
) -> Iterator[Batch]:
    if source != "-" and not isinstance(source, io.IOBase) and Path(source).is_dir():
        path = os.fspath(source)
        yield from read_parquet_batches(path, SourceInfo(path, options), batch_size)
        return
    with ExitStack() as stack:
        name, raw_stream = _open_seekable(source, stack)
        extractor = TableExtractor(SourceInfo(name, options), keep_empty_rows)
        byte_count = raw_stream.seek(0, os.SEEK_END)
        try:
            for batch in _parse_stream(raw_stream, extractor, expected_names, batch_size, stack):
                batch.progress = min(raw_stream.tell() / byte_count, 1)
                yield batch
        except UnicodeError as error:
            encoding = extractor.info.encoding or getattr(error, "encoding", "Unicode")
            raise TableError(
                f"{name} is not all {encoding} text. Name its encoding, as in --encoding cp1252, "
                "or save it as UTF-8."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise TableError(f"{name} is damaged or cut short ({error}). Copy it again.") from None


def _open_seekable(source: Any, stack: ExitStack) -> tuple[str, IO[bytes]]:
    """Return a name for messages and a seekable stream. A pipe is copied to a temporary file."""
    stream: Any
    if source == "-":
        name = "stdin"
        stream = sys.stdin.buffer
    elif isinstance(source, io.IOBase):
        name = str(getattr(source, "name", "the file"))
        stream = source
    else:
        name, stream = os.fspath(source), stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
        if stream.seekable():
            return name, stream
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while chunk := stream.read(2**20):
        copy.write(chunk.encode() if isinstance(chunk, str) else chunk)
    return name, copy


def _read_magic(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    magic = stream.read(8)
    stream.seek(0)
    return magic


def _parse_stream(
    stream: IO[bytes],
    extractor: TableExtractor,
    expected_names: Collection[str],
    batch_size: int | None,
    stack: ExitStack,
) -> Iterator[Batch]:
    info = extractor.info
    for magic, module in COMPRESSION_MODULES.items():
        if _read_magic(stream).startswith(magic):
            stream = stack.enter_context(module.open(stream))
    if _read_magic(stream).startswith(PARQUET_MAGIC):
        return read_parquet_batches(stream, info, batch_size)
    if _read_magic(stream).startswith(WORKBOOK_MAGIC):
        rows = read_workbook_rows(stream, info, expected_names)
    else:
        text = stack.enter_context(open_text(stream, info))
        lines = (line.partition("#")[0].strip() for line in text)
        head = list(islice((line for line in lines if line and line[0] != "%"), 5))
        text.seek(0)
        if head and head[0].lower().startswith("@relation"):
            return create_batches(*read_arff_rows(text, info), info, batch_size)
        if any(":" in line for line in head) and all(map(_LIBSVM_LINE.fullmatch, head)):
            return _read_libsvm_batches(text, info, batch_size)
        rows = read_delimited_rows(text, info)
    return create_batches(*extractor.extract(rows, expected_names), info, batch_size)


def _read_libsvm_batches(
    text: IO[str], info: SourceInfo, batch_size: int | None
) -> Iterator[Batch]:
    from widemargin.formats.libsvm import data

    info.is_libsvm = True
    source: Any = io.BufferedReader(_Utf8Stream(text, info.name))
    if batch_size:
        parts = data.read_batches(source, zero_based=True)
    else:
        parts = iter([data.read_libsvm(source, zero_based=True)])
    first_row = 1
    for X, y in parts:
        columns = {"label": y.tolist(), "features": X}
        yield Batch(info, columns, range(first_row, first_row + len(y)))
        first_row += len(y)


class _Utf8Stream(io.RawIOBase):
    """Decoded text as UTF-8 bytes, with the `name` that the LIBSVM reader puts in its messages."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._pending = b""
        self.name = name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._pending or self._text.read(len(buffer)).encode()
        size = min(len(content), len(buffer))
        buffer[:size] = content[:size]
        self._pending = content[size:]
        return size
