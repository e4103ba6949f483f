"""The per-image ELBO, as the equations have it. Batches are (n,)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from spotfuse.kernels.gamma.reference import log_unit_gamma
from spotfuse.kernels.guide import SpotColumns, reach, split_guide
from spotfuse.kernels.likelihood.reference import image_log_prob, pattern_bits
from spotfuse.kernels.pixel_offset import AnyOffset


def presence_rate(lamda: Tensor, slots: int) -> Tensor:
    """r(n) = E[min(Poisson(lamda), n)] / n: the chance that a free slot holds a spot."""
    counts = torch.arange(1, slots + 1, dtype=lamda.dtype, device=lamda.device)
    tails = [-torch.expm1(-lamda)]  # P(N > 0), P(N > 1), ...
    for j in range(1, slots):
        tails.append(tails[-1] - torch.exp(j * lamda.log() - lamda - counts[j].lgamma()))
    return torch.stack(tails).mean(0)


def _gamma_log_density(log_value: Tensor, log_mean: Tensor, log_shape: Tensor) -> Tensor:
    shape, log_rate = log_shape.exp(), log_shape - log_mean
    return (
        shape * log_rate + (shape - 1) * log_value - (log_rate + log_value).exp() - shape.lgamma()
    )


def _gamma_log_prior(
    log_value: Tensor, guide: Sequence[Tensor], log_mean: Tensor, log_shape: Tensor
) -> Tensor:
    """Sampled, but differentiated in the prior's parameters through its mean under the guide."""
    guide_log_mean, guide_log_shape = (column.detach() for column in guide)
    mean_log = guide_log_mean + guide_log_shape.exp().digamma() - guide_log_shape
    shape, log_rate = log_shape.exp(), log_shape - log_mean
    expected = shape * (log_rate + mean_log) - (log_rate + guide_log_mean).exp() - shape.lgamma()
    sampled = _gamma_log_density(log_value, log_mean.detach(), log_shape.detach())
    return sampled + (expected - expected.detach())


def _beta_log_density(logit: Tensor, first: Tensor, second: Tensor) -> Tensor:
    normaliser = (first + second).lgamma() - first.lgamma() - second.lgamma()
    return (first - 1) * logsigmoid(logit) + (second - 1) * logsigmoid(-logit) + normaliser


def _beta_log_prior(
    logit: Tensor, guide: SpotColumns, mean_logit: Tensor, log_size: Tensor
) -> Tensor:
    """Of a width, differentiated as `_gamma_log_prior` is."""
    a, b = ((log_size.exp() * (sign * mean_logit).sigmoid())[:, None] for sign in (1, -1))
    size, mean = 2 + guide.width_size.detach().exp(), guide.width.detach().sigmoid()
    up, down = ((size * share).digamma() - size.digamma() for share in (mean, 1 - mean))
    expected = a * up + b * down + (a + b).lgamma() - a.lgamma() - b.lgamma()
    return _beta_log_density(logit, a.detach(), b.detach()) + (expected - expected.detach())


class _Draws(NamedTuple):
    """Each method gives a draw and the guide's log density, differentiable through the draw."""

    key: Tensor
    image: Tensor
    first: Tensor | int

    def gamma(self, log_mean: Tensor, log_shape: Tensor, draw: int) -> tuple[Tensor, Tensor]:
        log_value = log_mean + self._unit(log_shape.exp(), draw)
        return log_value, _gamma_log_density(log_value, log_mean.detach(), log_shape.detach())

    def beta(self, mean_logit: Tensor, log_spare_size: Tensor, draw: int) -> tuple[Tensor, Tensor]:
        size = 2 + log_spare_size.exp()
        first, second = size * mean_logit.sigmoid(), size * (-mean_logit).sigmoid()
        logit = mean_logit + self._unit(first, draw) - self._unit(second, draw + 1)
        return logit, _beta_log_density(logit, first.detach(), second.detach())

    def position(self, spots: SpotColumns) -> tuple[tuple[Tensor, Tensor], ...]:
        size = spots.position_size
        return self.beta(spots.x, size, 3), self.beta(spots.y, size, 5)

    def _unit(self, shape: Tensor, draw: int) -> Tensor:
        return log_unit_gamma(shape, self.key, self.image, self.first + draw)


def spot_draws(guide: Tensor, key: Tensor, index: Tensor) -> tuple[SpotColumns, _Draws, Tensor]:
    """Parameters (n, K), their draws, and log q(m) (n, 2^K)."""
    spots = split_guide(guide)[1]
    first = 1 + 7 * torch.arange(spots.x.shape[1], device=guide.device)
    signs = 2 * pattern_bits(spots.x.shape[1], guide) - 1
    log_weights = logsigmoid(spots.presence[:, None] * signs).sum(-1)
    return spots, _Draws(key, index[:, None], first), log_weights


