"""Find spots with a matched filter, as a start for the guide. Batches are (n,)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import ImageGuide
from spotfuse.kernels.likelihood.reference import spot_images
from spotfuse.model.camera import Camera
from spotfuse.model.inputs import Inputs

TARGET_BONUS = 4.0  # nats in favour of looking at the target, roughly its prior's
TARGET_RADIUS = 1.5  # a spot this near the target has taken its place
DOUBT = 7.0  # nats that a spot's evidence must overcome
WEAKEST = 1.5  # standard errors; a spot that is not there starts this high


class Spot(NamedTuple):
    height: Tensor
    width: Tensor
    x: Tensor  # relative to the target
    y: Tensor


def usual_width(inputs: Inputs) -> float:
    low, high = inputs.priors.width_limits
    return low + 0.45 * (high - low)


def draw(spot: Spot, xy: Tensor, side: int) -> Tensor:
    return spot_images(spot.height, spot.width, spot.x + xy[:, 0], spot.y + xy[:, 1], side)


class Match(NamedTuple):
    spot: Spot
    evidence: Tensor  # its gain in log likelihood


def find_spots(residual: Tensor, variance: Tensor, xy: Tensor, width: float) -> tuple[Match, Match]:
    """The likeliest spot in `residual` (n, P, P), and the likeliest one at the target `xy`.

    `variance` is the pixel noise. The templates have mean 0, so the background does not matter.
    """
    side = residual.shape[-1]
    grid = torch.arange(side, dtype=torch.float32, device=residual.device)
    centred = residual - residual.mean((1, 2), keepdim=True)

    def profiles(at: Tensor) -> Tensor:
        return (-(((grid - at[:, None]) / width) ** 2) / 2).exp() / (width * math.sqrt(2 * math.pi))

    def energy(down: Tensor, across: Tensor) -> Tensor:
        squares = (down * down).sum(-1) * (across * across).sum(-1)
        return squares - (down.sum(-1) * across.sum(-1) / side) ** 2

    def match(at: Tensor) -> Match:
        across, down = profiles(at[:, 0]), profiles(at[:, 1])
        overlap = ((centred * across[:, None]).sum(2) * down).sum(1).clamp(min=0)
        height = overlap / energy(down, across)
        spot = Spot(height, torch.full_like(height, width), *(at - xy).unbind(1))
        return Match(spot, height * overlap / (2 * variance))

    bank = profiles(grid)
    scores = (bank @ (centred @ bank)).mul_(energy(bank[:, None], bank).rsqrt()).flatten(1)
    top, best = scores.max(1, keepdim=True)
    places = []
    for place, stride in ((best % side, 1), (best // side, side)):  # a parabola through the peak
        inner = (place > 0) & (place < side - 1)
        before, after = (scores.gather(1, best + step * inner) for step in (-stride, stride))
        places.append(place + (after - before) / (2 * (2 * top - before - after)).clamp(min=1e-6))
    return match(torch.cat(places, 1)), match(xy)


def likelier(anywhere: Match, at_target: Match, favour: Tensor) -> Spot:
    """`favour` is True where the target has the benefit of the doubt."""
    on_target = favour & (at_target.evidence + TARGET_BONUS > anywhere.evidence)
    pairs = zip(at_target.spot, anywhere.spot, strict=True)
    return Spot(*(near.where(on_target, far) for near, far in pairs))


def far_from_target(spot: Spot) -> Tensor:
    return spot.x**2 + spot.y**2 > TARGET_RADIUS**2


def guide_of(
    background: Tensor,
    background_variance: Tensor,
    spots: Spot,
    camera: Camera,
    inputs: Inputs,
    prior_size: float = 0.0,
) -> Tensor:
    """(n, 2 + 8K) around these estimates (n, K), as wide as the pixel noise makes them.

    `prior_size` adds the precision of a prior on x and y.
    """
    (low, high), reach, width = inputs.priors.width_limits, inputs.reach, spots.width
    noise = camera.variance(background)[:, None]
    error = (4 * math.pi * width**2 * noise + 4 / 3 * camera.gain * spots.height).sqrt()
    evidence = (spots.height / error) ** 2
    height = spots.height.maximum(WEAKEST * error)
    precision = (height / error) ** 2
    return ImageGuide(
        background,
        background**2 / background_variance,
        (evidence / 2 - DOUBT).clamp(max=5),
        height,
        precision + 1,
        width,
        3 + precision * (width - low) * (high - width) / width**2,
        spots.x.clamp(-0.95 * reach, 0.95 * reach),
        spots.y.clamp(-0.95 * reach, 0.95 * reach),
        3 + prior_size + precision * reach**2 / (2 * width**2),
    ).pack(inputs.side, (low, high))
