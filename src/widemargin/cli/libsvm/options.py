"""The options of `svm-train`, with LIBSVM's defaults and validation messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from widemargin.cli.libsvm.command import UsageError, parse_number, split_arguments

C_SVC, NU_SVC, ONE_CLASS, EPSILON_SVR, NU_SVR = range(5)
LINEAR, POLYNOMIAL, RBF, SIGMOID, PRECOMPUTED = range(5)


def _define_flag(letter: str, default: float | None) -> Any:
    return field(default=default, metadata={"letter": letter})


@dataclass(frozen=True)
class TrainingOptions:
    """LIBSVM's `svm_parameter`, with the estimators' parameter names where they have one."""

    svm_type: int = _define_flag("s", C_SVC)
    kernel_type: int = _define_flag("t", RBF)
    degree: int = _define_flag("d", 3)
    gamma: float = _define_flag("g", 0.0)  # 0 selects 1 / the largest feature index
    coef0: float = _define_flag("r", 0.0)
    C: float = _define_flag("c", 1.0)
    nu: float = _define_flag("n", 0.5)
    epsilon: float = _define_flag("p", 0.1)
    cache_size: float = _define_flag("m", 100.0)
    tol: float = _define_flag("e", 1e-3)
    shrinking: int = _define_flag("h", 1)
    probability: int = _define_flag("b", 0)
    fold_count: int | None = _define_flag("v", None)
    class_weight: dict[int, float] = field(default_factory=dict)
    quiet: bool = False

    @property
    def is_classification(self) -> bool:
        return self.svm_type in (C_SVC, NU_SVC)


def parse_options(arguments: Sequence[str]) -> tuple[TrainingOptions, list[str]]:
    """Return the validated options and the one or two file names in `arguments`."""
    letter_fields = {f.metadata["letter"]: f for f in fields(TrainingOptions) if f.metadata}
    arities = dict.fromkeys([*letter_fields, "w"], 1) | {"q": 0}
    flags, file_names = split_arguments(arguments, arities, {1, 2})
    values: dict[str, Any] = {}
    class_weight: dict[int, float] = {}
    for flag in flags:
        if flag.letter == "q":
            values["quiet"] = True
        elif flag.letter == "w":  # repeated weights for one label multiply, as in LIBSVM
            label = int(parse_number(flag.suffix, "The label in -w<label>"))
            class_weight[label] = class_weight.get(label, 1.0) * flag.parse_numbers()[0]
        else:
            option = letter_fields[flag.letter]
            values[option.name] = (float if option.type is float else int)(flag.parse_numbers()[0])
    options = TrainingOptions(class_weight=class_weight, **values)
    _check_options(options)
    return options, file_names


def _check_options(options: TrainingOptions) -> None:
    """Apply the checks of `svm_check_parameter`, each only where its parameter is used."""
    if options.fold_count is not None and options.fold_count < 2:
        raise UsageError("n-fold cross validation: n must >= 2")
    svm_type, kernel_type = options.svm_type, options.kernel_type
    errors = {
        "unknown svm type": svm_type not in range(5),
        "unknown kernel type": kernel_type not in range(5),
        "gamma < 0": kernel_type in (POLYNOMIAL, RBF, SIGMOID) and options.gamma < 0,
        "degree of polynomial kernel < 0": kernel_type == POLYNOMIAL and options.degree < 0,
        "cache_size <= 0": options.cache_size <= 0,
        "eps <= 0": options.tol <= 0,
        "C <= 0": svm_type in (C_SVC, EPSILON_SVR, NU_SVR) and options.C <= 0,
        "nu <= 0 or nu > 1": svm_type in (NU_SVC, ONE_CLASS, NU_SVR) and not 0 < options.nu <= 1,
        "p < 0": svm_type == EPSILON_SVR and options.epsilon < 0,
        "shrinking != 0 and shrinking != 1": options.shrinking not in (0, 1),
        "probability != 0 and probability != 1": options.probability not in (0, 1),
        "weight < 0": min(options.class_weight.values(), default=0) < 0,
    }
    for message, is_violated in errors.items():
        if is_violated:
            raise ValueError(message)
