import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.svm
from samples import make_classification_data, make_regression_data
from sklearn.callback import ProgressBar
from sklearn.metrics import f1_score, mean_absolute_error
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from widemargin import SVC, SVCCV, SVR, SVRCV
from widemargin.kernels import Laplacian

GRID = {"C": [0.1, 30.0, 2.0], "gamma": [0.05, 0.6]}


def assert_same_results(actual, expected, atol=1e-4):
    assert actual.cv_results_.keys() == expected.cv_results_.keys()
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    for key in filter(lambda key: key.endswith("test_score"), expected.cv_results_):
        np.testing.assert_allclose(actual.cv_results_[key], expected.cv_results_[key], atol=atol)
    assert actual.best_params_ == expected.best_params_
    assert actual.best_score_ == pytest.approx(expected.best_score_, abs=atol)


@pytest.mark.parametrize("scoring", [None, "f1_macro"])
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("cv", [4, ShuffleSplit(3, random_state=0), TimeSeriesSplit(3)])
def test_classification_scores_match_grid_search(cv, count, scoring):
    X, y = make_classification_data(160, class_count=count, separation=0.7)
    X[80:100] = X[:20]  # duplicates that fall into different folds
    actual = SVCCV(Cs=GRID["C"], gammas=GRID["gamma"], cv=cv, scoring=scoring, tol=1e-7).fit(X, y)
    reference_model = sklearn.svm.SVC(break_ties=True, tol=1e-7)
    expected = GridSearchCV(reference_model, GRID, cv=cv, scoring=scoring).fit(X, y)
    assert_same_results(actual, expected)
    np.testing.assert_allclose(
        actual.decision_function(X), expected.decision_function(X), atol=1e-3
    )
    assert (actual.best_estimator_.predict(X) == actual.predict(X)).all()
    assert actual.best_params_["C"] == actual.best_estimator_.C


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_regression_scores_match_grid_search(scoring):
    X, y = make_regression_data(150)
    groups = np.arange(150) % 7
    cv = GroupKFold(3)
    actual = SVRCV(Cs=GRID["C"], gammas=GRID["gamma"], epsilons=[0.3, 0.02], cv=cv, scoring=scoring)
    grid = GRID | {"epsilon": [0.3, 0.02]}
    expected = GridSearchCV(sklearn.svm.SVR(tol=1e-7), grid, cv=cv, scoring=scoring)
    actual.set_params(tol=1e-7).fit(sp.csr_array(X), y, groups=groups)
    assert_same_results(actual, expected.fit(X, y, groups=groups))


@pytest.mark.parametrize("shape", [(1500, 4), (500, 200)])
@pytest.mark.parametrize("cache_size", [0.5, 1000])
def test_scores_are_independent_of_cache_size(shape, cache_size):
    X, y = make_classification_data(*shape, class_count=3, separation=1.5 / np.sqrt(shape[1]))
    grid = {"C": [0.5, 20.0], "gamma": [1 / shape[1], 0.3 / shape[1]]}
    actual = SVCCV(Cs=grid["C"], gammas=grid["gamma"], cv=2, cache_size=cache_size).fit(X, y)
    expected = GridSearchCV(sklearn.svm.SVC(break_ties=True), grid, cv=2).fit(X, y)
    assert_same_results(actual, expected, atol=0.005)


@pytest.mark.parametrize("Cs", [[0.01, 0.03, 0.1], [0.7, 7.0, 7e3]])
def test_rescaled_warm_starts_match_independent_fits(Cs):
    X, y = make_regression_data(1000)
    actual = SVRCV(Cs=Cs, gammas=[2.0], epsilons=[0.01], cv=2, tol=1e-5).fit(X, y)
    for C, score in zip(Cs, actual.cv_results_["mean_test_score"], strict=True):
        single_point = SVRCV(Cs=[C], gammas=[2.0], epsilons=[0.01], cv=2, tol=1e-5).fit(X, y)
        assert score == pytest.approx(single_point.best_score_, abs=1e-4)


@pytest.mark.parametrize("kernel", ["linear", "precomputed", rbf_kernel, Laplacian(0.3)])
def test_scores_match_grid_search_for_each_kernel_type(kernel):
    X, y = make_classification_data(class_count=3, separation=0.7)
    X = rbf_kernel(X) if kernel == "precomputed" else X
    actual = SVCCV(Cs=GRID["C"], kernel=kernel, cv=3, tol=1e-7).fit(X, y)
    assert_same_results(
        actual, GridSearchCV(SVC(kernel=kernel, tol=1e-7), {"C": GRID["C"]}, cv=3).fit(X, y)
    )


