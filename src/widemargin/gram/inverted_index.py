"""A standard kernel between one query row and many indexed rows, which are stored by feature.

For sparse rows such as text, a tile costs a term for each of the query's nonzeros, and the index
only for those that both rows have. It also serves a few queries, which cannot fill a panel.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from widemargin.gram.base import round_up_to_padding
from widemargin.gram.elementwise import ELEMENTWISE_BYTES, apply_elementwise
from widemargin.gram.microkernels import Term
from widemargin.gram.preprocessing import PreprocessedRows
from widemargin.runtime.arrays import Floats, Indices, Matrix, Vector, allocate_aligned
from widemargin.runtime.costs import SECONDS_PER_INDEXED_VALUE
from widemargin.runtime.jit import jit_inline, jit_no_refcount, jit_reassociate
from widemargin.runtime.parallel import ThreadPool, map_slices
from widemargin.runtime.simd import REGISTER_BYTES

# The cost of one term, relative to a term of a sparse tile.
POSTING_COST = 12 if REGISTER_BYTES == 64 else 6
DENSE_COST = 1.2


def is_faster_than_tiles(rows: PreprocessedRows) -> bool:
    """Return whether an inverted index is cheaper than the tiles for two typical `rows`."""
    if rows.columns is None:
        return False
    frequencies = np.bincount(rows.columns) / len(rows.norm_terms)
    term_costs = np.minimum(POSTING_COST * frequencies, DENSE_COST)
    return bool(frequencies @ term_costs < frequencies.sum())


class InvertedIndex(NamedTuple):
    """A rare feature has a posting list, in CSC layout. A frequent one has a dense vector."""

    values: Floats
    offsets: Indices
    row_indices: NDArray[np.uint32]
    dense_slots: Indices  # each feature's row of `dense_values`, or -1
    dense_values: Floats
    norm_terms: Floats

    @classmethod
    def from_rows(
        cls, rows: PreprocessedRows, indices: Indices | slice, feature_count: int
    ) -> Self:
        """Index the sparse `rows[indices]`."""
        shape = len(rows.norm_terms), feature_count
        norm_terms = rows.norm_terms[indices]
        postings = sp.csr_array((rows.values, rows.columns, rows.offsets), shape)[indices].tocsc()
        is_frequent = np.diff(postings.indptr) * POSTING_COST > DENSE_COST * len(norm_terms)
        frequent = is_frequent.nonzero()[0]
        dense_values = postings[:, frequent].T.toarray("C")
        dense_slots = np.full(feature_count, -1)
        dense_slots[frequent] = np.arange(len(frequent))
        offsets, row_indices = postings.indptr.astype(np.intp), postings.indices.astype(np.uint32)
        return cls(postings.data, offsets, row_indices, dense_slots, dense_values, norm_terms)

    def write_columns(
        self,
        queries: PreprocessedRows,
        term: Term,
        kernel_type: int,
        degree: int,
        query_indices: Indices,
        out: Floats,
        thread_pool: ThreadPool,
    ) -> None:
        """Write the kernel between `queries[query_indices[k]]` and the indexed rows to `out[k]`."""
        buffer_size = round_up_to_padding(len(self.norm_terms)) + ELEMENTWISE_BYTES

        def write_chunk(chunk: slice) -> None:
            buffer = allocate_aligned(buffer_size, out.dtype.type, np.zeros)
            _write_rows(
                self, queries, term, kernel_type, degree, query_indices[chunk], buffer, out[chunk]
            )

        map_slices(thread_pool, len(out), out.size * SECONDS_PER_INDEXED_VALUE, write_chunk)

    def multiply(
        self,
        queries: PreprocessedRows,
        term: Term,
        kernel_type: int,
        degree: int,
        weights: Matrix,
        group_offsets: Indices,
    ) -> Matrix:
        """Return `sums[output, group, query]`, the weighted sums over groups of indexed rows."""
        sums = np.empty((len(weights), len(group_offsets) - 1, len(queries.norm_terms)))
        buffer = np.empty(len(self.norm_terms) + ELEMENTWISE_BYTES // 8)
        _sum_rows(self, queries, term, kernel_type, degree, weights, group_offsets, buffer, sums)
        return sums


@jit_inline
def _compute_term(term: Term, x: float, z: float) -> float:
    """Return the product, or what a feature of both rows adds to the Manhattan norm terms."""
    return abs(x) + abs(z) - abs(x - z) if len(term) else x * z


@jit_inline
def _compute_kernel_row(
    index: InvertedIndex,
    queries: PreprocessedRows,
    query: int,
    term: Term,
    kernel_type: int,
    degree: int,
    out: Floats,
) -> None:
    """Write the kernel between one query and every indexed row to the start of `out`."""
    values, offsets, row_indices, dense_slots, dense_values, norm_terms = index
    row_count = len(norm_terms)
    for i in range(row_count):
        out[i] = norm_terms[i] + queries.norm_terms[query]
    for i in range(row_count, len(out)):
        out[i] = 0
    for entry in range(queries.offsets[query], queries.offsets[query + 1]):
        value = queries.values[entry]
        feature = queries.columns[entry]
        if dense_slots[feature] >= 0:
            slot = np.uintp(dense_slots[feature])
            for i in range(row_count):
                out[i] += _compute_term(term, value, dense_values[slot, i])
        else:
            for k in range(np.uintp(offsets[feature]), np.uintp(offsets[feature + 1])):
                out[row_indices[k]] += _compute_term(term, value, values[k])
    apply_elementwise(kernel_type, degree, out, 0, row_count)


@jit_no_refcount
def _write_rows(
    index: InvertedIndex,
    queries: PreprocessedRows,
    term: Term,
    kernel_type: int,
    degree: int,
    query_indices: Indices,
    buffer: Floats,
    out: Floats,
) -> None:
    for k, query in enumerate(query_indices):
        _compute_kernel_row(index, queries, query, term, kernel_type, degree, buffer)
        for i in range(out.shape[1]):
            out[k, i] = buffer[i]


@jit_reassociate
def _sum_rows(
    index: InvertedIndex,
    queries: PreprocessedRows,
    term: Term,
    kernel_type: int,
    degree: int,
    weights: Matrix,
    group_offsets: Indices,
    buffer: Vector,
    sums: Matrix,
) -> None:
    for query in range(len(queries.norm_terms)):
        _compute_kernel_row(index, queries, query, term, kernel_type, degree, buffer)
        for output in range(len(weights)):
            for group in range(len(group_offsets) - 1):
                total = 0.0
                for k in range(np.uintp(group_offsets[group]), np.uintp(group_offsets[group + 1])):
                    total += weights[output, k] * buffer[k]
                sums[output, group, query] = total
