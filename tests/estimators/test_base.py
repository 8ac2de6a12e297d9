"""Tests of pickling, interruption, concurrency and memory limits."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import scipy.sparse as sp
import sklearn.svm
from samples import make_classification_data
from sklearn.model_selection import cross_val_score
from threadpoolctl import threadpool_info

import widemargin
from widemargin import SVC, SVCCV, KernelRidge, LinearSVC

X, y = make_classification_data(2500, class_count=3, separation=0.5)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, fork and rlimits")


@posix_only
@pytest.mark.parametrize("model", [SVC(C=1e3), SVCCV()], ids=repr)
def test_interrupt_restores_the_previous_model_and_joins_threads(model):
    expected = model.fit(X[:60], y[:60]).predict(X)
    thread_count = threading.active_count()
    large_data = make_classification_data(200_000, 20, 3, separation=0.05)  # minutes of work
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(*large_data)
    timer.join()
    signal.signal(signal.SIGINT, handler)
    assert threading.active_count() == thread_count
    assert (model.predict(X) == expected).all()


def test_concurrent_fits_equal_serial_fits_and_restore_blas_threads():
    def compute_scores(C):
        return SVC(C=C, gamma=0.01).fit(X[:400], y[:400]).decision_function(X)

    before = threadpool_info()
    C_values = [1, 1e7] * 3
    expected = list(map(compute_scores, C_values))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(compute_scores, C_values), expected))
    assert threadpool_info()[: len(before)] == before


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_can_fit():
    expected = SVC().fit(X, y).intercept_
    if not (child := os.fork()):
        os._exit(int((SVC().fit(X, y).intercept_ != expected).any()))
    assert os.waitpid(child, 0)[1] == 0


def test_worker_process_fits_read_only_memory_map():
    def fit_model(rows, labels):
        assert not rows.flags.writeable
        return SVC().fit(rows, labels)

    (model,) = joblib.Parallel(2, max_nbytes=100)([joblib.delayed(fit_model)(X, y)])
    assert (model.decision_function(X) == SVC().fit(X, y).decision_function(X)).all()


@posix_only
def test_oversized_jobs_are_rejected_with_their_memory_requirement():
    code = """
import resource, numpy as np, widemargin
rng = np.random.default_rng(0)
model = widemargin.SVC(decision_function_shape="ovo").fit(rng.random((200, 2)), np.arange(200))
resource.setrlimit(resource.RLIMIT_AS, (6 * 2**30, -1))
X = rng.random((300_000, 2))
for job in [
    lambda: widemargin.SVC().fit(X, np.arange(300_000)),
    lambda: widemargin.SVC().fit(X, np.arange(300_000) % 19_000),
    lambda: widemargin.SVC().fit(X, np.arange(300_000) % 2_000),
    lambda: widemargin.SVR().fit(np.broadcast_to(np.int8(1), (10**6, 10**5)), np.ones(10**6)),
    lambda: model.decision_function(X),
]:
    try: job()
    except ValueError as error: print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert "limit is 20,000 classes" in lines[0]
    assert len(lines) == 5
    assert all("GiB of memory" in line for line in lines[1:])


@pytest.mark.parametrize("model", [SVC(), LinearSVC(), KernelRidge()], ids=repr)
def test_unpickling_warns_only_for_a_newer_version(model, monkeypatch):
    expected = model.fit(X[:100], y[:100]).predict(X)
    assert widemargin.__version__.encode() in pickle.dumps(model)
    pickles = {}
    for version in "0.0.9", "999.0.0":
        monkeypatch.setattr("widemargin.estimators.base.__version__", version)
        pickles[version] = pickle.dumps(model)
    monkeypatch.undo()
    with warnings.catch_warnings(action="error"):
        loaded = pickle.loads(pickles["0.0.9"])
    assert vars(loaded).keys() == vars(model).keys()
    with pytest.warns(UserWarning, match="pickled by widemargin 999.0.0"):
        np.testing.assert_array_equal(pickle.loads(pickles["999.0.0"]).predict(X), expected)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("model", [SVC(probability=True), LinearSVC(), KernelRidge()], ids=repr)
def test_memory_mapped_model_predicts_and_saves(model, storage, tmp_path):
    rows = storage(X[:100])
    expected = model.fit(rows, y[:100]).predict(rows)
    joblib.dump(model, tmp_path / "model.joblib")
    mapped = joblib.load(tmp_path / "model.joblib", mmap_mode="r")
    widemargin.save(mapped, tmp_path / "model.svm")
    for loaded in mapped, widemargin.load(tmp_path / "model.svm"):
        np.testing.assert_allclose(loaded.predict(rows), expected)


def test_sample_weight_is_requested_automatically():
    params = {"sample_weight": np.linspace(0.1, 3, 200)}
    with sklearn.config_context(enable_metadata_routing=True):
        actual, expected = (
            cross_val_score(module.SVC(gamma=0.2, break_ties=True), X[:200], y[:200], params=params)
            for module in (widemargin, sklearn.svm)
        )
    np.testing.assert_allclose(actual, expected, atol=0.02)
