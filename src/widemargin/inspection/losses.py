"""Loss functions, and a model's mean loss on given rows."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils import check_consistent_length, column_or_1d

from widemargin.estimators.validation import check_weights
from widemargin.inspection.models import (
    encode_labels,
    extract_decision_model,
    is_svm,
    unwrap_estimator,
)
from widemargin.runtime.arrays import Vector

type ClassLoss = Literal["zero_one", "hinge", "squared_hinge", "logistic"]
type RegressionLoss = Literal["squared", "absolute", "epsilon_insensitive"]

# Functions of the functional margin y f(x), with y = -1 or +1. The first is the default.
CLASS_LOSSES: dict[str, Callable[[Vector], Vector]] = {
    "zero_one": lambda margins: (margins <= 0).astype(np.float64),
    "hinge": lambda margins: np.maximum(1 - margins, 0),
    "squared_hinge": lambda margins: np.maximum(1 - margins, 0) ** 2,
    "logistic": lambda margins: np.logaddexp(0, -margins),
}
# Functions of the residual y - f(x), and of epsilon.
REGRESSION_LOSSES: dict[str, Callable[[Vector, float], Vector]] = {
    "squared": lambda residuals, _: residuals**2,
    "absolute": lambda residuals, _: abs(residuals),
    "epsilon_insensitive": lambda residuals, epsilon: np.maximum(abs(residuals) - epsilon, 0),
}


def empirical_risk(
    model: Any,
    X: ArrayLike,
    y: ArrayLike,
    loss: ClassLoss | RegressionLoss | None = None,
    *,
    epsilon: float | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Return a fitted model's mean loss, which on new rows is an estimate of its risk.

    Parameters
    ----------
    model : estimator
        Any fitted scikit-learn classifier or regressor.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows, as `predict` takes them.
    y : array-like of shape (n_samples,)
        The true labels or targets.
    loss : str, optional
        For a classifier, "zero_one" (the default) or, with two classes, "hinge", "squared_hinge"
        or "logistic". For a regressor, "squared" (the default), "absolute" or
        "epsilon_insensitive".
    epsilon : float, optional
        The radius of the tube of "epsilon_insensitive". By default, the model's `epsilon`.
    sample_weight : array-like of shape (n_samples,), optional
        The weight of each row in the mean.

    Returns
    -------
    float
        The weighted mean loss.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> model = SVC().fit([[0], [4]], [0, 1])
    >>> inspection.empirical_risk(model, [[0], [1], [3], [4]], [0, 1, 1, 1])
    0.25
    """
    targets = column_or_1d(y)
    check_consistent_length(X, targets)
    names = list(CLASS_LOSSES if is_classifier(model) else REGRESSION_LOSSES)
    if (name := names[0] if loss is None else loss) not in names:
        raise ValueError(f"loss must be one of {names} for this model, not {loss!r}.")
    if name == "zero_one":  # by the model's rule for ties, and for any number of classes
        losses = model.predict(X) != targets
    elif is_classifier(model):
        losses = CLASS_LOSSES[name](_compute_functional_margins(model, X, targets))
    else:
        epsilon = get_epsilon(model) if epsilon is None else epsilon
        if epsilon is None and name == "epsilon_insensitive":
            raise ValueError("This model has no epsilon parameter. Pass one as epsilon=.")
        losses = REGRESSION_LOSSES[name](targets - np.ravel(model.predict(X)), epsilon or 0.0)
    return float(np.average(losses, weights=check_weights(sample_weight, len(targets))))


def get_epsilon(model: Any) -> float | None:
    """Return the radius of a regressor's tube, if that is one of its parameters."""
    estimator = unwrap_estimator(model)[1]
    # Other regressors, such as HuberRegressor, give the name another meaning.
    has_tube = is_svm(estimator) or type(estimator).__module__.startswith("sklearn.svm")
    return getattr(estimator, "epsilon", None) if has_tube else None


def _compute_functional_margins(model: Any, X: Any, y: Any) -> Vector:
    if len(model.classes_) != 2:
        raise ValueError(
            "A loss of the margin needs two classes. With more, `certify` gives each row's slack "
            "in each of its problems."
        )
    signs = 2 * encode_labels(model.classes_, y) - 1
    if not is_svm(model):
        return signs * model.decision_function(X)
    svm = extract_decision_model(model)  # since its `decision_function` may be calibrated
    return signs * svm.compute_scores(svm.prepare_input(X))[:, 0]
