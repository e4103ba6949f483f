"""The stage's drift, from sightings of targets, fiducials or binders alike.

First, runs of frames vote for their shift against the places seen before. A molecule that moves
smears its votes, while those that are stuck pile theirs up. Where molecules are few, the votes
must beat a steady drift, and that must beat none. Then least squares gives every frame's shift and
every stuck molecule's place together, under a random walk whose size is learned.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.ndimage import gaussian_filter, maximum_filter
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial import KDTree

from spotfuse.extraction.finding.events import find_sites, group_means, link
from spotfuse.extraction.finding.spots import Sightings, resampled
from spotfuse.extraction.finding.steady import Pairs

RUN = 8  # frames that vote together
JUMP, CREEP = 16, 2.0  # pixels from one run to the next: the most, and the most without good proof
SURE = 12.0  # errors: a drift this large needs no other proof
CELL = 0.5  # pixels
FEW = 40  # sightings in a step, below which the votes are checked
_REMEMBERED = 2000  # cells
_WOBBLE = 0.07  # pixels by which even the brightest stuck molecule is taken to wander
_WALKS = 10.0 ** np.arange(-7, 1, 0.5)  # variances of one step, in pixels squared


class Track(NamedTuple):
    path: np.ndarray  # (frame, 2): the displacement since the first frame
    error: float  # the sd of its last quarter against its first; infinite if nothing was seen

    @property
    def moves(self) -> bool:
        return bool(np.ptp(self.path, axis=0).max() > 4 * self.error)

    def distance(self, other: np.ndarray) -> float:
        """The rms difference from another path, whatever their origins."""
        return float(np.sqrt((self.path - other).var(0).sum()))

    def travelled(self) -> "Track":
        """With the distance from the start in place of x."""
        return self._replace(path=np.hypot(*self.path.T)[:, None] * (1, 0))

    def contradicts(self, other: np.ndarray, allowed: float) -> bool:
        return self.distance(other) > allowed + 2 * self.error


def _cells(xy: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cell = np.unique(np.rint(xy / CELL) @ (1, 1j), return_inverse=True)[1]
    return group_means(cell, xy, weights), np.bincount(cell, weights)


def _vote(known: KDTree, mass: np.ndarray, xy: np.ndarray, steps: int) -> np.ndarray:
    """The shift (2,) of these sightings from the known places: the least that has good support."""
    places, counts = _cells(xy, np.ones(len(xy)))
    pairs = KDTree(places).sparse_distance_matrix(known, JUMP, output_type="ndarray")
    shifts = places[pairs["i"]] - known.data[pairs["j"]]
    weights, middle = counts[pairs["i"]] * mass[pairs["j"]], int(JUMP / CELL)
    votes = np.zeros((2 * middle + 1,) * 2)
    np.add.at(votes, tuple(np.rint(shifts / CELL).astype(int).T + middle), weights)
    votes = gaussian_filter(votes, 1.0)
    votes -= np.median(votes)
    tops = CELL * (
        np.argwhere((votes == maximum_filter(votes, 3)) & (votes > 0.3 * votes.max())) - middle
    )
    for shift in tops[np.argsort(np.hypot(*tops.T))[:5]]:
        for _ in range(3):
            near = weights * np.exp(-np.square(shifts - shift).sum(1) / (2 * CELL**2))
            shift = near @ shifts / max(near.sum(), 1e-30)
        # A jump takes along much of what was there, which a chance likeness does not.
        matched = counts[np.unique(pairs["i"][np.hypot(*(shifts - shift).T) < 1])].sum()
        if np.hypot(*shift) < CREEP or matched > max(0.3 * len(xy), 1.5 * steps):
            return shift
    return np.zeros(2)


def _rough_path(seen: Sightings) -> np.ndarray:
    """(step, 2), to about a cell."""
    steps = len(seen.times)
    length = max(1, min(round(RUN * steps / (seen.times[-1] + 1)), steps // 2))
    bounds = np.searchsorted(seen.step, np.arange(steps + length + 1))
    known, mass, shift = np.empty((0, 2)), np.empty(0), np.zeros(2)
    starts, shifts, jumps = np.arange(0, steps, length), [], []
    for start in starts:
        xy = seen.xy[bounds[start] : bounds[start + length]]
        if len(xy) and len(known):
            tree = KDTree(known)
            before, shift = shift, shift + _vote(tree, mass, xy - shift, length)
            if np.hypot(*(shift - before)) > CREEP:  # each step lies before the jump, or after it
                for step in range(start - length, min(start + length, steps)):
                    one = seen.xy[bounds[step] : bounds[step + 1]]
                    hits = [
                        np.append(mass, 0)[tree.query(one - s, 1, 0, 2, 1)[1]].sum()
                        for s in (before, shift)
                    ]
                    jumps.append((step, hits[1] > hits[0], before, shift))
        shifts.append(shift)
        if len(xy):
            kept = np.argsort(-mass)[:_REMEMBERED]
            weights = np.r_[0.95 * mass[kept], np.ones(len(xy))]
            known, mass = _cells(np.r_[known[kept], xy - shift], weights)
    path = resampled(np.array(shifts), starts + (length - 1) / 2, np.arange(steps))
    for step, later, before, after in jumps:
        path[step] = after if later else before
    return path


def _start(seen: Sightings) -> tuple[np.ndarray, Pairs | None]:
    """A rough path, and what it was checked by, if molecules are few."""
    if len(seen.step) >= FEW * len(seen.times):
        return _rough_path(seen), None
    pairs = Pairs(seen)
    return pairs.simplest(_rough_path(seen)), pairs


def _walk_matrix(precision: np.ndarray, variance: float) -> np.ndarray:
    """The Cholesky factor of a random walk's precision, plus that of each step's measurement."""
    bands = np.stack([np.full(len(precision), -1 / variance), precision + 2 / variance])
    bands[1, [0, -1]] -= 1 / variance
    return cholesky_banded(bands)


def _likeliest_walk(measured: np.ndarray, precision: np.ndarray) -> float:
    """The variance of a step that gives the measured path (step, 2) the most evidence."""
    pull = precision[:, None] * measured

    def evidence(variance: float) -> float:
        factor = _walk_matrix(precision, variance)
        fit = (pull * cho_solve_banded((factor, False), pull)).sum() / 2
        return fit - 2 * np.log(factor[1]).sum() - (len(pull) - 1) * np.log(variance)

    return max(_WALKS, key=evidence)


class _LeastSquares:
    """xy = path[step] + place[group], with the places eliminated."""

    def __init__(self, seen: Sightings, groups: np.ndarray, weights: np.ndarray) -> None:
        self.seen, self.groups, self.weights = seen, groups, weights
        shape = len(seen.times), groups.max() + 1
        self.joint = csr_array((weights, (seen.step, groups)), shape)
        self.by_step, self.by_group = self.joint.sum(1) + 1e-6, self.joint.sum(0) + 1e-9
        self.walk = 1.0

    def solve(self, pull: np.ndarray) -> np.ndarray:
        def times(path: np.ndarray) -> np.ndarray:
            data = self.by_step * path - self.joint @ (path @ self.joint / self.by_group)
            return data + self.stiffness(np.diff(path))

        factor, shape = (_walk_matrix(self.by_step, self.walk), False), (len(pull),) * 2
        guess = LinearOperator(shape, lambda b: cho_solve_banded(factor, b, check_finite=False))
        return cg(LinearOperator(shape, times), pull, rtol=1e-3, maxiter=300, M=guess)[0]

    def stiffness(self, strides: np.ndarray) -> np.ndarray:
        """The walk's gradient. A steady speed is free."""
        return -np.diff(strides - strides.mean(), prepend=0, append=0) / self.walk

    def improve(self, path: np.ndarray) -> np.ndarray:
        still = self.seen.xy - path[self.seen.step]
        residual = still - group_means(self.groups, still, self.weights)[self.groups]
        pull = np.stack(
            [np.bincount(self.seen.step, self.weights * r, len(path)) for r in residual.T], -1
        )
        steady = np.linspace(path[0], path[-1], len(path))
        self.walk = _likeliest_walk(path - steady + pull / self.by_step[:, None], self.by_step)
        steps = [self.solve(pull[:, i] - self.stiffness(np.diff(path[:, i]))) for i in (0, 1)]
        return path + np.stack(steps, -1)

    def error(self) -> float:
        contrast, quarter = np.zeros(len(self.by_step)), max(len(self.by_step) // 4, 1)
        contrast[:quarter], contrast[-quarter:] = -1 / quarter, 1 / quarter
        return float(np.sqrt(abs(contrast @ self.solve(contrast))))


def _stuck(seen: Sightings, still: np.ndarray, events: np.ndarray, wobble: float) -> np.ndarray:
    """Each sighting's weight, which is zero if its molecule moves."""
    variance, counts = seen.error**2 + wobble**2, np.bincount(events)
    centres = group_means(events, still, 1 / variance)
    misses = np.square(still - centres[events]).sum(1) / (2 * variance)  # 1 on average, if stuck
    spread = np.bincount(events, misses) / np.maximum(counts - 1, 1)
    long = counts[events] >= min(6, counts.max())
    usual = max(1.0, np.quantile(spread[events[long]], 0.1))  # the stuck may be few
    limit = usual * (2 + 5 / np.sqrt(counts))
    return (spread < limit)[events] / (variance * usual * (1 + misses / (8 * usual)))


def _left_behind(seen: Sightings, path: np.ndarray) -> Sightings | None:
    """Molecules that stay while the path moves on, if they are enough to be the stuck ones."""
    if np.ptp(path, axis=0).max() < 1:
        return None
    events = link(seen, seen.xy)
    first, last = (np.unique(each, return_index=True)[1] for each in (events, events[::-1]))
    own, common = (np.hypot(*(xy[::-1][last] - xy[first]).T) for xy in (seen.xy, path[seen.step]))
    judged = (common > 1 + 6 * np.median(seen.error))[events]
    stay = judged & (own < 0.4 * common)[events]
    return seen.take(stay) if stay.sum() > max(3 * len(path), 0.1 * judged.sum()) else None


def follow(
    seen: Sightings, frames: int, known: tuple[np.ndarray, np.ndarray] | None = None
) -> Track:
    """`known` is a rough path (frame, 2), and the targets' places (target, 2) at its zero."""
    nothing = Track(np.zeros((frames, 2)), np.inf)
    if len(seen.times) < 2 or len(seen.step) < max(len(seen.times) / 2, 4):
        return nothing
    start, pairs = (seen.at_steps(known[0]), None) if known else _start(seen)
    if not known and (stuck := _left_behind(seen, start)):  # a slow crowd won
        start, pairs = _start(stuck)
    path = start
    for number, wobble in enumerate((0.3, 0.15, _WOBBLE, _WOBBLE)):
        still = seen.xy - path[seen.step]
        if number < 2:
            events = link(seen, still)
        reach = 2 * (np.median(seen.error) + wobble)
        sites = find_sites(seen, still, events, reach)
        # An event alone tells only the steps within it. A site ties distant frames together.
        tied = sites.recurring | (known is not None and KDTree(known[1]).query(sites.xy)[0] < reach)
        own = len(sites.xy) + np.arange(len(sites.of_event))
        groups = np.where(tied[sites.of_event], sites.of_event, own)[events]
        weights = _stuck(seen, still, events, wobble)
        used = (weights > 0) & (np.bincount(groups)[groups] > 1)
        if used.sum() < max(len(seen.times) / 2, 4):
            return nothing
        problem = _LeastSquares(seen.take(used), groups[used], weights[used])
        path = problem.improve(path)
    error = problem.error()
    doubtful = not start.any() and np.ptp(path, axis=0).max() < SURE * error
    if doubtful and pairs and not pairs.favour(path, start):
        return nothing._replace(error=max(error, path.var(0).sum() ** 0.5))
    if len(path) < frames:  # the outer frames of the outer steps go on at the mean speed
        speed = (path[-1] - path[0]) / (seen.times[-1] - seen.times[0])
        steady = np.arange(frames)[:, None] * speed
        path = resampled(path - seen.at_steps(steady), seen.times, np.arange(frames)) + steady
    return Track(path - path[0], error)
