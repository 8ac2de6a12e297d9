"""Builds and solves the dual problems of a multiclass strategy, and collects their coefficients.

One run trains every fold for every formulation on a regularisation path. A plain fit has one fold
and one formulation.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from widemargin.gram.base import Gram
from widemargin.gram.tiled import TiledGram
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Indices,
    Matrix,
    Vector,
    compute_offsets,
    compute_sizes,
    find_max,
)
from widemargin.runtime.memory import check_memory
from widemargin.solvers.problem import DualProblem, Point, Settings
from widemargin.solvers.smo.decomposition import (
    CACHING_THRESHOLD_SECONDS,
    get_single_working_set_size,
)
from widemargin.solvers.smo.solver import solve, split_into_batches, store_shared_values
from widemargin.training.formulations import Formulation, SampleBatch, estimate_kernel_spread
from widemargin.training.multiclass import CoefficientLayout, MulticlassStrategy
from widemargin.training.progress import track_batches
from widemargin.training.shared_rows import solve_shared_rows
from widemargin.training.training_set import KernelData

# Estimates, used only to reject a fit that cannot be held in memory.
BYTES_PER_VARIABLE = 200
BYTES_PER_COEFFICIENT = 40
BYTES_PER_PROBLEM = 100
MAX_RESCALE_RATIO = 16  # after a larger increase of C, too few variables stay at their bounds
# Limits on a batch of problems that share their rows. The first bounds the solver's memory.
MAX_SHARED_PROBLEMS = 64
MAX_SHARED_TOL_RATIO = 1000  # between their tolerances, since all must reach the smallest


class FitResult(NamedTuple):
    """The model of one fold and one formulation."""

    support: Indices  # indices of unique rows, ascending
    coef: Matrix  # [output, support vector]
    costs: Matrix  # the bound on each |coef| for a sample of weight 1
    intercepts: Vector  # for each problem, as are the next three fields
    violations: Vector
    iteration_counts: Indices
    statuses: Indices
    w: FeatureMatrix | None  # [problem, column of `KernelData.X`], for the linear kernel
    tol_scale: float = 1.0  # the largest factor on `tol` in any problem
    # For a fold of a single problem, the solver's final point on every unique row.
    point: Point | None = None


class Trainer:
    """Trains a model for each formulation on a path and each row of `weights[fold, unique row]`.

    After `run`, `violations`, `iteration_counts` and `statuses` are `[step, fold, problem]`.
    """

    def __init__(
        self, strategy: MulticlassStrategy, kernel_data: KernelData, weights: Matrix
    ) -> None:
        self.strategy = strategy
        self.kernel_data = kernel_data
        self.weights = weights

    def run(
        self,
        path: Sequence[Formulation],
        settings: Settings,
        warm_start: Point | None = None,
        keep_final_point: bool = False,
    ) -> None:
        """Solve the formulations in order, each from the solution of the previous one.

        They must be of one type. `warm_start` holds a previous model's coefficients, as
        `[output, unique row]`. With `keep_final_point`, `final_point` holds the first fold's last
        model in that form, with its kernel products.
        """
        shape = len(path), len(self.weights), len(self.strategy.sizes)
        self._check_memory(*shape)
        # In text data most samples are support vectors, so a cold start needs every kernel value.
        rereads_rows = shape[2] > (MAX_SHARED_PROBLEMS if self.strategy.shares_rows else 2)
        if rereads_rows and warm_start is None and self.kernel_data.gram.prefers_inverted_index:
            self.kernel_data = self.kernel_data.store_if_expensive(settings)
        gram = self.kernel_data.gram
        self._kernel_spread = estimate_kernel_spread(gram, self.kernel_data.row_indices)
        self._intercepts, self.violations, self._tol_scales = map(np.empty, [shape] * 3)
        self.iteration_counts, self.statuses = np.empty(shape, np.intp), np.empty(shape, np.intp)
        # For each (step, fold), every batch's nonzeros: outputs, unique rows, coef and costs.
        self._nonzeros: dict[tuple[int, int], list[tuple[Indices, Indices, Vector, Vector]]] = {
            (step, fold): [] for step in range(shape[0]) for fold in range(shape[1])
        }
        self._primal_weights: dict[tuple[int, int], dict[int, Vector]] = defaultdict(dict)
        self._fold_points: dict[tuple[int, int], Point] = {}
        point_shape = 3, self.strategy.output_count, self.weights.shape[1]
        self.final_point = Point(*np.zeros(point_shape)) if keep_final_point else None
        if shape[2] > 1 and warm_start is None:
            gram = self._store_shared_values(path[-1], settings)
        if self.strategy.shares_rows:
            batches = self._split_shared_problems(path[0])
        else:
            batches = split_into_batches(gram, self.strategy.sizes, len(self.weights))
        finish_batch = track_batches(settings, len(batches))

        def run_batch(problems: slice, settings: Settings) -> None:
            self._run_batch(problems, path, settings, warm_start)
            finish_batch()

        settings.map_parallel(run_batch, batches, gram.thread_safe)

    def get_result(self, step: int = 0, fold: int = 0) -> FitResult:
        index = step, fold
        if self.strategy.output_count == 1:  # one problem, whose rows are ascending
            ((_, support, coef, costs),) = self._nonzeros[index]
            coef, costs = coef[None], costs[None]
        else:
            outputs, rows, *values = map(np.concatenate, zip(*self._nonzeros[index], strict=True))
            is_support = np.bincount(rows) > 0
            support = is_support.nonzero()[0]
            columns = compute_offsets(is_support)[rows]
            coef, costs = (np.zeros((self.strategy.output_count, len(support))) for _ in values)
            coef[outputs, columns], costs[outputs, columns] = values
        return FitResult(
            support,
            coef,
            costs,
            self._intercepts[index],
            self.violations[index],
            self.iteration_counts[index],
            self.statuses[index],
            self._compute_linear_weights(support, coef, self._primal_weights[index]),
            find_max(self._tol_scales[index]),
            self._fold_points.get(index),
        )

    def get_layout(self, support: Indices) -> CoefficientLayout:
        return CoefficientLayout(self.strategy.count_per_group(support), self.strategy.pairwise)

    def _check_memory(self, step_count: int, fold_count: int, problem_count: int) -> None:
        """Assume that every row is a support vector, as is nearly true with many classes."""
        row_count = self.weights.shape[1]
        shared_count = min(problem_count, MAX_SHARED_PROBLEMS) if self.strategy.shares_rows else 1
        variable_count = fold_count * shared_count * find_max(self.strategy.sizes)
        solver_bytes = BYTES_PER_VARIABLE * variable_count
        coef_bytes = BYTES_PER_COEFFICIENT * self.strategy.output_count * row_count
        check_memory(
            solver_bytes
            + step_count * (coef_bytes + BYTES_PER_PROBLEM * problem_count * fold_count),
            f"Training {problem_count * fold_count * step_count:,} problems on {row_count:,} "
            "unique rows",
            "Use fewer classes, folds or grid points, train on a sample, or try LinearSVC.",
        )

    def _store_shared_values(self, formulation: Formulation, settings: Settings) -> Gram:
        """Store the Gram matrix if that is cheaper than each problem computing its own part."""
        gram, row_indices, _, features, _ = self.kernel_data
        sizes = self.strategy.sizes
        is_expensive = gram.seconds_per_value > CACHING_THRESHOLD_SECONDS
        if is_expensive and isinstance(gram, TiledGram) and not features:
            problem = formulation.build_problem(self._gather_samples(slice(0, 1))[0], gram)
            copy_count = len(self.weights) * (len(sizes) if self.strategy.shares_rows else 1)
            problem = problem._replace(fold_count=copy_count)
            gram = store_shared_values(gram, problem, sizes, len(row_indices), settings)
            self.kernel_data = self.kernel_data._replace(gram=gram)
        return gram

    def _split_shared_problems(self, formulation: Formulation) -> list[slice]:
        """Return batches of consecutive problems whose tolerances are of a similar size."""
        tol_scales = self._compute_tol_scales(formulation, slice(0, len(self.strategy.sizes)))
        edges = [0]
        for index in range(1, len(tol_scales)):
            scales = tol_scales[edges[-1] : index + 1]
            is_mixed = max(scales) > MAX_SHARED_TOL_RATIO * min(scales)
            if is_mixed or len(scales) > MAX_SHARED_PROBLEMS:
                edges.append(index)
        return [slice(*edge) for edge in pairwise([*edges, len(tol_scales)])]

    def _compute_tol_scales(self, formulation: Formulation, problems: slice) -> list[float]:
        """Return the factor on `tol` that each problem would have in a separate fit."""
        return [
            formulation.compute_tol_scale(self._gather_samples(slice(index, index + 1))[0])
            for index in range(problems.start, problems.stop)
        ]

    def _gather_samples(self, problems: slice) -> tuple[SampleBatch, Indices, Indices]:
        """Return the samples of all folds, and the unique rows and the outputs of one fold."""
        fold_count = len(self.weights)
        rows, y, outputs = self.strategy.gather_samples(problems)
        samples = SampleBatch(
            row_indices=_repeat_array(self.kernel_data.row_indices[rows], fold_count),
            y=_repeat_array(y, fold_count),
            weights=self.weights.take(rows, axis=1).ravel(),
            offsets=compute_offsets(_repeat_array(self.strategy.sizes[problems], fold_count)),
            kernel_spread=self._kernel_spread,
            outputs=_repeat_array(outputs, fold_count) if self.strategy.shares_rows else 0,
        )
        return samples, rows, outputs

    def _run_batch(
        self,
        problems: slice,
        path: Sequence[Formulation],
        settings: Settings,
        warm_start: Point | None,
    ) -> None:
        """Solve the path for a range of problems, with a copy of the problems for each fold."""
        gram, _, _, features, _ = self.kernel_data
        fold_count = len(self.weights)
        samples, rows, outputs = self._gather_samples(problems)
        problem_count = problems.stop - problems.start
        # To the solver, problems with the same rows are folds, which share every kernel value.
        copy_count = fold_count * (problem_count if self.strategy.shares_rows else 1)
        point = previous_problem = None
        for step, formulation in enumerate(path):
            problem = formulation.build_problem(samples, gram)._replace(fold_count=copy_count)
            if point and previous_problem:
                point = rescale_warm_start(point, previous_problem, problem)
            elif warm_start:
                fields = (field[outputs, rows] for field in warm_start if field is not None)
                point = Point(*(np.tile(field, fold_count) for field in fields))
                point = formulation.build_warm_start(samples, problem, point)
            if self.strategy.shares_rows:
                tol_scale = min(self._compute_tol_scales(formulation, problems))
            else:
                tol_scale = formulation.compute_tol_scale(samples)
            tol = settings.tol * tol_scale
            scaled_settings = settings if tol == settings.tol else replace(settings, tol=tol)
            solve_batch = solve_shared_rows if self.strategy.shares_rows else solve
            solution = solve_batch(gram, problem, scaled_settings, point, features)
            point = solution.point
            previous_problem = problem

            if warm_start or step:
                model = formulation.extract_model(samples, solution)
            else:
                model = formulation.extract_cold_start_model(samples, solution)
            violations = solution.violations
            if problem.scale_tol_by_margin:
                violations = violations * model.scales
            index = np.s_[step, :, problems]
            self._tol_scales[index] = tol_scale
            self._intercepts[index] = model.intercepts.reshape(fold_count, -1)
            self.violations[index] = violations.reshape(fold_count, -1)
            self.iteration_counts[index] = solution.iteration_counts.reshape(fold_count, -1)
            self.statuses[index] = solution.statuses.reshape(fold_count, -1)
            costs = samples.repeat_per_sample(model.costs) * model.cost_factors
            for fold in range(fold_count):
                coef = model.coef[fold * len(rows) : (fold + 1) * len(rows)]
                nonzero = (coef != 0).nonzero()[0]
                fold_costs = costs[fold * len(rows) :][nonzero]
                self._nonzeros[step, fold].append(
                    (outputs[nonzero], rows[nonzero], coef[nonzero], fold_costs)
                )
            has_one_problem = fold_count > 1 and len(self.strategy.sizes) == 1
            if has_one_problem and formulation.coef_is_beta and not solution.statuses.any():
                fields = (field.reshape(fold_count, -1).copy() for field in point)
                for fold, fold_fields in enumerate(zip(*fields, strict=True)):
                    self._fold_points[step, fold] = Point(*fold_fields)
            for batch_index, w in solution.primal_weights.items():
                fold, offset = divmod(batch_index, problem_count)
                scale = 1.0 if model.scales is None else model.scales[batch_index]
                self._primal_weights[step, fold][problems.start + offset] = scale * w
        if self.final_point:
            point = solution.point if formulation.coef_is_beta else Point(model.coef, np.nan, 0)
            for matrix, field in zip(self.final_point, point, strict=True):
                matrix[outputs, rows] = np.broadcast_to(field, len(samples.y))[: len(rows)]

    def _compute_linear_weights(
        self, support: Indices, coef: Matrix, primal_weights: dict[int, Vector]
    ) -> FeatureMatrix | None:
        """Return w for the linear kernel. The solver's `primal_weights` are more accurate."""
        if self.kernel_data.X is None:
            return None
        w = self.get_layout(support).compute_linear_weights(coef, self.kernel_data.X[support])
        if primal_weights and sp.issparse(w):
            rows = [
                sp.csr_array(primal_weights[index][None]) if index in primal_weights else w[[index]]
                for index in range(w.shape[0])
            ]
            return sp.vstack(rows, format="csr")
        for index, row in primal_weights.items():
            w[index] = row
        return w


