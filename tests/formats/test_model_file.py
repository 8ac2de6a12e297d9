import json
import os
import pickle
import struct
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError

import widemargin
from widemargin import SVC, SVR, kernels
from widemargin.formats.files import FormatError
from widemargin.formats.model_file import load, save
from widemargin.formats.serialization import Decoder, Encoder

SAMPLES = Path(__file__).parent / "samples"
METHODS = "predict", "decision_function", "predict_proba", "score_samples", "margin_score"
EXPORTS = [getattr(widemargin, name) for name in widemargin.__all__]
ESTIMATORS = [cls for cls in EXPORTS if isinstance(cls, type) and issubclass(cls, BaseEstimator)]

rng = np.random.default_rng(0)
y = np.arange(60) % 3
X = (rng.normal(size=(60, 4)) + y[:, None]) * (rng.random((60, 4)) < 0.8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.svm"


def assert_round_trips(model, rows, path):
    save(model, path)
    loaded = load(path)
    assert type(loaded) is type(model)
    assert repr(loaded) == repr(model)
    for method in METHODS:
        if hasattr(model, method):
            expected = getattr(model, method)(rows)
            actual = getattr(loaded, method)(rows)
            assert_array_equal(actual, expected, strict=True)
    first = path.read_bytes()
    save(loaded, path)
    assert path.read_bytes() == first
    return loaded


def read_sections(path):
    content = path.read_bytes()
    (size,) = struct.unpack_from("<I", content, 20)
    return json.loads(content[32 : 32 + size]), content[32 + size : -32]


def write_sections(path, manifest, arrays, version=1):
    """Written from the documentation, with a checksum that matches."""
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    body = b"widemargin model" + struct.pack("<IIQ", version, len(text), len(arrays))
    body += text + arrays
    path.write_bytes(body + sha256(body).digest())


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array, sp.csr_matrix])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_every_estimator_round_trips_bitwise(cls, classes, container, path):
    model = cls()
    target = y % classes if is_classifier(model) else X[:, 0] + y
    assert_round_trips(model.fit(container(X), target), container(X + 0.1), path)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "linear"},
        {"kernel": "poly", "degree": 2, "coef0": 1},
        {"kernel": "sigmoid", "gamma": np.float32(0.01)},
        {"kernel": kernels.RBF(0.3), "C": np.int64(2)},
        {"kernel": 2 * kernels.RBF(sigma=2).on([0, 1]) + kernels.Laplacian() ** 2},
        {"probability": True},
        {"probability": True, "multi_class": "ovr"},
        {"multi_class": "ovr"},
        {"decision_function_shape": "ovo", "class_weight": {0: 2.0, np.int64(1): 1, 2: 3}},
    ],
)
def test_options_round_trip(options, path):
    assert_round_trips(SVC(**options).fit(X, y), X, path)


def test_precomputed_kernel_round_trips(path):
    assert_round_trips(SVC(kernel="precomputed").fit(X @ X.T, y), X[:7] @ X.T, path)


def test_string_kernel_round_trips(path):
    words = ["ab" * (1 + k) + "cde"[label] * 3 for k, label in enumerate(y)]
    assert_round_trips(SVC(kernel=kernels.Spectrum(2)).fit(words, y), words, path)


def test_loaded_model_resumes_partial_fit(path):
    model = SVC().partial_fit(X[:40], y[:40])
    save(model, path)
    expected = model.partial_fit(X[40:], y[40:]).decision_function(X)
    assert_allclose(
        load(path).partial_fit(X[40:], y[40:]).decision_function(X), expected, atol=0.01
    )


def test_model_without_support_vectors_round_trips(path):
    assert_round_trips(SVR(epsilon=100).fit(X, y), X, path)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["naïve", "猫", "a\nb"]),
        np.array(["a", 1, 2.5], object),
        np.array([b"a", b"bc", b"d"]),
        np.array([True, False, True]),
        np.array([1, 2, 2**63], np.uint64),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "M8[D]"),
    ],
)
def test_labels_keep_their_dtype(labels, path):
    assert_round_trips(SVC().fit(X, labels[y]), X, path)


