"""Multiclass strategies: the binary problems, the layout of their coefficients, and voting.

An *output* is a row of the coefficient matrix `dual_coef_`. A *function* is one problem's decision
function. They coincide except in one-vs-one, where a function uses parts of two outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from widemargin.kernels.inputs import select_sparse_columns
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Indices,
    Matrix,
    Vector,
    compute_offsets,
    compute_sizes,
    concatenate_ranges,
    to_dense,
)
from widemargin.runtime.jit import jit_no_refcount
from widemargin.runtime.memory import check_memory

BYTES_PER_PAIR = 200  # of bookkeeping, before any pair is solved
CHUNK_SCORES = 2**20  # the most scores to hold at once


class MulticlassStrategy(ABC):
    """A set of problems over the rows of a training set, which are sorted by class."""

    sizes: Indices  # the number of samples of each problem
    output_count: int
    pairwise = False
    shares_rows = False  # whether the problems have the same rows in the same order

    def count_per_group(self, rows: Indices) -> Indices:
        """Count the ascending `rows` in each group of `CoefficientLayout`."""
        return np.array([len(rows)])

    @abstractmethod
    def gather_samples(self, problems: slice) -> tuple[Indices, Vector, Indices]:
        """Return the row index, target and output of each sample of `problems`, concatenated."""


class SingleProblem(MulticlassStrategy):
    """One problem on all the rows."""

    def __init__(self, y: Vector) -> None:
        self._y = y
        self.sizes = np.array([len(y)])
        self.output_count = 1

    def gather_samples(self, problems: slice) -> tuple[Indices, Vector, Indices]:
        return np.arange(len(self._y)), self._y, np.zeros(len(self._y), np.intp)


class MultiOutput(MulticlassStrategy):
    """A problem and an output for each column of `Y[row, output]`, on all the rows."""

    shares_rows = True

    def __init__(self, Y: Matrix) -> None:
        self._Y = Y
        row_count, self.output_count = Y.shape
        self.sizes = np.full(self.output_count, row_count)

    def gather_samples(self, problems: slice) -> tuple[Indices, Vector, Indices]:
        outputs = np.arange(self.output_count)[problems]
        rows = np.tile(np.arange(len(self._Y)), len(outputs))
        return rows, self._Y[:, problems].T.flatten(), outputs.repeat(len(self._Y))


class OneVsOne(MulticlassStrategy):
    """A problem for each pair of classes i < j, in which i is positive.

    Class i's coefficients go to output j - 1 and class j's to output i, as in LIBSVM.
    """

    pairwise = True

    def __init__(self, class_sizes: Indices) -> None:
        class_count = len(class_sizes)
        check_memory(
            BYTES_PER_PAIR * class_count**2 / 2,
            f"One-vs-one on {class_count:,} classes",
            "Use fewer classes, or multi_class='ovr'.",
        )
        self._class_sizes = class_sizes
        self._class_offsets = compute_offsets(class_sizes)
        first, second = np.less.outer(np.arange(class_count), np.arange(class_count)).nonzero()
        self.pairs = np.array([first, second]).T
        self.sizes = class_sizes[first] + class_sizes[second]
        self.output_count = class_count - 1

    def count_per_group(self, rows: Indices) -> Indices:
        return compute_sizes(rows.searchsorted(self._class_offsets))

    def gather_samples(self, problems: slice) -> tuple[Indices, Vector, Indices]:
        classes = self.pairs[problems].ravel()
        outputs = (self.pairs[problems, ::-1] - (1, 0)).ravel()
        signs = np.where(outputs >= classes, 1.0, -1.0)
        sizes = self._class_sizes[classes]
        rows = concatenate_ranges(self._class_offsets[classes], sizes)
        return rows, signs.repeat(sizes), outputs.repeat(sizes)


class OneVsRest(MulticlassStrategy):
    """A problem and an output for each class, in which it is positive and all others negative."""

    def __init__(self, class_sizes: Indices) -> None:
        self._class_sizes = class_sizes
        self.sizes = np.full(len(class_sizes), class_sizes.sum())
        self.output_count = len(class_sizes)

    def gather_samples(self, problems: slice) -> tuple[Indices, Vector, Indices]:
        offsets = compute_offsets(self._class_sizes)
        positions = np.arange(offsets[-1])
        classes = np.arange(self.output_count)[problems]
        rows = (offsets[classes, None] + positions) % len(positions)  # the positive class first
        signs = np.where(positions < self._class_sizes[classes, None], 1.0, -1.0)
        return rows.ravel(), signs.ravel(), classes.repeat(len(positions))


class CoefficientLayout(NamedTuple):
    """Maps a coefficient matrix `[output, support vector]` to decision functions.

    A *group* is a run of support vectors with a separate kernel sum: one class if `is_grouped`,
    and otherwise all of them.
    """

    counts: Indices  # of each class's support vectors, which are sorted by class
    pairwise: bool
    is_dense: bool = False  # whether every pair has a row of coefficients, as after `compress`

    @property
    def is_grouped(self) -> bool:
        return self.pairwise and not self.is_dense

    @property
    def group_offsets(self) -> Indices:
        if self.is_grouped:
            return compute_offsets(self.counts)
        return np.array([0, sum(self.counts.tolist())])

    def compute_scores(self, sums: Matrix, intercepts: Vector) -> Matrix:
        """Return `scores[function, row]` from the kernel sums `sums[output, group, row]`."""
        if sums.shape[:2] == (1, 1):  # broadcasting takes twice as long on one row
            return sums[0] + intercepts.item()
        if not self.is_grouped:
            return sums[:, 0] + intercepts[:, None]
        scores = np.empty((len(intercepts), sums.shape[2]))
        _compute_pair_scores(sums, np.array(intercepts), scores)
        return scores

    def expand_coefficients(self, coef: Matrix) -> Any:
        """Return the coefficients as `[function, support vector]`, sparse if `is_grouped`."""
        if not self.is_grouped:
            return coef
        strategy = OneVsOne(self.counts.astype(np.intp))
        columns, _, outputs = strategy.gather_samples(slice(None))
        offsets = compute_offsets(strategy.sizes)
        shape = len(strategy.sizes), coef.shape[1]
        return sp.csr_array((coef[outputs, columns], columns, offsets), shape)

    def compute_linear_weights(self, coef: Matrix, vectors: FeatureMatrix) -> FeatureMatrix:
        """Return `w[function, feature]` for the linear kernel, sparse if `vectors` is."""
        coef = self.expand_coefficients(coef)
        if not sp.issparse(vectors):
            return coef @ vectors
        # SciPy's product allocates a dense row, so unused features are removed first.
        features = np.unique(vectors.indices)
        w = sp.csr_array(coef) @ select_sparse_columns(vectors, features)
        return sp.csr_array((w.data, features[w.indices], w.indptr), (w.shape[0], vectors.shape[1]))


def evaluate_linear(
    X: FeatureMatrix,
    w: FeatureMatrix,
    intercepts: Vector,
    postprocess: Callable[[Matrix], NDArray[Any]],
) -> NDArray[Any]:
    """Return the concatenation of `postprocess(scores[function, row])` over chunks of X."""
    if sp.issparse(X) and sp.issparse(w) and X.shape[1] > X.nnz + w.nnz:
        features = np.unique(X.indices)  # as in `compute_linear_weights`
        X = select_sparse_columns(X, features)
        w = select_sparse_columns(w, features)

    def evaluate_chunk(chunk: FeatureMatrix) -> NDArray[Any]:
        return postprocess(np.add(to_dense(w @ chunk.T), intercepts[:, None], order="C"))

    chunk_size = max(1, CHUNK_SCORES // len(intercepts))
    if X.shape[0] <= chunk_size:
        return evaluate_chunk(X)
    starts = range(0, X.shape[0], chunk_size)
    return np.concatenate([evaluate_chunk(X[start : start + chunk_size]) for start in starts])


def compute_class_scores(scores: Matrix, class_count: int, break_ties: bool = True) -> Matrix:
    """Return one-vs-one votes `[class, row]` from `scores[pair, row]`.

    `break_ties` adds each class's summed scores, mapped into (-1/3, 1/3) as in scikit-learn.
    """
    votes = np.zeros((class_count, scores.shape[1]))
    _count_votes(scores, bool(break_ties), votes, np.zeros(votes.shape))
    return votes


def find_certain_labels(
    scores: Matrix, error_bounds: Vector, class_count: int, pairwise: bool
) -> Indices:
    """Return each row's predicted class index, or -1 if an error of `error_bounds[row]` in each
    kernel sum could change it."""
    if len(scores) == 1:
        return np.where(abs(scores[0]) > error_bounds, scores[0] > 0, -1)
    if pairwise:
        min_scores = np.full((class_count, len(error_bounds)), np.inf)
        _compute_min_pair_scores(scores, min_scores)
        class_indices = min_scores.argmax(axis=0)
        margins = min_scores.max(axis=0)
    else:
        second, first = np.partition(scores, -2, axis=0)[-2:]
        class_indices = scores.argmax(axis=0)
        margins = first - second
    return np.where(margins > 2 * error_bounds, class_indices, -1)  # each margin has two sums


@jit_no_refcount
def _compute_pair_scores(sums: Matrix, intercepts: Vector, scores: Matrix) -> None:
    pair = 0
    for i in range(sums.shape[1]):
        for j in range(i + 1, sums.shape[1]):
            intercept = intercepts[pair]
            for row in range(sums.shape[2]):
                scores[pair, row] = sums[j - 1, i, row] + sums[i, j, row] + intercept
            pair += 1


# In the next two loops, each class of a pair has a separate inner loop so that LLVM vectorises it.


@jit_no_refcount
def _compute_min_pair_scores(scores: Matrix, min_scores: Matrix) -> None:
    """Lower `min_scores[class, row]` to the class's smallest score against any other class."""
    class_count, row_count = min_scores.shape
    pair = 0
    for i in range(class_count):
        for j in range(i + 1, class_count):
            for row in range(row_count):
                min_scores[i, row] = min(min_scores[i, row], scores[pair, row])
            for row in range(row_count):
                min_scores[j, row] = min(min_scores[j, row], -scores[pair, row])
            pair += 1


@jit_no_refcount
def _count_votes(scores: Matrix, break_ties: bool, votes: Matrix, score_sums: Matrix) -> None:
    class_count, row_count = votes.shape
    pair = 0
    for i in range(class_count):
        for j in range(i + 1, class_count):
            for row in range(row_count):
                votes[i, row] += scores[pair, row] >= 0
                score_sums[i, row] += scores[pair, row]
            for row in range(row_count):
                votes[j, row] += scores[pair, row] < 0
                score_sums[j, row] -= scores[pair, row]
            pair += 1
        if break_ties:
            for row in range(row_count):
                votes[i, row] += score_sums[i, row] / (3 * (abs(score_sums[i, row]) + 1))
