"""Against models whose bias and variance have closed forms."""

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from widemargin import SVR
from widemargin.inspection import bias_variance

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20_000, 1))
Y = 2 * X[:, 0] + RNG.normal(0, 0.5, len(X))


def compute_true_function(X):
    return 2 * np.asarray(X)[:, 0]


def test_constant_model_has_signal_as_bias_and_variance_of_a_mean():
    result = bias_variance(
        DummyRegressor(), X, Y, truth=compute_true_function, train_size=10, fits=600
    )
    assert result.variance == pytest.approx(4.25 / 10, rel=0.15)
    assert (result.bias_squared, result.noise) == pytest.approx((4, 0.25), rel=0.05)
    assert result.training_risk == pytest.approx(4.25 * 9 / 10, rel=0.05)


def test_least_squares_is_unbiased():
    """With m Gaussian rows, its variance is the noise times (1 + 1/m) (m - 2) / (m - 3) - 1."""
    result = bias_variance(
        LinearRegression(), X, Y, truth=compute_true_function(X), train_size=20, fits=400
    )
    assert result.variance == pytest.approx(0.25 * (1.05 * 18 / 17 - 1), rel=0.15)
    assert 0 <= result.bias_squared < 0.001


def test_one_neighbor_has_noise_as_variance():
    result = bias_variance(KNeighborsRegressor(1), X[:3000], Y[:3000], fits=6)
    assert (result.variance, result.bias_squared_plus_noise) == pytest.approx(
        (0.25, 0.25), rel=0.12
    )
    assert (result.train_size, result.training_risk) == (1200, 0)
    assert result.bias_squared is result.noise is None
    assert "cannot be told apart" in str(result)


def test_zero_one_loss_is_decomposed():
    """One neighbour errs 2 p (1 - p) of the time when labels are coin flips."""
    y = np.where(np.random.default_rng(1).random(4000) < 0.2, "b", "a")
    model = KNeighborsClassifier(1)
    result = bias_variance(model, X[:4000], y, truth=np.full(4000, 0.2), train_size=200, fits=16)
    assert (result.risk, result.variance, result.noise) == pytest.approx(
        (0.32, 0.16, 0.16), abs=0.02
    )
    assert sum(result.parts().values()) == pytest.approx(result.risk)


def test_data_frame_and_precomputed_kernel_agree():
    rows, y = X[:50], Y[:50]
    plain = bias_variance(SVR(kernel="linear", tol=1e-9), pd.DataFrame(rows), pd.Series(y), fits=4)
    precomputed = bias_variance(SVR(kernel="precomputed", tol=1e-9), rows @ rows.T, y, fits=4)
    assert (precomputed.risk, precomputed.variance) == pytest.approx((plain.risk, plain.variance))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SVR(), {"train_size": 10}, "under half"),
        (SVR(), {"train_size": 0.3}, "an integer"),
        (SVR(), {"fits": 1}, "fits"),
        (SVR(), {"truth": np.zeros(3)}, "shape"),
        (KNeighborsClassifier(), {"truth": np.full(20, 2)}, "probabilities"),
    ],
)
def test_invalid_options_raise(model, options, message):
    with pytest.raises(ValueError, match=message):
        bias_variance(model, X[:20], Y[:20] > 0, **options)
