"""Linear SVMs written out as plain quadratic programs, and solved by Clarabel."""

import clarabel
import numpy as np
import scipy.sparse as sp


def solve_qp(quadratic, linear, inequalities, bounds, equalities=None, equality_rhs=()):
    """Return the minimum of x'Qx / 2 + c'x with `inequalities` x <= `bounds` and `equalities`."""
    options = clarabel.DefaultSettings()
    options.verbose = False
    options.tol_gap_abs = options.tol_gap_rel = options.tol_feas = 1e-10
    rows = [inequalities] if equalities is None else [equalities, inequalities]
    solution = clarabel.DefaultSolver(
        sp.triu(quadratic, format="csc"),
        linear,
        sp.vstack([sp.csr_matrix(block) for block in rows], format="csc"),
        np.concatenate([equality_rhs, bounds]),
        [clarabel.ZeroConeT(len(equality_rhs)), clarabel.NonnegativeConeT(len(bounds))],
        options,
    ).solve()
    assert "Solved" in str(solution.status), solution.status
    return solution.obj_val


def solve_reference(model, X, y, weights=None):
    """Return the optimum of the model's problem, summed over the classes."""
    weights = np.ones(len(y)) if weights is None else weights
    column = (model.intercept_scaling or 1.0) * model.fit_intercept
    Z = sp.hstack([sp.csr_matrix(X), np.full((len(y), 1), column)], format="csr")
    penalised = np.append(np.ones(X.shape[1]), float(not _has_free_intercept(model)))
    identity = sp.eye(len(y), format="csr")
    costs = model.C * weights
    if _is_crammer_singer(model):
        one_hot = sp.csr_matrix(y[:, None] == np.unique(y), dtype=float)
        class_count = one_hot.shape[1]
        label_scores = sp.hstack([Z.multiply(one_hot[:, [k]]) for k in range(class_count)])
        margins = sp.kron(sp.eye(class_count), Z) - sp.vstack([label_scores] * class_count)
        offsets = 1 - one_hot.toarray().T.ravel()
        slacks = sp.vstack([identity] * class_count)
        return _solve_primal(np.tile(penalised, class_count), margins, offsets, slacks, costs)
    squared = model.loss.startswith("squared")
    if hasattr(model, "epsilon"):
        offsets = np.append(-y, y) - model.epsilon
        slacks = sp.vstack([identity, identity])
        return _solve_primal(penalised, sp.vstack([Z, -Z]), offsets, slacks, costs, squared)
    ones = np.ones(len(y))
    l1 = model.penalty == "l1"
    return sum(
        _solve_primal(penalised, -sp.diags(signs) @ Z, ones, identity, costs, squared, l1)
        for signs in _encode_signs(y).T
    )


def _solve_primal(penalised, score_matrix, offsets, slacks, costs, squared=False, l1=False):
    """Minimize over w, slacks s and |w|, with `score_matrix` w + `offsets` <= `slacks` s."""
    weight_identity = sp.eye(len(penalised))
    zeros = np.zeros(len(penalised))
    curvature = np.concatenate([penalised * (not l1), 2 * costs * squared, zeros])
    linear = np.concatenate([zeros, costs * (not squared), penalised * l1])
    blocks = [[score_matrix, -slacks, None], [None, -sp.eye(len(costs)), None]]
    rows = sp.bmat(
        [
            *blocks,
            [weight_identity, None, -weight_identity],
            [-weight_identity, None, -weight_identity],
        ]
    )
    bounds = np.append(-offsets, np.zeros(rows.shape[0] - len(offsets)))
    return solve_qp(sp.diags(curvature), linear, rows, bounds)


def compute_objective(model, X, y, weights=None):
    """Return the fitted model's objective, from its public attributes."""
    weights = np.ones(len(y)) if weights is None else weights
    W = np.atleast_2d(model.coef_)
    scores = X @ W.T + model.intercept_
    if model.fit_intercept and not _has_free_intercept(model):
        W = np.column_stack([W, model.intercept_ / model.intercept_scaling])
    if _is_crammer_singer(model):
        if len(W) == 1:
            W, scores = np.vstack([-W, W]) / 2, np.hstack([-scores, scores]) / 2
        one_hot = y[:, None] == np.unique(y)
        return (W**2).sum() / 2 + model.C * weights @ (
            (scores + ~one_hot).max(axis=1) - scores[one_hot]
        )
    if hasattr(model, "epsilon"):
        loss = np.maximum(abs(scores - y[:, None]) - model.epsilon, 0)
    else:
        loss = np.maximum(1 - _encode_signs(y) * scores, 0)
    penalty = abs(W).sum() if getattr(model, "penalty", "l2") == "l1" else (W**2).sum() / 2
    return penalty + model.C * (weights @ loss ** (1 + model.loss.startswith("squared"))).sum()


def _has_free_intercept(model):
    return model.fit_intercept and model.intercept_scaling is None


def _is_crammer_singer(model):
    return getattr(model, "multi_class", "") == "crammer_singer"


def _encode_signs(y):
    classes = np.unique(y)
    return np.where(y[:, None] == (classes[1:] if len(classes) == 2 else classes), 1.0, -1.0)


def make_linear_data(rows, columns, classes=2, density=1.0, seed=0):
    """Return noisy linear data: overlapping classes, or for `classes=0` a regression."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(rows, columns))
    if density < 1:
        X = sp.csr_matrix(abs(X) * (generator.random(X.shape) < density))
    scores = X @ generator.normal(size=(columns, max(classes, 1)))
    scores = (scores - scores.mean(axis=0)) / scores.std() + 0.4 * generator.normal(
        size=scores.shape
    )
    return X, scores.argmax(axis=1) if classes else scores[:, 0]
