"""Training a linear SVM, for one value of C or along a path of values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from widemargin.data.features import (
    Features,
    compact_columns,
    compress_if_sparse,
    create_features,
    sample_evenly,
)
from widemargin.data.rows import DuplicateGroups, find_duplicates
from widemargin.gram.base import Gram
from widemargin.runtime.arrays import FeatureMatrix, Indices, Matrix, Vector, compute_sizes
from widemargin.runtime.costs import SECONDS_PER_SCATTER
from widemargin.runtime.memory import check_memory
from widemargin.runtime.parallel import ThreadPool, map_slices, single_threaded_blas
from widemargin.solvers.linear.crammer_singer.problem import CrammerSingerProblem
from widemargin.solvers.linear.crammer_singer.solver import solve_crammer_singer
from widemargin.solvers.linear.dispatch import MIN_THREADED_NNZ, solve_problems
from widemargin.solvers.linear.l1 import ProximalNewton
from widemargin.solvers.linear.optimality import (
    LinearSolution,
    compute_l2_penalty,
    compute_loss_and_gap,
    compute_residuals,
)
from widemargin.solvers.problem import DualProblem, Settings, TerminationStatus
from widemargin.training.formulations import CSVCFormulation, EpsilonSVRFormulation, SampleBatch

_COPY_BLOCK_ROWS = 4096  # of a few classes' weights, which fit in the cache
_MAX_DEDUPLICATED_VALUES = 2**16  # up to this size of X, merging duplicates costs almost nothing
# A time-limited fit first solves subsamples that grow by this ratio, to this gap.
_SUBSAMPLE_RATIO, _SUBSAMPLE_TOL = 8, 0.03
_MIN_SUBSAMPLE_ROWS = 500
_SIGNS = np.array([-1.0, 1.0])


@dataclass(frozen=True)
class LinearObjective:
    """The definition of a linear SVM, apart from C."""

    class_count: int  # zero for regression
    squared: bool  # whether the loss is squared
    epsilon: float = 0.0
    l1: bool = False
    crammer_singer: bool = False  # in place of one-vs-rest
    # None is an unpenalized intercept, 0 is none, and another value is a constant column's.
    intercept: float | None = None

    @property
    def function_count(self) -> int:
        return self.class_count if self.class_count > 2 else 1

    def build_problem(self, function: int, y: Vector, weights: Vector, C: float) -> DualProblem:
        """Return the dual problem of one decision function."""
        if self.crammer_singer:
            C *= 2  # with two classes the functions are opposites, and each is half of w
        if self.class_count:
            y = _SIGNS.take((y == (function if self.class_count > 2 else 1)).view(np.uint8))
        formulation = (
            CSVCFormulation(C) if self.class_count else EpsilonSVRFormulation(C, self.epsilon)
        )
        # A squared loss leaves the variables unbounded, and adds to K's diagonal instead.
        bound_weights = np.full(len(y), inf) if self.squared else weights
        samples = SampleBatch(np.arange(len(y)), y, bound_weights, np.array([0, len(y)]))
        return formulation.build_problem(samples, cast(Gram, None))._replace(
            diagonal=0.5 / C / weights if self.squared else None,
            has_equality_constraint=self.intercept is None,
        )


class LinearFit(NamedTuple):
    coef: Matrix  # [function, feature]
    intercepts: Vector
    gaps: Vector  # for each problem, as are the next two
    iteration_counts: Indices
    statuses: Indices
    compute_beta: Callable[[], Matrix]  # returns beta as [function, row of the caller's X]

    @classmethod
    def from_solutions(
        cls,
        W: Matrix,
        intercepts: Vector,
        solutions: list[LinearSolution],
        compute_beta: Callable[[], Matrix],
    ) -> "LinearFit":
        _, _, _, gaps, iteration_counts, statuses = zip(*solutions, strict=True)
        max_gaps = np.array([min(gap, 1.0) for gap in gaps])  # zero also bounds the objective
        counts = np.array(iteration_counts)
        return cls(W.T, intercepts, max_gaps, counts, np.array(statuses), compute_beta)


def train_path(
    X: FeatureMatrix,
    y: Vector,
    weights: Vector,
    objective: LinearObjective,
    Cs: Iterable[float],
    settings: Settings,
) -> Iterator[LinearFit]:
    """Yield a fit for each C, warm-started from the previous one, which suits ascending values.

    For classification, y holds class indices. A row of weight zero is absent, as in a fold.
    """
    _check_size(X, objective)
    feature_count = X.shape[1]
    groups = _group_rows(X, y, weights)
    X, used_columns = compact_columns(X)
    if objective.intercept:
        X = append_constant_column(X, objective.intercept)
    features = create_features(X)
    merged_weights = weights
    if groups is not None:
        features = features.take(groups.unique_rows)
        y = y[groups.unique_rows]
        merged_weights = groups.sum_weights(weights)
    center = np.zeros(features.shape[1])
    if objective.intercept is None:
        features, center = features.center_columns()
    features = compress_if_sparse(features, settings.thread_pool)
    solutions = None
    for C in Cs:
        with single_threaded_blas(), np.errstate(over="ignore", invalid="ignore"):
            problems = _ProblemSet(features, y, merged_weights, objective, float(C))
            solutions = problems.solve_within_deadline(settings, solutions)
            W, intercepts = stack_coefficients(
                solutions, center, objective.intercept, settings.thread_pool
            )
        if settings.deadline < inf and objective.intercept != 0:
            problems.fit_untrained_intercepts(solutions, W, intercepts)
        if used_columns is not None:
            compact_W = W
            W = np.zeros((feature_count, W.shape[1]))
            W[used_columns] = compact_W
        compute_beta = partial(_unmerge_beta, solutions, groups, weights)
        yield LinearFit.from_solutions(W, intercepts, solutions, compute_beta)


def append_constant_column(X: FeatureMatrix, value: float) -> FeatureMatrix:
    column = np.full((X.shape[0], 1), value)
    if isinstance(X, np.ndarray):
        return np.hstack([X, column])
    return sp.hstack([X, sp.csr_array(column)], format="csr")


def stack_coefficients(
    solutions: list[LinearSolution],
    center: Vector,
    constant_column: float | None,
    thread_pool: ThreadPool,
) -> tuple[Matrix, Vector]:
    """Return the intercepts and W as `[feature, function]`, the best layout for sparse products."""
    W = solutions[0].w
    if W.ndim == 1 and len(solutions) == 1:
        W = W[:, None].copy()
    elif W.ndim == 1:
        W = _stack_columns([solution.w for solution in solutions], thread_pool)
    if constant_column is None:
        intercepts = np.concatenate([solution.equality_multipliers for solution in solutions])
        if len(centered := center.nonzero()[0]):
            intercepts -= center[centered] @ W[centered]
    elif constant_column:
        W, intercepts = W[:-1], constant_column * W[-1]
    else:
        intercepts = np.zeros(W.shape[1])
    return np.ascontiguousarray(W), intercepts


class _ProblemSet(NamedTuple):
    """The problems of one fit: one for each function, or Crammer and Singer's single problem."""

    X: Features
    y: Vector
    weights: Vector
    objective: LinearObjective
    C: float

    def solve_within_deadline(
        self, settings: Settings, previous: list[LinearSolution] | None = None
    ) -> list[LinearSolution]:
        """Solve a subsample first, and keep its weights wherever the deadline leaves worse ones.

        Otherwise the first classes could use all the time, and leave the others with w = 0.
        """
        sample_size = len(self.y) // _SUBSAMPLE_RATIO
        if settings.deadline == inf or sample_size < _MIN_SUBSAMPLE_ROWS:
            return self._solve(settings, previous)
        rows = sample_evenly(len(self.y), sample_size)
        if self.objective.class_count:
            rows = np.union1d(rows, np.unique(self.y, return_index=True)[1])
        weights = self.weights[rows] * (self.weights.sum() / self.weights[rows].sum())
        subsample = self._replace(X=self.X.take(rows), y=self.y[rows], weights=weights)
        loose = replace(settings, tol=max(settings.tol, _SUBSAMPLE_TOL), report_progress=None)
        fallbacks = subsample.solve_within_deadline(loose)
        solutions = self._solve(settings, previous)
        for k, (solution, fallback) in enumerate(zip(solutions, fallbacks, strict=True)):
            if solution.status == TerminationStatus.MAX_TIME:
                key = partial(self._compute_objective, k, settings.thread_pool)
                _, w, intercepts, *_ = min(fallback, solution, key=key)
                # A lower primal objective keeps the gap valid as a bound.
                solutions[k] = solution._replace(w=w, equality_multipliers=intercepts)
        return solutions

    def fit_untrained_intercepts(
        self, solutions: list[LinearSolution], W: Matrix, intercepts: Vector
    ) -> None:
        """Where the deadline left a function at zero, predict the weighted mean of its targets."""
        for function in np.flatnonzero(~W.any(axis=0) & (intercepts == 0)).tolist():
            k = function % len(solutions)  # Crammer and Singer's functions are one problem
            if solutions[k].status == TerminationStatus.MAX_TIME:
                problem = self._build(function)
                box_sizes = problem.upper_bound - problem.lower_bound
                weights = box_sizes if problem.diagonal is None else 1 / problem.diagonal
                intercepts[function] = np.average(problem.linear_term, weights=weights)
                solutions[k] = solutions[k]._replace(error=inf)

    def _solve(
        self, settings: Settings, previous: list[LinearSolution] | None
    ) -> list[LinearSolution]:
        X, objective = self.X, self.objective
        starts: list[LinearSolution | None] = [None] * objective.function_count
        if previous:
            starts = [*previous]
        if problem := self._build_crammer_singer(settings.thread_pool):
            return [solve_crammer_singer(problem, settings, starts[0])]

        def solve_l1(function: int, settings: Settings) -> LinearSolution:
            return ProximalNewton(X, self._build(function), settings, starts[function]).solve()

        if objective.l1:
            return settings.map_parallel(solve_l1, range(len(starts)), X.nnz > MIN_THREADED_NNZ)
        has_intercept = objective.intercept is None
        return solve_problems(
            X, self._build, starts, settings, squared=objective.squared, has_intercept=has_intercept
        )

    def _build(self, function: int) -> DualProblem:
        return self.objective.build_problem(function, self.y, self.weights, self.C)

    def _build_crammer_singer(self, thread_pool: ThreadPool) -> CrammerSingerProblem | None:
        X, y, weights, objective, C = self
        if not objective.crammer_singer or objective.class_count <= 2:
            return None
        shape = objective.class_count, objective.intercept is None
        return CrammerSingerProblem(X, y.astype(np.intp), C * weights, *shape, thread_pool)

    def _compute_objective(
        self, k: int, thread_pool: ThreadPool, solution: LinearSolution
    ) -> float:
        """Return the primal objective of problem k."""
        _, w, intercepts, *_ = solution
        if crammer_singer := self._build_crammer_singer(thread_pool):
            margins = crammer_singer.compute_margins(np.vstack([w, intercepts]))
            loss = float(crammer_singer.costs @ margins.max(axis=1))
        else:
            problem = self._build(k)
            w = np.ascontiguousarray(w)
            residuals = compute_residuals(self.X, problem, w, intercepts, thread_pool)
            loss = compute_loss_and_gap(problem, np.zeros(len(self.y)), residuals, thread_pool)[0]
        return float(loss + (abs(w).sum() if self.objective.l1 else compute_l2_penalty(w)))


