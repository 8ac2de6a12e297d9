"""Prediction intervals of a regression, from the residuals of its held-out rows."""

from math import ceil
from numbers import Real
from typing import Any

import numpy as np

from widemargin.runtime.arrays import Matrix, Vector
from widemargin.tables.columns.target import Target
from widemargin.tables.errors import TableError


def compute_half_width(target: Target, summary: dict[str, Any], coverage: float) -> float:
    """Return the split conformal quantile of the absolute residuals, in the estimator's units."""
    if not (isinstance(coverage, Real) and 0 < coverage < 1):
        raise TableError(
            f"An interval's coverage is between 0 and 1, such as 0.9. Got {coverage!r}."
        )
    if target.is_classification:
        raise TableError("This model predicts a label, which has no interval. Use probabilities.")
    if not summary:
        raise TableError("Only a model from `fit` has the held-out residuals for an interval.")
    residuals = summary["scores"]["residuals"]
    actual, predicted = (target.encode(np.array(residuals[k])) for k in ("actual", "predicted"))
    rank = ceil(round((len(actual) + 1) * coverage, 9))
    if rank > len(actual):
        raise TableError(
            f"The model's {len(actual):,} held-out residuals support a coverage of at most "
            f"{int(1000 * len(actual) / (len(actual) + 1)) / 1000}. Got {coverage}."
        )
    return float(np.sort(abs(actual - predicted))[max(rank, 1) - 1])


def compute_bounds(target: Target, predictions: Vector, half_width: float) -> Matrix:
    """Return `[row, 2]`: the lower and upper bound around each of `predictions`."""
    return target.decode(target.encode(predictions)[:, None] + [-half_width, half_width])
