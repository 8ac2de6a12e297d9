"""The scikit-learn transformers that a model file can hold, and the values in their attributes.

A file names a class only by its key in these tables, so loading imports nothing that it chooses.
None of the classes runs code or opens a file that its attributes name.
"""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from widemargin.formats.files import FormatError
from widemargin.formats.validation import check_fitted_attributes

_CLASSES_BY_MODULE = {
    "sklearn.pipeline": ("Pipeline", "FeatureUnion"),
    "sklearn.compose": ("ColumnTransformer", "make_column_selector"),
    "sklearn.preprocessing": (
        *("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"),
        *("QuantileTransformer", "PowerTransformer", "Binarizer", "PolynomialFeatures"),
        *("OneHotEncoder", "OrdinalEncoder", "FunctionTransformer"),
    ),
    "sklearn.impute": ("SimpleImputer", "MissingIndicator"),
    "sklearn.decomposition": ("PCA", "TruncatedSVD"),
    "sklearn.feature_selection": ("VarianceThreshold",),
    "sklearn.feature_extraction.text": (
        *("CountVectorizer", "TfidfVectorizer", "TfidfTransformer", "HashingVectorizer"),
    ),
    "widemargin": ("ARDScaler",),
}
MODULE_BY_CLASS = {name: module for module, names in _CLASSES_BY_MODULE.items() for name in names}
# The classes that can be the value of a parameter such as `dtype`.
SCALAR_TYPES = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (
        *(bool, int, float, str, object, np.number, np.integer, np.floating, np.bool),
        *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
        *(np.float16, np.float32, np.float64),
    )
}


def get_transformer_name(value: Any) -> str | None:
    """Return the key of the exact class of `value` in `MODULE_BY_CLASS`, or None."""
    name = type(value).__name__
    module = sys.modules.get(MODULE_BY_CLASS.get(name, ""))
    return name if getattr(module, name, None) is type(value) else None


def get_transformer_state(transformer: Any, path: str) -> dict[str, Any]:
    """Return the attributes to save. `path` locates `transformer`, for error messages."""
    if getattr(transformer, "input", "content") != "content":
        raise FormatError(
            f"{path} has input={transformer.input!r}, and a loaded model must not open files. "
            "Read the documents yourself, and fit with input='content'."
        )
    state = dict(transformer.__getstate__())
    if "memory" in state:  # a Pipeline's cache holds pickles, and only `fit` uses it
        state["memory"] = None
    return state


def restore_transformer(name: str, state: dict[str, Any]) -> Any:
    """Invert `get_transformer_state`. scikit-learn warns if its version has changed."""
    cls = getattr(import_module(MODULE_BY_CLASS[name]), name)
    if (
        state.get("input", "content") != "content"
        or state.get("memory") is not None
        or any(key.startswith("__") or callable(getattr(cls, key, None)) for key in state)
    ):
        raise ValueError(f"its {name} has a forbidden attribute")
    transformer = cls.__new__(cls)
    getattr(transformer, "__setstate__", vars(transformer).update)(state)
    if name == "ARDScaler" and any(key.endswith("_") for key in state):
        check_fitted_attributes(transformer)
    return transformer


def make_unlisted_step_error(step: Any, path: str) -> FormatError:
    return FormatError(
        f"{path} holds a {type(step).__module__}.{type(step).__name__}, which a model file "
        f"cannot. The steps that it can hold are {', '.join(MODULE_BY_CLASS)}. Replace the step, "
        "apply it outside the pipeline, or use pickle, which runs code on loading."
    )
