"""Variables that share a row of K share its kernel values."""

import numpy as np
import pytest

from widemargin.gram.base import RaggedIndices
from widemargin.solvers.smo.iterate import merge_repeated_indices


@pytest.mark.parametrize(
    ("indices", "offsets", "expected_indices", "expected_offsets", "expected_positions"),
    [
        ([4, 1, 4, 1, 4, 0, 4], [0, 4, 4, 7], [1, 4, 0, 4], [0, 2, 2, 4], [1, 0, 1, 0, 3, 2, 3]),
        ([], [0, 0], [], [0, 0], []),
    ],
)
def test_repeated_indices_are_merged_within_each_group(
    indices, offsets, expected_indices, expected_offsets, expected_positions
):
    groups = RaggedIndices(np.array(indices, np.intp), np.array(offsets))
    merged, positions = merge_repeated_indices(groups)
    assert merged.indices.tolist() == expected_indices
    assert merged.offsets.tolist() == expected_offsets
    assert positions.tolist() == expected_positions
