"""Find spots with a matched filter, as a start for the guide. Batches are (n,)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import ImageGuide
from spotfuse.kernels.search.operator import match_spots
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


class Match(NamedTuple):
    spot: Spot
    evidence: Tensor  # its gain in log likelihood
    light: Tensor  # its mean over the pixels


class Found(NamedTuple):
    background: Tensor  # as given, or else the image's mean light
    anywhere: Match
    at_target: Match
    elongation: tuple[Tensor, Tensor]  # as `match_spots` gives it


def find_spots(
    images: Tensor,
    xy: Tensor,
    known: list[Spot],
    camera: Camera,
    width: float,
    background: Tensor | None = None,
) -> Found:
    """The likeliest spot beside the `known` ones, and the likeliest one at the target `xy`."""
    placed = [field for s in known for field in (*s[:2], s.x + xy[:, 0], s.y + xy[:, 1])]
    spots = torch.stack(placed).T.unflatten(1, (-1, 4)) if known else None
    mean, *matches, elongation = match_spots(images, xy, spots, width, camera.offset.lowest)
    if background is None:
        background = (mean - camera.offset.mean).clamp(min=camera.gain / 10)
    twice_variance, widths = 2 * camera.variance(background), torch.full_like(mean, width)
    anywhere, at_target = (
        Match(Spot(height, widths, x - xy[:, 0], y - xy[:, 1]), drop / twice_variance, light)
        for x, y, height, drop, light in matches
    )
    return Found(background, anywhere, at_target, elongation)


def likelier(found: Found, favour: Tensor) -> tuple[Spot, Tensor]:
    """With its light. `favour` is True where the target has the benefit of the doubt."""
    near, far = found.at_target, found.anywhere
    on_target = favour & (near.evidence + TARGET_BONUS > far.evidence)
    spot = Spot(*(a.where(on_target, b) for a, b in zip(near.spot, far.spot, strict=True)))
    return spot, near.light.where(on_target, far.light)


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
