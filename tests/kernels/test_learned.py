import numpy as np
import pytest
from scipy.spatial.distance import cdist

from widemargin.kernels import LearnedKernel

PARAMETERS = {
    "knots": [[-1, 0, 2], [0, 1, 1], [0, 1, 2]],
    "increments": [[0.5, 2], [1, 0], [0, 0]],
    "projection": [[1, 0], [0.5, 2], [0, -1]],
}


def test_values_match_the_formula():
    X = np.random.default_rng(0).normal(0, 2, (20, 3))
    warped = np.c_[np.interp(X[:, 0], [-1, 0, 2], [0, 0.5, 2.5]), X[:, 1].clip(0, 1)]
    projected = X @ PARAMETERS["projection"]
    expected = 3 * np.exp(-cdist(warped, warped, "cityblock"))
    expected += 2 / (1 + cdist(projected, projected, "sqeuclidean"))
    kernel = LearnedKernel(**PARAMETERS, laplacian_weight=3, cauchy_weight=2)
    np.testing.assert_allclose(kernel(X), expected)
    expected += 0.5 * np.exp(-9 * cdist(warped, warped, "cityblock"))
    np.testing.assert_allclose(kernel.set_params(nugget_weight=0.5, nugget_gamma=9)(X), expected)
    with pytest.raises(ValueError, match="X has 2 features, but the kernel has 3"):
        kernel(X[:, :2])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("knots", [[2, 1, 0]] * 3),
        ("increments", [[1, 1]] * 3),
        ("increments", [[1]] * 3),
        ("projection", [[1.0]]),
        ("projection", [[np.nan]] * 3),
    ],
)
def test_inconsistent_parameters_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        LearnedKernel(**PARAMETERS | {name: value}).expression()
