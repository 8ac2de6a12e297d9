"""Transfers between the host and the device, kernel launches, and out-of-memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from widemargin.gram.base import RaggedIndices
from widemargin.runtime.arrays import Indices, compute_sizes
from widemargin.runtime.memory import TooLargeError

BYTES_PER_DENSE_VALUE = 32  # the rows, a float64 and two float16 operands, and temporaries


class DeviceIndices(NamedTuple):
    """`RaggedIndices` on the device. The host keeps a copy of the offsets, to size launches."""

    indices: Tensor
    offsets: Tensor
    host_offsets: Indices

    @classmethod
    def from_host(cls, ragged: RaggedIndices, device: torch.device) -> Self:
        indices, offsets = upload(device, *ragged)
        return cls(indices, offsets, ragged.offsets)

    @property
    def max_size(self) -> int:
        return int(compute_sizes(self.host_offsets).max())

    def take(self, positions: Tensor) -> "DeviceIndices":
        """Return the entries at the ascending `positions`, each in its original group."""
        offsets = torch.searchsorted(positions, self.offsets)
        return DeviceIndices(self.indices[positions], offsets, *download(offsets))


def upload(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """Copy int64 and float64 arrays to the device, in one asynchronous transfer."""
    sizes = [array.size + array.size % 2 for array in arrays]  # Triton prefers 16-byte alignment
    staging = torch.empty(sum(sizes), dtype=torch.int64, pin_memory=device.type == "cuda")
    host_values = staging.numpy()
    start = 0
    for array, size in zip(arrays, sizes, strict=True):
        host_values[start : start + array.size].view(array.dtype).reshape(array.shape)[...] = array
        start += size
    parts = staging.to(device, non_blocking=True).split_with_sizes(sizes)
    return [
        (part.view(torch.float64) if array.dtype.kind == "f" else part)[: array.size].view(
            array.shape
        )
        for part, array in zip(parts, arrays, strict=True)
    ]


def download(*tensors: Tensor) -> list[NDArray[Any]]:
    """Copy tensors to pinned host memory, with one synchronisation."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.current_stream(tensors[0].device).synchronize()
    return [copy.numpy() for copy in copies]


def launch(
    kernel: Any, grid: tuple[int, ...], out: Tensor, *arguments: Any, **options: Any
) -> None:
    """Run a Triton kernel, whose first parameter is `out`, on the device that holds `out`."""
    if min(grid):
        with torch.cuda.device_of(out):
            kernel[grid](out, *arguments, enable_fp_fusion=True, **options)


def as_tensor(array: Any) -> Tensor:
    """Return a tensor that shares the memory of a tensor or a CuPy array."""
    if isinstance(array, Tensor):
        return array.detach()
    is_reversed = min(array.strides, default=0) < 0  # PyTorch has no negative strides
    return torch.from_dlpack(array.copy() if is_reversed else array)


def upload_rows(X: Any, device: torch.device) -> Tensor:
    """Return an array, a sparse matrix or a tensor as dense float64 rows on the device."""
    if isinstance(X, Tensor):
        return X.to(device, torch.float64)
    if not sp.issparse(X):
        return torch.from_numpy(np.require(X, requirements=["C", "W"])).to(device).double()
    required_bytes = BYTES_PER_DENSE_VALUE * X.shape[0] * X.shape[1]
    if required_bytes > (device_bytes := get_memory_bytes(device)):
        raise TooLargeError(
            f"A GPU stores sparse X as dense rows. X of shape {X.shape} needs about "
            f"{required_bytes / 2**30:,.1f} GiB there, and {device} has "
            f"{device_bytes / 2**30:,.1f} GiB. Pass device='cpu', which keeps X sparse."
        )
    entries = X.tocoo()
    rows, columns, values = upload(
        device, *(axis.astype(np.int64) for axis in entries.coords), entries.data.astype(np.float64)
    )
    return values.new_zeros(X.shape).index_put_((rows, columns), values)


def get_memory_bytes(device: torch.device) -> float:
    return (
        torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else np.inf
    )


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Replace PyTorch's out-of-memory error with one that names the remedies."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TooLargeError(
            f"The GPU ran out of memory. It holds X at up to {BYTES_PER_DENSE_VALUE} bytes per "
            "value, and up to cache_size megabytes more. Reduce cache_size, free the memory of "
            "other tensors, train on a sample, or pass device='cpu'."
        ) from error
