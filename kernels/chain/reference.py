"""A record's likelihood as a product of dense matrices. Its derivatives are the posteriors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spotfuse.kernels.chain.maths import Edge


def log_scales(
    evidence: Tensor,
    edges: Sequence[Edge],
    transition: Tensor,
    kind: Tensor,
    lingering: Tensor | None = None,
    is_inner: Tensor | None = None,
) -> Tensor:
    """(frame, record): the log of `forward_backward`'s `scale`, from the same arguments."""
    _, places, _, records = evidence.shape
    belief, scales = evidence.new_zeros(1 + max(e.to for e in edges), places, records), []
    belief[0, 0] = 1
    for frame, step in enumerate(kind.tolist()):
        if lingering is not None and is_inner is not None:
            stay, inner, outer, arrive = lingering[step]
            landing = torch.cat([1 - arrive[None], inner.where(is_inner[:, None] > 0, outer)])
            kept = (torch.arange(places, device=stay.device) > 0)[:, None] * stay
            moves = (1 - kept[:, None]) * landing + torch.eye(places).to(stay)[..., None] * kept
            belief = torch.einsum("sar,abr->sbr", belief, moves)
        after = torch.zeros_like(belief)
        for edge, chance in zip(edges, transition[step], strict=True):
            after[edge.to] += belief[edge.source] * chance * evidence[edge.shows, :, frame]
        scales.append(after.sum((0, 1)))
        belief = after / scales[-1]
    return torch.stack(scales).log()
