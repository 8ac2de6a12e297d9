"""Time each interface on a small and a large input, beside what a user would otherwise run.

    python benchmarks/interfaces.py [NAME ...]

The baseline is scikit-learn, with pickle for files and a script for the table commands. That script
searches 16 points, where `widemargin fit` searches more, and also tests, calibrates and certifies.
For LIBSVM's commands it is LIBSVM, if that is installed. A row is a fit unless it says otherwise.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn.svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import time_call
from workloads import GENERATORS

import widemargin
from widemargin.inspection import certify
from widemargin.kernels import RBF, Polynomial

SMALL_ROW_COUNT = 200
GRID = {"C": [0.3, 3], "gamma": [0.02, 0.1]}
SEARCH_SCRIPT = """
import joblib, pandas
from sklearn import model_selection, pipeline, preprocessing, svm
X = pandas.read_csv("rows.csv")
grid = {"C": [0.1, 1, 10, 100], "gamma": [0.001, 0.01, 0.1, 1]}
search = model_selection.GridSearchCV(svm.SVC(), grid)
model = pipeline.make_pipeline(preprocessing.StandardScaler(), search)
joblib.dump(model.fit(X.drop(columns="y"), X["y"]), "model.joblib")
"""
PREDICT_SCRIPT = """
import joblib, pandas
X = pandas.read_csv("rows.csv").drop(columns="y")
pandas.Series(joblib.load("model.joblib").predict(X)).to_csv("out.csv")
"""


@cache
def generate_data(row_count, generator="overlap"):
    return GENERATORS[generator](row_count, np.random.default_rng(0))


@cache
def fit_classifiers(row_count):
    return [module.SVC().fit(*generate_data(row_count)) for module in (widemargin, sklearn.svm)]


def to_frame(X):
    return pd.DataFrame(X).add_prefix("x")


# Each prepare_* function takes a row count, and returns widemargin's call and the baseline's.


def prepare_fit(row_count, create=lambda svm: svm.SVC(), generator="overlap", convert=lambda X: X):
    X, y = generate_data(row_count, generator)
    return [partial(create(module).fit, convert(X), y) for module in (widemargin, sklearn.svm)]


def prepare_decision_function(row_count):
    X, _ = generate_data(row_count)
    return [partial(model.decision_function, X) for model in fit_classifiers(row_count)]


def prepare_predict_proba(row_count):
    X, y = generate_data(row_count)
    models = (
        widemargin.SVC(probability=True),
        CalibratedClassifierCV(sklearn.svm.SVC(), cv=2, ensemble=False),
    )
    return [partial(model.fit(X, y).predict_proba, X) for model in models]


def prepare_composed_kernel(row_count):
    def compute_kernel(A, B):
        return rbf_kernel(A, B, gamma=0.05) + 0.1 * polynomial_kernel(A, B, 2, 0.05, 1)

    kernel = RBF(gamma=0.05) + 0.1 * Polynomial(degree=2, gamma=0.05, coef0=1)
    models = widemargin.SVC(kernel=kernel), sklearn.svm.SVC(kernel=compute_kernel)
    return [partial(model.fit, *generate_data(row_count)) for model in models]


def prepare_ard_scaler(row_count):
    """The baseline is scikit-learn's supervised metric learner, stopped after five iterations."""
    models = widemargin.ARDScaler(), NeighborhoodComponentsAnalysis(max_iter=5)
    return [partial(model.fit, *generate_data(row_count)) for model in models]


def prepare_fit_table(row_count):
    X, y = generate_data(row_count)
    grid = {"C": [0.1, 1, 10, 100], "gamma": [0.001, 0.01, 0.1, 1]}
    baseline = make_pipeline(StandardScaler(), GridSearchCV(sklearn.svm.SVC(), grid))
    return partial(widemargin.fit_table, to_frame(X).assign(y=y), "y"), partial(baseline.fit, X, y)


def prepare_certify(row_count):
    """The baseline only scores the training rows, which any manual KKT check needs."""
    model, baseline = fit_classifiers(row_count)
    X, y = generate_data(row_count)
    return partial(certify, model, X, y), partial(baseline.decision_function, X)


