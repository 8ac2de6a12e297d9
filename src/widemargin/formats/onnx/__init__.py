"""Export to ONNX, as standard operators in float64."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from onnx import ModelProto


# The annotation is quoted so that `inspect.signature` does not evaluate it.
def to_onnx(model: Any, X: Any = None, *, dtype: DTypeLike = np.float64) -> "ModelProto":  # noqa: UP037
    """Convert a fitted model to ONNX, and verify the result in onnxruntime.

    Parameters
    ----------
    model : estimator, Pipeline or TableModel
        A fitted widemargin model, or a pipeline that ends in one. The graph has one input, `X`.
        A table model, or a `ColumnTransformer` on a data frame, gets one for each column.
    X : array-like, data frame or dict, optional
        Rows on which to verify the export. A pipeline that selects or encodes columns requires
        them, because they give the columns' types.
    dtype : {np.float64, np.float32}, default=np.float64
        The type of the numeric inputs and outputs. The arithmetic is always float64.

    Returns
    -------
    onnx.ModelProto
        A graph whose outputs are `prediction` for a regressor, and otherwise `label` followed by
        `probabilities` or `scores`.

    Raises
    ------
    ImportError
        If onnx, onnxruntime or, for a pipeline, skl2onnx is not installed.
    ValueError
        If ONNX cannot express the model, or the export's outputs differ from the model's.

    Examples
    --------
    >>> import widemargin
    >>> model = widemargin.SVC().fit([[0], [1]], ["no", "yes"])
    >>> proto = widemargin.to_onnx(model)  # doctest: +SKIP
    >>> [output.name for output in proto.graph.output]  # doctest: +SKIP
    ['label', 'scores']
    """
    # Checked here, because `help(widemargin)` and `import *` load this module without the extra.
    if missing := [name for name in ("onnx", "onnxruntime") if not find_spec(name)]:
        message = (
            f"to_onnx builds its graph with onnx and verifies it with onnxruntime, and "
            f"{' and '.join(missing)} cannot be imported. Run: pip install onnx onnxruntime"
        )
        if "onnxruntime" in missing and sys.version_info >= (3, 15):
            message += (
                "\nIf pip finds no onnxruntime for this version of Python, write the model with "
                "widemargin.save, and load and export it under Python 3.14."
            )
        raise ImportError(message)
    from widemargin.formats.onnx.export import export_model

    return export_model(model, X, np.dtype(dtype))
