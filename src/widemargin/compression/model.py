"""`compress`, for estimators, pipelines and table models."""

import warnings
from copy import copy, deepcopy
from math import ceil
from numbers import Integral, Real
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted, check_scalar

from widemargin.compression.basis import GreedyBasis
from widemargin.compression.sample import Agreement, Sample, SampleKernel
from widemargin.estimators.decision_model import DecisionModel
from widemargin.estimators.kernel_model import KernelModel
from widemargin.estimators.ridge import KernelRidge
from widemargin.estimators.sklearn_internals import apply_sparse_interface
from widemargin.kernels.inputs import take_rows
from widemargin.runtime.arrays import Indices, Matrix
from widemargin.runtime.parallel import ThreadPool, resolve_thread_count

MIN_AGREEMENT = 0.995
DEFAULT_MAX_VECTORS = 4096  # time grows with its square
MIN_SAMPLED_VECTORS = 12_000
SAMPLED_VECTORS_PER_PIVOT = 3
GROWTH_FACTOR = 1.1  # between the basis sizes that are validated
# Attributes that describe the original expansion, or that `partial_fit` would continue from.
STALE_ATTRIBUTES = ("coef_", "X_seen_", "y_seen_", "weights_seen_")


def compress[Model](
    model: Model,
    X: Any = None,
    *,
    max_vectors: int | None = None,
    min_agreement: float = MIN_AGREEMENT,
) -> Model:
    """Approximate a kernel model with a subset of its support vectors.

    Vectors are added until the two models agree on held-out rows, with 99% confidence. The result
    is smaller and predicts faster, and is no longer the optimum of the training problem.

    Parameters
    ----------
    model : estimator, Pipeline or TableModel
        A fitted kernel SVM or `KernelRidge`, or a pipeline or table model that ends in one.
    X : array-like or table, optional
        Rows like those that the model will predict, such as the training rows. No labels are
        needed. By default only the support vectors are used, and the training rows beyond the
        margin are assumed to agree. A precomputed kernel requires the training matrix.
    max_vectors : int, optional
        The most vectors to keep, even if the agreement is then below `min_agreement`. By default
        up to 4,096 are tried, and all are kept if no smaller model agrees often enough.
    min_agreement : float, default=0.995
        The required fraction of equal labels. For a regression, it is the R squared between the
        two models' predictions. With probabilities, their mean total variation distance must also
        be at most `1 - min_agreement`.

    Returns
    -------
    estimator, Pipeline or TableModel
        A new fitted model of the same class. The estimator's `compression_` is a dict of
        `original_vectors`, `vectors`, the estimated `agreement` and `min_agreement`.

    Warns
    -----
    UserWarning
        If `min_agreement` is not reached, or only with all the vectors.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from widemargin import SVC, compress
    >>> X, y = make_moons(4000, noise=0.3, random_state=0)
    >>> model = SVC().fit(X, y)
    >>> small = compress(model, X)
    >>> 10 * len(small.support_) < len(model.support_), small.compression_["agreement"] > 0.995
    (True, True)
    """
    check_scalar(
        min_agreement, "min_agreement", Real, min_val=0, max_val=1, include_boundaries="right"
    )
    if np.isnan(min_agreement):
        raise ValueError("min_agreement is NaN. Pass a number in (0, 1], such as 0.995.")
    if max_vectors is not None:
        max_vectors = int(check_scalar(max_vectors, "max_vectors", Integral, min_val=1))
    result, warning = _compress_model(model, X, max_vectors, float(min_agreement))
    if warning:
        warnings.warn(warning, stacklevel=2)
    return result


