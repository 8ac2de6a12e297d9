"""Products and blocks from the tiles, against each kernel's definition in plain NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from kernel_cases import (
    CASES,
    STRING_KERNELS,
    Exponential,
    compute_reference_matrix,
    compute_squared_distance,
    make_index_groups,
    make_rows,
    make_strings,
)

from widemargin.gram import tiled
from widemargin.gram.base import RaggedIndices, round_up_to_padding
from widemargin.gram.factory import create_gram
from widemargin.gram.tiled import TiledGram
from widemargin.kernels import RBF, ChiSquared, Kernel, Laplacian, Linear, Polynomial, exp
from widemargin.runtime import costs
from widemargin.runtime.parallel import ThreadPool

LAYOUTS = {
    "dense": (False, np.asarray),
    "dense, given as sparse": (False, sp.csr_array),
    "sparse": (True, sp.csr_array),
    "sparse, given as dense": (True, np.asarray),
}
parametrize_layout = pytest.mark.parametrize(("wide", "to_format"), LAYOUTS.values(), ids=LAYOUTS)
parametrize_kernel = pytest.mark.parametrize(("kernel", "definition"), CASES.values(), ids=CASES)


def compute_matrix(gram, row_count, column_count, precision=np.float64):
    out = np.full((column_count, round_up_to_padding(row_count)), np.nan, precision)
    gram.compute_block(
        RaggedIndices.from_array(np.arange(row_count)),
        RaggedIndices.from_array(np.arange(column_count)),
        out,
        ThreadPool(),
    )
    return out[:, :row_count].T


@parametrize_kernel
@parametrize_layout
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_blocks_and_products_match_the_definition(kernel, definition, wide, to_format, precision):
    rng = np.random.default_rng(1)
    X = make_rows(150, wide)
    order = rng.permutation(150)
    gram = create_gram(to_format(X), kernel, order)
    K = compute_reference_matrix(definition, X[order], X[order])
    assert isinstance(gram, TiledGram)
    left, right = (
        make_index_groups([131, 0, 1, 17, 5], 150, rng),
        make_index_groups([97, 3, 49, 0, 7], 150, rng),
    )
    weights = rng.normal(size=(2, len(right.indices)))
    out = np.zeros((len(right.indices), round_up_to_padding(131)), precision)
    gram.compute_block(left, right, out, ThreadPool())
    sums = gram.multiply(left, right, weights, precision, ThreadPool())
    atol = 1e-11 if precision is np.float64 else 3e-3 if kernel is CASES["custom root"][0] else 1e-5
    atol *= abs(K).max()
    for row_slice, column_slice in zip(left.iter_slices(), right.iter_slices(), strict=True):
        block = K[np.ix_(left.indices[row_slice], right.indices[column_slice])].T
        np.testing.assert_allclose(out[column_slice, : block.shape[1]], block, 0, atol)
        np.testing.assert_allclose(
            sums[:, row_slice], weights[:, column_slice] @ block, 0, 10 * atol
        )
    assert np.isfinite(out).all()
    np.testing.assert_allclose(gram.compute_diagonal(), K.diagonal(), 1e-13, 1e-15)


@pytest.mark.parametrize("name", ["rbf", "polynomial", "columns"])
@parametrize_layout
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_symmetric_block_and_product_match_the_definition(name, wide, to_format, precision):
    rng = np.random.default_rng(2)
    X = make_rows(150, wide)
    kernel, definition = CASES[name]
    gram = create_gram(to_format(X), kernel)
    K = compute_reference_matrix(definition, X, X)
    indices = make_index_groups([301, 0, 1, 128, 65], 150, rng)
    atol = np.finfo(precision).eps * abs(K).max()
    weights = rng.normal(size=(1, len(indices.indices)))
    out = np.zeros((len(indices.indices), round_up_to_padding(301)), precision)
    gram.compute_block(indices, indices, out, ThreadPool())
    sums = gram.multiply(indices, indices, weights, precision, ThreadPool())
    for row_slice in indices.iter_slices():
        block = K[np.ix_(indices.indices[row_slice], indices.indices[row_slice])]
        np.testing.assert_allclose(out[row_slice, : len(block)], block, 0, 1e3 * atol)
        np.testing.assert_allclose(sums[:, row_slice], weights[:, row_slice] @ block, 0, 1e4 * atol)
    with ThreadPool(3) as thread_pool:
        assert (gram.multiply(indices, indices, weights, precision, thread_pool) == sums).all()


@parametrize_kernel
@parametrize_layout
@pytest.mark.parametrize("scale", [0.1, 1, 3])
def test_roundoff_bounds_the_error(kernel, definition, wide, to_format, scale):
    X = make_rows(70, wide) * scale
    X[3] *= 4
    gram = create_gram(to_format(X), kernel)
    K = compute_reference_matrix(definition, X.astype(np.longdouble), X)
    for precision in [np.float64, np.float32] if gram.supports_float32 else [np.float64]:
        error = abs(compute_matrix(gram, 70, 70, precision) - K).max(axis=1)
        assert (error <= gram.estimate_roundoff(precision)).all()


@pytest.mark.parametrize("name", CASES)
def test_well_scaled_data_supports_float32(name):
    assert create_gram(make_rows(100), CASES[name][0]).supports_float32


@pytest.mark.parametrize(
    "kernel", [Linear(), Linear() + 0, Laplacian(1e-25), RBF(1e-50) + 0], ids=str
)
def test_values_outside_float32_range_are_accurate(kernel):
    gram = create_gram(make_rows(20) * 1e25, kernel)
    if gram.supports_float32:
        np.testing.assert_allclose(
            compute_matrix(gram, 20, 20, np.float32), kernel(make_rows(20) * 1e25), 1e-4
        )
    np.testing.assert_allclose(compute_matrix(gram, 20, 20), kernel(make_rows(20) * 1e25), 1e-12)


@parametrize_kernel
@parametrize_layout
def test_new_rows_may_be_dense_or_sparse(kernel, definition, wide, to_format):
    X, Z = make_rows(4, wide), make_rows(33, wide, seed=1)  # Z uses columns that are empty in X
    gram = create_gram(to_format(X), kernel)
    for new in (Z, sp.csr_array(Z)):
        np.testing.assert_allclose(
            compute_matrix(gram.with_rows(new), 33, 4),
            compute_reference_matrix(definition, Z, X),
            1e-11,
            1e-12,
        )
        np.testing.assert_allclose(
            compute_matrix(gram.with_columns(new), 4, 33),
            compute_reference_matrix(definition, X, Z),
            1e-11,
            1e-12,
        )
        np.testing.assert_allclose(gram.with_rows(new).compute_diagonal(), definition(Z, Z), 1e-12)


@pytest.mark.parametrize("name", ["rbf", "columns", "product"])
@pytest.mark.parametrize("feature_count", [4, 8, 15, 16, 17, 37])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_dense_rows_of_any_length_are_transposed(name, feature_count, precision):
    kernel, definition = CASES[name]
    X = np.random.default_rng(0).random((83, feature_count)) / 3
    K = compute_matrix(create_gram(X, kernel), 83, 83, precision)
    np.testing.assert_allclose(
        K, compute_reference_matrix(definition, X, X), 0, 100 * np.finfo(precision).eps
    )


@pytest.mark.parametrize("name", ["rbf", "product"])
@pytest.mark.parametrize("wide", [False, True])
def test_results_do_not_depend_on_thread_count(name, wide, monkeypatch):
    monkeypatch.setattr(costs, "MIN_SLICE_SECONDS", 1e-9)
    rng = np.random.default_rng(0)
    gram = create_gram(make_rows(400, wide), CASES[name][0])
    left, right = make_index_groups([300, 200], 400, rng), make_index_groups([60, 100], 400, rng)
    weights = rng.normal(size=(1, 160))
    results = []
    for count in (1, 2, 5):
        with ThreadPool(count) as thread_pool:
            out = np.zeros((160, round_up_to_padding(300)), np.float32)
            gram.compute_block(left, right, out, thread_pool)
            sums = gram.multiply(left, right, weights, np.float32, thread_pool)
            results.append(np.r_[out.ravel(), sums[0]])
    assert all(np.array_equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("wide", [False, True])
def test_gathered_columns_and_consecutive_chunks_give_the_same_sums(wide, monkeypatch):
    rng = np.random.default_rng(0)
    gram = create_gram(make_rows(400, wide), CASES["rbf"][0])
    left, right = (make_index_groups(s, 400, rng) for s in ([900, 1, 70], [100, 0, 200]))
    request = left, right, rng.normal(size=(2, 300)), np.float32, ThreadPool()
    expected = gram.multiply(*request)
    monkeypatch.setattr(tiled, "MIN_GATHER_ROWS", 0)
    monkeypatch.setattr(costs, "MAX_SLICE_SECONDS", 1e-5)
    np.testing.assert_array_equal(gram.multiply(*request), expected)


def make_far_rows(kind, wide):
    rng = np.random.default_rng(2)
    X = make_rows(120, wide)
    if kind == "outliers":
        X[10:14, 3] = 1e8 + rng.random(4)
    elif kind == "timestamps":  # in pairs a second or so apart, over years
        X[:, 2] = (1.6e9 + 1e8 * rng.random(60)).repeat(2) + rng.random(120)
    elif kind == "two clusters":
        X[::2, :3] += 3e7
    else:
        X[:, :3] = np.exp(6 * rng.normal(size=(60, 3))).repeat(2, axis=0) + rng.random((120, 3))
    return X


@parametrize_layout
@pytest.mark.parametrize("kind", ["outliers", "timestamps", "two clusters", "heavy tails"])
@pytest.mark.parametrize("name", ["rbf", "laplacian", "chi-squared", "custom", "shared metric"])
def test_distances_far_from_the_center_do_not_cancel(name, kind, wide, to_format):
    kernel, definition = CASES[name]
    X = make_far_rows(kind, wide)
    Z = X[::3] + 0.25 * (X[::3] != 0)
    gram = create_gram(to_format(X), kernel)
    K = compute_matrix(gram, 120, 120)
    np.testing.assert_allclose(K, compute_reference_matrix(definition, X, X), 0, 1e-9)
    np.testing.assert_allclose(K.diagonal(), definition(X, X), 0, 1e-9)
    np.testing.assert_allclose(
        compute_matrix(gram.with_rows(to_format(Z)), 40, 120),
        compute_reference_matrix(definition, Z, X),
        0,
        1e-9,
    )
    np.testing.assert_allclose(
        kernel(to_format(Z), to_format(X)), compute_reference_matrix(definition, Z, X), 0, 1e-9
    )
    if name == "rbf":
        assert gram.estimate_roundoff(np.float64).max() < 1e-8
        assert not gram.supports_float32


def test_square_root_of_tiny_distance_is_accurate():
    X = np.r_[make_rows(30), make_rows(30) + 1e-9]
    expected = np.exp(-np.sqrt(compute_reference_matrix(compute_squared_distance, X, X)))
    np.testing.assert_allclose(
        compute_matrix(create_gram(X, Exponential()), 60, 60), expected, 0, 1e-12
    )


@pytest.mark.parametrize("exponent", [-30.5, -0.1, 0.3, 2.5])
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_logarithm_is_accurate_over_the_exponent_range(exponent, precision):
    class Powers(Kernel):
        def evaluate(self, pair):
            return np.log(pair.dot) + (1 + 1 / (1 + pair.dot)) ** exponent

    X = np.geomspace(1e-15, 1e15, 61)[:, None] ** (1 if precision is np.float32 else 9)
    expected = np.log(X * X.T) + (1 + 1 / (1 + X * X.T)) ** exponent
    atol = 50 * np.finfo(precision).eps
    np.testing.assert_allclose(
        compute_matrix(create_gram(X, Powers()), 61, 61, precision), expected, atol, atol
    )


@pytest.mark.parametrize("to_format", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("kernel", "scale"),
    [
        (RBF(), 1e200),
        (Linear(), 1e200),
        (Polynomial(200), 100),
        (exp(Linear()), 100),
        (Linear() ** 99, 1e4),
    ],
    ids=str,
)
def test_overflow_raises_in_training_and_prediction(kernel, scale, to_format):
    X = make_rows(40, wide=True)
    with pytest.raises(ValueError, match=r"overflow float64.*Scale the columns"):
        compute_matrix(create_gram(to_format(X * scale), kernel), 40, 40)
    with pytest.raises(ValueError, match="overflow float64"):
        compute_matrix(
            create_gram(to_format(X), kernel).with_rows(to_format(X * min(scale, 1e100) ** 3)),
            40,
            40,
        )


@pytest.mark.parametrize(
    "name", ["rbf", "linear", "laplacian", "chi-squared", "tanimoto", "cosine"]
)
@pytest.mark.parametrize("feature_count", [2**31, 2**40])
def test_a_sparse_matrix_may_have_billions_of_columns(name, feature_count):
    kernel, definition = CASES[name]
    X = make_rows(6, wide=True)
    Z = make_rows(9, wide=True, seed=1)

    def spread_columns(dense):
        S = sp.csr_array(dense)
        columns = feature_count - 1 - (59 - S.indices.astype(np.int64)) * (feature_count // 60)
        return sp.csr_array((S.data, columns, S.indptr), (len(dense), feature_count))

    expected = compute_reference_matrix(definition, Z, X)
    gram = create_gram(spread_columns(X), kernel).with_rows(spread_columns(Z))
    np.testing.assert_allclose(compute_matrix(gram, 9, 6), expected, 1e-11, 1e-13)
    np.testing.assert_allclose(kernel(spread_columns(Z), spread_columns(X)), expected, 1e-11, 1e-13)


@parametrize_kernel
@parametrize_layout
def test_rows_may_all_be_zero(kernel, definition, wide, to_format):
    X = 0 * make_rows(5, wide)
    np.testing.assert_allclose(
        compute_matrix(create_gram(to_format(X), kernel), 5, 5),
        compute_reference_matrix(definition, X, X),
        1e-12,
        1e-15,
    )


@pytest.mark.parametrize("kernel", STRING_KERNELS, ids=str)
def test_string_kernels_use_tiles(kernel):
    X, Z = make_strings(70), make_strings(20, seed=1)
    gram = create_gram(X, kernel)
    assert isinstance(gram, TiledGram)
    np.testing.assert_allclose(compute_matrix(gram.with_rows(Z), 20, 70), kernel(Z, X), 1e-12)


def test_chi_squared_rejects_negative_entries_in_selected_columns():
    X = make_rows(10) - [0, 0, 0, 0, 1]
    gram = create_gram(X, ChiSquared().on([0, 1]))
    with pytest.raises(ValueError, match="Negative values"):
        create_gram(X, ChiSquared())
    with pytest.raises(ValueError, match="Negative values"):
        gram.with_rows(-X)


def test_subclass_of_standard_kernel_uses_overridden_formula():
    class Doubled(RBF):
        def evaluate(self, pair):
            return 2 * super().evaluate(pair)

    np.testing.assert_allclose(
        compute_matrix(create_gram(make_rows(9), Doubled()), 9, 9), 2 * RBF()(make_rows(9))
    )
