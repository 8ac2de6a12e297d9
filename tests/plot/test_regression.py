import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression

from widemargin import SVC, SVR, NuSVR, plot

X = np.linspace(0, 6, 40)[:, None]
Y = np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 40)


@pytest.mark.parametrize("model", [SVR(epsilon=0.2, tol=1e-8), NuSVR(nu=0.4, tol=1e-8)], ids=repr)
def test_tube_passes_through_free_support_vectors(model, ax):
    model.fit(X, Y)
    errors, alpha = abs(Y - model.predict(X)), abs(model.dual_coef_[0])
    epsilon = errors[model.support_[alpha < 1]].mean()
    band, slack, _, rings = plot.tube(model, X, Y, ax=ax).collections
    edge = band.get_paths()[0].vertices
    assert_allclose(abs(edge[:, 1] - model.predict(edge[:, :1])), epsilon, atol=1e-6)
    lengths = np.ptp(slack.get_segments(), axis=1)[:, 1]
    assert lengths.sum() == pytest.approx((errors - epsilon).clip(0).sum(), abs=1e-5)
    assert_array_equal(rings.get_offsets()[:, 1], Y[model.support_])


def test_regressor_without_tube_draws_only_its_curve(ax):
    plot.tube(LinearRegression().fit(X, 2 * X[:, 0]), X, Y, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), 2 * ax.lines[0].get_xdata(), atol=1e-12)
    assert len(ax.collections) == 1


def test_classifier_raises():
    with pytest.raises(TypeError, match="boundary"):
        plot.tube(SVC().fit(X, Y > 0), X, Y)
