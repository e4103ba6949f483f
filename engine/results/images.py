"""From the fitted guide to the posterior's per-image variables."""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from spotfuse.kernels import ImageGuide
from spotfuse.kernels.blocks import side_by_side
from spotfuse.model.camera import Camera
from spotfuse.model.variables import CONCENTRATIONS, spot_limits
from spotfuse.results.quantiles import beta_interval, gamma_interval
from spotfuse.results.residuals import SCENE_VARIABLES, Scene, chi2_and_snr

# Elements in one temporary: they stay in a CPU's cache, and keep a GPU busy.
CPU_BLOCK, GPU_BLOCK = 2**17, 2**24


@torch.no_grad()
def summarise_images(
    images: Tensor,
    xy: Tensor,
    usable: Tensor,
    guide: Tensor,
    theta_log_probs: Tensor,
    camera: Camera,
    width_limits: tuple[float, float],
    level: float = 0.95,
) -> dict[str, Tensor]:
    """Every per-image variable of the posterior, in float32 on the inputs' device.

    `usable` is (aoi, frame, channel), and the others add (P, P), (2,), (2 + 8K,) and (K + 1,).
    Pixels at or below the lowest offset are left out, and images that are not usable get NaN.
    """
    batch, side = usable.shape, images.shape[-1]
    images, xy, usable, guide, theta_log_probs = (
        tensor.flatten(0, len(batch) - 1) for tensor in (images, xy, usable, guide, theta_log_probs)
    )
    limits = spot_limits(side, width_limits)
    summary: dict[str, Tensor] = {}

    def summarise(block: slice) -> None:
        found = _means(ImageGuide.unpack(guide[block].float(), side, width_limits))
        found |= intervals(found, limits, level)
        found |= _classify(theta_log_probs[block].float())
        found |= _goodness(images[block], xy[block], found, camera.at(block))
        keep = torch.where(usable[block], 1.0, torch.nan)
        for name, values in found.items():
            if name not in summary:  # if two threads get here, the first one's tensor stays
                summary.setdefault(name, values.new_empty(len(usable), *values.shape[1:]))
            torch.mul(values, keep if values.ndim == 1 else keep[:, None], out=summary[name][block])

    side_by_side(summarise, blocks(len(usable), 8, images.device), images.device)
    return {name: values.unflatten(0, batch) for name, values in summary.items()}


def blocks(count: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    step = max(1, (CPU_BLOCK if device.type == "cpu" else GPU_BLOCK) // elements_each)
    return (slice(start, start + step) for start in range(0, max(count, 1), step))


def intervals(
    factors: dict[str, Tensor], limits: dict[str, tuple[float, float]], level: float
) -> dict[str, Tensor]:
    """NAME_lower and NAME_upper from means and concentrations. Names in `limits` are Betas."""
    found = {}
    for name, concentration in CONCENTRATIONS.items():
        factor = factors[name], factors[concentration]
        found[f"{name}_lower"], found[f"{name}_upper"] = (
            beta_interval(*factor, *limits[name], level)
            if name in limits
            else gamma_interval(*factor, level)
        )
    return found


def _means(guide: ImageGuide) -> dict[str, Tensor]:
    found = {name.removesuffix("_mean"): field for name, field in guide._asdict().items()}
    found["p_present"] = 1 / (1 + (-found.pop("presence_logit")).exp())
    return {name: values.contiguous() for name, values in found.items()}


def _classify(theta_log_probs: Tensor) -> dict[str, Tensor]:
    unbound, *bound = (column.contiguous() for column in theta_log_probs.unbind(-1))
    top = reduce(torch.maximum, bound).clamp(min=-1e30)  # all -inf in a control
    log_odds = reduce(torch.add, [(spot - top).exp() for spot in bound]).log() + top - unbound
    return {
        "p_specific": 1 / (1 + (-log_odds).exp()),
        "log_odds": log_odds,
        "call": torch.where(log_odds.isnan(), log_odds, (log_odds > 0).float()),
        "p_theta": torch.stack(bound, -1).exp().clamp(max=1),
    }


def _goodness(
    images: Tensor, xy: Tensor, found: dict[str, Tensor], camera: Camera
) -> dict[str, Tensor]:
    side = images.shape[-1]
    specific = found["p_theta"].argmax(-1)
    parts = []
    for block in blocks(len(images), side * side, images.device):
        scene = Scene.of({name: found[name][block] for name in SCENE_VARIABLES}, xy[block], side)
        parts.append(chi2_and_snr(images[block], scene, specific[block], camera.at(block)))
    chi2, snr = (torch.cat(part) for part in zip(*parts, strict=True))
    return {"chi2": chi2, "snr": torch.where(found["call"] > 0, snr, torch.nan)}
