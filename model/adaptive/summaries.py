"""From a round's posterior over paths to each image's results."""

import math

import torch
from torch import Tensor

from spotfuse.kernels import ImageGuide
from spotfuse.kernels.evidence.layout import FULL, NONE
from spotfuse.kernels.guide import reach
from spotfuse.model.adaptive.learning import INNER
from spotfuse.model.adaptive.records import TINY, Records

OWN_SPOT = 1.2  # widths from the target, beyond its jitter, within which a fitted spot may be its


def chain_evidence(records: Records, steps: Tensor, first: Tensor) -> dict[str, Tensor]:
    """What the frames say of the state at their middles, with the fit's own chain divided out.

    Up to a constant, log posterior = log prior + the sum of `evidence` over the bound frames + the
    sum of `switch_evidence` over those that differ from the last. The second is there because a
    lingering spot, or an exposure, ties neighbouring frames' evidence together. `steps` (2, 2,
    frame - 1, record) and `first` (2, record) are that prior.
    """
    middle, pairs = (each.double() + TINY for each in records.middles())
    (stays_unbound, binds), (leaves, stays_bound) = (pairs / pairs.sum(1, True) / steps).log()
    change, lean = stays_bound - stays_unbound, binds - leaves
    evidence = torch.zeros_like(middle[0])
    evidence[0] = (middle[1, 0] / middle[0, 0] * first[0] / first[1]).log()
    evidence[1:] += (change + lean) / 2
    evidence[:-1] += (change - lean) / 2
    switch = (binds + leaves - stays_bound - stays_unbound) / 2
    return {"evidence": evidence, "switch_evidence": torch.cat([0 * evidence[:1], switch])}


def own_log_ratio(records: Records) -> Tensor:
    """Of one frame alone, bound throughout against unbound, with nonspecific spots summed out."""
    likelihood, (_, inner, outer, taken) = records.evidence.likelihood, records.priors.lingering[0]
    cells = outer + likelihood.new_tensor(INNER)[:, None] * (inner - outer)
    weights = torch.cat([1 - taken[None], cells])[:, None]
    bound, unbound = ((likelihood[..., s, :].movedim(-1, 0) * weights).sum(0) for s in (FULL, NONE))
    return (bound / unbound).log()


def specific_spot(
    records: Records, chance: Tensor, widths: tuple[float, float]
) -> tuple[ImageGuide, Tensor]:
    """The guide with a spot that is specific with this `chance`, and which slot holds it.

    It is the fitted spot at the target. With none there, the least likely slot takes the spot that
    the evidence measured, if that is the likelier of the two.
    """
    q, p, seen, fitted = records.guide, records.priors, records.evidence.measurement, records.fitted
    is_fitted = fitted.cells_away[..., 0] * p.cell < OWN_SPOT * p.width + 3 * p.jitter
    slot = fitted.slot[..., 0].where(is_fitted, q.presence_logit.argmin(-1))
    chosen = slot[..., None] == torch.arange(q.presence_logit.shape[-1], device=slot.device)
    logit = chance.logit(1e-7)[..., None]
    raised = chosen & (logit > q.presence_logit)

    error = seen.height_variance / p.height**2
    relative = (seen.height / p.height + p.height_shape * error) / (1 + p.height_shape * error)
    relative, margin = relative.clamp(min=0.1), (widths[1] - widths[0]) / 50
    trust, limit = p.jitter**2 / (p.jitter**2 + seen.position_variance), reach(records.side)
    x, y = (p.shift[:, None] + trust * torch.stack([seen.x, seen.y])).clamp(
        -0.95 * limit, 0.95 * limit
    )
    measured = {
        "height_mean": relative * p.height,
        "height_shape": relative**2 * (1 / error + p.height_shape),
        "width_mean": p.width.clamp(widths[0] + margin, widths[1] - margin),
        "x_mean": x,
        "y_mean": y,
        "position_size": 3 + limit**2 / (p.jitter**2 * (1 - trust) + p.shift_variance),
    }
    fresh = raised & ~is_fitted[..., None]
    changes = {n: v[..., None].where(fresh, getattr(q, n)) for n, v in measured.items()}
    return q._replace(presence_logit=logit.where(raised, q.presence_logit), **changes), chosen


def theta_log_probs(bound: Tensor, unbound: Tensor, share: Tensor, chosen: Tensor) -> Tensor:
    """(..., K + 1), when this `share` of all binding is specific."""
    specific = (bound * share).log()[..., None].where(chosen, -math.inf)
    return torch.cat([(unbound + (1 - share) * bound).log()[..., None], specific], -1).float()
