"""Margins and distances: of any hyperplane, and of an SVM in its kernel's feature space."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import norm
from sklearn.base import is_regressor
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.extmath import row_norms

from widemargin.estimators.decision_model import DecisionModel
from widemargin.inspection.models import (
    compute_training_scores,
    extract_decision_model,
    get_function_names,
)
from widemargin.runtime.arrays import FeatureMatrix, Vector, to_dense


class Hyperplane:
    """The points x at which w.x + b = 0. Its positive side is the one that w points to.

    Parameters
    ----------
    w : array-like of shape (n_features,)
        The normal vector, which must be finite and nonzero.
    b : float, default=0.0
        The intercept.

    Attributes
    ----------
    w : ndarray of shape (n_features,)
        The normal vector.
    b : float
        The intercept.

    Examples
    --------
    >>> from widemargin.inspection import Hyperplane
    >>> Hyperplane([3, 4], -5).signed_distance([[3, 4], [0, 0]])
    array([ 4., -1.])
    """

    def __init__(self, w: ArrayLike, b: ArrayLike = 0.0) -> None:
        self.w: Vector = np.atleast_1d(np.array(w, np.float64).squeeze())
        if self.w.ndim != 1 or np.size(b) != 1:
            raise ValueError(
                f"A hyperplane has one vector w and one number b, but their shapes are "
                f"{np.shape(w)} and {np.shape(b)}. Pass one row of coef_, and its intercept."
            )
        self.b = float(np.asarray(b).item())
        if not (np.isfinite(self.w).all() and np.isfinite(self.b) and self.w.any()):
            raise ValueError("w and b must be finite, and w must not be zero: it is the normal.")

    @classmethod
    def of(cls, model: Any) -> Self:
        """Return the decision boundary of a linear model of two classes.

        Parameters
        ----------
        model : estimator
            A fitted widemargin SVM, alone or at the end of a Pipeline or a search.

        Returns
        -------
        Hyperplane
            The boundary, in the features that the SVM receives.
        """
        svm = extract_decision_model(model)
        if svm.weights is None or len(svm.intercepts) != 1:
            raise ValueError(
                "Only a linear model of two classes is one hyperplane among the features. For "
                "other models, `margin` and `distance` measure in the kernel's feature space."
            )
        return cls(to_dense(svm.weights), svm.intercepts)

    @property
    def norm(self) -> float:
        """The Euclidean norm of w."""
        return float(norm(self.w))

    @property
    def unit_normal(self) -> Vector:
        """The normal vector of length 1, w / |w|."""
        return self.w / self.norm

    def score(self, X: ArrayLike) -> Any:
        """Return w.x + b.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.

        Returns
        -------
        ndarray of shape (n_samples,) or float
            The score of each point.
        """
        return self._check_points(X) @ self.w + self.b

    def component(self, X: ArrayLike) -> Any:
        """Return w.x / |w|, the only property of x that its score depends on.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.

        Returns
        -------
        ndarray of shape (n_samples,) or float
            The signed length of each point's projection onto w.
        """
        return self._check_points(X) @ self.unit_normal

    def signed_distance(self, X: ArrayLike, y: ArrayLike | None = None) -> Any:
        """Return (w.x + b) / |w|, multiplied by the sign of the label if `y` is given.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.
        y : array-like of shape (n_samples,), optional
            Labels -1 and +1, or any two values, of which the later in sorted order is positive.

        Returns
        -------
        ndarray of shape (n_samples,) or float
            With `y`, positive for the points that are on their label's side.
        """
        distances = self.score(X) / self.norm
        return distances if y is None else distances * _encode_signs(y, np.shape(distances))

    def distance(self, X: ArrayLike) -> Any:
        """Return |w.x + b| / |w|.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.

        Returns
        -------
        ndarray of shape (n_samples,) or float
            The distance of each point from the hyperplane.
        """
        return abs(self.signed_distance(X))

    def project(self, X: ArrayLike) -> Any:
        """Project points orthogonally onto the hyperplane.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.

        Returns
        -------
        ndarray of the shape of X
            The nearest point of the hyperplane to each point.
        """
        offsets = np.multiply.outer(self.signed_distance(X), self.unit_normal)
        return np.asarray(self._check_points(X) - offsets)

    def margin(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return the geometric margin, the minimum of y (w.x + b) / |w|.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.
        y : array-like of shape (n_samples,)
            Labels -1 and +1, or any two values, of which the later in sorted order is positive.

        Returns
        -------
        float
            The distance to the nearest point. It is negative if any is on the wrong side.
        """
        return float(np.min(self.signed_distance(X, y)))

    def functional_margin(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return the minimum of y (w.x + b).

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.
        y : array-like of shape (n_samples,)
            Labels -1 and +1, or any two values, of which the later in sorted order is positive.

        Returns
        -------
        float
            The margin times |w|, which grows when w and b are scaled.
        """
        return self.margin(X, y) * self.norm

    def scaled(self, factor: float) -> Self:
        """Multiply w and b by a factor.

        Parameters
        ----------
        factor : float
            A positive number.

        Returns
        -------
        Hyperplane
            A hyperplane with the same points, sides and margin.
        """
        if not factor > 0:
            raise ValueError(
                f"The factor must be positive, and is {factor}. A negative one swaps the two "
                "sides, which Hyperplane(-w, -b) does too."
            )
        return type(self)(factor * self.w, factor * self.b)

    def canonical(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Scale a separating hyperplane so that its functional margin is 1.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features) or (n_features,)
            The points, or one point.
        y : array-like of shape (n_samples,)
            Labels -1 and +1, or any two values, of which the later in sorted order is positive.

        Returns
        -------
        Hyperplane
            The same hyperplane, whose margin equals 1 / |w|.
        """
        if (functional_margin := self.functional_margin(X, y)) <= 0:
            raise ValueError(
                "Only a hyperplane that separates the classes has a canonical scale, and row "
                f"{np.argmin(self.signed_distance(X, y))} is not on its label's side of this one."
            )
        return self.scaled(1 / functional_margin)

    def _check_points(self, X: Any) -> FeatureMatrix:
        X = check_array(X, accept_sparse="csr", dtype=np.float64, ensure_2d=False, input_name="X")
        if X.shape[-1] != len(self.w):
            raise ValueError(
                f"w has {len(self.w)} entries, but each point has {X.shape[-1]}. "
                "Pass one point, or a matrix with a row for each."
            )
        return X

    def __repr__(self) -> str:
        return f"Hyperplane(w={np.array2string(self.w, separator=', ')}, b={self.b:.8g})"


def _encode_signs(y: ArrayLike, shape: tuple[int, ...]) -> Vector:
    labels = column_or_1d(np.atleast_1d(y))
    if labels.size != np.prod(shape):
        raise ValueError(f"y has {labels.size} labels for {np.prod(shape, dtype=int)} points.")
    classes = np.unique(labels)
    if len(classes) != 2 and not set(classes) <= {-1, 1}:
        raise ValueError(
            f"A hyperplane has two sides, but y has {len(classes)} distinct labels. "
            "Give -1 or +1 for each row."
        )
    return np.where(labels == (classes[1] if len(classes) == 2 else 1), 1.0, -1.0).reshape(shape)


def margin(model: Any, *, gram: ArrayLike | None = None) -> Any:
    """Return 1 / |w|, the distance from a classifier's boundary to where its score is +1 or -1.

    Parameters
    ----------
    model : estimator
        A fitted widemargin classifier, alone or at the end of a Pipeline or a search.
    gram : array-like of shape (n_training_samples, n_training_samples), optional
        For `kernel="precomputed"` only, the matrix that the model was fitted on.

    Returns
    -------
    float or ndarray of shape (n_functions,)
        The margin in the kernel's feature space. With more than two classes there is one for each
        pair or class, in the order of `intercept_`.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> model = SVC(kernel="linear", C=100).fit([[0], [4]], [0, 1])
    >>> round(inspection.margin(model), 3)
    2.0
    """
    svm = extract_decision_model(model)
    if svm.classes is None:
        raise TypeError(
            f"A margin lies between two classes, and {type(svm.estimator).__name__} is not a "
            "classifier. `certify` tells where each row lies for any model."
        )
    with np.errstate(divide="ignore"):
        margins = 1 / _compute_weight_norms(svm, gram)
    return float(margins[0]) if len(margins) == 1 else margins


def margin_width(model: Any, *, gram: ArrayLike | None = None) -> Any:
    """Return 2 / |w|, the width of the band between two classes.

    Parameters
    ----------
    model : estimator
        A fitted widemargin classifier, alone or at the end of a Pipeline or a search.
    gram : array-like of shape (n_training_samples, n_training_samples), optional
        For `kernel="precomputed"` only, the matrix that the model was fitted on.

    Returns
    -------
    float or ndarray of shape (n_functions,)
        Twice `margin(model)`.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> model = SVC(kernel="linear", C=100).fit([[0], [4]], [0, 1])
    >>> round(inspection.margin_width(model), 3)
    4.0
    """
    return 2 * margin(model, gram=gram)


def distance(model: Any, X: ArrayLike, *, gram: ArrayLike | None = None) -> Any:
    """Return each row's signed distance from the boundary, in the kernel's feature space.

    Parameters
    ----------
    model : estimator
        A fitted widemargin classifier or outlier detector, which may end a Pipeline or a search.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows, as `predict` takes them.
    gram : array-like of shape (n_training_samples, n_training_samples), optional
        For `kernel="precomputed"` only, the matrix that the model was fitted on.

    Returns
    -------
    ndarray of shape (n_samples,) or (n_samples, n_functions)
        Positive for `classes_[1]`, or for an inlier. With more than two classes there is a column
        for each margin, positive for a pair's first class, or for a class against the rest.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> model = SVC(kernel="linear", C=100).fit([[0], [4]], [0, 1])
    >>> inspection.distance(model, [[1], [5]]).round(3)
    array([-1.,  3.])
    """
    svm = extract_decision_model(model)
    if is_regressor(svm.estimator):
        raise TypeError("A regression has no boundary to measure from. Use y - model.predict(X).")
    scores = svm.compute_scores(svm.prepare_input(X))
    if svm.is_svdd:  # whose score is the squared radius minus the squared distance to the center
        radius = svm.estimator.radius_
        return radius - np.sqrt(np.maximum(radius**2 - scores[:, 0], 0))
    norms = _compute_weight_norms(svm, gram)
    if not norms.all():
        raise ValueError(
            f"w is zero for {get_function_names(svm)[norms.argmin()]}, so the score is constant "
            "and there is no boundary. Raise C, or use a kernel that can tell the classes apart."
        )
    return scores[:, 0] / norms if len(norms) == 1 else scores / norms


def _compute_weight_norms(model: DecisionModel, gram: Any) -> Vector:
    """Return |w| for each function. |w|^2 is the sum of coefficient * w.phi(vector)."""
    if model.weights is not None:
        return row_norms(model.weights)
    if not len(model.support):
        return np.zeros(len(model.intercepts))
    vectors = model.vectors
    if model.is_precomputed:
        if np.shape(gram) != (model.estimator.n_features_in_,) * 2:
            raise ValueError(
                "A model with a precomputed kernel does not keep the kernel between its support "
                "vectors, which |w| depends on. Pass the matrix that it was fitted on as gram=."
            )
        vectors = replace(model, transformers=()).prepare_input(gram)[model.support]
    y = np.arange(len(model.vector_counts)).repeat(model.vector_counts)
    without_intercepts = replace(model, intercepts=0 * model.intercepts)
    if model.layout.is_grouped:
        terms = model.dual_coef * compute_training_scores(without_intercepts, vectors, y)
    else:
        terms = model.dual_coef * without_intercepts.compute_scores(vectors).T
    squared_norms = np.asarray(model.layout.expand_coefficients(terms).sum(axis=1))
    roundoff = 1e-14 * abs(model.dual_coef).sum()
    if squared_norms.min() < -1000 * roundoff:
        raise ValueError(
            f"|w|^2 is {squared_norms.min():.3g}, so the kernel breaks Mercer's condition on this "
            "data and has no feature space. widemargin.kernels.check_mercer shows where."
        )
    return np.sqrt(np.where(squared_norms > roundoff, squared_norms, 0))
