"""From light to counts and back: the offset, the gain and a pixel's noise."""

from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from spotfuse.kernels import Offset, PixelOffset
from spotfuse.kernels.blocks import cores_for_kernels


class Camera(NamedTuple):
    """A pixel is offset + Gamma(shape light / gain, rate 1 / gain), or as `PixelOffset` says.
    Light is in counts."""

    offset: Any  # an `Offset` or a `PixelOffset`
    gain: Any = 1.0  # a number, or a tensor that broadcasts with the light

    def variance(self, light: Any) -> Any:
        return light * self.gain + self.offset.variance

    def at(self, images: slice) -> "Camera":
        """For some of the images, where each has a read variance of its own."""
        if not isinstance(self.offset.variance, Tensor):
            return self
        return Camera(self.offset._replace(variance=self.offset.variance[images]), self.gain)

    def light(self, images: Tensor) -> Tensor:
        """(n, P, P) above the mean offset. Pixels that the kernels skip take their image's mean."""
        pixels = images.float()
        used = (pixels - self.offset.lowest).sign_().clamp_(min=0)
        mean = (pixels * used).sum((1, 2), True) / used.sum((1, 2), True).clamp_(min=1)
        return (pixels - mean).mul_(used).add_(mean - self.offset.mean)

    def sample(self, light: Tensor, generator: Generator | None = None) -> Tensor:
        """Pixels, not rounded."""
        if isinstance(offset := self.offset, PixelOffset):
            mean, variance, relative = (offset.on(name, light) for name in offset._fields[:3])
            photons = torch.poisson(light / self.gain, generator) * (self.gain * relative)
            return (
                photons
                + mean
                + variance.sqrt() * torch.empty_like(photons).normal_(generator=generator)
            )
        counts = _gamma((light / self.gain).contiguous(), generator).mul_(self.gain)
        if len(self.offset.values) == 1:
            return counts.add_(self.offset.lowest)
        edges, values = map(counts.new_tensor, (self.offset.weights.cumsum(), self.offset.values))
        chance = torch.empty_like(counts).uniform_(generator=generator)
        return counts.add_(values[torch.bucketize(chance, edges[:-1], right=True)])


def _gamma(shape: Tensor, generator: Generator | None) -> Tensor:
    """On a CPU, one vectorised try of Marsaglia and Tsang's method is faster than torch's loop."""
    if not shape.is_cpu:
        return torch._standard_gamma(shape, generator)
    centre = shape - 1 / 3
    normal = torch.empty_like(shape).normal_(generator=generator)
    step = normal * (9 * centre).rsqrt_()
    growth = step * (3 + step * (3 + step))  # (1 + step)^3 - 1
    bound = (3 * step.log1p_()).sub_(growth).mul_(centre).addcmul_(normal, normal, value=0.5)
    accepted = (torch.empty_like(shape).uniform_(generator=generator).log_() < bound) & (shape >= 1)
    draws = growth.add_(1).mul_(centre)
    again = (~accepted).view(-1).nonzero()[:, 0]
    draws.view(-1)[again] = torch._standard_gamma(shape.view(-1)[again], generator)
    return draws


class OffsetRule:
    """The Gauss rule that a fit sums the offset by. It only grows: each change compiles a kernel.

    `sample` holds the data's most demanding images.
    """

    GAIN_CHANGE = 1.1  # its error is measured again when the gain has moved by this factor

    def __init__(self, camera: Camera, sample: Tensor) -> None:
        self.camera, self.sample = camera, sample
        self.measure(camera.gain, fewest_nodes=1)

    def is_stale(self, gain: float) -> bool:
        return not 1 / self.GAIN_CHANGE < gain / self.camera.gain < self.GAIN_CHANGE

    @cores_for_kernels()  # many small operations, which crawl on torch's threads if cores are busy
    def measure(self, gain: float, fewest_nodes: int | None = None) -> None:
        """Patterns with a spot that is not there have no weight in a fit, so they are not tried."""
        if isinstance(offset := self.camera.offset, Offset):
            fewest = fewest_nodes or offset.nodes
            offset = offset.compress(self.sample, gain, absent_spots=False, fewest_nodes=fewest)
        self.camera = Camera(offset, gain)

    @property
    def state(self) -> tuple[int, float, float]:
        """The nodes, their error, and the gain at which that was measured."""
        offset, gain = self.camera
        return (offset.nodes, offset.error, gain) if isinstance(offset, Offset) else (1, 0.0, gain)

    def restore(self, nodes: int, error: float, gain: float) -> None:
        offset = self.camera.offset
        self.camera = Camera(
            offset.with_nodes(nodes, error) if isinstance(offset, Offset) else offset, gain
        )
