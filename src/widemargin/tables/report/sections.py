"""Summaries, scores and explanations as titled tables of text, for the terminal and the report."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from widemargin.inspection.text import format_table
from widemargin.tables.errors import escape_control_characters, format_count, format_list

METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "f1_macro": "macro F1",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
    "r2": "R squared",
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
}
KERNEL_TITLES = {"learned": "Learned", "rbf": "RBF", "laplacian": "Laplacian", "linear": "Linear"}
MAX_OPTIMAL_GAP = 1e-3  # the largest relative duality gap of a model that is called optimal


class Section(NamedTuple):
    """A title, sentences and a table. `alignment` has "<" or ">" for each column."""

    title: str
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    alignment: str = "<"


def format_sections(sections: Iterable[Section]) -> str:
    return "\n\n".join("\n".join(_format_lines(section)) for section in sections)


def _format_lines(section: Section) -> Iterable[str]:
    yield escape_control_characters(section.title)
    yield from ("  " + escape_control_characters(line) for line in section.lines)
    rows = (
        list(map(escape_control_characters, row)) for row in (section.header, *section.rows) if row
    )
    yield from format_table(rows, section.alignment)


def format_number(value: float | None, sign: str = "") -> str:
    """Format `value` to about three digits. `sign` is "+" to show a plus sign."""
    if value is None:
        return "-"
    if abs(value) >= 1000:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}z.3f}" if abs(value) >= 0.01 or not value else f"{value:{sign}.2g}"


def build_summary_sections(summary: dict[str, Any]) -> list[Section]:
    """Return the sections of `TableModel.describe()`. A plain estimator's has no scores."""
    if "scores" not in summary:
        rows = [
            (name.replace("_", " "), format_list(value) if isinstance(value, list) else str(value))
            for name, value in summary.items()
            if value
        ]
        return [Section("Model", rows=rows, alignment="<<")]
    top_columns = [f"{item['name']} ({item['share']:.0%})" for item in summary["importance"][:5]]
    return [
        build_overview_section(summary),
        build_column_section(summary),
        build_model_section(summary),
        Section("Most important columns", [", ".join(top_columns) or "None moves the score."]),
        *build_score_sections(summary["scores"]),
    ]


def build_overview_section(summary: dict[str, Any]) -> Section:
    classes = f": {format_list(summary['labels'])}" * bool(summary["labels"])
    task = "This is a {task}, {task_reason}".format_map(summary)
    title = "Predicting {target} from {source} ({rows:,} rows)".format_map(summary)
    split = [summary["split"]["description"]] if "split" in summary else []  # older files lack it
    return Section(title, [task + (classes or "."), *split, *summary["notes"]])


def build_column_section(summary: dict[str, Any]) -> Section:
    rows = [(column["name"], column["kind"], column["detail"]) for column in summary["columns"]]
    if not (relevance := summary["model"].get("relevance")):  # older files lack it
        return Section("Columns", (), ("name", "kind", "treatment"), rows, "<<<")
    percentages = {name: f"{fraction:.0%}" for name, fraction in relevance.items()}
    rated_rows = [(name, kind, percentages.get(name, ""), detail) for name, kind, detail in rows]
    return Section("Columns", (), ("name", "kind", "relevance", "treatment"), rated_rows, "<<><")


def build_model_section(summary: dict[str, Any]) -> Section:
    model, tuning = summary["model"], summary["tuning"]
    parameters = ", ".join(f"{name} = {value:.3g}" for name, value in model["parameters"].items())
    is_weighted_for_ranking = model.get("class_weighted", False) and not model["balanced"]
    lines = [
        f"{KERNEL_TITLES[model['kernel']]} kernel, {model['reason']}."
        + " Classes weigh equally." * model["balanced"]
        + " The rare class is upweighted in training only." * is_weighted_for_ranking
        + " The target is on a log scale." * model.get("log_target", False),
        f"{parameters}, tuned for {METRIC_TITLES[tuning['metric']]} on "
        f"{format_count(tuning['folds'], 'fold')}.",
        f"Trained on {model['rows']:,} rows: {format_count(model['features'], 'feature')}, "
        f"{format_count(model['support_vectors'], 'support vector')}, "
        + _describe_optimality(summary),
    ]
    return Section("Model", lines)


def _describe_optimality(summary: dict[str, Any]) -> str:
    if "compression" in summary:
        return (
            "compressed from {original_vectors:,} at {agreement:.1%} agreement. The scores are "
            "those of the uncompressed model."
        ).format_map(summary["compression"])
    certificate = summary["certificate"]
    gap = certificate["relative_gap"]
    if certificate["optimal"] and gap is not None and gap <= MAX_OPTIMAL_GAP:
        return "certified optimal."
    return f"with a relative duality gap of {format_number(gap)}."


def build_score_sections(scores: dict[str, Any]) -> list[Section]:
    error = f" +/- {format_number(scores['standard_error'])}" * (
        scores["standard_error"] is not None
    )
    constant = "the commonest class" if "classes" in scores else "the mean"
    lines = [
        f"{METRIC_TITLES[scores['metric']]} {format_number(scores['score'])}{error}, against "
        f"{format_number(scores['baseline'])} for always guessing {constant}"
    ]
    title = f"Scores on {format_count(scores['rows'], 'row')}"
    if "held_out" in scores:
        title += f" held out of preprocessing, tuning and training ({scores['held_out']})"
    rows = [
        (METRIC_TITLES[name], format_number(value), format_number(scores["baselines"][name]))
        for name, value in scores["metrics"].items()
    ]
    sections = [Section(title, lines, ("", "model", "baseline"), rows, "<>>")]
    if "classes" in scores:
        classes = [
            (
                str(c["label"]),
                f"{c['rows']:,}",
                format_number(c["recall"]),
                format_number(c["precision"]),
            )
            for c in scores["classes"]
        ]
        header = "class", "rows", "recall", "precision"
        hints = []
        has_rare_class = scores["metric"] in ("roc_auc", "f1_macro")
        if has_rare_class and scores["metrics"]["balanced_accuracy"] < 0.75:
            hints = ["Fit with --balance to find more of a rare class, with more false alarms."]
        sections.insert(0, Section("Each class", hints, header, classes, "<>>>"))
    return sections


def build_explanation_section(item: dict[str, Any]) -> Section:
    """Return the section for one item of `TableModel.explain`."""
    prediction = item["prediction"]
    if item["label"] is None:
        prediction = format_number(prediction) if isinstance(prediction, float) else prediction
        lines = []
    else:
        rival = "the rest" if item["rival"] is None else item["rival"]
        lines = [f"Positive effects favour {item['label']}, and negative ones {rival}."]
    rows = [("a typical row", "", format_number(item["baseline"]))]
    rows += [
        (c["name"], (c["value"] or "")[:40], format_number(c["effect"], "+"))
        for c in item["columns"]
    ]
    remainder = (
        item["score"] - item["baseline"] - sum(column["effect"] for column in item["columns"])
    )
    if abs(remainder) > 1e-9 * (abs(item["score"]) + abs(item["baseline"])):
        rows.append(("other columns", "", format_number(remainder, "+")))
    rows.append(("this row", "", format_number(item["score"])))
    if vectors := [vector["row"] for vector in item["training_rows"]]:
        lines.append(f"The training rows with the largest effects are {format_list(vectors)}.")
    return Section(
        f"Row {item['row']}: {prediction}", lines, ("column", "value", "effect"), rows, "<<>"
    )
