"""Take the slope out of each AOI's background.

Uneven light tilts a crop, and a flat background would leave that tilt to a wide spot at its edge.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from spotfuse.kernels.blocks import block_pixels, side_by_side, signed, spans
from spotfuse.model.camera import Camera
from spotfuse.model.inputs import Inputs

SAMPLED_FRAMES, TURNS = 64, 12
USUAL_SLOPE = 0.01  # the prior's sd, as a share of the background in each pixel
CLEAR = 4.0  # standard errors; any less and the pixels are left as they are


def _from_the_centre(side: int) -> np.ndarray:
    """(2, P * P): each pixel's column and row."""
    return np.indices((side, side))[::-1].reshape(2, -1) - (side - 1) / 2


def planes(slopes: np.ndarray, side: int) -> torch.Tensor:
    """(..., P, P) from (..., 2)."""
    flat = (slopes[..., None] * _from_the_centre(side)).sum(-2)
    return torch.tensor(flat, dtype=torch.float32).unflatten(-1, (side, side))


def find_slopes(inputs: Inputs, camera: Camera) -> np.ndarray:
    """(aoi, channel, 2) in counts per pixel: of a plane under each record's median image."""
    aois, frames, _ = inputs.usable.shape
    every, found = -(-frames // SAMPLED_FRAMES), []
    for rows in spans(aois, block_pixels(inputs.xy.device) // (SAMPLED_FRAMES * inputs.side**2)):
        pixels, usable = inputs.images[rows, ::every].float(), inputs.usable[rows, ::every]
        pixels = pixels.where(usable[..., None, None] & (pixels > inputs.offset.lowest), math.nan)
        median = pixels.nanmedian(1).values.flatten(-2).double().cpu().numpy()
        found.append(_under(median - inputs.offset.mean, usable.sum(1).cpu().numpy(), camera))
    return np.concatenate(found)


def _under(light: np.ndarray, frames: np.ndarray, camera: Camera) -> np.ndarray:
    """Least squares on (..., P * P), in which pixels well above the plane lose their weight."""
    design = np.vstack([np.ones(light.shape[-1]), _from_the_centre(math.isqrt(light.shape[-1]))])
    known, light = np.isfinite(light), np.nan_to_num(light)
    level = np.quantile(light, 0.3, axis=-1, keepdims=True).clip(camera.gain / 10)
    variance = camera.variance(level) * (math.pi / 2) / frames[..., None].clip(1)  # of a median
    prior = np.eye(3) * np.array([1e-3, USUAL_SLOPE**-2, USUAL_SLOPE**-2]) / level[..., None] ** 2
    plane = level
    for turn in range(TURNS):
        # The tolerance starts wide enough for any usual slope, and narrows to the noise.
        tolerance = 4 * variance + (0.1 * level * 0.6**turn) ** 2
        weight = known / variance / (1 + ((light - plane).clip(0) ** 2 / tolerance) ** 3)
        normal = (weight[..., None, None, :] * design * design[:, None]).sum(-1) + prior
        pull = ((weight * light)[..., None, :] * design).sum(-1)
        found = np.linalg.solve(normal, pull[..., None])
        plane = (found * design).sum(-2)
    slopes, errors = found[..., 1:, 0], np.linalg.inv(normal).diagonal(0, -2, -1)[..., 1:]
    return slopes * ((slopes**2 / errors).sum(-1, keepdims=True) > CLEAR**2)


def levelled(inputs: Inputs, camera: Camera) -> Inputs:
    """Pixels keep their type, and those that are skipped stay so."""
    images, lowest, side = inputs.images, inputs.offset.lowest, inputs.side
    if not (slopes := find_slopes(inputs, camera)).any():
        return replace(inputs, slopes=slopes)
    tilts = planes(slopes[:, None], side).to(images.device)
    whole, result = not images.is_floating_point(), torch.empty_like(images)
    tilts, highest = (tilts.round(), torch.iinfo(images.dtype).max) if whole else (tilts, math.inf)

    def level_out(rows: slice) -> None:
        raw = images[rows].float()
        level = raw - tilts[rows]
        level = level.where((raw > lowest) & (level > lowest) & (level <= highest), raw)
        signed(result)[rows] = signed(level.to(images.dtype))

    blocks = spans(len(images), block_pixels(images.device) // images[0].numel())
    side_by_side(level_out, blocks, images.device)
    return replace(inputs, images=result, slopes=slopes)
