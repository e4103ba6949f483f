"""Reparameterised Gamma and Beta draws, with the guide's log density at each.

A density is differentiated through its draw alone. The part left out has mean zero, and without
it the gradient's noise vanishes where the guide matches the posterior (Roeder et al., 2017).
"""

from typing import NamedTuple

from spotfuse.kernels.compiler import Dual, Lanes, exp, log, maximum, where
from spotfuse.kernels.gamma.noise import BOOSTS, GammaNoise
from spotfuse.kernels.special import (
    HALF_LOG_2PI,
    Odds,
    exp_excess,
    expm1,
    log1p,
    stirling_errors,
)

SMALLEST_CUBE_ROOT = 1e-3


def log_unit_gamma(log_shape: Dual, noise: GammaNoise) -> Dual:
    """The log of a Gamma draw of mean 1: Wilson-Hilferty at shape + 4, then four steps down."""
    shape = exp(log_shape.value)
    inverse = 1.0 / (shape + BOOSTS)
    spread = noise.normal * inverse.sqrt() * (1 / 3)
    unclamped = spread - inverse * (1 / 9)
    root = maximum(unclamped, SMALLEST_CUBE_ROOT - 1.0)  # the cube root, less 1
    root_slope = where(unclamped < root, 0.0, inverse * (1 / 9) - spread * 0.5)
    value = 3.0 * log1p(root) + log1p(BOOSTS / shape)
    slope = (3.0 * root_slope * shape / (1.0 + root) - BOOSTS) * inverse
    for step, log_uniform in enumerate(noise.log_uniforms):
        share = 1.0 / (shape + step)
        value = value + log_uniform * share
        slope = slope - log_uniform * share * (share * shape)
    return Dual.chain(value, (log_shape, slope))


def gamma_log_density(log_shape: Lanes, log_ratio: Dual) -> Dual:
    """The density of log v, at log(v / mean)."""
    shape, ratio = exp(log_shape), log_ratio.value
    peak = 0.5 * log_shape - HALF_LOG_2PI - stirling_errors(shape)[0]
    return Dual.chain(peak - shape * exp_excess(ratio), (log_ratio, -shape * expm1(ratio)))


class GammaDraw:
    def __init__(self, log_mean: Dual, log_shape: Dual, noise: GammaNoise) -> None:
        self.log_mean, self.log_shape = log_mean, log_shape
        self.log_unit = log_unit_gamma(log_shape, noise)
        self.log_value = log_mean + self.log_unit
        self.log_density = self._log_density(log_mean.value, log_shape.value)  # of log v

    def _log_density(self, log_mean: Lanes, log_shape: Lanes) -> Dual:
        return gamma_log_density(log_shape, self.log_mean - log_mean + self.log_unit)

    def log_prior(self, log_mean: Dual, log_shape: Dual) -> Dual:
        """A Gamma prior's density of log v. Its slopes in the prior's own parameters are means
        over the draw, known exactly, because Newton steps on a tight prior amplify any noise."""
        density = self._log_density(log_mean.value, log_shape.value)
        shape, gap = exp(log_shape.value), self.log_mean.value - log_mean.value
        narrower = stirling_errors(shape)[1] - stirling_errors(exp(self.log_shape.value))[1]
        return Dual.chain(
            density.value,
            (density, 1),
            (log_mean, shape * expm1(gap)),
            (log_shape, shape * (narrower - exp_excess(gap))),
        )


class BetaDraw(NamedTuple):
    logit: Dual
    unit: Dual  # the draw u, between 0 and 1
    log_density: Dual  # of u
    mean_logit: Lanes
    shortfall: Lanes  # how far the mean of log(u (1 - u)) lies below its value at the mean


def beta_draw(mean_logit: Dual, log_spare_size: Dual, noise: list[GammaNoise]) -> BetaDraw:
    """A Beta of size 2 + exp(log_spare_size), as the ratio of two Gammas."""
    mean, spare = Odds(mean_logit), exp(log_spare_size.value)
    size = spare + 2.0
    log_size = Dual.chain(log(size), (log_spare_size, spare / size))
    shift = log_unit_gamma(log_size + mean.log_p, noise[0]) - log_unit_gamma(
        log_size + mean.log_q, noise[1]
    )
    logit = mean_logit + shift
    drawn, p, q, d = Odds(logit), mean.p, mean.q, shift.value

    # p log(p / u) + q log(q / (1 - u)), and u - p. The size multiplies both, so near the mean
    # they take forms in which nothing cancels.
    near = abs(d) < 1.0
    divergence = where(
        near,
        log1p(q * exp_excess(-p * d) + p * exp_excess(q * d)),
        p * (mean.log_p.value - drawn.log_p.value) + q * (mean.log_q.value - drawn.log_q.value),
    )
    overshoot = where(near, p * drawn.q * expm1(d), drawn.p - p)
    errors, digamma_errors = zip(*(stirling_errors(size * part) for part in (1, p, q)), strict=True)
    peak = 0.5 * (log_size.value + mean.log_p.value + mean.log_q.value) - HALF_LOG_2PI
    peak = peak + errors[0] - errors[1] - errors[2]
    value = peak - size * divergence - drawn.log_p.value - drawn.log_q.value
    density = Dual.chain(value, (logit, drawn.p - drawn.q - size * overshoot))
    shortfall = digamma_errors[1] + digamma_errors[2] - 2.0 * digamma_errors[0]
    return BetaDraw(logit, drawn.probability, density, mean_logit.value, shortfall)
