"""The kernel and its function. Batches are (n,)."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spotfuse.kernels import arguments
from spotfuse.kernels.compiler import Buffer, Kernel, Lanes, choose_backend, loop
from spotfuse.kernels.likelihood.maths import Spot
from spotfuse.kernels.search import reference
from spotfuse.kernels.search.maths import Match, Search


@Kernel
def search_kernel(
    images: Buffer,
    target: Buffer,
    spots: Buffer,
    filters: Buffer,
    spot_count: Lanes,
    lowest: Lanes,
    width: Lanes,
    found: Buffer,
    *,
    side: int,
) -> None:
    known = (Spot(*(spots.load(k * 4 + i) for i in range(4))) for k in loop(spot_count.to("word")))
    search = Search(images.pixels(side * side), side, lowest, known)
    results = [
        search.mean,
        *search.match(*search.likeliest_place(filters), width),
        *search.match(target.load(0), target.load(1), width),
        *search.elongation(Spot(*map(spots.load, range(4)))),
    ]
    for column, value in enumerate(results):
        found.store(column, value)


@lru_cache(8)
def _filters(side: int, width: float) -> np.ndarray:
    bank = np.exp(-(((np.arange(side) - np.arange(side)[:, None]) / width) ** 2) / 2)
    squares, masses = (bank**2).sum(1), bank.sum(1)
    energy = np.outer(squares, squares) - (np.outer(masses, masses) / side) ** 2
    return np.array([bank, energy.clip(1e-30) ** -0.5], "f4")


class Matches(NamedTuple):
    mean: Tensor  # of the pixels in use
    anywhere: Match
    at_target: Match
    elongation: tuple[Tensor, Tensor]  # about the first known spot: along the axes, and across


def match_spots(
    images: Tensor,
    target: Tensor,
    spots: Tensor | None,
    width: float,
    lowest: float = -math.inf,
    backend: str = "auto",
) -> Matches:
    """The likeliest spot of this `width` in each of `images` (n, P, P), and the one at `target`.

    `spots` (n, K, 4) are the height, width, x and y of known spots, which are taken out first.
    Pixels at or below `lowest` are skipped.
    """
    batch, side = images.shape[:1], images.shape[-1]
    if spots is None or not spots.shape[1]:
        spots = target.new_tensor([0.0, 1.0, 0.0, 0.0]).expand(*batch, 1, 4)
    backend = choose_backend(images.device, backend)
    if backend == "reference":
        found = reference.match_spots(images, target, spots, lowest, width).float()
    else:
        found = target.new_empty((3 + 2 * len(Match._fields), *batch), dtype=torch.float32)
        tensors = [arguments.columns(each, batch) for each in (target, spots.flatten(1))]
        tensors.append(torch.from_numpy(_filters(side, width)).to(images.device))
        numbers = float(spots.shape[1]), float(lowest), float(width)
        pixels = arguments.pixels(images, batch)
        search_kernel(backend, len(images), pixels, *tensors, *numbers, found, side=side)
    return Matches(found[0], Match(*found[1:6]), Match(*found[6:11]), (found[11], found[12]))
