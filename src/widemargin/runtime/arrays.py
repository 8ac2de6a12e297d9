"""Array type aliases, and array utilities that every layer uses."""

from ctypes import addressof, c_char
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float64]
type Matrix = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
type Floats = NDArray[Any]  # float32 or float64
type Precision = type[np.float32] | type[np.float64]
# A validated matrix: float64 in C order, or CSR with sorted indices and no duplicate entries.
type FeatureMatrix = Any


def to_dense(array: Any, dtype: Any = np.float64) -> Matrix:
    """Convert a sparse matrix or an array-like to an ndarray. `dtype=None` keeps the dtype."""
    return np.asarray(array.toarray() if hasattr(array, "toarray") else array, dtype)


def make_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view, so that Numba compiles one specialisation for every caller."""
    view = array.view()
    view.setflags(write=False)
    return view


def allocate_aligned(size: int, precision: Precision, allocator: Any = np.empty) -> Floats:
    """Allocate `size` values on a 64-byte boundary, so that no SIMD load spans two cache lines."""
    buffer = allocator(size + 16, precision)
    start = -addressof(c_char.from_buffer(buffer)) % 64 // buffer.itemsize
    return buffer[start : start + size]


def find_max(values: NDArray[Any]) -> Any:
    """Return `values.max()` as a Python scalar, in a third of the time for a small array."""
    return values.item(values.argmax())


def find_min(values: NDArray[Any]) -> Any:
    """As `find_max`, for `values.min()`."""
    return values.item(values.argmin())


def compute_offsets(sizes: NDArray[Any]) -> Indices:
    """Return CSR-style offsets: 0, followed by the cumulative sum of `sizes`."""
    offsets = np.zeros(len(sizes) + 1, np.intp)
    np.add.accumulate(sizes, 0, np.intp, offsets[1:])
    return offsets


def compute_sizes(offsets: Indices) -> Indices:
    """Return the length of each segment. This is the inverse of `compute_offsets`."""
    return offsets[1:] - offsets[:-1]


def concatenate_ranges(starts: Indices, sizes: Indices) -> Indices:
    """Concatenate `range(starts[k], starts[k] + sizes[k])` for every k."""
    offsets = compute_offsets(sizes)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(sizes)
