import numpy as np
import pytest
from numpy.testing import assert_allclose

from widemargin import SVR, plot
from widemargin.inspection import bias_variance


def get_curves(ax):
    return {line.get_label(): line.get_data() for line in ax.lines}


def test_losses_match_closed_form():
    drawn = get_curves(plot.losses()) | get_curves(plot.losses("regression", epsilon=0.25))
    at_minus_one = {name: np.interp(-1, *curve) for name, curve in drawn.items()}
    expected = {"zero_one": 1, "hinge": 2, "squared_hinge": 4, "logistic": np.log(1 + np.e)}
    expected |= {"squared": 1, "absolute": 1, "epsilon_insensitive": 0.75}
    assert at_minus_one == pytest.approx(expected)
    with pytest.raises(ValueError, match="task must be"):
        plot.losses("ranking")


def test_risk_terms_are_sorted_and_sum_to_the_risk(ax):
    X = np.linspace(0, 6, 200)[:, None]
    y = np.sin(X[:, 0]) + np.arange(200) % 2
    options = {"truth": np.sin(X) + 0.5, "fits": 4}
    drawn = get_curves(plot.bias_variance(SVR(), X, y, "gamma", [100, 0.01, 1], ax=ax, **options))
    assert_allclose(drawn["risk"][0], [-2, 0, 2])
    assert_allclose(drawn["risk"][1], drawn["variance"][1] + drawn["bias²"][1] + 0.25)
    assert drawn["variance"][1][2] == bias_variance(SVR(gamma=100), X, y, **options).variance
