"""`fit_table`: estimate the score on held-out rows, then train on all rows."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn.base import clone

from widemargin import inspection
from widemargin.compression.model import compress_table_model
from widemargin.runtime.arrays import Indices
from widemargin.tables.cells.batch import Options
from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.dataset import Dataset
from widemargin.tables.errors import TableError, TableWarning, format_count, format_list, quote
from widemargin.tables.explanations import compute_importance
from widemargin.tables.leakage import detect_target_leakage
from widemargin.tables.metrics import Predictions, compute_scores, to_json_float
from widemargin.tables.model import ProgressCallback, TableModel, TableSource
from widemargin.tables.report.sections import MAX_OPTIMAL_GAP
from widemargin.tables.split_selection import select_split
from widemargin.tables.splitting import FOLD_COUNT
from widemargin.tables.trainer import TableKernel, TableTrainer
from widemargin.tables.tuning import TuningResult

MAX_NESTED_CV_ROWS = 1000  # one fold of so few rows is too small to score on
MAX_TEST_ROWS = 30_000  # of a fold; they estimate an accuracy to within 0.003
MAX_REFIT_ROWS = 10_000  # above this, a smaller duality gap does not justify a second fit
REFIT_TOL = 1e-6
MAX_EXPLAINED_CELLS = 600  # rows times columns, from which importance is computed
MAX_RANKED_COLUMNS = 30


class _Fit(NamedTuple):
    model: TableModel
    rows: Indices
    tuning: TuningResult


def fit_table(
    source: TableSource,
    target: str | int | None = None,
    *,
    task: Literal["classification", "regression"] | None = None,
    kinds: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    kernel: TableKernel | None = None,
    balance: bool = False,
    compress: bool = False,
    split: str | None = None,
    max_time: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> TableModel:
    """Tune and train an SVM that predicts one column of a table, and score it on held-out rows.

    Parameters
    ----------
    source : path, file, data frame, dict of columns or list of dicts
        The training table.
    target : str or int, optional
        The column to predict: a name, a number from 1, or "last". LIBSVM text needs none.
    task : {"classification", "regression"}, optional
        By default it is inferred from the target's values.
    kinds : mapping, optional
        Maps column names to "number", "category", "boolean", "date" or "text". The kinds of the
        other columns are inferred.
    drop : iterable of str, default=()
        Columns that are not used as features.
    kernel : {"learned", "rbf", "laplacian", "linear"}, optional
        By default a `kernels.LearnedKernel`, or RBF or linear where that validates better.
    balance : bool, default=False
        Whether every class has the same total weight.
    compress : bool, default=False
        Whether to reduce the support vectors with `widemargin.compress`. The held-out scores are
        those of the uncompressed model.
    split : str, optional
        How rows are held out, in scoring, tuning and calibration: "random", "group=COLUMN" or
        "time=COLUMN". By default the split is by group if an identifier repeats, by time if the
        rows are in date order, and otherwise random. Duplicate rows stay on one side.
    max_time : float, optional
        The approximate time limit in seconds. A nonlinear model of a large table is trained on as
        many rows as it allows, but on at least 6,000. By default, the rows are limited once more
        of them stop lowering the validation error, unless `kernel` is given.
    seed : int, default=0
        Seeds the folds and any subsample.
    progress : callable, optional
        Called as `progress(stage, fraction_done)`.
    **options : dict
        How to read a file: `header`, `separator`, `encoding`, `decimal`, `dates`, `sheet` and
        `missing`. Each is inferred by default.

    Returns
    -------
    TableModel
        The model, trained on all rows. Its `summary` has the held-out scores.

    Raises
    ------
    TableError
        If the table cannot be used. The message names the cause.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import fit_table
    >>> area = np.random.default_rng(0).uniform(40, 200, 60)
    >>> rent = 10 * area + np.random.default_rng(1).normal(0, 100, 60)
    >>> model = fit_table({"area": area, "rent": rent}, "rent")
    >>> model.task, model.summary["split"]["kind"], model.scores["r2"] > 0.9
    ('regression', 'random', True)
    """
    if not (max_time is None or max_time > 0):
        raise TableError(f"max_time must be a number of seconds above 0, not {max_time}.")
    deadline = monotonic() + (max_time or inf)
    progress = progress or (lambda stage, fraction_done: None)
    progress("Reading", 0)
    read_options = Options.from_keywords(options, ["target", *(fit_table.__kwdefaults__ or ())])
    data = Dataset.read(source, target, task, kinds or {}, drop, read_options)
    trainer = TableTrainer(
        data, select_split(data, split, kinds or {}, seed), kernel, balance, deadline
    )
    scores, (model, rows, tuning) = _score_held_out_rows(trainer, progress)

    all_rows = np.arange(len(data.y))
    needs_tuning = len(all_rows) <= MAX_NESTED_CV_ROWS or trainer.split.time_column
    if needs_tuning or len(rows) < int(min(tuning.max_row_count, len(all_rows))):
        tuning = trainer.tune(all_rows) if needs_tuning else tuning
        rows, tuning = trainer.prepare_training(all_rows, tuning)
        model = trainer.train(rows, tuning, _select_tolerance(rows, tuning))
    certificate = _certify_model(model, data, rows, tuning)
    if not certificate["optimal"] and len(rows) <= MAX_REFIT_ROWS:
        # At a large C, the default KKT tolerance leaves a wide duality gap.
        model = trainer.train(rows, tuning, REFIT_TOL)
        certificate = _certify_model(model, data, rows, tuning)

    explained_count = np.clip(
        MAX_EXPLAINED_CELLS // len(set(model.encoder.get_feature_groups())), 20, 32
    )
    explained_rows = np.random.default_rng(seed).permutation(rows)[:explained_count]
    explanation = _remove_nugget(model).explain_encoded(data.encode(model.encoder, explained_rows))
    messages = [
        *data.batch.source_info.format_warnings(),
        *detect_target_leakage(data, trainer.split),
        *_collect_warnings(data, len(rows), scores),
    ]
    model.summary = {
        **_summarize_table(data, model.encoder),
        "split": trainer.split.describe(),
        "model": {
            "kernel": tuning.candidate.kernel,
            "reason": tuning.reason,
            "parameters": tuning.parameters,
            "balanced": balance,
            "class_weighted": bool(tuning.candidate.class_weight),
            "log_target": tuning.candidate.target.fit(data.y[rows]).is_logarithmic,
            "relevance": _summarize_relevance(tuning, model.encoder),
            "rows": len(rows),
            "features": model.encoder.feature_count,
            "support_vectors": len(model.estimator.support_),
        },
        "scores": scores,
        "tuning": tuning.summary,
        "importance": compute_importance(explanation, MAX_RANKED_COLUMNS),
        "certificate": certificate,
        "warnings": messages,
    }
    if compress:
        model, _ = compress_table_model(model, data.encode(model.encoder, rows))
    for message in model.summary["warnings"]:
        warnings.warn(message, TableWarning, stacklevel=2)
    return model


def _score_held_out_rows(
    trainer: TableTrainer, progress: ProgressCallback
) -> tuple[dict[str, Any], _Fit]:
    """Return the held-out scores, and the last model that was scored."""
    data, split = trainer.data, trainer.split
    folds = split.create_scoring_folds()
    is_nested = len(data.y) <= MAX_NESTED_CV_ROWS
    unit = "groups" if split.group_columns else "rows"
    if split.time_column:
        method = f"the mean over {format_count(len(folds), 'period')}, each after its training rows"
    elif is_nested:
        method = f"each fifth of the {unit} in turn"
    else:
        method = f"a random fifth of the {unit}"
        folds = folds[:1]
    if any(len(test) > MAX_TEST_ROWS for _, test in folds):
        method = f"a sample of {method}"
        folds = [(train, split.subsample_rows(test, MAX_TEST_ROWS)) for train, test in folds]
    fold_results = []
    for index, (train, test) in enumerate(folds):
        progress("Tuning", index / (len(folds) + 1))
        if is_nested or index == 0:  # The first period's training rows precede every test row.
            tuning = trainer.tune(train)
        progress("Testing", (index + 0.7) / (len(folds) + 1))
        rows, prepared_tuning = trainer.prepare_training(train, tuning)
        model = trainer.train(rows, prepared_tuning)
        predictions = model.collect_predictions(data.encode(model.encoder, test), data.y[test])
        fold_results.append((data.target.fit(data.y[train]), predictions))
    scores = compute_scores(
        data.target.fit(data.y),
        Predictions.concatenate([predictions for _, predictions in fold_results]),
        trainer.metric,
        np.concatenate([split.groups[test] for _, test in folds]),
        fold_results if split.time_column else (),
        # Folds that share training rows have correlated errors (Nadeau and Bengio, 2003).
        1 + len(folds) / (len(folds) - 1) if len(folds) > 1 else 1,
    )
    progress("Training the final model", len(folds) / (len(folds) + 1))
    return scores | {"held_out": method}, _Fit(model, rows, prepared_tuning)


def _select_tolerance(rows: Indices, tuning: TuningResult) -> float:
    """Return the final model's `tol`. A learned kernel's classifier often needs a small one."""
    is_learned_classifier = tuning.candidate.learned and tuning.candidate.target.is_classification
    return 1e-4 if is_learned_classifier and len(rows) <= MAX_REFIT_ROWS else 1e-3


def _certify_model(
    model: TableModel, data: Dataset, rows: Indices, tuning: TuningResult
) -> dict[str, Any]:
    """Return the `certificate` entry of the summary of `model`, which was trained on `rows`."""
    X, y = data.encode(model.encoder, rows), data.y[rows]
    certificate = inspection.certify(model.estimator, X, tuning.candidate.target.fit(y).encode(y))
    # A row is in one problem for each other class. It counts once, under its worst kind.
    kinds = list(certificate.counts)
    row_kinds = certificate.kind.reshape(len(rows), -1)
    worst_kinds = np.max([(row_kinds == kind).any(axis=1) * i for i, kind in enumerate(kinds)], 0)
    counts = Counter(worst_kinds.tolist())
    names = ("primal", "dual", "relative_gap", "kkt_violation", "tol")
    return {
        "optimal": bool(certificate.optimal and certificate.relative_gap <= MAX_OPTIMAL_GAP),
        **{name: to_json_float(getattr(certificate, name)) for name in names},
        "rows": {kind: counts[index] for index, kind in enumerate(kinds)},
    }


def _remove_nugget(model: TableModel) -> TableModel:
    """Return a model that treats its training rows as new rows, for the importances."""
    if not getattr(model.estimator.kernel_, "nugget_weight", 0):
        return model
    model = copy(model)
    model.estimator = copy(model.estimator)
    model.estimator.kernel_ = clone(model.estimator.kernel_).set_params(nugget_weight=0.0)
    model.estimator._prepare_to_predict()
    return model


def _summarize_relevance(tuning: TuningResult, encoder: Encoder) -> dict[str, float]:
    """Return each column's fraction of a learned kernel's sensitivity, largest first."""
    totals: Any = Counter()
    if learned := tuning.candidate.learned:
        for name, value in zip(
            encoder.get_feature_groups(), learned.relevances.tolist(), strict=True
        ):
            totals[name] += value
    return dict(totals.most_common())


def _summarize_table(data: Dataset, encoder: Encoder) -> dict[str, Any]:
    """Return the summary's entries on the source, the task and each column's treatment."""
    treatments = {name: ("dropped", reason) for name, reason in data.dropped.items()}
    treatments |= {column.name: (column.kind, column.describe()) for column in encoder.columns}
    return {
        "source": Path(data.batch.source_info.name).name,
        "rows": len(data.y),
        "target": data.target.name,
        "task": data.target.task,
        "task_reason": data.task_reason,
        "labels": data.target.labels,
        "columns": [
            {"name": name, "kind": treatments[name][0], "detail": treatments[name][1]}
            for name in data.batch.columns
            if name in treatments
        ],
        "notes": data.batch.source_info.notes,
    }


def _collect_warnings(data: Dataset, trained_count: int, scores: dict[str, Any]) -> Iterator[str]:
    if trained_count < len(data.y):
        yield (
            f"To save time, the model was trained on a random {trained_count:,} of the "
            f"{len(data.y):,} rows. Pass --max-time to set the time, or --kernel alone to train "
            "on them all."
        )
    if data.target.is_classification:
        sizes = zip(data.target.labels, np.bincount(data.y.astype(int)).tolist(), strict=True)
        if rare_classes := [
            f"{quote(label)} ({format_count(size, 'row')})"
            for label, size in sizes
            if size < FOLD_COUNT
        ]:
            names = format_list(rare_classes)
            yield f"Too few rows to learn or to test {names}. Is that a typing mistake?"
    if (scores["score"] or 0) <= (scores["baseline"] or 0) + (scores["standard_error"] or 0):
        yield "The model is not clearly better than the baseline. Its features may be irrelevant."
