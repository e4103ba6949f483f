"""TIFF movies: plain, ImageJ, OME and Micro-Manager, in one file or several."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from spotfuse.errors import InputError
from spotfuse.extraction import micro_manager, ome, units
from spotfuse.extraction.frames import Movie, Plane, Scale, read_raw_planes, written_bytes
from spotfuse.extraction.libraries import read_as
from spotfuse.extraction.stacks import Layout, Stack, choose, count_planes, movies_of

_PLAIN = "or read its pages in order with --axes TYX, and --stride for its channels"


def open_tiff(
    paths: Sequence[Path], name: str, layout: Layout, join_stacks: bool = True
) -> list[Movie]:
    """One movie per channel, from files that follow one another in time."""
    stacks: list[Stack] = []
    seen: set[Path] = set()
    remaining = layout
    for path in map(Path.resolve, paths):
        if path in seen:
            continue
        stack, remaining = _read_stack(path, layout)
        if stacks and _is_raw(stack) != _is_raw(stacks[0]):
            raise InputError(f"{path} and {paths[0]} differ in compression")
        stacks.append(stack)
        seen.update(plane.path for plane in stack.planes if plane)
        if stack.damage:
            break
    movies = movies_of(stacks, name, remaining)
    if not join_stacks and movies[0].count > len(stacks) > 1:
        raise InputError(
            f"{name} holds several stacks, which may be separate movies: name one, "
            f"or join them with a pattern such as '{Path(name) / '*'}{paths[0].suffix}'"
        )
    return movies


def _is_raw(stack: Stack) -> bool:
    """A Plane locates the pixels if so, else their page."""
    return stack.read is not _decode_pages


def _decode_pages(planes: Iterable[Plane]) -> Iterator[np.ndarray]:
    for path, run in groupby(planes, key=lambda plane: plane.path):
        with _opened(path) as (file, _):
            for plane in run:
                file.filehandle.seek(plane.position)
                yield tifffile.TiffPage(file, index=0).asarray(maxworkers=1)


@contextmanager
def _opened(
    path: Path, **options: Any
) -> Iterator[tuple[tifffile.TiffFile, list[logging.LogRecord]]]:
    """tifffile logs damage and carries on with fewer frames, so its log is collected."""
    records: list[logging.LogRecord] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        records.append(record)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(collect)
    try:
        with read_as(path, "a TIFF movie"), tifffile.TiffFile(path, **options) as file:
            yield file, records
    finally:
        logger.removeFilter(collect)


def _read_stack(path: Path, layout: Layout) -> tuple[Stack, Layout]:
    """The stack, and what of the layout is still to be applied to it."""
    with _opened(path) as (file, records):
        if not file.pages:
            raise InputError(f"{path} is truncated: it holds no image")
        if file.is_mmstack and "Frames" in micro_manager.summary_of(file):
            return micro_manager.read_stack(file, path, layout.position), layout
        if (file.micromanager_metadata or {}).get("MajorVersion", 0) >= 2:
            if stack := micro_manager.read_ndtiff(file, path):
                return stack, layout
            if not layout.axes:
                index = micro_manager.NDTIFF_INDEX
                raise InputError(f"{path} is NDTiff, but no {index} lists it: restore it, {_PLAIN}")
            file.is_ndtiff = False
        elif "Frames" in micro_manager.summary_of(file) and not (file.is_ome or layout.axes):
            raise InputError(f"{path} is truncated or has lost its index: copy it again, {_PLAIN}")
        if not file.is_ome:
            return _read_series(file, path, layout, records)
        xml = ome.whole_xml(path, file.ome_metadata or "")
    with _opened(path, omexml=xml, is_mmstack=False) as (file, records):
        if file.series[0].kind not in ("ome", "imagej", "shaped") and not layout.axes:
            cause = "does not match it" if xml else "is in a companion file that is missing"
            raise InputError(f"the OME metadata of {path} {cause}: restore the files, {_PLAIN}")
        return _read_series(file, path, layout, records)


def _read_series(
    file: tifffile.TiffFile, path: Path, layout: Layout, records: list[logging.LogRecord]
) -> tuple[Stack, Layout]:
    group = [series for series in file.series if not series.keyframe.is_reduced]
    if group[0].kind == "ome":  # one series per stage position
        if layout.position is None:
            group = [s for s in group if any(p and _home(p) == path for p in s.pages)]
            if not group:
                raise InputError(f"the OME metadata of {path} lists other files: restore its name")
        if len(group) > 1:
            group = [group[choose(layout.position, len(group), path, "series", "--position")]]
            layout = layout._replace(position=None)
    stack = _join(group, path)
    count, frame_bytes = len(stack.planes), group[0].keyframe.nbytes
    unwritten = count > 1 and written_bytes(path, frame_bytes) < file.filehandle.size
    # tifffile passes over a page that is all zeros, and falls back on the pages that it finds.
    blank = group[0].kind == "generic" and not all(page.shape for page in file.pages)
    complained = any(record.levelno >= logging.ERROR for record in records)
    claimed = 0 if file.is_ome else int((file.imagej_metadata or {}).get("images", 0))
    if claimed > count or complained or unwritten or blank:
        stack.damage = f"is truncated or damaged after image {count}"
        if not _axes_survive_damage(file, group[0]):
            raise InputError(f"{path} is truncated or damaged, and its frames cannot be placed")
    with suppress(KeyError, IndexError, TypeError, ValueError, ZeroDivisionError):
        _describe(stack, file, group[0])  # the pixels are usable without it
    return stack, layout


def _home(page: Any) -> Path:
    return Path(page.parent.filehandle.path)


def _join(group: list[tifffile.TiffPageSeries], path: Path) -> Stack:
    """There are several series if the movie was written a frame at a time."""
    series, key = group[0], group[0].keyframe
    layouts = {(s.keyframe.shape, s.keyframe.dtype, s.keyframe.is_final) for s in group}
    if len(layouts) != 1 or (len(group) > 1 and any(s.size > key.size for s in group)):
        raise InputError(f"{path} holds {len(group)} separate image series: save one to a file")
    # Unless it is told otherwise, tifffile labels an axis of 3 or 4 as colours, stored in planes.
    planar = series.kind == "shaped" and key.axes == "SYX" and series.dataoffset is not None
    if len(key.shape) != 2 and not planar:
        raise InputError(f"{path} holds colour images, not camera counts")
    if key.dtype is None:
        raise InputError(f"{path} has pixels of an unknown type")
    shape, dtype = (key.imagelength, key.imagewidth), key.dtype.newbyteorder(key.parent.byteorder)
    long = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1]
    if tuple(size for _, size in long[-2:]) != shape:
        raise InputError(f"{path} has axes {series.axes} of sizes {series.shape}: not a movie")
    outer = [("I", len(group))] * (len(group) > 1) + long[:-2]
    axes = "".join(axis for axis, _ in outer).replace("P", "Q").replace("R", "P")
    planes = [plane for each in group for plane in _planes(each, path)]
    read: Any = (
        partial(read_raw_planes, shape=shape, dtype=dtype) if key.is_final else _decode_pages
    )
    return Stack(str(path), axes, tuple(size for _, size in outer), planes, read, shape, dtype)


def _planes(series: tifffile.TiffPageSeries, path: Path) -> list[Plane | None]:
    """Every plane in storage order, with None for those that are missing or cut short."""
    key = series.keyframe
    count = count_planes([series.size * key.samplesperpixel // key.size], path)
    size = key.nbytes // key.samplesperpixel
    planes: list[Plane | None] = [None] * count

    @cache
    def locate(handle: Any) -> tuple[Path, int]:
        home = Path(handle.path)  # a file of one frame may hold a dropped one, saved as zeros
        return home, written_bytes(home, size) if count > 1 else handle.size

    if key.is_final and not series.is_multifile and series.dataoffset is not None:
        # One block of pixels. Past 4 GB, ImageJ describes only the first page.
        home, limit = locate(key.parent.filehandle)
        for index in range(min(count, (limit - series.dataoffset) // size)):
            planes[index] = Plane(home, series.dataoffset + index * size)
        return planes
    page: Any
    for index, page in zip(range(count), series, strict=False):
        if page is None or not page.dataoffsets or not page.dataoffsets[0]:
            continue
        starts = page.dataoffsets
        if key.is_final:
            if starts[-1] - starts[0] != key.dataoffsets[-1] - key.dataoffsets[0]:
                raise InputError(f"{path} stores its frames in different ways: save it again")
            position, end = starts[0], starts[0] + size
        else:
            position, end = page.offset, starts[-1] + page.databytecounts[-1]
        home, limit = locate(page.parent.filehandle)
        if end <= limit:
            planes[index] = Plane(home, position)
    return planes


def _axes_survive_damage(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    """Without its header's axes, a file's interleaved channels would pass for frames."""
    imagej = file.imagej_metadata or {}
    plain = sum(imagej.get(axis, 1) > 1 for axis in ("channels", "slices", "frames")) < 2
    return series.kind == "ome" or (bool(imagej) and plain)


def _describe(stack: Stack, file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> None:
    """Add the times, the scale and the channels' names."""
    if series.kind == "ome":
        ome.describe(stack, file.ome_metadata or "", file.series.index(series))
        return
    imagej, first = file.imagej_metadata or {}, file.pages.first
    stack.certain = imagej.get("mode") == "composite"
    unit = units.seconds(imagej.get("tunit", "s")) or 0
    stack.interval = float(imagej.get("finterval", 0)) * unit or None
    if len(stack.planes) == 1:  # Micro-Manager's file for each frame
        micro_manager.describe(
            stack, [first.tags.valueof(micro_manager.TAG, imagej.get("Info"))], {}
        )
    if "unit" in imagej:
        width, height = (1 / resolution for resolution in first.resolution)
        stack.scale = Scale.of(width, height, imagej["unit"])
