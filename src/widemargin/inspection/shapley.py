"""Shapley values: each feature's mean marginal effect on a score, over orders of the features.

Features change from a baseline to a row's values one at a time. In any order the increments sum to
the total change in the score, so the values do too, even when the orders are only sampled.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.special import comb
from sklearn.utils import gen_batches

from widemargin.runtime.arrays import Indices, Mask, Matrix, Vector, to_dense

MAX_EXACT_PLAYERS = 8  # their 256 coalitions cost about twice as much as sampling
PERMUTATION_COUNT = 8  # each is also reversed, which makes the values exact for a quadratic score
MAX_BATCH_VALUES = 2**22  # entries of the rows that are scored at once


def compute_shapley_values(
    score: Callable[[Any], Vector], row: Any, baseline: Vector, groups: Indices, seed: int
) -> Vector:
    """Return a value for each group of features. `row` is a dense or sparse matrix of one row."""
    values = to_dense(row)[0]
    columns = np.flatnonzero((values != 0) | (baseline != 0) | (not sp.issparse(row)))
    # The players are the groups that differ from the baseline. The others have no effect.
    players = np.unique(groups[values != baseline])
    effects = np.zeros(groups.max() + 1)
    if not len(players):
        return effects
    column_players = players.searchsorted(groups[columns]).clip(max=len(players) - 1)

    def score_coalitions(coalitions: Mask) -> Vector:
        mixed = np.where(coalitions[:, column_players], values[columns], baseline[columns])
        if not sp.issparse(row):
            return score(np.ascontiguousarray(mixed))
        arrays = (
            mixed.ravel(),
            np.tile(columns, len(mixed)),
            len(columns) * np.arange(len(mixed) + 1),
        )
        return score(sp.csr_array(arrays, (len(mixed), len(values))))

    if len(players) <= MAX_EXACT_PLAYERS:
        coalitions, weights = _enumerate_coalitions(len(players))
        effects[players] = score_coalitions(coalitions) @ weights
    else:
        batch_size = max(MAX_BATCH_VALUES // len(columns), 1)
        effects[players] = _sample_permutations(score_coalitions, len(players), batch_size, seed)
    return effects


@cache
def _enumerate_coalitions(player_count: int) -> tuple[Mask, Matrix]:
    """Return `[coalition, player]`: membership, and the score's weight in Shapley's formula."""
    is_member = (np.arange(2**player_count)[:, None] >> np.arange(player_count)) % 2 == 1
    other_counts = is_member.sum(axis=1, keepdims=True) - is_member
    divisors = player_count * comb(player_count - 1, np.arange(player_count))
    return is_member, np.where(is_member, 1, -1) / divisors[other_counts]


def _sample_permutations(
    score_coalitions: Callable[[Mask], Vector], player_count: int, batch_size: int, seed: int
) -> Vector:
    """Return each player's mean increment, over random orders and their reverses."""
    ranks = np.tile(np.arange(player_count), (PERMUTATION_COUNT, 1))  # [permutation, player]
    ranks = np.random.default_rng(seed).permuted(ranks, axis=1)
    ranks = np.vstack([ranks, player_count - 1 - ranks])
    permutations, sizes = np.indices((len(ranks), player_count + 1)).reshape(2, -1)
    scores = [
        score_coalitions(ranks[permutations[batch]] < sizes[batch, None])
        for batch in gen_batches(len(sizes), batch_size)
    ]
    increments = np.diff(np.concatenate(scores).reshape(len(ranks), -1))
    return np.take_along_axis(increments, ranks, axis=1).mean(axis=0)
