"""A thread pool that is scoped to one call, and a limit on BLAS's threads.

No summation order depends on the thread count, so products are bitwise reproducible. A multiclass
kernel fit can still vary within `tol`, because concurrent problems divide the cache.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from queue import SimpleQueue
from typing import Any, Self

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from widemargin.runtime.costs import count_chunks


class CancelledError(Exception):
    """Ends a task whose call has failed in another thread, or has been cancelled."""


@cache
def _count_cores() -> int:
    return int(cpu_count())  # reads the cgroup's quota, which is too slow for every call


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`. None means every core available to this process."""
    if n_jobs is None:
        # joblib's process pools pass each worker's core count in this variable.
        limit = os.environ.get("OMP_NUM_THREADS", "")
        is_limited = limit.isdecimal() and 0 < int(limit) < _count_cores()
        return int(limit) if is_limited else _count_cores()
    return n_jobs if n_jobs > 0 else max(1, _count_cores() + 1 + n_jobs)


class ThreadPool:
    """Runs tasks on up to `thread_count` threads, the caller's included, within a `with` block.

    A task may use the pool itself, and then gets the threads that other tasks leave idle. Workers
    start on demand and are joined at the end of the block, so a later fork inherits none. Setting
    `cancel_event` stops the tasks at their next cancellation point. A failed task cancels the
    pool permanently.
    """

    def __init__(self, thread_count: int = 1, cancel_event: threading.Event | None = None) -> None:
        self.thread_count = thread_count
        self._cancel_event = cancel_event
        self._lock = threading.Lock()
        self._running_count = 1  # threads that are running a task, or have a job to start
        self._job_count = 0  # jobs that workers have not finished
        self._workers: list[threading.Thread] = []
        # concurrent.futures has twice the latency of this queue.
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()  # False stops the workers
        self._pending_jobs: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        _active_pools.add(self)
        return self

    def __exit__(self, *exception_info: object) -> None:
        _active_pools.discard(self)
        if self._workers:
            self._wake_ups.put(False)
            for worker in self._workers:  # including any that a cancelled task is still starting
                worker.join()
            self._workers = []
            self._wake_ups = SimpleQueue()

    def raise_if_cancelled(self) -> None:
        """A cancellation point, which long tasks call between their steps."""
        if self._cancel_event and self._cancel_event.is_set():
            raise CancelledError

    def run_chunks(self, task: Callable[[int, int], object], seconds: float) -> None:
        """Call `task(chunk_index, chunk_count)` for each chunk of a job of `seconds` on one thread.

        `chunk_count` depends on the number of idle threads, so chunks must write disjoint outputs.
        """
        chunk_count = count_chunks(seconds, max_parallel=self._count_idle_threads() + 1)
        if chunk_count == 1:
            task(0, 1)
        else:
            self.map(lambda chunk_index: task(chunk_index, chunk_count), range(chunk_count))

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Return `[task(item) for item in items]`. Each available thread takes the next item."""
        item_list = list(items)
        results: list[Any] = [None] * len(item_list)
        task_indices = count()
        worker_errors: SimpleQueue[BaseException | None] = SimpleQueue()  # one for each task
        cancel_event = self._cancel_event = self._cancel_event or threading.Event()

        def run_task(index: int) -> BaseException | None:
            try:
                self.raise_if_cancelled()
                results[index] = task(item_list[index])
            except BaseException as error:
                cancel_event.set()
                return error
            return None

        def run_tasks_in_worker() -> None:
            while (index := next(task_indices)) < len(item_list):
                worker_errors.put(run_task(index))

        errors: list[BaseException | None] = []
        try:
            while (index := next(task_indices)) < len(item_list):
                self._submit_job(run_tasks_in_worker, len(item_list) - index - 1)
                errors.append(run_task(index))
            self._retract_job(run_tasks_in_worker)
            if len(errors) < len(item_list):
                self._add_running_threads(-1)  # while this thread waits, another may run
                errors += [worker_errors.get() for _ in item_list[len(errors) :]]
                self._add_running_threads(1)
        except BaseException:
            cancel_event.set()
            raise
        if failures := [error for error in errors if error is not None]:
            raise min(failures, key=lambda error: isinstance(error, CancelledError))  # the cause
        return results

    def _count_idle_threads(self) -> int:
        limit = self.thread_count
        if (pool_count := len(_active_pools)) > 1:  # concurrent calls divide the cores
            limit = min(limit, _count_cores() // pool_count)
        return max(limit - self._running_count, 0)

    def _add_running_threads(self, change: int) -> None:
        with self._lock:
            self._running_count += change

    def _submit_job(self, job: Callable[[], None], max_worker_count: int) -> None:
        """Give `job` to each idle thread, up to `max_worker_count`."""
        with self._lock:
            for _ in range(min(max_worker_count, self._count_idle_threads())):
                self._running_count += 1
                self._job_count += 1
                self._pending_jobs.append(job)
                self._wake_ups.put(True)
                if self._job_count > len(self._workers):
                    worker = threading.Thread(None, self._run_jobs, "widemargin", daemon=True)
                    worker.start()
                    self._workers.append(worker)

    def _retract_job(self, job: Callable[[], None]) -> None:
        """Make the workers that have not started `job` available to the next call."""
        with self._lock:
            while job in self._pending_jobs:
                self._pending_jobs.remove(job)
                self._running_count -= 1
                self._job_count -= 1

    def _run_jobs(self) -> None:
        while self._wake_ups.get():
            with self._lock:
                if not self._pending_jobs:
                    continue
                job = self._pending_jobs.pop()
            job()
            del job  # releases the arrays of the finished call
            with self._lock:
                self._running_count -= 1
                self._job_count -= 1
        self._wake_ups.put(False)  # stops the next worker


_active_pools: set[ThreadPool] = set()


def map_slices[Result](
    thread_pool: ThreadPool,
    item_count: int,
    seconds: float,
    task: Callable[[slice], Result],
    overhead_seconds: float = 0.0,
) -> list[Result]:
    """Return `task(item_slice)` for consecutive slices that cover `range(item_count)`.

    The slices do not depend on the thread count, so a sum of the results is bitwise reproducible.
    """
    slice_count = min(count_chunks(seconds, overhead_seconds), item_count)
    if slice_count <= 1:
        return [task(slice(0, item_count))]
    offsets = [item_count * index // slice_count for index in range(slice_count + 1)]
    return thread_pool.map(task, map(slice, offsets, offsets[1:]))


def slice_arguments(arrays: tuple[Any, ...], row_slice: slice, *shared_arguments: Any) -> Any:
    """Return one chunk's arguments: `array[row_slice]` for each array, then `shared_arguments`."""
    return *[array[row_slice] for array in arrays], *shared_arguments


