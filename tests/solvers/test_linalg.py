import numpy as np
import pytest

from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.linalg import (
    allocate_padded_system,
    compute_cholesky,
    run_conjugate_gradients,
    solve_cholesky,
    solve_small_system,
)

GENERATOR = np.random.default_rng(0)
FACTOR = GENERATOR.normal(size=(30, 20))


def test_conjugate_gradients_solve_several_right_hand_sides_including_zero():
    matrix = FACTOR.T @ FACTOR
    rhs = GENERATOR.normal(size=(3, 20)) * [[1], [0], [1e-3]]
    actual, iteration_count = run_conjugate_gradients(
        lambda vectors: vectors @ matrix,
        lambda residual: residual / matrix.diagonal(),
        rhs,
        lambda _x, _residual, squared_norms: squared_norms > 1e-26,
        max_iterations=100,
    )
    np.testing.assert_allclose(actual, np.linalg.solve(matrix, rhs.T).T, 0, 1e-10)
    assert iteration_count < 40


def test_cholesky_shifts_the_diagonal_of_a_singular_matrix():
    matrix = FACTOR @ FACTOR.T
    factor, shift = compute_cholesky(matrix.copy(), ThreadPool())
    assert 0 < shift < 1e-10
    np.testing.assert_allclose(np.triu(factor).T @ np.triu(factor), matrix, 0, 1e-9)


def make_positive_definite_matrix(size):
    factor = np.random.default_rng(size).normal(size=(size, 50))
    return factor @ factor.T + np.eye(size)


def test_tiled_cholesky_matches_numpy_for_any_thread_count():
    matrix = make_positive_definite_matrix(601)
    with ThreadPool(5) as thread_pool:
        factor, shift = compute_cholesky(matrix, thread_pool)
    assert not shift
    np.testing.assert_allclose(np.triu(factor), np.linalg.cholesky(matrix).T, 0, 1e-10)
    np.testing.assert_array_equal(factor, compute_cholesky(matrix, ThreadPool())[0])


@pytest.mark.parametrize("value", [-1.0, np.inf, np.nan])
def test_cholesky_of_an_invalid_matrix_ends(value):
    factor, _ = compute_cholesky(np.array([[-1.0, value], [value, value]]), ThreadPool())
    assert np.isfinite(solve_cholesky(factor, np.ones(2))).all()


@pytest.mark.parametrize("size", [1, 7, 8, 9, 61])
def test_small_system_matches_numpy_and_detects_a_negative_pivot(size):
    expected_matrix = make_positive_definite_matrix(size)
    matrix, factor = allocate_padded_system(size)
    matrix[:size, :size] = np.triu(expected_matrix)
    x = np.ones(size)
    assert solve_small_system(matrix, factor, x)
    np.testing.assert_allclose(x, np.linalg.solve(expected_matrix, np.ones(size)), 0, 1e-10)
    matrix[size - 1, size - 1] = 0
    assert not solve_small_system(matrix, factor, x)
