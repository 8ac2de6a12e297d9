"""Fits, searches and predictions on a device give the CPU's answers."""

import pickle
from collections import Counter

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from kernel_cases import CASES, NOT_MERCER
from primal_oracle import compute_kkt_violation
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
    make_multitarget_data,
    make_regression_data,
)
from sklearn.base import clone
from sklearn.model_selection import GroupKFold
from torch.overrides import TorchFunctionMode

import widemargin
from widemargin import SVC, SVCCV, SVR, SVRCV
from widemargin.gpu import gram, scan, state, tensors
from widemargin.kernels import Spectrum
from widemargin.solvers.smo import decomposition

MISSING_DEVICE = "cuda:999"


def assert_same_scores(model, device, X, y, convert=np.asarray, tolerance=1e-4, **fit_params):
    """Fit `model` on the CPU and on `device`, and return the second."""
    expected = compute_scores(clone(model).fit(X, y, **fit_params), X)
    fit_params = {name: convert(value) for name, value in fit_params.items()}
    model = clone(model).set_params(device=device).fit(convert(X), convert(y), **fit_params)
    actual = compute_scores(model, convert(X))
    assert type(actual) is np.ndarray
    assert actual == pytest.approx(expected, abs=tolerance)
    return model


@pytest.fixture
def launches(monkeypatch):
    """The number of launches of each Triton kernel."""
    counter = Counter()

    def count_launch(kernel, *arguments, **options):
        counter[kernel.fn.__name__] += 1
        tensors.launch(kernel, *arguments, **options)

    for module in (gram, scan):
        monkeypatch.setattr(module, "launch", count_launch)
    return counter


@pytest.fixture
def small_working_sets(monkeypatch):
    """Small problems then take many outer iterations, and shrink."""
    monkeypatch.setattr(decomposition, "MAX_WORKING_SET", 128)


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_every_formulation(name, device, launches, small_working_sets):
    X, y = make_data_for_estimator(name, 420)
    weights = np.random.default_rng(1).choice([0, 0.3, 1, 2.5], 420, p=[0.1, 0.3, 0.3, 0.3])
    model = getattr(widemargin, name)(gamma=0.3, tol=1e-5)
    assert_same_scores(model, device, X, y, tolerance=1e-3, sample_weight=weights)
    assert launches["store_tiles"] > 1


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("SVR", {}),
        ("SVC", {"class_weight": "balanced"}),
        ("QuantileSVR", {"quantile": [0.2, 0.8]}),
        ("SVDD", {"contamination": 0.1}),
    ],
)
def test_several_outputs_and_contamination(name, parameters, device, launches, small_working_sets):
    X, Y = make_multitarget_data(200, 2)
    y = {"SVR": Y, "SVC": Y > 0}.get(name, Y[:, 0])
    model = getattr(widemargin, name)(tol=1e-5, **parameters)
    assert_same_scores(model, device, X, y, tolerance=1e-3)
    assert launches["store_tiles"]


@pytest.mark.parametrize("name", sorted(CASES.keys() - NOT_MERCER))
def test_every_kernel(name, device, launches):
    X, y = make_classification_data(60, 5)
    assert_same_scores(SVC(kernel=CASES[name][0], tol=1e-7), device, abs(X) / 2, y)
    assert launches["store_tiles"]


def test_arrays_of_each_library(device, convert):
    X, y = make_regression_data(80)
    weights = np.linspace(0.5, 2, 80)
    model = assert_same_scores(SVR(), device, X, y, convert, sample_weight=weights)
    assert model.score(convert(X), convert(y), convert(weights)) == pytest.approx(
        model.score(X, y, weights)
    )
    assert_same_scores(SVR(), None, (256 * X).astype(np.int32), y, convert)
    assert_same_scores(SVR(), None, X.astype(np.float32), y, convert)


def test_tol_holds_in_float64_beyond_the_precision_of_float32(device, small_working_sets):
    X, y = make_classification_data(600)
    model = SVC(gamma=0.4, C=10, tol=1e-6, device=device).fit(X + 2.0**30, y)
    assert compute_kkt_violation(model, X + 2.0**30, y) <= 1e-6


def test_ill_conditioned_problem_reaches_the_fallback_solver(device):
    X, y = make_classification_data(150, 2, separation=0.4)
    assert compute_kkt_violation(SVC(C=1e5, gamma=0.03, device=device).fit(X, y), X, y) <= 1.1e-3


@pytest.mark.parametrize("multi_class", ["ovo", "ovr"])
def test_multiclass_probabilities(device, multi_class):
    X, y = make_classification_data(300, class_count=3)
    model = SVC(probability=True, tol=1e-6, multi_class=multi_class)
    expected = model.fit(X, y).predict_proba(X)
    model.set_params(device=device).fit(X, y).set_params(cache_size=0.1)  # several chunks
    assert model.predict_proba(X) == pytest.approx(expected, abs=1e-4)


def test_labels_match_the_cpu(device):
    X, y = make_classification_data(3000, class_count=3)
    model = SVC().fit(X[:600], y[:600])
    expected = model.predict(X)
    assert (model.set_params(device=device).predict(X) == expected).all()


@pytest.mark.parametrize(("search", "scoring"), [(SVCCV, "roc_auc"), (SVRCV, None)])
def test_searches(device, search, scoring, small_working_sets):
    X, y = make_data_for_estimator(search.__name__, 200)
    model = search(Cs=[0.5, 2], gammas=[0.1, 0.5], cv=GroupKFold(2), scoring=scoring, tol=1e-5)
    groups = np.arange(200) % 6
    expected = model.fit(X, y, groups=groups).cv_results_["mean_test_score"]
    model.set_params(device=device).fit(X, y, groups=groups)
    assert model.cv_results_["mean_test_score"] == pytest.approx(expected, abs=1e-3)


