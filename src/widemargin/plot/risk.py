"""Loss functions, and the terms of the risk as a model's complexity changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone

from widemargin.inspection import risk_decomposition
from widemargin.inspection.losses import CLASS_LOSSES, REGRESSION_LOSSES
from widemargin.inspection.task import Task, is_regression
from widemargin.plot.common import COLORS, FOREGROUND, configure_parameter_axis, create_axes


def losses(task: Task = "classification", *, epsilon: float = 0.5, ax: Axes | None = None) -> Axes:
    """Draw each loss of `empirical_risk` against the functional margin or the residual.

    Parameters
    ----------
    task : {"classification", "regression"}, default="classification"
        Which losses to draw.
    epsilon : float, default=0.5
        The radius of the tube of the epsilon-insensitive loss.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from widemargin import plot
    >>> [line.get_label() for line in plot.losses("regression").lines]
    ['squared', 'absolute', 'epsilon_insensitive']
    """
    if is_regression(task):
        x = np.linspace(-1, 1, 601) * max(2, 3 * epsilon)
        xlabel = "residual, y - f(x)"
        curves = {name: loss(x, epsilon) for name, loss in REGRESSION_LOSSES.items()}
    else:
        x = np.linspace(-3, 3, 601)
        xlabel = "functional margin, y f(x)"
        curves = {name: loss(x) for name, loss in CLASS_LOSSES.items()}
    ax = ax or create_axes()
    for (name, curve), color in zip(curves.items(), COLORS, strict=False):
        ax.plot(x, curve, color=color, linewidth=2, label=name)
    ax.set(xlabel=xlabel, ylabel="loss", xlim=x[[0, -1]], ylim=(-0.05, x[-1] + 1))
    ax.legend()
    return ax


def bias_variance(
    estimator: BaseEstimator,
    X: ArrayLike,
    y: ArrayLike,
    parameter: str,
    values: Sequence[Any],
    *,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the risk and its terms against one parameter, using the same training sets throughout.

    Parameters
    ----------
    estimator : estimator
        Any scikit-learn classifier or regressor. Clones of it are fitted.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows.
    y : array-like of shape (n_samples,)
        The labels or targets.
    parameter : str
        The name of the parameter to vary, as `set_params` takes it.
    values : sequence
        Its values.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.
    **options : dict
        Arguments of `widemargin.inspection.bias_variance`, such as `truth` and `train_size`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import SVR, plot
    >>> X = np.linspace(0, 6, 100)[:, None]
    >>> ax = plot.bias_variance(SVR(), X, np.sin(X[:, 0]), "gamma", [0.1, 1, 10], fits=4)
    """
    if not len(values):
        raise ValueError(f"values is empty. Give the values of {parameter} to try.")
    models = (clone(estimator).set_params(**{parameter: value}) for value in values)
    results = [risk_decomposition.bias_variance(model, X, y, **options) for model in models]
    ax = ax or create_axes()
    x = configure_parameter_axis(ax.xaxis, parameter, values)
    results = [results[index] for index in x.argsort()]
    x.sort()
    ax.plot(x, [r.risk for r in results], "o-", color=FOREGROUND, markersize=4, label="risk")
    for name, color in zip(results[0].parts(), COLORS, strict=False):
        ax.plot(x, [r.parts()[name] for r in results], color=color, linewidth=2, label=name)
    training_risks = [r.training_risk for r in results]
    ax.plot(x, training_risks, ":", color=FOREGROUND, label="on the training rows")
    ax.set(ylabel=f"mean {results[0].loss} loss", ylim=(0, None))
    ax.legend()
    return ax
