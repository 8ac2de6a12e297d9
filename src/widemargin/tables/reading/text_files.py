"""Readers for delimited text and ARFF."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import IO, Any

import chardet
from chardet.registry import lookup_encoding

from widemargin.tables.cells.batch import SourceInfo, make_unique_names
from widemargin.tables.cells.numbers import parse_number
from widemargin.tables.errors import TableError, quote
from widemargin.tables.reading.header_detection import SAMPLE_ROWS, Row

ENCODING_SAMPLE_BYTES = 2**22
UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# One single-byte code page only: a few accented letters are as valid in Greek or Cyrillic ones.
LEGACY_ENCODINGS = ("cp1252", "cp932", "gb18030", "cp949")
# The earlier wins a tie: a file with semicolons in every row may also have decimal commas.
SEPARATORS = "\t;|,"
UNQUOTED_SEPARATORS = "\t|"  # files with these are often written with no quoting
MIN_SPACE_CONSISTENCY = 0.9
MAX_EXAMPLE_WORDS = 3

_NON_ASCII_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]*+[^\0-\x7f][A-Za-z\x80-\U0010ffff]*")
_QUOTED_CELL = re.compile(r'\s*"(?:[^"]|"")*+(?P<closing>"\s*)?')
_ARFF_TYPE = re.compile(
    r"""^(\s*@attribute\s+(?:'.*?'|".*?"|[^\s{]+)\s+)(integer|real|numeric|date)\b.*""", re.I
)


def open_text(stream: IO[bytes], info: SourceInfo) -> IO[str]:
    """Decode `stream` by the `encoding` option, or else as chardet detects."""
    training_encoding = info.options.conventions.encoding
    legacy_encodings = (training_encoding,) if training_encoding else LEGACY_ENCODINGS
    sample = stream.read(ENCODING_SAMPLE_BYTES)
    encoding = (
        info.options.encoding
        or chardet.detect(
            sample,
            max_bytes=ENCODING_SAMPLE_BYTES,
            include_encodings=UNICODE_ENCODINGS + legacy_encodings,
            no_match_encoding=None,
        )["encoding"]
    )
    if not encoding:
        raise TableError(
            f"{info.name} is not a table in a known format and encoding. Save it as CSV, Excel, "
            "Parquet, ARFF or LIBSVM text, or name its encoding, as in --encoding cp1251."
        )
    if not encoding.lower().startswith("utf"):
        info.encoding = lookup_encoding(encoding) or ""
        if not info.options.encoding:
            info.notes.append(f"The text was read as {encoding}; --encoding changes that.")
        # Any other encoding was named for the training file.
        if not info.options.encoding and info.encoding in LEGACY_ENCODINGS:
            _warn_of_assumed_encoding(sample.decode(encoding, "replace"), encoding, info)
    stream.seek(0)
    try:
        return io.TextIOWrapper(stream, encoding, newline="")
    except LookupError:
        raise TableError(f"{quote(encoding)} is not an encoding. Try utf-8 or cp1252.") from None


def _warn_of_assumed_encoding(text: str, encoding: str, info: SourceInfo) -> None:
    """Quote decoded words, since only the user can tell whether the code page is correct."""
    words = (match[0] for match in _NON_ASCII_WORD.finditer(text))
    if examples := list(dict.fromkeys(islice(words, SAMPLE_ROWS)))[:MAX_EXAMPLE_WORDS]:
        info.messages.add(
            f"it is not UTF-8, and was read as {encoding}, which gives "
            f"{', '.join(map(quote, examples))}. If that is wrong, save it as UTF-8 or name its "
            "encoding: --encoding cp1250 (Central European), cp1251 (Cyrillic), cp1253 (Greek), "
            f"cp1254 (Turkish) or another. --encoding {info.encoding} removes this warning"
        )


def read_delimited_rows(text: IO[str], info: SourceInfo) -> Iterator[Row]:
    head = list(islice(text, SAMPLE_ROWS))
    excel_hint = re.fullmatch(r'"?sep=(.)"?[\s,;]*', head[0]) if head else None
    separator = info.separator = _get_separator_option(info) or (
        excel_hint[1] if excel_hint else _detect_separator(head, info)
    )
    if separator not in ", ":
        info.clear_default_decimal()
    separator_count = _measure_consistency(head, separator)[1] - 1
    text.seek(0)
    number = 2 if excel_hint and text.readline() else 1
    record_lines: list[str] = []

    def read_lines() -> Iterator[str]:
        for line, next_line in pairwise(chain(text, [""])):
            if '"' in line and not record_lines and separator in UNQUOTED_SEPARATORS:
                line = _escape_stray_quotes(line, next_line, separator, separator_count)
            record_lines.append(line)
            yield line

    dialect: Any = {"delimiter": separator, "skipinitialspace": True}
    try:
        for cells in csv.reader(read_lines(), **dialect):
            # A stray quote is harmless within a line, but across lines it would merge rows.
            if len(record_lines) > 1:
                next(csv.reader(record_lines, strict=True, **dialect))
                if all(line.count(separator) == separator_count > 1 for line in record_lines):
                    info.record_rows("a quoted cell spans lines that look like rows", [number])
            yield number, cells
            number += len(record_lines)
            record_lines.clear()
    except csv.Error as error:
        if len(record_lines) == 1:
            raise TableError(f"{info.name}, row {number}: {error}. Shorten the cell.") from None
        raise TableError(
            f"{info.name}, row {number}: its quotes do not pair up ({error}). A quote inside a "
            'quoted value must be doubled, as in "a 5"" nail".'
        ) from None


def _escape_stray_quotes(line: str, next_line: str, separator: str, separator_count: int) -> str:
    """If `line` is a whole row when split at every separator, make its unpaired quotes literal.

    An unclosed quote starts a multi-line cell only if `next_line` is not a whole row too.
    """
    cells = line.rstrip("\r\n").split(separator)
    if len(cells) != separator_count + 1:
        return line
    for index, cell in enumerate(cells):
        match = _QUOTED_CELL.fullmatch(cell)
        if match and match["closing"]:
            continue
        if match and next_line and next_line.count(separator) < separator_count:
            return line
        cells[index] = '"' + cell.replace('"', '""') + '"' if '"' in cell else cell
    return separator.join(cells) + "\n"


def _get_separator_option(info: SourceInfo) -> str | None:
    separator = info.options.separator
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator or "", separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise TableError(f"The separator must be one character or 'tab', not {quote(separator)}.")
    return separator


def _detect_separator(lines: list[str], info: SourceInfo) -> str:
    """Return the separator that splits the most lines into the same number of cells."""
    conventions = info.options.conventions
    if conventions.decimal == "," and lines and "," not in lines[0]:
        numbers = (parse_number(line) for line in lines[1:] if line.strip())
        if all(number and "," in number.values for number in numbers):
            return conventions.separator or ";"  # one column, whose commas are decimal marks
    candidates = conventions.separator + SEPARATORS
    consistency = {each: _measure_consistency(lines, each)[0] for each in candidates}
    best = max(consistency, key=consistency.__getitem__)
    if consistency[best]:
        return best
    return " " if _measure_consistency(lines, " ")[0] > MIN_SPACE_CONSISTENCY else ","


def _measure_consistency(lines: list[str], separator: str) -> tuple[float, int]:
    """Return the fraction of rows with the most common cell count, and that count.

    The fraction is 0 if the count is 1.
    """
    results = [(0.0, 1)]
    quote_characters = ('"', None) if separator in UNQUOTED_SEPARATORS else ('"',)
    for quote_character in quote_characters:
        rows = csv.reader(
            lines, delimiter=separator, quotechar=quote_character, skipinitialspace=True
        )
        try:
            counts = Counter(len(cells) for cells in rows if "".join(cells).strip())
        except csv.Error:
            continue
        cell_count = max(counts, key=lambda length: (counts[length], length), default=1)
        if cell_count > 1:
            results.append((counts[cell_count] / counts.total(), cell_count))
    return max(results)


def read_arff_rows(text: IO[str], info: SourceInfo) -> tuple[list[str], Iterator[Row]]:
    """Return the attributes' names, and the rows."""
    import arff

    number = 0

    def read_lines() -> Iterator[str]:
        nonlocal number
        for number, line in enumerate(text, 1):  # noqa: B007
            # Numbers and dates stay text, to be parsed as in any other file.
            yield _ARFF_TYPE.sub(r"\1string", line).strip()

    def convert_error(error: Any) -> TableError:
        problem = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__).lower()
        return TableError(
            f"{info.name}, row {number}: this line breaks the ARFF format or the file's "
            f"@attribute lines ({problem}). Correct it."
        )

    def read_rows() -> Iterator[Row]:
        try:
            for cells in document["data"]:
                yield number, cells
        except arff.ArffException as error:
            raise convert_error(error) from None

    try:
        document = arff.load(read_lines(), return_type=arff.DENSE_GEN)
    except UnicodeError:
        raise
    except (arff.ArffException, ValueError) as error:
        raise convert_error(error) from None
    attributes = document["attributes"]
    info.categorical_columns = frozenset(n for n, kind in attributes if isinstance(kind, list))
    return make_unique_names((name for name, _ in attributes), info.notes), read_rows()
