"""The axes of a search: the user's values, or ranges derived from the scale of the data."""

from numbers import Integral
from typing import Any

import numpy as np

from widemargin.estimators.kernel_fit import ValidatedData, compute_scale_gamma
from widemargin.solvers.problem import Settings
from widemargin.training.grid import Axis

KERNELS_WITH_GAMMA = ("rbf", "laplacian", "poly", "sigmoid")


def has_gamma(kernel: Any) -> bool:
    return kernel in KERNELS_WITH_GAMMA or "gamma" in getattr(kernel, "get_params", dict)()


def build_classification_axes(search: Any, data: ValidatedData) -> list[Axis]:
    """Return the axes sorted by name, which is GridSearchCV's order."""
    return [_build_C_axis(search, data), *_build_gamma_axes(search, data)]


def build_regression_axes(search: Any, data: ValidatedData) -> list[Axis]:
    """Return the axes sorted by name, with C and epsilon in standard deviations of y."""
    y = data.training_set.y
    weights = data.training_set.weights
    deviations = y - np.average(y, weights=weights)
    y_std = np.sqrt(np.average(deviations**2, weights=weights)) or 1.0
    C_axis = _build_C_axis(search, data, y_std)
    # C = 64 standard deviations is slow to solve and rarely the best.
    C_axis = C_axis._replace(initial_exponents=[k for k in C_axis.initial_exponents if k != 6])
    gamma_axes = _build_gamma_axes(search, data)
    if search.epsilons is None and all(axis.values is not None for axis in [C_axis, *gamma_axes]):
        return [C_axis, *gamma_axes]  # the grid is fully specified, so epsilon is SVR's default
    values = _resolve_values(search.epsilons, y_std / 100, y_std)
    unit = _round_to_power_of_two(y_std / 8)
    epsilon_axis = Axis("epsilon", values, unit, exponent_range=(-6, 2), is_coupled=False)
    return [C_axis, epsilon_axis, *gamma_axes]


def _build_C_axis(search: Any, data: ValidatedData, unit: float = 1.0) -> Axis:
    """Divide `unit` by the kernel's scale, because only the product of C and K matters."""
    exponents = [-2, 0, 2, 4, 6]
    if search.Cs is None and search.kernel == "linear":
        unit *= 4 * compute_scale_gamma(data)
        if isinstance(data.X, np.ndarray):  # a low-variance column matters only at a larger C
            exponents += range(10, _compute_log_variance_ratio(data) + 1, 4)
    elif search.Cs is None and search.kernel not in KERNELS_WITH_GAMMA:
        kernel = search._create_estimator({})._resolve_kernel(data)
        gram, rows, *_ = data.training_set.create_kernel_data(data.X, kernel, Settings())
        diagonal = abs(gram.compute_diagonal()[rows])
        unit /= np.average(diagonal, weights=data.training_set.weights) or 1
    values = _resolve_values(search.Cs, 1e-4, 1e4)
    return Axis("C", values, _round_to_power_of_two(unit), exponents, (-12, exponents[-1] + 8))


def _compute_log_variance_ratio(data: ValidatedData) -> int:
    """Return log2 of X's total variance over the lower quartile of its columns', at most 36."""
    variances = data.X[data.training_set.duplicates.unique_rows].var(axis=0)
    quartile = np.quantile(variances[variances > 0], 0.25) if variances.any() else np.inf
    return min(int(-np.log2(min(quartile * compute_scale_gamma(data), 1))), 36)


def _build_gamma_axes(search: Any, data: ValidatedData) -> list[Axis]:
    """Return one axis, or none if the kernel has no gamma to tune."""
    kernel = search.kernel
    gammas = search.gammas
    if kernel not in KERNELS_WITH_GAMMA:
        if gammas is None:
            return []
        if not has_gamma(kernel):
            raise ValueError(f"kernel={kernel!r} has no gamma to tune. Leave `gammas` as None.")
    is_derived = gammas is None or isinstance(gammas, Integral)
    unit = compute_scale_gamma(data, kernel) if is_derived else 1.0
    values = _resolve_values(gammas, unit / 64, unit * 64)
    if kernel == "rbf":
        return [Axis("gamma", values, unit, (-4, -2, 0, 2, 4), (-12, 12))]
    if kernel == "laplacian":
        return [Axis("gamma", values, unit, (-3, -1, 1, 3), (-10, 9))]
    if kernel == "poly" and not search.coef0:  # gamma is then equivalent to a factor on C
        return [Axis("gamma", values, unit)]
    return [Axis("gamma", values, unit, (-4, -2, 0), (-10, 3))]


def _resolve_values(values: Any, low: float, high: float) -> list[Any] | None:
    """Return `values` as a list. An integer requests that many on a log scale from low to high."""
    if isinstance(values, Integral):
        return np.geomspace(low, high, int(values)).tolist()
    return values if values is None else [x if isinstance(x, str) else float(x) for x in values]


def _round_to_power_of_two(value: float) -> float:
    return float(2.0 ** np.round(np.log2(value)))
