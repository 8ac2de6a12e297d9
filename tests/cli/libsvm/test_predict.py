import re
from pathlib import Path

import pytest
from formats.libsvm.reference import X, classes, run_libsvm, targets, write_data

from widemargin.formats.libsvm import parser

TIED_MODEL = "svm_type c_svc\nkernel_type linear\nnr_class 3\ntotal_sv 3\nrho 0 0 0\nlabel 5 4 6\n"
TIED_MODEL += "nr_sv 1 1 1\nSV\n1 1 1:1 2:1\n-1 1 2:1 3:1\n-1 -1 1:1 3:1\n"


def test_zero_scores_and_tied_votes_match_libsvm(run_command):
    Path("model").write_text(TIED_MODEL)
    values = (-1, 0, 1)
    Path("test").write_text(
        "".join(f"4 1:{a} 2:{b} 3:{c}\n" for a in values for b in values for c in values)
    )
    assert run_command("svm-predict", "test", "model", "a") == run_libsvm(
        "svm-predict", "test", "model", "b"
    )
    assert Path("a").read_text() == Path("b").read_text()


def test_output_is_independent_of_batch_size_when_later_rows_add_features(run_command, monkeypatch):
    run_command("svm-train", "-s", 3, write_data("train", X[:, :2], targets + 1e9), "model")
    Path("test").write_text(Path("train").read_text() + "1e9 1:1 9:0.5\n1e9 1:1\n")
    expected = run_command("svm-predict", "test", "model", "a")
    monkeypatch.setattr(parser, "BATCH_CHARACTERS", 50)
    assert run_command("svm-predict", "test", "model", "b") == expected
    assert 0.5 < float(expected.split()[-2]) < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-b 1 train model out", "does not support probability"),
        ("bad model out", "Wrong input format at line 121"),
        ("train train out", "line 1 of train: '.*' is not a field"),
        ("train absent out", "can't open file absent"),
        ("train model", "Got 2 file names"),
    ],
)
def test_invalid_input_prints_error_and_keeps_output_file(arguments, message, run_command):
    run_command("svm-train", write_data("train", X, classes), "model")
    Path("bad").write_text(Path("train").read_text() + "x\n")
    Path("out").write_text("old")
    run_command("svm-predict", *arguments.split(), exit_code=1)
    assert re.search(message, run_command.stderr)
    assert Path("out").read_text() == "old"


@pytest.mark.parametrize("text", ["", "\n"])
@pytest.mark.parametrize(("svm_type", "probability"), [(0, 0), (0, 1), (2, 0), (3, 0), (3, 1)])
def test_empty_test_file_matches_libsvm(svm_type, probability, text, run_command):
    run_libsvm(
        "svm-train", "-s", svm_type, "-b", probability, write_data("train", X, classes), "model"
    )
    Path("empty").write_text("")
    Path("test").write_text(text)
    expected = run_libsvm("svm-predict", "-b", probability, "empty", "model", "expected")
    actual = run_command("svm-predict", "-b", probability, "test", "model", "actual")
    assert actual == expected.replace("-nan", "nan")
    assert Path("actual").read_text() == Path("expected").read_text()


def test_quiet_prints_nothing(run_command):
    run_command("svm-train", write_data("train", X, classes), "model")
    assert run_command("svm-predict", "-q", "train", "model", "out") == ""
    assert len(Path("out").read_text().splitlines()) == len(X)


@pytest.mark.parametrize(
    "command",
    [
        "svm-train train ./train",
        "svm-predict train model train",
        "svm-predict train model model",
        "svm-scale -s train train",
    ],
)
def test_no_command_overwrites_its_input(command, run_command):
    run_command("svm-train", write_data("train", X, classes), "model")
    before = Path("train").read_text(), Path("model").read_text()
    run_command(*command.split(), exit_code=1)
    assert "would be overwritten" in run_command.stderr
    assert (Path("train").read_text(), Path("model").read_text()) == before
