import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from widemargin import SVR, ARDScaler


def make_data(row_count=200, seed=0):
    """Only the first two of 12 features matter."""
    X = np.random.default_rng(seed).normal(size=(row_count, 12))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2


@parametrize_with_checks([ARDScaler()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("bins", [None, [0.5], [0, 1]], ids=["numbers", "binary", "multiclass"])
def test_relevant_features_get_the_largest_importances(container, bins):
    X, y = make_data(300)
    y = y if bins is None else np.array(["a", "b", "c"])[np.digitize(y, bins)]
    scaler = ARDScaler().fit(container(X), y)
    assert set(scaler.feature_importances_.argsort()[-2:]) == {0, 1}
    assert scaler.feature_importances_.sum() == pytest.approx(1)
    assert sp.issparse(scaler.transform(container(X))) == (container is sp.csr_array)


def test_scaling_removes_the_effect_of_irrelevant_features():
    plain, scaled = (
        make_pipeline(scaler, SVR(C=10)).fit(*make_data()).score(*make_data(seed=1))
        for scaler in (StandardScaler(), ARDScaler())
    )
    assert plain < 0.6 < 0.85 < scaled


def test_constant_feature_is_removed_and_units_do_not_matter():
    X, y = make_data(100)
    X[:, 5] = 7
    expected = ARDScaler().fit_transform(X, y)
    assert not expected[:, 5].any()
    actual = ARDScaler().fit_transform(X * 2.0 ** np.arange(-30, 30, 5), y * 2.0**40)
    np.testing.assert_allclose(actual, expected, atol=0.05)
