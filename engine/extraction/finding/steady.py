"""A steady drift, which few molecules are enough to show, and how well any path gathers them.

With few molecules a run of frames can vote for a chance likeness, which all later runs then follow.
A straight line has no such freedom.
"""

import numpy as np
from scipy.spatial import KDTree

from spotfuse.extraction.finding.events import group_means, link
from spotfuse.extraction.finding.spots import Sightings, resampled

FURTHEST = 16.0  # pixels between two sightings of one place
_PARTS, _MOST_PIECES, _TRIED = 20, 600, 150
_LINE_SDS, _FREE_SDS = 1.0, 2.5  # more than a line, and a free path, gain by fitting chance
_WANDER = 8.0  # pixels travelled, for one sd more
_SCATTER = 0.25  # pixels, of two sightings of one place, beyond their errors


class Pairs:
    """Of pieces of events, which lie near enough to have been at one place."""

    def __init__(self, seen: Sightings) -> None:
        self.steps = len(seen.times)
        part = seen.step * _PARTS // self.steps
        piece = np.unique(link(seen, seen.xy) * _PARTS + part, return_inverse=True)[1]
        weights = seen.error**-2
        means = group_means(piece, np.c_[seen.xy, seen.step], weights)
        variance = 1 / np.bincount(piece, weights)
        kept = np.argsort(-np.bincount(piece), kind="stable")[:_MOST_PIECES]  # noise is brief
        xy, self.step, variance = means[kept, :2], means[kept, 2], variance[kept]
        self.a, self.b = KDTree(xy).query_pairs(FURTHEST, output_type="ndarray").T
        self.apart = xy[self.b] - xy[self.a]
        self.lag = (self.step[self.b] - self.step[self.a]) / (self.steps - 1)  # of the movie
        self.variance = variance[self.a] + variance[self.b] + _SCATTER**2

    def _together(self, moved: np.ndarray) -> np.ndarray:
        return np.exp(-np.square(self.apart - moved).sum(-1) / (4 * self.variance))

    def gathered(self, path: np.ndarray) -> float:
        """About the number of pairs that this path (step, 2) brings together."""
        at = resampled(path, np.arange(self.steps), self.step)
        return float(self._together(at[self.b] - at[self.a]).sum())

    def favour(self, path: np.ndarray, rival: np.ndarray, sds: float = _LINE_SDS) -> bool:
        """Whether the first gathers more, by so many times the count's chance variation.

        It needs more the further it wanders, since chance then had more to choose from.
        """
        sds += np.hypot(*np.diff(path - rival, axis=0).T).sum() / _WANDER
        return self.gathered(path) > (count := self.gathered(rival)) + sds * np.sqrt(count + 10)

    def simplest(self, voted: np.ndarray) -> np.ndarray:
        """No drift, a steady one or this one: the first that no later one clearly beats."""
        line = self.line()
        if self.favour(voted, line, _FREE_SDS):
            return voted
        return line * self.favour(line, 0 * line)

    def line(self) -> np.ndarray:
        """The straight path (step, 2) that gathers the most. Distant pairs each propose one."""
        distant = np.flatnonzero(abs(self.lag) > 0.2)
        ends = np.r_[np.zeros((1, 2)), self.apart[distant] / self.lag[distant, None]]
        support = KDTree(ends).query_ball_point(ends, 1.0, return_length=True)
        ends, lag = ends[np.argsort(-support, kind="stable")[:_TRIED]], self.lag[:, None]
        end = ends[self._together(ends[:, None] * lag).sum(1).argmax()]
        for _ in range(3):
            weights = self._together(end * lag) * self.lag / self.variance
            end = weights @ self.apart / max(weights @ self.lag, 1e-30)
        return np.linspace(0 * end, end, self.steps)
