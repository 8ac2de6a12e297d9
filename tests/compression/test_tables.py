import numpy as np
from click.testing import CliRunner
from sklearn.metrics import r2_score
from table_samples import write_csv

import widemargin
from widemargin.cli.main import main


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    kind = rng.choice(["a", "b"], row_count)
    return {"x": x, "kind": kind, "y": np.sin(x) + (kind == "a") + rng.normal(0, 0.3, row_count)}


def test_table_model_keeps_its_predictions_and_row_numbers():
    table, new_table = make_table(400, 0), make_table(1000, 1)
    model = widemargin.fit_table(table, "y")
    compressed = widemargin.compress(model, table)
    assert r2_score(model.predict(new_table), compressed.predict(new_table)) > 0.99
    assert 4 * len(compressed.estimator.support_) < model.summary["model"]["support_vectors"]
    assert "compression" not in model.summary
    assert not compressed.summary["certificate"]["optimal"]
    row_numbers = compressed.to_state()["layout"]["support_rows"]
    assert row_numbers.tolist() == compressed.estimator.support_.tolist()


def test_fit_command_compresses_and_says_so(tmp_path):
    table_path = write_csv(tmp_path / "table.csv", make_table(400, 0))
    arguments = ["fit", str(table_path), "-t", "y", "--compress", "-o", str(tmp_path / "m.svm")]
    output = " ".join(CliRunner().invoke(main, arguments).stdout.split())
    assert "compressed from" in output
    assert "certified optimal" not in output
    record = widemargin.load(tmp_path / "m.svm").summary["compression"]
    assert 4 * record["vectors"] < record["original_vectors"]
