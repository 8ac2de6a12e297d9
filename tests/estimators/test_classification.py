"""Tests that `predict`, which uses float32 where it can, agrees with the float64 scores."""

import numpy as np
import pytest
import scipy.sparse as sp

from widemargin import SVC
from widemargin.kernels import RBF, Laplacian, Polynomial


def make_blobs(class_count, row_count=1200):
    rng = np.random.default_rng(class_count)
    y = np.arange(row_count) % class_count
    return rng.normal(size=(class_count, 6))[y] + rng.normal(size=(row_count, 6)), y


def select_by_float64_scores(model, X):
    scores = model.decision_function(X)
    return (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)


def bisect_to_boundary(model, X):
    """Return pairs of rows on opposite sides of the boundary, closer than float32 resolves."""
    first, second = X[:-1].copy(), X[1:].copy()
    first_labels = select_by_float64_scores(model, first)
    for _ in range(30):
        middle = (first + second) / 2
        has_first_label = select_by_float64_scores(model, middle) == first_labels
        first[has_first_label] = middle[has_first_label]
        second[~has_first_label] = middle[~has_first_label]
    return np.vstack([first, second])


@pytest.mark.parametrize("kernel", ["rbf", "poly", RBF(0.2) + Laplacian(0.1)])
@pytest.mark.parametrize(("class_count", "multi_class"), [(2, "ovo"), (4, "ovo"), (4, "ovr")])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_predict_matches_float64_scores_near_the_boundary(
    kernel, class_count, multi_class, storage
):
    X, y = make_blobs(class_count)
    model = SVC(kernel=kernel, C=0.1, multi_class=multi_class).fit(X, y)
    rows = storage(np.vstack([bisect_to_boundary(model, X[:200]), *[X] * 8]))
    np.testing.assert_array_equal(model.predict(rows), select_by_float64_scores(model, rows))


@pytest.mark.parametrize("kernel", ["rbf", "poly", Polynomial(3, 0.1) + RBF(0.1)])
def test_predict_matches_float64_scores_beyond_float32_range(kernel):
    X, y = make_blobs(3)
    model = SVC(kernel=kernel, C=0.1).fit(X, y)
    rows = np.vstack([X] * 8)
    rows[::3000] *= 1e40
    np.testing.assert_array_equal(model.predict(rows), select_by_float64_scores(model, rows))


def test_float32_scores_decide_all_but_a_few_rows(monkeypatch):
    X, y = make_blobs(2)
    model = SVC(C=0.1).fit(X, y)
    float64_row_counts = []

    def select_classes(scores, pairwise):
        float64_row_counts.append(scores.shape[1])
        return (scores[0] > 0).astype(int)

    monkeypatch.setattr(model, "_predict_class_indices", select_classes)
    rows = np.vstack([X] * 8)
    np.testing.assert_array_equal(model.predict(rows), select_by_float64_scores(model, rows))
    assert sum(float64_row_counts) < len(rows) / 100
