"""The model's distributions, in the paper's parameterisations. None validates on the host."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from spotfuse.kernels import Offset, PixelOffset, image_log_prob
from spotfuse.kernels.likelihood.reference import spot_images
from spotfuse.kernels.pixel_offset import batch_shapes
from spotfuse.model.camera import Camera


class _Broadcasting(dist.TorchDistribution):
    """Keeps its parameters at their own shapes, so that a normaliser shared by a million images
    is computed once."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, batch: Sequence[int], event: Sequence[int] = ()) -> None:
        super().__init__(torch.Size(batch), torch.Size(event), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        return self._with(_batch_shape=torch.Size(batch_shape))

    def detached(self) -> Any:
        """The same distribution, with no gradient to its parameters."""
        tensors = {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}
        return self._with(**{name: value.detach() for name, value in tensors.items()})

    def _with(self, **changes: Any) -> Any:
        changed: Any = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def _batched(self, log_prob: Tensor) -> Tensor:
        return log_prob.expand(broadcast(log_prob.shape, self.batch_shape))


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    return dist.util.broadcast_shape(*shapes)


class FromGammas(_Broadcasting):
    """A distribution whose draw is a function of Gamma draws, which a fit can supply."""

    has_rsample = True

    def gamma_shapes(self) -> list[Tensor]:
        raise NotImplementedError

    def from_unit_gammas(self, log_draws: Sequence[Tensor]) -> Tensor:
        """The value, from the logs of draws with mean 1 and `gamma_shapes`."""
        raise NotImplementedError

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shapes = [shape.expand(self.shape(sample_shape)) for shape in self.gamma_shapes()]
        gammas = [torch.distributions.Gamma(shape, shape, validate_args=False) for shape in shapes]
        return self.from_unit_gammas([gamma.rsample().log() for gamma in gammas])


class Gamma(FromGammas):
    """Gamma(mean, shape), whose sd is mean / sqrt(shape). Use float64 for shapes over 1e4."""

    support = constraints.positive

    def __init__(self, mean: Tensor, concentration: Tensor) -> None:
        self.loc, self.concentration = mean, concentration
        super().__init__(broadcast(mean.shape, concentration.shape))

    @property
    def mean(self) -> Tensor:
        return self.loc

    def gamma_shapes(self) -> list[Tensor]:
        return [self.concentration]

    def from_unit_gammas(self, log_draws: Sequence[Tensor]) -> Tensor:
        return self.loc * log_draws[0].clamp(min=-60).exp()

    def log_prob(self, value: Tensor) -> Tensor:
        shape = self.concentration
        scaled = value * (shape / self.loc)
        return self._batched(shape * scaled.log() - scaled - value.log() - shape.lgamma())


class AffineBeta(FromGammas):
    """A Beta stretched over (low, high), whose two concentrations add up to `size`."""

    def __init__(self, mean: Tensor, size: Tensor, low: Any, high: Any) -> None:
        self.loc, self.concentration, self.low, self.high = mean, size, low, high
        self.first = size * (mean - low) / (high - low)
        self.second = size - self.first
        super().__init__(self.first.shape)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def support(self) -> Any:
        return constraints.interval(self.low, self.high)

    def gamma_shapes(self) -> list[Tensor]:
        return [self.first, self.second]

    def from_unit_gammas(self, log_draws: Sequence[Tensor]) -> Tensor:
        odds_against = self.second / self.first * (log_draws[1] - log_draws[0]).clamp(-60, 60).exp()
        margin = 16 * torch.finfo(odds_against.dtype).eps  # keeps the value off its limits
        unit = (1 + odds_against).reciprocal().clamp(margin, 1 - margin)
        return self.low + (self.high - self.low) * unit

    def log_prob(self, value: Tensor) -> Tensor:
        span = self.high - self.low
        unit = (value - self.low) / span
        normaliser = self.concentration.lgamma() - self.first.lgamma() - self.second.lgamma()
        log_span = span.log() if isinstance(span, Tensor) else math.log(span)
        inner = (self.first - 1) * unit.log() + (self.second - 1) * (-unit).log1p()
        return self._batched(inner + (normaliser - log_span))


class HalfNormal(_Broadcasting):
    """Not torch's, which copies a 0 to the device and so cannot be part of a CUDA graph."""

    support = constraints.nonnegative

    def __init__(self, scale: Tensor) -> None:
        self.scale = scale
        super().__init__(scale.shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.scale * self.scale.new_empty(self.shape(sample_shape)).normal_().abs()

    def log_prob(self, value: Tensor) -> Tensor:
        peak = math.log(2 / math.pi) / 2 - self.scale.log()
        return self._batched(torch.add(peak, (value / self.scale).square(), alpha=-0.5))


class SpotImage(_Broadcasting):
    """A P x P image of a background and K Gaussian spots, with Gamma noise and an `Offset`, or
    Poisson noise and a `PixelOffset`.

    `background` and `gain` are (...). `height`, `width`, `x` and `y` are (..., K), and x and y
    include the target. `present` is (..., K) or a list of K tensors (...), each of which may have
    an enumeration axis of its own. One kernel call serves all the patterns.
    """

    support = constraints.independent(constraints.real, 2)

    def __init__(
        self,
        background: Tensor,
        height: Tensor,
        width: Tensor,
        x: Tensor,
        y: Tensor,
        gain: Tensor,
        offset: Offset | PixelOffset,
        present: Tensor | Sequence[Tensor],
        side: int,
    ) -> None:
        self.background, self.spots, self.gain = background, (height, width, x, y), gain
        self.offset = offset
        self.present = present.unbind(-1) if isinstance(present, Tensor) else tuple(present)
        if len(self.present) != height.shape[-1]:
            raise ValueError(f"{height.shape[-1]} spots, but {len(self.present)} presence flags")
        shapes = [tensor.shape for tensor in (background, gain, *self.present)]
        shapes += [field.shape[:-1] for field in self.spots]
        shapes += map(torch.Size, batch_shapes(offset).values())
        super().__init__(broadcast(*shapes), (side, side))

    def log_prob(self, value: Tensor) -> Tensor:
        """Computed by the float32 kernels, whatever the parameters' type."""
        height, width, x, y = (field.float() for field in self.spots)
        patterns = image_log_prob(
            value, self.background.float(), height, width, x, y, self.gain, self.offset
        )
        choices = list(patterns.to(self.background.dtype).unbind(-1))
        for m in self.present:
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [torch.where(m > 0, shown, hidden) for hidden, shown in pairs]
        return self._batched(choices[0])

    @property
    def mean(self) -> Tensor:
        return self._signal() * getattr(self.offset, "relative_gain", 1) + self.offset.mean

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Pixels are not rounded."""
        camera = Camera(self.offset, self.gain[..., None, None])
        return camera.sample(self._signal().expand(self.shape(sample_shape)))

    def _signal(self) -> Tensor:
        shapes = spot_images(*self.spots, self.event_shape[0]).unbind(-3)
        spots = (m[..., None, None] * shape for m, shape in zip(self.present, shapes, strict=True))
        return sum(spots, self.background[..., None, None]).expand(self.shape())
