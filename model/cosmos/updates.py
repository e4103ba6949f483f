"""Long steps for priors that have many children, which are moved to match.

A child's guide is about its prior times one measurement. Where the prior is tight, plain
coordinate steps would creep for hundreds of passes.
"""

from torch import Tensor

from spotfuse.kernels import PixelOffset, arguments, sum_to
from spotfuse.kernels.compiler import Buffer, Dual, Kernel, Lanes, exp, log, maximum, minimum, where
from spotfuse.kernels.guide import split_guide, spot_columns, spot_count
from spotfuse.kernels.special import Odds
from spotfuse.model.camera import Camera
from spotfuse.model.cosmos.program import background_sd_floor
from spotfuse.model.cosmos.visits import Visit
from spotfuse.model.interface import Chunk
from spotfuse.model.optimiser import LONGEST_STEP, clamp

AOI_SHARE = 0.5  # of the images' rate
FEW_SPOTS = 10  # with fewer than this the proximity's step is not lengthened


@Kernel
def follow_kernel(
    guide: Buffer, logit: Buffer, step: Buffer, usable: Buffer, counts: Buffer, *, spots: int
) -> None:
    odds = Odds(Dual(logit.at(0)))  # of the proximity over a uniform position's sd
    prior_variance, log_growth = odds.p * odds.p * (1 / 3), odds.q * step.at(0)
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
        weight = where(held & usable.load(), Odds(Dual(guide.load(spot.presence))).p, 0.0)
        pinned.append(weight)
        informative.append(weight * (1.0 - share) * (1.0 - share))
    counts.store(0, sum(pinned))
    counts.store(1, sum(informative))


def follow_proximity(
    guide: Tensor, logit: Tensor, step: Tensor, usable: Tensor, backend: str = "auto"
) -> Tensor:
    """Rescale q(x, y) of the spots that the prior holds at the target, in place.

    Each such guide is about the prior times a measurement, and stays so. `logit` and
    `step` are float32 (1,): the proximity's, and its latest change. Returns (2, ...): how many
    spots of each image are held, and how many exact measurements of a position they are worth.
    """
    counts = guide.new_empty((2, *guide.shape[:-1]))
    backend = arguments.kernel_backend(backend, guide)
    rows = arguments.writable_columns(guide)
    follow_kernel(
        backend,
        counts[0].numel(),
        rows,
        logit,
        step,
        usable.contiguous(),
        counts,
        spots=spot_count(guide),
    )
    return counts


def follow(visit: Visit, q_proximity: Tensor, last_step: Tensor) -> Tensor:
    """`follow_proximity` after the latest step of its logit, with the counts summed."""
    counts = follow_proximity(visit.guide, q_proximity[:1].float(), last_step[:1], visit.usable)
    return sum_to(visit.total(counts), (2, 1, 1, 1)).flatten()


def lengthening(held: Tensor, limit: Tensor | float) -> Tensor:
    """Held spots over the exact measurements that they are worth, up to `limit`.

    The guide's information about the proximity counts the former, and the data's is the latter.
    So Newton's step is this much longer, and the posterior's variance this much larger.
    """
    every, exact = held + FEW_SPOTS
    return every / exact.lerp(every, 1 / limit)


@Kernel
def background_step_kernel(
    aois: Buffer,
    gradient: Buffer,
    frames: Buffer,
    log_gain: Buffer,
    rate: Buffer,
    read_variance: Lanes,
    side: Lanes,
    moves: Buffer,
) -> None:
    """A Newton step on each AOI's background mean and sd, with its images' b integrated out.

    Each of F frames measures b with the variance e, so it is Normal(mean, t = sd^2 + e). The
    information is F / t for the mean and F / 2t^2 for sd^2, which gives the steps

        mean += t / F x d/d mean        sd^2 += t^2 / F x (d/d sd) / sd

    q(b) is then rebuilt around its measurement, whose weight in it is sd^2 / t.
    """
    gain, mean, excess = exp(log_gain.at(0)), exp(aois.load(0)), exp(aois.load(1))
    floor = background_sd_floor(mean, gain, side)
    error = Camera(PixelOffset(0.0, read_variance), gain).variance(mean) / (side * side)
    sd = floor + excess
    total = sd * sd + error
    scale = rate.at(0) * AOI_SHARE * total / maximum(frames.load().to("float"), 1.0)
    shift = clamp(scale / mean * gradient.load(0) / mean, -LONGEST_STEP, LONGEST_STEP)
    growth = scale / (sd * sd) * total / (excess * sd) * gradient.load(1)
    grown = maximum(sd * (clamp(growth, -0.3, 0.4) + 1.0).sqrt() - floor, floor * 0.02)

    trust = 1.0 / (error / ((floor + grown) * (floor + grown)) + 1.0)
    spread = trust * total / (sd * sd)  # q(b)'s new variance over its old
    results = shift, log(grown / excess), (1.0 - trust) * shift, spread - 1.0, log(spread)
    for column, value in enumerate(results):
        moves.store(column, value)


def step_backgrounds(
    chunk: Chunk, gradient: Tensor, q_gain: Tensor, rate: Tensor, backend: str = "auto"
) -> None:
    inputs, aois = chunk.inputs, chunk.state["q_aois"]
    shape, backend = aois.shape[:-1], arguments.kernel_backend(backend, aois)
    now, slopes = (arguments.columns(each, shape) for each in (aois, gradient))
    given = now, slopes, inputs.aoi_frames.contiguous(), q_gain[:1].float(), rate
    moves, numbers = now.new_empty(5, *shape), (float(inputs.offset.variance), float(inputs.side))
    background_step_kernel(backend, shape.numel(), *given, *numbers, moves)
    lift, stretch, narrowing = moves[2:]
    log_mean, log_shape = split_guide(chunk.state["q_images"])[0]
    log_mean += (log_mean - now[0]).mul_(stretch).add_(lift)
    log_shape -= narrowing
    aois += moves[:2].movedim(0, -1)
