"""Tests of whether light and camera noise can explain a pixel.

The square root of a Gamma pixel has an sd of sqrt(gain) / 2 at any brightness, so every test
measures in `noise`, an estimate of sqrt(gain) that errs high. No constant is in counts, so
scaled pixels give the same answers.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import Offset
from spotfuse.kernels.blocks import signed

# Along a row or column, any sum of Gaussians of width >= w has
# pixel <= exp(1 / (2 w^2)) * sqrt(left * right). That is 3 at a width of 0.67, and 8 at 0.49.
SHARPNESS, NARROW_SHARPNESS = 3.0, 8.0
# Between the two, a spot still lights the 3 x 3 pixels about its peak. Rows hold the weights of a
# halo, less the least share of the peak that a width of 0.5 gives it, and so sum to 0 or more.
HALOS = (
    (0, 0, 0, 1, -0.25, 1, 0, 0, 0),  # 0.27 along a row
    (0, 1, 0, 0, -0.25, 0, 0, 1, 0),
    (-0.9, 1, -0.9, 1, -0.4, 1, -0.9, 1, -0.9),  # 0.47 over the corners, where a wide spot cancels
)
OUTER_HALO = (-0.015,) * 4 + (1,) * 5  # from the brightest down: 0.018 of a 2 x 2 core
# A corner has no pair of neighbours, and may be all that shows of a narrow spot outside the crop.
CORNER_SHARPNESS = 40.0
SPIKE_MARGIN = 3.5  # in `noise`: 7 sd
HALO_SDS = 3.5
HOLE_NATS = 20.0
STUCK_NATS = 16.0
PILE_NATS = 12.0


class Grain(NamedTuple):
    """How finely pixels are measured: `noise`, and the `unit` between neighbouring values."""

    noise: Tensor
    unit: Tensor

    def at(self, index: Any) -> "Grain":
        return Grain(self.noise[index], self.unit[index])


def least_gap(sample: Tensor) -> Tensor:
    """The least gap between the values of (..., n, P, P): 1 for raw counts, 16 for 12 high bits."""
    gaps = sample[..., :: max(sample.shape[-3] // 4, 1), :, :].flatten(-3).sort().values.diff()
    return gaps.masked_fill(gaps == 0, math.inf).amin(-1).nan_to_num(posinf=0)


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
    distinct and a pixel's noise is `sd` counts, so it repeats with a chance under 1 / (2 sd).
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
    sample: Tensor, distinct: Tensor, grain: Grain, offset: Offset
) -> tuple[Tensor, Tensor]:
    """(record, pixel) numbers in (record, frame, P, P) that are spikes in the frames' mean."""
    side, sample = sample.shape[-1], sample.flatten(2)
    darkest = sample.amin(1)
    mean = sum(sample.unbind(1), torch.zeros_like(darkest)) / sample.shape[1]  # in a fixed order
    known = darkest > offset.lowest
    low = torch.where(known, mean, math.inf).amin(1)
    mean = mean.masked_fill(~known, -math.inf)
    grain = Grain(grain.noise / distinct.sqrt(), grain.unit)
    rows, places = spikes(mean, low, grain, offset, side)
    # One cosmic ray lifts the mean too, but not the darkest frame.
    lasting = darkest[rows, places] - low[rows] > (mean[rows, places] - low[rows]) / 4
    return rows[lasting], places[lasting]


def is_pile(ties: Tensor, below: Tensor, levels: Tensor) -> Tensor:
    """Whether more pixels tie at the top than chance allows, with `below` in the next `levels`.

    Each of those levels is as likely as the top, so P <= C(ties + below, ties) / levels^(ties - 1).
    """
    ways = (ties + below + 1).lgamma() - (ties + 1).lgamma() - (below + 1).lgamma()
    return (ties >= 3) & ((ties - 1) * levels.log1p() - ways > PILE_NATS)


def is_hole(pixel: Tensor, level: Tensor, grain: Grain, offset: Offset) -> Tensor:
    """Whether a pixel is under a tenth of `level`, and deep in the Gamma's lower tail."""
    light = (level - offset.mean).maximum(grain.unit)
    ratio = (pixel - offset.lowest + grain.unit / 2) / light
    return (ratio < 0.1) & (light * (ratio - 1 - ratio.log()) > HOLE_NATS * grain.noise.square())


