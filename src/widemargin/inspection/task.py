"""The rule that infers from a target's values whether it is a classification or a regression."""

from typing import Literal

import numpy as np

from widemargin.runtime.arrays import Vector

type Task = Literal["classification", "regression"]

MAX_CLASS_COUNT = 100  # for data prepared for a learner, where classes are usually numbered
MAX_NONCONSECUTIVE_CLASS_COUNT = 5
MIN_MEAN_CLASS_SIZE = 5


def infer_task(values: Vector, max_class_count: int = MAX_CLASS_COUNT) -> tuple[Task, str]:
    """Return the task of a numeric target, and the reason as a clause that starts with "because".

    Two distinct values are classes. So are up to `max_class_count` integers that are nearly
    consecutive and average `MIN_MEAN_CLASS_SIZE` rows each. NaN is a missing value.
    """
    values = values[~np.isnan(values)]
    distinct = np.unique(values).astype(np.float64)
    distinct_count = len(distinct)
    if distinct_count <= 2:
        return "classification", "because the target has two values"
    if (
        (distinct == distinct.round()).all()
        and distinct_count <= min(max_class_count, len(values) / MIN_MEAN_CLASS_SIZE)
        and (
            distinct_count <= MAX_NONCONSECUTIVE_CLASS_COUNT
            or np.ptp(distinct) < 2 * distinct_count
        )
    ):
        return "classification", f"because the target has only {distinct_count} whole numbers"
    return "regression", f"because the target has {distinct_count:,} different numbers"


def is_regression(task: str) -> bool:
    """Validate `task`, and return whether it is "regression"."""
    if task not in ("classification", "regression"):
        raise ValueError(f"task must be 'classification' or 'regression', not {task!r}.")
    return task == "regression"
