"""Our graphs as a part of skl2onnx's, with the outputs that it gives scikit-learn's SVMs."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import skl2onnx
from onnx import TensorProto
from skl2onnx.common import data_types
from sklearn.base import is_classifier

from widemargin.formats.files import FormatError
from widemargin.formats.onnx.graph import DOUBLE, ML_DOMAIN, STRING, Graph, Tensor
from widemargin.formats.onnx.kernels import build_scores
from widemargin.formats.onnx.outputs import add_outputs
from widemargin.formats.validation import check_exportable

ALIAS = "WidemarginEstimator"
OPTIONS = {"zipmap": [True, False]}
MIN_OPSET = 13  # ReduceSum and Unsqueeze take their axes as an input
TENSOR_TYPES: dict[int, Any] = {
    TensorProto.FLOAT: data_types.FloatTensorType,
    TensorProto.DOUBLE: data_types.DoubleTensorType,
    TensorProto.INT64: data_types.Int64TensorType,
    TensorProto.BOOL: data_types.BooleanTensorType,
    TensorProto.STRING: data_types.StringTensorType,
}


@dataclass
class Adapter:
    """The three steps in which skl2onnx converts `estimator`."""

    estimator: Any

    def declare_outputs(self, scope: Any, inputs: list[Any]) -> list[Any]:
        if len(inputs) != 1:
            raise FormatError(
                f"{type(self.estimator).__name__} takes one matrix, and skl2onnx has "
                f"{len(inputs)} inputs for it. Pass an array as X, or add a ColumnTransformer."
            )
        if not self._get_alias():  # skl2onnx accepts options only for a registered class
            skl2onnx.update_registered_converter(
                type(self.estimator),
                ALIAS,
                self.set_output_shapes,
                self.add_nodes,
                parser=_parse_estimator,
                options=OPTIONS,
            )
        outputs = self._build_graph(Graph(), inputs[0]).outputs
        names = ["label", "scores"] if len(outputs) > 1 else ["variable"]
        if is_classifier(self.estimator):
            names = ["label", "probabilities"]
        types = [TENSOR_TYPES[output.type.tensor_type.elem_type]() for output in outputs]
        for tensor_type, output in zip(types, outputs, strict=True):
            tensor_type.shape = [dim.dim_value or None for dim in output.type.tensor_type.shape.dim]
        if names == ["variable"] and len(types[0].shape) == 1:
            types[0].shape = [None, 1]
        if self._uses_zipmap(scope, outputs):
            names = ["output_label", "output_probability"]
            row_type = data_types.DictionaryType(type(types[0])([]), data_types.FloatTensorType([]))
            types[1] = data_types.SequenceType(row_type)
        return list(map(scope.declare_local_variable, names, types, strict=True))

    def set_output_shapes(self, operator: Any) -> None:
        """Do nothing, because `declare_outputs` has set the shapes."""

    def add_nodes(self, scope: Any, operator: Any, container: Any) -> None:
        if (opset := container.target_opset) < MIN_OPSET:
            raise FormatError(f"target_opset is {opset}. Pass {MIN_OPSET} or higher.")
        prefix = scope.get_unique_variable_name(ALIAS)  # distinct from the default prefix
        graph = self._build_graph(Graph(prefix=prefix, opset=opset), operator.inputs[0])
        for variable, output in zip(operator.outputs, graph.outputs, strict=True):
            value = Tensor(graph, output.name)
            if isinstance(variable.type, data_types.SequenceType):
                is_text = graph.outputs[0].type.tensor_type.elem_type == STRING
                key = "classlabels_strings" if is_text else "classlabels_int64s"
                labels = {key: self.estimator.classes_.tolist()}
                value = value.cast(TensorProto.FLOAT).apply("ZipMap", domain=ML_DOMAIN, **labels)
            elif len(variable.type.shape) > len(output.type.tensor_type.shape.dim):
                value = value.unsqueeze(1)
            else:
                value = value.apply("Identity")
            graph.nodes[-1].output[0] = variable.full_name
        graph.copy_to_container(container)

    def _build_graph(self, graph: Graph, variable: Any) -> Graph:
        float_type = DOUBLE
        if not isinstance(variable.type, data_types.DoubleTensorType):
            float_type = TensorProto.FLOAT
        X = Tensor(graph, variable.full_name).cast(DOUBLE)
        if hasattr(self.estimator, "transform"):  # ARDScaler
            scaled = (X - self.estimator.offset_) * self.estimator.scale_
            graph.add_output(scaled, float_type, ["rows", self.estimator.n_features_in_])
        else:
            model = check_exportable(self.estimator, "ONNX")
            add_outputs(model, build_scores(model, X), None, float_type)
        # skl2onnx names the outputs, so ours must not collide with its names.
        for output in graph.outputs:
            (node,) = (node for node in graph.nodes if node.output[0] == output.name)
            node.output[0] = output.name = f"{graph.prefix}/{output.name}"
        return graph

    def _get_alias(self) -> str | None:
        with suppress(RuntimeError):
            return skl2onnx.get_model_alias(type(self.estimator))
        return None

    def _uses_zipmap(self, scope: Any, outputs: list[Any]) -> bool:
        """Return whether the probabilities are a dict for each row, as skl2onnx's default is."""
        return (
            self._get_alias() == ALIAS  # under `patch_sklearn`, skl2onnx adds its own ZipMap
            and outputs[-1].name.endswith("probabilities")
            and outputs[0].type.tensor_type.elem_type in (TensorProto.INT64, STRING)
            and len(outputs[0].type.tensor_type.shape.dim) == 1
            and scope.get_options(self.estimator, {"zipmap": True})["zipmap"]
        )


def _parse_estimator(scope: Any, model: Any, inputs: list[Any], custom_parsers: Any = None) -> Any:
    return skl2onnx.parse_sklearn_submodel(scope, model, inputs, custom_parsers, alias=ALIAS)
