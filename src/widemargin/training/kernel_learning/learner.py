"""Stochastic gradient descent on a kernel's parameters, over batches of neighbouring rows.

A random batch is sparser than the training set, and would select too smooth a kernel. So a batch
is one row's nearest neighbours within a pool, whose size ranges from a batch to the whole sample.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.utils.extmath import row_norms

from widemargin.kernels import LearnedKernel
from widemargin.kernels.learned import Projection
from widemargin.runtime.arrays import Indices, Matrix, Vector, to_dense
from widemargin.runtime.parallel import single_threaded_blas
from widemargin.training.kernel_learning.objective import RidgeObjective, Sample
from widemargin.training.kernel_learning.terms import (
    MAX_STATISTICS_ROWS,
    CauchyTerm,
    LaplacianTerm,
    MixedCauchyTerm,
    Parameter,
)

BATCH_SIZE = 256
LEARNING_RATE = 0.16
INITIAL_LOG_NOISE = -1.5  # relative to the kernel's diagonal
# The terms' weights move slowly, or the term that learns first would suppress the other.
LOGIT_PRECISION = 5.0
LOGIT_RELATIVE_RATE = 0.3
# The step count grows as the square root of the row count, within this range.
STEP_COUNT_RANGE = 60, 300
STEPS_PER_ROOT_ROW = 1.5
MIN_RESUMED_FRACTION = 0.2  # of the step count, when learning resumes on more rows
RANDOM_BATCH_STEPS = 12  # neighbours mean little until the irrelevant features have shrunk
EMBEDDING_INTERVAL = 10  # steps between updates of the embedding in which neighbours are found
PRUNED_VARIANCE_FRACTION = 0.002  # of each embedding, dropped to shorten the kernel's sums

# In `create_near_linear_kernel`, the largest L1 distance, the projection's spread, and the weights.
NEAR_LINEAR_WARP_RANGE = 4.0
NEAR_LINEAR_SPREAD = 0.05
NEAR_LINEAR_WEIGHTS = 4.0, 100.0


class LearningResult(NamedTuple):
    """A learned kernel, and the state from which `learn_kernel` can resume."""

    kernel: LearnedKernel
    near_linear_kernel: LearnedKernel
    relevances: Vector  # each feature's fraction of the kernel's sensitivity
    residual_rms: float  # of the ridge fits, in standard deviations of the target
    feature_names: Sequence[str]
    row_count: int
    values: list[Any]  # of the parameters


def learn_scales(sample: Sample, seed: Any) -> tuple[Vector, Vector]:
    """Return a factor for each feature, and the feature's spread after multiplying by it."""
    term = CauchyTerm(sample.X)
    _minimize_loss(sample, [term], _create_variances(1), _count_steps(sample), seed)
    return term.scales, term.scales * term.spreads


def learn_kernel(
    sample: Sample, feature_names: Sequence[str], seed: int, start: LearningResult | None = None
) -> LearningResult:
    """Learn a kernel for the dense `sample`, on whose scale an SVM's best C is near 1.

    `start` is the result for a subset of the rows. Its features are matched by name.
    """
    laplacian = LaplacianTerm(sample.X)
    cauchy = MixedCauchyTerm(sample.X)
    variances = _create_variances(2)
    parameters = [variances, *laplacian.parameters, *cauchy.parameters]
    step_count = _count_steps(sample)
    row_count = len(sample.weights)
    if start:
        _copy_parameters(start, feature_names, *parameters)
        step_count *= max(1 - start.row_count / row_count, MIN_RESUMED_FRACTION)
    terms = [laplacian, cauchy]
    coefficient_rms = _minimize_loss(sample, terms, variances, step_count, seed, bool(start))

    X = sample.X[:MAX_STATISTICS_ROWS]
    weights = softmax(variances.value[1:])
    warp_variances = laplacian.embed(X).var(axis=0)
    increments = laplacian.increments * _select_largest(np.sqrt(warp_variances))[:, None]
    with single_threaded_blas():
        embedded = cauchy.embed(X)
        component_variances, components = np.linalg.eigh(embedded.T @ embedded)
        projection = cauchy.projection @ components[:, _select_largest(component_variances)]
    kernel = LearnedKernel(
        laplacian.knots, increments, projection, *(coefficient_rms * weights).tolist()
    )
    relevances = weights @ [
        np.sqrt(warp_variances),
        np.sqrt(row_norms(projection, True)) * X.std(0),
    ]
    relevances /= relevances.sum() or 1
    values = [parameter.value for parameter in parameters]
    residual_rms = coefficient_rms * float(np.exp(variances.value[0]))
    return LearningResult(
        kernel,
        create_near_linear_kernel(kernel, X),
        relevances,
        residual_rms,
        feature_names,
        row_count,
        values,
    )


def create_near_linear_kernel(kernel: LearnedKernel, X: Matrix) -> LearnedKernel:
    """Return `kernel` with a nearly linear Cauchy term, and warps halfway to the ranks.

    Ridge regression on class labels cannot fit unbounded log odds, so it bends a linear trend. On
    many rows an SVM with such a kernel flattens its scores at the margins, and ranks rows badly.
    """
    segments = np.diff(np.asarray(kernel.knots)) > 0
    warps = segments / segments.sum(axis=1, keepdims=True).clip(1), np.asarray(kernel.increments)
    increments = np.mean([warp / (warp.sum() or 1) for warp in warps], axis=0)
    projection = np.asarray(kernel.projection)
    spread = np.sqrt(Projection(projection)(X).var(axis=0).sum()) or 1
    return LearnedKernel(
        kernel.knots,
        NEAR_LINEAR_WARP_RANGE * increments,
        NEAR_LINEAR_SPREAD / spread * projection,
        *NEAR_LINEAR_WEIGHTS,
    )


