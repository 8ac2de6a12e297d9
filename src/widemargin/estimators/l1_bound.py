"""`l1_min_c`, the start of a path over C for the l1 penalty."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from widemargin.estimators.docstrings import LINEAR_ENTRIES, fill_docstring
from widemargin.estimators.linear import LINEAR_RULES, LinearSVC
from widemargin.estimators.parameters import check_parameters, create_option_rule
from widemargin.estimators.validation import check_feature_matrix, check_weights


@fill_docstring(
    LINEAR_ENTRIES,
    y="""array-like of shape (n_samples,)
        The class labels.""",
    loss="""{"squared_hinge", "log"}
        "log" gives the bound for logistic regression, as in scikit-learn.""",
)
def l1_min_c(
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Literal["squared_hinge", "log"] = "squared_hinge",
    fit_intercept: bool = True,
    intercept_scaling: float | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Return the largest C for which `LinearSVC(penalty="l1")` has only zero coefficients.

    Parameters
    ----------
    $parameters

    Returns
    -------
    C : float
        The reciprocal of the loss's largest partial derivative at w = 0.

    Examples
    --------
    >>> from widemargin import l1_min_c
    >>> l1_min_c([[-1], [1]], [0, 1])
    0.25
    """
    model = LinearSVC("l1", fit_intercept=fit_intercept, intercept_scaling=intercept_scaling)
    model.loss = loss
    check_parameters(model, LINEAR_RULES | {"loss": create_option_rule("squared_hinge", "log")})
    matrix = check_feature_matrix(model, X, reset=True)
    labels, weights, objective = model._encode_targets(
        y, check_weights(sample_weight, matrix.shape[0])
    )
    max_derivative = 0.0
    for function in range(objective.function_count):
        residuals = objective.build_problem(function, labels, weights, 1.0).linear_term
        if objective.intercept is None:
            residuals = residuals - np.average(residuals, weights=weights)
        residuals = weights * residuals
        intercept_derivative = abs(residuals.sum()) * (objective.intercept or 0)
        max_derivative = max(max_derivative, abs(residuals @ matrix).max(), intercept_derivative)
    if max_derivative <= 1e-14 * weights.sum() * max(abs(matrix.max()), abs(matrix.min())):
        raise ValueError(
            "Ill-posed l1_min_c calculation: no column of X is correlated with y, so every "
            "coefficient is zero for any C. Use other features."
        )
    return float((0.5 if loss == "squared_hinge" else 2.0) / max_derivative)
