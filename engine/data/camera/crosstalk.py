"""How much of each dye's light appears in each channel, and taking it out again.

Away from the targets the dyes come and go independently. So once the channels are rightly unmixed,
a spot in one says nothing about the light in another at that place. Spots are found on half of the
pixels and the light is measured on the other half, so that the two share no noise.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FAINTEST, BRIGHTEST = 1.5, 8.0  # noise sd between which a spot's say grows
# Light this far from the baseline is the other dye's own: in noise sd, and as a share of the spot.
WINDOW, TOLERANCES = 2.0, np.geomspace(0.5, 0.03, 8).tolist() + [0.03] * 4
CLEAR_OF_TARGET = 3.2  # widths
TARGET_SAY = 0.1  # where dyes may recruit each other, against that of a place elsewhere
USUAL_LEAK = 0.3  # the prior's sd
SURE, HARMLESS = 3.0, 0.002  # standard errors, and a share; a smaller leak is taken for none
MOST_ALIKE = 0.3  # the least determinant. Below it the two "dyes" are one molecule's
BIAS = 0.03  # of a leak, from spots that overlap by chance
PLACES_PER_SPOT = 6
LARGEST = 0.9  # leak, over the light in the dye's own channel
LOBES = 3
MISMATCH = 0.05  # between a spot's shapes in two channels


class Probes(NamedTuple):
    """Blurred light (half, channel, frame, place) about the baseline. Place 0 is the target."""

    light: np.ndarray
    weight: np.ndarray  # (place,)


def _profiles(centres: Tensor, side: int, width: float) -> Tensor:
    return (-(((torch.arange(side) - centres[..., None]) / width) ** 2) / 2).exp()


def probe(light: Tensor, xy: Tensor, stretch: Tensor, on_target: bool) -> Probes:
    """Of one AOI's frames (n, channel, P, P), with NaN for pixels left out. `stretch` (channel, 2)
    is each channel's pixels for one of the first's."""
    side = light.shape[-1]
    width = max(side / 11, 1.0)
    steps = torch.linspace(-1, 1, 7, dtype=xy.dtype) * (side / 2 - 1.5)
    across, down = (
        _profiles(xy[..., i, None] + stretch[:, i, None] * steps, side, width) for i in (0, 1)
    )
    black = (torch.arange(side) + torch.arange(side)[:, None]) % 2 > 0
    used = torch.stack([black, ~black])[:, None, None] & light.isfinite()
    total, count = (down @ each @ across.mT for each in (light.nan_to_num() * used, used.float()))
    blurred = (total / count.clamp(min=1e-3)).flatten(-2).transpose(1, 2).numpy()
    distance = np.hypot(*np.meshgrid(steps, steps)).ravel()
    away = distance > min(CLEAR_OF_TARGET * width, 0.99 * distance.max())
    blurred = blurred - blurred[..., away].mean(-1, keepdims=True)
    elsewhere = blurred[..., away] - blurred[..., away].mean(2, keepdims=True)
    weight = np.r_[TARGET_SAY if on_target else 1, np.ones(away.sum())].astype(np.float32)
    return Probes(np.concatenate([blurred[..., [len(away) // 2]], elsewhere], -1), weight)


def _sd(values: np.ndarray) -> float:
    """From the dark side, which spots leave alone."""
    low, middle = np.quantile(values.ravel()[::11], [0.16, 0.5])
    return float(middle - low or values.std() or 1)


def _leak(
    source: np.ndarray, other: np.ndarray, weight: np.ndarray, aoi: np.ndarray, tolerance: float
) -> tuple[float, float]:
    """How much of `source` is still in `other`, and the standard error. Both are (half, n)."""
    noise, other_noise = _sd(source), _sd(other)
    usual = other.ravel()[::5]
    near = np.exp(-0.5 * (usual / (WINDOW * other_noise)) ** 2)
    baseline = float((near * usual).sum() / near.sum())
    half, at = np.nonzero(source > FAINTEST * noise)
    found, spot, rest = source[half, at], source[1 - half, at], other[1 - half, at] - baseline
    away = rest**2 / ((WINDOW * other_noise) ** 2 + (tolerance * found) ** 2)
    say = weight[at] * (np.minimum(found / noise, BRIGHTEST) - FAINTEST) * np.exp(-away / 2)
    pull, reach = np.bincount(aoi[at], say * rest), float((say * spot).sum())
    stiffness = float((say * spot * (1 - away)).sum())  # of the pull, as the leak changes
    if not (reach > 0 and stiffness > 0):
        return float(pull.sum() / reach) if reach > 0 else 0.0, np.inf
    # One spot shows at several places, so a few spots give more scatter than their own would say.
    scatter = max(np.square(pull).sum(), PLACES_PER_SPOT * np.square(say * rest).sum()) ** 0.5
    scatter *= 1 + 5 * PLACES_PER_SPOT * np.square(say * spot).sum() / reach**2
    return float(pull.sum() / max(stiffness, reach / 1.5)), float(scatter / stiffness)


def learn(probes: list[Probes], together: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each dye's shares (dye, channel) and their standard errors, in the channels that were exposed
    `together` (channel, channel)."""
    channels = len(together)
    unmixing, errors = np.eye(channels), np.where(together, USUAL_LEAK, 0.0)
    pairs = [(d, c) for d, c in permutations(range(channels), 2) if together[d, c] and probes]
    if pairs:
        light = np.concatenate([each.light.reshape(2, channels, -1) for each in probes], -1)
        light = np.ascontiguousarray(light.swapaxes(0, 1))
        weights = [np.tile(each.weight, each.light.shape[2]) for each in probes]
        weight, aoi = np.concatenate(weights), np.arange(len(probes)).repeat([*map(len, weights)])
    for tolerance in TOLERANCES:
        for d, c in pairs:
            leak, errors[d, c] = _leak(light[d], light[c], weight, aoi, tolerance)
            leak = float(
                np.clip(leak / (1 + (errors[d, c].clip(max=0.3) / USUAL_LEAK) ** 2), -1, 1)
            )
            light[c] -= leak * light[d]
            unmixing[:, c] -= leak * unmixing[:, d]
    errors = errors.clip(max=USUAL_LEAK) * (1 - np.eye(channels))
    if np.linalg.det(unmixing / unmixing.diagonal()) < MOST_ALIKE:
        return np.eye(channels), np.where(errors > 0, USUAL_LEAK, 0.0)
    leaks = np.linalg.inv(unmixing)
    leaks /= leaks.diagonal()[:, None]
    leaks = np.where(leaks > np.maximum(SURE * errors, HARMLESS), leaks, 0) * together
    # A dye is brightest in its own channel. Anything else is two that always bind together.
    shared = (leaks > LARGEST) & (errors > 0)
    leaks, errors = leaks * ~shared, np.where(shared, USUAL_LEAK, errors)
    total, errors = leaks.sum(1, keepdims=True), np.hypot(errors, BIAS * leaks) * (errors > 0)
    return leaks / total, errors / total * (1 - leaks / total)


