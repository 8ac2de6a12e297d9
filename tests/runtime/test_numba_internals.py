"""The disk cache and Ctrl-C, on a small package whose entry point inlines another module."""

import importlib.util
import shutil
import signal
import sys
from contextlib import suppress

import numba
import pytest
from numba.core import caching, event

from widemargin.runtime import numba_internals
from widemargin.runtime.jit import jit

CALLEE_SOURCE = """
from widemargin.runtime.jit import jit_inline

@jit_inline
def get_increment():
    return 1
"""
CALLER_SOURCE = """
from widemargin.callee import get_increment
from widemargin.runtime.jit import jit

@jit
def increment(x):
    return x + get_increment()
"""


@pytest.fixture
def import_function(tmp_path, monkeypatch):
    """Return a function that imports `increment` from disk, as a new process would."""
    package_directory = tmp_path / "widemargin"
    package_directory.mkdir()
    (package_directory / "__init__.py").write_text("__version__ = '1'")
    (package_directory / "callee.py").write_text(CALLEE_SOURCE)
    (package_directory / "caller.py").write_text(CALLER_SOURCE)
    monkeypatch.setattr(numba_internals, "_SOURCE_ROOT", tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def clear_source_caches():
        numba_internals.hash_sources.cache_clear()
        numba_internals._read_source.cache_clear()

    def import_modules():
        clear_source_caches()
        for name in ("callee", "caller"):
            path = package_directory / f"{name}.py"
            spec = importlib.util.spec_from_file_location(f"widemargin.{name}", path)
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, spec.name, module)
            spec.loader.exec_module(module)
        return module.increment

    yield import_modules
    clear_source_caches()


def assert_call(function, expected, from_cache):
    assert function(1) == expected
    assert bool(function.stats.cache_hits) == from_cache


@pytest.mark.parametrize(("file_name", "expected"), [("callee.py", 3), ("__init__.py", 2)])
def test_upgrade_invalidates_cache(import_function, tmp_path, file_name, expected):
    assert_call(import_function(), 2, from_cache=False)
    assert_call(import_function(), 2, from_cache=True)
    path = tmp_path / "widemargin" / file_name
    path.write_text(path.read_text().replace("1", "2"))
    assert_call(import_function(), expected, from_cache=False)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "zeroed"])
def test_damaged_file_is_a_miss_and_is_replaced(import_function, tmp_path, suffix, damage):
    import_function()(1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    content = path.read_bytes()
    middle = len(content) // 2
    zeroed = content[:middle] + bytes(64) + content[middle + 64 :]
    path.write_bytes({"empty": b"", "truncated": content[:middle], "zeroed": zeroed}[damage])
    assert_call(import_function(), 2, from_cache=False)
    assert_call(import_function(), 2, from_cache=True)


def test_failed_write_does_not_expose_stale_code(import_function, tmp_path, monkeypatch):
    def fail_to_write(*arguments):
        raise OSError("No space left on device")

    import_function()(1)
    (tmp_path / "widemargin" / "callee.py").write_text(CALLEE_SOURCE.replace("1", "2"))
    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", fail_to_write)
    assert_call(import_function(), 3, from_cache=False)  # the new index names the old data file
    assert_call(import_function(), 3, from_cache=False)


def test_unwritable_cache_directory_is_a_miss(import_function, tmp_path):
    function = import_function()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert_call(function, 2, from_cache=False)


@pytest.mark.parametrize("event_kind", ["numba:llvm_lock", "numba:compiler_lock"])
def test_sigint_in_callback_that_discards_exceptions_stops_compilation(import_function, event_kind):
    class InterruptOnce(event.Listener):
        def on_start(self, _):
            pass

        def on_end(self, _):
            if not sent_signals and signal.getsignal(signal.SIGINT) is not raise_interrupt:
                sent_signals.append(signal.SIGINT)
                with suppress(KeyboardInterrupt):  # as ctypes does
                    signal.raise_signal(signal.SIGINT)

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    sent_signals = []
    function = import_function()
    previous_handler = signal.signal(signal.SIGINT, raise_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), event.install_listener(event_kind, InterruptOnce()):
            function(1)
        assert signal.getsignal(signal.SIGINT) is raise_interrupt
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert function(1) == 2


def test_function_without_source_file_compiles_without_cache():
    assert jit(eval("lambda x: x + 1"))(1) == 2