def test_gamma_of_kernel_object_is_tuned():
    X, y = make_classification_data()
    search = SVCCV(Cs=[1], gammas=[1e4, 0.3], kernel=Laplacian()).fit(X, y)
    assert search.kernel_.gamma == search.best_params_["gamma"] == 0.3


def test_gamma_and_balanced_weights_use_only_the_training_fold():
    X, y = make_classification_data(150, class_count=3, priors=[0.7, 0.2, 0.1])
    X[:50] *= 5
    weights = np.random.default_rng(0).uniform(0.2, 3, 150)
    cv = KFold(3)
    params = {"class_weight": "balanced", "tol": 1e-7}
    search = SVCCV(Cs=[2], gammas=["scale"], cv=cv, **params).fit(X, y, weights)
    for fold, (train, test) in enumerate(cv.split(X)):
        model = SVC(C=2, **params).fit(X[train], y[train], weights[train])
        expected = model.score(X[test], y[test], weights[test])
        assert search.cv_results_[f"split{fold}_test_score"][0] == pytest.approx(expected)


def test_path_on_a_training_fold_with_one_class():
    X, y = make_classification_data(1000)
    train = (y == y[0]).nonzero()[0]
    for rows in train, np.delete(np.arange(1000), train):
        search = SVCCV(Cs=[1, 4], gammas=[1.0], cv=[(rows, np.arange(1000))]).fit(X, y)
        assert search.best_score_ == pytest.approx(len(rows) / 1000)


@pytest.mark.parametrize("probability", [False, True])
def test_class_absent_from_training_fold_is_never_predicted(probability):
    X, y = make_classification_data(90, class_count=3, separation=3)
    order = y.argsort()
    search = SVCCV(
        Cs=[1], gammas=[0.2], cv=[(order[y[order] > 0], order)], probability=probability
    ).fit(X, y)
    assert search.best_score_ == pytest.approx((y > 0).mean())


def test_scorer_with_probabilities_and_column_names():
    X, y = make_classification_data()
    X, y = pd.DataFrame(X, columns=list("abcd")), pd.Series(np.array(["n", "y"])[y])
    params = {"cv": 3, "scoring": "neg_log_loss"}
    actual = SVCCV(Cs=[0.1, 5.0], gammas=[0.2], probability=True, tol=1e-7, **params).fit(X, y)
    expected = GridSearchCV(
        SVC(probability=True, tol=1e-7), {"C": [0.1, 5.0], "gamma": [0.2]}, **params
    )
    assert_same_results(actual, expected.fit(X, y))
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_automatic_search_extends_beyond_its_initial_range():
    X = np.random.default_rng(0).uniform(size=(1600, 2))
    y = np.sin(40 * X[:, 0]) > 0
    search = SVCCV(cv=3).fit(X[:800], y[:800])
    assert search.score(X[800:], y[800:]) > 0.85 > 0.7 > SVC().fit(X, y).score(X, y)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_automatic_search_is_invariant_to_units(kernel):
    X, y = make_regression_data(150)
    small = SVRCV(kernel=kernel).fit(X, y / 1024)
    large = SVRCV(kernel=kernel).fit(X * 512, y * 4096)
    assert small.best_score_ == pytest.approx(large.best_score_, abs=0.01)
    default = GridSearchCV(SVR(kernel=kernel), {}).fit(X, y).best_score_
    assert large.best_score_ > default - 0.01


def test_ill_conditioned_grid_point_terminates():
    rng = np.random.default_rng(0)
    X = rng.standard_t(1, (300, 3))[rng.integers(300, size=600)]
    y = X[:, 0] + rng.normal(size=600) > 0
    assert SVCCV(Cs=[1, 1e6], gammas=[1e-4, 1], cv=3).fit(X, y).best_score_ > 0.7


def test_rows_of_a_zero_weight_class_count_as_errors():
    X, y = make_classification_data(class_count=3)
    search = SVCCV(Cs=[1], gammas=[0.2], class_weight={1: 0})
    assert search.fit(X, y).best_score_ == pytest.approx(
        search.set_params(scoring="accuracy").fit(X, y).best_score_
    )


def test_scorer_without_sample_weight_parameter():
    X, y = make_regression_data()
    search = SVRCV(Cs=[1], gammas=[0.2], scoring="neg_max_error")
    assert search.fit(X, y, np.ones(100)).best_score_ == search.fit(X, y).best_score_


