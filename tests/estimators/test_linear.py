import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn
import sklearn.svm
from linear_oracle import compute_objective, make_linear_data, solve_reference
from sklearn.base import clone, is_classifier
from sklearn.callback import FitCallback
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from widemargin import SVC, SVR, LinearSVC, LinearSVR

MODELS = {
    "squared": LinearSVC(),
    "hinge": LinearSVC(loss="hinge"),
    "l1-squared": LinearSVC("l1"),
    "l1-hinge": LinearSVC("l1", "hinge"),
    "crammer-singer": LinearSVC(multi_class="crammer_singer"),
    "svr": LinearSVR(epsilon=0.2),
    "squared-svr": LinearSVR(epsilon=0.2, loss="squared_epsilon_insensitive"),
}
INTERCEPTS = [{}, {"intercept_scaling": 0.5}, {"fit_intercept": False}]


@pytest.fixture(params=MODELS)
def model(request):
    return clone(MODELS[request.param])


def make_data_for(model, rows, columns, classes=3, **options):
    return make_linear_data(rows, columns, classes if is_classifier(model) else 0, **options)


def compute_scores(model, X):
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


def assert_optimal(model, X, y, weights=None):
    actual = compute_objective(model.fit(X, y, weights), X, y, weights)
    excess = 1 - solve_reference(model, X, y, weights) / actual
    assert -1e-6 <= excess <= model.duality_gap_ + 1e-7
    assert model.duality_gap_ <= model.tol


@pytest.mark.parametrize("intercept", INTERCEPTS, ids=str)
@pytest.mark.parametrize("classes", [2, 4])
def test_objective_matches_clarabel(model, intercept, classes):
    X, y = make_data_for(model, 80, 5, classes)
    weights = np.random.default_rng(0).choice([0, 0.3, 1, 7], len(y))
    assert_optimal(model.set_params(C=2.0, tol=1e-6, **intercept), X + 1, y, weights)


@pytest.mark.parametrize("intercept", INTERCEPTS[::2], ids=str)
def test_wide_sparse_data_matches_clarabel(model, intercept):
    assert_optimal(model.set_params(**intercept), *make_data_for(model, 120, 400, density=0.04))


@pytest.mark.parametrize("C", [1e-4, 1.0, 1e3])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_unscaled_columns_match_clarabel(model, C, storage):
    X, y = make_data_for(model, 150, 4)
    assert_optimal(model.set_params(C=C), storage(X * [1e-2, 1, 15, 2e4] + [0, 0, 40, 6e4]), y)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
def test_scores_are_invariant_to_feature_offsets(model, storage):
    X, y = make_data_for(model, 100, 3)
    X = np.round(X * 64) / 64
    shifted = storage(X + np.array([1.7e9, -100, 0]))
    model.set_params(tol=1e-8)
    expected = compute_scores(model.fit(X, y), X)
    np.testing.assert_allclose(compute_scores(model.fit(shifted, y), shifted), expected, atol=2e-3)


def test_integer_weights_equal_repeated_rows(model):
    X, y = make_data_for(model, 60, 3)
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    expected = compute_scores(model.fit(X.repeat(counts, axis=0), y.repeat(counts)), X)
    np.testing.assert_array_equal(compute_scores(model.fit(X, y, counts), X), expected)


def test_class_weight_applies_in_every_one_vs_rest_problem():
    X, y = make_linear_data(90, 3, 3)
    weighted = LinearSVC(class_weight={0: 1, 1: 1, 2: 10}).fit(X, y)
    np.testing.assert_array_equal(weighted.coef_, LinearSVC().fit(X, y, 1 + 9 * (y == 2)).coef_)


def test_penalized_intercept_matches_sklearn():
    X, y = make_linear_data(100, 4, 3)
    options = {"intercept_scaling": 0.1, "tol": 1e-10}
    model, reference_model = (
        LinearSVC(**options).fit(X + 2, y),
        sklearn.svm.LinearSVC(**options).fit(X + 2, y),
    )
    np.testing.assert_allclose(model.coef_, reference_model.coef_, atol=1e-5)
    np.testing.assert_allclose(model.intercept_, reference_model.intercept_, atol=1e-5)


