"""The cross-validation scores of a search over C and gamma."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from scipy.interpolate import NearestNDInterpolator
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from widemargin.plot.common import (
    COLORS,
    FOREGROUND,
    configure_parameter_axis,
    create_axes,
    escape_text,
    format_value,
)
from widemargin.runtime.arrays import Matrix, Vector

COLOR_SCALE_POWER = 3  # gives most of the colour range to the best scores
MARKER_STYLE: dict[str, Any] = {"c": "white", "edgecolors": FOREGROUND}


def heat_map(
    search: BaseEstimator | Mapping[str, Any],
    *,
    x: str = "gamma",
    y: str = "C",
    ax: Axes | None = None,
) -> Axes:
    """Draw a search's mean test score over two parameters, with a star at the best.

    Dots mark the evaluated points, each of which shows its best score over any other parameters.
    A search that varied only one of the two parameters is drawn as a curve.

    Parameters
    ----------
    search : estimator or dict
        A fitted `SVCCV`, `SVRCV` or `GridSearchCV`, or its `cv_results_`.
    x : str, default="gamma"
        The parameter on the horizontal axis. A pipeline's `step__` prefix is optional.
    y : str, default="C"
        The parameter on the vertical axis.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from widemargin import SVCCV, plot
    >>> search = SVCCV(Cs=[0.1, 1, 10], gammas=[0.1, 1]).fit(*load_iris(return_X_y=True))
    >>> ax = plot.heat_map(search)
    """
    candidates, scores = _get_search_results(search)
    columns = {name: _get_parameter_values(candidates, name) for name in (x, y)}
    names = [name for name, values in columns.items() if len(set(values) - {None}) > 1]
    names = names or [name for name in (y, x) if set(columns[name]) != {None}][:1]
    if not names:
        raise ValueError(
            f"The search has no parameter {x!r} or {y!r}. Choose x= and y= among "
            f"{sorted(set().union(*candidates))}."
        )
    best_scores: dict[tuple[Any, ...], float] = {}
    for *point, score in zip(*(columns[name] for name in names), scores, strict=True):
        if None not in point and score > best_scores.get(tuple(point), -np.inf):
            best_scores[tuple(point)] = score
    if not best_scores:
        raise ValueError("The search has no finite score to draw. Check why its fits failed.")

    ax = ax or create_axes()
    points = list(best_scores)
    scores = np.array(list(best_scores.values()))
    parameter_values = zip(*points, strict=True)
    axes = ax.xaxis, ax.yaxis
    coordinates = list(map(configure_parameter_axis, axes, names, parameter_values, strict=False))
    if len(coordinates) == 2:
        _draw_cells(ax, np.column_stack(coordinates), scores)
    else:
        order = coordinates[0].argsort()
        ax.plot(coordinates[0][order], scores[order], "o-", color=COLORS[0])
        ax.set_ylabel("mean held-out score")
        coordinates.append(scores)
    best = scores.argmax()
    best_x, best_y = (values[best] for values in coordinates)
    ax.scatter(best_x, best_y, 200, marker="*", zorder=3, clip_on=False, **MARKER_STYLE)
    location = ", ".join(map("{} = {}".format, names, map(format_value, points[best]), strict=True))
    ax.set_title(escape_text(f"best {scores[best]:.4g} at {location}"))
    return ax


def _get_search_results(search: Any) -> tuple[Sequence[Mapping[str, Any]], Vector]:
    """Return each candidate's parameters and mean test score."""
    if isinstance(search, Pipeline):
        return _get_search_results(search[-1])
    results = search if isinstance(search, Mapping) else getattr(search, "cv_results_", {})
    if not {"params", "mean_test_score"} <= set(results):
        raise ValueError(
            "heat_map needs a fitted search with one score, such as SVCCV().fit(X, y), or a "
            "dict with its 'params' and 'mean_test_score'."
        )
    return results["params"], np.asarray(results["mean_test_score"], np.float64)


def _get_parameter_values(candidates: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    """Return each candidate's value of `name` or `step__name`, or None where it has none."""
    return [
        next((value for key, value in params.items() if f"__{key}".endswith(f"__{name}")), None)
        for params in candidates
    ]


def _draw_cells(ax: Axes, points: Matrix, scores: Vector) -> None:
    """Draw the heat map. Cells that an adaptive search skipped take the nearest point's score."""
    x, y = (np.unique(values.round(9)) for values in points.T)
    cells = NearestNDInterpolator(points, scores)(*np.meshgrid(x, y))
    norm = PowerNorm(COLOR_SCALE_POWER)
    mesh = ax.pcolormesh(x, y, cells, shading="nearest", norm=norm)
    colorbar = ax.figure.colorbar(mesh, ax=ax, label="mean held-out score")
    if np.ptp(scores):
        colorbar.set_ticks(norm.inverse(np.linspace(0, 1, 6)).tolist())
        colorbar.ax.yaxis.set_major_formatter("{x:.4g}")
    ax.scatter(points[:, 0], points[:, 1], s=6, linewidths=0.3, **MARKER_STYLE)
