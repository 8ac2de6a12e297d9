"""Detection of sentinels: numbers such as -999 that stand for a missing measurement."""

import re
from typing import Any

import numpy as np

from widemargin.runtime.arrays import Vector
from widemargin.tables.cells.batch import Cells
from widemargin.tables.errors import quote

# Runs of nines, negative round numbers, and the limits of 16-bit and 32-bit integers.
_SENTINEL = re.compile(
    r"-?99+(\.9+)?|-(1|9|9\.9+|999\.25|[1-9]00+)|-?(3276[78]|214748364[78])|65535|4294967295"
)
MIN_OTHER_VALUES = 5  # distinct; fewer have no range to speak of
MIN_SINGLE_DISTANCE = 3  # in ranges of the other values, for a sentinel that occurs once
MIN_SPACINGS = 10  # between a negative sentinel and a nonnegative column's lowest values
MAX_CODE_OFFSET = 2  # surveys give the reasons for no answer as 997, 998 and 999


def find_sentinels(values: Vector) -> list[float]:
    """Return the extremes of `values` that are conventional sentinels and isolated, sorted."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) <= 2:
        return []
    masks = [
        _select_adjacent_codes(distinct, distinct[index])
        for index in (0, -1)
        if _SENTINEL.fullmatch(f"{distinct[index]:.12g}") and (distinct[index] < 0) == (index == 0)
    ]
    others = distinct[~np.any(masks, axis=0)] if masks else distinct
    sentinels = []
    for mask in masks:
        codes = distinct[mask].tolist()
        # The code nearest to the measurements decides.
        if _is_isolated(min(codes, key=abs), counts[mask].sum(), others):
            sentinels += codes
    if not sentinels:
        return []
    # One sentinel can hide another, as -999 hides -99.
    return sorted(sentinels + find_sentinels(values[~np.isin(values, sentinels)]))


def _select_adjacent_codes(distinct: Vector, sentinel: float) -> Any:
    """Return a mask of `sentinel` and, if its magnitude is at least 99, the adjacent integers."""
    max_offset = MAX_CODE_OFFSET if abs(sentinel) >= 99 else 0
    return np.isin(np.abs(distinct - sentinel), range(max_offset + 1))


def _is_isolated(value: float, count: int, others: Vector) -> bool:
    """`others` are the column's other distinct values, sorted."""
    if len(others) < (2 if value <= -99 else MIN_OTHER_VALUES):
        return False
    distance = max(others[0] - value, value - others[-1])
    value_range = others[-1] - others[0]
    if count == 1:
        return abs(value) >= 999 and distance > MIN_SINGLE_DISTANCE * value_range
    if value > 0:  # Among prices such as 199 and 299, so is 999 a price.
        return distance > value_range and np.mean(np.floor(others) % 10 == 9) < 0.5
    spacing = np.median(np.diff(others[: MIN_SPACINGS + 1]))
    # A round number such as -100 could continue the sequence 0, 100, 200.
    is_irregular = (value <= -99 and value % 100 != 0) or distance > MIN_SPACINGS * spacing
    return (others[0] >= 0 and is_irregular) or distance > value_range


def detect_sentinels(
    cells: Cells, values: Vector, override: str, is_overridden: bool
) -> list[float]:
    """Return the sentinels to read as missing, and record a warning that names each.

    `override` is the option that keeps them as measurements, and `is_overridden` says whether
    the user gave it.
    """
    sentinels = [] if cells.source_info.is_libsvm else find_sentinels(values)
    for sentinel in sentinels:
        text = f"{sentinel:.12g}"
        if is_overridden:
            action = f"pass --missing {quote(f'{cells.name}={text}')} if it is one"
        else:
            action = f"it was read as missing, and {override} keeps it"
        cells.source_info.record_rows(
            f"{text} in column {quote(cells.name)} looks like a code for a missing value; {action}",
            cells.select_row_numbers(values == sentinel),
        )
    return [] if is_overridden else sentinels
