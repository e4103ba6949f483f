"""exp and log in float32: special-function units on a GPU, minimax polynomials on a CPU."""

import math
from collections.abc import Sequence

from spotfuse.kernels.compiler.recording import (
    Cell,
    Lanes,
    has_special_units,
    maximum,
    minimum,
    record,
    where,
)

LN2 = math.log(2)
# (2^f - 1) / f on [-1/2, 1/2], for relative errors in 2^f of 3e-6 and 1e-7.
ROUGH_EXP2 = (0.693124193, 0.240240986, 0.0559064247, 0.00958285299)
FINE_EXP2 = (0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)
# (log(1 + f) - f) / f^2 on [sqrt(1/2) - 1, sqrt(2) - 1], within 7e-6.
LOG_REMAINDER = (-0.500004867, 0.33325852, -0.249252521, 0.203119389, -0.185701607, 0.125708815)
ONE_BITS, MANTISSA_BITS = 0x3F800000, 0x007FFFFF
SQRT_HALF_BITS = 0x3F3504F3
# Adding this rounds to an integer and leaves it, biased as an exponent, in the low bits.
ROUNDER = 1.5 * 2**23 + 127


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Coefficients run from the constant term up."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _exp2(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    if has_special_units():
        return record("exp2", "float", x)
    x = maximum(x, -127.0)  # whose power below is exactly 0
    rounded = x + ROUNDER
    power = (rounded.view("word") << 23).view("float")
    return polynomial(x - (rounded - ROUNDER), (1.0, *coefficients)) * power


def rough_exp2(x: Lanes) -> Lanes:
    """2^x for x < 127, within 3e-6."""
    return _exp2(x, ROUGH_EXP2)


def exp(x: Lanes) -> Lanes:
    """e^x, which stops growing just short of overflow."""
    return _exp2(minimum(x * (1 / LN2), 126.0), FINE_EXP2)


def _log_near_one(f: Lanes) -> Lanes:
    return f + f * f * polynomial(f, LOG_REMAINDER)


def log(x: Lanes) -> Lanes:
    """log x for x > 0, with a small relative error near 1, where Gamma shapes multiply it."""
    if has_special_units():
        # The hardware's error is absolute, about 1e-7, and would swamp log x - (x - 1).
        f = x - 1.0
        return where(abs(f) < 1 / 4, _log_near_one(f), rough_log(x))
    return rough_log(x)


def rough_log(x: Lanes) -> Lanes:
    """log x for x > 0, with an absolute error near 1e-7 on a GPU. On a CPU it is `log`."""
    if has_special_units():
        return record("log2", "float", x) * LN2
    bits = x.view("word")
    exponent_bits = (bits - SQRT_HALF_BITS) & 0xFF800000
    f = (bits - exponent_bits).view("float") - 1.0
    return _log_near_one(f) + exponent_bits.to("float") * (LN2 / 2**23)


class SumOfLogs:
    """Takes one log at the end, of a product whose power of 2 is kept apart lest it overflow."""

    def __init__(self) -> None:
        self.mantissa, self.power = Cell(1.0), Cell(0, "word")

    def clear(self) -> None:
        self.mantissa.value, self.power.value = 1.0, 0

    def add_log_of(self, x: Lanes) -> None:
        """For 2^-126 <= x < 2^127. Anything else, NaN too, leaves a finite and wrong sum."""
        bits = (self.mantissa.value * x).view("word")
        self.mantissa.value = ((bits & MANTISSA_BITS) | ONE_BITS).view("float")
        self.power.value += bits >> 23

    def total(self, terms: int) -> Lanes:
        power = self.power.value - 127 * terms  # each came with the format's bias
        return log(self.mantissa.value) + power.to("float") * LN2
