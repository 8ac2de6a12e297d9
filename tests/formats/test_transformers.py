import numpy as np
import pytest
from formats.pipeline_samples import fit_column_pipeline, fit_text_pipeline
from numpy.testing import assert_array_equal
from samples import make_classification_data
from sklearn import decomposition, preprocessing, svm
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline, make_union

import widemargin as wm
from widemargin.formats.serialization import Decoder

X, y = make_classification_data()


def assert_round_trip(pipeline, rows, tmp_path):
    wm.save(pipeline, tmp_path / "model.svm")
    loaded = wm.load(tmp_path / "model.svm")
    assert type(loaded) is Pipeline
    assert_array_equal(loaded.decision_function(rows), pipeline.decision_function(rows))
    assert_array_equal(loaded.predict(rows), pipeline.predict(rows))
    return loaded


def test_column_pipeline_round_trips(tmp_path):
    assert_round_trip(*fit_column_pipeline(wm.SVC(probability=True)), tmp_path)


def test_columns_selected_by_type_round_trip(tmp_path):
    table = fit_column_pipeline(wm.SVC())[1].dropna()
    columns = make_column_transformer(
        (preprocessing.OrdinalEncoder(), make_column_selector(dtype_exclude=np.number)),
        remainder="passthrough",
    )
    pipeline = make_pipeline(columns, wm.SVC()).set_output(transform="pandas")
    assert_round_trip(pipeline.fit(table, table["region"]), table, tmp_path)


def test_text_pipelines_round_trip(tmp_path):
    pipeline, documents = fit_text_pipeline(ngram_range=(1, 2), stop_words=["rain"])
    assert_round_trip(pipeline, documents, tmp_path)
    hashing = make_pipeline(HashingVectorizer(n_features=64), TfidfTransformer(), wm.SVC())
    assert_round_trip(hashing.fit(documents, pipeline.predict(documents)), documents, tmp_path)


@pytest.mark.parametrize(
    "step",
    [
        preprocessing.MinMaxScaler(),
        preprocessing.MaxAbsScaler(),
        preprocessing.RobustScaler(),
        preprocessing.Normalizer(),
        preprocessing.QuantileTransformer(n_quantiles=20),
        preprocessing.PowerTransformer(),
        preprocessing.Binarizer(),
        preprocessing.PolynomialFeatures(),
        SimpleImputer(add_indicator=True),
        VarianceThreshold(),
        wm.ARDScaler(),
        make_union(decomposition.PCA(2), decomposition.TruncatedSVD(2)),
        make_column_transformer((preprocessing.StandardScaler(), slice(2))),
        "passthrough",
    ],
    ids=lambda step: type(step).__name__,
)
def test_listed_step_round_trips_and_refits(step, tmp_path):
    loaded = assert_round_trip(make_pipeline(step, wm.SVC()).fit(X, y), X, tmp_path)
    assert loaded.fit(X, y).score(X, y) > 0.6


class StandardScaler(preprocessing.StandardScaler):
    """A subclass with a listed name."""


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((decomposition.FactorAnalysis(1), wm.SVC()), "FactorAnalysis, which .* are Pipeline"),
        ((StandardScaler(), wm.SVC()), r"test_transformers\.StandardScaler"),
        ((preprocessing.FunctionTransformer(np.tanh), wm.SVC()), "func is the function 'tanh'"),
        ((preprocessing.StandardScaler(), svm.SVC()), "from_sklearn"),
    ],
)
def test_other_steps_are_refused_by_name(steps, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        wm.save(make_pipeline(*steps).fit(X, y), tmp_path / "model.svm")
    assert not list(tmp_path.iterdir())


def test_vectorizer_that_opens_files_is_refused(tmp_path):
    pipeline, _ = fit_text_pipeline()
    with pytest.raises(ValueError, match="must not open files"):
        wm.save(pipeline.set_params(tfidfvectorizer__input="filename"), tmp_path / "model.svm")


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("KNNImputer", {}),
        ("TfidfVectorizer", {"input": "filename"}),
        ("Pipeline", {"memory": "cache"}),
        ("StandardScaler", {"transform": 1}),
        ("StandardScaler", {"__class__": 1}),
    ],
)
def test_loading_rejects_unlisted_classes_and_attributes(name, state):
    with pytest.raises(ValueError, match=r"does not know|forbidden attribute"):
        Decoder(np.zeros(0, np.uint8)).decode(
            {"type": "transformer", "class": name, "state": state}
        )