def test_loaded_model_checks_feature_names(path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    loaded = assert_round_trips(SVC().fit(frame, y), frame, path)
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(frame[list("bacd")])


def test_plain_values_round_trip():
    value = {"type": (1, 2.0, -0.0, float("inf"), 10**30), 3: [None, True, "\ud800"], (1,): {}}
    node = json.loads(json.dumps(Encoder().encode(value, "value"), allow_nan=False))
    assert repr(Decoder(np.empty(0, np.uint8)).decode(node)) == repr(value)


def test_version_1_sample_loads():
    model = load(SAMPLES / "version-1.svm")
    rows = np.array([[0.0, 0.2], [2.9, 0.1], [0.3, 2.5]])
    assert model.predict(rows).tolist() == ["ash", "elm", "oak"]
    points = np.array([[0, 0], [0, 1], [3, 0], [3, 1], [0, 3], [1, 3]])
    reference = sklearn.svm.SVC(C=2, gamma=0.5, tol=1e-9).fit(points, [0, 0, 1, 1, 2, 2])
    assert_allclose(model.decision_function(rows), reference.decision_function(rows), atol=1e-6)


def test_callable_kernel_raises_and_keeps_the_existing_file(path):
    class CustomKernel(kernels.RBF):
        pass

    path.write_text("old")
    for kernel in (lambda A, B: A @ B.T, CustomKernel()):
        with pytest.raises(FormatError, match=r"SVC.kernel is arbitrary code.*precomputed"):
            save(SVC(kernel=kernel).fit(X.astype(int), y), path)
    assert path.read_text() == "old"


def test_save_rejects_unfitted_and_foreign_models(path):
    with pytest.raises(NotFittedError):
        save(SVC(), path)
    with pytest.raises(FormatError, match="from_sklearn"):
        save(sklearn.svm.SVC().fit(X, y), path)
    with pytest.raises(ValueError, match="n_jobs"):
        save(SVC().fit(X, y).set_params(n_jobs="all"), path)
    with pytest.raises(TypeError, match="model first"):
        save(path, SVC())
    assert not path.exists()


def test_unserializable_fit_parameter_is_omitted_with_a_warning(path):
    model = SVC(random_state=np.random.RandomState(0)).fit(X, y)
    with pytest.warns(UserWarning, match="random_state"):
        save(model, path)
    assert_array_equal(load(path).decision_function(X), model.decision_function(X))


def test_failed_write_keeps_the_existing_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save(SVC().fit(X, y), path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_save_preserves_links_and_permissions_and_names_a_missing_directory(path):
    model = SVC().fit(X, y)
    link = path.with_name("link")
    path.touch(0o600)
    link.symlink_to(path)
    save(model, link)
    assert link.is_symlink()
    assert path.stat().st_size > 0
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match=r"absent.model\.svm"):
        save(model, path.parent / "absent" / "model.svm")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "is truncated"),
        (lambda content: content[:20], "is truncated"),
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content + b"\n", "is oversized"),
        (lambda content: content[:-99] + b"\x55" + content[-98:], "is damaged"),
        (lambda content: content[:16] + b"\3" + content[17:], "version 3.*Upgrade"),
        (lambda content: content[:24] + b"\xff" * 8 + content[32:], "is truncated"),
        (lambda content: pickle.dumps(1), "is not a model file.*pickle"),
        (lambda content: b"a,b\n1,2\n", "is not a model file"),
    ],
)
def test_corrupt_file_error_names_the_cause(change, message, path):
    save(SVC().fit(X, y), path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(FormatError, match=rf"model\.svm .*{message}"):
        load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda node: node.update(type="os.system"), "does not know"),
        (lambda node: node.update(type="load"), "does not know"),
        (lambda node: node["parameters"].update(novel=1), "'novel' of SVC.*Upgrade"),
        (lambda node: node["parameters"].update(device="gpu"), "'device' parameter"),
        (lambda node: node["parameters"].update(cache_size="1"), "'cache_size' parameter"),
        (lambda node: node["fitted"].pop("intercept_"), "it lacks 'intercept_'"),
        (lambda node: node["fitted"].update(predict=1), "name is forbidden"),
        (lambda node: node["fitted"].update(n_features_in_=9), "support_vectors_ has shape"),
        (lambda node: node["fitted"]["intercept_"].update(dtype="|O"), "forbidden dtype"),
        (lambda node: node["fitted"]["intercept_"].update(shape=[10**15]), "out of bounds"),
        (lambda node: node["fitted"]["intercept_"].update(shape=[2]), "intercept_ has shape"),
    ],
)
def test_inconsistent_manifest_raises(change, message, path):
    save(SVC().fit(X, y), path)
    manifest, arrays = read_sections(path)
    change(manifest)
    write_sections(path, manifest, arrays)
    with pytest.raises(FormatError, match=message):
        load(path)


