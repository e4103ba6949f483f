"""The fitted image, and how far the raw one lies from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels.pixel_offset import AnyOffset
from spotfuse.model.camera import Camera

SCENE_VARIABLES = ("background", "p_present", "height", "width", "x", "y")


class Scene(NamedTuple):
    """Posterior means of n images. A spot is drawn only if it is more likely present than not."""

    background: Tensor  # (n,)
    height: Tensor  # (n, K); 0 for an absent spot
    columns: Tensor  # (n, K, P): each spot's unit-area Gaussian along x
    rows: Tensor  # (n, K, P): and along y

    @classmethod
    def of(cls, means: dict[str, Tensor], xy: Tensor, side: int) -> "Scene":
        """From the posterior's variables, (n,) and (n, K), and the targets, (n, 2)."""
        width = means["width"].contiguous()[..., None]
        pixels = torch.arange(side, dtype=width.dtype, device=width.device)

        def profile(centre: Tensor) -> Tensor:
            squared = ((pixels - centre.contiguous()[..., None]) / width).square_()
            # The floor keeps products of two profiles from becoming slow subnormal numbers.
            return squared.mul_(-0.5).clamp_(min=-30).exp_().div_(width * math.sqrt(2 * math.pi))

        xy = xy.to(width.dtype)
        return cls(
            means["background"],
            means["height"] * (means["p_present"] > 0.5),
            profile(means["x"] + xy[:, :1]),
            profile(means["y"] + xy[:, 1:]),
        )

    def spots(self) -> Tensor:
        """The light of the spots alone, (n, P, P)."""
        rows = self.rows * self.height[..., None]
        light = rows[:, 0, :, None] * self.columns[:, 0, None, :]
        for k in range(1, rows.shape[1]):
            light += rows[:, k, :, None] * self.columns[:, k, None, :]
        return light


def residuals(images: Tensor, mean: Tensor, offset: AnyOffset) -> tuple[Tensor, Tensor]:
    """Pixels less the offset and `mean`, and 1 where a pixel is used. Elsewhere both are 0."""
    above = images.to(mean.dtype, copy=True).sub_(offset.lowest).clamp_(min=0)
    if images.is_floating_point():
        above.nan_to_num_(0, 0)
    used = above.sign()
    return above.sub_(offset.mean - offset.lowest).sub_(mean).mul_(used), used


def chi2_and_snr(
    images: Tensor, scene: Scene, spot: Tensor, camera: Camera
) -> tuple[Tensor, Tensor]:
    """Mean squared residual in units of the pixel noise, and the SNR of spot number `spot`, (n,).

    The SNR is the paper's: the image less its background, weighted by the spot's Gaussian, over the
    noise of the background. A pixel that was left out counts at its fitted value.
    """
    light = scene.spots()
    mean = light + scene.background[:, None, None]
    residual, used = residuals(images, mean, camera.offset)
    chosen = spot[:, None, None].expand(-1, 1, images.shape[-1])
    weights = scene.rows.gather(1, chosen).mT * scene.columns.gather(1, chosen)
    signal = _pixel_sum(light.add_(residual).mul_(weights))
    chi2 = _pixel_sum(residual.square_().div_(camera.variance(mean))) / _pixel_sum(used)
    noise = camera.variance(scene.background[:, None, None]).flatten(1).median(1).values.sqrt()
    return chi2, signal / noise


def _pixel_sum(pixels: Tensor) -> Tensor:
    # Along contiguous rows the order of a sum does not depend on the thread count.
    return pixels.flatten(1).contiguous().sum(1)
