"""The theory of the tutorial, against closed-form values, and its common misconceptions.

The theory of kernels is tested in tests/kernels.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs, make_circles
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

from widemargin import SVC, SVDD, SVR, NotSeparableError
from widemargin.inspection import (
    Hyperplane,
    bias_variance,
    certify,
    compare,
    distance,
    empirical_risk,
    explain,
    margin,
    margin_width,
)

# The hulls are nearest between (0, 0) and (2, 2), the middle of the next two rows.
X = np.array([[0.0, 0], [3, 1], [1, 3], [-2, -1], [4, 4]])
Y = np.array([-1, 1, 1, -1, 1])
ROOT2 = np.sqrt(2)


def fit_linear_svc(C, X=X, y=Y, **options):
    return SVC(kernel="linear", C=C, tol=1e-10, **options).fit(X, y)


def assert_close(actual, expected):
    assert_allclose(actual, expected, atol=1e-7)


class TestGeometry:
    def test_the_plane_3x_2y_z_1(self):
        plane = Hyperplane([3, 2, 1], -1)
        root = np.sqrt(14)
        assert_close(plane.score([[0, 0, 1], [1, 1, -4]]), 0)
        assert_close(plane.unit_normal, np.array([3, 2, 1]) / root)
        assert_close(plane.component([1, 1, 1]), 6 / root)
        assert_close(plane.project([2, 4, 1]), [-1, 2, 0])
        points = [[2, 4, 1], [0, 0, 0]]
        assert_close(plane.signed_distance(points), [root, -1 / root])
        assert_close(plane.distance(points), [root, 1 / root])
        assert_close(plane.signed_distance(points, [-1, -1]), [-root, 1 / root])

    def test_the_margin_of_any_line_ignores_a_positive_scale(self):
        line = Hyperplane([2, 0], -1)
        assert_close([line.scaled(factor).margin(X, Y) for factor in (0.5, 1, 2)], 0.5)
        assert_close(line.scaled(7).canonical(X, Y).w, [2, 0])

    def test_a_negative_scale_swaps_the_sides(self):
        assert_close(Hyperplane([-2, 0], 1).margin(X, Y), -3.5)
        with pytest.raises(ValueError, match="positive"):
            Hyperplane([2, 0], -1).scaled(-1)

    def test_the_nearest_rows_have_a_score_of_one_and_not_a_distance_of_one(self):
        line = Hyperplane([3, 3], -6).canonical(X, Y)
        assert_close(
            [line.functional_margin(X, Y), line.margin(X, Y), 1 / line.norm], [1, ROOT2, ROOT2]
        )

    def test_no_move_shorter_than_the_margin_changes_a_label(self):
        model = fit_linear_svc(np.inf)
        angles = np.linspace(0, 2 * np.pi, 361)
        moves = margin(model) * np.c_[np.cos(angles), np.sin(angles)]
        for factor, safe in [(0.99, True), (1.01, False)]:
            moved = (X[:, None] + factor * moves).reshape(-1, 2)
            assert (model.predict(moved) == Y.repeat(361)).all() == safe


class TestHardMargin:
    def test_the_primal_and_the_dual_meet(self):
        model = fit_linear_svc(np.inf)
        certificate = certify(model, X, Y)
        assert_close([*model.coef_[0], *model.intercept_], [0.5, 0.5, -1])
        assert_close([margin(model), margin_width(model)], [ROOT2, 2 * ROOT2])
        assert_close(certificate.alpha, [0.25, 0.125, 0.125, 0, 0])
        assert_close((certificate.alpha * Y) @ X, model.coef_[0])
        assert_close(
            [certificate.primal, certificate.dual, certificate.kkt_violation], [0.25, 0.25, 0]
        )

    def test_the_lagrangian_is_not_stationary_in_alpha(self):
        model = fit_linear_svc(np.inf)
        slopes = 1 - Y * distance(model, X) / margin(model)
        assert_close(slopes, [0, 0, 0, -1.5, -2])
        assert_close(certify(model, X, Y).alpha * slopes, 0)

    def test_a_row_on_the_margin_can_have_no_multiplier(self):
        rows, y = [[1, 0], [-1, 0], [1, 1]], [1, -1, 1]
        certificate = certify(fit_linear_svc(np.inf, rows, y), rows, y)
        assert_close(certificate.alpha, [0.5, 0.5, 0])
        assert certificate.counts["on the margin"] == 3

    def test_it_does_not_exist_where_the_hulls_meet(self):
        with pytest.raises(NotSeparableError) as caught:
            fit_linear_svc(np.inf, [[0], [1], [4]], [1, -1, 1])
        assert_close(caught.value.weights[np.argsort(caught.value.rows)], [0.75, 1, 0.25])


class TestSupportVectors:
    def test_a_score_is_a_sum_of_their_inner_products(self):
        explanation = explain(fit_linear_svc(np.inf), [[2, 4]])
        assert_array_equal(explanation.support, [0, 1, 2])
        assert_close(
            [*explanation.contributions[0], *explanation.intercept, *explanation.score],
            [0, 10 / 8, 14 / 8, -1, 2],
        )

    def test_removing_the_other_rows_changes_nothing_unless_it_changes_gamma(self):
        rows, y = make_blobs(60, centers=2, cluster_std=1.5, random_state=0)
        for gamma, same in [(0.1, True), ("scale", False)]:
            full_model = SVC(gamma=gamma, tol=1e-10).fit(rows, y)
            subset_model = SVC(gamma=gamma, tol=1e-10).fit(
                rows[full_model.support_], y[full_model.support_]
            )
            assert len(full_model.support_) < 45
            assert (
                np.allclose(distance(full_model, rows), distance(subset_model, rows), atol=1e-6)
                == same
            )

    def test_the_smallest_ball_has_sparse_multipliers(self):
        rows = [[-3, 0], [3, 0], [0, 9], [0, 2], [1, 5]]
        ball = SVDD(kernel="linear", nu=0.1, tol=1e-10).fit(rows)
        certificate = certify(ball, rows)
        assert_close([ball.radius_, certificate.primal, certificate.dual], [5, 25, 25])
        assert_close(certificate.alpha, [5 / 18, 5 / 18, 4 / 9, 0, 0])


class TestSoftMargin:
    # With C = 1, w = 1/2 and b = 0: the rows at -2 and 2 balance the two that are at the bound.
    rows, y = np.array([[-2.0], [2], [1], [1.2], [5]]), np.array([-1, 1, 1, -1, 1])

    def test_slack_and_the_four_kinds_of_row(self):
        certificate = certify(fit_linear_svc(1, self.rows, self.y), self.rows, self.y)
        assert_close(certificate.slack, [0, 0, 0.5, 1.6, 0])
        assert_close(certificate.alpha, [0.175, 0.175, 1, 1, 0])
        assert list(certificate.kind) == ["on the margin"] * 2 + [
            "inside",
            "misclassified",
            "outside",
        ]
        assert_close([certificate.primal, certificate.dual], 2.225)

    def test_only_rows_strictly_inside_the_box_give_the_intercept(self):
        model = fit_linear_svc(1, self.rows, self.y)
        implied_intercepts = self.y - self.rows @ model.coef_[0]
        assert_close([*model.intercept_, *implied_intercepts[:4]], [0, 0, 0, 0.5, -1.6])

    @pytest.mark.parametrize(("count", "interval"), [(3, (0.3, 0.8)), (2, (-0.8, 0.8))])
    def test_without_such_a_row_the_intercept_is_an_interval(self, count, interval):
        rows, y = [[-1], [1], [3.5]][:count], [-1, 1, 1][:count]
        model = fit_linear_svc(0.1, rows, y)
        assert_close([*model.coef_[0], *model.intercept_], [0.2, np.mean(interval)])
        assert_close(certify(model, rows, y).problems[0].intercept_range, interval)
        for b, optimal in [(interval[0], True), (interval[1], True), (interval[1] + 0.1, False)]:
            model.intercept_ = np.array([b])
            assert (certify(model, rows, y).gap < 1e-9) == optimal

    @pytest.mark.parametrize("penalty", [0.5, 4, 20])
    def test_C_is_one_over_lambda_for_the_summed_hinge_loss(self, penalty):
        """lambda w^2 / 2 + 2 max(0, 1 - w) is least at w = min(1, 2 / lambda)."""
        model = fit_linear_svc(1 / penalty, [[-1], [1]], [0, 1])
        w = min(1, 2 / penalty)
        assert_close(
            [margin(model), empirical_risk(model, [[-1], [1]], [0, 1], "hinge")], [1 / w, 1 - w]
        )


class TestExtensions:
    def test_one_vs_one_bisects_each_pair(self):
        assert_close(
            margin_width(fit_linear_svc(np.inf, [[0, 0], [3, 0], [0, 4]], [0, 1, 2])), [3, 4, 5]
        )

    def test_one_vs_rest_measures_to_the_hull_of_the_rest(self):
        model = fit_linear_svc(np.inf, [[0, 0], [3, 0], [0, 4]], [0, 1, 2], multi_class="ovr")
        assert_close(margin_width(model), [2.4, 3, 4])

    def test_regression_takes_the_flattest_line_within_the_tube(self):
        rows, y = [[0], [1], [2]], [0, 2, 4]
        model = SVR(kernel="linear", epsilon=0.5, C=100, tol=1e-10).fit(rows, y)
        certificate = certify(model, rows, y)
        assert_close(
            [*model.predict(rows), certificate.primal, certificate.dual],
            [0.5, 2, 3.5, 1.125, 1.125],
        )
        assert list(certificate.kind) == ["on the tube", "inside the tube", "on the tube"]


class TestLearningTheory:
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (6000, 1))
    y = 3 * x[:, 0] + rng.choice([-1, 1], 6000)

    def test_memorising_has_no_empirical_risk_and_twice_the_noise_as_its_risk(self):
        model = KNeighborsRegressor(1).fit(self.x[:2000], self.y[:2000])
        assert empirical_risk(model, self.x[:2000], self.y[:2000]) == 0
        assert empirical_risk(model, self.x[2000:], self.y[2000:]) == pytest.approx(2, abs=0.1)

    def test_noise_is_measured_from_the_mean_of_y_given_x(self):
        """About the mean of all y it would be 4, and a constant would seem to have no bias."""
        zero = DummyRegressor(strategy="constant", constant=0)
        parts = bias_variance(zero, self.x, self.y, truth=3 * self.x, fits=10)
        assert (parts.variance, parts.bias_squared, parts.noise) == pytest.approx(
            (0, 3, 1), abs=0.1
        )
        assert parts.risk == pytest.approx(
            empirical_risk(zero.fit(self.x, self.y), self.x, self.y), abs=0.15
        )

    def test_the_decomposition_fails_for_absolute_loss(self):
        """For a constant 0 against y = 1 +- 2, bias and noise would sum to 3."""
        rows, y = [[0], [0]], [3, -1]
        zero = DummyRegressor(strategy="constant", constant=0).fit(rows, y)
        assert empirical_risk(zero, rows, y, "squared") == 1**2 + 2**2
        assert empirical_risk(zero, rows, y, "absolute") == 2


def test_only_the_linear_svm_underfits_like_logistic_regression():
    models = {"linear": SVC(kernel="linear"), "logistic": LogisticRegression(), "kernel": SVC()}
    comparison = compare(*make_circles(100, noise=0.05, factor=0.4, random_state=0), models=models)
    assert max(comparison["linear"].mean, comparison["logistic"].mean) < 0.75
    assert comparison["kernel"].mean == 1
