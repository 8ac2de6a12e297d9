"""Verification of an export: it is run in onnxruntime, and rejected if it differs from the model.

The model gets the original rows, and the export gets them rounded to its input type.
"""

import io
import warnings
from copy import deepcopy
from typing import Any

import numpy as np
import onnxruntime
import scipy.sparse as sp
from numpy.typing import NDArray
from onnx import ModelProto
from sklearn.utils import gen_batches

from widemargin.estimators.decision_model import DecisionModel
from widemargin.estimators.targets import is_missing
from widemargin.formats.files import FormatError
from widemargin.formats.onnx.columns import (
    CATEGORICAL_KINDS,
    build_category_codes,
    get_input_indices,
)
from widemargin.runtime.arrays import Matrix, to_dense

BATCH_ROW_COUNT = 256  # rows that are generated, and rows that are run at once
MAX_GENERATED_VALUES = 2**22  # a model with many features gets fewer rows
TOLERANCE = 1e-5  # relative to the largest expected value, or to MIN_SCALE if that is larger
PIPELINE_TOLERANCE = 1e-4  # skl2onnx computes some transformers in float32
MIN_SCALE = 1e-3
OUTPUT_METHODS = {"probabilities": "predict_proba", "scores": "decision_function"}


def check_estimator_export(
    proto: ModelProto, model: DecisionModel, X: Any, dtype: np.dtype[Any]
) -> None:
    methods = [OUTPUT_METHODS.get(output.name, "predict") for output in proto.graph.output]
    session = _create_session(proto)
    for rows in [_generate_rows(model)] + [X] * (X is not None):
        with warnings.catch_warnings(action="ignore"):  # generated columns have no names
            expected = [getattr(model.estimator, method)(rows) for method in methods]
        matrix = sp.csr_array(rows) if sp.issparse(rows) else to_dense(rows, None)
        _compare_outputs(session, {"X": matrix.astype(dtype)}, expected, rows is X)


def check_pipeline_export(proto: ModelProto, pipeline: Any, X: Any, inputs: dict[str, Any]) -> None:
    """`inputs` holds X in the order of the graph's inputs, whose names skl2onnx may change."""
    methods = [OUTPUT_METHODS.get(item.name.rstrip("_"), "predict") for item in proto.graph.output]
    with warnings.catch_warnings(action="ignore"):  # generated columns have no names
        # A step with `copy=False` overwrites its input.
        expected = [getattr(pipeline, method)(deepcopy(X)) for method in methods]
    inputs = dict(zip((item.name for item in proto.graph.input), inputs.values(), strict=True))
    try:
        _compare_outputs(_create_session(proto), inputs, expected, True, is_pipeline=True)
    except FormatError:
        raise
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise FormatError(
            f"onnxruntime cannot run skl2onnx's conversion of the transformers: {error!s:.400} "
            "Export with dtype='float32', replace that step, or use widemargin.save."
        ) from error


def check_table_export(
    proto: ModelProto, model: Any, state: dict[str, Any], X: Any, dtype: np.dtype[Any]
) -> None:
    session = _create_session(proto)
    columns = state["columns"]
    for table in [_generate_table(columns)] + [X] * (X is not None):
        inputs = {column["name"]: _extract_input(table, column, dtype) for column in columns}
        with warnings.catch_warnings(action="ignore"):  # a generated category is unseen
            expected = [model.predict(_create_source(table, columns[0]))]
            if proto.graph.output[-1].name.startswith("probabilities"):
                probabilities = model.predict_proba(_create_source(table, columns[0]))
                expected.append(probabilities[:, state["estimator"].classes_])
        _compare_outputs(session, inputs, expected, table is X)