def _concentration(proximity: Tensor, side: int) -> Tensor:
    """(n, 1): a specific spot's x and y are Beta(c, c)."""
    return (((reach(side) / proximity) ** 2 - 1) / 2)[:, None]


def _control_variate(
    spots: SpotColumns, x: Tensor, y: Tensor, pi_logit: Tensor, lamda: Tensor, c: Tensor
) -> Tensor:
    """(n, K) zeros, whose gradient in c has mean zero and cancels the noise of x and y."""
    with torch.no_grad():
        size, logits = 2 + spots.position_size[..., None].exp(), torch.stack([spots.x, spots.y], -1)
        both = (size * logits.sigmoid()).digamma() + (size * (-logits).sigmoid()).digamma()
        expected = (both - 2 * size.digamma()).sum(-1)  # of log(u (1 - u)), over x and y
        drawn = logsigmoid(x) + logsigmoid(-x) + logsigmoid(y) + logsigmoid(-y)
        centred = (c - 1) * expected + 2 * ((2 * c).lgamma() - 2 * c.lgamma())
        odds = pi_logit - (spots.x.shape[1] * presence_rate(lamda, spots.x.shape[1])).log()
        slope = (centred + odds[:, None]).sigmoid() * (expected - drawn)
    return slope * (c - c.detach())


def log_joints(
    x: Tensor, y: Tensor, pi_logit: Tensor, lamda: Tensor, proximity: Tensor, side: int
) -> Tensor:
    """(n, 2^K, K + 1): log p(theta) p(m | theta) p(x, y | theta), from the logits of x and y."""
    count, shown = x.shape[1], pattern_bits(x.shape[1], x)
    c = _concentration(proximity, side)
    centred = _beta_log_density(x, c, c) + _beta_log_density(y, c, c)
    pi_logit = pi_logit.clamp(min=-1e30)[:, None]

    def others(slots: int, present: Tensor) -> Tensor:
        if slots == 0:
            return torch.zeros_like(present)
        rate = presence_rate(lamda, slots)[:, None]
        return present * rate.log() + (slots - present) * torch.log1p(-rate)

    unbound = logsigmoid(-pi_logit) + others(count, shown.sum(1))
    bound = logsigmoid(pi_logit) - math.log(count) + others(count - 1, shown.sum(1) - 1)
    bound = (bound[:, :, None] + centred[:, None, :]).where(shown > 0, -math.inf)
    return torch.cat([unbound[:, :, None], bound], -1)


def image_elbo(
    images: Tensor,
    target: Tensor,
    guide: Tensor,
    parents: dict[str, Tensor],
    index: Tensor,
    key: Tensor,
    offset: AnyOffset,
    height_std: float,
    width_limits: tuple[float, float],
) -> Tensor:
    proximity, pi_logit, lamda = (parents[name] for name in ("proximity", "pi_logit", "lamda"))
    side, background = images.shape[-1], split_guide(guide)[0]
    log_b, log_q = _Draws(key, index, 0).gamma(*background, 0)
    prior_of_b = parents["background_log_mean"], parents["background_log_shape"]
    background_term = _gamma_log_prior(log_b, background, *prior_of_b) - log_q

    spots, draws, log_weights = spot_draws(guide, key, index)
    log_h, log_qh = draws.gamma(spots.height, spots.height_shape, 0)
    w, log_qw = draws.beta(spots.width, spots.width_size, 1)
    (x, log_qx), (y, log_qy) = draws.position(spots)
    if "height_log_mean" in parents:
        prior_of_h = parents["height_log_mean"][:, None], parents["height_log_shape"][:, None]
        log_ph = _gamma_log_prior(log_h, (spots.height, spots.height_shape), *prior_of_h)
    else:
        log_ph = math.log(math.sqrt(2 / math.pi) / height_std) - (log_h.exp() / height_std) ** 2 / 2
    if "width_logit" in parents:
        log_ph = log_ph + _beta_log_prior(
            w, spots, parents["width_logit"], parents["width_log_size"]
        )
    steadier = _control_variate(spots, x, y, pi_logit, lamda, _concentration(proximity, side))
    spot_terms = spots.presence.sigmoid() * (log_ph - log_qh - log_qw - log_qx - log_qy + steadier)

    likelihood = image_log_prob(
        images,
        log_b.exp(),
        log_h.exp(),
        width_limits[0] + (width_limits[1] - width_limits[0]) * w.sigmoid(),
        target[:, :1] + (side + 1) * (x.sigmoid() - 0.5),
        target[:, 1:] + (side + 1) * (y.sigmoid() - 0.5),
        parents["gain"],
        offset,
    )
    prior = log_joints(x, y, pi_logit, lamda, proximity, side).logsumexp(-1)
    patterns = log_weights.exp() * (likelihood + prior - log_weights)
    return background_term + spot_terms.sum(1) + patterns.sum(1)
