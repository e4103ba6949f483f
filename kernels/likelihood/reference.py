"""The image likelihood, as the equations have it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from spotfuse.kernels.histogram import Histogram
from spotfuse.kernels.pixel_offset import AnyOffset

TERMS_PER_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 26}  # images x pixels x patterns x nodes


def pattern_bits(spots: int, like: Tensor) -> Tensor:
    """(2^K, K): m_k of each pattern."""
    patterns, places = (torch.arange(n, device=like.device) for n in (2**spots, spots))
    return (patterns[:, None] >> places & 1).to(like.dtype)


def spot_images(height: Tensor, width: Tensor, x: Tensor, y: Tensor, side: int) -> Tensor:
    """(..., P, P) from (...), with x along the last axis."""
    grid = torch.arange(side, dtype=height.dtype, device=height.device)
    across, down = (
        torch.exp(-(((grid - at[..., None]) / width[..., None]) ** 2) / 2) for at in (x, y)
    )
    peak = height / (2 * math.pi * width**2)
    return (peak[..., None] * down)[..., :, None] * across[..., None, :]


def pixel_log_prob(pixels: Tensor, mean: Tensor, gain: Tensor, offset: Histogram) -> Tensor:
    """log sum_j weight_j Gamma(pixel - offset_j; mean / gain, 1 / gain), or 0 if there is no j."""
    return _pixel_log_prob(pixels, mean, gain, offset, offset.rules(mean.device))


def _pixel_log_prob(
    pixels: Tensor, mean: Tensor, gain: Tensor, offset: Histogram, rules: Tensor
) -> Tensor:
    used = pixels > offset.lowest
    count = (pixels - offset.lowest).where(used, offset.span + 1)
    rules = rules.to(mean.dtype)
    rule = rules[0]
    if offset.compressed:
        rule = rules[(count * offset.rules_per_count).ceil().where(count <= offset.span, 0).long()]
    intensity = (count[..., None] - rule[..., 0]) / gain[..., None]
    below = intensity > 0
    intensity = intensity.where(below, 1.0)
    log_weight = (rule[..., 1] * math.log(2)).where(below, -math.inf)
    shape = mean.where(mean > 0, math.nan) / gain
    terms = log_weight - intensity + (shape[..., None] - 1) * intensity.log()
    return (terms.logsumexp(-1) - shape.lgamma() - gain.log()).where(used, 0.0)


def _count_log_prob(
    pixels: Tensor, mean: Tensor, gain: Tensor, read: Tensor, lowest: float
) -> Tensor:
    used = pixels > lowest
    y, a = ((each + read / gain) / gain for each in (pixels.where(used, 0.0), mean))
    return (y * a.log() - a - (y.where(y > 0, 0.0) + 1).lgamma() - gain.log()).where(used, 0.0)


def in_chunks(function: Callable[..., Tensor], terms_per_image: int, *batches: Tensor) -> Tensor:
    """Map over the first axis, keeping nothing for the backward pass but the inputs."""
    rows = max(1, TERMS_PER_CHUNK.get(batches[0].device.type, 1 << 23) // terms_per_image)
    if len(batches[0]) <= rows:
        return function(*batches)
    chunks = zip(*(batch.split(rows) for batch in batches), strict=True)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    return torch.cat([checkpoint(function, *chunk, **options) for chunk in chunks])


def image_log_prob(
    images: Tensor,  # (n, P, P)
    background: Tensor,  # (n,)
    height: Tensor,  # (n, K), like the next three
    width: Tensor,
    x: Tensor,
    y: Tensor,
    gain: Tensor,  # (n,)
    offset: AnyOffset,  # as `for_reference` gives it
) -> Tensor:  # (n, 2^K)
    side, spots = images.shape[-1], height.shape[-1]
    rules = offset.rules(height.device) if isinstance(offset, Histogram) else None

    def of_chunk(
        images: Tensor, read: Tensor, background: Tensor, gain: Tensor, *spot: Tensor
    ) -> Tensor:
        shapes = spot_images(spot[0], spot[1], spot[2], spot[3], side)[:, None]
        shown = pattern_bits(spots, background)[:, :, None, None]
        mean = background[:, None, None, None] + (shapes * shown).sum(2)
        given = images.to(mean.dtype)[:, None], mean, gain[:, None, None, None]
        if isinstance(offset, Histogram) and rules is not None:
            return _pixel_log_prob(*given, offset, rules).sum((2, 3))
        return _count_log_prob(*given, read.to(mean.dtype)[:, None], offset.lowest).sum((2, 3))

    terms = side * side * 2**spots * getattr(offset, "nodes", 1)
    read = gain if isinstance(offset, Histogram) else offset.variance  # a histogram has none
    return in_chunks(of_chunk, terms, images, read, background, gain, height, width, x, y)
