"""`fit` for Dask collections: validate each chunk, partition the rows, and train on the cluster.

An estimator describes its fit in a specification, and sets its fitted attributes from the result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils import get_tags

from widemargin.cluster.kernel_client import train_kernel
from widemargin.cluster.kernel_worker import TrainingConfig
from widemargin.cluster.linear_client import train_linear
from widemargin.cluster.partitioning import PartitionedData, Samples, partition_rows, read_chunks
from widemargin.cluster.workers import WorkerGroup, run_with_retry
from widemargin.estimators.dask_predict import create_placeholder_row
from widemargin.estimators.parameters import is_enabled
from widemargin.estimators.targets import check_labels, check_targets
from widemargin.estimators.validation import check_feature_matrix, check_weights
from widemargin.runtime.arrays import FeatureMatrix, Vector
from widemargin.solvers.problem import Settings
from widemargin.training.formulations import Formulation
from widemargin.training.linear import LinearFit, LinearObjective
from widemargin.training.multiclass import MulticlassStrategy
from widemargin.training.trainer import FitResult
from widemargin.training.training_set import AnyKernel, TrainingSet

__all__ = [
    "KernelFitSpecification",
    "LinearFitSpecification",
    "PartitionedData",
    "train_kernel_model",
    "train_linear_model",
]

# For each parameter, a predicate that is true of the values that have no distributed solver.
UNSUPPORTED_PARAMETERS: dict[str, Callable[[Any], Any]] = {
    "C": lambda C: inf == C,
    "contamination": lambda rate: rate is not None,
    "kernel": lambda kernel: kernel == "precomputed" or not getattr(kernel, "takes_tables", True),
    "multi_class": lambda name: name == "crammer_singer",
    "penalty": lambda name: name == "l1",
    "probability": is_enabled,
    "quantile": lambda _: True,
    "warm_start": bool,
}


@dataclass(frozen=True, kw_only=True)
class FitSpecification[Encoded: tuple[Any, ...]]:
    """What every Dask fit needs from its estimator."""

    estimator: BaseEstimator  # for its parameters and tags; validation sets `n_features_in_`
    has_callbacks: bool
    # Maps (y, sample_weight) to (numeric y, weights times class weights, ...), and sets `classes_`.
    encode_targets: Callable[[Any, Vector], Encoded]


@dataclass(frozen=True, kw_only=True)
class KernelFitSpecification(FitSpecification[tuple[Vector, Vector]]):
    resolve_kernel: Callable[[PartitionedData], AnyKernel]  # gamma="scale" depends on the data
    formulation: Formulation
    create_strategy: Callable[[TrainingSet], MulticlassStrategy]  # pickled to the workers


@dataclass(frozen=True, kw_only=True)
class LinearFitSpecification(FitSpecification[tuple[Vector, Vector, LinearObjective]]):
    C: float


class DaskKernelFit(NamedTuple):
    """A kernel model. `result.support` indexes `support_vectors`, and `support_indices` X."""

    support_vectors: FeatureMatrix
    support_targets: Vector
    support_indices: NDArray[np.integer]
    training_shape: tuple[int, int]
    result: FitResult


class _ValidatedChunk(NamedTuple):
    samples: Samples  # for a classifier, y indexes `labels`
    labels: NDArray[Any]  # the chunk's distinct labels, or [0] if the estimator is no classifier


def train_kernel_model(
    specification: KernelFitSpecification, X: Any, y: Any, sample_weight: Any, settings: Settings
) -> DaskKernelFit:
    def train_model(
        data: PartitionedData, _: Any, settings: Settings, checkpoints: Any
    ) -> DaskKernelFit:
        config = TrainingConfig(
            specification.resolve_kernel(data),
            specification.formulation,
            specification.create_strategy,
            len(getattr(specification.estimator, "classes_", ())),
        )
        vectors, result = train_kernel(data, config, settings, checkpoints)
        indices: Any = vectors.row_indices.astype(np.int32 if data.shape[0] < 2**31 else np.int64)
        return DaskKernelFit(vectors.X, vectors.y, indices, data.shape, result)

    return _partition_and_train(specification, X, y, sample_weight, settings, train_model)


def train_linear_model(
    specification: LinearFitSpecification, X: Any, y: Any, sample_weight: Any, settings: Settings
) -> LinearFit:
    def train_model(
        data: PartitionedData, encoded: Any, settings: Settings, checkpoints: Any
    ) -> LinearFit:
        *_, objective = encoded
        return train_linear(data, objective, specification.C, settings, checkpoints)

    return _partition_and_train(specification, X, y, sample_weight, settings, train_model)


def _partition_and_train[Encoded: tuple[Any, ...], Result](
    specification: FitSpecification[Encoded],
    X: Any,
    y: Any,
    sample_weight: Any,
    settings: Settings,
    train_model: Callable[[PartitionedData, Encoded, Settings, dict[int, Any]], Result],
) -> Result:
    """Partition the rows and call `train_model`, again with its checkpoints if a worker is lost."""
    estimator = specification.estimator
    _check_supported(specification)
    check_feature_matrix(estimator, create_placeholder_row(X), reset=True)
    columns = {
        "y": y if get_tags(estimator).target_tags.required else None,
        "sample_weight": sample_weight,
    }
    # Keyed by the partitions' checksums, since recomputing X's graph may give different rows.
    checkpoints: dict[tuple[int, ...], dict[int, Any]] = {}

    def run_attempt(workers: WorkerGroup) -> Result:
        def report_progress(iteration_count: int, violation: float) -> None:
            workers.has_progressed = True
            if settings.report_progress:
                settings.report_progress(iteration_count, violation)

        chunks, row_count = read_chunks(
            workers, X, columns, partial(_validate_chunk, clone(estimator))
        )
        if not row_count:
            raise ValueError("X has no rows. Check the files or the filter that it comes from.")
        samples, max_weight, encoded = _encode_chunks(specification, workers, chunks)
        checksums = partition_rows(workers, samples)
        data = PartitionedData(workers, (row_count, estimator.n_features_in_), max_weight)
        attempt_settings = replace(settings, report_progress=report_progress)
        return train_model(data, encoded, attempt_settings, checkpoints.setdefault(checksums, {}))

    return run_with_retry(run_attempt)


def _check_supported(specification: FitSpecification[Any]) -> None:
    unsupported = [
        f"{name}={value!r}"
        for name, value in specification.estimator.get_params(deep=False).items()
        if name in UNSUPPORTED_PARAMETERS and UNSUPPORTED_PARAMETERS[name](value)
    ] + ["callbacks"] * specification.has_callbacks
    if unsupported:
        raise ValueError(
            f"{type(specification.estimator).__name__} cannot train on a Dask collection with "
            f"{' or '.join(unsupported)}. Remove that setting, or pass rows that fit in memory, "
            "such as X.compute() or a sample."
        )


def _validate_chunk(
    estimator: BaseEstimator, first_row: int, X: Any, y: Any, sample_weight: Any
) -> _ValidatedChunk:
    X = check_feature_matrix(clone(estimator), X, reset=True)
    row_count = X.shape[0]
    weights = check_weights(sample_weight, row_count, require_positive=False)
    labels = np.zeros(1)
    if is_classifier(estimator):
        labels, y = check_labels(estimator, y, row_count)
    elif get_tags(estimator).target_tags.required:
        y = check_targets(estimator, y, row_count)
    else:
        y = np.zeros(row_count)
    return _ValidatedChunk(
        Samples(X, y, weights, weights, first_row + np.arange(row_count)), labels
    )


def _encode_chunks[Encoded: tuple[Any, ...]](
    specification: FitSpecification[Encoded], workers: WorkerGroup, chunks: list[Any]
) -> tuple[list[Any], float, Encoded]:
    """Return futures of `Samples`, a bound on their weights, and the result of `encode_targets`.

    `encode_targets` gets one sample for each label of each chunk, with the total weight of its
    rows. It thus finds the same classes and class weights as it would from all of y.
    """
    summaries = workers.client.gather(workers.map_tasks(_summarize_labels, chunks))
    chunk_labels, label_weights, max_weights = zip(*summaries, strict=True)
    has_one_kind = len({labels.dtype.kind for labels in chunk_labels}) == 1
    labels = np.concatenate(chunk_labels, dtype=None if has_one_kind else object)
    weights = check_weights(np.concatenate(label_weights), len(labels))
    encoded = specification.encode_targets(labels, weights)
    class_indices, scaled_weights, *_ = encoded
    class_weights = np.divide(scaled_weights, weights, np.zeros(len(weights)), where=weights > 0)
    if is_classifier(specification.estimator):
        boundaries = np.cumsum(list(map(len, chunk_labels)))[:-1]
        lookup_tables = np.split(class_indices, boundaries), np.split(class_weights, boundaries)
        samples = workers.map_tasks(_encode_labels, chunks, *lookup_tables)
    else:
        samples = workers.map_tasks(itemgetter(0), chunks)
    return samples, max(max_weights) * class_weights.max(), encoded


def _summarize_labels(chunk: _ValidatedChunk) -> tuple[NDArray[Any], Any, float]:
    """Return the chunk's distinct labels, the total weight of each, and the largest weight."""
    (_, y, weights, *_), labels = chunk
    return labels, np.bincount(y, weights) if len(labels) > 1 else [weights.sum()], weights.max()


def _encode_labels(chunk: _ValidatedChunk, class_indices: Vector, class_weights: Vector) -> Samples:
    """Apply the two lookup tables, which have an entry for each of `chunk.labels`."""
    samples, _ = chunk
    return samples._replace(
        y=class_indices[samples.y], weights=samples.weights * class_weights[samples.y]
    )
