"""The threshold at which an outlier detector flags a given fraction of new samples.

Training scores are too high for that, because each support vector's includes its own k(x, x).
"""

from dataclasses import replace

import numpy as np

from widemargin.runtime.arrays import Indices, Vector
from widemargin.solvers.problem import Settings
from widemargin.training.out_of_fold import compute_out_of_fold_scores
from widemargin.training.trainer import FitResult, Trainer


def estimate_held_out_sums(trainer: Trainer, settings: Settings) -> Vector:
    """Estimate each unique row's `K @ coef` in the one-class model trained without it.

    `trainer.weights` must be from `compute_fold_weights`. Removing a row that is not a support
    vector changes nothing, and removing one that is can only lower its sum.
    """
    exact_settings = replace(settings, tol=0.0)  # selects float64, as sums can be nearly equal

    def compute_sums(fit: FitResult, rows: Indices) -> Vector:
        fit = fit._replace(intercepts=np.zeros(1))
        chunks = compute_out_of_fold_scores(trainer, [fit], rows, exact_settings)
        return np.concatenate([scores[0] for _, (scores,) in chunks])

    full_weights, *fold_weights = trainer.weights
    full_fit = trainer.get_result()
    sums = compute_sums(full_fit, np.arange(len(full_weights)))
    decreases = np.zeros(len(sums))
    for fold, weights in enumerate(fold_weights, 1):
        held_out_fractions = 1 - weights / full_weights
        if len(rows := full_fit.support[held_out_fractions[full_fit.support] > 0]):
            fit = trainer.get_result(fold=fold)
            fold_sums = compute_sums(fit, rows) * (full_fit.coef.sum() / fit.coef.sum())
            decreases[rows] += held_out_fractions[rows] * np.maximum(sums[rows] - fold_sums, 0)
    return sums - decreases


def find_threshold(scores: Vector, weights: Vector, fraction: float) -> float:
    """Return a value between two `scores`, with at most `fraction` of the weight below it."""
    order = scores.argsort()
    cumulative = weights[order].cumsum()
    count = cumulative.searchsorted(fraction * cumulative[-1] * (1 + 1e-12), "right")
    return float(scores[order[max(count - 1, 0) : count + 1]].mean())
