"""What every kernel must do."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from kernel_cases import (
    CASES,
    NOT_MERCER,
    STRING_KERNELS,
    compute_reference_matrix,
    make_rows,
    make_strings,
)
from sklearn import svm
from sklearn.base import clone

from widemargin import SVC, SVR, kernels
from widemargin.kernels import Kernel, check_mercer

X, Z = make_rows(80), make_rows(20, seed=1)
ALL_CASES = {name: (kernel, X, Z) for name, (kernel, _) in CASES.items()}
ALL_CASES |= {
    f"strings {k}": (s, make_strings(80), make_strings(20, 1)) for k, s in enumerate(STRING_KERNELS)
}
every_mercer_kernel = pytest.mark.parametrize("name", sorted(ALL_CASES.keys() - NOT_MERCER))


def test_the_cases_cover_every_public_kernel():
    used = {type(v) for k, *_ in ALL_CASES.values() for v in [k, *k.get_params().values()]}
    public = [getattr(kernels, name) for name in kernels.__all__]
    assert {k for k in public if isinstance(k, type) and issubclass(k, Kernel)} - used == {Kernel}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("to_format", [np.asarray, np.ndarray.tolist, sp.csr_matrix, sp.coo_array])
def test_values_match_the_definition(name, to_format):
    kernel, k = CASES[name]
    np.testing.assert_allclose(
        kernel(to_format(Z), to_format(X)), compute_reference_matrix(k, Z, X), 1e-11, 1e-14
    )
    np.testing.assert_allclose(
        kernel(to_format(Z), X), compute_reference_matrix(k, Z, X), 1e-11, 1e-14
    )
    np.testing.assert_allclose(kernel.diagonal(to_format(Z)), k(Z, Z), 1e-12)


@every_mercer_kernel
def test_mercers_condition_holds(name):
    kernel, train, _ = ALL_CASES[name]
    assert check_mercer(kernel, train).holds


@pytest.mark.parametrize("name", ALL_CASES)
def test_copies_are_the_same_kernel(name):
    kernel, train, test = ALL_CASES[name]
    for copy in (clone(kernel), pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_array_equal(copy(test, train), kernel(test, train))


@every_mercer_kernel
def test_an_svm_reaches_the_optimum_of_the_precomputed_matrix(name):
    kernel, train, test = ALL_CASES[name]
    y = np.sin(5 * X[:, 0]) + X[:, 2] - 0.7
    K, K_new = kernel(train), kernel(test, train)
    for estimator_class, reference_class, targets in [(SVR, svm.SVR, y), (SVC, svm.SVC, y > 0)]:
        model = pickle.loads(
            pickle.dumps(estimator_class(kernel=kernel, tol=1e-8).fit(train, targets))
        )
        reference_model = reference_class(kernel="precomputed", tol=1e-8).fit(K, targets)
        method = "predict" if estimator_class is SVR else "decision_function"
        expected = getattr(reference_model, method)(K_new)
        np.testing.assert_allclose(getattr(model, method)(test), expected, 0, 1e-3)
        np.testing.assert_allclose(getattr(model, method)(test[:1]), expected[:1], 0, 1e-3)
