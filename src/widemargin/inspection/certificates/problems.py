"""Reconstruction of a fitted model's dual problems from its training data."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from sklearn.utils.extmath import row_norms

from widemargin.estimators.decision_model import ALL, DecisionModel
from widemargin.inspection.certificates.optimality import (
    BOUND_RTOL,
    CandidateSolution,
    OptimalityReport,
    round_to_bounds,
)
from widemargin.inspection.models import compute_training_scores
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Indices,
    Matrix,
    Vector,
    compute_offsets,
    to_dense,
)
from widemargin.runtime.parallel import ThreadPool, resolve_thread_count
from widemargin.solvers.problem import DualProblem, Settings
from widemargin.training import formulations
from widemargin.training.linear import LinearObjective, train_path
from widemargin.training.linear_classification import MultilabelObjective
from widemargin.training.multiclass import (
    MulticlassStrategy,
    MultiOutput,
    OneVsOne,
    OneVsRest,
    SingleProblem,
)

SAME_DATA_HINT = (
    "certify needs the X, y and sample_weight that the model was fitted on, in that order."
)
REFIT_TOL_SCALE = 0.01  # so that nearly all of a linear model's gap is due to the model


class ProblemIndexMap(NamedTuple):
    """Maps the samples of all problems to a matrix `[output, row]` with `dual_coef_`'s layout."""

    samples: formulations.SampleBatch
    output_indices: Indices
    shape: tuple[int, int]

    @classmethod
    def from_targets(cls, y: Vector, weights: Vector, classes: Any, pairwise: bool) -> Self:
        """`y` holds class indices, unless `classes` is None. Rows of weight zero are omitted."""
        rows = np.flatnonzero(weights)
        strategy: MulticlassStrategy
        if classes is None or len(classes) == 2:
            strategy = SingleProblem(y[rows] if classes is None else 2 * y[rows] - 1)
        else:
            rows = rows[y[rows].argsort(kind="stable")]
            strategy = (OneVsOne if pairwise else OneVsRest)(np.bincount(y[rows].astype(np.intp)))
        return cls._from_strategy(strategy, rows, weights)

    @classmethod
    def from_outputs(cls, Y: Matrix, weights: Vector, class_weight: Matrix | None) -> Self:
        """Map a problem for each column of Y. `class_weight` is `[label, is_present]`."""
        rows = np.flatnonzero(weights)
        index_map = cls._from_strategy(MultiOutput(Y[rows]), rows, weights)
        if class_weight is not None:
            samples = index_map.samples
            samples.weights[:] *= class_weight[samples.outputs, (samples.y > 0).astype(np.intp)]
        return index_map

    @classmethod
    def _from_strategy(cls, strategy: MulticlassStrategy, rows: Indices, weights: Vector) -> Self:
        sample_indices, targets, output_indices = strategy.gather_samples(ALL)
        rows = rows[sample_indices]
        offsets = compute_offsets(strategy.sizes)
        samples = formulations.SampleBatch(
            rows, targets, weights[rows], offsets, outputs=output_indices
        )
        return cls(samples, output_indices, (strategy.output_count, len(weights)))

    def gather(self, matrix: Matrix) -> Vector:
        return matrix[self.output_indices, self.samples.row_indices]

    def scatter(self, values: Any, fill_value: float = 0) -> Any:
        """Return the samples' values as `[row, output]`, or as `[row]` if there is one output."""
        matrix = np.full(self.shape[::-1], fill_value, values.dtype)
        matrix[self.samples.row_indices, self.output_indices] = values
        return matrix[:, 0] if self.shape[0] == 1 else matrix


