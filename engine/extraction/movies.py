"""Open whatever the user calls a movie."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction import ome
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.glimpse import HEADER, open_glimpse
from spotfuse.extraction.libraries import read_as
from spotfuse.extraction.micro_manager import NDTIFF_INDEX
from spotfuse.extraction.parts import in_order, matching, split_parts, tiffs_in
from spotfuse.extraction.stacks import MOST_CHANNELS, Layout, Stack, count_planes, movies_of
from spotfuse.extraction.tiff import open_tiff
from spotfuse.extraction.vendors import READERS, read_vendor_stack


def open_movies(source: Any, layout: Layout | None = None) -> list[Movie]:
    """One `Movie` per channel, from a path, an array-like of frames, or a list of those."""
    layout = layout or Layout()
    layout.check()
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), layout)
    if isinstance(source, list | tuple) and source and _is_movie(source[0]):
        _check_not_expanded([Path(item) for item in source if isinstance(item, str | os.PathLike)])
        return [movie for item in source for movie in open_movies(item, layout)]
    return _open_array(source, layout)


def _check_not_expanded(paths: list[Path]) -> None:
    """A shell turns a pattern without quotes into its files, which would pass for channels."""
    files = {path for path in paths if path.is_file()}
    series = len(files) > MOST_CHANNELS and len({re.sub(r"\d+", "", str(f)) for f in files}) == 1
    if series or any(len(files.intersection(split_parts(file))) > 1 for file in files):
        raise InputError(
            f"{paths[0]}, {paths[1]}, ... look like parts of one movie, but each name is a "
            "channel: put the pattern in quotes"
        )


def _is_movie(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        return True
    return hasattr(item, "__len__") and len(item) > 0 and np.ndim(item[0]) >= 2


def _open_path(path: Path, layout: Layout) -> list[Movie]:
    if path.name in (HEADER, NDTIFF_INDEX) or path.suffix == ".glimpse":
        path = path.parent if path.is_file() else path
    if path.is_file():
        if path.suffix.lower() == ome.COMPANION:
            with read_as(path, "an OME companion file"):
                path = ome.first_file(path)
        return _open_files(split_parts(path), path, layout)
    if not path.is_dir():
        if not (matches := matching(path)):
            raise InputError(f"the movie {path} does not exist")
        return _open_files(in_order(matches, path), path, layout)
    if (path / HEADER).exists():
        return [open_glimpse(path)]
    if not (files := tiffs_in(path)):
        raise InputError(f"{path} is not a movie: it holds neither {HEADER} nor TIFF files")
    parts = split_parts(files[0])
    if set(parts) == set(files):
        return open_tiff(parts, str(path), layout)
    return open_tiff(in_order(files, path), str(path), layout, join_stacks=False)


def _open_files(files: list[Path], source: Path, layout: Layout) -> list[Movie]:
    if files[0].suffix.lower() in READERS:
        return movies_of([read_vendor_stack(file) for file in files], str(source), layout)
    return open_tiff(files, str(source), layout)


def _open_array(frames: Any, layout: Layout) -> list[Movie]:
    if not (hasattr(frames, "__len__") and hasattr(frames, "__getitem__")):
        raise InputError(f"a movie is a path or an array of frames, not {type(frames).__name__}")
    if len(frames) == 0:
        raise InputError("the movie holds no frames")
    first = _as_numpy(frames[0])
    if first.ndim < 2 or (first.ndim > 3 and not layout.axes):
        raise InputError(
            "a movie has the axes (frame, row, column) or (frame, channel, row, column), "
            f"but this one has the shape {(len(frames), *first.shape)}"
        )

    sizes, shape = (len(frames), *first.shape[:-2]), (first.shape[-2], first.shape[-1])

    def read(planes: Iterable[int]) -> Iterator[np.ndarray]:
        for plane in planes:
            position, *inner = map(int, np.unravel_index(plane, sizes))
            if layout.axes and hasattr(frames, "shape"):  # its first axis may not be time
                yield np.ascontiguousarray(_as_numpy(frames[position, *inner]))
                continue
            frame = _as_numpy(frames[position])
            if frame.shape != first.shape or not np.can_cast(frame.dtype, first.dtype):
                raise InputError(
                    f"frame {position + 1} is {frame.dtype} of shape {frame.shape}, "
                    f"but frame 1 is {first.dtype} of shape {first.shape}"
                )
            yield np.ascontiguousarray(frame[tuple(inner)], first.dtype)

    planes = range(count_planes(sizes, "the movie"))
    stack = Stack("the movie", "TCQQQ"[: len(sizes)], sizes, planes, read, shape, first.dtype)
    stack.certain = True
    return movies_of([stack], stack.name, layout, kind=None)


def _as_numpy(frame: Any) -> np.ndarray:
    return np.asarray(frame.detach().cpu() if hasattr(frame, "detach") else frame)
