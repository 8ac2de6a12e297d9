"""Network traffic, worker loss, workers' exceptions, and the release of cluster memory."""

import os
import signal
import threading
import time

import dask.array as da
import numpy as np
import pytest
from primal_oracle import compute_kkt_violation
from samples import make_classification_data

from widemargin import SVC, LinearSVC, NuSVC
from widemargin.cluster.kernel_client import DistributedState
from widemargin.cluster.workers import WorkerGroup, WorkerLostError
from widemargin.inspection import certify
from widemargin.solvers.smo import decomposition

X, y = make_classification_data(2500, separation=0.5)
# Dask's own failures raise these too, and asyncio treats the last two specially.
ERROR_CLASSES = [FileNotFoundError, TimeoutError, RuntimeError, StopIteration, SystemExit]


@pytest.fixture(autouse=True)
def limit_working_set_size(monkeypatch):
    monkeypatch.setattr(decomposition, "MAX_WORKING_SET", 128)


class RoundTrips(list):
    """The `WorkerGroup` of each round trip. `hooks[n]` is called before round trip number n."""

    def __init__(self):
        self.hooks = {}


@pytest.fixture
def round_trips(monkeypatch):
    call_all = WorkerGroup.call_all
    recorded = RoundTrips()

    def record_call(self, *arguments, **keywords):
        recorded.append(self)
        recorded.hooks.get(len(recorded), lambda: None)()
        return call_all(self, *arguments, **keywords)

    monkeypatch.setattr(WorkerGroup, "call_all", record_call)
    return recorded


def wait_until(predicate, timeout=10):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_memory_released(client):
    def list_keys(dask_worker):
        return [*dask_worker.data, *dask_worker.state.actors]

    wait_until(lambda: not any(client.run(list_keys).values()))


def kill_worker(client):
    address = min(client.nthreads())
    os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)


def raise_worker_lost(*_):
    raise WorkerLostError


def raise_keyboard_interrupt(*_):
    raise KeyboardInterrupt


def test_iteration_takes_one_round_trip_and_client_receives_few_rows(
    client, round_trips, monkeypatch
):
    iterations = []
    update_gradient = DistributedState.update_gradient
    monkeypatch.setattr(
        DistributedState, "update_gradient", lambda *args: iterations.append(update_gradient(*args))
    )
    X, y = make_classification_data(100_000, separation=3)
    SVC().fit(da.from_array(X, (20_000, 4)), y)
    assert len(round_trips) <= len(iterations) + 16
    assert round_trips[0].bytes_received < X.nbytes / 10
    assert_memory_released(client)


def test_interrupt_releases_fit_memory_and_keeps_persisted_input(client, round_trips):
    model = SVC().fit(X[:100], y[:100])
    persisted = da.from_array(X, (600, 4)).persist()
    round_trips.hooks[12] = raise_keyboard_interrupt
    with pytest.raises(KeyboardInterrupt) as exception_info:
        model.fit(persisted, y)
    assert model.shape_fit_ == (100, 4)
    assert (persisted.compute() == X).all()
    for future in client.futures_of(persisted):
        future.release()
    assert_memory_released(client)
    assert exception_info.traceback  # which still refers to every frame