def prepare_save_and_load(row_count):
    def round_trip_model_file():
        widemargin.save(model, "model.svm")
        widemargin.load("model.svm")

    def round_trip_pickle():
        Path("model.pickle").write_bytes(pickle.dumps(baseline))
        pickle.loads(Path("model.pickle").read_bytes())

    model, baseline = fit_classifiers(row_count)
    return round_trip_model_file, round_trip_pickle


def create_command_call(command_line, *extra_arguments):
    """Return a function that runs the command, or None if its program is not installed."""
    program, *arguments = *command_line.split(), *extra_arguments
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    path = shutil.which(program, path=search_path)
    return path and partial(subprocess.run, [path, *arguments], check=True, capture_output=True)


def prepare_table_commands(row_count):
    """Return the calls by title. Each command reads what the previous one wrote."""
    X, y = generate_data(row_count)
    to_frame(X).assign(y=y).to_csv("rows.csv", index=False)
    scripts = {
        "fit rows.csv -t y -o table.svm": SEARCH_SCRIPT,
        "predict table.svm rows.csv -o out.csv": PREDICT_SCRIPT,
    }
    return {
        f"widemargin {line.split()[0]}": (
            create_command_call(f"widemargin {line}"),
            create_command_call("python -c", script),
        )
        for line, script in scripts.items()
    }


def prepare_libsvm_commands(row_count):
    """Return the calls by title, as `prepare_table_commands` does."""
    dump_svmlight_file(*generate_data(row_count), "rows.txt", zero_based=False)
    lines = "svm-train rows.txt model", "svm-predict rows.txt model out", "svm-scale rows.txt"
    return {
        line.split()[0]: (create_command_call(f"widemargin-{line}"), create_command_call(line))
        for line in lines
    }


# Name: (the function that prepares the calls, the large row count)
INTERFACES = {
    "decision_function": (prepare_decision_function, 8000),
    "predict_proba": (prepare_predict_proba, 8000),
    "data-frame": (partial(prepare_fit, convert=to_frame), 8000),
    "sparse": (partial(prepare_fit, generator="documents"), 1500),
    "float32": (partial(prepare_fit, convert=np.float32), 8000),
    "fortran-order": (partial(prepare_fit, convert=np.asfortranarray), 8000),
    "GridSearchCV": (partial(prepare_fit, create=lambda svm: GridSearchCV(svm.SVC(), GRID)), 2500),
    "Pipeline": (
        partial(prepare_fit, create=lambda svm: make_pipeline(StandardScaler(), svm.SVC())),
        8000,
    ),
    "composed-kernel": (prepare_composed_kernel, 8000),
    "certify": (prepare_certify, 8000),
    "save-and-load": (prepare_save_and_load, 8000),
    "LinearSVC": (partial(prepare_fit, create=lambda svm: svm.LinearSVC()), 200_000),
    "LinearSVC-sparse": (
        partial(prepare_fit, create=lambda svm: svm.LinearSVC(), generator="documents"),
        30_000,
    ),
    "LinearSVR": (
        partial(prepare_fit, create=lambda svm: svm.LinearSVR(), generator="friedman"),
        200_000,
    ),
    "ARDScaler": (prepare_ard_scaler, 4000),
    "fit_table": (prepare_fit_table, 2000),
    "table-commands": (prepare_table_commands, 2000),
    "libsvm-commands": (prepare_libsvm_commands, 12_000),
}


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def print_comparison(title, row_count, call, baseline_call):
    call()  # loads or compiles the code
    seconds, _ = time_call(call, min_seconds=0.2)
    comparison = "not installed | "
    if baseline_call:
        baseline_seconds, _ = time_call(baseline_call, min_seconds=0.2)
        speedup = baseline_seconds / seconds
        comparison = f"{format_duration(baseline_seconds)} | {speedup:.{1 if speedup > 1 else 2}f}x"
    print(f"| {title} | {row_count:,} | {format_duration(seconds)} | {comparison} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if unknown := sys.argv[1:] - INTERFACES.keys():
        raise SystemExit(f"There is no {', '.join(unknown)}. Choose from {', '.join(INTERFACES)}.")
    print("| interface | rows | widemargin | baseline | speed-up |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in sys.argv[1:] or INTERFACES:
            prepare_calls, large_row_count = INTERFACES[name]
            for row_count in (SMALL_ROW_COUNT, large_row_count):
                calls = prepare_calls(row_count)
                for title, pair in (calls if isinstance(calls, dict) else {name: calls}).items():
                    print_comparison(title, row_count, *pair)
