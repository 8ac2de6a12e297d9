"""Decision values on a fold's held-out rows, for all the models of a path in one kernel pass."""

from collections.abc import Iterator, Sequence

import numpy as np

from widemargin.gram.base import Gram, RaggedIndices
from widemargin.runtime.arrays import Indices, Matrix, Precision, Vector
from widemargin.solvers.problem import Settings
from widemargin.solvers.smo.iterate import ERROR_DEVIATIONS
from widemargin.training.multiclass import CHUNK_SCORES, evaluate_linear
from widemargin.training.trainer import FitResult, Trainer

TYPICAL_ERROR_FRACTION = 0.1  # of the root sum of squares of the terms' roundoff bounds


def compute_out_of_fold_scores(
    trainer: Trainer, fits: Sequence[FitResult], rows: Indices, settings: Settings
) -> Iterator[tuple[slice, list[Matrix]]]:
    """For each chunk of `rows`, yield its slice and each fit's `scores[function, row]`."""
    gram, gram_rows, X, *_ = trainer.kernel_data
    if X is None and (known_sums := _get_solver_sums(fits, rows, settings.tol)):
        pairs = zip(known_sums, fits, strict=True)
        yield slice(0, len(rows)), [fit_sums + fit.intercepts[:, None] for fit_sums, fit in pairs]
        return
    support = np.unique(np.concatenate([fit.support for fit in fits]))
    coef = np.zeros((len(fits), trainer.strategy.output_count, len(support)))
    for fit_coef, fit in zip(coef, fits, strict=True):
        fit_coef[:, support.searchsorted(fit.support)] = fit.coef
    stacked_coef = np.concatenate(coef)
    layout = trainer.get_layout(support)
    columns = RaggedIndices(gram_rows[support], layout.group_offsets)
    group_count = len(columns.offsets) - 1
    precision = _select_precision(gram, fits, settings.tol)
    chunk_size = max(64, CHUNK_SCORES // (len(stacked_coef) * group_count))
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        if X is not None:
            X_chunk = X[rows[chunk]]
            scores = [
                evaluate_linear(X_chunk, fit.w, fit.intercepts, np.transpose).T for fit in fits
            ]
        else:
            indices = gram_rows[rows[chunk]]
            offsets = np.arange(group_count + 1) * len(indices)
            row_groups = RaggedIndices(np.tile(indices, group_count), offsets)
            sums = gram.multiply(row_groups, columns, stacked_coef, precision, settings.thread_pool)
            sums = sums.reshape(*coef.shape[:2], group_count, -1)
            scores = list(map(layout.compute_scores, sums, (fit.intercepts for fit in fits)))
        yield chunk, scores


def _get_solver_sums(fits: Sequence[FitResult], rows: Indices, tol: float) -> list[Vector] | None:
    """Return each fit's kernel sums from the solver's gradient, if their error is below `tol`."""
    sums = []
    for fit in fits:
        if fit.point is None:
            return None
        sums.append(fit.point.kernel_product[rows])
        errors = TYPICAL_ERROR_FRACTION / ERROR_DEVIATIONS * fit.point.error_bound[rows]
        if np.isnan(sums[-1]).any() or not (errors < tol * fit.tol_scale).all():
            return None
    return sums


def _select_precision(gram: Gram, fits: Sequence[FitResult], tol: float) -> Precision:
    """Return float32 if its estimated error in the scores is below the solver's tolerance."""
    if not gram.supports_float32 or (roundoff := gram.estimate_roundoff(np.float32)) is None:
        return np.float64
    coef_norm = max(np.linalg.norm(fit.coef, axis=1).max() / fit.tol_scale for fit in fits)
    return np.float32 if TYPICAL_ERROR_FRACTION * roundoff.max() * coef_norm < tol else np.float64
