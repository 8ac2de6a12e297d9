import pickle
import subprocess
import sys

import pytest
import sklearn.svm
from samples import make_classification_data

import widemargin as wm
from widemargin.patch import run_patched

SCRIPT = """
import sys, sibling
from sklearn import svm

if __name__ == "__main__":
    print(svm.SVC.__module__.split(".")[0], sibling.VALUE, sys.argv[1:])
    sys.exit(3)
"""


@pytest.fixture
def patched():
    wm.patch_sklearn()
    yield
    wm.unpatch_sklearn()


def test_every_name_is_replaced_and_restored():
    originals = {name: getattr(sklearn.svm, name) for name in sklearn.svm.__all__}
    try:
        wm.patch_sklearn()
        wm.patch_sklearn()
        assert all(getattr(sklearn.svm, name) is getattr(wm, name) for name in originals)
    finally:
        wm.unpatch_sklearn()
    assert {name: getattr(sklearn.svm, name) for name in originals} == originals


def test_conversions_and_pickles_keep_their_classes_under_the_patch(patched):
    original = wm.to_sklearn(sklearn.svm.SVC().fit(*make_classification_data()))
    assert type(pickle.loads(pickle.dumps(original))).__module__.startswith("sklearn.")
    assert type(wm.from_sklearn(original)) is wm.SVC


@pytest.mark.parametrize("arguments", [["project/script.py"], ["-m", "script"]])
def test_command_runs_a_script_or_module_as_python_does(arguments, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "script.py").write_text(SCRIPT)
    (project / "sibling.py").write_text("VALUE = 7")
    command = [sys.executable, "-m", "widemargin.patch", *arguments, "-h", "a b"]
    directory = project if "-m" in arguments else tmp_path
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("widemargin 7 ['-h', 'a b']\n", "")
    assert result.returncode == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage"),
        (["-m"], "Usage"),
        (["absent.py"], "does not exist"),
        (["-m", "absent.module"], "no module named absent.module"),
    ],
)
def test_bad_command_line_exits_with_the_usage(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_patched(arguments)
