"""A kernel's input: validation, indexing, and the transforms of built-in kernels.

A `Kernel` takes a feature matrix or, if `takes_tables` is False, a list of objects. A kernel
function takes the caller's container with its dtype: an array, a sparse matrix, a data frame or a
list. "Rows" means any of these.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.utils import _safe_indexing, check_array  # both are in scikit-learn's public API

from widemargin.kernels.functions import _EachPair
from widemargin.runtime.arrays import FeatureMatrix, Floats, Indices, Vector, compute_offsets
from widemargin.runtime.dask_detection import check_not_dask
from widemargin.runtime.devices import to_host

type KernelFunction = Callable[[Any, Any], Any]


def is_kernel_function(kernel: Any) -> bool:
    """Return whether `kernel` is a plain callable, and not a `Kernel` or a kernel's name."""
    return callable(kernel) and not hasattr(kernel, "takes_tables")


def is_feature_matrix(X: Any) -> bool:
    """Return whether the validated rows `X` are a float64 matrix, which compiled code can read."""
    return (isinstance(X, np.ndarray) or sp.issparse(X)) and X.ndim == 2 and X.dtype == np.float64


def is_float32_matrix(X: Any) -> bool:
    """Return whether `X` is a dense float32 matrix, which standard kernels read directly."""
    return type(X) is np.ndarray and X.ndim == 2 and X.dtype == np.float32


def as_rows(kernel: Any, X: Any) -> Any:
    """Validate `X` as the input of a `Kernel` or a kernel function."""
    check_not_dask("a kernel", X, "X")
    X = to_host(X)
    if getattr(kernel, "takes_tables", False):
        return as_feature_matrix(X)
    if isinstance(X, str | bytes):
        raise ValueError("X is a single string. Pass a list with one string for each row.")
    if not is_kernel_function(kernel):
        return _as_object_list(X)
    if sp.issparse(X):
        return _sum_duplicates(X.tocsr())
    return X if getattr(X, "shape", ()) else _stack_numeric_rows(X)


def as_feature_matrix(X: Any, ensure_all_finite: bool = True) -> FeatureMatrix:
    X = check_array(
        X,
        accept_sparse="csr",
        dtype=np.float64,
        order="C",
        ensure_all_finite=ensure_all_finite,
        ensure_min_samples=0,
        input_name="X",
    )
    return _sum_duplicates(X) if sp.issparse(X) else X


def _sum_duplicates(X: Any) -> Any:
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _stack_numeric_rows(X: Any) -> Any:
    """Return a 2-D array if `X` holds equally long sequences of numbers, and otherwise a list."""
    with suppress(ValueError):  # the rows have different lengths
        if (array := np.asarray(X)).ndim == 2 and array.dtype.kind in "fiub":
            return array
    return list(X)


def _as_object_list(X: Any) -> list[Any]:
    """Return a list with one object per row. A matrix or frame must have a single column."""
    if len(getattr(X, "shape", ())) != 2:
        return list(X)
    if sp.issparse(X) or X.shape[1] != 1:
        raise ValueError(
            f"This kernel takes one object, such as a string, for each row, but X is a table "
            f"of shape {X.shape}. Pass the one column that holds them."
        )
    return list(np.asarray(X)[:, 0])


def match_row_format(X: Any, training_rows: Any) -> Any:
    """Convert new rows `X` to a float64 matrix or a list, if that is what `training_rows` is."""
    if is_feature_matrix(training_rows) and not is_feature_matrix(X):
        return as_feature_matrix(X, ensure_all_finite=False)
    if isinstance(training_rows, list) and not isinstance(X, list):
        return list(np.asarray(X))
    return X


def count_rows(X: Any) -> int:
    return len(X) if isinstance(X, list) else int(X.shape[0])


def take_rows(X: Any, indices: Indices | slice) -> Any:
    """Select rows by position, in the same type of container as `X`."""
    if isinstance(X, list):
        return X[indices] if isinstance(indices, slice) else [X[index] for index in indices]
    return X[indices] if isinstance(X, np.ndarray) or sp.issparse(X) else _safe_indexing(X, indices)


def copy_rows(X: Any) -> Any:
    return take_rows(X, np.arange(count_rows(X)))


def concatenate_rows(first: Any, second: Any) -> Any:
    """Append the rows `second` to the rows `first`."""
    second = match_row_format(second, first)
    if isinstance(first, list):
        return first + second
    if sp.issparse(first) or sp.issparse(second):
        return sp.vstack([sp.csr_array(first), sp.csr_array(second)], format="csr")
    if isinstance(first, np.ndarray):
        return np.concatenate([first, second])
    library = sys.modules[type(first).__module__.partition(".")[0]]
    if type(second) is not type(first) or not hasattr(library, "concat"):
        raise TypeError(
            f"Rows of type {type(second).__name__} cannot be appended to the earlier rows, of type "
            f"{type(first).__name__}. Pass every batch as an array, or as a pandas or Polars frame."
        )
    return library.concat([first, second])


def check_not_class(kernel: Any) -> None:
    """Reject a class, which is callable and would otherwise be taken for a kernel function."""
    if isinstance(kernel, type):
        raise ValueError(
            f"The kernel is the class {kernel.__name__}, and must be an instance of it. "
            f"Add the brackets: {kernel.__name__}()."
        )


