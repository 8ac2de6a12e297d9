"""Extrapolation keeps the point feasible and its gradient exact, and saves SMO steps."""

import numpy as np
import pytest
from primal_oracle import compute_kkt_violation
from samples import make_regression_data

from widemargin import SVR, NuSVR
from widemargin.solvers.smo.local_state import LocalState
from widemargin.solvers.smo.momentum import Momentum
from widemargin.solvers.smo.working_set import Variables


@pytest.mark.parametrize("seed", range(5))
def test_extrapolated_point_is_feasible_and_has_its_gradient(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(60, 80))
    K = features @ features.T
    beta = rng.uniform(-1, 1, 60)
    change = rng.normal(size=60)
    change -= change.mean()
    linear_term = K @ (beta + 10 * change)
    previous_beta = beta - change
    momentum = Momentum(previous_beta, linear_term - K @ previous_beta, np.array([20]))
    bounds = np.ones(60)
    variables = Variables(np.array([0, 60]), -bounds, bounds, beta, linear_term - K @ beta, 0.1)
    initial_beta = beta.copy()

    deviations = momentum.extrapolate(variables, np.zeros(1), np.ones(1, bool))

    assert momentum.epoch_counts == [21]
    assert abs(beta).max() == 1
    assert (beta * initial_beta >= 0).all()
    assert beta.sum() == pytest.approx(initial_beta.sum(), abs=1e-13)
    gradient = variables.negative_gradient - K @ deviations
    np.testing.assert_allclose(gradient, linear_term - K @ beta, atol=1e-9)


@pytest.mark.parametrize("estimator_class", [SVR, NuSVR])
def test_momentum_saves_steps_on_an_ill_conditioned_kernel(estimator_class, monkeypatch):
    X, y = make_regression_data(1000, 20)
    model = estimator_class(C=10, kernel="poly", gamma=0.03, coef0=1)
    step_count = np.sum(model.fit(X, y).n_iter_)
    if estimator_class is not NuSVR:
        assert compute_kkt_violation(model, X, y) <= 1e-3
    monkeypatch.setattr(LocalState, "extrapolate", lambda *arguments: False)
    assert step_count < 0.8 * np.sum(model.fit(X, y).n_iter_)
