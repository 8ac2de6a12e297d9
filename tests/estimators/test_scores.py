import numpy as np
import pytest
from sklearn.metrics import accuracy_score, r2_score

from widemargin.estimators.scores import compute_accuracy, compute_r2

METRICS = [(compute_accuracy, accuracy_score), (compute_r2, r2_score)]


@pytest.mark.parametrize(("compute_score", "reference"), METRICS)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("class_count", [1, 4])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_score_matches_scikit_learn(compute_score, reference, dtype, class_count, is_weighted):
    generator = np.random.default_rng(0)
    y = generator.integers(class_count, size=50).astype(dtype)
    predicted = generator.integers(4, size=50).astype(np.float64)
    weights = generator.random(50) if is_weighted else None
    expected = reference(y, predicted, sample_weight=weights)
    assert compute_score(y, predicted, weights) == pytest.approx(expected, rel=1e-12)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("compute_score", [compute_accuracy, compute_r2])
@pytest.mark.parametrize("y", [[0, 1, np.nan], [0, 1, np.inf], [0, 1]], ids=str)
def test_invalid_targets_raise(compute_score, y):
    with pytest.raises(ValueError, match=r"NaN|infinity|inconsistent"):
        compute_score(np.array(y), np.zeros(3), None)


def test_accuracy_rejects_continuous_targets():
    with pytest.raises(ValueError, match="continuous"):
        compute_accuracy(np.array([0, 1, 0.5]), np.zeros(3), None)
