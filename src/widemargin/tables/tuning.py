"""Selection of a table's kernel, target scale, class weights and parameters by cross-validation."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import inf
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.metrics import r2_score

from widemargin.estimators.search import SVCCV, SVRCV, cross_validate_grid
from widemargin.kernels import RBF
from widemargin.runtime.arrays import FeatureMatrix, Indices, Vector
from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.columns.kinds import Text
from widemargin.tables.columns.target import Target
from widemargin.tables.metrics import to_json_float
from widemargin.tables.splitting import Fold, Split
from widemargin.training.kernel_learning.learner import LearningResult, learn_kernel
from widemargin.training.kernel_learning.objective import Sample

MAX_LEARNED_FEATURES = 512  # the projection has their square as parameters
MAX_SMALL_TABLE_ROWS = 1000  # on so few rows the best validation score is often noise
# The validated kernel is learned from 60% of the tuning rows, and then improves on the rest.
LEARNED_ERROR_ALLOWANCE = 1.1
MIN_ALLOWANCE_ROWS = 500  # on fewer, its many parameters make it the riskier choice
LEARNED_CS = (2 / 3, 2, 6)  # the kernel is scaled so that the middle one is seldom far from best
MIN_RELATIVE_GAIN = 0.03  # in validation error, to leave the default C or class weights
MAX_NEAR_LINEAR_ERROR_RATIO = 1.3
NUGGET_WEIGHT = 0.6  # times C, it is the most that a row can add to its own score
NUGGET_DECAY = 1500.0  # the nugget's exponent at the largest possible distance
DEFAULT_EPSILON = 0.125  # in standard deviations of the target
OTHER_EPSILONS = (0.005, 0.03, 0.4)
MAX_WEIGHTED_PRIOR = 0.4  # class weights are tried if one of two classes is rarer
SMOOTHING_BANDWIDTH = 1.5  # in log2 of C and gamma
SMOOTHED_SCORE_TOLERANCE = 0.002


class Candidate(NamedTuple):
    """The choices that precede a search over C, gamma and epsilon."""

    kernel: str
    target: Target  # unfitted
    class_weight: Any
    learned: LearningResult | None = None
    is_near_linear: bool = False
    is_far_from_linear: bool = False  # then the near-linear kernel is slow, and is not tried again
    has_nugget: bool = False

    def get_estimator_kernel(self) -> Any:
        if not self.learned:
            return self.kernel
        kernel: Any = (
            self.learned.near_linear_kernel if self.is_near_linear else self.learned.kernel
        )
        if not self.has_nugget:
            return kernel
        gamma = float(NUGGET_DECAY / (kernel.increments.sum() or 1))
        return clone(kernel).set_params(nugget_weight=NUGGET_WEIGHT, nugget_gamma=gamma)


class TuningResult(NamedTuple):
    candidate: Candidate
    parameters: dict[str, float]
    fold_scores: Vector
    support_fraction: float
    summary: dict[str, Any]  # the `tuning` entry of the model's summary
    reason: str = ""
    max_row_count: float = inf  # on which to train

    @property
    def error(self) -> float:
        return float(1 - self.fold_scores.mean())


@dataclass(frozen=True)
class TuningProblem:
    """The table's `rows`, encoded as `X`, with folds of indices into them."""

    split: Split
    rows: Indices
    encoder: Encoder
    X: FeatureMatrix
    folds: list[Fold]
    metric: str

    @property
    def y(self) -> Vector:
        return self.split.y[self.rows]

    @property
    def is_small(self) -> bool:
        return len(np.unique(self.rows)) <= MAX_SMALL_TABLE_ROWS

    def select_variant(self, candidate: Candidate, search: Any) -> TuningResult:
        """Return the best `search(variant)` over `candidate`'s target scales or class weights."""
        variants = [candidate]
        if candidate.target.is_skewed(self.y):
            variants = [candidate._replace(target=t) for t in candidate.target.create_variants()]
        elif self.metric == "roc_auc" and abs(self.y.mean() - 0.5) > 0.5 - MAX_WEIGHTED_PRIOR:
            variants.insert(0, candidate._replace(class_weight="balanced"))
        preferred, other = (list(map(search, variants)) * 2)[:2]
        gains = other.fold_scores - preferred.fold_scores
        min_gain = MIN_RELATIVE_GAIN * preferred.error * candidate.target.is_classification
        return other if (gains.min() if self.is_small else gains.mean()) > min_gain else preferred

    def refine(self, result: TuningResult) -> TuningResult:
        """Search again around `result`, which was tuned on fewer rows. There is one fold."""
        candidate = result.candidate
        grid = {k: [v] for k, v in result.parameters.items()}
        if not candidate.learned:
            grid["C"].append(4 * grid["C"][0])
            grid["gamma"].append(2 * grid["gamma"][0])
            return self.search_grid(candidate, **grid)
        learned = self.learn_kernel(candidate, self.folds[0][0])
        candidate = candidate._replace(learned=learned, is_near_linear=False)
        result = self.search_grid(candidate, **grid | {"C": LEARNED_CS[1:]})
        if self.metric != "roc_auc" or candidate.is_far_from_linear:
            return result
        near_linear = candidate._replace(is_near_linear=True, class_weight=None)
        other = self.search_grid(near_linear, C=LEARNED_CS[:2])
        if other.error > MAX_NEAR_LINEAR_ERROR_RATIO * result.error:
            return result._replace(candidate=candidate._replace(is_far_from_linear=True))
        return other if other.error < result.error else result

    def search_fixed_kernel(self, candidate: Candidate) -> TuningResult:
        """Search the ranges that `SVCCV` and `SVRCV` derive from the data."""
        if candidate.target.is_classification:
            return self.search_grid(candidate)
        # The best C and gamma hardly depend on epsilon, so tuning it last halves the time.
        result = self.search_grid(candidate, epsilon=[DEFAULT_EPSILON])
        grid = {name: [value] for name, value in result.parameters.items()}
        refined = self.search_grid(candidate, **grid | {"epsilon": OTHER_EPSILONS})
        return refined._replace(summary=result.summary) if refined.error < result.error else result

    def search_learned_kernel(self, candidate: Candidate) -> tuple[TuningResult, bool]:
        """Return the result for a learned kernel, and whether RBF or linear seems to beat it.

        They are validated on the folds whose test rows are all left out of the learning.
        """
        fold_count = len(self.folds) if self.split.time_column else len(self.folds) * 2 // 5
        problem = replace(self, folds=self.folds[: max(fold_count, 1)])
        training = reduce(np.intersect1d, (train for train, _ in problem.folds))
        kernels: dict[bool, LearningResult] = {}

        def search(variant: Candidate) -> TuningResult:
            if (key := variant.target.is_logarithmic) not in kernels:
                kernels[key] = problem.learn_kernel(variant, training)
            variant = variant._replace(learned=kernels[key])
            if variant.target.is_classification:
                return problem.search_grid(variant, C=LEARNED_CS)
            # A ridge fit's residuals set the scale of epsilon, as its coefficients do that of C.
            epsilon = kernels[key].residual_rms / 2
            return problem.search_grid(variant, C=LEARNED_CS, epsilon=[epsilon])

        # A nugget improves a ranking, and predictions of repeated rows, which no fold tests.
        has_repeats = self.split.has_repeated_rows(self.rows[training])
        candidate = candidate._replace(has_nugget=has_repeats or self.metric == "roc_auc")
        result = problem.select_variant(candidate, search)
        if candidate.has_nugget:
            grid = {name: [value] for name, value in result.parameters.items()}
            plain = problem.search_grid(result.candidate._replace(has_nugget=False), **grid)
            if plain.error < (1 - MIN_RELATIVE_GAIN) * result.error:
                result = plain._replace(summary=result.summary)
        unit = 1 / (self.X[training].var(axis=0).sum() or 1)
        shared = {} if candidate.target.is_classification else {"epsilon": [DEFAULT_EPSILON]}
        grids: dict[str, Any] = {
            "rbf": {"C": [1, 8], "gamma": [unit / 4, 2 * unit]},
            "linear": {"C": [unit / 4, 4 * unit]},
        }
        fixed_errors = [
            problem.search_grid(
                result.candidate._replace(kernel=name, learned=None), **grid, **shared
            ).error
            for name, grid in grids.items()
        ]
        allowance = LEARNED_ERROR_ALLOWANCE if len(self.rows) > MIN_ALLOWANCE_ROWS else 1
        return result, allowance * min(fixed_errors) <= result.error

    def learn_kernel(self, candidate: Candidate, indices: Any) -> LearningResult:
        """Learn a kernel from `rows[indices]`, resuming from `candidate.learned`."""
        split = self.split
        rows = self.rows[indices]
        names = self.encoder.feature_names
        sample = Sample.from_arrays(
            self.X[indices],
            candidate.target.fit(split.y[rows]).encode(split.y[rows]),
            np.ones(len(rows)),
            candidate.target.is_classification,
            split.groups[rows] if split.group_columns else None,
            None if split.times is None else split.times[rows],
        )
        sample = sample._replace(trend_features=self.encoder.clipped_features)
        return learn_kernel(sample, names, split.seed, candidate.learned)

    def search_grid(self, candidate: Candidate, **grid: Sequence[float]) -> TuningResult:
        """Cross-validate `candidate`. `grid` has the values of any of C, gamma and epsilon."""
        target = candidate.target.fit(self.y)
        settings: Any = {f"{name}s": list(values) for name, values in grid.items()}
        settings |= {"kernel": candidate.get_estimator_kernel(), "cv": self.folds}
        if target.is_classification:
            scoring = {"accuracy": None, "roc_auc": _score_roc_auc}.get(self.metric, self.metric)
            search: Any = SVCCV(scoring=scoring, class_weight=candidate.class_weight, **settings)
        else:
            scorer = partial(_score_decoded_predictions, target) if target.is_logarithmic else None
            search = SVRCV(scoring=scorer, **settings)
        with warnings.catch_warnings():  # `fit_table` names any class too small for every fold
            warnings.filterwarnings("ignore", "y_pred contains classes not in y_true")
            results = cross_validate_grid(search, self.X, target.encode(self.y))
        is_steadied = self.is_small and "C" not in grid
        if candidate.learned:
            index = _select_central_point(1 - results["mean_test_score"])
        else:
            index = select_stable_parameters(results, len(self.folds), is_steadied)
        summary = {
            "metric": self.metric,
            "rows": len(np.unique(self.rows)),
            "folds": len(self.folds),
            "steadied": is_steadied or bool(candidate.learned),
            "params": list(map(_convert_to_floats, results["params"])),
            "mean_test_score": list(map(to_json_float, results["mean_test_score"])),
        }
        scores = [results[f"split{fold}_test_score"][index] for fold in range(len(self.folds))]
        support_fraction = max(results["mean_support_count"][index], 1) / len(self.folds[0][0])
        parameters = _convert_to_floats(results["params"][index])
        return TuningResult(candidate, parameters, np.array(scores), support_fraction, summary)


