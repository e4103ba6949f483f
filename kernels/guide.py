"""How one image's guide is packed into 2 + 8K unconstrained numbers."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
MOST_SPOTS = 4


class BackgroundColumns(NamedTuple, Generic[T]):
    log_mean: T
    log_shape: T


class SpotColumns(NamedTuple, Generic[T]):
    """A mean is a log, or a logit within its limits. A Beta's size is stored as log(size - 2)."""

    presence: T  # the logit of q(m = 1)
    height: T
    height_shape: T
    width: T
    width_size: T
    x: T
    y: T
    position_size: T


BACKGROUND = BackgroundColumns(0, 1)


def column_count(spots: int) -> int:
    return len(BACKGROUND) + len(SpotColumns._fields) * spots


def spot_count(packed: Tensor) -> int:
    return (packed.shape[-1] - len(BACKGROUND)) // len(SpotColumns._fields)


def spot_columns(k: int, read: Callable[[int], Any] = int) -> SpotColumns[Any]:
    """Spot k's column numbers, or what `read` makes of them."""
    return SpotColumns(*map(read, range(column_count(k), column_count(k + 1))))


def by_spot(packed: Tensor) -> Tensor:
    """A view (..., K, 8) of the spots' columns."""
    return packed[..., len(BACKGROUND) :].unflatten(-1, (-1, len(SpotColumns._fields)))


def split_guide(packed: Tensor) -> tuple[BackgroundColumns[Tensor], SpotColumns[Tensor]]:
    """Views of the columns: (...) for the background and (..., K) for the spots."""
    background = packed[..., : len(BACKGROUND)]
    return BackgroundColumns(*background.unbind(-1)), SpotColumns(*by_spot(packed).unbind(-1))


def empty_guide(batch: Sequence[int], spots: int, device: torch.device) -> Tensor:
    """float32 (*batch, 2 + 8K), stored one column after another, as the kernels read it."""
    shape = (column_count(spots), *batch)
    return torch.empty(shape, dtype=torch.float32, device=device).movedim(0, -1)


def reach(side: int) -> float:
    """How far a spot can be from its target, along either axis."""
    return (side + 1) / 2


class ImageGuide(NamedTuple):
    """Guide parameters in natural units: background fields are (...), the rest (..., K).

    Gammas have rate shape / mean. Betas are AffineBeta(mean, size, low, high).
    """

    background_mean: Tensor
    background_shape: Tensor
    presence_logit: Tensor
    height_mean: Tensor
    height_shape: Tensor
    width_mean: Tensor
    width_size: Tensor
    x_mean: Tensor
    y_mean: Tensor
    position_size: Tensor

    @classmethod
    def unpack(cls, packed: Tensor, side: int, width_limits: tuple[float, float]) -> "ImageGuide":
        """From (..., 2 + 8K), for images of `side` x `side` pixels."""
        (background, spots), limit = split_guide(packed), reach(side)
        return cls(
            background.log_mean.exp(),
            background.log_shape.exp(),
            spots.presence,
            spots.height.exp(),
            spots.height_shape.exp(),
            from_logit(spots.width, *width_limits),
            2 + spots.width_size.exp(),
            from_logit(spots.x, -limit, limit),
            from_logit(spots.y, -limit, limit),
            2 + spots.position_size.exp(),
        )

    def spots(self) -> list["ImageGuide"]:
        """One for each spot, whose spot fields are (...)."""
        fields = zip(*(field.unbind(-1) for field in self[2:]), strict=True)
        return [ImageGuide(*self[:2], *spot) for spot in fields]

    def pack(self, side: int, width_limits: tuple[float, float]) -> Tensor:
        """To (..., 2 + 8K), stored one column after another, as the kernels read it."""
        limit = reach(side)
        spots = SpotColumns(
            self.presence_logit,
            self.height_mean.log(),
            self.height_shape.log(),
            to_logit(self.width_mean, *width_limits),
            (self.width_size - 2).log(),
            to_logit(self.x_mean, -limit, limit),
            to_logit(self.y_mean, -limit, limit),
            (self.position_size - 2).log(),
        )
        columns = [self.background_mean.log(), self.background_shape.log()]
        columns += [field[..., k] for k in range(spots.presence.shape[-1]) for field in spots]
        return torch.stack(columns).movedim(0, -1)


def from_logit(logit: Tensor, low: float, high: float) -> Tensor:
    # Not torch.sigmoid, whose last bit on a CPU depends on how threads split the tensor.
    return (low + high) / 2 + (high - low) / 2 * torch.tanh(logit / 2)


def to_logit(value: Tensor, low: float, high: float) -> Tensor:
    return ((value - low) / (high - value)).log()
