"""One filming of a scene: what a lab would have, and the truth."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from spotfuse.data.microscope import molecules, optics
from spotfuse.data.microscope.molecules import TICKS
from spotfuse.data.microscope.scenes import SCENES, Scene
from spotfuse.errors import InputError

DARK_FRAMES, BEADS = 300, 30


class Film:
    """The movies are drawn when first asked for.

    places, listed  (aoi, 2): where the AOIs are in frame 1, and where the lab thinks they are
    on_target       (aoi,); the targets come first
    drift           (frame, 2)
    bound           (target, frame, dye): the share of the exposure that a glowing dye was bound
    lost            (target,): the time at which the target left
    kon, koff       (dye,): the realised rates, of all binders, glowing or dark
    """

    def __init__(self, scene: Scene, seed: int) -> None:
        self.scene, self.seed, random = scene, seed, np.random.default_rng(seed)
        self.places = molecules.places(scene, random)
        self.listed = self.places + random.normal(0, scene.mapping_error, self.places.shape)
        self.on_target = np.arange(len(self.places)) < scene.targets
        self._sensor = optics.Sensor(scene, random)
        self._states, lost = molecules.states(scene, random)
        self.kon, self.koff = molecules.realised_rates(scene, self._states, lost)
        self._states = molecules.glowing(scene, self._random(5), self._states)
        by_frame = self._states.reshape(*self._states.shape[:2], -1, TICKS)
        self.bound, self.lost = by_frame.mean(-1).transpose(1, 2, 0), lost / TICKS
        walk = np.cumsum(random.normal(0, 0.005 * scene.drift, (scene.frames, 2)), 0)
        steady = np.linspace(0, scene.drift, scene.frames)[:, None] * (0.8, -0.6)
        self.drift = walk - walk[0] + steady

    def _random(self, stream: int) -> Generator:
        return np.random.default_rng([self.seed, stream])

    def _lit(self, spots: np.ndarray, random: Generator, target_view: bool = False) -> np.ndarray:
        at = spots[:, 1:3] + self.drift[spots[:, 0].astype(int)]
        spots[:, 1:3] = optics.in_target_view(self.scene, at) if target_view else at
        spots[:, 3] *= molecules.spread(random, self.scene.flicker_cv, len(spots))
        return optics.draw(self.scene, spots, self.scene.frames).astype(np.float32)

    @cached_property
    def movie(self) -> np.ndarray:
        """(frame, channel, row, column)"""
        scene, random, dyes = self.scene, self._random(1), []
        for bound in self._states:
            specific = molecules.specific(scene, random, bound, self.places)
            dyes.append(
                self._lit(np.vstack([specific, molecules.nonspecific(scene, random)]), random)
            )
        mixed = np.einsum("dfrc,dk->fkrc", dyes, scene.photons * np.array(scene.bleed, np.float32))
        return np.stack([self._sensor.expose(frame + scene.background, random) for frame in mixed])

    @cached_property
    def target_movie(self) -> np.ndarray:
        """(frame, row, column), of the targets' own labels."""
        scene, random = self.scene, self._random(2)
        target, frame = np.nonzero(np.arange(scene.frames) < self.lost[:, None])
        brightness = molecules.spread(random, 0.2, scene.targets)[target]
        labels = self._lit(np.column_stack([frame, self.places[target], brightness]), random, True)
        return np.stack(
            [self._sensor.expose((15 * f + 1) * scene.background, random) for f in labels]
        )

    @cached_property
    def dark_movie(self) -> np.ndarray:
        dark, random = np.zeros((self.scene.size,) * 2), self._random(3)
        return np.stack([self._sensor.expose(dark, random) for _ in range(DARK_FRAMES)])

    @cached_property
    def beads(self) -> np.ndarray:
        """(2, row, column): the same beads in the target's channel and in the binder's."""
        random = self._random(4)
        at = random.uniform(10, self.scene.size - 10, (BEADS, 2))
        views = enumerate((optics.in_target_view(self.scene, at), at))
        spots = np.vstack([np.c_[[view] * BEADS, each, [2e4] * BEADS] for view, each in views])
        return self._sensor.expose(optics.draw(self.scene, spots, 2) + 5, random)

    @property
    def extraction(self) -> dict[str, Any]:
        """Arguments for `spotfuse.extract`. Frames are one second apart."""
        given: dict[str, Any] = {"movie": self.movie, "axes": "TCYX", "frame_interval": 1.0}
        given["aois"] = {
            "x": self.listed[:, 0],
            "y": self.listed[:, 1],
            "on_target": self.on_target,
        }
        if self.scene.drift:
            given["drift"] = np.c_[1 : self.scene.frames + 1, self.drift]
        if rows := self.scene.dark_rows:
            return given | {"offset_box": (0, self.scene.size, rows)}
        return given | {"dark_movie": self.dark_movie}


def film(scene: str | Scene = "bright", seed: int = 0, **changes: Any) -> Film:
    """Film a scene, or the one of that name in `SCENES`, with `changes` to its settings."""
    if isinstance(scene, str) and scene not in SCENES:
        raise InputError(f"there is no scene {scene!r}; choose from {', '.join(SCENES)}")
    return Film(replace(SCENES[scene] if isinstance(scene, str) else scene, **changes), seed)
