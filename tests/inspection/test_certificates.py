"""Certificates against Clarabel's solution of each primal, written as the textbooks write it."""

from itertools import combinations

import clarabel
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from widemargin import (
    SVC,
    SVCCV,
    SVDD,
    SVR,
    LinearSVC,
    LinearSVR,
    NuSVC,
    NuSVR,
    OneClassSVM,
    from_sklearn,
    load_libsvm,
    save_libsvm,
)
from widemargin.inspection import certify

EXACT = {"gamma": 0.5, "tol": 1e-9}
X, LABELS = make_blobs(45, centers=3, cluster_std=1.0, center_box=(-2, 2), random_state=1)
SIGNS = np.where(LABELS == 1, 1.0, -1.0)
TARGETS = np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.2, len(X))
WEIGHTS = np.random.default_rng(1).uniform(0.2, 3, len(X))
K = rbf_kernel(X, gamma=0.5)
PHI = np.linalg.cholesky(K + 1e-13 * np.eye(len(X)))


def solve_primal(lhs, rhs, costs, free_costs):
    """min |w|^2 / 2 + free_costs.v + costs.slack, where lhs (w, v) + slack >= rhs, slack >= 0."""
    row_count, column_count = lhs.shape
    squared = np.r_[np.ones(column_count - len(free_costs)), np.zeros(len(free_costs) + row_count)]
    linear = np.r_[np.zeros(column_count - len(free_costs)), free_costs, costs]
    rows = -np.block(
        [[lhs, np.eye(row_count)], [np.zeros((row_count, column_count)), np.eye(row_count)]]
    )
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    solution = clarabel.DefaultSolver(
        sp.diags(squared, format="csc"),
        linear,
        sp.csc_matrix(rows),
        -np.r_[rhs, np.zeros(row_count)],
        [clarabel.NonnegativeConeT(2 * row_count)],
        settings,
    ).solve()
    return solution.obj_val, np.array(solution.x[column_count:]), np.array(solution.z[:row_count])


def solve_soft_margin(phi, signs, costs):
    lhs = signs[:, None] * np.c_[phi, np.ones(len(phi))]
    return solve_primal(lhs, np.ones(len(phi)), costs, [0])


def solve_svr(epsilon, costs):
    lhs = np.c_[PHI, np.ones(len(X))]
    rhs = np.r_[TARGETS, -TARGETS] - epsilon
    return solve_primal(np.r_[lhs, -lhs], rhs, np.tile(costs, 2), [0])


def assert_certifies(certificate, optimum):
    assert certificate.optimal
    assert certificate.primal == pytest.approx(optimum, rel=1e-6)
    assert certificate.dual == pytest.approx(optimum, rel=1e-6)
    assert certificate.gap > -1e-9


def test_binary_with_sample_and_class_weights():
    model = SVC(C=2, class_weight={1: 3}, **EXACT).fit(X, SIGNS, WEIGHTS)
    certificate = certify(model, X, SIGNS, WEIGHTS)
    optimum, slack, alpha = solve_soft_margin(PHI, SIGNS, 2 * WEIGHTS * np.where(SIGNS > 0, 3, 1))
    assert_certifies(certificate, optimum)
    assert_allclose(certificate.slack, slack, atol=1e-4)
    assert_allclose(certificate.alpha, alpha, atol=1e-3)
    conditions = [slack > 1, slack > 1e-4, alpha > 1e-4]
    kinds = np.select(conditions, ["misclassified", "inside", "on the margin"], "outside")
    assert_array_equal(certificate.kind, kinds)
    assert certificate.counts == dict(zip(*np.unique(kinds, return_counts=True), strict=True))
    assert len(certificate.counts) == 4


def test_one_vs_one_has_a_column_for_each_other_class():
    names = np.array(["ash", "elm", "oak"])[LABELS]
    certificate = certify(SVC(**EXACT).fit(X, names, WEIGHTS), X, names, WEIGHTS)
    assert certificate.slack.shape == (len(X), 2)
    assert certificate.problems[1].name == "ash against oak"
    for problem, (i, j) in zip(certificate.problems, combinations(range(3), 2), strict=True):
        pair_rows = np.flatnonzero(np.isin(LABELS, (i, j)))
        optimum, slack, _ = solve_soft_margin(
            PHI[pair_rows], np.where(LABELS[pair_rows] == i, 1, -1), WEIGHTS[pair_rows]
        )
        assert (problem.primal, problem.dual) == pytest.approx((optimum, optimum))
        assert_allclose(
            certificate.slack[pair_rows, np.where(LABELS[pair_rows] == i, j - 1, i)], slack, 0, 1e-4
        )