def _create_variances(term_count: int) -> Parameter:
    """Return the log of the noise variance, followed by the logits of the terms' weights."""
    is_logit = np.arange(1 + term_count) > 0
    return Parameter(
        np.where(is_logit, 0, INITIAL_LOG_NOISE),
        LOGIT_PRECISION * is_logit,
        np.where(is_logit, LOGIT_RELATIVE_RATE, 1),
    )


def _count_steps(sample: Sample) -> float:
    return np.clip(STEPS_PER_ROOT_ROW * len(sample.weights) ** 0.5, *STEP_COUNT_RANGE)


def _copy_parameters(
    start: LearningResult, names: Sequence[str], variances: Parameter, *parameters: Parameter
) -> None:
    """Set the parameters from `start`. The last is the only one with a pair of feature axes."""
    variances.value, *values = start.values
    _, new, old = np.intersect1d(names, start.feature_names, return_indices=True)
    for parameter, value in zip(parameters[:-1], values, strict=False):
        parameter.value += value.mean() * parameter.has_free_mean
        parameter.value[new] = value[old]
    parameters[-1].value[np.ix_(new, new)] = values[-1][np.ix_(old, old)]


def _select_largest(values: Vector) -> Any:
    """Return a mask without the smallest values, which sum to `PRUNED_VARIANCE_FRACTION`."""
    ascending = np.sort(values.clip(0))
    index = ascending.cumsum().searchsorted(PRUNED_VARIANCE_FRACTION * ascending.sum())
    return values.clip(0) >= ascending[index]


def _minimize_loss(
    sample: Sample,
    terms: list[Any],
    variances: Parameter,
    step_count: float,
    seed: Any,
    is_resumed: bool = False,
) -> float:
    """Optimise `terms` and `variances`. Return the root mean square of the ridge coefficients."""
    rng = np.random.default_rng(seed)
    objective = RidgeObjective(sample)
    row_count = len(sample.weights)
    batch_size = min(BATCH_SIZE, row_count)
    first_local_step = 0 if is_resumed else RANDOM_BATCH_STEPS
    # A short resumed run must not lose more to the gradients' noise than it gains.
    max_rate = LEARNING_RATE * min(1, step_count / STEP_COUNT_RANGE[0]) ** 0.5
    with single_threaded_blas():
        for step in range(int(step_count)):
            if step < first_local_step or batch_size == row_count:
                rows = rng.choice(row_count, batch_size, replace=False)
            else:
                if (step - first_local_step) % EMBEDDING_INTERVAL == 0:
                    embedding = _embed_sample(sample, terms)
                rows = _draw_neighbors(*embedding, rng)
            X, is_test = sample.split_batch(rows, rng)
            weights = softmax(variances.value[1:]).tolist()
            embedded = [term.embed(X) for term in terms]
            kernels = [term.compute_kernel(e) for term, e in zip(terms, embedded, strict=True)]
            K: Any = sum(weight * kernel for weight, kernel in zip(weights, kernels, strict=True))
            noise = float(np.exp(variances.value[0]))
            gradient, noise_gradient = objective.compute_gradient(K, noise, rows, is_test)
            slopes = np.array([np.vdot(gradient, kernel) for kernel in kernels])
            variances.gradient = np.append(noise_gradient, weights * (slopes - slopes @ weights))
            for term, *arguments, weight in zip(terms, embedded, kernels, weights, strict=True):
                term.backpropagate(X, *arguments, weight * gradient)
            rate = max_rate * min(1, 2 * (1 - step / step_count))
            for parameter in (variances, *(p for term in terms for p in term.parameters)):
                parameter.update(step + 1, rate, batch_size / row_count)
    return float(np.sqrt(np.mean(objective.coefficient_squares[int(step_count) // 2 :]))) or 1.0


def _embed_sample(sample: Sample, terms: list[Any]) -> tuple[Any, Vector]:
    """Return rows whose Euclidean distances resemble the kernel's, and their squared norms."""
    *warps, embedding = (term.embed(sample.X) for term in terms)
    if warps:  # an L1 distance is about sqrt(feature count) times the Euclidean one
        embedding = np.hstack([embedding, warps[0] * np.sqrt(sample.X.shape[1])])
    return embedding, row_norms(embedding, squared=True)


def _draw_neighbors(embedding: Any, squared_norms: Vector, rng: np.random.Generator) -> Indices:
    """Return the rows nearest to a random one, in a pool of log-uniform size."""
    row_count = len(squared_norms)
    pool_size = int(BATCH_SIZE * (row_count / BATCH_SIZE) ** rng.random())
    start = rng.integers(row_count - pool_size + 1)
    pool = slice(start, start + pool_size)  # the rows are shuffled
    center = to_dense(embedding[[rng.integers(row_count)]])[0]
    distances = squared_norms[pool] - 2 * (embedding[pool] @ center)
    return start + distances.argpartition(BATCH_SIZE - 1)[:BATCH_SIZE]
