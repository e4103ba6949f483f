"""Where a place in the targets' channel lies in a binder's, from two sets of unpaired spots."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree
from scipy.special import gammainc

SCALES = (0.8, 1.25)  # the magnifications that are searched
_PARAMETERS = {"shift": 2, "similarity": 4, "affine": 6, "quadratic": 12}
_FEWEST_PAIRS = {"shift": 1, "similarity": 3, "affine": 8, "quadratic": 30}
_MOST_POINTS = 1000  # of each set, while searching
_ANCHORS, _WITNESSES, _STARTS = 80, 20, 12


def _terms(xy: np.ndarray) -> np.ndarray:
    x, y = xy[..., 0], xy[..., 1]
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], -1)


@dataclass(frozen=True)
class Mapping:
    """Call it with places (..., 2) in the targets' channel to get those in the binder's."""

    coefficients: np.ndarray  # (6, 2): of 1, x, y, x^2, x y and y^2
    pairs: np.ndarray  # (pair, 2, 2): the places in both channels that it was fitted to
    kind: str = "shift"
    source: str = ""

    def __call__(self, xy: np.ndarray) -> np.ndarray:
        return _terms(np.asarray(xy, float)) @ self.coefficients

    @classmethod
    def affine(cls, shift: object = (0, 0), matrix: object = ((1, 0), (0, 1))) -> "Mapping":
        """xy @ matrix + shift"""
        rows = np.array(shift), np.array(matrix), np.zeros((3, 2))
        return cls(np.vstack(rows), np.empty((0, 2, 2)))

    @property
    def misses(self) -> np.ndarray:
        """(pair, 2)"""
        return self.pairs[:, 1] - self(self.pairs[:, 0])

    @property
    def residual(self) -> float:
        """The pairs' rms distance after mapping, in pixels."""
        return float(np.sqrt(np.square(self.misses).sum(1).mean())) if len(self.pairs) else np.nan

    @property
    def scale(self) -> float:
        return float(abs(np.linalg.det(self.coefficients[1:3])) ** 0.5)

    def shifted(self, shift: np.ndarray) -> "Mapping":
        coefficients = self.coefficients.copy()
        coefficients[0] += shift
        return replace(self, coefficients=coefficients, pairs=self.pairs + np.outer((0, 1), shift))

    def inverse(self) -> "Mapping":
        return replace(fit_mapping(self.pairs[:, ::-1]), source=f"{self.source}, inverted")

    def __str__(self) -> str:
        (a, b), (c, d) = self.coefficients[1:3]
        mirrored = a * d < b * c
        x, y = np.diff(self.pairs, axis=1).mean((0, 1))
        turn = np.degrees(np.arctan2(b + c, a - d) if mirrored else np.arctan2(b - c, a + d))
        return (
            f"{self.kind} from {len(self.pairs)} pairs in {self.source}: "
            f"{'mirrored, ' * int(mirrored)}shift {x:.2f}, {y:.2f}, turn {turn:.2f} degrees, "
            f"scale {self.scale:.4f}, residual {self.residual:.2f} pixels"
        )


def _fit(pairs: np.ndarray, kind: str, weights: np.ndarray) -> Mapping:
    start, end = pairs[:, 0], pairs[:, 1]
    a, b = (np.average(each, 0, weights) for each in (start, end))
    if kind == "shift":
        mapping = Mapping.affine(b - a)
    elif kind == "similarity":  # Umeyama's, with a mirror allowed
        u, s, v = np.linalg.svd((weights * (start - a).T) @ (end - b))
        matrix = u @ v * s.sum() / max(weights @ np.square(start - a).sum(1), 1e-9)
        mapping = Mapping.affine(b - a @ matrix, matrix)
    else:
        count, root = _PARAMETERS[kind] // 2, np.sqrt(weights)[:, None]
        solved = np.linalg.lstsq(root * _terms(start)[:, :count], root * end)[0]
        mapping = Mapping(np.pad(solved, [(0, 6 - count), (0, 0)]), pairs)
    return replace(mapping, pairs=pairs, kind=kind)


def fit_mapping(pairs: np.ndarray) -> Mapping:
    """The kind with the best BIC, each fitted with Cauchy's weights against odd pairs."""
    best, count = [], len(pairs)
    for kind, parameters in _PARAMETERS.items():
        if count < _FEWEST_PAIRS[kind]:
            break
        weights = np.ones(count)
        for _ in range(3):
            mapping = _fit(pairs, kind, weights)
            squares = np.square(mapping.misses).sum(1) + 1e-6
            weights = 1 / (1 + squares / (4 * np.median(squares)))
        variance = weights @ squares / weights.sum()
        best.append((2 * count * np.log(variance) + parameters * np.log(4 * count), mapping))
    return min(best, key=lambda each: each[0])[1]


def _pair(mapping: Mapping, start: np.ndarray, end: KDTree, reach: float) -> np.ndarray:
    """(pair, 2, 2): the points that the mapping brings within reach, each used once."""
    distance, nearest = end.query(mapping(start), distance_upper_bound=reach)
    order = np.argsort(distance)[: np.isfinite(distance).sum()]
    rows = order[np.unique(nearest[order], return_index=True)[1]]
    return np.stack([start[rows], end.data[nearest[rows]]], 1)


