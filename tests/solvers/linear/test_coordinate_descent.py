import numpy as np
import pytest
from linear_oracle import compute_objective, make_linear_data, solve_reference

from widemargin import LinearSVC, LinearSVR
from widemargin.data.features import create_features
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.linear import dispatch
from widemargin.solvers.linear.coordinate_descent import BoxDescent, PreparedRows
from widemargin.solvers.linear.crammer_singer.newton_system import NewtonSystem
from widemargin.solvers.problem import Settings, TerminationStatus
from widemargin.training.linear import LinearObjective


def run_descent(model, X, y, newton_seconds):
    """Fit the model by coordinate descent alone."""
    y, weights, linear_objective = model._encode_targets(y, np.linspace(0.5, 2, len(y)))
    problems = [
        linear_objective.build_problem(k, y, weights, model.C)
        for k in range(linear_objective.function_count)
    ]
    rows = PreparedRows(create_features(X), model.fit_intercept, ThreadPool())
    solutions = BoxDescent(rows, problems, [None] * len(problems), Settings(tol=1e-4)).solve(
        newton_seconds
    )
    model.coef_ = np.array([solution.w for solution in solutions])
    model.intercept_ = np.array([solution.equality_multipliers.sum() for solution in solutions])
    return solutions, weights


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("density", [0.1, 1.0])
@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (LinearSVC(), 2),
        (LinearSVC(), 18),
        (LinearSVC(loss="hinge"), 3),
        (LinearSVR(epsilon=0.3), 0),
        (LinearSVR(epsilon=0.3, loss="squared_epsilon_insensitive"), 0),
    ],
)
def test_descent_alone_matches_clarabel(model, classes, density, fit_intercept):
    X, y = make_linear_data(50, 90, classes, density)
    solutions, weights = run_descent(
        model.set_params(C=0.05, fit_intercept=fit_intercept), X, y, np.inf
    )
    assert not any(solution.status for solution in solutions)
    expected = solve_reference(model, X, y, weights)
    assert compute_objective(model, X, y, weights) == pytest.approx(expected, rel=1e-4)


def test_newton_finishes_after_an_unscaled_column_stalls_descent(monkeypatch):
    X, y = make_linear_data(120, 100)
    X[:, 0] *= 1e4
    model = LinearSVC(loss="hinge")
    assert run_descent(model, X, y, 0.01)[0][0].status == TerminationStatus.STALLED
    monkeypatch.setattr(dispatch, "_MIN_SWEEPS", 0)
    assert compute_objective(model.fit(X, y), X, y) == pytest.approx(
        solve_reference(model, X, y), rel=1e-4
    )


@pytest.mark.parametrize("method", ["_solve_primal", "_solve_woodbury", "_solve_cg"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_each_crammer_singer_newton_system_matches_clarabel(method, fit_intercept, monkeypatch):
    solve = getattr(NewtonSystem, method)
    for name in ("_solve_primal", "_solve_woodbury", "_solve_cg"):
        monkeypatch.setattr(NewtonSystem, name, solve)
    X, y = make_linear_data(100, 70, 3, 0.2)
    model = LinearSVC(multi_class="crammer_singer", fit_intercept=fit_intercept, tol=1e-8)
    assert compute_objective(model.fit(X, y), X, y) == pytest.approx(
        solve_reference(model, X, y), rel=1e-7
    )


def test_target_offset_does_not_change_the_objective():
    X, y = make_linear_data(50, 90, 0)
    original, shifted = LinearSVR(C=0.05), LinearSVR(C=0.05)
    assert not run_descent(shifted, X, y + 1e8, np.inf)[0][0].status
    weights = run_descent(original, X, y, np.inf)[1]
    expected = solve_reference(original, X, y, weights)
    assert compute_objective(shifted, X, y + 1e8, weights) == pytest.approx(expected, rel=1e-4)


def test_descent_recovers_from_rounding_in_its_weights():
    X, y = make_linear_data(50, 90)
    problem = LinearObjective(2, squared=False).build_problem(0, y, np.ones(len(y)), 0.05)
    descent = BoxDescent(
        PreparedRows(create_features(X), True, ThreadPool()), [problem], [None], Settings(tol=1e-4)
    )
    descent.W += 0.003
    assert descent.solve(np.inf)[0].status == TerminationStatus.CONVERGED


@pytest.mark.parametrize("max_iter", [50, 200, 1000])
@pytest.mark.parametrize("shape", [(12, 3), (150, 20)])
def test_descent_leaves_enough_iterations_for_newton(shape, max_iter):
    model = LinearSVC(loss="hinge", C=10.0, max_iter=max_iter).fit(*make_linear_data(*shape, 3))
    assert model.duality_gap_ <= model.tol


@pytest.mark.parametrize("model", [LinearSVC(loss="hinge", C=0.05), LinearSVR(C=0.05)], ids=repr)
def test_feature_offset_adds_no_sweeps(model):
    X, y = make_linear_data(50, 90, 2 * isinstance(model, LinearSVC))
    original, shifted = (run_descent(model, X + offset, y, 0.01)[0][0] for offset in (0, 3))
    assert shifted.status == TerminationStatus.CONVERGED
    assert shifted.iteration_count <= 1.5 * original.iteration_count


@pytest.mark.parametrize(("n_jobs", "expected_sizes"), [(3, [6, 7, 7]), (64, [1] * 20)])
def test_each_thread_gets_a_group_of_classes(n_jobs, expected_sizes, monkeypatch):
    sizes = []

    def create_descent(rows, problems, *arguments):
        sizes.append(len(problems))
        return BoxDescent(rows, problems, *arguments)

    X, y = make_linear_data(1500, 2000, 20, 0.08)
    serial = LinearSVC(C=0.02, n_jobs=1).fit(X, y)
    monkeypatch.setattr(dispatch, "BoxDescent", create_descent)
    model = LinearSVC(C=0.02, n_jobs=n_jobs)
    coef = model.fit(X, y).coef_
    assert sorted(sizes) == expected_sizes
    expected = compute_objective(serial, X, y)
    assert compute_objective(model, X, y) == pytest.approx(expected, rel=model.tol)
    np.testing.assert_array_equal(model.fit(X, y).coef_, coef)
