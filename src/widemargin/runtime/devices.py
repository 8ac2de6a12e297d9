"""Device names, and the arrays of GPU libraries, which are imported only when needed."""

import re
from functools import cache
from typing import Any

DEVICE_NAME = re.compile(r"cpu|torch:cpu|(?:cupy:|torch:)?cuda(?::([0-9]{1,3}))?")


class DeviceError(RuntimeError):
    """The requested device, or a library that it needs, is missing."""


def get_array_library(data: Any) -> str | None:
    """Return "cupy" or "torch" for an array of that library, and otherwise None."""
    return _find_library(data.__class__)


@cache
def _find_library(array_type: type) -> str | None:
    packages = {str(base.__module__).partition(".")[0] for base in array_type.__mro__}
    return next((name for name in ("cupy", "torch") if name in packages), None)


def to_host(data: Any) -> Any:
    """Convert a CuPy array or a tensor to NumPy. Return anything else unchanged."""
    library = get_array_library(data)
    if library is None:
        return data
    if library == "cupy":
        return data.get()
    data = data.detach().cpu()
    return (data.double() if data.is_floating_point() else data).numpy()  # e.g. bfloat16


def get_array_device(data: Any) -> str | None:
    """Return the name of the GPU that holds `data`, or None if it is in host memory."""
    library = get_array_library(data)
    if library == "cupy":
        return f"cuda:{data.device.id}"
    return str(data.device) if library == "torch" and data.is_cuda else None


def resolve_device(name: str) -> str | None:
    """Return PyTorch's name for a `DEVICE_NAME`, or None to use the CPU solver.

    Raises DeviceError if the device is not available.
    """
    device, error = _probe_device(name)
    if error:
        raise DeviceError(
            f"device={name!r} is not available ({error}). A GPU needs NVIDIA's driver and "
            "widemargin's `gpu` extra (pip install '.[gpu]'). To use the CPU, pass device='cpu'."
        )
    return device


@cache  # including failures, since a model on a missing device asks at each prediction
def _probe_device(name: str) -> tuple[str | None, str | None]:
    if name == "cpu" or not (match := DEVICE_NAME.fullmatch(name)):
        return None, None
    try:
        import torch
        import triton

        if name == "torch:cpu":  # only Triton's interpreter runs kernels on CPU tensors
            return ("cpu" if triton.knobs.runtime.interpret else None), None
        index = int(match[1]) if match[1] else torch.cuda.current_device()
        if torch.cuda.get_device_capability(index) < (8, 0):
            return None, "Triton needs compute capability 8.0 or higher"
        return f"cuda:{index}", None
    except Exception as error:  # its type depends on what is missing
        return None, str(error).strip().partition("\n")[0] or repr(error)
