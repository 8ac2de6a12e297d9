import csv
import gzip
import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.datasets import dump_svmlight_file, load_iris
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from table_samples import (
    call_without_warnings,
    fit_churn_model,
    fit_price_model,
    make_customers,
    write_csv,
)

import widemargin
from widemargin.cli.main import main
from widemargin.tables.fitting import fit_table

MAIN = [sys.executable, "-c", "from widemargin.cli.main import main; main()"]
NEW_ROWS = make_customers(30, seed=1)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    widemargin.save(fit_churn_model(), "churn.svm")
    write_csv(tmp_path / "new.csv", NEW_ROWS)


def run_command(command, exit_code=0, **options):
    result = CliRunner().invoke(main, command, catch_exceptions=False, **options)
    assert result.exit_code == exit_code, result.output
    return result


def parse_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_help_imports_no_numerical_library():
    script = (
        "import sys; from widemargin.cli.main import main\n"
        "for name in ['', *main.commands]: main([*name.split(), '--help'], standalone_mode=False)\n"
        "assert not {'numpy', 'rich', 'sklearn'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert b"widemargin predict churn.svm new.csv" in output


def test_fit_matches_fit_table(tmp_path):
    write_csv(tmp_path / "old.csv", make_customers())
    output = run_command("fit old.csv --target churn -o m.svm --report r.html").stdout
    for decision in ("customer_id  dropped", "joined       date", "certified optimal", "baseline"):
        assert decision in output
    assert run_command("inspect m.svm").stdout == output
    assert (tmp_path / "r.html").read_text("utf-8").count("<section") == 8
    assert (
        run_command("predict m.svm new.csv --proba").stdout
        == run_command("predict churn.svm new.csv --proba").stdout
    )
    assert (
        json.loads(run_command("inspect m.svm --json").stdout)["scores"]
        == fit_churn_model().summary["scores"]
    )


def test_predict_matches_python_for_file_stdin_and_json(tmp_path):
    expected = fit_churn_model().predict(NEW_ROWS).tolist()
    assert run_command("predict churn.svm new.csv").stdout.splitlines() == ["churn", *expected]
    compressed = gzip.compress((tmp_path / "new.csv").read_bytes())
    assert run_command("predict churn.svm -", input=compressed).stdout.splitlines()[1:] == expected
    assert json.loads(run_command("predict churn.svm new.csv --json").stdout) == [
        {"churn": label} for label in expected
    ]


def test_predict_writes_probabilities_and_kept_columns(tmp_path):
    assert not run_command(
        "predict churn.svm new.csv --proba --keep customer_id --keep churn -o p.csv"
    ).stdout
    table = pd.read_csv(tmp_path / "p.csv")
    assert list(table)[:3] == ["customer_id", "churn (input)", "churn"]
    assert table["customer_id"].tolist() == NEW_ROWS["customer_id"]
    probabilities = table[["probability_Left", "probability_Stayed"]]
    np.testing.assert_allclose(probabilities, fit_churn_model().predict_proba(NEW_ROWS), rtol=1e-9)


def test_predict_without_rows_writes_only_a_header(tmp_path):
    write_csv(tmp_path / "none.csv", dict.fromkeys(NEW_ROWS, ()))
    assert run_command("predict churn.svm none.csv").stdout == "churn\n"
    assert json.loads(run_command("predict churn.svm none.csv --proba --json").stdout) == []


def test_evaluate_and_explain_match_python():
    accuracy = np.mean(fit_churn_model().predict(NEW_ROWS) == NEW_ROWS["churn"])
    assert json.loads(run_command("evaluate churn.svm new.csv --json").stdout)["score"] == accuracy
    assert f"accuracy {accuracy:.3f}" in run_command("evaluate churn.svm new.csv").stdout
    (item,) = json.loads(run_command("explain churn.svm new.csv --row 5 --json").stdout)
    assert {c["name"]: c["value"] for c in item["columns"]}["price"] == str(NEW_ROWS["price"][3])
    assert run_command("explain churn.svm new.csv").stdout.count("a typical row") == 3


def test_compare_ranks_the_svm_above_the_baseline(monkeypatch):
    baselines = {"Logistic": LogisticRegression(), "Baseline": DummyClassifier()}
    monkeypatch.setattr("widemargin.tables.comparison.standard_models", lambda *_: baselines)
    result = json.loads(run_command("compare new.csv -t churn --json").stdout)
    means = {model["name"]: model["mean"] for model in result["models"]}
    assert min(means["SVM"], means["Logistic"]) > means["Baseline"]


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("fit absent.csv -t churn", 1, "absent.csv: No such file"),
        ("fit new.csv", 1, "Say which column of new.csv to predict"),
        ("fit new.csv -t chrun", 1, "no column 'chrun'. Its columns are 'customer_id'"),
        ("fit new.csv -t churn --task regression", 1, "row 2, column 'churn'"),
        ("fit new.csv -t churn --kind plan", 2, "NAME=KIND"),
        ("fit new.csv -t churn -o ./new.csv", 2, "would be overwritten"),
        ("fit new.csv -t churn -o a --report a", 2, "would be overwritten"),
        ("fit new.csv -t churn -o nowhere/m.svm", 2, "no directory 'nowhere'"),
        ("predict churn.svm new.csv -o churn.svm", 2, "would be overwritten"),
        ("predict new.csv churn.svm", 1, "new.csv is not a model file"),
        ("predict churn.svm new.csv --keep name", 1, "no column 'name'"),
        ("predict price.svm new.csv --proba", 1, "predicts a number"),
        ("predict price.svm new.csv", 1, "no columns 'garden', 'size'"),
    ],
)
def test_invalid_arguments_print_an_error(command, code, message):
    widemargin.save(fit_price_model(), "price.svm")
    result = run_command(command, code)
    assert message in result.stderr
    assert not result.stdout


