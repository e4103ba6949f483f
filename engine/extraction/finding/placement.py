"""From the movies, and whichever tables were given, to each AOI's place in every frame."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from spotfuse.errors import InputError
from spotfuse.extraction.alternation import Channels
from spotfuse.extraction.finding.channel import Channel
from spotfuse.extraction.finding.controls import choose_controls
from spotfuse.extraction.finding.sources import Filmed, map_beads, read_mapping
from spotfuse.extraction.finding.stage import Track
from spotfuse.extraction.finding.targets import Targets, time_losses
from spotfuse.extraction.locations import Locations, View
from spotfuse.extraction.request import Request, as_list, is_off, per_channel


class Placement(NamedTuple):
    listed: Locations
    origins: np.ndarray  # (aoi, channel, 2): where the AOIs are when the shift is zero
    channels: list[Channel]
    targets: Targets | None
    placed: bool  # the AOIs were found or mapped, and are not where a list has them

    @property
    def shifts(self) -> np.ndarray:
        """(frame, channel, 2)"""
        return np.stack([channel.shifts for channel in self.channels], 1)


def place_aois(
    request: Request,
    frames: Channels,
    views: list[View],
    filmed: Filmed | None,
    listed: Locations | None,
    notes: list[str],
) -> Placement:
    """`listed` is what the user gave: AOIs, or controls for the targets that are to be found."""
    split = filmed.box if filmed and request.target_region is not None else None
    channels = [
        Channel(view, positions, not filmed, not (view.drift or is_off(request.drift)), split)
        for view, positions in zip(views, frames.positions.T, strict=True)
    ]
    targets, track = filmed.search() if filmed else (None, None)
    for column, channel in enumerate(channels):
        if targets:
            channel.xy = targets.xy[targets.usable]
        elif listed:
            channel.take_list(listed, column)
    if targets or (listed and not listed.mapped.any()):
        _take_given_mappings(request, channels)

    track = _settle_drift(request, channels, track, notes)
    for column, channel in enumerate(channels):
        if listed and not targets:  # the drift says more of where they were picked
            channel.take_list(listed, column)
        if channel.seen and not is_off(request.mapping):
            channel.map_to_events(track, notes)
        if track:
            channel.follow_targets(track)

    if filmed and targets and track:
        steps = time_losses(filmed.movie, filmed.positions, targets)
        lost = np.append(frames.numbers, np.nan)[np.nan_to_num(steps, nan=-1).astype(int)]
        targets = targets._replace(lost=lost)
    if targets and request.aois is None:
        return _from_targets(targets, listed, channels, request.crop_side)
    assert listed
    return _from_list(listed, targets, channels)


def _take_given_mappings(request: Request, channels: list[Channel]) -> None:
    count = len(channels)
    if request.beads is not None:
        found = map_beads(request.beads, count, channels[0].xy)
    elif request.mapping is not None and not is_off(request.mapping):
        sources = zip(
            per_channel(as_list(request.mapping), count, "mappings"), channels, strict=True
        )
        found = [read_mapping(source, channel.view.imscroll_axes) for source, channel in sources]
    else:
        return
    for channel, mapping in zip(channels, per_channel(found, count, "mappings"), strict=True):
        channel.mapping = mapping


def _settle_drift(
    request: Request, channels: list[Channel], track: Track | None, notes: list[str]
) -> Track | None:
    """Search the channels that leave a doubt. Returns the targets' track, if it is theirs too."""
    for channel in channels:
        if track:
            channel.follow_targets(track)
        if not len(channel.xy) or (is_off(request.mapping) and is_off(request.drift)):
            continue
        has_drift = track or channel.listed or not channel.wants_drift
        has_mapping = channel.mapping.source or channel.listed or is_off(request.mapping)
        if not (has_drift and has_mapping and channel.is_confirmed()):
            channel.search()
    if not (tracks := [channel.track for channel in channels if channel.track]):
        return track
    best = min(tracks, key=lambda each: each.error)
    # A view may be turned or mirrored, so the two are compared by how far they have gone.
    if track and best.travelled().contradicts(track.travelled().path, 0.5 + 2 * track.error):
        notes.append("the targets do not move with the binder, so they were not filmed together")
        track = None
    for channel in channels:
        channel.follow_binder(best, track, notes)
    return track


def _origins(listed: Locations, channels: list[Channel]) -> np.ndarray:
    return np.stack([channel.origins(listed, c) for c, channel in enumerate(channels)], 1)


def _from_list(listed: Locations, targets: Targets | None, channels: list[Channel]) -> Placement:
    """With targets, the mapping is theirs, and the list is already in the binder's channel."""
    origins = _origins(listed, channels)
    mapped = [] if targets else [c for c, each in enumerate(channels) if each.mapping.source]
    for c in mapped:
        shift = channels[c].shifts[0]
        origins[:, c] = channels[c].mapping(origins[:, c] + shift) - shift
    if targets:
        spots, first = KDTree(channels[0].mapping(targets.xy)), channels[0].shifts[0]
        nearest = spots.query(origins[:, 0] + first, distance_upper_bound=1.5)[1]
        unstated = listed.on_target & ~listed.mapped  # a table of ours says so itself
        lost = np.where(unstated, np.append(targets.lost, np.nan)[nearest], listed.lost)
        listed = replace(listed, lost=lost)
    return Placement(
        replace(listed, xy=origins) if mapped else listed, origins, channels, targets, bool(mapped)
    )


def _from_targets(
    targets: Targets, controls: Locations | None, channels: list[Channel], side: int
) -> Placement:
    """The targets whose crops stay in every field, and then their controls."""
    shifts = np.stack([channel.shifts for channel in channels], 1)
    sizes = np.array([channel.view.movie.shape[::-1] for channel in channels])
    low, high = side / 2 - 1 - shifts.min(0), sizes - side / 2 - shifts.max(0)

    def origins(xy: np.ndarray) -> np.ndarray:
        return np.stack([channel.mapping(xy) for channel in channels], 1) - shifts[0]

    def stays(xy: np.ndarray) -> np.ndarray:
        return ((origins(xy) > low) & (origins(xy) < high)).all((1, 2))

    targets = targets.aside(~stays(targets.xy), "at the edge")
    if not (count := targets.usable.sum()):
        raise InputError(f"no target stays inside the binder's field: {targets.tally()}")
    xy = targets.xy[targets.usable]
    if not controls:
        xy = np.vstack([xy, choose_controls(targets, side, stays)])
    numbers, lost = np.arange(len(xy)) + 1, np.full(len(xy), np.nan)
    lost[:count] = targets.lost[targets.usable]
    picked_at = np.full((len(xy), len(channels)), np.nan)
    listed = Locations(numbers, numbers <= count, origins(xy), picked_at, lost, numbers > 0)
    if controls:
        listed = listed.joined(replace(controls, xy=_origins(controls, channels)))
    return Placement(listed, listed.xy, channels, targets, True)
