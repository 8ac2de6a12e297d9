"""Every public name loads without the extras, and one that needs an extra says so when called."""

import subprocess
import sys

SCRIPT = """
import pydoc, sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "dask", "distributed", "triton"]))
import widemargin
from widemargin import *
pydoc.render_doc(widemargin)
X, y = [[0], [1]], [0, 1]
model = SVC().fit(X, y)
assert "torch" not in sys.modules
for call in (lambda: to_onnx(model), lambda: SVC(device="cuda").fit(X, y)):
    try:
        call()
    except (ImportError, RuntimeError) as error:
        print(error)
"""


def test_package_loads_and_fits_without_its_extras():
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    onnx_message, *_, gpu_message = result.stdout.splitlines()
    assert "onnxruntime" in onnx_message
    assert "`gpu` extra" in gpu_message
