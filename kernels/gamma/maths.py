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


class Beta:
    """A Beta distribution of u, by the logit of its mean p and its size."""

    def __init__(self, mean_logit: Dual, size: Lanes, log_size: Lanes) -> None:
        self.mean_logit, self.mean, self.size = mean_logit, Odds(mean_logit), size
        parts = (stirling_errors(size * part) for part in (1, self.mean.p, self.mean.q))
        errors, digamma = zip(*parts, strict=True)
        peak = 0.5 * (log_size + self.mean.log_p.value + self.mean.log_q.value) - HALF_LOG_2PI
        self.peak = peak + errors[0] - errors[1] - errors[2]
        # How far the means of log u and log(1 - u) lie below their values at the mean.
        self.shortfalls = digamma[1] - digamma[0], digamma[2] - digamma[0]
        self.shortfall = digamma[1] + digamma[2] - 2.0 * digamma[0]

    def log_density(self, logit: Dual, d: Lanes) -> Dual:
        """At a logit that lies d above the mean's."""
        mean, drawn, p, q = self.mean, Odds(logit), self.mean.p, self.mean.q
        # p log(p / u) + q log(q / (1 - u)), and u - p. The size multiplies both, so near the mean
        # they take forms in which nothing cancels.
        near = abs(d) < 1.0
        divergence = where(
            near,
            log1p(q * exp_excess(-p * d) + p * exp_excess(q * d)),
            p * (mean.log_p.value - drawn.log_p.value) + q * (mean.log_q.value - drawn.log_q.value),
        )
        overshoot = where(near, p * drawn.q * expm1(d), drawn.p - p)
        value = self.peak - self.size * divergence - drawn.log_p.value - drawn.log_q.value
        return Dual.chain(value, (logit, drawn.p - drawn.q - self.size * overshoot))


class BetaDraw(NamedTuple):
    logit: Dual
    unit: Dual  # the draw u, between 0 and 1
    log_density: Dual  # of u
    guide: Beta

    def log_prior(self, mean_logit: Dual, log_size: Dual) -> Dual:
        """A Beta prior's density of u, with exact slopes as in `GammaDraw.log_prior`."""
        prior, guide = Beta(mean_logit, exp(log_size.value), log_size.value), self.guide
        density = prior.log_density(self.logit, self.logit.value - mean_logit.value)
        # The guide's means of log u and of log(1 - u), less the prior's.
        up = guide.mean.log_p.value - prior.mean.log_p.value - guide.shortfalls[0]
        down = guide.mean.log_q.value - prior.mean.log_q.value - guide.shortfalls[1]
        up, down = up + prior.shortfalls[0], down + prior.shortfalls[1]
        p, q = prior.mean.p, prior.mean.q
        by_mean, by_size = prior.size * p * q * (up - down), prior.size * (p * up + q * down)
        return Dual.chain(density.value, (density, 1), (mean_logit, by_mean), (log_size, by_size))


def beta_draw(
    mean_logit: Dual, log_spare_size: Dual, noise: list[GammaNoise], least_size: float = 2.0
) -> BetaDraw:
    """A Beta of size least_size + exp(log_spare_size), as the ratio of two Gammas."""
    spare = exp(log_spare_size.value)
    size = spare + least_size
    log_size = Dual.chain(log(size), (log_spare_size, spare / size))
    guide = Beta(mean_logit, size, log_size.value)
    up = log_unit_gamma(log_size + guide.mean.log_p, noise[0])
    shift = up - log_unit_gamma(log_size + guide.mean.log_q, noise[1])
    logit = mean_logit + shift
    return BetaDraw(logit, Odds(logit).probability, guide.log_density(logit, shift.value), guide)
