"""A batch of consecutive rows, the reading options, and the state shared by a table's batches."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from widemargin.tables.cells.text import normalize_category, normalize_name
from widemargin.tables.errors import TableError, TableWarning, format_count, format_list, quote

MAX_REPORTED_ROWS = 5
DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("day-first", "month-first")
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])  # a warning names the first caller outside it


@dataclass(eq=False, kw_only=True)
class Conventions:
    """How the training file was written, with "" for unknown. Unlike `Options`, these apply only
    where a new file does not show otherwise. Units and date orders are stored with each column."""

    missing: list[str] = field(default_factory=list)
    column_missing: dict[str, list[str]] = field(default_factory=dict)
    decimal: str = ""
    column_decimals: dict[str, str] = field(default_factory=dict)  # those unlike `decimal`
    encoding: str = ""  # unless it is Unicode
    separator: str = ""
    sheet: str = ""


NO_CONVENTIONS = Conventions()


@dataclass(frozen=True)
class Options:
    """The caller's reading options. Those that are None are detected from the file.

    Each entry of `missing` is a value, or "COLUMN=TEXT" for one column.
    """

    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    missing: Sequence[Any] = ()
    conventions: Conventions = NO_CONVENTIONS

    @classmethod
    def from_keywords(
        cls,
        keywords: Mapping[str, Any],
        other_names: Iterable[str] = (),
        conventions: Conventions = NO_CONVENTIONS,
    ) -> Self:
        """Validate a function's `**keywords`. `other_names` are its named parameters."""
        names = [*other_names, *(item.name for item in fields(cls) if item.name != "conventions")]
        for name in keywords:
            if name not in names:
                hint = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, names, 1))
                raise TypeError(
                    f"There is no option {name!r}.{hint} The options are {', '.join(names)}."
                )
        return cls(**keywords, conventions=conventions)

    def __post_init__(self) -> None:
        for name, choices in (("decimal", DECIMAL_MARKS), ("dates", DATE_ORDERS)):
            if getattr(self, name) not in (None, *choices):
                raise TableError(f"{name} must be {' or '.join(map(repr, choices))}.")
        if isinstance(self.missing, Mapping):
            raise TableError("missing must be a list, such as ['n/a', 'income=-999'], not a dict.")
        is_list = isinstance(self.missing, Iterable) and not isinstance(self.missing, str)
        entries = tuple(self.missing) if is_list else (self.missing,)
        object.__setattr__(self, "missing", entries)


