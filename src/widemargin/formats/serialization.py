"""Conversion of a model to and from a JSON manifest and the bytes of its arrays.

JSON's native values represent themselves. Any other value is an object with a "type" field. A
model's type is its public name, so a class can move between modules without changing the format.
"""

import re
import sys
import warnings
from collections.abc import Mapping
from inspect import signature
from math import isfinite, prod
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

import widemargin
from widemargin.formats.files import FormatError, make_foreign_model_error
from widemargin.formats.transformers import (
    MODULE_BY_CLASS,
    SCALAR_TYPES,
    get_transformer_name,
    get_transformer_state,
    make_unlisted_step_error,
    restore_transformer,
)
from widemargin.formats.validation import (
    check_condition,
    check_fitted_attributes,
    restore_estimator,
)
from widemargin.kernels import Kernel

ALIGNMENT_BYTES = 64  # of each array in the file
# Booleans, numbers, text and times, little-endian. Never objects or records.
DTYPE = re.compile(r"\|b1|\|[iu]1|<[iuf][248]|(\|S|<U)[1-9]\d{0,8}|<[mM]8\[\d{0,9}[a-zA-Z]{1,2}\]")
FITTED_NAME = re.compile(r"[a-zA-Z]\w*_")
SPARSE_TYPES = {"csr_array": sp.csr_array, "csr_matrix": sp.csr_matrix}
CSR_FIELDS = ("data", "indices", "indptr")


def is_model(value: Any) -> bool:
    """Return whether `value` is an estimator or a table model."""
    is_estimator = isinstance(value, BaseEstimator) and not isinstance(value, Kernel)
    return is_estimator or hasattr(value, "to_state")


def get_final_step(model: Any) -> Any:
    """Return the last step of any nested pipelines, or else `model`."""
    return get_final_step(model[-1]) if get_transformer_name(model) == "Pipeline" else model


def _get_public_class(type_name: str) -> Any:
    """Return the serializable class that widemargin exports as `type_name`, or None."""
    name = type_name.removeprefix("kernels.")
    module = widemargin if name == type_name else widemargin.kernels
    cls = getattr(module, name) if name in module.__all__ else None
    if isinstance(cls, type) and (issubclass(cls, BaseEstimator) or hasattr(cls, "to_state")):
        return cls
    return None


def _get_public_name(value: Any) -> str | None:
    name = ("kernels." if isinstance(value, Kernel) else "") + type(value).__name__
    return name if _get_public_class(name) is type(value) else None


