"""How far the stage has moved at each frame."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction import imscroll
from spotfuse.extraction.columns import describe, is_path, read_columns
from spotfuse.extraction.frames import Movie


@dataclass(frozen=True)
class Drift:
    name: str
    frames: np.ndarray  # (row,), from 1, ascending
    displacements: np.ndarray  # (row, 2): columns and rows
    note: str | None = None

    def during(self, positions: np.ndarray) -> np.ndarray:
        """(frame, 2), for positions that count from 0."""
        wanted = positions + 1
        if len(missing := np.setdiff1d(wanted, self.frames)):
            remedy = f"--frame-end {missing[0] - 1} uses the frames before it"
            if missing[0] == wanted[0]:
                remedy = "choose frames that it covers with --frame-start and --frame-end"
            raise InputError(
                f"{self.name} has no row for frame {missing[0]} (its {len(self.frames)} rows run "
                f"from frame {self.frames[0]} to {self.frames[-1]}); {remedy}"
            )
        return self.displacements[np.searchsorted(self.frames, wanted)]

    def when_picked(self, picked_at: np.ndarray) -> np.ndarray:
        """(aoi, 2): the displacement that each listed position already includes."""
        stated = ~np.isnan(picked_at)
        if len(missing := np.setdiff1d(picked_at[stated], self.frames)):
            raise InputError(f"AOIs were picked at frame {missing[0]:g}, which {self.name} lacks")
        included = np.zeros((len(picked_at), 2))
        included[stated] = self.displacements[np.searchsorted(self.frames, picked_at[stated])]
        return included


def read_drift(source: Any, movie: Movie, axes: str | None) -> Drift:
    name = describe(source, "drift")
    table = imscroll.read_driftlist(Path(source)) if is_path(source) else None
    if table is not None:
        frames, steps = _by_frame(table[:, 0], table[:, 1:3], name)
        if (gaps := np.diff(frames) > 1).any():
            raise InputError(f"{name} has no step for frame {frames[np.argmax(gaps)] + 1}")
        steps[0] = 0  # there is no earlier frame to step from
        moves = imscroll.to_column_row(np.cumsum(steps, 0), axes, Path(source))
    else:
        found = read_columns(source, "drift", ("frame", "dx", "dy"))
        if found.unit not in (None, "px"):
            raise InputError(f"{name} is in {found.unit}: give the drift in pixels")
        columns = found.values
        pairs = np.stack([columns["dx"], columns["dy"]], -1)
        frames, moves = _by_frame(columns["frame"], pairs, name)
    if frames[0] > 0:
        return Drift(name, frames, moves)
    if frames[-1] >= movie.count:
        raise InputError(
            f"{name} runs from frame 0 to {frames[-1]} but the movie has {movie.count} frames, "
            "so it is unclear which row is the first frame: number them from 1"
        )
    return Drift(name, frames + 1, moves, f"{name} counts from 0: its frame 0 is taken as frame 1")


def _by_frame(numbers: np.ndarray, pairs: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    frames, rows, counts = np.unique(
        imscroll.whole_numbers(numbers, "frame", name), return_index=True, return_counts=True
    )
    if counts.max() > 1:
        raise InputError(f"{name} lists frame {frames[counts > 1][0]} more than once")
    return frames, pairs[rows]
