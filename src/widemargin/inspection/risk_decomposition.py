"""Risk = variance + bias^2 + noise, estimated by training on disjoint subsets of the data.

Disjoint subsets are independent training sets, so every term is estimated without bias. Bootstrap
samples overlap and repeat rows, which misjudges the variance of a flexible model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils import check_random_state, check_scalar, column_or_1d, get_tags, indexable
from sklearn.utils.parallel import Parallel, delayed

from widemargin.estimators.sklearn_internals import index_samples
from widemargin.inspection.models import encode_labels
from widemargin.inspection.text import format_table
from widemargin.runtime.arrays import Indices, Matrix

TRAINING_FRACTION = 0.8  # the other rows are the test set
MAX_TEST_ROWS = 5000  # beyond this, the number of training sets limits the precision


@dataclass(frozen=True, repr=False)
class BiasVariance:
    """The result of `bias_variance`: a model's mean loss on new rows, and its terms.

    Parameters
    ----------
    loss : {"squared", "0-1"}
        The loss that was decomposed.
    train_size : int
        The number of rows that each model was trained on.
    training_risk : float
        The mean loss on those rows.
    variance : float
        The mean loss between one model's prediction and the mean prediction.
    bias_squared_plus_noise : float
        The rest of the risk.
    noise : float or None
        The loss of the true function, or None unless `truth` was given.

    Examples
    --------
    >>> from widemargin.inspection import BiasVariance
    >>> result = BiasVariance("squared", 40, 0.5, 1.0, 2.5, 0.5)
    >>> result.risk, result.bias_squared
    (3.5, 2.0)
    """

    loss: str
    train_size: int
    training_risk: float
    variance: float
    bias_squared_plus_noise: float
    noise: float | None

    @property
    def risk(self) -> float:
        """The mean loss on new rows."""
        return self.variance + self.bias_squared_plus_noise

    @property
    def bias_squared(self) -> float | None:
        """The loss of the mean prediction against the true function, or None without `truth`."""
        return None if self.noise is None else self.bias_squared_plus_noise - self.noise

    def parts(self) -> dict[str, float]:
        """Return the terms that are known, which sum to `risk`.

        Returns
        -------
        dict of str to float
            "variance", and either "bias²" and "noise", or "bias² + noise".
        """
        if self.noise is None:
            return {"variance": self.variance, "bias² + noise": self.bias_squared_plus_noise}
        bias_squared = self.bias_squared_plus_noise - self.noise
        return {"variance": self.variance, "bias²": bias_squared, "noise": self.noise}

    def __repr__(self) -> str:
        terms = {f"  {name}": value for name, value in self.parts().items()}
        values = {"risk": self.risk, **terms, "on the training rows": self.training_risk}
        lines = [f"Mean {self.loss} loss, after training on {self.train_size:,} rows"]
        lines += format_table((name, f"{value:.4g}") for name, value in values.items())
        if self.noise is None:
            lines.append("Bias and noise cannot be told apart without the true function, E[y | x].")
        return "\n".join(lines)


def bias_variance(
    estimator: BaseEstimator,
    X: ArrayLike,
    y: ArrayLike,
    *,
    truth: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    train_size: int | None = None,
    fits: int = 50,
    random_state: int | np.random.RandomState | None = 0,
    n_jobs: int | None = None,
) -> BiasVariance:
    """Decompose an estimator's risk into variance, squared bias and noise.

    The decomposition holds only for squared loss. A classifier's 0-1 loss is half the squared
    distance between one-hot labels, and is decomposed as that.

    Parameters
    ----------
    estimator : estimator
        Any scikit-learn classifier or regressor. Clones of it are fitted.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        The rows.
    y : array-like of shape (n_samples,)
        The labels or targets.
    truth : callable or array-like, optional
        E[y | x], as a function of X or as its values at X. For a classifier, the probability of
        each sorted class, or with two classes that of the second. Without it, only the sum of
        squared bias and noise is identifiable.
    train_size : int, optional
        The rows in each training set, which must be under half of them. By default 40%.
    fits : int, default=50
        The approximate number of models to fit.
    random_state : int, RandomState or None, default=0
        Selects the training sets.
    n_jobs : int, optional
        The number of parallel fits, as in joblib.

    Returns
    -------
    BiasVariance
        The risk of a model trained on `train_size` rows, and its terms.

    Examples
    --------
    >>> import numpy as np
    >>> from widemargin import SVR, inspection
    >>> X = np.linspace(0, 6, 100)[:, None]
    >>> result = inspection.bias_variance(SVR(), X, np.sin(X[:, 0]), fits=4)
    >>> result.train_size, list(result.parts())
    (40, ['variance', 'bias² + noise'])
    """
    X, targets = indexable(X, column_or_1d(y))
    check_scalar(fits, "fits", Integral, min_val=2)
    training_row_count = int(TRAINING_FRACTION * len(targets))
    set_size = training_row_count // 2 if train_size is None else train_size
    if not (isinstance(set_size, Integral) and 0 < set_size < len(targets) / 2):
        raise ValueError(
            f"train_size is {set_size!r}, but must be an integer from 1 to under half of the "
            f"{len(targets)} rows: two training sets must be disjoint, and leave rows to score."
        )
    classes = np.unique(targets) if is_classifier(estimator) else None
    observed = _embed_targets(targets, classes)
    expected = observed if truth is None else _embed_truth(truth, X, observed.shape, classes)
    set_count = min(max(training_row_count // set_size, 2), fits)
    rng = check_random_state(random_state)
    losses = []
    with Parallel(n_jobs) as parallel:
        for _ in range(ceil(fits / set_count)):
            training_sets, test = np.split(rng.permutation(len(targets)), [set_count * set_size])
            training_sets = training_sets.reshape(set_count, -1)
            test = test[:MAX_TEST_ROWS]
            results = parallel(
                delayed(_fit_and_predict)(estimator, X, targets, train, test, classes)
                for train in training_sets
            )
            on_train, on_test = map(np.array, zip(*results, strict=True))
            training_risk = _compute_loss(on_train, observed[training_sets])
            spread = _compute_loss(on_test, on_test.mean(axis=0))
            losses.append((training_risk, _compute_loss(on_test, expected[test]), spread))
    training_risk, error, spread = np.mean(losses, axis=0).tolist()
    # Bessel's correction, limited so that sampling error cannot make the squared bias negative.
    variance = min(spread * set_count / (set_count - 1), error)
    noise = _compute_loss(observed, expected)
    return BiasVariance(
        "squared" if classes is None else "0-1",
        int(set_size),
        training_risk,
        variance,
        error - variance + noise,
        None if truth is None else noise,
    )


def _fit_and_predict(
    estimator: Any, X: Any, y: Any, train: Indices, test: Indices, classes: Any
) -> list[Matrix]:
    """Fit a clone on the rows `train`, and return its embedded predictions on both sets."""
    subsets = [index_samples(X, indices) for indices in (train, test)]
    if get_tags(estimator).input_tags.pairwise:
        subsets = [index_samples(np.transpose(subset), train).T for subset in subsets]
    model = clone(estimator).fit(subsets[0], y[train])
    return [_embed_targets(model.predict(subset), classes) for subset in subsets]


def _embed_targets(y: Any, classes: Any) -> Matrix:
    """Return `[row, coordinate]`, such that the squared distance between two rows is the loss."""
    if classes is None:
        return np.asarray(y, np.float64).reshape(-1, 1)
    return np.eye(len(classes))[encode_labels(classes, y)] / np.sqrt(2)


def _embed_truth(truth: Any, X: Any, shape: tuple[int, ...], classes: Any) -> Matrix:
    """Validate `truth`, and return its values in the coordinates of `_embed_targets`."""
    values = np.asarray(truth(X) if callable(truth) else truth, np.float64)
    values = values.reshape(-1, 1) if values.ndim < 2 else values
    if shape[1] == 2 and values.shape[1] == 1:
        values = np.hstack([1 - values, values])
    if values.shape != shape or not np.isfinite(values).all():
        raise ValueError(
            f"truth must give finite values of shape {shape}, and gave {values.shape}."
        )
    if classes is None:
        return values
    if values.min() < 0 or not np.allclose(values.sum(axis=1), 1):
        raise ValueError("A classifier's truth must be probabilities, which sum to 1 in each row.")
    return values / np.sqrt(2)


def _compute_loss(predicted: Matrix, expected: Matrix) -> float:
    return float(((predicted - expected) ** 2).sum(axis=-1).mean())
