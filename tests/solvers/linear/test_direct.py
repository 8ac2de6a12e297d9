import numpy as np
import pytest
from linear_oracle import make_linear_data

from widemargin.data.features import create_features
from widemargin.solvers.linear import newton
from widemargin.solvers.linear.direct import solve_directly
from widemargin.solvers.problem import Settings
from widemargin.training.linear import LinearObjective


@pytest.mark.parametrize("class_count", [0, 2])
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("intercept", [None, 0.0])
@pytest.mark.parametrize("density", [1.0, 0.3])
def test_direct_solve_matches_the_general_solver(class_count, squared, intercept, density):
    X, y = make_linear_data(300, 12, class_count, density)
    objective = LinearObjective(class_count, squared, epsilon=0.1, intercept=intercept)
    problem = objective.build_problem(0, y, np.arange(300) % 3 + 1.0, 5.0)
    features = create_features(X)
    settings = Settings(tol=1e-4)
    solution = solve_directly(features, problem, settings)
    expected = newton.solve(features, problem, settings, use_gap=True)
    assert solution.iteration_count == expected.iteration_count
    for field, expected_field in zip(solution[:4], expected[:4], strict=True):
        np.testing.assert_allclose(field, expected_field, 0, 1e-9)


def test_direct_solve_returns_none_for_an_unreachable_tolerance():
    X, y = make_linear_data(300, 12, 2, 1.0)
    problem = LinearObjective(2, squared=False).build_problem(0, y, np.ones(300), 1e6)
    assert solve_directly(create_features(1e6 * X), problem, Settings(tol=1e-14)) is None