def test_error_in_a_later_batch_keeps_the_previous_output(tmp_path):
    table = {name: values * 200 for name, values in NEW_ROWS.items()}
    table["price"][-1] = "free"
    write_csv(tmp_path / "long.csv", table)
    (tmp_path / "out.csv").write_text("previous content")
    result = run_command("predict churn.svm long.csv -o out.csv", 1)
    assert "long.csv, row 6001, column 'price': 'free'" in result.stderr
    assert (tmp_path / "out.csv").read_text() == "previous content"
    assert not list(tmp_path.glob(".*"))


def test_formulas_and_control_characters_are_escaped(tmp_path):
    x = np.linspace(-1, 1, 30)
    notes = ["-3.5", "@SUM(A1)", " =1+1", "a;=1+1", "two\rlines", "-"] * 5
    table = {"\x1b[2J[red]x": x, "note": notes, "=y": np.where(x > 0, "=cmd()", "+1")}
    widemargin.save(call_without_warnings(fit_table, table, "=y", drop=["note"]), "m.svm")
    pd.DataFrame(table).to_parquet("t.parquet")
    rows = parse_csv(run_command("predict m.svm t.parquet --keep note").stdout_bytes.decode())
    assert (rows[0], rows[1], rows[-1]) == (["note", "'=y"], ["-3.5", "+1"], ["-", "'=cmd()"])
    assert [row[0] for row in rows[2:6]] == ["'@SUM(A1)", "' =1+1", "a;'=1+1", "two\rlines"]
    for command in ("inspect m.svm", "explain m.svm t.parquet"):
        output = run_command(command, color=True).stdout
        assert "\\x1b[2J[red]x" in output
        assert "\x1b" not in output


def test_kernel_ridge_is_accepted_with_one_target():
    X, y = load_iris(return_X_y=True)
    np.savetxt("x.csv", X, delimiter=",")
    np.savetxt("xy.csv", np.column_stack([X, y]), delimiter=",")
    widemargin.save(model := widemargin.KernelRidge().fit(X, y[:, None]), "one.svm")
    predicted = np.array(run_command("predict one.svm x.csv").stdout.split()[1:], float)
    np.testing.assert_allclose(predicted, model.predict(X)[:, 0], rtol=1e-9)
    result = json.loads(run_command("evaluate one.svm xy.csv -t last --json").stdout)
    assert result["score"] == pytest.approx(model.score(X, y))
    assert "Only an SVM can be explained" in run_command("explain one.svm x.csv", 1).stderr
    widemargin.save(model.fit(X, X[:, :2]), "two.svm")
    assert "predicts 2 targets" in run_command("predict two.svm x.csv", 1).stderr


