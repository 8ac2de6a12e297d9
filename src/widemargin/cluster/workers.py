"""Stateful objects on the Dask workers, remote calls to them, and retry after a worker is lost.

Each object is held by a Dask actor. An actor call bypasses the scheduler's task graph, so it takes
a millisecond or two, but Dask does not repeat it after a failure: `run_with_retry` does that.
"""

import logging
import pickle
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import cycle
from typing import Any, Self

from widemargin.runtime.parallel import ThreadPool, single_threaded_blas

try:
    import cloudpickle
    import distributed
except ImportError as error:
    raise ImportError(
        'Training on a Dask collection needs dask.distributed: pip install "dask[distributed]".'
    ) from error

POLL_SECONDS = 0.5  # between liveness checks while waiting for a worker
REPLACEMENT_TIMEOUT_SECONDS = 10  # for a lost worker's replacement to connect
MAX_CONSECUTIVE_LOSSES = 3  # with no solver iteration between them

logger = logging.getLogger("widemargin.cluster")


class WorkerLostError(RuntimeError):
    """A worker has died, or no longer holds its state."""


class WorkerActor:
    """Holds one worker's state, and applies to it the functions that the client sends."""

    def __init__(self, create_state: Callable[..., Any], *arguments: Any) -> None:
        self._cancel_event = threading.Event()
        self._call_count = 0
        self._thread_pool = ThreadPool(distributed.get_worker().state.nthreads, self._cancel_event)
        self._state = create_state(self._thread_pool, *arguments)

    def call(self, sequence_number: int, request: bytes) -> bytes:
        """Execute a pickled request, and return the pickled pair (result, exception).

        An exception is returned as data. If raised, an OSError or TimeoutError from a user's kernel
        function could not be told from a network failure.
        """
        try:
            # Dask may deliver a call twice, or recreate an actor without its later state.
            if sequence_number != self._call_count:
                raise WorkerLostError
            self._call_count += 1
            function, arguments, replaces_state = pickle.loads(request)
            with self._thread_pool, single_threaded_blas():
                result = function(self._state, *arguments)
            if replaces_state:
                self._state = result
                result = None
            return pickle.dumps((result, None), pickle.HIGHEST_PROTOCOL)
        except BaseException as error:
            return _serialize_error(error)

    async def cancel(self) -> None:
        """Cancel the call in progress. A coroutine runs on the event loop, and so concurrently."""
        self._cancel_event.set()


def _serialize_error(error: BaseException) -> bytes:
    """Pickle (None, `error`) with the traceback as a note, or a RuntimeError if that fails."""
    message = "On a Dask worker:\n" + "".join(traceback.format_exception(error))
    try:
        error.add_note(message)
        pickle.loads(response := cloudpickle.dumps((None, error)))
    except Exception:
        return pickle.dumps((None, RuntimeError(message)))
    return response


