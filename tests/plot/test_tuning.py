import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_moons
from sklearn.model_selection import GridSearchCV, ParameterGrid
from sklearn.pipeline import make_pipeline

from widemargin import SVC, plot


def make_results(scores, **grid):
    return {"params": list(ParameterGrid(grid)), "mean_test_score": scores}


def test_cells_show_scores_and_star_marks_the_best(ax):
    grid = {"svc__C": [0.1, 10], "svc__gamma": [0.01, 1, 100]}
    search = GridSearchCV(make_pipeline(SVC()), grid, cv=2)
    search.fit(*make_moons(60, noise=0.2, random_state=0))
    assert plot.heat_map(search, ax=ax) is ax
    cells, _, star = ax.collections
    assert_allclose(cells.get_array(), search.cv_results_["mean_test_score"].reshape(2, 3))
    best = search.best_params_
    assert_allclose(10 ** star.get_offsets()[0], [best["svc__gamma"], best["svc__C"]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("gamma", "C")


def test_cell_shows_best_over_other_parameters_and_skips_failures(ax):
    scores = [1, 2, 3, np.nan, 8, 7, 6, 9]
    plot.heat_map(make_results(scores, C=[1, 2], epsilon=[0, 1], gamma=[1, 2]), ax=ax)
    assert_allclose(ax.collections[0].get_array(), [[3, 2], [8, 9]])


def test_one_varied_parameter_draws_a_curve(ax):
    plot.heat_map(make_results([0.7, 0.5, 0.9], C=[100, 1, 10], gamma=["scale"]), ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[0, 0.5], [1, 0.9], [2, 0.7]])
    assert ax.get_title() == "best 0.9 at C = 10"


def test_values_without_logarithm_are_evenly_spaced():
    ax = plot.heat_map(make_results([1] * 4, C=[np.inf, 1], gamma=["scale", 0.5]))
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0.5", "scale"]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["1", "inf"]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (SVC(), "fitted search"),
        (make_results([1], nu=[0.5]), "nu"),
        (make_results([np.nan], C=[1]), "finite"),
    ],
)
def test_search_without_drawable_scores_raises(search, message):
    with pytest.raises(ValueError, match=message):
        plot.heat_map(search)