class _BlasLimit:
    """A re-entrant, thread-safe context manager that limits BLAS to one thread.

    A process-wide setting is reference counted, and the last caller to exit restores it. A
    thread-local setting is restored by each caller.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        process_wide, thread_local = _find_blas_libraries()
        with self._lock:
            if not self._reference_count:
                self._previous_counts = _set_thread_counts(dict.fromkeys(process_wide, 1))
            self._reference_count += 1
        previous_local_counts = _set_thread_counts(dict.fromkeys(thread_local, 1))
        try:
            yield
        finally:
            _set_thread_counts(previous_local_counts)
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    _set_thread_counts(self._previous_counts)


def _set_thread_counts(thread_counts: dict[Any, int]) -> dict[Any, int]:
    """Set each library's thread count, and return the previous counts of those that changed."""
    previous_counts = {}
    for library, thread_count in thread_counts.items():
        if (previous_count := library.num_threads) != thread_count:
            library.set_num_threads(thread_count)
            # From threadpoolctl 3.8, only the controlling thread could restore the setting.
            getattr(library, "clear_controlling_thread", lambda: None)()
            if library.num_threads == thread_count:
                previous_counts[library] = previous_count
    return previous_counts


@cache
def _find_blas_libraries() -> tuple[list[Any], list[Any]]:
    """Return the libraries whose thread count is process-wide, and those where it is per thread."""
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, which is separate from NumPy's)

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    thread_local = [
        library
        for library in libraries
        if library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"
    ]
    return [library for library in libraries if library not in thread_local], thread_local


single_threaded_blas = _BlasLimit()

if hasattr(os, "register_at_fork"):  # a child process has none of the threads counted here
    os.register_at_fork(after_in_child=_active_pools.clear)
    os.register_at_fork(after_in_child=single_threaded_blas.reset)
