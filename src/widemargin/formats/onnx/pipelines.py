"""The transformers of a pipeline, which skl2onnx converts, and the inputs of their graph."""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from widemargin.estimators.targets import is_missing
from widemargin.formats.files import FormatError
from widemargin.formats.onnx.graph import DOUBLE, OPSETS, Graph, Tensor

DEFAULT_TOKEN_PATTERN = CountVectorizer().token_pattern
TOKEN_PATTERN = r"[\pL\pN_]{2,}"  # the same tokens, in onnxruntime's syntax
GENERATED_ROW_COUNT = 256
GENERATED_DOCUMENT_WORDS = 12


def split_pipeline(model: Any) -> tuple[Pipeline | None, Any]:
    """Return the transformers of `model`, or None if it has none, and its final estimator."""
    steps = []
    while isinstance(model, Pipeline):
        steps += [step for _, step in model.steps[:-1] if step not in (None, "passthrough")]
        model = model[-1]
    return make_pipeline(*steps) if steps else None, model


def generate_pipeline_input(transformers: Pipeline) -> Any:
    """Return random documents or rows of numbers, if that is what `transformers` take."""
    rng = np.random.default_rng(0)
    first_step = next(step for step in _iter_steps(transformers) if type(step) is not Pipeline)
    if isinstance(first_step, CountVectorizer):
        shape = GENERATED_ROW_COUNT, GENERATED_DOCUMENT_WORDS
        return list(map(" ".join, rng.choice(first_step.get_feature_names_out(), shape)))
    if not hasattr(first_step, "n_features_in_") or any(
        isinstance(step, ColumnTransformer | CountVectorizer) or hasattr(step, "categories_")
        for step in _iter_steps(transformers)
    ):
        raise ValueError(
            "This pipeline does not record the types of its columns. Pass some rows as X: "
            "to_onnx(pipeline, X)."
        )
    rows = rng.normal(size=(GENERATED_ROW_COUNT, first_step.n_features_in_))
    if isinstance(first_step, StandardScaler | RobustScaler | MinMaxScaler | MaxAbsScaler):
        return first_step.inverse_transform(rows)  # so that they have the training rows' scale
    return rows


def extract_inputs(transformers: Pipeline, X: Any, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return X as the graph's inputs: one per column if a `ColumnTransformer` reads a frame."""
    has_columns = any(isinstance(step, ColumnTransformer) for step in _iter_steps(transformers))
    if has_columns and hasattr(X, "columns"):
        return {str(name): _convert_input(X[name], dtype) for name in X.columns}
    return {"X": sp.csr_array(X).astype(dtype) if sp.issparse(X) else _convert_input(X, dtype)}


def build_pipeline_features(graph: Graph, transformers: Pipeline, inputs: dict[str, Any]) -> Tensor:
    """Add an input for each of `inputs`, and the nodes of `transformers`. Return their result."""
    try:
        with warnings.catch_warnings(action="ignore"):  # skl2onnx imports deprecated modules
            import skl2onnx
        from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
    except ImportError as error:
        raise ImportError(
            "to_onnx converts a pipeline's transformers with skl2onnx, which cannot be imported. "
            "Run: pip install skl2onnx"
        ) from error
    tensor_types = {"O": StringTensorType, "f": FloatTensorType, "d": DoubleTensorType}
    initial_types = [
        (name, tensor_types[values.dtype.char]([None, values.shape[1]]))
        for name, values in inputs.items()
    ]
    transformers = deepcopy(transformers)
    options = {}
    for step in _iter_steps(transformers):
        if isinstance(step, SimpleImputer) and isinstance(step.statistics_[0], str):
            step.missing_values = ""  # a tensor of strings has no NaN
        if isinstance(step, CountVectorizer):
            # onnxruntime's default locale, en_US, is absent from most containers.
            options[id(step)] = {"locale": "C.UTF-8"}
            if step.analyzer == "word" and step.token_pattern == DEFAULT_TOKEN_PATTERN:
                options[id(step)]["tokenexp"] = TOKEN_PATTERN
    try:
        with warnings.catch_warnings(action="ignore"):  # the export is verified afterwards
            proto = skl2onnx.convert_sklearn(
                transformers,
                initial_types=initial_types,
                target_opset=OPSETS,
                options=options,
                custom_conversion_functions={SimpleImputer: _convert_imputer},
            )
    except Exception as error:  # each converter has its own type of exception
        raise FormatError(
            f"skl2onnx cannot convert the pipeline's transformers: {str(error).strip():.400} "
            "Replace that step, apply it outside the pipeline, or use widemargin.save."
        ) from error
    graph.inputs += proto.graph.input
    graph.nodes += proto.graph.node
    graph.constants += proto.graph.initializer
    graph.imports |= {item.domain: item.version for item in proto.opset_import if item.domain}
    outputs = [Tensor(graph, output.name).cast(DOUBLE) for output in proto.graph.output]
    return graph.add_node("Concat", *outputs, axis=1)


def _convert_imputer(scope: Any, operator: Any, container: Any) -> None:
    """Convert a `SimpleImputer`. onnxruntime's Imputer operator has no float64 version."""
    from skl2onnx.common.data_types import DoubleTensorType
    from skl2onnx.operator_converters.imputer_op import convert_sklearn_imputer

    imputer = operator.raw_operator
    if not isinstance(operator.inputs[0].type, DoubleTensorType):
        convert_sklearn_imputer(scope, operator, container)
        return
    graph = Graph(prefix=scope.get_unique_variable_name("imputer"))
    X = graph.add_node(
        "Concat", *(Tensor(graph, name) for name in operator.input_full_names), axis=1
    )
    sentinel = imputer.missing_values
    is_absent = X.apply("IsNaN") if is_missing(sentinel) else X.apply("Equal", float(sentinel))
    statistics = imputer.statistics_.astype(np.float64)
    filled = is_absent.apply("Where", statistics, X).take(np.flatnonzero(~np.isnan(statistics)))
    if imputer.add_indicator:
        filled.apply("Concat", is_absent.take(imputer.indicator_.features_).cast(DOUBLE), axis=1)
    graph.nodes[-1].output[0] = operator.outputs[0].full_name
    graph.copy_to_container(container)


def _convert_input(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a matrix of `dtype`, or of strings in which a missing value is the empty string."""
    array = np.array(values, object).reshape(len(values), -1)
    is_absent = np.frompyfunc(is_missing, 1, 1)(array).astype(bool)
    if any(isinstance(value, str) for value in array.flat):
        return np.vectorize(str, [object])(np.where(is_absent, "", array))
    return np.where(is_absent, np.nan, array).astype(dtype)


def _iter_steps(step: Any) -> Iterator[Any]:
    """Yield `step` and every fitted transformer inside it, depth first."""
    if isinstance(step, Pipeline):
        children = step.steps
    elif isinstance(step, FeatureUnion):
        children = step.transformer_list
    elif isinstance(step, ColumnTransformer):
        children = step.transformers_
    else:
        children = []
    if step is not None and not isinstance(step, str):
        yield step
    for _, child, *_ in children:
        yield from _iter_steps(child)
