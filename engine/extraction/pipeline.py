"""From a request to a data set, a frame at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spotfuse.data import Dataset
from spotfuse.data.arrays import require_memory
from spotfuse.data.dataset import check_shape
from spotfuse.errors import InputError
from spotfuse.extraction.alternation import Channels, find_stride, separate
from spotfuse.extraction.cropping import FIELD_FRAMES, Box, Crops, crop_movie
from spotfuse.extraction.darkness import Darkness, check_against_pixels, check_box_is_clear
from spotfuse.extraction.drift import read_drift
from spotfuse.extraction.finding.placement import Placement, place_aois
from spotfuse.extraction.finding.sources import open_targets
from spotfuse.extraction.frames import Movie, select_frames
from spotfuse.extraction.imscroll import UNKNOWN, read_labels
from spotfuse.extraction.locations import Locations, View, first_at_its_place, read_locations
from spotfuse.extraction.movies import open_movies
from spotfuse.extraction.programs import Stated
from spotfuse.extraction.request import Request, as_list, is_off, per_channel
from spotfuse.extraction.stacks import Layout
from spotfuse.files.stamps import unbunched

_POSITION_BYTES = 64  # per image: the target in the field and in its crop, and the crop's corner


@dataclass(frozen=True)
class Extraction:
    """What an extraction saw, beside the data that it made."""

    data: Dataset
    notes: list[str]  # what the user should know, such as which AOIs were dropped and why
    numbers: np.ndarray  # (listed AOI,)
    kept: np.ndarray  # (listed AOI,): False where dropped
    centres: np.ndarray  # (listed AOI, channel, 2): where each lies in `fields`
    fields: list[np.ndarray]  # per channel: the mean of the first frames
    found: Placement
    box: Box | None
    dark_means: list[np.ndarray]  # per channel or dark movie: the mean of each frame


def run(request: Request) -> Extraction:
    """What needs no pixels is checked before the first frame is read."""
    request.check()
    notes: list[str] = []
    opened = open_movies(request.movie, Layout(request.axes, request.position, request.z_slice))
    chosen = select_frames(opened, request.frame_start, request.frame_end)
    filmed, channels = open_targets(request, separate(opened, chosen, request, notes))
    movies, positions, frames = channels
    if request.channel_count not in (None, len(movies)):
        raise InputError(f"{request.channel_count} channels were asked for, but got {len(movies)}")
    names = _channel_names(request.channels, movies)
    dark = Darkness(request, opened, movies)
    box = dark.box

    views = _views(request, movies, notes)
    listed = _read_lists(request, views, notes)
    if listed and request.aois is not None:
        _check_room(request, listed, channels)
    found = place_aois(request, channels, views, filmed, listed, notes)
    listed, origins = found.listed, found.origins
    numbers, added = listed.distinct_numbers()
    if added:
        notes.append(f"the controls reuse on-target AOI numbers, so {added} was added to theirs")
    shape, dtype = _check_room(request, listed, channels)
    crops = Crops.around(origins[:, None] + found.shifts, request.crop_side)
    centres = crops.targets[:, :FIELD_FRAMES].mean(1)
    kept = _inside_field(crops, channels, numbers, listed, notes)
    used = kept & ~np.isin(numbers, list(request.exclude))
    used[used] = first_at_its_place(origins[used], numbers[used], listed.on_target[used], notes)
    crops = crops.take(kept)
    labels = _read_all_labels(request, listed, positions)
    times = _times(movies, positions, request.frame_interval, notes)

    images = np.empty((int(kept.sum()), *shape[1:]), dtype)
    fields = [
        crop_movie(
            movie, positions[:, c].tolist(), crops.corners[:, :, c], images[:, :, c], box, counter
        )
        for c, (movie, counter) in enumerate(zip(movies, dark.counters, strict=True))
    ]
    _check_finite(images, numbers[kept], positions)
    starts = [movie.start_time for movie in movies]
    data = Dataset(
        images,
        crops.targets - crops.corners,
        listed.on_target[kept],
        **dark.measure(crops),
        mask=used[kept],
        labels=None if labels is None else labels[kept],
        aoi_numbers=numbers[kept],
        frame_numbers=frames,
        positions=listed.xy[kept],
        lost=listed.lost[kept] if np.isfinite(listed.lost).any() else None,
        exposures=np.unique(positions[0], return_inverse=True)[1],
        times=times,
        start_time=None if None in starts else np.array(starts),
        channels=names,
        name=request.name,
        priors=request.priors,
    )
    dark.pool(data)
    whole = request.stride is None and len(frames) == len(chosen)
    if whole and (stride := find_stride(images, [each.mean for each in data.offsets], channels)):
        del images, data
        again = run(replace(request, stride=stride))
        note = f"the brightness alternates, so each of every {stride} frames became a channel"
        return replace(again, notes=[f"{note}; --stride 1 prevents that", *again.notes])

    if not data.mask.any():
        raise InputError("every AOI is excluded or leaves the field")
    overlap = check_box_is_clear(box, crops, data.aoi_numbers) if box else []
    notes += check_against_pixels(data, overlap)
    notes = list(dict.fromkeys(notes))  # channels that share a file repeat its notes
    return Extraction(data, notes, numbers, kept, centres, fields, found, box, dark.means)


def _channel_names(given: str | Sequence[str] | None, movies: list[Movie]) -> list[str] | None:
    if given is None:
        found = [movie.channel for movie in movies if movie.channel]
        return found if len(set(found)) == len(movies) else None
    names = [given] if isinstance(given, str) else list(given)
    if not len(names) == len(set(names)) == len(movies):
        raise InputError(f"{len(movies)} channels need as many distinct names, not {names}")
    return names


def _views(request: Request, movies: list[Movie], notes: list[str]) -> list[View]:
    views = []
    sources = per_channel(
        as_list(None if is_off(request.drift) else request.drift), len(movies), "drift lists"
    )
    for movie, source in zip(movies, sources, strict=True):
        axes = request.imscroll_axes or movie.kind
        drift = None if source is None else read_drift(source, movie, axes)
        if drift and drift.note:
            notes.append(drift.note)
        views.append(View(movie, axes, drift))
    return views


def _read_lists(request: Request, views: list[View], notes: list[str]) -> Locations | None:
    stated, listed = Stated(request.aoi_unit, request.aoi_origin, request.pixel_size), None
    if request.aois is not None:
        sources = per_channel(as_list(request.aois), len(views), "AOI lists")
        listed = read_locations(sources, views, stated, notes)
    if request.controls is None:
        return listed
    sources = per_channel(as_list(request.controls), len(views), "control lists")
    controls = read_locations(sources, views, stated, notes, controls=True)
    if not listed:
        return controls
    if len(twice := np.intersect1d(listed.numbers[~listed.on_target], controls.numbers)):
        raise InputError(f"control {twice[0]} is in both the AOI list and the control list")
    return listed.joined(controls)


def _check_room(
    request: Request, listed: Locations, channels: Channels
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and the type of the crops."""
    if len(unknown := np.setdiff1d(list(request.exclude), listed.distinct_numbers()[0])):
        raise InputError(f"cannot exclude AOI {unknown[0]}: the lists have no such number")
    side = request.crop_side
    shape = (len(listed.numbers), *channels.positions.shape, side, side)
    dtype = np.result_type(*(movie.dtype for movie in channels.movies))
    check_shape(shape)
    require_memory(math.prod(shape[:3]) * (side**2 * dtype.itemsize + _POSITION_BYTES), "the crops")
    return shape, dtype


