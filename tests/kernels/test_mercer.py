import numpy as np
import pytest
from scipy.spatial.distance import cdist

from widemargin.kernels import Linear, Sigmoid, check_mercer


@pytest.mark.parametrize(
    "function", [lambda A, B: cdist(A, B, "sqeuclidean"), lambda x, z: ((x - z) ** 2).sum()]
)
def test_squared_distance_fails_with_a_witness(function):
    result = check_mercer(function, [[0], [2]])  # K = [[0, 4], [4, 0]]
    assert not result.holds
    assert result.smallest_eigenvalue == pytest.approx(-4)
    assert result.witness @ [[0, 4], [4, 0]] @ result.witness == pytest.approx(-4)
    assert "fails" in str(result)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_function_of_two_rows_is_not_taken_for_one_of_sets(size):
    X = np.random.default_rng(0).normal(size=(size, size))
    result = check_mercer(lambda x, z: (x @ z) ** 2, X)
    assert result.smallest_eigenvalue == pytest.approx(np.linalg.eigvalsh((X @ X.T) ** 2)[0])


def test_the_sigmoid_can_fail():
    assert not check_mercer(Sigmoid(), [[1], [5]])


def test_singular_matrix_passes_despite_rounding():
    result = check_mercer(Linear(), 1e6 * np.random.default_rng(0).random((300, 2)))
    assert result.holds
    assert result.witness is None


def test_asymmetry_fails_with_its_pair():
    result = check_mercer(lambda x, z: 5 * (x == z) + (x < z), ["a", "b"])
    assert (result.holds, result.asymmetric_pair) == (False, (0, 1))


def test_too_many_rows_raise():
    with pytest.raises(ValueError, match="Pass a sample"):
        check_mercer(Linear(), np.ones((10_001, 1)))
