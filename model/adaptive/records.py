"""One round over some records: weigh every frame, sum over paths, and tally what they teach.

A record is one AOI in one channel. Tensors here are (..., frame, record), as the chain reads them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spotfuse.kernels import ImageGuide, image_evidence, sum_to
from spotfuse.kernels.blocks import signed, spans
from spotfuse.kernels.chain.maths import Edge
from spotfuse.kernels.chain.operator import forward_backward
from spotfuse.kernels.evidence.layout import (
    BRIEF,
    CELLS,
    FLOOR,
    FULL,
    GRID,
    MOSTLY,
    NONE,
    Measurement,
)
from spotfuse.model.adaptive.exchange import RecordPriors, Tallies
from spotfuse.model.adaptive.exposure import EDGES
from spotfuse.model.adaptive.learning import INNER
from spotfuse.model.interface import Chunk

# A thread takes whole vectors of records, and this many images stay near its cache.
FEWEST_RECORDS, IMAGES_AT_ONCE = 16, {"cpu": 12_000, "cuda": 1 << 30}
LIKELY = 0.3  # a fitted spot that is this likely counts as one
WIDTH_FLOOR = 0.05  # sd of one spot's log width, however bright it is
LATER_FRAMES = 0.05  # of a dwell, against its first
SHARE_NODES = 8
TINY = 1e-35


class Fitted(NamedTuple):
    """The guide's spots, (frame, record, K), nearest the target first."""

    slot: Tensor
    spots: Tensor  # (frame, record, K + 1, 4), as `image_evidence` takes them
    cells_away: Tensor  # along the further axis; infinite for a spot that is unlikely


