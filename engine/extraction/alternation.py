"""Frames that were taken in turn under different lasers, separated into channels."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.request import Request, as_list, per_channel
from spotfuse.extraction.stacks import MOST_CHANNELS, choose

LONGEST_CYCLE = 50  # frames
_WINDOW = 16  # cycles that are judged together
_FEWEST_CYCLES = 4
_SURE_CYCLES = 8  # over fewer, a blinking molecule could pass for lasers
_FLICKER = 0.02  # a periodic change below this share of the light is harmless
_LASERS = 0.1  # and one above this is no flicker
_SAMPLED_AOIS = 64


class Channels(NamedTuple):
    movies: list[Movie]
    positions: np.ndarray  # (frame, channel): where each frame lies in its movie, from 0
    numbers: np.ndarray  # (frame,) from 1; they count cycles where frames alternate


class _Phase(NamedTuple):
    name: str | None
    positions: np.ndarray


def separate(movies: list[Movie], frames: range, request: Request, notes: list[str]) -> Channels:
    """By the request's stride, or else by the settings that the movies record."""
    found: list[tuple[Movie, np.ndarray]] = []
    for movie in movies:
        phases = _phases(movie, frames, request)
        if wanted := np.ravel([] if request.phases is None else request.phases).tolist():
            what = "kinds of frame" if len(phases) > 1 else "kind of frame without --stride"
            phases = [phases[choose(n, len(phases), movie.name, what, "--phase")] for n in wanted]
        if len(phases) > 1 and not request.stride:
            _check_in_turn(movie, phases)
            names = ", ".join(str(phase.name) for phase in phases)
            notes.append(f"{movie.name} alternates, and was separated into the channels {names}")
        found += [(replace(movie, channel=name), positions) for name, positions in phases]
    found = per_channel(found, max(len(found), len(as_list(request.aois))), "movies")
    lengths = [len(positions) for _, positions in found]
    if not (count := min(lengths)):
        raise InputError(f"frames {frames[0] + 1} to {frames[-1] + 1} hold no whole cycle")
    if max(lengths) > count + 1:  # only a last cycle may be unfinished
        raise InputError(f"the channels have {lengths} frames: choose alike ones with --phase")
    positions = np.stack([positions[:count] for _, positions in found], 1)
    # Kinetics takes a skipped number for a gap, so the numbers count cycles.
    first = positions[:, 0]
    cycle = int(np.diff(first).min()) if count > 1 else request.stride or 1
    return Channels([movie for movie, _ in found], positions, first // cycle + 1)


def _phases(movie: Movie, frames: range, request: Request) -> list[_Phase]:
    # Phases are counted from frame 1, so that a channel does not depend on --frame-start.
    positions, stride = np.arange(frames.stop), request.stride
    if movie.settings and (request.position or not stride):
        fields = np.array([setting.field for setting in movie.settings])
        visited = np.unique(fields if request.position else fields[frames.start : frames.stop])
        field = choose(request.position, len(visited), movie.name, "stage positions", "--position")
        positions = positions[fields[positions] == visited[field]]
    phases = []
    if stride and stride > 1:
        cycles = positions[: len(positions) // stride * stride].reshape(-1, stride)
        if not len(cycles := cycles[cycles[:, 0] >= frames.start]):
            return [_Phase(None, positions[:0])]
        names = [movie.channel and f"{movie.channel} {n + 1}" for n in range(stride)]
        return list(map(_Phase, names, cycles.T))
    chosen = positions[positions >= frames.start]
    if movie.settings and not stride:
        lights = np.array([setting.light for setting in movie.settings])
        groups = [(each, chosen[lights[chosen] == each]) for each in dict.fromkeys(lights.tolist())]
        phases = [_Phase(light, group) for light, group in groups if len(group)]
    return phases if len(phases) > 1 else [_Phase(movie.channel, chosen)]


def _check_in_turn(movie: Movie, phases: list[_Phase]) -> None:
    """Channels share their frames, so each must come once in every cycle."""
    lengths = [len(phase.positions) for phase in phases]
    cycles = np.stack([phase.positions[: min(lengths)] for phase in phases], 1)
    if np.ptp(lengths) > 1 or (cycles[1:].min(1) < cycles[:-1].max(1)).any():
        kinds = "; ".join(
            f"{n}: {name} in {len(at)} frames from {at[0] + 1} to {at[-1] + 1}"
            for n, (name, at) in enumerate(phases[:6], 1)
        )
        raise InputError(
            f"the lasers or filters in {movie.name} change, but do not alternate evenly ({kinds}): "
            "keep one kind with --phase, or choose frames with --frame-start and --frame-end"
        )


def find_stride(images: np.ndarray, offsets: list[float], channels: Channels) -> int | None:
    """The number of lasers that plainly take turns in the crops (aoi, frame, channel, P, P).

    A periodic brightness that could be anything else is refused.
    """
    sample = images[:: -(-len(images) // _SAMPLED_AOIS)]
    light = sample.mean((3, 4), dtype=np.float32) - offsets  # (aoi, frame, channel)
    for channel, movie in enumerate(channels.movies):
        for period in range(2, min(LONGEST_CYCLE, light.shape[1] // _FEWEST_CYCLES) + 1):
            if (trace := _periodic(light[..., channel], period)) is None:
                continue
            cause = f"the brightness of {movie.name} repeats every {period} frames"
            remedy = f"give --stride {period} if lasers alternate, or --stride 1 if they do not"
            cycles = trace[: len(trace) // period * period].reshape(-1, period)
            levels = np.median(cycles, 0)
            if (broken := _first_break(cycles)) is not None:
                frame = channels.positions[broken * period, channel] + 1
                raise InputError(
                    f"{cause}, but not near frame {frame}: choose frames with --frame-start and "
                    f"--frame-end, or {remedy}"
                )
            distinct = np.abs(levels - np.roll(levels, 1)).min() > _LASERS * np.abs(levels).max()
            plain = distinct and period <= MOST_CHANNELS and len(cycles) >= _SURE_CYCLES
            if not plain or len(channels.movies) > 1:
                raise InputError(f"{cause}: {remedy}; --phase chooses among a cycle's frames")
            return period
    return None


def _periodic(light: np.ndarray, period: int) -> np.ndarray | None:
    """The mean trace of AOIs (aoi, frame) that have this period, in any stretch of the movie."""
    # In a split view, one laser brightens the AOIs that the other dims, and the two could cancel.
    cycles = light[:, : light.shape[1] // period * period].reshape(len(light), -1, period)
    patterns = cycles.mean(1) - cycles.mean((1, 2))[:, None]
    agree = patterns @ patterns[np.abs(patterns).sum(1).argmax()] >= 0
    for trace in (light.mean(0), light[agree if agree.mean() < 0.75 else slice(None)].mean(0)):
        count = min(len(trace) // period, _WINDOW)
        starts = np.arange(0, len(trace), count * period // 2).clip(max=len(trace) - count * period)
        windows = trace[starts[:, None] + np.arange(count * period)]
        # Each step within a cycle, against the change from one cycle to the next. A trend or a
        # wash makes no step both up and down, and a few odd frames do not move most cycles.
        steps = np.diff(windows, append=windows[:, -period:][:, :1]).reshape(-1, count, period)
        rise, fall = np.quantile(steps, [0.35, 0.65], axis=1)
        swing = np.minimum(rise.max(1), -fall.min(1))
        noise = np.quantile(np.abs(windows[:, period:] - windows[:, :-period]), 0.75, axis=1)
        least = np.maximum(noise * max(2, 32 / count), _FLICKER * np.abs(windows).max(1))
        if (swing > least).any():
            return trace
    return None


def _first_break(cycles: np.ndarray) -> int | None:
    """Where three cycles in a row lose the pattern, as they do after a frame that was skipped."""
    centred = cycles - cycles.mean(1, keepdims=True)
    strength = np.linalg.norm(centred, axis=1)
    pattern = centred[np.argmax(strength >= np.quantile(strength, 0.75))]
    # A pattern that is shifted by a frame lies 60 degrees or more from this one.
    weak = strength < 0.2 * np.quantile(strength, 0.9)
    lost = weak | (centred @ pattern < 0.6 * strength * np.linalg.norm(pattern))
    runs = np.flatnonzero(lost[:-2] & lost[1:-1] & lost[2:])
    return int(runs[0]) if len(runs) else None
