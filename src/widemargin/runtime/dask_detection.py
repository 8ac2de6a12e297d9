"""Detection of Dask collections, without importing Dask."""

from typing import Any

import numpy as np


def is_dask(X: Any) -> bool:
    return type(X) is not np.ndarray and hasattr(type(X), "__dask_graph__")


def check_not_dask(caller: Any, data: Any, name: str) -> None:
    """Raise TypeError for a Dask collection, which NumPy would silently load into this process.

    The message names the argument `name` and `caller`, which is an object or a description.
    """
    if is_dask(data):
        caller = caller if isinstance(caller, str) else type(caller).__name__
        raise TypeError(
            f"{name} is a Dask collection, which this call to {caller} would gather into one "
            "process. The SVMs' fit and predictions run on a cluster, given a Dask X. For anything "
            f"else, pass {name}.compute() or a sample."
        )
