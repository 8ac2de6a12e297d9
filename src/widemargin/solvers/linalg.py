"""Solvers for positive definite systems that may be nearly singular, and their estimated cost."""

from collections.abc import Callable
from functools import partial
from math import inf, sqrt
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpotrs

from widemargin.data import blas
from widemargin.data.blas import LOWER, NO_TRANSPOSE, NON_UNIT, RIGHT, TRANSPOSE
from widemargin.runtime.arrays import Floats, Mask, Matrix, Vector, allocate_aligned
from widemargin.runtime.costs import SECONDS_PER_FLOP, SECONDS_PER_SCATTER
from widemargin.runtime.jit import jit_inline_no_refcount, jit_no_refcount
from widemargin.runtime.parallel import ThreadPool
from widemargin.runtime.simd import REGISTER_BYTES, load_registers, store
from widemargin.solvers.problem import Settings

MAX_NARROW_COLUMNS = 64  # up to this, forming X' X is always the fastest method
MAX_CG_ITERATIONS = 1000
_MAX_CHOLESKY_SIZE = 5500  # takes about a second
_MAX_PIVOT = 1e300  # replaces inf and NaN
_PADDING = 8  # values in a cache line
_LINE_REGISTERS = (0,) * (8 * _PADDING // REGISTER_BYTES)
_TILE_SIZE = 192  # a product of two tiles takes about 0.3 ms


def estimate_cholesky_seconds(size: int, data_nnz: int) -> float:
    """Return the cost of one factorization, or inf if the matrix would dwarf the data in memory."""
    if size > _MAX_CHOLESKY_SIZE or size**2 > max(2**22, 4 * data_nnz):
        return inf
    return size**2 * (size / 2 * SECONDS_PER_FLOP + 8 * SECONDS_PER_SCATTER)


def compute_cholesky(matrix: Matrix, thread_pool: ThreadPool) -> tuple[Matrix, float]:
    """Return a Cholesky factor in an upper triangle, and the shift that it required.

    `shift_diagonal` applies that shift to `matrix` in place.
    """
    shift = 0.0
    while not factor_in_place(factor := matrix.copy(), thread_pool):
        shift = shift_diagonal(matrix, shift)
    return factor, shift


def solve_cholesky(factor: Matrix, rhs: Floats) -> Floats:
    """Solve for the vector or the columns `rhs`, with a factor from `compute_cholesky`."""
    return dpotrs(factor.T, rhs, True)[0] if len(factor) else rhs


def factor_in_place(matrix: Matrix, thread_pool: ThreadPool) -> bool:
    """Overwrite a C-order upper triangle with its Cholesky factor, or return False.

    The pool's threads share the tiles. BLAS's thread count is process-wide, so raising it instead
    would change the rounding of concurrent fits.
    """
    size = len(matrix)
    tile_size = _TILE_SIZE if size > 3 * _TILE_SIZE else size or 1
    for start in range(0, size, tile_size):
        if not _factor_tile(matrix, start, min(tile_size, size - start)):
            return False
        if trailing := range(start + tile_size, size, tile_size):
            thread_pool.map(partial(_solve_tile, matrix, start), trailing)
            thread_pool.map(partial(_update_tile_row, matrix, start), trailing)
    return True


@jit_no_refcount
def shift_diagonal(matrix: Matrix, shift: float) -> float:
    """Scale up the diagonal after a failed factorization. Return the next relative `shift`.

    Once that reaches 1, the matrix is replaced by a positive diagonal one, which cannot fail.
    """
    shift = max(16 * shift, 1e-15)
    for row in range(len(matrix)):
        pivot = matrix[row, row] * (1 + shift)
        if shift >= 1:
            pivot = abs(pivot) + 1 if abs(pivot) < _MAX_PIVOT else _MAX_PIVOT
            for column in range(row, len(matrix)):
                matrix[row, column] = 0.0
        matrix[row, row] = pivot
    return shift


def allocate_padded_system(size: int) -> Matrix:
    """Return the `matrix` and the `factor` of `solve_small_system`, for up to `size` unknowns."""
    padded_size = -(-size // _PADDING) * _PADDING
    stride = padded_size | _PADDING  # an odd number of cache lines, so a column uses every set
    values = allocate_aligned(2 * padded_size * stride, np.float64, np.zeros)
    return values.reshape(2, padded_size, stride)


@jit_inline_no_refcount
def _load_line(matrix: Matrix, index: int) -> Any:
    return load_registers(matrix, index, _LINE_REGISTERS)


@jit_no_refcount
def solve_small_system(matrix: Matrix, factor: Matrix, x: Vector) -> bool:
    """Overwrite the right-hand side x, or return False if Cholesky fails on the upper triangle.

    The system is the first `len(x)` rows and columns, and is padded in place with an identity.
    Four rows are factored at a time in registers. At these sizes LAPACK takes twice as long.
    """
    size = -(-len(x) // _PADDING) * _PADDING
    stride = matrix.shape[1]
    for column in range(np.uintp(len(x)), np.uintp(size)):
        for above_row in range(column):
            matrix[above_row, column] = 0.0
        matrix[column, column] = 1.0
    for top in range(0, size, 4):
        start, end = top * stride + top - top % _PADDING, top * stride + size
        for i in range(start, end, _PADDING):
            first, second = _load_line(matrix, i), _load_line(matrix, i + stride)
            third, fourth = _load_line(matrix, i + 2 * stride), _load_line(matrix, i + 3 * stride)
            for k in range(top):
                above = _load_line(factor, i - (top - k) * stride)
                first = first - factor[np.uintp(k), np.uintp(top)] * above
                second = second - factor[np.uintp(k), np.uintp(top + 1)] * above
                third = third - factor[np.uintp(k), np.uintp(top + 2)] * above
                fourth = fourth - factor[np.uintp(k), np.uintp(top + 3)] * above
            store(factor, i, first)
            store(factor, i + stride, second)
            store(factor, i + 2 * stride, third)
            store(factor, i + 3 * stride, fourth)
        for row in range(top, top + 4):
            if not factor[row, row] > 0:
                return False
            scale = 1 / sqrt(factor[row, row])
            offset = (row - top) * stride
            for i in range(start + offset, end + offset, _PADDING):
                store(factor, i, scale * _load_line(factor, i))
            for below in range(1, top + 4 - row):
                multiplier = factor[row, row + below]
                for i in range(start + offset, end + offset, _PADDING):
                    j = i + below * stride
                    store(factor, j, _load_line(factor, j) - multiplier * _load_line(factor, i))
    blas.dtrsv(LOWER, NO_TRANSPOSE, NON_UNIT, len(x), factor, stride, x, 1)
    blas.dtrsv(LOWER, TRANSPOSE, NON_UNIT, len(x), factor, stride, x, 1)
    return True


@jit_no_refcount
def _factor_tile(matrix: Matrix, start: int, size: int) -> bool:
    return not blas.dpotrf(LOWER, size, matrix[start, start:], len(matrix), 0)


@jit_no_refcount
def _solve_tile(matrix: Matrix, start: int, column: int) -> None:
    """Compute the factor's tile at (start, column) from the diagonal tile at `start`."""
    size = len(matrix)
    width = min(_TILE_SIZE, len(matrix) - column)
    pivot, tile = matrix[start, start:], matrix[start, column:]
    blas.dtrsm(RIGHT, LOWER, TRANSPOSE, NON_UNIT, width, _TILE_SIZE, 1.0, pivot, size, tile, size)


@jit_no_refcount
def _update_tile_row(matrix: Matrix, start: int, row: int) -> None:
    """Subtract the terms of the factor's tile row at `start` from the tile row at `row`."""
    size = len(matrix)
    panel, out = matrix[start, row:], matrix[row, row:]
    m = size - row
    n = min(_TILE_SIZE, size - row)
    k = _TILE_SIZE
    blas.dgemm(NO_TRANSPOSE, TRANSPOSE, m, n, k, -1.0, panel, size, panel, size, 1.0, out, size)


def run_conjugate_gradients(
    multiply: Callable[[Floats], Floats],
    precondition: Callable[[Floats], Floats],
    rhs: Floats,
    find_unconverged: Callable[[Floats, Floats, Floats], Mask],
    max_iterations: float,
) -> tuple[Floats, int]:
    """Solve A x = rhs by preconditioned CG from zero. Return x and the iteration count.

    `rhs` is a vector, or has a right-hand side in each row, and all rows share each product.
    `find_unconverged(x, residual, residual' M^-1 residual)` selects the rows to continue with.
    SciPy's CG supports neither several right-hand sides nor another stopping rule.
    """
    solution, direction = np.zeros((2, *rhs.shape))
    residual = rhs.copy()
    previous_norm = np.ones(rhs.shape[:-1])
    iteration = 0

    def divide(numerator: Floats, denominator: Floats) -> Floats:
        return (numerator / np.where(active & (denominator != 0), denominator, inf))[..., None]

    while iteration < max_iterations:
        preconditioned = precondition(residual)
        squared_norm = np.vecdot(residual, preconditioned)
        active = find_unconverged(solution, residual, squared_norm)
        if not np.count_nonzero(active):
            break
        direction *= divide(squared_norm, previous_norm)
        direction += preconditioned
        product = multiply(direction)
        step = divide(squared_norm, np.vecdot(direction, product))
        solution += step * direction
        residual -= step * product
        previous_norm = squared_norm
        iteration += 1
    return solution, iteration


def solve_inexactly(
    multiply: Callable[[Vector], Vector],
    rhs: Vector,
    diagonal: Vector,
    max_iterations: int,
    settings: Settings,
) -> tuple[Vector, int]:
    """Run CG with the Jacobi preconditioner `diagonal` until the residual is a tenth of `rhs`.

    Both are measured in the preconditioner's norm, so a large column does not mask the others.
    """
    threshold = 1e-2 * (rhs @ (rhs / diagonal))
    return run_conjugate_gradients(
        multiply,
        lambda residual: residual / diagonal,
        rhs,
        lambda _x, _residual, norm: (norm > threshold) & (not settings.is_past_deadline()),
        max_iterations,
    )
