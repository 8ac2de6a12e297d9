"""Tests of convergence warnings, `verbose` and scikit-learn's callbacks."""

import numpy as np
import pytest
import sklearn
from primal_oracle import compute_kkt_violation
from samples import make_classification_data
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from widemargin import SVC, SVCCV, SVR, KernelNeighborsClassifier, KernelRidge, LinearSVC

X, y = make_classification_data(2500, class_count=3, separation=0.5)


def test_max_iter_warning_reports_the_violation():
    rows, labels = make_classification_data(300, separation=0.3)
    with pytest.warns(ConvergenceWarning, match="max_iter=25") as warnings:
        model = SVC(C=10, gamma=0.5, max_iter=25).fit(rows, labels)
    assert f"violation of {compute_kkt_violation(model, rows, labels):.3g} " in str(
        warnings[0].message
    )
    assert (model.n_iter_[0], model.fit_status_) == (25, 1)


@pytest.mark.parametrize(
    "model", [SVC(), SVC(probability=True), SVC(kernel="linear"), SVCCV()], ids=repr
)
def test_max_time_warns_and_returns_a_model(model):
    with pytest.warns(ConvergenceWarning, match="max_time=1e-09"):
        model.set_params(max_time=1e-9).fit(X, y)
    assert model.predict(X).shape == y.shape


def test_verbose_writes_to_sys_stderr(capsys):
    SVC(verbose=True).fit(X, y)
    lines = capsys.readouterr().err.splitlines()
    assert lines[-1].startswith("[SVC] done:")
    assert "violation 2 (tol 0.001)" in lines[0]


@pytest.mark.parametrize("estimator_class", [SVC, LinearSVC])
def test_scoring_monitor_scores_each_stage_with_sample_weight(estimator_class):
    weights = np.random.default_rng(0).exponential(size=300) ** 3
    monitor = ScoringMonitor(scoring_train="accuracy")
    model = estimator_class().set_callbacks(monitor).fit(X[:300], y[:300], weights)
    logs = monitor.get_logs().train_scores
    assert len(logs) == 5  # four stages and the whole fit
    assert logs[-1]["accuracy"] == pytest.approx(model.score(X[:300], y[:300], weights))


@pytest.mark.parametrize(
    ("estimator_class", "metric"), [(SVC, "accuracy"), (LinearSVC, "accuracy"), (SVR, "r2")]
)
def test_scoring_monitor_receives_validation_data(estimator_class, metric):
    with sklearn.config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val=metric)
        model = estimator_class().set_callbacks(monitor)
        model.fit(X[:200], y[:200], X_val=X[200:400], y_val=y[200:400])
    expected = model.score(X[200:400], y[200:400])
    assert monitor.get_logs().val_scores[-1][metric] == pytest.approx(expected)


@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_unrequested_fit_arguments_are_rejected(is_routing_enabled):
    with (
        sklearn.config_context(enable_metadata_routing=is_routing_enabled),
        pytest.raises(TypeError, match="sample_weights"),
    ):
        SVC().fit(X, y, sample_weights=np.ones(len(y)))


def test_callback_stops_the_fit_after_the_first_stage():
    class StopImmediately(FitCallback):
        def on_fit_task_end(self, estimator, context):
            return True

    rows, labels = make_classification_data(300)
    model = SVC(gamma=0.5).set_callbacks(StopImmediately()).fit(rows, labels)
    assert compute_kkt_violation(model, rows, labels) > 0.01


def test_failed_fit_tears_down_callbacks():
    events = []

    class Recorder(FitCallback):
        def teardown(self, estimator, context):
            events.append("teardown")

    model = SVC().set_callbacks(Recorder())
    names = set(vars(model))
    with pytest.raises(ValueError, match="1 class"):
        model.fit(X, np.zeros(len(y)))
    assert events == ["teardown"]
    assert set(vars(model)) == names


@pytest.mark.filterwarnings("error:The auto-propagated callbacks")
@pytest.mark.parametrize(
    "model",
    [SVC(), LinearSVC(), SVCCV(Cs=[1], gammas=[0.2]), KernelRidge(), KernelNeighborsClassifier()],
    ids=repr,
)
def test_progress_bar_on_a_pipeline_does_not_change_the_score(model):
    pipeline = make_pipeline(StandardScaler(), model)
    expected = pipeline.fit(X[:200], y[:200]).score(X, y)
    pipeline.set_callbacks(ProgressBar()).fit(X[:200], y[:200])
    assert pipeline.score(X, y) == pytest.approx(expected, abs=0.005)


def test_progress_bar_on_a_search_does_not_change_the_score():
    search = GridSearchCV(SVC(), {"C": [0.1, 1]}, cv=2)
    expected = search.fit(X[:200], y[:200]).best_score_
    search.set_callbacks(ProgressBar(max_propagation_depth=None)).fit(X[:200], y[:200])
    assert search.best_score_ == pytest.approx(expected, abs=0.01)
