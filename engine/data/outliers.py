"""Tests of whether light and camera noise can explain a pixel.

The square root of a Gamma pixel has an sd of sqrt(gain) / 2 at any brightness, so every test
measures in `noise`, an estimate of sqrt(gain) that errs high.
"""

import math

import torch
from torch import Tensor

from spotfuse.kernels import Offset
from spotfuse.kernels.blocks import signed

# Along a row or column, any sum of Gaussians of width >= w has
# pixel <= exp(1 / (2 w^2)) * sqrt(left * right). That is 2.43 at 0.75; 3 allows widths to 0.67.
SHARPNESS = 3.0
# A corner has no pair of neighbours, and may be all that shows of a narrow spot outside the crop.
CORNER_SHARPNESS = 40.0
SPIKE_MARGIN = 3.5  # in `noise`: 7 sd
HOLE_NATS = 20.0
STUCK_NATS = 16.0


def noise(sample: Tensor, distinct: Tensor, offset: Offset) -> Tensor:
    """sqrt(gain), from (..., n, P, P) of which `distinct` (...) images differ."""
    side = sample.shape[-1]
    used = sample[..., :: max(sample.shape[-3] // 8, 1), : side // 2 * 2, : side // 2 * 2]
    root = (used - offset.mean).clamp(min=0).sqrt()
    # The twist of a 2 x 2 square cancels any slope, and has an sd of sqrt(gain).
    across = root[..., ::2] - root[..., 1::2]
    twist = (across[..., ::2, :] - across[..., 1::2, :]).abs().flatten(-3)
    count = distinct.clamp(max=used.shape[-3]) * (side // 2) ** 2
    return twist.median(-1).values / 0.6745 * (1 + 2 / count.sqrt() + 8 / count + 400 / count**2)


def stuck_pixels(runs: Tensor, length: Tensor, sd: Tensor) -> Tensor:
    """float64 rows of (aoi, channel, pixel, value) where noise cannot explain a run of one value.

    `runs` is (aoi, run, frame, channel, pixel). Per (aoi, channel), `length` frames of a run are
    distinct and a pixel's noise is `sd`, so it repeats a count with a chance under 1 / (2 sd).
    """
    telling = (length - 1) * (2 * sd).clamp(min=1).log() > STUCK_NATS
    bits = signed(runs)
    constant = bits.amax(2) == bits.amin(2)
    # Where most pixels repeat, the frames are blank, duplicated or free of noise.
    few = constant.sum(-1, dtype=torch.int16) * 5 <= runs.shape[-1]
    aoi, run, channel, pixel = (constant & (few & telling[:, None])[..., None]).nonzero().T
    value = bits[aoi, run, 0, channel, pixel].view(runs.dtype).float()
    return torch.stack([column.double() for column in (aoi, channel, pixel, value)], 1)


def hot_pixels(
    sample: Tensor, distinct: Tensor, noise: Tensor, offset: Offset
) -> tuple[Tensor, Tensor]:
    """(record, pixel) numbers in (record, frame, P, P) that are spikes in the frames' mean."""
    side, sample = sample.shape[-1], sample.flatten(2)
    darkest = sample.amin(1)
    mean = sum(sample.unbind(1), torch.zeros_like(darkest)) / sample.shape[1]  # in a fixed order
    known = darkest > offset.lowest
    low = torch.where(known, mean, math.inf).amin(1)
    mean = mean.masked_fill(~known, -math.inf)
    rows, places = spikes(mean, low, noise / distinct.sqrt(), offset, side)
    # One cosmic ray lifts the mean too, but not the darkest frame.
    lasting = darkest[rows, places] - low[rows] > (mean[rows, places] - low[rows]) / 4
    return rows[lasting], places[lasting]


def is_hole(pixel: Tensor, level: Tensor, noise: Tensor, offset: Offset) -> Tensor:
    """Whether a pixel is under a tenth of `level`, and deep in the Gamma's lower tail."""
    light = (level - offset.mean).clamp(min=1)
    ratio = (pixel - offset.lowest + 0.5) / light
    return (ratio < 0.1) & (light * (ratio - 1 - ratio.log()) > HOLE_NATS * noise.square())


def _headroom(pixel: Tensor, low: Tensor, noise: Tensor, offset: Offset) -> Tensor:
    """The most light above the image's darkest pixel that a neighbour can plausibly have had."""
    root = (pixel - offset.lowest).clamp(min=0).sqrt()
    return pixel - low + noise * (2 * root + noise) + 1


def _ceiling(excess: Tensor, low: Tensor, noise: Tensor, offset: Offset) -> Tensor:
    """The highest reading of a pixel whose light is `excess` above the image's darkest."""
    root = (low - offset.lowest + excess).clamp(min=0).sqrt()
    return (root + SPIKE_MARGIN * noise).square() + float(offset.values[-1])


def lowest_spike(low: Tensor, noise: Tensor, offset: Offset) -> Tensor:
    """No pixel at or below this is a spike, whatever its neighbours."""
    return _ceiling(SHARPNESS * _headroom(low, low, noise, offset), low, noise, offset)


def spikes(
    images: Tensor, low: Tensor, noise: Tensor, offset: Offset, side: int
) -> tuple[Tensor, Tensor]:
    """(image, pixel) numbers in (n, P * P) that are sharper than any spot: rays and hot pixels."""
    rows, places = (images > lowest_spike(low, noise, offset)[:, None]).nonzero().T
    flat, index = images.flatten(), rows * side**2 + places
    pixel, low, noise = flat[index], low[rows], noise[rows]
    steps = torch.tensor([[-1], [1], [-side], [side]], device=images.device)
    column, row = places % side, places // side
    inside = torch.stack([column > 0, column < side - 1, row > 0, row < side - 1])
    near = flat[index + steps * inside]  # (left, right, above, below; candidate)
    known = inside & (near > offset.lowest)
    room = _headroom(near, low, noise, offset).masked_fill(~known, math.inf)

    paired = SHARPNESS * (room[::2] * room[1::2]).sqrt()  # (axis, candidate)
    sharp = pixel > _ceiling(paired, low, noise, offset)
    lone = CORNER_SHARPNESS * room.masked_fill(~known, 0).amax(0)
    lone_spike = known.any(0) & (pixel > _ceiling(lone, low, noise, offset))
    peak = (sharp & (pixel >= torch.maximum(near[::2], near[1::2]))).any(0) | lone_spike
    # A slope can look sharp where a spot covers the whole crop, so slopes go only with a peak.
    struck = torch.zeros(len(images), dtype=torch.bool, device=images.device)
    struck[rows[peak]] = True
    found = (sharp.any(0) | lone_spike) & struck[rows]
    return rows[found], places[found]
