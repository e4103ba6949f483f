"""A camera whose pixels each have their own offset, read noise and gain."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import arguments

PER_IMAGE, PER_PIXEL = -1, -2  # in place of a count of nodes: how the read variance is stored


class PixelOffset(NamedTuple):
    """Takes an `Offset`'s place, for an sCMOS or a photon counter.

    A pixel is mean + relative_gain x gain x Poisson(light / gain) + Normal(0, variance), in counts.
    The first three are numbers, or maps (..., P, P) that broadcast with the images. They are data,
    and get no gradient. Pixels that lie `lowest` counts or less above their `mean` are skipped.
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
        if isinstance(self.mean, Tensor) or self.mean:
            light = light - named["mean"]
        if isinstance(self.relative_gain, Tensor) or self.relative_gain != 1:
            light, variance = light / named["relative_gain"], variance / named["relative_gain"] ** 2
        if variance.shape[-2:].numel() == 1:
            return light, variance.reshape(*variance.shape[:-2], 1, 1)
        return light, variance.expand(*variance.shape[:-2], *images.shape[-2:])

    def on(self, name: str, images: Tensor) -> Tensor:
        value = arguments.on_device(f"the offset's {name}", getattr(self, name), images)
        return value.to(torch.float64 if images.dtype == torch.float64 else torch.float32)
