"""The targets in their own channel: where they are, which to set aside, when they leave."""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import shift as shifted
from scipy.spatial import KDTree

from spotfuse.errors import InputError
from spotfuse.extraction.finding.spots import (
    SURE,
    Spots,
    is_empty,
    learn_width,
    means,
    typical,
    without_pattern,
)
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.progress import tracked

APART = 3.0  # widths between two spots that can be told apart
_AMPLE = 60  # a signal to noise that places a spot to a few hundredths of its width
_FIRST_FRAMES, _MOST_FRAMES = 4, 256
_PEERS = 15  # neighbours, whose brightness shows the local light


class Targets(NamedTuple):
    """Every spot in the targets' channel, as it lay in the first frame."""

    xy: np.ndarray  # (spot, 2)
    set_aside: np.ndarray  # (spot,): why it is not used, or ""
    lost: np.ndarray  # (spot,): the number of the first frame without it, or NaN
    width: float  # a spot's sd
    picture: np.ndarray  # the mean of the first frames, rid of drift
    corner: np.ndarray  # (2,): where that lies in the frame
    drift: np.ndarray  # (frame, 2): their displacement since the first frame

    def aside(self, rows: np.ndarray, reason: str) -> "Targets":
        return self._replace(set_aside=np.where(rows & self.usable, reason, self.set_aside))

    @property
    def usable(self) -> np.ndarray:
        return self.set_aside == ""

    def tally(self) -> str:
        reasons, counts = np.unique(self.set_aside[~self.usable], return_counts=True)
        aside = ", ".join(f"{count} {why}" for why, count in zip(reasons, counts, strict=True))
        return f"{self.usable.sum()} of {len(self.xy)} spots; set aside: {aside or 'none'}"


def _best_picture(
    movie: Movie, positions: np.ndarray, path: np.ndarray
) -> tuple[np.ndarray, float, Spots]:
    """The mean of as few first frames as place the spots well, since targets bleach."""
    whole = np.rint(path[:_MOST_FRAMES])  # interpolation would colour the noise
    total, best, clearest, due = np.zeros(movie.shape, np.float32), None, 0.0, _FIRST_FRAMES
    for count, frame in enumerate(means(movie, positions[: len(whole)], 1), 1):
        total += shifted(frame, -whole[count - 1, ::-1], order=0, mode="mirror")
        if count not in (due, len(whole)):
            continue
        width, spots = learn_width([total / count])
        spots = spots._replace(xy=spots.xy - (path[:count] - whole[:count]).mean(0))
        clarity = typical(spots.snr, spots) if len(spots.xy) > 2 else 0.0
        if clarity < clearest and clearest > 3 * SURE:
            break
        best, clearest, due = (total / count, width, spots), clarity, 2 * due
        if clarity > _AMPLE:
            break
    assert best is not None
    return best


def _outlying(values: np.ndarray, errors: np.ndarray | float, least: float) -> np.ndarray:
    """Beyond their errors, and beyond `least`, or up to twice that if all scatter widely."""
    return values > np.maximum(np.clip(3 * np.median(abs(values)), least, 2 * least), 4.5 * errors)


