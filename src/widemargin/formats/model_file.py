"""`save` and `load`. `docs/model-file.md` specifies the format, which later releases must read."""

import json
import os
import struct
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from widemargin.formats.files import FormatError, PathLike, open_atomic
from widemargin.formats.libsvm.model import load_libsvm
from widemargin.formats.libsvm.model_text import is_libsvm_model
from widemargin.formats.serialization import ALIGNMENT_BYTES, Decoder, Encoder, is_model
from widemargin.formats.validation import check_condition

MAGIC = b"widemargin model"
# Version 2 adds optional attributes that change predictions, which a reader of 1 would ignore.
VERSION = 2
HEADER = struct.Struct("<16sIIQ")  # magic, version, bytes of the manifest, bytes of the arrays
CHECKSUM_BYTES = 32
MAX_MANIFEST_BYTES = 2**28  # parsed JSON takes many times its size in memory


def save(model: Any, path: PathLike) -> None:
    """Write a fitted model to a file that holds only data.

    Parameters
    ----------
    model : estimator, Pipeline or TableModel
        A fitted widemargin model, or a pipeline of scikit-learn's common transformers that ends in
        one. Its kernel must be a name, or built from `widemargin.kernels`.
    path : str or path-like
        The file to write. A failure leaves an existing file unchanged.

    Raises
    ------
    ValueError
        If the model belongs to another library, or holds a Python function or a transformer that
        is not supported.

    Examples
    --------
    >>> import tempfile, widemargin
    >>> model = widemargin.SVC().fit([[0], [1]], ["no", "yes"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     widemargin.save(model, f"{directory}/model.svm")
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("save takes the model first and then the path: save(model, path).")
    encoder = Encoder()
    root = encoder.encode_model(model)
    manifest = json.dumps(root, separators=(",", ":"), allow_nan=False).encode()
    manifest += b" " * (-(HEADER.size + len(manifest)) % ALIGNMENT_BYTES)
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise FormatError(
            f"The model's labels and other text exceed a model file's limit of "
            f"{MAX_MANIFEST_BYTES >> 20} MB. Number the labels, or use fewer categories."
        )
    header = HEADER.pack(MAGIC, VERSION, len(manifest), encoder.byte_count)
    checksum = sha256()
    with open_atomic(path) as file:
        for buffer in (header, manifest, *encoder.buffers):
            checksum.update(buffer)
            file.write(buffer)
        file.write(checksum.digest())


def load(path: PathLike) -> Any:
    """Read a model that `save` or LIBSVM wrote, without running code from the file.

    Parameters
    ----------
    path : str or path-like
        The model file. A LIBSVM model is read as `load_libsvm` reads it.

    Returns
    -------
    estimator, Pipeline or TableModel
        A fitted model whose outputs equal those of the saved one.

    Raises
    ------
    ValueError
        If the file is not a model file, is damaged, or was written by a later release.

    Examples
    --------
    >>> import tempfile, widemargin
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     widemargin.save(widemargin.SVC().fit([[0], [1]], [3, 7]), f"{directory}/model.svm")
    ...     model = widemargin.load(f"{directory}/model.svm")
    >>> model.predict([[0.9]])
    array([7])
    """
    if is_libsvm_model(path):
        return load_libsvm(path)
    try:
        with Path(path).open("rb") as file:
            return _decode_model(*_read_sections(file))
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)} {error}") from error.__cause__
    except MemoryError:
        raise FormatError(f"{os.fspath(path)} is too large for this machine's memory.") from None


def _read_sections(file: BinaryIO) -> tuple[bytes, NDArray[np.uint8]]:
    """Return the manifest and the arrays' bytes, after checking the header and the checksum."""
    header = file.read(HEADER.size)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        hint = " It looks like a pickle, which could run code." if header[0] == 0x80 else ""
        raise FormatError(
            f"is not a model file.{hint} Pass a file that widemargin.save or `widemargin fit` "
            "wrote."
        )
    if len(header) < HEADER.size:
        raise FormatError(f"is truncated: it has only {len(header)} bytes. Copy or save it again.")
    _, version, manifest_bytes, array_bytes = HEADER.unpack(header)
    if version > VERSION:
        raise FormatError(
            f"has format version {version}, and this widemargin reads up to version {VERSION}. "
            "Upgrade widemargin."
        )
    if not file.seekable():
        raise FormatError("is a pipe. Write the model to a file, and load that.")
    # The header's sizes are compared with the file's before anything is allocated.
    expected_size = HEADER.size + manifest_bytes + array_bytes + CHECKSUM_BYTES
    if (size := os.fstat(file.fileno()).st_size) != expected_size:
        raise FormatError(
            f"is {'truncated' if size < expected_size else 'oversized'}: it has {size:,} bytes, "
            f"and its header states {expected_size:,}. Copy it in binary mode, or save it again."
        )
    if manifest_bytes > MAX_MANIFEST_BYTES:
        raise FormatError(f"is oversized: a manifest takes at most {MAX_MANIFEST_BYTES >> 20} MB.")
    manifest = file.read(manifest_bytes)
    arrays = np.fromfile(file, np.uint8, array_bytes)
    checksum = sha256(header + manifest)
    checksum.update(arrays.data)
    if checksum.digest() != file.read():
        raise FormatError("is damaged: its checksum does not match. Copy or save it again.")
    return manifest, arrays


def _decode_model(manifest: bytes, arrays: NDArray[np.uint8]) -> Any:
    try:
        model = Decoder(arrays).decode(json.loads(manifest))
        check_condition(is_model(model), f"it holds a {type(model).__name__}")
    except FormatError, MemoryError:
        raise
    except Exception as error:  # inconsistent attributes can raise an exception of any type
        prefixes = {ValueError: "", KeyError: "it lacks "}
        reason = prefixes.get(type(error), f"{type(error).__name__}: ") + str(error)
        raise FormatError(
            f"does not hold a valid model ({reason:.300}). Save the model again."
        ) from error
    return model
