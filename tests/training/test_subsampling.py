"""Time-limited fits. A simulated clock charges each training run for its number of rows."""

import numpy as np
import pytest
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
)
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

import widemargin
from widemargin import SVC, SVCCV
from widemargin.training.subsampling import compute_subsample_factors
from widemargin.training.trainer import Trainer


class SimulatedClock:
    def __init__(self):
        self.seconds = 0.0
        self.row_counts = []
        self.compute_cost = lambda row_count: (row_count / 1000) ** 2

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock(monkeypatch):
    clock = SimulatedClock()
    run = Trainer.run

    def run_with_cost(trainer, *arguments):
        clock.row_counts.append(trainer.weights.shape[1])
        clock.seconds += clock.compute_cost(trainer.weights.shape[1])
        run(trainer, *arguments)

    monkeypatch.setattr(Trainer, "run", run_with_cost)
    for module in ("training.subsampling", "solvers.problem"):
        monkeypatch.setattr(f"widemargin.{module}.monotonic", clock)
    return clock


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_time_limited_model_approximates_the_full_model(name, clock):
    X, y = make_data_for_estimator(name, 4000)
    model = getattr(widemargin, name)(gamma=0.1, max_time=8)
    with pytest.warns(ConvergenceWarning, match="max_time=8 .*subsample"):
        actual = compute_scores(model.fit(X, y), X)
    assert clock.seconds <= 8
    assert 2000 < max(clock.row_counts) < 4000
    assert model.fit_status_ == 1
    np.testing.assert_array_equal(model.support_vectors_, X[model.support_])
    expected = compute_scores(model.set_params(max_time=None).fit(X, y), X)
    assert np.corrcoef(actual, expected)[0, 1] > 0.9


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_fit_within_its_time_limit_equals_the_unlimited_fit(name, clock):
    X, y = make_data_for_estimator(name, 2500)
    model = getattr(widemargin, name)()
    expected = compute_scores(model.fit(X, y), X)
    assert clock.row_counts == [2500]
    np.testing.assert_array_equal(
        compute_scores(model.set_params(max_time=99).fit(X, y), X), expected
    )


@pytest.mark.parametrize(
    "params",
    [{}, {"probability": True}, {"multi_class": "ovr"}, {"kernel": "precomputed"}],
    ids=str,
)
def test_interrupted_fit_is_replaced_by_the_last_subsample(params, clock):
    clock.compute_cost = lambda row_count: 0.01 if row_count < 2000 else 100
    X, y = make_classification_data(2400, 4, 3, 1.5, 0, [0.6, 0.399, 0.001])
    X = rbf_kernel(X) if "kernel" in params else X
    with pytest.warns(ConvergenceWarning, match="subsample"):
        model = SVC(max_time=1, **params).fit(X, y)
    assert clock.row_counts[-1] == 2400
    assert len(model.classes_) == 3
    assert model.score(X, y) > SVC(**params).fit(X, y).score(X, y) - 0.02


def test_partial_fit_continues_from_a_subsample(clock):
    X, y = make_classification_data(2600)
    with pytest.warns(ConvergenceWarning, match="subsample"):
        model = SVC(gamma=0.2, tol=1e-6, max_time=3).partial_fit(X[:2500], y[:2500])
    model.set_params(max_time=None).partial_fit(X[2500:], y[2500:])
    expected = compute_scores(SVC(gamma=0.2, tol=1e-6).fit(X, y), X)
    np.testing.assert_allclose(compute_scores(model, X), expected, atol=1e-4)


@pytest.mark.parametrize("params", [{}, {"scoring": "accuracy", "probability": True}], ids=str)
def test_search_and_refit_each_meet_max_time(params, clock):
    X, y = make_classification_data(4000, 4, 3)
    search = SVCCV(Cs=[1e-4, 1], gammas=[0.2], cv=3, max_time=3, **params)
    with pytest.warns(ConvergenceWarning, match="subsample"):
        search.fit(X, y)
    assert clock.seconds <= 2 * 3
    assert search.best_score_ == pytest.approx(SVC(gamma=0.2).fit(X, y).score(X, y), abs=0.05)


def test_subsample_preserves_class_weights_and_keeps_heavy_and_required_rows():
    labels = np.repeat([0, 1, 2], [9000, 990, 2])
    weights = np.ones(len(labels))
    weights[7] = 500
    factors = compute_subsample_factors(labels, weights, 0.1, np.array([11]))
    assert factors.max() <= 1
    assert factors[[7, 11]].all()
    assert np.count_nonzero(factors) == pytest.approx(1000, rel=0.02)
    np.testing.assert_allclose(
        np.bincount(labels, weights * factors), 0.1 * np.bincount(labels, weights), rtol=0.03
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("class_sizes", [(150, 50), (50, 150), (40, 120, 40)])
@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        SVC(multi_class="ovr"),
        widemargin.NuSVC(nu=0.1),
        widemargin.LinearSVC(intercept_scaling=1),
        widemargin.LinearSVC(multi_class="crammer_singer"),
    ],
    ids=repr,
)
def test_classifier_with_no_time_for_a_step_predicts_the_majority_class(model, class_sizes):
    y = np.arange(len(class_sizes)).repeat(class_sizes)
    X = np.random.default_rng(0).normal(y[:, None], size=(len(y), 3))
    predicted = clone(model).set_params(max_time=1e-12).fit(X, y).predict(X)
    assert set(predicted) == {np.argmax(class_sizes)}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["SVR", "NuSVR", "QuantileSVR"])
def test_regressor_with_no_time_for_a_step_predicts_the_mean_or_median(name):
    X = np.random.default_rng(0).normal(size=(101, 3))
    y = np.exp(X[:, 0])
    weights = np.arange(101) % 3 + 1
    model = getattr(widemargin, name)(max_time=1e-12).fit(X, y, weights)
    summarize = np.median if name == "QuantileSVR" else np.mean
    np.testing.assert_allclose(model.predict(X), summarize(y.repeat(weights)))
