"""Validation of X and `sample_weight`, and their conversion to float64.

scikit-learn's `validate_data` takes longer than a one-row prediction, so numeric arrays, CSR
matrices and data frames that need no conversion bypass it.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.utils.validation import check_array, validate_data

from widemargin.runtime.arrays import FeatureMatrix, Matrix, Vector, find_max, find_min, to_dense
from widemargin.runtime.dask_detection import check_not_dask
from widemargin.runtime.devices import to_host
from widemargin.runtime.memory import check_memory

CHUNK_VALUES = 2**18  # converted to float64 at once, so that the copy stays in the CPU cache
MIN_CHUNK_ROWS = 64  # so that a chunk of a column-major X fills whole cache lines
NUMERIC_KINDS = "fiub"
_FLOAT_DTYPES = np.dtype(np.float64), np.dtype(np.float32)


def check_feature_matrix(
    estimator: Any, X: Any, reset: bool, keep_float32: bool = False
) -> FeatureMatrix:
    """Return X as a finite float64 array or canonical CSR matrix.

    With `reset`, record its feature count and names on `estimator`. Otherwise they must match.
    With `keep_float32`, a dense float32 array keeps its dtype.
    """
    return _check_values(_check_features(estimator, X, reset), keep_float32)


def check_and_multiply(estimator: Any, X: Any, W: Any) -> Matrix:
    """Return `check_feature_matrix(estimator, X, reset=False) @ W`, in one pass over X.

    A non-finite value makes its row's product non-finite, so X is searched only in that case.
    """
    X = _check_features(estimator, X, reset=False)
    if sp.issparse(W):  # the product skips some values of X
        return to_dense(_check_values(X) @ W)
    product = _check_sparse_indices(X) @ W if sp.issparse(X) else _multiply_dense(X, W)
    if not np.isfinite(product).all():
        _check_values(X)
    return product


def check_weights(sample_weight: Any, row_count: int, require_positive: bool = True) -> Vector:
    """Return a nonnegative weight for each row. With `require_positive`, all zeros are an error."""
    if sample_weight is None:
        return np.ones(row_count)
    check_not_dask("fit", sample_weight, "sample_weight")
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    weights: Vector
    if type(sample_weight) is np.ndarray and sample_weight.dtype.kind in NUMERIC_KINDS:
        weights = np.asarray(sample_weight, np.float64)
    else:
        weights = check_array(
            to_host(sample_weight),
            ensure_2d=False,
            dtype=np.float64,
            ensure_all_finite=False,
            ensure_min_samples=0,
            input_name="sample_weight",
        )
    if weights.shape != (row_count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {row_count} rows. "
            "Pass one weight for each row."
        )
    if np.count_nonzero(is_valid := (weights >= 0) & (weights < np.inf)) < row_count:
        row = is_valid.argmin()
        raise ValueError(
            f"sample_weight is {weights[row]} at row {row}. A weight is a row's number of "
            "repetitions, so it cannot be negative, NaN or infinite."
        )
    if require_positive and not np.count_nonzero(weights):
        raise ValueError("Every sample weight is zero. Give at least one row a positive weight.")
    return weights


def _multiply_dense(X: NDArray[Any], W: Matrix) -> Matrix:
    product = np.empty((len(X), *W.shape[1:]))
    chunk_size = max(CHUNK_VALUES // X.shape[1], MIN_CHUNK_ROWS)
    has_zero_weight = np.count_nonzero(W) < W.size
    with np.errstate(invalid="ignore"):
        for start in range(0, len(X), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = np.asarray(X[rows], np.float64)
            np.matmul(chunk, W, product[rows])
            if has_zero_weight and not np.isfinite(chunk).all():  # BLAS may skip NaN * 0
                product[rows] = np.nan
    return product


def _check_features(estimator: Any, X: Any, reset: bool) -> Any:
    """Return X as a numeric array or float64 CSR matrix, without reading its values."""
    fitted = vars(estimator)
    names = None
    if type(X) is not np.ndarray and _is_data_frame(X):
        X, names = _unwrap_numeric_frame(X, None if reset else fitted.get("feature_names_in_", ()))
    if _needs_no_conversion(X) and (names or "feature_names_in_" not in fitted):
        if reset:
            estimator.n_features_in_ = X.shape[1]
        if reset and names:
            estimator.feature_names_in_ = np.array(names, object)
    else:
        check_not_dask(estimator, X, "X")
        options = {"accept_sparse": "csr", "dtype": np.float64, "ensure_all_finite": False}
        try:
            X = validate_data(estimator, to_host(X), reset=reset, **options)
        except (TypeError, ValueError):
            if _is_data_frame(X):
                _check_numeric_columns(X, None if reset else fitted.get("feature_names_in_"))
            raise
    # The count is unknown if the user assigned the coefficients.
    if X.shape[1] != fitted.get("n_features_in_", X.shape[1]):
        raise ValueError(
            f"X has {X.shape[1]} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input. Pass the columns that it was fitted on."
        )
    return X


def _needs_no_conversion(X: Any) -> bool:
    if type(X) is np.ndarray:
        return X.dtype.kind in NUMERIC_KINDS and X.ndim == 2 and X.size > 0
    is_csr = type(X) in (sp.csr_array, sp.csr_matrix) and X.dtype == np.float64
    return is_csr and X.ndim == 2 and 0 not in X.shape


def _is_data_frame(X: Any) -> bool:
    return type(X).__name__ == "DataFrame" and hasattr(X, "to_numpy")


def _unwrap_numeric_frame(frame: Any, expected_names: Any) -> tuple[Any, list[str] | None]:
    """Return the values and column names of a valid pandas or Polars frame, or `frame, None`."""
    names = list(frame.columns)
    if expected_names is None:
        has_valid_names = set(map(type, names)) == {str} and len(set(names)) == len(names)
    else:
        has_valid_names = names == list(expected_names)
    if has_valid_names and _needs_no_conversion(values := frame.to_numpy()):
        return values, names
    return frame, None


def _check_numeric_columns(frame: Any, expected_names: Any) -> None:
    """Raise an error that names the non-numeric columns among `expected_names`, or among all."""
    names = [n for n in frame.columns if expected_names is None or n in list(expected_names)]
    if invalid_names := [name for name in names if not _is_numeric(frame[[name]])]:
        raise ValueError(
            f"X must hold only numbers, and these columns do not: {invalid_names}. Drop them, "
            "encode them, for instance with sklearn.preprocessing.OneHotEncoder, or pass the "
            "frame to widemargin.fit_table."
        )


def _is_numeric(frame: Any) -> bool:
    try:
        check_array(frame, dtype=np.float64, ensure_all_finite=False, ensure_min_samples=0)
    except (TypeError, ValueError):
        return False
    return all(getattr(dtype, "kind", "") not in ("m", "M") for dtype in frame.dtypes)


def _check_values(X: Any, keep_float32: bool = False) -> FeatureMatrix:
    """Return X as a C-contiguous float64 array or canonical CSR matrix of finite values."""
    if isinstance(X, np.ndarray):
        if X.dtype not in (_FLOAT_DTYPES if keep_float32 else _FLOAT_DTYPES[:1]):
            X = _copy_contiguous(X, np.float64)
        elif not X.flags.c_contiguous:
            X = _copy_contiguous(X, X.dtype)
        values = X = np.asarray(X)  # without a subclass, such as `np.memmap`
    else:
        X = _check_sparse_indices(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        values = X.data
    if values.size and not find_min(np.isfinite(values)):
        entries = sp.coo_array(X)
        (invalid,) = (~np.isfinite(entries.data)).nonzero()
        first = invalid[0]
        raise ValueError(
            f"Input X contains {'NaN' if np.isnan(entries.data[first]) else 'infinity'} at row "
            f"{entries.row[first]}, column {entries.col[first]} ({len(invalid)} values are not "
            "finite). Drop those rows, or impute the values, for instance with "
            "sklearn.impute.SimpleImputer."
        )
    return X


def _copy_contiguous(X: NDArray[Any], dtype: Any) -> NDArray[Any]:
    check_memory(8 * X.size, "X in float64", "Pass fewer rows at a time, or a sparse X.")
    return np.ascontiguousarray(X, dtype)


def _check_sparse_indices(X: Any) -> Any:
    """Return a view of the CSR matrix X, whose indices must be within its shape."""
    # A new object, because SciPy caches `has_canonical_format` even after the arrays are edited.
    view = type(X)((X.data, X.indices, X.indptr), shape=X.shape)
    unsigned = view.indices.view(f"u{view.indices.itemsize}")  # a negative index becomes huge
    is_descending = np.count_nonzero(view.indptr[1:] < view.indptr[:-1])
    if is_descending or (len(unsigned) and find_max(unsigned) >= X.shape[1]):
        raise ValueError(
            f"The sparse matrix X is malformed: its indices do not fit its shape {X.shape}. "
            "Construct it again."
        )
    return view
