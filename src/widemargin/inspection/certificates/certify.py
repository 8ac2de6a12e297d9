"""`certify`: from a model and its training data to a `Certificate`."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_regressor

from widemargin.estimators.decision_model import DecisionModel
from widemargin.estimators.validation import check_weights
from widemargin.inspection.certificates.optimality import OptimalityReport
from widemargin.inspection.certificates.problems import (
    REFIT_TOL_SCALE,
    SAME_DATA_HINT,
    ProblemIndexMap,
    evaluate_kernel_model,
    evaluate_linear_model,
)
from widemargin.inspection.certificates.result import Certificate, Problem
from widemargin.inspection.models import (
    extract_decision_model,
    get_function_names,
    matches_training_rows,
)
from widemargin.kernels.inputs import count_rows

# The values of `Certificate.kind`, in order of increasing loss.
CLASS_KINDS = ("outside", "on the margin", "inside", "misclassified")
TUBE_KINDS = ("inside the tube", "on the tube", "outside the tube")
OUTLIER_KINDS = ("inlier", "on the boundary", "outlier")
ABSENT = "absent"  # a row of weight zero


def certify(
    model: Any, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
) -> Certificate:
    """Bound a model's distance from the optimum, and locate each training row.

    Everything is recomputed in float64 from the model's public attributes. That costs about as much
    as predicting the rows, or for `LinearSVC` and `LinearSVR`, as fitting them.

    Parameters
    ----------
    model : estimator
        A fitted widemargin SVM, alone or at the end of a Pipeline or a search.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The training rows, in the order in which they were fitted.
    y : array-like of shape (n_samples,), optional
        The training labels or targets. Outlier detectors need none.
    sample_weight : array-like of shape (n_samples,), optional
        The weights that were passed to `fit`.

    Returns
    -------
    Certificate
        The primal and dual objectives, the KKT violation, and each row's multiplier and slack.

    Raises
    ------
    ValueError
        If the model's support vectors or coefficients do not match this data.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> X, y = [[0], [2], [5]], [0, 1, 1]
    >>> certificate = inspection.certify(SVC(kernel="linear").fit(X, y), X, y)
    >>> certificate.optimal, certificate.kind.tolist()
    (True, ['on the margin', 'on the margin', 'outside'])
    """
    svm = extract_decision_model(model, allow_multioutput=True)
    # With `contamination`, the certificate is for the optimal intercept and not the threshold.
    svm = replace(svm, intercepts=svm.intercepts - getattr(svm.estimator, "intercept_shift_", 0.0))
    rows = svm.prepare_input(X)
    weights = check_weights(sample_weight, count_rows(rows))
    estimator = copy(svm.estimator)  # because validating the targets sets `classes_`
    vars(estimator).pop("n_outputs_", None)
    if svm.is_primal:
        targets, weights, objective = estimator._encode_targets(y, weights)
    else:
        _check_training_rows(svm, rows)
        targets, weights = estimator._check_targets(y, weights)
    if getattr(estimator, "n_outputs_", 0) != svm.is_multioutput * len(svm.intercepts):
        raise ValueError(f"y does not have a column for each output of the model. {SAME_DATA_HINT}")
    if svm.classes is not None and not np.array_equal(svm.classes, estimator.classes_):
        raise ValueError(
            f"y has the classes {estimator.classes_.tolist()}, but the model has "
            f"{svm.classes.tolist()}. {SAME_DATA_HINT}"
        )
    # Crammer and Singer's is a single problem, whose targets are the class indices.
    classes = None if svm.is_primal and svm.pairwise else svm.classes
    if svm.is_multioutput:
        Y = objective.label_sets[targets.astype(np.intp)] if svm.is_primal else targets
        index_map = ProblemIndexMap.from_outputs(Y, weights, vars(estimator).get("class_weight_"))
    else:
        index_map = ProblemIndexMap.from_targets(targets, weights, classes, svm.pairwise)
    if svm.is_primal:
        report = evaluate_linear_model(svm, rows, targets, weights, objective, index_map)
    else:
        report = evaluate_kernel_model(svm, rows, targets, index_map)
    return _build_certificate(svm, index_map, report)


def _check_training_rows(model: DecisionModel, X: Any) -> None:
    if hasattr(model.estimator, "compression_"):
        raise ValueError(
            "This model is compressed: it approximates the optimum, and its coefficients are not "
            "dual variables. Certify the original model, and see compression_['agreement']."
        )
    if not hasattr(model.estimator, "shape_fit_"):
        raise ValueError(
            "This model comes from a file that records neither C nor which training rows its "
            "support vectors are, so its problem is unknown. Certify a model fitted on the data."
        )
    if not matches_training_rows(model, X):
        raise ValueError(
            f"These {count_rows(X):,} rows are not the {model.estimator.shape_fit_[0]:,} that "
            f"the model's support vectors came from. {SAME_DATA_HINT}"
        )


def _build_certificate(
    model: DecisionModel, index_map: ProblemIndexMap, report: OptimalityReport
) -> Certificate:
    estimator, slack = model.estimator, report.signed_slack
    names = ["all classes"] if model.is_primal and model.pairwise else get_function_names(model)
    problems = tuple(
        Problem(name, primal, dual, violation, (low, high))
        for name, (primal, dual, violation, low, high) in zip(
            names, np.column_stack(report[:4]).tolist(), strict=True
        )
    )
    tol = float(getattr(estimator, "tol_", estimator.tol))  # `tol_` follows the problem's scale
    if model.is_primal:  # `tol` limits the relative gap, which is quadratic in the scores' error
        is_optimal = max(p.relative_gap for p in problems) <= tol * (1 + REFIT_TOL_SCALE)
        margin_tol = tol**0.5
    else:
        roundoff = 1e-6 * tol + 2e-12 * abs(model.intercepts)
        is_optimal = bool((report.violations <= tol + roundoff).all())
        margin_tol = tol

    codes = (slack >= -margin_tol).astype(np.intp) + (slack > margin_tol)
    kinds: tuple[str, ...] = TUBE_KINDS if is_regressor(estimator) else OUTLIER_KINDS
    if model.classes is not None:
        # A score of exactly zero predicts the negative class, except in a one-vs-one pair.
        tie_is_error = (index_map.samples.y > 0) != model.pairwise
        kinds = CLASS_KINDS
        codes[(slack > 1) | (slack == 1) & tie_is_error] = kinds.index("misclassified")
    codes = index_map.scatter(codes, fill_value=len(kinds))
    kinds = (*kinds, ABSENT)
    counts = zip(kinds, np.bincount(codes.ravel(), minlength=len(kinds)).tolist(), strict=True)
    return Certificate(
        model=type(estimator).__name__,
        problems=problems,
        tol=tol,
        optimal=is_optimal,
        alpha=index_map.scatter(report.beta if is_regressor(estimator) else abs(report.beta)),
        slack=index_map.scatter(slack.clip(0)),
        kind=np.array(kinds, object)[codes],
        counts={kind: count for kind, count in counts if count or kind != ABSENT},
    )
