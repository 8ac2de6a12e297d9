"""Aligning the chunks of X, y and the weights, and hash-partitioning their rows over the workers.

Each row is sent once, to the worker that its hash selects. However the input was chunked or sorted,
each partition is then a uniform sample, and duplicate rows meet on one worker, which merges them.
"""

import zlib
from collections.abc import Callable, Sequence
from itertools import chain, islice, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from widemargin.data.rows import Entries, compute_variance, hash_rows
from widemargin.kernels.inputs import count_rows
from widemargin.runtime.arrays import FeatureMatrix, Indices, Vector, compute_offsets
from widemargin.runtime.dask_detection import is_dask
from widemargin.runtime.parallel import ThreadPool

if TYPE_CHECKING:  # prediction works without `distributed`
    from widemargin.cluster.workers import WorkerGroup


class Samples(NamedTuple):
    """Validated training rows."""

    X: FeatureMatrix
    y: Any  # regression targets, or class indices
    weights: Vector  # sample weights times class weights
    sample_weight: Vector
    row_indices: Indices  # in the whole collection


def concatenate_fields(records: Sequence[Any]) -> Any:
    """Concatenate named tuples of arrays or sparse matrices, field by field along the rows."""
    return records[0]._make(map(_concatenate_rows, zip(*records, strict=True)))


def take_rows(record: Any, indices: Indices) -> Any:
    """Index every field of the named tuple `record` by `indices`."""
    return record._make(field[indices] for field in record)


def _concatenate_rows(arrays: tuple[Any, ...]) -> Any:
    if not any(map(sp.issparse, arrays)):
        return np.concatenate(arrays)
    return sp.vstack(
        [array if sp.issparse(array) else sp.csr_array(array) for array in arrays], "csr"
    )


def to_delayed_chunks(collection: Any) -> list[Any]:
    """Return a delayed object for each block of complete rows of a Dask array or frame."""
    if hasattr(collection, "chunks"):
        collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    # Optimized separately, X and y would each recompute a shared shuffle, in different row orders.
    chunks = collection.to_delayed(optimize_graph=False)
    return chunks if isinstance(chunks, list) else list(chunks.ravel())


def read_chunks(
    workers: WorkerGroup, X: Any, columns: dict[str, Any], validate: Callable[..., Any]
) -> tuple[list[Any], int]:
    """Return futures of `validate(first_row, X, *columns)` for X's nonempty chunks, and len(X).

    Each value of `columns` is None, a scalar, an array on the client, or a Dask collection with
    any chunking. Its key names it in error messages.
    """
    client = workers.client
    delayed = [to_delayed_chunks(data) if is_dask(data) else [] for data in (X, *columns.values())]
    futures = iter(workers.track_futures(client.compute([*chain(*delayed)], optimize_graph=False)))
    X_chunks, *column_chunks = [list(islice(futures, len(chunks))) for chunks in delayed]
    offsets = _find_chunk_offsets(workers, X_chunks).tolist()
    aligned_columns = [
        _align_column(workers, name, column, chunks, offsets)
        for (name, column), chunks in zip(columns.items(), column_chunks, strict=True)
    ]
    validated = [
        client.submit(_validate_chunk, validate, start, chunk, pieces, pure=False)
        for (start, stop), chunk, *pieces in zip(
            pairwise(offsets), X_chunks, *aligned_columns, strict=True
        )
        if stop > start
    ]
    return workers.track_futures(validated), offsets[-1]


def _find_chunk_offsets(workers: WorkerGroup, chunks: list[Any]) -> Indices:
    row_counts = workers.client.gather(workers.map_tasks(count_rows, chunks))
    return compute_offsets(np.array(row_counts, np.intp))


