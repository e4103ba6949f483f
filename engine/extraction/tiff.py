"""TIFF movies: plain, ImageJ, OME and Micro-Manager, in one file or several."""

import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from spotfuse.errors import InputError
from spotfuse.extraction.frames import MAX_FRAMES, Movie, Plane, read_raw_planes

_SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "msec": 1e-3, "\u00b5s": 1e-6, "min": 60, "h": 3600}


@dataclass
class _Stack:
    """The frames that one file describes. Some may lie in other files."""

    planes: np.ndarray  # (frame, channel) of Plane, or None where a frame is missing
    shape: tuple[int, int]
    dtype: np.dtype  # as stored
    raw: bool  # a Plane locates the pixels if so, else their page
    damage: str | None = None
    times: np.ndarray | None = None  # (frame, channel)
    channels: list[str] = field(default_factory=list)

    @property
    def layout(self) -> tuple:
        return self.shape, self.dtype, self.raw, self.planes.shape[1]


def open_tiff(paths: Sequence[Path], name: str) -> list[Movie]:
    """One movie per channel, from files that follow one another in time."""
    stacks: list[_Stack] = []
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() in seen:
            continue
        stack = _read_stack(path)
        if stacks and stack.layout != stacks[0].layout:
            raise InputError(f"{path} and {paths[0]} differ in frame size, pixel type or channels")
        stacks.append(stack)
        seen.update(plane.path for plane in stack.planes.flat if plane)
        if stack.damage:
            break
    first, damage = stacks[0], stacks[-1].damage
    planes = np.concatenate([stack.planes for stack in stacks])
    count = sum(1 for _ in takewhile(all, planes))
    if count < len(planes):
        damage = f"is truncated: it holds {count} of the {len(planes)} frames that it claims"
    times = first.times if len(stacks) == 1 else None
    return [
        Movie(
            name=name,
            count=count,
            shape=first.shape,
            dtype=first.dtype.newbyteorder("="),
            read=partial(_read_frames, first, planes[:, channel]),
            kind="tiff",
            channel=first.channels[channel] if len(first.channels) == planes.shape[1] else None,
            times=None if times is None else times[:count, channel],
            damage=damage,
        )
        for channel in range(planes.shape[1])
    ]


def _read_frames(stack: _Stack, planes: np.ndarray, frames: range) -> Iterator[np.ndarray]:
    chosen = planes[frames.start : frames.stop]
    if stack.raw:
        yield from read_raw_planes(chosen, stack.shape, stack.dtype)
        return
    for path, run in groupby(chosen, key=lambda plane: plane.path):
        with _opened(path) as (file, _):
            for plane in run:
                file.filehandle.seek(plane.position)
                yield tifffile.TiffPage(file, index=0).asarray(maxworkers=1).reshape(stack.shape)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[tifffile.TiffFile, list[logging.LogRecord]]]:
    """tifffile logs damage and carries on with fewer frames, so its log is collected."""
    records: list[logging.LogRecord] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        records.append(record)
        return False

    logger = logging.getLogger("tifffile")
    with open(path, "rb"):  # a missing file gets the usual error
        logger.addFilter(collect)
    try:
        with tifffile.TiffFile(path) as file:
            yield file, records
    except InputError:
        raise
    except Exception as error:  # tifffile and its codecs raise many types
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{path} cannot be read as a TIFF movie: {cause}") from None
    finally:
        logger.removeFilter(collect)


def _read_stack(path: Path) -> _Stack:
    with _opened(path) as (file, records):
        if not file.pages:
            raise InputError(f"{path} is truncated: it holds no image")
        group = _series_of(file, path)
        key = group[0].keyframe
        if key.samplesperpixel > 1 or len(key.shape) != 2:
            raise InputError(f"{path} holds colour images, not camera counts")
        if key.dtype is None:
            raise InputError(f"{path} has pixels of an unknown type")
        dtype = np.dtype(file.byteorder + key.dtype.char)
        grid = np.concatenate([_plane_grid(series, path) for series in group])
        stack = _Stack(grid, key.shape, dtype, key.is_final)
        complained = any(record.levelno >= logging.ERROR for record in records)
        if claimed_planes(file) > grid.size or complained:
            stack.damage = f"is truncated or damaged after frame {len(grid)}"
            if not axes_survive_damage(file, group[0]):
                raise InputError(f"{path} is truncated or damaged, and its frames cannot be placed")
        stack.times, stack.channels = times_and_channels(file, group[0], grid)
        return stack


