"""The libraries that are compared, each with its fastest settings.

A library is named by a string of its name and settings, such as `intelex:f32:dense` or
`liblinear:SOLVER:TOLERANCE`.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp
from joblib import parallel_config
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from workloads import Workload, to_dense

BASELINE_CACHE_MB = 8000
PACKAGES = {"intelex": "sklearnex", "liblinear": "liblinear", "sklearn": "sklearn"}


def list_baselines(workload: Workload, X) -> list[str]:
    """Return the installed baselines, likely fastest first: its time limits the others'."""
    baselines = []
    if workload.is_linear:
        solvers = ["13"] if workload.estimator == "LinearSVR" else ["2", "1"]
        solvers = ["3"] if workload.params.get("loss") == "hinge" else solvers
        baselines = [f"liblinear:{s}:{tol}" for s in solvers for tol in (0.1, 0.01, 0.001, 0.0001)]
    elif workload.estimator != "OneClassSVM" and workload.prepare != "gram":
        baselines = ["intelex:f32:dense"] if sp.issparse(X) and X.shape[1] <= 1000 else []
        baselines += ["intelex:f32", "intelex:f64"]
    return [name for name in [*baselines, "sklearn"] if find_spec(PACKAGES[name.split(":")[0]])]


def convert_features(library: str, X):
    X = to_dense(X) if library.endswith(":dense") else X
    return X.astype(np.float32) if ":f32" in library else X


def create_fit_call(library: str, workload: Workload, X, y):
    """Return the function that is timed: it fits on `X` and `y` and returns the model."""
    name, *settings = library.split(":")
    if name == "liblinear":
        return partial(_fit_liblinear, workload, *settings, X, y)
    is_baseline = name in PACKAGES
    module = import_module(f"{PACKAGES[name]}.svm" if is_baseline else name)
    model = getattr(module, workload.estimator)(**workload.params)
    if is_baseline and not workload.is_linear:
        model.set_params(cache_size=BASELINE_CACHE_MB)
    cv = StratifiedKFold(5)
    if workload.group == "proba" and is_baseline:
        model = CalibratedClassifierCV(model, cv=cv, ensemble=False)
    elif workload.group == "proba":
        model.set_params(probability=True)
    elif workload.group == "tune" and is_baseline:
        model = GridSearchCV(model, workload.grid, cv=cv, n_jobs=-1 if name == "sklearn" else 1)
        return partial(_fit_with_threads, model, X, y)
    elif workload.group == "tune":
        model = module.SVCCV(
            Cs=workload.grid["C"], gammas=workload.grid["gamma"], cv=cv, **workload.params
        )
    return partial(model.fit, X, y)


def _fit_with_threads(model, X, y):
    with parallel_config(backend="threading"):
        return model.fit(X, y)


def _fit_liblinear(workload: Workload, solver: str, tol: str, X, y):
    from liblinear import liblinearutil as liblinear

    is_regression = solver == "13"
    options = f"-q -B 1 -s {solver} -e {tol} -c {workload.params.get('C', 1.0)}"
    options += f" -p {workload.params.get('epsilon', 0.0)}" if is_regression else " -m 2"
    problem = liblinear.problem(y, sp.csr_matrix(X), bias=1)
    model = liblinear.train(problem, liblinear.parameter(options))
    labels = np.array([1, 0] if is_regression else model.get_labels())
    output_count = len(labels) if len(labels) > 2 else 1
    w = np.ctypeslib.as_array(model.w, (X.shape[1] + 1, output_count)).T.copy()
    w = w[np.argsort(labels)] if output_count > 1 else w * np.sign(labels[0] - labels[1])
    return SimpleNamespace(coef_=w[:, :-1], intercept_=w[:, -1])
