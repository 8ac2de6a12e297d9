"""Base classes of fitted kernel models: their attributes, and their scores on new rows."""

from abc import abstractmethod
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from widemargin.estimators.base import Estimator
from widemargin.estimators.dask_predict import map_dask_chunks
from widemargin.estimators.placement import select_prediction_device
from widemargin.estimators.sklearn_internals import apply_sparse_interface
from widemargin.estimators.validation import check_feature_matrix
from widemargin.gram.learned_prediction import LearnedKernelExpansion
from widemargin.gram.prediction import (
    FindCertainLabels,
    KernelExpansion,
    Postprocess,
    select_precomputed_columns,
)
from widemargin.kernels import RBF, Kernel, Laplacian, LearnedKernel, Linear, Polynomial, Sigmoid
from widemargin.kernels.inputs import (
    as_rows,
    count_rows,
    is_feature_matrix,
    is_float32_matrix,
    is_kernel_function,
    take_rows,
)
from widemargin.runtime.arrays import Indices, Matrix, Vector, make_read_only, to_dense
from widemargin.runtime.dask_detection import check_not_dask
from widemargin.runtime.devices import get_array_device
from widemargin.runtime.memory import check_memory
from widemargin.training.multiclass import CoefficientLayout, evaluate_linear
from widemargin.training.trainer import FitResult
from widemargin.training.training_set import AnyKernel

_PREPROCESSED_KERNELS = (RBF, Polynomial, Sigmoid, Laplacian)


class KernelEstimator(Estimator):
    """An estimator whose private prediction state is derived from its public fitted attributes."""

    kernel: Any
    n_jobs: int | None
    kernel_: AnyKernel

    @abstractmethod
    def _prepare_to_predict(self) -> None:
        """Derive `_expansion` from the fitted attributes."""

    def _check_rows(self, X: Any, kernel: Any, reset: bool, keep_float32: bool = False) -> Any:
        """Return X validated as the input of `kernel`. The flags are as in `check_feature_matrix`.

        `keep_float32` applies only to the kernels whose preprocessing makes its float64 copy.
        """
        if type(kernel) in _PREPROCESSED_KERNELS:
            return check_feature_matrix(self, X, reset, keep_float32)
        if is_kernel_function(kernel) or not getattr(kernel, "takes_tables", True):
            check_not_dask(self, X, "X")
            X = as_rows(kernel, X)
            if not count_rows(X):
                raise ValueError("X has 0 samples, but at least 1 is required.")
            if len(getattr(X, "shape", ())) == 2:  # record or check the feature count and names
                validate_data(self, X, reset=reset, skip_check_array=True)
            return X
        if kernel == "precomputed" and sp.issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported. Pass X.toarray().")
        is_preprocessed = kernel in ("rbf", "poly", "sigmoid")
        X = check_feature_matrix(self, X, reset, keep_float32 and is_preprocessed)
        if kernel == "precomputed" and reset and X.shape[0] != X.shape[1]:
            raise ValueError(
                f"Precomputed matrix must be a square matrix, but X has shape {X.shape}. "
                "Pass the kernel values of all pairs of training rows."
            )
        return X

    @staticmethod
    def _has_features(X: Any, kernel: Any) -> bool:
        """Return whether the validated X is a feature matrix, so that equal rows can be merged."""
        is_matrix = is_feature_matrix(X) or (
            is_float32_matrix(X) and not is_kernel_function(kernel)
        )
        return is_matrix and kernel != "precomputed"

    def __sklearn_is_fitted__(self) -> bool:
        return "_expansion" in vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "kernel_" in vars(self):
            self._prepare_to_predict()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        if not getattr(self.kernel, "takes_tables", True):
            tags.input_tags.string = True
            tags.input_tags.two_d_array = False
        return tags


