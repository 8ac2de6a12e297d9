"""The algebra, the parameters, and user-defined formulas."""

import math

import numpy as np
import pytest
from kernel_cases import make_rows
from sklearn.model_selection import GridSearchCV

from widemargin import SVC
from widemargin.kernels import RBF, Kernel, Laplacian, Linear, Polynomial, Spectrum, exp

K = RBF()
X = make_rows(60)


def test_operators_match_hand_computed_values():
    x, z, k1, k2 = [[1, 2]], [[3, -1]], Linear(), Polynomial(2, coef0=1)  # k1 = 1 and k2 = 4
    assert (3 * k2)(x, z) == (np.float64(3) * k2)(x, z) == 12
    assert (2 * k1 + 0.5 * k2)(x, z) == sum([k1, k1, k2 / 2])(x, z) == 4
    assert (k2 * k2)(x, z) == (k2**2)(x, z) == 16
    assert exp(k2)(x, z) == pytest.approx(math.e**4)
    assert k1.on([1])(x, z) == k1.on([False, True])(x, z) == k1.on([0]).on([1])(x, z) == -2
    assert k1.distance(x, z) == pytest.approx(13**0.5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: -2 * K,
        lambda: -K,
        lambda: K - K,
        lambda: 1 - K,
        lambda: K + -1,
        lambda: K / K,
        lambda: 1 / K,
        lambda: K**0.5,
        lambda: K**-1,
        lambda: (2 * K).set_params(factor=-1)(X),
    ],
)
def test_operations_that_break_mercers_condition_raise(build):
    with pytest.raises(ValueError, match="Mercer's condition"):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RBF(-1), "'gamma' parameter of RBF"),
        (lambda: RBF("scale"), "'gamma' parameter of RBF must be a finite number"),
        (lambda: RBF(1, sigma=1), "None when sigma is given"),
        (lambda: RBF(sigma=0), "'sigma'"),
        (lambda: Laplacian(np.nan), "'gamma'"),
        (lambda: Polynomial(2.5), "'degree'"),
        (lambda: K.on([7]), r"columns \[7\], but X has 5"),
        (lambda: K.on([True, False]), "2 columns, but X has 5"),
        (lambda: K.on(["age"]), "get_indexer"),
        (lambda: K.on([]), "one or more"),
        (lambda: K + Spectrum(), "cannot be combined"),
        (lambda: Spectrum().on([0]), "no columns"),
        (lambda: Spectrum(), "one column"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(build, message):
    with pytest.raises(ValueError, match=message):
        SVC(kernel=build()).fit(X, X[:, 0] > 0.5)


def test_a_grid_search_reaches_nested_parameters():
    grid = {"kernel__k1__kernel__gamma": [1e-9, 10], "kernel__k2__factor": [1e-9]}
    search = GridSearchCV(SVC(kernel=RBF().on([0]) + 2 * Linear()), grid, cv=2)
    assert search.fit(X, X[:, 0] > 0.4).best_estimator_.kernel_.k1.kernel.gamma == 10


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (np.sin, "np.sin"),
        (math.exp, "the math module"),
        (lambda d: d if d else 0, "a condition"),
        (lambda d: d * np.ones(3), "ndarray"),
    ],
)
def test_unsupported_operation_error_lists_supported_ones(formula, message):
    class CustomKernel(Kernel):
        def evaluate(self, pair):
            return formula(pair.dot)

    with pytest.raises(TypeError, match=rf"{message}.*np\.exp"):
        CustomKernel()(X)
