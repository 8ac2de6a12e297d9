"""What every format shares: atomic writes, and errors for models that it cannot hold."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

type PathLike = str | os.PathLike[str]


class FormatError(ValueError):
    """A file is malformed, or a format cannot express a model."""


@contextmanager
def open_atomic(path: PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success. A failure leaves `path` unchanged."""
    path = Path(path)
    # A pipe or a device cannot be replaced, and /dev/stdout may be a link to an open file.
    if path.exists() and (not path.is_file() or str(path.parent) in ("/dev", "/dev/fd")):
        with path.open("ab") as stream:
            yield stream
        return
    resolved_path = path.resolve()  # so that a symbolic link is preserved
    temporary_path = resolved_path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with temporary_path.open("xb") as file:
            if resolved_path.exists():
                shutil.copymode(resolved_path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(resolved_path)
    except OSError as error:
        if error.filename == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def make_foreign_model_error(model: Any, format_name: str, fallback: str = "") -> FormatError:
    """Return the error for a model of another library, with a hint for its type."""
    module = type(model).__module__
    if hasattr(model, "steps"):
        hint = "Pass the pipeline's last step, pipeline[-1], and transform the input yourself."
    elif hasattr(model, "best_estimator_"):
        hint = "Pass the search's best_estimator_."
    elif module.startswith("sklearn.svm."):
        hint = "Convert it with widemargin.from_sklearn."
    else:
        hint = "Pass one of widemargin's estimators, or a model from fit_table."
    return FormatError(
        f"{format_name} holds only widemargin's models, and {module}.{type(model).__name__} is not "
        f"one. {hint} {fallback}".strip()
    )
