"""Everything that depends on Numba's private names: the disk cache, and hooks into compilation."""

import hashlib
import pickle
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import cgutils, event
from numba.core.caching import FunctionCache, IndexDataCacheFile

NO_REFCOUNT_OPTIONS = {"_nrt": False}

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT_PATTERN = re.compile(rb"^from (widemargin[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def emit_bounds_check(context: Any, builder: Any, index: Any, size: Any) -> None:
    """Emit code that raises IndexError for an `index` outside `size`, under NUMBA_BOUNDSCHECK=1."""
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, index, size)


def make_compilation_interruptible(dispatcher: Any) -> None:
    """Make Ctrl-C stop the compilation of a Numba dispatcher.

    LLVM calls back into Python through ctypes, which discards a KeyboardInterrupt raised in the
    callback. So SIGINT is deferred until the next compiler pass starts, or compilation ends.
    """
    dispatcher.compile = _defer_sigint()(dispatcher.compile)


@contextmanager
def _defer_sigint() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    listener = _DeferredSignalListener(handler)
    signal.signal(signal.SIGINT, lambda *arguments: listener.pending.append(arguments))
    try:
        with event.install_listener("numba:run_pass", listener):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        listener.on_start(None)


class _DeferredSignalListener(event.Listener):
    """Calls a signal's handler for each pending signal when a compiler pass starts."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self.pending: list[tuple[Any, ...]] = []

    def on_start(self, _: Any) -> None:
        while self.pending and threading.current_thread() is threading.main_thread():
            self._handler(*self.pending.pop())

    def on_end(self, _: Any) -> None:
        pass


def enable_disk_cache(dispatcher: Any) -> None:
    """Cache a Numba dispatcher's machine code on disk, if a cache directory is writable."""
    with suppress(RuntimeError):
        dispatcher._cache = _SourceKeyedCache(dispatcher.py_func)


class _SourceKeyedCache(FunctionCache):
    """Numba compares only a function's file, and would run stale code after a callee changed."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), hash_sources(function.__module__)
        self._cache_file = _VerifiedCacheFile(self._cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # the disk is full, or the directory is no longer writable
            super().save_overload(signature, result)


class _VerifiedCacheFile(IndexDataCacheFile):
    """Treats a damaged file as a cache miss.

    Each data file repeats its key: after a failed or concurrent write, the index can name a file
    that holds the code of another signature or version. A checksum covers the machine code, which
    unpickling does not validate.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((self._source_stamp, key, data))
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # unpickling damaged bytes can raise any exception
            checksum, payload = super().load(key)
            if checksum == hashlib.sha256(payload).digest():
                stored_stamp, stored_key, data = pickle.loads(payload)
                if (stored_stamp, stored_key) == (self._source_stamp, key):
                    return data
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}


@cache
def hash_sources(module_name: str) -> str:
    """Hash the package's version, and the source of a module and of all that it imports from it."""
    visited = set()
    pending = ["widemargin", module_name]
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            pending.extend(_find_imports(name))
    return hashlib.sha256(b"".join(map(_read_source, sorted(visited)))).hexdigest()


def _find_imports(module_name: str) -> Iterator[str]:
    """Yield each `module` and `module.name` of the `from module import name` statements."""
    for module, names in _IMPORT_PATTERN.findall(_read_source(module_name)):
        yield module.decode()
        yield from (f"{module.decode()}.{name}" for name in re.findall(r"\w+", names.decode()))


@cache
def _read_source(module_name: str) -> bytes:
    """Return no bytes if `module_name` is not a module."""
    path = _SOURCE_ROOT.joinpath(*module_name.split("."))
    for candidate in (path.with_suffix(".py"), path / "__init__.py"):
        with suppress(OSError):
            return candidate.read_bytes()
    return b""
