from collections import Counter

import numpy as np
import pandas as pd
import pytest
from kernel_cases import make_strings

from widemargin.kernels import Spectrum, Tanimoto


@pytest.mark.parametrize("length", [1, 2, 5, 50])
def test_the_spectrum_counts_shared_substrings(length):
    words = [*make_strings(40), "\0\0\0", "\0"]
    counts = [Counter(w[k : k + length] for k in range(len(w) - length + 1)) for w in words]
    K = np.array(
        [[sum(a[substring] * b[substring] for substring in a) for b in counts] for a in counts]
    )
    np.testing.assert_array_equal(Spectrum(length)(words), K)
    np.testing.assert_array_equal(Spectrum(length)(pd.DataFrame({"text": words})), K)
    norms = np.sqrt(np.maximum(K.diagonal(), 1))
    np.testing.assert_allclose(Spectrum(length, True)(words), K / norms / norms[:, None])


@pytest.mark.parametrize(
    ("X", "message"), [("ACGT", "single string"), (["a", None], "row 1 is None")]
)
def test_spectrum_rejects_input_that_is_not_a_list_of_strings(X, message):
    with pytest.raises(ValueError, match=message):
        Spectrum()(X)


def test_tanimoto_on_bits_is_intersection_over_union():
    assert Tanimoto()([[True, True, True, False]], [[0, 1, 1, 1]]) == pytest.approx(2 / 4)
