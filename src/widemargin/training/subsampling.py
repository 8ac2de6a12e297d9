"""Training within a deadline, on subsamples of increasing size.

An interrupted SMO iterate can be as inaccurate as a random classifier, because SMO first updates
the largest violators, which are the noisiest samples. The optimum of a subsample is far better.
"""

from collections.abc import Callable
from math import inf, sqrt
from time import monotonic

import numpy as np

from widemargin.runtime.arrays import Indices, Vector

MAX_GROWTH = 4.0  # at a quadratic cost, all the earlier subsamples add 1/15 to the last one
MIN_GROWTH = 1.2  # a smaller increase is not worth another fit
TIME_SAFETY_FACTOR = 0.8  # the fraction of the remaining time that the next fit is planned to use
MIN_ROWS_PER_CLASS = 4
GOLDEN_RATIO = (1 + sqrt(5)) / 2


class DeadlineExceededError(Exception):
    """The deadline interrupted a fit, and the result for a smaller subsample is available."""


def train_on_growing_subsamples[Result](
    train: Callable[[float, bool], Result], initial_fraction: float, deadline: float
) -> Result:
    """Return `train(fraction, has_fallback)` for the largest fraction that meets `deadline`.

    `train` uses that fraction of the samples. If `has_fallback` is true, it may raise
    `DeadlineExceededError` to discard its result. Without a deadline there is one call.
    """
    fraction = 1.0 if deadline == inf or initial_fraction > 0.5 else initial_fraction
    start_time = monotonic()
    result = train(fraction, False)
    while fraction < 1 and (now := monotonic()) < deadline:
        # Assume a quadratic cost. The first time is unreliable, because it can include compilation.
        growth = sqrt(TIME_SAFETY_FACTOR * (deadline - now) / max(now - start_time, 1e-6))
        if growth < MIN_GROWTH and fraction * growth < 1 and fraction > initial_fraction:
            break
        if fraction * growth < 1:
            growth = min(max(growth, MIN_GROWTH), MAX_GROWTH)
        fraction = min(fraction * growth, 1.0)
        start_time = now
        try:
            result = train(fraction, True)
        except DeadlineExceededError:
            break
    return result


def compute_subsample_factors(
    labels: Indices, weights: Vector, fraction: float, required_rows: Indices | None = None
) -> Vector:
    """Return a factor in [0, 1] on each row's weight, which is 0 for rows outside the subsample.

    The subsample is stratified by the ascending `labels`, and includes `required_rows`. Heavy rows
    and small classes have a higher inclusion probability and a proportionally lower factor, so
    the expected factor of every row is `fraction`.
    """
    class_sizes = np.bincount(labels)
    probabilities = np.maximum(
        fraction * np.maximum(weights / weights.mean(), 1), MIN_ROWS_PER_CLASS / class_sizes[labels]
    ).clip(max=1)
    if required_rows is not None:
        probabilities[required_rows] = 1
    # A low-discrepancy sequence in each class, so that sorted data is covered evenly.
    ranks = np.arange(len(labels)) - (class_sizes.cumsum() - class_sizes)[labels]
    return np.where(ranks * GOLDEN_RATIO % 1 < probabilities, fraction / probabilities, 0.0)
