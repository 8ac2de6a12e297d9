import re
import sys
from pathlib import Path

import numpy as np
import pytest
from formats.libsvm.reference import X, classes, run_libsvm, targets, write_data
from numpy.testing import assert_allclose, assert_array_equal

KERNELS = ["-t 0", "-t 1 -d 2 -r 1", "-t 2", "-t 3 -g 0.015625", "-t 4"]
# Debian's programs round each option to float32, so these are numbers that it holds exactly.
TASKS = {
    "two": ("-s 0 -c 2", np.where(classes == classes[0], -1, 1)),  # -1 comes first
    "weighted": ("-s 0 -w7 3 -w-2 0.5 -w7 2", classes),
    "nu": ("-s 1 -n 0.6875", classes),
    "one-class": ("-s 2 -n 0.3125", np.ones(len(X))),
    "epsilon-svr": ("-s 3 -p 0.25", targets),
    "nu-svr": ("-s 4 -c 0.5", targets),
}
NUMBER = r"-?\d+\.?\d*(?:e[-+]\d+)?"


def write_task(y, precomputed=False, shift=0.0):
    train = X + shift
    test = train[::-1] + np.random.default_rng(1).normal(0, 0.3, X.shape)
    if precomputed:
        train, test = (np.exp(-((A[:, None] - train) ** 2).sum(2) / 9) for A in (train, test))
    else:
        test = np.c_[test, test[:, 0] / 9]  # a feature that training never saw
    write_data("train", train, y, precomputed)
    write_data("test", test, y[::-1], precomputed)


def read_header(name):
    lines = Path(name).read_text().partition("SV\n")[0].splitlines()
    return {line.split()[0]: line.split()[1:] for line in lines}


def assert_text_close(text, expected, **tolerance):
    """Assert that the texts differ only in their numbers, and those only within `tolerance`."""
    assert re.sub(NUMBER, "#", text) == re.sub(NUMBER, "#", expected)
    numbers = (np.array(re.findall(NUMBER, string), float) for string in (text, expected))
    assert_allclose(*numbers, **tolerance)


def assert_predictors_agree(run_command, model, *options):
    printed = run_command("svm-predict", *options, "test", model, "actual.out")
    assert_text_close(
        printed, run_libsvm("svm-predict", *options, "test", model, "expected.out"), rtol=1e-5
    )
    assert_text_close(Path("actual.out").read_text(), Path("expected.out").read_text(), atol=1e-11)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("task", TASKS)
def test_both_trainers_and_both_predictors_agree(task, kernel, run_command):
    options, y = TASKS[task]
    write_task(y, kernel == "-t 4", shift=2.0 * (task == "one-class"))
    options = f"{options} {kernel} -e 1e-7".split()
    log = run_command("svm-train", *options, "train", "actual.model")
    expected_log = run_libsvm("svm-train", *options, "train", "expected.model")
    actual, expected = read_header("actual.model"), read_header("expected.model")
    assert list(actual) == list(expected)
    for name in actual:
        assert_text_close(" ".join(actual[name]), " ".join(expected[name]), rtol=1e-4, atol=2e-3)
    log, expected_log = (
        re.sub(r"(?m)^[.*]*\n|^WARN.*\n|#iter.*", "", text) for text in (log, expected_log)
    )
    assert_text_close(log, expected_log, rtol=1e-3, atol=2e-3)
    assert_predictors_agree(run_command, "actual.model")
    predictions = np.loadtxt("expected.out")
    assert_predictors_agree(run_command, "expected.model")
    assert_allclose(predictions, np.loadtxt("expected.out"), atol=1e-3)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("task", [task for task in TASKS if task != "one-class"])
