import numpy as np
import pytest
import scipy.sparse as sp
from linear_oracle import make_linear_data, solve_qp
from scipy.spatial.distance import cdist

from widemargin.data.features import create_features
from widemargin.solvers.linear import newton, newton_system
from widemargin.solvers.linear.newton import solve
from widemargin.solvers.linear.separable_loss import LocalSeparableLoss
from widemargin.solvers.problem import Settings, TerminationStatus
from widemargin.training.formulations import (
    CSVCFormulation,
    EpsilonSVRFormulation,
    NuSVCFormulation,
    NuSVRFormulation,
    OneClassFormulation,
    SampleBatch,
)
from widemargin.training.linear import LinearObjective

FORMULATIONS = [
    CSVCFormulation(3.0),
    NuSVCFormulation(0.6),
    EpsilonSVRFormulation(3.0, 0.2),
    OneClassFormulation(0.3),
    NuSVRFormulation(3.0, 0.4),
]


def make_problem(formulation, rows, columns, weights=None, **options):
    """Return X, and a problem that omits its last five rows."""
    classes = 2 * isinstance(formulation, CSVCFormulation | NuSVCFormulation)
    X, y = make_linear_data(rows + 5, columns, classes, **options)
    y = 2.0 * y - 1 if classes else y
    order = np.argsort(-y[:rows], kind="stable")
    weights = np.ones(rows) if weights is None else weights
    return X, formulation.build_problem(
        SampleBatch(order, y[order], weights, np.array([0, rows])), None
    )


def compute_dual_objective(X, problem, beta):
    w = beta @ X[problem.row_indices]
    return w @ w / 2 - problem.linear_term @ beta + problem.epsilon * abs(beta).sum()


def solve_dual(X, problem):
    """Return the dual's minimum, from a quadratic program over beta, |beta| and w."""
    present = (problem.lower_bound < problem.upper_bound).nonzero()[0]
    rows = sp.csr_matrix(X)[problem.row_indices[present]]
    row_count, feature_count = rows.shape
    identity = sp.eye(len(present))
    segment = np.arange(len(problem.equality_rhs)).repeat(np.diff(problem.offsets))[present]
    sums = sp.csr_matrix(segment == np.unique(segment)[:, None], dtype=float)
    abs_selector = identity * (problem.epsilon > 0)
    return solve_qp(
        sp.block_diag([0 * identity, (problem.epsilon == 0) * identity, sp.eye(feature_count)]),
        np.concatenate(
            [-problem.linear_term[present], [problem.epsilon] * row_count, np.zeros(feature_count)]
        ),
        sp.bmat(
            [
                [identity, None, 0 * rows],
                [-identity, None, None],
                [abs_selector, -identity, None],
                [-abs_selector, -identity, None],
            ]
        ),
        np.concatenate(
            [problem.upper_bound[present], -problem.lower_bound[present], np.zeros(2 * row_count)]
        ),
        sp.bmat([[sums, 0 * sums, None], [rows.T, None, -sp.eye(feature_count)]]),
        np.append(problem.equality_rhs, np.zeros(feature_count)),
    )


def assert_kkt_holds(tol, X, problem, solution):
    """Check LIBSVM's stopping condition, with exact comparisons to zero and the bounds."""
    beta = solution.beta
    rows = X[problem.row_indices]
    epsilon = problem.epsilon
    assert solution.status == TerminationStatus.CONVERGED
    assert (beta >= problem.lower_bound).all()
    assert (beta <= problem.upper_bound).all()
    negative_gradient = problem.linear_term - rows @ (beta @ rows)
    up_gradients = np.where(
        beta < problem.upper_bound,
        negative_gradient - np.where(beta < 0, -epsilon, epsilon),
        -np.inf,
    )
    low_gradients = np.where(
        beta > problem.lower_bound,
        negative_gradient - np.where(beta > 0, epsilon, -epsilon),
        np.inf,
    )
    for index, (intercept, rhs) in enumerate(
        zip(solution.equality_multipliers, problem.equality_rhs, strict=True)
    ):
        segment = slice(*problem.offsets[index : index + 2])
        assert abs(beta[segment].sum() - rhs) <= 1e-13 * abs(beta).sum()
        assert (
            up_gradients[segment].max() - tol / 2
            <= intercept
            <= low_gradients[segment].min() + tol / 2
        )


# A nu-SVR that fits every row of wide X has a whole face of optima, on which Clarabel fails.
@pytest.mark.parametrize(
    "formulation", [*FORMULATIONS[:-1], NuSVRFormulation(0.005, 0.4)], ids=repr
)
@pytest.mark.parametrize(("columns", "density"), [(4, 1.0), (150, 1.0), (150, 0.1)])
def test_every_formulation_matches_clarabel(formulation, columns, density):
    weights = np.random.default_rng(0).choice([0, 0.1, 1, 5], 70)
    X, problem = make_problem(formulation, 70, columns, weights, density=density)
    X = X + 20 if density == 1 else X
    solution = solve(create_features(X), problem, Settings(tol=1e-5))
    assert_kkt_holds(1e-5, X, problem, solution)
    assert compute_dual_objective(X, problem, solution.beta) == pytest.approx(
        solve_dual(X, problem), rel=1e-5
    )


