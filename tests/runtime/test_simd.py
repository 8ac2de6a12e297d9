import numpy as np
import pytest
from numba import njit

from widemargin.runtime.simd import REGISTER_BYTES, exp2, load, store


@njit
def compute_exp2(x):
    out = np.empty_like(x)
    for index in range(0, len(x), REGISTER_BYTES // x.itemsize):
        store(out, index, exp2(load(x, index)))
    return out


@pytest.mark.parametrize(("precision", "max_exponent"), [(np.float32, 63), (np.float64, 511)])
def test_exp2_is_within_six_ulps_and_exact_on_integers(precision, max_exponent):
    x = np.outer([1, max_exponent], np.linspace(-1, 1, 2**16)).ravel().astype(precision)
    np.testing.assert_array_max_ulp(compute_exp2(x), np.exp2(x.astype(float)).astype(precision), 6)
    integers = np.arange(-32, 32, dtype=precision)
    np.testing.assert_array_equal(compute_exp2(integers), 2.0**integers)