def surprise(mapping: Mapping, start: np.ndarray, end: KDTree, fitted: int = 0) -> float:
    """-log of the chance that as many points would meet, but for `fitted` of them, by luck."""
    mapped = KDTree(mapping(start))
    inner, outer = mapped.count_neighbors(end, (3.0, 12.0))
    # The density of chance pairs: over the whole field, or beside the points if they cluster.
    area = np.prod(np.ptp(end.data, axis=0) + 20)
    density = max(len(start) * end.n / area, (outer - inner) / (np.pi * (12**2 - 3**2)))
    reaches = np.array([0.4, 0.8, 1.5])
    met = np.array([len(_pair(mapping, start, end, reach)) for reach in reaches])
    tail = gammainc(np.maximum(met - fitted, 1e-9), density * np.pi * reaches**2)  # Poisson's
    return float(-np.log(tail.min() + 1e-300))


def _grow(mapping: Mapping, start: np.ndarray, end: KDTree) -> Mapping | None:
    """Pair and fit in turn, which spreads a mapping that is right in one place over the field."""
    reach, count = 2.0, -1
    for _ in range(12):
        if not len(pairs := _pair(mapping, start, end, reach)):
            return None
        mapping = fit_mapping(pairs)
        if len(pairs) <= count:
            tighter = float(np.clip(3.5 * np.median(np.hypot(*mapping.misses.T)), 0.4, reach))
            if tighter > 0.9 * reach:
                break
            reach = tighter
        count = len(pairs)
    return mapping


def _commonest_shift(start: np.ndarray, end: np.ndarray) -> Mapping:
    shifts = (end[:, None] - start).reshape(-1, 2)
    best = (0, np.zeros(2))
    for offset in ((0, 0), (0, 1), (1, 0), (1, 1)):  # overlapping cells of 2 x 2 pixels
        cells = ((shifts - shifts.min(0) + offset) // 2).astype(np.int64)
        keys = cells[:, 0] * (cells[:, 1].max() + 1) + cells[:, 1]
        if (votes := np.bincount(keys)).max() > best[0]:
            best = votes.max(), shifts[keys == votes.argmax()].mean(0)
    return Mapping.affine(best[1])


def _neighbours(xy: np.ndarray, count: int) -> np.ndarray:
    return KDTree(xy).query(xy, range(2, min(count + 1, len(xy)) + 1))[1]


def _local_likenesses(start: np.ndarray, end: np.ndarray) -> list[Mapping]:
    """Lay two neighbours on any two, at any angle or mirrored, and count who else then meets."""
    near, far = _neighbours(start, _WITNESSES)[:_ANCHORS], _neighbours(end, 8)
    q, corner = end @ (1, 1j), end.min(0) - 4
    occupied = np.zeros(np.ceil(end.max(0) - corner).astype(int) + 5, bool)
    for offset in np.ndindex(3, 3):
        occupied[tuple(np.rint(end - corner + offset - 1).astype(int).T)] = True
    origins, spans = np.repeat(q, far.shape[1]), (q[far] - q[:, None]).ravel()
    found = []
    for anchor, others in enumerate(near):
        for mirror in (1, -1):
            arms = (start[others] - start[anchor]) @ (1, mirror * 1j)
            turns = spans[:, None] / (arms[:3] + 1e-9)
            rows, columns = np.nonzero((abs(turns) > SCALES[0]) & (abs(turns) < SCALES[1]))
            if not len(rows):
                continue
            at = (origins[rows] - corner @ (1, 1j))[:, None] + turns[rows, columns, None] * arms
            cells = (
                (part + 0.5).astype(int).clip(0, n - 1)
                for part, n in zip((at.real, at.imag), occupied.shape, strict=True)
            )
            hits = occupied[tuple(cells)].sum(1)
            turn, origin = turns[rows, columns][hits.argmax()], origins[rows][hits.argmax()]
            matrix = np.array([[turn.real, turn.imag], [-mirror * turn.imag, mirror * turn.real]])
            shift = (origin.real, origin.imag) - start[anchor] @ matrix
            found.append((hits.max(), Mapping.affine(shift, matrix)))
    return [mapping for _, mapping in sorted(found, key=lambda each: -each[0])[:_STARTS]]


def match(start: np.ndarray, end: np.ndarray, guess: Mapping | None = None) -> Mapping | None:
    """The mapping that lays more of `start` on `end` than chance could. Best points go first.

    One near the guess wins, since a split view may show the same pattern twice.
    """
    if min(len(start), len(end)) < 3:
        return None
    tree, needed = KDTree(end), np.log(1e5 * len(start) * len(end))  # it allows for the search

    def score(mapping: Mapping) -> float:
        fitted = _PARAMETERS[mapping.kind] // 2
        return surprise(mapping, start, tree, fitted) * (SCALES[0] < mapping.scale < SCALES[1])

    def starts() -> Iterator[list[Mapping]]:
        yield [guess or Mapping.affine()]
        few = start[:_MOST_POINTS], end[:_MOST_POINTS]
        yield [_commonest_shift(*few), *_local_likenesses(*few)]

    for group in starts():
        grown = [mapping for each in group if (mapping := _grow(each, start, tree))]
        if grown and score(best := max(grown, key=score)) > needed:
            return best
    return None
