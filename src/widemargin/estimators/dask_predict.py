"""Lazy predictions for Dask collections. Dask is imported only once one has been passed."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from math import nan
from typing import Any, cast

import numpy as np

from widemargin.runtime.dask_detection import is_dask


def map_dask_chunks[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a prediction method to map over the chunks of a Dask X, returning a Dask array."""

    @wraps(method)
    def dispatch_method(self: Any, X: Any) -> Any:
        return _predict_lazily(self, method.__name__, X) if is_dask(X) else method(self, X)

    return cast(Method, dispatch_method)


def create_placeholder_row(X: Any) -> Any:
    """Return one row of zeros with the columns of the Dask array or frame `X`."""
    if getattr(X, "ndim", None) != 2 or np.isnan(feature_count := X.shape[1]):
        raise ValueError(
            "A Dask X must be a frame, or an array of rows by a known number of columns. "
            "Reshape it, or call its compute_chunk_sizes()."
        )
    row = np.zeros((1, feature_count))
    if not hasattr(X, "columns"):
        return row
    import pandas

    return pandas.DataFrame(row, columns=X.columns)


def _predict_lazily(estimator: Any, method_name: str, X: Any) -> Any:
    import dask
    import dask.array as da

    from widemargin.cluster.partitioning import to_delayed_chunks

    # Predicting one row gives the output's shape and dtype, and raises any validation error now.
    meta = getattr(estimator, method_name)(create_placeholder_row(X))[:0]
    snapshot = copy(estimator)  # unaffected by a later fit
    snapshot.n_jobs = snapshot.n_jobs or 1  # Dask already runs a thread per chunk
    model = dask.delayed(snapshot, traverse=False)
    outputs = [
        dask.delayed(_predict_chunk)(model, method_name, chunk, meta)
        for chunk in to_delayed_chunks(X)
    ]
    row_counts = X.chunks[0] if hasattr(X, "chunks") else [nan] * len(outputs)
    return da.concatenate(
        [
            da.from_delayed(output, (row_count, *meta.shape[1:]), meta=meta)
            for output, row_count in zip(outputs, row_counts, strict=True)
        ]
    )


def _predict_chunk(model: Any, method_name: str, X: Any, empty_output: Any) -> Any:
    return getattr(model, method_name)(X) if X.shape[0] else empty_output
