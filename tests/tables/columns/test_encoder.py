from dataclasses import replace

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from table_samples import make_reviews

from widemargin.tables.columns.encoder import Encoder
from widemargin.tables.columns.kinds import Category, Date, Number, Text

NOISE = np.random.default_rng(0).normal(size=60)
DAYS = 19_000.0 + np.arange(60)


def encode(column, values, training_count=None):
    """Return the features of `values`, with `column` fitted to the first `training_count`."""
    return Encoder([column.fit(values[:training_count])]).transform([values], len(values))


def compute_tf_idf(texts):
    return TfidfVectorizer(sublinear_tf=True, min_df=2).fit_transform(texts).toarray()


def test_numbers_are_standardised_by_the_training_rows():
    expected = (NOISE - NOISE[:30].mean()) / NOISE[:30].std()
    np.testing.assert_allclose(encode(Number("x"), NOISE, 30)[:, 0], expected)
    np.testing.assert_allclose(encode(Number("x"), NOISE * 1e-200, 30)[:, 0], expected)


def test_missing_numbers_get_the_median_and_an_indicator():
    X = encode(Number("x"), np.array([np.nan, 1, 2, 4]))
    assert X[0, 0] == X[2, 0]
    assert X[:, 1].tolist() == [1, 0, 0, 0]


def test_outlier_does_not_compress_the_other_rows():
    assert encode(Number("x"), np.array([1e9, *NOISE[1:]]))[1:].std() > 0.2


def test_categories_are_one_hot_and_unseen_ones_are_zero():
    X = encode(Category("x"), ["p", "q", "", "new"], 3)
    assert X.tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]


def test_dates_have_a_trend_and_the_periods_that_they_span():
    X = encode(Date("x"), DAYS)
    assert X.shape[1] == 3
    np.testing.assert_allclose(X[:, 0], (DAYS - DAYS.mean()) / DAYS.std(), atol=1e-9)
    np.testing.assert_allclose(X[7:, 1:], X[:-7, 1:], atol=1e-9)
    np.testing.assert_allclose(np.hypot(*X[:, 1:].T), 1)


def test_clipping_holds_the_trend_but_not_the_periods():
    X = encode(replace(Date("x"), is_clipped=True), DAYS, 30)
    assert (X[30:, 0] == X[29, 0]).all()
    np.testing.assert_array_equal(X[:, 1:], encode(Date("x"), DAYS, 30)[:, 1:])


def test_text_matches_scikit_learn_tf_idf():
    texts = make_reviews(60)["review"]
    np.testing.assert_allclose(encode(Text("x"), texts), compute_tf_idf(texts))


def test_wide_table_is_sparse():
    words = np.random.default_rng(0).choice([f"w{index}" for index in range(700)], (60, 60))
    values = [["p", "q", "r"] * 20, NOISE, list(map(" ".join, words))]
    columns = [
        c.fit(v) for c, v in zip([Category("c"), Number("n"), Text("t")], values, strict=True)
    ]
    scaled = (NOISE - NOISE.mean()) / NOISE.std()
    expected = np.column_stack([np.tile(np.eye(3), (20, 1)), scaled, compute_tf_idf(values[2])])
    np.testing.assert_allclose(Encoder(columns).transform(values, 60).toarray(), expected)
