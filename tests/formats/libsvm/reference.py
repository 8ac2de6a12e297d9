"""Running LIBSVM's programs as a reference, and small data sets for them."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

_rng = np.random.default_rng(0)
_class_indices = _rng.permutation(np.arange(120) % 4)
X = (_rng.normal(size=(120, 4)) + 1.5 * np.eye(4)[_class_indices]).round(4) * (
    _rng.random((120, 4)) < 0.9
)
classes = np.array([7, -2, 3, 0])[_class_indices]
targets = (np.sin(X[:, 0]) + X[:, 1] / 2 + _rng.normal(0, 0.2, 120)).round(4)


def run_libsvm(program, *arguments):
    """Return the standard output of one of LIBSVM's programs."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's libsvm-tools")
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def write_data(path, X, y, precomputed=False):
    with Path(path).open("w") as file:
        for serial, (row, label) in enumerate(zip(X.tolist(), y, strict=True), 1):
            pairs = [f"{i}:{value}" for i, value in enumerate(row, 1) if value or precomputed]
            print(float(label), *[f"0:{serial}"] * precomputed, *pairs, file=file)
    return path
