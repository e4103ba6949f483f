"""What the binder's own events say of a channel's drift and mapping."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from spotfuse.errors import InputError
from spotfuse.extraction.finding.events import find_sites, link
from spotfuse.extraction.finding.mapping import Mapping, match
from spotfuse.extraction.finding.spots import Sightings, sight
from spotfuse.extraction.finding.stage import Track
from spotfuse.extraction.frames import Movie

PROBED_STEPS, _PARTS, _NEAR = 40, 4, 2.0
# In pixels rms: by how much a drift table may be off, and a mapping but for its shift; and how far
# a channel may have shifted since it was mapped.
DRIFT_SLACK, MAPPING_SLACK, SHIFT_SLACK = 0.4, 1.0, 2.0
FAR = 25.0  # pixels beyond which events may be those of another part of a split view


def confirms(
    movie: Movie, positions: np.ndarray, xy: np.ndarray, path: np.ndarray, slack: float
) -> bool:
    """Whether a sample of frames leaves no reason to search them all.

    That is so if it has no spots, or if throughout it binders sit within `slack` of the targets.
    """
    seen = sight(movie, positions, PROBED_STEPS)
    if not len(seen.step):
        return True
    still = seen.xy - seen.at_steps(path)[seen.step]
    distance, target = KDTree(xy).query(still)
    part, near = np.eye(_PARTS)[seen.step * _PARTS // len(seen.times)], distance < _NEAR
    beside = (distance < 2 * _NEAR) & ~near  # three times the area
    hits, chance = part[near].sum(0), part[beside].sum(0) / 3
    if (hits < chance + 4 * np.sqrt(chance + 1)).any():
        return False
    design = np.c_[part[near], still[near] - still[near].mean(0)]
    trend = design @ np.linalg.lstsq(design, still[near] - xy[target[near]])[0]
    return bool(np.square(trend).sum(1).mean() < slack**2)


def check_drift(name: str, path: np.ndarray, track: Track) -> None:
    if not track.contradicts(path, DRIFT_SLACK):
        return
    mistakes = {
        "its sign is wrong": -path,
        "its x and y are swapped": path[:, ::-1],
        "its x and y are swapped, and its sign is wrong": -path[:, ::-1],
        "the sign of its x is wrong": path * (-1, 1),
        "the sign of its y is wrong": path * (1, -1),
    }
    causes = (why for why, mended in mistakes.items() if not track.contradicts(mended, DRIFT_SLACK))
    cause = next(causes, "it may be another movie's, or hold steps and not displacements")
    (x, y), (dx, dy) = track.path[-1], path[-1] - path[0]
    raise InputError(
        f"{name} does not fit the movie, whose spots move by {x:.1f}, {y:.1f} pixels and not by "
        f"{dx:.1f}, {dy:.1f} ({track.distance(path):.1f} rms apart): {cause}. "
        "Without --drift, the drift is measured"
    )


class Events(NamedTuple):
    mapping: Mapping | None  # None if the events do not gather on the targets, however mapped
    recurring: int  # sites that were visited more often than by chance


def map_events(seen: Sightings, path: np.ndarray, xy: np.ndarray, guess: Mapping) -> Events:
    if not len(seen.step):
        return Events(None, 0)
    still = seen.xy - seen.at_steps(path)[seen.step]
    sites = find_sites(seen, still, link(seen, still), 2 * np.median(seen.error) + 0.2)
    mapping = match(xy, sites.xy[: 2 * len(xy) + 20], guess)
    mapping = mapping and replace(mapping, source="the binder's events")
    return Events(mapping, int(sites.recurring.sum()))


def _moves(given: Mapping, found: Mapping) -> np.ndarray:
    return found(found.pairs[:, 0]) - given(found.pairs[:, 0])


def distance(given: Mapping, found: Mapping) -> float:
    """The rms difference of two mappings, where events were seen."""
    return float(np.sqrt(np.square(_moves(given, found)).sum(1).mean()))


def doubt(found: Mapping) -> float:
    """Pixels by which a mapping may be off, from the scatter of its pairs."""
    return 3 * found.residual / len(found.pairs) ** 0.5


def reconcile(given: Mapping, found: Mapping, simultaneous: bool, notes: list[str]) -> Mapping:
    """A given mapping, checked against the events'. Between two recordings the stage may move."""

    inverse = given.inverse() if len(given.pairs) else given
    if distance(given, found) > MAPPING_SLACK > distance(inverse, found):
        notes.append(
            f"{given.source} maps the binder's channel to the targets', so it was inverted"
        )
        given = inverse
    moves = _moves(given, found)
    shift, rest = moves.mean(0), np.sqrt(moves.var(0).sum())
    allowed = SHIFT_SLACK if simultaneous else FAR
    if rest > MAPPING_SLACK + doubt(found) or np.hypot(*shift) > allowed:
        raise InputError(
            f"the mapping from {given.source} does not fit the movie: it misses the binder's "
            f"events by {distance(given, found):.1f} pixels (rms). Leave it out to map from them"
        )
    if np.hypot(*shift) < max(doubt(found), 0.1 * simultaneous):
        return given
    if np.hypot(*shift) > 0.3:
        notes.append(
            f"the binder's events lie {shift[0]:.2f}, {shift[1]:.2f} pixels from where "
            f"{given.source} puts the targets, so the AOIs were moved there"
        )
    return given.shifted(shift)
