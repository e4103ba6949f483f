"""The frame in which the binder arrives: from then on spots appear far more readily, anywhere.

Only each AOI's first new spot counts, so that one which flickers counts no more than another.
"""

import numpy as np
from scipy.special import xlogy

SURE = 0.9  # a spot this likely counts
RISE = 4.0  # least factor by which the hazard of a first spot goes up
NATS = 12.0  # by which a rise must beat a steady hazard, at the best of all frames and spans


def find_start(bound: np.ndarray, spots: np.ndarray | None) -> int:
    """The position of that frame, or 0 if the binder was there from the first.

    bound  (target, frame) chance of a specific spot; NaN where unusable
    spots  (aoi, frame, spot) chance of each spot, specific or not. These are more, so they
           place the start more closely.
    """
    binding = _first_spots(bound[..., None])
    for signal in [binding] if spots is None else [_first_spots(spots), binding]:
        if (start := _rise(*signal)) and _targets_waited(bound, binding[0], start):
            return start
    return 0


def _first_spots(chance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """First new spots, and AOIs that waited for one, summed over the frames before each."""
    count = np.where(np.isnan(chance[..., 0]), np.nan, (chance > SURE).sum(-1))
    change = np.diff(count, prepend=np.nan)
    new = change > 0
    waiting = (new.cumsum(axis=1) == new) & (count - change < chance.shape[-1])
    return np.append(0, (new & waiting).sum(0).cumsum()), np.append(0, waiting.sum(0).cumsum())


def _rise(events: np.ndarray, waited: np.ndarray) -> int:
    """A Poisson change point. Short spans after it are tried too, since some AOIs never bind."""
    frames = len(events) - 1
    spans = 2 ** np.arange(2, frames.bit_length() + 2)
    ends = np.minimum(np.arange(frames) + spans[:, None], frames)
    n, t = events[:-1], waited[:-1]
    n_after, t_after = events[ends] - n, waited[ends] - t

    def fit(count: np.ndarray, time: np.ndarray) -> np.ndarray:
        return xlogy(count, count / time.clip(1))

    gain = fit(n, t) + fit(n_after, t_after) - fit(n + n_after, t + t_after)
    best = (gain * (n_after * t > RISE * n * t_after)).max(axis=0)
    return int(best.argmax()) if best.max() > NATS else 0


def _targets_waited(bound: np.ndarray, events: np.ndarray, start: int) -> bool:
    """Not just more nonspecific spots, around targets that were bound or binding all along."""
    before, after = (
        (part > SURE).sum() / max(np.isfinite(part).sum(), 1)
        for part in np.split(bound, [start], 1)
    )
    span = min(start, bound.shape[1] - start)
    rate_before, rate_after = events[start] / start, (events[start + span] - events[start]) / span
    return bool(before <= after * 2 / 3 and rate_before <= rate_after / 3)
