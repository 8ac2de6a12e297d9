"""Dask inputs, and comparisons of a cluster's fit with a local one."""

import dask.array as da
import numpy as np
from samples import compute_scores
from sklearn.base import clone


def to_dask(array, chunk_size=700):
    return da.from_array(array, (chunk_size, *array.shape[1:]), asarray=False)


def to_uncomputable_dask(array):
    """Return a Dask array like `array`, which fails the test if a chunk is computed."""

    def fail_chunk(chunk):
        raise AssertionError("a chunk was computed")

    return da.from_array(array, 50).map_blocks(fail_chunk, meta=array[:0])


def generate_weights(row_count):
    return np.random.default_rng(1).choice([0, 0.5, 1, 3], row_count)


def fit_both_ways(model, X, y, weights=None):
    """Return `model` fitted on the cluster, with each input chunked differently, and locally."""
    columns = to_dask(y, 450), None if weights is None else to_dask(weights, 1000)
    return clone(model).fit(to_dask(X), *columns), clone(model).fit(X, y, weights)


def assert_scores_close(actual, expected, X, tol=1e-5):
    """Two models within `tol` of optimal have scores within a small multiple of it."""
    np.testing.assert_allclose(
        compute_scores(actual, X), compute_scores(expected, X), rtol=0, atol=8 * tol
    )