def _inside_field(
    crops: Crops, channels: Channels, numbers: np.ndarray, listed: Locations, notes: list[str]
) -> np.ndarray:
    reasons = crops.departures(channels.movies, channels.positions)
    if len(reasons) == len(numbers):
        height, width = channels.movies[0].shape
        raise InputError(
            f"every AOI leaves the field, which is {width} wide and {height} high "
            f"(AOI {numbers[0]}: {reasons[0]}); are x and y in pixels, and the right way round?"
        )
    for row, reason in reasons.items():
        x, y = listed.xy[row, 0]
        notes.append(f"dropped AOI {numbers[row]} at x {x:.1f}, y {y:.1f}: {reason}")
    return ~np.isin(np.arange(len(numbers)), list(reasons))


def _read_all_labels(
    request: Request, listed: Locations, positions: np.ndarray
) -> np.ndarray | None:
    if request.labels is None and request.control_labels is None:
        return None
    channels = positions.shape[1]
    labels = np.full((len(listed.numbers), *positions.shape), UNKNOWN, np.int8)
    groups = [(request.labels, listed.on_target), (request.control_labels, ~listed.on_target)]
    for sources, rows in groups:
        paths = [None] * channels if sources is None else as_list(sources)
        if len(paths) != channels:
            raise InputError(f"got {len(paths)} label files for {channels} channels")
        for channel, path in enumerate(paths):
            if path is not None:
                labels[rows, :, channel] = read_labels(
                    Path(path), listed.numbers[rows], positions[:, channel]
                )
    return labels


def _times(
    movies: list[Movie], positions: np.ndarray, interval: float | None, notes: list[str]
) -> np.ndarray | None:
    """Seconds since the movie's frame 1, as (frame, channel)."""
    if interval is not None:
        return positions * float(interval)
    stamps = [(movie.times, movie.interval) for movie in movies if movie.times is not None]
    if not stamps:
        return None
    if len(stamps) == len(movies):
        clocks = [unbunched(*pair) for pair in stamps]
        if any(clock is not pair[0] for clock, pair in zip(clocks, stamps, strict=True)):
            notes.append("the time stamps came in bunches, as from a buffer, and were spread out")
        times = np.stack([clock[at] for clock, at in zip(clocks, positions.T, strict=True)], 1)
        times -= min(clock[0] for clock in clocks)
        if np.isfinite(times).all() and (np.diff(times, axis=0) > 0).all():
            return times
    notes.append("the time stamps are incomplete or do not increase, so none were kept")
    return None


def _check_finite(images: np.ndarray, numbers: np.ndarray, positions: np.ndarray) -> None:
    if images.dtype.kind != "f":
        return
    for number, crops in zip(numbers, images, strict=True):
        if not (finite := np.isfinite(crops)).all():
            frame = positions[tuple(np.argwhere(~finite)[0, :2])] + 1
            raise InputError(f"AOI {number} has NaN or infinite pixels in frame {frame}")
