"""LIBSVM's pairwise coupling, for the probabilities of models imported from it or scikit-learn.

It is the second method of Wu, Lin and Weng (2004). LIBSVM stops the iteration at a loose
tolerance, so reproducing its output requires the same iterates.
"""

import numpy as np
from scipy.special import expit

from widemargin.runtime.arrays import Indices, Matrix, Vector

MIN_PROBABILITY = 1e-7  # of either class of a pair
TOLERANCE = 0.005  # divided by the number of classes
COUPLINGS = ("libsvm", "scikit-learn")  # scikit-learn iterates even for two classes


def couple_probabilities(
    scores: Matrix, A: Vector, B: Vector, coupling: str, class_order: Indices | None = None
) -> Matrix:
    """Return `probabilities[row, class]` from `scores[row, pair]`, where a positive score favours
    the pair's first class. A and B are the sigmoid parameters of each pair.

    `class_order` is the order of the coordinate updates, which is ascending by default.
    """
    pair_probabilities = expit(-(A * scores + B)).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    if len(A) == 1 and coupling == "libsvm":
        return np.hstack([pair_probabilities, 1 - pair_probabilities])
    class_count = int(np.sqrt(2 * len(A))) + 1
    first, second = np.triu_indices(class_count, 1)
    r = np.zeros((class_count, class_count, len(scores)))  # r[i, j] = P(i | i or j)
    r[first, second] = pair_probabilities.T
    r[second, first] = 1 - pair_probabilities.T
    Q = -r * r.transpose(1, 0, 2)
    Q[np.diag_indices(class_count)] = (r**2).sum(axis=0)
    return np.ascontiguousarray(_minimize_quadratic(Q, class_order).T)


def _minimize_quadratic(Q: Matrix, class_order: Indices | None) -> Matrix:
    """For each `Q[:, :, row]`, minimise p'Qp subject to sum(p) = 1, by coordinate descent."""
    class_count, _, row_count = Q.shape
    p = np.full((class_count, row_count), 1 / class_count)
    for _ in range(max(100, class_count)):
        Qp = np.einsum("ijr,jr->ir", Q, p)
        pQp = (p * Qp).sum(axis=0)
        is_active = abs(Qp - pQp).max(axis=0) >= TOLERANCE / class_count
        if not is_active.any():
            break
        for t in range(class_count) if class_order is None else class_order:
            step = is_active * (pQp - Qp[t]) / Q[t, t]
            p[t] += step
            pQp = (pQp + step * (step * Q[t, t] + 2 * Qp[t])) / (1 + step) ** 2
            Qp = (Qp + step * Q[t]) / (1 + step)
            p /= 1 + step
    return p
