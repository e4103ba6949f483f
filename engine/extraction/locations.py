"""Where the AOIs are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from spotfuse.errors import InputError
from spotfuse.extraction import imscroll
from spotfuse.extraction.columns import describe
from spotfuse.extraction.drift import Drift
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.programs import Listing, Stated, read_listing

SAME_PLACE = 0.5  # pixels between two AOIs, below which they are one
SAME_MOLECULE = 1.0  # pixels between its sightings, and the most that they may spread (rms)


class View(NamedTuple):
    """What the places in one channel's list refer to."""

    movie: Movie
    imscroll_axes: str | None
    drift: Drift | None


@dataclass(frozen=True)
class Locations:
    numbers: np.ndarray  # (aoi,), as listed
    on_target: np.ndarray  # (aoi,)
    xy: np.ndarray  # (aoi, channel, 2): column and row, from 0
    picked_at: np.ndarray  # (aoi, channel): the frame at which xy holds, or NaN if not stated
    lost: np.ndarray  # (aoi,): the number of the first frame without the target, or NaN
    mapped: np.ndarray  # (aoi,): known to be in the binder's channel already

    def joined(self, other: "Locations") -> "Locations":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Locations(*(np.concatenate(pair) for pair in pairs))

    def distinct_numbers(self) -> tuple[np.ndarray, int]:
        """Numbers that name one AOI each, and what was added to the controls' to get them.

        Controls are usually numbered from 1 too. A round number keeps them recognisable.
        """
        targets, controls = self.numbers[self.on_target], self.numbers[~self.on_target]
        if not np.isin(controls, targets).any():
            return self.numbers, 0
        added = max(1000, 10 ** len(str(targets.max())))
        return self.numbers + added * ~self.on_target, added


def first_at_its_place(
    xy: np.ndarray, numbers: np.ndarray, on_target: np.ndarray, notes: list[str]
) -> np.ndarray:
    """(aoi,): False where an AOI lies on an earlier one in every channel, and would count twice."""
    groups = _linked(xy.reshape(len(xy), 2 * xy.shape[1]), SAME_PLACE)
    firsts = np.unique(groups, return_index=True)[1][groups]
    if len(clash := np.flatnonzero(on_target != on_target[firsts])):
        raise InputError(
            f"AOIs {numbers[firsts[clash[0]]]} and {numbers[clash[0]]}, a target and a control, "
            "are at the same place: leave one out with --exclude"
        )
    if len(later := np.flatnonzero(firsts != np.arange(len(xy)))):
        pairs = ", ".join(f"{numbers[row]} (on {numbers[firsts[row]]})" for row in later[:10])
        notes.append(f"excluded {len(later)} duplicate AOIs: {pairs}{', ...' * (len(later) > 10)}")
    return firsts == np.arange(len(xy))


def read_locations(
    sources: Sequence[Any],
    views: Sequence[View],
    stated: Stated,
    notes: list[str],
    controls: bool = False,
) -> Locations:
    """Read one list per channel, and match their rows by AOI number."""
    pairs = zip(sources, views, strict=True)
    lists = [_read_list(source, view, stated, notes, controls) for source, view in pairs]
    keys = [2 * each.numbers + each.on_target for each in lists]
    xy, picked_at = [], []
    for source, each, key in zip(sources, lists, keys, strict=True):
        name = describe(source, "AOI")
        distinct, counts = np.unique(key, return_counts=True)
        if counts.max() > 1:
            raise InputError(f"{name} lists AOI {distinct[counts > 1][0] // 2} more than once")
        if len(odd := np.setxor1d(key, keys[0])):
            raise InputError(
                f"the channels need the same AOIs, but {describe(sources[0], 'AOI')} "
                f"({len(keys[0])}) and {name} ({len(key)}) differ at AOI {odd[0] // 2}"
            )
        order = np.argsort(key)[np.searchsorted(distinct, keys[0])]
        xy.append(each.xy[order])
        picked_at.append(each.picked_at[order])
    return replace(lists[0], xy=np.hstack(xy), picked_at=np.hstack(picked_at))


