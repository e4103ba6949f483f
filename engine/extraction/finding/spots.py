"""The spots in a picture, and their sightings through a movie, with nothing to set."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from spotfuse.extraction.finding.noise import TILE, fixed_pattern, noise_map, skewed
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.progress import tracked
from spotfuse.kernels.blocks import share_out

# Signal to noise. Pure noise passes the first in one of ten pictures of 256 x 256 pixels. Sightings
# may be false more often, since only those that recur are used.
SURE, LIKELY, CLEAR = 5.0, 4.2, 8.0
WIDTHS = (0.55, 5.0)  # of a spot, as an sd in pixels
SMALLEST_FIELD = 8
_RING = 4.5 * np.exp(2j * np.pi * np.arange(12) / 12)  # in widths: where a spot's light has ended
_LONGEST_MEAN, _PATTERN_FRAMES, _BATCH = 16, 32, 8  # frames


class Spots(NamedTuple):
    xy: np.ndarray  # (spot, 2): column and row
    peak: np.ndarray  # counts above the background
    snr: np.ndarray  # the peak over its error from the background's noise
    margin: np.ndarray  # by how much that passes the threshold
    error: np.ndarray  # the sd of x and of y
    size: np.ndarray  # about the log of the area over that of a spot of the given width
    stretch: np.ndarray  # complex; its modulus is about the log of the axes' squared ratio

    def take(self, rows: np.ndarray) -> "Spots":
        return Spots(*(column[rows] for column in self))


def find_spots(pictures: Sequence[np.ndarray], width: float, snr: float = SURE) -> list[Spots]:
    """The pictures are alike, so the noise is measured in one of them."""
    one = np.asarray(pictures[len(pictures) // 2], np.float32)
    if min(one.shape) < SMALLEST_FIELD:
        return [Spots(np.empty((0, 2)), *np.empty((len(Spots._fields) - 1, 0)))] * len(pictures)
    search = partial(_search, width, noise_map(one, width), skewed(snr, one, width))
    return share_out(search, pictures)


def _search(width: float, noise: np.ndarray, threshold: float, picture: np.ndarray) -> Spots:
    from spotfuse.extraction.finding import kernels as k

    image, half = np.array(picture, np.float32, order="C"), math.ceil(3 * width)
    taps = np.exp(-0.5 * (np.arange(-half, half + 1) / width) ** 2)
    ring = np.rint(width * np.c_[_RING.real, _RING.imag]).astype(np.int64)
    gain = math.sqrt(math.pi) * width  # a spot's snr is its peak times this, over a pixel's noise
    found, count = np.zeros((image.size // 32, len(k.COLUMNS))), np.zeros(1, np.int64)
    least = (0.9 * threshold / (2 * gain) * noise).astype(np.float32)
    k.peaks(image, (taps / taps.sum()).astype(np.float32), ring, least, found, count)
    found = found[: count[0]]
    found[:, k.NOISE] = noise[tuple(found[:, [k.Y, k.X]].T.astype(int) // TILE)]
    k.fit(image, found, width, half)
    signal, scatter = gain * found[:, k.PEAK], found[:, [k.NOISE, k.MISFIT]].max(1)
    # A hot pixel or a cosmic ray explains more by itself than a spot does.
    kept = (signal > threshold * scatter) & (signal > found[:, k.SPIKE])
    found, signal, scatter = found[kept], signal[kept], scatter[kept]
    xx, yy, xy = found[:, [k.XX, k.YY, k.XY]].T
    return Spots(
        found[:, [k.X, k.Y]],
        found[:, k.PEAK],
        signal / found[:, k.NOISE],
        signal / found[:, k.NOISE] - threshold,
        math.sqrt(2) * width * scatter / signal,
        (xx + yy) / 2,
        xx - yy + 2j * xy,
    )


def _pooled(pictures: Sequence[np.ndarray], width: float) -> Spots:
    found = [find_spots([picture], width)[0] for picture in pictures]
    return Spots(*map(np.concatenate, zip(*found, strict=True)))


def typical(values: np.ndarray, spots: Spots) -> float:
    """A median that neither a few bright aggregates nor many specks near the noise can take."""
    return float(np.quantile(values, 0.5, weights=np.sqrt(spots.snr), method="inverted_cdf"))


def is_empty(spots: Spots, pixels: int) -> bool:
    """Noise alone may pass the threshold, but not by much."""
    return bool(spots.margin.sum() < 4 + pixels / 1e5)


def learn_width(pictures: Sequence[np.ndarray]) -> tuple[float, Spots]:
    """The typical spot's width, and the pictures' spots at that width."""
    trials = [(width, _pooled(pictures, width)) for width in (1.4, 0.8, 2.5)]
    width, spots = max(trials, key=lambda trial: trial[1].margin.clip(0, 20).sum())
    for _ in range(5):
        if not len(spots.xy) or abs(size := np.clip(typical(spots.size, spots), -1, 1)) < 0.03:
            break
        # A Gaussian whose variance is r times the template's has the size 2 (r - 1) / (r + 1).
        width = float(np.clip(width * math.sqrt((2 + size) / (2 - size)), *WIDTHS))
        spots = _pooled(pictures, width)
    return width, spots.take(np.full(len(spots.xy), width < WIDTHS[1]))  # else uneven light


def means(movie: Movie, positions: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """The mean of each run of `length` of these frames."""
    frames = map(movie.decode, movie.read(positions.tolist()))
    for first in frames:
        total, count = first.astype(np.float32), 1
        for frame in islice(frames, length - 1):
            total += frame
            count += 1
        if not np.isfinite(total.sum()):
            known = np.isfinite(total)
            total[~known] = np.median(total[known]) if known.any() else 0
        yield total / count if count > 1 else total


def without_pattern(movie: Movie, positions: np.ndarray) -> Movie:
    """What is fixed to the chip would hold back the drift, and pass for targets in a long mean."""
    if min(movie.shape) < SMALLEST_FIELD:
        return movie
    sample = positions[:: -(-len(positions) // _PATTERN_FRAMES)]
    pattern = fixed_pattern(next(means(movie, sample, len(sample))))

    def read(wanted: Iterable[int]) -> Iterator[np.ndarray]:
        return (movie.decode(frame) - pattern for frame in movie.read(wanted))

    return replace(movie, read=read, decode=np.asarray) if pattern.any() else movie


class Sightings(NamedTuple):
    """The spots of a movie, in order of time. A step is a frame, or a few that were averaged."""

    step: np.ndarray  # (sighting,)
    xy: np.ndarray  # (sighting, 2)
    error: np.ndarray  # (sighting,)
    times: np.ndarray  # (step,): its middle, as an index into the frames that were searched
    width: float

    def take(self, rows: np.ndarray) -> "Sightings":
        return self._replace(step=self.step[rows], xy=self.xy[rows], error=self.error[rows])

    def at_steps(self, path: np.ndarray) -> np.ndarray:
        """(frame, 2) -> (step, 2)"""
        return resampled(path, np.arange(len(path)), self.times)


def resampled(path: np.ndarray, times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(wanted, times, axis) for axis in path.T], -1)


def _exposure(movie: Movie, positions: np.ndarray) -> tuple[int, float]:
    """The fewest frames whose mean shows the spots clearly (0 if none does), and their width."""
    best, length = (0, 0, 0.0), 1
    while length <= min(_LONGEST_MEAN, max(len(positions) // 4, 1)):
        starts = np.unique(np.arange(3) * len(positions) // 3)
        sample = np.concatenate([positions[start : start + length] for start in starts])
        width, spots = learn_width(list(means(movie, sample, length)))
        if len(spots.xy) > 1.3 * best[0] and not is_empty(spots, 3 * math.prod(movie.shape)):
            best = len(spots.xy), length, width
            if typical(spots.snr, spots) > CLEAR:
                break
        length *= 2
    return best[1:]


def sight(movie: Movie, positions: np.ndarray, most_steps: int | None = None) -> Sightings:
    """Search these frames, or an even sample of them."""
    movie = without_pattern(movie, positions)
    length, width = _exposure(movie, positions)
    if not length:
        return Sightings(np.empty(0, int), np.empty((0, 2)), np.empty(0), np.zeros(1), width)
    runs = np.split(np.arange(len(positions)), range(length, len(positions), length))
    if most_steps and len(runs) > most_steps:
        runs = [runs[i] for i in np.linspace(0, len(runs) - 1, most_steps).astype(int)]
    pictures = means(movie, positions[np.concatenate(runs)], length)
    stream, xy, errors = (
        iter(tracked(pictures, len(runs), f"finding spots in {movie.name}")),
        [],
        [],
    )
    while batch := list(islice(stream, _BATCH)):
        for spots in find_spots(batch, width, LIKELY):
            xy.append(spots.xy)
            errors.append(spots.error)
    steps = np.repeat(np.arange(len(runs)), list(map(len, xy)))
    times = np.array([run.mean() for run in runs])
    return Sightings(steps, np.concatenate(xy), np.concatenate(errors), times, width)
