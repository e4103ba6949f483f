"""Which spots are present, where they lie, and which of them is the specific one."""

import math
from collections.abc import Callable

from spotfuse.kernels.compiler import Dual, constant, log, maximum, where
from spotfuse.kernels.gamma.maths import BetaDraw, GammaDraw, beta_draw
from spotfuse.kernels.gamma.noise import Noise
from spotfuse.kernels.guide import reach, spot_columns
from spotfuse.kernels.likelihood.maths import present
from spotfuse.kernels.special import Odds, expm1, log1p, stirling_errors

DRAWS_PER_SPOT = 7  # Gammas: one for the height, two each for width, x and y. Draw 0 is b's.
IMPOSSIBLE = -1e30
Position = tuple[BetaDraw, BetaDraw]


class SpotGuide:
    """Spot k's factors of the guide. `column` reads a packed parameter."""

    def __init__(self, column: Callable[[int], Dual], k: int) -> None:
        self.q = spot_columns(k, column)
        self.first_draw = 1 + DRAWS_PER_SPOT * k
        self.presence = Odds(self.q.presence)

    def height(self, noise: Noise) -> GammaDraw:
        return GammaDraw(self.q.height, self.q.height_shape, noise(self.first_draw))

    def width(self, noise: Noise) -> BetaDraw:
        return self._beta(self.q.width, self.q.width_size, noise, 1)

    def position(self, noise: Noise) -> Position:
        size = self.q.position_size
        return self._beta(self.q.x, size, noise, 3), self._beta(self.q.y, size, noise, 5)

    def _beta(self, mean: Dual, size: Dual, noise: Noise, draw: int) -> BetaDraw:
        return beta_draw(mean, size, [noise(self.first_draw + draw + i) for i in range(2)])


def pattern_log_weights(spots: list[SpotGuide]) -> list[Dual]:
    """log q(m) of every pattern."""
    return [
        Dual.sum(
            spot.presence.log_p if k in present(pattern) else spot.presence.log_q
            for k, spot in enumerate(spots)
        )
        for pattern in range(2 ** len(spots))
    ]


def _presence_log_probs(lamda: Dual, slots: int) -> tuple[Dual, Dual]:
    """log r and log(1 - r), where r = E[min(Poisson(lamda), slots)] / slots."""
    # 1 - r = exp(-lamda) sum over j < slots of (1 - j / slots) lamda^j / j!
    rate, power = where(lamda.value < 0.0, math.nan, lamda.value), lamda
    series = lamda * (1 - 1 / slots)
    for j in range(2, slots):
        power = power * lamda
        series = series + power * ((1 - j / slots) / math.factorial(j))
    log_absent = Dual.chain(
        log1p(series.value) - rate, (series, 1.0 / (1.0 + series.value)), (lamda, -1.0)
    )
    chance = maximum(-expm1(log_absent.value), 1e-30)
    return Dual.chain(log(chance), (log_absent, (chance - 1.0) / chance)), log_absent


def _log_centrality(logit: Dual) -> Dual:
    """log(4 u (1 - u)), which a tight proximity multiplies by up to 1e6."""
    odds, growth = Odds(logit), expm1(logit.value)
    off_centre = growth * odds.q  # 2u - 1
    far = odds.log_p.value + odds.log_q.value + math.log(4)
    value = where(abs(logit.value) < 1.0, log1p(-off_centre * off_centre), far)
    return Dual.chain(value, (logit, where(abs(logit.value) < 1.0, -off_centre, odds.q - odds.p)))


class ThetaPrior:
    """p(theta) p(m | theta) p(x, y | theta). A uniform position has density 1 in these units."""

    def __init__(self, spots: int, pi_logit: Dual, lamda: Dual, proximity: Dual, side: int) -> None:
        self.spots = spots
        pi = Odds(Dual(maximum(pi_logit.value, IMPOSSIBLE), pi_logit.partials))
        self.rates = {n: _presence_log_probs(lamda, n) for n in (spots - 1, spots) if n}
        # The specific spot's x and y are Beta(c, c).
        ratio = reach(side) / where(proximity.value > 0.0, proximity.value, math.nan)
        c = (ratio * ratio - 1.0) * 0.5
        self.concentration = Dual.chain(c, (proximity, -ratio * ratio / proximity.value))
        single, double = stirling_errors(c), stirling_errors(2.0 * c)
        log_peak = Dual.chain(
            0.5 * log(c * (4 / math.pi)) + double[0] - 2.0 * single[0],
            (self.concentration, 2.0 * (single[1] - double[1])),
        )
        self.unbound = pi.log_q
        self.bound_at_target = log_peak * 2.0 + pi.log_p - math.log(spots)

    def log_joints(self, positions: list[Position]) -> list[dict[int, Dual]]:
        """For each pattern, and each theta that it allows."""
        specific = [
            (self.concentration - 1.0) * Dual.sum(_log_centrality(draw.logit) for draw in position)
            + self.bound_at_target
            for position in positions
        ]

        def with_others(term: Dual, shown: int, slots: int) -> Dual:
            times = (shown, slots - shown)
            return Dual.sum([term, *(self.rates[slots][i] * times[i] for i in (0, 1) if times[i])])

        return [
            {0: with_others(self.unbound, len(shown), self.spots)}
            | {k + 1: with_others(specific[k], len(shown) - 1, self.spots - 1) for k in shown}
            for shown in map(present, range(2**self.spots))
        ]

    def control_variate(self, position: Position) -> Dual:
        """Zero, with a gradient of mean zero that cancels this draw's noise in the proximity's.

        Dim spots say little about the proximity, and the noise would drown it.
        """
        guides = (draw.guide for draw in position)
        first, second = (_log_centrality(g.mean_logit).value - g.shortfall for g in guides)
        expected = first + second
        drawn = Dual.sum(_log_centrality(draw.logit) for draw in position).value
        specific = (self.concentration.value - 1.0) * expected + self.bound_at_target.value
        nonspecific = self.unbound.value + self.rates[self.spots][0].value
        chance = Odds(Dual(specific - nonspecific)).p
        return Dual.chain(constant(0.0), (self.concentration, chance * (expected - drawn)))
