"""Labels from a few candidates' pairs equal the votes of all the float64 scores."""

from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse as sp
from samples import make_classification_data

from widemargin import SVC
from widemargin.gram import tournament
from widemargin.kernels import RBF, Polynomial


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize(
    ("kernel", "feature_count", "gap", "storage"),
    [
        ("rbf", 4, 1.5, np.asarray),
        ("rbf", 2, 0.3, np.asarray),  # many rows have no class that wins all its pairs
        ("sigmoid", 10, 1.0, np.asarray),
        ("rbf", 140, 0.3, sp.csr_array),
        (RBF(0.3) + Polynomial(2, 0.1, 1), 4, 1.5, np.asarray),
    ],
)
def test_labels_match_the_votes(kernel, feature_count, gap, storage, n_jobs, monkeypatch):
    winners = []
    find_winners = tournament.Tournament.find_winners

    def record_winners(*arguments):
        winners.append(result := find_winners(*arguments))
        return result

    monkeypatch.setattr(tournament.Tournament, "find_winners", record_winners)
    monkeypatch.setattr(tournament, "MAX_COLUMN_FRACTION", 1)
    X, y = make_classification_data(3000, feature_count, class_count=7, separation=gap)
    model = SVC(kernel=kernel, n_jobs=n_jobs).fit(storage(X[:700]), y[:700])
    labels = model.predict(storage(X))
    np.testing.assert_array_equal(labels, model.decision_function(X).argmax(axis=1))
    assert (np.concatenate(winners) >= 0).mean() > 0.7


def test_labels_near_a_boundary_match_the_float64_scores(monkeypatch):
    monkeypatch.setattr(tournament, "MAX_COLUMN_FRACTION", 1)
    X, y = make_classification_data(900, class_count=5, separation=1.5)
    model = SVC().fit(X, y)
    low, high = X[model.predict(X).argmin()], X[model.predict(X).argmax()]
    for _ in range(28):  # bisection, until the scores differ by less than the float32 error
        middle = (low + high) / 2
        low, high = (low, middle) if model.predict([middle])[0] else (middle, high)
    Z = low + np.linspace(-20, 20, 4000)[:, None] * (high - low)
    np.testing.assert_array_equal(model.predict(Z), model.decision_function(Z).argmax(axis=1))


def test_few_rows_skip_the_tournament(monkeypatch):
    monkeypatch.setattr(tournament.Tournament, "find_winners", find_winners := Mock())
    X, y = make_classification_data(2000, class_count=30)
    SVC().fit(X, y).predict(X)
    find_winners.assert_not_called()
