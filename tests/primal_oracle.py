"""The primal problem of every formulation, on explicit features, solved by Clarabel.

The library solves the duals by other methods, so this is an independent reference.
"""

import clarabel
import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist


def to_dense(array):
    return array.toarray() if sp.issparse(array) else np.asarray(array, float)


def compute_kernel_matrix(model, X):
    """Return the Gram matrix of X, for a model whose gamma is a number."""
    X = to_dense(X)
    if model.kernel == "rbf":
        return np.exp(-model.gamma * cdist(X, X, "sqeuclidean"))
    if model.kernel == "linear":
        return X @ X.T
    inner_products = model.gamma * X @ X.T + model.coef0
    return inner_products**model.degree if model.kernel == "poly" else np.tanh(inner_products)


def get_coefficients(model, row_count):
    coef = np.zeros(row_count)
    coef[model.support_] = to_dense(model.dual_coef_)[0]
    return coef


def compute_kkt_violation(model, X, y, weights=1.0):
    """LIBSVM's stopping measure for a two-class SVC or an SVR, from public attributes."""
    coef = get_coefficients(model, len(y))
    bound = model.C * weights * np.ones(len(y))
    if hasattr(model, "classes_"):
        target = np.where(y == model.classes_[1], 1.0, -1.0)
        epsilon = 0.0
        lower, upper = np.where(target > 0, 0, -bound), np.where(target > 0, bound, 0)
    else:
        target = y
        epsilon = model.epsilon
        lower = -bound
        upper = bound
    assert (lower <= coef).all()
    assert (coef <= upper).all()
    assert abs(coef.sum()) <= 1e-10 * abs(coef).sum()
    negative_gradient = target - compute_kernel_matrix(model, X) @ coef
    up_values = (negative_gradient - np.where(coef < 0, -epsilon, epsilon))[coef < upper]
    low_values = (negative_gradient - np.where(coef > 0, epsilon, -epsilon))[coef > lower]
    return up_values.max() - low_values.min()


class Primal:
    """minimise |w|^2 / 2 + free_costs . free + costs . slack, with slack >= 0 and

    slack >= thresholds - signs * (features @ w) - free_columns @ free,

    where `free` is the intercept and, in the nu forms, the margin or epsilon.
    """

    def __init__(self, model, X, y, weights=None):
        self.model = model
        self.name = type(model).__name__
        row_count = X.shape[0]
        self.K = compute_kernel_matrix(model, X)
        self.weights = np.ones(row_count) if weights is None else np.asarray(weights, float)
        self.rows = np.arange(row_count)
        ones = np.ones(row_count)
        total_weight = self.weights.sum()
        if self.name.endswith("SVC"):
            self.signs = np.where(y == np.unique(y)[1], 1.0, -1.0)
        elif self.name.endswith("SVR"):
            self.rows = np.tile(self.rows, 2)
            self.signs = np.repeat([1.0, -1.0], row_count)
        else:
            self.signs = ones
        signs = self.signs
        nu = getattr(model, "nu", None)
        self.costs = getattr(model, "C", 1.0) * self.weights[self.rows]
        if self.name == "SVC":
            self.thresholds = ones
            free_columns = [signs]
            self.free_costs = [0]
        elif self.name == "NuSVC":
            self.thresholds = 0 * ones
            free_columns = [signs, -ones]
            self.free_costs = [0, -nu * total_weight]
        elif self.name == "SVR":
            self.thresholds = signs * y[self.rows] - model.epsilon
            free_columns = [signs]
            self.free_costs = [0]
        elif self.name == "NuSVR":
            self.thresholds = signs * y[self.rows]
            free_columns = [signs, abs(signs)]
            self.free_costs = [0, model.C * nu * total_weight]
        elif self.name == "OneClassSVM":
            self.thresholds = 0 * ones
            free_columns = [ones]
            self.free_costs = [nu * total_weight]
        else:  # half of R^2 + sum(slack) / (nu n), where w is the centre and R^2 = |w|^2 + 2 free
            self.thresholds = self.K.diagonal() / 2
            free_columns = [ones]
            self.free_costs = [1]
            self.costs = self.costs / (nu * total_weight)
        self.free_columns = np.column_stack(free_columns)

    def compute_optimum(self, features=None):
        solution, _ = self._solve(features)
        assert "Solved" in str(solution.status)
        return solution.obj_val

    def compute_verified_optimum(self):
        """Return the optimum if Clarabel converged to a feasible point, and otherwise None."""
        solution, infeasibility = self._solve(None)
        is_solved = str(solution.status) == "Solved" and infeasibility <= 1e-8 * (
            abs(solution.obj_val) + 1
        )
        return solution.obj_val if is_solved else None

    def _solve(self, features):
        if features is None:
            values, vectors = np.linalg.eigh(self.K)
            kept = values > 1e-15 * values.max()
            features = vectors[:, kept] * np.sqrt(values[kept])
        row_count = len(self.rows)
        feature_count = features.shape[1]
        constraint_block = np.hstack([self.signs[:, None] * features[self.rows], self.free_columns])
        slack = sp.eye_array(row_count)
        A = -sp.block_array([[constraint_block, slack], [None, slack]], format="csc")
        P = sp.diags_array((np.arange(A.shape[1]) < feature_count) * 1.0, format="csc")
        q = np.concatenate([np.zeros(feature_count), self.free_costs, self.costs])
        b = np.concatenate([-self.thresholds, np.zeros(row_count)])
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-11
        cones = [clarabel.NonnegativeConeT(len(b))]
        solution = clarabel.DefaultSolver(P, q, A, b, cones, settings).solve()
        return solution, np.tile(self.costs, 2) @ np.maximum(A @ solution.x - b, 0)

    def compute_model_objective(self):
        """Return the objective at the fitted model's coefficients and intercept."""
        model = self.model
        coef = get_coefficients(model, len(self.K))
        free = [model.intercept_[0]]
        if self.name == "NuSVC":  # its dual_coef_ is scaled to a margin of 1
            margin = model.nu * self.weights.sum() / abs(coef).sum()
            coef = coef * margin
            free = [free[0] * margin, margin]
        elif self.name == "SVDD":
            free = [free[0] / 2]
        sums = self.K @ coef
        residuals = self.thresholds - self.signs * sums[self.rows]

        def objective(*free):
            slack = np.maximum(residuals - self.free_columns @ free, 0)
            return coef @ sums / 2 + np.dot(self.free_costs, free) + self.costs @ slack

        if self.name == "NuSVR":  # the optimal epsilon equals one row's residual
            return min(objective(free[0], epsilon) for epsilon in residuals - self.signs * free[0])
        return objective(*free)
