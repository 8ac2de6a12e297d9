"""The methods by which skl2onnx converts an estimator that it does not know.

They need no registration, so they work whichever of the two libraries is imported first.
"""

from collections.abc import Callable
from typing import Any


class OnnxProtocolMixin:
    def onnx_parser(self) -> Callable[..., Any]:
        """Return the function with which skl2onnx declares this estimator's outputs.

        Returns
        -------
        callable
            It takes skl2onnx's `scope` and `inputs`.
        """
        return self._create_onnx_adapter().declare_outputs

    def onnx_shape_calculator(self) -> Callable[..., Any]:
        """Return the function with which skl2onnx infers the shapes of this estimator's outputs.

        Returns
        -------
        callable
            It takes skl2onnx's `operator`.
        """
        return self._create_onnx_adapter().set_output_shapes

    def onnx_converter(self) -> Callable[..., Any]:
        """Return the function with which skl2onnx adds this estimator's nodes to a graph.

        Returns
        -------
        callable
            It takes skl2onnx's `scope`, `operator` and `container`.
        """
        return self._create_onnx_adapter().add_nodes

    def _create_onnx_adapter(self) -> Any:
        from widemargin.formats.onnx.adapter import Adapter  # it imports skl2onnx

        return Adapter(self)
