"""Tests that scikit-learn's private names still behave as this package expects."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.svm
from samples import make_classification_data
from sklearn.callback import ScoringMonitor
from sklearn.metrics import get_scorer, make_scorer

from widemargin import SVC
from widemargin.estimators import sklearn_internals


def test_callback_context_and_metadata():
    model = SVC()
    assert not sklearn_internals.has_callbacks(model)
    model.set_callbacks(ScoringMonitor(scoring_train="accuracy"))
    assert sklearn_internals.has_callbacks(model)
    metadata = sklearn_internals.route_callback_metadata(model, "fit", [1, 2], {})
    assert metadata["on_fit_task_end"] == {"sample_weight": [1, 2]}
    with sklearn_internals.open_callback_context(model, 3) as context:
        assert (context.estimator_name, context.max_subtasks) == ("SVC", 3)


def test_sparse_interface_selects_the_class():
    with sklearn.config_context(sparse_interface="sparray"):
        assert type(sklearn_internals.apply_sparse_interface(sp.csr_matrix((1, 1)))) is sp.csr_array


def test_samples_are_indexed_by_position():
    series = pd.Series([5, 6, 7], index=[2, 1, 0])
    assert sklearn_internals.index_samples(series, np.array([0])).tolist() == [5]


def test_scorer_sample_weight_support_is_detected():
    assert sklearn_internals.scorer_accepts_sample_weight(get_scorer("accuracy"))
    assert not sklearn_internals.scorer_accepts_sample_weight(make_scorer(lambda y, predicted: 0))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # scikit-learn deprecates `probability`
def test_private_attributes_of_a_fitted_svc():
    X, y = make_classification_data(class_count=3)
    model = sklearn.svm.SVC(gamma="auto", probability=True, random_state=0).fit(X, y)
    A, B = sklearn_internals.get_platt_parameters(model)
    assert A.shape == B.shape == (3,)
    assert (A < 0).all()
    assert sklearn_internals.get_resolved_gamma(model) == 1 / X.shape[1]
