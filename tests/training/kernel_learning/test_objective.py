import numpy as np
import pytest

from widemargin.training.kernel_learning import objective, terms
from widemargin.training.kernel_learning.objective import RidgeObjective, Sample

NOISE = 0.3


def make_sample(**options):
    X = np.random.default_rng(0).normal(size=(30, 3))
    return Sample.from_arrays(X, np.sin(X[:, 0]) + X[:, 1], np.ones(30), False, **options)


def compute_loss(K, y, is_test):
    """Refit the ridge regression for each test row. The loss is half the log of the error."""
    K = K.astype(float) + objective.INTERCEPT_VARIANCE + (NOISE + objective.JITTER) * np.eye(len(y))
    errors = []
    for row in range(len(y)) if is_test is None else np.flatnonzero(is_test):
        train = np.arange(len(y)) != row if is_test is None else ~is_test
        errors.append(K[row, train] @ np.linalg.solve(K[train][:, train], y[train]) - y[row])
    return len(errors) / 2 * np.log(np.mean(np.square(errors)))


@pytest.mark.parametrize("is_test", [None, np.arange(30) % 3 == 0], ids=["leave one out", "split"])
@pytest.mark.parametrize("term_class", [terms.LaplacianTerm, terms.MixedCauchyTerm])
def test_gradients_match_finite_differences(term_class, is_test):
    sample = make_sample()
    y = (sample.targets[:, 0] - sample.targets.mean()) / sample.targets.std()
    term = term_class(sample.X)
    embedded = term.embed(sample.X)
    K = term.compute_kernel(embedded)
    gradient, _ = RidgeObjective(sample).compute_gradient(K, NOISE, np.arange(30), is_test)
    term.backpropagate(sample.X, embedded, K, gradient)
    for parameter in term.parameters:
        direction = np.random.default_rng(1).normal(size=parameter.value.shape)
        losses = []
        for step in (0.01, -0.01):
            parameter.value = step * direction
            losses.append(compute_loss(term.compute_kernel(term.embed(sample.X)), y, is_test))
        parameter.value = 0 * direction
        expected = (losses[0] - losses[1]) / 0.02
        assert np.vdot(parameter.gradient, direction) == pytest.approx(expected, rel=0.02, abs=0.01)


def test_batches_are_tested_on_other_groups_and_later_times():
    rng = np.random.default_rng(0)
    grouped = make_sample(groups=np.arange(30) // 3)
    _, is_test = grouped.split_batch(np.arange(30), rng)
    assert is_test.any()
    assert not set(grouped.groups[is_test]) & set(grouped.groups[~is_test])
    timed = make_sample(times=np.arange(30.0))
    _, is_test = timed.split_batch(np.arange(30), rng)
    assert timed.times[is_test].min() > timed.times[~is_test].max()


def test_equal_rows_are_merged():
    X = np.array([[1.0], [1.0], [1.0], [2.0]])
    sample = Sample.from_arrays(X, np.array([0.0, 1, 1, 0]), np.ones(4), True)
    order = sample.X[:, 0].argsort()
    np.testing.assert_allclose(sample.targets[order, 0], [2 / 3, 0])
    np.testing.assert_allclose(sample.weights[order], [1.5, 0.5])
