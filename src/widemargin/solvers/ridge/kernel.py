"""Kernel ridge regression: solve (K + alpha / weights) c = y directly, or by conjugate gradients.

Scaling by S = diag(sqrt(weights)) gives the symmetric system (S K S + alpha I) x = S y, with
c = S x. Targets and solutions have one row for each target.
"""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import inf, sqrt
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cho_solve, lapack

from widemargin.gram.base import Gram, RaggedIndices, round_up_to_padding
from widemargin.runtime.arrays import Indices, Mask, Matrix, Vector
from widemargin.runtime.costs import MAX_SLICE_SECONDS, SECONDS_PER_FLOP
from widemargin.runtime.memory import check_memory
from widemargin.runtime.parallel import ThreadPool, single_threaded_blas
from widemargin.solvers.linalg import factor_in_place, run_conjugate_gradients
from widemargin.solvers.problem import Settings

EPSILON = float(np.finfo(np.float64).eps)
MIN_ITERATIVE_ROWS = 2500  # with fewer, Cholesky is faster than trying a preconditioner
MAX_UNBLOCKED_ROWS = 4000  # one LAPACK call, which Ctrl-C waits for, then takes under 0.5 s
PANEL_ROWS = 256  # computed together
_STRIP_COLUMNS = 512  # of a matrix product, for each task
_PIVOT_BLOCK = 128
_PIVOT_ROUNDOFF = 1e-11  # relative to the diagonal; smaller pivots are rounding errors
_ITERATIONS_PER_ROOT = 10  # CG iterations for each unit of sqrt(condition number)
_MAX_STALLED_ITERATIONS = 100  # in which the residual must halve
# Residual norms, relative to the targets'.
_TOLERANCE = 1e-11
_MAX_ROUNDOFF = 1e-6  # a larger residual of CG is not accepted as rounding
_MAX_DIRECT_RESIDUAL = 1e-3


@dataclass(frozen=True)
class _System:
    """The matrix A + alpha I, where A = S K S on `rows`, and S is `diag(scales)`."""

    gram: Gram
    rows: Indices
    scales: Vector
    alpha: float
    thread_pool: ThreadPool

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def product_seconds(self) -> float:
        return 2 * len(self) ** 2 * self.gram.seconds_per_value

    def multiply(self, vectors: Matrix) -> Matrix:
        """Return `vectors @ (A + alpha I)`."""
        rows = RaggedIndices.from_array(self.rows)
        sums = self.gram.multiply(rows, rows, vectors * self.scales, np.float64, self.thread_pool)
        return sums * self.scales + self.alpha * vectors

    def compute_rows(self, indices: Indices, start: int = 0) -> Matrix:
        """Return `A[indices, start:]`."""
        block = np.empty((len(indices), round_up_to_padding(len(self) - start)))
        columns, rows = map(RaggedIndices.from_array, (self.rows[start:], self.rows[indices]))
        self.gram.compute_block(columns, rows, block, self.thread_pool)
        block = block[:, : len(self) - start]
        if (self.scales != 1).any():
            block *= self.scales[start:]
            block *= self.scales[indices, None]
        return block

    def compute_diagonal(self) -> Vector:
        """Return the absolute values of A's diagonal."""
        return abs(self.gram.compute_diagonal()[self.rows]) * self.scales**2

    def compute_matrix(self, upper_only: bool) -> Matrix:
        """Return A + alpha I, contiguous so that LAPACK can overwrite it."""
        matrix = np.empty((len(self), len(self)))
        for start in range(0, len(self), PANEL_ROWS):
            indices = np.arange(start, min(start + PANEL_ROWS, len(self)))
            column = start if upper_only else 0
            matrix[start : start + PANEL_ROWS, column:] = self.compute_rows(indices, column)
        matrix.reshape(-1)[:: len(self) + 1] += self.alpha
        return matrix


class _Preconditioner(NamedTuple):
    """Applies the inverse of F' F + shift I, where F' F approximates A."""

    factor: Matrix  # F
    inner_cholesky: Matrix  # of F F' + shift I
    shift: float
    matrix_norm: float  # an estimate for A + alpha I
    expected_iterations: float

    def apply(self, vectors: Matrix) -> Matrix:
        solved = cho_solve((self.inner_cholesky, True), self.factor @ vectors.T, check_finite=False)
        return (vectors - solved.T @ self.factor) / self.shift


def solve_kernel_ridge(
    gram: Gram, targets: Matrix, weights: Vector, alpha: float, settings: Settings
) -> tuple[Matrix, float]:
    """Return c for each row of `targets`, and the worst relative residual, or 0 if all converged.

    Where alpha is zero and K is singular, c is the least-squares solution.
    """
    rows = weights.nonzero()[0]
    system = _System(gram, rows, np.sqrt(weights[rows]), alpha, settings.thread_pool)
    scaled = targets[:, rows] * system.scales
    magnitudes = abs(scaled).max(axis=1, keepdims=True) + np.finfo(np.float64).tiny
    solution, residual = _solve_system(system, scaled / magnitudes, settings.cache_bytes)
    coef = np.zeros(targets.shape)
    coef[:, rows] = solution * magnitudes * system.scales
    return coef, residual


