"""One image's ELBO, from its guide parameters."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from spotfuse.kernels.compiler import Dual, Lanes, log
from spotfuse.kernels.elbo.spots import SpotGuide, ThetaPrior, pattern_log_weights
from spotfuse.kernels.gamma.maths import GammaDraw
from spotfuse.kernels.gamma.noise import Noise
from spotfuse.kernels.guide import BACKGROUND, reach
from spotfuse.kernels.likelihood.maths import Spot
from spotfuse.kernels.special import dual_exp, log_sum_exp


class Parents(NamedTuple):
    """The variables above an image in the model. The last four belong to learned priors."""

    gain: Dual
    proximity: Dual
    pi_logit: Dual
    lamda: Dual
    background_log_mean: Dual
    background_log_shape: Dual
    height_log_mean: Dual | None = None
    height_log_shape: Dual | None = None
    width_logit: Dual | None = None
    width_log_size: Dual | None = None


def _height_log_prior(height: GammaDraw, parents: Parents, height_std: Lanes) -> Dual:
    """The density of log h."""
    if parents.height_log_mean is not None and parents.height_log_shape is not None:
        return height.log_prior(parents.height_log_mean, parents.height_log_shape)
    scaled = height.log_value - log(height_std)
    return scaled - dual_exp(scaled * 2.0) * 0.5 + math.log(2 / math.pi) / 2


def elbo_of_image(
    pixel_loop: Callable[..., Any],
    side: int,
    target: tuple[Lanes, Lanes],
    column: Callable[[int], Dual],
    spot_count: int,
    parents: Parents,
    noise: Noise,
    height_std: Lanes,
    width_limits: tuple[Lanes, Lanes],
    gradient: bool,
) -> Dual:
    drawn = GammaDraw(column(BACKGROUND.log_mean), column(BACKGROUND.log_shape), noise(0))
    background = dual_exp(drawn.log_value)
    prior = drawn.log_prior(parents.background_log_mean, parents.background_log_shape)
    elbo = prior - drawn.log_density

    guides = [SpotGuide(column, k) for k in range(spot_count)]
    theta = ThetaPrior(spot_count, parents.pi_logit, parents.lamda, parents.proximity, side)
    spots, positions = [], []
    for guide in guides:
        height, width, (x, y) = guide.height(noise), guide.width(noise), guide.position(noise)
        log_guide = Dual.sum(draw.log_density for draw in (height, width, x, y))
        log_ratio = _height_log_prior(height, parents, height_std) - log_guide
        if parents.width_logit is not None and parents.width_log_size is not None:
            log_ratio = log_ratio + width.log_prior(parents.width_logit, parents.width_log_size)
        elbo = elbo + guide.presence.probability * (log_ratio + theta.control_variate((x, y)))
        positions.append((x, y))
        spots.append(
            [
                dual_exp(height.log_value),
                width.unit * (width_limits[1] - width_limits[0]) + width_limits[0],
                (x.unit - 0.5) * (2 * reach(side)) + target[0],
                (y.unit - 0.5) * (2 * reach(side)) + target[1],
            ]
        )

    log_weights = pattern_log_weights(guides)
    weights = [dual_exp(log_weight) for log_weight in log_weights]
    joints = theta.log_joints(positions)
    for weight, log_weight, joint in zip(weights, log_weights, joints, strict=True):
        elbo = elbo + weight * (log_sum_exp(list(joint.values())) - log_weight)

    elbo, background = elbo.settled(), background.settled()
    spots = [[field.settled() for field in spot] for spot in spots]
    weights = [weight.settled() for weight in weights]
    # The weights are known before the pixel loop, so one pass gives the value and its gradient.
    values, gradients = pixel_loop(
        background.value,
        [Spot(*(field.value for field in spot)) for spot in spots],
        parents.gain.value,
        [{m: weight.value for m, weight in enumerate(weights)}] if gradient else [],
    ).evaluate()
    # Relative to their mean, so that rounding in the weights does not multiply 1,000 nats.
    pairs = list(zip(weights, values, strict=True))
    mean = sum((weight.value * value for weight, value in pairs[1:]), weights[0].value * values[0])
    elbo = elbo + Dual.sum(weight * (value - mean) for weight, value in pairs)
    slopes = []
    for by in gradients:
        slopes += [(background, by.background), (parents.gain, by.gain)]
        for k, spot in enumerate(spots):
            slopes += zip(spot, by.spots[k], strict=True)
    return elbo + Dual.chain(mean, *slopes)