def blocks(chunk: Chunk) -> Iterator[slice]:
    """Runs of the chunk's AOIs."""
    aois, frames, channels = chunk.inputs.usable.shape
    lots = max(1, IMAGES_AT_ONCE[chunk.inputs.xy.device.type] // (frames * FEWEST_RECORDS))
    return spans(aois, lots * FEWEST_RECORDS // channels)


def by_record(tensor: Tensor) -> Tensor:
    """(frame, record, ...) from (aoi, frame, channel, ...)."""
    return tensor.transpose(0, 1).flatten(1, 2)


def _split_at_half(likelihood: Tensor, seen: Measurement, height: Tensor, shape: Tensor) -> None:
    """Share out the likelihood of a partly bound frame between under and over half.

    The kernel's two Gammas add up to a uniform share well, but favour "over" where they meet.
    """
    share = (height.new_tensor(range(SHARE_NODES))[:, None, None] + 0.5) / SHARE_NODES
    variance = seen.height_variance / height**2 + share**2 / shape + 1 / (12 * SHARE_NODES**2)
    logs = -0.5 * ((seen.height / height - share) ** 2 / variance + variance.log())
    under, over = (
        sum(half.unbind()) for half in (logs - logs.amax(0)).clamp(min=-40).exp().chunk(2)
    )
    total = (likelihood[BRIEF, 0] + likelihood[MOSTLY, 0]) / (under + over)
    known = seen.height_variance > 0  # masked frames have none
    for kind, part in ((BRIEF, under), (MOSTLY, over)):
        likelihood[kind, 0] = (total * part + FLOOR).where(known, likelihood[kind, 0])


def _share_the_middle_cell(likelihood: Tensor, exposure: Tensor, lingers: Tensor) -> None:
    """A spot that lingers on the target looks just like a specific one, so only its timing counts.

    A molecule keeps its brightness while it stays. With a prior of its own, whichever kind suited
    that brightness better would gain in every frame, and take the whole dwell. Like a specific
    spot, it may be there for only part of an exposure that is next to an empty one.
    """
    none, brief, mostly, full = likelihood[:, 0]
    empty, ends = none / (none + mostly + full), torch.zeros_like(none)
    ends[1:] += empty[:-1]
    ends[:-1] += empty[1:]
    partial = exposure * ends.clamp(max=1) * (2 / 3)
    shared = (1 - partial) * full + partial * (brief + mostly) / 2
    likelihood[NONE, 1 + CELLS // 2].mul_(1 - lingers).add_(lingers * shared)


class Records:
    def __init__(
        self, chunk: Chunk, aois: slice, priors: RecordPriors, kind: Tensor, above: dict[str, Any]
    ) -> None:
        """`priors` are of these AOIs. `above` holds the chunk's backgrounds."""
        inputs, device = chunk.inputs, chunk.inputs.xy.device
        p = RecordPriors(*(torch.tensor(v, dtype=torch.float32, device=device) for v in priors))
        self.priors, self.kind, self.side = p, kind, inputs.side
        self.usable, listed = by_record(inputs.usable[aois]), by_record(inputs.xy[aois])
        packed = by_record(chunk.state["q_images"][aois])
        self.guide = ImageGuide.unpack(packed, inputs.side, inputs.priors.width_limits)
        self.fitted = self._fitted(listed)
        self.evidence = image_evidence(
            by_record(signed(inputs.images[aois])).view(inputs.images.dtype),
            listed + p.shift.T,
            inputs.offset_of(lambda each: by_record(each[aois])),
            gain=p.gain,
            background_mean=above["background_mean"][aois].flatten() - p.hidden_light,
            background_sd=above["background_sd"][aois].flatten(),
            width=p.width,
            jitter=(p.jitter**2 + p.shift_variance).sqrt(),
            height_prior=(p.height, p.height_shape),
            nonspecific_prior=(p.nonspecific_height, p.nonspecific_shape),
            cell=p.cell,
            spots=self.fitted.spots,
            mask=None if self.usable.all() else self.usable,
        )
        self._sum_over_paths()

    def _fitted(self, listed: Tensor) -> Fitted:
        """The cells stand for the nearest likely spot among them, and for any unlikely one."""
        q, (shift_x, shift_y) = self.guide, self.priors.shift[..., None]
        chance = 1 / (1 + (-q.presence_logit).exp())
        dx, dy, likely = q.x_mean - shift_x, q.y_mean - shift_y, chance > LIKELY
        away = dx.abs().maximum(dy.abs()) / self.priors.cell[:, None]
        off_grid = away > GRID / 2
        height = q.height_mean * chance * (likely | off_grid)
        order = (dx * dx + dy * dy + 1e3 * off_grid + 1e4 * ~likely).argsort(dim=-1, stable=True)
        fields = height, q.width_mean, q.x_mean + listed[..., :1], q.y_mean + listed[..., 1:]
        spots = torch.stack([field.gather(-1, order) for field in fields], -1)
        away = away.where(likely, torch.inf).gather(-1, order)
        empty = (torch.arange(4, device=spots.device) > 0).expand(*spots.shape[:2], 1, 4)
        last, first = torch.cat([spots, empty], -2), torch.cat([empty, spots], -2)
        return Fitted(order, last.where(away[..., :1, None] <= GRID / 2, first), away)

    def _sum_over_paths(self) -> None:
        p, likelihood = self.priors, self.evidence.likelihood.movedim((-2, -1), (0, 1))
        _split_at_half(likelihood, self.evidence.measurement, p.height, p.frame_shape)
        _share_the_middle_cell(likelihood, p.exposure, p.lingers)
        spot: dict[str, Any] = {"lingering": p.lingering, "is_inner": torch.tensor(INNER)}
        each_edge = range(len(EDGES))
        paths = forward_backward(
            likelihood, EDGES, p.transition, self.kind, groups=each_edge, **spot
        )
        never = Edge(0, NONE, 0)
        stays = p.transition[:, EDGES.index(never), None]
        unbound = forward_backward(likelihood[:1], [never], stays, self.kind, **spot).scale
        # Paths that bind were scored at the shift that suits them, so they pay its Occam factor.
        log_never = sum_to((unbound / paths.scale).log(), (1, len(p.occam)))[0].clamp(max=0)
        rest = (1 - p.occam) * log_never.exp().float()
        self.trust = p.occam / (p.occam + rest)
        self.edges = paths.moves.unflatten(0, (2, -1, 2)) * self.trust
        self.edges[never] += rest / (p.occam + rest)
        self.alone, (self.inner, self.arrived) = paths.spots[:-2], paths.spots[-2:]
        self.shares = self.edges.sum((0, 2))

    def log_odds(self) -> Tensor:
        """Of being bound for over half the exposure."""
        none, brief, mostly, full = self.shares
        return ((mostly + full + TINY) / (none + brief + TINY)).log()

    def middles(self) -> tuple[Tensor, Tensor]:
        """The posterior of the state at each frame's middle (2, frame, record), and of each pair
        (2, 2, frame - 1, record), taken as independent given the state between the two."""
        chance = (
            self.priors.middle.contiguous().unflatten(1, (2, -1, 2)).index_select(-2, self.kind)
        )
        joint = self.edges * chance  # (middle, before, share, after, frame, record)
        leaving, entering = joint.sum((1, 2)), joint.sum((2, 3))[..., 1:, :]
        given = entering / (entering.sum(0) + TINY)
        return leaving.sum(1), (leaving[:, None, :, :-1] * given).sum(2)

    def tallies(self, regular: Tensor) -> np.ndarray:
        """(tally, record), as `Tallies`. `regular` (frame - 1, 1) marks the steps of one frame."""
        p, seen, used = self.priors, self.evidence.measurement, self.usable.float()
        full = self.alone[FULL] * self.trust * used
        lit = full + self.alone[MOSTLY] * self.trust * used
        # Until spots may linger, a place counts by its events, or one long dwell could lead astray.
        lit = lit * (1 - (1 - LATER_FRAMES) * self.edges[1].sum((0, 1)) * p.finding_shifts)
        nonspecific = self.inner * self.shares[NONE] * used
        (middle, pairs), bound = self.middles(), (self.shares[MOSTLY] + self.shares[FULL]) * used

        def heights(weight: Tensor, mean: Tensor, shape: Tensor, h: Tensor, square: Tensor) -> list:
            precision = 1 / (seen.height_variance / mean**2 + 1 / shape)  # of h / mean
            excess = square / mean**2 - 2 * h / mean + 1
            first, second = weight * precision, weight * precision**2
            return [first, first * h / mean, second, second * h / mean, second * excess]

        square = seen.height**2 - seen.height_variance
        precision = 1 / (seen.position_variance + p.jitter**2)
        first, second = lit * precision, lit * precision**2
        scatter = (seen.x**2 + seen.y**2) / 2 - seen.position_variance
        by_width = full / (seen.log_width_variance + WIDTH_FLOOR**2)
        away, tracked = self.fitted.cells_away[..., 1:], 1 - self.alone.sum(0)
        light = bound * p.height / self.side**2 + tracked * used * p.nonspecific_height / (
            CELLS * p.cell**2
        )
        terms = [
            used,
            bound,
            middle[1, :1],
            *(pairs.flatten(0, 1) * regular),
            (self.shares[BRIEF] + self.shares[MOSTLY]) * used,
            self.edges[1].sum((0, 1)) * used,
            *heights(full, p.height, p.height_shape, seen.height, square),
            *heights(nonspecific, p.nonspecific_height, p.nonspecific_shape, *seen[-2:]),
            *(first, first * seen.x, first * seen.y),
            *(second, second * seen.x, second * seen.y, second * scatter),
            *(by_width, by_width * seen.log_width),
            (self.inner + (away < GRID / 2 - 1).sum(-1)) * used,
            (tracked + (away < GRID / 2).sum(-1)) * used,
            tracked[:-1] * regular,
            (tracked - self.arrived)[1:] * regular,
            light * (self.fitted.spots[..., 0, 0] == 0),
        ]
        assert len(terms) == len(Tallies._fields)
        return (
            torch.cat([sum_to(term, (1, term.shape[1])).double() for term in terms]).cpu().numpy()
        )