@pytest.mark.parametrize("shape", [(30_000, 12, 1.0), (2500, 1500, 0.08)], ids=["tall", "wide"])
def test_result_is_bitwise_independent_of_thread_count(model, shape):
    is_grouped = shape[2] < 1 and isinstance(model, LinearSVC) and model.penalty == "l2"
    is_grouped = is_grouped and model.multi_class == "ovr"  # tested with coordinate descent
    X, y = make_data_for(model, *shape[:2], 2 if is_grouped else 3, density=shape[2])
    model.set_params(C=0.02, tol=1e-2)
    with ThreadPoolExecutor(2) as pool:
        serial, threaded = pool.map(
            lambda jobs: clone(model).set_params(n_jobs=jobs).fit(X, y), [1, 3]
        )
    np.testing.assert_array_equal(serial.coef_, threaded.coef_)
    np.testing.assert_array_equal(serial.intercept_, threaded.intercept_)


@pytest.mark.parametrize("limit", [{"max_iter": 0}, {"max_iter": 1}, {"max_time": 1e-9}], ids=str)
def test_fit_at_a_limit_warns_and_reports_a_valid_gap(model, limit):
    X, y = make_data_for(model, 100, 4)
    with pytest.warns(ConvergenceWarning, match=f"duality gap of .* {next(iter(limit))}="):
        model.set_params(C=10.0, tol=1e-9, **limit).fit(X, y)
    assert model.n_iter_ == limit.get("max_iter", 0)
    assert (
        1 - solve_reference(model, X, y) / compute_objective(model, X, y) <= model.duality_gap_ <= 1
    )


def test_tol_below_float64_resolution_warns(model):
    X, y = make_data_for(model, 100, 4)
    with pytest.warns(ConvergenceWarning, match="raise tol"):
        model.set_params(C=1e9, tol=1e-15).fit(X * 1e6, y)


def test_degenerate_data_matches_clarabel(model):
    two_rows = np.array([[0.0, 5.0], [2.0, 5.0]]), np.array([0, 1])
    all_zero = np.zeros((6, 2)), np.array([0, 1, 2, 2, 2, 1])
    conflicting = np.ones((4, 1)) * [[1], [1], [2], [2]], np.array([0, 1, 0, 1])
    for X, y in [two_rows, all_zero, conflicting, (sp.csr_matrix((6, 100)), all_zero[1])]:
        assert_optimal(model, X, y)


@pytest.mark.parametrize("epsilon", [0.0, 0.1])
def test_targets_within_epsilon_give_zero_weights(epsilon):
    X, y = make_linear_data(50, 3, 0)
    model = LinearSVR(epsilon=epsilon).fit(X, 1e6 + 0.1 + epsilon * np.tanh(y) / 2)
    assert not model.coef_.any()
    assert abs(model.intercept_[0] - (1e6 + 0.1)) <= epsilon


def test_interrupt_keeps_the_previous_model():
    X, y = make_linear_data(20_000, 40, 12)
    model = LinearSVC(loss="hinge", n_jobs=2).fit(X[:200], y[:200])
    before = model.coef_
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])

    def fit_until_interrupted():
        timer.start()
        while True:
            model.set_params(C=1e4, tol=1e-9).fit(X, y)

    with pytest.raises(KeyboardInterrupt):
        fit_until_interrupted()
    assert model.coef_ is before


def test_verbose_reports_the_gap(capsys):
    LinearSVC(verbose=1).fit(*make_linear_data(50, 3))
    assert "done" in (last := capsys.readouterr().err.splitlines()[-1])
    assert "duality gap" in last


def test_read_only_arrays_and_int64_indices_give_the_same_coef():
    X, y = make_linear_data(700, 1000, 3, density=0.1)
    expected = LinearSVC().fit(X, y).coef_
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    dense = X.toarray()
    for array in (X.data, X.indices, X.indptr, y, dense):
        array.setflags(write=False)
    np.testing.assert_array_equal(LinearSVC().fit(X, y).coef_, expected)
    np.testing.assert_array_equal(LinearSVC().fit(dense, y).coef_, expected)


