"""Cross-validation of a parameter grid, with kernel values shared by all folds and values of C."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.base import is_classifier

from widemargin.estimators.kernel_fit import BaseKernelSVM, ValidatedData
from widemargin.estimators.parameters import is_enabled
from widemargin.estimators.targets import compute_class_multipliers
from widemargin.kernels import Kernel
from widemargin.runtime.arrays import Indices, Matrix, Vector
from widemargin.solvers.problem import Settings, TerminationStatus
from widemargin.training.calibration import (
    Calibration,
    compute_calibration_weights,
    fit_calibration,
)
from widemargin.training.grid import Axis, GridPoint, search_grid
from widemargin.training.out_of_fold import compute_out_of_fold_scores
from widemargin.training.progress import track_search
from widemargin.training.subsampling import DeadlineExceededError
from widemargin.training.trainer import FitResult, Trainer

type Params = dict[str, Any]
type Split = tuple[Indices, Indices]  # the rows of X to train on and to test on
type RowScorer = Callable[[BaseKernelSVM, Indices, Vector], float]  # model, rows, their weights


class GridResult(NamedTuple):
    params: Params
    scores: Vector  # of each fold
    support_count: float  # the mean over the folds
    seconds: float  # for one fold, including the scoring


class CrossValidation:
    """Scores the estimators from `search._create_estimator` on the given splits of `data`.

    All folds are trained in one batch, and all parameter settings with one kernel form one path.
    `score_rows` is None for accuracy or R squared. With `abort_at_deadline`, reaching the deadline
    raises `DeadlineExceededError`.
    """

    def __init__(
        self,
        search: Any,
        data: ValidatedData,
        splits: Sequence[Split],
        score_rows: RowScorer | None,
        abort_at_deadline: bool,
    ) -> None:
        self._search = search
        self._data = data
        self._score_rows = score_rows
        self._abort_at_deadline = abort_at_deadline
        self._is_calibrated = is_enabled(getattr(search, "probability", False))
        self._test_rows = [test[data.sample_weight[test] > 0] for _, test in splits]
        # Sample weights for each fold and row of X. A split may repeat a row.
        self._train_weights, self._test_weights = (
            [
                data.sample_weight * np.bincount(split[side], minlength=len(data.y))
                for split in splits
            ]
            for side in (0, 1)
        )
        rows = data.training_set.duplicates.row_indices
        if not splits or not all(w[rows].any() for w in self._train_weights + self._test_weights):
            raise ValueError(
                "cv gave no folds, or a fold with no weighted rows to train on or to test on. "
                "Use fewer folds, or shuffle the rows."
            )
        self._class_weights, self._trainer_weights = zip(
            *map(self._compute_trainer_weights, self._train_weights), strict=True
        )
        self.convergence: list[tuple[Indices, Vector]] = []  # each path's statuses and violations

    def search_grid(self, axes: list[Axis], settings: Settings) -> list[GridResult]:
        """Search the grid, and return the evaluated points in grid order."""
        names = [axis.name for axis in axes]
        results: dict[GridPoint, GridResult] = {}

        def score_path(path: list[Params], settings: Settings) -> None:
            progress.current_params = path[-1]
            start_time = perf_counter()
            scores, support_counts = self._score_path(path, settings)
            progress.mean_scores.extend(scores.mean(axis=1))
            seconds = (perf_counter() - start_time) / scores.size
            for params, fold_scores, counts in zip(path, scores, support_counts, strict=True):
                results[*params.values()] = GridResult(params, fold_scores, counts.mean(), seconds)

        def score_points(points: list[GridPoint]) -> list[float]:
            progress.expected_count += len(set(points))
            paths = defaultdict(list)
            for point in sorted(set(points), key=lambda point: (point[0], str(point))):  # by C
                params = dict(zip(names, point, strict=True))
                paths[params.get("gamma")].append(params)
            # A large gamma gives the most support vectors, so its path is scheduled first.
            gammas = sorted(paths, key=lambda gamma: -gamma if isinstance(gamma, float) else 0)
            settings.map_parallel(score_path, [paths[g] for g in gammas], self._is_thread_safe())
            return [results[point].scores.mean() for point in points]

        with track_search(settings, any(axis.values is None for axis in axes)) as progress:
            return [results[point] for point in search_grid(axes, score_points)]

    def _is_thread_safe(self) -> bool:
        """Return whether scoring calls neither a user's function nor a GPU."""
        return (
            isinstance(self._search.kernel, str | Kernel)
            and not callable(self._search.scoring)
            and not self._data.training_set.device_rows
        )

    def _compute_trainer_weights(self, sample_weight: Vector) -> tuple[Any, Matrix]:
        """Return a fold's class weights, and the weights of its model and calibration folds."""
        search = self._search
        weights = self._data.training_set.duplicates.sum_weights(sample_weight)
        if not is_classifier(search):
            return None, weights[None]
        labels = self._data.training_set.y.astype(np.intp)
        class_weight = search.class_weight_
        if search.class_weight == "balanced":  # it counts only the fold's training rows
            totals: Any = np.bincount(labels, weights)
            class_weight = compute_class_multipliers("balanced", search.classes_, totals)
        if self._is_calibrated:
            return class_weight, compute_calibration_weights(labels, weights, class_weight)
        return class_weight, (weights * class_weight[labels])[None]

    def _score_path(self, path: Sequence[Params], settings: Settings) -> Matrix:
        """Return scores and support vector counts, each as `[step, fold]`, for one gamma."""
        models = [self._search._create_estimator(params) for params in path]
        folds = range(len(self._train_weights))
        if path[0].get("gamma") != "scale":
            return self._score_folds(models, self._data, folds, settings)
        # Each fold derives gamma from its training rows, so the folds share no kernel values.
        fold_data = (self._data._replace(sample_weight=w) for w in self._train_weights)
        return np.dstack(
            [self._score_folds(models, data, [f], settings) for f, data in enumerate(fold_data)]
        )

    def _score_folds(
        self, models: list[Any], data: ValidatedData, folds: Sequence[int], settings: Settings
    ) -> Matrix:
        if self._abort_at_deadline and settings.is_past_deadline():
            raise DeadlineExceededError
        training_set = data.training_set
        kernel = models[0]._resolve_kernel(data)
        kernel_data = training_set.create_kernel_data(data.X, kernel, settings)
        if kernel_data.X is None and len(models) > 1 and not training_set.distances:
            kernel_data = kernel_data.store_if_expensive(settings)
        weights = np.concatenate([self._trainer_weights[fold] for fold in folds])
        trainer = Trainer(models[0]._create_strategy(training_set), kernel_data, weights)
        trainer.run([model._create_formulation() for model in models], settings)
        if self._abort_at_deadline and (trainer.statuses == TerminationStatus.MAX_TIME).any():
            raise DeadlineExceededError
        self.convergence.append((trainer.statuses.ravel(), trainer.violations.ravel()))

        labels = training_set.y.astype(np.intp) if self._is_calibrated else None
        results = np.empty((2, len(models), len(folds)))
        scores, support_counts = results
        for index, fold in enumerate(folds):
            trainer_fold = index * len(weights) // len(folds)
            fits = [trainer.get_result(step, trainer_fold) for step in range(len(models))]
            support_counts[:, index] = [len(fit.support) for fit in fits]
            calibrations = [
                fit_calibration(
                    trainer, labels, self._class_weights[fold], settings, step, trainer_fold
                )
                if labels is not None
                else None
                for step in range(len(models))
            ]
            if self._score_rows is None:
                scores[:, index] = self._score_by_default(
                    trainer, fits, calibrations, fold, settings
                )
                continue
            rows = self._test_rows[fold]
            for step, fit in enumerate(fits):
                fit = fit._replace(w=kernel_data.expand_weights(fit.w, data.X))
                model = self._build_fitted_model(models[step], kernel, fit, calibrations[step])
                scores[step, index] = self._score_rows(model, rows, self._data.sample_weight[rows])
        return results

    def _score_by_default(
        self,
        trainer: Trainer,
        fits: list[FitResult],
        calibrations: list[Calibration | None],
        fold: int,
        settings: Settings,
    ) -> Vector:
        """Return each fit's accuracy or R squared, from one pass over the kernel values."""
        search = self._search
        weights = self._data.training_set.duplicates.sum_weights(self._test_weights[fold])
        rows = weights.nonzero()[0]
        weights = weights[rows]
        y = self._data.training_set.y[rows]
        pairwise = trainer.strategy.pairwise
        losses = np.zeros(len(fits))
        for chunk, path_scores in compute_out_of_fold_scores(trainer, fits, rows, settings):
            for step, scores in enumerate(path_scores):
                if calibration := calibrations[step]:
                    errors = calibration.predict_class_indices(scores, pairwise) != y[chunk]
                elif is_classifier(search):
                    signed_scores = scores * search._get_coefficient_sign()
                    errors = search._predict_class_indices(signed_scores, pairwise) != y[chunk]
                else:
                    errors = (scores[0] - y[chunk]) ** 2
                losses[step] += (weights[chunk] * errors).sum()
        if is_classifier(search):  # the denominator includes any class whose class_weight is zero
            return (weights.sum() - losses) / self._test_weights[fold].sum()
        total_squares = (weights * (y - np.average(y, weights=weights)) ** 2).sum()
        return 1 - losses / total_squares if total_squares else 1.0 * (losses == 0)

    def _build_fitted_model(
        self, template: Any, kernel: Any, fit: FitResult, calibration: Calibration | None
    ) -> BaseKernelSVM:
        """Return one fold's model as an estimator, for a scorer."""
        model = copy(template)
        data = self._data
        for name in ("classes_", "class_weight_", "n_features_in_", "feature_names_in_"):
            if name in vars(self._search):
                setattr(model, name, getattr(self._search, name))
        if device_rows := data.training_set.device_rows:  # the scorer passes it host arrays
            model.device = device_rows.device_name
        model.kernel_ = kernel
        support = data.training_set.duplicates.unique_rows[fit.support]
        model._set_fitted_attributes(data.X, data.y[support], fit._replace(support=support))
        if calibration:
            model._set_calibration(calibration)
        return model


def format_results(points: list[GridResult]) -> dict[str, Any]:
    """Return GridSearchCV's `cv_results_`."""
    grid = [point.params for point in points]
    scores = np.array([point.scores for point in points])
    means = scores.mean(axis=1)
    if np.isnan(means).all():
        raise ValueError(
            "The scorer gave NaN on at least one fold for every grid point. Use fewer folds, so "
            "that each has every class, or another `scoring`."
        )
    results: dict[str, Any] = {"mean_fit_time": np.array([point.seconds for point in points])}
    for name in ("std_fit_time", "mean_score_time", "std_score_time"):
        results[name] = np.zeros(len(grid))
    for name in sorted(set[str]().union(*grid)):
        values = [params.get(name, np.nan) for params in grid]  # a kernel can lack gamma
        is_numeric = all(isinstance(value, float) for value in values)
        results[f"param_{name}"] = np.array(values, float if is_numeric else object)
    return results | {
        "params": grid,
        **{f"split{fold}_test_score": column.copy() for fold, column in enumerate(scores.T)},
        "mean_test_score": means,
        "std_test_score": scores.std(axis=1),
        "rank_test_score": rankdata(np.nan_to_num(-means, nan=np.inf), "min").astype(np.int32),
    }
