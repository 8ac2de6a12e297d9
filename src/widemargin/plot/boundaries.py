"""Decision boundaries in the plane of two features."""

from collections.abc import Mapping
from itertools import cycle, islice
from math import ceil, sqrt
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from sklearn.base import BaseEstimator, clone, is_classifier, is_outlier_detector
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_consistent_length, column_or_1d

from widemargin.inspection.comparison import select_thread_count, standard_models
from widemargin.inspection.geometry import Hyperplane
from widemargin.inspection.models import convert_like, encode_labels, get_class_pairs
from widemargin.plot.common import (
    COLORS,
    FOREGROUND,
    SLACK_STYLE,
    PlotData,
    add_legend,
    create_axes,
    escape_text,
)
from widemargin.runtime.arrays import Indices, Matrix, Vector

MARKERS = "os^Dv"  # with eight colours, forty classes are all distinct
REGION_ALPHA = 0.16
PADDING_FRACTION = 0.12
MAX_EQUAL_ASPECT_RATIO = 3  # of the features' ranges, up to which both axes have the same scale
MIN_VISIBLE_SLACK = 0.01  # a shorter line would be hidden by the row's marker
MAX_LEGEND_CLASSES = 12


def boundary(
    model: BaseEstimator | Hyperplane,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    margins: bool = True,
    slack: bool = True,
    legend: bool = True,
    resolution: int = 300,
    ax: Axes | None = None,
) -> Axes:
    """Draw the decision regions of a model of two features.

    Parameters
    ----------
    model : estimator or Hyperplane
        Any fitted classifier or outlier detector, or a hyperplane.
    X : array-like of shape (n_samples, 2)
        The rows to draw. If they are the training rows, an SVM's support vectors are ringed.
    y : array-like of shape (n_samples,), optional
        The labels, which give each row its colour and marker.
    margins : bool, default=True
        For an SVM or a hyperplane, whether to draw the margins, support vectors and slack.
    slack : bool, default=True
        Whether to draw a line from each row with slack to the margin of its class.
    legend : bool, default=True
        Whether to draw a legend.
    resolution : int, default=300
        The number of grid points along each axis.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from widemargin import SVC, plot
    >>> X, y = [[0, 0], [1, 0], [2, 2], [3, 2]], [0, 0, 1, 1]
    >>> ax = plot.boundary(SVC().fit(X, y), X, y)
    """
    if isinstance(model, Hyperplane):
        classes = np.array([-1, 1]) if y is None or len(np.unique(y)) < 2 else np.unique(y)
        if len(classes) != 2:
            raise ValueError(f"A hyperplane has two sides, but y has {len(classes)} classes.")
    elif is_classifier(model):
        classes = model.classes_
    elif is_outlier_detector(model):
        classes = np.array([1, -1])
    else:
        raise TypeError("boundary draws a classifier or an outlier detector. Use plot.tube.")
    data = PlotData(model, X, feature_count=2)
    is_detector = not isinstance(model, Hyperplane) and is_outlier_detector(model)
    y = data.model.predict(X) if y is None and is_detector else y
    class_indices = None if y is None else encode_labels(classes, column_or_1d(y))
    check_consistent_length(X, class_indices)

    plot = _BoundaryPlot(ax or create_axes(), data, classes, resolution)
    plot.draw_regions()
    handles = plot.draw_rows(class_indices, ["inlier", "outlier"] if is_detector else classes)
    if margins:
        handles += data.draw_support_vectors(plot.ax, data.points)
        if plot.class_margins is not None and not is_detector:
            handles += plot.draw_margins(class_indices if slack else None)
    if legend and handles:
        add_legend(plot.ax, handles)
    return plot.ax


def gallery(
    X: ArrayLike,
    y: ArrayLike,
    models: Mapping[str, BaseEstimator] | None = None,
    *,
    resolution: int = 200,
    ax: Any = None,
) -> Any:
    """Fit several classifiers to the standardised rows, and draw each one's decision regions.

    Parameters
    ----------
    X : array-like of shape (n_samples, 2)
        The training rows.
    y : array-like of shape (n_samples,)
        The labels.
    models : dict of str to estimator, optional
        The classifiers, by title. By default, those of `inspection.standard_models`.
    resolution : int, default=200
        The number of grid points along each axis.
    ax : array of matplotlib.axes.Axes, optional
        One for each model. By default, a grid on a new figure.

    Returns
    -------
    array of matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> from widemargin import SVC, plot
    >>> X, y = [[0, 0], [1, 0], [2, 2], [3, 2]], [0, 0, 1, 1]
    >>> plot.gallery(X, y, {"linear": SVC(kernel="linear"), "RBF": SVC()}).shape
    (1, 2)
    """
    points = PlotData(None, X, feature_count=2).points
    if models is None:
        models = {name: model for name, model in standard_models().items() if name != "baseline"}
    if not models or (ax is not None and np.size(ax) < len(models)):
        raise ValueError(f"There must be a model, and an Axes in ax for each of the {len(models)}.")
    if ax is None:
        column_count = len(models) if len(models) <= 3 else ceil(sqrt(len(models)))
        row_count = ceil(len(models) / column_count)
        size = 3 * column_count, 2.4 * row_count
        ax = create_axes(row_count, column_count, squeeze=False, figsize=size)
        for unused in ax.flat[len(models) :]:
            unused.set_axis_off()
    with select_thread_count(len(points)):
        for (name, model), panel in zip(models.items(), np.ravel(ax), strict=False):
            fitted = make_pipeline(StandardScaler(), clone(model)).fit(points, y)
            boundary(
                fitted, points, y, margins=False, legend=False, resolution=resolution, ax=panel
            )
            panel.set(
                title=escape_text(name), xlabel="", ylabel="", xticks=[], yticks=[], aspect="auto"
            )
    return ax


