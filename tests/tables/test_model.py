import copy
import io
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from table_samples import (
    call_without_warnings,
    fit_churn_model,
    fit_price_model,
    format_csv,
    make_customers,
    make_reviews,
    to_rows,
    write_csv,
)

from widemargin import fit_table, load, save
from widemargin.formats.files import FormatError
from widemargin.tables.errors import TableError, TableWarning
from widemargin.tables.model import TableModel
from widemargin.tables.output import predict_columns
from widemargin.tables.output import write_csv as write_predictions

SAMPLES = Path(__file__).parent / "samples"
NEW_TABLE = make_customers(40, seed=1)
NEW_ROWS = to_rows(NEW_TABLE)


@pytest.fixture
def load_state(tmp_path):
    """Return a function that saves a state with a valid checksum, and loads it."""

    def load_state(state):
        model = object.__new__(TableModel)
        model.to_state = lambda: state
        save(model, tmp_path / "m.svm")
        return load(tmp_path / "m.svm")

    return load_state


def create_csv_file(rows, **dialect):
    return io.BytesIO(format_csv(rows, **dialect).encode())


@pytest.mark.parametrize(
    "source",
    [
        pd.DataFrame(NEW_TABLE),
        {name.upper(): NEW_TABLE[name] for name in reversed(NEW_TABLE)} | {"extra": [1] * 40},
        {name: NEW_TABLE[name] for name in ("price", "age", "plan", "active", "joined")},
        create_csv_file([["New customers"], *NEW_ROWS], delimiter=";"),
        create_csv_file(NEW_ROWS[1:]),
        create_csv_file([row[:-1] for row in NEW_ROWS[1:]]),
    ],
    ids=["frame", "renamed", "needed only", "titled", "no header", "no header or target"],
)
def test_columns_are_matched(source):
    expected = fit_churn_model().predict_proba(NEW_TABLE)
    np.testing.assert_array_equal(
        call_without_warnings(fit_churn_model().predict_proba, source), expected
    )


def test_one_dict_gets_one_prediction():
    model = fit_churn_model()
    labels = model.predict(NEW_TABLE)
    probabilities = model.predict_proba(NEW_TABLE)
    for row, values in enumerate(NEW_ROWS[1:]):
        record = dict(zip(NEW_TABLE, values, strict=True))
        assert model.predict(record) == labels[row] == model.labels[probabilities[row].argmax()]
        assert list(model.predict_proba(record).values()) == pytest.approx(probabilities[row])


def test_a_sparse_model_predicts_one_dict_like_a_batch(monkeypatch):
    monkeypatch.setattr("widemargin.tables.columns.encoder.MAX_DENSE_FEATURES", 0)
    table = make_reviews(30) | {"stars": [1.5, 2, 4] * 10}
    model = call_without_warnings(fit_table, table, "mood")
    record = {name: table[name][4] for name in table}
    assert model.encoder.is_sparse
    assert list(model.predict_proba(record).values()) == pytest.approx(
        model.predict_proba(table)[4]
    )
    assert model.explain(record)[0]["score"] == pytest.approx(model.explain(table, 4)[0]["score"])


def test_the_first_stored_format_still_predicts():
    """The sample has a column of each kind. Its probabilities were recorded when it was saved."""
    model = load(SAMPLES / "table-v1.svm")
    assert set(model.columns.values()) == {"number", "date", "category", "boolean", "text"}
    expected = pd.read_csv(SAMPLES / "table-v1.csv")
    np.testing.assert_allclose(model.predict_proba(expected)[:, 0], expected["answer"], rtol=1e-9)
    assert "baseline" in str(model)


def test_a_missing_column_is_named():
    with pytest.raises(TableError, match="has no columns 'age', 'plan'"):
        fit_churn_model().predict(
            {name: NEW_TABLE[name] for name in NEW_TABLE if name not in ("plan", "age")}
        )
    with pytest.raises(TableError, match=r"no header.*8 columns"):
        fit_churn_model().predict(create_csv_file([row[:4] for row in NEW_ROWS[1:]]))


def test_a_model_of_libsvm_text_takes_nothing_else():
    text = "".join(f"{row % 2} 1:{row % 2 + row / 20}\n" for row in range(20))
    model = call_without_warnings(fit_table, io.StringIO(text))
    for table in ({"features": [1]}, create_csv_file([[1, 2], [3, 5]])):
        with pytest.raises(TableError, match="is not LIBSVM text"):
            model.predict(table)


