"""Small fields with known spots, for the tests of finding them."""

from functools import cache

import numpy as np

import spotfuse
from spotfuse.data.microscope import Scene, optics

VIEW = (4.2, -2.7, 1.5, 1.01)


def filmed(spots, frames=1, seed=0, background=30.0, **settings):
    """(frame, row, column), from rows of (frame, x, y, photons)."""
    scene, random = Scene(**{"size": 96, "dark_rows": 0} | settings), np.random.default_rng(seed)
    light = optics.draw(scene, np.reshape(spots, (-1, 4)).astype(float), frames)
    return optics.Sensor(scene, random).expose(light + background, random)


def moving(places, photons=900.0):
    """Rows of spots, from places (frame, molecule, 2)."""
    frames, count = places.shape[:2]
    return np.c_[
        np.repeat(np.arange(frames), count),
        places.reshape(-1, 2),
        np.resize(photons, frames * count),
    ]


def scattered(seed, count=16, size=96, step=18):
    """(count, 2), well apart."""
    random, axis = np.random.default_rng(seed), np.arange(14, size - 12, step)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    return random.permutation(grid)[:count] + random.uniform(-3, 3, (count, 2))


@cache
def small(**changes):
    settings = {"size": 128, "frames": 100, "targets": 24, "controls": 0, "drift": 4.0}
    settings |= {"kon": (0.05,), "view": VIEW, "photons": 600}
    return spotfuse.film("misaligned", 3, **settings | changes)
