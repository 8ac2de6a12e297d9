"""A graph's outputs, from the raw scores: labels, and decision scores or probabilities.

This repeats the voting, calibration and coupling of `widemargin.training` in ONNX's operators.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper
from scipy.spatial.distance import squareform

from widemargin.estimators.decision_model import DecisionModel
from widemargin.formats.files import FormatError
from widemargin.formats.onnx.graph import BOOL, DOUBLE, INT64, Tensor
from widemargin.runtime.arrays import Indices, Matrix
from widemargin.training.coupling import MIN_PROBABILITY, TOLERANCE

LABEL_DTYPES = {str: object, bool: bool, int: np.int64, float: np.float64}


def add_outputs(
    model: DecisionModel, scores: Tensor, target: dict[str, Any] | None, float_type: int
) -> dict[str, Any]:
    """Add the outputs, and return their metadata. `target` is from a table model's state."""
    graph, estimator = scores.graph, model.estimator
    if model.classes is not None and model.is_multioutput:
        _add_multilabel_outputs(model, scores, float_type)
        return {"labels": model.classes.tolist()}
    if model.classes is not None:
        classes = [target["labels"][index] for index in model.classes] if target else model.classes
        labels = _convert_labels(classes)
        class_indices, name, values, shape = _build_class_outputs(model, scores)
    elif hasattr(estimator, "offset_"):
        labels = np.array([-1, 1], np.int64)
        name = "scores"
        values = scores.take(0)
        shape = []
        class_indices = values.apply("GreaterOrEqual", 0).cast(INT64)
    else:
        has_columns = hasattr(estimator, "X_fit_") and estimator.dual_coef_.ndim == 2  # KernelRidge
        shape = [len(model.intercepts)] if has_columns or model.is_multioutput else []
        values = scores if shape else scores.take(0)
        if shape and hasattr(estimator, "quantile"):
            values = values.sort(*shape)
        if target:
            values = _decode_target(values, target)
        graph.add_output(values, float_type, ["rows", *shape], "prediction")
        return {}
    predicted = graph.add_constant(labels).take(class_indices, axis=0)
    graph.add_output(predicted, helper.np_dtype_to_tensor_dtype(labels.dtype), ["rows"], "label")
    graph.add_output(values, float_type, ["rows", *shape], name)
    return {} if model.classes is None else {"labels": labels.tolist()}


def _add_multilabel_outputs(model: DecisionModel, scores: Tensor, float_type: int) -> None:
    estimator = model.estimator
    shape = ["rows", len(model.classes)]
    name = "scores"
    values = scores
    decisions = scores
    if hasattr(estimator, "temperature_"):
        log_odds_against = scores * estimator.probA_ + estimator.probB_
        name = "probabilities"
        values = 1 / (log_odds_against.apply("Exp") + 1)
        decisions = estimator.logit_offset_ - log_odds_against
    scores.graph.add_output(decisions.apply("Greater", 0), INT64, shape, "label")
    scores.graph.add_output(values, float_type, shape, name)


def _convert_labels(labels: Any) -> NDArray[Any]:
    """Return the labels as one type that ONNX has: string, bool, int64 or double."""
    values = [label.item() if isinstance(label, np.generic) else label for label in labels]
    types = set(map(type, values))
    dtype = LABEL_DTYPES.get(types.pop()) if len(types) == 1 else None
    is_datetime = isinstance(labels[0], np.datetime64 | np.timedelta64)
    if dtype is None or is_datetime or (dtype is np.int64 and max(map(abs, values)) >= 2**63):
        raise FormatError(
            "ONNX's labels must be all strings, all booleans or all numbers, and this model has "
            f"{values[:3]}. Convert the labels to strings, and fit again."
        )
    return np.array(values, dtype)


def _build_class_outputs(
    model: DecisionModel, scores: Tensor
) -> tuple[Tensor, str, Tensor, list[int]]:
    """Return each row's class index, and the second output's name, values and shape per row."""
    estimator = model.estimator
    class_count = len(model.classes)
    if hasattr(estimator, "temperature_"):
        logits = _build_logits(model, scores)
        class_indices = (logits + getattr(estimator, "logit_offset_", 0.0)).argmax()
        return class_indices, "probabilities", logits.apply("Softmax", axis=1), [class_count]
    class_order = np.asarray(getattr(estimator, "class_order_", range(class_count)), np.int64)
    values = scores
    shape = [len(model.intercepts)]
    if class_count == 2:
        values = scores.take(0)
        shape = []
        class_indices = values.apply("Greater", 0).cast(INT64)
    elif not model.pairwise:
        class_indices = scores.argmax()
    else:
        votes, class_scores = _build_votes(scores, class_count)
        best = (class_scores if estimator.break_ties else votes).take(class_order).argmax()
        class_indices = scores.graph.add_constant(class_order).take(best, axis=0)
        if estimator.decision_function_shape == "ovr":
            values = class_scores
            shape = [class_count]
    if hasattr(estimator, "coupling_"):
        probabilities = _build_coupling(estimator, scores, class_order)
        return class_indices, "probabilities", probabilities, [class_count]
    return class_indices, "scores", values, shape