def test_linear_search_reaches_the_C_of_low_variance_columns():
    X, y = make_classification_data(200, 4, separation=1.5)
    X = np.column_stack([X / 1000, 1000 * np.random.default_rng(1).normal(size=200)])
    assert SVCCV(kernel="linear").fit(X, y).best_score_ > 0.85


@pytest.mark.parametrize("scoring", [None, "f1_macro"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("class_fractions", [[0.85, 0.15], [0.7, 0.2, 0.1]])
def test_search_with_probability_scores_calibrated_predictions(
    class_fractions, class_weight, scoring
):
    X, y = make_classification_data(240, 4, len(class_fractions), 0.8, 0, class_fractions)
    params = {"probability": True, "class_weight": class_weight, "tol": 1e-7}
    actual = SVCCV(Cs=[0.03, 3.0], gammas=[0.1], cv=3, scoring=scoring, **params).fit(X, y)
    expected = GridSearchCV(
        SVC(**params), {"C": [0.03, 3.0], "gamma": [0.1]}, cv=3, scoring=scoring
    )
    assert_same_results(actual, expected.fit(X, y))


def test_score_method_applies_scoring():
    weights = np.random.default_rng(0).uniform(size=100)
    X, y = make_classification_data(100, separation=0.5)
    search = SVCCV(Cs=[1], gammas=[0.1], scoring="f1").fit(X, y)
    assert search.score(X, y, weights) == f1_score(y, search.predict(X), sample_weight=weights)
    X, y = make_regression_data(100)
    search = SVRCV(Cs=[1], gammas=[0.1], scoring="neg_mean_absolute_error").fit(X, y)
    assert search.score(X, y) == -mean_absolute_error(y, search.predict(X))
    search.set_params(scoring=lambda model, X, y: -model.score(X, y))
    assert search.score(X, y) == -search.best_estimator_.score(X, y)


def test_pipeline_routes_groups_and_sample_weight():
    X, y = make_regression_data(100)
    metadata = {"groups": np.arange(100) % 7, "sample_weight": np.arange(100) % 3}
    search = SVRCV(Cs=[1, 4], gammas=[0.1], cv=GroupKFold(3), scoring="neg_mean_absolute_error")
    expected = search.fit(X, y, **metadata).cv_results_["mean_test_score"]
    with sklearn.config_context(enable_metadata_routing=True):
        make_pipeline("passthrough", search).fit(X, y, **metadata)
    np.testing.assert_array_equal(search.cv_results_["mean_test_score"], expected)


def test_pipeline_with_progress_bar_fits_a_search():
    X, y = make_classification_data()
    pipeline = make_pipeline(StandardScaler(), SVCCV(Cs=[1], gammas=[0.1]))
    expected = pipeline.fit(X, y).score(X, y)
    assert pipeline.set_callbacks(ProgressBar()).fit(X, y).score(X, y) == expected


def test_verbose_search_reports_its_best_score(capsys):
    search = SVCCV(Cs=[1, 10], gammas=[0.1], verbose=True).fit(*make_classification_data())
    assert f"2 grid points, best score {search.best_score_:.4g}" in capsys.readouterr().err


@pytest.mark.parametrize("gammas", [None, [0.1, 1]])
def test_list_of_kernels_gives_the_best_of_the_separate_searches(gammas):
    X, y = make_classification_data()
    kernels = ["linear", "laplacian", "rbf"]
    search = SVCCV(kernel=kernels, Cs=[1, 10], gammas=gammas).fit(X, y)
    separate = [
        SVCCV(kernel=kernel, Cs=[1, 10], gammas=None if kernel == "linear" else gammas).fit(X, y)
        for kernel in kernels
    ]
    best = max(separate, key=lambda each: each.best_score_)
    assert search.best_params_ == best.best_params_ | {"kernel": best.kernel}
    assert len(search.cv_results_["params"]) == sum(len(s.cv_results_["params"]) for s in separate)
    np.testing.assert_allclose(search.decision_function(X), best.decision_function(X))
    assert search.best_estimator_.kernel == best.kernel


@pytest.mark.parametrize("kernels", [[], ["rbf", "precomputed"], ["cubic"]])
def test_invalid_list_of_kernels_is_refused(kernels):
    with pytest.raises(ValueError, match="a list of kernels"):
        SVCCV(kernel=kernels).fit(*make_classification_data())
