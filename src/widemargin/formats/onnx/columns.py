"""The features of a table model's estimator, from an ONNX input for each column."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from widemargin.formats.files import FormatError
from widemargin.formats.onnx.graph import DOUBLE, ML_DOMAIN, STRING, Graph, Tensor

CATEGORICAL_KINDS = ("category", "boolean")
INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")


def build_table_features(graph: Graph, state: dict[str, Any], float_type: int) -> Tensor:
    """Add the inputs for a table model's `state`, and return `[row, feature]`."""
    blocks = []
    for column in state["columns"]:
        name, kind = column["name"], column["kind"]
        if kind == "number":
            texts = state["layout"]["missing"] + state["layout"]["column_missing"].get(name, [])
            sentinels = _parse_numbers(texts) + column["sentinels"]
            values = graph.add_input(float_type, ["rows"], name)
            blocks += _encode_number(values, column, sentinels, float_type)
        elif kind in CATEGORICAL_KINDS:
            blocks.append(_encode_category(graph.add_input(STRING, ["rows"], name), column))
        elif kind == "features":
            indices = get_input_indices(column)
            graph.check_capacity(8 * int(indices.max()))  # for a single row of input
            values = graph.add_input(float_type, ["rows", int(indices.max()) + 1], name)
            blocks.append(values.cast(DOUBLE).take(indices) / column["scales"])
        else:
            raise FormatError(
                f"ONNX cannot read {kind} columns as this model does, and {name!r} is one. Fit "
                "without such columns, or keep the model file."
            )
    return graph.add_node("Concat", *blocks, axis=1)


def get_input_indices(column: dict[str, Any]) -> Any:
    """Return the input's column index for each of a LIBSVM file's features."""
    return column["indices"] - int(column["indices"].all())


def build_category_codes(column: dict[str, Any]) -> dict[str, int]:
    """Return the code of each text that names a category: as in training, and common variants.

    The variants are other letter cases, and "1.0" and "nan", which a float column gives as text.
    """
    seen = column["raw_value_codes"]
    cases = () if column["case_sensitive"] else (str.lower, str.upper, str.title, str.capitalize)
    codes = {case(text): code for text, code in seen.items() if text.isascii() for case in cases}
    if not column["exact_codes"]:
        codes |= {f"{text}.0": code for text, code in seen.items() if INTEGER.fullmatch(text)}
    if "" in column["categories"]:
        codes |= dict.fromkeys(["", "nan"], column["categories"].index(""))
    return codes | seen


def _parse_numbers(texts: list[str]) -> list[float]:
    numbers = []
    for text in texts:
        with suppress(ValueError):
            numbers.append(float(text))
    return numbers


def _encode_number(
    values: Tensor, column: dict[str, Any], sentinels: list[float], float_type: int
) -> list[Tensor]:
    x = values.cast(DOUBLE).unsqueeze(1)
    is_missing = x.apply("IsNaN")
    for sentinel in sentinels:  # such as -999, rounded as the input is
        rounded = x.graph.add_constant(sentinel).cast(float_type).cast(DOUBLE)
        is_missing = is_missing.apply("Or", x.apply("Equal", rounded))
    x = is_missing.apply("Where", column["fill_value"], x)
    if column["is_clipped"]:
        x = x.apply("Clip", column["minimum"], column["maximum"])
    if column["asinh_scale"]:  # onnxruntime's Asinh supports only float32
        x = (x - column["fill_value"]) / column["asinh_scale"]
        x = x.apply("Sign") * (x.apply("Abs") + (x * x + 1).apply("Sqrt")).apply("Log")
    scaled = (x - column["center"]) / column["scale"]
    return [scaled, is_missing.cast(DOUBLE)] if column["has_missing_indicator"] else [scaled]


def _encode_category(texts: Tensor, column: dict[str, Any]) -> Tensor:
    codes = build_category_codes(column)
    table = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
    encoded = texts.apply("LabelEncoder", domain=ML_DOMAIN, default_int64=-1, **table)
    all_codes = np.arange(len(column["categories"]), dtype=np.int64)
    return encoded.unsqueeze(1).apply("Equal", all_codes).cast(DOUBLE)