def _compress_model(
    model: Any, X: Any, max_vectors: int | None, min_agreement: float
) -> tuple[Any, str]:
    """Return the compressed model, and a warning or the empty string."""
    if isinstance(model, Pipeline):
        if X is not None and len(model) > 1:
            X = model[:-1].transform(X)
        estimator, warning = _compress_model(model[-1], X, max_vectors, min_agreement)
        pipeline = copy(model)
        pipeline.steps = [*deepcopy(model.steps[:-1]), (model.steps[-1][0], estimator)]
        return pipeline, warning
    if hasattr(model, "to_state"):
        features = None if X is None else _encode_table(model, X)
        return compress_table_model(model, features, max_vectors, min_agreement)
    functions = _check_compressible(model, X)
    rows = None if X is None else functions.prepare_input(X)
    return _compress_estimator(functions, rows, max_vectors, min_agreement)


def _check_compressible(model: Any, X: Any) -> DecisionModel:
    if not isinstance(model, KernelModel | KernelRidge):
        if hasattr(model, "best_estimator_"):
            hint = "Pass the search's best_estimator_."
        elif type(model).__module__.startswith("sklearn.svm."):
            hint = "Convert it with widemargin.from_sklearn."
        else:
            hint = "Pass one of widemargin's kernel SVMs, or KernelRidge."
        raise TypeError(
            "compress reduces a weighted sum over support vectors, and "
            f"{type(model).__module__}.{type(model).__name__} is not such a model. {hint}"
        )
    check_is_fitted(model)
    if hasattr(model, "compression_"):
        raise ValueError(
            "This model is already compressed, and the errors would accumulate. Compress the "
            "original model with other arguments."
        )
    functions = DecisionModel.from_estimator(model)
    if functions.is_precomputed and isinstance(model, KernelRidge):
        raise ValueError(
            "KernelRidge(kernel='precomputed') has a coefficient for every training row, so it "
            "cannot omit any. Pass the kernel as a function, and fit again."
        )
    if functions.is_precomputed and np.shape(X) != (model.n_features_in_,) * 2:
        raise ValueError(
            "A model with kernel='precomputed' does not store the kernel between its support "
            f"vectors. Pass the training matrix, of shape {(model.n_features_in_,) * 2}, as X."
        )
    return functions


def _compress_estimator(
    model: DecisionModel, X: Any, max_vectors: int | None, min_agreement: float
) -> tuple[Any, str]:
    vector_count = len(model.support)
    is_mandatory = max_vectors is not None and max_vectors < vector_count
    max_size = min(max_vectors or DEFAULT_MAX_VECTORS, vector_count)
    if not is_mandatory:
        max_size = min(max_size, _compute_break_even_size(model))
    indices, coefficients, agreement = _select_vectors(model, X, max_size, min_agreement)
    is_reached = agreement.lower_bound >= min_agreement
    outcome = (
        f"{len(indices):,} of the {vector_count:,} vectors give an agreement of "
        f"{agreement.estimate:.4f} (at least {agreement.lower_bound:.4f} with 99% confidence), "
        f"which does not establish min_agreement={min_agreement:g}."
    )
    if not (len(indices) and (is_reached or is_mandatory)):
        return deepcopy(model.estimator), (
            f"The model was not compressed: {outcome} Lower min_agreement, set max_vectors, or "
            "pass more rows as X."
        )
    estimator = _replace_vectors(model, indices, coefficients)
    estimator.compression_ = {
        "original_vectors": vector_count,
        "vectors": len(indices),
        "agreement": float(agreement.estimate),
        "min_agreement": min_agreement,
    }
    return estimator, "" if is_reached else f"{outcome} Raise max_vectors, or lower min_agreement."


def _compute_break_even_size(model: DecisionModel) -> int:
    """Return the most vectors that store fewer numbers than `model`, if each has a coefficient in
    every function. One-vs-one stores fewer coefficients per vector than that."""
    vector_count = len(model.support)
    vector_values = getattr(model.vectors, "size", vector_count) / max(vector_count, 1)
    total_values = vector_count * (vector_values + len(model.dual_coef))
    return max(ceil(total_values / (vector_values + len(model.intercepts))) - 1, 0)


