"""Building a model's ONNX graph, which is returned only if it agrees with the model."""

import json
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import ModelProto, helper
from sklearn.pipeline import Pipeline

from widemargin import __version__
from widemargin.formats.onnx.check import (
    check_estimator_export,
    check_pipeline_export,
    check_table_export,
)
from widemargin.formats.onnx.columns import build_table_features
from widemargin.formats.onnx.graph import DOUBLE, IR_VERSION, OPSETS, Graph
from widemargin.formats.onnx.kernels import build_scores
from widemargin.formats.onnx.outputs import add_outputs
from widemargin.formats.onnx.pipelines import (
    build_pipeline_features,
    extract_inputs,
    generate_pipeline_input,
    split_pipeline,
)
from widemargin.formats.validation import check_exportable


def export_model(model: Any, X: Any, dtype: np.dtype[Any]) -> ModelProto:
    """Implement `to_onnx`, once onnx and onnxruntime are known to be installed."""
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64. Got {dtype}.")
    float_type = helper.np_dtype_to_tensor_dtype(dtype)
    pipeline = model if isinstance(model, Pipeline) else None
    transformers, model = split_pipeline(model)
    state = model.to_state() if hasattr(model, "to_state") else {}
    decision_model = check_exportable(state.get("estimator", model), "ONNX")
    graph = Graph()
    if state:
        features = build_table_features(graph, state, float_type)
    elif transformers:
        if X is None:
            X = generate_pipeline_input(transformers)
        else:  # so that an invalid X is not reported as a failed conversion
            transformers.transform(deepcopy(X))
        inputs = extract_inputs(transformers, X, dtype)
        features = build_pipeline_features(graph, transformers, inputs)
    else:
        shape = ["rows", getattr(model, "n_features_in_", None)]
        features = graph.add_input(float_type, shape, "X").cast(DOUBLE)
    scores = build_scores(decision_model, features)
    metadata = add_outputs(decision_model, scores, state.get("target"), float_type)
    if (names := getattr(transformers or model, "feature_names_in_", None)) is not None:
        metadata["columns"] = names.tolist()
    opsets = (OPSETS if state else {"": graph.opset}) | graph.imports
    proto = helper.make_model(
        graph.to_proto(),
        opset_imports=[helper.make_opsetid(*item) for item in opsets.items()],
        ir_version=IR_VERSION,
        producer_name="widemargin",
        producer_version=__version__,
    )
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    if state:
        check_table_export(proto, model, state, X, dtype)
    elif transformers:
        check_pipeline_export(proto, pipeline, X, inputs)
    else:
        check_estimator_export(proto, decision_model, X, dtype)
    return proto
