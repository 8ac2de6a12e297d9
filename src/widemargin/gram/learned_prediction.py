"""Prediction of a few rows with a `LearnedKernel`, for which tiles are slow to prepare."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widemargin.gram.prediction import MAX_ROWWISE_ROWS, KernelExpansion, Postprocess
from widemargin.runtime.arrays import Matrix, to_dense
from widemargin.runtime.jit import jit


class LearnedKernelExpansion(KernelExpansion):
    kernel: Any

    @cached_property
    def _embeddings(self) -> list[tuple[Any, Matrix]]:
        """The warp and the projection, each with its values `[feature, support vector]`."""
        transforms = [metric.transforms[0] for metric in self.kernel.expression().find_metrics()]
        return [(transform, transform(to_dense(self.vectors)).T.copy()) for transform in transforms]

    def evaluate(self, X: Any, postprocess: Postprocess, n_jobs: int | None) -> NDArray[Any]:
        if X.shape[0] > MAX_ROWWISE_ROWS:
            return super().evaluate(X, postprocess, n_jobs)
        (warp, warped), (project, projected) = self._embeddings
        exponents, denominators = _compute_distances(warp(X), warped, project(X), projected)
        values = self.kernel.laplacian_weight * np.exp(exponents)
        values += self.kernel.cauchy_weight / denominators
        if self.kernel.nugget_weight:  # The clip avoids the slow path of exp for underflow.
            exponents = np.maximum(self.kernel.nugget_gamma * exponents, -100)
            values += self.kernel.nugget_weight * np.exp(exponents)
        groups = self._columns.iter_slices()
        return postprocess(np.stack([self.weights[:, g] @ values[:, g].T for g in groups], axis=1))


@jit
def _compute_distances(
    warped_rows: Matrix, warped: Matrix, projected_rows: Matrix, projected: Matrix
) -> tuple[Matrix, Matrix]:
    """Return minus the L1 distances, and 1 plus the squared distances, as `[row, vector]`."""
    exponents = np.zeros((len(warped_rows), warped.shape[1]))
    denominators = np.ones(exponents.shape)
    for row in range(len(warped_rows)):
        totals = exponents[row]
        for feature in range(len(warped)):
            x, values = warped_rows[row, feature], warped[feature]
            for vector in range(len(values)):
                totals[vector] -= abs(x - values[vector])
        totals = denominators[row]
        for component in range(len(projected)):
            x, values = projected_rows[row, component], projected[component]
            for vector in range(len(values)):
                totals[vector] += (x - values[vector]) ** 2
    return exponents, denominators
