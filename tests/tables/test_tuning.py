from functools import cache

import numpy as np
import pytest
from sklearn.metrics import precision_score, r2_score, recall_score, roc_auc_score
from table_samples import call_without_warnings

import widemargin
from widemargin import TableError, TableWarning, fit_table
from widemargin.tables import fitting, trainer, tuning


@pytest.fixture(autouse=True)
def _score_on_one_fold(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_NESTED_CV_ROWS", 0)


def make_table(row_count, seed=0):
    """Return 12 columns, and a signal with a step in `x0` and a wave in `x1`."""
    X = np.random.default_rng(seed).normal(size=(12, row_count))
    return {f"x{index}": x for index, x in enumerate(X)}, 2 * (X[0] > 0.5) + np.sin(2 * X[1])


@cache
def fit_skewed_model():
    table, signal = make_table(300)
    return fit_table(table | {"y": np.exp(signal)}, "y")


@cache
def fit_rare_class_model():
    table, signal = make_table(400)
    noise = np.random.default_rng(1).normal(size=400)
    return fit_table(table | {"y": np.where(signal + noise > 2.5, "fault", "ok")}, "y")


def test_learned_kernel_ignores_irrelevant_columns():
    model = fit_skewed_model()
    table, signal = make_table(500, seed=1)
    assert model.summary["model"]["kernel"] == "learned"
    assert set(list(model.summary["model"]["relevance"])[:2]) == {"x0", "x1"}
    assert "relevance" in str(model)
    assert model.summary["certificate"]["optimal"]
    assert r2_score(np.exp(signal), model.predict(table)) > 0.85


def test_log_target_gives_nonnegative_predictions_and_additive_explanations():
    model = fit_skewed_model()
    table, _ = make_table(200, seed=2)
    assert model.summary["model"]["log_target"]
    assert model.predict(table).min() >= 0
    for item in model.explain(table, top=12):
        assert item["score"] == pytest.approx(item["prediction"])
        effect = sum(column["effect"] for column in item["columns"])
        assert item["baseline"] + effect == pytest.approx(item["score"])


@pytest.mark.parametrize("fit_model", [fit_skewed_model, fit_rare_class_model])
def test_learned_model_is_saved_reported_and_exported(fit_model, tmp_path):
    model = fit_model()
    table, _ = make_table(50, seed=3)
    widemargin.save(model, tmp_path / "model.svm")
    loaded = widemargin.load(tmp_path / "model.svm")
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))
    loaded.report(tmp_path / "report.html")
    has_curve = "Precision and recall" in (tmp_path / "report.html").read_text()
    assert has_curve == (model.task == "classification")
    pytest.importorskip("onnxruntime")
    assert len(widemargin.to_onnx(model, table).graph.input) == 12  # It verifies the outputs.


def test_one_row_gets_the_prediction_that_it_has_in_a_table():
    table, _ = make_table(50, seed=3)
    row = {name: values[7] for name, values in table.items()}
    assert fit_skewed_model().predict(row) == pytest.approx(fit_skewed_model().predict(table)[7])
    probabilities = list(fit_rare_class_model().predict_proba(row).values())
    assert probabilities == pytest.approx(fit_rare_class_model().predict_proba(table)[7])


def test_calibration_on_a_sample_gives_the_true_rate(monkeypatch):
    monkeypatch.setattr(trainer, "MIN_CALIBRATION_ROWS", 200)
    table, signal = make_table(1600)
    y = signal + np.random.default_rng(1).normal(size=1600) > 2
    model = fit_table({name: x[:600] for name, x in (table | {"y": y}).items()}, "y")
    assert model.summary["model"]["rows"] == 600
    assert model.predict_proba(table)[600:, 1].mean() == pytest.approx(y[600:].mean(), abs=0.05)


def test_class_weights_leave_probabilities_and_decisions_at_the_true_rate():
    model = fit_rare_class_model()
    table, signal = make_table(2000, seed=4)
    rate = np.mean(signal + np.random.default_rng(5).normal(size=2000) > 2.5)
    probability = model.predict_proba(table)[:, 0]
    assert model.summary["model"]["class_weighted"]
    assert probability.mean() == pytest.approx(rate, abs=0.04)
    np.testing.assert_array_equal(model.predict(table) == "fault", probability > 0.5)