def _repeat_array(values: np.ndarray, count: int) -> np.ndarray:
    """As `np.tile`, but with no copy for a `count` of 1."""
    return values if count == 1 else np.concatenate([values] * count)


def rescale_warm_start(point: Point, previous: DualProblem, problem: DualProblem) -> Point:
    """Return an initial point for `problem` from `point`, the solution for a smaller C.

    A free variable changes little with C, and a bounded one tends to stay at its bound. So each
    problem whose support vectors are mostly bounded is multiplied by the ratio of the two Cs. That
    preserves sum(beta) = 0 and needs no kernel evaluation.
    """
    ratio = float(
        (problem.upper_bound.max() - problem.lower_bound.min())
        / (previous.upper_bound.max() - previous.lower_bound.min())
    )
    is_one_working_set = problem.sizes.max() <= get_single_working_set_size(problem.fold_count)
    if is_one_working_set or not 1 < ratio <= MAX_RESCALE_RATIO or problem.equality_rhs.any():
        return point
    is_support = point.beta != 0
    is_bounded = is_support & (
        (point.beta == previous.lower_bound) | (point.beta == previous.upper_bound)
    )
    bounded_counts, support_counts = (
        compute_sizes(mask.nonzero()[0].searchsorted(problem.offsets))
        for mask in (is_bounded, is_support)
    )
    factors = np.where(2 * bounded_counts > support_counts, ratio, 1.0).repeat(problem.sizes)
    # Assign the bounds exactly, because a rounded product could be just inside them.
    bounds = np.where(point.beta > 0, problem.upper_bound, problem.lower_bound)
    beta = np.where(is_bounded & (factors > 1), bounds, factors * point.beta)
    return Point(beta, factors * point.kernel_product, factors * point.error_bound)
