"""`SVC` and `NuSVC`."""

from decimal import ROUND_DOWN, Context
from math import inf
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.utils import Tags

from widemargin.estimators.base import CACHE_SIZE
from widemargin.estimators.classification import KernelClassifier
from widemargin.estimators.docstrings import fill_docstring
from widemargin.estimators.kernel_fit import ValidatedData
from widemargin.estimators.parameters import (
    UNBOUNDED_C,
    ClassWeight,
    GammaSpec,
    KernelSpec,
    RandomSeed,
)
from widemargin.estimators.targets import is_multioutput
from widemargin.estimators.updating import IncrementalKernelSVM
from widemargin.runtime.arrays import Indices, Vector
from widemargin.solvers.problem import Settings, TerminationStatus
from widemargin.training.formulations import (
    CSVCFormulation,
    HardMarginFormulation,
    MultilabelFormulation,
    NuSVCFormulation,
)
from widemargin.training.trainer import FitResult, Trainer


class NotSeparableError(ValueError):
    """Raised by `SVC(C=np.inf).fit` if no hyperplane separates two classes.

    The arguments become attributes. They describe a point in both classes' convex hulls, in the
    kernel's feature space: the two classes' weighted means are equal, to within rounding.

    Parameters
    ----------
    message : str
        The error message.
    rows : ndarray of shape (n_rows,)
        Indices of training samples.
    weights : ndarray of shape (n_rows,)
        Positive weights, which sum to one within each class.
    signs : ndarray of shape (n_rows,)
        Each sample's class, as +1 or -1.

    Examples
    --------
    >>> from widemargin import SVC, NotSeparableError
    >>> try:
    ...     SVC(C=float("inf"), kernel="linear").fit([[0], [1], [2]], [0, 1, 0])
    ... except NotSeparableError as error:
    ...     print(error.rows, error.weights.round(2), error.signs)
    [0 1 2] [0.5 1.  0.5] [-1  1 -1]
    """

    def __init__(self, message: str, rows: Indices, weights: Vector, signs: Indices) -> None:
        super().__init__(message)
        self.rows = rows
        self.weights = weights
        self.signs = signs

    def __reduce__(self) -> tuple[Any, ...]:  # so that a worker process can pickle it
        return type(self), (str(self), self.rows, self.weights, self.signs)


