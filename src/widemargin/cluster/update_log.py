"""Cluster-wide keys for the dual variables, and the log of those that the solver has updated."""

from typing import Any, NamedTuple

import numpy as np

from widemargin.cluster.partitioning import concatenate_fields, take_rows
from widemargin.gram.base import RaggedIndices
from widemargin.runtime.arrays import FeatureMatrix, Indices, Mask, Vector

# From its high bits down, a key holds a variable's segment, its shard, and its index in the shard.
SHARD_SHIFT = 36
SEGMENT_SHIFT = 52


def encode_keys(segments: Indices, shard_index: int, indices: Indices) -> Indices:
    return segments << SEGMENT_SHIFT | shard_index << SHARD_SHIFT | indices


def decode_keys(keys: Indices, shard_index: int) -> tuple[Mask, Indices]:
    """Return a mask of the `keys` in shard `shard_index`, and their indices in that shard."""
    is_local = keys % (1 << SEGMENT_SHIFT) >> SHARD_SHIFT == shard_index
    return is_local, keys[is_local] % (1 << SHARD_SHIFT)


def group_by_segment(keys: Indices, segment_count: int, group_size: int = 1) -> RaggedIndices:
    """Group the positions of `keys`, which are sorted by segment, `group_size` segments each."""
    offsets = (keys >> SEGMENT_SHIFT).searchsorted(np.arange(0, segment_count + 1, group_size))
    return RaggedIndices(np.arange(len(keys)), offsets)


def merge_by_key(records: list[Any]) -> Any:
    """Concatenate named tuples of arrays, and sort the rows by the field `keys`."""
    merged = concatenate_fields(records)
    return take_rows(merged, merged.keys.argsort(kind="stable"))


class VariableUpdates(NamedTuple):
    keys: Indices
    beta: Vector  # the new values
    delta_beta: Vector
    X: FeatureMatrix  # the variables' rows


class UpdateLog:
    """Every variable that has been updated, which is the current model. False while empty."""

    def __init__(self) -> None:
        self._entries: list[VariableUpdates] = []
        self._uncompacted_count = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def append(self, updates: VariableUpdates) -> None:
        self._entries.append(updates._replace(delta_beta=abs(updates.delta_beta)))
        self._uncompacted_count += len(updates.keys)
        if self._uncompacted_count > 2 * len(self._entries[0].keys):
            self.compact()

    def compact(self) -> VariableUpdates:
        """Return each variable's latest value, sorted by key, with its summed `abs(delta_beta)`."""
        if self._uncompacted_count:
            keys, beta, steps, X = concatenate_fields(self._entries)
            unique_keys, reversed_indices, inverse = np.unique(
                keys[::-1], return_index=True, return_inverse=True
            )
            latest = len(keys) - 1 - reversed_indices
            cumulative_step = np.bincount(inverse, steps[::-1]).astype(np.float64)
            self._entries = [VariableUpdates(unique_keys, beta[latest], cumulative_step, X[latest])]
            self._uncompacted_count = 0
        return self._entries[0]