def _resampling(to: Tensor, origin: Tensor, stretch: float, side: int) -> Tensor:
    """Lanczos weights (..., P, P) that move a crop's target from `origin` to `to`."""
    pixels = torch.arange(side, device=to.device)
    at = (origin[..., None] + stretch * (pixels - to[..., None])).clamp(0, side - 1)
    angle = (at[..., None] - pixels).abs_().clamp_(1e-6, LOBES).mul_(torch.pi)
    weights = angle.sin().mul_((angle / LOBES).sin_()).div_(angle.square_())  # sinc is far slower
    return weights.div_(weights.sum(-1, keepdim=True))


def unmix(
    light: Tensor,
    variance: Tensor,
    xy: Tensor,
    shares: np.ndarray,
    stretch: np.ndarray,
    gain: float,
) -> tuple[Tensor, Tensor]:
    """Each dye alone, on its own channel's background, and the variance that its light does not
    explain. `light` and `variance` are (n, channel, P, P), with NaN for pixels left out."""
    side, inverse = light.shape[-1], np.linalg.inv(shares)
    background = light.flatten(-2).nanmedian(-1).values.nan_to_num()[..., None, None]
    spots = (light - background).nan_to_num()
    blur = _profiles(torch.arange(side, dtype=light.dtype), side, 0.8).to(light.device)
    blur /= blur.sum(1, keepdim=True)
    unmixed, noise = light.clone(), variance.expand_as(light).clone()
    for c, d in permutations(range(len(shares)), 2):
        if abs(share := float(inverse[c, d] / inverse[d, d])) < 1e-9:
            continue
        across, down = (
            _resampling(xy[:, d, i], xy[:, c, i], float(stretch[c, i] / stretch[d, i]), side)
            for i in (0, 1)
        )
        moved = down @ spots[:, c] @ across.mT
        unmixed[:, d] += share * moved
        there = gain * background[:, c].clamp(min=0) + variance[:, c].mean((-2, -1), keepdim=True)
        spot = (blur @ moved @ blur.T - there.sqrt() / 3).clamp(min=0)
        # The other channel's noise, the leaked light's shot noise, and what a misfit would leave.
        noise[:, d] += share**2 * there + (share**2 - min(share, 0)) * gain * spot
        noise[:, d] += (MISMATCH * share * side / 3 * spot) ** 2
    return unmixed, noise