class WorkerGroup:
    """`worker_count` actors, for a `with` block whose exit releases all their cluster memory.

    If the cluster has fewer workers than that, a worker hosts several actors.
    """

    def __init__(self, client: Any, worker_count: int) -> None:
        self.client = client
        self.indices = list(range(worker_count))  # of the actors that `call_all` calls
        self.round_trip_count = self.bytes_sent = self.bytes_received = 0
        self.has_progressed = False  # whether a retry would resume from a newer checkpoint
        self._addresses = dict(zip(self.indices, cycle(sorted(client.nthreads()))))
        self._call_counts: Counter[int] = Counter()
        self._futures: list[Any] = []
        self._actor_futures: list[Any] = []
        self._actors: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        traffic = self.round_trip_count, self.bytes_sent, self.bytes_received
        logger.info("%d round trips, %d bytes sent, %d received", *traffic)
        for actor in self._actors:
            with suppress(RuntimeError, OSError):  # its worker is gone
                actor.cancel().result(POLL_SECONDS)
        self.release_futures()
        self.client.cancel(self._actor_futures)

    def track_futures(self, futures: list[Any]) -> list[Any]:
        """Return `futures`, and release them on exit even if a traceback still refers to them."""
        self._futures += futures
        return futures

    def map_tasks(
        self, function: Callable[..., Any], *iterables: Any, **keywords: Any
    ) -> list[Any]:
        """`Client.map`, with the futures tracked."""
        return self.track_futures(self.client.map(function, *iterables, pure=False, **keywords))

    def release_futures(self) -> None:
        while self._futures:
            self._futures.pop().release()

    def create_actors(self, create_state: Callable[..., Any], arguments: Iterable[Any]) -> None:
        """Give actor i the state `create_state(thread_pool, i, arguments[i])`.

        Futures in `arguments` are replaced by their results.
        """
        for (index, address), argument in zip(self._addresses.items(), arguments, strict=True):
            options = {"actor": True, "workers": [address], "pure": False}
            self._actor_futures.append(
                self.client.submit(WorkerActor, create_state, index, argument, **options)
            )
        self._actors = [self._wait_for_result(future) for future in self._actor_futures]

    def call_all[Result](
        self, function: Callable[..., Result], *arguments: Any, indices: Iterable[int] = ()
    ) -> list[Result]:
        """Return `function(state, *arguments)` from each actor, or from those in `indices`."""
        request: bytes = cloudpickle.dumps((function, arguments, False))
        return self._send_requests(dict.fromkeys(indices or self.indices, request))

    def call_each[Result](
        self, function: Callable[..., Result], arguments: Mapping[int, tuple[Any, ...]]
    ) -> list[Result]:
        """Return `function(state, *arguments[i])` from each actor i in `arguments`."""
        return self._send_requests(
            {i: cloudpickle.dumps((function, arguments[i], False)) for i in arguments}
        )

    def replace_state(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Replace each actor's state by `function(state, *arguments)`."""
        self._send_requests(
            dict.fromkeys(self.indices, cloudpickle.dumps((function, arguments, True)))
        )

    def _send_requests(self, requests: dict[int, bytes]) -> list[Any]:
        """Make one round trip to the actors in `requests`, and re-raise any worker's exception."""
        try:
            calls = [self._actors[i].call(self._call_counts[i], requests[i]) for i in requests]
            responses = [self._wait_for_result(call) for call in calls]
        except (RuntimeError, OSError) as error:  # from Dask, since `WorkerActor.call` never raises
            raise WorkerLostError from error
        self._call_counts.update(requests.keys())
        self.round_trip_count += 1
        self.bytes_sent += sum(map(len, requests.values()))
        self.bytes_received += sum(map(len, responses))
        results, errors = zip(*map(pickle.loads, responses), strict=True)
        for worker_error in errors:
            if worker_error is not None:
                raise worker_error
        return list(results)

    def _wait_for_result(self, future: Any) -> Any:
        """Return the result of `future`, or raise WorkerLostError if a worker dies first."""
        while not future.done():
            with suppress(TimeoutError):  # if the task itself raised one, it is raised again below
                return future.result(POLL_SECONDS)
            dead_workers = {self._addresses[i] for i in self.indices} - set(self.client.nthreads())
            if dead_workers or any(f.status in ("lost", "cancelled") for f in self._actor_futures):
                raise WorkerLostError
        return future.result()


def run_with_retry[Result](run_attempt: Callable[[WorkerGroup], Result]) -> Result:
    """Return `run_attempt(workers)` on the current client, calling it again if a worker is lost.

    Every attempt has the same number of actors, so it can resume from the last one's checkpoint.
    """
    worker_count = loss_count = 0
    with _open_client() as client:
        while True:
            client.submit(int, pure=False).result()  # makes an adaptive cluster start a worker
            worker_count = worker_count or len(client.nthreads())
            try:
                with WorkerGroup(client, worker_count) as workers:
                    return run_attempt(workers)
            except WorkerLostError as error:
                loss_count = 1 if workers.has_progressed else loss_count + 1
                if loss_count > MAX_CONSECUTIVE_LOSSES:
                    raise RuntimeError(
                        f"The cluster lost a worker {loss_count} times in a row with no solver "
                        "progress. The workers may be out of memory: see their logs, and add "
                        "workers or memory."
                    ) from error
            logger.warning("A worker was lost. The fit resumes once the rows are repartitioned.")
            with suppress(TimeoutError):
                client.wait_for_workers(worker_count, REPLACEMENT_TIMEOUT_SECONDS)


def _open_client() -> AbstractContextManager[Any]:
    """Return a context that yields the current client.

    Inside a task it also secedes from the worker's thread pool, whose slots the fit's tasks need.
    """
    with suppress(ValueError):  # not inside a task
        distributed.get_worker()
        return distributed.worker_client()
    try:
        return nullcontext(distributed.get_client())
    except ValueError:
        raise ValueError(
            "X is a Dask collection, but there is no dask.distributed Client. Start one, as in "
            "Client(LocalCluster()), or pass X.compute() to train in this process."
        ) from None