@fill_docstring()
class SVC(KernelClassifier, IncrementalKernelSVM):
    """C-support vector classification.

    It minimises `|w| ** 2 / 2 + C * sum(max(0, 1 - y * f(x)))` in the kernel's feature space.
    `C=np.inf` gives the hard margin, and raises `NotSeparableError` if there is none. Standardise
    the features first, and see `SVCCV` for selecting `C` and `gamma`.

    A y with several columns of 0 and 1 is multilabel. Each label gets a binary classifier, and
    they share their kernel values in training and in prediction.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $classifier_attributes
    $kernel_attributes
    $n_outputs_

    Examples
    --------
    >>> from widemargin import SVC
    >>> model = SVC(C=10).fit([[0, 0], [1, 1], [0, 1], [1, 0]], ["even", "even", "odd", "odd"])
    >>> model.predict([[0.9, 0.1]]).tolist()
    ['odd']
    """

    _rules: ClassVar = UNBOUNDED_C

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: KernelSpec = "rbf",
        degree: int = 3,
        gamma: GammaSpec = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
        class_weight: ClassWeight = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        decision_function_shape: Literal["ovr", "ovo"] = "ovr",
        break_ties: bool = True,
        multi_class: Literal["ovo", "ovr"] = "ovo",
        random_state: RandomSeed = None,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self._store_parameters(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        if not is_multioutput(y):
            return super()._check_targets(y, weights)
        if inf == self.C:
            raise ValueError(
                "C=np.inf is not supported for a multilabel y. Use a finite C, or fit each column."
            )
        signs = self._encode_multilabel(y, weights)
        self._check_max_bound(float(weights.max()) * float(self.class_weight_.max()))
        return signs, weights

    def _create_formulation(self) -> CSVCFormulation | HardMarginFormulation:
        if self._is_multioutput:
            return MultilabelFormulation(float(self.C), self.class_weight_)
        return HardMarginFormulation() if inf == self.C else CSVCFormulation(float(self.C))

    def _finalize_fit(
        self, data: ValidatedData, fit: FitResult, trainer: Trainer, settings: Settings
    ) -> None:
        if inf == self.C and (fit.statuses == TerminationStatus.NO_MARGIN).any():
            raise self._create_overlap_error(data, fit, trainer)
        super()._finalize_fit(data, fit, trainer, settings)

    def _create_overlap_error(
        self, data: ValidatedData, fit: FitResult, trainer: Trainer
    ) -> NotSeparableError:
        """Describe the first problem without a margin, whose coefficients locate the overlap."""
        problem = (fit.statuses == TerminationStatus.NO_MARGIN).argmax()
        function_coef = trainer.get_layout(fit.support).expand_coefficients(fit.coef)
        coef = (np.arange(len(fit.statuses)) == problem) @ function_coef
        rows = data.training_set.duplicates.unique_rows[fit.support[coef != 0]]
        coef = self._get_coefficient_sign() * coef[coef != 0][rows.argsort()]
        rows = np.sort(rows)
        labels = data.y[rows].astype(np.intp)
        positive = self.classes_[np.unique(labels[coef > 0])].tolist()
        negative = self.classes_[np.unique(labels[coef < 0])].tolist()
        return NotSeparableError(
            f"C=np.inf requires separable classes, but with this kernel the convex hulls of "
            f"{positive} and {negative} intersect, to within rounding. The error's `rows` and "
            "`weights` give a common point. Use a finite C, or another kernel.",
            rows,
            abs(coef) / coef[coef > 0].sum(),
            np.sign(coef).astype(np.intp),
        )


@fill_docstring()
class NuSVC(KernelClassifier, IncrementalKernelSVM):
    """Nu-support vector classification.

    It is `SVC` with the parameter `nu` instead of `C`. At most a fraction `nu` of the samples
    violate the margin, and at least that fraction are support vectors.

    Parameters
    ----------
    $parameters

    Attributes
    ----------
    $classifier_attributes
    $kernel_attributes

    Examples
    --------
    >>> from widemargin import NuSVC
    >>> model = NuSVC(nu=0.5).fit([[0], [1], [3], [4]], [0, 0, 1, 1])
    >>> model.predict([[0.5], [3.5]])
    array([0, 1])
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: KernelSpec = "rbf",
        degree: int = 3,
        gamma: GammaSpec = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = CACHE_SIZE,
        class_weight: ClassWeight = None,
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        decision_function_shape: Literal["ovr", "ovo"] = "ovr",
        break_ties: bool = True,
        multi_class: Literal["ovo", "ovr"] = "ovo",
        random_state: RandomSeed = None,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _create_formulation(self) -> NuSVCFormulation:
        return NuSVCFormulation(float(self.nu))

    def _check_targets(self, y: Any, weights: Vector) -> tuple[Vector, Vector]:
        labels, weights = super()._check_targets(y, weights)
        totals = np.bincount(labels.astype(np.intp), weights)
        # Both sides of each binary problem must hold a fraction nu / 2 of its weight.
        opposing_total = totals.max() if self.multi_class == "ovo" else totals.sum() - totals.min()
        max_nu = 2 * totals.min() / (totals.min() + opposing_total) * (1 + 1e-12)
        if self.nu > max_nu:
            suggestion = float(Context(6, ROUND_DOWN).create_decimal(max_nu))
            raise ValueError(
                f"specified nu is infeasible: class {self.classes_[totals.argmin()]} has too "
                f"little weight for nu={self.nu}. Use nu <= {suggestion:g}, or "
                "class_weight='balanced'."
            )
        return labels, weights
