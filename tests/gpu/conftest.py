"""The GPU tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
from importlib.util import find_spec

import pytest

HAS_GPU = False
if find_spec("torch") and find_spec("triton"):
    import torch

    HAS_GPU = torch.cuda.is_available()
    if not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device():
    """The estimators' `device` parameter."""
    return "cuda" if HAS_GPU else "torch:cpu"


@pytest.fixture
def torch_device():
    return "cuda:0" if HAS_GPU else "cpu"


@pytest.fixture(params=["numpy", "torch", *["cupy"] * bool(HAS_GPU and find_spec("cupy"))])
def convert(request, torch_device):
    """A function that converts a NumPy array to each library's type, on the device."""
    if request.param == "torch":
        return lambda array: torch.as_tensor(array, device=torch_device)
    return __import__(request.param).asarray
