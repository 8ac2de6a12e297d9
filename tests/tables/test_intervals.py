import csv
import io
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from table_samples import fit_churn_model, make_customers, write_csv

import widemargin
from widemargin.cli.main import main
from widemargin.tables.columns.target import Target
from widemargin.tables.intervals import compute_half_width


def make_table(row_count, seed, is_skewed=False):
    rng = np.random.default_rng(seed)
    size = rng.uniform(0, 4, row_count)
    price = size + rng.normal(0, 0.3, row_count)
    return {"size": size, "price": np.exp(price) if is_skewed else 100 * price}


@cache
def fit_model(is_skewed=False):
    return widemargin.fit_table(make_table(600, 0, is_skewed), "price")


@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_interval_covers_new_rows(coverage, is_skewed):
    table = make_table(5000, 1, is_skewed)
    lower, upper = fit_model(is_skewed).predict_interval(table, coverage).T
    actual = np.mean((lower <= table["price"]) & (table["price"] <= upper))
    assert actual == pytest.approx(coverage, abs=3 * np.sqrt(coverage * (1 - coverage) / 600))


def test_half_width_is_the_conformal_order_statistic():
    residuals = {"actual": [-3, 1, 9, 2, -8, 4, 7, 5, 6], "predicted": [0] * 9}
    arguments = Target("y", "regression"), {"scores": {"residuals": residuals}}
    assert [compute_half_width(*arguments, value) for value in (0.5, 0.7, 0.9)] == [5, 7, 9]
    with pytest.raises(widemargin.TableError, match=r"9 held-out residuals .* at most 0\.9\."):
        compute_half_width(*arguments, 0.95)


def test_command_adds_the_bounds_of_the_method(tmp_path):
    widemargin.save(fit_model(), model_path := tmp_path / "model.svm")
    table_path = write_csv(tmp_path / "new.csv", {"size": [2.0]})
    arguments = ["predict", str(model_path), str(table_path), "--interval", "0.8"]
    header, row = csv.reader(io.StringIO(CliRunner().invoke(main, arguments).stdout))
    assert header == ["price", "price_lower", "price_upper"]
    assert_allclose(list(map(float, row[1:])), fit_model().predict_interval({"size": 2.0}, 0.8))


@pytest.mark.parametrize("coverage", [0, 1, 90, np.nan, "0.9"])
def test_invalid_coverage_raises(coverage):
    with pytest.raises(widemargin.TableError, match="between 0 and 1"):
        fit_model().predict_interval({"size": 2.0}, coverage)


def test_classifier_has_no_interval():
    with pytest.raises(widemargin.TableError, match="predicts a label"):
        fit_churn_model().predict_interval(make_customers(5))
