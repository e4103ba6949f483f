"""What is taken from each frame as the movie streams past: the AOIs, and the dark pixels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.progress import tracked
from spotfuse.kernels import Offset

KEPT_WEIGHT = 0.995
STRAY_SHARE = 0.25  # of the frames at the commonest level
MAX_FRACTIONAL_VALUES = 2048
_BLOCK_PIXELS = 1 << 18
FIELD_FRAMES = 10  # averaged for the check picture


class Box(NamedTuple):
    """A square: the column and row of its top-left pixel, from 0, and its side."""

    x: int
    y: int
    size: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.size), slice(self.x, self.x + self.size)

    def check_inside(self, movie: Movie) -> None:
        height, width = movie.shape
        if self.size < 1:
            raise InputError(f"the dark box's size must be positive, not {self.size}")
        if not (0 <= self.x <= width - self.size and 0 <= self.y <= height - self.size):
            raise InputError(
                f"the dark box (x {self.x}, y {self.y}, size {self.size}) reaches outside "
                f"{movie.name}, whose frames are {width} wide and {height} high"
            )


class DarkPixels:
    """Counts each value over all but the stray frames, in bounded memory."""

    def __init__(self) -> None:
        self.means: list[float] = []  # one per frame added
        self._levels: list[int | None] = []  # likewise; None for a constant frame
        self._constant = _Tally()
        self._by_level: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._noise = 0.0  # of a pixel, which is the unit of the levels

    def add(self, pixels: np.ndarray) -> None:
        self.means.append(mean := float(pixels.mean(dtype=float)))
        if not np.isfinite(mean):
            raise InputError("the dark pixels hold NaN or infinity")
        self._levels.append(None)
        if pixels.min() == pixels.max():
            return self._constant.add(pixels)
        self._noise = self._noise or float(abs(np.diff(pixels.ravel().astype(float))).mean())
        self._levels[-1] = level = round(mean / self._noise)
        self._by_level[level].add(pixels)

    def _usual_levels(self) -> list[int]:
        """A frame is stray if it is constant and others are not, or if few are near its level."""
        levels = self._by_level
        near = {a: sum(levels[b].frames for b in (a - 1, a, a + 1) if b in levels) for a in levels}
        return [a for a in levels if near[a] >= STRAY_SHARE * max(near.values())]

    @classmethod
    def pooled(cls, counters: "Sequence[DarkPixels]", bin_size: int) -> Offset:
        total = _Tally()
        for each in counters:
            usual = [each._by_level[level] for level in each._usual_levels()]
            constant = sum(tally.frames for tally in usual) < STRAY_SHARE * each._constant.frames
            for tally in [each._constant, *usual] if constant else usual:
                total.merge(*tally.histogram())
        return _merge_bins(*_fold_tail(*total.histogram()), bin_size)

    def usual_frames(self) -> list[bool]:
        usual = set(self._usual_levels())
        return [level in usual for level in self._levels]


class _Tally:
    def __init__(self) -> None:
        self.frames = 0
        self._pending: list[np.ndarray] = []
        self._values: np.ndarray = np.empty(0)
        self._counts: np.ndarray = np.empty(0)
        self._step = 0.0

    def add(self, pixels: np.ndarray) -> None:
        self.frames += 1
        self._pending.append(pixels.flatten())
        if len(self._pending) * pixels.size >= _BLOCK_PIXELS:
            self._count_pending()

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        if self._pending:
            self._count_pending()
        return self._values, self._counts

    def _count_pending(self) -> None:
        pixels = np.concatenate(self._pending)
        self._pending.clear()
        if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
            counts = np.bincount(pixels)
            self.merge(np.flatnonzero(counts), counts[counts > 0])
        else:
            self.merge(*np.unique(pixels, return_counts=True))

    def merge(self, values: np.ndarray, counts: np.ndarray) -> None:
        values, counts = np.append(self._values, values), np.append(self._counts, counts)
        if not self._step and (values % 1).any() and len(set(values)) > MAX_FRACTIONAL_VALUES:
            # Processed movies can have as many values as pixels: round to a fine grid.
            low, high = np.percentile(np.unique(values), [25, 75])
            self._step = 2 ** np.floor(np.log2((high - low) / 32))
        if self._step:
            values = np.rint(values / self._step) * self._step
        self._values, inverse = np.unique(values, return_inverse=True)
        self._counts = np.bincount(inverse, counts)


def _fold_tail(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the top 0.5% of the weight to the last entry below it."""
    cumulative = np.cumsum(counts) / counts.sum()
    # The median always stays: else a constant box has no entry, or only that of a dead pixel.
    kept = max(np.count_nonzero(cumulative <= KEPT_WEIGHT), np.count_nonzero(cumulative < 0.5) + 1)
    return values[:kept], np.add.reduceat(counts, np.arange(kept))


