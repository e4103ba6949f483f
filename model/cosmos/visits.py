"""Visit each image only as often as its answer needs.

An image's period is 1 where a spot may be the target's or there may be two, and longer for one
stray spot or none. A partial pass visits those whose turn it is, and weighs their pull on the
globals by their periods. A turn lasts for an antithetic pair of passes.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spotfuse.kernels import sum_to
from spotfuse.kernels.blocks import block_pixels, side_by_side, signed, spans
from spotfuse.kernels.guide import split_guide
from spotfuse.model.inputs import Inputs
from spotfuse.model.interface import Chunk

# Periods, which are powers of 2.
STRAY, EMPTY = 2, 32
POSSIBLE = -3.5  # a spot's log-odds
NEAR = 3.5  # sd of its place about the target's, if it were the specific one


def assign_periods(chunk: Chunk, proximity: Tensor) -> int:
    """From the guide as it stands. Returns the most images that one turn visits."""
    inputs, spots = chunk.inputs, split_guide(chunk.state["q_images"])[1]
    assert inputs.index is not None
    # In units of the logit, whose slope at the target is 2 / reach.
    variance = 4 / (spots.position_size.exp() + 3) + (2 * proximity.float() / inputs.reach) ** 2
    possible = (spots.presence > POSSIBLE) & inputs.usable[..., None]
    near = possible & (spots.x * spots.x + spots.y * spots.y < NEAR**2 * variance)
    count = reduce(torch.add, possible.byte().unbind(-1))
    period = torch.full_like(inputs.usable, EMPTY, dtype=torch.uint8).masked_fill_(count > 0, STRAY)
    period.masked_fill_(near.any(-1) & inputs.may_bind[:, None, None] | (count > 1), 1)
    period[:, 0] = 1  # so that `PartialVisit` can pad its rows with the first
    skips = period - 1
    turns = (inputs.index // inputs.index.shape[2]).byte() & skips
    for name, value in {"skips": skips, "turn": turns}.items():
        chunk.state.setdefault(name, value).copy_(value)  # in place, for the graphs
    counts = torch.bincount((period + turns).flatten(), minlength=2 * EMPTY).tolist()
    return max(sum(counts[p + turn % p] for p in (1, STRAY, EMPTY)) for turn in range(EMPTY))


def pick(tensor: Tensor, rows: Tensor) -> Tensor:
    """(n, ...) from (aoi, frame, channel, ...). Columns that are stored apart stay so."""
    if tensor.ndim == 4 and (columns := tensor.movedim(-1, 0)).is_contiguous():
        return columns.flatten(1).gather(1, rows.expand(len(columns), -1)).T
    every = signed(tensor).flatten(0, 2)
    picked = every.new_empty(len(rows), *every.shape[1:])
    parts = spans(len(rows), 4 * block_pixels(rows.device) // every[0].numel())
    side_by_side(
        lambda at: torch.index_select(every, 0, rows[at], out=picked[at]), parts, rows.device
    )
    return picked.view(tensor.dtype)


def pick_offset(inputs: Inputs, rows: Tensor) -> Any:
    return inputs.offset_of(lambda each: each[torch.unravel_index(rows, each.shape[:3])])


def _per_image(chunk: Chunk) -> list[Tensor]:
    inputs = chunk.inputs
    assert inputs.index is not None
    return [chunk.state["q_images"], inputs.images, inputs.xy, inputs.index, inputs.usable]


class Visit:
    """Every image of a chunk."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.offset = chunk, chunk.inputs.offset_of(lambda each: each)
        self.guide, self.images, self.xy, self.index, self.usable = _per_image(chunk)

    def of_records(self, values: Tensor) -> Tensor:
        """For each image that is visited, from (..., aoi, 1, channel)."""
        return values

    def total(self, values: Tensor) -> Tensor:
        """(k, aoi, 1, channel) from (k, images visited): as if every image had been."""
        return sum_to(values, (len(values), *self.chunk.inputs.aoi_frames.shape))

    def elbo(self, values: Tensor) -> Tensor:
        """(aoi, 1, channel), of each image's latest visit."""
        if "elbo" in self.chunk.state:
            self.chunk.state["elbo"].copy_(values.detach())
        return sum_to(values, self.chunk.inputs.aoi_frames.shape)

    def finish(self) -> Tensor:
        """Keep the guide's steps. Returns how many images were visited."""
        return self.chunk.inputs.aoi_frames.sum()


class PartialVisit(Visit):
    """Those whose `turn` it is. Given a `size`, which a CUDA graph needs, there are so many rows:
    the spare ones repeat the first image, and write the same values to the same place."""

    def __init__(self, chunk: Chunk, turn: Tensor, size: int | None) -> None:
        inputs, state = chunk.inputs, chunk.state
        self.chunk, self.shape = chunk, inputs.usable.shape
        self.due = (state["skips"] & turn) == state["turn"]
        if size is None:
            self.rows = rows = torch.from_numpy(np.flatnonzero(self.due.numpy()))
        else:
            self.rows = rows = self.due.flatten().nonzero_static(size=size, fill_value=0)[:, 0]
        self.offset, self.weight = pick_offset(inputs, rows), pick(state["skips"], rows) + 1
        picked = side_by_side(lambda each: pick(each, rows), _per_image(chunk), rows.device)
        self.guide, self.images, self.xy, self.index, self.usable = picked

    def of_records(self, values: Tensor) -> Tensor:
        return _OfRecords.apply(values, self)

    def _put(self, columns: Tensor, values: Tensor) -> Tensor:
        columns.flatten(1).scatter_(1, self.rows.expand_as(values), values)
        return columns

    def total(self, values: Tensor) -> Tensor:
        every = values.new_zeros(len(values), *self.shape)
        return super().total(self._put(every, values * self.weight))

    def elbo(self, values: Tensor) -> Tensor:
        latest = self._put(self.chunk.state["elbo"][None], values.detach()[None])[0]
        slopes = (values - values.detach()).sum()  # 0; `total` gives each record its share
        return sum_to(latest, self.chunk.inputs.aoi_frames.shape) + slopes / latest[:, 0].numel()

    def finish(self) -> Tensor:
        self._put(self.chunk.state["q_images"].movedim(-1, 0), self.guide.T)
        return (self.due & self.chunk.inputs.usable).count_nonzero()


class _OfRecords(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, visit: PartialVisit) -> Tensor:
        ctx.visit, (_, frames, channels), rows = visit, visit.shape, visit.rows.int()
        records = rows // (frames * channels) * channels + rows % channels
        return values.flatten(1).gather(1, records.long().expand(len(values), -1))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return ctx.visit.total(cotangent), None
