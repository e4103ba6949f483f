"""A camera whose pixels each have their own offset, read noise and gain."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import arguments
from spotfuse.kernels.histogram import Histogram

PER_IMAGE, PER_PIXEL = -1, -2  # in place of a count of nodes: how the read variance is stored


class PixelOffset(NamedTuple):
    """Takes an `Offset`'s place, for an sCMOS or a photon counter.

    A pixel is mean + relative_gain x gain x Poisson(light / gain) + Normal(0, variance), in counts.
    The first three are numbers, or maps (..., P, P) that broadcast with the images. They are data,
    and get no gradient. NaN pixels are skipped, as are those whose light is `lowest` or less.
    """

    mean: Any
    variance: Any = 0.0
    relative_gain: Any = 1.0
    lowest: float = -math.inf

    def even(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The light (..., P, P) and its read variance, as pixels of relative gain 1 would give
        them. The variance is (..., P, P) or (..., 1, 1)."""
        named = {name: self.on(name, images) for name in self._fields[:3]}
        arguments.check_constant(**named)
        arguments.batch_shape(images=images.shape, **{n: v.shape for n, v in named.items()})
        light, variance = images, named["variance"]
        if not _is(self.mean, 0):
            light = light - named["mean"]
        if not _is(self.relative_gain, 1):
            light, variance = light / named["relative_gain"], variance / named["relative_gain"] ** 2
        if variance.shape[-2:].numel() == 1:
            return light, variance.reshape(*variance.shape[:-2], 1, 1)
        return light, variance.expand(*variance.shape[:-2], *images.shape[-2:])

    def on(self, name: str, images: Tensor) -> Tensor:
        value = arguments.on_device(f"the offset's {name}", getattr(self, name), images)
        return value.to(torch.float64 if images.dtype == torch.float64 else torch.float32)


AnyOffset = Histogram | PixelOffset


def for_kernels(
    images: Tensor, offset: AnyOffset, batch: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """The pixels, a table, the read variances if the camera has them, and a count of nodes."""
    if isinstance(offset, Histogram):
        return images, offset.table(images.device), None, offset.rule_nodes
    light, variance = offset.even(images)
    table = torch.full((1,), offset.lowest, dtype=torch.float32, device=images.device)
    layout = PER_IMAGE if variance.shape[-1] == 1 else PER_PIXEL
    return light, table, arguments.flat(variance.float(), batch, 2).contiguous(), layout


def batch_shapes(offset: AnyOffset) -> dict[str, Sequence[int]]:
    named = {} if isinstance(offset, Histogram) else offset._asdict()
    return {f"offset.{n}": v.shape[:-2] for n, v in named.items() if isinstance(v, Tensor)}


def for_reference(
    images: Tensor, offset: AnyOffset, batch: Sequence[int]
) -> tuple[Tensor, AnyOffset]:
    """(n, P, P), and an offset whose only map is the variance (n, P, P)."""
    if isinstance(offset, PixelOffset):
        images, variance = offset.even(images if images.is_mps else images.double())
        variance = arguments.flat(
            variance.expand(*variance.shape[:-2], *images.shape[-2:]), batch, 2
        )
        offset = PixelOffset(0.0, variance, lowest=offset.lowest)
    return arguments.flat(images, batch, 2), offset


def log_jacobian(images: Tensor, offset: AnyOffset) -> Tensor | float:
    """(...): what turns the density of even pixels into that of the counts."""
    if isinstance(offset, Histogram) or _is(offset.relative_gain, 1):
        return 0.0
    used = offset.even(images)[0] > offset.lowest
    return -(offset.on("relative_gain", images).log() * used).sum((-2, -1)).float()


def _is(value: Any, number: float) -> bool:
    return not isinstance(value, Tensor) and value == number
