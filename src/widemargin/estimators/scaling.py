"""`ARDScaler`: a scale for each feature, learned from the target."""

from typing import Any, Literal, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from widemargin.estimators.onnx_protocol import OnnxProtocolMixin
from widemargin.estimators.parameters import (
    PARAMETER_RULES,
    RandomSeed,
    check_parameters,
    create_option_rule,
)
from widemargin.estimators.validation import check_feature_matrix, check_weights
from widemargin.training.kernel_learning.learner import learn_scales
from widemargin.training.kernel_learning.objective import Sample

MAX_INTEGER_CLASSES = 50  # with `task="auto"`, more distinct integers are a quantity
SCALER_RULES = PARAMETER_RULES | {
    "task": create_option_rule("auto", "classification", "regression")
}


class ARDScaler(OnnxProtocolMixin, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Scale each feature by its relevance to the target (automatic relevance determination).

    A kernel such as the RBF has one bandwidth for all features, so irrelevant ones add noise to
    every distance. This transformer shrinks them, and needs no `StandardScaler` before it. It
    minimises the leave-one-out loss of kernel ridge fits to at most 300 batches of 256 rows.

    Parameters
    ----------
    task : {"auto", "classification", "regression"}, default="auto"
        Whether y holds labels or numbers. "auto" takes fractions, or more than 50 distinct
        integers, as numbers.
    random_state : int, RandomState or None, default=0
        Seeds the batches.

    Attributes
    ----------
    scale_ : ndarray of shape (n_features,)
        The factor by which `transform` multiplies each feature. It is 0 for a constant feature.
    offset_ : ndarray of shape (n_features,)
        The mean that `transform` first subtracts. It is 0 after a fit to sparse X.
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's fraction of the total spread of the scaled features.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names, if X had any.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import ARDScaler
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> int(ARDScaler().fit(X, np.sin(2 * X[:, 3])).feature_importances_.argmax())
    3
    """

    def __init__(
        self,
        *,
        task: Literal["auto", "classification", "regression"] = "auto",
        random_state: RandomSeed = 0,
    ) -> None:
        self.task = task
        self.random_state = random_state

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the scales.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            Class labels or numbers.
        sample_weight : array-like of shape (n_samples,), default=None
            Nonnegative weights. A weight of 2 equals two copies of the sample, and 0 removes it.

        Returns
        -------
        self
            The fitted transformer.
        """
        check_parameters(self, SCALER_RULES)
        targets = validate_data(self, y=y)
        X = check_feature_matrix(self, X, reset=True)
        if len(targets) != X.shape[0]:
            raise ValueError(f"X has {X.shape[0]} samples, but y has {len(targets)}.")
        weights = check_weights(sample_weight, len(targets))
        if is_classification := self._has_classes(targets[weights > 0]):
            targets = np.unique(targets, return_inverse=True)[1]
        sample = Sample.from_arrays(X, targets.astype(np.float64), weights, is_classification)
        seed = check_random_state(self.random_state).randint(2**31)
        self.scale_, spreads = learn_scales(sample, seed)
        self.offset_ = np.zeros(X.shape[1]) if sp.issparse(X) else weights @ X / weights.sum()
        self.feature_importances_ = spreads / (spreads.sum() or 1)
        return self

    def transform(self, X: Any) -> Any:
        """Center and scale the features.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        {ndarray, sparse matrix} of shape (n_samples, n_features)
            `(X - offset_) * scale_`. It is sparse if both X and the training samples are.
        """
        check_is_fitted(self)
        X = check_feature_matrix(self, X, reset=False)
        if sp.issparse(X) and not self.offset_.any():
            return type(X)(
                (X.data * self.scale_[X.indices], X.indices, X.indptr), X.shape, copy=True
            )
        return ((X.toarray() if sp.issparse(X) else X) - self.offset_) * self.scale_

    def _has_classes(self, y: Any) -> bool:
        if self.task != "auto":
            return self.task == "classification"
        if y.dtype.kind not in "iuf":
            return type_of_target(y, raise_unknown=True) != "continuous"
        return not (y % 1).any() and len(np.unique(y)) <= MAX_INTEGER_CLASSES

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags
