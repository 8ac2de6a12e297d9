"""Preprocessing, tuning and training on a subset of one table's rows."""

from dataclasses import dataclass, replace
from math import inf, sqrt
from time import monotonic
from typing import Any, Literal, Self, get_args

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone

from widemargin.estimators.classification import fit_with_calibration_folds
from widemargin.estimators.classifiers import SVC
from widemargin.estimators.regressors import SVR
from widemargin.runtime.arrays import Indices
from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.columns.kinds import Category, Date, Features, Number, Text
from widemargin.tables.dataset import Dataset
from widemargin.tables.errors import TableError, format_list, quote
from widemargin.tables.metrics import select_primary_metric
from widemargin.tables.model import TableModel
from widemargin.tables.splitting import FOLD_COUNT, Fold, Split
from widemargin.tables.training_file import TrainingFile
from widemargin.tables.tuning import (
    MAX_LEARNED_FEATURES,
    Candidate,
    TuningProblem,
    TuningResult,
    is_learnable,
)

type TableKernel = Literal["learned", "rbf", "laplacian", "linear"]

KERNELS = get_args(TableKernel.__value__)
MAX_TUNING_ROWS = 6000  # a kernel is fast while its Gram matrix is stored
MAX_LINEAR_TUNING_ROWS = 50_000
MIN_LEARNING_ROWS = 100
LINEAR_TRIAL_MIN_ROWS = 30_000  # from here a linear model is so much faster that it wins ties
LINEAR_ERROR_ALLOWANCE = 1.03
LINEAR_MIN_FEATURES = 1000  # with so many, and few rows per feature, RBF adds nothing
MAX_KERNEL_VALUES = 10**10  # rows times support vectors, to which training time is proportional
MIN_CALIBRATION_ROWS = 12_000  # a larger table is calibrated on a sample
SAMPLE_GROWTH = 4
MIN_ROWS_PER_SEARCHED_ROW = 3  # so that a search costs less than the training that follows
MAX_VALIDATION_ROWS = 15_000
MIN_GROWTH_GAIN = 0.15  # the relative fall in error that justifies `SAMPLE_GROWTH` times the rows
MAX_PLATEAU_SUPPORT_VECTORS = 20_000  # below that gain; they set the time of each prediction
# The time to train, calibrate, score and certify, over that of a search on as many rows.
TRAINING_COST_RATIO = 3
MIN_CYCLE_COUNT = 1.5  # over fewer, a cycle is confounded with the trend