def test_sparsify_preserves_scores():
    X, y = make_linear_data(60, 30, 3, density=0.3)
    model = LinearSVC("l1", C=0.2).fit(X, y)
    expected = model.margin_score(X)
    stored = pickle.loads(pickle.dumps(model.sparsify()))
    assert 0 < stored.coef_.nnz < 60
    for rows in (X, X.toarray()):
        np.testing.assert_allclose(stored.decision_function(rows), expected)
    np.testing.assert_allclose(stored.densify().decision_function(X), expected)


@pytest.mark.parametrize(
    "parameters",
    [{"loss": "l3"}, {"penalty": "l0"}, {"intercept_scaling": 0}, {"multi_class": "ovo"}],
)
def test_invalid_parameter_error_names_the_parameter(parameters):
    with pytest.raises(ValueError, match=f"'{next(iter(parameters))}' parameter of LinearSVC"):
        LinearSVC(**parameters).fit(*make_linear_data(10, 2))


@parametrize_with_checks(
    [
        LinearSVC(),
        LinearSVC(probability=True),
        LinearSVR(),
        MODELS["l1-squared"],
        MODELS["crammer-singer"],
    ]
)
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_callbacks_receive_a_fitted_model_at_each_stage():
    gaps = []

    class EarlyStopping(FitCallback):
        def setup(self, estimator, context): ...
        def teardown(self, estimator, context): ...
        def on_fit_task_begin(self, estimator, context): ...
        def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
            gaps.append(fitted_estimator.duality_gap_)
            return len(gaps) == 2

    model = LinearSVC(loss="hinge").set_callbacks(EarlyStopping()).fit(*make_linear_data(300, 4))
    assert len(gaps) == 3  # two stages, and the end of the fit
    assert model.tol < model.duality_gap_ == gaps[1] <= 100 * model.tol


def test_nearly_square_unscaled_data_at_large_c_matches_clarabel():
    X, y = make_linear_data(150, 100, 0)
    X *= np.logspace(-3, 4, 100)
    assert_optimal(LinearSVR(C=1e4, epsilon=0.1), X, y)


@pytest.mark.parametrize("shape", [(12, 3), (40, 9), (20, 80)])
def test_result_is_bitwise_independent_of_array_alignment(model, shape):
    X, y = make_data_for(model, *shape)
    allocations = []
    results = set()
    for size in range(15):
        allocations.append([np.empty(length) for length in range(size, 100, 7)])
        model.fit(X.copy(), y)
        results.add((model.coef_.tobytes(), model.intercept_.tobytes(), model.duality_gap_))
    assert len(results) == 1


def test_l1_hinge_with_penalized_intercept_on_unscaled_columns():
    X, y = make_linear_data(150, 4)
    assert_optimal(
        LinearSVC("l1", "hinge", intercept_scaling=1.0), (X + 3) * np.logspace(-2, 4, 4), y
    )


@pytest.mark.parametrize("intercept", INTERCEPTS[1:], ids=str)
@pytest.mark.parametrize(("shape", "offset"), [((40, 80), 1000), ((150, 100), 30)])
def test_l1_hinge_at_large_c_on_offset_columns(intercept, shape, offset):
    X, y = make_linear_data(*shape, seed=5)
    model = LinearSVC("l1", "hinge", C=1e4, **intercept).fit(X := X + offset, y)
    assert model.duality_gap_ <= model.tol
    assert compute_objective(model, X, y) == pytest.approx(
        solve_reference(model, X, y), rel=model.tol
    )


LAYOUTS = {
    "c-order": np.ascontiguousarray,
    "fortran-order": np.asfortranarray,
    "float32": np.float32,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "csr": sp.csr_array,
    "csc": sp.csc_matrix,
}


