"""Micro-Manager's stacks and NDTiff, read by their indexes.

tifffile's own series find the other files by name, and leave out each frame's time.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from spotfuse.errors import InputError
from spotfuse.extraction.frames import Plane, Scale, read_raw_planes, written_bytes
from spotfuse.extraction.parts import split_parts, tiffs_in
from spotfuse.extraction.stacks import Stack, scatter

NDTIFF_INDEX = "NDTiff.index"
TAG = "MicroManagerMetadata"
_AXES = {"time": "T", "channel": "C", "z": "Z", "position": "P"}
Found = tuple[Plane | None, dict[str, Any]]  # a frame's pixels, and what `_facts` keeps of it


def _facts(metadata: Any) -> dict[str, float]:
    """The few numbers that are used, of the hundreds that each frame carries."""
    facts = {}
    with suppress(ValueError, TypeError, AttributeError):  # the pixels are usable without them
        metadata = json.loads(metadata) if isinstance(metadata, str | bytes) else metadata
        for key in ("ElapsedTime-ms", "Exposure-ms", "Exposure", "PixelSizeUm"):
            facts[key] = float(metadata.get(key, np.nan))
    return facts


def describe(stack: Stack, frames: Sequence[Any], summary: dict[str, Any]) -> None:
    """Add the times and the scale, from each plane's metadata."""
    facts = [_facts(each) for each in frames]
    stack.times = np.array([each.get("ElapsedTime-ms", np.nan) for each in facts]) / 1000
    first = next(filter(None, facts), {})
    # The interval is 0 for "as fast as possible", which is no faster than the exposure.
    spans = [summary.get("Interval_ms"), first.get("Exposure-ms"), first.get("Exposure")]
    longest = max((x for x in spans if isinstance(x, int | float) and x > 1), default=None)
    stack.interval = longest and longest / 1000
    scale = Scale.of(first.get("PixelSizeUm")) or Scale.of(summary.get("PixelSize_um"))
    stack.scale = stack.scale or scale


def _stack(
    file: tifffile.TiffFile, axes: str, sizes: Sequence[int], found: dict[tuple, Found]
) -> Stack:
    path, key = Path(file.filehandle.path), file.pages.first
    if len(key.shape) != 2 or key.dtype is None or not key.is_final:
        raise InputError(f"{path} holds colour or compressed images, not camera counts")
    shape, dtype = (key.shape[0], key.shape[1]), key.dtype.newbyteorder(file.byteorder)
    cells: list[Found] = [
        cell or (None, {}) for cell in scatter(list(found), sizes, found.values())
    ]
    paths = {plane.path for plane, _ in cells if plane}
    ends = {each: written_bytes(each, key.nbytes) for each in paths}
    planes = [p if p and p.position + key.nbytes <= ends[p.path] else None for p, _ in cells]
    read = partial(read_raw_planes, shape=shape, dtype=dtype)
    stack = Stack(str(path), axes, tuple(sizes), planes, read, shape, dtype, certain=True)
    describe(stack, [facts for _, facts in cells], summary_of(file))
    return stack


def summary_of(file: tifffile.TiffFile) -> dict[str, Any]:
    return (file.micromanager_metadata or {}).get("Summary", {})


def read_stack(file: tifffile.TiffFile, path: Path, position: int | None) -> Stack:
    """The stage position in this file, unless `position` chooses one."""
    summary = summary_of(file)
    own = _index(path, summary)
    sizes = [int(summary.get(key, 1)) for key in ("Channels", "Slices", "Frames", "Positions")]
    wanted = {place[3] for place in own} if position is None else {position - 1}
    indexes = {path: own}
    if sum(place[3] in wanted for place in own) < np.prod(sizes[:3]) * len(wanted):
        indexes = _acquisition(path, summary, own)
    found: dict[tuple, Found] = {}
    for part, index in indexes.items():
        with tifffile.TiffFile(part) as opened:
            for place, offset in index.items():
                if place[3] in wanted:
                    found[place] = _page(opened, part, offset)
    places = [place for index in indexes.values() for place in index]
    sizes = np.maximum(sizes, np.max(places, 0) + 1).tolist()
    if position is None and len(wanted) == 1:
        found, sizes[3] = {(*place[:3], 0): cell for place, cell in found.items()}, 1
    stack = _stack(file, "CZTP", sizes, found or {(0, 0, 0, 0): (None, {})})
    stack.channels = [str(name) for name in summary.get("ChNames", [])]
    return stack


