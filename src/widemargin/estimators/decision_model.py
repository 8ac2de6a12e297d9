"""A fitted estimator's decision functions, in the one form that formats and inspection read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike
from sklearn.base import is_classifier

from widemargin.estimators.outliers import SVDD
from widemargin.estimators.validation import check_feature_matrix
from widemargin.gram.prediction import KernelExpansion, select_precomputed_columns
from widemargin.kernels import Linear
from widemargin.kernels.inputs import take_rows
from widemargin.runtime.arrays import Indices, Matrix, Vector, to_dense
from widemargin.training.multiclass import CoefficientLayout, evaluate_linear

ALL = slice(None)


@dataclass(frozen=True, eq=False)
class DecisionModel:
    """The functions `f(x) = coefficients @ k(vectors, x) + intercepts`, before any calibration.

    There is one function, or one for each class, pair of classes or regression target. SVDD also
    subtracts `k(x, x)`. Where `weights` is not None, `f(x) = weights @ x + intercepts`.
    """

    estimator: Any
    classes: Any  # None unless the estimator is a classifier
    kernel: Any
    vectors: Any  # the support vectors, or for a precomputed kernel their column indices
    support: Indices  # the training row of each vector
    vector_counts: Indices  # for each class, or one count if there are no classes
    dual_coef: Matrix  # [function, vector], or LIBSVM's layout if `pairwise`
    intercepts: Vector
    weights: Any  # [function, feature], dense or CSR
    pairwise: bool = False  # whether there are 3 or more classes, and a function for each pair
    transformers: tuple[Any, ...] = ()  # the preceding steps of a Pipeline

    @classmethod
    def from_estimator(cls, estimator: Any) -> Self:
        """Read the public attributes of a fitted SVM or `KernelRidge`."""
        classes = estimator.classes_ if is_classifier(estimator) else None
        kernel = getattr(estimator, "kernel_", Linear())
        weights = getattr(estimator, "coef_", None)
        if hasattr(estimator, "support_"):
            vectors, support = estimator.support_vectors_, estimator.support_
            dual_coef = to_dense(estimator.dual_coef_)
        elif hasattr(estimator, "X_fit_"):  # KernelRidge, where every row is a vector
            vectors = estimator.X_fit_
            support = np.arange(len(estimator.dual_coef_))
            dual_coef = estimator.dual_coef_.reshape(len(support), -1).T
        else:
            weights = np.atleast_2d(to_dense(weights))
            vectors = weights[:0]
            support = np.zeros(0, np.intp)
            dual_coef = np.empty((len(weights), 0))
        if isinstance(estimator, SVDD):  # R^2 - |phi(x) - center|^2 has the term 2 center.phi(x)
            dual_coef = 2 * dual_coef
            weights = None
        intercepts: Any = getattr(estimator, "intercept_", 0.0)
        return cls(
            estimator,
            classes,
            kernel,
            support if kernel == "precomputed" else vectors,
            support,
            getattr(estimator, "n_support_", np.array([len(support)])),
            dual_coef,
            intercepts if np.ndim(intercepts) else np.full(len(dual_coef), intercepts),
            weights,
            pairwise=hasattr(estimator, "dual_coef_layout_")
            or (classes is not None and 1 < len(dual_coef) < len(classes)),
        )

    @property
    def is_primal(self) -> bool:
        """Whether the estimator keeps only `weights`, as `LinearSVC` and `LinearSVR` do."""
        return not hasattr(self.estimator, "kernel_")

    @property
    def is_multioutput(self) -> bool:
        """Whether predictions have a column for each function: a target, label or quantile."""
        return hasattr(self.estimator, "n_outputs_")

    @property
    def is_svdd(self) -> bool:
        return isinstance(self.estimator, SVDD)

    @property
    def is_precomputed(self) -> bool:
        return self.kernel == "precomputed"

    @cached_property
    def layout(self) -> CoefficientLayout:
        is_dense = hasattr(self.estimator, "dual_coef_layout_")
        return CoefficientLayout(self.vector_counts, self.pairwise, is_dense)

    @cached_property
    def coefficients(self) -> Any:
        """The coefficient of each vector in each function, as CSR `[function, vector]`."""
        return sp.csr_array(self.layout.expand_coefficients(self.dual_coef))

    @cached_property
    def expansion(self) -> KernelExpansion:
        kernel = select_precomputed_columns if self.is_precomputed else self.kernel
        return KernelExpansion(kernel, self.vectors, self.dual_coef, self.layout.group_offsets)

    def prepare_input(self, X: Any) -> Any:
        """Apply `transformers` to `X`, and validate the result as `predict` does."""
        for transformer in self.transformers:
            X = transformer.transform(X)
        if self.is_primal:
            return check_feature_matrix(self.estimator, X, reset=False)
        return self.estimator._check_rows(X, self.kernel, reset=False)

    def compute_scores(self, X: Any, function_indices: slice | Indices = ALL) -> Matrix:
        """Return `[row, function]` for the prepared input `X`."""
        if self.weights is not None:
            weights, intercepts = self.weights[function_indices], self.intercepts[function_indices]
            return evaluate_linear(X, weights, intercepts, np.transpose)
        scores = self.expansion.evaluate(
            X,
            lambda sums: self.layout.compute_scores(sums, self.intercepts)[function_indices].T,
            self.estimator.n_jobs,
        )
        return scores - self.expansion.compute_diagonal(X)[:, None] if self.is_svdd else scores

    def compute_dual_weights(self, dtype: DTypeLike = np.float64) -> Any:
        """Return `coefficients @ vectors` as float64 CSR, with the sums taken in `dtype`.

        For the linear kernel this equals `weights`, unless cancellation has lost digits.
        """
        return sp.csr_array(self.coefficients.astype(dtype) @ self.vectors).astype(np.float64)

    def select_function(self, index: int) -> Self:
        """Return the model of one function, without the vectors whose coefficient in it is zero."""
        selected = replace(self, intercepts=self.intercepts[[index]], pairwise=False)
        if self.weights is not None:
            return replace(selected, weights=self.weights[[index]])
        coefficients = to_dense(self.coefficients[[index]])
        nonzero = np.flatnonzero(coefficients)
        return replace(
            selected,
            vectors=take_rows(self.vectors, nonzero),
            support=self.support[nonzero],
            vector_counts=np.array([len(nonzero)]),
            dual_coef=coefficients[:, nonzero],
        )
