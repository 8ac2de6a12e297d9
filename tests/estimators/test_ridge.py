import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from kernel_cases import make_rows, make_strings
from sklearn import kernel_ridge
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from widemargin import KernelRidge
from widemargin.kernels import RBF, Spectrum
from widemargin.solvers.ridge import kernel as kernel_solver

X, Z = make_rows(300), make_rows(40, seed=1)
Y = np.c_[np.sin(3 * X[:, 0]) + X[:, 1], X[:, 2] ** 2, 0 * X[:, 0]]
WEIGHTS = np.arange(300) % 4 * 0.5
NAMES = ["linear", "poly", "polynomial", "rbf", "sigmoid", "laplacian", "chi2", "cosine"]
TINY_CACHE = 0.3  # megabytes, which is less than the matrix takes


@parametrize_with_checks(
    [KernelRidge(), KernelRidge(kernel="rbf"), KernelRidge(kernel="precomputed")],
    expected_failed_checks=lambda model: (
        {"check_estimators_nan_inf": "its matrix also has the wrong width, which is reported first"}
        if model.kernel == "precomputed"
        else {}
    ),
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:Singular matrix")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("cache_size", [1024, TINY_CACHE])
@pytest.mark.parametrize(("y", "alpha", "weights"), [(Y[:, 0], 0.1, None), (Y, 0.03, WEIGHTS)])
def test_coefficients_and_predictions_match_sklearn(name, cache_size, y, alpha, weights):
    params = {"alpha": alpha, "kernel": name, "gamma": 1.0 if name == "chi2" else None}
    reference_model = kernel_ridge.KernelRidge(**params).fit(X, y, weights)
    model = KernelRidge(**params, cache_size=cache_size).fit(X, y, weights)
    np.testing.assert_allclose(model.dual_coef_, reference_model.dual_coef_, 0, 1e-7)
    np.testing.assert_allclose(model.predict(Z), reference_model.predict(Z), 0, 1e-8)


def test_two_rows_match_the_closed_form():
    # K = [[1, 2], [2, 4]], so (K + I) c = (1, 3) gives c = (-1/6, 2/3), and w = 7/6.
    model = KernelRidge(alpha=1).fit([[1], [2]], [1, 3])
    np.testing.assert_allclose(model.dual_coef_, [-1 / 6, 2 / 3])
    np.testing.assert_allclose(model.predict([[6]]), [7])


@pytest.mark.parametrize("alpha", [1e-6, 1.0])
@pytest.mark.parametrize("path", ["panels", "trial"])
def test_blocked_cholesky_and_trial_cg_match_numpy(path, alpha, monkeypatch):
    expected = RBF()(Z, X) @ np.linalg.solve(RBF()(X) + alpha * np.eye(300), Y)
    if path == "panels":
        monkeypatch.setattr(kernel_solver, "MAX_UNBLOCKED_ROWS", 0)
        monkeypatch.setattr(kernel_solver, "PANEL_ROWS", 64)
    else:
        monkeypatch.setattr(kernel_solver, "MIN_ITERATIVE_ROWS", 0)
        monkeypatch.setattr(kernel_solver._System, "product_seconds", 1e-6)
    np.testing.assert_allclose(
        KernelRidge(alpha, kernel=RBF()).fit(X, Y).predict(Z), expected, 0, 1e-6
    )


def test_each_target_may_have_its_own_alpha():
    params = {"alpha": np.array([0.1, 2, 0.1]), "kernel": "rbf"}
    expected = kernel_ridge.KernelRidge(**params).fit(X, Y).predict(Z)
    np.testing.assert_allclose(KernelRidge(**params).fit(X, Y).predict(Z), expected, 0, 1e-10)
    with pytest.raises(ValueError, match="2 values, but y has 3 targets"):
        KernelRidge([1, 2]).fit(X, Y)


def test_alpha_zero_gives_least_squares():
    w = np.linalg.lstsq(X, Y)[0]
    np.testing.assert_allclose(KernelRidge(0).fit(X, Y).predict(Z), Z @ w, 0, 1e-9)


def test_kernel_objects_functions_and_matrices_agree():
    def compute_rbf(x, z, gamma):
        return np.exp(-gamma * ((x - z) ** 2).sum())

    A = X[:50]
    y = Y[:50, 0]
    kernel = RBF(2)
    expected = kernel(Z, A) @ np.linalg.solve(kernel(A) + np.eye(50), y)
    for model, train, new in [
        (KernelRidge(kernel=kernel), sp.csr_matrix(A), sp.csc_array(Z)),
        (KernelRidge(kernel="precomputed"), kernel(A), kernel(Z, A)),
        (KernelRidge(kernel=kernel.__call__), A, Z),
        (KernelRidge(kernel=compute_rbf, kernel_params={"gamma": 2}), A, Z),
    ]:
        np.testing.assert_allclose(model.fit(train, y).predict(new), expected, 0, 1e-10)


def test_string_kernel_model_survives_pickling():
    words = make_strings(60)
    new = make_strings(9, seed=1)
    kernel = Spectrum(2)
    y = np.array([word.count("AC") for word in words])
    model = pickle.loads(pickle.dumps(KernelRidge(kernel=kernel).fit(words, y)))
    expected = kernel(new, words) @ np.linalg.solve(kernel(words) + np.eye(60), y)
    np.testing.assert_allclose(model.predict(new), expected, 0, 1e-10)


def test_inconsistent_system_warns():
    y = np.r_[Y[:-1, 0], 50]  # the last row repeats the first
    with pytest.warns(ConvergenceWarning, match="Raise alpha, or raise cache_size to 1"):
        model = KernelRidge(0, kernel=RBF(50), cache_size=TINY_CACHE).fit(X, y)
    assert np.isfinite(model.dual_coef_).all()


def solve_ridge_by_svd(A, y, alpha):
    """Return the primal solution, from a least-squares problem with normalized columns."""
    stacked = np.vstack([A, np.sqrt(alpha) * np.eye(A.shape[1])])
    norms = np.linalg.norm(stacked, axis=0)
    return np.linalg.lstsq(stacked / norms, np.pad(y, (0, A.shape[1])), rcond=1e-15)[0] / norms


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(3000, 5), (80, 300)], ids=["tall", "wide"])
@pytest.mark.parametrize(("unit", "offset"), [(1e7, 0), (1e3, 1.7e9)], ids=["large", "timestamp"])
def test_linear_kernel_is_accurate_with_dominant_columns(storage, shape, unit, offset):
    generator = np.random.default_rng(0)
    A = generator.normal(size=shape)
    y = A[:, :5].sum(axis=1) + generator.normal(0, 0.1, len(A))
    A[:, :2] = unit * A[:, :2] + offset
    weights = generator.integers(3, size=len(A))
    w = solve_ridge_by_svd(A.repeat(weights, axis=0), y.repeat(weights), 0.5)
    model = pickle.loads(pickle.dumps(KernelRidge(0.5).fit(storage(A), y, weights)))
    np.testing.assert_allclose(model.predict(storage(A)), A @ w, 0, 1e-6)
    np.testing.assert_allclose(model.dual_coef_, weights * (y - A @ w) / 0.5, 0, 1e-5)


