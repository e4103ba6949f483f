"""The same search in plain PyTorch, by least squares on whole templates."""

import torch
from torch import Tensor

from spotfuse.kernels.likelihood.reference import spot_images


def match_spots(
    images: Tensor, target: Tensor, spots: Tensor, lowest: float, width: float
) -> Tensor:
    """(13, n), as the kernel stores them."""
    pixels, side = images.double(), images.shape[-1]
    used = pixels > lowest
    mean = pixels.where(used, 0).sum((1, 2), True) / used.sum((1, 2), True).clamp(min=1)
    heights, widths, xs, ys = spots.double().unbind(-1)
    left = pixels.where(used, mean) - spot_images(heights, widths, xs, ys, side).sum(1)
    left = (left - left.mean((1, 2), True)).flatten(1)

    def templates(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(x)
        drawn = spot_images(one, width * one, x, y, side).flatten(1)
        return drawn - drawn.mean(1, True), drawn.mean(1)

    def match(x: Tensor, y: Tensor) -> list[Tensor]:
        template, light = templates(x, y)
        height = ((left * template).sum(1) / (template**2).sum(1)).clamp(min=0)
        drop = (left**2 - (left - height[:, None] * template) ** 2).sum(1)
        return [x, y, height, drop, height * light]

    rows, columns = torch.cartesian_prod(*[torch.arange(side).to(left)] * 2).T
    bank = templates(columns, rows)[0]
    scores = left @ (bank / bank.norm(dim=1, keepdim=True)).T
    top, best = scores.max(1, keepdim=True)
    places = []
    for place, stride in ((best % side, 1), (best // side, side)):  # a parabola through the peak
        inner = (place > 0) & (place < side - 1)
        before, after = (scores.gather(1, best + step * inner) for step in (-stride, stride))
        places.append(place + (after - before) / (2 * (2 * top - before - after)).clamp(min=1e-6))

    away = torch.complex(columns - xs[:, :1], rows - ys[:, :1]) / widths[:, :1]
    elongation = (left * (-(away.abs() ** 2) / 2).exp() * away**2).sum(1)
    matches = match(*torch.cat(places, 1).T) + match(*target.double().T)
    return torch.stack([mean.flatten(), *matches, elongation.real, elongation.imag])
