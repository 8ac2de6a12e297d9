"""One-vs-one labels from a fraction of the kernel values.

A class that wins all its pairs has the most votes, whatever the other pairs' scores. Those
class_count - 1 scores involve its own support vectors, but few of each other class's. So each row
tests one candidate class at a time, in the order of a cheap linear classifier's scores.
"""

from functools import cached_property

import numpy as np

from widemargin.gram.base import Gram, RaggedIndices, round_up_to_padding
from widemargin.runtime.arrays import Floats, Indices, Matrix, Vector, compute_offsets
from widemargin.runtime.parallel import ThreadPool, single_threaded_blas

MIN_ROWS_PER_CLASS = 100  # fewer do not fill the panels, or repay the setup
MAX_COLUMN_FRACTION = 0.55  # of the support vectors, in a mean candidate's pairs
MAX_WEIGHT_VALUES = 2**24
MAX_CANDIDATES = 6  # for one row
# The ranking classifier is a ridge regression on the kernel values of a few support vectors.
LANDMARK_FRACTION, MAX_LANDMARKS = 0.04, 256
FIT_ROWS_PER_LANDMARK = 24
RELATIVE_RIDGE = 1e-7


class Tournament:
    """`weights[output, support vector]` is in LIBSVM's layout, with classes at `class_offsets`."""

    def __init__(self, gram: Gram, weights: Matrix, class_offsets: Indices) -> None:
        self._gram = gram
        self._weights = weights
        self.class_count = class_count = len(class_offsets) - 1
        self._labels = np.arange(class_count).repeat(np.diff(class_offsets))
        outputs = np.arange(class_count - 1)
        self._opponents = outputs + (outputs >= np.arange(class_count)[:, None])  # [class, output]
        self._column_count = weights.shape[1] + np.count_nonzero(weights)  # over all candidates

    def is_worthwhile(self, row_count: int) -> bool:
        """Whether it is faster than computing all the scores of `row_count` rows."""
        return (
            row_count >= MIN_ROWS_PER_CLASS * self.class_count
            and self._column_count < MAX_COLUMN_FRACTION * self.class_count * len(self._labels)
            and self._column_count * self.class_count < MAX_WEIGHT_VALUES
        )

    def find_winners(
        self, gram: Gram, intercepts: Vector, error_bounds: Vector, thread_pool: ThreadPool
    ) -> Indices:
        """Return the class that certainly wins all its pairs for each row of `gram`, or -1.

        `error_bounds` holds each row's float32 error in the sum over one class.
        """
        pair_intercepts = np.zeros((self.class_count, self.class_count))
        pair_intercepts[np.triu_indices(self.class_count, 1)] = intercepts
        intercepts = np.take_along_axis(pair_intercepts - pair_intercepts.T, self._opponents, 1)
        rows = np.arange(len(error_bounds))
        winners = np.full(len(rows), -1)
        all_rows = RaggedIndices.from_array(rows)
        priorities = gram.multiply(all_rows, *self._ranking_model, np.float32, thread_pool).T
        for _ in range(MAX_CANDIDATES):
            candidates = priorities.argmax(axis=1)
            order = candidates.argsort()
            rows, candidates = rows[order], candidates[order]
            groups = RaggedIndices(rows, candidates.searchsorted(np.arange(self.class_count + 1)))
            margins = gram.multiply(groups, *self._candidate_models, np.float32, thread_pool).T
            margins += intercepts[candidates]
            thresholds = 2 * error_bounds[rows]  # each margin has two sums
            min_margins = margins.min(axis=1)
            has_won = min_margins > thresholds
            winners[rows[has_won]] = candidates[has_won]

            # Only a class that has not yet lost a pair remains a candidate.
            lost = np.flatnonzero(min_margins < -thresholds)
            rows, candidates, margins = rows[lost], candidates[lost], margins[lost]
            penalties = np.full((len(lost), self.class_count), np.inf)
            opponent_penalties = np.where(margins < 0, margins, np.inf)
            np.put_along_axis(penalties, self._opponents[candidates], opponent_penalties, 1)
            priorities = priorities[order[lost]] - penalties
            has_candidate = (priorities > -np.inf).any(axis=1)
            rows, priorities = rows[has_candidate], priorities[has_candidate]
            if not len(rows):
                break
        return winners

    @cached_property
    def _candidate_models(self) -> tuple[RaggedIndices, Floats]:
        """Each class's columns, and their weights in its margin over each opponent."""
        labels = self._labels
        vectors = np.arange(len(self._labels))
        columns, weights = [], []
        for candidate, opponents in enumerate(self._opponents):
            is_candidate = labels == candidate
            outputs = np.minimum(candidate - (labels < candidate), self.class_count - 2)
            opposing_weights = self._weights[outputs, vectors]
            candidate_vectors, opposing = (
                np.flatnonzero(is_candidate),
                np.flatnonzero(opposing_weights * ~is_candidate),
            )
            matrix = np.zeros((len(opponents), len(candidate_vectors) + len(opposing)), np.float32)
            matrix[:, : len(candidate_vectors)] = self._weights[:, candidate_vectors]
            positions = opponents.searchsorted(labels[opposing])
            matrix[positions, len(candidate_vectors) + np.arange(len(opposing))] = opposing_weights[
                opposing
            ]
            matrix[:candidate] *= -1  # a positive score favours a pair's first class
            columns.append(np.concatenate([candidate_vectors, opposing]))
            weights.append(matrix)
        offsets = compute_offsets(np.array(list(map(len, columns))))
        return RaggedIndices(np.concatenate(columns), offsets), np.hstack(weights)

    @cached_property
    def _ranking_model(self) -> tuple[RaggedIndices, Matrix]:
        """The landmarks, and their weights in a fit to the support vectors' class indicators."""
        vector_count = len(self._labels)
        landmark_count = min(int(LANDMARK_FRACTION * vector_count) + 1, MAX_LANDMARKS)
        landmarks, rows = (
            RaggedIndices.from_array(np.arange(count) * vector_count // count)
            for count in (landmark_count, min(FIT_ROWS_PER_LANDMARK * landmark_count, vector_count))
        )
        block = np.empty((landmark_count, round_up_to_padding(len(rows.indices))), np.float32)
        self._gram.compute_block(rows, landmarks, block, ThreadPool())
        features = block[:, : len(rows.indices)].astype(np.float64)
        indicators = self._labels[rows.indices, None] == np.arange(self.class_count)
        with single_threaded_blas():
            normal_matrix = features @ features.T
            ridge = RELATIVE_RIDGE * normal_matrix.diagonal().mean() + 1e-300
            normal_matrix[np.diag_indices(landmark_count)] += ridge
            return landmarks, np.linalg.solve(normal_matrix, features @ indicators).T
