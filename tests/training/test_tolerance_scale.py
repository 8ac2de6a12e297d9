"""With the default `tol`, a model is as accurate in any unit and at any offset of X and y."""

import numpy as np
import pytest
import sklearn.svm
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
    make_regression_data,
)
from sklearn.metrics.pairwise import rbf_kernel

import widemargin
from widemargin import SVC, SVCCV, SVR, SVRCV

ROW_COUNT = 300  # smaller problems are solved to machine precision whatever `tol` is


def assert_same_up_to_affine_map(actual, expected):
    standardized = [(values - values.mean()) / values.std() for values in (actual, expected)]
    np.testing.assert_allclose(*standardized, rtol=0.01, atol=0.02)


def draw_units(seed):
    """Return the unit and the offset of X, then those of y. The units are within 1e-9 to 1e9."""
    rng = np.random.default_rng(seed)
    X_unit, y_unit = 2.0 ** rng.integers(-30, 31, size=2)
    X_offset, y_offset = rng.integers(-1000, 1000, size=2)
    return X_unit, X_unit * X_offset, y_unit, y_unit * y_offset


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "precomputed"])
@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_model_is_equivariant_to_units_and_offsets(name, kernel, seed):
    if (name, kernel) == ("SVDD", "precomputed"):
        kernel = "rbf"
    X, y = make_data_for_estimator(name, ROW_COUNT, seed)
    X_unit, X_offset, y_unit, y_offset = draw_units(seed)
    X = X + 2 * (name == "OneClassSVM")  # a linear one-class model of centred data is w = 0
    if kernel == "precomputed":
        X = rbf_kernel(X)
    reference = getattr(widemargin, name)(kernel=kernel, tol=1e-8)
    if name == "NuSVC":
        reference.set_params(nu=0.8)
    expected = compute_scores(reference.fit(X, y), X)

    if kernel == "poly" or (name, kernel) == ("OneClassSVM", "linear"):
        X_offset = 0  # these models depend on the origin
    X = X * X_unit + X_offset
    kernel_unit = {"linear": X_unit**2, "precomputed": X_unit}.get(kernel, 1)
    params = reference.get_params() | {"tol": 1e-3}
    if "SVR" in name:
        y = y * y_unit + y_offset
        params["C"] *= y_unit
    if name == "SVR":
        params["epsilon"] *= y_unit
    if "C" in params:
        params["C"] /= kernel_unit
    assert_same_up_to_affine_map(compute_scores(type(reference)(**params).fit(X, y), X), expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("search_class", [SVCCV, SVRCV])
def test_search_is_equivariant_to_units_and_offsets(search_class, seed):
    X, y = make_data_for_estimator(search_class.__name__, 150, seed)
    X_unit, X_offset, y_unit, y_offset = draw_units(seed)
    expected = search_class(cv=3).fit(X, y).best_score_
    y = y * y_unit + y_offset if search_class is SVRCV else y
    actual = search_class(cv=3).fit(X * X_unit + X_offset, y).best_score_
    assert actual == pytest.approx(expected, abs=0.007)


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_nearly_constant_kernel_reaches_the_optimum(name):
    X, y = make_data_for_estimator(name, ROW_COUNT)
    estimator_class = getattr(widemargin, name)
    expected = compute_scores(estimator_class(gamma=1e-7, tol=1e-6).fit(X, y), X)
    model = estimator_class(gamma=1e-7).fit(X, y)
    assert_same_up_to_affine_map(compute_scores(model, X), expected)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_tiny_C_matches_libsvm_at_a_tight_tolerance(name):
    X, y = make_data_for_estimator(name, ROW_COUNT)
    expected = compute_scores(getattr(sklearn.svm, name)(C=1e-6, tol=1e-12).fit(X, y), X)
    assert_same_up_to_affine_map(
        compute_scores(getattr(widemargin, name)(C=1e-6).fit(X, y), X), expected
    )


def test_iteration_count_is_similar_for_targets_in_large_units():
    X, y = make_regression_data(600)
    unit_model = SVR(C=30).fit(X, y)
    scaled_model = SVR(C=30e5, epsilon=1e4).fit(X, y * 1e5)
    assert scaled_model.n_iter_ < 1.5 * unit_model.n_iter_


def test_tol_is_absolute_for_large_targets_with_default_C_or_one_outlier():
    X, y = make_regression_data(ROW_COUNT)
    assert SVR().fit(X, y * 1e5).tol_ == 1e-3
    y[0] = 1e9
    assert SVR(C=1e3, epsilon=1).fit(X, y).tol_ == 1e-3
    assert SVC().fit(*make_classification_data(ROW_COUNT)).tol_ == 1e-3


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_float32_C_equals_float64_C():
    X, y = make_classification_data()
    assert SVC(C=np.float32(2)).fit(X, y).intercept_ == SVC(C=2.0).fit(X, y).intercept_
