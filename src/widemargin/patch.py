"""Replacement of the names in `sklearn.svm`, for code that cannot be edited.

`python -m widemargin.patch script.py [ARGUMENT]...` runs a script with them replaced, and
`python -m widemargin.patch -m module [ARGUMENT]...` a module.
"""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import sklearn.svm

import widemargin
from widemargin.estimators.sklearn_internals import get_original_svm_object

PATCHED_NAMES = (
    *("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"),
    *("LinearSVC", "LinearSVR", "l1_min_c"),
)
USAGE = "Usage: python -m widemargin.patch (SCRIPT | -m MODULE) [ARGUMENT]..."


def patch_sklearn() -> None:
    """Make the names in `sklearn.svm` refer to widemargin's estimators and `l1_min_c`.

    Call it before importing the code that uses them: a module that has already run
    `from sklearn.svm import SVC` keeps scikit-learn's class.

    Examples
    --------
    >>> import widemargin
    >>> widemargin.patch_sklearn()
    >>> from sklearn.svm import SVC
    >>> SVC is widemargin.SVC
    True
    >>> widemargin.unpatch_sklearn()
    """
    for name in PATCHED_NAMES:
        setattr(sklearn.svm, name, getattr(widemargin, name))


def unpatch_sklearn() -> None:
    """Make the names in `sklearn.svm` refer to scikit-learn's own objects again.

    Existing estimators, and names that were imported under the patch, do not change.

    Examples
    --------
    >>> import sklearn.svm, widemargin
    >>> widemargin.patch_sklearn()
    >>> widemargin.unpatch_sklearn()
    >>> sklearn.svm.SVC is widemargin.SVC
    False
    """
    for name in PATCHED_NAMES:
        setattr(sklearn.svm, name, get_original_svm_object(name))


def run_patched(arguments: list[str]) -> None:
    """Run a script or a module as `python` would with these `arguments`, under the patch."""
    match arguments:
        case ["-h" | "--help"]:
            print(USAGE)
        case ["-m", module, *_]:
            if not find_spec(module.partition(".")[0]):
                sys.exit(f"There is no module named {module}. {USAGE}")
            patch_sklearn()
            sys.argv = arguments[1:]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not Path(script).exists():
                sys.exit(f"The script {script} does not exist. {USAGE}")
            patch_sklearn()
            sys.argv = arguments
            if not sys.flags.safe_path:  # `python -m` put the working directory first
                sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    run_patched(sys.argv[1:])
