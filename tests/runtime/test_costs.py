import threading

import pytest

from widemargin.runtime.costs import (
    MAX_SLICE_SECONDS,
    MIN_SLICE_SECONDS,
    SECONDS_PER_VALUE,
    count_chunks,
)
from widemargin.runtime.parallel import ThreadPool, map_slices


@pytest.mark.parametrize("seconds", [0, 1e-5, 3e-4, 1e-2, 0.5, 100])
@pytest.mark.parametrize("overhead_seconds", [0, 1e-6, 1e-3])
@pytest.mark.parametrize("max_parallel", [1, 3, 128])
def test_chunk_duration_is_within_limits(seconds, overhead_seconds, max_parallel):
    chunk_count = count_chunks(seconds, overhead_seconds, max_parallel)
    assert seconds / chunk_count <= MAX_SLICE_SECONDS
    assert chunk_count == 1 or seconds / chunk_count >= max(MIN_SLICE_SECONDS, overhead_seconds)


@pytest.mark.parametrize(("value_count", "thread_count"), [(5e6, 16), (1e7, 32), (2e7, 64)])
def test_large_product_occupies_every_thread_with_the_serial_slices(value_count, thread_count):
    barrier = threading.Barrier(thread_count, timeout=60)

    def wait_for_all_threads(item_slice):
        barrier.wait()
        return item_slice

    seconds = value_count * SECONDS_PER_VALUE
    with ThreadPool(thread_count) as thread_pool:
        actual = map_slices(thread_pool, 1000, seconds, wait_for_all_threads)
    assert actual == map_slices(ThreadPool(), 1000, seconds, lambda item_slice: item_slice)


@pytest.mark.parametrize("item_count", [0, 1, 5, 1001])
def test_slices_cover_every_item_once(item_count):
    chunks = map_slices(ThreadPool(), item_count, 1.0, list(range(item_count)).__getitem__)
    assert [item for chunk in chunks for item in chunk] == list(range(item_count))
    assert all(chunks) or not item_count
