"""Fitted pipelines, each with rows that it was not fitted on."""

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import widemargin as wm


def fit_column_pipeline(estimator):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": np.arange(300),
            "monthly fee": rng.normal(50, 20, 300),
            "label": rng.integers(1, 9, 300),
            "plan": rng.choice(["basic", "plus", "über"], 300),
            "region": rng.integers(3, size=300),
        }
    )
    y = np.where(table["monthly fee"] + 20 * (table["plan"] == "plus") > 55, "stays", "leaves")
    table.loc[::11, "monthly fee"] = np.nan
    table.loc[::13, "plan"] = np.nan
    table.loc[299, "plan"] = "unseen"
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    texts = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    columns = ColumnTransformer(
        [
            ("numbers", numbers, table.columns[1:3]),
            ("texts", texts, ["plan"]),
            ("codes", OneHotEncoder(), ["region"]),
        ]
    )
    return make_pipeline(columns, estimator).fit(table[:200], y[:200]), table[200:]


def fit_text_pipeline(**options):
    rng = np.random.default_rng(0)
    words = np.array(["Goal", "match,", "a", "vote", "party!", "ÉTÉ", "café", "rain", "it's", "42"])
    y = rng.integers(3, size=200)
    documents = [" ".join(words[(rng.integers(5, size=8) + 3 * label) % 10]) for label in y]
    pipeline = make_pipeline(TfidfVectorizer(**options), wm.LinearSVC())
    return pipeline.fit(documents[:120], y[:120]), [*documents[120:], "unknown words", ""]