def locate_targets(
    movie: Movie, positions: np.ndarray, path: np.ndarray, corner: np.ndarray
) -> Targets:
    """`path` (frame, 2) is the drift at these frames."""
    picture, width, spots = _best_picture(without_pattern(movie, positions), positions, path)
    if is_empty(spots, picture.size):
        raise InputError(f"no targets were found in {movie.name}: no spot stands out of its noise")
    spots = spots.take(np.lexsort(spots.xy.T))
    xy, tree = spots.xy, KDTree(spots.xy)
    usual = typical(spots.peak, spots)
    # Light is uneven, so a spot's brightness is judged against that of its neighbours.
    sound, logs = spots.take(spots.peak > usual / 3), np.log(spots.peak)
    peers = KDTree(sound.xy).query(xy, range(1, min(_PEERS, len(sound.xy)) + 1))[1]
    brightness = logs - np.median(np.log(sound.peak)[peers], 1)
    faint = brightness < -np.log(np.where(spots.margin > 2, 5, 2))
    size = spots.size - typical(spots.size, spots)
    lean = complex(typical(spots.stretch.real, spots), typical(spots.stretch.imag, spots))
    pairs = tree.query_pairs(APART * width, output_type="ndarray")
    inside = np.minimum(xy, np.subtract(picture.shape[::-1], 1) - xy).min(1)
    targets = Targets(
        xy + corner, np.full(len(xy), ""), np.full(len(xy), np.nan), width, picture, corner, path
    )
    for reason, rows in {
        "faint": faint,
        "at the edge": inside < 2 * width,
        "too close": np.isin(np.arange(len(xy)), pairs[~faint[pairs].any(1)]),
        "elongated": _outlying(abs(spots.stretch - lean), 4 / spots.snr, 0.4),
        "aggregate": _outlying(size, 2 / spots.snr, 0.5) | _outlying(brightness, 0, 1.0),
    }.items():
        targets = targets.aside(rows, reason)
    if not targets.usable.any():
        raise InputError(f"no target in {movie.name} is of use: {targets.tally()}")
    return targets


def _traces(
    movie: Movie, positions: np.ndarray, path: np.ndarray, xy: np.ndarray, width: float
) -> np.ndarray:
    """(target, frame): the matched filter's peak, above the median of the window's four sides."""
    span = np.arange(-math.ceil(3.5 * width), math.ceil(3.5 * width) + 1)
    limits, traces = np.subtract(movie.shape[::-1], 1)[:, None], []
    frames = tracked(movie.read(positions.tolist()), len(path), "watching the targets")
    for frame, shift in zip(frames, path, strict=True):
        cells = np.rint(at := (xy + shift)[..., None]).astype(int) + span  # (target, axis, pixel)
        gx, gy = np.exp(-0.5 * ((cells - at) / width) ** 2).swapaxes(0, 1)
        x, y = cells.clip(0, limits).swapaxes(0, 1)
        windows = movie.decode(frame.take(y[..., None] * frame.shape[1] + x[:, None])).astype(float)
        sides = np.sort(np.c_[windows[:, [0, -1]].mean(2), windows[..., [0, -1]].mean(1)])
        windows -= sides[:, 1:3].mean(1)[:, None, None]
        traces.append((gy[:, None] @ windows @ gx[..., None])[:, 0, 0].astype(np.float32))
    return np.nan_to_num(np.transpose(traces))


def _last_step(trace: np.ndarray) -> float:
    """The index from which a trace stays at zero, or NaN. Blinks and earlier steps are passed."""
    noise, end, level = 1.05 * np.median(abs(np.diff(trace))), 0, 0.0
    while end < len(trace):
        # The likeliest stretch at some level that is followed by nothing.
        sums, counts = np.cumsum(trace[end:], dtype=float), np.arange(1, len(trace) - end + 1)
        last = np.argmax(sums / np.sqrt(counts))
        if end:  # or any later stretch that is lit again, after a blink
            gains = np.cumsum(trace[end:] - level / 4, dtype=float)
            rises = gains - np.minimum.accumulate(np.minimum(gains, 0))
            if rises[last := np.argmax(rises)] * level / 2 < 15 * noise**2 + 1e-30:
                break
        level, end = level or sums[last] / counts[last], end + int(last) + 1
    dark = len(trace) - end
    return end if dark and (level - trace[end:].mean()) * dark**0.5 > 5 * noise else np.nan


def time_losses(movie: Movie, positions: np.ndarray, targets: Targets) -> np.ndarray:
    """(target,): the index of the first of these frames without it, or NaN if it stayed."""
    traces = _traces(movie, positions, targets.drift, targets.xy - targets.corner, targets.width)
    return np.array([_last_step(trace) for trace in traces])