def test_one_vs_rest_has_a_column_for_each_class():
    certificate = certify(SVC(multi_class="ovr", **EXACT).fit(X, LABELS), X, LABELS)
    optima, slack, _ = zip(
        *(solve_soft_margin(PHI, np.where(k == LABELS, 1, -1), np.ones(len(X))) for k in range(3)),
        strict=True,
    )
    assert_certifies(certificate, sum(optima))
    assert_allclose(certificate.slack, np.transpose(slack), atol=1e-4)


def test_nu_svc_is_certified_as_the_equivalent_svc():
    model = NuSVC(nu=0.4, **EXACT).fit(X, SIGNS, WEIGHTS)
    C = (abs(model.dual_coef_[0]) / WEIGHTS[model.support_]).max()
    assert_certifies(
        certify(model, X, SIGNS, WEIGHTS), solve_soft_margin(PHI, SIGNS, C * WEIGHTS)[0]
    )


def test_svr_matches_clarabel():
    model = SVR(C=3, epsilon=0.15, **EXACT).fit(X, TARGETS, WEIGHTS)
    certificate = certify(model, X, TARGETS, WEIGHTS)
    optimum, slack, alpha = solve_svr(0.15, 3 * WEIGHTS)
    assert_certifies(certificate, optimum)
    slack = slack.reshape(2, -1).sum(axis=0)
    alpha = np.subtract(*alpha.reshape(2, -1))
    assert_allclose(certificate.slack, slack, atol=1e-4)
    assert_allclose(certificate.alpha, alpha, atol=1e-2)
    kinds = np.select(
        [slack > 1e-4, abs(alpha) > 1e-3], ["outside the tube", "on the tube"], "inside the tube"
    )
    assert_array_equal(certificate.kind, kinds)


def test_svr_with_infinite_C():
    exact = certify(SVR(C=np.inf, epsilon=0.5, **EXACT).fit(X, TARGETS), X, TARGETS)
    assert_certifies(exact, solve_svr(0.5, np.full(len(X), 1e4))[0])
    rough = certify(SVR(C=np.inf, epsilon=0.5, gamma=0.5, tol=0.1).fit(X, TARGETS), X, TARGETS)
    widened = solve_svr(0.5 + rough.slack.max(), np.full(len(X), 1e4))[0]
    assert rough.dual - 1e-6 <= widened <= rough.primal + 1e-6


def test_nu_svr_is_certified_as_the_equivalent_svr():
    model = NuSVR(nu=0.4, C=2, **EXACT).fit(X, TARGETS)
    free = model.support_[abs(model.dual_coef_[0]) < 2]
    epsilon = abs(TARGETS - model.predict(X))[free].mean()
    assert_certifies(certify(model, X, TARGETS), solve_svr(epsilon, np.full(len(X), 2))[0])


@pytest.mark.parametrize("nu", [0.3, 0.005])
def test_one_class_matches_clarabel(nu):
    certificate = certify(OneClassSVM(nu=nu, **EXACT).fit(X, None, WEIGHTS), X, None, WEIGHTS)
    lhs = np.c_[PHI, -np.ones(len(X))]
    optimum, slack, _ = solve_primal(lhs, np.zeros(len(X)), WEIGHTS, [-nu * WEIGHTS.sum()])
    assert_certifies(certificate, optimum)
    assert_array_equal(certificate.kind == "outlier", slack > 1e-4)


