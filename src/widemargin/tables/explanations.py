"""An `inspection.Explanation` in terms of a table's columns, labels and row numbers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from widemargin.runtime.arrays import Indices
from widemargin.tables.cells.batch import Batch, Cells
from widemargin.tables.cells.text import to_text
from widemargin.tables.columns.target import Target
from widemargin.tables.errors import TableError, format_list

DEFAULT_ROW_COUNT = 3


def find_rows(
    batches: Iterable[Batch], row_numbers: int | Iterable[int] | None
) -> Iterator[tuple[Batch, list[int]]]:
    """Yield each batch that has any of `row_numbers`, with their indices. None is the first few."""
    row_numbers = [row_numbers] if isinstance(row_numbers, int) else row_numbers
    remaining = None if row_numbers is None else set(row_numbers)
    extremes: list[int] = []
    for batch in batches:
        if remaining is None:
            remaining = set(batch.row_numbers[:DEFAULT_ROW_COUNT])
        extremes = [*extremes[:1], *batch.row_numbers[:1], *batch.row_numbers[-1:]]
        if indices := [
            index for index, number in enumerate(batch.row_numbers) if number in remaining
        ]:
            yield batch, indices
        remaining.difference_update(batch.row_numbers)
        if not remaining:
            batch.source_info.emit_warnings()  # `batches` would, after its last item
            return
    extent = f"run from {extremes[0]} to {extremes[-1]}" if extremes else "are missing"
    raise TableError(
        f"{batch.source_info.name} has no data in row {format_list(sorted(remaining or ()))}. "
        f"Its rows {extent}."
    )


def format_row_values(batch: Batch, cells: dict[str, Cells], index: int) -> dict[str, str]:
    """Return the row `index` of `batch` as text, under the names that its explanation uses."""
    if batch.source_info.is_libsvm:
        row = batch.columns["features"][[index]]
        entries = zip(row.indices, row.data.tolist(), strict=True)
        return {f"feature {feature}": to_text(value) for feature, value in entries}
    return {name: to_text(column.values[index]) for name, column in cells.items()}


def summarize_explanation(
    explanation: Any,
    prediction: Any,
    values: dict[str, str],
    target: Target,
    get_label: Callable[[Any], Any],
    support_rows: Indices,
    top: int,
) -> dict[str, Any]:
    """Return an item of `TableModel.explain`, from the `explanation` of one row.

    `support_rows` has the support vectors' row numbers in the training file, or is empty.
    """
    label, rival = (
        None if value is None else get_label(value)
        for value in (explanation.label[0], explanation.rival[0])
    )
    score, baseline = explanation.score[0], explanation.baseline_score[0]
    scale = target.scale
    if not target.is_classification:
        # The effects are scaled alike, so that they add up even if `decode` is not linear.
        raw_change = score - baseline
        score, baseline = target.decode(score), target.decode(baseline)
        scale = float((score - baseline) / raw_change) if raw_change else scale
    if rival is not None and rival == prediction:  # calibration can reverse the raw decision
        label, rival = rival, label
        scale, score, baseline = -scale, -score, -baseline
    vectors = explanation.top_vectors(0, top) if len(explanation.support) else []
    row_numbers = dict(zip(explanation.support.tolist(), support_rows.tolist(), strict=False))
    return {
        "prediction": prediction,
        "label": label,
        "rival": rival,
        "score": float(score),
        "baseline": float(baseline),
        "columns": [
            {"name": name, "value": values.get(name), "effect": scale * effect}
            for name, effect in explanation.top_features(0, top)
        ],
        "training_rows": [
            {"row": row_numbers.get(index, index), "effect": scale * effect}
            for index, effect in vectors
        ],
    }


def compute_importance(explanation: Any, max_count: int) -> list[dict[str, Any]]:
    """Return the top `max_count` columns, each with its fraction of the total importance."""
    importance = explanation.importance
    return [
        {
            "name": explanation.feature_names[index],
            "share": float(importance[index] / importance.sum()),
        }
        for index in np.argsort(-importance, kind="stable")[:max_count]
        if importance[index]
    ]