class Encoder:
    """Converts values to JSON nodes, and collects the bytes of their arrays in `buffers`."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self.byte_count = 0

    def encode_model(self, model: Any) -> Any:
        if not is_model(final_step := get_final_step(model)) or not _get_public_name(final_step):
            fallback = "Other objects need pickle, which runs code on loading."
            raise make_foreign_model_error(final_step, "A model file", fallback)
        return self.encode(model, type(model).__name__)

    def encode(self, value: Any, path: str) -> Any:
        """Return the node of `value`. `path` is its dotted attribute path, for error messages."""
        if isinstance(value, np.generic):
            return self._encode_array(np.asarray(value), path) | {"type": "scalar"}
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if isfinite(value) else {"type": "float", "text": str(value)}
        if type(value) in (list, range):
            return [self.encode(item, path) for item in value]
        if type(value) is tuple:
            return {"type": "tuple", "items": self.encode(list(value), path)}
        if isinstance(value, Mapping):
            return {"type": "dict", "items": self.encode(list(map(list, value.items())), path)}
        if type(value) in (np.ndarray, np.memmap):
            return self._encode_array(value, path)
        if type(value) in SPARSE_TYPES.values():
            arrays = self._encode_fields({name: getattr(value, name) for name in CSR_FIELDS}, path)
            return {"type": type(value).__name__, "shape": list(map(int, value.shape))} | arrays
        if name := get_transformer_name(value):
            state = self._encode_fields(get_transformer_state(value, path), path)
            return {"type": "transformer", "class": name, "state": state}
        if name := _get_public_name(value):
            return {"type": name} | self._encode_object(value, path)
        if node := self._encode_transformer_value(value, path):
            return node
        if hasattr(value, "fit"):
            raise make_unlisted_step_error(value, path)
        if callable(value) and ".kernel" not in path:
            raise FormatError(
                f"{path} is the function {getattr(value, '__name__', value)!r}, and a model file "
                "holds only data. Apply it outside the pipeline, or use pickle, which runs code."
            )
        if callable(value):
            raise FormatError(
                f"{path} is arbitrary code, and a model file holds only data. Build the kernel "
                "from widemargin.kernels, or fit with kernel='precomputed' and keep the code "
                "yourself."
            )
        raise FormatError(
            f"{path} holds a {type(value).__name__}, which a model file cannot. Use strings, "
            "numbers or NumPy arrays there, and fit again."
        )

    def _encode_transformer_value(self, value: Any, path: str) -> Any:
        """Return the node of a column selection, a word set or a dtype, and otherwise None."""
        if type(value) is slice:
            items = [value.start, value.stop, value.step]
            return {"type": "slice", "items": self.encode(items, path)}
        if type(value) in (set, frozenset):
            return {"type": "frozenset", "items": self.encode(sorted(value, key=repr), path)}
        if isinstance(value, np.dtype) and (value.kind == "O" or DTYPE.fullmatch(value.str)):
            return {"type": "dtype", "text": value.str}
        if isinstance(value, type) and value in SCALAR_TYPES.values():
            return {"type": "class", "text": f"{value.__module__}.{value.__name__}"}
        if isinstance(value, getattr(sys.modules.get("pandas"), "Index", ())):
            return self.encode(np.asarray(value), path)
        return None

    def _encode_fields(self, fields: Mapping[str, Any], path: str) -> dict[str, Any]:
        return {name: self.encode(value, f"{path}.{name}") for name, value in fields.items()}

    def _encode_array(self, array: NDArray[Any], path: str) -> dict[str, Any]:
        shape = list(array.shape)
        if array.dtype.kind in "OT":
            return {"type": "objects", "shape": shape, "items": self.encode([*array.flat], path)}
        dtype = array.dtype.newbyteorder("<")
        if not DTYPE.fullmatch(dtype.str):
            raise FormatError(f"{path} has dtype {array.dtype}, which a model file cannot hold.")
        # The memory order is preserved because a matrix product's rounding depends on it.
        order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
        data = array.astype(dtype, copy=False).ravel(order).view(np.uint8)
        offset = self.byte_count
        padding = bytes(-len(data) % ALIGNMENT_BYTES)
        self.buffers += [data, padding]
        self.byte_count += len(data) + len(padding)
        return {"type": "array", "dtype": dtype.str, "shape": shape, "order": order, "at": offset}

    def _encode_object(self, model: Any, path: str) -> dict[str, Any]:
        """Return the fields of a table model, a kernel or an estimator."""
        if hasattr(model, "to_state"):
            return {"state": self._encode_fields(model.to_state(), path)}
        parameters = model.get_params(deep=False)
        if isinstance(model, Kernel):
            return {"parameters": self._encode_fields(parameters, path)}
        check_is_fitted(model)
        check_fitted_attributes(model)  # a file that `load` rejects must not replace a valid one
        # Other parameters that can be objects, such as `cv`, do not affect predictions.
        for name in [name for name in parameters if name != "kernel"]:
            try:
                Encoder().encode(parameters[name], name)
            except FormatError:
                del parameters[name]
                warnings.warn(
                    f"A model file cannot hold {path}.{name}, so the loaded model will have the "
                    "default. It will predict the same. Set the parameter before fitting it again.",
                    stacklevel=5,
                )
        fitted = {name: value for name, value in vars(model).items() if FITTED_NAME.fullmatch(name)}
        return {
            "parameters": self._encode_fields(parameters, path),
            "fitted": self._encode_fields(fitted, path),
        }


class Decoder:
    """Converts untrusted JSON nodes to values. Arrays are views of `buffer`, never allocated."""

    def __init__(self, buffer: NDArray[np.uint8]) -> None:
        self._buffer = buffer

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "float":
                return float(node["text"])
            case "tuple":
                return tuple(self.decode(node["items"]))
            case "dict":
                return dict(self.decode(node["items"]))
            case "slice":
                return slice(*self.decode(node["items"]))
            case "frozenset":
                return frozenset(self.decode(node["items"]))
            case "dtype" if node["text"] == "|O" or DTYPE.fullmatch(node["text"]):
                return np.dtype(node["text"])
            case "class":
                return SCALAR_TYPES[node["text"]]
            case "transformer":
                if node["class"] not in MODULE_BY_CLASS:
                    raise _make_upgrade_error(f"a {node['class']!r:.60}")
                return restore_transformer(node["class"], self._decode_fields(node["state"]))
            case "array":
                return self._decode_array(node)
            case "scalar":
                return self._decode_array(node).reshape(())[()]
            case "objects":
                return np.fromiter(self.decode(node["items"]), object).reshape(node["shape"])
            case "csr_array" | "csr_matrix":
                return self._decode_csr(node)
        return self._decode_object(node)

    def _decode_fields(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in nodes.items()}

    def _decode_array(self, node: dict[str, Any]) -> NDArray[Any]:
        shape, start = node["shape"], node["at"]
        check_condition(DTYPE.fullmatch(node["dtype"]), "an array has a forbidden dtype")
        check_condition(
            len(shape) <= 32 and all(type(size) is int and size >= 0 for size in (*shape, start)),
            "an array has an invalid shape or offset",
        )
        dtype = np.dtype(node["dtype"])
        stop = start + prod(shape) * dtype.itemsize
        check_condition(
            start % ALIGNMENT_BYTES == 0 and stop <= len(self._buffer),
            "an array is misaligned or out of bounds",
        )
        data = self._buffer[start:stop]
        if dtype.kind == "U":
            check_condition((data.view("<u4") <= 0x10FFFF).all(), "an array's text is not Unicode")
        array = data.view(dtype).reshape(shape, order=node["order"])
        return array.astype(dtype.newbyteorder("="), copy=False)

    def _decode_csr(self, node: dict[str, Any]) -> Any:
        data, indices, offsets = (self._decode_array(node[name]) for name in CSR_FIELDS)
        row_count, column_count = node["shape"]
        check_condition(
            indices.dtype.kind == offsets.dtype.kind == "i"
            and offsets.shape == (row_count + 1,)
            and offsets[0] == 0
            and (offsets[1:] >= offsets[:-1]).all()
            and data.shape == indices.shape == (offsets[-1],)
            and ((indices >= 0) & (indices < column_count)).all(),
            "a sparse matrix's indices do not match its shape",
        )
        return SPARSE_TYPES[node["type"]]((data, indices, offsets), (row_count, column_count))

    def _decode_object(self, node: dict[str, Any]) -> Any:
        if (cls := _get_public_class(node["type"])) is None:
            raise _make_upgrade_error(f"a {node['type']!r:.60}")
        if hasattr(cls, "from_state"):
            return cls.from_state(self._decode_fields(node["state"]))
        if unknown := node["parameters"].keys() - signature(cls).parameters:
            raise _make_upgrade_error(f"the parameter {min(unknown)!r:.60} of {cls.__name__}")
        model = cls(**self._decode_fields(node["parameters"]))
        if isinstance(model, Kernel):
            return model
        check_condition(
            all(map(FITTED_NAME.fullmatch, node["fitted"])), "an attribute's name is forbidden"
        )
        return restore_estimator(model, self._decode_fields(node["fitted"]))


def _make_upgrade_error(item: str) -> FormatError:
    return FormatError(f"holds {item}, which this widemargin does not know. Upgrade widemargin.")
