"""From the movies, and whichever tables were given, to each AOI's place in every frame."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from spotfuse.errors import InputError
from spotfuse.extraction.alternation import Channels
from spotfuse.extraction.drift import Drift
from spotfuse.extraction.finding import binder
from spotfuse.extraction.finding.controls import choose_controls
from spotfuse.extraction.finding.mapping import Mapping
from spotfuse.extraction.finding.sources import Filmed, map_beads, read_mapping
from spotfuse.extraction.finding.spots import Sightings, resampled, sight
from spotfuse.extraction.finding.stage import Track, follow
from spotfuse.extraction.finding.targets import Targets, locate_targets, time_losses
from spotfuse.extraction.locations import Locations, View
from spotfuse.extraction.request import Request, as_list, is_none, per_channel

PRECISE = 0.1  # pixels: a track with less error needs no help from another
# Pixels rms by which a list may be off, or its molecules drift, before anything is done about it.
LIST_SLACK, STILL = 0.7, 0.3
_MANY_SITES = 10


@dataclass
class Channel:
    """What is known so far of one binder's channel."""

    view: View
    positions: np.ndarray  # (frame,): where its frames lie in its movie
    xy: np.ndarray  # (target, 2): in the first frame, before mapping
    given: Mapping | None  # by beads or a file
    mapping: Mapping = field(default_factory=Mapping.affine)
    measured: np.ndarray | None = None  # (frame, 2): the drift, if it was found and not given
    drift_source: str = ""
    seen: Sightings | None = None  # if the whole movie was searched
    track: Track | None = None

    @property
    def shifts(self) -> np.ndarray:
        if self.view.drift:
            return self.view.drift.during(self.positions)
        return np.zeros((len(self.positions), 2)) if self.measured is None else self.measured

    @property
    def path(self) -> np.ndarray:
        return self.shifts - self.shifts[0]

    @property
    def is_mapped(self) -> bool:
        return bool(self.mapping.source)

    def carried(self, track: Track) -> Track:
        """The targets' drift, as this channel sees it."""
        middle = self.xy.mean(0)
        return track._replace(path=self.mapping(middle + track.path) - self.mapping(middle))

    def first_places(self, listed: Locations, column: int) -> np.ndarray:
        """(aoi, 2): where a list's AOIs are in the first frame, before mapping."""
        xy, picked_at = listed.xy[:, column], listed.picked_at[:, column]
        if self.view.drift:
            return xy - self.view.drift.when_picked(picked_at) + self.shifts[0]
        return xy - resampled(self.shifts, self.positions + 1, np.nan_to_num(picked_at))


class Survey(NamedTuple):
    listed: Locations
    origins: np.ndarray  # (aoi, channel, 2): where the AOIs are when the shift is zero
    shifts: np.ndarray  # (frame, channel, 2)
    channels: list[Channel]
    targets: Targets | None  # in their own channel
    corner: np.ndarray  # (2,): where the targets' picture lies in the frame
    found_aois: bool  # else they are where the user's list has them


