"""The kernel, its registration and the public function."""

from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels import arguments
from spotfuse.kernels.compiler import Buffer, Cell, Dual, Kernel, Lanes, any_lane, exp, loop, when
from spotfuse.kernels.elbo.spots import (
    IMPOSSIBLE,
    SpotGuide,
    ThetaPrior,
    pattern_log_weights,
)
from spotfuse.kernels.gamma.noise import Noise
from spotfuse.kernels.guide import spot_count
from spotfuse.kernels.registration import register
from spotfuse.kernels.special import log_sum_exp
from spotfuse.kernels.theta import reference


@Kernel
def theta_kernel(
    guide: Buffer,
    parents: Buffer,  # (draws, groups, 3): pi's logit, lamda and proximity
    group: Buffer,
    index: Buffer,
    key: Buffer,
    draws: Lanes,
    groups: Lanes,
    probs: Buffer,
    *,
    side: int,
    spots: int,
) -> None:
    guides = [SpotGuide(lambda column: Dual(guide.load(column)), k) for k in range(spots)]
    log_weights = pattern_log_weights(guides)
    first, stride = group.load() * 3, groups.to("word") * 3
    totals = [Cell(draws), *(Cell() for _ in guides)]
    with when(any_lane(parents.gather(first) > IMPOSSIBLE)):  # controls need no draws
        totals[0].value = 0.0
        for turn in loop(draws.to("word")):
            noise = Noise(key.at(0), key.at(1) + turn, index.load())
            pi, lamda, proximity = (
                Dual(parents.gather(turn * stride + first, i)) for i in range(3)
            )
            positions = [spot.position(noise) for spot in guides]
            joints = ThetaPrior(spots, pi, lamda, proximity, side).log_joints(positions)
            for log_weight, joint in zip(log_weights, joints, strict=True):
                normaliser = log_sum_exp(list(joint.values())).value
                for theta, term in joint.items():
                    totals[theta].value += exp((term.value - normaliser) + log_weight.value)
    for theta, total in enumerate(totals):
        probs.store(theta, total.value / draws)


def _output(guide: Tensor) -> Tensor:
    return guide.new_empty((spot_count(guide) + 1, *guide.shape[:-1]), dtype=torch.float32)


def _run(
    guide: Tensor,
    parents: Tensor,
    group: Tensor,
    index: Tensor,
    key: Tensor,
    side: int,
    backend: str,
) -> Tensor:
    probs, batch = _output(guide), guide.shape[:-1]
    tensors = (arguments.columns(guide, batch), parents.float().contiguous(), group, index, key)
    counts = (float(size) for size in parents.shape[:2])
    theta_kernel(
        backend, batch.numel(), *tensors, *counts, probs, side=side, spots=spot_count(guide)
    )
    return probs


def _fake(guide: Tensor, *rest: Any) -> Tensor:
    return _output(guide)


operator = register("theta_probs", _run, _fake)


@torch.no_grad()
def theta_probs(
    guide: Tensor,
    side: int,
    *,
    proximity: Tensor,
    pi: Tensor,
    lamda: Tensor,
    key: Tensor,
    on_target: Tensor | None = None,
    index: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """p(theta | image) as (..., K + 1), averaged over q(m) and over draws of x and y.

    `proximity`, `pi` and `lamda` are (draws, ...): draws of the globals, whose other axes
    broadcast with the batch. Draw d uses `image_elbo`'s noise of d steps after `key`. Each
    probability keeps its relative accuracy down to 1e-37, so log-odds can be taken from them.
    """
    arguments.check_guide(guide, key)
    batch, draws = guide.shape[:-1], len(pi)

    def aligned(name: str, value: Tensor) -> Tensor:
        padding = (1,) * (len(batch) + 1 - value.ndim)
        return arguments.on_device(name, value, guide).reshape(-1, *padding, *value.shape[1:])

    pi_logit = arguments.pi_logit(aligned("pi", pi), on_target)
    each = torch.broadcast_tensors(
        pi_logit, aligned("lamda", lamda), aligned("proximity", proximity)
    )
    parents = torch.stack(each, -1)
    group = torch.arange(parents[0].numel() // 3, dtype=torch.int32, device=guide.device)
    group = arguments.flat(group.reshape(parents.shape[1:-1]), batch).contiguous()
    parents = parents.reshape(draws, -1, 3)
    index = arguments.image_indices(index, batch, guide.device)

    precise = guide.dtype == torch.float64
    backend = arguments.backend_for(backend, [guide], precise)
    if backend != "reference":
        return operator(guide, parents, group, index, key.contiguous(), side, backend).movedim(
            0, -1
        )
    packed, columns = arguments.flat(guide.double(), batch, 1), [*parents.double().unbind(-1)]
    probs = reference.theta_probs(packed, columns, group.long(), index.long(), key, side)
    return probs.reshape(*batch, -1).to(torch.float64 if precise else torch.float32)
