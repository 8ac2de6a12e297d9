"""Classify handwritten digits with widemargin and with scikit-learn, and then from a table."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import sklearn.svm
from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import GridSearchCV, train_test_split

import widemargin

GRID = {"C": [0.5, 2, 8, 32], "gamma": [0.0002, 0.0005, 0.002]}


def compare_on_digits() -> None:
    X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    print(f"Digits: {len(X):,} rows to train on, {len(X_test)} to test. The first run compiles.\n")
    models = {
        "sklearn.svm.SVC": sklearn.svm.SVC(),
        "widemargin.SVC": widemargin.SVC(),
        "GridSearchCV, 12 points": GridSearchCV(sklearn.svm.SVC(), GRID, n_jobs=-1),
        "widemargin.SVCCV, 12 points": widemargin.SVCCV(Cs=GRID["C"], gammas=GRID["gamma"]),
    }
    print(f"{'':30}{'accuracy':>9}{'fit':>12}{'predict':>12}")
    for name, model in models.items():
        fit_ms = 1e3 * min(repeat(partial(model.fit, X, y), number=1, repeat=3))
        predict_ms = 1e3 * min(repeat(partial(model.predict, X_test), number=1, repeat=3))
        accuracy = model.score(X_test, y_test)
        print(f"{name:30}{accuracy:9.4f}{fit_ms:9.1f} ms{predict_ms:9.1f} ms", flush=True)


def fit_wine_table() -> None:
    wine = load_wine()
    command = ["fit", "wine.csv", "--target", "cultivar", "-o", "wine.svm"]
    print(f"\n$ widemargin {' '.join(command)}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        table = np.column_stack([wine.data, wine.target])
        header = ",".join([*wine.feature_names, "cultivar"])
        np.savetxt(Path(directory, "wine.csv"), table, "%g", ",", header=header, comments="")
        subprocess.run(
            [Path(sys.executable).with_name("widemargin"), *command], cwd=directory, check=True
        )


if __name__ == "__main__":
    compare_on_digits()
    fit_wine_table()