def run_interruptibly[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Run a NumPy factorization on a thread, so that Ctrl-C does not wait for LAPACK to return.

    After an interrupt the call finishes in the background, and its result is discarded.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    while not future.done():
        wait([future], MAX_SLICE_SECONDS)
    return future.result()


def _solve_system(system: _System, targets: Matrix, cache_bytes: float) -> tuple[Matrix, float]:
    """Use CG if the matrix exceeds `cache_bytes`, or if a trial preconditioner makes CG faster."""
    size = len(system)
    max_rank = int(cache_bytes / (8 * size))
    check_memory(8 * size * min(max_rank, size), "KernelRidge", "Lower cache_size.")
    if max_rank < size:
        return _solve_iteratively(system, targets, _build_preconditioner(system, max_rank), inf)
    direct_seconds = SECONDS_PER_FLOP * size**3 / 3 + system.product_seconds
    iteration_seconds = system.product_seconds + 4 * len(targets) * size**2 * SECONDS_PER_FLOP
    max_iterations = direct_seconds / iteration_seconds
    # A factor of rank size / 6 costs a sixth of Cholesky, so it must save several iterations. A
    # larger rank seldom reduces the iteration count more than 8 times.
    if size > MIN_ITERATIVE_ROWS and system.alpha and max_iterations > 6:
        preconditioner = _build_preconditioner(system, size // 6, 8 * max_iterations)
        if preconditioner.expected_iterations < max_iterations:
            solution, residual = _solve_iteratively(system, targets, preconditioner, max_iterations)
            if not residual:
                return solution, residual
        del preconditioner
    with single_threaded_blas() if system.thread_pool.thread_count == 1 else nullcontext():
        solution = _solve_directly(system, targets)
    # The residual costs a pass over K, so it is checked only if K's rounding errors rival alpha.
    roundoff = EPSILON * system.compute_diagonal().sum()
    if not 0 < _MAX_DIRECT_RESIDUAL * system.alpha < roundoff:
        return solution, 0.0
    residuals = _compute_norms(targets - system.multiply(solution))
    return solution, _find_worst_residual(residuals, _compute_norms(targets), _MAX_DIRECT_RESIDUAL)


def _solve_directly(system: _System, targets: Matrix) -> Matrix:
    """Use Cholesky, or LU if the kernel is indefinite, or else least squares."""
    with suppress(LinAlgError):
        return cho_solve((_compute_factor(system), True), targets.T, check_finite=False).T
    matrix = system.compute_matrix(upper_only=False).T
    if system.alpha:
        with suppress(LinAlgError):
            return run_interruptibly(np.linalg.solve, matrix, targets.T).T
    return run_interruptibly(np.linalg.lstsq, matrix, targets.T)[0].T


def _compute_factor(system: _System) -> Matrix:
    """Return the Cholesky factor of A + alpha I, in the lower triangle of a Fortran array."""
    matrix = system.compute_matrix(upper_only=True)
    roundoff = len(matrix) * EPSILON * matrix.diagonal()
    if len(matrix) <= MAX_UNBLOCKED_ROWS:  # LAPACK's threads are a quarter faster than tiles
        if lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)[1]:
            raise LinAlgError
    else:
        with single_threaded_blas():
            if not factor_in_place(matrix, system.thread_pool):
                raise LinAlgError
    if not system.alpha and (matrix.diagonal() ** 2 <= roundoff).any():
        raise LinAlgError
    return matrix.T


def _build_preconditioner(
    system: _System, max_rank: int, max_iterations: float = inf
) -> _Preconditioner:
    """Run randomly pivoted Cholesky, which samples pivots in proportion to the residual diagonal.

    Greedy pivots would spend a partial factor on outliers. It stops at `max_rank`, when it has cost
    as much as CG will, or when two blocks leave more than `max_iterations` for CG.
    """
    size = len(system)
    thread_pool = system.thread_pool
    diagonal = system.compute_diagonal()
    residual_diagonal = diagonal.copy()
    generator = np.random.default_rng(0)
    factor = np.empty((max(max_rank, _PIVOT_BLOCK), size))
    rank = 0
    matrix_norm = 0.0
    iterations = inf
    with single_threaded_blas():
        for sampled in range(0, len(factor) - _PIVOT_BLOCK + 1, _PIVOT_BLOCK):
            thread_pool.raise_if_cancelled()
            if 2 * size * sampled**2 * SECONDS_PER_FLOP > iterations * system.product_seconds:
                break
            if sampled > _PIVOT_BLOCK and iterations > max_iterations:
                break
            odds = np.where(residual_diagonal > _PIVOT_ROUNDOFF * diagonal, residual_diagonal, 0)
            if not odds.any():
                iterations = 3
                break
            pivots = np.unique(generator.choice(size, _PIVOT_BLOCK, p=odds / odds.sum()))
            rows = system.compute_rows(pivots)
            rows -= _multiply_parallel(factor[:rank, pivots].T, factor[:rank], thread_pool)
            values, vectors = np.linalg.eigh(rows[:, pivots])
            kept = values > _PIVOT_ROUNDOFF * diagonal[pivots].max()
            rows = _multiply_parallel((vectors[:, kept] / values[kept] ** 0.5).T, rows, thread_pool)
            factor[rank : rank + len(rows)] = rows
            rank += len(rows)
            residual_diagonal -= np.einsum("ij,ij->j", rows, rows)
            block_norm = float(np.linalg.eigvalsh(rows @ rows.T).max(initial=0))
            matrix_norm = max(matrix_norm, block_norm)
            error_norm = min(block_norm, float(abs(residual_diagonal).sum()))  # of A - F' F
            condition = 1 + error_norm / max(system.alpha, EPSILON * matrix_norm, 1e-300)
            iterations = _ITERATIONS_PER_ROOT * sqrt(condition)
        factor = factor[:rank]
        shift = max(system.alpha + float(abs(residual_diagonal).mean()), 1e-12 * matrix_norm) or 1.0
        inner = shift * np.eye(rank)
        for start in range(0, rank, PANEL_ROWS):  # only the lower triangle is read
            end = start + PANEL_ROWS
            inner[start:end, :end] += _multiply_parallel(
                factor[start:end], factor[:end].T, thread_pool
            )
        lower: Matrix = np.asfortranarray(np.linalg.cholesky(inner), np.float64)
    return _Preconditioner(factor, lower, shift, matrix_norm + system.alpha, iterations)


def _solve_iteratively(
    system: _System, targets: Matrix, preconditioner: _Preconditioner, max_iterations: float
) -> tuple[Matrix, float]:
    """Restart CG from the true residual until that meets the tolerance, or no longer halves."""
    target_norms = _compute_norms(targets)
    # The tolerance is relative to the variation of y, which an offset would otherwise mask.
    offsets = np.outer(targets @ system.scales, system.scales) / (system.scales @ system.scales)
    tolerances = _TOLERANCE * _compute_norms(targets - offsets)
    solution = np.zeros(targets.shape)
    residual = targets
    iteration_count = 0

    def compute_tolerances(x: Matrix) -> Vector:
        roundoff = 8 * EPSILON * preconditioner.matrix_norm * _compute_norms(x)  # as in Cholesky
        return np.maximum(tolerances, np.minimum(roundoff, _MAX_ROUNDOFF * target_norms))

    def find_unconverged(correction: Matrix, residual: Matrix, _: Vector) -> Mask:
        """Stop at half the tolerance, or when the residuals have stagnated."""
        system.thread_pool.raise_if_cancelled()
        norms = _compute_norms(residual)
        unconverged = norms > compute_tolerances(solution + correction) / 2
        has_halved.append(bool((unconverged & (norms < min_norms / 2)).any()))
        if has_halved[-1]:
            np.minimum(min_norms, norms, out=min_norms)
        return unconverged & any(has_halved[-max(_MAX_STALLED_ITERATIONS, len(has_halved) // 2) :])

    with single_threaded_blas():
        while (unsolved := _compute_norms(residual) > compute_tolerances(solution)).any():
            has_halved: list[bool] = []
            min_norms = np.full(len(targets), inf)
            remaining = max_iterations - iteration_count
            correction, iterations = run_conjugate_gradients(
                system.multiply, preconditioner.apply, residual, find_unconverged, remaining
            )
            iteration_count += iterations + 1
            new_residual = targets - system.multiply(solution + correction)
            improved = _compute_norms(new_residual) < _compute_norms(residual) / 2
            if not (improved & unsolved).any():
                break
            solution[improved] += correction[improved]
            residual = np.where(improved[:, None], new_residual, residual)
    residuals = _compute_norms(residual) * unsolved
    return solution, _find_worst_residual(residuals, target_norms, _TOLERANCE)


def _find_worst_residual(residuals: Vector, target_norms: Vector, tol: float) -> float:
    """Return the largest relative residual that exceeds `tol`, or zero."""
    exceeds = residuals > tol * target_norms
    return float((residuals[exceeds] / target_norms[exceeds]).max(initial=0))


def _multiply_parallel(left: Matrix, right: Matrix, thread_pool: ThreadPool) -> Matrix:
    """Return `left @ right`. BLAS's own threads would spin while the pool computes the kernel."""
    out = np.empty((len(left), right.shape[1]))
    strips = [
        np.s_[:, start : start + _STRIP_COLUMNS] for start in range(0, out.shape[1], _STRIP_COLUMNS)
    ]
    thread_pool.map(lambda strip: np.matmul(left, right[strip], out=out[strip]), strips)
    return out


def _compute_norms(vectors: Matrix) -> Vector:
    return np.linalg.norm(vectors, axis=1)
