"""Each channel's offset, and each pixel's, from a dark box, dark movies or the user's word."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spotfuse.data import Dataset
from spotfuse.data.camera.pattern import dark_maps
from spotfuse.data.camera.survey import Survey
from spotfuse.data.dataset import as_offset
from spotfuse.errors import InputError
from spotfuse.extraction.cropping import Box, Crops, DarkPixels
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.movies import open_movies
from spotfuse.extraction.request import Request, per_channel
from spotfuse.extraction.stacks import Layout
from spotfuse.kernels import Offset

NOISIER = 1.2
IN_THE_LIGHT = "the offset was measured in the light, so use an unlit --offset-box, or give none"
_SAMPLED_IMAGES = 2000


class Darkness:
    """`counters` take each channel's dark box as its movie is read."""

    def __init__(self, request: Request, opened: list[Movie], movies: list[Movie]) -> None:
        """`opened` are the cameras' movies, and `movies` the channels that they gave."""
        self.movies, self.bin_size = movies, request.bin_size or 1
        self.box = None if request.offset_box is None else Box(*request.offset_box)
        for movie in movies if self.box else ():
            self.box.check_inside(movie)  # type: ignore[union-attr]
        cameras = [[each.read for each in opened].index(movie.read) for movie in movies]

        def by_channel(items: list[Any], what: str) -> list[Any]:
            if len(items) == len(opened) != len(movies):
                return [items[camera] for camera in cameras]
            return per_channel(items, len(movies), what)

        self.given = None
        if request.offset is not None:
            listed = isinstance(request.offset, list | tuple)
            offsets = [*map(as_offset, request.offset if listed else [request.offset])]
            self.given = by_channel(offsets, "offsets")
        darks, self.gains = _open(request.dark_movie, "dark movie"), None
        self.darks = [tuple(darks)] * len(movies)  # several for one camera are pooled
        if darks and len(opened) > 1:
            self.darks = by_channel([(each,) for each in darks], "dark movies")
        if gains := _open(request.gain_map, "gain map"):
            self.gains = [*map(_gain_map, by_channel(gains, "gain maps"), movies)]
        self.counters = [DarkPixels() for _ in movies]

    def measure(self, crops: Crops) -> dict[str, Any]:
        """The arguments of `Dataset` that describe the camera."""
        chips: list[np.ndarray | None] = [None] * len(self.movies)
        for c, darks in enumerate(self.darks):
            first = next(n for n, each in enumerate(self.darks) if each is darks)
            if darks and first < c:  # one camera's
                self.counters[c], chips[c] = self.counters[first], chips[first]
            elif darks:
                chips[c] = _chip(darks, self.movies[c], self.counters[c])
        offsets = self.given
        if self.counters[0].means:
            measured = {
                id(each): DarkPixels.pooled([each], self.bin_size) for each in self.counters
            }
            offsets = [measured[id(each)] for each in self.counters]
        found: dict[str, Any] = {"offset": offsets, "corners": crops.corners}
        if offsets and any(chip is not None for chip in chips):
            maps = [_filled(chips[c], offsets[c], movie) for c, movie in enumerate(self.movies)]
            found["pixel_offset"], found["pixel_variance"] = _windows(maps, crops)
        if self.gains:
            found["pixel_gain"] = _windows([gain[None] for gain in self.gains], crops)[0]
        return found

    def pool(self, data: Dataset) -> None:
        """For cosmos, as Tapqir does it: the tail is folded after the channels are added up."""
        if data.channel_offsets and self.counters[0].means:
            distinct = {id(each): each for each in self.counters}
            data.offset = DarkPixels.pooled([*distinct.values()], self.bin_size)

    @property
    def means(self) -> list[np.ndarray]:
        """Of each frame, for each channel's box or each camera's dark movies."""
        distinct = {id(each): each.means for each in self.counters if each.means}
        return [np.array(means) for means in distinct.values()]


def _open(source: Any, what: str) -> list[Movie]:
    if source is None:
        return []
    sources = source if isinstance(source, list | tuple) and np.ndim(source[0]) != 1 else [source]
    if what == "gain map":
        source = [np.asarray(each)[None] if np.ndim(each) == 2 else each for each in sources]
    movies = open_movies(source, Layout(pooled=True))
    if damaged := next((movie for movie in movies if movie.damage), None):
        raise InputError(f"the {what} {damaged.name} {damaged.damage}")
    return movies


