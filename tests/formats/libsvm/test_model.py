import os
import warnings
from contextlib import suppress
from itertools import permutations

import numpy as np
import pytest
import scipy.sparse as sp
from formats.libsvm.reference import X, classes, run_libsvm, targets, write_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.svm import SVC

import widemargin as wm
from widemargin import kernels
from widemargin.formats.files import FormatError
from widemargin.formats.libsvm.data import read_rows
from widemargin.formats.libsvm.model_text import read_model
from widemargin.formats.libsvm.prediction import Predictor

MODEL = """\
svm_type c_svc
kernel_type polynomial
degree 2
gamma 0.5
coef0 1
nr_class 3
total_sv 3
rho 0.1 0.2 0.3
label 7 -2 3
probA -1 -2 -3
probB 0.1 0.2 0.3
nr_sv 1 1 1
SV
1 1 1:1
-1 1 2:1
-1 -1 1:-1 2:-1
"""
BINARY_LABELS = np.where(classes == 7, 1, -1)


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (wm.SVC(), BINARY_LABELS),
        (wm.SVC(break_ties=False, kernel="poly", coef0=1), classes),
        (wm.SVC(break_ties=False, kernel="linear"), classes),
        (wm.SVC(kernel="linear", multi_class="ovr"), classes),
        (wm.LinearSVC(), BINARY_LABELS),
        (wm.LinearSVC(fit_intercept=False), classes),
        (wm.LinearSVR(), targets),
        (wm.KernelRidge(), targets),
        (wm.KernelRidge(kernel="rbf"), targets),
        (wm.SVCCV(Cs=[1, 2], gammas=[0.5]), BINARY_LABELS),
        (wm.SVC(kernel=kernels.RBF(sigma=2)), BINARY_LABELS > 0),
        (wm.NuSVC(nu=0.3, break_ties=False), classes.astype(float)),
        (wm.SVR(kernel="sigmoid", gamma=0.01), targets),
        (wm.SVR(epsilon=100), targets),
        (wm.NuSVR(), targets),
        (wm.OneClassSVM(), targets),
        (wm.SVDD(), targets),
    ],
)
def test_svm_predict_matches_the_saved_model(model, y, container, path):
    model.fit(container(X), y)
    wm.save_libsvm(model, path)
    rows = X + 0.05
    expected = model.predict(rows).astype(float)
    assert_allclose(wm.load_libsvm(path, n_features=4).predict(rows), expected, atol=1e-12)
    run_libsvm("svm-predict", write_data("test", rows, y), path, "out")
    assert_allclose(np.loadtxt("out"), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "y"),
    [
        ("-b 1", BINARY_LABELS),
        ("-b 1 -s 1", 5 - classes % 2),
        ("-b 1 -t 0", 5 + classes % 2),
        ("-b 1 -t 1", classes),
        ("-s 2", BINARY_LABELS),
        ("-s 3 -b 1", targets),
    ],
)
def test_loaded_model_matches_svm_predict(options, y, path):
    run_libsvm("svm-train", *options.split(), write_data("train", X, y), path)
    rows = np.random.default_rng(0).normal(size=(500, 4))  # enough that some votes tie
    run_libsvm("svm-predict", write_data("test", rows, np.zeros(500)), path, "out")
    model = wm.load(path)
    assert_allclose(model.predict(rows), np.loadtxt("out"), atol=1e-12)
    wm.save(model, "safe")
    assert_array_equal(wm.load("safe").predict(rows), model.predict(rows))
    if is_classifier(model):
        assert_array_equal(model.classes_, np.unique(y))
        wm.save_libsvm(model, "saved_again")
        run_libsvm("svm-predict", "test", "saved_again", "out")
        assert_array_equal(np.loadtxt("out"), model.predict(rows))
        run_libsvm("svm-predict", "-b", "1", "test", path, "out")
        order = list(map(int, path.with_name("out").read_text().split("\n")[0].split()[1:]))
        columns = [1 + order.index(label) for label in model.classes_]
        assert_allclose(
            model.predict_proba(rows), np.loadtxt("out", skiprows=1)[:, columns], atol=1e-6
        )


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (wm.SVC(break_ties=False), BINARY_LABELS),
        (wm.SVC(break_ties=False), classes),
        (wm.SVR(), targets),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_linear_model_on_unscaled_columns_keeps_its_precision(model, y, path):
    raw = X * [1, 1e3, 1e5, 1e7] + 1e8
    wm.save_libsvm(model.set_params(kernel="linear").fit(raw, y), path)
    run_libsvm("svm-predict", write_data("test", raw, y), path, "out")
    assert_allclose(np.loadtxt("out"), model.predict(raw), atol=1e-6)


