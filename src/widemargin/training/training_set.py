"""The training samples as the solver sees them: zero weights removed, and duplicates merged."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from widemargin.data.features import Features, compact_columns, create_features, expand_columns
from widemargin.data.rows import DuplicateGroups, find_duplicates
from widemargin.gram.base import Gram
from widemargin.gram.distances import StoredDistances, get_rbf_gamma
from widemargin.gram.factory import create_gram
from widemargin.gram.stored import StoredGram, compute_full_matrix
from widemargin.kernels import Linear
from widemargin.kernels.base import Kernel
from widemargin.kernels.inputs import KernelFunction, is_feature_matrix, is_float32_matrix
from widemargin.runtime.arrays import (
    FeatureMatrix,
    Indices,
    Matrix,
    Vector,
    compute_offsets,
    compute_sizes,
    concatenate_ranges,
)
from widemargin.runtime.jit import jit
from widemargin.runtime.memory import check_memory
from widemargin.runtime.parallel import ThreadPool
from widemargin.solvers.problem import Settings
from widemargin.solvers.smo.decomposition import CACHING_THRESHOLD_SECONDS

type AnyKernel = Kernel | KernelFunction | Literal["precomputed"]

BYTES_PER_FEATURE_VALUE = 20  # the caller's X, and a copy in float64 and in float32


class KernelData(NamedTuple):
    """The Gram matrix of the unique rows and, for the linear kernel, the rows themselves."""

    gram: Gram
    row_indices: Indices  # each unique row's index in `gram`
    X: FeatureMatrix = None  # without unused sparse columns
    features: Features | None = None  # X, for the linear solver
    used_columns: Indices | None = None  # the original index of each column of X, if it differs

    def is_worth_storing(self, available_bytes: float) -> bool:
        """Return whether kernel values are expensive and the full matrix fits in memory."""
        is_expensive = self.gram.seconds_per_value >= CACHING_THRESHOLD_SECONDS
        return is_expensive and 8 * len(self.row_indices) ** 2 <= 0.9 * available_bytes

    def store_if_expensive(self, settings: Settings) -> Self:
        """Precompute the Gram matrix, for training that reads most of its values repeatedly."""
        if not self.is_worth_storing(settings.cache_bytes):
            return self
        stored = StoredGram(compute_full_matrix(self.gram, self.row_indices, settings.thread_pool))
        return self._replace(gram=stored, row_indices=np.arange(len(self.row_indices)))

    def expand_weights(self, w: FeatureMatrix | None, X: Any) -> FeatureMatrix | None:
        """Return the linear kernel's `w` with the columns of the original `X`."""
        return None if w is None else expand_columns(w, self.used_columns, X.shape[1])


