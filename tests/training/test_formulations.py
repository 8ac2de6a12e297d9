"""Each formulation reaches the optimum of its primal."""

import os

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from primal_oracle import Primal
from samples import (
    KERNEL_ESTIMATORS,
    compute_scores,
    make_classification_data,
    make_data_for_estimator,
    make_regression_data,
)

import widemargin

KERNELS = [
    {"kernel": "rbf", "gamma": 0.4},
    {"kernel": "linear"},
    {"kernel": "poly", "gamma": 0.3, "coef0": 1.0, "degree": 2},
]
# HYPOTHESIS_EXAMPLES=3000 makes a long, random run.
EXAMPLE_COUNT = int(os.environ.get("HYPOTHESIS_EXAMPLES", "0"))
property_settings = settings(
    max_examples=EXAMPLE_COUNT or 25, derandomize=not EXAMPLE_COUNT, deadline=None, database=None
)
# At C = 1,000 on raw columns, float64 may not resolve this tol. The objective must still match.
ignore_roundoff_warning = pytest.mark.filterwarnings("ignore:.*because of rounding in float64")


def create_model(name, **params):
    if name.startswith("Nu") or name in ("OneClassSVM", "SVDD"):
        params.setdefault("nu", 0.6)
    return getattr(widemargin, name)(tol=1e-7, **params)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel["kernel"])
@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_objective_matches_clarabel(name, kernel, storage, weighted):
    X, y = make_data_for_estimator(name, 60)
    X = np.where(abs(X) > 0.4, X, 0) + (name == "OneClassSVM")
    weights = np.random.default_rng(1).choice([0, 0.3, 1, 2.5], 60) if weighted else None
    primal = Primal(create_model(name, **kernel).fit(storage(X), y, weights), X, y, weights)
    assert primal.compute_model_objective() == pytest.approx(
        primal.compute_optimum(), rel=1e-5, abs=1e-7
    )


@pytest.mark.parametrize("name", KERNEL_ESTIMATORS)
def test_objective_with_several_working_sets(name, monkeypatch):
    monkeypatch.setattr("widemargin.solvers.smo.decomposition.MAX_WORKING_SET", 128)
    monkeypatch.setattr("widemargin.solvers.smo.direct.MAX_BLOCK_VALUES", 0)
    X, y = make_data_for_estimator(name, 500)
    primal = Primal(create_model(name, **KERNELS[2]).fit(X, y), X, y)
    assert primal.compute_model_objective() == pytest.approx(primal.compute_optimum(), rel=1e-5)


@st.composite
def draw_problems(draw):
    name = draw(st.sampled_from(KERNEL_ESTIMATORS))
    seed = draw(st.integers(0, 10**6))
    rng = np.random.default_rng(seed)
    rows = draw(st.integers(4, 40))
    columns = draw(st.integers(1, 40))
    X, y = (
        make_regression_data(rows, columns, seed)
        if "SVR" in name
        else make_classification_data(rows, columns, seed=seed)
    )
    X = X * (rng.random(X.shape) < draw(st.sampled_from([0.15, 0.6, 1.0])))
    X = X * 10.0 ** rng.uniform(-1, draw(st.sampled_from([0, 1.5])), columns)
    X = X + draw(st.sampled_from([0, 0, 3, 30])) * (rng.random(columns) < 0.3)
    duplicate_pairs = rng.integers(rows, size=(2, draw(st.integers(0, rows // 2))))
    X[duplicate_pairs[0]] = X[duplicate_pairs[1]]  # with equal or conflicting targets
    weights = np.ones(rows)
    if draw(st.booleans()):
        weights[2:] = rng.choice([0, 0.01, 1, 3, 20], rows - 2)
    params = dict(draw(st.sampled_from(KERNELS)))
    if "gamma" in params:
        params["gamma"] = 10 ** draw(st.floats(-2, 1)) / (1e-3 + (X**2).sum(axis=1).mean())
    if name in ("SVC", "SVR", "NuSVR"):
        params["C"] = 10 ** draw(st.floats(-3, 3))
    if name not in ("SVC", "SVR"):
        params["nu"] = draw(st.floats(0.05, 1))
    if name == "NuSVC":
        params["nu"] *= 2 * np.bincount(y, weights).min() / weights.sum()
    model = create_model(name, **params)
    optimum = Primal(model, X, y, weights).compute_verified_optimum()
    assume(optimum is not None)
    assume(name != "NuSVC" or optimum < -1e-5 * weights.sum())  # else it has no margin, and warns
    return model, X, y, weights, optimum


@ignore_roundoff_warning
@property_settings
@given(draw_problems(), st.sampled_from([np.asarray, sp.csr_array]))
def test_objective_over_scales_offsets_weights_and_duplicates(problem, storage):
    model, X, y, weights, optimum = problem
    primal = Primal(model.fit(storage(X), y, weights), X, y, weights)
    # A violation of tol_ changes each row's slack by at most tol_.
    slack = max(model.tol, model.tol_) * primal.costs.sum() + 1e-9 * primal.K.max()
    assert primal.compute_model_objective() == pytest.approx(optimum, rel=1e-6, abs=slack + 1e-8)


@ignore_roundoff_warning
@property_settings
@given(draw_problems(), st.randoms(use_true_random=False))
def test_model_is_invariant_to_row_order_storage_and_label_names(problem, random):
    model, X, y, weights, _ = problem
    expected = compute_scores(model.fit(X, y, weights), X)
    order = np.array(random.sample(range(len(y)), len(y)))
    renamed = np.array(["no", "yes"])[y] if hasattr(model, "classes_") else y
    model.fit(sp.csc_array(X[order]), renamed[order], weights[order])
    assert compute_scores(model, X) == pytest.approx(expected, abs=1e-3 * (1 + abs(expected).max()))
