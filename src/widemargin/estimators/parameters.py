"""The types and constraints of constructor parameters, shared by all estimators."""

from collections.abc import Callable, Mapping
from math import inf
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np

from widemargin.kernels import Kernel
from widemargin.kernels.inputs import check_not_class
from widemargin.kernels.standard import STANDARD_KERNELS
from widemargin.runtime.devices import DEVICE_NAME

type KernelSpec = (
    Literal["linear", "poly", "rbf", "sigmoid", "laplacian", "precomputed"]
    | Kernel
    | Callable[[Any, Any], Any]
)
type GammaSpec = Literal["scale", "auto"] | float
type ClassWeight = Mapping[Any, float] | Literal["balanced"] | None
type RandomSeed = int | np.random.RandomState | None

UNSET = "deprecated"  # the default of `probability` in `sklearn.svm.SVC().get_params()`


class Rule(NamedTuple):
    """A constraint on a parameter's value, with its description for error messages."""

    allows: Callable[[Any], bool]
    description: str

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            lambda value: self.allows(value) or other.allows(value),
            f"{self.description}, or {other.description}",
        )


def create_real_rule(predicate: Callable[[Any], bool], description: str) -> Rule:
    return Rule(
        lambda value: isinstance(value, (float, int, Real)) and predicate(value), description
    )


def create_integer_rule(predicate: Callable[[Any], bool], description: str) -> Rule:
    return Rule(lambda value: isinstance(value, (int, Integral)) and predicate(value), description)


def create_option_rule(*names: str) -> Rule:
    description = ", ".join(map(repr, names))
    return Rule(lambda value: isinstance(value, str) and value in names, description)


def create_type_rule(types: Any, description: str) -> Rule:
    return Rule(lambda value: isinstance(value, types), description)


NONE = Rule(lambda value: value is None, "None")
FLAG = create_type_rule((bool, np.bool_), "True or False")
POSITIVE = create_real_rule(lambda value: 0 < value < inf, "a finite number above 0")
NOT_NEGATIVE_INTEGER = create_integer_rule(lambda value: value >= 0, "an integer, 0 or more")
NOT_NEGATIVE = create_real_rule(lambda value: 0 <= value < inf, "a finite number, 0 or more")


def create_list_rule(rule: Rule) -> Rule:
    """Return the rule for a nonempty sequence whose values must each satisfy `rule`."""

    def allows(values: Any) -> bool:
        is_sequence = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) == 1
        return is_sequence and len(values) > 0 and all(map(rule.allows, values))

    return Rule(allows, f"a list in which each is {rule.description}")


def create_grid_rule(rule: Rule) -> Rule:
    """Return the rule for a search grid whose values must each satisfy `rule`."""
    grid_size = create_integer_rule(lambda value: value > 0, "a number of values")
    return NONE | grid_size | create_list_rule(rule)


QUANTILE = create_real_rule(lambda value: 0 < value < 1, "a number above 0 and below 1")
QUANTILE_LIST = Rule(
    lambda values: create_list_rule(QUANTILE).allows(values) and bool((np.diff(values) > 0).all()),
    "a strictly increasing list of those",
)
PARAMETER_RULES: dict[str, Rule] = {
    "C": POSITIVE,
    "nu": create_real_rule(lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
    "epsilon": NOT_NEGATIVE,
    "quantile": QUANTILE | QUANTILE_LIST,
    "contamination": NONE
    | create_real_rule(lambda rate: 0 < rate <= 0.5, "a number above 0 and at most 0.5"),
    "kernel": create_option_rule(*STANDARD_KERNELS, "laplacian", "precomputed")
    | create_type_rule((Kernel, Callable), "a kernel from widemargin.kernels or a function"),
    "degree": NOT_NEGATIVE_INTEGER,
    "gamma": create_option_rule("scale", "auto") | NOT_NEGATIVE,
    "coef0": create_real_rule(lambda value: -inf < value < inf, "a finite number"),
    "tol": POSITIVE,
    "shrinking": FLAG,
    "probability": Rule((FLAG | create_option_rule(UNSET)).allows, FLAG.description),
    "warm_start": FLAG,
    "Cs": create_grid_rule(POSITIVE),
    "gammas": create_grid_rule(NOT_NEGATIVE | create_option_rule("scale", "auto")),
    "epsilons": create_grid_rule(NOT_NEGATIVE),
    "scoring": NONE | create_type_rule((str, Callable), "a scorer's name or a function"),
    "cache_size": POSITIVE,
    "class_weight": NONE
    | create_option_rule("balanced")
    | create_type_rule(Mapping, "a dict from label to weight"),
    "verbose": FLAG | NOT_NEGATIVE_INTEGER,
    "max_iter": create_integer_rule(
        lambda value: value >= -1, "-1 for no limit, or an integer, 0 or more"
    ),
    "max_time": NONE | create_real_rule(lambda value: value > 0, "a number of seconds above 0"),
    "decision_function_shape": create_option_rule("ovr", "ovo"),
    "break_ties": FLAG,
    "multi_class": create_option_rule("ovo", "ovr"),
    "random_state": NONE
    | NOT_NEGATIVE_INTEGER
    | create_type_rule(np.random.RandomState, "a RandomState"),
    "n_jobs": NONE | create_integer_rule(lambda value: value != 0, "an integer other than 0"),
    "device": NONE
    | Rule(
        lambda value: isinstance(value, str) and bool(DEVICE_NAME.fullmatch(value)),
        "a string such as 'cpu', 'cuda', 'cuda:1', 'cupy:cuda' or 'torch:cuda'",
    ),
}
UNBOUNDED_C = PARAMETER_RULES | {
    "C": create_real_rule(lambda C: C > 0, "a number above 0, or np.inf")
}


def is_enabled(flag: Any) -> bool:
    return bool(flag) and flag != UNSET


def check_parameters(estimator: Any, rules: Mapping[str, Rule] = PARAMETER_RULES) -> None:
    """Raise a `ValueError` for the first parameter of `estimator` that violates its rule."""
    check_not_class(vars(estimator).get("kernel"))
    for name, value in vars(estimator).items():
        if name in rules and not (rule := rules[name]).allows(value):
            raise ValueError(
                f"The {name!r} parameter of {type(estimator).__name__} must be {rule.description}. "
                f"Got {value!r} instead."
            )