class _BoundaryPlot:
    """A model's outputs on a grid of points, and the layers that are drawn from them."""

    def __init__(self, ax: Axes, data: PlotData, classes: Any, resolution: int) -> None:
        self.ax = ax
        self._data = data
        self._classes = classes
        self._colors = list(islice(cycle(COLORS), len(classes)))
        self._limits = data.compute_limits(PADDING_FRACTION)
        self._mesh = np.meshgrid(*(np.linspace(*limits, resolution) for limits in self._limits))
        self._grid = convert_like(np.stack(self._mesh, axis=-1).reshape(-1, 2), data.X)
        self.class_margins = self._compute_class_margins(self._grid)
        ranges = np.ptp(self._limits, axis=1)
        self._has_equal_aspect = ranges.max() <= MAX_EQUAL_ASPECT_RATIO * ranges.min()
        self._axis_units = np.ones(2) if self._has_equal_aspect else ranges

    def draw_regions(self) -> None:
        data = self._data
        class_count = len(self._classes)
        if isinstance(data.model, Hyperplane):
            regions = self.class_margins.argmax(axis=1)
        else:
            regions = encode_labels(self._classes, data.model.predict(self._grid))
        image = to_rgba_array(self._colors, REGION_ALPHA)[regions.reshape(self._mesh[0].shape)]
        aspect: Any = "equal" if self._has_equal_aspect else "auto"
        (xlim, ylim), (xlabel, ylabel) = self._limits, data.feature_names
        self.ax.imshow(image, extent=(*xlim, *ylim), origin="lower", aspect=aspect)
        self.ax.set(xlim=xlim, ylim=ylim, xlabel=xlabel, ylabel=ylabel)
        scores = np.eye(class_count)[regions] if self.class_margins is None else self.class_margins
        # Pairwise margins are already zero on the boundary. Where votes form a cycle none is
        # positive, and only the colour shows the prediction.
        if not (data.svm and data.svm.pairwise):
            second, best = np.partition(scores, (-2, -1), axis=1)[:, -2:].T[:, :, None]
            scores = scores - np.where(scores == best, second, best)
        for values in scores.T[: 1 if class_count == 2 else class_count]:
            self._draw_contour(values, 0, colors=FOREGROUND)

    def draw_rows(self, class_indices: Indices | None, names: Any) -> list[Artist]:
        """Draw the rows, and return the legend handles of the classes."""
        points = self._data.points
        size = self._data.compute_marker_size(self.ax)
        style: dict[str, Any] = {"s": size, "linewidths": 0, "zorder": 3}
        if class_indices is None:
            self.ax.scatter(points[:, 0], points[:, 1], color=FOREGROUND, **style)
            return []
        handles: list[Artist] = []
        for index, (name, color, marker) in enumerate(zip(names, self._colors, cycle(MARKERS))):
            x, y = points[class_indices == index].T
            label = escape_text(name)
            handles.append(self.ax.scatter(x, y, c=color, marker=marker, label=label, **style))
        return handles if len(handles) <= MAX_LEGEND_CLASSES else []

    def draw_margins(self, class_indices: Indices | None) -> list[Artist]:
        """Draw each class's margin and, given `class_indices`, a line to it for each slack."""
        contours = [
            self._draw_contour(values, 1, colors=color, linestyles="--")
            for values, color in zip(self.class_margins.T, self._colors, strict=True)
        ]
        if not any(map(len, contours)):
            return []
        handles: list[Artist] = [
            Line2D([], [], color=FOREGROUND, linewidth=1, linestyle="--", label="margin")
        ]
        has_slack = self._compute_class_margins(self._data.X) < 1 - MIN_VISIBLE_SLACK
        segments: list[Matrix] = []
        for index, contour in enumerate(contours):
            if len(contour) and class_indices is not None:
                points = self._data.points[(class_indices == index) & has_slack[:, index]]
                nearest = KDTree(contour / self._axis_units).query(points / self._axis_units)[1]
                segments.extend(np.stack([points, contour[nearest]], axis=1))
        if segments:
            handles.append(self.ax.add_collection(LineCollection(segments, **SLACK_STYLE)))
        return handles

    def _compute_class_margins(self, X: Any) -> Any:
        """Return `[row, class]`: the lowest score against another class, or None without scores."""
        model, svm = self._data.model, self._data.svm
        if isinstance(model, Hyperplane):
            return np.outer(model.score(X), (-1, 1))
        if is_outlier_detector(model):
            return np.outer(model.decision_function(X), (1, -1))
        if svm is None:
            return None
        scores = svm.compute_scores(svm.prepare_input(X))
        margins = np.full((len(svm.classes) + 1, len(scores)), np.inf)  # the last row is for REST
        for (positive, negative), values in zip(get_class_pairs(svm), scores.T, strict=True):
            margins[positive] = np.minimum(margins[positive], values)
            margins[negative] = np.minimum(margins[negative], -values)
        return margins[:-1].T

    def _draw_contour(self, values: Vector, level: float, **style: Any) -> Matrix:
        """Draw the contour of `values` at `level`, and return its vertices."""
        if not values.min() < level < values.max():
            return np.zeros((0, 2))
        surface = values.reshape(self._mesh[0].shape)
        contours = self.ax.contour(*self._mesh, surface, [level], linewidths=1.2, **style)
        return np.vstack(contours.allsegs[0])