def _select_vectors(
    model: DecisionModel, X: Any, max_size: int, min_agreement: float
) -> tuple[Indices, Matrix, Agreement]:
    """Return indices into `model.vectors`, coefficients `[function, vector]` and the agreement."""
    coefficients = np.zeros((len(model.intercepts), 0))
    agreement = Agreement(0.0, 0.0)
    if not max_size:
        return np.zeros(0, np.intp), coefficients, agreement
    sample = Sample.draw(model, X, max(MIN_SAMPLED_VECTORS, SAMPLED_VECTORS_PER_PIVOT * max_size))
    with ThreadPool(resolve_thread_count(model.estimator.n_jobs)) as thread_pool:
        kernel = SampleKernel(sample, thread_pool)
        diagonal = kernel.compute_diagonal()
        basis = GreedyBasis(
            kernel.compute_block,
            sample.scores - model.intercepts[:, None] + (diagonal if model.is_svdd else 0),
            diagonal[: len(sample.vector_indices)],
            np.flatnonzero(sample.weights == 0),
            max_size,
            thread_pool,
        )
        while agreement.lower_bound < min_agreement:
            size = len(basis.pivots)
            basis.grow(min(int(GROWTH_FACTOR * size) + 1, max_size))
            if len(basis.pivots) == size:
                break
            coefficients, errors = basis.solve()
            agreement = sample.compute_agreement(errors, basis.residual_diagonal)
    return sample.vector_indices[basis.pivots], coefficients, agreement


def _replace_vectors(model: DecisionModel, indices: Indices, coefficients: Matrix) -> Any:
    """Return a copy of the estimator with the vectors at `indices` and new `coefficients`."""
    order = indices.argsort()  # so that the vectors stay grouped by class
    indices = indices[order]
    coefficients = coefficients.take(order, axis=1) / (2 if model.is_svdd else 1)
    original = model.estimator
    state = {k: v for k, v in original.__getstate__().items() if k not in STALE_ATTRIBUTES}
    if isinstance(original, KernelRidge):
        state["X_fit_"] = take_rows(model.vectors, indices)
        state["dual_coef_"] = coefficients.T.reshape(-1, *original.dual_coef_.shape[1:]).copy()
    else:
        if not model.is_precomputed:
            state["support_vectors_"] = take_rows(model.vectors, indices)
        if model.pairwise:
            state["dual_coef_layout_"] = "pairs"
        is_sparse = sp.issparse(original.dual_coef_)
        state["dual_coef_"] = (
            apply_sparse_interface(sp.csr_array(coefficients)) if is_sparse else coefficients
        )
        state["support_"] = original.support_[indices]
        stops = indices.searchsorted(model.vector_counts.cumsum())
        state["n_support_"] = np.diff(stops, prepend=0).astype(np.int32)
    estimator = object.__new__(type(original))
    estimator.__setstate__(deepcopy(state))
    return estimator


def _encode_table(model: Any, source: Any) -> Any:
    blocks = [model.encode(batch) for batch in model.read_batches(source)]
    return sp.vstack(blocks, "csr") if sp.issparse(blocks[0]) else np.vstack(blocks)


def compress_table_model(
    model: Any, features: Any, max_vectors: int | None = None, min_agreement: float = MIN_AGREEMENT
) -> tuple[Any, str]:
    """Like `_compress_model`, for encoded `features`. The new summary records the result."""
    estimator, warning = _compress_model(model.estimator, features, max_vectors, min_agreement)
    state = deepcopy(model.to_state() | {"estimator": None}) | {"estimator": estimator}
    summary = state["summary"]
    if warning:
        summary["warnings"].append(warning)
    if hasattr(estimator, "compression_"):
        is_kept = np.isin(model.estimator.support_, estimator.support_)
        state["layout"]["support_rows"] = state["layout"]["support_rows"][is_kept]
        summary["compression"] = dict(estimator.compression_)
        summary["model"]["support_vectors"] = len(estimator.support_)
        summary["certificate"]["optimal"] = False
    return type(model).from_state(state), warning
