"""Attribution of a model's scores to its support vectors and to the features."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from widemargin.estimators.decision_model import DecisionModel
from widemargin.inspection.models import (
    REST,
    compute_training_scores,
    convert_like,
    encode_labels,
    extract_decision_model,
    get_class_pairs,
    has_features,
)
from widemargin.inspection.shapley import compute_shapley_values
from widemargin.inspection.text import format_table
from widemargin.kernels.inputs import (
    as_feature_matrix,
    copy_rows,
    count_rows,
    is_feature_matrix,
    take_rows,
)
from widemargin.runtime.arrays import Indices, Matrix, Vector, to_dense

MAX_PRINTED_ROWS = 3


def explain(
    model: Any,
    X: ArrayLike,
    *,
    baseline: ArrayLike | None = None,
    groups: Sequence[Hashable] | None = None,
    label: Any = None,
    rival: Any = None,
    random_state: int | np.random.RandomState | None = 0,
) -> Explanation:
    """Attribute each row's raw score to the support vectors, and separately to the features.

    Parameters
    ----------
    model : estimator
        A fitted widemargin SVM, alone or at the end of a Pipeline or a search.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows to explain, as `predict` takes them.
    baseline : array-like of shape (n_baseline_samples, n_features), optional
        Rows whose mean is the point from which effects are measured. By default that point is
        zero for a linear model or sparse data, and otherwise the mean support vector.
    groups : sequence, optional
        A name for each feature that the SVM receives. Features with the same name, such as a
        category's one-hot columns, get one effect.
    label : class label, optional
        The class that a positive score favours. By default `classes_[1]`, or with more than two
        classes, each row's predicted class.
    rival : class label, optional
        The class that a negative score favours. By default the class against which `label` has
        its lowest score, or all the others in a one-vs-rest model.
    random_state : int, RandomState or None, default=0
        Selects the sampled feature orders, which are used beyond 8 features.

    Returns
    -------
    Explanation
        The attributions, each of which is computed when it is first read.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> model = SVC(kernel="linear", C=100).fit([[0, 0], [2, 0]], [0, 1])
    >>> inspection.explain(model, [[3, 5]]).effects.round(3)
    array([[3., 0.]])
    """
    svm = extract_decision_model(model)
    # Copied because attributions are computed later, when the caller may have changed the rows.
    rows = copy_rows(svm.prepare_input(X))
    baseline_rows = None if baseline is None else copy_rows(svm.prepare_input(baseline))
    class_pairs = None
    if svm.classes is not None:
        labels = None if label is None else [label]
        if label is None and len(svm.classes) > 2:
            labels = model.predict(X)
        class_pairs = _select_class_pairs(svm, rows, labels, rival)
    elif label is not None or rival is not None:
        raise ValueError("label and rival name classes, so they apply only to classifiers.")
    return Explanation(svm, rows, class_pairs, baseline_rows, groups, random_state)


def _select_class_pairs(model: DecisionModel, X: Any, labels: Any, rival: Any) -> Indices:
    """Return `[row, 2]`: the indices of the classes that a positive and a negative score favour."""
    class_count = len(model.classes)
    negative = REST if rival is None else encode_labels(model.classes, [rival])[0]
    positive = np.empty(count_rows(X), np.intp)
    positive[:] = int(negative != 1) if labels is None else encode_labels(model.classes, labels)
    if rival is not None:
        if not (class_count == 2 or model.pairwise) or (positive == negative).any():
            raise ValueError(
                "rival must differ from the class that is explained, in a model that compares "
                "pairs of classes. Give label as well, or leave rival out."
            )
    elif class_count == 2:
        negative = 1 - positive
    elif model.pairwise:
        signs = np.where(np.arange(class_count - 1)[:, None] >= positive, 1, -1)
        closest = (compute_training_scores(model, X, positive) * signs).argmin(axis=0)
        negative = closest + (closest >= positive)
    return np.column_stack(np.broadcast_arrays(positive, negative))


def _index_groups(model: DecisionModel, groups: Sequence[Any] | None) -> tuple[list[Any], Any]:
    """Return the groups' names, and each feature's group index. The default is a group for each."""
    feature_count = model.estimator.n_features_in_
    if groups is None:
        names = getattr(model.estimator, "feature_names_in_", None)
        if names is None:
            with suppress(AttributeError):  # raised by a transformer that cannot name its output
                names = reduce(
                    lambda names, step: step.get_feature_names_out(names), model.transformers, None
                )
        indices = np.arange(feature_count)
        return [f"x{index}" for index in indices] if names is None else [*map(str, names)], indices
    if len(groups) != feature_count:
        raise ValueError(
            f"groups has {len(groups)} names, but the SVM receives {feature_count} features. "
            "Give one name for each."
        )
    group_indices = {name: index for index, name in enumerate(dict.fromkeys(groups))}
    return list(group_indices), np.array([group_indices[name] for name in groups])


class Explanation:
    """The result of `explain`: two decompositions of each row's raw score.

    They are ``intercept + contributions.sum(axis=1)`` and
    ``baseline_score + effects.sum(axis=1)``. Printing shows the largest terms of the first rows.

    Parameters
    ----------
    model : DecisionModel
        The decision functions. Call `explain` to construct this class.
    X : {ndarray, sparse matrix, list}
        The validated rows.
    class_pairs : ndarray of shape (n_samples, 2) or None
        The indices of each row's `label` and `rival`.
    baseline_rows : {ndarray, sparse matrix} or None
        The validated rows whose mean is `baseline`.
    groups : sequence or None
        As in `explain`.
    random_state : int, RandomState or None
        As in `explain`.

    Attributes
    ----------
    label : ndarray of shape (n_samples,)
        The class that a positive score favours, or None for a model without classes.
    rival : ndarray of shape (n_samples,)
        The class that a negative score favours, or None for "the rest".
    support : ndarray of shape (n_support_vectors,)
        The training row of each column of `contributions`.
    feature_names : list
        The feature or group of each column of `effects`.

    Examples
    --------
    >>> from widemargin import SVC, inspection
    >>> model = SVC(kernel="linear", C=100).fit([[0, 0], [2, 0]], [0, 1])
    >>> explanation = inspection.explain(model, [[3, 5]])
    >>> [(name, round(effect, 3)) for name, effect in explanation.top_features()]
    [('x0', 3.0)]
    """

    def __init__(
        self,
        model: DecisionModel,
        X: Any,
        class_pairs: Indices | None,
        baseline_rows: Any,
        groups: Sequence[Hashable] | None,
        random_state: int | np.random.RandomState | None,
    ) -> None:
        self._model = model
        self._X = X
        self._baseline_rows = baseline_rows
        self._row_count = count_rows(X)
        # One seed for all rows, so that the effects of one do not depend on the others.
        self._seed = check_random_state(random_state).randint(2**31 - 1)
        self._has_features = has_features(model, X)
        self.support = model.support
        self.feature_names: list[Any] = []
        if self._has_features:
            self.feature_names, self._group_indices = _index_groups(model, groups)
        self.label, self.rival = np.full((2, self._row_count), None)
        # Each row's function, and the sign that makes it positive for `label`.
        self._function_indices: Any = np.zeros(self._row_count, np.intp)
        self._signs = np.ones(self._row_count)
        if class_pairs is not None:
            self.label, self.rival = np.array([*model.classes, None], object)[class_pairs.T]
            first, second = get_class_pairs(model).T
            lookup = np.zeros((len(model.classes) + 1,) * 2, np.intp)  # REST is the last index
            lookup[first, second] = lookup[second, first] = np.arange(len(first))
            self._function_indices = lookup[*class_pairs.T]
            self._signs[first[self._function_indices] != class_pairs[:, 0]] = -1
        self._functions = {i: model.select_function(i) for i in np.unique(self._function_indices)}

    @cached_property
    def score(self) -> Vector:
        """The raw SVM score of each row, before any calibration."""
        scores = np.empty(self._row_count)
        for index, function in self._functions.items():
            row_indices = np.flatnonzero(self._function_indices == index)
            scores[row_indices] = function.compute_scores(take_rows(self._X, row_indices))[:, 0]
        return self._signs * scores

    @cached_property
    def intercept(self) -> Vector:
        """The term of each score that no support vector gives: b, minus k(x, x) for SVDD."""
        intercepts = self._signs * self._model.intercepts[self._function_indices]
        if self._model.is_svdd:
            intercepts -= self._model.expansion.compute_diagonal(self._X)
        return intercepts

    @cached_property
    def contributions(self) -> Matrix:
        """`[row, support vector]`: the signed coefficient times the kernel value."""
        return self._compute_contributions(np.arange(self._row_count))

    @cached_property
    def baseline(self) -> Vector:
        """The point from which the features' effects are measured."""
        if not self._has_features:
            raise ValueError(
                "The model's kernel is precomputed, or is on objects, so it has no features to "
                "attribute the score to. Read `contributions` instead."
            )
        if (rows := self._baseline_rows) is None:
            rows = self._model.vectors
            if self._model.weights is not None or sp.issparse(rows) or not len(rows):
                return np.zeros(self._X.shape[1])
        return np.asarray(as_feature_matrix(rows).mean(axis=0)).ravel()

    @cached_property
    def baseline_score(self) -> Vector:
        """The score of `baseline`, in each row's decision function."""
        point = sp.csr_array(self.baseline[None]) if sp.issparse(self._X) else self.baseline[None]
        scores = self._model.compute_scores(convert_like(point, self._X))
        return self._signs * scores[0, self._function_indices]

    @cached_property
    def effects(self) -> Matrix:
        """`[row, feature or group]`: the Shapley values. For a linear model, w (x - baseline)."""
        return np.array(list(map(self._compute_effects, range(self._row_count))))

    @cached_property
    def importance(self) -> Vector:
        """Each feature's mean absolute effect, computed without storing `effects`."""
        effects = vars(self).get("effects", map(self._compute_effects, range(self._row_count)))
        return reduce(np.add, map(np.abs, effects)) / self._row_count

    def top_vectors(self, row: int = 0, count: int = 5) -> list[tuple[int, float]]:
        """Return the support vectors with the largest absolute contributions to one score.

        Parameters
        ----------
        row : int, default=0
            The index of the explained row.
        count : int, default=5
            The maximum number of vectors.

        Returns
        -------
        list of (int, float)
            The training row and the contribution of each, largest first.
        """
        contributions = self._compute_contributions(np.array([row]))[0]
        return _select_largest(self.support.tolist(), contributions, count)

    def top_features(self, row: int = 0, count: int = 5) -> list[tuple[Any, float]]:
        """Return the features with the largest absolute effects on one score.

        Parameters
        ----------
        row : int, default=0
            The index of the explained row.
        count : int, default=5
            The maximum number of features.

        Returns
        -------
        list of (str, float)
            The name and the effect of each, largest first.
        """
        return _select_largest(self.feature_names, self._compute_effects(row), count)

    def _compute_contributions(self, row_indices: Indices) -> Matrix:
        if not len(self.support):
            return np.zeros((len(row_indices), 0))
        coefficients = to_dense(self._model.coefficients[self._function_indices[row_indices]])
        rows = take_rows(self._X, row_indices)
        kernel_values = to_dense(self._model.expansion.kernel(rows, self._model.vectors))
        return self._signs[row_indices, None] * coefficients * kernel_values

    def _compute_effects(self, row: int) -> Vector:
        baseline = self.baseline  # which raises if there are no features
        function = self._functions[self._function_indices[row]]
        point = take_rows(self._X, np.array([row]))
        point = point if is_feature_matrix(point) else as_feature_matrix(point)
        if function.weights is not None:
            terms = to_dense(function.weights)[0] * (to_dense(point)[0] - baseline)
            return self._signs[row] * np.bincount(self._group_indices, terms)
        return self._signs[row] * compute_shapley_values(
            lambda X: function.compute_scores(convert_like(X, self._X))[:, 0],
            point,
            baseline,
            self._group_indices,
            self._seed,
        )

    def __repr__(self) -> str:
        lines = []
        for row, score in enumerate(self.score[:MAX_PRINTED_ROWS]):
            label, rival = self.label[row], self.rival[row]
            legend = f" (+ is for {label}, - for {'the rest' if rival is None else rival})"
            lines.append(f"Row {row}: score {score:+.4g}{'' if label is None else legend}")
            table: list[tuple[str, str]] = []
            if len(self.support):
                terms = [(f"training row {index}", x) for index, x in self.top_vectors(row)]
                table += _format_terms(
                    "support vector", terms, "intercept", self.intercept[row], score
                )
            if self._has_features:
                terms = self.top_features(row)
                table += _format_terms(
                    "feature", terms, "baseline", self.baseline_score[row], score
                )
            lines += format_table(table)
        if self._row_count > MAX_PRINTED_ROWS:
            lines.append(f"... and {self._row_count - MAX_PRINTED_ROWS:,} more rows")
        return "\n".join(lines)


def _select_largest(names: Sequence[Any], values: Vector, count: int) -> list[tuple[Any, float]]:
    order = np.argsort(-abs(values), kind="stable")[:count]
    return [(names[index], float(values[index])) for index in order if values[index]]


def _format_terms(
    title: str, terms: list[tuple[Any, float]], constant_name: str, constant: float, total: float
) -> Iterator[tuple[str, str]]:
    """Yield table rows that sum to `total`: the `terms`, any remainder, and the `constant`."""
    remainder = total - constant - sum(value for _, value in terms)
    if abs(remainder) > 1e-9 * (abs(total) + abs(constant)):
        terms = [*terms, ("all others", remainder)]
    yield f"by {title}", ""
    yield from ((f"  {name}", f"{x:+.4g}") for name, x in [*terms, (constant_name, constant)])
