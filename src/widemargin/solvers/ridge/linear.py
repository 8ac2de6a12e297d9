"""Ridge regression for the linear kernel: minimize sum(weights (y - X w)^2) + alpha |w|^2.

In K = X X' one large column, such as a timestamp, rounds the others away. The QR factorization of
X does not depend on the columns' scales, so it gives w wherever X is tall or narrow.
"""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from widemargin.data.features import create_features
from widemargin.gram.factory import create_gram
from widemargin.kernels import Linear
from widemargin.runtime.arrays import FeatureMatrix, Matrix, Vector, to_dense
from widemargin.solvers.linalg import compute_cholesky
from widemargin.solvers.problem import Settings
from widemargin.solvers.ridge.kernel import EPSILON, run_interruptibly, solve_kernel_ridge

MAX_PRIMAL_COLUMNS = 256  # up to this, QR is used whatever the row count
_BLOCK_ROWS = 512  # added to the factorization in one LAPACK call


def solve_linear_ridge(
    X: FeatureMatrix, targets: Matrix, weights: Vector, alpha: float, settings: Settings
) -> tuple[Matrix, float, Matrix]:
    """Return what `solve_kernel_ridge` does, and then w for each row of `targets`."""
    row_count, feature_count = X.shape
    is_tall = 8 * feature_count <= row_count and 8 * feature_count**2 <= settings.cache_bytes
    if not is_tall and feature_count > MAX_PRIMAL_COLUMNS:
        return _solve_wide(X, targets, weights, alpha, settings)
    R, rotated = _factor_least_squares(X, targets.T, weights, alpha)
    if alpha:
        W = solve_triangular(R, rotated)
        return weights * (targets - (X @ W).T) / alpha, 0.0, W.T
    inverse = _compute_pseudoinverse(R, EPSILON * max(X.shape))
    W = inverse @ rotated
    return weights * (X @ (inverse @ (inverse.T @ W))).T, 0.0, W.T


def _factor_least_squares(
    X: FeatureMatrix, Y: Matrix, weights: Vector, alpha: float
) -> tuple[Matrix, Matrix]:
    """Return R and Q' [0; S Y] for the QR factorization of [sqrt(alpha) I; S X], S^2 = weights."""
    R = np.sqrt(alpha) * np.eye(X.shape[1], order="F")
    rotated = np.zeros((X.shape[1], Y.shape[1]), order="F")
    for start in range(0, X.shape[0], _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        scales = np.sqrt(weights[rows, None])
        block = scales * to_dense(X[rows])
        R, *reflectors, _ = lapack.dtpqrt(0, min(32, len(R)), R, block, overwrite_a=True)
        rotated = lapack.dtpmqrt(0, *reflectors, rotated, scales * Y[rows], trans="T")[0]
    return R, rotated


def _compute_pseudoinverse(R: Matrix, rank_tol: float) -> Matrix:
    """Return pinv(R), with the rank decided after scaling its columns to a common magnitude."""
    magnitudes = abs(R).max(axis=0)
    magnitudes[magnitudes == 0] = 1
    left, values, right = run_interruptibly(np.linalg.svd, R / magnitudes)
    right = (right / magnitudes).T
    kept = values > rank_tol * values[0]
    inverse = (right[:, kept] / values[kept]) @ left[:, kept].T
    null_basis = run_interruptibly(np.linalg.qr, right[:, ~kept])[0]
    return inverse - null_basis @ (null_basis.T @ inverse)


def _solve_wide(
    X: FeatureMatrix, targets: Matrix, weights: Vector, alpha: float, settings: Settings
) -> tuple[Matrix, float, Matrix]:
    """Keep the dominant columns U out of K, and solve for their weights by a Schur complement.

    With M = (K + alpha / weights)^-1 for the other columns, U's weights u minimize
    (y - U u)' M (y - U u) + |u|^2, and then c = M (y - U u).
    """
    squares = create_features(X).compute_column_squares(weights)
    median_square = np.median(squares[squares > 0]) if squares.any() else 0.0
    threshold = max(1e8 * alpha, 1e4 * median_square) if alpha else np.inf
    largest = squares.argsort()[-MAX_PRIMAL_COLUMNS:]
    dominant = largest[squares[largest] > threshold]
    if not len(dominant):
        gram = create_gram(X, Linear())
        coef, residual = solve_kernel_ridge(gram, targets, weights, alpha, settings)
        return coef, residual, coef @ X
    gram = create_gram(X[:, np.setdiff1d(np.arange(X.shape[1]), dominant)], Linear())
    basis, R = np.linalg.qr(to_dense(X[:, dominant]) * (weights > 0)[:, None])  # U = basis @ R
    solved, residual = solve_kernel_ridge(
        gram, np.vstack([targets, basis.T]), weights, alpha, settings
    )
    coef, solved_basis = np.split(solved, [len(targets)])
    root = np.triu(compute_cholesky(solved_basis @ basis, settings.thread_pool)[0])
    whitened = solve_triangular(root, (coef @ basis).T, trans="T")
    u = solve_triangular(*_factor_least_squares(root @ R, whitened, np.ones(len(R)), 1.0))
    coef -= (R @ u).T @ solved_basis
    W = coef @ X
    W[:, dominant] = u.T
    return coef, residual, W
