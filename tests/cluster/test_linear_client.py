"""A linear fit on two workers reaches the optimum of an independent solver."""

import linear_oracle
import numpy as np
import pytest

from cluster.helpers import fit_both_ways, generate_weights
from widemargin import LinearSVC, LinearSVR
from widemargin.cluster import linear_client


@pytest.mark.parametrize("max_features", [1024, 0], ids=["cholesky", "conjugate gradients"])
@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        (LinearSVC(), 3),
        (LinearSVC(loss="hinge", C=10), 2),
        (LinearSVC(loss="hinge", intercept_scaling=2), 2),
        (LinearSVR(epsilon=0.2), 0),
        (LinearSVR(loss="squared_epsilon_insensitive", fit_intercept=False), 0),
    ],
    ids=str,
)
def test_linear_fits_reach_clarabels_optimum(model, class_count, max_features, monkeypatch):
    monkeypatch.setattr(linear_client, "MAX_CHOLESKY_FEATURES", max_features)
    X, y = linear_oracle.make_linear_data(900, 6, class_count)
    X = X + 50 * np.eye(6)[0]
    weights = generate_weights(900) + 0.5
    actual, expected = fit_both_ways(model, X, y, weights)
    best = linear_oracle.solve_reference(expected, X, y, weights)
    assert linear_oracle.compute_objective(actual, X, y, weights) == pytest.approx(
        best, rel=model.tol
    )
    assert actual.duality_gap_ <= model.tol
    assert vars(actual).keys() == vars(expected).keys()
