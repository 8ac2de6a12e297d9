"""The adapter for kernel functions of two rows. Pickled models refer to it by this module path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from widemargin.runtime.arrays import to_dense


@dataclass(frozen=True)
class _EachPair:
    """A kernel function of two sets of rows, which calls `function` on each pair of rows."""

    function: Callable[[Any, Any], Any]

    def __call__(self, X: Any, Z: Any) -> Any:
        X, Z = (rows if isinstance(rows, list) else to_dense(rows, None) for rows in (X, Z))
        values = np.array([[self.function(x, z) for z in Z] for x in X])
        if values.size != len(X) * len(Z):
            raise ValueError(
                "The kernel function must return a number for two rows, or a matrix of shape "
                "(len(A), len(B)) for two sets of rows A and B."
            )
        return values.reshape(len(X), len(Z))