def _index(path: Path, summary: dict[str, Any]) -> dict[tuple, int]:
    """(channel, slice, frame, position) -> its page's offset; empty in another acquisition."""
    with open(path, "rb") as file, suppress(ValueError, KeyError):
        header = tifffile.read_micromanager_metadata(file, {"Summary", "IndexMap"})
        if header["Summary"] == summary:
            return {tuple(row[:4]): row[4] for row in header["IndexMap"].tolist() if row[4]}
    return {}


def _acquisition(path: Path, summary: dict[str, Any], own: dict) -> dict[Path, dict[tuple, int]]:
    """The files of one acquisition share their summary, whatever they are now called."""
    others = {each: _index(each, summary) for each in tiffs_in(path.parent) if each != path}
    indexes = {path: own} | {each: index for each, index in others.items() if index}

    def overlap() -> bool:
        return sum(map(len, indexes.values())) > len(set().union(*indexes.values()))

    if overlap():  # there are copies, so the names must decide
        parts = split_parts(path, numbered=True)
        indexes = {each: index for each, index in indexes.items() if each in parts}
    if overlap():
        raise InputError(f"files beside {path} repeat its frames: give each movie its own folder")
    return indexes


def _page(file: tifffile.TiffFile, path: Path, offset: int) -> Found:
    try:
        file.filehandle.seek(offset)
        page = tifffile.TiffPage(file, index=0)
        return Plane(path, page.dataoffsets[0]), _facts(page.tags.valueof(TAG))
    except (tifffile.TiffFileError, IndexError):  # past the end of a truncated file
        return None, {}


def read_ndtiff(file: tifffile.TiffFile, path: Path) -> Stack | None:
    """None if no index lists this file."""
    index = path.with_name(NDTIFF_INDEX)
    entries = list(tifffile.read_ndtiff_index(index)) if index.exists() else []
    if path.name not in {entry[1] for entry in entries}:
        return None
    if len({entry[3:7] for entry in entries}) > 1:
        raise InputError(f"the frames in {index} differ in size or pixel type")
    values: dict[str, dict[Any, int]] = {}  # for each axis, where each of its values lies
    for axis in dict.fromkeys(axis for entry in entries for axis in entry[0]):
        seen: list[Any] = list(dict.fromkeys(entry[0].get(axis, 0) for entry in entries))
        if all(isinstance(value, int) for value in seen):
            seen.sort()
        if axis == "time":  # a number that is skipped is a frame that is missing
            values[axis] = {value: value - seen[0] for value in seen}
        else:
            values[axis] = {value: place for place, value in enumerate(seen)}
    found: dict[tuple, Found] = {}
    unlisted = False
    for name, run in groupby(entries, key=lambda entry: entry[1]):
        part, listed = path.with_name(name), list(run)
        if not part.exists():
            continue
        with tifffile.TiffFile(part) as opened:
            unlisted |= len(opened.pages) > len(listed)
            for axes, _, start, *_, text_start, text_bytes, _ in listed:
                opened.filehandle.seek(text_start)
                place = tuple(places[axes.get(axis, 0)] for axis, places in values.items())
                found[place] = Plane(part, start), _facts(opened.filehandle.read(text_bytes))
    sizes = [max(places.values()) + 1 for places in values.values()]
    stack = _stack(file, "".join(_AXES.get(axis, "Q") for axis in values), sizes, found)
    stack.channels = [name for name in values.get("channel", ()) if isinstance(name, str)]
    stack.damage = f"has frames that its truncated {NDTIFF_INDEX} omits" if unlisted else None
    return stack
