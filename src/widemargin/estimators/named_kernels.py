"""The base of the estimators whose kernel parameters are those of scikit-learn's KernelRidge."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sklearn.base import clone
from sklearn.callback import CallbackSupportMixin

from widemargin.estimators.kernel_model import KernelEstimator
from widemargin.estimators.parameters import (
    NONE,
    NOT_NEGATIVE,
    PARAMETER_RULES,
    Rule,
    create_option_rule,
    create_type_rule,
)
from widemargin.kernels import ChiSquared, Cosine, Kernel, Laplacian
from widemargin.kernels.inputs import vectorize_kernel_function
from widemargin.kernels.standard import STANDARD_KERNELS, create_standard_kernel

type NamedKernel = str | Kernel | Callable[..., Any]

_NAMES = "linear", "poly", "polynomial", "rbf", "sigmoid", "laplacian", "chi2", "cosine"
KERNEL_RULES: dict[str, Rule] = PARAMETER_RULES | {
    "kernel": create_option_rule(*_NAMES)
    | Rule(callable, "a kernel from widemargin.kernels or a function"),
    "gamma": NONE | NOT_NEGATIVE,
    "kernel_params": NONE | create_type_rule(dict, "a dict"),
}


class NamedKernelEstimator(CallbackSupportMixin, KernelEstimator):
    gamma: float | None
    degree: int
    coef0: float
    kernel_params: dict[str, Any] | None
    kernel_: Any

    def _resolve_kernel(self, X: Any) -> Any:
        if isinstance(self.kernel, Kernel):
            return clone(self.kernel)
        if callable(self.kernel):
            return vectorize_kernel_function(partial(self.kernel, **self.kernel_params or {}), X)
        default_gamma = 1.0 if self.kernel == "chi2" else 1 / X.shape[1]
        gamma = default_gamma if self.gamma is None else self.gamma
        name = "poly" if self.kernel == "polynomial" else self.kernel
        if name in STANDARD_KERNELS:
            return create_standard_kernel(name, self.degree, gamma, self.coef0)
        return {
            "laplacian": Laplacian(gamma),
            "chi2": ChiSquared(gamma),
            "cosine": Cosine(),
            "precomputed": "precomputed",
        }[name]
