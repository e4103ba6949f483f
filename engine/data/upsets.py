"""Frames in which the whole field changes for a while, and so say nothing about any molecule.

A flash or a leaking shutter moves every AOI's background. Lost focus takes away every spot, and
then gives it back. Both are measured against a running median, which keeps a lasting step.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from spotfuse.model.camera import Camera

LONGEST = 30  # frames; a longer change is taken for two real steps
FEWEST_AOIS, MOST_AOIS = 6, 64  # that are compared
LIGHT_CHANGE = 0.15  # in the background's log
DIMMED, RECOVERED = 0.5, 0.75  # of the spots' usual contrast
LIGHT_SDS, CONTRAST_SDS = 6.0, 4.0
FEWEST_SPOTS = 5
EDGE = 3  # frames on each side, which show what was there


def features(images: Tensor, usable: Tensor, camera: Camera) -> np.ndarray:
    """(2, frame, channel) of one AOI's screened images: the background and the spots' contrast."""
    pixels = camera.light(images.flatten(0, 1)).view(images.shape)
    corner = max(images.shape[-1] // 4, 1)
    ends = slice(corner), slice(-corner, None)
    corners = torch.stack(
        [pixels[..., rows, cols].mean((-2, -1)) for rows in ends for cols in ends]
    )
    centred = pixels - pixels.mean((-2, -1), keepdim=True)
    # Neighbouring pixels share a spot's light, but not their noise.
    contrast = (centred[..., 1:, :] * centred[..., :-1, :]).mean((-2, -1))
    return torch.stack([corners.median(0).values, contrast]).where(usable, np.nan).cpu().numpy()


def find_upsets(aois: list[np.ndarray], frames: int, channels: int) -> np.ndarray:
    """bool (frame, channel), from some AOIs' `features`."""
    upset = np.zeros((frames, channels), bool)
    for channel in range(channels if len(aois) >= FEWEST_AOIS else 0):
        light, contrast = np.stack(aois, 1)[..., channel].astype(float)
        seen = np.isfinite(light).sum(0) >= max(FEWEST_AOIS, np.isfinite(light).any(1).sum() / 2)
        kept = np.flatnonzero(seen)
        if len(kept) > 2 * EDGE:
            upset[kept, channel] = changed = _light_changes(light[:, kept])
            kept = kept[~changed]
            for run in _spots_vanish(contrast[:, kept]):
                upset[kept[run], channel] = True
    return upset


def _running_median(values: np.ndarray) -> np.ndarray:
    return np.median(sliding_window_view(np.pad(values, LONGEST, "edge"), 2 * LONGEST + 1), -1)


def _jitter(values: np.ndarray) -> float:
    """The sd from one frame to the next, were it Normal."""
    return float(np.median(abs(np.diff(values)))) / 0.954 if len(values) > 1 else 0.0


def _light_changes(light: np.ndarray) -> np.ndarray:
    """One aggregate can move the AOIs' mean, and where photons are few their median moves in whole
    counts. So both must change."""
    light = light[np.isfinite(light).any(1)]
    levels = []
    for middle in (np.nanmedian, np.nanmean):
        typical = abs(middle(light, 1, keepdims=True)).clip(1e-30)
        levels.append(np.log(middle(light / typical, 0).clip(1e-3)))
    by_median, by_mean = (
        abs(level - _running_median(level)) > max(LIGHT_CHANGE, LIGHT_SDS * _jitter(level))
        for level in levels
    )
    return by_median & by_mean


def _spots_vanish(contrast: np.ndarray) -> Iterator[slice]:
    """A wash takes the spots away too, but those that follow come slowly and to other places."""
    bright = max(np.nanquantile(contrast, 0.95), 1e-30)
    contrast = np.nan_to_num(contrast / bright).clip(-1, 1)  # lest one aggregate decide
    field = contrast.mean(0)
    usual, noise = _running_median(field), _jitter(field)
    ends = np.flatnonzero(np.diff(field < RECOVERED * usual, prepend=False, append=False))
    for start, stop in ends.reshape(-1, 2):
        if start == 0 or stop == len(field) or field[start:stop].min() >= DIMMED * usual[start]:
            continue
        before = contrast[:, max(start - EDGE, 0) : start].mean(1)
        after, during = contrast[:, stop : stop + EDGE].mean(1), field[start:stop].min()
        lost = min(before.mean(), after.mean()) - during
        error = max(before.std(), after.std(), contrast[:, start - 1].std()) / len(before) ** 0.5
        sudden = field[stop] - field[max(stop - 2, start)] > DIMMED * usual[start]
        held = np.minimum(before, after) > 2.5 * contrast[:, start:stop].min(1).clip(0.1)
        same = held.sum() >= FEWEST_SPOTS and np.cov(before, after)[0, 1] > 0.7 * before.var()
        chance = CONTRAST_SDS * noise / min(stop - start, 4) ** 0.5
        beyond_chance = usual[start] - max(during, 0) > chance  # no spots are fewer than none
        if beyond_chance and (
            (same and lost > 2 * error) or (sudden and lost > CONTRAST_SDS * error)
        ):
            yield slice(start, stop)
