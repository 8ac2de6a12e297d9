import numpy as np
import pytest
from samples import make_classification_data

from widemargin import SVDD, OneClassSVM


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("row_count", [50, 2000])
@pytest.mark.parametrize("nu", [1e-6, 0.02, 0.3, 1.0])
@pytest.mark.parametrize("detector_class", [OneClassSVM, SVDD])
def test_outlier_fraction_is_at_most_nu(detector_class, nu, row_count, kernel):
    X = make_classification_data(row_count, 10)[0] + 2
    model = detector_class(nu=nu, kernel=kernel).fit(X)
    assert (model.predict(X) < 0).mean() <= nu <= len(model.support_) / row_count


def test_boundary_is_independent_of_nu_below_one_over_row_count():
    X = make_classification_data()[0]
    actual, expected = (
        OneClassSVM(nu=nu).fit(X).decision_function(X) / nu for nu in (1e-9, 1 / 120)
    )
    np.testing.assert_allclose(actual, expected, atol=0.2)


def test_svdd_diameter_is_the_hypotenuse_of_a_right_triangle():
    X = np.array([[0.0, 0.0], [6.0, 0.0], [0.0, 8.0], [2.0, 2.0]])
    ball = SVDD(kernel="linear", nu=0.01, tol=1e-9).fit(X)
    assert ball.radius_ == pytest.approx(5)
    assert ball.coef_[0] == pytest.approx([3, 4])
    assert ball.score_samples([[3, 4], [3, 10]]) == pytest.approx([0, -36], abs=1e-6)
    assert ball.predict([[3, 8.9], [3, 9.1]]).tolist() == [1, -1]


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize("standard_deviation", [0.05, 0.001])
@pytest.mark.parametrize("detector_class", [OneClassSVM, SVDD])
def test_outlier_fraction_is_nu_on_coordinates(detector_class, standard_deviation, kernel):
    """Within one city, every kernel of latitude and longitude is nearly constant."""
    X = np.random.default_rng(0).normal([48.86, 2.35], standard_deviation, size=(600, 2))
    model = detector_class(nu=0.3, kernel=kernel).fit(X)
    assert 0.28 <= (model.predict(X) < 0).mean() <= 0.3


@pytest.mark.parametrize("detector_class", [OneClassSVM, SVDD])
def test_unknown_parameter_error_names_the_class(detector_class):
    with pytest.raises(TypeError, match=detector_class.__name__):
        detector_class(radius=1)


@pytest.mark.parametrize(
    ("feature_count", "parameters"),
    [
        (30, {"nu": 0.01, "contamination": 0.01}),  # without it, about 8% are flagged
        (30, {"nu": 0.1, "gamma": 0.2, "contamination": 0.05}),  # every row is a support vector
        (2, {"nu": 0.01, "contamination": 0.05}),
        (5, {"nu": 0.5, "kernel": "linear", "contamination": 0.02}),
    ],
)
@pytest.mark.parametrize("detector_class", [OneClassSVM, SVDD])
def test_contamination_is_the_rate_on_new_rows(detector_class, feature_count, parameters):
    rates = []
    for seed in range(4):
        X = np.random.default_rng(seed).normal(2, 1, (4000, feature_count))
        rates.append((detector_class(**parameters).fit(X[:1000]).predict(X[1000:]) < 0).mean())
    assert np.mean(rates) == pytest.approx(parameters["contamination"], rel=0.25, abs=0.005)


@pytest.mark.parametrize("detector_class", [OneClassSVM, SVDD])
def test_contamination_changes_only_the_threshold(detector_class):
    X = make_classification_data(200)[0]
    plain, shifted = (detector_class(contamination=c, tol=1e-8).fit(X) for c in (None, 0.1))
    np.testing.assert_allclose(shifted.score_samples(X), plain.score_samples(X), atol=1e-6)
    np.testing.assert_allclose(plain.offset_ - shifted.offset_, shifted.intercept_shift_, atol=1e-6)


def test_fit_predict_flags_the_contamination_fraction():
    X = np.random.default_rng(0).normal(size=(300, 30))
    X[:5] *= 2
    labels = OneClassSVM(nu=0.01, contamination=0.03).fit_predict(X)
    assert np.count_nonzero(labels < 0) == 9
    assert (labels[:5] < 0).all()


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_contamination_with_very_few_rows_gives_finite_scores(row_count):
    X = make_classification_data()[0]
    assert np.isfinite(SVDD(contamination=0.1).fit(X[:row_count]).decision_function(X)).all()


@pytest.mark.parametrize("contamination", [0, 0.6, 5, "auto"])
def test_invalid_contamination_is_rejected(contamination):
    with pytest.raises(ValueError, match=r"'contamination' parameter .* at most 0.5"):
        OneClassSVM(contamination=contamination).fit(make_classification_data()[0])