@pytest.mark.parametrize("formulation", FORMULATIONS, ids=repr)
def test_subsample_start_converges_on_tall_problems(formulation):
    X, problem = make_problem(formulation, 9000, 3)
    assert_kkt_holds(1e-3, X + 1, problem, solve(create_features(X + 1), problem, Settings()))


@pytest.mark.parametrize("formulation", FORMULATIONS, ids=repr)
def test_conjugate_gradients_converge_without_a_factorization(formulation, monkeypatch):
    monkeypatch.setattr(newton_system, "estimate_cholesky_seconds", lambda size, data_nnz: np.inf)
    X, problem = make_problem(formulation, 100, 300, density=0.05)
    assert_kkt_holds(1e-3, X, problem, solve(create_features(X), problem, Settings()))


@pytest.mark.parametrize("C", [1e3, 1e7, 1e10])
def test_factor_of_ill_conditioned_kernel_converges(C):
    X, problem = make_problem(CSVCFormulation(C), 150, 2)
    values, vectors = np.linalg.eigh(np.exp(-0.2 * cdist(X, X, "sqeuclidean")))
    factor = vectors * np.sqrt(abs(values))
    assert_kkt_holds(1e-3, factor, problem, solve(create_features(factor), problem, Settings()))


@pytest.mark.parametrize("formulation", [*FORMULATIONS, "squared"], ids=repr)
@pytest.mark.parametrize("density", [1.0, 0.3])
def test_compiled_loop_takes_the_same_steps_as_python(formulation, density, monkeypatch):
    if use_gap := formulation == "squared":
        X, y = make_linear_data(300, 12, 2, density)
        problem = LinearObjective(2, squared=True).build_problem(0, y, np.ones(300), 5.0)
    else:
        X, problem = make_problem(formulation, 300, 12, density=density)
    compiled = solve(create_features(X), problem, Settings(max_iter=8), use_gap=use_gap)
    monkeypatch.setattr(newton, "suits_compiled_loop", lambda X: False)
    expected = solve(create_features(X), problem, Settings(max_iter=8), use_gap=use_gap)
    assert compiled.iteration_count == expected.iteration_count > 1
    np.testing.assert_allclose(compiled.w, expected.w, 0, 1e-7)
    np.testing.assert_allclose(compiled.beta, expected.beta, 0, 1e-7)


def test_warm_start_saves_iterations():
    X, problem = make_problem(CSVCFormulation(10.0), 500, 5)
    cold = solve(create_features(X), problem, Settings())
    warm = solve(create_features(X), problem, Settings(), cold.beta)
    assert_kkt_holds(1e-3, X, problem, warm)
    assert warm.iteration_count < cold.iteration_count / 2


@pytest.mark.parametrize(
    ("formulation", "scale", "settings", "status"),
    [
        (CSVCFormulation(1.0), 1, Settings(max_iter=2), TerminationStatus.MAX_ITER),
        (CSVCFormulation(1.0), 1, Settings(deadline=0), TerminationStatus.MAX_TIME),
        (CSVCFormulation(1e6), 1e6, Settings(), TerminationStatus.ROUNDING),
        (CSVCFormulation(np.inf), 1, Settings(), TerminationStatus.STALLED),
        (NuSVCFormulation(0.02), 1, Settings(), TerminationStatus.NO_MARGIN),
    ],
)
def test_early_stop_reports_its_status_and_stays_feasible(formulation, scale, settings, status):
    X, problem = make_problem(formulation, 200, 2)
    solution = solve(create_features(X * scale), problem, settings)
    assert solution.status == status
    assert (solution.beta.clip(problem.lower_bound, problem.upper_bound) == solution.beta).all()
    sums = np.add.reduceat(solution.beta, problem.offsets[:-1])
    assert abs(sums - problem.equality_rhs).max() <= 1e-13 * abs(solution.beta).sum()


@pytest.mark.parametrize("classes", [0, 2])
def test_incremental_dual_weights_match_a_full_product(classes):
    X, y = make_linear_data(400, 6, classes)
    objective = LinearObjective(classes, squared=True, epsilon=0.05)
    separable_loss = LocalSeparableLoss(
        create_features(X), objective.build_problem(0, y, np.linspace(1, 3, 400), 2.0), Settings()
    )
    w = np.ones(6)
    intercepts = np.zeros(1)
    separable_loss.set_proximal_center(w, intercepts)
    separable_loss.initialize(0.0)
    for step in (0.4, 1.0, 1.3):
        gradients = (
            w - separable_loss.compute_dual_weights(),
            -separable_loss.compute_segment_sums(),
        )
        w = w + step * separable_loss.compute_direction(*gradients)[0]
        separable_loss.take_step(step)
        assert separable_loss.statistics.active_set_changes
        np.testing.assert_allclose(
            separable_loss.compute_dual_weights(), separable_loss.loss.beta @ X, atol=1e-8
        )


def test_compiled_loop_matches_python_where_the_free_rows_lack_features(monkeypatch):
    X, problem = make_problem(CSVCFormulation(5.0), 150, 60, density=0.02)
    compiled = solve(create_features(X), problem, Settings(max_iter=12))
    monkeypatch.setattr(newton, "suits_compiled_loop", lambda X: False)
    expected = solve(create_features(X), problem, Settings(max_iter=12))
    assert compiled.iteration_count == expected.iteration_count > 1
    np.testing.assert_allclose(compiled.w, expected.w, 0, 1e-7)
