import os
from pathlib import Path

import numpy as np
import pytest
from formats.libsvm.reference import X, run_libsvm, targets, write_data

from widemargin.cli.libsvm.scale import main
from widemargin.formats.libsvm import parser

RANGES = "y\n0 1\n-3 3\nx\n-1 1\n1 0 2\n3 -1.5 4\n"


def write_rows():
    """Write constant, empty, sparse and negative columns, and one that only `test` has."""
    rows = np.c_[
        X * [1, 1e6, 1e-6, 3], np.ones(len(X)), 0 * X[:, 0], X[:, 0] > 1, -1 - X[:, 1] ** 2
    ]
    write_data("train", rows[:80], targets[:80])
    write_data("test", np.c_[rows[80:, :6], 0 * X[80:, :2], X[80:, 2]], targets[80:])


@pytest.mark.parametrize("options", ["", "-l 0", "-l 0.125 -u 7.25", "-y -1 1", "-u 0 -y 0 1e3"])
def test_output_and_range_file_match_libsvm_exactly(options, run_command, monkeypatch):
    monkeypatch.setattr(parser, "CHUNK_PAIRS", 100)
    write_rows()
    scaled = run_command("svm-scale", *options.split(), "-s", "actual.range", "train")
    assert scaled == run_libsvm("svm-scale", *options.split(), "-s", "expected.range", "train")
    assert Path("actual.range").read_bytes() == Path("expected.range").read_bytes()
    for restore in (["-r", "expected.range"], ["-y", 2, 3, "-l", -9, "-r", "expected.range"]):
        assert run_command("svm-scale", *restore, "test") == run_libsvm(
            "svm-scale", *restore, "test"
        )
        assert "feature index 9 appeared in file test was not seen" in run_command.stderr


def test_empty_data_file_matches_libsvm(run_command):
    Path("data").write_text("")
    Path("range").write_text(RANGES)
    assert run_command("svm-scale", "-r", "range", "data") == run_libsvm(
        "svm-scale", "-r", "range", "data"
    )
    assert run_command("svm-scale", "-s", "actual", "data") == run_libsvm(
        "svm-scale", "-s", "expected", "data"
    )
    assert Path("actual").read_text() == Path("expected").read_text()


def test_densifying_a_sparse_file_prints_warning(run_command):
    Path("data").write_text("1 1:1\n2 2000000000:4\n3\n")
    assert run_command("svm-scale", "data").split("\n")[0] == "1 1:1 2000000000:-1 "
    assert "use -l 0" in run_command.stderr


def test_constant_features_are_dropped_and_labels_kept(run_command):
    Path("data").write_text("1 1:1\n2 1:1\n")
    assert run_command("svm-scale", "data") == "1 \n2 \n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_range_file_accepts_any_encoding_and_whitespace(encoding, run_command):
    Path("data").write_text("0 1:1 3:4\n")
    Path("range").write_bytes(RANGES.replace(" ", "\t").replace("\n", " \r\n").encode(encoding))
    assert run_command("svm-scale", "-r", "range", "data") == "0.5 3:1 \n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x\n", "", "line 4 of range: expected the line x"),
        ("-3 3", "-3", "line 3 of range: expected 2 numbers"),
        ("1 0 2", "1 2 0", "line 6 of range: the lower end"),
        ("1 0 2", "1 0 two", "line 6 of range: 'two'"),
        ("3 -1.5", "1 -1.5", "line 7 of range: indices must ascend"),
        ("3 -1.5", "9999999999 -1.5", "line 7 of range: expected integers"),
        ("-3 3", "3 3", "not finite"),
    ],
)
def test_invalid_range_file_error_names_line_and_cause(old, new, message, run_command):
    Path("data").write_text("0 1:1\n")
    Path("range").write_text(RANGES.replace(old, new))
    assert run_command("svm-scale", "-r", "range", "data", exit_code=1) == ""
    assert message in run_command.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("-l 1", "inconsistent"), ("-y 1 0", "inconsistent"), ("-r a -s b", "simultaneously")],
)
def test_contradictory_options_are_rejected(arguments, message, run_command):
    run_command("svm-scale", *arguments.split(), "data", exit_code=1)
    assert message in run_command.stderr


def test_fuzzed_range_file_gives_error_or_finite_output(run_command):
    rng = np.random.default_rng(0)
    exit_codes = []
    replacements = ["", "\n", "x", "y", "0", "-1", "2", "2147483647", "1e308", "-1e308", "nan", "é"]
    Path("data").write_text("0 1:1\n1 3:1e300\n")
    for _ in range(300 * int(os.environ.get("WIDEMARGIN_FUZZ", 1))):
        tokens = RANGES.replace("\n", " \n ").split(" ")
        for index in rng.integers(len(tokens), size=rng.integers(1, 3)):
            tokens[index] = rng.choice(replacements)
        Path("range").write_text(" ".join(tokens), "utf-8")
        exit_codes.append(main(["-r", "range", "data"]))
    assert set(exit_codes) == {0, 1}
    assert not {"nan", "inf"} & set(run_command("svm-scale", "data").replace(":", " ").split())