def test_fit_resumes_from_checkpoint_after_worker_is_killed(client, round_trips, caplog):
    model = SVC(C=10, gamma=0.5)
    X_dask = da.from_array(X, (600, 4))
    model.fit(X_dask, y)
    baseline_count = len(round_trips)
    round_trips.hooks[baseline_count * 5 // 3] = lambda: kill_worker(client)
    model.fit(X_dask, y)
    assert "A worker was lost" in caplog.text
    assert compute_kkt_violation(model, X, y) <= 1e-3
    assert round_trips.count(round_trips[-1]) < baseline_count * 0.75
    assert_memory_released(client)


@pytest.mark.parametrize(
    "model", [NuSVC(), SVC(kernel="linear"), LinearSVC(loss="hinge", tol=1e-7)], ids=str
)
def test_every_solver_resumes_after_worker_loss(round_trips, model):
    X, y = make_classification_data(900, class_count=3)
    model.fit(da.from_array(X), y)
    baseline_count = len(round_trips)
    round_trips.hooks[baseline_count * 5 // 3] = raise_worker_lost
    assert certify(model.fit(da.from_array(X), y), X, y).optimal
    assert round_trips[-1] is not round_trips[baseline_count]


def test_checkpoint_is_discarded_if_recomputed_rows_differ(round_trips, tmp_path):
    def change_rows_and_lose_worker():
        np.save(path, X[::-1])
        raise_worker_lost()

    np.save(path := tmp_path / "rows.npy", X)
    round_trips.hooks[20] = change_rows_and_lose_worker
    X_dask = da.zeros(X.shape).map_blocks(lambda _: np.load(path), meta=X[:0])
    assert compute_kkt_violation(SVC(gamma=0.5).fit(X_dask, y), X[::-1], y) <= 1e-3


def test_repeated_worker_loss_raises(monkeypatch):
    monkeypatch.setattr(DistributedState, "verify", raise_worker_lost)
    with pytest.raises(RuntimeError, match="lost a worker 4 times in a row"):
        SVC().fit(da.from_array(X), y)


@pytest.mark.parametrize("error_class", ERROR_CLASSES[:3])
def test_kernel_function_error_propagates_without_retry(client, caplog, error_class):
    client_pid = os.getpid()

    def compute_kernel(A, B):
        if os.getpid() != client_pid:
            raise error_class("raised by the kernel")
        return A @ B.T

    with pytest.raises(error_class, match="raised by the kernel") as exception_info:
        SVC(kernel=compute_kernel).fit(da.from_array(X), y)
    assert "in compute_kernel" in exception_info.value.__notes__[-1]
    assert "A worker was lost" not in caplog.text
    assert_memory_released(client)


@pytest.mark.parametrize("model", [SVC(), LinearSVC()], ids=str)
@pytest.mark.parametrize("error_class", ERROR_CLASSES[:3])
def test_input_graph_error_propagates(model, error_class):
    def read_chunk(_):
        raise error_class("raised by the reader")

    with pytest.raises(error_class, match="raised by the reader"):
        model.fit(da.from_array(X).map_blocks(read_chunk, meta=X[:0]), y)


@pytest.mark.parametrize("error_class", ERROR_CLASSES)
def test_actor_call_error_keeps_its_class(client, error_class):
    def raise_error(state):
        raise error_class("raised by the call")

    with WorkerGroup(client, 2) as workers:
        workers.create_actors(lambda *_: None, "ab")
        with pytest.raises(error_class, match="raised by the call"):
            workers.call_all(raise_error)
        assert workers.call_all(str) == ["None", "None"]


@pytest.mark.parametrize("error_class", ERROR_CLASSES[:3])
def test_actor_constructor_error_keeps_its_class(client, error_class):
    def create_state(*_):
        raise error_class("raised by the constructor")

    with WorkerGroup(client, 2) as workers, pytest.raises(error_class, match="by the constructor"):
        workers.create_actors(create_state, "ab")


def test_unpicklable_error_is_reported_by_its_traceback(client):
    def raise_error(state):
        raise KeyError(threading.Lock())

    with WorkerGroup(client, 1) as workers:
        workers.create_actors(lambda *_: None, "a")
        with pytest.raises(RuntimeError, match=r"(?s)On a Dask worker.*raise_error.*KeyError"):
            workers.call_all(raise_error)


@pytest.mark.parametrize("model", [SVC(tol=1e-6), LinearSVC(tol=1e-9)], ids=str)
def test_fits_complete_inside_tasks_that_occupy_every_worker_thread(client, model):
    X, y = make_classification_data(600)

    def fit_and_predict():
        X_dask = da.from_array(X, (200, 4))
        return model.fit(X_dask, y).decision_function(X_dask).compute(), model.score(X_dask, y)

    futures = [
        client.submit(fit_and_predict, workers=[address], pure=False)
        for address in client.nthreads()
    ]
    model.fit(X, y)
    for future in futures:
        scores, accuracy = future.result(timeout=120)
        np.testing.assert_allclose(scores, model.decision_function(X), atol=1e-3)
        assert accuracy == model.score(X, y)
        future.release()
    assert_memory_released(client)


def test_exit_cancels_running_call(client, monkeypatch, tmp_path):
    def run_until_cancelled(thread_pool):
        try:
            for _ in range(3000):
                thread_pool.raise_if_cancelled()
                time.sleep(0.01)
        finally:
            (tmp_path / "ended").touch()

    def interrupt_later(_):
        time.sleep(0.2)
        raise KeyboardInterrupt

    with WorkerGroup(client, 1) as workers:
        workers.create_actors(lambda thread_pool, *_: thread_pool, "a")
        monkeypatch.setattr(workers, "_wait_for_result", interrupt_later)
        with pytest.raises(KeyboardInterrupt):
            workers.call_all(run_until_cancelled)
    assert_memory_released(client)
    wait_until((tmp_path / "ended").exists)


def test_duplicate_call_raises_worker_lost_error(client):
    with WorkerGroup(client, 2) as workers:
        workers.create_actors(lambda thread_pool, index, name: (index, name), "ab")
        assert workers.call_all(list) == [[0, "a"], [1, "b"]]
        workers._call_counts[1] -= 1
        with pytest.raises(WorkerLostError):
            workers.call_all(list)
