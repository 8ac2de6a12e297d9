import numpy as np
import pytest
from kernel_cases import make_rows

from widemargin.kernels import RBF, Polynomial


def test_the_feature_map_of_the_squared_dot_product():
    np.testing.assert_allclose(Polynomial(2).feature_map([[2, 3]]), [[4, 6 * 2**0.5, 9]])


@pytest.mark.parametrize("degree", [0, 1, 2, 4])
@pytest.mark.parametrize("coef0", [0, 1.5])
def test_the_feature_map_gives_the_kernel(degree, coef0):
    X = make_rows(12) - 0.3
    features = Polynomial(degree, 0.7, coef0).feature_map(X)
    np.testing.assert_allclose(features @ features.T, (0.7 * X @ X.T + coef0) ** degree, 0, 1e-12)


def test_complex_or_oversized_feature_map_raises():
    with pytest.raises(ValueError, match="real feature map"):
        Polynomial(2, coef0=-1).feature_map(make_rows(3))
    with pytest.raises(ValueError, match="too large"):
        Polynomial(9).feature_map(make_rows(3, wide=True))


def test_the_gaussian_at_one_bandwidth():
    assert RBF(sigma=5)([[0, 0]], [[3, 4]]) == pytest.approx(np.exp(-0.5))
