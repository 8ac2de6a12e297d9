import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from widemargin import SVC, SVDD, SVR, LinearSVC, OneClassSVM
from widemargin.inspection import Hyperplane, distance, margin, margin_width

PLANE = Hyperplane([3, 4], -5)
POINTS = np.array([[3.0, 4], [0, 0], [-1, 2]])


@pytest.mark.parametrize(
    "container", [np.asarray, np.ndarray.tolist, pd.DataFrame, sp.csr_array, sp.csc_matrix]
)
def test_hyperplane_accepts_any_container(container):
    assert_allclose(PLANE.signed_distance(container(POINTS)), [4, -1, 0], atol=1e-15)
    assert_allclose(PLANE.project(container(POINTS)), [[0.6, 0.8], [0.6, 0.8], [-1, 2]])


def test_hyperplane_accepts_one_point():
    assert PLANE.signed_distance([0, 0], -1) == PLANE.distance([0, 0]) == 1
    assert PLANE.project([0, 0]).shape == (2,)


@pytest.mark.parametrize("y", [[1, -1], [1, 0], ["yes", "no"], [True, False]])
def test_larger_label_is_positive(y):
    assert PLANE.margin(POINTS[:2], y) == 1
    assert PLANE.margin(POINTS[:2], y[::-1]) == -4


def test_extreme_scale_does_not_overflow():
    assert PLANE.scaled(1e200).distance([3, 4]) == pytest.approx(4)
    assert PLANE.scaled(1e-200).distance([3, 4]) == pytest.approx(4)


def test_hyperplane_of_linear_model():
    plane = Hyperplane.of(SVC(kernel="linear", C=100).fit([[0, 0], [2, 0]], ["a", "b"]))
    assert_allclose([*plane.w, plane.b], [1, 0, -1], atol=1e-9)
    assert repr(PLANE) == "Hyperplane(w=[3., 4.], b=-5)"


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Hyperplane([0, 0], 1), "must not be zero"),
        (lambda: Hyperplane([1, np.nan]), "finite"),
        (lambda: Hyperplane(np.eye(2), [0, 0]), "one row of coef_"),
        (lambda: PLANE.score([1, 2, 3]), "each point has 3"),
        (lambda: PLANE.margin(POINTS, [0, 1, 2]), "two sides"),
        (lambda: PLANE.margin(POINTS, [0, 0, 0]), "two sides"),
        (lambda: PLANE.margin(POINTS, [0, 1]), "2 labels for 3"),
        (lambda: PLANE.canonical(POINTS, [1, -1, 1]), "row 2"),
        (lambda: Hyperplane.of(SVC().fit(POINTS, [0, 1, 1])), "Only a linear model"),
    ],
)
def test_invalid_hyperplane_input_raises(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


X, LABELS = make_blobs(60, centers=[(0, 0), (3, 0), (0, 3), (3, 3)], random_state=0)
SQUARE = {"kernel": "poly", "degree": 2, "gamma": 1}


def map_features(X):
    return np.c_[X**2, np.sqrt(2) * X[:, 0] * X[:, 1]]


def test_margin_of_two_points_under_rbf_kernel():
    """They are sqrt(2 - 2k) apart in feature space, and the boundary is midway."""
    model = SVC(gamma=0.25, C=100, tol=1e-9).fit([[0], [2]], ["a", "b"])
    separation = np.sqrt(2 - 2 * np.exp(-1))
    assert (margin(model), margin_width(model)) == pytest.approx((separation / 2, separation))
    assert_allclose(
        distance(model, [[0], [1], [2]]), [-separation / 2, 0, separation / 2], atol=1e-9
    )


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("y", "multi_class"), [(LABELS % 2, "ovo"), (LABELS, "ovo"), (LABELS, "ovr")]
)
def test_kernel_geometry_matches_explicit_features(y, multi_class, container):
    parameters = {
        "multi_class": multi_class,
        "decision_function_shape": multi_class,
        "tol": 1e-9,
        "C": 0.1,
    }
    model = SVC(**SQUARE, **parameters).fit(container(X), y)
    explicit = SVC(kernel="linear", **parameters).fit(map_features(X), y)
    norms = np.linalg.norm(explicit.coef_, axis=1)
    assert_allclose(margin(model), 1 / norms, rtol=1e-5)
    assert_allclose(
        distance(model, container(X)),
        explicit.decision_function(map_features(X)) / norms,
        atol=1e-4,
    )


def test_pipeline_is_measured_after_its_transformers():
    model = make_pipeline(
        FunctionTransformer(lambda X: np.multiply(X, 10)), SVC(kernel="linear", C=100)
    )
    assert_allclose(distance(model.fit([[0], [1]], [0, 1]), [[3]]), [25])


def test_precomputed_kernel_needs_the_training_matrix():
    K = (X @ X.T) ** 2
    model, plain = (SVC(**kind, tol=1e-9, C=0.1) for kind in ({"kernel": "precomputed"}, SQUARE))
    model.fit(K, LABELS)
    plain.fit(X, LABELS)
    assert_allclose(distance(model, K[:5], gram=K), distance(plain, X[:5]), atol=1e-4)
    with pytest.raises(ValueError, match="gram="):
        margin(model)


def test_linear_model_geometry():
    model = LinearSVC().fit(X, LABELS).sparsify()
    norms = np.linalg.norm(model.coef_.toarray(), axis=1)
    assert_allclose(distance(model, sp.csr_array(X)), model.decision_function(X) / norms)
    corners = [[0, 0], [4, 0], [0, 4]]
    crammer_singer = LinearSVC(multi_class="crammer_singer", C=100, tol=1e-10).fit(
        corners, [0, 1, 2]
    )
    assert_allclose(
        margin(crammer_singer)[0],
        1 / np.linalg.norm(crammer_singer.coef_[0] - crammer_singer.coef_[1]),
    )
    assert_allclose(distance(crammer_singer, corners)[0, :2], margin(crammer_singer)[:2], rtol=1e-4)


def test_calibration_does_not_change_distances():
    plain, calibrated = (SVC(probability=on, tol=1e-9).fit(X, LABELS % 2) for on in (False, True))
    assert_allclose(distance(calibrated, X), distance(plain, X), atol=1e-6)


def test_outlier_detector_distances():
    square = np.array([[4.0, 4], [4, 6], [6, 4], [6, 6]])
    ball = SVDD(kernel="linear", nu=0.1, tol=1e-9).fit(square)
    assert_allclose(distance(ball, [[5, 5], [8, 9]]), np.sqrt(2) - np.array([0, 5]), atol=1e-6)
    plane = OneClassSVM(kernel="linear", nu=0.1, tol=1e-9).fit(square)
    assert_allclose(distance(plane, [[0, 0], [5, 5]]), np.sqrt(2) * np.array([-4, 1]))


def test_constant_score_has_infinite_margin_and_no_distance():
    model = SVC().fit([[1], [1]], [0, 1])
    assert margin(model) == np.inf
    with pytest.raises(ValueError, match="w is zero"):
        distance(model, [[1]])


def test_models_without_geometry_raise():
    with pytest.raises(ValueError, match="Mercer"):
        margin(SVC(kernel=lambda A, B: -A @ B.T).fit([[0.0], [1]], [0, 1]))
    with pytest.raises(TypeError, match="not a classifier"):
        margin(SVR().fit(X, LABELS))
    with pytest.raises(TypeError, match="no boundary"):
        distance(SVR().fit(X, LABELS), X)