@dataclass(frozen=True)
class TrainingSet:
    """The unique rows of positive weight. For a classifier they are sorted by class."""

    duplicates: DuplicateGroups
    y: Vector  # or `[row, output]`
    weights: Vector  # for each unique row, the sum of `row_weights` over its duplicates
    row_weights: Vector  # for each row of X, its sample weight times its class weight
    device_rows: Any = None  # the unique rows as `gpu.rows.DeviceRows`, shared by all kernels
    distances: StoredDistances | None = None  # between the unique rows, shared by all gammas

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Vector,
        weights: Vector,
        merge: bool,
        by_class: bool,
        thread_pool: ThreadPool | None = None,
    ) -> Self:
        """With `merge`, which requires a feature matrix, rows equal in X and y become one."""
        rows = weights.nonzero()[0]
        if merge:
            keys = y if y.ndim == 1 else index_unique_targets(y)[1]
            duplicates = find_duplicates(X, keys, rows, by_class, thread_pool)
        else:
            order = y[rows].argsort(kind="stable") if by_class else slice(None)
            duplicates = DuplicateGroups.from_unmerged_rows(rows[order])
        return cls(duplicates, y[duplicates.unique_rows], duplicates.sum_weights(weights), weights)

    def reweight(self, row_factors: Vector) -> "TrainingSet":
        """Multiply `row_weights` by factors that are equal among duplicates, and drop the zeros."""
        kept = row_factors[self.duplicates.unique_rows].nonzero()[0]
        duplicates = self._take_groups(kept)
        row_weights = self.row_weights * row_factors
        return TrainingSet(
            duplicates, self.y[kept], duplicates.sum_weights(row_weights), row_weights
        )

    def to_device(self, device: str, X: FeatureMatrix, cache_bytes: float) -> Self:
        """Return a copy whose kernels are evaluated, and whose problems are solved, on a GPU."""
        from widemargin.gpu import DeviceRows

        rows = DeviceRows(X, device, cache_bytes, self.duplicates.unique_rows)
        return replace(self, device_rows=rows)

    def store_distances(self, X: Any, kernel: AnyKernel, settings: Settings) -> Self:
        """Keep an RBF kernel's distances if they are expensive and fit in a third of the cache."""
        data = self.create_kernel_data(X, kernel, settings)
        if not (get_rbf_gamma(data.gram) and data.is_worth_storing(settings.cache_bytes / 3)):
            return self
        distances = StoredDistances(data.gram, data.row_indices, settings.thread_pool)
        return replace(self, distances=distances)

    def create_kernel_data(self, X: Any, kernel: AnyKernel, settings: Settings) -> KernelData:
        unique_rows = self.duplicates.unique_rows
        if isinstance(kernel, str):  # "precomputed"
            return KernelData(StoredGram(X), unique_rows)
        if is_feature_matrix(X) or is_float32_matrix(X):
            hint = "Train on a sample, or pass a Dask array."
            check_memory(BYTES_PER_FEATURE_VALUE * X.size, "Training on X", hint)
        if self.device_rows and isinstance(kernel, Kernel):
            gram: Gram = self.device_rows.create_gram(kernel.expression())
        else:
            gram = create_gram(X, kernel, unique_rows, settings.thread_pool)
        data = KernelData(gram, np.arange(len(unique_rows)))
        if isinstance(kernel, Linear):
            X, used_columns = compact_columns(X[unique_rows])
            return data._replace(X=X, features=create_features(X), used_columns=used_columns)
        gamma = get_rbf_gamma(gram)
        if self.distances and gamma and data.is_worth_storing(settings.cache_bytes * 2 / 3):
            return data._replace(gram=self.distances.create_rbf_gram(gamma, settings.thread_pool))
        return data

    def distribute_coefficients(
        self, support: Indices, coef: Matrix, costs: Matrix
    ) -> tuple[Indices, Matrix]:
        """Return the rows of X that are support vectors, and their columns of coefficients.

        A unique row's coefficient fills its duplicates to their bounds in order. That gives the
        fewest support vectors, of which at most one is free.
        """
        if len(self.duplicates.row_indices) == len(self.y):
            return self.duplicates.row_indices[support], coef
        rows, offsets = self._take_groups(support)
        row_coef = np.zeros((len(coef), len(rows)))
        _distribute_coefficients(coef, costs, offsets, self.row_weights[rows], row_coef)
        nonzero = np.flatnonzero(row_coef.any(axis=0))
        return rows[nonzero], row_coef.take(nonzero, axis=1)

    def _take_groups(self, unique_indices: Indices) -> DuplicateGroups:
        rows, offsets = self.duplicates
        sizes = compute_sizes(offsets)[unique_indices]
        return DuplicateGroups(
            rows[concatenate_ranges(offsets[unique_indices], sizes)], compute_offsets(sizes)
        )


def index_unique_targets(Y: Matrix) -> tuple[Matrix, Vector]:
    """Return the unique rows of Y, and each row's index among them as a float."""
    unique_targets, indices = np.unique(Y, axis=0, return_inverse=True)
    return unique_targets, indices.astype(np.float64)


@jit
def _distribute_coefficients(
    coef: Matrix, costs: Matrix, offsets: Indices, row_weights: Vector, out: Matrix
) -> None:
    """Divide `coef[:, k]` among the columns `offsets[k] : offsets[k + 1]` of `out`."""
    for output in range(len(coef)):
        for k in range(coef.shape[1]):
            remaining = abs(coef[output, k])
            roundoff = 1e-12 * remaining
            for row in range(offsets[k], offsets[k + 1]):
                if remaining > roundoff:
                    bound = costs[output, k] * row_weights[row]
                    magnitude = bound if remaining > bound - roundoff else remaining
                    out[output, row] = magnitude if coef[output, k] > 0 else -magnitude
                    remaining -= magnitude
