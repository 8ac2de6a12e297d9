"""`KernelNeighborsClassifier`."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widemargin.estimators.base import Classifier, rollback_on_error
from widemargin.estimators.docstrings import NAMED_KERNEL_ENTRIES, fill_docstring
from widemargin.estimators.named_kernels import KERNEL_RULES, NamedKernel, NamedKernelEstimator
from widemargin.estimators.parameters import (
    check_parameters,
    create_integer_rule,
    create_option_rule,
)
from widemargin.estimators.progress import open_fit_task
from widemargin.estimators.targets import check_labels
from widemargin.gram.neighbors import NearestRows
from widemargin.kernels.inputs import copy_rows, count_rows
from widemargin.runtime.arrays import Indices, Matrix

_POSITIVE_INTEGER = create_integer_rule(lambda value: value > 0, "an integer, 1 or more")
_RULES = KERNEL_RULES | {
    "n_neighbors": _POSITIVE_INTEGER,
    "weights": create_option_rule("uniform", "distance"),
}


@fill_docstring(NAMED_KERNEL_ENTRIES)
class KernelNeighborsClassifier(Classifier, NamedKernelEstimator):
    """Nearest-neighbor classification in a kernel's feature space.

    The distance between x and z is `sqrt(k(x, x) + k(z, z) - 2 k(x, z))`.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $classes_
    $labels_
    $X_fit_
    $kernel_
    $n_features_in_
    $feature_names_in_

    Examples
    --------
    >>> from widemargin import KernelNeighborsClassifier
    >>> model = KernelNeighborsClassifier(1).fit([[0], [1], [5]], ["a", "a", "b"])
    >>> model.predict([[0.5], [4]]).tolist()
    ['a', 'b']
    """

    n_neighbors: int
    weights: str

    def __init__(
        self,
        n_neighbors: int = 5,
        kernel: NamedKernel = "rbf",
        *,
        weights: Literal["uniform", "distance"] = "uniform",
        gamma: float | None = None,
        degree: int = 3,
        coef0: float = 1.0,
        kernel_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    @fill_docstring()
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store the training samples and their labels.

        Parameters
        ----------
        $parameters

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_parameters(self, _RULES)
        with open_fit_task(self, X, y, None, {}), rollback_on_error(self):
            rows = self._check_rows(X, self.kernel, reset=True)
            self.classes_, self.labels_ = check_labels(self, y, count_rows(rows))
            self.kernel_ = self._resolve_kernel(rows)
            self.X_fit_ = copy_rows(rows)
            self._prepare_to_predict()
        return self

    def _prepare_to_predict(self) -> None:
        self._expansion = NearestRows(self.kernel_, self.X_fit_)

    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> tuple[Matrix, Indices] | Indices:
        """Find each sample's nearest training samples, in order of distance.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features), default=None
            The samples. None means the training samples, none of which is its own neighbor.
        n_neighbors : int, default=None
            The number of neighbors. None means the estimator's `n_neighbors`.
        return_distance : bool, default=True
            If False, only the indices are returned.

        Returns
        -------
        distances : ndarray of shape (n_samples, n_neighbors)
            The distances in feature space.
        indices : ndarray of shape (n_samples, n_neighbors)
            The neighbors' indices in the training data.
        """
        neighbors = self._find_neighbors(
            X, self.n_neighbors if n_neighbors is None else n_neighbors
        )
        return neighbors if return_distance else neighbors[1]

    @fill_docstring()
    def predict_proba(self, X: ArrayLike) -> Matrix:
        """Return each class's fraction of the neighbors' votes.

        Parameters
        ----------
        $X

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.
        """
        distances, indices = self._find_neighbors(X, self.n_neighbors)
        votes = np.ones(distances.shape)
        if self.weights == "distance":  # neighbors at distance zero take all the votes
            np.divide(distances[:, :1], distances, out=votes, where=distances > 0)
        totals = np.zeros((len(votes), len(self.classes_)))
        np.add.at(totals, (np.arange(len(votes))[:, None], self.labels_[indices]), votes)
        return totals / totals.sum(axis=1, keepdims=True)

    @fill_docstring()
    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class with the most votes. A tie goes to the first in `classes_`.

        Parameters
        ----------
        $X

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            An element of `classes_` for each sample.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _find_neighbors(self, X: Any, neighbor_count: int) -> tuple[Matrix, Indices]:
        self._check_fitted()
        max_count = len(self.labels_) - (X is None)
        if not (_POSITIVE_INTEGER.allows(neighbor_count) and neighbor_count <= max_count):
            raise ValueError(
                f"n_neighbors must be an integer from 1 to {max_count}, since the model was fitted "
                f"with n_samples = {len(self.labels_)}. Got {neighbor_count!r} instead."
            )
        if X is not None:
            X = self._check_rows(X, self.kernel_, reset=False)
            return self._expansion.find_neighbors(X, neighbor_count, self.n_jobs)
        distances, indices = self._expansion.find_neighbors(
            self.X_fit_, neighbor_count + 1, self.n_jobs
        )
        kept = indices != np.arange(len(indices))[:, None]
        kept[kept.all(axis=1), -1] = False  # a sample with many duplicates may not be in its list
        return distances[kept].reshape(len(kept), -1), indices[kept].reshape(len(kept), -1)
