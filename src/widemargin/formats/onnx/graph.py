"""A builder of ONNX graphs from ordinary arithmetic expressions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partialmethod
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from widemargin.formats.files import FormatError

DOUBLE, INT64 = TensorProto.DOUBLE, TensorProto.INT64
BOOL, STRING = TensorProto.BOOL, TensorProto.STRING
ML_DOMAIN = "ai.onnx.ml"
OPSETS = {"": 15, ML_DOMAIN: 2}  # those of 2021, so that older runtimes can run the result
IR_VERSION = 8
MAX_CONSTANT_BYTES = 2**31 - 2**24  # a protobuf message is limited to 2 GiB


@dataclass(frozen=True)
class Tensor:
    """A named value in a graph. Each operation on it adds a node."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # so that `array * tensor` calls `__rmul__`

    def apply(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        return self.graph.add_node(op_type, self, *operands, **attributes)

    def _apply_reflected(self, op_type: str, other: Any) -> Tensor:
        return self.graph.add_node(op_type, other, self)

    __add__ = __radd__ = partialmethod(apply, "Add")
    __mul__ = __rmul__ = partialmethod(apply, "Mul")
    __sub__, __rsub__ = partialmethod(apply, "Sub"), partialmethod(_apply_reflected, "Sub")
    __truediv__, __rtruediv__ = partialmethod(apply, "Div"), partialmethod(_apply_reflected, "Div")
    __matmul__ = partialmethod(apply, "MatMul")

    def take(self, indices: Any, axis: int = 1) -> Tensor:
        indices = indices if isinstance(indices, Tensor) else np.asarray(indices, np.int64)
        return self.apply("Gather", indices, axis=axis)

    def sum(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.apply("ReduceSum", np.array([axis], np.int64), keepdims=int(keepdims))

    def max(self, axis: int, keepdims: bool = False) -> Tensor:
        if self.graph.opset < 18:  # which turned the attribute into an input
            return self.apply("ReduceMax", axes=[axis], keepdims=int(keepdims))
        return self.apply("ReduceMax", np.array([axis], np.int64), keepdims=int(keepdims))

    def argmax(self) -> Tensor:
        """Return the first index of each row's maximum, as NumPy does."""
        return self.apply("ArgMax", axis=1, keepdims=0)

    def sort(self, column_count: int) -> Tensor:
        """Sort each row in ascending order."""
        values = self.apply("TopK", np.array([column_count], np.int64), axis=1, largest=0)
        self.graph.nodes[-1].output.append(f"{values.name}/indices")  # a required output
        return values

    def unsqueeze(self, axis: int) -> Tensor:
        return self.apply("Unsqueeze", np.array([axis], np.int64))

    def cast(self, element_type: int) -> Tensor:
        return self.apply("Cast", to=element_type)


@dataclass
class Graph:
    """A graph under construction. Its values are named by `prefix` and the next of `ids`."""

    ids: Iterator[int] = field(default_factory=count)
    prefix: str = "widemargin"
    opset: int = OPSETS[""]
    nodes: list[NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)
    inputs: list[ValueInfoProto] = field(default_factory=list)
    outputs: list[ValueInfoProto] = field(default_factory=list)
    imports: dict[str, int] = field(default_factory=dict)  # the opsets of other domains
    constant_bytes: int = 0

    def create_subgraph(self) -> Graph:
        """Return an empty loop body, whose names differ from this graph's."""
        return Graph(self.ids, self.prefix, self.opset)

    def add_input(self, element_type: int, shape: Any = None, name: str = "") -> Tensor:
        name = name or self._create_name()
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return Tensor(self, name)

    def add_output(
        self, value: Tensor, element_type: int, shape: Any = None, name: str = ""
    ) -> None:
        """Add `value`, cast to `element_type`, as the next output."""
        name = name or self._create_name()
        while any(name == info.name for info in self.inputs):  # a table's column may have the name
            name += "_"
        self.nodes.append(helper.make_node("Cast", [value.name], [name], to=element_type))
        self.outputs.append(helper.make_tensor_value_info(name, element_type, shape))

    def check_capacity(self, byte_count: int) -> None:
        if self.constant_bytes + byte_count > MAX_CONSTANT_BYTES:
            raise FormatError(
                "ONNX stores the model as dense arrays of at most 2 GB, and this one is larger. "
                "Use fewer columns, a linear model, or widemargin.save."
            )

    def add_constant(self, value: Any) -> Tensor:
        """Return `value` as a tensor. Python numbers become float64."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, np.float64 if isinstance(value, int | float) else None)
        self.check_capacity(array.nbytes)
        self.constant_bytes += array.nbytes
        self.constants.append(numpy_helper.from_array(array, self._create_name()))
        return Tensor(self, self.constants[-1].name)

    def add_node(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        names = [self.add_constant(operand).name for operand in operands]
        self.nodes.append(helper.make_node(op_type, names, [self._create_name()], **attributes))
        return Tensor(self, self.nodes[-1].output[0])

    def to_proto(self) -> GraphProto:
        return helper.make_graph(
            self.nodes, "widemargin", self.inputs, self.outputs, self.constants
        )

    def copy_to_container(self, container: Any) -> None:
        """Add the constants and the nodes to a graph that skl2onnx is building."""
        container.initializers.extend(self.constants)
        for node in self.nodes:
            container.add_node(
                node.op_type,
                list(node.input),
                list(node.output),
                op_domain=node.domain,
                op_version=1 if node.domain else self.opset,
                **{item.name: helper.get_attribute_value(item) for item in node.attribute},
            )

    def _create_name(self) -> str:
        return f"{self.prefix}/{next(self.ids)}"
