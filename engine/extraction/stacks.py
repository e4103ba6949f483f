"""From the planes that a file holds, along any axes, to a movie for each channel."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.frames import MAX_FRAMES, Movie, Scale

MOST_CHANNELS = 4  # an axis in doubt that is longer than this is time


class Layout(NamedTuple):
    """What the user says of a stack."""

    axes: str | None = None
    position: int | None = None  # from 1
    z_slice: int | None = None  # from 1
    pooled: bool = False  # of a dark movie, whose planes all count alike

    def check(self) -> None:
        axes = self.axes
        if axes is not None and not (
            re.fullmatch("[TCZP]*YX", str(axes).upper()) and len(set(axes.upper())) == len(axes)
        ):
            raise InputError(f"--axes takes some of T, C, Z and P, then YX, as in TCYX: {axes!r}")


@dataclass
class Stack:
    """The planes that one file describes. Some may lie in other files."""

    name: str
    axes: str  # before rows and columns: Time, Channel, Z, Position, or any other letter
    sizes: tuple[int, ...]
    planes: Sequence[Any]  # flat: what `read` needs to find each, or None where it is missing
    read: Callable[[Iterable[Any]], Iterator[np.ndarray]]
    shape: tuple[int, int]
    dtype: np.dtype
    times: np.ndarray | None = None  # flat: seconds, or NaN. If None, `interval` spaces the frames
    interval: float | None = None
    channels: list[str] = field(default_factory=list)
    certain: bool = False  # that an axis labelled C holds channels
    scale: Scale | None = None
    damage: str | None = None


def count_planes(sizes: Iterable[int], name: object) -> int:
    if (count := math.prod(sizes)) > MAX_FRAMES:
        raise InputError(f"{name} claims {count} frames, over the limit of {MAX_FRAMES}")
    return count


def scatter(places: Sequence[Sequence[int]], sizes: Sequence[int], values: Iterable) -> list[Any]:
    """A flat grid with each value at its place, and None elsewhere."""
    grid = [None] * count_planes(sizes, "the movie")
    for index, value in zip(np.ravel_multi_index(np.transpose(places), sizes), values, strict=True):
        grid[index] = value
    return grid


def choose(number: int | None, count: int, name: object, what: str, option: str) -> int:
    """The index of the one position or slice to read."""
    if number is None and count == 1:
        return 0
    if not (isinstance(number, Integral) and 1 <= int(number) <= count):
        raise InputError(f"{name} holds {count} {what}: choose one with {option}, counted from 1")
    return int(number) - 1


def _arrange(stack: Stack, layout: Layout, alone: bool) -> np.ndarray:
    """The planes' flat indices, as (frame, channel)."""
    grid = np.arange(count_planes(stack.sizes, stack.name)).reshape(stack.sizes)
    axes = "".join(axis for axis, size in zip(stack.axes, stack.sizes, strict=True) if size > 1)
    found = f"{stack.name} has the axes {axes}YX of sizes {(*grid.squeeze().shape, *stack.shape)}"
    if layout.axes is None:
        grid = grid.squeeze()
        axes = _meaning(axes, grid.shape, stack, layout, alone)
        if not axes and grid.ndim:
            if layout.pooled:
                return grid.reshape(-1, 1)
            examples = "TYX (time) or CYX (channels)" if grid.ndim == 1 else "TCYX (time, channel)"
            raise InputError(f"{found}, whose meaning is unclear: give --axes, such as {examples}")
    else:
        axes = layout.axes.upper()[:-2]
        grid = grid if grid.ndim == len(axes) else grid.squeeze()
        if grid.ndim == len(axes) - 1 and "T" in axes:  # a file with one frame
            grid = np.expand_dims(grid, axes.index("T"))
        if grid.ndim != len(axes):
            raise InputError(f"{found}, which --axes {layout.axes} does not match")
    for axis in "TCPZ":
        if axis not in axes:
            grid, axes = grid[..., None], axes + axis
    grid = grid.transpose([axes.index(axis) for axis in "TCPZ"])
    position = choose(layout.position, grid.shape[2], stack.name, "stage positions", "--position")
    remedy = "--z-slice (or relabel the axes with --axes)"
    depth = choose(layout.z_slice, grid.shape[3], f"{found}, so it", "slices", remedy)
    return grid[:, :, position, depth]


def _meaning(axes: str, sizes: tuple[int, ...], stack: Stack, layout: Layout, alone: bool) -> str:
    """The axes in T, C, Z and P, or nothing if they can be read in two ways."""
    if axes == "P" or (axes == "Z" and layout.z_slice) or (axes == "C" and stack.certain):
        return axes
    if len(axes) == 1:  # programs label a plain stack as time, depth or channels alike
        few = sizes[0] <= MOST_CHANNELS if axes == "C" else alone and sizes[0] == 2 and axes != "T"
        return "" if few else "T"
    if len(axes) == 2 and not {"T", "P"} & set(axes):
        if axes.count("C") == 1 and not layout.z_slice:
            return "CT" if axes[0] == "C" else "TC"
        if not {"C", "Z"} & set(axes) and min(sizes) <= MOST_CHANNELS < max(sizes):
            return "TC" if sizes[0] > sizes[1] else "CT"
    return axes if set(axes) <= set("TCZP") and len(set(axes)) == len(axes) else ""


def movies_of(
    stacks: Sequence[Stack], name: str, layout: Layout, kind: str | None = "tiff"
) -> list[Movie]:
    """One movie per channel, from stacks that follow one another in time."""
    first, damage = stacks[0], stacks[-1].damage
    grids = [_arrange(stack, layout, len(stacks) == 1) for stack in stacks]
    channels = grids[0].shape[1]
    planes: list[list[Any]] = []  # (frame, channel)
    stamps = []
    for stack, grid in zip(stacks, grids, strict=True):
        alike = (stack.shape, stack.dtype, grid.shape[1]) == (first.shape, first.dtype, channels)
        if not alike:
            raise InputError(
                f"{stack.name} and {first.name} differ in frame size, pixel type or channels"
            )
        planes += ([stack.planes[index] for index in row] for row in grid.tolist())
        stamps.append(np.full(grid.shape, np.nan) if stack.times is None else stack.times[grid])
    count = next((index for index, row in enumerate(planes) if None in row), len(planes))
    if count < len(planes):
        damage = f"is truncated: it holds {count} of the {len(planes)} frames that it claims"
    times = np.concatenate(stamps)[:count]
    if len(stacks) == 1 and first.times is None and first.interval:
        times[:] = first.interval * np.arange(count)[:, None]

    def read(channel: int, frames: Iterable[int]) -> Iterator[np.ndarray]:
        return first.read(planes[frame][channel] for frame in frames)

    return [
        Movie(
            name=name,
            count=count,
            shape=first.shape,
            dtype=first.dtype.newbyteorder("="),
            read=partial(read, channel),
            kind=kind,
            channel=first.channels[channel] if len(first.channels) == channels else None,
            times=None if count < 2 or np.isnan(times).all() else times[:, channel],
            interval=first.interval,
            scale=first.scale,
            damage=damage,
        )
        for channel in range(channels)
    ]
