"""Long steps for priors that have many children, which are moved to match.

A child's guide is about its prior times one measurement. Where the prior is tight, plain
coordinate steps would creep for hundreds of passes.
"""

import torch
from torch import Tensor

from spotfuse.kernels import arguments, sum_to
from spotfuse.kernels.compiler import Buffer, Dual, Kernel, exp, minimum, where
from spotfuse.kernels.guide import split_guide, spot_columns, spot_count
from spotfuse.kernels.special import Odds
from spotfuse.model.camera import Camera
from spotfuse.model.cosmos.program import background_point, background_sd_floor
from spotfuse.model.interface import Chunk
from spotfuse.model.optimiser import LONGEST_STEP

FEW_SPOTS = 10  # with fewer than this the proximity's step is not lengthened


@Kernel
def follow_kernel(guide: Buffer, move: Buffer, counts: Buffer, *, spots: int) -> None:
    prior_variance, log_growth = move.at(0) * move.at(0), move.at(1)
    pinned, informative = [], []
    for spot in map(spot_columns, range(spots)):
        x, y, log_size = map(guide.load, (spot.x, spot.y, spot.position_size))
        # The prior's share of the guide's precision. A position is about half its logit.
        share = 1.0 / ((exp(log_size) + 3.0) * prior_variance)
        held = (share < 1.5) & (x * x + y * y < 36.0 * prior_variance)
        share = where(held, minimum(share, 1.0), 0.0)
        growth = 2.0 * share * log_growth
        guide.store(spot.x, x + x * growth)
        guide.store(spot.y, y + y * growth)
        guide.store(spot.position_size, log_size - growth)
        weight = where(held, Odds(Dual(guide.load(spot.presence))).p, 0.0)
        pinned.append(weight)
        informative.append(weight * (1.0 - share) * (1.0 - share))
    counts.store(0, sum(pinned))
    counts.store(1, sum(informative))


def follow_proximity(guide: Tensor, move: Tensor, backend: str = "auto") -> Tensor:
    """Rescale q(x, y) of the spots that the prior holds at the target, in place.

    Each such guide is about the prior times a measurement, and stays so. `move` is float32:
    the proximity over (P + 1) / 2, and the latest change in its log. Returns (2, ...): how many
    spots of each image are held, and how many exact measurements of a position they are worth.
    """
    counts = guide.new_empty((2, *guide.shape[:-1]))
    backend = arguments.kernel_backend(backend, guide)
    rows = arguments.writable_columns(guide)
    follow_kernel(backend, counts[0].numel(), rows, move, counts, spots=spot_count(guide))
    return counts


def follow(chunk: Chunk, q_proximity: Tensor, last_step: Tensor) -> Tensor:
    """`follow_proximity` after the latest step of its logit, with the counts summed."""
    share = q_proximity[0].sigmoid()
    move = torch.stack([share * 3**-0.5, (1 - share) * last_step[0]]).float()
    counts = follow_proximity(chunk.state["q_images"], move) * chunk.inputs.usable
    return sum_to(counts, (2, 1, 1, 1)).flatten()


def lengthening(held: Tensor, limit: Tensor | float) -> Tensor:
    """Held spots over the exact measurements that they are worth, up to `limit`.

    The guide's information about the proximity counts the former, and the data's is the latter.
    So Newton's step is this much longer, and the posterior's variance this much larger.
    """
    return (held[0] + FEW_SPOTS) / (held[1] + (held[0] - held[1]) / limit + FEW_SPOTS)


def step_backgrounds(chunk: Chunk, gradient: Tensor, q_gain: Tensor, rate: Tensor) -> None:
    """A Newton step on each AOI's background mean and sd, with its images' b integrated out.

    Each of F frames measures b with the variance e, so it is Normal(mean, t = sd^2 + e). The
    information is F / t for the mean and F / 2t^2 for sd^2, which gives the steps

        mean += t / F x d/d mean        sd^2 += t^2 / F x (d/d sd) / sd

    q(b) is then rebuilt around its measurement, whose weight in it is sd^2 / t.
    """
    inputs, aois, gain = chunk.inputs, chunk.state["q_aois"], q_gain[0].exp()
    mean, sd = background_point(aois, q_gain, inputs).values()
    error, variance = Camera(inputs.offset, gain).variance(mean) / inputs.side**2, sd * sd
    total = variance + error
    scale = rate * total / inputs.aoi_frames.clamp(min=1)
    shift = (scale * gradient[..., 0] / (mean * mean)).clamp(-LONGEST_STEP, LONGEST_STEP)
    growth = scale * total * gradient[..., 1] / (aois[..., 1].exp() * sd * variance)
    floor = background_sd_floor(mean, gain, inputs.side)
    excess = (sd * (1 + growth.clamp(-0.3, 0.4)).sqrt() - floor).maximum(0.02 * floor)

    trust = 1 / (1 + error / (floor + excess) ** 2)
    spread = trust * total / variance  # q(b)'s new variance over its old
    centre, lift, stretch, narrowing = torch.stack(
        [aois[..., 0], (1 - trust) * shift, spread - 1, spread.log()]
    ).float()
    log_mean, log_shape = split_guide(chunk.state["q_images"])[0]
    log_mean += (log_mean - centre).mul_(stretch).add_(lift)
    log_shape -= narrowing
    aois.copy_(torch.stack([aois[..., 0] + shift, excess.log()], -1))
