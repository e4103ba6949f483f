"""What a model and its guide are called with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels.arguments import check_spot_count
from spotfuse.kernels.guide import reach
from spotfuse.model.settings import Priors


@dataclass(eq=False)
class Inputs:
    """Images and settings, as tensors on one device. `spotfuse.prepare` makes them from data."""

    images: Tensor  # (aoi, frame, channel, P, P)
    xy: Tensor  # (aoi, frame, channel, 2): the target
    on_target: Tensor  # (aoi,)
    usable: Tensor  # (aoi, frame, channel): False leaves an image out
    offset: Any  # an `Offset` or, for calibrated pixels, a `PixelOffset` that is typical of them
    priors: Priors = field(default_factory=Priors)
    spots: int = 2
    learned: frozenset[str] = frozenset()  # the spot variables whose priors are learned
    blind: bool = False  # to the targets: every spot is fitted as nonspecific
    height_noise: Tensor | None = None  # (channel,): a dim spot's standard error, the prior's unit
    find_start: Callable[["Inputs"], dict[str, Tensor]] | None = None  # for stock SVI
    # `fit` sets these, so that noise does not depend on how the AOIs are shared out.
    key: Tensor | None = None  # int64 (seed, step)
    index: Tensor | None = None  # (aoi, frame, channel): each image's place in the whole data set
    known_gain: float | None = None  # from the pixels' variance
    known_gain_error: float = 0.0
    # Of calibrated pixels, whose gain is then not fitted. It broadcasts with the images.
    read_variance: Tensor | None = None
    slopes: Any = None  # (aoi, channel, 2) on the host: of a plane that the pixels have lost

    def __post_init__(self) -> None:
        check_spot_count(self.spots)

    @property
    def side(self) -> int:
        return self.images.shape[-1]

    @property
    def reach(self) -> float:
        return reach(self.side)

    @property
    def may_bind(self) -> Tensor:
        """(aoi,)"""
        return torch.zeros_like(self.on_target) if self.blind else self.on_target

    @cached_property
    def aoi_frames(self) -> Tensor:
        """(aoi, 1, channel): how many frames are usable."""
        return self.usable.sum(1, keepdim=True)

    @cached_property
    def start(self) -> dict[str, Tensor]:
        """The guide's parameters, estimated from the images."""
        assert self.find_start, "these inputs did not come from spotfuse.prepare"
        return self.find_start(self)

    def offset_of(self, pick: Callable[[Tensor], Tensor]) -> Any:
        """For the kernels, of the images that `pick` takes from any (aoi, frame, channel, ...)."""
        if (variance := self.read_variance) is None:
            return self.offset
        return self.offset._replace(variance=pick(variance.expand(*self.usable.shape, -1, -1)))

    def param(self, name: str) -> Tensor:
        """The unconstrained `pyro.param` q_<name>."""
        import pyro  # here, since reading a fit needs none

        return pyro.param(f"q_{name}", lambda: self.start[f"q_{name}"].clone())

    def number(self, value: float) -> Tensor:
        """A float64 constant on the device, made once."""
        numbers = vars(self).setdefault("_numbers", {})
        if value not in numbers:
            numbers[value] = self.xy.new_full((), value, dtype=torch.float64)
        return numbers[value]
