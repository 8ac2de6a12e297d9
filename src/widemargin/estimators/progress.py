"""Reporting on a fit: scikit-learn's callbacks, and convergence warnings."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
from sklearn.callback import CallbackContext
from sklearn.exceptions import ConvergenceWarning

from widemargin.estimators.sklearn_internals import (
    has_callbacks,
    open_callback_context,
    route_callback_metadata,
)
from widemargin.runtime.arrays import Indices, Vector
from widemargin.solvers.problem import Settings, TerminationStatus

TOLERANCE_SCHEDULE = 1000, 100, 10, 1  # the factor on `tol` in each stage that callbacks observe

_SCALING_HINT = "Scale the columns and any targets (as StandardScaler does), lower C, or raise tol."
_STATUS_MESSAGES = {
    TerminationStatus.MAX_ITER: "reached max_iter={0.max_iter}. Raise max_iter, or set it to -1.",
    TerminationStatus.MAX_TIME: (
        "reached max_time={0.max_time} seconds. Raise max_time, or set it to None."
    ),
    TerminationStatus.ROUNDING: f"is limited by rounding in float64. {_SCALING_HINT}",
    TerminationStatus.STALLED: (
        f"stopped making progress on an ill-conditioned problem. {_SCALING_HINT}"
    ),
    TerminationStatus.NO_MARGIN: (
        "found no margin: at this nu the classes' reduced convex hulls intersect, so the optimal "
        "decision function is zero. Raise nu, or use SVC."
    ),
}


def warn_if_unsolved(
    estimator: Any, statuses: Indices, residuals: Vector, measure: str = "violation"
) -> None:
    """Emit one `ConvergenceWarning`, for the unconverged problem with the largest residual.

    A residual is NaN if the problem was solved only on a subsample.
    """
    if not (unsolved_count := np.count_nonzero(statuses)):
        return
    name = type(estimator).__name__
    worst = np.where(statuses != TerminationStatus.CONVERGED, residuals, -inf).argmax()
    status = TerminationStatus(statuses[worst])
    if status == TerminationStatus.MAX_TIME and np.isnan(residuals[worst]):
        message = (
            f"{name} reached max_time={estimator.max_time} seconds, so it used a subsample of the "
            "training data. Raise max_time, or set it to None."
        )
    else:
        scope = f" in {unsolved_count} of its {len(statuses)} problems" if len(statuses) > 1 else ""
        message = (
            f"{name} stopped at a {measure} of {residuals[worst]:.3g} for tol={estimator.tol:g}"
            f"{scope}. It {_STATUS_MESSAGES[status].format(estimator)}"
        )
    warnings.warn(message, ConvergenceWarning, stacklevel=3)


@dataclass
class FitTask:
    """One call of `fit` in scikit-learn's tree of callback tasks."""

    estimator: Any
    X: Any
    y: Any
    hook_metadata: Mapping[str, Any]
    context: CallbackContext | None = None  # None if the estimator has no callbacks

    def run_stages(self, train: Callable[[Settings], Any], settings: Settings) -> Any:
        """Return `train(settings)`, which must leave the estimator fitted.

        With callbacks, call `train` for each tolerance in `TOLERANCE_SCHEDULE`, so that they can
        score each intermediate model or stop the fit. The iteration counts are summed.
        """
        if self.context is None:
            return train(settings)
        iteration_counts = np.zeros(1, np.intp)
        for tol_factor in TOLERANCE_SCHEDULE:
            stage = self.context.subcontext(task_name="stage")
            self.notify_begin(stage)
            remaining = settings.max_iter - iteration_counts.max()
            result = train(replace(settings, tol=settings.tol * tol_factor, max_iter=remaining))
            iteration_counts = iteration_counts + result.iteration_counts
            is_scalar = np.ndim(self.estimator.n_iter_) == 0
            self.estimator.n_iter_ = int(iteration_counts.max()) if is_scalar else iteration_counts
            if self.notify_end(stage) or result.statuses.any():
                break
        return result._replace(iteration_counts=iteration_counts)

    def notify_begin(self, context: CallbackContext) -> None:
        metadata = self.hook_metadata["on_fit_task_begin"]
        context.call_on_fit_task_begin(
            estimator=self.estimator, X=self.X, y=self.y, metadata=metadata
        )

    def notify_end(self, context: CallbackContext) -> bool:
        """Return whether a callback requests to stop."""
        return context.call_on_fit_task_end(
            estimator=self.estimator,
            X=self.X,
            y=self.y,
            metadata=self.hook_metadata["on_fit_task_end"],
            # With no attributes to override, callbacks receive a copy of the estimator.
            reconstruction_attributes={} if self.estimator.__sklearn_is_fitted__() else None,
        )


@contextmanager
def open_fit_task(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    params: Mapping[str, Any],
    method: str = "fit",
) -> Iterator[FitTask]:
    """Notify the estimator's callbacks of the beginning and the end of the enclosed fit.

    `params` are the extra keyword arguments of `method`, such as `X_val` and `y_val`.
    """
    if not (params or has_callbacks(estimator)):
        yield FitTask(estimator, X, y, {})
        return
    hook_metadata = route_callback_metadata(estimator, method, sample_weight, params)
    with open_callback_context(estimator, len(TOLERANCE_SCHEDULE)) as context:
        task = FitTask(estimator, X, y, hook_metadata, context)
        task.notify_begin(context)
        yield task
        task.notify_end(context)