def test_precomputed_model_round_trips(path):
    K = X @ X.T
    model = wm.SVC(kernel="precomputed", break_ties=False).fit(K, classes)
    wm.save_libsvm(model, path)
    assert_array_equal(wm.load_libsvm(path, n_features=len(K)).predict(K), model.predict(K))
    run_libsvm("svm-predict", write_data("test", K, classes, precomputed=True), path, "out")
    assert_array_equal(np.loadtxt("out"), model.predict(K))


@pytest.mark.parametrize(
    ("model", "y", "reason"),
    [
        (wm.SVC(), classes.astype(str), "32-bit integers"),
        (wm.SVC(), classes * 2**40, "32-bit integers"),
        (wm.SVC(multi_class="ovr"), classes, "against the rest"),
        (wm.SVC(kernel=kernels.Laplacian()), classes, "Laplacian"),
        (wm.SVC(kernel=lambda A, B: A @ B.T), classes, "has only the linear"),
        (wm.KernelRidge(), np.c_[targets, classes], "one target"),
        (wm.SVDD(kernel="linear"), classes, "no SVDD"),
    ],
)
def test_unsupported_model_raises(model, y, reason, path):
    with pytest.raises(FormatError, match=reason):
        wm.save_libsvm(model.fit(X, y), path)
    assert not path.exists()


def test_different_multiclass_rule_warns(path):
    with pytest.warns(UserWarning, match="votes tie"):
        wm.save_libsvm(wm.SVC().fit(X, classes), path)
    with pytest.warns(UserWarning, match="another method"):
        wm.save_libsvm(wm.SVC(probability=True).fit(X, classes), path)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {-1: 3}])
def test_calibrated_binary_model_keeps_labels_and_probabilities(kernel, class_weight, path):
    model = wm.SVC(kernel=kernel, probability=True, class_weight=class_weight)
    wm.save_libsvm(model.fit(X, BINARY_LABELS), path)
    rows = np.random.default_rng(0).normal(1, 1, (2000, 4))
    assert (model.predict(rows) != np.sign(model.margin_score(rows))).any()
    loaded = wm.load_libsvm(path, n_features=4)
    assert_array_equal(loaded.predict(rows), model.predict(rows))
    assert_allclose(loaded.decision_function(rows), model.decision_function(rows), atol=1e-9)
    run_libsvm("svm-predict", write_data("test", rows, np.ones(2000)), path, "out")
    assert_array_equal(np.loadtxt("out"), model.predict(rows))
    run_libsvm("svm-predict", "-b", "1", write_data("test", X, BINARY_LABELS), path, "out")
    assert_allclose(np.loadtxt("out", skiprows=1)[:, 1:], model.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "content",
    [MODEL.encode(), MODEL.replace("\n", " \r\n").encode("utf-8-sig"), MODEL.encode("utf-16")],
)
def test_encoding_does_not_change_the_model(content, path):
    path.write_bytes(content)
    model = wm.load(path).set_params(decision_function_shape="ovo")
    assert model.classes_.tolist() == [-2, 3, 7]
    # The kernel values at (2, 0) are 4, 1 and 0. The pairs with label 7 change sign.
    expected = [[1 - 0.3, -(4 - 1 - 0.1), -(4 - 0.2)]]
    assert_allclose(model.decision_function([[2, 0]]), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("c_svc", "svdd", "line 1 .*one of"),
        ("degree 2", "degree -1", "line 3 .*integers"),
        ("gamma 0.5", "gamma x", "line 4 .*finite number"),
        ("gamma 0.5\n", "", "line 12 .*lacks gamma"),
        ("coef0", "offset", "line 5 .*not a field"),
        ("coef0", "gamma", "line 5 .*twice"),
        ("nr_class 3", "nr_class 2000000000", "line 9 .*expected 2000000000 numbers"),
        ("total_sv 3", "total_sv 2000000000", "line 12 .*add up"),
        ("0.1 0.2 0.3\nlabel", "0.1\nlabel", "line 8 .*expected 3 numbers"),
        ("7 -2 3", "7 7 3", "line 9 .*repeated"),
        ("-1 1 2:1", "-1 2:1", "line 15 .*2 coefficients"),
        ("-1 -1 1:-1 2:-1\n", "", "line 15 .*has 2 support vectors"),
        (MODEL[MODEL.index("SV") :], "", "line 12 .*ends before"),
        ("polynomial", "precomputed", "line 14 .*serial"),
        ("1 1 1:1", "1 1 0:1", "zero_based=True"),
    ],
)
def test_error_names_the_line_and_the_cause(old, new, message, path):
    path.write_text(MODEL.replace(old, new))
    with pytest.raises(FormatError, match=message):
        wm.load_libsvm(path)