def test_svdd_objective_is_squared_radius_plus_slack():
    model = SVDD(kernel="linear", nu=0.2, tol=1e-9).fit(X)
    certificate = certify(model, X)
    centre = model.dual_coef_[0] @ model.support_vectors_
    slack = (((X - centre) ** 2).sum(axis=1) - model.radius_**2).clip(0)
    assert_certifies(certificate, model.radius_**2 + slack.sum() / (0.2 * len(X)))
    assert_allclose(certificate.slack, slack, atol=1e-9)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (SVC(C=10), LABELS),
        (SVC(kernel="linear"), LABELS),
        (SVC(kernel="poly", class_weight="balanced", multi_class="ovr"), LABELS),
        (NuSVC(nu=0.3), LABELS),
        (SVC(C=np.inf, gamma=5), LABELS),
        (SVR(epsilon=0), TARGETS),
        (SVR(epsilon=10), TARGETS),
        (SVR(kernel="linear"), TARGETS),
        (NuSVR(nu=1), TARGETS),
        (NuSVR(nu=0.2, C=10), TARGETS),
        (OneClassSVM(), None),
        (OneClassSVM(nu=1), None),
        (OneClassSVM(kernel="linear"), None),
        (SVDD(nu=0.01, kernel="poly"), None),
    ],
    ids=lambda value: "" if value is None or isinstance(value, np.ndarray) else repr(value),
)
@pytest.mark.parametrize("container", [np.asarray, sp.csr_matrix])
def test_converged_fit_is_optimal_with_duplicate_and_zero_weight_rows(model, y, container):
    rows = np.r_[:45, :20]
    weights = np.arange(len(rows)) % 4 * 0.7
    y = None if y is None else y[rows]
    certificate = certify(model.fit(container(X[rows]), y, weights), container(X[rows]), y, weights)
    assert certificate.optimal
    assert 0 <= certificate.kkt_violation <= 1.000001 * certificate.tol
    assert -1e-9 < certificate.relative_gap < 0.02
    assert (certificate.kind[weights == 0] == "absent").all()
    assert (certificate.kind[weights > 0] != "absent").all()


def test_unconverged_fit_brackets_the_optimum_and_has_libsvm_violation():
    with pytest.warns(ConvergenceWarning):
        model = SVC(gamma=0.5, C=5, max_iter=8).fit(X, SIGNS)
    certificate = certify(model, X, SIGNS)
    assert (
        certificate.dual < solve_soft_margin(PHI, SIGNS, np.full(len(X), 5))[0] < certificate.primal
    )
    alpha = certificate.alpha
    negative_gradient = SIGNS - K @ (alpha * SIGNS)
    is_up, is_low = np.where(SIGNS > 0, [alpha < 5, alpha > 0], [alpha > 0, alpha < 5])
    assert certificate.kkt_violation == pytest.approx(
        negative_gradient[is_up].max() - negative_gradient[is_low].min()
    )
    assert not certificate.optimal
    assert "NOT optimal" in str(certificate)


@pytest.mark.parametrize("attribute", ["intercept_", "dual_coef_"])
def test_modified_public_attribute_is_not_optimal(attribute):
    model = SVC(**EXACT).fit(X, SIGNS)
    setattr(model, attribute, getattr(model, attribute) * 0.9)
    certificate = certify(model, X, SIGNS)
    assert not certificate.optimal
    assert certificate.gap > 1e-3


def test_equivalent_models_have_the_same_certificate():
    frame = pd.DataFrame(X, columns=["height", "girth"])
    variants = [
        (SVC(**EXACT), frame),
        (SVC(probability=True, **EXACT), X),
        (SVCCV(Cs=[1], gammas=[0.5], tol=1e-9), X),
        (SVC(kernel="precomputed", tol=1e-9), K),
        (SVC(kernel=lambda A, B: rbf_kernel(A, B, gamma=0.5), tol=1e-9), X),
        (make_pipeline(StandardScaler(with_std=False), "passthrough", SVC(**EXACT)), frame),
        (GridSearchCV(make_pipeline(SVC(**EXACT)), {"svc__C": [1]}, cv=2), X),
    ]
    optimum = certify(SVC(**EXACT).fit(X, LABELS), X, LABELS).primal
    for model, data in variants:
        assert_certifies(certify(model.fit(data, LABELS), data, pd.Series(LABELS)), optimum)


def test_imported_models(tmp_path):
    imported = from_sklearn(svm.SVC(gamma=0.5, tol=1e-6).fit(X, SIGNS))
    assert certify(imported, X, SIGNS).primal == pytest.approx(
        solve_soft_margin(PHI, SIGNS, np.ones(45))[0], rel=1e-5
    )
    save_libsvm(imported, tmp_path / "model")
    with pytest.raises(ValueError, match="problem is unknown"):
        certify(load_libsvm(tmp_path / "model"), X, SIGNS)


def test_linear_svc_matches_clarabel():
    model = LinearSVC(loss="hinge", C=2, tol=1e-8).fit(X, SIGNS, WEIGHTS)
    certificate = certify(model, X, SIGNS, WEIGHTS)
    optimum, slack, alpha = solve_soft_margin(X, SIGNS, 2 * WEIGHTS)
    assert_certifies(certificate, optimum)
    assert_allclose(certificate.slack, slack, atol=1e-3)
    assert_allclose(certificate.alpha, alpha, atol=1e-3)
    assert certificate.counts["on the margin"] == 3


