"""The SVM formulations. Each builds a `DualProblem` and extracts the model from its solution.

The variables are signed, beta_i = y_i alpha_i, and a sample's weight scales its bounds.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from widemargin.gram.base import Gram, RaggedIndices
from widemargin.runtime.arrays import (
    Indices,
    Matrix,
    Vector,
    compute_sizes,
    concatenate_ranges,
)
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import DualProblem, Point, Solution, TerminationStatus

SPREAD_SAMPLE_COUNT = 16  # 120 pairs give the order of magnitude, which is all that `tol` needs
# `tol` is relative to the variation that this many coefficients at their bounds give the decision
# function, where that is below 1. Otherwise a nearly constant kernel meets `tol` at any point.
REFERENCE_COEFFICIENT_COUNT = 30
MIN_RELATIVE_TOL_SCALE = 1e-9  # times the largest |y|; float64 cannot resolve a tighter tolerance
# Above this kernel spread, the one-class formulations use a relative tolerance.
LARGE_KERNEL_SPREAD = 1e6


class SampleBatch(NamedTuple):
    """The concatenated samples of a batch of problems.

    Problem p has the samples `offsets[p] : offsets[p + 1]`. For nu-SVC and the hard margin, those
    with y = +1 must precede those with y = -1.
    """

    row_indices: Indices  # into the Gram matrix
    y: Vector
    weights: Vector
    offsets: Indices
    kernel_spread: float = 1.0  # from `estimate_kernel_spread`
    outputs: Any = 0  # each sample's output, if the problems share their rows

    def sum_per_problem(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(values, self.offsets[:-1])

    def repeat_per_sample(self, values: NDArray[Any]) -> NDArray[Any]:
        """Repeat each problem's value for each of its samples."""
        return values.repeat(compute_sizes(self.offsets))

    def estimate_output_scale(self, C: float) -> float:
        """Return the variation of K @ beta from `REFERENCE_COEFFICIENT_COUNT` bounded variables."""
        mean_bound = C * float(np.add.reduce(self.weights)) / len(self.weights)
        return REFERENCE_COEFFICIENT_COUNT * mean_bound * self.kernel_spread


