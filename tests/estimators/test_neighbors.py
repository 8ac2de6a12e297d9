import numpy as np
import pytest
import scipy.sparse as sp
from kernel_cases import (
    CASES,
    NOT_MERCER,
    compute_reference_matrix,
    compute_squared_distance,
    make_rows,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from widemargin import KernelNeighborsClassifier
from widemargin.kernels import RBF, Laplacian, Linear, Spectrum

RNG = np.random.default_rng(0)
X = RNG.random((900, 4))
Z = RNG.random((140, 4))
y = RNG.integers(3, size=900)


@parametrize_with_checks([KernelNeighborsClassifier()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_labels_of_any_type_are_scored():
    labels = np.array(["a", 1, 2.5], object)[y]
    score = KernelNeighborsClassifier(1).fit(X, labels).score(Z, labels[:140])
    assert score == KNeighborsClassifier(1).fit(X, y).score(Z, y[:140])


@pytest.mark.parametrize("name", sorted(CASES.keys() - NOT_MERCER))
@pytest.mark.parametrize("wide", [False, True])
def test_distances_match_the_kernel_definition(name, wide):
    kernel, k = CASES[name]
    A = make_rows(60, wide)
    B = make_rows(20, wide, seed=1)
    expected = k(B, B)[:, None] + k(A, A) - 2 * compute_reference_matrix(k, B, A)
    model = KernelNeighborsClassifier(4, kernel).fit(sp.csr_array(A) if wide else A, y[:60])
    distances, indices = model.kneighbors(B)
    np.testing.assert_allclose(distances**2, np.sort(expected)[:, :4], 1e-9, 1e-11)
    np.testing.assert_allclose(distances**2, np.take_along_axis(expected, indices, 1), 1e-9, 1e-11)


@pytest.mark.parametrize(
    "kernel",
    [RBF(1e-20), RBF(1), RBF(1e7), 3 * RBF(1e7) + 1, RBF(1e7) + RBF(1e8), RBF(1e7) * RBF(5) ** 2],
    ids=str,
)
def test_gaussian_neighbours_rank_as_euclidean_ones_at_any_gamma(kernel):
    indices = KernelNeighborsClassifier(7, kernel).fit(X, y).kneighbors(Z, return_distance=False)
    np.testing.assert_array_equal(
        indices, compute_reference_matrix(compute_squared_distance, Z, X).argsort()[:, :7]
    )


def test_direct_distance_saturates_at_large_gamma():
    assert (RBF(1e7).distance(Z, X) == np.sqrt(2)).all()


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_linear_kernel_matches_sklearn_on_offset_data(weights, n_jobs):
    A, B = X + 1e8, np.r_[Z, X[:3]] + 1e8
    reference_model = KNeighborsClassifier(6, weights=weights, algorithm="kd_tree").fit(A, y)
    model = KernelNeighborsClassifier(6, Linear(), weights=weights, n_jobs=n_jobs).fit(A, y)
    np.testing.assert_allclose(model.predict_proba(B), reference_model.predict_proba(B), 0, 1e-9)
    np.testing.assert_array_equal(model.predict(B), reference_model.predict(B))
    np.testing.assert_array_equal(model.kneighbors()[1], reference_model.kneighbors()[1])


def test_kernel_function_matches_kernel_object():
    models = [
        KernelNeighborsClassifier(3, k).fit(X, y) for k in (Laplacian(), Laplacian().__call__)
    ]
    np.testing.assert_allclose(*(model.kneighbors(Z) for model in models), 1e-9)


def test_string_kernel_finds_the_nearest_string():
    model = KernelNeighborsClassifier(1, Spectrum(2)).fit(["abab", "cdcd"], ["first", "second"])
    assert model.predict(["bab", "dcd"]).tolist() == ["first", "second"]
    np.testing.assert_allclose(model.kneighbors(["bab"], 2)[0] ** 2, [[1, 7]])


def test_ties_are_ordered_by_index_and_exclude_the_query():
    model = KernelNeighborsClassifier(2).fit(np.ones((5, 2)), y[:5])
    assert model.kneighbors()[1].tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]


def test_n_neighbors_above_sample_count_is_rejected():
    with pytest.raises(ValueError, match="from 1 to 3"):
        KernelNeighborsClassifier(4).fit(X[:3], y[:3]).predict(Z)