def evaluate_kernel_model(
    model: DecisionModel, X: Any, y: Vector, index_map: ProblemIndexMap
) -> OptimalityReport:
    """Evaluate `dual_coef_` and `intercept_` as a solution, at the scale of `dual_coef_`."""
    samples = index_map.samples
    coefficients = np.zeros(index_map.shape)
    coefficients[:, model.support] = to_dense(model.estimator.dual_coef_)
    beta = index_map.gather(coefficients)
    scores = index_map.gather(compute_training_scores(model, X, y))
    problem = _build_equivalent_problem(
        model.estimator._create_formulation(), samples, beta, scores
    )
    residuals = problem.linear_term - scores
    intercepts = model.intercepts
    if model.is_svdd:  # half of its problem is a one-class problem with sum(beta) = 1
        problem = problem._replace(
            linear_term=model.expansion.compute_diagonal(X)[samples.row_indices] / 2,
            upper_bound=problem.upper_bound / problem.equality_rhs,
            equality_rhs=np.ones(1),
        )
        residuals, intercepts = residuals / 2, intercepts / 2
    if model.weights is None:
        kernel_products = problem.linear_term - residuals - samples.repeat_per_sample(intercepts)
        penalties = [samples.sum_per_problem(beta * kernel_products) / 2] * 2
        score_errors = np.zeros(len(intercepts))
    else:
        # Scores come from `coef_`, so w = sum(beta * x) is one more KKT condition to verify. Its
        # terms can be far larger than w, which makes float64 too coarse for the sum.
        dual_weights = model.compute_dual_weights(np.longdouble)
        penalties = [row_norms(w, squared=True) / 2 for w in (model.weights, dual_weights)]
        weight_errors = dual_weights - sp.csr_array(model.weights)
        error_model = replace(model, weights=weight_errors, intercepts=0 * intercepts)
        errors = index_map.gather(compute_training_scores(error_model, X, y))
        score_errors = np.maximum.reduceat(abs(errors), samples.offsets[:-1])
    beta = round_to_bounds(beta, problem)
    candidate = CandidateSolution(problem, beta, residuals, intercepts, *penalties)
    if np.count_nonzero(beta) < np.count_nonzero(coefficients) or not candidate.is_feasible():
        raise ValueError(
            "The model's coefficients do not fit the bounds that these labels, weights and "
            f"parameters set. {SAME_DATA_HINT}"
        )
    report = candidate.evaluate_optimality()
    if model.is_svdd:
        halved = ("primal", "dual", "intercept_ranges", "signed_slack")
        report = report._replace(**{name: 2 * getattr(report, name) for name in halved})
    return report._replace(violations=np.maximum(report.violations, score_errors))


def _build_equivalent_problem(
    formulation: Any, samples: formulations.SampleBatch, beta: Vector, scores: Vector
) -> DualProblem:
    """Return the problem in `beta`. A nu formulation becomes the C one with the same solution."""
    weights, y = samples.weights, samples.y
    total_weights = samples.sum_per_problem(weights)
    equality_rhs = np.zeros(len(total_weights))
    epsilon = 0.0
    match formulation:
        case formulations.OneClassFormulation(nu=nu):
            y = np.zeros(len(y))
            equality_rhs = nu * total_weights
            lower, upper = np.zeros(len(y)), weights
        case formulations.EpsilonSVRFormulation(C=C, epsilon=epsilon):
            lower, upper = -C * weights, C * weights
        case formulations.QuantileFormulation(C=C, quantiles=quantiles):
            upper = C * quantiles[samples.outputs] * weights
            lower = C * (quantiles[samples.outputs] - 1) * weights
        case formulations.NuSVRFormulation(C=C):
            lower, upper = -C * weights, C * weights
            epsilon = _estimate_epsilon(y - scores, beta, upper)
        case formulations.HardMarginFormulation():
            lower, upper = np.where(y > 0, 0, -np.inf), np.where(y > 0, np.inf, 0)
        case formulations.NuSVCFormulation(nu=nu):
            costs = samples.sum_per_problem(abs(beta)) / (nu * total_weights)
            lower, upper = (
                samples.repeat_per_sample(costs) * weights * [y.clip(max=0), y.clip(min=0)]
            )
        case _:
            lower, upper = formulation.C * weights * [y.clip(max=0), y.clip(min=0)]
    return DualProblem(
        samples.row_indices, y, lower, upper, samples.offsets, equality_rhs, epsilon=epsilon
    )


