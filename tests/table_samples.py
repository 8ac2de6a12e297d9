"""Synthetic tables with every kind of column, and models fitted to them."""

import csv
import io
import warnings
from datetime import date, timedelta
from functools import cache

import numpy as np

import widemargin
from widemargin.tables.cells.batch import Cells, Options, SourceInfo
from widemargin.tables.dataset import Dataset

POSITIVE_WORDS = ["great", "fast", "friendly", "service", "love", "the", "app"]
NEGATIVE_WORDS = ["slow", "broken", "rude", "service", "hate", "the", "app"]


def make_customers(row_count=120, seed=0):
    """Return columns by name. Customers leave if the price is high or the plan is basic."""
    rng = np.random.default_rng(seed)
    price = rng.normal(1500, 900, row_count).round(2)
    plan = rng.choice(["basic", "plus", "crème"], row_count)
    has_left = (price - 1500) / 900 + 1.5 * (plan == "basic") + rng.normal(0, 0.3, row_count) > 0.5
    return {
        "customer_id": [f"C{seed}{row:05}" for row in range(row_count)],
        "price": price.tolist(),
        "age": [None if row % 11 == 3 else int(rng.integers(18, 80)) for row in range(row_count)],
        "plan": plan.tolist(),
        "active": (rng.random(row_count) < 0.6).tolist(),
        "joined": [date(2022, 1, 1) + timedelta(int(n)) for n in rng.integers(0, 900, row_count)],
        "country": ["NZ"] * row_count,
        "churn": np.where(has_left, "Left", "Stayed").tolist(),
    }


def make_reviews(row_count=80, seed=0):
    rng = np.random.default_rng(seed)
    is_happy = rng.random(row_count) < 0.5
    texts = [" ".join(rng.choice(POSITIVE_WORDS if h else NEGATIVE_WORDS, 6)) for h in is_happy]
    return {"review": texts, "mood": np.where(is_happy, "happy", "cross").tolist()}


def to_rows(columns):
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def write_csv(path, columns):
    path.write_bytes(format_csv(to_rows(columns)).encode())
    return path


def call_without_warnings(function, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", widemargin.TableWarning)
        return function(*arguments, **options)


@cache
def fit_churn_model():
    return widemargin.fit_table(make_customers(), "churn")


@cache
def fit_price_model():
    size = np.random.default_rng(0).uniform(40, 200, 80)
    garden = ["yes", "no"] * 40
    price = 1e5 + 2000 * size + 5e4 * (np.array(garden) == "yes")
    return widemargin.fit_table({"size": size, "garden": garden, "price": price}, "price")


def make_cells(*values, name="x", decimal=".", **options):
    """Return one column of the file t.csv, starting at row 2."""
    source_info = SourceInfo("t.csv", Options(**options))
    source_info.decimal = decimal
    return Cells(source_info, name, values, range(2, len(values) + 2))


def open_source(source):
    """Return text or bytes as a binary file, and any other source unchanged."""
    source = source.encode() if isinstance(source, str) else source
    return io.BytesIO(source) if isinstance(source, bytes) else source


def read_dataset(source, target, task=None, kinds=None, drop=(), **options):
    return Dataset.read(open_source(source), target, task, kinds or {}, drop, Options(**options))


def format_workbook(sheets, hidden=()):
    """Return an .xlsx file whose sheets hold the given rows from cell B3."""
    import xlsxwriter

    with xlsxwriter.Workbook(file := io.BytesIO(), {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index + 2, 1, row)
            sheet.hide() if name in hidden else sheet.activate()
    return file.getvalue()
