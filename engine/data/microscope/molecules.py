"""Where the molecules are, and when. Spots are rows of (frame, x, y, brightness)."""

import numpy as np
from numpy.random import Generator

from spotfuse.data.microscope.scenes import Scene
from spotfuse.errors import InputError

TICKS = 20  # steps of the molecules' clock in one frame
WARM_UP = 200  # frames, to reach equilibrium
TRIES = 200  # for each place


def spread(random: Generator, cv: float, shape: int | tuple[int, ...]) -> np.ndarray:
    return random.gamma(cv**-2, cv**2, shape) if cv else np.ones(shape)


def places(scene: Scene, random: Generator) -> np.ndarray:
    count, found = scene.targets + scene.controls, np.empty((0, 2))
    for _ in range(TRIES * count * (scene.size > 2 * scene.margin + 1)):
        at = random.uniform(scene.margin, scene.size - 1 - scene.margin, 2)
        if (np.hypot(*(found - at).T) >= scene.spacing).all():
            found = np.vstack([found, at])
        if len(found) == count:
            return found
    raise InputError(f"{count} AOIs {scene.spacing} apart do not fit in {scene.size} pixels")


def states(scene: Scene, random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Bound or not (dye, target, tick), and the tick at which each target is lost."""
    kon, koff = (np.array(rate)[:, None] for rate in (scene.kon, scene.koff))
    warm_up = 0 if scene.start else WARM_UP * TICKS
    lost = random.exponential(size=scene.targets) * TICKS / max(scene.target_loss, 1e-12)
    now, history = np.zeros((len(kon), scene.targets), bool), []
    for tick in range(-warm_up, scene.frames * TICKS):
        on = kon * np.ones(now.shape) * (not 0 <= tick < scene.start * TICKS)
        on[1:] *= np.where(now[0], scene.recruitment, 1.0)
        now = (now ^ (random.random(now.shape) < np.where(now, koff, on) / TICKS)) & (tick < lost)
        history.append(now)
    return np.stack(history[warm_up:], -1), lost


def glowing(scene: Scene, random: Generator, bound: np.ndarray) -> np.ndarray:
    """`bound`, less the binders that have no dye or have bleached. They still fill the target."""
    if scene.labelled == 1 and not scene.bleaching:
        return bound
    arrives = np.diff(bound, prepend=False) & bound
    dark = random.random(bound.shape) < np.where(
        arrives, 1 - scene.labelled, scene.bleaching / TICKS
    )
    arrived, darkened = (
        np.maximum.accumulate(np.where(event, np.arange(bound.shape[-1]), -1), -1)
        for event in (arrives, dark)
    )
    return bound & (darkened < arrived)


def realised_rates(scene: Scene, bound: np.ndarray, lost: np.ndarray) -> list[np.ndarray]:
    """kon and koff (dye,), over the time that targets were there after the start."""
    ticks = np.arange(1, bound.shape[-1])
    watched = (ticks >= scene.start * TICKS) & (ticks < lost[:, None])
    before, switched = bound[..., :-1], np.diff(bound)
    spans = (was & watched for was in (~before, before))
    return [TICKS * (span & switched).sum((1, 2)) / span.sum((1, 2)).clip(1) for span in spans]


def specific(scene: Scene, random: Generator, bound: np.ndarray, at: np.ndarray) -> np.ndarray:
    binding = np.cumsum(np.diff(bound, prepend=False) & bound, -1)
    brightness = spread(random, scene.molecule_cv, (len(bound), binding.max() + 1))
    light = bound * np.take_along_axis(brightness, binding, -1)
    light = light.reshape(len(bound), -1, TICKS).mean(-1)
    target, frame = np.nonzero(light)
    moved = at[target] + random.normal(0, scene.jitter, (len(target), 2))
    return np.column_stack([frame, moved, light[target, frame]])


def nonspecific(scene: Scene, random: Generator) -> np.ndarray:
    dwell = scene.nonspecific_dwell
    first = scene.start or -8 * dwell
    span = scene.frames - first
    count = random.poisson(scene.nonspecific * scene.size**2 / 225 / dwell * span)
    came = first + span * random.random(count)
    left = came + random.exponential(dwell, count)
    begin, end = (np.clip(t, 0, scene.frames).astype(int) for t in (np.floor(came), np.ceil(left)))
    spot = np.repeat(np.arange(count), end - begin)
    frame = np.arange(len(spot)) - np.repeat(np.cumsum(end - begin) - end, end - begin)
    share = np.minimum(left[spot], frame + 1) - np.maximum(came[spot], frame)
    at = random.uniform(0, scene.size - 1, (count, 2))
    brightness = spread(random, scene.molecule_cv, count)
    return np.column_stack([frame, at[spot], brightness[spot] * share])
