"""What must be chosen before a fit, from a sample of its images: K, and the priors' scales."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spotfuse.kernels.blocks import signed
from spotfuse.kernels.guide import MOST_SPOTS
from spotfuse.model.camera import Camera
from spotfuse.model.cosmos import spot_search
from spotfuse.model.inputs import Inputs
from spotfuse.model.settings import Priors

SAMPLED_PIXELS = 600_000
CLEAR = 12.0  # nats of evidence that noise alone all but never gives
LONGEST_LAG = 7
USUAL_WIDTH = 1.4  # where the pixels show no sign of spots
WIDTH_RANGE = (0.55, 1.55)  # times the typical width, at which the search for spots then works
FAINTEST = 0.3  # of the typical height; any less may be what a bright spot's fit leaves over
MOST_CROWDED = 0.03  # the share of images that may hold more than K spots


def sample(inputs: Inputs, aois: int) -> list[np.ndarray]:
    """For each channel, usable images (n, P, P). The choice does not depend on the chunks."""
    assert inputs.index is not None
    _, frames, channels = inputs.usable.shape
    every = max(1, aois * frames * inputs.side**2 // SAMPLED_PIXELS)
    scattered = inputs.index.long() // channels * 2654435761 % 2**32
    chosen = inputs.usable & (scattered < 2**32 // every)
    picked = (signed(inputs.images)[:, :, c][chosen[:, :, c]] for c in range(channels))
    return [each.view(inputs.images.dtype).cpu().numpy() for each in picked]


def _width(light: Tensor) -> float:
    """From the pixels' covariance, which spots of any brightness give as exp(-d^2 / 4 w^2).

    The spots that stand out in a dim movie would not do: many are narrow peaks of noise.
    """
    side = light.shape[-1]
    scaled = light - light.mean((1, 2), keepdim=True)
    scaled = scaled / scaled.std((1, 2), keepdim=True).clamp(min=1e-30)  # lest aggregates decide
    lags = torch.cartesian_prod(*[torch.arange(min(side // 2, LONGEST_LAG))] * 2)[1:]
    products = (scaled[:, y:, x:] * scaled[:, : side - y, : side - x] for x, y in lags.tolist())
    covariance = torch.stack([each.mean() for each in products])
    ladder = 0.5 * (side / 1.5) ** torch.linspace(0, 1, 40, dtype=torch.float32)
    curves = (-(lags**2).sum(1) / (4 * ladder[:, None] ** 2)).exp()
    curves = curves - curves.mean(1, keepdim=True)
    scores = (curves * covariance).sum(1) / curves.norm(dim=1) * (light.numel() / 2) ** 0.5
    return float(ladder[scores.argmax()]) if scores.max() > 4 else min(USUAL_WIDTH, side / 4)


def _spots_needed(images: Tensor, camera: Camera, width: float) -> int:
    corner = torch.zeros(len(images), 2, dtype=torch.float32)
    found: list[spot_search.Match] = []
    for _ in range(MOST_SPOTS):
        known = [each.spot for each in found]
        found.append(spot_search.find_spots(images, corner, known, camera, width).anywhere)
    typical = found[0].spot.height[found[0].evidence > CLEAR].median()
    real = [(each.evidence > CLEAR) & (each.spot.height > FAINTEST * typical) for each in found]
    counts = torch.stack(real).sum(0)
    return 2 + sum(bool((counts > k).float().mean() > MOST_CROWDED) for k in range(2, MOST_SPOTS))


def choose(samples: list[Tensor], camera: Camera, given: dict[str, float]) -> tuple[Priors, int]:
    """Priors in the camera's own units, but for those that are `given`, and K."""
    widths, spots, background = [], 2, camera.gain
    for images in filter(len, samples):
        widths.append(_width(light := camera.light(images)))
        spots = max(spots, _spots_needed(images, camera, widths[-1]))
        background = max(background, float(light.mean((1, 2)).median()))
    low = WIDTH_RANGE[0] * min(widths, default=USUAL_WIDTH)
    high = WIDTH_RANGE[1] * max(widths, default=USUAL_WIDTH)
    # The paper's priors stand in these ratios to its usual gain and background.
    scaled = Priors(
        gain_std=7 * camera.gain,
        background_mean_std=7 * background,
        background_std_std=0.7 * background,
        width_min=min(low, given.get("width_max", high) / 2),
        width_max=max(high, given.get("width_min", low) * 2),
    )
    return replace(scaled, **given), spots