def _estimate_epsilon(residuals: Vector, beta: Vector, bounds: Vector) -> float:
    """Return the midpoint of the largest unbounded residual and the smallest support vector's."""
    inner = abs(residuals[abs(beta) < bounds * (1 - BOUND_RTOL)]).max(initial=0)
    outer = (np.sign(beta) * residuals)[beta != 0]
    return max(float(inner + outer.min()) / 2, 0.0) if len(outer) else float(inner)


def evaluate_linear_model(
    model: DecisionModel,
    X: FeatureMatrix,
    y: Vector,
    weights: Vector,
    objective: LinearObjective,
    index_map: ProblemIndexMap,
) -> OptimalityReport:
    """Evaluate `LinearSVC` or `LinearSVR`, which keep no multipliers.

    The problem is solved again to obtain some. That needs no trust in the solver, since any
    feasible beta gives a valid lower bound.
    """
    estimator, samples = model.estimator, index_map.samples
    with ThreadPool(resolve_thread_count(estimator.n_jobs)) as thread_pool:
        settings = Settings(tol=REFIT_TOL_SCALE * estimator.tol, thread_pool=thread_pool)
        (fit,) = train_path(X, y, weights, objective, [estimator.C], settings)
    beta = fit.compute_beta()
    functions = DecisionModel.from_estimator(estimator)  # for each class, even if `model.pairwise`
    w = functions.weights
    dual_w = beta @ X
    intercepts = functions.intercepts
    if objective.intercept:  # the intercept is the weight of a constant column of this value
        w = np.column_stack([w, intercepts / objective.intercept])
        dual_w = np.column_stack([dual_w, beta.sum(axis=1) * objective.intercept])
    if objective.l1:  # whose dual has the constraint |X' beta| <= 1 instead of a penalty
        beta = beta / abs(dual_w).max(axis=1, keepdims=True).clip(min=1)
        penalties = abs(w).sum(axis=1), np.zeros(len(w))
    else:
        penalties = (w**2).sum(axis=1) / 2, (dual_w**2).sum(axis=1) / 2
    scores = functions.compute_scores(X)
    if model.pairwise:
        rows = samples.row_indices
        costs = estimator.C * samples.weights
        return _evaluate_crammer_singer(scores[rows], beta.T[rows], samples.y, costs, *penalties)
    if isinstance(objective, MultilabelObjective):
        objective = objective.binary
    # Each class against the rest is a binary problem, so one call builds them all.
    targets = (samples.y > 0).astype(np.float64) if objective.class_count else samples.y
    binary = replace(objective, class_count=min(objective.class_count, 2))
    problem = binary.build_problem(0, targets, samples.weights, estimator.C)
    problem = problem._replace(offsets=samples.offsets, equality_rhs=np.zeros(len(w)))
    residuals = problem.linear_term - index_map.gather(scores.T)
    beta = round_to_bounds(index_map.gather(beta), problem)
    return CandidateSolution(problem, beta, residuals, intercepts, *penalties).evaluate_optimality()


def _evaluate_crammer_singer(
    scores: Matrix,
    beta: Matrix,
    y: Vector,
    costs: Vector,
    primal_penalties: Vector,
    dual_penalties: Vector,
) -> OptimalityReport:
    """Evaluate the joint problem, in which a row's loss is its largest one against any class."""
    true_class = np.arange(len(y)), y.astype(np.intp)
    losses = 1 + scores - scores[true_class][:, None]
    losses[true_class] = -np.inf
    signed_slack = losses.max(axis=1)
    losses[true_class] = 0
    primal = primal_penalties.sum() + costs @ signed_slack.clip(0)
    dual = beta[true_class].sum() - dual_penalties.sum()
    # A row's simplex weights may be nonzero only for the classes with the largest loss.
    is_active = beta < 0
    is_active[true_class] = beta[true_class] < costs * (1 - BOUND_RTOL)
    violation = (signed_slack.clip(0) - losses.min(axis=1, where=is_active, initial=np.inf)).max()
    totals = np.array([[primal], [dual], [violation]])
    return OptimalityReport._make(
        [*totals, np.full((1, 2), np.nan), beta[true_class], signed_slack]
    )
