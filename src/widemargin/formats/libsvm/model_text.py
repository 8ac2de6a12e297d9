"""Reading and writing LIBSVM's model file, field for field."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from widemargin.formats.files import PathLike, open_atomic
from widemargin.formats.libsvm.parser import (
    MAX_FEATURE_INDEX,
    LineReader,
    ParsedRows,
    concatenate_rows,
    format_rows,
    open_reader,
)

SVM_TYPES = ("c_svc", "nu_svc", "one_class", "epsilon_svr", "nu_svr")
KERNEL_PARAMETERS = {
    "linear": (),
    "polynomial": ("degree", "gamma", "coef0"),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "precomputed": (),
}
HEADER_FIELDS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho"),
    *("label", "probA", "probB", "prob_density_marks", "nr_sv"),
)
DENSITY_MARKS = 10  # quantiles of a one-class model's scores


@dataclass(frozen=True)
class LibsvmModel:
    """Each function is a kernel sum minus `rho`, and is positive for its pair's earlier label."""

    svm_type: str
    kernel_type: str
    kernel_parameters: dict[str, float]
    vectors: ParsedRows  # grouped by class, with their coefficients as `leading_values`
    rho: list[float]
    labels: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # nr_sv: the vectors of each class
    prob_a: list[float] | None = None  # for a regression, the scale of the Laplace distribution
    prob_b: list[float] | None = None
    density_marks: list[float] | None = None

    @property
    def is_regression(self) -> bool:
        return self.svm_type.endswith("svr")

    @property
    def has_probabilities(self) -> bool:
        if self.svm_type == "one_class":
            return bool(self.density_marks)
        return self.prob_a is not None and (self.prob_b is not None or self.is_regression)


def write_model(model: LibsvmModel, path: PathLike) -> None:
    """Write every number at full precision, whereas LIBSVM rounds the vectors to 8 digits."""
    fields: dict[str, Any] = {
        "svm_type": [model.svm_type],
        "kernel_type": [model.kernel_type],
        **{name: [value] for name, value in model.kernel_parameters.items()},
        "nr_class": [len(model.labels) or 2],
        "total_sv": [len(model.vectors.leading_values)],
        "rho": model.rho,
        "label": model.labels or None,
        "probA": model.prob_a,
        "probB": model.prob_b,
        "prob_density_marks": model.density_marks,
        "nr_sv": model.counts or None,
        "SV": [],
    }
    with open_atomic(path) as file:
        for name, values in fields.items():
            if values is not None:
                tokens = (str(value).removesuffix(".0") for value in (name, *values))
                file.write(f"{' '.join(tokens)}\n".encode())
        for rows in model.vectors.iter_chunks():
            file.write(format_rows(rows, "%r", "%r").replace(".0 ", " ").encode())


def is_libsvm_model(path: PathLike) -> bool:
    """Return whether the file starts with LIBSVM's first header field."""
    if not Path(path).is_file():  # reading from a pipe would consume it
        return False
    with open_reader(path) as reader:
        return reader.text.read(len("svm_type")) == "svm_type"


def read_model(path: PathLike) -> LibsvmModel:
    """Parse and validate a model file. No size in its header is used to allocate memory."""
    with open_reader(path) as reader:
        header = _Header(reader)
        svm_type = header.get_choice("svm_type", SVM_TYPES)
        kernel_type = header.get_choice("kernel_type", tuple(KERNEL_PARAMETERS))
        parameters = {name: header.get_parameter(name) for name in KERNEL_PARAMETERS[kernel_type]}
        (total_count,) = header.get_integers("total_sv", 1)
        (class_count,) = header.get_integers("nr_class", 1, min_value=1)
        labels, counts = [], []
        if svm_type.endswith("svc"):
            labels = header.get_integers("label", class_count, -MAX_FEATURE_INDEX - 1)
            header.check(len(set(labels)) == class_count, "a label is repeated")
            counts = header.get_integers("nr_sv", class_count)
            header.check(sum(counts) == total_count, "nr_sv does not add up to total_sv")
        else:
            header.check(class_count == 2, f"a {svm_type} has nr_class 2")
        pair_count = class_count * (class_count - 1) // 2
        rho = header.get_floats("rho", pair_count)
        sizes = {"probA": pair_count, "probB": pair_count, "prob_density_marks": DENSITY_MARKS}
        calibration = [
            header.get_floats(name, size) if name in header.fields else None
            for name, size in sizes.items()
        ]
        coef_count = max(class_count - 1, 1)
        vectors = concatenate_rows(list(reader.read_batches(coef_count)), coef_count)
        if len(vectors.leading_values) != total_count:
            raise reader.make_error(
                f"total_sv is {total_count}, but the file has {len(vectors.leading_values)} "
                "support vectors. Copy the file again"
            )
        if kernel_type == "precomputed" and not (is_valid := has_serial_number(vectors)).all():
            raise reader.make_error(
                "a precomputed kernel's vector must be 0:serial_number",
                header.line_count + 1 + int(is_valid.argmin()),
            )
    return LibsvmModel(
        svm_type, kernel_type, parameters, vectors, rho, labels, counts, *calibration
    )


def has_serial_number(rows: ParsedRows) -> Any:
    """Return whether each row starts with `0:n`, which marks row n of a precomputed kernel."""
    starts = rows.offsets[:-1]
    index, serial = np.append(rows.indices, 1)[starts], np.append(rows.values, 0)[starts]
    is_valid = (serial >= 1) & (serial <= MAX_FEATURE_INDEX) & (serial == serial.round())
    return is_valid & (index == 0) & (starts < rows.offsets[1:])


class _Header:
    """The lines before `SV`, in any order. An error names the line of the last field read."""

    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._line_number = 1
        self.fields: dict[str, tuple[int, list[str]]] = {}
        while (tokens := reader.read_tokens()) != ["SV"]:
            if not tokens:
                raise reader.make_error("the file ends before the line SV. Copy it again")
            name, *values = tokens
            if name not in HEADER_FIELDS:
                hint = "" if self.fields else ". Pass a file that svm-train wrote"
                raise reader.make_error(f"{name[:40]!a} is not a field of a LIBSVM model{hint}")
            if name in self.fields:
                raise reader.make_error(f"{name} is given twice")
            self.fields[name] = reader.line_count, values
        self.line_count = reader.line_count

    def check(self, condition: bool, message: str) -> None:
        if not condition:
            raise self._reader.make_error(message, self._line_number)

    def _get_tokens(self, name: str) -> list[str]:
        self._line_number, tokens = self.fields.get(name, (self.line_count, []))
        self.check(name in self.fields, f"the header lacks {name}")
        return tokens

    def get_choice(self, name: str, choices: tuple[str, ...]) -> str:
        value = " ".join(self._get_tokens(name))
        self.check(value in choices, f"{name} must be one of {', '.join(choices)}")
        return value

    def get_floats(self, name: str, count: int) -> list[float]:
        return self._reader.parse_floats(self._get_tokens(name), count, self._line_number)

    def get_integers(self, name: str, count: int, min_value: int = 0) -> list[int]:
        tokens = self._get_tokens(name)
        return self._reader.parse_integers(tokens, count, min_value, self._line_number)

    def get_parameter(self, name: str) -> float:
        (value,) = self.get_integers(name, 1) if name == "degree" else self.get_floats(name, 1)
        self.check(name != "gamma" or value >= 0, "gamma is negative")
        return value
