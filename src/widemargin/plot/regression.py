"""A regression on one feature, with its epsilon tube."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils import check_consistent_length, column_or_1d

from widemargin.estimators.regressors import NuSVR
from widemargin.inspection.losses import get_epsilon
from widemargin.inspection.models import convert_like
from widemargin.plot.common import (
    COLORS,
    FOREGROUND,
    SLACK_STYLE,
    PlotData,
    add_legend,
    create_axes,
)

CURVE_POINT_COUNT = 500
TUBE_STYLE: dict[str, Any] = {"color": COLORS[0], "alpha": 0.18, "linewidth": 0}


def tube(model: BaseEstimator, X: ArrayLike, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw a regressor's curve, its epsilon tube, and the slack of the rows outside the tube.

    Parameters
    ----------
    model : estimator
        Any fitted regressor. One without a tube, such as `KernelRidge`, gets only its curve.
    X : array-like of shape (n_samples, 1)
        The rows to draw. If they are the training rows, the support vectors are ringed.
    y : array-like of shape (n_samples,)
        The targets.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from widemargin import SVR, plot
    >>> X, y = [[0], [1], [2], [3]], [0, 1, 1, 0]
    >>> ax = plot.tube(SVR().fit(X, y), X, y)
    """
    if not is_regressor(model):
        raise TypeError("tube draws a regressor. For a classifier, use plot.boundary.")
    data = PlotData(model, X, feature_count=1)
    x = data.points[:, 0]
    targets = column_or_1d(y, dtype=np.float64)
    check_consistent_length(X, targets)
    predicted = np.ravel(model.predict(X))
    epsilon = get_epsilon(model)
    is_optimum = data.svm and not hasattr(data.svm.estimator, "compression_")
    if data.svm and is_optimum and isinstance(data.svm.estimator, NuSVR) and len(data.support):
        # NuSVR optimises its tube, which extends to the nearest support vector.
        residuals = (targets - predicted)[data.support]
        epsilon = max(float((np.sign(data.svm.dual_coef[0]) * residuals).min()), 0)
    grid = np.linspace(*data.compute_limits(0.03)[0], CURVE_POINT_COUNT)
    curve = np.ravel(model.predict(convert_like(grid[:, None], X)))

    ax = ax or create_axes()
    ax.plot(grid, curve, color=FOREGROUND, label="prediction")
    if epsilon is not None:
        label = f"tube, epsilon = {epsilon:.3g}"
        ax.fill_between(grid, curve - epsilon, curve + epsilon, label=label, **TUBE_STYLE)
        clipped = targets.clip(predicted - epsilon, predicted + epsilon)
        has_slack = clipped != targets
        ax.vlines(x[has_slack], clipped[has_slack], targets[has_slack], **SLACK_STYLE)
    ax.scatter(x, targets, s=data.compute_marker_size(ax), color=COLORS[0], zorder=3)
    data.draw_support_vectors(ax, np.column_stack([x, targets]))
    ax.set(xlabel=data.feature_names[0], ylabel="y", xlim=grid[[0, -1]])
    add_legend(ax, ax.get_legend_handles_labels()[0])
    return ax