def test_threshold_applies_to_the_rarer_class():
    model = fit_rare_class_model()
    table, signal = make_table(300, seed=6)
    labels = np.where(signal > 1.5, "fault", "ok")
    predicted = model.predict(table, threshold=0.2)
    np.testing.assert_array_equal(predicted == "fault", model.predict_proba(table)[:, 0] >= 0.2)
    curve = model.evaluate(table | {"y": labels})["thresholds"]
    index = curve["threshold"].index(0.2)
    assert curve["precision"][index] == precision_score(labels, predicted, pos_label="fault")
    assert curve["recall"][index] == recall_score(labels, predicted, pos_label="fault")
    with pytest.raises(TableError, match="from 0 to 1"):
        model.predict(table, threshold=20)
    with pytest.raises(TableError, match="predicts a number"):
        fit_skewed_model().predict(table, threshold=0.5)


def test_held_out_rows_do_not_reach_the_scored_kernel(monkeypatch):
    learned_targets = []
    learn_kernel = tuning.TuningProblem.learn_kernel

    def record_targets(problem, candidate, indices):
        learned_targets.append(set(problem.y[indices]))
        return learn_kernel(problem, candidate, indices)

    monkeypatch.setattr(tuning.TuningProblem, "learn_kernel", record_targets)
    table, signal = make_table(150)
    model = fit_table(table | {"y": signal}, "y")
    tested = set(model.summary["scores"]["residuals"]["actual"])
    assert [bool(tested & targets) for targets in learned_targets] == [False, False, True]


def test_search_on_growing_samples_keeps_a_linear_ranking(monkeypatch):
    monkeypatch.setattr(trainer, "MAX_TUNING_ROWS", 100)
    table, _ = make_table(3000)
    log_odds = 3 * (table["x0"] - table["x1"])
    y = log_odds + np.random.default_rng(1).logistic(size=3000) > 0
    training = {name: x[:2000] for name, x in (table | {"y": y}).items()}
    model = call_without_warnings(fit_table, training, "y", kernel="learned")
    assert model.summary["tuning"]["folds"] == 1
    actual = roc_auc_score(y[2000:], model.predict_proba(table)[2000:, 1])
    assert actual > roc_auc_score(y[2000:], log_odds[2000:]) - 0.01


def test_a_repeated_customer_number_in_another_language_groups_the_rows():
    rng = np.random.default_rng(0)
    table = {
        "Kundennummer": 4711 + np.arange(120) // 4 * 13,
        "x": rng.normal(size=30).repeat(4) + rng.normal(0, 0.01, 120),
        "y": rng.integers(0, 2, 30).repeat(4),
    }
    model = call_without_warnings(fit_table, table, "y")
    assert model.summary["split"]["group_columns"] == ["Kundennummer"]
    assert model.scores["accuracy"] < 0.8


def test_nugget_recalls_repeated_rows_without_inflating_the_score():
    table, signal = make_table(150)
    table["y"] = signal + np.random.default_rng(1).normal(size=150)
    model = fit_table({name: np.tile(x, 2) for name, x in table.items()}, "y", kernel="learned")
    predicted = model.predict(table)
    assert model.scores["r2"] < 0.7 < 0.8 < r2_score(table["y"], predicted)
    assert model.predict({name: x[0] for name, x in table.items()}) == pytest.approx(predicted[0])


def test_explain_gives_the_reading_warnings():
    table, _ = make_table(5)
    with pytest.warns(TableWarning, match="far outside"):
        fit_skewed_model().explain(table | {"x0": np.full(5, 1e6)})


@pytest.mark.parametrize(("max_time", "row_count"), [(1e-9, 60), (1e9, 700)])
def test_max_time_limits_the_training_rows(max_time, row_count, monkeypatch):
    monkeypatch.setattr(trainer, "MAX_TUNING_ROWS", 60)
    table, signal = make_table(700)
    model = call_without_warnings(
        fit_table, table | {"y": signal}, "y", kernel="laplacian", max_time=max_time
    )
    assert model.summary["model"]["rows"] == row_count