def _check_size(X: FeatureMatrix, objective: LinearObjective) -> None:
    row_count, feature_count = X.shape
    function_count = objective.function_count
    row_values = row_count * (16 + function_count * (8 if objective.crammer_singer else 1))
    weight_values = (feature_count + min(feature_count, X.size)) * (function_count + 1)
    check_memory(
        8 * (row_values + weight_values + 2 * X.size),
        f"A linear SVM of {row_count:,} rows, {feature_count:,} columns and "
        f"{function_count:,} functions",
        "Use fewer rows, columns or classes.",
    )


def _group_rows(X: FeatureMatrix, y: Vector, weights: Vector) -> DuplicateGroups | None:
    """Return the rows of nonzero weight, or None for all rows in their order.

    Small X has its duplicates merged, so that repeating a row is bitwise equal to weighting it.
    """
    if X.size <= _MAX_DEDUPLICATED_VALUES:
        return find_duplicates(X, y, weights.nonzero()[0])
    return None if weights.all() else DuplicateGroups.from_unmerged_rows(weights.nonzero()[0])


def _stack_columns(vectors: list[Vector], thread_pool: ThreadPool) -> Matrix:
    """Compute `np.column_stack(vectors)` in blocks that stay in the cache."""
    out = np.empty((len(vectors[0]), len(vectors)))

    def copy_slice(rows: slice) -> None:
        for start in range(rows.start, rows.stop, _COPY_BLOCK_ROWS):
            block = slice(start, min(start + _COPY_BLOCK_ROWS, rows.stop))
            for column, vector in enumerate(vectors):
                out[block, column] = vector[block]

    map_slices(thread_pool, len(out), out.size * SECONDS_PER_SCATTER, copy_slice)
    return out


def _unmerge_beta(
    solutions: list[LinearSolution], groups: DuplicateGroups | None, weights: Vector
) -> Matrix:
    """Split each merged row's beta among its duplicates, in proportion to their weights."""
    merged = np.vstack([solution.beta.T for solution in solutions])
    if groups is None:
        return merged
    per_weight = (merged / groups.sum_weights(weights)).repeat(
        compute_sizes(groups.offsets), axis=1
    )
    beta = np.zeros((len(merged), len(weights)))
    beta[:, groups.row_indices] = per_weight * weights[groups.row_indices]
    return beta
