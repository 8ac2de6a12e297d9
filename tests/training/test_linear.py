import itertools
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from linear_oracle import compute_objective, make_linear_data, solve_reference

from widemargin import LinearSVC
from widemargin.solvers import problem
from widemargin.solvers.problem import Settings, TerminationStatus
from widemargin.training.linear import train_path

PARAMETERS = [{}, {"loss": "hinge"}, {"penalty": "l1"}, {"multi_class": "crammer_singer"}]


def fit_path(model, X, y, weights, Cs):
    targets, weights, linear_objective = model._encode_targets(y, weights)
    return train_path(X, targets, weights, linear_objective, Cs, Settings(tol=1e-6))


@pytest.mark.parametrize("parameters", PARAMETERS, ids=str)
@pytest.mark.parametrize("shape", [(80, 4, 3, 1.0), (60, 200, 3, 0.05)])
def test_each_path_fit_is_optimal_on_its_fold(parameters, shape):
    X, y = make_linear_data(*shape)
    Cs = [0.05, 0.5, 5.0]
    model = LinearSVC(**parameters)
    weights = (np.arange(len(y)) % 5 > 0).astype(float)
    for C, result in zip(Cs, fit_path(model, X, y, weights, Cs), strict=True):
        model.C = C
        model.coef_ = result.coef
        model.intercept_ = result.intercepts
        expected = solve_reference(model, X, y, weights)
        assert compute_objective(model, X, y, weights) == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize("parameters", [PARAMETERS[1], PARAMETERS[3]], ids=str)
def test_beta_is_indexed_by_the_original_rows(parameters):
    X, y = (array.repeat(2, axis=0) for array in make_linear_data(30, 3, 3))
    weights = np.resize([1.0, 3.0, 0.0, 2.0], 60)
    (result,) = fit_path(LinearSVC(**parameters), X, y, weights, [1.0])
    beta = result.compute_beta()
    assert (abs(beta) <= weights * (1 + 1e-12)).all()
    np.testing.assert_allclose(beta.sum(axis=1), 0, atol=1e-9)
    np.testing.assert_allclose(beta @ X, result.coef, atol=1e-2)


@pytest.mark.parametrize("parameters", PARAMETERS, ids=str)
def test_memory_is_proportional_to_nnz(parameters):
    X, y = make_linear_data(3000, 300, 3, 0.03)
    X = sp.csr_array((X.data, X.indices * 200, X.indptr), (3000, 60_000))  # 1.4 GB if dense
    model = LinearSVC(C=0.1, **parameters).fit(X, y)  # compiling takes memory too
    tracemalloc.start()
    model.fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6


@pytest.mark.parametrize("intercept_scaling", [None, 2.0])
def test_empty_columns_get_zero_weight(intercept_scaling):
    X, y = make_linear_data(100, 50, 3, 0.2)
    hashed = sp.csr_array((X.data, X.indices * 20_000, X.indptr), (100, 2**20))
    model = LinearSVC(intercept_scaling=intercept_scaling, tol=1e-12)
    expected = model.fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.fit(hashed, y).decision_function(hashed), expected, atol=1e-5)
    assert np.count_nonzero(model.coef_) == 150


def test_model_exceeding_memory_is_rejected():
    X = sp.csr_array((np.ones(5000), np.arange(5000), np.arange(5001)), (5000, 2**31))
    with pytest.raises(MemoryError, match=r"GiB.*fewer"):
        LinearSVC().fit(X, np.arange(5000))


@pytest.mark.parametrize("parameters", PARAMETERS, ids=str)
def test_deadline_leaves_every_class_with_a_useful_function(parameters, monkeypatch):
    """The clock advances by one at each deadline check, so the test is deterministic."""
    X, y = make_linear_data(32_000, 8, 5)
    model = LinearSVC(**parameters)
    arguments = X, *model._encode_targets(y, np.ones(len(y))), [1.0]

    def fit_until(deadline):
        clock = itertools.count()
        monkeypatch.setattr(problem, "monotonic", clock.__next__)
        (result,) = train_path(*arguments, Settings(tol=1e-9, deadline=deadline))
        accuracy = np.mean((X @ result.coef.T + result.intercepts).argmax(axis=1) == y)
        return result, accuracy, next(clock)

    complete, expected, check_count = fit_until(1e9)
    np.testing.assert_array_equal(complete.coef, fit_until(np.inf)[0].coef)
    partial, accuracy, _ = fit_until(0.4 * check_count)
    assert (partial.statuses == TerminationStatus.MAX_TIME).any()
    assert accuracy > expected - 0.02
