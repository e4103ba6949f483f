"""Opening what comes with a movie: the targets' picture, the beads, and mapping files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction import imscroll
from spotfuse.extraction.alternation import Channels
from spotfuse.extraction.columns import describe, is_path, read_columns
from spotfuse.extraction.finding.mapping import Mapping, fit_mapping, match
from spotfuse.extraction.finding.spots import is_empty, learn_width, means, sight
from spotfuse.extraction.finding.stage import Track, follow
from spotfuse.extraction.finding.targets import Targets, locate_targets
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.matlab import is_mat, read_matrix
from spotfuse.extraction.movies import open_movies
from spotfuse.extraction.request import Request
from spotfuse.extraction.stacks import Layout, choose

PAIR_COLUMNS = ("target_x", "target_y", "x", "y")
WORST_RESIDUAL, _MARGIN = 1.0, 8.0  # pixels
_BEAD_FRAMES, _PICTURE_FRAMES = 20, 256  # the most that are used


def open_pictures(source: Any, what: str, layout: Layout | None = None) -> list[Movie]:
    """As `open_movies`, but one picture will do. The movie's `layout` settles any doubt."""
    if is_path(source):
        try:
            movies = open_movies(source, Layout(pooled=True))
        except InputError:
            movies = open_movies(source, layout)
    elif isinstance(source, list | tuple) and all(map(is_path, source)):
        return [movie for each in source for movie in open_pictures(each, what, layout)]
    else:
        source = source[None] if getattr(source, "ndim", 0) == 2 else source
        movies = [replace(movie, name=what) for movie in open_movies(source)]
    if damaged := next((movie for movie in movies if movie.damage), None):
        raise InputError(f"{damaged.name} {damaged.damage}")
    return movies


