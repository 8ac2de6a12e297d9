"""The table exceptions, and the formatting of user-supplied text in their messages."""

from collections.abc import Iterable
from typing import Any

MAX_QUOTE_LENGTH = 60


class TableError(ValueError):
    """A table cannot be used. The message names the file, row and column, and the remedy.

    Examples
    --------
    >>> import widemargin
    >>> try:
    ...     widemargin.fit_table({"size": [1, 2]}, target="price")
    ... except widemargin.TableError as error:
    ...     print(error)
    the table has no column 'price'. Its columns are 'size'.
    """


class TableWarning(UserWarning):
    """A table was used, but rows were skipped, or some values or scores are suspect.

    Examples
    --------
    >>> import warnings, widemargin
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", widemargin.TableWarning)  # raise it as an exception
    """


def quote(value: Any) -> str:
    """Return `value` as a truncated, quoted string with control characters escaped."""
    text = str(value).strip()
    return repr(text if len(text) <= MAX_QUOTE_LENGTH else text[:MAX_QUOTE_LENGTH] + "...")


def format_list(items: Iterable[Any], total_count: int | None = None, max_items: int = 8) -> str:
    """Join the first `max_items` items, and say how many of `total_count` are omitted."""
    texts = list(map(str, items))
    omitted_count = (total_count or len(texts)) - len(texts[:max_items])
    return ", ".join(texts[:max_items]) + f" and {omitted_count:,} more" * (omitted_count > 0)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret, such as ESC."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