def _create_session(proto: ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _compare_outputs(
    session: Any,
    inputs: dict[str, Any],
    expected_outputs: list[Any],
    is_user_input: bool,
    is_pipeline: bool = False,
) -> None:
    tolerance = PIPELINE_TOLERANCE if is_pipeline else TOLERANCE
    batches = [
        session.run(None, {name: to_dense(rows[batch], None) for name, rows in inputs.items()})
        for batch in gen_batches(len(expected_outputs[0]), BATCH_ROW_COUNT)
    ]
    for index, expected in enumerate(expected_outputs):
        name = session.get_outputs()[index].name
        actual = np.concatenate([outputs[index] for outputs in batches])
        if name.startswith("label"):
            differs = actual.astype(object) != expected.astype(object)
        else:
            differs = ~(abs(actual - expected) <= tolerance * max(abs(expected).max(), MIN_SCALE))
        if differs.any():
            row = differs.nonzero()[0][0]
            hint = (
                "float32 may be too coarse for these columns, so export with float64."
                if any(rows.dtype == np.float32 for rows in inputs.values())
                else "Rounding decides that row, or it spells a category in a new way. Scale the "
                "columns and normalize the categories, or keep the model file."
            )
            if is_pipeline:
                hint = (
                    "skl2onnx converts some options only approximately, such as sublinear_tf, and "
                    "rounds some steps to float32. Change that step, or use widemargin.save."
                )
            location = f"row {row} of X" if is_user_input else "a generated row"
            raise FormatError(
                f"The ONNX model's {name} would differ from this model's: {actual[row]} and not "
                f"{expected[row]}, for {location}. {hint}"
            )


def _generate_rows(model: DecisionModel) -> Matrix:
    """Return random rows between the support vectors, where the boundary is. None ties exactly."""
    rng = np.random.default_rng(0)
    feature_count = model.estimator.n_features_in_
    row_count = min(BATCH_ROW_COUNT, MAX_GENERATED_VALUES // feature_count + 1)
    if model.is_precomputed or not len(model.support):
        return rng.normal(size=(row_count, feature_count))
    pairs = rng.integers(len(model.support), size=(2, row_count))
    start, end = (to_dense(model.vectors[indices]) for indices in pairs)
    fractions = rng.random((row_count, 1)) ** 3  # mostly near a vector, for narrow kernels
    jitter = 0.01 * start.std(axis=0) * rng.random(start.shape) * (start != 0)
    return start + (end - start) * fractions + jitter


def _generate_table(columns: list[dict[str, Any]]) -> dict[str, Any]:
    """Return random columns on the scale of the training data, with missing and unseen values."""
    rng = np.random.default_rng(0)
    table = {}
    for column in columns:
        if column["kind"] == "number":
            values = column["center"] + column["scale"] * rng.normal(size=BATCH_ROW_COUNT)
            if column["asinh_scale"]:
                values = column["fill_value"] + column["asinh_scale"] * np.sinh(values)
            values[rng.random(BATCH_ROW_COUNT) < 0.02] = np.nan
        elif column["kind"] in CATEGORICAL_KINDS:
            texts = np.array([*build_category_codes(column), "never seen"], object)
            values = rng.choice(texts, BATCH_ROW_COUNT)
        else:
            indices = get_input_indices(column)
            row_count = min(BATCH_ROW_COUNT, MAX_GENERATED_VALUES // indices.max(initial=1) + 1)
            values = np.zeros((row_count, indices.max() + 1))
            values[:, indices] = rng.uniform(-1, 1, (row_count, len(indices))) * column["scales"]
        table[column["name"]] = values
    return table


def _extract_input(table: Any, column: dict[str, Any], dtype: Any) -> NDArray[Any]:
    """Return a column of a data frame or a dict, as the graph's input for it."""
    name, kind = column["name"], column["kind"]
    try:
        cells = table if kind == "features" and type(table) is not dict else table[name]
        if kind in CATEGORICAL_KINDS:
            return np.array(list(map(_format_category, cells)), object)
        return to_dense(cells, None).astype(dtype)
    except Exception as error:  # each data frame library has a different one for an absent column
        raise ValueError(
            f"X must be a data frame or a dict that has the {kind} column {name!r}, as the ONNX "
            "model will be given it."
        ) from error


def _format_category(cell: Any) -> str:
    """Return `cell` as a CSV file would hold it. A missing value makes integers float."""
    if isinstance(cell, float | np.floating) and not is_missing(cell):
        return str(float(cell)).removesuffix(".0")
    return "" if is_missing(cell) else str(cell)


def _create_source(table: Any, first_column: dict[str, Any]) -> Any:
    """Return `table` as input for the model: LIBSVM text if it was trained on such a file."""
    if first_column["kind"] != "features":
        return table
    X = _extract_input(table, first_column, np.float64)[:, get_input_indices(first_column)]
    indices = first_column["indices"]
    lines = (" ".join(["0", *map("{}:{}".format, indices, row, strict=True)]) for row in X)
    return io.BytesIO("\n".join(lines).encode())
