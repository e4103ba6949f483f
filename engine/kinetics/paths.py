"""Whole paths drawn from a fitted chain, and the dwell intervals in them."""

import numpy as np
import pandas as pd

from spotfuse.errors import InputError
from spotfuse.kinetics.fitting import ChainFit
from spotfuse.kinetics.records import Records

MAX_PATH_FRAMES = 500_000_000  # draws x AOIs x frames, at one byte each


def check_draws(records: Records, draws: int, seed: int) -> None:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number from 0 up, not {seed!r}")
    most = max(1, MAX_PATH_FRAMES // records.log_ratio.size)
    if not isinstance(draws, int | np.integer) or not 1 <= draws <= most:
        raise InputError(f"draws must be a whole number from 1 to {most} here, not {draws!r}")


def draw_paths(fit: ChainFit, draws: int, seed: int) -> np.ndarray:
    """(draw, aoi, frame) int8, 1 where bound and -1 past the end: filter, then sample back."""
    records, is_bound = fit.records, fit.chain.is_bound
    # Keyed by name, so that a channel draws alike whether or not the others are analysed.
    random = np.random.default_rng([seed, *records.channel.encode()])
    paths = np.empty((draws, *records.log_ratio.shape), np.int8)
    last = len(records.frames) - 1
    for sweep in fit.sweeps():
        onward = np.ones((len(is_bound), draws, 1))  # chance of the next frame's drawn state
        for frame in range(last, -1, -1):
            total = (sweep.filtered[frame, :, None] * onward).cumsum(axis=0)  # (state, draw, aoi)
            state = (total[:-1] < total[-1] * (1 - random.random(total.shape[1:]))).sum(axis=0)
            paths[:, sweep.rows, frame] = is_bound[state]
            if frame:
                onward = fit.transition[records.clock.kind[frame - 1]][:, state]
    return np.where(records.watched, paths * (records.detected is not False), np.int8(-1))


def interval_table(paths: np.ndarray, records: Records) -> pd.DataFrame:
    """One row per run of `paths` (draw, aoi, frame), with imscroll's code."""
    changes = paths[..., 1:] != paths[..., :-1]
    edge = np.ones((*paths.shape[:2], 1), bool)
    draw, row, first = np.nonzero(np.concatenate([edge, changes], axis=-1))
    last = np.nonzero(np.concatenate([changes, edge], axis=-1))[2]
    bound = paths[draw, row, first]
    opens, closes = first == 0, last == records.ends[row] - 1
    columns = {
        "draw": draw + 1,
        "aoi": records.aois[row],
        "code": np.select([closes, opens], [2 + bound, -2 - bound], bound),
        "bound": bound,
        "first_frame": records.frames[first],
        "last_frame": records.frames[last],
        "frames": _durations(records.frames, first, last).astype(np.int64),
    }
    if records.times is not None:
        columns["seconds"] = _durations(records.times, first, last).round(9)
    return pd.DataFrame(columns)[bound >= 0].reset_index(drop=True)


def survival_curve(intervals: pd.DataFrame, records: Records, state: int) -> pd.Series:
    """Kaplan-Meier: the share of dwells that outlast each duration, of those seen to begin."""
    dwells = intervals[(intervals.bound == state) & (intervals.first_frame > records.frames[0])]
    ended = dwells.code == state
    # A dwell that is cut off had no chance to end in its last frame.
    ticks = (dwells[f"{records.clock.unit}s"] / records.clock.tick).round() - (1 - ended)
    counts = ended.groupby(ticks).agg(["sum", "size"])
    at_risk = counts["size"].iloc[::-1].cumsum().iloc[::-1]
    curve = (1 - counts["sum"] / at_risk).cumprod()
    return curve.set_axis(curve.index * records.clock.tick)


def _durations(stamps: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """A run lasts until the next begins; the last frame lasts a typical step."""
    typical = np.median(np.diff(stamps)) if len(stamps) > 1 else 1
    return np.append(stamps, stamps[-1] + typical)[last + 1] - stamps[first]