def _gain_map(source: Movie, movie: Movie) -> np.ndarray:
    if source.shape != movie.shape or source.count > 1:
        raise InputError(
            f"the gain map {source.name} must be one picture of the movie's size, {movie.shape}, "
            f"but it has {source.count} of {source.shape}"
        )
    gain = source.decode(next(source.read([0]))).astype(np.float32)
    known = np.isfinite(gain) & (gain > 0)
    if known.mean() < 0.9:
        raise InputError(f"the gain map {source.name} must hold positive numbers")
    return np.where(known, gain / np.median(gain[known]), 1)


def _chip(darks: Sequence[Movie], movie: Movie, counter: DarkPixels) -> np.ndarray | None:
    """Count the dark pixels. Returns their maps (2, row, column), if they are the movie's pixels
    and differ among themselves."""
    for dark in darks:
        for frame in dark.read(range(dark.count)):
            counter.add(dark.decode(frame))
    if any(dark.shape != movie.shape for dark in darks):
        return None
    level, usual = np.median(counter.means), iter(counter.usual_frames())
    sums, count = np.zeros((2, *movie.shape)), 0
    for dark in darks:
        for frame in dark.read([n for n in range(dark.count) if next(usual)]):
            pixels, count = dark.decode(frame) - level, count + 1
            sums[0] += pixels
            sums[1] += pixels * pixels
    if count < 2:
        return None
    mean = sums[0] / count
    return dark_maps(mean + level, (sums[1] - count * mean**2).clip(0) / (count - 1), count)


def _filled(chip: np.ndarray | None, offset: Offset, movie: Movie) -> np.ndarray:
    level = np.array([offset.mean, offset.variance], "f4")[:, None, None]
    return np.broadcast_to(level, (2, *movie.shape)) if chip is None else chip


def _windows(chips: list[np.ndarray], crops: Crops) -> np.ndarray:
    """(map, aoi, channel, W, W), from each channel's (map, row, column)."""
    first, windows = crops.corners.min(1).astype(int), []
    steps = np.arange(crops.side + int(np.ptp(crops.corners, axis=1).max()))
    for c, chip in enumerate(chips):
        x, y = ((first[:, c, i, None] + steps).clip(max=chip.shape[2 - i] - 1) for i in (0, 1))
        windows.append(chip[:, y[:, :, None], x[:, None]])
    return np.stack(windows, 2).astype(np.float32)


def check_against_pixels(data: Dataset, overlap: Sequence[str] = ()) -> list[str]:
    """Refuse an offset that is plainly not this camera's, and return the lesser doubts."""
    if data.offset_estimated:
        return []
    rows = np.flatnonzero(data.mask.numpy())
    count = len(rows) * data.shape[1]
    picks = np.random.default_rng(0).choice(count, min(count, _SAMPLED_IMAGES), replace=False)
    sample = data.images.numpy()[rows[picks // data.shape[1]], picks % data.shape[1]]
    doubts, cameras = [*overlap], Survey(data).noises()
    for c, (name, offset) in enumerate(zip(data.channels, data.offsets, strict=True)):
        # Light only adds noise. Differences cancel the background, but keep some of every spot.
        noise = np.sqrt(np.square(np.diff(sample[:, c].astype(np.float32))).mean() / 2)
        level, spread = sample[:, c].mean(dtype=float), offset.variance**0.5
        comparison = f"its mean is {offset.mean:.1f}, and that of the AOIs in {name} is {level:.1f}"
        if noise and level < offset.mean - max(spread, noise / 2):
            raise InputError(f"the offset is above the pixels: {comparison}")
        if noise and spread > NOISIER * noise:
            raise InputError(
                f"{IN_THE_LIGHT}: its sd is {spread:.3g}, but the AOIs' only {noise:.3g}"
            )
        if level < offset.mean + spread / 2:
            if overlap:
                raise InputError(f"{IN_THE_LIGHT}: {overlap[0]}; {comparison}")
            doubts.append(f"the offset may have been measured in the light: {comparison}")
        elif cameras[c].estimated:
            doubts.append(
                f"the noise in {name} points to an offset of {cameras[c].offset:.4g}, not "
                f"{offset.mean:.4g}, and the adaptive model will go by the noise"
            )
    return doubts


def check_box_is_clear(box: Box, crops: Crops, numbers: np.ndarray) -> list[str]:
    """AOIs lie in the lit field, so a dark box should meet none."""
    corners, start = crops.corners[:, 0], np.array([box.x, box.y])
    meets = ((corners > start - crops.side) & (corners < start + box.size)).all(-1).any(-1)
    if not meets.any():
        return []
    return [f"the dark box overlaps AOI {numbers[meets][0]}, so it may not be dark"]
