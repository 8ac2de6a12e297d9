"""Normalisation of cells as text, categories and column names."""

import re
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any
from unicodedata import normalize

memoize = lru_cache(maxsize=2**15, typed=True)  # bounded, so that streaming uses constant memory

# Missing in any column.
MISSING_TEXTS = frozenset(
    {"", "?", "nan", "nat", "n/a", "<na>", "null", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
# Missing among numbers and dates, but valid as categories.
NUMERIC_MISSING_TEXTS = frozenset(
    {"", "na", "n.a.", "none", "nil", "unknown", "missing", "-", "--", "."}
)
BOOLEAN_TEXTS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), "true") | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), "false"
)

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212\0\ufeff", "''\"\"---  ")
_NUMERIC_CODE = re.compile(r"[-+]?\d{1,25}(\.\d+|,(?!\d{3}$)\d+)?(e[-+]?\d\d?)?", re.I | re.A)
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_IDEOGRAPHS}]|[^\W_{_IDEOGRAPHS}]+")


def to_text(cell: Any) -> str:
    """Return a cell of any type as a CSV file would hold it."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    text = "" if cell is None else str(cell)
    if text in ("nan", "NaT", "<NA>"):
        return ""
    if isinstance(cell, datetime) and cell.tzinfo is None and cell.time() == time():
        return str(cell.date())
    return text


@memoize
def normalize_text(cell: Any) -> str:
    """Return the cell in NFKC with ASCII punctuation and single spaces, or "" if it is missing."""
    text = " ".join(normalize("NFKC", to_text(cell)).translate(_TYPOGRAPHY).split())
    return "" if text.casefold() in MISSING_TEXTS else text


def is_missing(cell: Any) -> bool:
    """Return whether a cell in a column of numbers or dates is missing."""
    return normalize_text(cell).casefold() in NUMERIC_MISSING_TEXTS


@memoize
def normalize_category(cell: Any, case_sensitive: bool = False, exact_codes: bool = False) -> str:
    """Return the cell's category: "yes" for "Yes.", and "7" for "7.0".

    Numeric codes compare by value, since a spreadsheet saves 007 as 7. With `exact_codes`, their
    zeros are significant, so 01 differs from 001 and 1.1 from 1.10.
    """
    text = normalize_text(cell)
    text = text.rstrip(".") or text
    if not _NUMERIC_CODE.fullmatch(text):
        return text if case_sensitive else text.casefold()
    text = text.replace(",", ".")
    if exact_codes:
        return re.sub(r"^\+|\.0+$", "", text).casefold()
    return format(Decimal(text).normalize() + 0, "f")


@memoize
def normalize_name(name: Any) -> str:
    """Return a key that is equal for "Petal Width", "petal_width" and "petalWidth"."""
    text = normalize("NFKC", to_text(name)).casefold().strip()
    return re.sub(r"[\s_.()\[\]]+|(?<=\w)-", "", text) or text


def split_words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def split_name(name: str) -> list[str]:
    """Return ["customer", "id"] for "customerID", "customer_id" and "Customer Id"."""
    return split_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