def _read_list(
    source: Any, view: View, stated: Stated, notes: list[str], controls: bool
) -> Locations:
    listing = read_listing(source, view.imscroll_axes)
    name, columns = listing.name, listing.columns
    xy = listing.in_pixels(view.movie, stated, notes)
    if "frame" in columns:
        rows, xy = _molecules(listing, xy, view.drift, notes)
        columns = {key: column[rows] for key, column in columns.items()}
    for key in {"on_target", "control"} & columns.keys():
        if not np.isin(columns[key], (0, 1)).all():
            raise InputError(f"{key} in {name} must be 1 or 0")
    control = columns.get("control", np.full(len(xy), float(controls)))
    on_target = columns.get("on_target", 1 - control)
    if "control" in columns and (on_target == control).any():
        raise InputError(f"on_target and control in {name} contradict each other")
    if controls and on_target.any():
        raise InputError(f"{name} is given as controls, but marks AOIs as on target")
    lost = imscroll.whole_numbers(columns.get("lost_at_frame", np.zeros(len(xy))), "frame", name)
    return Locations(
        imscroll.whole_numbers(columns.get("aoi", np.arange(len(xy)) + 1.0), "AOI number", name),
        on_target.astype(bool),
        xy[:, None],
        columns.get("picked_at", np.full(len(xy), np.nan))[:, None],
        np.where(lost > 0, lost, np.nan),
        columns.get("mapped", np.zeros(len(xy))) == 1,
    )


def _molecules(
    listing: Listing, xy: np.ndarray, drift: Drift | None, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """From a row for each sighting: each molecule's first row, and its mean place before drift."""
    columns, frames = listing.columns, listing.columns["frame"]
    labels = columns.get("aoi", columns.get("track"))

    def grouped(places: np.ndarray) -> np.ndarray:
        if not np.ptp(frames):
            return np.arange(len(places))
        return _linked(places, SAME_MOLECULE) if labels is None else _in_order(labels)

    first = min(frames.min(), 1) if listing.first_frame is None else listing.first_frame
    still = xy - drift.when_picked(frames + 1 - first) if drift else xy
    groups = grouped(still)
    if "on_target" in columns or "control" in columns:  # each kind may be numbered from 1
        groups = _in_order(2 * groups + columns.get("on_target", columns.get("control", 0)))
    _, rows, counts = np.unique(groups, return_index=True, return_counts=True)
    if len(rows) == len(xy):  # then in a plain table, the frame is only a remark
        return rows, still if listing.program else xy
    means = np.stack([np.bincount(groups, axis) / counts for axis in still.T], -1)
    spread = np.sqrt(np.bincount(groups, ((still - means[groups]) ** 2).sum(1)) / counts)
    moving = spread > SAME_MOLECULE
    if counts[moving].sum() > len(xy) / 2:
        raise InputError(
            f"{listing.name} has a row for each frame, and its molecules move by over a pixel: "
            "give --drift, or list each place once"
        )
    note = f"the {len(xy)} rows of {listing.name} are {len(rows)} molecules, each put at its mean"
    notes.append(note + (f"; {moving.sum()} that move were left out" if moving.any() else ""))
    return rows[~moving], means[~moving]


def _linked(places: np.ndarray, reach: float) -> np.ndarray:
    """A group's number for each place, where places within `reach` share a group."""
    # On a grid, a molecule's thousand sightings are a few cells, and not a million pairs.
    grid = np.rint(places.clip(-1e9, 1e9) * 8 / reach)
    cells, inverse = np.unique(grid, axis=0, return_inverse=True)
    pairs = KDTree(cells).query_pairs(8, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(cells),) * 2)
    return _in_order(connected_components(graph, directed=False)[1][inverse.ravel()])


def _in_order(labels: np.ndarray) -> np.ndarray:
    """The labels as 0, 1, ... in the order in which they first appear."""
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[inverse]
