"""The HTML report: one file, with inline figures, no script and no external resource."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, UndefinedError
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from widemargin import plot
from widemargin.tables.errors import TableError
from widemargin.tables.report import sections

MAX_CONFUSION_CLASSES = 30
DATA_COLOR = "#2458a6"
REFERENCE_LINE: Any = {"color": "#8a93a3", "linestyle": "--", "linewidth": 1}
STYLE: Any = {
    "svg.hashsalt": "widemargin",  # so that the same model gives the same bytes
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.usetex": False,
}


def render_page(summary: dict[str, Any]) -> str:
    """Return the HTML report of a `TableModel.summary`."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = sections.format_number
    try:
        *classes, scores = sections.build_score_sections(summary["scores"])
        return environment.get_template("page.html").render(
            summary=summary,
            metrics=sections.METRIC_TITLES,
            overview=sections.build_overview_section(summary),
            columns=sections.build_column_section(summary),
            model=sections.build_model_section(summary),
            scores=scores,
            classes=classes,
            confusion=_build_confusion_table(summary),
            figures=_render_figures(summary["scores"] | {"tuning": summary["tuning"]}),
        )
    except (KeyError, UndefinedError) as error:  # rendering is too slow to be a check in `load`
        raise TableError(f"The model's summary is damaged ({error}). Fit it again.") from error


def _build_confusion_table(summary: dict[str, Any]) -> dict[str, Any] | None:
    """Return the largest classes' confusion matrix, as counts and as fractions of each row."""
    if not (counts := summary["scores"].get("confusion")):
        return None
    totals = list(map(sum, counts))
    shown = sorted(sorted(range(len(counts)), key=lambda i: -totals[i])[:MAX_CONFUSION_CLASSES])
    return {
        "partial": len(shown) < len(counts),
        "labels": [summary["labels"][i] for i in shown],
        "rows": [[(counts[i][j], counts[i][j] / max(totals[i], 1)) for j in shown] for i in shown],
    }


def _render_figures(data: dict[str, Any]) -> dict[str, str]:
    """Return an SVG data URL for each figure that has `data`. None contains the user's text."""
    plots = {
        "calibration": _plot_calibration,
        "residuals": _plot_residuals,
        "thresholds": _plot_thresholds,
        "tuning": _plot_tuning,
    }
    urls = {}
    with rc_context(STYLE):
        for name in plots.keys() & data.keys():
            figure = Figure((5.6, 4.2), layout="constrained")
            plots[name](figure.subplots(), data[name])
            figure.savefig(svg := BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
            urls[name] = "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()
    return urls


def _plot_calibration(ax: Axes, bins: dict[str, Any]) -> None:
    marker_sizes = 12 + 300 * np.array(bins["rows"]) / sum(bins["rows"])
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE)
    ax.plot(bins["promised"], bins["observed"], color=DATA_COLOR, linewidth=1)
    ax.scatter(bins["promised"], bins["observed"], marker_sizes, DATA_COLOR, zorder=3)
    ax.set(xlabel="predicted probability", ylabel="observed frequency")


def _plot_thresholds(ax: Axes, curve: dict[str, Any]) -> None:
    for name, linestyle in (("precision", "-"), ("recall", "--")):
        values = np.array(curve[name], np.float64)
        ax.plot(curve["threshold"], values, color=DATA_COLOR, linestyle=linestyle, label=name)
    ax.set(xlabel="threshold", xlim=(0, 1), ylim=(0, 1.02))
    ax.legend(frameon=False)


def _plot_residuals(ax: Axes, sample: dict[str, Any]) -> None:
    predicted = np.array(sample["predicted"])
    ax.axhline(0, **REFERENCE_LINE)
    ax.scatter(predicted, sample["actual"] - predicted, 10, DATA_COLOR, alpha=0.45, linewidths=0)
    ax.set(xlabel="predicted", ylabel="actual - predicted")


def _plot_tuning(ax: Axes, tuning: dict[str, Any]) -> None:
    scores = np.array(tuning["mean_test_score"], np.float64)
    plot.heat_map({"params": tuning["params"], "mean_test_score": scores}, ax=ax)
    # In the report, "held-out" means only the rows that tuning never saw.
    ax.figure.axes[-1].set_ylabel("cross-validated score")