def _merge_bins(values: np.ndarray, counts: np.ndarray, bin_size: int) -> Offset:
    """Leave the first entry alone, and merge each later run into its middle entry."""
    starts = np.append(0, np.arange(1, len(values), bin_size))
    lengths = np.diff(starts, append=len(values))
    return Offset(values[starts + lengths // 2], np.add.reduceat(counts, starts))


@dataclass(frozen=True)
class Crops:
    """Where each crop lies. Positions are (column, row), from 0, with centres on the integers."""

    targets: np.ndarray  # (aoi, frame, channel, 2), in the field
    corners: np.ndarray  # the same shape: each crop's first pixel
    side: int

    @classmethod
    def around(cls, targets: np.ndarray, side: int) -> "Crops":
        return cls(targets, np.rint(targets - (side - 1) / 2), side)  # ties to even, as in Tapqir

    def take(self, rows: np.ndarray) -> "Crops":
        return self if rows.all() else Crops(self.targets[rows], self.corners[rows], self.side)

    def departures(self, movies: list[Movie], positions: np.ndarray) -> dict[int, str]:
        """The rows of the AOIs that leave the field, each with where and when it first does."""
        limits = np.array([movie.shape[::-1] for movie in movies]) - self.side  # (channel, 2)
        beyond = self.corners > limits
        outside = beyond | (self.corners < 0)
        reasons = {}
        for row in np.flatnonzero(outside.reshape(len(outside), -1).any(1)).tolist():
            frame, channel, axis = np.argwhere(outside[row])[0].tolist()
            edges = ("top", "bottom") if axis else ("left", "right")
            edge = edges[int(beyond[row, frame, channel, axis])]
            number = positions[frame, channel] + 1
            reasons[row] = f"its crop crosses the {edge} edge in frame {number}"
            if len(movies) > 1:
                reasons[row] += f" of channel {channel + 1}"
        return reasons


def crop_movie(
    movie: Movie,
    frames: Sequence[int],
    corners: np.ndarray,
    images: np.ndarray,
    box: Box | None,
    dark: DarkPixels,
) -> np.ndarray:
    """Fill `images` (aoi, frame, P, P) from `corners` (aoi, frame, 2), and count the dark box.

    Returns the mean of the first frames.
    """
    side = images.shape[-1]
    columns, rows = np.ascontiguousarray(corners.transpose(2, 1, 0), np.intp)  # (frame, aoi)
    field = np.zeros(movie.shape, np.float32)
    for index, frame in enumerate(tracked(movie.read(frames), len(frames), "cutting out the AOIs")):
        stored = _windows(frame, side)[rows[index], columns[index]].view(frame.dtype)
        pixels = movie.decode(stored).astype(images.dtype, copy=False)
        images[:, index] = pixels.reshape(-1, side, side)
        if box:
            dark.add(movie.decode(frame[box.slices]))
        if index < FIELD_FRAMES:
            field += movie.decode(frame)
    return field / min(len(frames), FIELD_FRAMES)


def _windows(frame: np.ndarray, side: int) -> np.ndarray:
    """Every possible crop, as (top, left, row of the crop).

    A row of pixels is one opaque item, which NumPy gathers faster than the pixels themselves.
    """
    height, width = frame.shape
    row_bytes, pixel_bytes = width * frame.itemsize, frame.itemsize
    return np.ndarray(
        (height - side + 1, width - side + 1, side),
        np.dtype((np.void, side * pixel_bytes)),
        buffer=np.ascontiguousarray(frame),
        strides=(row_bytes, pixel_bytes, row_bytes),
    )
