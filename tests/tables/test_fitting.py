import numpy as np
import pytest
from split_samples import make_dates, make_grouped_table, make_random_walk, select_rows
from table_samples import (
    call_without_warnings,
    fit_churn_model,
    fit_price_model,
    make_customers,
    make_reviews,
    write_csv,
)

from widemargin import save
from widemargin.tables import fitting, trainer, tuning
from widemargin.tables.dataset import Dataset
from widemargin.tables.errors import TableWarning
from widemargin.tables.fitting import fit_table


@pytest.fixture
def single_fold(monkeypatch):
    """Score on one fold, as for a large table."""
    monkeypatch.setattr(fitting, "MAX_NESTED_CV_ROWS", 0)


def test_held_out_score_estimates_the_score_on_new_rows():
    model = fit_churn_model()
    new_rows = make_customers(1000, seed=1)
    scores = model.summary["scores"]
    accuracy = np.mean(model.predict(new_rows) == new_rows["churn"])
    assert accuracy > 0.8 > 0.6 > scores["baseline"]
    assert scores["score"] == pytest.approx(accuracy, abs=0.07)
    assert scores["rows"] == 120
    assert {item["name"] for item in model.summary["importance"][:2]} == {"price", "plan"}
    assert model.summary["certificate"]["optimal"]


def test_regression_predicts_in_the_target_units():
    prediction = fit_price_model().predict({"size": 100, "garden": "yes"})
    assert prediction == pytest.approx(1e5 + 2000 * 100 + 5e4, rel=0.03)
    assert fit_price_model().scores["r2"] > 0.99


@pytest.mark.usefixtures("single_fold")
def test_held_out_rows_reach_neither_preprocessing_nor_tuning(monkeypatch):
    fitted_rows = []
    fit_encoder = Dataset.fit_encoder
    monkeypatch.setattr(
        Dataset,
        "fit_encoder",
        lambda data, rows: fitted_rows.append(rows) or fit_encoder(data, rows),
    )
    y = np.random.default_rng(0).permutation(60) + 0.5  # so that a target identifies its row
    model = call_without_warnings(fit_table, {"x": np.sin(y), "y": y}, "y", kernel="rbf")
    tested = set(model.summary["scores"]["residuals"]["actual"])
    *before_testing, final = fitted_rows
    assert (len(tested), len(final), len(before_testing)) == (12, 60, 2)
    assert not any(set(y[rows]) & tested for rows in before_testing)


def test_noise_scores_no_better_than_the_baseline():
    rng = np.random.default_rng(3)
    table = {f"x{column}": rng.normal(size=100) for column in range(30)}
    with pytest.warns(TableWarning, match="not clearly better than the baseline"):
        model = fit_table(table | {"y": rng.normal(size=100)}, "y", kernel="linear")
    assert model.scores["r2"] < 0.05


