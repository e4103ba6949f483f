"""The few AOIs that would pass for a kinetic component of the whole population."""

import math

import numpy as np
from scipy.special import gammainc

CHANCE = 1e-3  # of so many events, at twice the rate of the busiest usual AOI
LONGER = 5  # times the longest dwell of any usual AOI


def few(count: int) -> int:
    """How many AOIs, of so many that bind, are too few to be a population."""
    return min(count // 10, math.isqrt(count))


def events_and_longest(bound: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each record's number of bound runs, and the frames in its longest, from (aoi, frame) bool."""
    total = bound.cumsum(axis=1)
    so_far = total - np.maximum.accumulate(total * ~bound, axis=1)
    return (so_far == 1).sum(axis=1), so_far.max(axis=1)


def find_outliers(bound: np.ndarray, is_control: np.ndarray) -> dict[str, np.ndarray]:
    """(aoi,) flags by reason. The usual targets are all but the `few` most extreme.

    Controls meet the same limits, or their sticky places would be taken from the targets twice.
    """
    events, longest = events_and_longest(bound)
    binds = (events > 0) & ~is_control
    if not (spare := few(int(binds.sum()))):
        return {}
    busiest, slowest = (np.sort(each[binds])[-1 - spare] for each in (events, longest))
    return {
        "switching far more often than the rest": gammainc(events.clip(1), 2 * busiest) < CHANCE,
        "staying bound far longer than the rest": longest > LONGER * (slowest + 1),
    }
