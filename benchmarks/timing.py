"""Time and memory measurements that the benchmarks have in common."""

import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

MAX_CALL_COUNT = 200


def time_call[Result](call: Callable[[], Result], min_seconds: float = 0.0) -> tuple[float, Result]:
    """Return the best time of `call` and its last result.

    It is repeated until the calls total `min_seconds`, so by default it runs once.
    """
    times = []
    while not times or (sum(times) < min_seconds and len(times) < MAX_CALL_COUNT):
        start = perf_counter()
        result = call()
        times.append(perf_counter() - start)
    return min(times), result


def get_peak_megabytes() -> int:
    """Return the peak resident memory on Linux. `ru_maxrss` would include the parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024
