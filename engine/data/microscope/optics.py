"""From spots to photons, and from photons to counts."""

import numpy as np
from numpy.random import Generator
from scipy.special import ndtr

from spotfuse.data.microscope.scenes import Scene


def draw(scene: Scene, spots: np.ndarray, frames: int) -> np.ndarray:
    """(frames, size, size) from rows of (frame, x, y, photons)."""
    half, size = int(4 * scene.width + 2), scene.size
    cells = np.rint(spots[:, 1:3]).astype(int)[..., None] + np.arange(-half, half + 1)
    away = cells - spots[:, 1:3, None]
    profile = ndtr((away + 0.5) / scene.width) - ndtr((away - 0.5) / scene.width)
    profile *= (cells >= 0) & (cells < size)
    column, row = np.clip(cells, 0, size - 1).swapaxes(0, 1)
    index = (spots[:, :1, None].astype(int) * size + row[..., None]) * size + column[:, None]
    light = spots[:, 3:, None] * profile[:, 1, :, None] * profile[:, 0, None]
    return np.bincount(index.ravel(), light.ravel(), frames * size**2).reshape(frames, size, size)


def in_target_view(scene: Scene, at: np.ndarray) -> np.ndarray:
    x, y, degrees, scale = scene.view
    centre, turn = (scene.size - 1) / 2 * (1 + 1j), scale * np.exp(1j * np.radians(degrees))
    moved = (at @ (1, 1j) - centre) * turn + centre + complex(x, y)
    return np.stack([moved.real, moved.imag], -1)


class Sensor:
    """A camera behind an unevenly lit field."""

    def __init__(self, scene: Scene, random: Generator) -> None:
        self.scene, shape = scene, (scene.size + scene.dark_rows, scene.size)
        across = np.linspace(-1, 1, scene.size) ** 2
        self.lamp = scene.corner_light ** ((across + across[:, None]) / 2)
        self.offset, self.gain, self.read = np.array([500.0, scene.gain, 0.45 * scene.gain])
        if scene.camera == "scmos":  # every pixel has its own, and one in 500 is warm
            self.offset = 100 + random.normal(0, 1.2, shape) + random.normal(0, 1.0, shape[1])
            self.offset += (random.random(shape) < 0.002) * random.exponential(15, shape)
            self.gain = scene.gain * random.normal(1, 0.03, shape)
            self.read = scene.gain * (0.9 + random.lognormal(-1.0, 1.0, shape))

    def expose(self, photons: np.ndarray, random: Generator) -> np.ndarray:
        """Counts, given the photons (..., size, size) that the field's centre would give."""
        unlit = [(0, 0)] * (photons.ndim - 2) + [(0, self.scene.dark_rows), (0, 0)]
        electrons = random.poisson(np.pad(photons * self.lamp, unlit))
        amplified = random.gamma(electrons) if self.scene.camera == "emccd" else electrons
        noise = self.read * random.standard_normal(electrons.shape)
        return np.rint(amplified * self.gain + self.offset + noise).clip(0, 65535).astype(np.uint16)