def survey(
    request: Request,
    frames: Channels,
    views: list[View],
    filmed: Filmed | None,
    aois: Locations | None,
    controls: Locations | None,
    side: int,
    notes: list[str],
) -> Survey:
    """`aois` holds the `controls` too, if both were given."""
    channels = [Channel(v, at, np.empty((0, 2)), None) for v, at in zip(views, frames.positions.T, strict=True)]
    targets = track = None
    if filmed:
        track = follow(sight(filmed.movie, filmed.positions), len(filmed.positions))
        path = track.path * track.moves
        targets = locate_targets(filmed.movie, filmed.positions, path)
        if not targets.usable.any():
            raise InputError(f"no target in {filmed.movie.name} is of use: {targets.tally()}")
        track = track._replace(path=path) if filmed.throughout else None
    corner = filmed.corner if filmed else np.zeros(2)
    for column, channel in enumerate(channels):
        if targets:
            channel.xy = targets.xy[targets.usable] + corner
        elif aois:
            channel.xy = channel.first_places(aois, column)[aois.on_target]
    if targets or (aois and not aois.mapped.any()):
        _take_given_mappings(request, channels, filmed)

    in_step = _measure_drift(request, channels, track, aois if not targets else None, notes)
    for column, channel in enumerate(channels):
        if aois and not targets:  # the drift may say more of where they were picked
            channel.xy = channel.first_places(aois, column)[aois.on_target]
        if channel.seen and not is_none(request.mapping):
            _map(channel, in_step, targets is not None, notes)
        if in_step and track:
            _follow_targets(request, channel, track)

    lost = None
    if targets and filmed and track and in_step:
        steps = time_losses(filmed.movie, filmed.positions, track.path, targets.xy, targets.width)
        lost = np.append(frames.numbers, np.nan)[np.nan_to_num(steps, nan=-1).astype(int)]
    if aois:
        places = np.stack([c.first_places(aois, n) for n, c in enumerate(channels)], 1)
        moved = not targets and any(channel.is_mapped for channel in channels)
        if moved:
            places = np.stack([c.mapping(places[:, n]) for n, c in enumerate(channels)], 1)
            aois = replace(aois, xy=places)
        if targets and lost is not None:  # a list's own entries win
            spots = KDTree(channels[0].mapping(targets.xy + corner))
            of_nearest = np.append(lost, np.nan)[spots.query(places[:, 0], 1, 0, 2, 1.5)[1]]
            aois = replace(aois, lost=np.where(np.isnan(aois.lost) & aois.on_target, of_nearest, aois.lost))
    else:
        assert targets
        targets, aois = _list_targets(targets, corner, lost, channels, side, controls is None)
        places, moved = aois.xy, True
        if controls:
            given = np.stack([c.first_places(controls, n) for n, c in enumerate(channels)], 1)
            aois, places = aois.joined(controls), np.concatenate([places, given])
    shifts = np.stack([channel.shifts for channel in channels], 1)
    return Survey(aois, places - shifts[0], shifts, channels, targets, corner, moved)


def _take_given_mappings(request: Request, channels: list[Channel], filmed: Filmed | None) -> None:
    if request.beads is not None:
        box = filmed.box if filmed and request.target_region is not None else None
        if box is None:  # then if they fill half of a split view, the targets show which
            box = _half_with(channels[0].xy, filmed.movie.shape if filmed else channels[0].view.movie.shape)
        found = map_beads(request.beads, len(channels), box)
    elif request.mapping is not None and not is_none(request.mapping):
        sources = per_channel(as_list(request.mapping), len(channels), "mappings")
        found = [read_mapping(s, c.view.imscroll_axes) for s, c in zip(sources, channels, strict=True)]
    else:
        return
    for channel, mapping in zip(channels, per_channel(found, len(channels), "mappings"), strict=True):
        channel.given = channel.mapping = mapping


def _half_with(xy: np.ndarray, shape: tuple[int, int]) -> np.ndarray | None:
    whole = np.array([(0, 0), shape[::-1]], float)
    for axis in np.argsort(np.ptp(xy, axis=0) / whole[1]):
        beyond = xy[:, axis] > whole[1, axis] / 2
        if beyond.all() or not beyond.any():
            whole[1 - beyond[0], axis] = whole[1, axis] / 2
            return whole
    return None


def _measure_drift(
    request: Request, channels: list[Channel], track: Track | None, listed: Any, notes: list[str]
) -> bool:
    """Search the binder's channels that leave a doubt. True if they move with the targets' `track`."""
    fixed, wanted = is_none(request.mapping), not is_none(request.drift)
    for channel in channels:
        movie, drift = channel.view.movie, channel.view.drift
        if track:
            _follow_targets(request, channel, track)
        has_drift = bool(track or drift or listed or not wanted)
        if len(channel.xy) == 0 or (fixed and not wanted):
            continue
        if has_drift and (channel.given or listed or fixed):
            xy, slack = channel.mapping(channel.xy), STILL if listed else STILL / 2
            if binder.confirms(movie, channel.positions, xy, channel.path, slack):
                continue
        channel.seen = sight(movie, channel.positions)
        channel.track = follow(channel.seen, len(channel.positions))

    tracks = [channel.track for channel in channels if channel.track]
    best = min(tracks, key=lambda each: each.error, default=None)
    # A view may be turned or mirrored, so the two are compared by how far they have gone.
    if best and track and _distances(best).contradicts(_distances(track).path, 1.0):
        notes.append("the targets do not move with the binder, so they were not filmed together")
        track = None
    for channel in channels:
        if not (best and channel.track):
            continue
        own = channel.track = channel.track if channel.track.error < PRECISE else best
        if channel.view.drift:
            binder.check_drift(channel.view.drift.name, channel.path, own)
        elif wanted and not (track and track.error < max(own.error, PRECISE)):
            clear = own.moves and own.distance(0 * own.path) > (STILL if listed else 0)
            channel.measured, channel.drift_source = own.path * clear, "the binder"
            if listed and not clear:
                channel.measured, channel.drift_source = None, ""
            elif own.error > 2 * PRECISE and len(own.path) > 1:
                notes.append(f"too few molecules stay in {channel.view.movie.name} to show its drift well")
    return track is not None