@dataclass
class TableTrainer:
    """Fits models of `data`. `kernel` and `balance` are the arguments of `fit_table`.

    `deadline` is the value of `time.monotonic` by which the last model should be trained.
    """

    data: Dataset
    split: Split
    kernel: str | None
    balance: bool
    deadline: float = inf

    def __post_init__(self) -> None:
        target = self.data.target
        if self.kernel not in (None, *KERNELS):
            raise TableError(
                f"kernel must be one of {format_list(KERNELS)}, not {quote(self.kernel)}."
            )
        if self.balance and not target.is_classification:
            raise TableError(f"--balance weighs classes, and {quote(target.name)} has none.")
        primary_metric = select_primary_metric(target.fit(self.data.y))
        self.metric = "balanced_accuracy" if self.balance else primary_metric

    def __sklearn_clone__(self) -> Self:
        """Share the table between the clones of an estimator that has this as a parameter."""
        return self

    def tune(self, rows: Indices) -> TuningResult:
        """Select the kernel and its parameters by cross-validation within `rows`."""
        if reason := self._explain_linear_kernel(rows):
            sample = self.split.subsample_rows(rows, MAX_LINEAR_TUNING_ROWS)
            return self._search_fixed_kernel(sample, "linear")._replace(reason=reason)
        sample = self.split.subsample_rows(rows, MAX_TUNING_ROWS)
        result = self._select_kernel(sample, is_large=len(rows) > LINEAR_TRIAL_MIN_ROWS)
        if result.candidate.kernel == "linear":
            return result
        if not self.kernel and self.deadline == inf:
            result = result._replace(
                max_row_count=sqrt(MAX_KERNEL_VALUES / result.support_fraction)
            )
        return self._search_growing_samples(rows, result) if len(sample) < len(rows) else result

    def prepare_training(self, rows: Indices, tuning: TuningResult) -> tuple[Indices, TuningResult]:
        """Return the arguments of `train`: `rows` or a sample, and any kernel learned from them."""
        rows = self.split.subsample_rows(rows, int(min(len(rows), tuning.max_row_count)))
        if not (candidate := tuning.candidate).learned:
            return rows, tuning
        learned = self._build_problem(rows, "learned", []).learn_kernel(candidate, slice(None))
        return rows, tuning._replace(candidate=candidate._replace(learned=learned))

    def train(self, rows: Indices, tuning: TuningResult, tol: float = 1e-3) -> TableModel:
        """Fit the encoder and the estimator on `rows`. The model's summary is left empty."""
        data, candidate = self.data, tuning.candidate
        columns = self._fit_encoder(rows, candidate.kernel).columns
        for index, column in enumerate(columns):
            if isinstance(column, Category):
                columns[index] = column.with_raw_value_codes(data.batch[column.name])
        encoder = Encoder(columns)
        target = candidate.target.fit(data.y[rows])
        X, y = data.encode(encoder, rows), target.encode(data.y[rows])
        parameters = {"kernel": candidate.get_estimator_kernel(), "tol": tol, **tuning.parameters}
        if target.is_classification:
            classifier = SVC(class_weight=candidate.class_weight, **parameters)
            estimator: Any = self._fit_calibrated(classifier, X, y, rows)
        else:
            estimator = SVR(**parameters).fit(X, y)
        training_file = TrainingFile.from_batch(
            data.batch,
            feature_means=np.zeros(0) if encoder.is_sparse else X.mean(axis=0),
            support_rows=data.row_numbers[rows][estimator.support_],
        )
        return TableModel(estimator, target, encoder, training_file, {})

    def _fit_calibrated(self, classifier: SVC, X: Any, y: Indices, rows: Indices) -> SVC:
        """Fit `classifier` with probabilities. `X` and `y` encode the ascending `rows`."""
        sample = self.split.subsample_rows(rows, max(MIN_CALIBRATION_ROWS, len(rows) // FOLD_COUNT))
        if classifier.kernel == "linear" or 2 * len(sample) > len(rows):
            sample = rows
        indices = rows.searchsorted(sample) if sample is not rows else slice(None)
        calibrated = clone(classifier).set_params(probability=True)
        if (fold_indices := self.split.assign_calibration_folds(sample)) is None:
            calibrated.fit(X[indices], y[indices])
        else:
            fit_with_calibration_folds(calibrated, X[indices], y[indices], fold_indices)
        if not self.balance:  # Any class weights serve the ranking, and not the decision.
            calibrated.logit_offset_ = np.zeros_like(calibrated.logit_offset_)
        if sample is rows:
            return calibrated
        # Scores are in units of the margin, so a sample's sigmoids suit the full model.
        classifier.fit(X, y).set_params(probability=True)
        classifier._set_calibration(calibrated._get_calibration())
        return classifier

    def _explain_linear_kernel(self, rows: Indices) -> str:
        """Return the reason to try no kernel but the linear one, or "" if there is none."""
        if self.kernel:
            return "as asked" * (self.kernel == "linear")
        columns = self.data.columns
        all_sparse = all(isinstance(column, Text | Features) for column in columns)
        if all_sparse or len(columns) >= LINEAR_MIN_FEATURES:
            feature_count = self.data.fit_encoder(rows).feature_count
            if feature_count >= max(LINEAR_MIN_FEATURES, len(rows) / 4):
                return f"because there are {feature_count:,} features"
        return ""

    def _select_kernel(self, rows: Indices, is_large: bool) -> TuningResult:
        problem = self._build_problem(rows, "rbf")
        can_learn = is_learnable(problem.encoder)
        if self.kernel == "learned" and not can_learn:
            raise TableError(
                f"A learned kernel takes no text column and at most {MAX_LEARNED_FEATURES} "
                "features. Drop some columns, or choose another --kernel."
            )
        result, is_beaten = None, True
        has_enough_rows = len(rows) >= MIN_LEARNING_ROWS
        if self.kernel == "learned" or (can_learn and has_enough_rows and not self.kernel):
            result, is_beaten = problem.search_learned_kernel(self._create_candidate("learned"))
        if not result or (is_beaten and not self.kernel):
            result = self._search_fixed_kernel(rows, self.kernel or "rbf", problem)
        if self.kernel:
            return result._replace(reason="as asked")
        # The linear kernel is screened on clipped times, so that did not test its extrapolation.
        if self.split.time_column or (is_beaten and (can_learn or is_large)):
            linear = self._search_fixed_kernel(rows, "linear")
            if is_large and linear.error <= LINEAR_ERROR_ALLOWANCE * result.error + 1e-4:
                return linear._replace(reason="because it validates as well, and is faster")
            # It extrapolates a trend where the others hold the last value, so it must always win.
            gains = linear.fold_scores - result.fold_scores
            if (gains.min() if self.split.time_column else gains.mean()) > 0:
                return linear._replace(reason="because it validates best")
        if result.candidate.learned:
            return result._replace(reason="because neither RBF nor linear is clearly better")
        return result._replace(reason="which can fit any shape")

    def _create_candidate(self, kernel: str) -> Candidate:
        return Candidate(kernel, self.data.target, "balanced" if self.balance else None)

    def _search_fixed_kernel(
        self, rows: Indices, kernel: str, problem: TuningProblem | None = None
    ) -> TuningResult:
        problem = problem or self._build_problem(rows, kernel)
        return problem.select_variant(self._create_candidate(kernel), problem.search_fixed_kernel)

    def _search_growing_samples(self, rows: Indices, result: TuningResult) -> TuningResult:
        """Refine `result` on ever larger samples of `rows`, which favour a less smooth model.

        The samples also show how many rows are worth training on, and how many the time allows.
        """
        if (
            self.deadline == inf
            and len(rows) < MIN_ROWS_PER_SEARCHED_ROW * SAMPLE_GROWTH * MAX_TUNING_ROWS
        ):
            return result
        if not self.split.has_repeated_rows(rows):  # A nugget would more than double the time.
            result = result._replace(candidate=result.candidate._replace(has_nugget=False))
        train, test = (rows[side] for side in self.split.create_tuning_folds(rows)[-1])
        test = self.split.subsample_rows(test, MAX_VALIDATION_ROWS)
        size, previous_error = MAX_TUNING_ROWS, inf
        while True:
            sample = self.split.subsample_rows(train, size)
            fold = np.arange(len(sample)), len(sample) + np.arange(len(test))
            problem = self._build_problem(np.append(sample, test), result.candidate.kernel, [fold])
            start_time = monotonic()
            refined = problem.refine(result)
            now = monotonic()
            max_count = result.max_row_count
            if self.deadline < inf:  # Training time is about quadratic in the row count.
                time_ratio = max(self.deadline - now, 0) / (
                    TRAINING_COST_RATIO * (now - start_time)
                )
                max_count = max(len(sample) * sqrt(time_ratio), MAX_TUNING_ROWS)
            elif not self.kernel and refined.error > (1 - MIN_GROWTH_GAIN) * previous_error:
                plateau_count = MAX_PLATEAU_SUPPORT_VECTORS / refined.support_fraction
                max_count = min(max_count, max(plateau_count, 2 * size))
            result = refined._replace(reason=result.reason, max_row_count=max_count)
            size = size * SAMPLE_GROWTH
            previous_error = refined.error
            if MIN_ROWS_PER_SEARCHED_ROW * size > min(len(rows), max_count):
                return result

    def _fit_encoder(self, rows: Indices, kernel: str) -> Encoder:
        encoder = self.data.fit_encoder(rows)
        return encoder if kernel == "linear" else self._clip_times(encoder, rows, drop_cycles=True)

    def _clip_times(self, encoder: Encoder, rows: Indices, drop_cycles: bool = False) -> Encoder:
        """Return `encoder` with each time column clipped to its range in `rows`.

        Far from every support vector an RBF model returns its intercept. With clipping, a later
        date gets the trend of the last training date, and its own phase in each cycle.
        """
        columns = list(encoder.columns)
        for index, column in enumerate(columns):
            is_time = isinstance(column, Date) or column.name == self.split.time_column
            if not (is_time and isinstance(column, Number)):
                continue
            fitted = column.fit(self.data.values[index][rows])
            clipped = replace(column, minimum=fitted.minimum, maximum=fitted.maximum)
            clipped.is_clipped = True
            if drop_cycles and isinstance(clipped, Date):
                max_period = (clipped.maximum - clipped.minimum) / MIN_CYCLE_COUNT
                clipped.periods = [period for period in clipped.periods if period <= max_period]
            columns[index] = clipped
        return Encoder(columns)

    def _build_problem(
        self, rows: Indices, kernel: str, folds: list[Fold] | None = None
    ) -> TuningProblem:
        """Encode `rows` for `kernel`. By default, the folds are the split's."""
        data = self.data
        encoder = self._fit_encoder(rows, kernel)
        X = data.encode(encoder, rows)
        folds = self.split.create_tuning_folds(rows) if folds is None else folds
        if kernel != "linear" and self.split.time_column:
            # Each fold is tested on copies of its rows, clipped as they will be at prediction.
            for index, (train, test) in enumerate(folds):
                X_test = data.encode(self._clip_times(encoder, rows[train]), rows[test])
                folds[index] = train, len(rows) + np.arange(len(test))
                X = sp.vstack([X, X_test], "csr") if sp.issparse(X) else np.vstack([X, X_test])
                rows = np.append(rows, rows[test])
        # F1 would reward votes for rare classes, which calibration then reverses.
        metric = "accuracy" if self.metric == "f1_macro" else self.metric
        if metric == "accuracy" and len(data.target.labels) == 2 and is_learnable(encoder):
            metric = "roc_auc"  # It is less noisy, and calibration sets the threshold.
        return TuningProblem(self.split, rows, encoder, X, folds, metric)
