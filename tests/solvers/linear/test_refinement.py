from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from linear_oracle import make_linear_data

from widemargin import SVC, SVR, NuSVC
from widemargin.runtime.arrays import to_dense

convert_to_fractions = np.vectorize(Fraction, otypes=[object])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("estimator_class", [SVC, SVR])
def test_dual_coefficients_reproduce_scores_on_unscaled_columns(estimator_class, storage, seed):
    X, y = make_linear_data(600, 3, 2 * (estimator_class is SVC), seed=seed)
    X = X * [1, 300, 8e4] + [0, 2e3, 2e6]
    model = estimator_class(kernel="linear").fit(storage(X), y)
    coef, vectors = map(to_dense, (model.dual_coef_, model.support_vectors_))
    exact_w = (convert_to_fractions(coef) @ convert_to_fractions(vectors)).astype(float)
    np.testing.assert_allclose(X @ exact_w.T, X @ to_dense(model.coef_).T, 0, model.tol)


@pytest.mark.parametrize("unit", [1e-9, 1e3, 1e6, 1e9, 1e12])
def test_linear_nu_svc_is_invariant_to_the_unit_of_x(unit):
    X, y = make_linear_data(300, 4)
    expected = NuSVC(kernel="linear", tol=1e-6).fit(X, y).decision_function(X)
    actual = NuSVC(kernel="linear").fit(unit * X, y).decision_function(unit * X)
    np.testing.assert_allclose(actual, expected, 0, 0.01)
