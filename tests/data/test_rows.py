import numpy as np
import pytest
import scipy.sparse as sp

from widemargin.data.rows import Entries, compute_variance, find_duplicates, hash_rows


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_groups_are_exactly_the_equal_rows(storage):
    data = np.random.default_rng(0).choice([-0.0, 0.0, 1.0, -1.0], (500, 4))
    groups = find_duplicates(storage(data[:, :3].copy()), data[:, 3].copy(), np.arange(500))
    assert (data[groups.unique_rows][groups.compute_inverse_indices(500)] == data).all()
    assert len(groups.unique_rows) == len(np.unique(data + 0.0, axis=0))


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_variance_is_that_of_the_repeated_rows(storage, offset):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(40, 5)) + offset
    weights = rng.integers(1, 4, 40)
    expected = X.repeat(weights, axis=0).var()
    assert compute_variance(storage(X * 1.0), np.arange(40), weights * 1.0) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_groups_are_sorted_by_class_and_ignore_the_order_of_rows(storage):
    rng = np.random.default_rng(0)
    data = rng.integers(5, size=(300, 3)) * 1.0

    def find_unique_rows(rows):
        X, y = storage(rows[:, :2].copy()), rows[:, 2].copy()
        return rows[find_duplicates(X, y, np.arange(300), by_class=True).unique_rows]

    actual = find_unique_rows(data)
    assert len(actual) == len(np.unique(data, axis=0))
    assert (np.diff(actual[:, 2]) >= 0).all()
    np.testing.assert_array_equal(actual, find_unique_rows(rng.permutation(data)))


def test_hash_depends_on_row_contents_and_not_on_index():
    X = np.array([[1.0, 2], [3, 4], [1, 2], [1, 2]])
    y = np.array([0.0, 0, 0, 1])
    rows = np.arange(4)
    hashes = hash_rows(Entries.from_matrix(X), y, rows)
    assert hashes[0] == hashes[2]
    assert len(set(hashes)) == 3
