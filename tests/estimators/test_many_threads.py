"""Many threads all get work, and give the answer of one thread."""

import threading

import numpy as np
import pytest
from samples import make_classification_data

from widemargin import SVC, LinearSVC
from widemargin.runtime.parallel import ThreadPool


@pytest.fixture
def max_concurrency(monkeypatch):
    """The first map with a task for each thread starts none until all threads hold one."""
    result = [0]
    original_map = ThreadPool.map

    def map_in_lockstep(pool, task, items):
        items = list(items)
        if result[0] or len(items) < pool.thread_count:
            return original_map(pool, task, items)
        barrier = threading.Barrier(pool.thread_count, timeout=60)
        result[0] = pool.thread_count

        def run_task(index):
            if index < pool.thread_count:
                barrier.wait()
            return task(items[index])

        return original_map(pool, run_task, range(len(items)))

    monkeypatch.setattr(ThreadPool, "map", map_in_lockstep)
    return result


@pytest.mark.parametrize("thread_count", [16, 64])
@pytest.mark.parametrize(
    ("estimator_class", "shape"), [(SVC, (12_000, 60)), (LinearSVC, (120_000, 300))]
)
def test_every_thread_works_on_one_problem(estimator_class, shape, thread_count, request):
    X, y = make_classification_data(*shape, 2, 0.1)
    expected = estimator_class(n_jobs=1).fit(X, y).decision_function(X[:100])
    concurrency = request.getfixturevalue("max_concurrency")
    model = estimator_class(n_jobs=thread_count).fit(X, y)
    assert concurrency == [thread_count]
    np.testing.assert_array_equal(model.decision_function(X[:100]), expected)