def estimate_kernel_spread(gram: Gram, row_indices: Indices) -> float:
    """Return a typical value of |phi(x) - phi(z)|^2 / 2 for two of the rows.

    It is proportional to the kernel and ignores a constant term. The lower quartile is robust to
    outliers and distant clusters. A kernel that is constant to within rounding gives 1.
    """
    step = max(len(row_indices) // SPREAD_SAMPLE_COUNT, 1)
    rows = RaggedIndices.from_array(row_indices[::step][:SPREAD_SAMPLE_COUNT].copy())
    block = np.empty((len(rows.indices), SPREAD_SAMPLE_COUNT))
    gram.compute_block(rows, rows, block, ThreadPool())
    block = block[:, : len(block)]
    half_diagonal = block.diagonal() * 0.5
    mean_diagonal = half_diagonal + half_diagonal[:, None]
    distances = abs(mean_diagonal - block)
    distances = distances[distances > 1e-15 * abs(mean_diagonal)]
    distances.sort()
    return float(distances[len(distances) // 4]) if len(distances) else 1.0


class DualCoefficients(NamedTuple):
    """Each problem's decision function, `sum(coef * k(x, sample)) + intercept`."""

    coef: Vector  # for each sample
    intercepts: Vector
    costs: Vector  # each problem's bound on |coef| for a sample of weight 1
    scales: Any = None  # each problem's coef / beta, or None if they are equal
    cost_factors: Any = 1.0  # on `costs`, for each sample


class Formulation(ABC):
    coef_is_beta: ClassVar = False

    @abstractmethod
    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem: ...

    @abstractmethod
    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients: ...

    def extract_cold_start_model(
        self, samples: SampleBatch, solution: Solution
    ) -> DualCoefficients:
        """As `extract_model`, but predict the baseline where `max_time` expired before any step."""
        model = self.extract_model(samples, solution)
        if not np.count_nonzero(solution.statuses):
            return model
        is_untrained = solution.statuses == TerminationStatus.MAX_TIME
        is_untrained &= solution.iteration_counts == 0
        for index, w in solution.primal_weights.items():
            is_untrained[index] &= not w.any()  # Newton's method may have solved a subsample
        if not is_untrained.any() or (baselines := self.compute_baselines(samples)) is None:
            return model
        return model._replace(
            coef=np.where(samples.repeat_per_sample(is_untrained), 0.0, model.coef),
            intercepts=np.where(is_untrained, baselines, model.intercepts),
        )

    def build_warm_start(self, samples: SampleBatch, problem: DualProblem, model: Point) -> Point:
        """Return an initial point from `model.beta`, a previous model's coef for each sample."""
        if self.coef_is_beta:
            return model
        # One bound of each variable is zero. Rescale each segment to its equality constraint.
        bounds = problem.lower_bound + problem.upper_bound
        beta = model.beta * (model.beta * bounds > 0)
        sums = np.add.reduceat(beta, problem.offsets[:-1])
        factors = np.divide(problem.equality_rhs, sums, np.zeros(len(sums)), where=sums != 0)
        beta *= factors.repeat(compute_sizes(problem.offsets))
        # A variable that was at its bound must not become free through the rescaling.
        return Point(np.where(abs(beta) > 0.95 * abs(bounds), bounds, beta))

    def compute_tol_scale(self, samples: SampleBatch) -> float:
        """Return the factor that converts `tol` to the units of the problem's gradient."""
        return 1.0

    def compute_baselines(self, samples: SampleBatch) -> Vector | None:
        """Return each problem's constant prediction, or None if there are no targets.

        It is the weighted mean of y, whose sign is that of the majority class.
        """
        totals = samples.sum_per_problem(samples.weights)
        return samples.sum_per_problem(samples.weights * samples.y) / np.where(totals, totals, 1.0)


@dataclass(frozen=True)
class CSVCFormulation(Formulation):
    """C-SVC: minimise |w|^2 / 2 + C * the weighted hinge loss."""

    coef_is_beta: ClassVar = True
    C: float

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        bounds = _compute_signed_bounds(samples.y, self.C * samples.weights)
        equality_rhs = np.zeros(len(samples.offsets) - 1)
        return DualProblem(samples.row_indices, samples.y, *bounds, samples.offsets, equality_rhs)

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        intercepts = solution.equality_multipliers
        return DualCoefficients(solution.point.beta, intercepts, np.full(len(intercepts), self.C))

    def compute_tol_scale(self, samples: SampleBatch) -> float:
        return min(max(samples.estimate_output_scale(self.C), MIN_RELATIVE_TOL_SCALE), 1.0)


@dataclass(frozen=True)
class MultilabelFormulation(CSVCFormulation):
    """C-SVC for each label, with the class weights `class_weight[label, is_present]`."""

    class_weight: Matrix

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        return super().build_problem(self._apply_class_weights(samples), gram)

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        model = super().extract_model(samples, solution)
        return model._replace(cost_factors=self._get_class_weights(samples))

    def compute_tol_scale(self, samples: SampleBatch) -> float:
        return super().compute_tol_scale(self._apply_class_weights(samples))

    def compute_baselines(self, samples: SampleBatch) -> Vector | None:
        return super().compute_baselines(self._apply_class_weights(samples))

    def _apply_class_weights(self, samples: SampleBatch) -> SampleBatch:
        return samples._replace(weights=samples.weights * self._get_class_weights(samples))

    def _get_class_weights(self, samples: SampleBatch) -> Vector:
        return self.class_weight[samples.outputs, (samples.y > 0).view(np.uint8)]


@dataclass(frozen=True)
class NuSVCFormulation(Formulation):
    """nu-SVC: the nearest points of the two classes' reduced convex hulls.

    The solver scales `tol` by the margin, which only it knows.
    """

    nu: float

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        lower, upper = _compute_signed_bounds(samples.y, samples.weights)
        positive_counts = samples.sum_per_problem((samples.y > 0).astype(np.intp))
        capacities = np.minimum(samples.sum_per_problem(upper), -samples.sum_per_problem(lower))
        return DualProblem(
            row_indices=samples.row_indices,
            linear_term=np.zeros(len(lower)),
            lower_bound=lower,
            upper_bound=upper,
            offsets=_split_segments(samples.offsets, positive_counts),
            equality_rhs=_interleave_negated(self._compute_class_sums(samples, capacities)),
            constraint_count=2,
            scale_tol_by_margin=True,
        )

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        positive, negative = solution.equality_multipliers.reshape(-1, 2).T
        margins = (negative - positive) / 2
        scales = 1 / np.where(margins > 0, margins, 1.0)  # for scores of +1 and -1 on the margin
        coef = solution.point.beta * samples.repeat_per_sample(scales)
        return DualCoefficients(coef, (positive + negative) / 2 * scales, scales, scales)

    def _compute_class_sums(self, samples: SampleBatch, capacities: Vector) -> Vector:
        """Return each problem's sum(|beta|) over a class, which is at most `capacities`."""
        # A nu that is feasible for all the samples may be infeasible for a fold.
        return np.minimum(self.nu * samples.sum_per_problem(samples.weights) / 2, capacities)


@dataclass(frozen=True)
class HardMarginFormulation(NuSVCFormulation):
    """C-SVC with C = infinity: the nearest points of the two classes' convex hulls."""

    nu: float = 0.0

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        # Each class sums to 1, so a bound of 2 is inactive.
        weights = np.where(samples.weights > 0, 2.0, 0.0)
        return super().build_problem(samples._replace(weights=weights), gram)

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        model = super().extract_model(samples, solution)
        return model._replace(costs=np.full(len(model.costs), np.inf))

    def _compute_class_sums(self, samples: SampleBatch, capacities: Vector) -> Vector:
        return np.minimum(capacities, 1.0)


@dataclass(frozen=True)
class EpsilonSVRFormulation(Formulation):
    """epsilon-SVR: minimise |w|^2 / 2 + C * the weighted epsilon-insensitive loss."""

    coef_is_beta: ClassVar = True
    C: float
    epsilon: float

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        rows, y, weights, offsets, *_ = samples
        bound = self.get_finite_C(y) * weights
        equality_rhs = np.zeros(len(offsets) - 1)
        return DualProblem(rows, y, -bound, bound, offsets, equality_rhs, epsilon=self.epsilon)

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        costs = np.full(len(solution.equality_multipliers), self.get_finite_C(samples.y))
        return DualCoefficients(solution.point.beta, solution.equality_multipliers, costs)

    def compute_tol_scale(self, samples: SampleBatch) -> float:
        return _compute_regression_tol_scale(samples, self.C, self.epsilon)

    def get_finite_C(self, y: Vector) -> float:
        """Return C or, for infinity, a bound above which float64 cannot resolve the targets."""
        return self.C if np.inf > self.C else 1e11 * (float(np.ptp(y)) or 1.0)


@dataclass(frozen=True)
class QuantileFormulation(Formulation):
    """Minimise |w|^2 / 2 + C * the weighted pinball loss, for each output's quantile q.

    It is SVR with epsilon = 0 and the unequal bounds C (q - 1) <= beta <= C q.
    """

    coef_is_beta: ClassVar = True
    C: float
    quantiles: Vector

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        rows, y, weights, offsets, *_ = samples
        quantiles = self.quantiles[samples.outputs]
        lower = self.C * (quantiles - 1) * weights
        upper = self.C * quantiles * weights
        return DualProblem(rows, y, lower, upper, offsets, np.zeros(len(offsets) - 1))

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        beta, intercepts = solution.point.beta, solution.equality_multipliers
        factors = abs(self.quantiles[samples.outputs] - (beta < 0))
        costs = np.full(len(intercepts), self.C)
        return DualCoefficients(beta, intercepts, costs, cost_factors=factors)

    def compute_tol_scale(self, samples: SampleBatch) -> float:
        quantiles = self.quantiles[samples.outputs]
        smaller_bound = self.C * float(np.minimum(quantiles, 1 - quantiles).min())
        return _compute_regression_tol_scale(samples, smaller_bound, epsilon=0.0)

    def compute_baselines(self, samples: SampleBatch) -> Vector | None:
        quantiles = np.broadcast_to(self.quantiles[samples.outputs], samples.y.shape)
        baselines = np.zeros(len(samples.offsets) - 1)
        for index, (start, stop) in enumerate(pairwise(samples.offsets)):
            y, weights = samples.y[start:stop], samples.weights[start:stop]
            if weights.any():
                baselines[index] = np.quantile(
                    y, quantiles[start], weights=weights, method="inverted_cdf"
                )
        return baselines


@dataclass(frozen=True)
class NuSVRFormulation(Formulation):
    """nu-SVR: epsilon is optimised too. Each sample has a positive and a negative variable."""

    C: float
    nu: float

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        rows, y, weights, offsets, *_ = samples
        indices, signs = self._map_variables_to_samples(offsets)
        bounds = _compute_signed_bounds(signs, self.C * weights[indices])
        segments = _split_segments(2 * offsets, compute_sizes(offsets))
        equality_rhs = _interleave_negated(self.C * self.nu * samples.sum_per_problem(weights) / 2)
        return DualProblem(
            rows[indices], y[indices], *bounds, segments, equality_rhs, 2, has_repeated_rows=True
        )

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        indices, _ = self._map_variables_to_samples(samples.offsets)
        coef = np.bincount(indices, solution.point.beta).astype(float)
        intercepts = solution.equality_multipliers.reshape(-1, 2).mean(axis=1)
        return DualCoefficients(coef, intercepts, np.full(len(intercepts), self.C))

    def build_warm_start(self, samples: SampleBatch, problem: DualProblem, model: Point) -> Point:
        indices, _ = self._map_variables_to_samples(samples.offsets)
        return super().build_warm_start(samples, problem, Point(model.beta[indices]))

    def compute_tol_scale(self, samples: SampleBatch) -> float:
        return _compute_regression_tol_scale(samples, self.C, epsilon=0.0)

    @staticmethod
    def _map_variables_to_samples(offsets: Indices) -> tuple[Indices, Vector]:
        """Return the sample index and the sign of each variable."""
        sizes = compute_sizes(offsets).repeat(2)
        signs = _interleave_negated(np.ones(len(offsets) - 1)).repeat(sizes)
        return concatenate_ranges(offsets[:-1].repeat(2), sizes), signs


@dataclass(frozen=True)
class OneClassFormulation(Formulation):
    """The hyperplane farthest from the origin with at most a fraction nu of outliers."""

    nu: float

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        rows, _, weights, offsets, *_ = samples
        units = self._compute_beta_units(samples)
        upper = weights * samples.repeat_per_sample(units)
        equality_rhs = self.nu * samples.sum_per_problem(weights) * units
        linear_term, lower = np.zeros((2, len(rows)))
        return DualProblem(rows, linear_term, lower, upper, offsets, equality_rhs)

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        units = self._compute_beta_units(samples)
        # The largest intercept within the KKT violation, so that boundary samples are inliers.
        intercepts = solution.equality_multipliers + np.maximum(solution.violations, 0) / 2
        coef = solution.point.beta / samples.repeat_per_sample(units)
        return DualCoefficients(coef, intercepts / units, np.ones(len(units)), 1 / units)

    def compute_tol_scale(self, samples: SampleBatch) -> float:
        if samples.kernel_spread > LARGE_KERNEL_SPREAD:
            return samples.kernel_spread / LARGE_KERNEL_SPREAD
        unit = float(self._compute_beta_units(samples).min())
        beta_sum = unit * self.nu * float(samples.sum_per_problem(samples.weights).max())
        return min(samples.estimate_output_scale(unit), beta_sum * samples.kernel_spread, 1.0)

    def compute_baselines(self, samples: SampleBatch) -> Vector | None:
        return None

    def _compute_beta_units(self, samples: SampleBatch) -> Vector:
        """Return each problem's beta / coef, which makes sum(beta) >= 1 however small nu is."""
        return 1 / np.minimum(self.nu * samples.sum_per_problem(samples.weights), 1.0)


@dataclass(frozen=True)
class SVDDFormulation(OneClassFormulation):
    """SVDD: the smallest ball with at most a fraction nu of the samples outside.

    It is the one-class problem with the linear term sum(beta) * k(x, x) / 2.
    """

    def build_problem(self, samples: SampleBatch, gram: Gram) -> DualProblem:
        problem = super().build_problem(samples, gram)
        diagonal = gram.compute_diagonal()[problem.row_indices]
        beta_sums = samples.repeat_per_sample(problem.equality_rhs)
        return problem._replace(linear_term=diagonal * beta_sums / 2)

    def extract_model(self, samples: SampleBatch, solution: Solution) -> DualCoefficients:
        """Normalise to sum(coef) = 1. The score is `2 * K @ coef - k(x, x) + intercept`."""
        coef, intercepts, costs, scales, _ = super().extract_model(samples, solution)
        factors = 1 / (self.nu * samples.sum_per_problem(samples.weights))
        coef *= samples.repeat_per_sample(factors)
        return DualCoefficients(coef, 2 * intercepts * factors, costs * factors, scales * factors)


def _compute_regression_tol_scale(samples: SampleBatch, C: float, epsilon: float) -> float:
    """Return a scale that follows the unit of y, and exceeds 1 only if C does too.

    The spread of y is measured by its interquartile range, which outliers cannot inflate.
    """
    y = np.sort(samples.y)
    y_range = float(y[-1] - y[0])
    iqr = float(y[-1 - len(y) // 4] - y[len(y) // 4])
    # The range is the measure if most targets are nearly equal.
    small_scale = min(y_range, max(2 * iqr, y_range / 1000) if iqr else y_range, 1.0) or 1.0
    # Keep the defaults' tol / epsilon = 0.01, unless epsilon is negligible against y.
    large_scale = min(C, iqr / 2, max(10 * epsilon, iqr / 200))
    min_scale = MIN_RELATIVE_TOL_SCALE * float(max(y[-1], -y[0])) or 1.0
    return min(max(small_scale, large_scale), max(samples.estimate_output_scale(C), min_scale))


def _compute_signed_bounds(signs: Vector, magnitudes: Vector) -> tuple[Vector, Vector]:
    """Return the lower and upper bounds of beta = signs * alpha, for 0 <= alpha <= magnitudes."""
    signed = signs * magnitudes
    return np.minimum(signed, 0.0), np.maximum(signed, 0.0)


def _split_segments(offsets: Indices, positive_counts: Indices) -> Indices:
    """Return the offsets of two segments for each problem: positive variables, then negative."""
    segment_offsets = offsets.repeat(2)[:-1]
    segment_offsets[1::2] += positive_counts
    return segment_offsets


def _interleave_negated(values: Vector) -> Vector:
    """Return `[values[0], -values[0], values[1], -values[1], ...]`."""
    interleaved = values.repeat(2)
    interleaved[1::2] = -values
    return interleaved