def _distances(track: Track) -> Track:
    return track._replace(path=np.hypot(*track.path.T)[:, None] * (1, 0))


def _follow_targets(request: Request, channel: Channel, track: Track) -> None:
    carried = channel.carried(track)
    if channel.view.drift:
        if channel.is_mapped:
            binder.check_drift(channel.view.drift.name, channel.path, carried)
    elif not is_none(request.drift) and channel.drift_source != "the binder":
        channel.measured, channel.drift_source = carried.path, "the targets"


def _map(channel: Channel, in_step: bool, found_targets: bool, notes: list[str]) -> None:
    """Find the mapping from the binder's events, or check the given one against them."""
    assert channel.seen and channel.track
    name, path = channel.view.movie.name, channel.path
    found, recurring = binder.map_events(channel.seen, path, channel.xy, channel.mapping)
    if not found and channel.drift_source == "the targets":  # their view may be turned or mirrored
        found, recurring = binder.map_events(channel.seen, channel.track.path, channel.xy, channel.mapping)
    elif found and channel.drift_source == "the targets" and not channel.given:
        # The mapping turns the path, which moves the events a little.
        turned = replace(channel, mapping=found).carried(Track(path, 0)).path
        found = found.shifted((path - turned).mean(0))
    if found and channel.given:
        channel.mapping = binder.reconcile(channel.given, found, in_step, notes)
    elif found:
        shift, rest = binder.disagreement(channel.mapping, found)
        off = np.hypot(np.hypot(*shift), rest)
        slack = 0 if channel.measured is not None else LIST_SLACK
        if found_targets or off > slack + binder.doubt(found):
            channel.mapping = found
            if not found_targets:
                notes.append(
                    f"the binder's events in {name} lie {off:.1f} pixels from the listed targets, "
                    "so the AOIs were mapped onto them; --mapping none prevents that"
                )
    elif found_targets and not channel.given:
        if recurring >= max(_MANY_SITES, len(channel.xy) / 4):
            raise InputError(
                f"no mapping fits: the binder returns to {recurring} places in {name}, but they are "
                "not the targets' pattern. Are the targets of this field? If so, give --beads or "
                "--mapping, or --mapping none if the channels need none"
            )
        notes.append(
            f"the events in {name} do not gather on the targets under any mapping, so the channels "
            "were taken to be aligned; if they may not be, give --beads or --mapping"
        )


def _list_targets(
    targets: Targets,
    corner: np.ndarray,
    lost: np.ndarray | None,
    channels: list[Channel],
    side: int,
    with_controls: bool,
) -> tuple[Targets, Locations]:
    """The targets whose crops stay in every field, and then their controls."""

    def mapped(xy: np.ndarray) -> np.ndarray:
        return np.stack([channel.mapping(xy + corner) for channel in channels], 1)

    paths = np.stack([channel.path for channel in channels], 1)
    sizes = np.array([channel.view.movie.shape[::-1] for channel in channels])
    low, high = side / 2 - 1 - paths.min(0), sizes - side / 2 - paths.max(0)

    def stays(xy: np.ndarray) -> np.ndarray:
        inside = (xy > 0).all(1) & (xy < targets.picture.shape[::-1]).all(1)
        return inside & ((mapped(xy) > low) & (mapped(xy) < high)).all((1, 2))

    targets = targets.aside(~stays(targets.xy), "at the edge")
    if not (used := targets.usable).any():
        raise InputError(f"no target stays inside the binder's field: {targets.tally()}")
    xy = targets.xy[used]
    if with_controls:
        xy = np.vstack([xy, choose_controls(xy, targets.xy, stays, side, targets.width)])
    numbers, gone = np.arange(len(xy)) + 1, np.full(len(xy), np.nan)
    gone[: used.sum()] = np.nan if lost is None else lost[used]
    unstated = np.full((len(xy), len(channels)), np.nan)
    return targets, Locations(numbers, numbers <= used.sum(), mapped(xy), unstated, gone, numbers > 0)