def vectorize_kernel_function(function: KernelFunction, X: Any) -> KernelFunction:
    """Return `function` if it takes two sets of rows like `X`, or else a loop over row pairs."""
    # The row counts differ from each other and from the column count, so shapes cannot coincide.
    indices = np.zeros(5 if getattr(X, "shape", ())[1:] == (3,) else 3, np.intp)
    with suppress(Exception):  # a function of two rows can fail on two sets in any way
        block = function(take_rows(X, indices[:2]), take_rows(X, indices))
        if np.shape(block) == (2, len(indices)):
            return function
    return _EachPair(function)


def check_not_pointwise_function(function: KernelFunction, X: Any) -> None:
    """After `function` failed on sets of rows like `X`, raise if it takes single rows instead."""
    if (vectorized := vectorize_kernel_function(function, X)) is function:
        return
    first_row = take_rows(X, slice(0, 1))
    try:
        float(vectorized(first_row, first_row)[0, 0])
    except Exception:  # it also fails on single rows, so the original error is more informative
        return
    raise ValueError(
        "The kernel function takes two rows, but kernel(A, B) must take two sets of rows and "
        "return a matrix of shape (len(A), len(B)), as A @ B.T does. Rewrite it so, or wrap it: "
        "lambda A, B: np.array([[kernel(a, b) for b in B] for a in A])."
    )


def check_non_negative(X: FeatureMatrix) -> None:
    if (minimum := (X.data if sp.issparse(X) else X).min(initial=0)) < 0:
        raise ValueError(
            f"Negative values in data passed to a chi-squared kernel: X holds {minimum:g}. It "
            "compares counts or histograms. Scale with MinMaxScaler(clip=True), or use Laplacian."
        )


def check_finite_values(values: Floats) -> Floats:
    """Return kernel `values`, or raise ValueError if one is infinite or NaN."""
    if not np.isfinite(values).all():
        raise make_overflow_error()
    return values


def make_overflow_error() -> ValueError:
    return ValueError(
        "The kernel's values overflow float64, or are undefined, on this data. Scale the columns, "
        "for instance with sklearn.preprocessing.StandardScaler, or lower gamma or the degree."
    )


def expand_row_indices(offsets: Indices) -> Indices:
    """Return the row index of each entry of a CSR matrix, given its row `offsets`."""
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))


def compute_squared_norms(X: FeatureMatrix) -> Vector:
    with np.errstate(over="ignore"):
        if sp.issparse(X):  # bincount returns integers for a matrix with no entries
            return np.bincount(expand_row_indices(X.indptr), X.data**2, X.shape[0]).astype(float)
        return (X * X).sum(axis=1)


def normalize_rows(X: FeatureMatrix) -> FeatureMatrix:
    """Divide each nonzero row by its Euclidean norm."""
    norms = check_finite_values(np.sqrt(compute_squared_norms(X)))
    norms[norms == 0] = 1
    if sp.issparse(X):
        return sp.csr_array(
            (X.data / norms.repeat(np.diff(X.indptr)), X.indices, X.indptr), X.shape
        )
    return X / norms[:, None]


def select_sparse_columns(X: FeatureMatrix, columns: Indices) -> FeatureMatrix:
    """Return `X[:, columns]` for ascending `columns`, in memory independent of `X.shape[1]`."""
    positions = np.searchsorted(columns, X.indices)
    is_selected = np.append(columns, -1)[positions] == X.indices
    offsets = compute_offsets(is_selected)[X.indptr]
    shape = X.shape[0], len(columns)
    return sp.csr_array((X.data[is_selected], positions[is_selected], offsets), shape)


@dataclass(frozen=True)
class ColumnSelector:
    """A transform that selects columns by index. A negative index counts from the end."""

    indices: tuple[int, ...]
    mask_length: int | None = None  # if the indices came from a boolean mask

    @classmethod
    def from_indices(cls, columns: Any) -> Self:
        array = np.atleast_1d(columns)
        if array.ndim == 1 and array.dtype.kind == "b" and array.any():
            return cls(tuple(array.nonzero()[0].tolist()), len(array))
        if array.ndim == 1 and array.dtype.kind in "iu" and array.size:
            return cls(tuple(array.tolist()))
        raise ValueError(
            f"columns must be one or more column indices, or a mask. Got {columns!r} instead. For "
            "a slice use range(), and for a DataFrame's names use df.columns.get_indexer(names)."
        )

    def __call__(self, X: FeatureMatrix) -> FeatureMatrix:
        feature_count = X.shape[1]
        indices = np.array(self.indices)
        in_range = -feature_count <= indices.min() and indices.max() < feature_count
        if self.mask_length not in (None, feature_count) or not in_range:
            expected = (
                f"{self.mask_length} columns" if self.mask_length else f"columns {indices.tolist()}"
            )
            raise ValueError(
                f"The kernel expects {expected}, but X has {feature_count} columns, indexed from 0."
            )
        if sp.issparse(X):
            unique_indices, inverse = np.unique(indices % feature_count, return_inverse=True)
            return select_sparse_columns(X, unique_indices)[:, inverse]
        return X.take(indices, axis=1)