class KernelModel(KernelEstimator):
    """Support vectors, with their coefficients in each decision function."""

    cache_size: float
    device: str | None = None
    n_iter_: Any

    @property
    def _groups_by_class(self) -> bool:
        """Whether the support vectors are grouped by class."""
        return False

    def _set_fitted_attributes(self, X: Any, y: Vector, fit: FitResult) -> None:
        """`fit.support` indexes the rows of X, and `y` holds the targets of those rows."""
        self.shape_fit_ = (len(X),) if isinstance(X, list) else X.shape
        self.support_ = fit.support.astype(np.int32)
        vectors = np.empty((0, 0)) if self.kernel_ == "precomputed" else take_rows(X, fit.support)
        # A kernel function must receive the sparse class that the caller passed.
        is_builtin = isinstance(self.kernel_, Kernel)
        if is_builtin and is_float32_matrix(vectors):
            vectors = vectors.astype(np.float64)
        self.support_vectors_ = apply_sparse_interface(vectors) if is_builtin else vectors
        sign = self._get_coefficient_sign()
        self.dual_coef_: Any = _match_sparsity(X, sign * fit.coef)
        self.intercept_ = sign * fit.intercepts
        if fit.w is not None:
            self.__dict__["coef_"] = _match_sparsity(X, sign * fit.w)
        if self._groups_by_class:
            counts = np.bincount(y.astype(np.intp), minlength=len(self.classes_))
            self.n_support_ = counts.astype(np.int32)
            self.n_iter_ = fit.iteration_counts.copy()
        else:
            self.n_support_ = np.array([len(y)], np.int32)
            counts = fit.iteration_counts
            self.n_iter_ = counts.copy() if self._is_multioutput else int(counts[0])
        self.fit_status_ = min(np.count_nonzero(fit.statuses), 1)
        self._prepare_to_predict()

    def _get_coefficient_sign(self) -> float:
        """Return the factor from the solver's coefficients to `dual_coef_`."""
        return 1.0

    def _prepare_to_predict(self) -> None:
        coef = to_dense(self.dual_coef_)
        kernel, vectors = self.kernel_, self.support_vectors_
        counts: Any = self.n_support_ if self._groups_by_class else np.array([coef.shape[1]])
        is_dense = "dual_coef_layout_" in vars(self)
        self._layout = CoefficientLayout(counts, is_dense or 1 < len(coef) < len(counts), is_dense)
        if isinstance(kernel, Linear) and "coef_" not in vars(self):
            w = self._layout.compute_linear_weights(coef, vectors)
            self.__dict__["coef_"] = _match_sparsity(vectors, w)
        if kernel == "precomputed":
            kernel = select_precomputed_columns
            vectors = self.support_
        expansion_class = (
            LearnedKernelExpansion if type(kernel) is LearnedKernel else KernelExpansion
        )
        self._expansion = expansion_class(kernel, vectors, coef, self._layout.group_offsets)

    @property
    def coef_(self) -> Any:
        """The feature weights of each decision function. Only for the linear kernel."""
        self._check_fitted()
        if "coef_" not in vars(self):
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef = vars(self)["coef_"]
        if sp.issparse(coef):
            return type(coef)((make_read_only(coef.data), coef.indices, coef.indptr), coef.shape)
        return make_read_only(coef)

    def _evaluate(
        self,
        X: Any,
        postprocess: Postprocess,
        column_count: int = 1,
        find_certain_labels: FindCertainLabels | None = None,
    ) -> NDArray[Any]:
        """Return the concatenation of `postprocess(scores[function, row])` over chunks of X.

        The result has `column_count` values for each row. `find_certain_labels` enables the
        float32 evaluation of `KernelExpansion.classify`.
        """
        expansion, X = self._prepare_prediction(X)
        if column_count > 1:
            byte_count = 2 * 8 * column_count * count_rows(X)  # the chunks and their concatenation
            check_memory(byte_count, "The result", "Pass fewer rows at a time.")
        if "coef_" in vars(self):  # the linear kernel
            return evaluate_linear(X, vars(self)["coef_"], self.intercept_, postprocess)

        def process_sums(sums: Matrix) -> NDArray[Any]:
            return postprocess(self._layout.compute_scores(sums, self.intercept_))

        if find_certain_labels is None:
            return expansion.evaluate(X, process_sums, self.n_jobs)

        def classify_sums(sums: Matrix, bounds: Vector) -> Indices:
            return find_certain_labels(self._layout.compute_scores(sums, self.intercept_), bounds)

        pair_intercepts = self.intercept_ if self._layout.is_grouped else None
        return expansion.classify(X, process_sums, classify_sums, self.n_jobs, pair_intercepts)

    def _prepare_prediction(self, X: Any) -> tuple[KernelExpansion, Any]:
        """Return the kernel expansion on the selected device, and the validated X."""
        self._check_fitted()
        device = select_prediction_device(self, X)
        if device and get_array_device(X) == device and X.ndim == 2 and len(X):
            from widemargin.gpu import as_tensor

            if (tensor := as_tensor(X)).isfinite().all():  # else the host's check names the entry
                self._check_rows(tensor[:1], self.kernel_, reset=False)
                return self._get_expansion(device), tensor
        X = self._check_rows(X, self.kernel_, reset=False, keep_float32=device is None)
        return self._get_expansion(device), X

    def _get_expansion(self, device: str | None) -> KernelExpansion:
        if device is None:
            return self._expansion
        from widemargin.gpu import get_device_expansion

        return get_device_expansion(self._expansion, device, self.cache_size * 2**20)

    @map_dask_chunks
    def _compute_scores(self, X: Any) -> Vector:
        """Return the scores, with a column for each output if there are several."""
        if self._is_multioutput:
            return self._evaluate(X, lambda scores: scores.T.copy(), len(self.intercept_))
        return self._evaluate(X, np.ravel)


def _match_sparsity(X: Any, values: Any) -> Any:
    """Return `values` as CSR if X is sparse, as scikit-learn stores its coefficients."""
    if not sp.issparse(X):
        return np.ascontiguousarray(values)
    if sp.issparse(values):
        matrix = sp.csr_array(values)
        matrix.sum_duplicates()
    else:  # SciPy would convert through COO, which takes three times as long
        rows, columns = values.nonzero()
        index_dtype = np.int32 if values.size < 2**31 else np.int64
        offsets = rows.searchsorted(np.arange(len(values) + 1)).astype(index_dtype)
        arrays = values[rows, columns], columns.astype(index_dtype), offsets
        matrix = sp.csr_array(arrays, values.shape)
    return apply_sparse_interface(matrix)