@pytest.mark.usefixtures("single_fold")
def test_the_same_file_gives_the_same_bytes(tmp_path):
    table = write_csv(tmp_path / "t.csv", make_customers(60))
    for name in "ab":
        save(call_without_warnings(fit_table, table, "churn"), tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.usefixtures("single_fold")
def test_many_words_get_a_linear_model(monkeypatch):
    monkeypatch.setattr(trainer, "LINEAR_MIN_FEATURES", 5)
    model = fit_table(make_reviews(40), "mood")
    assert model.summary["model"]["kernel"] == "linear"
    assert model.summary["importance"][0]["name"].startswith("review: ")
    assert model.predict([{"review": "So RUDE!"}, {"review": "love it"}]).tolist() == [
        "cross",
        "happy",
    ]


@pytest.mark.usefixtures("single_fold")
@pytest.mark.parametrize(("nonlinear", "kernel"), [(True, "rbf"), (False, "linear")])
def test_large_table_gets_a_linear_model_if_it_scores_as_well(nonlinear, kernel, monkeypatch):
    monkeypatch.setattr(trainer, "MAX_TUNING_ROWS", 60)
    monkeypatch.setattr(trainer, "LINEAR_TRIAL_MIN_ROWS", 100)
    monkeypatch.setattr(trainer, "MAX_KERNEL_VALUES", 2000)
    x = np.linspace(-1, 1, 300)
    summary = call_without_warnings(
        fit_table, {"x": x, "y": x**2 if nonlinear else 3 * x}, "y"
    ).summary
    assert (summary["model"]["kernel"], summary["tuning"]["rows"]) == (kernel, 60)
    rows = sum(summary["certificate"]["rows"].values())
    assert (rows < 300) == nonlinear
    assert (
        any(f"random {rows} of the 300 rows" in text for text in summary["warnings"]) == nonlinear
    )


@pytest.mark.parametrize("y", [np.arange(10) / 7, np.arange(10) < 3, np.arange(40) < 3])
def test_the_smallest_tables_can_be_scored(y):
    model = call_without_warnings(fit_table, {"x": y + np.linspace(0, 0.1, len(y)), "y": y}, "y")
    assert model.summary["scores"]["score"] > model.summary["scores"]["baseline"]


@pytest.mark.usefixtures("single_fold")
def test_balance_raises_the_recall_of_a_rare_class():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 10 == 0
    table = {"x": rng.normal(size=400) + 1.2 * y, "y": y}
    unbalanced, balanced = (
        call_without_warnings(fit_table, table, "y", balance=b) for b in (False, True)
    )
    assert unbalanced.summary["scores"]["metric"] == "roc_auc"
    assert balanced.summary["scores"]["metric"] == "balanced_accuracy"
    assert balanced.predict(table)[y].mean() > unbalanced.predict(table)[y].mean() + 0.3


@pytest.mark.usefixtures("single_fold")
@pytest.mark.parametrize("max_rows", [0, 1000])
def test_ties_do_not_go_to_the_edge_of_the_grid(max_rows, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_SMALL_TABLE_ROWS", max_rows)
    y = np.arange(100) % 2
    x, z = np.random.default_rng(0).normal(10 * y, size=(2, 100))
    summary = call_without_warnings(fit_table, {"x": x, "z": z, "y": y}, "y").summary
    assert summary["tuning"]["mean_test_score"].count(1.0) > 10
    for name, chosen in summary["model"]["parameters"].items():
        tried = [point[name] for point in summary["tuning"]["params"]]
        assert 4 * min(tried) < chosen < max(tried) / 4


def test_a_class_of_one_row_is_kept_with_a_warning():
    table = make_customers(40)
    table["churn"][7] = "Lef"
    with pytest.warns(TableWarning, match=r"'Lef' \(1 row\)"):
        model = fit_table(table, "churn")
    assert model.predict_proba(table).shape == (40, 3)


def test_an_unknown_keyword_error_lists_the_valid_keywords():
    with pytest.raises(
        TypeError, match=r"no option 'kind'\. Did you mean 'kinds'\?.*seed, .*sheet"
    ):
        fit_table(make_customers(), "churn", kind={})
    with pytest.raises(TypeError, match=r"no option 'sep'.*separator"):
        fit_churn_model().predict(make_customers(), sep=";")


def test_a_year_and_a_long_word_are_a_columns_name(tmp_path):
    before = np.random.default_rng(0).normal(size=40)
    write_csv(path := tmp_path / "t.csv", {"2019 population": before, "2020 population": before})
    assert list(call_without_warnings(fit_table, path, "2020 population").columns) == [
        "2019 population"
    ]


def test_repeated_groups_inflate_neither_the_score_nor_the_probabilities():
    model = call_without_warnings(fit_table, make_grouped_table(), "y")
    scores = model.summary["scores"]
    assert abs(scores["score"] - 0.5) < 2 * scores["standard_error"] < 0.3
    assert scores["metrics"]["log_loss"] < 1
    assert max(model.summary["tuning"]["mean_test_score"]) < 0.8
    assert "split by group in 'customer_id', because an identifier repeats" in str(model)


def test_duplicated_noise_does_not_inflate_the_score():
    table = make_grouped_table(group_count=60, size=1)
    del table["customer_id"]
    model = call_without_warnings(fit_table, select_rows(table, np.arange(60).repeat(4)), "y")
    assert model.scores["accuracy"] < 0.7


def test_random_walk_cannot_be_forecast():
    model = call_without_warnings(fit_table, make_random_walk(), "y")
    assert model.scores["r2"] < 0
    assert "split by time in 'date', because the rows are in date order" in str(model)


@pytest.mark.usefixtures("single_fold")
@pytest.mark.parametrize(
    ("times", "later_times"),
    [
        (make_dates(120), ["2023-05-05", "2023-11-01", "2030-01-01"]),
        (make_dates(360)[::3], ["2024-01-05", "2024-07-01", "2030-01-01"]),
        (np.arange(1900, 2020), [2021, 2060, 2500]),
    ],
    ids=["days", "one year", "years"],
)
def test_prediction_after_the_training_dates_keeps_the_last_value(times, later_times):
    y = 50 + 50 * np.tanh(np.linspace(-3, 3, 120)) + np.random.default_rng(0).normal(size=120)
    model = call_without_warnings(fit_table, {"year": times, "y": y}, "y", kernel="rbf")
    assert call_without_warnings(model.predict, {"year": later_times}) == pytest.approx(
        [100] * 3, abs=15
    )


@pytest.mark.usefixtures("single_fold")
def test_linear_trend_is_extrapolated():
    y = np.arange(120) + np.random.default_rng(0).normal(size=120)
    model = call_without_warnings(fit_table, {"date": make_dates(120), "y": y}, "y")
    assert call_without_warnings(model.predict, {"date": make_dates(181)[-1]}) == pytest.approx(
        180, abs=5
    )


@pytest.mark.usefixtures("single_fold")
@pytest.mark.parametrize("class_count", [2, 3, 6])
def test_certificate_counts_each_row_once_and_agrees_with_its_gap(class_count):
    y = np.arange(90) % class_count
    x, z = np.random.default_rng(0).normal(3 * y, size=(2, 90))
    model = call_without_warnings(fit_table, {"x": x, "z": z, "y": y}, "y")
    certificate = model.summary["certificate"]
    assert sum(certificate["rows"].values()) == 90
    assert certificate["relative_gap"] <= 1e-3
    assert "certified optimal" in str(model)
    certificate["relative_gap"] = 0.4
    assert "certified optimal" not in str(model)
