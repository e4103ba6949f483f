"""Counter-based noise: every number is a function of (seed, step, image, draw) alone."""

import math
from typing import NamedTuple

from spotfuse.kernels.compiler import Lanes, constant, log
from spotfuse.kernels.compiler.elementary import ONE_BITS, polynomial

# Threefry-2x32 with 13 rounds, the fewest that pass BigCrush (Salmon et al., SC 2011).
ROUNDS = 13
ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA
BOOSTS = 4
BLOCKS_PER_DRAW = 1 + BOOSTS // 2
SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]


class GammaNoise(NamedTuple):
    normal: Lanes
    log_uniforms: list[Lanes]  # BOOSTS of them


def threefry(key: tuple[Lanes, Lanes], first: Lanes, second: Lanes) -> tuple[Lanes, Lanes]:
    keys = (*key, key[0] ^ key[1] ^ KEY_PARITY)
    first, second = first + keys[0], second + keys[1]
    for done in range(1, ROUNDS + 1):
        rotation = ROTATIONS[(done - 1) % 8]
        first = first + second
        second = ((second << rotation) | (second >> (32 - rotation))) ^ first
        if done % 4 == 0:
            first = first + keys[done // 4 % 3]
            second = second + (keys[(done // 4 + 1) % 3] + done // 4)
    return first, second


def uniform(bits: Lanes) -> Lanes:
    """On the open interval: 2^-24 to 1 - 2^-24."""
    return ((bits >> 9) | ONE_BITS).view("float") - (1.0 - 2.0**-24)


def gamma_noise(words: list[Lanes], mirror: Lanes) -> GammaNoise:
    """From 2 + BOOSTS words. A `mirror` of all ones gives the antithetic draw."""
    radius = (log(uniform(words[0])) * -2.0).sqrt()
    angle, *boosts = (uniform(word ^ mirror) for word in words[1:])
    angle = (angle - 0.5) * math.pi
    sine = angle * polynomial(angle * angle, SINE)
    return GammaNoise(radius * sine, [log(boost) for boost in boosts])


class Noise:
    """The draws of one image at one step. Steps 2n and 2n + 1 are an antithetic pair."""

    def __init__(self, seed: Lanes, step: Lanes, image: Lanes) -> None:
        self.key, self.image = (seed, step >> 1), image
        self.mirror = 0 - (step & 1)

    def __call__(self, draw: Lanes | int) -> GammaNoise:
        counters = (constant(draw * BLOCKS_PER_DRAW + i, "word") for i in range(BLOCKS_PER_DRAW))
        words = [word for counter in counters for word in threefry(self.key, self.image, counter)]
        return gamma_noise(words, self.mirror)