def test_partial_fit(device):
    X, y = make_regression_data(400)
    model = SVR(gamma=0.4, device=device)
    for batch in (slice(300), slice(300, None)):
        model.partial_fit(X[batch], y[batch])
    assert compute_kkt_violation(model, X, y) <= model.tol


def test_sparse_rows(device, monkeypatch):
    X, y = make_classification_data(100, 30)
    X = sp.csr_array(X * (abs(X) > 1))
    assert_same_scores(SVC(), device, X, y, lambda array: array)
    monkeypatch.setattr(tensors, "get_memory_bytes", lambda device: 2**10)
    with pytest.raises(MemoryError, match=r"sparse X as dense rows.*\(100, 30\).*device='cpu'"):
        SVC(device=device).fit(X, y)


def test_model_without_support_vectors(device):
    assert_same_scores(SVR(epsilon=100), device, *make_regression_data(50))


class OperationCounter(TorchFunctionMode):
    """Counts PyTorch's transfers and launches, outside Triton's interpreter."""

    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("to", "copy_", "index_select", "index_copy_", "sub_", "nonzero"):
            self.counter[function.__name__] += not self.counter["in_kernel"]
        return function(*arguments, **options or {})


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_transfers_and_launches_per_iteration_are_constant(device, launches, monkeypatch):
    """From one gradient update to the next, with 1 or 10 class pairs and 1 or 6 folds."""
    snapshots = []
    update_gradient = state.DeviceState.update_gradient
    launch = tensors.launch

    def record_update(self, result):
        update_gradient(self, result)
        snapshots.append(launches.copy())
        if len(snapshots) % 2 == 0:
            raise KeyboardInterrupt

    def launch_uncounted(*arguments, **options):
        launches["in_kernel"] += 1
        launch(*arguments, **options)
        launches["in_kernel"] -= 1

    monkeypatch.setattr(state.DeviceState, "update_gradient", record_update)
    monkeypatch.setattr(tensors, "launch", launch_uncounted)
    monkeypatch.setattr(decomposition, "MAX_WORKING_SET", 128)
    for row_count, class_count, probability in [(500, 2, False), (4000, 2, True), (1500, 5, False)]:
        X, y = make_classification_data(row_count, class_count=class_count, separation=0.3)
        with OperationCounter(launches), pytest.raises(KeyboardInterrupt):
            SVC(device=device, shrinking=False, probability=probability).fit(X, y)
    expected = {"find_candidates": 1, "store_tiles": 1, "multiply_tiles": 1, "to": 5}
    expected |= {"index_select": 1, "index_copy_": 1, "sub_": 1}
    for before, after in zip(snapshots[::2], snapshots[1::2], strict=True):
        assert after - before == expected


def test_rows_are_uploaded_once(device, monkeypatch):
    row_counts = []

    def count_rows(X, device):
        row_counts.append(len(X))
        return tensors.upload_rows(X, device)

    monkeypatch.setattr(gram, "upload_rows", count_rows)
    X, y = make_classification_data(100)
    model = SVCCV(Cs=[1], gammas=[0.1, 1], cv=2, device=device).fit(X, y)
    for _ in range(2):
        model.decision_function(X[:30])
    assert row_counts == [100, len(model.support_), 30, 30]


def test_out_of_memory_error_names_the_remedies(device, monkeypatch):
    def fail(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gram, "launch", fail)
    with pytest.raises(MemoryError, match=r"GPU ran out of memory.*cache_size"):
        SVC(device=device).fit(*make_classification_data())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_tensors_that_require_grad(device, torch_device, dtype):
    inputs = [
        torch.tensor(a, dtype=dtype, device=torch_device, requires_grad=True)
        for a in make_regression_data()
    ]
    X, y = (tensor.detach().double().cpu().numpy() for tensor in inputs)
    with torch.autocast(torch_device.partition(":")[0]):
        actual = SVR(device=device).fit(*inputs).predict(inputs[0])
    assert actual == pytest.approx(SVR().fit(X, y).predict(X), abs=1e-8)


def test_stored_model_needs_neither_library_nor_device(device, tmp_path):
    X, y = make_classification_data()
    model = SVC(device=device).fit(X, y)
    expected = model.decision_function(X)
    model.set_params(device=MISSING_DEVICE)
    widemargin.save(model, tmp_path / "model.svm")
    pickled = pickle.dumps(model)
    assert b"torch" not in pickled
    for loaded in (pickle.loads(pickled), widemargin.load(tmp_path / "model.svm")):
        assert loaded.decision_function(X) == pytest.approx(expected, abs=1e-10)


def test_missing_device_is_named():
    with pytest.raises(RuntimeError, match=r"'cuda:999' is not available.*`gpu` extra"):
        SVC(device=MISSING_DEVICE).fit(*make_classification_data())
    with pytest.raises(ValueError, match="'device' parameter of SVC"):
        SVC(device="gpu").fit(*make_classification_data())


@pytest.mark.parametrize(
    ("kernel", "X", "description"),
    [
        ("precomputed", np.eye(2), "a precomputed kernel"),
        (lambda A, B: A @ B.T, np.eye(2), "a function"),
        (Spectrum(1), ["a", "b"], "the Spectrum kernel"),
    ],
)
def test_unsupported_kernels_are_refused(device, kernel, X, description):
    with pytest.raises(ValueError, match=f"SVC cannot use {description}"):
        SVC(kernel=kernel, device=device).fit(X, [0, 1])


def test_invalid_rows_get_the_usual_messages(device, convert):
    X, y = make_classification_data()
    model = SVC(device=device).fit(X, y)
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(convert(X[:, :3]))
    X[5, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 2"):
        model.predict(convert(X))
