"""The CUDA back end: fused Triton kernels on PyTorch tensors. Only a call on a GPU imports it."""

from widemargin.gpu import state  # noqa: F401  (registers the solver's overloads)
from widemargin.gpu.gram import DeviceRows
from widemargin.gpu.prediction import get_device_expansion
from widemargin.gpu.tensors import as_tensor

__all__ = ["DeviceRows", "as_tensor", "get_device_expansion"]
