import numpy as np
import pytest
from table_samples import read_dataset

from widemargin.tables.columns.sentinels import find_sentinels

RNG = np.random.default_rng(0)
TEMPERATURES = RNG.normal(12, 9, 56).round(1)
TABLE = {"celsius": [-200] * 4 + TEMPERATURES.tolist(), "y": [*TEMPERATURES, *[-999] * 4]}


@pytest.mark.parametrize(
    ("sentinels", "measurements"),
    [
        ([-999], TEMPERATURES),
        ([-99.9, -99.9], TEMPERATURES),
        ([-200, -200], RNG.integers(2, 1500, 300)),
        ([-1, -1], RNG.integers(18, 80, 300)),
        ([99, 99], [1, 2, 3, 4, 5]),
        ([998, 998, 999], np.arange(18, 80)),
        ([-99, -98, -97], np.arange(100, 190)),
        ([-9999, -99, -99], np.arange(100, 190)),
        ([-9999, 9999], TEMPERATURES),
        ([-32768], RNG.integers(0, 4000, 300)),
    ],
)
def test_isolated_conventional_values_are_sentinels(sentinels, measurements):
    assert find_sentinels(np.r_[sentinels, measurements, np.nan]) == sorted(set(sentinels))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(-1, 30).repeat(2),
        np.arange(100).repeat(2),
        np.arange(-200, 2000, 50).repeat(2),
        np.arange(-100, 2000, 100).repeat(2),
        np.repeat([19, 49, 99, 199, 299, 999], 2),
        np.r_[-1000, -1000, RNG.normal(0, 400, 100).clip(-990)],
        np.r_[-731, -731, TEMPERATURES],
        np.r_[-1, -1, 1, 1],
        np.arange(94, 100).repeat(2),
        np.arange(-99, -94).repeat(2),
    ],
)
def test_measurements_are_not_sentinels(values):
    assert find_sentinels(values.astype(float)) == []


def test_sentinels_are_read_as_missing_and_reported():
    dataset = read_dataset(TABLE, "y")
    np.testing.assert_array_equal(dataset.y, TEMPERATURES)
    np.testing.assert_array_equal(dataset.values[0], [*[np.nan] * 4, *TEMPERATURES[:-4]])
    text = "\n".join(dataset.batch.source_info.format_warnings())
    assert "-999 in column 'y'" in text
    assert "-200 in column 'celsius'" in text
    assert "(4 rows: 0, 1, 2, 3)" in text


def test_explicit_kind_and_task_keep_sentinels_with_a_warning():
    dataset = read_dataset(TABLE, "y", task="regression", kinds={"celsius": "number"})
    assert (dataset.y.min(), dataset.values[0].min()) == (-999, -200)
    assert "--missing 'y=-999'" in dataset.batch.source_info.format_warnings()[0]
