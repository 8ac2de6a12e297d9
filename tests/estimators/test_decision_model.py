import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs

import widemargin as wm
from widemargin.estimators.decision_model import DecisionModel

X, Y = make_blobs(40, 3, centers=4, center_box=(-2, 2), random_state=0)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (wm.SVC(), Y % 2),
        (wm.SVC(decision_function_shape="ovo"), Y),
        (wm.SVC(kernel="linear", multi_class="ovr"), Y),
        (wm.SVR(), Y),
        (wm.OneClassSVM(), None),
        (wm.SVDD(kernel="linear"), None),
        (wm.LinearSVC(fit_intercept=False), Y),
        (wm.LinearSVR(), Y),
        (wm.KernelRidge(), Y),
        (wm.KernelRidge(kernel="rbf"), np.c_[Y, -Y]),
    ],
)
def test_scores_match_the_estimator(estimator, y, container):
    model = DecisionModel.from_estimator(estimator.fit(container(X), y))
    rows = model.prepare_input(container(X + 0.1))
    expected = getattr(estimator, "decision_function", estimator.predict)(rows).reshape(len(X), -1)
    assert_allclose(model.compute_scores(rows), expected, atol=1e-9)
    assert_allclose(model.select_function(-1).compute_scores(rows), expected[:, -1:], atol=1e-9)