def test_alpha_zero_gives_the_minimum_norm_solution():
    A = np.c_[X, 10 * X[:, 0], np.zeros(300)]
    model = KernelRidge(0).fit(A, Y)
    np.testing.assert_allclose(model.coef_.T, np.linalg.pinv(A) @ Y, 0, 1e-9)
    np.testing.assert_allclose(A.T @ model.dual_coef_, model.coef_.T, 0, 1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cache_size", [1024, TINY_CACHE])
@pytest.mark.parametrize("name", ["linear", "rbf"])
def test_predictions_are_equivariant_to_units_and_offsets(name, cache_size, seed):
    generator = np.random.default_rng(seed)
    X_unit, y_unit = 10 ** generator.uniform(-8, 8, 2)
    X_offset, y_offset = generator.normal(0, 1e3, 2)
    reference_model = kernel_ridge.KernelRidge(0.1, kernel=name, gamma=1.0)
    expected, offset_response = reference_model.fit(X, np.c_[Y[:, 0], np.ones(300)]).predict(Z).T
    if name == "linear":  # without an intercept, an offset in X is a different problem
        model = KernelRidge(0.1 * X_unit**2, cache_size=cache_size)
        X_offset = 0
    else:
        model = KernelRidge(0.1, kernel=name, gamma=X_unit**-2, cache_size=cache_size)
    model.fit(X_unit * (X + X_offset), y_unit * (Y[:, 0] + y_offset))
    actual = model.predict(X_unit * (Z + X_offset)) / y_unit - y_offset * offset_response
    np.testing.assert_allclose(actual, expected, 0, 1e-6)


@pytest.mark.parametrize("cache_size", [1024, TINY_CACHE])
@pytest.mark.parametrize(
    "variation", [X[:, 0], np.linspace(0, 1, 300)], ids=["singular", "regular"]
)
def test_kernel_values_dominated_by_rounding_warn(cache_size, variation):
    A = np.c_[1.7e9 + 1e6 * variation, X[:, 1:]]
    with pytest.warns(ConvergenceWarning, match="relative residual"):
        KernelRidge(kernel="poly", degree=1, cache_size=cache_size).fit(A, Y[:, 0])


def test_linear_kernel_memory_is_independent_of_empty_columns():
    A = sp.csr_array(X)
    hashed = sp.csr_array((A.data, A.indices * 2**20, A.indptr), (300, 2**26))
    expected = KernelRidge().fit(X, Y).predict(X)
    tracemalloc.start()
    actual = KernelRidge().fit(hashed, Y).predict(hashed)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(actual, expected, 0, 1e-10)
    assert peak_bytes < 2**24


def test_interrupt_does_not_wait_for_the_factorization():
    release, finished = threading.Event(), threading.Event()

    def factor():
        signal.raise_signal(signal.SIGINT)
        release.wait(60)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        kernel_solver.run_interruptibly(factor)
    assert not finished.is_set()
    release.set()
