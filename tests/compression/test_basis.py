import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

from widemargin.compression.basis import GreedyBasis
from widemargin.runtime.parallel import ThreadPool

RNG = np.random.default_rng(0)
K = rbf_kernel(RNG.normal(size=(80, 3)), gamma=0.5)
VECTOR_COUNT = 60
FIT_ROWS = np.flatnonzero(np.arange(80) % 4)
SCORES = RNG.normal(size=(2, VECTOR_COUNT)) @ K[:VECTOR_COUNT]


def create_basis(scores=SCORES):
    def compute_block(rows, vectors):
        return K[np.ix_(vectors, rows)]

    return GreedyBasis(compute_block, scores, np.ones(VECTOR_COUNT), FIT_ROWS, 20, ThreadPool(1))


def test_each_pivot_most_reduces_the_feature_space_distance():
    def compute_projection_norm(indices):
        scores = SCORES[:, indices]
        return np.trace(scores @ np.linalg.solve(K[np.ix_(indices, indices)], scores.T))

    expected = []
    for _ in range(12):
        candidates = set(FIT_ROWS[FIT_ROWS < VECTOR_COUNT]) - set(expected)
        expected.append(max(candidates, key=lambda i: compute_projection_norm([*expected, i])))
    basis = create_basis()
    basis.grow(5)
    basis.grow(12)
    assert basis.pivots.tolist() == expected


def test_coefficients_solve_the_penalized_normal_equations():
    basis = create_basis()
    basis.grow(7)
    basis.grow(15)
    coefficients, errors = basis.solve()
    pivots = basis.pivots
    gram, design = K[np.ix_(pivots, pivots)], K[np.ix_(pivots, FIT_ROWS)]
    cross = K[pivots, :VECTOR_COUNT]
    penalty = np.mean(1 - (cross * np.linalg.solve(gram, cross)).sum(axis=0))
    expected = np.linalg.solve(
        design @ design.T + penalty * gram,
        design @ SCORES[:, FIT_ROWS].T + penalty * SCORES[:, pivots].T,
    )
    assert_allclose(coefficients, expected.T, atol=1e-8)
    assert_allclose(errors, SCORES - coefficients @ K[pivots], atol=1e-8)


def test_held_out_scores_do_not_affect_the_result():
    first, second = create_basis(), create_basis(np.where(np.arange(80) % 4, SCORES, 99))
    first.grow(20)
    second.grow(20)
    assert_array_equal(first.solve()[0], second.solve()[0])
