"""p(theta | image), as the equations have it."""

import torch
from torch import Tensor

from spotfuse.kernels.elbo.reference import log_joints, spot_draws


def theta_probs(
    guide: Tensor, parents: list[Tensor], group: Tensor, index: Tensor, key: Tensor, side: int
) -> Tensor:
    """(n, K + 1). `parents` are pi's logit, lamda and proximity, each (draws, groups)."""
    total = guide.new_zeros(())
    for turn, (pi_logit, lamda, proximity) in enumerate(zip(*parents, strict=True)):
        spots, draws, log_weights = spot_draws(guide, torch.stack([key[0], key[1] + turn]), index)
        x, y = (logit for logit, _ in draws.position(spots))
        joints = log_joints(x, y, pi_logit[group], lamda[group], proximity[group], side)
        total = total + (joints.softmax(-1) * log_weights.exp()[..., None]).sum(1)
    return total / len(parents[0])
