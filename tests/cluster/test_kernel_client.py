"""A kernel fit on two workers is optimal, by checks that are independent of the solver."""

import dask.array as da
import linear_oracle
import numpy as np
import pytest
import scipy.sparse as sp
from primal_oracle import compute_kkt_violation
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
    make_regression_data,
)
from sklearn.base import clone

import widemargin
from cluster.helpers import assert_scores_close, fit_both_ways, generate_weights, to_dask
from widemargin import SVC, SVDD, SVR, LinearSVC, NuSVC, OneClassSVM, kernels
from widemargin.cluster import kernel_client
from widemargin.inspection import certify


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_every_formulation_matches_local_fit_with_weights(name, kernel):
    X, y = make_data_for_estimator(name, 1500)
    X = X + 3
    weights = generate_weights(len(y))
    actual, expected = fit_both_ways(
        getattr(widemargin, name)(kernel=kernel, tol=1e-5), X, y, weights
    )
    assert_scores_close(actual, expected, X)
    assert certify(actual, X, y, weights).kkt_violation <= 1e-5
    assert vars(actual).keys() == vars(expected).keys()
    assert actual.shape_fit_ == X.shape
    assert (actual.support_vectors_ == X[actual.support_]).all()
    assert weights[actual.support_].all()


@pytest.mark.parametrize(
    "model",
    [
        SVC(C=100, gamma=0.5),
        SVC(gamma=0.5, shrinking=False),
        SVC(kernel="poly", gamma=0.3, coef0=1),
        SVC(C=10, gamma=0.5, tol=1e-9),
        SVR(gamma=0.5),
    ],
    ids=str,
)
def test_tol_is_met_in_float64(model):
    X, y = make_data_for_estimator(type(model).__name__, 1500)
    assert compute_kkt_violation(clone(model).fit(to_dask(X), to_dask(y)), X, y) <= model.tol


@pytest.mark.parametrize(
    "model",
    [
        SVC(decision_function_shape="ovo", class_weight="balanced"),
        SVC(decision_function_shape="ovo", kernel="linear", class_weight={"a": 3}),
        SVC(multi_class="ovr"),
        NuSVC(nu=0.3, decision_function_shape="ovo"),
    ],
    ids=str,
)
def test_many_classes_in_uneven_empty_and_one_class_chunks(model, monkeypatch):
    monkeypatch.setattr(kernel_client, "MAX_BATCH_PROBLEMS", 4)
    X, y = make_classification_data(1200, class_count=4, priors=[0.3, 0.3, 0.2, 0.2])
    X, y = X[y.argsort()], np.array(list("abcd"))[np.sort(y)]
    chunk_sizes = (0, 1, 200, 0, 900, 99, 0)
    model = clone(model).set_params(tol=1e-8)
    actual = clone(model).fit(da.from_array(X, (chunk_sizes, 3)), da.from_array(y, (chunk_sizes,)))
    expected = clone(model).fit(X, y)
    assert_scores_close(actual, expected, X, 1e-6)
    assert actual.classes_.tolist() == list("abcd")
    np.testing.assert_allclose(actual.class_weight_, expected.class_weight_)
    assert (y[actual.support_] == actual.classes_.repeat(actual.n_support_)).all()


@pytest.mark.parametrize("model", [SVC(), SVC(kernel="linear"), NuSVC(), LinearSVC(loss="hinge")])
def test_fit_works_when_a_partition_lacks_rows_or_classes(model):
    X = np.array([[0.0, 0], [2, 1], [0, 3]])
    for rows in [0, 1], [0, 2], [1, 2], [0, 1, 2]:
        assert_scores_close(*fit_both_ways(model, X[rows], np.array(rows)), X, 1e-3)


def test_duplicate_rows_are_merged_and_unmerged_as_in_local_fit():
    X, y = make_classification_data(300)
    X, y = np.tile(X, (5, 1)), np.tile(y, 5)
    actual, expected = fit_both_ways(SVC(gamma=0.5), X, y)
    assert compute_kkt_violation(actual, X, y) <= 1e-3
    assert abs(len(actual.support_) - len(expected.support_)) <= 2


def test_gamma_scale_uses_variance_of_all_partitions():
    X, y = make_regression_data(900)
    actual, expected = fit_both_ways(SVR(), X + np.array([0, 1e6, 5]), y, generate_weights(900))
    assert actual.kernel_.gamma == pytest.approx(expected.kernel_.gamma, rel=1e-10)


@pytest.mark.parametrize(
    "kernel", [kernels.RBF(0.5) + kernels.Linear(), lambda A, B: (1 + A @ B.T) ** 2]
)
def test_composed_kernels_and_functions(kernel):
    X, y = make_classification_data(900)
    assert_scores_close(*fit_both_ways(SVC(kernel=kernel, tol=1e-7), X, y), X)


def test_stalled_float32_fit_restarts_in_float64(monkeypatch):
    precisions = []
    run_decomposition = kernel_client.run_decomposition

    def run_with_short_first_attempt(state, settings, limits, prior_iterations):
        precisions.append(state.precision)
        limits = limits if prior_iterations.any() else np.full_like(limits, 100)
        return run_decomposition(state, settings, limits, prior_iterations)

    monkeypatch.setattr(kernel_client, "run_decomposition", run_with_short_first_attempt)
    X, y = make_classification_data(1500)
    assert compute_kkt_violation(SVC(C=10, gamma=0.5).fit(to_dask(X), y), X, y) <= 1e-3
    assert precisions == [np.float32, np.float64]


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_wide_sparse_chunks(kernel):
    X, y = linear_oracle.make_linear_data(800, 5000, density=0.001)
    actual, expected = fit_both_ways(SVC(kernel=kernel, gamma=0.1, tol=1e-7), X, y)
    assert compute_kkt_violation(actual, X, y) <= 1e-3
    assert sp.issparse(actual.support_vectors_)
    assert_scores_close(actual, expected, X)


@pytest.mark.parametrize(
    ("model", "X_unit", "y_unit"),
    [
        (OneClassSVM(nu=0.5), 1e-2, 1),
        (SVDD(nu=0.5), 1e-2, 1),
        (SVC(gamma=1e-3), 1e-2, 1),
        (NuSVC(kernel="poly", gamma=1, degree=1), 1e4, 1),
        (SVR(C=1e5, epsilon=1e4, gamma=0.5), 1, 1e5),
    ],
    ids=str,
)
def test_tolerance_follows_problem_scale_as_in_local_fit(model, X_unit, y_unit):
    """With a large offset between the columns, gamma="scale" makes the kernel nearly constant."""
    X, y = make_data_for_estimator(type(model).__name__, 1200)
    X = X_unit * X + 100 * np.eye(X.shape[1])[0]
    y = y_unit * y
    actual, expected = fit_both_ways(model, X, y)
    assert actual.tol_ == pytest.approx(expected.tol_, rel=0.7)
    assert certify(actual, X, y).optimal
    expected_scores = compute_scores(expected, X)
    np.testing.assert_allclose(
        compute_scores(actual, X), expected_scores, atol=0.02 * expected_scores.std()
    )
