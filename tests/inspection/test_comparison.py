import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_circles, make_classification
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from widemargin import SVC
from widemargin.inspection import compare

X, Y = make_classification(90, 5, scale=[1, 10, 100, 1, 1], random_state=0)


def test_scores_match_cross_val_score_of_a_scaled_pipeline():
    models = {"svm": SVC(), "knn": KNeighborsClassifier(), "dummy": DummyClassifier()}
    calls = []
    comparison = compare(
        X, Y, scoring="roc_auc", models=models, progress=lambda *call: calls.append(call)
    )
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for name, model in models.items():
        pipeline = make_pipeline(StandardScaler(), model)
        expected = cross_val_score(pipeline, X, Y, cv=folds, scoring="roc_auc")
        assert_allclose(comparison[name].scores, expected)
        assert (comparison[name].mean, comparison[name].std) == pytest.approx(
            (expected.mean(), expected.std())
        )
    assert [result.mean for result in comparison] == sorted(
        (result.mean for result in comparison), reverse=True
    )
    assert calls == [(done, 15) for done in range(1, 16)]
    assert str(comparison).splitlines()[-1].split()[:3] == ["dummy", "0.5000", "0.0000"]


def test_linear_models_lose_on_concentric_circles():
    comparison = compare(*make_circles(80, noise=0.05, factor=0.4, random_state=0), cv=2)
    assert len(comparison.results) == 10
    assert min(comparison["SVM"].mean, comparison["QDA"].mean, comparison["naive Bayes"].mean) > 0.9
    assert max(comparison["LDA"].mean, comparison["logistic regression"].mean) < 0.7
    assert not any(np.isnan(result.mean) for result in comparison)


def test_standard_regressors():
    rows = np.random.default_rng(0).uniform(-3, 3, (60, 1))
    comparison = compare(rows, 1000 * np.cos(2 * rows[:, 0]), cv=2)
    assert comparison["SVM"].mean > 0.95 > 0.1 > comparison["ridge regression"].mean
    assert not any(np.isnan(result.mean) for result in comparison)


@pytest.mark.parametrize(
    ("y", "scoring"),
    [
        (Y, "accuracy"),
        (Y * 1.0, "accuracy"),
        (Y + 0.5, "accuracy"),
        (np.arange(90) % 15, "accuracy"),
        (np.arange(90) % 30, "r2"),
        (np.arange(90) % 3 + 0.5, "r2"),
        (np.arange(90), "r2"),
    ],
)
def test_task_is_inferred(y, scoring):
    model = DummyRegressor() if scoring == "r2" else DummyClassifier()
    assert compare(X, y, cv=3, models={"dummy": model}).scoring == scoring


def test_groups_are_not_split_across_folds():
    rng = np.random.default_rng(0)
    groups = np.arange(60).repeat(5)
    rows, y = rng.normal(size=(60, 3))[groups], rng.integers(2, size=60)[groups]
    models = {"knn": KNeighborsClassifier(1)}
    assert compare(rows, y, models=models)["knn"].mean == 1
    assert compare(rows, y, models=models, groups=groups)["knn"].mean < 0.7


def test_data_frame_with_custom_transformer():
    frame = pd.DataFrame({"colour": np.array(["red", "blue"])[Y]}, index=np.arange(90)[::-1])
    encoder = make_column_transformer((OneHotEncoder(), ["colour"]))
    assert (
        compare(frame, pd.Series(Y, frame.index), preprocess=encoder, models={"svm": SVC()})[
            "svm"
        ].mean
        == 1
    )


def test_errors_and_warnings_become_notes(monkeypatch):
    models = {"bayes": GaussianNB(), "unconverged": LogisticRegression(max_iter=1)}
    assert compare(sp.csr_array(X), Y, models=models)["bayes"].mean > 0.7
    monkeypatch.setattr("widemargin.inspection.comparison.MAX_DENSIFIED_VALUES", 10)
    unconverged, bayes = compare(sp.csr_array(X), Y, models=models)
    assert np.isnan(bayes.mean)
    assert "dense data is required" in bayes.note
    assert "converge" in unconverged.note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ranking"}, "task must be"),
        ({"task": "ranking", "models": {"svm": SVC()}}, "task must be"),
        ({"preprocess": "whiten"}, "preprocess must be"),
        ({"models": {}}, "empty"),
        ({"models": {"svm": SVC(C=-1)}}, "No model could be scored"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        compare(X, Y, **options)