def cut(movie: Movie, region: Any) -> tuple[Movie, np.ndarray]:
    """A half by its name, or (x, y, width, height), as a movie; and its corner (2,)."""
    if region is None:
        return movie, np.zeros(2, int)
    height, width = movie.shape
    halves = {
        "left": (0, 0, width // 2, height),
        "right": (width // 2, 0, width - width // 2, height),
        "top": (0, 0, width, height // 2),
        "bottom": (0, height // 2, width, height - height // 2),
    }
    try:
        parts = region.split(",") if isinstance(region, str) else region
        x, y, w, h = map(int, halves.get(str(region), parts))
    except (TypeError, ValueError):
        raise InputError(
            f"the targets' region is left, right, top, bottom or X,Y,WIDTH,HEIGHT, not {region!r}"
        ) from None
    if not (0 <= x < x + w <= width and 0 <= y < y + h <= height):
        raise InputError(
            f"the targets' region reaches outside {movie.name}, "
            f"whose frames are {width} wide and {height} high"
        )

    def read(positions: Iterable[int]) -> Iterator[np.ndarray]:
        return (frame[y : y + h, x : x + w] for frame in movie.read(positions))

    return replace(movie, shape=(h, w), read=read), np.array([x, y])


class Filmed(NamedTuple):
    """The targets' own channel."""

    movie: Movie
    corner: np.ndarray  # (2,): of its part of the frame
    positions: np.ndarray  # (frame,)
    throughout: bool  # one for each frame of the binder

    @property
    def box(self) -> np.ndarray:
        return np.array([self.corner, self.corner + self.movie.shape[::-1]]) - 0.5

    def search(self) -> tuple[Targets, Track | None]:
        """The targets, and their drift if they were filmed throughout."""
        track = follow(sight(self.movie, self.positions), len(self.positions))
        track = track._replace(path=track.path * track.moves)
        targets = locate_targets(self.movie, self.positions, track.path, self.corner)
        return targets, track if self.throughout else None


def _channel(movies: list[Movie], wanted: int | str | None) -> int:
    if wanted in (names := [movie.channel for movie in movies]) and wanted is not None:
        return names.index(str(wanted))
    number: Any = int(wanted) if str(wanted).isdecimal() and wanted is not None else wanted
    what = "channels" if len(movies) > 1 else "channel without --stride or --axes"
    return choose(number, len(movies), movies[0].name, what, "--target-channel")


def open_channel(
    source: Any, channel: int | str | None, what: str, layout: Layout | None = None
) -> Movie:
    movies = open_pictures(source, what, layout)
    return movies[_channel(movies, channel)]


def open_targets(request: Request, channels: Channels) -> tuple[Filmed | None, Channels]:
    """The targets' channel if there is one, and the binders'. A movie's only channel is both."""
    movies, positions, numbers = channels
    if request.targets is not None:
        layout = Layout(request.axes, request.position, request.z_slice)
        movie = open_channel(
            request.targets, request.target_channel, "the targets' picture", layout
        )
        throughout = movie.count == movies[0].count
        at = positions[:, 0] if throughout else np.arange(min(movie.count, _PICTURE_FRAMES))
    elif request.target_channel is not None or request.target_region is not None:
        index = _channel(movies, request.target_channel)
        movie, at, throughout = movies[index], positions[:, index], True
        rest = [other for other in range(len(movies)) if other != index] or [index]
        channels = Channels([movies[other] for other in rest], positions[:, rest], numbers)
    else:
        return None, channels
    return Filmed(*cut(movie, request.target_region), at, throughout and len(at) > 1), channels


def _beads_in(picture: np.ndarray, name: str) -> np.ndarray:
    spots = learn_width([picture])[1]
    if len(spots.xy) < 3 or is_empty(spots, picture.size):
        raise InputError(f"too few beads were found in {name}: it is blank, or shows under three")
    return spots.xy[np.argsort(-spots.snr)]


def map_beads(source: Any, channels: int, targets: np.ndarray | None) -> list[Mapping]:
    """From pictures of the targets' channel and then the binders', or one of a split view.

    There, the `targets` (target, 2) show which part is theirs. One mapping may serve every channel.
    """
    movies = open_pictures(source, "the bead picture")
    name = " and ".join(dict.fromkeys(movie.name for movie in movies))
    if len(movies) == 1 and movies[0].count in (2, channels + 1):
        pictures = list(means(movies[0], np.arange(movies[0].count), 1))
    else:
        frames = [np.arange(min(movie.count, _BEAD_FRAMES)) for movie in movies]
        pictures = [next(means(m, at, len(at))) for m, at in zip(movies, frames, strict=True)]
    if len(pictures) not in (1, 2, channels + 1):
        raise InputError(
            f"{name} holds {len(pictures)} channels: give the targets' and then each binder's"
        )
    first, *others = (
        _beads_in(picture, f"picture {number} of {name}" if len(pictures) > 1 else name)
        for number, picture in enumerate(pictures, 1)
    )
    if not others and targets is not None and len(targets):
        inside = ((first > targets.min(0) - _MARGIN) & (first < targets.max(0) + _MARGIN)).all(1)
        first, others = first[inside], [first[~inside]]
    if not others or len(others[0]) < max(3, len(first) / 4):
        raise InputError(
            f"{name} shows one channel: give the targets' and then the binder's, "
            "or --target-region for a split view"
        )
    found = []
    for other in others:
        if not (mapping := match(first, other)):
            raise InputError(
                f"no mapping fits {name}: its {len(first)} beads in the targets' channel and "
                f"{len(other)} in the binder's are not the same pattern"
            )
        found.append(_checked(mapping, name))
    return found


def _checked(mapping: Mapping, name: str) -> Mapping:
    if mapping.residual > WORST_RESIDUAL:
        raise InputError(
            f"no mapping fits {name}: its {len(mapping.pairs)} pairs miss by "
            f"{mapping.residual:.1f} pixels (rms), and over {WORST_RESIDUAL:g} is refused"
        )
    return replace(mapping, source=name)


def read_mapping(source: Any, imscroll_axes: str | None) -> Mapping:
    """imscroll's file, or a table of places in both channels. Either is fitted afresh."""
    if isinstance(source, Mapping):
        return replace(source, source=source.source or "the given mapping")
    name = describe(source, "mapping")
    if is_path(source) and not Path(source).is_file():
        raise InputError(f"{source}: no such file")
    if is_path(source) and is_mat(path := Path(source)):
        table = read_matrix(path, "mappingpoints", "fitparmvector")
        if table.shape == (2, 3):  # (x2, y2) = table @ (x1, y1, 1)
            grid = 1 + 250.0 * np.argwhere(np.ones((3, 3)))
            places = np.c_[grid, grid @ table[:, :2].T + table[:, 2]]
        elif table.shape[1] == 12:  # the columns of an AOI list, for each field
            places = table[:, [2, 3, 8, 9]]
        else:
            raise InputError(
                f"the mapping in {name} has the shape {table.shape}, unlike imscroll's"
            )
        if not np.isfinite(places).all():
            raise InputError(f"the mapping in {name} holds NaN or infinity")
        places = imscroll.to_column_row(places.reshape(-1, 2) - 1, imscroll_axes, path)
    else:
        columns = read_columns(source, "mapping", PAIR_COLUMNS).values
        places = np.stack([columns[each] for each in PAIR_COLUMNS], -1)
    return _checked(fit_mapping(places.reshape(-1, 2, 2)), name)
