import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from split_samples import make_grouped_table, make_random_walk
from table_samples import call_without_warnings

from widemargin import compare_table, fit_table
from widemargin.tables import comparison


@pytest.mark.parametrize(
    ("table", "baseline", "max_score"),
    [
        (make_grouped_table(), KNeighborsClassifier(1), 0.7),
        (make_random_walk(), KNeighborsRegressor(1), 0),
    ],
    ids=["groups", "time"],
)
def test_compare_uses_the_split_and_the_svm_of_fit(table, baseline, max_score, monkeypatch):
    monkeypatch.setattr(comparison, "standard_models", lambda *_: {"KNN": baseline})
    result = compare_table(table, "y", kernel="linear")
    summary = call_without_warnings(fit_table, table, "y", kernel="linear").summary
    assert result.split == summary["split"]
    assert summary["split"]["description"] in str(result)
    assert result["SVM"].mean == pytest.approx(summary["scores"]["score"])
    assert result["KNN"].mean < max_score
