"""The test error of `fit_table` beside that of gradient boosting, on rows drawn at random.

    python benchmarks/boosting.py houses.csv:price:regression churn.csv:left:classification

It needs catboost. The error is 1 - R squared, 1 - ROC AUC for two classes, or else 1 - accuracy.
The reference is the boosting model with the lowest test error, which favours boosting.
"""

import argparse
import warnings
from functools import partial
from statistics import geometric_mean

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from timing import time_call

from widemargin import fit_table

MAX_TEST_ROWS = 10_000
SLOW_BOOSTING = {
    "learning_rate": 0.04,
    "max_iter": 1000,
    "early_stopping": True,
    "max_features": 0.5,
}


def compute_error(model, X, y, task):
    if task == "regression":
        return 1 - metrics.r2_score(y, model.predict(X))
    if y.max() == 1:
        return 1 - metrics.roc_auc_score(y, model.predict_proba(X)[:, 1])
    return 1 - metrics.accuracy_score(y, np.ravel(model.predict(X)).astype(int))


def measure_svm(table, y, count, task):
    model = fit_table(table[:count].assign(_target=y[:count]), "_target", task=task, split="random")
    return compute_error(model, table[count:], y[count:], task)


def measure_boosting(table, y, count, task):
    is_regression = task == "regression"
    histogram = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    catboost = CatBoostRegressor if is_regression else CatBoostClassifier
    models = [
        catboost(verbose=False, allow_writing_files=False),
        histogram(random_state=0),
        histogram(random_state=0, **SLOW_BOOSTING),
    ]
    X = pd.get_dummies(table).to_numpy(float)
    return min(
        compute_error(model.fit(X[:count], y[:count]), X[count:], y[count:], task)
        for model in models
    )


def compare_on_file(path, target, task, max_rows, seed):
    """Return the ratios of the SVM's error and time to those of boosting."""
    table = pd.read_csv(path, sep=None, engine="python").dropna(subset=target)
    count = min(max_rows, len(table) * 3 // 4)
    table = table.sample(frac=1, random_state=seed)[: count + MAX_TEST_ROWS]
    y = table.pop(target)
    y = y.to_numpy(float) if task == "regression" else pd.factorize(y, sort=True)[0]
    measure_svm(table[:700], y[:700], min(count, 500), task)  # compiles outside the timing
    seconds, error = time_call(partial(measure_svm, table, y, count, task))
    boosting_seconds, boosting_error = time_call(partial(measure_boosting, table, y, count, task))
    print(
        f"{path}: error {error:.4f} in {seconds:.1f} s, "
        f"boosting {boosting_error:.4f} in {boosting_seconds:.1f} s"
    )
    return error / boosting_error, seconds / boosting_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="CSV:TARGET:TASK")
    parser.add_argument("--rows", type=int, default=3000, help="the most rows to train on")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    ratios = [
        compare_on_file(*table.rsplit(":", 2), arguments.rows, arguments.seed)
        for table in arguments.tables
    ]
    error_ratio, time_ratio = map(geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean ratios: error {error_ratio:.3f}, time {time_ratio:.2f}")


if __name__ == "__main__":
    main()
