"""The device of a fit or a prediction: the one that `device` names, or else the one holding X."""

from typing import Any

import numpy as np

from widemargin.kernels import Kernel
from widemargin.runtime.devices import DeviceError, get_array_device, resolve_device

MAX_HOST_PREDICTION_ROWS = 8  # the CPU predicts these sooner than a kernel launch returns


def select_fit_device(estimator: Any, X: Any) -> str | None:
    """Return the device's name, or None for the CPU. Refuse a fit that cannot run there."""
    device = _resolve_device(estimator, X)
    if device and (description := _describe_unsupported_kernel(estimator.kernel)):
        raise ValueError(
            f"{type(estimator).__name__} cannot use {description} on a GPU, which evaluates a "
            "kernel's formula on numeric rows. Pass device='cpu'."
        )
    return device


def select_prediction_device(model: Any, X: Any) -> str | None:
    """As `select_fit_device`, but use the CPU wherever the device is missing or unsuitable."""
    if type(X) is np.ndarray and (not model.device or X.shape[:1] <= (MAX_HOST_PREDICTION_ROWS,)):
        return None
    if "coef_" in vars(model) or _describe_unsupported_kernel(model.kernel_):
        return None
    try:
        return _resolve_device(model, X)
    except DeviceError:
        return None


def _resolve_device(estimator: Any, X: Any) -> str | None:
    name = estimator.device or get_array_device(X)
    return resolve_device(name) if name else None


def _describe_unsupported_kernel(kernel: Any) -> str | None:
    if isinstance(kernel, Kernel):
        return None if kernel.takes_tables else f"the {type(kernel).__name__} kernel"
    if callable(kernel):
        return "a function as its kernel"
    return "a precomputed kernel" if kernel == "precomputed" else None
