"""Styles, axis helpers and the validated input that the plots share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.utils import check_array

from widemargin.inspection.models import extract_decision_model, is_svm, matches_training_rows
from widemargin.runtime.arrays import Matrix, Vector, to_dense

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#777777")
FOREGROUND = "#222222"
SLACK_STYLE: dict[str, Any] = {"colors": "#CC2222", "linewidths": 0.9, "label": "slack"}
RING_STYLE: dict[str, Any] = {"facecolors": "none", "edgecolors": FOREGROUND, "linewidths": 0.7}
MAX_TICK_COUNT = 10
MAX_MARKER_COVERAGE = 0.1  # the fraction of a plot's area that its markers may cover


class PlotData:
    """A model, and the rows of `feature_count` features on which it is drawn.

    `svm` is the model's `DecisionModel`, or None if it is not a widemargin SVM. `support` has the
    indices of the support vectors if X is the training data, and is otherwise empty.
    """

    def __init__(self, model: Any, X: Any, feature_count: int) -> None:
        self.model = model
        self.X = X
        points = check_array(X, accept_sparse=True, input_name="X")
        if points.shape[1] != feature_count:
            raise ValueError(
                f"This plot shows {feature_count} of X's columns, and X has {points.shape[1]}. Fit "
                f"the model on {feature_count} of them, or on the output of PCA({feature_count})."
            )
        self.points = to_dense(points)
        self.feature_names = [escape_text(name) for name in getattr(X, "columns", ("x0", "x1"))]
        self.svm = extract_decision_model(model) if is_svm(model) else None
        self.support = np.zeros(0, np.intp)
        if self.svm and matches_training_rows(self.svm, self.svm.prepare_input(X)):
            self.support = self.svm.support

    def compute_limits(self, padding: float) -> list[tuple[float, float]]:
        """Return each feature's range, extended at both ends by the fraction `padding` of it."""
        low, high = self.points.min(axis=0), self.points.max(axis=0)
        extra = np.where(high > low, padding * (high - low), (high - low).max() / 2 or 1.0)
        return list(zip(low - extra, high + extra, strict=True))

    def compute_marker_size(self, ax: Axes) -> float:
        """Return an area in square points, which shrinks with density to keep lines visible."""
        area = ax.bbox.width * ax.bbox.height * (72 / ax.figure.dpi) ** 2
        return float(np.clip(MAX_MARKER_COVERAGE * area / len(self.points), 2, 22))

    def draw_support_vectors(self, ax: Axes, points: Matrix) -> list[Any]:
        """Draw a ring around each support vector among `points`, and return the legend handles."""
        if not len(self.support):
            return []
        x, y = points[self.support].T
        size = 4 * self.compute_marker_size(ax)
        return [ax.scatter(x, y, size, label="support vector", zorder=4, **RING_STYLE)]


def create_axes(*shape: int, **options: Any) -> Any:
    # Imported here, so that a caller who passes an Axes never loads a GUI backend.
    from matplotlib import pyplot

    return pyplot.subplots(*shape, layout="constrained", **options)[1]


def add_legend(ax: Axes, handles: Sequence[Any]) -> None:
    """Add a legend outside the plot, where it hides no data."""
    labels = [handle.get_label() for handle in handles]
    ax.legend(
        handles, labels, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )


def escape_text(text: object) -> str:
    """Escape dollar signs, between which matplotlib would parse a user's label as mathtext."""
    return str(text).replace("$", r"\$")


def configure_parameter_axis(axis: Any, name: str, values: Sequence[Any]) -> Vector:
    """Label `axis`, and return the values' coordinates: logarithms if possible, or else ranks."""
    axis.set_label_text(escape_text(name))
    if all(isinstance(value, Real) and 0 < float(value) < np.inf for value in values):
        coordinates = np.log10(np.array(values, np.float64))
        if np.ptp(coordinates) >= 2:
            axis.get_major_locator().set_params(integer=True)
        elif len(set(values)) <= MAX_TICK_COUNT:
            axis.set_ticks(np.unique(coordinates))
        axis.set_major_formatter(lambda power, _: format_value(10.0**power))
        return coordinates
    distinct = sorted(
        set(values), key=lambda v: (0, float(v), "") if isinstance(v, Real) else (1, 0, str(v))
    )
    axis.set_ticks(range(len(distinct)), [escape_text(format_value(value)) for value in distinct])
    return np.array([distinct.index(value) for value in values], np.float64)


def format_value(value: Any) -> str:
    return f"{float(f'{value:.3g}'):g}" if isinstance(value, Real) else str(value)