def make_tall_data_and_model(classes):
    """Return more rows than one validation chunk, with values that are exact in float32."""
    X = np.random.default_rng(0).normal(size=(30_000, 20)).astype(np.float32).astype(np.float64)
    return X, LinearSVC().fit(X[:200], X[:200, :classes].argmax(axis=1))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_have_float64_accuracy_in_every_layout(layout, classes):
    X, model = make_tall_data_and_model(classes)
    expected = (X[:, None] * model.coef_).sum(axis=2) + model.intercept_
    actual = model.decision_function(LAYOUTS[layout](X))
    np.testing.assert_allclose(actual, expected.squeeze(), rtol=0, atol=1e-13)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_non_finite_value_is_rejected_for_any_column_weight(layout, weight, value, name):
    X, model = make_tall_data_and_model(2)
    X[29_000, 7], model.coef_[0, 7] = value, weight
    for store in model.densify, model.sparsify:
        with pytest.raises(ValueError, match=f"{name} at row 29000, column 7"):
            store().predict(LAYOUTS[layout](X))


def test_out_of_range_sparse_indices_are_rejected():
    X, model = make_tall_data_and_model(2)
    S = sp.csr_array(X)
    S.indices[-1] = 10**9
    with pytest.raises(ValueError, match="malformed"):
        model.predict(S)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "estimator",
    [*MODELS.values(), SVC(kernel="linear"), SVR(kernel="linear", epsilon=0.2)],
    ids=[*MODELS, "linear-kernel-svc", "linear-kernel-svr"],
)
def test_scores_are_equivariant_to_units_and_offsets(estimator, seed):
    generator = np.random.default_rng(seed)
    X, y = make_data_for(
        estimator, *[(150, 4), (60, 90)][seed % 2], classes=2 + seed // 2, seed=seed
    )
    model = clone(estimator)
    if isinstance(model, SVC):
        model.set_params(decision_function_shape="ovo")
    expected = compute_scores(clone(model).set_params(tol=1e-7).fit(X, y), X)

    X_unit, y_unit = 10 ** generator.uniform(-7, 7, 2)
    X = X_unit * (X + generator.normal(0, 100, X.shape[1]))
    y_offset = 1e4 * generator.normal()
    model.C /= X_unit ** (1 if getattr(model, "penalty", "l2") == "l1" else 2)
    if not isinstance(model, SVC | SVR):
        model.tol = 1e-6  # a relative gap g bounds the scores' error only by about sqrt(g)
    if is_classifier(model):
        actual = compute_scores(model.fit(X, y), X)
    else:
        model.C *= 1 if "squared" in getattr(model, "loss", "") else y_unit
        model.epsilon *= y_unit
        actual = model.fit(X, y_unit * (y + y_offset)).predict(X) / y_unit - y_offset
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("name", [name for name in MODELS if "svr" not in name])
def test_single_weighted_class_is_always_predicted(name, class_count):
    X, y = make_linear_data(60, 3, class_count)
    model = clone(MODELS[name]).fit(X, y, (y == 1) * np.linspace(0.1, 3, 60))
    assert model.classes_.tolist() == list(range(class_count))
    assert (model.predict(X) == 1).all()


def test_bagging_tolerates_bootstrap_samples_without_the_rare_class():
    X = make_linear_data(80, 3)[0]
    y = (np.arange(80) == 0).astype(int)
    bagging = BaggingClassifier(LinearSVC(), n_estimators=10, random_state=0).fit(X, y)
    assert any(0 not in sample for sample in bagging.estimators_samples_)
    assert bagging.score(X, y) >= 79 / 80


def test_assigned_coefficients_predict_without_a_fit():
    model = LinearSVC()
    model.coef_ = np.array([[2.0, -1.0]])
    model.intercept_ = np.array([0.5])
    model.classes_ = np.array(["no", "yes"])
    assert model.predict([[1, 2], [1, 3]]).tolist() == ["yes", "no"]


@pytest.mark.parametrize(
    ("interface", "expected"), [("sparray", sp.csr_array), ("spmatrix", sp.csr_matrix)]
)
def test_sparsify_follows_sparse_interface(interface, expected):
    with sklearn.config_context(sparse_interface=interface):
        assert type(LinearSVC().fit(*make_linear_data(20, 3)).sparsify().coef_) is expected
