"""Checks of the optimiser's kernels, which have no reference back end, for any back end."""

import torch

from spotfuse.kernels.natural_step import (
    CAUTION,
    CORRELATION,
    LOG_CONCENTRATION,
    LOG_MEAN,
    LONGEST_MOVE,
    PRESENCE,
    WIDTH,
    natural_step,
)
from spotfuse.model.cosmos.updates import follow_proximity

SIDE, COUNT = 14, 31


def _normal(columns, seed):
    """Stored column by column."""
    return torch.randn(columns, COUNT, generator=torch.Generator().manual_seed(seed)).T


def _natural_step(guide, gradient, rate):
    """The gradient over each parameter's Fisher information, within its limits."""
    spot = guide[:, 2:].unflatten(1, (-1, 8)).unbind(-1)
    present = spot[0].sigmoid()

    def beta_mean(logit, log_spare):
        return (log_spare.exp() + 2) * logit.sigmoid() * (-logit).sigmoid() + 1

    def beta_size(log_spare, draws):
        return draws / 2 * log_spare.exp() / (log_spare.exp() + 2) / CAUTION

    half = torch.full_like(present, 1 / 2 / CAUTION)
    of_spots = [(-spot[0]).sigmoid() / CAUTION, spot[2].exp() + 1, half]
    of_spots += [beta_mean(spot[3], spot[4]), beta_size(spot[4], 1)]
    of_spots += [beta_mean(spot[5], spot[7]), beta_mean(spot[6], spot[7]), beta_size(spot[7], 2)]
    of_spots = (torch.stack(of_spots, -1) * present[..., None]).flatten(1)
    information = torch.cat([guide[:, 1:2].exp() + 1, half[:, :1], of_spots], 1)
    gamma, position = (
        [LOG_MEAN, LOG_CONCENTRATION],
        (4 * LONGEST_MOVE / (SIDE + 1), -6, 6),
    )
    spot_limits = [PRESENCE, *gamma, WIDTH, gamma[1], position, position, gamma[1]]
    longest, lowest, highest = guide.new_tensor(gamma + spot_limits * present.shape[1]).T
    inverse = torch.diag_embed(1 / information)
    for height in range(3, guide.shape[1], 8):
        pair = torch.tensor([height, height + 2])
        roots = information[:, pair].sqrt()
        linked = guide.new_tensor([[1, -CORRELATION], [-CORRELATION, 1]])
        inverse[:, pair[:, None], pair] = (roots[:, None] * roots[..., None] * linked).inverse()
    step = rate * (inverse @ gradient[..., None])[..., 0]
    return (guide + step.clamp(-longest, longest)).clamp(lowest, highest)


def check_natural_step(device, spots, backend="auto"):
    guide, gradient = 2 * _normal(2 + 8 * spots, 0), _normal(2 + 8 * spots, 1) ** 3
    guide[0], guide[1] = 30, -30  # past every limit
    expected = _natural_step(guide.double(), gradient.double(), 0.3)
    guide = guide.to(device)
    natural_step(guide, gradient.to(device), torch.tensor(0.3).to(device), SIDE, backend)
    torch.testing.assert_close(guide.cpu().double(), expected, rtol=1e-5, atol=1e-5)


def check_follow_proximity(device, spots, backend="auto"):
    width, log_growth = 0.04, 0.1
    guide = _normal(2 + 8 * spots, 0)
    by_spot = guide[:, 2:].unflatten(1, (-1, 8))
    by_spot[..., 5:7] *= 4 * width
    by_spot[..., 7] += 6.5
    expected = guide.double()
    by_spot = expected[:, 2:].unflatten(1, (-1, 8))
    share = 1 / (by_spot[..., 7].exp() + 3) / width**2
    held = (share < 1.5) & (by_spot[..., 5:7].norm(dim=-1) < 6 * width)
    assert 0.2 < held.float().mean() < 0.8
    share, weight = share.clamp(max=1) * held, by_spot[..., 0].sigmoid() * held
    by_spot[..., 5:7] *= 1 + 2 * log_growth * share[..., None]
    by_spot[..., 7] -= 2 * log_growth * share
    usable = torch.arange(COUNT) % 5 > 0
    tallies = torch.stack([weight, weight * (1 - share) ** 2]).sum(-1) * usable

    guide = guide.to(device)
    share = torch.tensor([width * 3**0.5], device=device)
    given = share.logit(), log_growth / (1 - share), usable.to(device)
    counts = follow_proximity(guide, *given, backend)
    result = [each.cpu().double() for each in (guide, counts)]
    torch.testing.assert_close(result, [expected, tallies], rtol=1e-5, atol=1e-5)
