import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from widemargin import SVC, SVDD, SVR, plot
from widemargin.inspection import Hyperplane

X, LABELS = make_blobs(60, centers=[(-1, -1), (1, 1), (-2, 3)], cluster_std=0.9, random_state=0)
BINARY_LABELS = LABELS == 1


def get_collection(ax, label):
    return next((layer for layer in ax.collections if layer.get_label() == label), None)


def get_contours(ax):
    return [
        np.vstack(artist.allsegs[0]) for artist in ax.collections if isinstance(artist, ContourSet)
    ]


def test_contours_are_at_scores_zero_and_one(ax):
    model = SVC(gamma=0.3).fit(X, BINARY_LABELS)
    assert plot.boundary(model, X, BINARY_LABELS, ax=ax) is ax
    for line, level in zip(get_contours(ax), [0, -1, 1], strict=True):
        assert_allclose(model.decision_function(line), level, atol=1e-3)
    assert_array_equal(get_collection(ax, "support vector").get_offsets(), model.support_vectors_)
    assert_array_equal(get_collection(ax, "True").get_offsets(), X[BINARY_LABELS])


def test_slack_lines_end_on_the_margin(ax):
    plane = Hyperplane([0.3, 0.4], 0)
    points = np.array([[0.6, 0.8], [0.3, 0.4], [4, 4], [-4, -4]])
    plot.boundary(plane, points, [1, -1, 1, -1], ax=ax)
    expected = [[[0.3, 0.4], [-1.2, -1.6]], [[0.6, 0.8], [1.2, 1.6]]]
    assert_allclose(get_collection(ax, "slack").get_segments(), expected, atol=0.03)


@pytest.mark.parametrize(
    "model", [SVC(), SVC(kernel="linear", multi_class="ovr"), GaussianNB(), SVDD(nu=0.2)], ids=repr
)
def test_region_colors_match_predictions(model, ax):
    model.fit(X, LABELS)
    plot.boundary(model, X, resolution=40, ax=ax)
    (image,) = ax.images
    left, right, bottom, top = image.get_extent()
    grid = np.meshgrid(np.linspace(left, right, 40), np.linspace(bottom, top, 40))
    predictions = model.predict(np.reshape(grid, (2, -1)).T)
    colours = [tuple(colour) for colour in image.get_array().reshape(-1, 4)]
    assert (
        len(set(zip(predictions, colours, strict=True)))
        == len(set(colours))
        == len(set(predictions))
        > 1
    )


def test_class_margin_is_where_lowest_pair_score_is_one(ax):
    model = SVC(gamma=0.2, decision_function_shape="ovo").fit(X, LABELS)
    first = get_contours(plot.boundary(model, X, LABELS, ax=ax))[3]
    assert_allclose(model.decision_function(first)[:, :2].min(axis=1), 1, atol=0.01)


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frames_pipelines_and_special_characters(library):
    frame = library.DataFrame({"cost in $ or $^": 1000 * X[:, 0], "age": X[:, 1]})
    y = np.where(BINARY_LABELS, "$^$", "_other")
    scaler = make_column_transformer((StandardScaler(), ["age", "cost in $ or $^"]))
    model = make_pipeline(scaler, SVC()).fit(frame, y)
    ax = plot.boundary(model, frame, y, resolution=30)
    ax.figure.canvas.draw()
    assert ax.get_ylabel() == "age"
    assert [text.get_text() for text in ax.get_legend().texts][:2] == [r"\$^\$", "_other"]
    assert_array_equal(
        get_collection(ax, "support vector").get_offsets(), frame.to_numpy()[model[-1].support_]
    )


def test_support_vectors_are_ringed_only_on_training_rows(ax):
    plot.boundary(SVC().fit(X, BINARY_LABELS), X[::-1], BINARY_LABELS[::-1], resolution=30, ax=ax)
    assert get_collection(ax, "support vector") is None


def test_gallery_has_a_panel_for_each_model():
    models = {"svm": SVC(kernel="linear"), "bayes": GaussianNB()}
    panels = Figure().subplots(2)
    assert plot.gallery(X, BINARY_LABELS, models, resolution=30, ax=panels) is panels
    assert [(ax.get_title(), len(get_contours(ax))) for ax in panels] == [("svm", 1), ("bayes", 1)]
    assert not hasattr(models["svm"], "classes_")


def test_invalid_input_raises(ax):
    wide = np.c_[X, X]
    with pytest.raises(ValueError, match="X has 4"):
        plot.boundary(SVC().fit(wide, BINARY_LABELS), wide, BINARY_LABELS)
    with pytest.raises(ValueError, match="2 is not among the classes"):
        plot.boundary(SVC().fit(X, BINARY_LABELS), X, LABELS)
    with pytest.raises(TypeError, match="tube"):
        plot.boundary(SVR().fit(X, LABELS), X)
    with pytest.raises(ValueError, match="an Axes in ax for each"):
        plot.gallery(X, BINARY_LABELS, {"one": SVC(), "two": SVC()}, ax=ax)
