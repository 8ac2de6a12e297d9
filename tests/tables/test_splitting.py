"""Which split a table gets, and what its folds keep apart."""

import io

import numpy as np
import pytest
from split_samples import make_dates, make_grouped_table, make_random_walk, read_split, select_rows

from widemargin.tables.errors import TableError

RNG = np.random.default_rng(0)
NOISE = {"x": RNG.normal(size=600), "y": RNG.normal(size=600)}
WALK = make_random_walk()


def list_folds(split):
    """Return the scoring folds and the tuning folds within each, as indices into the table."""
    folds = split.create_scoring_folds()
    for rows, _ in list(folds):
        folds += [(rows[train], rows[test]) for train, test in split.create_tuning_folds(rows)]
    assert len(folds) > 10
    return folds


def assert_kept_together(split, keys):
    keys = np.asarray(keys)
    for train, test in list_folds(split):
        assert not set(keys[train]) & set(keys[test])
    if split.stratified:
        calibration_folds = split.assign_calibration_folds(np.arange(len(keys)))
        assert len(set(zip(keys, calibration_folds, strict=True))) == len(set(keys))


@pytest.mark.parametrize(
    ("name", "template", "group_count", "size"),
    [
        ("customer_id", "C{:03}", 40, 4),
        ("patient", "{}", 12, 30),
        ("Account No", "7{:04}", 40, 4),
        ("deviceID", "{:x}f", 30, 25),
        ("who", "name {}x", 40, 4),
        ("store_id", "{}", 60, 3),
    ],
)
def test_repeated_identifier_groups_the_rows_and_is_no_feature(name, template, group_count, size):
    table = make_grouped_table(name, template, group_count, size)
    data, split = read_split(table)
    assert (split.kind, split.group_columns) == ("group", (name,))
    assert [column.name for column in data.columns] == list("abcd")
    assert_kept_together(split, table[name])


@pytest.mark.parametrize(
    ("name", "value_count"), [("shop", 8), ("store_id", 25), ("tag", 25), ("city", 60)]
)
def test_category_stays_a_feature(name, value_count):
    data, split = read_split(NOISE | {name: [f"v{row % value_count}" for row in range(600)]})
    assert split.kind == "random"
    assert name in [column.name for column in data.columns]


def test_dropped_or_rarely_repeated_identifier_still_groups_the_rows():
    assert read_split(make_grouped_table(), drop=["customer_id"])[1].kind == "group"
    identifiers = [f"u{row % 500}" for row in range(600)]
    assert_kept_together(read_split(NOISE | {"email": identifiers})[1], identifiers)


@pytest.mark.parametrize("placeholder", ["", "guest"])
def test_rows_without_an_identifier_are_not_one_group(placeholder):
    identifiers = [f"u{row // 3}" if row < 300 else placeholder for row in range(600)]
    _, split = read_split(NOISE | {"user_id": identifiers})
    assert len(set(split.groups)) == 100 + 300


def test_second_identifier_that_joins_every_group_stays_a_feature():
    table = make_grouped_table() | {"item_id": [f"i{row % 30}" for row in range(160)]}
    data, split = read_split(table)
    assert split.group_columns == ("customer_id",)
    assert "item_id" in [column.name for column in data.columns]


def make_duplicated_table(kind, rows):
    rng = np.random.default_rng(0)
    labels = np.resize(["a", "b"], 60)
    if kind == "libsvm":
        return io.StringIO("".join(f"{row % 2} 1:{row / 7} {2 + row % 3}:1\n" for row in rows))
    table = {
        "numbers": {"u": rng.normal(size=60), "v": rng.normal(size=60), "y": labels},
        "missing": {
            "u": np.arange(60) / 7,
            "v": np.resize([np.nan, 1.5, 2], 60),
            "y": rng.random(60),
        },
        "text": {"note": [f"call {row} about the bill" for row in range(60)], "y": labels},
    }[kind]
    return select_rows(table, rows) | {"id": [f"r{row}" for row in range(len(rows))]}


