import numpy as np
import pandas as pd
import pytest
from formats.libsvm.reference import X, classes, targets, write_data
from formats.onnx.runtime import run_onnx
from numpy.testing import assert_allclose, assert_array_equal

import widemargin as wm
from widemargin.formats.files import FormatError

STRING_LABELS = np.char.add("é", classes.astype(str))
TABLE = {
    "time": 1.7e9 + 100 * X[:, 0],
    "income": np.where(np.arange(len(X)) % 9, np.exp(4 * X[:, 1]), np.nan),
    "age": np.where(np.arange(len(X)) % 7, X[:, 2], -999),
    "label": np.where(X[:, 3] > 1, "North", np.where(X[:, 3] > 0, "south ", "")).astype(object),
    "member": np.where(X[:, 2] > 0, "Yes", "no").astype(object),
}


@pytest.mark.filterwarnings("ignore:.*never saw")
@pytest.mark.parametrize("y", [STRING_LABELS, classes > 0, classes, 1e4 + 50 * targets])
def test_table_model_outputs_match(y):
    model = wm.fit_table(TABLE | {"y": y}, target="y", missing=["-999"])
    assert set(model.columns) == set(TABLE)
    rows = {name: np.roll(column, shift) for shift, (name, column) in enumerate(TABLE.items())}
    rows["label"][:3] = "NORTH", "north", "East"
    outputs = run_onnx(wm.to_onnx(model, pd.DataFrame(rows)), **rows)
    with pytest.raises(ValueError, match="must be a data frame"):
        wm.to_onnx(model, "rows.csv")
    if model.task == "regression":
        assert_allclose(outputs["prediction"], model.predict(rows), atol=1e-8)
    else:
        assert outputs["label_"].tolist() == model.predict(rows).tolist()
        assert_allclose(outputs["probabilities"], model.predict_proba(rows), atol=1e-10)


def test_table_model_of_libsvm_file_matches(tmp_path):
    raw = X * [1, 0, 30, 1000]
    model = wm.fit_table(path := write_data(tmp_path / "data", raw, classes))
    assert_array_equal(run_onnx(wm.to_onnx(model, raw), features=raw)["label"], model.predict(path))


def test_date_column_raises():
    dates = (np.datetime64("2020-01-01") + (100 * X[:, 0]).astype(int)).astype(str)
    model = wm.fit_table({"day": dates, "x": X[:, 1], "y": STRING_LABELS}, target="y")
    with pytest.raises(FormatError, match=r"date columns .* 'day'"):
        wm.to_onnx(model)


@pytest.mark.parametrize("dtype", ["float64", "float32", "Int64"])
@pytest.mark.parametrize("values", [[1, 2, 30], [0, 1]])
def test_numeric_category_with_missing_values_matches(values, dtype):
    store = np.random.default_rng(0).choice([*values, np.nan], len(X))
    frame = pd.DataFrame({"store": pd.Series(store).astype(dtype), "x": X[:, 0], "y": store == 1})
    kinds = {"store": "category" if len(values) > 2 else "boolean"}
    model = wm.fit_table(frame, "y", kinds=kinds, kernel="linear")
    proto = wm.to_onnx(model, frame)
    as_floats = store.astype(str).astype(object)  # "1.0" and "nan"
    as_integers = np.array(["" if np.isnan(x) else str(int(x)) for x in store], object)
    for texts in (as_floats, as_integers):
        outputs = run_onnx(proto, store=texts, x=X[:, 0])
        assert_allclose(outputs["probabilities"], model.predict_proba(frame), atol=1e-10)


@pytest.mark.filterwarnings("ignore::widemargin.TableWarning")
def test_clipped_column_matches_outside_its_training_range():
    model = wm.fit_table({"year": X[:, 0], "y": targets}, "y", kernel="linear")
    state = model.to_state()
    state["columns"][0]["is_clipped"] = True
    clipped = type(model).from_state(state)
    rows = {"year": np.array([-50.0, 0, 50])}
    assert not np.allclose(clipped.predict(rows), model.predict(rows))
    assert_allclose(run_onnx(wm.to_onnx(clipped), **rows)["prediction"], clipped.predict(rows))