def _headroom(pixel: Tensor, low: Tensor, grain: Grain, offset: Offset) -> Tensor:
    """The most light above the image's darkest pixel that a neighbour can plausibly have had."""
    root = (pixel - offset.lowest).clamp(min=0).sqrt()
    return pixel - low + grain.noise * (2 * root + grain.noise) + grain.unit


def _ceiling(excess: Tensor, low: Tensor, grain: Grain, offset: Offset) -> Tensor:
    """The highest reading of a pixel whose light is `excess` above the image's darkest."""
    root = (low - offset.lowest + excess).clamp(min=0).sqrt()
    return (root + SPIKE_MARGIN * grain.noise).square() + float(offset.values[-1])


def lowest_spike(low: Tensor, grain: Grain, offset: Offset) -> Tensor:
    """No pixel at or below this is a spike, whatever its neighbours."""
    return _ceiling(SHARPNESS * _headroom(low, low, grain, offset), low, grain, offset)


def _is_bare_peak(
    images: Tensor, places: Tensor, grain: Grain, offset: Offset, side: int
) -> Tensor:
    """Whether the place in each of (n, P * P) tops its 3 x 3 pixels, and lacks a spot's halo."""
    padded = torch.nn.functional.pad(images.view(-1, side, side), (1, 1, 1, 1), value=-math.inf)
    steps = torch.arange(3, device=images.device)
    index = (places + 2 * (places // side))[:, None] + (steps[:, None] * (side + 2) + steps).ravel()
    patch, background = padded.flatten(1).gather(1, index), images.median(1, keepdim=True).values
    ranked, corners = patch.sort(descending=True).values, [0, 2, 6, 8]
    patch[:, corners] = patch[:, corners].sort().values[:, 1:2]  # the brighter may be other spots
    bare = torch.zeros_like(places, dtype=torch.bool)
    for pixels, row in [*((patch, row) for row in HALOS), (ranked, OUTER_HALO)]:
        weights = images.new_tensor(row)
        pixels = pixels.where(pixels > offset.lowest, math.nan).where(weights != 0, background)
        variance = grain.noise[:, None] ** 2 * (pixels - offset.lowest) + grain.unit[:, None] ** 2
        sd = (variance * weights**2).sum(1).sqrt()
        bare |= ((pixels - background) * weights).sum(1) < -HALO_SDS * sd
    return bare & (patch[:, 4] == ranked[:, 0])


def spikes(
    images: Tensor, low: Tensor, grain: Grain, offset: Offset, side: int
) -> tuple[Tensor, Tensor]:
    """(image, pixel) numbers in (n, P * P) that are sharper than any spot: rays and hot pixels."""
    rows, places = (images > lowest_spike(low, grain, offset)[:, None]).nonzero().T
    flat, index = images.flatten(), rows * side**2 + places
    pixel, low, grain = flat[index], low[rows], grain.at(rows)
    steps = torch.tensor([[-1], [1], [-side], [side]], device=images.device)
    column, row = places % side, places // side
    inside = torch.stack([column > 0, column < side - 1, row > 0, row < side - 1])
    near = flat[index + steps * inside]  # (left, right, above, below; candidate)
    known = inside & (near > offset.lowest)
    room = _headroom(near, low, grain, offset).masked_fill(~known, math.inf)

    paired = (room[::2] * room[1::2]).sqrt()  # (axis, candidate)
    sharp = pixel > _ceiling(SHARPNESS * paired, low, grain, offset)
    sharpest = pixel > _ceiling(NARROW_SHARPNESS * paired, low, grain, offset)
    lone = CORNER_SHARPNESS * room.masked_fill(~known, 0).amax(0)
    lone_spike = known.any(0) & (pixel > _ceiling(lone, low, grain, offset))
    peak = (sharpest & (pixel >= torch.maximum(near[::2], near[1::2]))).any(0) | lone_spike
    doubt = (sharp.any(0) & ~peak & (pixel >= near.amax(0))).nonzero()[:, 0]
    peak[doubt] = _is_bare_peak(images[rows[doubt]], places[doubt], grain.at(doubt), offset, side)
    # A slope can look sharp where a spot covers the whole crop, so slopes go only with a peak.
    struck = torch.zeros(len(images), dtype=torch.bool, device=images.device)
    struck[rows[peak]] = True
    found = (sharp.any(0) | lone_spike) & struck[rows]
    return rows[found], places[found]