@pytest.mark.parametrize("kind", ["numbers", "missing", "text", "libsvm"])
def test_duplicate_rows_stay_on_one_side(kind):
    rows = np.random.default_rng(0).permutation(np.arange(60).repeat(np.resize([1, 2, 4], 60)))
    _, split = read_split(
        make_duplicated_table(kind, rows), target=None if kind == "libsvm" else "y"
    )
    assert "Equal rows stay on one side (80 repeated)" in split.describe()["description"]
    assert_kept_together(split, rows)


@pytest.mark.parametrize("value_count", [2, 6])
def test_rows_that_are_equal_by_chance_are_not_grouped(value_count):
    u, v, y = np.random.default_rng(0).integers(value_count, size=(3, 300))
    assert len(set(read_split({"u": u, "v": v, "y": y})[1].groups)) == 300


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("date", make_dates(120)),
        ("newest first", make_dates(120)[::-1]),
        ("several a day", make_dates(30).repeat(4)),
        ("sorted by shop first", np.tile(make_dates(40), 3)),
        ("late entries", make_dates(120)[np.r_[0:50, 52:90, 50, 90:120, 51]]),
        ("year", np.arange(2005, 2025).repeat(6)),
    ],
)
def test_rows_in_date_order_are_tested_on_later_rows(name, times):
    _, split = read_split({name: times, "noise": WALK["noise"], "y": WALK["y"]})
    assert (split.kind, split.time_column) == ("time", name)
    for train, test in list_folds(split):
        assert max(times[train]) < min(times[test])


@pytest.mark.parametrize(
    "columns",
    [
        {"date": RNG.permutation(make_dates(120))},
        {"month": np.tile(np.arange(1, 13), 10)},
        {"weight": np.arange(120) / 7},
    ],
)
def test_other_orders_are_split_at_random(columns):
    assert read_split(columns | {"noise": WALK["noise"], "y": WALK["y"]})[1].kind == "random"


def test_identifier_and_date_order_are_both_respected():
    table = make_grouped_table(size=8) | {"date": make_dates(320)}
    _, split = read_split(table)
    assert_kept_together(split, table["customer_id"])
    assert all(train.max() < test.min() for train, test in list_folds(split))


def test_split_argument_overrides_the_inferred_split():
    table = make_grouped_table() | {"date": make_dates(160), "site": np.resize(list("pqr"), 160)}
    data, split = read_split(table, "random")
    assert (split.kind, split.reason, data.dropped) == ("random", "as asked", {})
    data, split = read_split(table, "group=Site")
    assert list(data.dropped) == ["site"]
    assert len(split.create_scoring_folds()) == 3
    _, split = read_split(table, "time=a")
    assert all(
        table["a"][train].max() < table["a"][test].min() for train, test in list_folds(split)
    )
    assert not read_split(table, kinds={"customer_id": "category"})[1].group_columns


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("group", "must be 'random', 'group=COLUMN' or 'time=COLUMN'"),
        ("time=absent", "has no column 'absent'"),
        ("group=y", "is the target"),
        ("time=customer_id", "needs dates or numbers"),
        ("group=constant", "too few rows"),
        ("time=constant", "too few rows"),
    ],
)
def test_invalid_split_is_rejected(split, message):
    with pytest.raises(TableError, match=message):
        read_split(make_grouped_table() | {"constant": [1] * 160}, split)


def test_impossible_time_split_falls_back_with_a_warning():
    data, split = read_split(WALK | {"y": np.arange(120) >= 115})
    assert split.kind == "random"
    assert "the score may be too good" in data.batch.source_info.format_warnings()[0]


def test_folds_and_samples_are_stratified():
    _, split = read_split(NOISE | {"y": np.arange(600) % 40 == 0})
    assert [split.y[test].sum() for _, test in split.create_scoring_folds()] == [3] * 5
    assert split.y[split.subsample_rows(np.arange(600), 100)].sum() == 10
