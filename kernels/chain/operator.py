"""The kernel and its function. Records are the last axis throughout, as the kernel reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import arguments
from spotfuse.kernels.chain.maths import Edge, Recursion
from spotfuse.kernels.compiler import Buffer, Kernel, Lanes


def chain_kernel(
    evidence: Buffer,
    transition: Buffer,
    kind: Buffer,
    lingering: Buffer | None,
    is_inner: Buffer | None,
    belief: Buffer,
    scale: Buffer,
    frames: Lanes,
    slopes: Buffer | None,
    moves: Buffer | None,
    spots: Buffer | None,
    *,
    edges: tuple[Edge, ...],
    cells: int,
    groups: tuple[int, ...],
) -> None:
    # Added to every message, so that a state that is ruled out cannot overflow its partner.
    floor = 1e-100 if evidence.dtype == torch.float64 else 1e-30
    buffers = evidence, transition, kind, lingering, is_inner, belief, scale
    recursion = Recursion(*buffers, frames.to("word"), edges, cells, floor)
    recursion.forward()
    if slopes or moves:
        recursion.backward(slopes, groups, moves, spots)


KERNELS = {real: Kernel(chain_kernel, real) for real in (torch.float32, torch.float64)}


class Paths(NamedTuple):
    """What was not asked for is empty."""

    scale: Tensor  # (frame, record): each frame's likelihood, given those before it
    belief: Tensor  # (1 + frame, place, state, record): before each frame, given the earlier ones
    slopes: Tensor  # (kind, edge, record): of the log likelihood, in each transition
    moves: Tensor  # (group, frame, record): the chance that the frame's edge is in each group
    # (shows + 2, frame, record): the chance of each kind of evidence with no nonspecific spot, of
    # a spot in an inner cell, and of one that has just arrived in any.
    spots: Tensor


def forward_backward(
    evidence: Tensor,
    edges: Sequence[Edge],
    transition: Tensor,
    kind: Tensor,
    *,
    lingering: Tensor | None = None,
    is_inner: Tensor | None = None,
    slopes: bool = False,
    groups: Sequence[int] = (),
    backend: str = "auto",
) -> Paths:
    """Sum over every path of each record, which starts in state 0 with no spot.

    evidence    (shows, place, frame, record) likelihoods, float32 or, on a CPU, float64
    transition  (kind, edge, record): each edge's chance, in each kind of step
    kind        int32 (frame,): of the step into each frame
    lingering   (kind, 4, record), as `maths.Lingering`. With none there is only one place
    is_inner    (cell,) 1 or 0
    groups      a number for each edge, by which to sum their posteriors
    """
    shows, places, frames, records = evidence.shape
    states, real = 1 + max(edge.to for edge in edges), evidence.dtype

    def laid_out(tensor: Tensor) -> Tensor:
        return tensor.to(evidence).expand(*tensor.shape[:-1], records).contiguous()

    paths = Paths(
        evidence.new_empty(frames, records),
        evidence.new_empty(1 + frames, places, states, records),
        evidence.new_zeros(len(transition) * slopes, len(edges), records),
        evidence.new_empty(max(groups, default=-1) + 1, frames, records),
        evidence.new_empty((shows + 2) * (bool(groups) and places > 1), frames, records),
    )
    KERNELS[real](
        arguments.kernel_backend(backend, evidence),
        records,
        evidence,
        laid_out(transition),
        kind,
        None if lingering is None else laid_out(lingering),
        None if is_inner is None else is_inner.to(evidence),
        paths.belief,
        paths.scale,
        float(frames),
        *(each if len(each) else None for each in paths[2:]),
        work_each=frames * places // 100 + 1,
        edges=tuple(edges),
        cells=places - 1,
        groups=tuple(groups),
    )
    return paths
