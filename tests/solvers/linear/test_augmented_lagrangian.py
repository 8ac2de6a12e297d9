import pytest

from widemargin.solvers.linear.augmented_lagrangian import search_line


@pytest.mark.parametrize("kink", [1e-25, 1e-10, 0.3, 1e8])
def test_line_search_finds_a_minimum_at_any_scale(kink):
    """The slope is -1 up to the step `kink`, and then increases to just above zero."""

    def compute_slope_change(step):
        excess = step / kink - 1
        return min(max(excess, 0), 1.001), (0 < excess < 1.001) / kink

    assert 1.9 * kink <= search_line(compute_slope_change, 1.0, 0.0) <= 2.000001 * kink


@pytest.mark.parametrize(("end_slope", "accepts_full_step"), [(0.01, True), (0.5, False)])
def test_slight_overshoot_is_accepted_only_if_allowed(end_slope, accepts_full_step):
    def compute_slope_change(step):
        return step * (1 + end_slope), 1 + end_slope

    assert (
        search_line(compute_slope_change, 1.0, 0.0, accept_positive_slope=True) == 1
    ) == accepts_full_step
    assert search_line(compute_slope_change, 1.0, 0.0) <= 1 / (1 + end_slope)
