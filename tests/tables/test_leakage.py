import re

import numpy as np
import pytest
from split_samples import make_grouped_table, make_random_walk, read_split

from widemargin.tables.leakage import detect_target_leakage

ROW_COUNT = 240
RNG = np.random.default_rng(0)
A, B, C, D = RNG.uniform(0, 100, (4, ROW_COUNT)).round(2)
POSITIVE = RNG.random(ROW_COUNT) < 0.3
STATUS = RNG.choice(["open", "paid", "refunded"], ROW_COUNT)
WORDS = ["call", "about", "the", "bill", "new", "phone", "plan", "asked", "for", "help"]
NOTES = np.array([" ".join(RNG.choice(WORDS, 5)) for _ in range(ROW_COUNT)], object)


def find_leaking_columns(table):
    messages = " ".join(detect_target_leakage(*read_split(table)))
    return set(re.findall(r"'(\w+)'", messages)) - {"y"}


@pytest.mark.parametrize(
    ("leak", "y"),
    [
        pytest.param(0.15 * B, B, id="proportional"),
        pytest.param(np.where(POSITIVE, "closed", STATUS), POSITIVE, id="category"),
        pytest.param(np.where(POSITIVE, B, np.nan), POSITIVE, id="missing number"),
        pytest.param(np.where(STATUS == "refunded", B, np.nan), STATUS, id="missing, one class"),
        pytest.param(np.where(POSITIVE, STATUS, ""), POSITIVE * C, id="missing, zero target"),
        pytest.param(np.where(POSITIVE, NOTES, ""), POSITIVE, id="missing text"),
        pytest.param(NOTES + np.where(POSITIVE, " cancelled", ""), POSITIVE, id="one word"),
        pytest.param(NOTES + " was " + STATUS, STATUS, id="word for each class"),
        pytest.param(
            NOTES + np.where(POSITIVE, np.where(B > 50, " quit", " left"), ""),
            POSITIVE,
            id="either word",
        ),
        pytest.param([f"it sold for {value} today" for value in B], B, id="quoted number"),
    ],
)
def test_column_that_determines_the_target_is_named(leak, y):
    assert find_leaking_columns({"a": A, "leak": leak, "y": y}) == {"leak"}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        pytest.param({"y": A + B + C}, "abc", id="sum"),
        pytest.param({"y": (A - D).round()}, "ad", id="rounded difference"),
        pytest.param({"y": A + B + 500 * (np.arange(ROW_COUNT) % 30 == 0)}, "ab", id="errors"),
        pytest.param(
            {"y": A + B * POSITIVE, "b": np.where(POSITIVE, B, np.nan)}, "ab", id="missing"
        ),
        pytest.param({"y": A + B, "e": C + D}, "ab", id="collinear columns"),
        pytest.param({"y": A + B + RNG.normal(0, 10, ROW_COUNT)}, "", id="noisy"),
    ],
)
def test_columns_that_add_up_to_the_target_are_named(columns, expected):
    assert find_leaking_columns({"a": A, "b": B, "c": C, "d": D} | columns) == set(expected)


@pytest.mark.parametrize(
    "table",
    [
        {"a": np.where(B > 70, A, np.nan), "note": NOTES, "status": STATUS, "y": POSITIVE},
        {"note": NOTES + " was " + STATUS, "y": STATUS},
        make_random_walk(2000),
        make_grouped_table(size=100) | {"a": np.zeros(4000)},
    ],
    ids=["noise", "text alone", "time series", "groups"],
)
def test_legitimate_columns_are_not_named(table):
    assert not find_leaking_columns(table)