def _series_of(file: tifffile.TiffFile, path: Path) -> list[tifffile.TiffPageSeries]:
    """The series that make up the movie: several if it was written a frame at a time."""
    group = [series for series in file.series if not series.keyframe.is_reduced]
    if len(group) > 1 and group[0].kind == "ome":  # one series per stage position
        group = [s for s in group if any(page and page.parent is file for page in s.pages)]
    layouts = {(s.keyframe.shape, s.keyframe.dtype, s.keyframe.is_final) for s in group}
    if len(layouts) != 1 or (len(group) > 1 and any(s.size > s.keyframe.size for s in group)):
        raise InputError(f"{path} holds {len(group)} separate image series: save one to a file")
    return group


def _plane_grid(series: tifffile.TiffPageSeries, path: Path) -> np.ndarray:
    """The series' planes as (frame, channel)."""
    if not series.axes.endswith("YX") or series.shape[-2:] != series.keyframe.shape:
        raise InputError(f"{path} has axes {series.axes} of sizes {series.shape}: not a movie")
    sizes = series.shape[:-2]
    grid = _planes(series, path).reshape(sizes)
    axes = "".join(axis for axis, size in zip(series.axes[:-2], sizes, strict=True) if size > 1)
    grid = grid.squeeze()
    if "R" in axes:  # Micro-Manager's stage positions: take the one in this file
        here = path.resolve()
        positions = [
            planes
            for planes in np.moveaxis(grid, axes.index("R"), 0)
            if any(plane and plane.path == here for plane in planes.flat)
        ]
        if len(positions) != 1:
            raise InputError(f"{path} holds {len(positions)} stage positions: save one to a file")
        grid, axes = positions[0], axes.replace("R", "")
    if len(axes) < 2:  # programs label a plain stack as time, depth or channels alike
        return grid.reshape(-1, 1)
    if len(axes) > 2 or axes.count("C") != 1:
        raise InputError(
            f"{path} has axes {series.axes} of sizes {series.shape}, "
            "but a movie has only time, channels, rows and columns"
        )
    return np.moveaxis(grid, axes.index("C"), 1)


