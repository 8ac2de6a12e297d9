"""A silent fit meets its tolerance in float64, however badly the problem is conditioned."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse as sp
from primal_oracle import Primal, compute_kernel_matrix, compute_kkt_violation
from samples import make_classification_data, make_regression_data
from sklearn import svm
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, NotSeparableError, NuSVC, NuSVR
from widemargin.solvers.smo import solver

COLUMN_SCALES = np.array([0.01, 20, 3e4, 1])
COLUMN_OFFSETS = np.array([0, 50, 1e5, 2000])


@pytest.mark.parametrize("shrinking", [True, False])
@pytest.mark.parametrize("C", [0.01, 1, 300])
@pytest.mark.parametrize("kernel", ["rbf", "poly", "sigmoid", "linear"])
def test_tolerance_is_met_on_problems_of_many_working_sets(kernel, C, shrinking):
    params = {"kernel": kernel, "C": C, "gamma": 0.2, "shrinking": shrinking}
    X, y = make_classification_data(1500, separation=0.6)
    assert compute_kkt_violation(SVC(**params).fit(X, y), X, y) <= 1e-3
    X, y = make_regression_data(1200)
    assert compute_kkt_violation(SVR(**params).fit(X, y), X, y) <= 1e-3


@pytest.mark.parametrize("cache_size", [0.01, 3, 1000])
def test_expensive_kernels_with_any_cache_size(cache_size):
    X, y = make_classification_data(2500, 700, separation=0.08)
    model = SVC(gamma=1 / 700, cache_size=cache_size).fit(X, y)
    X = X @ np.linalg.qr(X[:700].T)[0]
    assert compute_kkt_violation(model, X, y) <= 1e-3


def test_thousands_of_free_variables():
    X, y = make_classification_data(3000, separation=0.3)
    model = SVC(C=100, gamma=8).fit(X, y)
    assert (abs(model.dual_coef_) < 100).sum() > 2000
    assert compute_kkt_violation(model, X, y) <= 1e-3


@pytest.mark.parametrize("cache_size", [0.1, 100])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_many_classes_of_text(kernel, cache_size):
    X = sp.random(400, 5000, density=0.02, format="csr", random_state=0) / 4
    y = np.arange(400) % 4
    params = {"kernel": kernel, "tol": 1e-6, "decision_function_shape": "ovo"}
    model = SVC(cache_size=cache_size, **params).fit(X, y)
    reference = svm.SVC(**params).fit(X, y)
    np.testing.assert_allclose(
        model.decision_function(X), reference.decision_function(X), atol=1e-4
    )


@pytest.mark.parametrize(("cache_size", "tol"), [(100, 1e-3), (100, 1e-5), (1, 1e-3)])
def test_class_pairs_share_a_stored_matrix_that_fits(cache_size, tol, monkeypatch):
    stored = Mock(wraps=solver.StoredFloat32Gram)
    monkeypatch.setattr(solver, "StoredFloat32Gram", stored)
    X, y = make_classification_data(800, 600, class_count=4, separation=0.08)
    params = {"gamma": 1 / 600, "decision_function_shape": "ovo"}
    model = SVC(cache_size=cache_size, tol=tol, **params).fit(X, y)
    assert stored.called == (cache_size == 100)
    expected = svm.SVC(tol=1e-8, **params).fit(X, y).decision_function(X[:100])
    np.testing.assert_allclose(model.decision_function(X[:100]), expected, 0, 3 * tol + 1e-6)


@pytest.mark.parametrize("tol", [1e-6, 1e-10])
def test_tolerances_beyond_float32(tol):
    X, y = make_classification_data(1000)
    assert compute_kkt_violation(SVC(C=10, gamma=0.5, tol=tol).fit(X, y), X, y) <= tol


@pytest.mark.parametrize("row_count", [150, 1000])
@pytest.mark.parametrize(("C", "gamma"), [(1e5, 0.03), (1e8, 1.0), (1e4, 1e-4)])
def test_huge_c(C, gamma, row_count):
    X, y = make_classification_data(row_count, 2, separation=0.4)
    assert compute_kkt_violation(SVC(C=C, gamma=gamma).fit(X, y), X, y) <= 1.1e-3


@pytest.mark.parametrize("seed", range(1, 10))
def test_huge_c_where_the_kernel_can_represent_the_intercept(seed):
    X, y = make_classification_data(1000, 2, separation=0.4, seed=seed)
    assert compute_kkt_violation(SVC(C=1e8, gamma=1.0).fit(X, y), X, y) <= 1.1e-3


def test_heavy_tails_with_duplicate_and_conflicting_rows():
    rng = np.random.default_rng(0)
    X = rng.standard_cauchy((1500, 4))[rng.integers(1500, size=2500)] ** 3
    y = (X[:, 0] + rng.normal(size=2500) > 0).astype(int)
    assert compute_kkt_violation(SVC(C=100, gamma=0.5).fit(X, y), X, y) <= 1e-3


@pytest.mark.parametrize("estimator_class", [SVC, SVR, NuSVR])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_raw_columns_with_the_linear_kernel(estimator_class, storage):
    X, y = make_classification_data(200, separation=0.5)
    y = y if estimator_class is SVC else y + X[:, 0]
    X = X * COLUMN_SCALES + COLUMN_OFFSETS
    model = estimator_class(kernel="linear").fit(storage(X), y)
    centered = X - X.mean(axis=0)
    w = sp.csr_array(model.coef_).toarray()[0]
    primal = Primal(model, centered, y)
    fitted = model.decision_function(X) if estimator_class is SVC else model.predict(X)
    residuals = primal.thresholds - primal.signs * fitted[primal.rows]
    widths = residuals if estimator_class is NuSVR else [0]
    losses = [
        np.maximum(residuals - width, 0).sum() + primal.free_costs[-1] * width for width in widths
    ]
    assert w @ w / 2 + min(losses) == pytest.approx(primal.compute_optimum(centered), rel=2e-3)


def test_tall_linear_problems():
    X, y = make_classification_data(5200, 3, separation=0.5)
    assert compute_kkt_violation(SVC(kernel="linear").fit(X, y), X, y) <= 1e-3


def test_uncentered_polynomial():
    X, y = make_classification_data(120, 2, separation=0.5)
    assert compute_kkt_violation(SVC(kernel="poly", gamma=0.5).fit(X + 30, y), X + 30, y) <= 1.1e-3


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_offsets_change_no_score(kernel, storage):
    X, y = make_regression_data(400)
    offset = np.array([1.8e9, 0, -3e5])
    expected = SVR(kernel=kernel, gamma=0.5).fit(X, y).predict(X)
    model = SVR(kernel=kernel, gamma=0.5).fit(storage(X + offset), y + 1e8)
    np.testing.assert_allclose(model.predict(X + offset) - 1e8, expected, atol=0.01)


def test_tiny_targets_are_fitted_as_closely_as_large_ones():
    X, y = make_regression_data()
    tiny = SVR(C=1e-6, epsilon=1e-7).fit(X, y * 1e-6)
    np.testing.assert_allclose(tiny.predict(X) * 1e6, SVR().fit(X, y).predict(X), atol=0.02)


def test_tolerance_that_float64_cannot_reach_is_reported():
    X, y = make_classification_data(300)
    with pytest.warns(ConvergenceWarning, match="rounding in float64.*raise tol"):
        model = SVC(gamma=0.5, tol=1e-20).fit(X, y)
    assert model.fit_status_ == 1
    assert compute_kkt_violation(model, X, y) < 1e-10


def test_matrix_that_is_not_symmetric_does_not_hang(recwarn):
    rng = np.random.default_rng(0)
    K = rng.normal(size=(80, 80)) + 3 * np.eye(80)
    y = np.arange(80) % 2
    model = SVC(kernel="precomputed", C=100).fit(K, y)
    assert np.isfinite(model.decision_function(K)).all()
    assert model.fit_status_ == len(recwarn)


def test_nu_with_no_margin_is_reported():
    X, y = make_classification_data(200, 2, separation=0.2)
    with pytest.warns(ConvergenceWarning, match="no margin.*Raise nu"):
        NuSVC(kernel="linear", nu=0.1).fit(X, y)


def test_nu_with_a_thin_margin_is_solved_relative_to_it():
    X, y = make_classification_data(150, 2, separation=0.3)
    model = NuSVC(nu=0.35, gamma=1.0).fit(X, y)
    equivalent = SVC(C=abs(model.dual_coef_).max(), gamma=1.0).fit(X, y)
    np.testing.assert_allclose(
        model.decision_function(X), equivalent.decision_function(X), 0.01, 0.01
    )


def test_degenerate_problems():
    X, y = make_regression_data()
    flat = SVR(epsilon=100).fit(X, y)
    assert flat.dual_coef_.shape == (1, 0)
    assert flat.predict(X) == pytest.approx(np.full(100, (y.min() + y.max()) / 2))
    assert SVC().fit(np.ones((6, 2)), [0, 1, 1, 1, 1, 0]).predict([[1, 1]]) == [1]
    two = SVC(kernel="poly", degree=2, gamma=1.0).fit([[1, 5e4], [2, 5e4]], [0, 1])
    assert two.decision_function([[1, 5e4], [2, 5e4]]) == pytest.approx([-1, 1], abs=0.01)
    # With no free vector the intercept is an interval, here [0.3, 0.8].
    loose = SVC(kernel="linear", C=0.1).fit([[-1], [1], [3.5]], [0, 1, 1])
    assert (loose.coef_[0, 0], loose.intercept_[0]) == pytest.approx((0.2, 0.55))


@pytest.mark.parametrize("params", [{"C": 1e-300}, {"gamma": 0.0}, {"gamma": 1e100}, {"degree": 0}])
def test_extreme_parameter_values(params):
    X, y = make_classification_data(400)
    model = SVC(**{"gamma": 0.5, "kernel": "poly" if "degree" in params else "rbf"} | params)
    with np.errstate(over="ignore"):
        assert compute_kkt_violation(model.fit(X, y), X, y) <= 1e-3


def test_hundreds_of_classes():
    X, y = make_classification_data(900, 20, 300, separation=3)
    model = SVC(C=10).fit(X, y)
    assert model.intercept_.shape == (300 * 299 // 2,)
    assert model.score(X, y) > 0.99


@pytest.mark.parametrize(("kernel", "gap"), [("linear", 4), ("poly", 4), ("rbf", 0.5)])
@pytest.mark.parametrize("row_count", [60, 800])
def test_hard_margin(kernel, gap, row_count):
    X, y = make_classification_data(row_count, separation=gap)
    model = SVC(C=np.inf, kernel=kernel, gamma=0.5, coef0=1.0).fit(X, y)
    assert compute_kkt_violation(model, X, y) <= 1e-3
    assert ((2 * y - 1) * model.decision_function(X)).min() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("row_count", [60, 1000, 6000])
@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf"])
def test_inseparable_classes_raise_with_a_certificate(kernel, row_count):
    X, y = make_classification_data(row_count, 2, separation=0.3)
    if kernel == "rbf":
        X[0] = X[1]
    model = SVC(C=np.inf, kernel=kernel, gamma=0.5, degree=2)
    with pytest.raises(NotSeparableError, match="finite C") as raised:
        model.fit(X, y)
    certificate = pickle.loads(pickle.dumps(raised.value))
    assert (certificate.signs == 2 * y[certificate.rows] - 1).all()
    assert np.bincount(y[certificate.rows], certificate.weights) == pytest.approx([1, 1])
    signed = certificate.signs * certificate.weights
    assert signed @ compute_kernel_matrix(model, X[certificate.rows]) @ signed < 1e-10


def test_svr_with_infinite_c():
    X, y = make_regression_data(40)
    assert abs(SVR(C=np.inf).fit(X, y).predict(X) - y).max() == pytest.approx(0.1, abs=1e-3)
    with pytest.raises(ValueError, match="larger epsilon"):
        SVR(C=np.inf, kernel="linear").fit(X, y)


@pytest.mark.filterwarnings("ignore:.*rounding in float64")
def test_hard_margin_that_is_small_relative_to_other_columns():
    X, y = load_breast_cancer(return_X_y=True)  # separable, by a margin of 4e-5 among thousands
    model = SVC(C=np.inf, kernel="linear").fit(X, y)
    assert ((2 * y - 1) * model.decision_function(X)).min() == pytest.approx(1, abs=0.01)
    y = np.arange(100) % 2
    X = np.column_stack([1e6 * np.random.default_rng(0).normal(size=100), 1e-3 * y])
    assert SVC(C=np.inf, kernel="linear").fit(X, y).coef_[0] == pytest.approx([0, 2000], abs=1)


def test_violation_dominated_by_rounding_is_reported():
    X = 1e4 + np.array([[0.0], [0.5], [1.0], [1.5]])
    with pytest.warns(ConvergenceWarning, match="rounding in float64"):
        SVC(kernel="poly", gamma=1.0, degree=2, C=100).fit(X, [0, 1, 0, 1])


def test_loose_tolerance_still_finds_a_hard_margin():
    X, y = make_classification_data(300, separation=4)
    assert SVC(C=np.inf, tol=10).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("offset", [300, 2000, 20000])
@pytest.mark.parametrize("estimator_class", [SVC, SVR, NuSVR])
def test_polynomial_beyond_float64_warns_and_still_predicts(estimator_class, offset):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    y = X[:, 0] + 0.3 * rng.normal(size=200)
    y = y > 0 if estimator_class is SVC else y
    with pytest.warns(ConvergenceWarning, match="Scale the columns"):
        assert estimator_class(kernel="poly").fit(X + offset, y).score(X + offset, y) > 0.85


def test_restarts_are_limited_where_float64_cannot_verify_the_tolerance():
    X, y = make_classification_data(400, 20, separation=0.3)
    with pytest.warns(ConvergenceWarning, match="Scale the columns"):
        model = SVC(kernel="poly").fit(X + 1000, y)
    assert model.n_iter_[0] < 10_000 * len(X)
    assert model.score(X + 1000, y) > 0.9
