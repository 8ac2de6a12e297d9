from unittest.mock import Mock

import numpy as np
import pytest
from primal_oracle import Primal
from samples import KERNEL_ESTIMATORS, make_classification_data, make_data_for_estimator

import widemargin
from widemargin.solvers.smo import solver


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_small_problem_is_solved_without_the_outer_loop(name, monkeypatch):
    monkeypatch.setattr(solver, "run_smo", Mock(side_effect=AssertionError))
    X, y = make_data_for_estimator(name, 200)
    primal = Primal(getattr(widemargin, name)(gamma=0.1).fit(X, y), X, y)
    assert primal.compute_model_objective() == pytest.approx(primal.compute_optimum(), rel=1e-3)


def test_outer_loop_finishes_a_problem_that_exceeds_the_step_limit(monkeypatch):
    monkeypatch.setattr(solver, "run_smo", run_smo := Mock(wraps=solver.run_smo))
    X, y = make_classification_data(300, separation=0.3)
    model = widemargin.SVC(C=1000, gamma=0.5).fit(X, y)
    assert run_smo.called
    assert np.sum(model.n_iter_) > solver.MAX_DIRECT_STEPS * len(y)
    primal = Primal(model, X, y)
    assert primal.compute_model_objective() == pytest.approx(primal.compute_optimum(), rel=1e-3)
