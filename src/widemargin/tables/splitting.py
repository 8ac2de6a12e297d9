"""Cross-validation folds that keep groups together and, given times, test on later rows."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold

from widemargin.runtime.arrays import Indices, Vector
from widemargin.tables.dataset import count_second_class
from widemargin.tables.errors import format_list, quote

type Fold = tuple[Indices, Indices]  # training and test indices

FOLD_COUNT = 5
MIN_REGRESSION_FOLD_SIZE = 3  # test rows, below which R squared is mostly noise
MIN_PERIOD_SIZE = 5  # test rows in a fold of a time split
MIN_SAMPLED_CLASS_SIZE = 10
MIN_REPEATED_FRACTION = 0.02  # of the rows, from which new rows are expected to repeat them too
# Of the groups with rows both in a test period and before it, one in this many is tested.
SHARED_GROUP_STRIDE = 3


@dataclass(frozen=True)
class Split:
    """How a table's rows are divided for scoring, tuning and calibration.

    Rows with the same entry in `groups` are never on both sides of a fold. If `times` is given,
    each fold's test rows are later than all of its training rows.
    """

    y: Vector
    stratified: bool
    seed: int
    groups: Indices
    times: Vector | None = None
    group_columns: tuple[str, ...] = ()
    time_column: str | None = None
    reason: str = ""

    @property
    def kind(self) -> str:
        return "time" if self.time_column else "group" if self.group_columns else "random"

    def describe(self) -> dict[str, Any]:
        """Return the `split` entry of a model's summary."""
        methods = [f"by time in {quote(self.time_column)}"] if self.time_column else []
        if self.group_columns:
            methods.append(f"by group in {format_list(map(quote, self.group_columns))}")
        description = f"Rows are split {' and '.join(methods) or 'at random'}, {self.reason}."
        repeat_count = len(self.groups) - len(np.unique(self.groups))
        if repeat_count and not self.group_columns:
            description += f" Equal rows stay on one side ({repeat_count:,} repeated)."
        return {
            "kind": self.kind,
            "time_column": self.time_column,
            "group_columns": list(self.group_columns),
            "reason": self.reason,
            "description": description,
        }

    def create_scoring_folds(self) -> list[Fold]:
        """Return the folds of the whole table, or none if it is too small for this split."""
        folds = self._create_folds(np.arange(len(self.y)), FOLD_COUNT)
        tunable = [fold for fold in folds if self._count_scorable_folds(fold[0]) >= 2]
        # Periods can be skipped, but skipping a random or group fold could leave a class untested.
        return tunable if self.time_column or len(tunable) == len(folds) else []

    def create_tuning_folds(self, rows: Indices) -> list[Fold]:
        """Return folds of indices into `rows`, each of which can be trained and scored.

        If no such fold respects the times, they are ignored, and then the groups too. That can
        select worse parameters, but it cannot inflate the held-out score.
        """
        untimed = replace(self, times=None, seed=self.seed + 1)
        ungrouped = replace(untimed, groups=np.arange(len(self.y)))
        for split in (untimed if self.times is None else self, untimed, ungrouped):
            folds = split._create_folds(rows, self._count_scorable_folds(rows))
            folds = [fold for fold in folds if all(self._is_scorable(rows[side]) for side in fold)]
            if folds:
                break
        return folds

    def assign_calibration_folds(self, rows: Indices) -> Indices | None:
        """Return each row's calibration fold, or None if the rows are independent."""
        if self.times is not None and not self.group_columns:  # consecutive periods
            ranks = np.sort(self.times[rows]).searchsorted(self.times[rows])
            return ranks * FOLD_COUNT // len(rows)
        if len(np.unique(self.groups[rows])) == len(rows):
            return None
        return self._assign_group_folds(rows, FOLD_COUNT)

    def has_repeated_rows(self, rows: Indices) -> bool:
        """Return whether many of `rows` are copies of each other, and not equal by chance."""
        repeat_count = len(rows) - len(np.unique(self.groups[rows]))
        return not self.group_columns and repeat_count > MIN_REPEATED_FRACTION * len(rows)

    def subsample_rows(self, rows: Indices, max_count: int) -> Indices:
        """Return about `max_count` of `rows`, stratified, with some rows of every class."""
        if len(rows) <= max_count:
            return rows
        rows = np.random.default_rng(self.seed).permutation(rows)
        selected = np.zeros(len(rows), bool)
        selected[np.linspace(0, len(rows) - 1, max_count).astype(np.intp)] = True
        if self.stratified:
            rows = rows[self.y[rows].argsort(kind="stable")]
            y = self.y[rows].astype(np.intp)
            rare = np.bincount(y, selected)[y] < MIN_SAMPLED_CLASS_SIZE
            selected[rare] = (np.arange(len(y)) - y.searchsorted(y) < MIN_SAMPLED_CLASS_SIZE)[rare]
        return np.sort(rows[selected])

    def _count_scorable_folds(self, rows: Indices) -> int:
        if self.stratified:
            return min(FOLD_COUNT, count_second_class(self.y[rows]))
        return min(FOLD_COUNT, len(rows) // MIN_REGRESSION_FOLD_SIZE)

    def _is_scorable(self, rows: Indices) -> bool:
        return self._count_scorable_folds(rows) >= 1

    def _create_folds(self, rows: Indices, fold_count: int) -> list[Fold]:
        if self.times is not None:
            folds = _create_forward_folds(self.times[rows], self.groups[rows], fold_count)
        else:
            fold_indices = self._assign_group_folds(rows, fold_count)
            folds = [(fold_indices != k, fold_indices == k) for k in range(fold_count)]
        return [
            (np.flatnonzero(train), np.flatnonzero(test)) for train, test in folds if test.any()
        ]

    def _assign_group_folds(self, rows: Indices, fold_count: int) -> Indices:
        """Return each row's fold. Groups are stratified by the rarest class that they contain.

        `StratifiedGroupKFold` is not used, because it loops over the groups in Python.
        """
        group_ids, groups = np.unique(self.groups[rows], return_inverse=True)
        strata = np.zeros(len(group_ids), np.intp)
        if self.stratified:
            y = self.y[rows].astype(np.intp)
            rarity_ranks = (-np.bincount(y)).argsort(kind="stable").argsort()
            np.maximum.at(strata, groups, rarity_ranks[y])
        fold_count = min(fold_count, len(group_ids))
        fold_indices = np.zeros(len(group_ids), np.intp)
        if fold_count >= 2:
            splitter = StratifiedKFold if np.bincount(strata).max() >= fold_count else KFold
            folds = splitter(fold_count, shuffle=True, random_state=self.seed % 2**32)
            with warnings.catch_warnings():  # `fit_table` gives a warning that names the class
                warnings.filterwarnings("ignore", "The least populated class")
                for fold_index, (_, test) in enumerate(folds.split(strata, strata)):
                    fold_indices[test] = fold_index
        return fold_indices[groups]


def _create_forward_folds(times: Vector, groups: Indices, fold_count: int) -> list[Any]:
    """Return training and test masks that test each period of the later half on earlier rows.

    Equal times are in one period. A group with rows on both sides keeps those of one side only.
    """
    period_count = np.clip(len(times) // 2 // MIN_PERIOD_SIZE, 1, fold_count)
    start_ranks = np.linspace(len(times) / 2, len(times), period_count, endpoint=False)
    starts = np.sort(times)[start_ranks.astype(np.intp)]
    # If one time fills the earlier half, the first period starts at the next.
    starts = starts.clip(times[times > times.min()].min(initial=np.inf))
    periods = np.unique(starts).searchsorted(times, side="right")
    folds = []
    for period in range(1, periods.max() + 1):
        train, test = periods < period, periods == period
        shared_groups = np.intersect1d(groups[train], groups[test])
        tested_groups = shared_groups[period % SHARED_GROUP_STRIDE :: SHARED_GROUP_STRIDE]
        train &= ~np.isin(groups, tested_groups)
        folds.append((train, test & ~np.isin(groups, groups[train])))
    return folds
