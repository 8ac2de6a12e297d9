import threading
from itertools import chain

import pytest

from widemargin.runtime import parallel
from widemargin.runtime.parallel import CancelledError, ThreadPool, resolve_thread_count


def test_map_preserves_order():
    with ThreadPool(3) as thread_pool:
        assert thread_pool.map(lambda n: n**2, range(50)) == [n * n for n in range(50)]


def test_map_raises_worker_error_and_cancels_other_tasks():
    thread_pool = ThreadPool(2)

    def run_task(index):
        if threading.current_thread() is not threading.main_thread():
            raise KeyError(index)
        while True:
            thread_pool.raise_if_cancelled()

    with pytest.raises(KeyError), thread_pool:
        thread_pool.map(run_task, range(2))


def test_map_raises_cancelled_error_when_cancel_event_is_set():
    cancel_event = threading.Event()
    cancel_event.set()
    with pytest.raises(CancelledError), ThreadPool(2, cancel_event) as thread_pool:
        thread_pool.map(abs, range(4))


def test_concurrent_pools_divide_cores(monkeypatch):
    monkeypatch.setattr(parallel, "_count_cores", lambda: 2)
    with ThreadPool(2), ThreadPool(2) as thread_pool:
        thread_ids = thread_pool.map(lambda _: threading.get_ident(), range(999))
    assert set(thread_ids) == {threading.get_ident()}


@pytest.mark.parametrize("thread_count", [16, 64])
def test_run_chunks_gives_every_thread_one_chunk(thread_count):
    barrier = threading.Barrier(thread_count, timeout=60)
    chunks = []
    with ThreadPool(thread_count) as thread_pool:
        thread_pool.run_chunks(lambda *chunk: (barrier.wait(), chunks.append(chunk)), 0.01)
    assert sorted(chunks) == [(index, thread_count) for index in range(thread_count)]


@pytest.mark.parametrize("thread_count", [16, 64])
def test_nested_maps_use_every_thread(thread_count):
    """Each of the inner tasks can finish only when all of them are running."""
    barrier = threading.Barrier(thread_count, timeout=60)
    with ThreadPool(thread_count) as thread_pool:
        arrival_indices = thread_pool.map(
            lambda _: thread_pool.map(lambda _: barrier.wait(), range(thread_count // 4)), range(4)
        )
    assert sorted(chain(*arrival_indices)) == list(range(thread_count))


def test_map_that_needed_no_worker_leaves_it_available():
    chunk_counts = set()
    with ThreadPool(2) as thread_pool:
        thread_pool.map(lambda index: None, range(2))
        thread_pool.run_chunks(lambda _, chunk_count: chunk_counts.add(chunk_count), 0.01)
    assert chunk_counts == {2}


@pytest.mark.parametrize(
    ("n_jobs", "omp_num_threads", "expected"),
    [(None, "", 8), (None, "0", 8), (None, "2", 2), (-1, "2", 8), (-3, "", 6), (5, "", 5)],
)
def test_resolve_thread_count(n_jobs, omp_num_threads, expected, monkeypatch):
    monkeypatch.setattr(parallel, "_count_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    assert resolve_thread_count(n_jobs) == expected
