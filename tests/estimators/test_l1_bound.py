import numpy as np
import pytest
import sklearn.svm
from linear_oracle import make_linear_data

from widemargin import LinearSVC, l1_min_c


@pytest.mark.parametrize("intercept", [{}, {"fit_intercept": False}], ids=str)
@pytest.mark.parametrize("classes", [2, 3])
def test_l1_min_c_is_where_the_first_coefficient_enters(intercept, classes):
    X, y = make_linear_data(80, 6, classes)
    weights = 1.0 + 3 * (y == 1)
    min_C = l1_min_c(X + 3, y, sample_weight=weights, **intercept)
    for factor, nonzero_count in [(0.99, 0), (1.01, 1)]:
        model = LinearSVC("l1", C=factor * min_C, tol=1e-9, **intercept).fit(X + 3, y, weights)
        assert np.count_nonzero(model.coef_) == nonzero_count


@pytest.mark.parametrize("loss", ["squared_hinge", "log"])
def test_l1_min_c_with_penalized_intercept_matches_sklearn(loss):
    X, y = make_linear_data(80, 6, 3, density=0.5)
    for scaling in (0.1, 100.0):
        options = {"loss": loss, "intercept_scaling": scaling}
        assert l1_min_c(X, y, **options) == pytest.approx(sklearn.svm.l1_min_c(X, y, **options))


def test_l1_min_c_rejects_uninformative_columns():
    with pytest.raises(ValueError, match="Ill-posed"):
        l1_min_c(np.full((3, 2), 0.1), [0, 1, 1])
