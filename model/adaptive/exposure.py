"""The two-state chain as a camera sees it: a frame's light follows the share that was bound.

An edge is (state before the frame, share, state after it). A frame is an exposure that fills the
interval with probability `exposure`, and otherwise an instant at its middle. To first order that
is the same as an exposure which lasts that share of the interval.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from spotfuse.kernels.chain.maths import Edge
from spotfuse.kernels.evidence.layout import BRIEF, FULL, MOSTLY, NONE, SHARES

EDGES = tuple(Edge(*each) for each in product((0, 1), SHARES, (0, 1)))
TICKS = 13  # in one exposure; odd, so that one is the middle and none is exactly half
LEAST_MEMORY = 1e-3  # of the state from one frame to the next: frames are then independent


def transition(on: np.ndarray, off: np.ndarray, frames: float) -> np.ndarray:
    """(..., from, to) over any span, given the chances of having switched by the next frame."""
    settled = np.stack([off, on], -1)[..., None, :] / (on + off)[..., None, None]
    memory = np.maximum(1 - on - off, LEAST_MEMORY) ** frames
    return settled + memory[..., None, None] * (np.eye(2) - settled)


class Frame(NamedTuple):
    """(..., before, share, middle, after): the chance of the last three, given the first."""

    instant: np.ndarray
    filled: np.ndarray

    @classmethod
    def of(cls, on: np.ndarray, off: np.ndarray) -> "Frame":
        half, tick, edge = (transition(on, off, span) for span in (0.5, 1 / TICKS, 0.5 / TICKS))
        instant = np.zeros((*on.shape, 2, len(SHARES), 2, 2))
        for middle, share in enumerate((NONE, FULL)):
            instant[..., share, middle, :] = half[..., middle, None] * half[..., None, middle, :]

        paths = np.zeros((*on.shape, 2, TICKS + 1, 2, 2))  # by the count of bound ticks
        paths[..., 0, 0, :] = edge
        for done in range(TICKS):
            paths[..., 1] = np.roll(paths[..., 1], 1, -2)
            if done == TICKS // 2:
                paths = paths[..., :1, :] * np.eye(2)
            paths = paths @ (tick if done + 1 < TICKS else edge)[..., None, None, :, :]
        starts = {NONE: 0, BRIEF: 1, MOSTLY: TICKS // 2 + 1, FULL: TICKS}
        return cls(instant, np.add.reduceat(paths, [starts[share] for share in SHARES], -3))

    def mixed(self, exposure: np.ndarray) -> np.ndarray:
        return self.instant + exposure[..., None, None, None, None] * (self.filled - self.instant)