def _planes(series: tifffile.TiffPageSeries, path: Path) -> np.ndarray:
    """Every plane in storage order, with None for those that are missing or cut short."""
    key = series.keyframe
    count = series.size // key.size
    if count > MAX_FRAMES:
        raise InputError(f"{path} claims {count} frames, over the limit of {MAX_FRAMES}")
    planes = np.full(count, None)
    if key.is_final and not series.is_multifile and series.dataoffset is not None:
        # One block of pixels. Past 4 GB, ImageJ describes only the first page.
        handle = key.parent.filehandle
        home = Path(handle.path).resolve()
        for index in range(min(count, (handle.size - series.dataoffset) // key.nbytes)):
            planes[index] = Plane(home, series.dataoffset + index * key.nbytes)
        return planes
    homes: dict[str, Path] = {}
    page: Any
    for index, page in zip(range(count), series, strict=False):
        if page is None or not page.dataoffsets or not page.dataoffsets[0]:
            continue
        handle, starts = page.parent.filehandle, page.dataoffsets
        if handle.path not in homes:
            homes[handle.path] = Path(handle.path).resolve()
        if key.is_final:
            if starts[-1] - starts[0] != key.dataoffsets[-1] - key.dataoffsets[0]:
                raise InputError(f"{path} stores its frames in different ways: save it again")
            position, end = starts[0], starts[0] + key.nbytes
        else:
            position, end = page.offset, starts[-1] + page.databytecounts[-1]
        if end <= handle.size:
            planes[index] = Plane(homes[handle.path], position)
    return planes


def split_parts(path: Path) -> list[Path]:
    """All the files of a movie that Micro-Manager split as NAME, NAME_1, NAME_2, ..."""
    parts = re.fullmatch(r"(.*_MMStack.*?)((?:\.ome)?\.tif)", path.name)
    if not parts:
        return [path]
    stem, suffix = parts.groups()
    base = re.sub(r"_[1-9]\d*$", "", stem)
    if path.with_name(base + suffix).exists():
        stem = base
    pattern = re.compile(re.escape(stem) + r"_([1-9]\d*)" + re.escape(suffix))
    found = (pattern.fullmatch(other.name) for other in path.parent.iterdir())
    last = max((int(match[1]) for match in found if match), default=0)
    files = [path.with_name(stem + suffix)]
    for number in range(1, last + 1):
        files.append(path.with_name(f"{stem}_{number}{suffix}"))
        if not files[-1].exists():
            raise InputError(f"{files[-1]}, a part of the movie, is missing")
    return files


def claimed_planes(file: tifffile.TiffFile) -> int:
    """What the header promises. tifffile falls back on the pages that it finds."""
    summary = _summary(file)
    if "Frames" in summary:
        return int(summary["Frames"]) * int(summary.get("Channels", 1))
    return 0 if file.is_ome else int((file.imagej_metadata or {}).get("images", 0))


def axes_survive_damage(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    """Without its header's axes, a file's interleaved channels would pass for frames."""
    if imagej := file.imagej_metadata:
        plain = sum(imagej.get(axis, 1) > 1 for axis in ("channels", "slices", "frames")) < 2
        if plain:
            return True
    return series.kind in ("mmstack", "ome")


def times_and_channels(
    file: tifffile.TiffFile, series: tifffile.TiffPageSeries, planes: np.ndarray
) -> tuple[np.ndarray | None, list[str]]:
    """Seconds as (frame, channel), if every frame has a time, and the channels' names."""
    frames, channels = planes.shape
    try:
        if series.kind == "mmstack":
            times, names = _micro_manager_times(series, planes), _summary(file).get("ChNames", [])
        elif series.kind == "ome":
            times, names = _ome(file, file.series.index(series), frames, channels)
        else:
            imagej = file.imagej_metadata or {}
            step = float(imagej.get("finterval", 0)) * _SECONDS[imagej.get("tunit", "s")]
            times, names = _evenly_spaced(step, frames, channels), []
    except (KeyError, IndexError, TypeError, ValueError, ElementTree.ParseError):
        return None, []  # the pixels are usable without them
    usable = np.isfinite(times).all() and (np.diff(times, axis=0) > 0).all() and frames > 1
    return times if usable else None, [str(name) for name in names if name]


def _summary(file: tifffile.TiffFile) -> dict[str, Any]:
    return (file.micromanager_metadata or {}).get("Summary", {})


def _evenly_spaced(step: float, frames: int, channels: int) -> np.ndarray:
    return np.outer(np.arange(frames) * step, np.ones(channels))


def _ome(file: tifffile.TiffFile, image: int, frames: int, channels: int) -> tuple[Any, list]:
    pixels = ElementTree.fromstring(file.ome_metadata or "").findall(".//{*}Pixels")[image]

    def seconds(element: ElementTree.Element, name: str) -> float:
        return float(element.get(name, "nan")) * _SECONDS[element.get(f"{name}Unit", "s")]

    times = np.full((frames, channels), np.nan)
    for plane in pixels.findall("{*}Plane"):
        times[int(plane.get("TheT", 0)), int(plane.get("TheC", 0))] = seconds(plane, "DeltaT")
    if np.isnan(times).any():
        times = _evenly_spaced(seconds(pixels, "TimeIncrement"), frames, channels)
    return times, [channel.get("Name") for channel in pixels.findall("{*}Channel")]


def _micro_manager_times(series: tifffile.TiffPageSeries, planes: np.ndarray) -> np.ndarray:
    """Each page carries its own time stamp, in a tag."""
    wanted = {plane: index for index, plane in np.ndenumerate(planes) if plane}
    paths = {plane.path.name: plane.path for plane in wanted}
    times = np.full(planes.shape, np.nan)
    pages = (page for page in series if page is not None and page.offset)
    for name, run in groupby(pages, key=lambda page: page.parent.filename):
        if name not in paths:
            continue
        with tifffile.TiffFile(paths[name]) as file:
            for page in run:
                index = wanted.get((paths[name], page.dataoffsets[0]))
                if index is not None:
                    file.filehandle.seek(page.offset)
                    tags = tifffile.TiffPage(file, index=0).tags["MicroManagerMetadata"].value
                    times[index] = float(tags["ElapsedTime-ms"]) / 1000
    return times