@pytest.mark.parametrize("write", [widemargin.save, widemargin.save_libsvm])
def test_estimators_and_libsvm_models_are_accepted(write, tmp_path):
    X, y = load_iris(return_X_y=True)
    write(model := widemargin.SVC(break_ties=False).fit(X, y), "iris.model")
    dump_svmlight_file(X, y, "iris.txt", zero_based=False)
    np.savetxt("iris.csv", X, delimiter=",")
    for table in ("iris.txt", "iris.csv"):
        lines = run_command(f"predict iris.model {table}").stdout.split()
        assert lines == ["prediction", *map(str, model.predict(X))]
    result = json.loads(run_command("evaluate iris.model iris.txt --json").stdout)
    assert result["score"] == model.score(X, y)
    assert f"support vectors  {len(model.support_)}" in run_command("inspect iris.model").stdout
    assert "the model takes 4" in run_command("predict iris.model new.csv", 1).stderr


@pytest.mark.parametrize(
    "command", ["predict churn.svm new.csv", "fit new.csv -t price -o m.svm", "fit new.csv -t nope"]
)
def test_broken_pipe_exits_with_141(command):
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run(
        [*MAIN, *command.split()],
        stdout=write_end if "predict" in command else subprocess.DEVNULL,
        stderr=write_end,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
    )
    os.close(write_end)
    assert result.returncode == 141


def test_predict_writes_an_empty_row_for_an_empty_input_row(tmp_path):
    lines = (tmp_path / "new.csv").read_text("utf-8").splitlines()
    (tmp_path / "gaps.csv").write_text("\n".join([*lines[:3], "", ",,,", *lines[3:]]), "utf-8")
    expected = parse_csv(run_command("predict churn.svm new.csv").stdout)
    result = run_command("predict churn.svm gaps.csv")
    assert parse_csv(result.stdout) == [*expected[:3], [""], [""], *expected[3:]]
    assert "empty rows (2 rows: 4, 5)" in result.stderr
    assert result.stderr.count("Warning") == 1
    assert json.loads(run_command("predict churn.svm gaps.csv --json").stdout)[2] == {"churn": None}


def test_predict_refuses_a_column_only_if_it_is_empty_in_every_batch(tmp_path):
    table = {name: values * 200 for name, values in NEW_ROWS.items()} | {"price": [None] * 6000}
    write_csv(tmp_path / "long.csv", table)
    assert "'price' has no value" in run_command("predict churn.svm long.csv -o out.csv", 1).stderr
    assert not (tmp_path / "out.csv").exists()
    table["price"][0] = 1500
    write_csv(tmp_path / "long.csv", table)
    assert "(5,999 rows: 3, 4" in run_command("predict churn.svm long.csv -o out.csv").stderr


def test_predict_reads_a_parquet_directory_and_does_not_overwrite_it(tmp_path):
    (tmp_path / "parts").mkdir()
    pd.DataFrame(NEW_ROWS).to_parquet("parts/0.parquet")
    expected = run_command("predict churn.svm new.csv").stdout
    assert run_command("predict churn.svm parts").stdout == expected
    assert "overwritten" in run_command("predict churn.svm parts -o parts/0.parquet", 2).stderr


@pytest.mark.parametrize(
    ("command", "stream", "mode"),
    [
        ("predict churn.svm - -o new.csv", "stdin", "r"),
        ("predict churn.svm - -o link.csv", "stdin", "r"),
        ("fit - -t churn --report new.csv", "stdin", "r"),
        ("predict churn.svm new.csv", "stdout", "a"),
    ],
)
def test_redirected_input_is_not_overwritten(command, stream, mode, tmp_path):
    path = tmp_path / "new.csv"
    (tmp_path / "link.csv").hardlink_to(path)
    expected = path.read_bytes()
    with path.open(mode) as file:
        result = subprocess.run([*MAIN, *command.split()], **{stream: file})
    assert result.returncode == 2
    assert path.read_bytes() == expected