@pytest.mark.parametrize(("cls", "name"), [("SVDD", "radius_"), ("SVCCV", "best_params_")])
def test_attributes_that_only_inspection_reads_are_required(cls, name, path):
    save(getattr(widemargin, cls)().fit(X, y), path)
    manifest, arrays = read_sections(path)
    del manifest["fitted"][name]
    write_sections(path, manifest, arrays)
    with pytest.raises(FormatError, match=f"it lacks '{name}'"):
        load(path)


def test_deep_nesting_raises(path):
    write_sections(path, b"[" * 10**6, b"")
    with pytest.raises(FormatError, match="valid model"):
        load(path)


def iter_manifest_entries(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_manifest_entries(node[key])


def assert_fuzzed_file_is_safe(original_model, rows, path):
    """With a valid checksum, a mutated file must raise FormatError or give a working model."""
    random = np.random.default_rng(1)
    replacements = [
        None,
        -1,
        0,
        1,
        3,
        64,
        2**62,
        1e308,
        "",
        "F",
        "<i8",
        "<U2",
        "SVR",
        [],
        {},
        [2, 2],
    ]
    save(original_model, path)
    original = read_sections(path)
    error_count = 0
    trial_count = int(os.environ.get("WIDEMARGIN_FUZZ", 1)) * 60
    for _ in range(trial_count):
        manifest = json.loads(json.dumps(original[0]))
        arrays = bytearray(original[1])
        entries = list(iter_manifest_entries(manifest))
        (node, key), (other, other_key) = (
            entries[i] for i in random.integers(len(entries), size=2)
        )
        match random.integers(4):
            case 0:
                del node[key]
            case 1:
                node[key] = replacements[random.integers(len(replacements))]
            case 2:
                node[key] = json.loads(json.dumps(other[other_key]))
            case 3:
                arrays[random.integers(len(arrays))] = random.integers(256)
        write_sections(path, manifest, bytes(arrays))
        try:
            model = load(path)
        except FormatError:
            error_count += 1
            continue
        with suppress(ValueError):  # such as that the model expects other columns
            output = model.predict(rows) if hasattr(model, "predict") else model.transform(rows)
            assert output.shape[0] == len(X)
    assert error_count > trial_count / 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_fuzzed_estimator_file_raises_or_predicts(cls, container, path):
    model = cls()
    if "probability" in model.get_params():
        model.set_params(probability=container is np.asarray)
    assert_fuzzed_file_is_safe(model.fit(container(X), y), container(X), path)


@pytest.mark.filterwarnings("ignore")
def test_table_model_round_trips_and_withstands_fuzzing(path):
    table = {"x": X[:, 0], "kind": np.where(X[:, 1] > 1, "high", "low"), "y": y}
    model = widemargin.fit_table(table, target="y")
    save(model, path)
    assert_array_equal(load(path).predict_proba(table), model.predict_proba(table))
    assert_fuzzed_file_is_safe(model, table, path)


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_memory_mapped_model_saves_the_same_bytes(cls, container, path):
    model = cls().fit(container(X), y)
    save(model, path)
    expected = path.read_bytes()
    joblib.dump(model, path.with_suffix(".joblib"))
    save(joblib.load(path.with_suffix(".joblib"), mmap_mode="r"), path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("class_order_", np.array([0, 0, 1])),
        ("class_order_", np.array([0, 1, 3])),
        ("logit_offset_", np.zeros(2)),
        ("logit_offset_", np.full(3, np.nan)),
    ],
)
def test_invalid_version_2_attribute_raises(name, value, path):
    model = SVC(probability=True).fit(X, y)
    setattr(model, name, value)
    with pytest.raises(ValueError, match=name):
        save(model, path)
