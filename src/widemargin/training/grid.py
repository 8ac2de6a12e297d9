"""Grid search: exhaustive over given values, and hill climbing over powers of two otherwise."""

from collections.abc import Callable, Sequence
from itertools import product
from math import inf, isnan
from typing import Any, NamedTuple

type GridPoint = tuple[Any, ...]  # a value for each axis
type Coordinates = tuple[int, ...]  # for each axis, an index into its values or an exponent

MIN_RELATIVE_IMPROVEMENT = 2e-4  # of the mean score; hill climbing stops below it


class Axis(NamedTuple):
    """A parameter's given `values` or, if that is None, the values `unit * 2 ** exponent`."""

    name: str
    values: Sequence[Any] | None
    unit: float = 1.0
    initial_exponents: Sequence[int] = (0,)
    exponent_range: tuple[int, int] = (0, 0)
    is_coupled: bool = True  # whether its best value depends strongly on the other axes

    def get_initial_coordinates(self) -> Sequence[int]:
        return self.initial_exponents if self.values is None else range(len(self.values))

    def get_neighbors(self, coordinate: int, step: int) -> Sequence[int]:
        if self.values is not None:
            return range(len(self.values))
        low, high = self.exponent_range
        return [k for k in {coordinate - step, coordinate, coordinate + step} if low <= k <= high]

    def get_value(self, coordinate: int) -> Any:
        return self.unit * 2.0**coordinate if self.values is None else self.values[coordinate]


def search_grid(
    axes: Sequence[Axis], score_points: Callable[[list[GridPoint]], list[float]]
) -> list[GridPoint]:
    """Return the evaluated points in grid order. Each call of `score_points` gets a batch."""
    scores: dict[Coordinates, float] = {}

    def get_point(coordinates: Coordinates) -> GridPoint:
        return tuple(map(Axis.get_value, axes, coordinates))

    def evaluate_product(ranges: list[Sequence[int]]) -> Coordinates:
        """Score the Cartesian product of `ranges`, and return the best coordinates so far."""
        if pending := [
            coordinates for coordinates in product(*ranges) if coordinates not in scores
        ]:
            means = score_points(list(map(get_point, pending)))
            scores.update(zip(pending, (-inf if isnan(x) else x for x in means), strict=True))
        return max(sorted(scores), key=scores.__getitem__)

    def evaluate_neighbors(best: Coordinates, step: int) -> Coordinates:
        """Vary the coupled axes jointly, and then the others."""
        for is_coupled in (True, False):
            steps = [step if axis.is_coupled == is_coupled else 0 for axis in axes]
            best = evaluate_product(list(map(Axis.get_neighbors, axes, best, steps)))
        return best

    best = evaluate_product([axis.get_initial_coordinates() for axis in axes])
    while True:  # terminates, because the grid is finite and the best score increases
        previous_score = scores[best]
        best = evaluate_neighbors(best, step=2)
        if not scores[best] - previous_score > MIN_RELATIVE_IMPROVEMENT * abs(previous_score):
            break
    evaluate_neighbors(best, step=1)
    return list(map(get_point, sorted(scores)))
