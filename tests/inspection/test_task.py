import numpy as np
import pytest

from widemargin.inspection.task import infer_task


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.5, 7.25, np.nan], "classification"),
        (np.arange(260) % 26, "classification"),
        ([10, 200, 3000] * 5, "classification"),
        ([0.5, 1.5, 2.5] * 5, "regression"),
        (np.arange(100) % 10 * 100, "regression"),  # not consecutive
        (np.arange(40) % 10, "regression"),  # four rows for each value
        (np.arange(1010) % 101, "regression"),
    ],
)
def test_task_is_inferred_from_the_distinct_values(values, expected):
    assert infer_task(np.array(values))[0] == expected


def test_max_class_count_limits_integer_classes():
    assert infer_task(np.arange(260) % 26, max_class_count=12)[0] == "regression"
