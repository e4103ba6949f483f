"""Start the guide near the answer. Each stage works on any run of AOIs, and the globals' start
comes from per-AOI tallies, so a fit can share the AOIs out."""

import math
from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels import ImageGuide, sum_to
from spotfuse.kernels.blocks import block_pixels, side_by_side, spans
from spotfuse.kernels.guide import empty_guide
from spotfuse.model.camera import Camera
from spotfuse.model.cosmos import spot_search
from spotfuse.model.cosmos.program import background_sd_floor
from spotfuse.model.cosmos.spot_search import Spot
from spotfuse.model.inputs import Inputs
from spotfuse.model.optimiser import global_parameter
from spotfuse.model.variables import global_variables

SAMPLED_FRAMES = 16
PROXIMITY = 0.4


def block_images(inputs: Inputs) -> int:
    return max(1, block_pixels(inputs.xy.device) // inputs.side**2)


def search_images(inputs: Inputs) -> int:
    """A block for work whose pixels stay in the kernels, which on a CPU need no memory for them."""
    return block_images(inputs) * (8 if inputs.xy.is_cpu else 1)


def measure_noise(inputs: Inputs) -> Tensor:
    """(aoi, channel, 2): rough gain and background, or NaN, from a few frames of each AOI."""
    every = max(1, inputs.usable.shape[1] // SAMPLED_FRAMES)
    images, usable = inputs.images[:, ::every], inputs.usable[:, ::every]
    rows, measured = max(1, block_images(inputs) // usable[0].numel()), []
    for block, used in zip(images.split(rows), usable.split(rows), strict=True):
        pixels = Camera(inputs.offset).light(block.flatten(0, 2))
        # Differencing along both axes cancels most of a spot, and leaves four pixels' noise.
        variance = (pixels.diff(dim=1).diff(dim=2) ** 2).mean((1, 2)) / 4
        light = pixels.mean((1, 2)).clamp(min=0.1 * variance.sqrt() + 1e-6)
        gain = (variance - inputs.offset.variance).maximum(variance / 20) / light
        both = torch.stack([gain.maximum(light * 1e-6), light], -1).unflatten(0, used.shape)
        measured.append(both.where(used[..., None], math.nan).nanmedian(1).values)
    return torch.cat(measured)


def rough_camera(measured: Tensor, inputs: Inputs) -> Camera:
    """From `measure_noise` of all AOIs."""
    return Camera(
        inputs.offset, inputs.known_gain or float(measured[..., 0].nanmedian().nan_to_num(1.0))
    )


def height_noise(measured: Tensor, inputs: Inputs) -> Tensor:
    """Each channel's standard error of a dim spot's height."""
    camera = rough_camera(measured, inputs)
    background = measured[..., 1].nanmedian(0).values.nan_to_num(camera.gain).double()
    return (4 * math.pi * camera.variance(background)).sqrt() * spot_search.usual_width(inputs)


def _search(inputs: Inputs, camera: Camera) -> tuple[Tensor, Spot]:
    """Each image's background (n,), and its spots (n, K), taken out one by one."""
    on_target = inputs.may_bind[:, None, None].expand(inputs.usable.shape)
    flat = [each.flatten(0, 2) for each in (inputs.images, inputs.xy.float(), on_target)]
    backgrounds, found = (
        flat[1].new_empty(len(flat[1])),
        flat[1].new_empty(4, len(flat[1]), inputs.spots),
    )
    width = spot_search.usual_width(inputs)

    def search(block: slice) -> None:
        images, xy, favour = (each[block] for each in flat)
        known: list[Spot] = []
        taken = xy.new_zeros(())
        for k in range(inputs.spots):
            matches = spot_search.find_spots(images, xy, known, camera, width)
            spot, shed = spot_search.likelier(matches, favour)
            favour = favour & spot_search.far_from_target(spot)
            found[:, block, k] = torch.stack(spot)
            # Every image has a best bump. Only one that is likely a spot lowers the background.
            error = 4 * math.pi * width**2 * camera.variance(matches.background)
            taken = taken + shed * (spot.height**2 > 2 * spot_search.DOUBT * error)
            known.append(spot)
        backgrounds[block] = (matches.background - taken).clamp(min=camera.gain / 10)

    side_by_side(search, spans(len(backgrounds), search_images(inputs)), backgrounds.device)
    return backgrounds, Spot(*found)


def local_start(inputs: Inputs, camera: Camera) -> dict[str, Tensor]:
    """The per-AOI and per-image parameters."""
    measured, spots = _search(inputs, camera)
    usable = inputs.usable
    measured = measured.view(usable.shape).where(usable, camera.gain)

    def frame_mean(values: Tensor) -> Tensor:
        total, count = (
            sum_to(v, inputs.aoi_frames.shape) for v in (values * usable, usable.float())
        )
        return total.double() / count.clamp(min=1)

    mean = frame_mean(measured).clamp(min=camera.gain / 10)
    error = camera.variance(mean) / inputs.side**2  # of one image's measurement
    # Misjudged spots add to the scatter. Too small an sd recovers sooner than too large a one.
    scatter = frame_mean((measured - mean.float()) ** 2) - 1.5 * error
    floor = background_sd_floor(mean, camera.gain, inputs.side)
    sd = scatter.clamp(min=0).sqrt().maximum(1.5 * floor)
    trust = (sd**2 / (sd**2 + error)).float()
    background = (mean.float() + trust * (measured - mean.float())).flatten()
    variance = (trust * error.float()).expand(usable.shape).flatten()

    guide = empty_guide(usable.shape, inputs.spots, usable.device)
    flat, rows = guide.flatten(0, 2), 8 * block_images(inputs)
    for first in range(0, len(flat), rows):
        at = slice(first, first + rows)
        some = Spot(*(field[at] for field in spots))
        flat[at] = spot_search.guide_of(background[at], variance[at], some, camera, inputs)
    return {"q_aois": torch.stack([mean, sd - floor], -1).log(), "q_images": guide}


def tallies(inputs: Inputs, guide: Tensor) -> Tensor:
    """(aoi, channel, 6): images, those on target, those with a spot there, spots, and the sums
    of the spots' log heights and of their squares."""
    rows = []
    step = max(1, 8 * block_images(inputs) // inputs.usable[0].numel())
    for packed, usable, on_target in zip(
        guide.split(step), inputs.usable.split(step), inputs.may_bind.split(step), strict=True
    ):
        q = ImageGuide.unpack(packed, inputs.side, inputs.priors.width_limits)
        seen, log_height = q.presence_logit > 0, q.height_mean.log()
        near = seen & ~spot_search.far_from_target(
            Spot(q.height_mean, q.width_mean, q.x_mean, q.y_mean)
        )
        on_target = on_target[:, None, None].expand_as(usable)
        moments = [(seen * log_height**power).sum(-1) for power in range(3)]
        counts = torch.stack([usable, on_target, on_target & near.any(-1), *moments]) * usable
        rows.append(sum_to(counts, (6, len(usable), 1, usable.shape[2]))[:, :, 0].double())
    return torch.cat(rows, 1).movedim(0, -1)


def global_start(totals: Tensor, gain: float, inputs: Inputs) -> dict[str, Tensor]:
    """From `tallies` summed over all AOIs."""
    images, on_target, near, spots, log_heights, squares = totals.unbind(-1)
    variables: Any = global_variables(inputs.learned)
    nonspecific = (spots - near + 1).maximum(images / 100)
    bound = (near + 1).maximum(on_target / 100)
    limit = variables["proximity"].limits(inputs)[1]
    proximity = min(PROXIMITY, limit / 2)
    start = {
        "gain": (totals.new_tensor(gain), images.sum() * inputs.side**2 / 2),
        "proximity": (totals.new_tensor(proximity), 3 + 4 * bound.sum() * limit / proximity),
        "pi": (bound / (on_target + 2), on_target + 2),
        "lamda": (nonspecific / (images + 2), nonspecific),
    }
    if "height" in inputs.learned:
        low, high = variables["height_prior_mean"].limits(inputs)
        centre = log_heights / spots.clamp(min=1)
        spread = squares / spots.clamp(min=1) - centre**2
        mean = (centre + spread / 2).exp().maximum(1.5 * low).minimum(high / 2)
        shape = (1 / (spread + 0.1)).clamp(min=1.5)
        start["height_prior_mean"] = (mean, 3 + (spots + 1) * shape * high / mean)
        start["height_prior_shape"] = (shape, 3 + 2 * spots)
    start["width_prior_mean"] = (
        torch.full_like(spots, spot_search.usual_width(inputs)),
        3 + 20 * spots,
    )
    start["width_prior_size"] = (torch.full_like(spots, 10.0), 3 + 25 * spots)
    return {f"q_{name}": global_parameter(name, *start[name], inputs) for name in variables}


def start_values(inputs: Inputs) -> dict[str, Tensor]:
    """Every parameter of the guide, for inputs that hold the whole data set."""
    camera = rough_camera(measure_noise(inputs), inputs)
    local = local_start(inputs, camera)
    return global_start(tallies(inputs, local["q_images"]).sum(0), camera.gain, inputs) | local
