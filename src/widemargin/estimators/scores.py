"""The default scores of plain arrays. scikit-learn's validation takes as long as a small fit.

Like scikit-learn's own mixins, this imports `sklearn.metrics` on use: it loads `scipy.stats`,
which takes over half a second, and a fit needs neither.
"""

from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_accuracy(y: Any, predicted: Any, sample_weight: Any) -> float:
    """Return `accuracy_score(y, predicted, sample_weight=sample_weight)`."""
    if sample_weight is None and _are_numeric_vectors(y, predicted):
        with np.errstate(invalid="ignore"):  # NaN and infinity are not equal to their casts
            is_integral = not np.count_nonzero(y.astype(np.int64) != y)
        if is_integral:
            return int(np.count_nonzero(y == predicted)) / len(y)
    from sklearn.metrics import accuracy_score

    return float(accuracy_score(y, predicted, sample_weight=sample_weight))


def compute_r2(y: Any, predicted: Any, sample_weight: Any) -> float:
    """Return `r2_score(y, predicted, sample_weight=sample_weight)`."""
    if sample_weight is None and _are_numeric_vectors(y, predicted):
        y = y.astype(np.float64)
        with np.errstate(all="ignore"):
            error, variation = _sum_squares(y - predicted), _sum_squares(y - y.mean())
        if error < inf and 0 < variation < inf:
            return 1 - error / variation
    from sklearn.metrics import r2_score

    return float(r2_score(y, predicted, sample_weight=sample_weight))


def _are_numeric_vectors(y: Any, predicted: Any) -> bool:
    return (
        type(y) is type(predicted) is np.ndarray
        and y.shape == predicted.shape == (y.size or 1,)
        and {y.dtype.kind, predicted.dtype.kind} <= set("biuf")
    )


def _sum_squares(values: NDArray[np.float64]) -> float:
    return float(np.add.reduce(values * values))