def test_probability_models_agree(task, kernel, run_command):
    options, y = TASKS[task]
    write_task(y, kernel == "-t 4")
    options = f"{options} {kernel} -b 1 -q".split()
    assert run_command("svm-train", *options, "train", "actual.model") == ""
    run_libsvm("svm-train", *options, "train", "expected.model")
    assert list(read_header("actual.model")) == list(read_header("expected.model"))
    outputs = []
    for model in ("actual.model", "expected.model"):
        assert_predictors_agree(run_command, model)
        assert_predictors_agree(run_command, model, "-b", "1")
        outputs.append(np.loadtxt("actual.out", skiprows=1))
    # The trainers shuffle their folds differently, so the agreement is approximate.
    if task.endswith("svr"):
        scales = [
            float(read_header(name)["probA"][0]) for name in ("actual.model", "expected.model")
        ]
        assert scales[0] == pytest.approx(scales[1], rel=0.2)
    else:
        assert abs(outputs[0] - outputs[1])[:, 1:].mean() < 0.05


def test_tolerance_is_absolute_for_large_targets(run_command):
    write_task(1e4 * targets)
    options = ["-s", "3", "-c", "1024", "-p", "512", "-q"]
    write_data(
        "train", np.tile(X, (5, 1)) + np.linspace(0, 1, 600)[:, None], np.tile(1e4 * targets, 5)
    )
    for run_trainer, name in ((run_command, "actual"), (run_libsvm, "expected")):
        run_trainer("svm-train", *options, "train", "model")
        run_libsvm("svm-predict", "test", "model", name)
    assert_allclose(np.loadtxt("actual"), np.loadtxt("expected"), atol=0.03)


def test_one_class_probability_is_fraction_of_rows_with_lower_score(run_command):
    write_task(np.ones(len(X)))
    run_command("svm-train", "-s", 2, "-b", 1, "-t", 1, "-r", 1, "train")
    run_command("svm-predict", "-b", 1, "train", "train.model", "out")
    assert Path("out").read_text().startswith("label normal outlier\n")
    labels, normal, outlier = np.loadtxt("out", skiprows=1).T
    assert_allclose(normal + outlier, 1)
    assert (normal[labels < 0] <= 0.5).all()
    assert (normal[labels > 0] >= 0.5).all()
    assert set(normal) == {0.001, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.999}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kernel", ["2", "4"])
def test_leave_one_out_score_matches_libsvm(task, kernel, run_command):
    options, y = TASKS[task]
    if y is classes:  # with more than two, LIBSVM's shuffle decides who wins a tied vote
        y = np.where(classes > 0, 7, -2)
    rows = X[:30] if kernel == "2" else (X[:30] @ X[:30].T + 1) ** 2 / 50
    write_data("train", rows, y[:30], kernel == "4")
    options = f"{options.replace('0.6875', '0.4375')} -t {kernel} -e 1e-7 -q -v 99".split()
    assert_text_close(
        run_command("svm-train", *options, "train"),
        run_libsvm("svm-train", *options, "train"),
        rtol=1e-4,
    )
    assert "leave-one-out" in run_command.stderr
    assert not Path("train.model").exists()


def test_svm_grid_can_drive_the_trainer(run_command, tmp_path):
    write_task(classes)
    trainer = tmp_path / "trainer"
    code = "from widemargin.cli.libsvm.train import main; raise SystemExit(main())"
    trainer.write_text(f"#!{sys.executable}\n{code}\n")
    trainer.chmod(0o755)
    grid = ["-log2c", "0,0,1", "-log2g", "-3,9,12", "-gnuplot", "null", "-svmtrain", trainer]
    C, gamma, rate = map(float, run_libsvm("svm-grid", *grid, "train").split("\n")[-2].split())
    assert (C, gamma) == (1, 0.125)
    assert f"= {rate:g}%" in run_command("svm-train", "-g", gamma, "-v", 5, "-q", "train")


