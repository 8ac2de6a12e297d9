"""Tests of `QuantileSVR`."""

import numpy as np
import pytest
from primal_oracle import Primal, to_dense
from samples import make_regression_data
from sklearn.base import clone
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from widemargin import SVR, QuantileSVR

QUANTILES = [0.05, 0.5, 0.9]


def make_heteroscedastic_data(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 2))
    return X, np.sin(2 * X[:, 0]) + (0.6 + X[:, 1] / 4) * rng.exponential(size=row_count)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_each_quantile_reaches_the_optimum_of_clarabel(kernel):
    X, y = make_regression_data(100)
    X, y = np.vstack([X, X[:50]]), np.append(y, y[:50])  # with duplicates
    weights = np.random.default_rng(0).choice([0.5, 1, 3], 150)
    model = QuantileSVR(quantile=QUANTILES, C=3, kernel=kernel, gamma=0.4, tol=1e-7)
    model.fit(X, y, weights)
    for index, quantile in enumerate(QUANTILES):
        # The primal of SVR with epsilon = 0, with unequal costs on its two sides.
        primal = Primal(SVR(C=3, epsilon=0, kernel=kernel, gamma=0.4), X, y, weights)
        primal.costs = primal.costs * np.where(primal.signs > 0, quantile, 1 - quantile)
        coef = np.zeros(150)
        coef[model.support_] = to_dense(model.dual_coef_)[index]
        predicted = primal.K @ coef + model.intercept_[index]
        loss = mean_pinball_loss(y, predicted, sample_weight=weights, alpha=quantile)
        objective = coef @ primal.K @ coef / 2 + 3 * weights.sum() * loss
        assert objective == pytest.approx(primal.compute_optimum(), rel=1e-6)
        assert (abs(coef) <= 3 * weights * abs(quantile - (coef < 0)) * (1 + 1e-12)).all()


def test_coverage_on_new_rows():
    # With these sizes, the standard error of the median's coverage is 0.006.
    model = QuantileSVR(quantile=QUANTILES).fit(*make_heteroscedastic_data(10_000, 0))
    X, y = make_heteroscedastic_data(20_000, 1)
    np.testing.assert_allclose((y[:, None] <= model.predict(X)).mean(axis=0), QUANTILES, atol=0.02)


def test_list_gives_the_sorted_predictions_of_separate_fits():
    X, y = make_regression_data(60)
    quantiles = np.linspace(0.4, 0.6, 5)
    model = QuantileSVR(quantile=quantiles, C=5, tol=1e-7)
    new_rows, _ = make_regression_data(200, seed=1)
    separate = np.column_stack(
        [clone(model).set_params(quantile=q).fit(X, y).predict(new_rows) for q in quantiles]
    )
    assert (np.diff(separate) < -0.01).any()  # these cross
    predicted = model.fit(X, y).predict(new_rows)
    assert (np.diff(predicted) >= 0).all()
    np.testing.assert_allclose(predicted, np.sort(separate), atol=1e-4)
    assert model.set_params(quantile=[0.5]).fit(X, y).predict(X).shape == (60, 1)


def test_linear_kernel_on_tall_data_equals_linear_programming():
    X, y = make_heteroscedastic_data(5500, 0)
    model = QuantileSVR(quantile=[0.2, 0.9], kernel="linear", C=1e3).fit(X, y)
    expected = QuantileRegressor(quantile=0.9, alpha=0).fit(X, y)
    np.testing.assert_allclose(model.coef_[1], expected.coef_, atol=5e-3)


def test_partial_fit_equals_fit():
    X, y = make_regression_data(200)
    model = QuantileSVR(quantile=QUANTILES, gamma=0.3, tol=1e-7)
    expected = clone(model).fit(X, y).predict(X)
    model.partial_fit(X[:120], y[:120]).partial_fit(X[120:], y[120:])
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-3)


def test_score_is_the_mean_relative_decrease_in_pinball_loss():
    X, y = make_regression_data(201)
    model = QuantileSVR(quantile=QUANTILES).fit(X, y)
    ratios = [
        mean_pinball_loss(y, column, alpha=q)
        / mean_pinball_loss(y, np.full(201, np.quantile(y, q)), alpha=q)
        for q, column in zip(QUANTILES, model.predict(X).T, strict=True)
    ]
    assert model.score(X, y) == pytest.approx(1 - np.mean(ratios), abs=1e-3)


@pytest.mark.parametrize("quantile", [0, 1, 90, [], [0.9, 0.1], [0.5, 0.5], [[0.5]], "0.5", np.nan])
def test_invalid_quantile_is_rejected(quantile):
    with pytest.raises(ValueError, match=r"'quantile' parameter .* strictly increasing"):
        QuantileSVR(quantile=quantile).fit(*make_regression_data())