def _align_column(
    workers: WorkerGroup, name: str, column: Any, chunks: list[Any], X_offsets: list[int]
) -> list[Any]:
    """For each chunk of X, list the (array, start, stop) pieces of `column` that match its rows.

    `chunks` holds the futures of a Dask `column`. None or a scalar is repeated as it is.
    """
    if column is None or np.isscalar(column):
        return [column] * (len(X_offsets) - 1)
    offsets: Any = _find_chunk_offsets(workers, chunks) if chunks else [0, len(column)]
    if offsets[-1] != X_offsets[-1]:
        raise ValueError(
            f"X and {name} have inconsistent numbers of samples: {X_offsets[-1]} rows and "
            f"{offsets[-1]} values. Pass one for each row."
        )
    if not chunks:
        return [
            [(values, 0, len(values))] for values in np.split(np.asarray(column), X_offsets[1:-1])
        ]
    return [
        [
            (chunks[k], int(max(start - offsets[k], 0)), int(stop - offsets[k]))
            for k in range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop))
        ]
        for start, stop in pairwise(X_offsets)
    ]


def _validate_chunk(
    validate: Callable[..., Any], first_row: int, X: Any, columns: list[Any]
) -> Any:
    def join_pieces(pieces: list[tuple[Any, int, int]]) -> Any:
        return np.concatenate([np.asarray(array)[start:stop] for array, start, stop in pieces])

    try:
        return validate(
            first_row, X, *(join_pieces(c) if isinstance(c, list) else c for c in columns)
        )
    except ValueError as error:
        location = f"In the chunk whose row 0 is row {first_row} of X: " if first_row else ""
        raise ValueError(f"{location}{error}") from None


def partition_rows(workers: WorkerGroup, chunks: list[Any]) -> tuple[int, ...]:
    """Give each actor its `Partition` of `chunks`, futures of `Samples`, and return the checksums.

    Actors that receive no rows are not called again.
    """
    split_chunks = workers.map_tasks(_split_by_hash, chunks, partition_count=len(workers.indices))
    pieces = [workers.map_tasks(itemgetter(index), split_chunks) for index in workers.indices]
    workers.create_actors(Partition, pieces)
    workers.release_futures()
    row_counts, checksums = zip(*workers.call_all(Partition.compute_fingerprint), strict=True)
    workers.indices = np.flatnonzero(row_counts).tolist()
    return checksums


def _split_by_hash(samples: Samples, partition_count: int) -> list[Samples]:
    indices = samples.weights.nonzero()[0]
    hashes = hash_rows(Entries.from_matrix(samples.X), samples.y, indices)
    destinations = hashes % np.uint64(partition_count)
    return [take_rows(samples, indices[destinations == index]) for index in range(partition_count)]


class Partition:
    """One worker's training rows."""

    def __init__(self, thread_pool: ThreadPool, index: int, pieces: list[Samples]) -> None:
        self.thread_pool = thread_pool
        self.index = index
        self.samples: Samples = concatenate_fields(pieces)

    def compute_fingerprint(self) -> tuple[int, int]:
        """Return the row count and a checksum, which shows whether a retry read the same rows."""
        checksum = 0
        for array in (*Entries.from_matrix(self.samples.X), *self.samples[1:]):
            checksum = checksum if array is None else zlib.crc32(array.data, checksum)
        return len(self.samples.y), checksum

    def compute_moments(self) -> tuple[float, float, float]:
        """Return the total sample weight, and the weighted mean and variance of X's entries."""
        X, weights = self.samples.X, self.samples.sample_weight
        mean = float((weights / weights.sum() @ X).mean())
        return float(weights.sum()), mean, compute_variance(X, np.arange(len(weights)), weights)


class PartitionedData(NamedTuple):
    """The client's handle on a training set whose rows are on `workers`."""

    workers: WorkerGroup
    shape: tuple[int, int]
    max_weight: float  # an upper bound on sample weight times class weight

    def compute_variance(self) -> float:
        """Return the weighted variance of all entries of X, by the law of total variance."""
        weights, means, variances = np.transpose(self.workers.call_all(Partition.compute_moments))
        with np.errstate(over="ignore", invalid="ignore"):
            means -= means[0]  # so that a large common offset adds no rounding error
            between_partitions = (means - np.average(means, weights=weights)) ** 2
            return float(np.average(variances + between_partitions, weights=weights))