def _build_votes(scores: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return each class's one-vs-one votes, without and with the fraction that breaks ties."""
    pairs, signs = _index_class_pairs(class_count)
    first_wins = scores.apply("GreaterOrEqual", 0).cast(DOUBLE)
    votes = (first_wins.take(pairs) * signs + (1 - signs) / 2).sum(2)
    confidence = (scores.take(pairs) * signs).sum(2)
    return votes, votes + confidence / ((confidence.apply("Abs") + 1) * 3)


def _build_logits(model: DecisionModel, scores: Tensor) -> Tensor:
    """Return `[row, class]`, whose softmax is the probabilities of a model that we calibrated."""
    A, B = model.estimator.probA_, model.estimator.probB_
    if len(model.classes) == 2:
        return (B - scores * A) * np.array([-0.5, 0.5])
    if has_class_sigmoids := hasattr(model.estimator, "sigmoid_input_"):
        _, scores = _build_votes(scores, len(model.classes))
    odds_against = scores * A + B
    if model.pairwise and not has_class_sigmoids:
        pairs, signs = _index_class_pairs(len(model.classes))
        odds_against = odds_against.take(pairs) * signs
    else:
        odds_against = odds_against.unsqueeze(2)
    # log(1 + sum(exp(odds_against))), shifted so that no term overflows.
    shift = odds_against.max(2).apply("Max", 0)
    total = (odds_against - shift.unsqueeze(2)).apply("Exp").sum(2) + (0 - shift).apply("Exp")
    return (shift + total.apply("Log")) * -float(model.estimator.temperature_)


def _build_coupling(estimator: Any, scores: Tensor, class_order: Indices) -> Tensor:
    """Return the probabilities of a model that LIBSVM or scikit-learn trained."""
    class_count = len(class_order)
    slope = -estimator.probA_ if class_count == 2 else estimator.probA_
    odds_against = (scores * slope + estimator.probB_).apply("Exp")
    pair_probabilities = (1 / (odds_against + 1)).apply(
        "Clip", MIN_PROBABILITY, 1 - MIN_PROBABILITY
    )
    if class_count == 2 and estimator.coupling_ == "libsvm":
        return pair_probabilities.apply("Concat", 1 - pair_probabilities, axis=1)
    identity = np.eye(class_count)
    lower = np.tri(class_count, k=-1)
    pairs = squareform(np.arange(len(slope)))
    # r[row, i, j] is the probability of class i, given that the class is i or j.
    r = pair_probabilities.take(pairs) * (lower.T - lower) + lower
    diagonal = (r * r).sum(1)
    Q = diagonal.unsqueeze(2) * identity - r * r.apply("Transpose", perm=[0, 2, 1])

    body = scores.graph.create_subgraph()
    body.add_input(INT64, [])  # the iteration number
    body.add_input(BOOL, [])  # the loop condition
    p = body.add_input(DOUBLE)
    Q, diagonal = Tensor(body, Q.name), Tensor(body, diagonal.name)
    Qp = (Q * p.unsqueeze(1)).sum(2)
    pQp = (p * Qp).sum(1, keepdims=True)
    error = (Qp - pQp).apply("Abs").max(1, keepdims=True)
    is_active = error.apply("GreaterOrEqual", TOLERANCE / class_count).cast(DOUBLE)
    for t in class_order:
        step = is_active * (pQp - Qp.take([t])) / diagonal.take([t])
        total = step + 1
        pQp = (pQp + step * (step * diagonal.take([t]) + Qp.take([t]) * 2)) / (total * total)
        p = (p + step * identity[t]) / total
        Qp = (Qp + step * Q.take(t)) / total
    body.add_output(is_active.apply("ReduceSum", keepdims=0), BOOL, [])
    body.add_output(p, DOUBLE)
    max_iterations = np.array(max(100, class_count), np.int64)
    # From Q, because skl2onnx orders the nodes without regard to what a loop body reads.
    uniform = Tensor(scores.graph, Q.name).take(0) * 0 + 1 / class_count
    return scores.graph.add_node(
        "Loop", max_iterations, np.array(True), uniform, body=body.to_proto()
    )


def _index_class_pairs(class_count: int) -> tuple[Indices, Matrix]:
    """Return `[class, other class]`: the pair's index, and the sign that favours the class."""
    pairs = squareform(np.arange(class_count * (class_count - 1) // 2))
    pairs = pairs[~np.eye(class_count, dtype=bool)].reshape(class_count, -1)
    return pairs, 1 - 2 * np.tri(class_count, class_count - 1, k=-1)


def _decode_target(raw: Tensor, target: dict[str, Any]) -> Tensor:
    """Convert a table model's outputs to the target's units, as `Target.decode` does."""
    if target["is_logarithmic"]:
        factors = (raw * target["log_scale"]).apply("Min", target["max_log_ratio"]).apply("Exp")
        values = factors * (target["center"] + target["log_offset"]) - target["log_offset"]
    else:
        values = raw * target["scale"] + target["center"]
    return values.apply("Max", target["minimum"])
