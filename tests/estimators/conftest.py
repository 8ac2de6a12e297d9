"""scikit-learn's estimator checks run without skipping."""

import pytest

PROBABILITY_CHECK = "check_classifiers_multilabel_output_format_predict_proba"


@pytest.fixture(autouse=True)
def enable_array_api_check(request, monkeypatch):
    if "check_array_api" in request.node.name:
        monkeypatch.setenv("SCIPY_ARRAY_API", "1")


def pytest_collection_modifyitems(items):
    """That check applies only to the instances with `probability=True`."""
    items[:] = [
        item
        for item in items
        if PROBABILITY_CHECK not in item.name
        or hasattr(item.callspec.params["estimator"], "predict_proba")
    ]
