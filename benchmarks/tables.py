"""`fit_table` beside a scikit-learn pipeline tuned by GridSearchCV, on the same held-out rows.

    python benchmarks/tables.py adult.csv:last wine.csv:quality heart_scale:

The pipeline gets the columns already parsed and typed, and tunes for the same metric. Its time is
the search's alone. That of `fit_table` also covers reading, calibration, refitting and certifying.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn import compose, impute, metrics, model_selection, pipeline, preprocessing, svm
from timing import time_call

from widemargin.tables.cells.batch import Options
from widemargin.tables.dataset import Dataset
from widemargin.tables.fitting import MAX_NESTED_CV_ROWS, fit_table
from widemargin.tables.split_selection import select_split
from widemargin.tables.splitting import FOLD_COUNT

GRID = {"svm__C": [0.1, 1, 10, 100], "svm__gamma": [0.001, 0.01, 0.1, 1]}


def to_frame(data):
    if data.batch.source_info.is_libsvm:
        return pd.DataFrame(data.values[0].toarray()).rename(columns=str)
    return pd.DataFrame({c.name: v for c, v in zip(data.columns, data.values, strict=True)})


def create_grid_search(frame, is_classification, metric):
    numeric = pipeline.make_pipeline(
        impute.SimpleImputer(strategy="median"), preprocessing.StandardScaler()
    )
    categorical = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = compose.make_column_transformer(
        (numeric, list(frame.select_dtypes("number"))),
        (categorical, list(frame.select_dtypes(exclude="number"))),
    )
    steps = [("columns", columns), ("svm", svm.SVC() if is_classification else svm.SVR())]
    splitter = model_selection.StratifiedKFold if is_classification else model_selection.KFold
    cv = splitter(FOLD_COUNT, shuffle=True, random_state=0)
    return model_selection.GridSearchCV(
        pipeline.Pipeline(steps), GRID, scoring=metric, cv=cv, n_jobs=-1
    )


def compare_on_file(path, target):
    seconds, model = time_call(partial(fit_table, path, target))
    scores = model.summary["scores"]

    data = Dataset.read(path, target, None, {}, (), Options())
    split = select_split(data, None, (), 0)  # may drop an identifier column from `data`
    folds = split.create_scoring_folds()
    if len(data.y) > MAX_NESTED_CV_ROWS and not split.time_column:
        folds = folds[:1]
    frame = to_frame(data)
    y = data.target.fit(data.y).encode(data.y)
    is_classification = data.target.is_classification
    search = create_grid_search(frame, is_classification, model.summary["tuning"]["metric"])
    names = dict.fromkeys([scores["metric"], "accuracy" if is_classification else "r2"])
    baseline_seconds = 0.0
    fold_scores = []
    for train, test in folds:
        baseline_seconds += time_call(partial(search.fit, frame.iloc[train], y[train]))[0]
        baseline = search.best_estimator_
        fold_scores.append(
            [metrics.get_scorer(n)(baseline, frame.iloc[test], y[test]) for n in names]
        )

    speedup = baseline_seconds / seconds
    line = f"{path}: {seconds:.2f} s against {baseline_seconds:.1f} s ({speedup:.1f}x)"
    for name, value in zip(names, np.mean(fold_scores, axis=0), strict=True):
        line += f"; {name} {scores['metrics'][name]:.3f} against {value:.3f}"
    if not data.batch.source_info.is_libsvm:
        calls = (
            partial(model.predict, frame.iloc[0].to_dict()),
            partial(baseline.predict, frame.iloc[:1]),
        )
        micros, baseline_micros = (1e6 * time_call(call, min_seconds=0.2)[0] for call in calls)
        line += f"; one row {micros:.0f} us against {baseline_micros:.0f} us"
        line += f" ({baseline_micros / micros:.0f}x)"
    print(line, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    x = np.linspace(0, 1, 50)
    for warm_up_target in (x, x > 0.5):  # loads or compiles the code
        fit_table({"x": x, "y": warm_up_target}, "y")
    for argument in sys.argv[1:]:
        path, _, target = argument.rpartition(":")
        compare_on_file(path, target or None)
