"""The fused tile kernels against each kernel's definition in NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from kernel_cases import CASES

from widemargin.gpu import DeviceRows
from widemargin.gpu import gram as gram_module
from widemargin.gram.base import RaggedIndices
from widemargin.kernels import RBF, Laplacian, Linear, Polynomial
from widemargin.runtime.arrays import compute_offsets
from widemargin.runtime.parallel import ThreadPool


def create_gram(X, kernel, torch_device):
    return DeviceRows(X, torch_device, 2**30).create_gram(kernel.expression())


def draw_indices(sizes, row_count, rng):
    return RaggedIndices(rng.integers(row_count, size=sum(sizes)), compute_offsets(np.array(sizes)))


def compute_full_matrix(gram, row_count, column_count, precision):
    rows, columns = (RaggedIndices.from_array(np.arange(n)) for n in (row_count, column_count))
    out = np.full((column_count, row_count + 3), np.nan, precision)
    gram.compute_block(rows, columns, out, ThreadPool())
    assert not out[:, row_count:].any()
    return out[:, :row_count].T


@pytest.mark.parametrize("name", CASES)
def test_values_match_the_definition_within_the_error_bound(name, torch_device):
    kernel, definition = CASES[name]
    rng = np.random.default_rng(0)
    X = rng.random((70, 5)) * (rng.random((70, 5)) < 0.8)
    X[3], X[-1] = 0, X[0]
    gram = create_gram(X, kernel, torch_device)
    expected = definition(X[:, None], X[None])
    assert compute_full_matrix(gram, 70, 70, np.float64) == pytest.approx(expected, abs=1e-11)
    assert gram.compute_diagonal() == pytest.approx(expected.diagonal(), abs=1e-11)
    if gram.supports_float32:
        errors = abs(compute_full_matrix(gram, 70, 70, np.float32) - expected)
        assert (errors.max(axis=1) <= gram.estimate_roundoff(np.float32)).all()
        assert errors.max() < 1e-5 * abs(expected).max()


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("output_count", [1, 3, 20])
@pytest.mark.parametrize("max_launch_terms", [1e12, 1])
def test_ragged_products(precision, output_count, max_launch_terms, torch_device, monkeypatch):
    monkeypatch.setattr(gram_module, "MAX_LAUNCH_TERMS", max_launch_terms)
    rng = np.random.default_rng(0)
    X, Z = rng.normal(size=(50, 40)), rng.normal(size=(80, 40))
    rows, columns = draw_indices([300, 0, 7, 5], 50, rng), draw_indices([9, 4, 600, 0], 80, rng)
    weights = rng.normal(size=(output_count, len(columns.indices)))
    K = RBF(0.02)(X, Z)
    expected = [
        weights[:, column_slice] @ K[rows.indices[row_slice]][:, columns.indices[column_slice]].T
        for row_slice, column_slice in zip(rows.iter_slices(), columns.iter_slices(), strict=True)
    ]
    gram = create_gram(Z, RBF(0.02), torch_device).with_rows(X)
    actual = gram.multiply(rows, columns, weights, precision, ThreadPool())
    assert actual == pytest.approx(np.hstack(expected), abs=200 * float(np.finfo(precision).eps))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_float16_parts_cover_the_range_of_raw_columns(scale, torch_device):
    rng = np.random.default_rng(0)
    X = scale * rng.normal(size=(60, 3)) * [1, 1e-3, 1] * 10.0 ** rng.integers(-5, 1, (60, 1))
    gram = create_gram(X, Linear(), torch_device)
    norms = np.linalg.norm(X, axis=1)
    errors = compute_full_matrix(gram, 60, 60, np.float32) - X @ X.T
    assert gram.supports_float32
    assert abs(errors / np.outer(norms, norms)).max() < 2e-6


@pytest.mark.parametrize("kernel", [RBF(0.5), Laplacian(0.5)], ids=repr)
def test_distant_clusters_keep_their_digits(kernel, torch_device):
    X = np.round(np.random.default_rng(0).normal(size=(60, 3)) * 256) / 256
    X[::3] += 2.0**30
    gram = create_gram(X, kernel, torch_device)
    assert not gram.supports_float32
    assert compute_full_matrix(gram, 60, 60, np.float64) == pytest.approx(kernel(X), abs=1e-13)


def test_sparse_rows_are_made_dense(torch_device):
    X = sp.random_array((40, 70), density=0.1, format="csr", rng=0)
    gram = create_gram(X, RBF(0.3), torch_device)
    assert compute_full_matrix(gram, 40, 40, np.float64) == pytest.approx(RBF(0.3)(X), abs=1e-13)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_is_an_error(torch_device):
    gram = create_gram(np.full((20, 2), 1e30), Polynomial(9), torch_device)
    with pytest.raises(ValueError, match="overflow"):
        compute_full_matrix(gram, 20, 20, np.float64)