class SourceInfo:
    """The state that one table's batches share: its detected format, and pending warnings."""

    has_header = True
    is_libsvm = False  # if so, the columns are "label" and "features", a sparse matrix
    encoding = separator = sheet = ""
    categorical_columns: frozenset[str] = frozenset()  # declared so by the file format
    row_count: int | None = None  # known once the last batch has been read
    empty_row_numbers: frozenset[int] = frozenset()  # in the current batch
    missing_texts: tuple[list[str], dict[str, list[str]]] | None = None

    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.options = options
        # None where the format suggests neither mark, as a semicolon-separated file does.
        self.decimal: str | None = options.decimal or options.conventions.decimal or "."
        self.column_decimals: dict[str, str] = {}
        self.date_orders: dict[str, str] = {}
        self.positional_names: dict[str, str] = {}  # by training name, if matched by position
        self.missing_counts: dict[str, int] = {}
        self.notes: list[str] = []  # for the summary
        self.messages: set[str] = set()  # warnings that concern no particular row
        self._recorded_rows: dict[str, tuple[int, list[int]]] = {}

    def clear_default_decimal(self) -> None:
        """Stop assuming a decimal point, for a format in which a decimal comma is as likely."""
        self.decimal = self.options.decimal or self.options.conventions.decimal or None

    def record_rows(self, description: str, row_numbers: Sequence[int]) -> None:
        """Add rows to the warning `description`, which lists the first of them."""
        if len(row_numbers):
            count, first_rows = self._recorded_rows.get(description, (0, []))
            first_rows = [*first_rows, *row_numbers[:MAX_REPORTED_ROWS]][:MAX_REPORTED_ROWS]
            self._recorded_rows[description] = count + len(row_numbers), first_rows

    def format_warnings(self) -> list[str]:
        return [f"{self.name}: {message}." for message in sorted(self.messages)] + [
            f"{self.name}: {text} ({format_count(count, 'row')}: {format_list(rows, count)})."
            for text, (count, rows) in self._recorded_rows.items()
        ]

    def emit_warnings(self) -> None:
        for message in self.format_warnings():
            warnings.warn(message, TableWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


@dataclass(slots=True)
class Cells:
    """One column of a batch."""

    source_info: SourceInfo
    name: str
    values: Any
    row_numbers: Sequence[int]

    def select_row_numbers(self, mask: Iterable[Any]) -> list[int]:
        return [row for row, selected in zip(self.row_numbers, mask, strict=True) if selected]

    def create_error(self, value: Any, problem: str) -> TableError:
        """Return an error that locates the first cell equal to `value`."""
        row_number = self.select_row_numbers(
            cell is value or (type(cell) is type(value) and cell == value) for cell in self.values
        )[0]
        location = f"{self.source_info.name}, row {row_number}, column {quote(self.name)}"
        return TableError(f"{location}: {quote(value)} {problem}")


@dataclass(slots=True)
class Batch:
    """Columns of cells by name. `row_numbers` are those of an editor or a spreadsheet."""

    source_info: SourceInfo
    columns: Mapping[str, Any]
    row_numbers: Sequence[int]
    progress: float = 1.0  # the fraction of the file that has been read

    def __getitem__(self, name: str) -> Cells:
        """Return a column, with None in place of the texts that were declared missing."""
        values = self.columns[name]
        info = self.source_info
        options = info.options
        conventions = options.conventions
        if options.missing or conventions.missing or conventions.column_missing:
            texts, column_texts = self.resolve_missing_texts()
            if keys := set(map(normalize_category, texts + column_texts.get(name, []))):
                values = [None if normalize_category(cell) in keys else cell for cell in values]
        return Cells(info, name, values, self.row_numbers)

    def resolve_missing_texts(self) -> tuple[list[str], dict[str, list[str]]]:
        """Return the texts that mean missing in every column, and those of single columns."""
        info = self.source_info
        if info.is_libsvm:
            return [], {}
        if info.missing_texts is None:
            conventions = info.options.conventions
            texts = list(conventions.missing)
            column_texts = defaultdict[str, list[str]](list)
            positional_names = info.positional_names
            for name, entries in conventions.column_missing.items():
                column_texts[positional_names.get(name) or self.find_column(name) or ""] += entries
            for entry in map(str, info.options.missing):
                name, equals_sign, text = entry.partition("=")
                if name and equals_sign and not any(entry in c for c in self.columns.values()):
                    column_texts[positional_names.get(name) or self.resolve_column(name)] += [text]
                else:
                    texts.append(entry)
            info.missing_texts = texts, dict(column_texts)
        return info.missing_texts

    def find_empty_rows(self) -> list[int]:
        """Return the indices of the rows in which every cell is None."""
        indices = [] if self.source_info.is_libsvm else list(range(len(self.row_numbers)))
        for values in self.columns.values():
            indices = [index for index in indices if values[index] is None]
        return indices

    def find_column(self, name: str) -> str | None:
        """Return the column called `name`, ignoring letter case, spaces and punctuation."""
        if name in self.columns:
            return name
        matches = [other for other in self.columns if normalize_name(other) == normalize_name(name)]
        if len(matches) > 1:
            raise TableError(
                f"{self.source_info.name}: {quote(name)} could be any of the columns "
                f"{format_list(map(quote, matches))}. Spell it exactly."
            )
        return matches[0] if matches else None

    def resolve_column(self, selector: str | int) -> str:
        """Return the column for a name, a number counted from 1, "first" or "last"."""
        names = list(self.columns)
        positions = {str(number): name for number, name in enumerate(names, 1)}
        positions |= {"first": names[0], "last": names[-1], "-1": names[-1]}
        if name := self.find_column(str(selector)) or positions.get(str(selector)):
            return name
        raise self.create_absent_columns_error([str(selector)])

    def create_absent_columns_error(self, names: Sequence[str]) -> TableError:
        info = self.source_info
        if info.has_header:  # The notes name the sheet and the encoding, which may be the cause.
            present_names = format_list(map(quote, self.columns), max_items=30)
            hint = " ".join([f"Its columns are {present_names}.", *info.notes])
        else:
            hint = (
                "It seems to have no header, so its columns are numbered from 1 to "
                f"{len(self.columns)}. If its first row is a header, pass --header."
            )
        absent_names = format_list(map(quote, names))
        return TableError(
            f"{info.name} has no column{'s' * (len(names) > 1)} {absent_names}. {hint}"
        )


def make_unique_names(header: Iterable[str], notes: list[str]) -> list[str]:
    """Name blank columns by number, and number repeated names, which is recorded in `notes`."""
    names = [name.strip() or f"column{number}" for number, name in enumerate(header, 1)]
    original_names = set(names)
    counts = Counter[str]()
    repeats = defaultdict(list)
    for index, name in enumerate(names):
        counts[name] += 1
        if counts[name] > 1:
            while (new_name := f"{name} ({counts[name]})") in original_names:
                counts[name] += 1
            names[index] = new_name
            repeats[name].append(new_name)
    notes += [
        f"The name {quote(name)} is repeated, so its repeats are {format_list(map(quote, later))}."
        for name, later in repeats.items()
    ]
    return names
