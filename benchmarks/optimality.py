"""The quality of a fitted model, recomputed in float64 from its public attributes alone."""

from functools import partial
from itertools import combinations

import numpy as np
import scipy.sparse as sp
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils.class_weight import compute_sample_weight
from workloads import Workload, to_dense

BLOCK_ROW_COUNT = 1000


def compute_kkt_violation(workload: Workload, model, X, y) -> float:
    """Return the largest KKT violation over the binary problems. NuSVC must have two classes."""
    support = np.asarray(model.support_, dtype=int).ravel()
    dual_coef = to_dense(model.dual_coef_)
    C = workload.params.get("C", 1.0)
    if workload.estimator == "SVC":
        sample_C = C * compute_sample_weight(workload.params.get("class_weight"), y)
        multiply_kernel = partial(_multiply_kernel, workload, X, support)
        return compute_csvc_violation(y, support, dual_coef, sample_C, multiply_kernel)
    beta = np.zeros(len(y))
    beta[support] = dual_coef[0]
    product = _multiply_kernel(workload, X, support, dual_coef[0])
    nu_total = workload.params.get("nu", 0.5) * len(y)
    if workload.estimator == "OneClassSVM":
        return _compute_violation(beta, 0, 1, nu_total, -product)
    if workload.estimator == "SVR":
        return _compute_violation(beta, -C, C, 0, y - product, workload.params.get("epsilon", 0.1))
    if workload.estimator == "NuSVC":  # dual_coef_ is divided by the margin, so rescale to C = 1
        C = 1.0
        beta, negative_gradient = np.array([beta, -product]) / abs(beta).max()
        rows_by_sign = {1: y == y.max(), -1: y == y.min()}
    else:
        negative_gradient = y - product
        rows_by_sign = {1: slice(None), -1: slice(None)}
    # The positive and the negative coefficients each have an equality constraint.
    return max(
        _compute_violation(
            np.maximum(0, sign * beta[rows]), 0, C, C * nu_total / 2, sign * negative_gradient[rows]
        )
        for sign, rows in rows_by_sign.items()
    )


def compute_csvc_violation(y, support, dual_coef, sample_C, multiply_kernel) -> float:
    """`multiply_kernel(coef)` returns K(X, X[support]) @ coef."""
    classes, y = np.unique(y, return_inverse=True)
    sample_C = np.broadcast_to(sample_C, len(y))
    pairs = list(combinations(range(len(classes)), 2))
    betas = np.zeros((len(y), len(pairs)))
    for pair_index, (i, j) in enumerate(pairs):
        betas[support, pair_index] = abs(dual_coef[j - 1]) * (y[support] == i)
        betas[support, pair_index] -= abs(dual_coef[i]) * (y[support] == j)
    products = multiply_kernel(betas[support])
    violations = []
    for (i, j), beta, product in zip(pairs, betas.T, products.T, strict=True):
        rows = (y == i) | (y == j)
        signs = np.where(y[rows] == i, 1.0, -1.0)
        bounds = np.sort([0 * signs, signs * sample_C[rows]], axis=0)
        violations.append(_compute_violation(beta[rows], *bounds, 0, signs - product[rows]))
    return max(violations)


def _compute_violation(beta, lower, upper, equality_rhs, negative_gradient, epsilon=0.0) -> float:
    """Return LIBSVM's stopping measure m(alpha) - M(alpha), or infinity if `beta` is infeasible."""
    bound_tol = 1e-6 * (upper - lower)
    is_in_bounds = ((beta >= lower - bound_tol) & (beta <= upper + bound_tol)).all()
    if not (is_in_bounds and abs(beta.sum() - equality_rhs) <= 1e-5 * abs(beta).sum()):
        return np.inf
    up = negative_gradient - np.where(beta < 0, -epsilon, epsilon)
    low = negative_gradient - np.where(beta > 0, epsilon, -epsilon)
    return up[beta < upper - bound_tol].max() - low[beta > lower + bound_tol].min()


def _multiply_kernel(workload: Workload, X, support: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Return K(X, X[support]) @ coef."""
    if workload.prepare == "gram":
        return X[:, support] @ coef
    variance = X.multiply(X).mean() - X.mean() ** 2 if sp.issparse(X) else X.var()
    defaults = {"kernel": "rbf", "gamma": 1 / (X.shape[1] * variance), "degree": 3, "coef0": 0.0}
    params = defaults | workload.params
    X = to_dense(X) if X.shape[1] <= 1000 else X
    vectors = X[support]
    blocks = (X[i : i + BLOCK_ROW_COUNT] for i in range(0, X.shape[0], BLOCK_ROW_COUNT))
    return np.concatenate(
        [
            pairwise_kernels(block, vectors, params["kernel"], filter_params=True, **params) @ coef
            for block in blocks
        ]
    )


def compute_linear_objective(workload: Workload, model, X, y) -> float:
    """Return the primal objective, with a free intercept, summed over one-vs-rest problems."""
    weights = np.atleast_2d(to_dense(model.coef_))
    scores = X @ weights.T + model.intercept_
    if workload.estimator.endswith("SVR"):
        loss = np.maximum(0, abs(scores[:, 0] - y) - workload.params.get("epsilon", 0.0))
    else:
        signs = np.where(y[:, None] == np.unique(y)[-len(weights) :], 1, -1)
        loss = np.maximum(0, 1 - signs * scores)
        loss **= 2 if workload.params.get("loss", "squared_hinge") == "squared_hinge" else 1
    return 0.5 * (weights**2).sum() + workload.params.get("C", 1.0) * loss.sum()


def compute_test_score(workload: Workload, predictions: np.ndarray, y_test: np.ndarray) -> float:
    """Return R squared, the fraction of inliers, or accuracy, depending on the estimator."""
    if workload.estimator.endswith("SVR"):
        return r2_score(y_test, predictions)
    return np.mean(predictions == (1 if workload.estimator == "OneClassSVM" else y_test))
