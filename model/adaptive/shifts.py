"""Search each record for its target's true place, where the rounds' local steps have missed it.

Until a shift is known, a long dwell off the listed place is better explained as a lingering spot.
But binders land in one place again and again, and nonspecific spots anywhere. So the fitted spots
are joined into landings, and each landing is tried as the target's place.
"""

from typing import NamedTuple

import numpy as np

from spotfuse.kernels import ImageGuide
from spotfuse.kernels.guide import reach
from spotfuse.model.adaptive.exchange import Array
from spotfuse.model.adaptive.learning import Learned

FURTHEST = 4.0  # sd, of a landing from the listed place, and of a spot from the last frame's
LOYALTY = 1.5  # times the present place's score: the rounds found it, with better evidence
TRIED = 16  # landings of a record: the most precise
MARGIN = 0.5  # nats by which a new place must be better
STEADINESS = 0.05  # widths; no landing's place is surer than this


class Landings(NamedTuple):
    record: Array
    place: Array  # (2, landing), less the listed one
    variance: Array


def _landings(q: ImageGuide, usable: Array, side: int, learned: Learned) -> Landings:
    """From the guide of some AOIs. A record's number counts its AOIs' channels."""
    x, y, size, logit = (
        each.cpu().numpy() for each in (q.x_mean, q.y_mean, q.position_size, q.presence_logit)
    )
    away = (x - learned.mean_shift[0, :, None]) ** 2 + (y - learned.mean_shift[1, :, None]) ** 2
    variance = reach(side) ** 2 / size + learned.jitter[:, None] ** 2
    near = (logit > 0) & (away < FURTHEST**2 * (variance + learned.shift_sd[:, None] ** 2))
    nearest = np.where(near, away, np.inf).argmin(-1)[..., None]
    x, y, variance, near = (  # (record, frame), flat
        np.take_along_axis(each, nearest, -1)[..., 0].swapaxes(1, 2).ravel()
        for each in (x, y, variance, near & usable[..., None])
    )
    frames, seen = usable.shape[1], np.flatnonzero(near)
    x, y, variance = x[seen], y[seen], variance[seen]
    moved = np.diff(x) ** 2 + np.diff(y) ** 2 > FURTHEST**2 * (variance[1:] + variance[:-1])
    new = np.r_[True, moved | (np.diff(seen) > 2) | (np.diff(seen // frames) > 0)][: len(seen)]
    precision, *sums = (np.bincount(new.cumsum() - 1, each / variance) for each in (1, x, y))
    record = seen[new] // frames
    floor = (STEADINESS * learned.width[record % usable.shape[2]]) ** 2
    return Landings(record, np.array(sums) / precision, 1 / precision + floor)


def search(q: ImageGuide, usable: Array, side: int, learned: Learned, aois: slice) -> Array:
    """(3, aoi, channel): the best shift in x and y, and its variance, for these of the AOIs."""
    best = np.concatenate([learned.shift[:, aois], learned.shift_variance[None, aois]])
    now, (record, place, variance) = best.reshape(3, -1), _landings(q, usable, side, learned)
    channel = record % usable.shape[2]
    mean, spread = learned.mean_shift[:, channel], learned.shift_sd[channel] ** 2
    # Binders that land in a frame, over nonspecific spots that land on a pixel in a frame.
    odds = (learned.on[1] * learned.p_binding / (learned.density[1] * (1 - learned.stay)))[channel]

    def score(shift: Array, doubt: Array) -> Array:
        """Each record's log odds of a target there, against none that ever binds."""
        total = variance + doubt[record]
        near = np.exp(-((place - shift[:, record]) ** 2).sum(0) / (2 * total)) / (2 * np.pi * total)
        prior = (
            np.log(doubt[record] / spread) - ((shift[:, record] - mean) ** 2).sum(0) / spread / 2
        )
        terms = np.log1p(odds * near) + prior / np.bincount(record)[record]
        return np.bincount(record, terms, now.shape[1])

    order = np.lexsort([variance, record])
    rank = np.arange(len(record)) - np.searchsorted(record, record)
    trust = spread / (spread + variance)
    tried = np.vstack([mean + trust * (place - mean), trust * variance])
    found, lead = now.copy(), np.full(now.shape[1], MARGIN)
    for turn in range(min(TRIED, rank.max(initial=-1) + 1)):
        trial, picked = now.copy(), order[rank == turn]
        trial[:, record[picked]] = tried[:, picked]
        ahead = score(trial[:2], trial[2]) - LOYALTY * score(now[:2], trial[2]).clip(0)
        found[:, ahead > lead], lead = trial[:, ahead > lead], np.maximum(ahead, lead)
    return found.reshape(best.shape)
