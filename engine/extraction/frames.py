"""One channel of a movie, as a stream of frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction import units

MAX_FRAMES = 10_000_000
_BLOCK_BYTES = 1 << 16


class Scale(NamedTuple):
    """A movie's calibration."""

    pixel: float  # microns
    unit: str = "um"  # in which ImageJ reports places on it

    @classmethod
    def of(cls, width: Any, height: Any = None, unit: str = "um") -> "Scale | None":
        """None unless the pixels are square, and have a size in a known unit."""
        size = float(width or 0) * (units.microns(unit) or 0)
        square = size > 0 and np.isclose(float(width), float(height or width), 1e-3, 0)
        return cls(size, unit) if square else None


class Setting(NamedTuple):
    """What the microscope was doing during a frame."""

    light: str  # lasers and filter
    field: int  # stage position


@dataclass(frozen=True)
class Movie:
    """`read` yields frames as stored, and may reuse its buffer from one to the next.

    `decode` turns stored pixels into counts. It is separate so that only the crops pay for it.
    """

    name: str
    count: int  # whole frames
    shape: tuple[int, int]  # rows, columns
    dtype: np.dtype  # of the decoded pixels
    read: Callable[[Iterable[int]], Iterator[np.ndarray]]  # takes positions from 0
    decode: Callable[[np.ndarray], np.ndarray] = np.asarray
    kind: str | None = None  # "glimpse" or "tiff": sets the meaning of imscroll's axes
    channel: str | None = None
    times: np.ndarray | None = None  # (frame,) seconds
    interval: float | None = None  # the least that the header allows between frames
    start_time: float | None = None
    scale: Scale | None = None
    settings: Sequence[Setting] = ()  # (frame,), where they are recorded
    damage: str | None = None  # why the frames after `count` cannot be read

    def __post_init__(self) -> None:
        if self.dtype.kind not in "uif":
            raise InputError(f"{self.name} has pixels of type {self.dtype}, not camera counts")
        if self.count < 1:
            raise InputError(f"{self.name} {self.damage or 'holds no frames'}")


class Plane(NamedTuple):
    """Where a frame lies on disk."""

    path: Path
    position: int  # in bytes


def read_raw_planes(
    planes: Iterable[Plane], shape: tuple[int, int], dtype: np.dtype
) -> Iterator[np.ndarray]:
    """Read uncompressed frames into one buffer, which then stays in the processor's cache."""
    frame = np.empty(shape, dtype)
    for path, run in groupby(planes, key=lambda plane: plane.path):
        with open(path, "rb") as file:
            for plane in run:
                file.seek(plane.position)
                if file.readinto(frame.view(np.uint8).data) != frame.nbytes:
                    raise InputError(f"{path} is truncated: it ends inside a frame")
                yield frame


def written_bytes(path: Path, frame_bytes: int) -> int:
    """The file's size, less a tail of zeros as long as a frame.

    A copy that was cut short often has its full size, with zeros for what never arrived.
    """
    size = end = path.stat().st_size
    with open(path, "rb") as file:
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            end = start + len(file.read(end - start).rstrip(b"\0"))
            if end > start:
                break
    # A whole frame's last pixel may end in zero bytes.
    return min(end + 7, size) if size - end >= frame_bytes else size


def select_frames(movies: Sequence[Movie], first: int | None, last: int | None) -> range:
    """The positions, from 0, of frames `first` to `last`, which count from 1."""
    shortest = min(movies, key=lambda movie: movie.count)
    if last is None:
        last = shortest.count
        remedy = f"--frame-end {last} uses the frames up to there"
        for movie in movies:
            if movie.damage:
                raise InputError(f"{movie.name} {movie.damage}; {remedy}")
            if movie.count != last:
                raise InputError(
                    f"the channels differ in length: {movie.name} has {movie.count} frames and "
                    f"{shortest.name} has {last}; {remedy}"
                )
    first = 1 if first is None else first
    if not 1 <= first <= last <= shortest.count:
        raise InputError(
            f"frames {first} to {last} are not a range within {shortest.name}, "
            f"which has frames 1 to {shortest.count}"
        )
    return range(first - 1, last)