def test_unseen_categories_and_new_missing_values_are_accepted():
    with pytest.warns(TableWarning, match=r"'plan' has values that training never saw \(40 rows"):
        predictions = fit_churn_model().predict(
            NEW_TABLE | {"plan": ["gold"] * 40, "price": [None, 900] * 20}
        )
    assert set(predictions) <= {"Left", "Stayed"}


def test_evaluate_counts_an_unknown_label_as_a_mistake():
    correct = fit_churn_model().predict(NEW_TABLE) == NEW_TABLE["churn"]
    with pytest.warns(TableWarning, match="count as mistakes"):
        result = fit_churn_model().evaluate(
            NEW_TABLE | {"churn": ["Paused", *NEW_TABLE["churn"][1:]]}
        )
    assert result["metrics"]["accuracy"] == correct[1:].sum() / 40


def test_an_explanation_adds_up_to_the_prediction():
    house = {"size": 190, "garden": "no"}
    (item,) = fit_price_model().explain(house)
    effects = {column["name"]: column["effect"] for column in item["columns"]}
    assert item["baseline"] + sum(effects.values()) == pytest.approx(
        fit_price_model().predict(house)
    )
    assert effects["size"] > 1e5
    assert effects["garden"] == pytest.approx(-2.5e4, rel=0.3)


def test_an_explanation_favours_the_predicted_label():
    for item in fit_churn_model().explain(NEW_TABLE, rows=range(10)):
        assert item["label"] == item["prediction"] != item["rival"]
    with pytest.raises(TableError, match=r"no data in row 99. Its rows run from 0 to 39"):
        fit_churn_model().explain(NEW_TABLE, rows=[99])


def test_saving_and_pickling_keep_every_bit(tmp_path):
    save(fit_churn_model(), tmp_path / "m.svm")
    for model in (load(tmp_path / "m.svm"), pickle.loads(pickle.dumps(fit_churn_model()))):
        np.testing.assert_array_equal(
            model.predict_proba(NEW_TABLE), fit_churn_model().predict_proba(NEW_TABLE)
        )
        assert model.summary == fit_churn_model().summary


@pytest.mark.parametrize(
    "corrupt_state",
    [
        lambda state: state["columns"].pop(),
        lambda state: state["columns"][1].update(scale="1"),
        lambda state: state["columns"][1].update(scale=0.0),
        lambda state: state["target"]["labels"].pop(),
        lambda state: state["target"]["class_priors"].pop(),
        lambda state: state["layout"].update(columns=[]),
        lambda state: state["layout"].update(missing=[[]]),
        lambda state: state["layout"].update(feature_means=np.zeros(1)),
        lambda state: state["layout"].update(support_rows=np.zeros(1, int)),
        lambda state: state["summary"].pop("model"),
        lambda state: state["summary"].pop("scores"),
    ],
)
def test_inconsistent_state_is_rejected(corrupt_state, load_state):
    state = copy.deepcopy(fit_churn_model().to_state())
    corrupt_state(state)
    with pytest.raises(FormatError, match=r"m\.svm does not hold a valid model"):
        load_state(state)


def test_every_absent_part_is_named_on_loading(load_state):
    """None may fall back on a default, which would change the predictions."""
    state = load(SAMPLES / "table-v1.svm").to_state()
    for part in (state, state["target"], state["layout"], *state["columns"]):
        for key in list(part):
            value = part.pop(key)
            with pytest.raises(FormatError, match=rf"valid model \(it lacks '{key}'\)"):
                load_state(state)
            part[key] = value


def test_a_summary_that_cannot_be_reported_is_called_damaged(load_state, tmp_path):
    state = copy.deepcopy(fit_churn_model().to_state())
    del state["summary"]["tuning"]["params"]
    with pytest.raises(TableError, match="summary is damaged"):
        load_state(state).report(tmp_path / "report.html")


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("widemargin.tables.reading.text_files.ENCODING_SAMPLE_BYTES", 2**12)
    model = fit_price_model()
    peaks = []
    for row_count in (10_000, 40_000):
        table = {"size": np.arange(row_count) / 100, "garden": ["yes"] * row_count}
        path = write_csv(tmp_path / "t.csv", table)
        with (tmp_path / "out.csv").open("w") as file:
            tracemalloc.start()
            write_predictions(predict_columns(model, model.read_batches(path), False, ()), file)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert len((tmp_path / "out.csv").read_text().splitlines()) == row_count + 1
    assert peaks[1] < 1.5 * peaks[0]