def test_fuzzed_model_raises_or_predicts(path):
    rng = np.random.default_rng(0)
    error_count = 0
    (rows,) = read_rows(write_data("test", X[:20], classes[:20]))
    replacements = [
        "",
        "\n",
        "0",
        "-1",
        "2",
        "2147483647",
        "1e308",
        "nan",
        "2147483647:1",
        "0:1",
        "é",
    ]
    replacements += ["one_class", "nu_svr", "rbf", "precomputed", "SV", "prob_density_marks"]
    trial_count = 400 * int(os.environ.get("WIDEMARGIN_FUZZ", 1))
    for _ in range(trial_count):
        tokens = MODEL.replace("\n", " \n ").split(" ")
        for index in rng.integers(len(tokens), size=rng.integers(1, 3)):
            tokens[index] = rng.choice(replacements)
        path.write_text(" ".join(tokens), "utf-8")
        try:
            predictor = Predictor(read_model(path))
        except FormatError:
            error_count += 1
            continue
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):  # that it overflows
            assert len(predictor.predict_output_rows(rows, predictor.model.has_probabilities)) == 20
    assert trial_count / 2 < error_count < trial_count


@pytest.mark.parametrize("labels", list(permutations([-2, 0, 3, 7]))[::5])
def test_sorting_the_classes_preserves_tied_votes_and_probabilities(labels, path):
    wm.save_libsvm(wm.from_sklearn(SVC(gamma=2).fit(X, classes)), path)
    sigmoids = "probA -1 -2 -3 -4 -5 -6\nprobB 0.1 0.2 0.3 0.4 0.5 0.6"
    header = f"label {' '.join(map(str, labels))}\n{sigmoids}"
    path.write_text(path.read_text().replace("label -2 0 3 7", header))
    points = np.random.default_rng(0).normal(0.5, 1, (1000, 4))
    (rows,) = read_rows(write_data("test", points, np.zeros(1000)))
    in_file_order = Predictor(read_model(path))
    model = wm.load_libsvm(path)
    assert model.classes_.tolist() == sorted(labels)
    assert (
        model.predict(points) != model.classes_[model.decision_function(points).argmax(1)]
    ).any()
    assert_array_equal(model.predict(points), in_file_order.predict(rows))
    expected = in_file_order.predict_proba(rows)[:, np.argsort(labels)]
    assert_allclose(model.predict_proba(points), expected, atol=1e-12)


def test_one_vs_rest_sigmoids_are_not_written_as_pairwise_ones(path):
    model = wm.SVC(kernel="linear", multi_class="ovr", probability=True).fit(X, classes)
    with pytest.warns(UserWarning, match="probabilities"):
        wm.save_libsvm(model, path)
    loaded = wm.load_libsvm(path)
    assert not hasattr(loaded, "predict_proba")
    assert_array_equal(loaded.predict(X), model.classes_[model.margin_score(X).argmax(axis=1)])


@pytest.mark.parametrize("y", [BINARY_LABELS, classes])
def test_sparsify_does_not_change_the_file(y, path):
    model = wm.LinearSVC(penalty="l1", C=0.05).fit(X, y)
    wm.save_libsvm(model, path)
    expected = path.read_bytes()
    wm.save_libsvm(model.sparsify(), path)
    assert path.read_bytes() == expected