@pytest.mark.parametrize(
    "intercept", [{}, {"intercept_scaling": 3}, {"fit_intercept": False}], ids=str
)
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (LinearSVC(class_weight="balanced"), LABELS),
        (LinearSVC(loss="hinge"), LABELS),
        (LinearSVC(penalty="l1"), SIGNS),
        (LinearSVC(multi_class="crammer_singer"), LABELS),
        (LinearSVC(multi_class="crammer_singer"), SIGNS),
        (LinearSVR(epsilon=0.1), TARGETS),
        (LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive"), TARGETS),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else repr(value),
)
def test_linear_gap_closes_only_at_the_optimum(model, y, intercept):
    rows = np.r_[:45, :20]
    data = sp.csr_array(X[rows]), y[rows], np.arange(len(rows)) % 4 * 0.7
    model = clone(model).set_params(tol=1e-8, **intercept).fit(*data)
    exact = certify(model, *data)
    assert exact.optimal
    assert -1e-9 < exact.relative_gap < 1.01e-8
    assert exact.kkt_violation < 0.01
    model.coef_ = model.coef_ * 1.2
    perturbed = certify(model, *data)
    assert not perturbed.optimal
    assert perturbed.kkt_violation > 0.02
    assert perturbed.primal > exact.primal
    assert perturbed.dual == pytest.approx(exact.dual)


def test_class_with_zero_weight_is_absent():
    weights = (LABELS != 1).astype(float)
    certificate = certify(SVC().fit(X, LABELS, weights), X, LABELS, weights)
    assert certificate.optimal
    assert_array_equal(certificate.kind == "absent", LABELS == 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:-1], SIGNS[:-1], WEIGHTS[:-1]), "44 rows"),
        ((X[::-1], SIGNS[::-1], WEIGHTS[::-1]), "45 rows are not"),
        ((X, -SIGNS, WEIGHTS), "do not fit the bounds"),
        ((X, SIGNS), "sample_weight"),
        ((X, SIGNS, WEIGHTS * (np.arange(45) % 2)), "do not fit the bounds"),
        ((X, SIGNS + 1, WEIGHTS), "has the classes"),
        ((X,), "requires y"),
    ],
)
def test_other_data_raises_and_leaves_the_model_unchanged(data, message):
    model = SVC().fit(X, SIGNS, WEIGHTS)
    with pytest.raises(ValueError, match=message):
        certify(model, *data)
    assert_array_equal(model.classes_, [-1, 1])


def test_unfitted_and_foreign_models_raise():
    with pytest.raises(NotFittedError):
        certify(SVC(), X, SIGNS)
    with pytest.raises(TypeError, match="from_sklearn"):
        certify(svm.SVC().fit(X, SIGNS), X, SIGNS)


def test_repr_shows_status_objectives_and_problems():
    certificate = certify(SVC().fit(X, LABELS), X, LABELS)
    lines = str(certificate).splitlines()
    assert lines[0] == "SVC on 45 rows: optimal to tol=0.001"
    assert lines[1].split() == ["primal", f"{certificate.primal:.8g}"]
    assert sum("against" in line for line in lines) == 3


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("model", "y"), [(SVC(), SIGNS), (SVC(), LABELS), (SVR(), TARGETS)])
def test_dual_coefficients_that_do_not_reproduce_the_scores_are_not_optimal(model, y, container):
    """On a large column, an error in dual_coef_ that no objective shows changes the scores."""
    rows = container(X * [1, 1e3])
    model = clone(model).set_params(kernel="linear").fit(rows, y)
    assert certify(model, rows, y).optimal
    model.dual_coef_ = sp.csr_array(model.dual_coef_).toarray()
    smallest = np.where(model.dual_coef_[0], abs(model.dual_coef_[0]), np.inf).argmin()
    model.dual_coef_[0, smallest] -= 3e-7 * np.sign(model.dual_coef_[0, smallest])
    certificate = certify(model, rows, y)
    assert not certificate.optimal
    assert certificate.kkt_violation > 10 * certificate.tol


def test_tolerance_follows_the_scale_of_a_nearly_constant_kernel():
    model = OneClassSVM(gamma=1e-6).fit(X)
    certificate = certify(model, X)
    assert certificate.optimal
    assert certificate.tol == model.tol_ < model.tol / 100
    assert certificate.counts["outlier"] == pytest.approx(len(X) / 2, abs=3)
