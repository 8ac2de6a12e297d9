"""The kernels compile for real devices, which Triton's interpreter does not show."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    directory = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, directory / "compile_kernels.py", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    names, sizes, uses_tensor_cores = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    assert set(names) == {
        "multiply_tiles",
        "store_tiles",
        "find_candidates",
        "mark_active_variables",
    }
    assert min(map(int, sizes)) > 0
    assert uses_tensor_cores.count("True") == len(names) - 2
