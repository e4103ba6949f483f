"""What the fit loop and a model ask of each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from spotfuse.model.camera import Camera
from spotfuse.model.inputs import Inputs


@dataclass
class Chunk:
    """A run of AOIs, with the parameters that are theirs alone."""

    rows: range  # their places in the whole data set
    inputs: Inputs
    state: dict[str, Tensor] = field(default_factory=dict)  # each (aoi, ...)


class Chunks(Protocol):
    """This rank's share of the data."""

    aois: int  # of every rank
    frames: np.ndarray  # their numbers
    clearance: np.ndarray  # (aoi,) of every rank: pixels to the nearest other target, if known
    device: torch.device
    key: Tensor  # (seed, step), which every chunk's inputs share

    @property
    def inputs(self) -> Inputs:
        """For what all chunks have in common."""

    def __iter__(self) -> Iterator[Chunk]:
        """Each on the device. Changes to its state last; changes to its inputs do not."""

    def change(self, **fields: Any) -> None:
        """Set these fields of every chunk's inputs."""

    def edit(self, function: Callable[[Inputs], Inputs]) -> None:
        """Replace every chunk's inputs, on the device or the host, wherever they live."""

    def gather(self, each: list[Any]) -> list[Any]:
        """From a value for each of this rank's chunks, those of every rank."""


class Footprint(NamedTuple):
    """Bytes an image."""

    state: int
    working: int
    result: int
    in_block: int  # beside its pixels, in work that takes one block of images at a time
    chunk_bytes: dict[str, float]  # the working memory that suits each kind of device
    pixel_copies: int = 0  # that the model may make and keep
    picks: bool = False  # a pass may copy out the images that it visits


class Pacing(NamedTuple):
    """Counts are of passes. From one window of them to the next, the ELBO of a fit that has
    converged rises by less than `elbo_rise` nats per image."""

    at_full_rate: int  # the fewest
    cool_down: int
    window: int
    elbo_rise: float
    rounds: int = 0  # the most calls of `refine`, each of which is a pass too
    whole: int | None = None  # the first so many visit every image, and then few. None: all do
    closing: int = 2  # and so do the last so many

    @property
    def check_every(self) -> int:
        """Passes between reads on the host."""
        return min(self.window, 10)


class Summary(NamedTuple):
    """Of one chunk."""

    guide: Tensor  # (aoi, frame, channel, 2 + 8K)
    theta_log_probs: Tensor  # (aoi, frame, channel, K + 1)
    others: dict[str, Tensor]  # more variables, each (aoi, ...)


class Model(Protocol):
    """A fit calls `start` or `restore`, then in each pass `pace`, `update` for every chunk and
    `update_shared`. Those last two may be replayed as graphs, so they work on tensors in place."""

    calibrates: bool  # it takes `PixelOffset`s, where one gain and one histogram do not suit
    replayable: bool  # a pass is nearly all kernels, and reads nothing on the host

    @property
    def pacing(self) -> Pacing: ...

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must agree on, beyond the data and the settings."""

    def start(self) -> None: ...

    def state(self) -> dict[str, Any]:
        """All but the chunks' own."""

    def restore(self, state: dict[str, Any]) -> None: ...

    def pace(self, done: int, rate: float, whole: int) -> bool:
        """Set up a pass of some of the images, or else the `whole`th in a row of all of them.
        Returns whether partial passes have changed, so as to need new graphs."""

    def update(self, chunk: Chunk) -> dict[str, Tensor]:
        """Step the chunk's parameters. Returns its share of "elbo", of "visits" to images,
        and of other sums."""

    def update_shared(self, sums: dict[str, Tensor]) -> None: ...

    def propose(self, chunk: Chunk, done: int) -> int:
        """Try moves that steps would not find. Returns how many image evaluations that took."""

    def trace(self) -> Tensor:
        """The shared parameters, flat, for the history."""

    def is_still(self, latest: Tensor, change: Tensor, jitter: Tensor) -> bool:
        """Whether the trace has stopped moving."""

    def review(self, thorough: bool) -> bool:
        """Checks that read on the host. Returns whether a pass has changed, so as to need new
        graphs."""

    def refine(self) -> bool:
        """One round over all the chunks, after the last step. Returns whether it has settled."""

    def elbo(self, chunk: Chunk, particles: int) -> Tensor:
        """The chunk's share, averaged over this many draws."""

    @property
    def camera(self) -> Camera: ...

    def begin_summary(self) -> None:
        """Any exchange between the ranks that the next four need."""

    def summarise(self, chunk: Chunk) -> Summary: ...

    def estimates(self, bound: Tensor, on_target: Tensor) -> dict[str, Any]:
        """Each global's Gamma, AffineBeta or value, given the counts of bound and of all images."""

    def traces(self, history: Tensor) -> dict[str, Tensor]:
        """Each global's mean, from rows of `trace`."""

    def facts(self) -> dict[str, Any]:
        """For the posterior's attributes."""