def is_learnable(encoder: Encoder) -> bool:
    """Return whether the features are few enough to learn a kernel, and none is a word."""
    has_text = any(isinstance(column, Text) for column in encoder.columns)
    return not has_text and encoder.feature_count <= MAX_LEARNED_FEATURES


def select_stable_parameters(
    results: dict[str, Any], fold_count: int, within_standard_error: bool
) -> int:
    """Return the index of a grid point that ties for best and has the best smoothed score.

    With `within_standard_error`, every score within one standard error of the best is a tie.
    """
    scores = np.nan_to_num(results["mean_test_score"], nan=np.nanmin(results["mean_test_score"]))
    standard_error = results["std_test_score"][results["rank_test_score"].argmin()] / np.sqrt(
        fold_count
    )
    tied = np.flatnonzero(scores >= scores.max() - standard_error * within_standard_error)
    points = np.log2([list(parameters.values()) for parameters in results["params"]])
    weights = RBF(0.5 / SMOOTHING_BANDWIDTH**2)(points[tied], points)
    smoothed_scores = weights @ scores / weights.sum(axis=1)
    # On a plateau a corner scores best only because it has few neighbors, so take the center.
    tied = tied[smoothed_scores >= smoothed_scores.max() - SMOOTHED_SCORE_TOLERANCE]
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    return int(tied[np.linalg.norm(points[tied] - center, axis=1).argmin()])


def _select_central_point(errors: Vector) -> int:
    """Return the index of the middle error, or the first of two, unless one is clearly lower."""
    center = (len(errors) - 1) // 2
    best = int(np.nanargmin(errors))
    return center if errors[best] >= (1 - MIN_RELATIVE_GAIN) * errors[center] else best


def _score_roc_auc(model: Any, X: FeatureMatrix, y: Vector) -> float:
    """Return the ROC AUC. scikit-learn's scorer takes longer to validate than a fold to train."""
    scores = model.decision_function(X)
    negatives = np.sort(scores[y == 0])
    ranks = [negatives.searchsorted(scores[y == 1], side) for side in ("left", "right")]
    return float(np.mean(ranks) / len(negatives))


def _score_decoded_predictions(target: Target, model: Any, X: FeatureMatrix, y: Vector) -> float:
    """Return R squared in the target's units, so that it compares across target scales."""
    return float(r2_score(target.decode(y), target.decode(model.predict(X))))


def _convert_to_floats(parameters: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in parameters.items()}
