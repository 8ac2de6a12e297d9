"""The process's memory limit, which rejects oversized jobs early, and a reusable buffer."""

import os
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path

import numpy as np

from widemargin.runtime.arrays import Floats, Precision, allocate_aligned

if os.name == "posix":
    import resource

MIN_CHECKED_BYTES = 2**27  # smaller requests skip the system call


class TooLargeError(MemoryError, ValueError):
    """The job needs more memory than this process may allocate."""


def clamp_cache_bytes(requested_bytes: float) -> float:
    """Limit a cache to a quarter of the process's memory limit."""
    return min(requested_bytes, _get_memory_limit() / 4)


def check_memory(required_bytes: float, description: str, hint: str) -> None:
    """Raise TooLargeError if `required_bytes` exceeds the process's memory limit."""
    if required_bytes > MIN_CHECKED_BYTES and required_bytes > (limit := _get_memory_limit()):
        raise TooLargeError(
            f"{description} needs about {required_bytes / 2**30:,.1f} GiB of memory, and this "
            f"process may have {limit / 2**30:,.1f} GiB. {hint}"
        )


@cache
def _read_system_memory_limit() -> float:
    """Return the smaller of physical memory and the cgroup's limit, or infinity if unknown."""
    limits = [inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def _get_memory_limit() -> float:
    if os.name != "posix":
        return _read_system_memory_limit()
    rlimit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return min(_read_system_memory_limit(), inf if rlimit == resource.RLIM_INFINITY else rlimit)


class Workspace:
    """A buffer for one matrix at a time. The page faults of a new one cost more than filling it."""

    def __init__(self, precision: Precision) -> None:
        self._buffer = np.empty(0, precision)

    def get_matrix(self, row_count: int, column_count: int) -> Floats:
        """Return an uninitialised matrix, which invalidates the previous one."""
        size = row_count * column_count
        if len(self._buffer) < size:
            capacity = max(size, 2 * len(self._buffer))
            self._buffer = allocate_aligned(capacity, self._buffer.dtype.type)
        return self._buffer[:size].reshape(row_count, column_count)