@pytest.mark.parametrize(
    "text",
    [
        "4 1:1\n4 1:2\n",  # one class
        "1 1:1\n2 1:-1\n3\n1.7 2:1\n",  # a row of zeros, and a label with a fraction
        "1 0:1 1:1\n2 0:-1\n2 1:-3\n",  # indices from zero
        "1 1:1\n2 1:-1 2000000000:1\n",
    ],
)
def test_edge_case_files_match_libsvm(text, run_command):
    for name in ("train", "test"):
        Path(name).write_text(text)
    run_command("svm-train", "-c", 9, "-gamma", 1, "-e", 1e-9, "train", "actual.model")
    run_libsvm("svm-train", "-c", 9, "-gamma", 1, "-e", 1e-9, "train", "expected.model")
    assert read_header("actual.model")["label"] == read_header("expected.model")["label"]
    assert_predictors_agree(run_command, "actual.model")
    predictions = np.loadtxt("actual.out")
    assert_predictors_agree(run_command, "expected.model")
    assert_array_equal(predictions, np.loadtxt("actual.out"))


def test_precomputed_rows_may_be_a_shuffled_subset(run_command):
    write_task(classes, precomputed=True)
    lines = Path("train").read_text().splitlines(keepends=True)
    Path("train").write_text("".join(lines[:40:-2]))
    for trainer, model in ((run_command, "actual.model"), (run_libsvm, "expected.model")):
        trainer("svm-train", "-t", 4, "-e", 1e-7, "train", model)
        run_libsvm("svm-predict", "test", model, f"{model}.out")
    assert Path("actual.model.out").read_text() == Path("expected.model.out").read_text()


def test_model_file_defaults_to_current_directory(run_command):
    Path("data").mkdir()
    run_command("svm-train", "-w5", 2, write_data("data/rows.txt", X, classes))
    assert read_header("rows.txt.model")["gamma"] == ["0.25"]
    assert "class label 5 specified in weight is not found" in run_command.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-c 0 train", "ERROR: C <= 0"),
        ("-g -1 train", "ERROR: gamma < 0"),
        ("-t 1 -d -1 train", "ERROR: degree of polynomial kernel < 0"),
        ("-m 0 train", "ERROR: cache_size <= 0"),
        ("-e 0 train", "ERROR: eps <= 0"),
        ("-s 2 -n 2 train", "ERROR: nu <= 0 or nu > 1"),
        ("-s 3 -p -1 train", "ERROR: p < 0"),
        ("-s 5 train", "ERROR: unknown svm type"),
        ("-t 5 train", "ERROR: unknown kernel type"),
        ("-h 2 train", "ERROR: shrinking != 0"),
        ("-s 1 -n 0.9 train", "ERROR: specified nu is infeasible. Use -n 0.5 "),
        ("-c ten train", "-c needs a finite number"),
        ("-wx 1 train", "label in -w"),
        ("-v 1 train", "n must >= 2"),
        ("-x 1 train", "Unknown option: -x"),
        ("-c", "-c needs a value"),
        ("train -q", "Options come before"),
        ("-t 4 train", "first column must be 0:sample_serial_number"),
        ("absent", "can't open file absent"),
        ("train absent/model", "can't open file absent/model"),
        ("bad", "Wrong input format at line 2"),
    ],
)
def test_invalid_input_prints_error_and_keeps_model_file(arguments, message, run_command):
    write_data("train", X, classes == 7)
    Path("bad").write_text("1 1:1\n1 x\n")
    Path("train.model").write_text("old")
    run_command("svm-train", *arguments.split(), exit_code=1)
    assert message in run_command.stderr
    assert Path("train.model").read_text() == "old"


def test_unused_parameters_are_not_validated(run_command):
    options = "-s 2 -t 0 -c 0 -g -1 -d -1 -p -1 -q"
    assert run_command("svm-train", *options.split(), write_data("train", X + 3, classes)) == ""


@pytest.mark.parametrize("program", ["svm-train", "svm-predict", "svm-scale"])
def test_no_arguments_prints_usage(program, run_command):
    assert run_command(program, exit_code=1) == run_command(program, "--help")
    assert run_command(program, "--help").startswith(f"Usage: widemargin-{program} ")
