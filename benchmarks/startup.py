"""Time a new process that imports, fits 150 rows and predicts, with a cold and a warm JIT cache."""

import os
import subprocess
import sys
import tempfile

from timing import time_call

SCRIPT = """
import numpy as np
from {module} import SVC
X = np.random.default_rng(0).normal(size=(150, 4))
SVC().fit(X, np.arange(150) % {class_count}).predict(X)
"""


def time_process(module: str, class_count: int, cache_directory: str) -> float:
    command = [sys.executable, "-c", SCRIPT.format(module=module, class_count=class_count)]
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    return time_call(lambda: subprocess.run(command, env=environment, check=True))[0]


if __name__ == "__main__":
    for class_count in (2, 3):
        with tempfile.TemporaryDirectory() as directory:
            baseline = min(time_process("sklearn.svm", class_count, directory) for _ in range(3))
            cold, *warm = (time_process("widemargin", class_count, directory) for _ in range(4))
        print(
            f"{class_count} classes: scikit-learn {baseline:.2f} s, first run {cold:.2f} s "
            f"({cold / baseline:.1f}x), later runs {min(warm):.2f} s ({min(warm) / baseline:.2f}x)"
        )
