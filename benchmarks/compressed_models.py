"""The size, agreement and prediction time of compressed models, beside gradient boosting.

python benchmarks/compressed_models.py --data DIRECTORY cod_rna casp mnist
"""

import argparse
from functools import partial
from pathlib import Path

from sklearn.ensemble import HistGradientBoostingClassifier
from timing import time_call
from workloads import Workload, load_split

import widemargin

WORKLOADS = {
    "cod_rna": Workload("cod_rna", "fit", "cod_rna", 300_000, "standardize", params={"C": 8}),
    "casp": Workload("casp", "fit", "casp", 30_000, "standardize", "SVR"),
    "mnist": Workload("mnist", "fit", "mnist", 60_000, "pixels", params={"C": 10}),
}
MIN_AGREEMENTS = {"casp": (0.995, 0.998)}
WARM_UP_ROW_COUNT = 3000
MIN_PREDICTION_SECONDS = 0.3


def describe_predictions(model, X, y) -> str:
    seconds, _ = time_call(partial(model.predict, X), MIN_PREDICTION_SECONDS)
    return f"score {model.score(X, y):.4f}, {seconds / len(X) * 1e6:.2f} µs a row"


def measure_workload(workload: Workload, data_directory: Path) -> None:
    X, y, X_test, y_test = load_split(workload, data_directory, seed=0)
    model = getattr(widemargin, workload.estimator)(**workload.params)
    model.fit(X[:WARM_UP_ROW_COUNT], y[:WARM_UP_ROW_COUNT])
    widemargin.compress(model, min_agreement=0.9).predict(X_test)
    seconds, _ = time_call(partial(model.fit, X, y))
    description = describe_predictions(model, X_test, y_test)
    print(f"{workload.name}: fit {seconds:.2f} s, {len(model.support_):,} vectors, {description}")
    expected = model.predict(X_test)
    for min_agreement in MIN_AGREEMENTS.get(workload.name, (0.995,)):
        seconds, small = time_call(
            partial(widemargin.compress, model, X, min_agreement=min_agreement)
        )
        print(
            f"  min_agreement={min_agreement}: {seconds:.2f} s, {len(small.support_):,} vectors, "
            f"agreement {small.score(X_test, expected):.4f}, "
            f"{describe_predictions(small, X_test, y_test)}"
        )
    if workload.name == "cod_rna":
        boosting = HistGradientBoostingClassifier(random_state=0).fit(X, y)
        print(f"  boosting: {describe_predictions(boosting, X_test, y_test)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, default=Path(), help="the directory of data files")
    args = parser.parse_args()
    for name in args.names:
        measure_workload(WORKLOADS[name], args.data)
