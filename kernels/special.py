"""Special functions in forms that stay accurate in float32 for Gamma shapes up to 1e8."""

import math

from spotfuse.kernels.compiler import Dual, Lanes, exp, log, maximum, minimum, rough_log, where
from spotfuse.kernels.compiler.elementary import polynomial

HALF_LOG_2PI = math.log(2 * math.pi) / 2
STIRLING_FROM = 4.0  # the series below are within 1e-6 from here up


def log1p(x: Lanes) -> Lanes:
    series = x * polynomial(x, (1, -1 / 2, 1 / 3, -1 / 4, 1 / 5, -1 / 6))
    return where(abs(x) < 1 / 10, series, rough_log(1.0 + x))


def exp_excess(x: Lanes) -> Lanes:
    """e^x - 1 - x."""
    series = x * x * polynomial(x, [1 / math.factorial(n) for n in range(2, 8)])
    return where(abs(x) < 1 / 2, series, exp(x) - 1.0 - x)


def expm1(x: Lanes) -> Lanes:
    return where(abs(x) < 1 / 2, exp_excess(x) + x, exp(x) - 1.0)


def stirling_series(inverse: Lanes) -> tuple[Lanes, Lanes]:
    """`stirling_errors` from 1 / a, for a >= STIRLING_FROM."""
    square = inverse * inverse
    lgamma_error = inverse * (1 / 12 - square * (1 / 360))
    digamma_error = inverse * 0.5 + square * (1 / 12 - square * (1 / 120))
    return lgamma_error, digamma_error


def stirling_errors(a: Lanes) -> tuple[Lanes, Lanes]:
    """lgamma(a) - (a - 1/2) log a + a - log(2 pi) / 2, and log a - digamma(a), for any a > 0."""
    small = a < STIRLING_FROM
    inverse = 1.0 / where(small, a + 4.0, a)
    lgamma_error, digamma_error = stirling_series(inverse)
    # Step down from a + 4, using (a + 1)(a + 2) = a (a + 3) + 2.
    outer = a * (a + 3.0)
    product = outer * (outer + 2.0)
    log_ratio = rough_log(a * inverse)
    square = inverse * inverse
    lgamma_shift = (0.5 - a) * log_ratio - rough_log(product * square * square) - 4.0
    digamma_shift = log_ratio + (2.0 * a + 3.0) * (2.0 * outer + 2.0) / product
    return (
        lgamma_error + where(small, lgamma_shift, 0.0),
        digamma_error + where(small, digamma_shift, 0.0),
    )


def dual_exp(x: Dual) -> Dual:
    value = exp(x.value)
    return Dual.chain(value, (x, value))


def dual_log(x: Dual) -> Dual:
    return Dual.chain(log(x.value), (x, 1.0 / x.value))


class Odds:
    """A probability p and its complement q from the logit, each with full relative accuracy."""

    def __init__(self, logit: Dual) -> None:
        x = logit.value
        tail = exp(-abs(x))
        larger, log_total = 1.0 / (1.0 + tail), log1p(tail)
        self.p = where(x > 0.0, larger, larger * tail)
        self.q = where(x > 0.0, larger * tail, larger)
        self.log_p = Dual.chain(minimum(x, 0.0) - log_total, (logit, self.q))
        self.log_q = Dual.chain(minimum(-x, 0.0) - log_total, (logit, -self.p))
        self.probability = Dual.chain(self.p, (logit, self.p * self.q))


def log_sum_exp(terms: list[Dual]) -> Dual:
    if len(terms) == 1:
        return terms[0]
    top = terms[0].value
    for term in terms[1:]:
        top = maximum(term.value, top)
    weights = [exp(term.value - top) for term in terms]
    total = sum(weights[1:], weights[0])
    slopes = ((term, weight / total) for term, weight in zip(terms, weights, strict=True))
    return Dual.chain(top + log(total), *slopes)
