"""Generated tables whose rows are not independent. Each has the target "y"."""

import numpy as np

from widemargin.tables.cells.batch import Options
from widemargin.tables.dataset import Dataset
from widemargin.tables.split_selection import select_split


def make_dates(count, start="2023-01-01"):
    return (np.datetime64(start) + np.arange(count)).astype(str)


def make_grouped_table(name="customer_id", template="C{:03}", group_count=40, size=4):
    """The features identify a group, and its label is noise, so the true accuracy is 0.5."""
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(group_count).repeat(size))
    features = rng.normal(size=(group_count, 4))[groups] + rng.normal(0, 0.02, (len(groups), 4))
    labels = rng.permutation(np.resize(["no", "yes"], group_count))[groups]
    identifiers = [template.format(group) for group in groups]
    return {name: identifiers, **dict(zip("abcd", features.T, strict=True)), "y": labels}


def make_random_walk(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    y = 100 + rng.normal(size=row_count).cumsum()
    return {"date": make_dates(row_count), "noise": rng.normal(size=row_count), "y": y}


def select_rows(table, rows):
    return {name: np.asarray(values)[rows] for name, values in table.items()}


def read_split(table, split=None, kinds=None, drop=(), target="y"):
    """Return the parsed table and its split, without fitting a model."""
    data = Dataset.read(table, target, None, kinds or {}, drop, Options())
    return data, select_split(data, split, kinds or {}, seed=0)
