"""Other explanations of an image, which gradient steps from the current one would not reach."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import ImageGuide
from spotfuse.kernels.elbo.reference import presence_rate
from spotfuse.kernels.guide import SpotColumns, by_spot, split_guide
from spotfuse.model.camera import Camera
from spotfuse.model.cosmos import spot_search
from spotfuse.model.cosmos.spot_search import Spot
from spotfuse.model.inputs import Inputs

UNLIKELY = -2.5  # a spot whose log-odds look lower than this is not worth a trial
ELONGATED = 1.5  # nats of evidence that earn a spot a trial as two
NEARBY = 1.0
MARGIN = 0.3
SPLIT = 0.6  # each half starts this many widths from the middle


# Under a HalfNormal height prior, a slot with no spot to explain is best as one that is too dim to
# see, and could be anywhere. These are its columns then, with the height in standard errors.
INVISIBLE: SpotColumns[Any] = SpotColumns(0.0, -0.14, 0.39, 0.39, -0.7, 0.0, 0.0, -2.3)


def blur_unlikely(inputs: Inputs, guide: Tensor, lamda: Tensor) -> None:
    """Make invisible the spots that are less likely than that, which would take 200 steps."""
    assert inputs.height_noise is not None
    error = inputs.height_noise.float()[:, None]
    odds = presence_rate(lamda, inputs.spots).logit().float()[:, None]
    presence = odds + (error / inputs.priors.height_std).log()
    spots = split_guide(guide)[1]
    blurred = (spots.presence < presence + MARGIN) & (spots.position_size > 1) & (presence < -3)
    near = spots.x**2 + spots.y**2 < (2 * NEARBY / inputs.reach) ** 2
    blurred &= ~(near & inputs.may_bind[:, None, None, None])
    invisible = INVISIBLE._replace(presence=presence, height=INVISIBLE.height + error.log())
    for column, value in zip(spots, invisible, strict=True):
        column.copy_(column.where(~blurred, value))


class SpotPrior(NamedTuple):
    proximity: float
    height_scale: float
    log_specific: float  # log-odds of a specific spot in one slot, in the likeliest channel
    log_nonspecific: float
    bar: float  # nats of evidence that a stray spot's proposal needs, beyond the usual


class Proposal(NamedTuple):
    rows: Tensor  # (n,): which images
    guides: Tensor  # (n, 2 + 8K)


class Block:
    """Images (n, P, P) with their guide, whose slots are sorted from most to least likely."""

    def __init__(
        self,
        images: Tensor,
        xy: Tensor,
        on_target: Tensor,
        usable: Tensor,
        guide: Tensor,
        camera: Camera,
        inputs: Inputs,
    ) -> None:
        self.on_target, self.usable = on_target, usable
        self.guide, self.camera, self.inputs = guide, camera, inputs
        q = ImageGuide.unpack(guide, inputs.side, inputs.priors.width_limits)
        self.order = (q.presence_logit + q.height_shape.log() / 10).argsort(1, descending=True)
        fields = [field.gather(1, self.order) for field in q[2:]]
        self.slots = ImageGuide(q.background_mean, q.background_shape, *fields).spots()
        self.spots = [Spot(s.height_mean, s.width_mean, s.x_mean, s.y_mean) for s in self.slots]
        self.background = q.background_mean
        # In what the last slot is left to explain.
        shown = [
            spot._replace(height=spot.height * (slot.presence_logit > 0))
            for slot, spot in zip(self.slots[:-1], self.spots, strict=False)
        ]
        width = spot_search.usual_width(inputs)
        self.found = spot_search.find_spots(images, xy, shown, camera, width, self.background)

    def proposals(self, prior: SpotPrior) -> Iterator[Proposal]:
        """One of each kind."""
        last, weakest, first, strongest = (
            self.slots[-1],
            self.spots[-1],
            self.slots[0],
            self.spots[0],
        )
        anywhere, at_target = self.found.anywhere, self.found.at_target
        # Roughly what giving up the last slot would lose.
        held = last.presence_logit.clamp(min=0)
        proximity = prior.proximity
        size = (self.inputs.reach / proximity) ** 2
        # Laplace's approximation to a dim spot's log-odds: evidence, plus these two priors.
        error = (4 * torch.pi * self.camera.variance(self.background)).sqrt() * anywhere.spot.width
        dim = (2 * error / prior.height_scale).clamp(max=1).log()
        place = (
            torch.pi
            * anywhere.spot.width**2
            / (2 * self.inputs.reach**2)
            / anywhere.evidence.clamp(min=1)
        ).log()
        pinned = [
            (slot.position_size > size / 2) & (spot.x**2 + spot.y**2 < 9 * proximity**2)
            for slot, spot in zip(self.slots, self.spots, strict=True)
        ]
        untaken = self.on_target & ~torch.stack(pinned).any(0)
        promising = at_target.evidence + dim + prior.log_specific > UNLIKELY + held
        yield self._with(untaken & promising, {-1: at_target.spot}, size)
        lost = (last.presence_logit < -2) | (_distance(anywhere.spot, weakest) > 1.5) | pinned[-1]
        yield self._with(
            lost
            & (
                anywhere.evidence + dim + place + prior.log_nonspecific
                > UNLIKELY + held + prior.bar
            ),
            {-1: anywhere.spot},
        )
        if len(self.slots) == 1:
            return

        # A dim spot near the target has two modes: specific and pinned to it, or free.
        centred = strongest._replace(x=strongest.x * 0, y=strongest.y * 0)
        slack = self.inputs.reach**2 / first.position_size + proximity**2
        near = (_distance(strongest, centred) ** 2 < 20 * slack) & (first.position_size < 4 * size)
        yield self._with(untaken & near & (first.presence_logit > -3), {0: centred}, size)

        evidence, halves = self._split(strongest)
        free = (first.presence_logit > 5) & (last.presence_logit < 5)
        yield self._with(free & (evidence > ELONGATED + prior.bar), {0: halves[0], -1: halves[1]})
        second = self.spots[1]
        close = _distance(strongest, second) < strongest.width + second.width
        nothing = second._replace(height=second.height * 0)
        changes = {0: self._merged(strongest, second), 1: nothing}
        yield self._with(close & (self.slots[1].presence_logit > 0), changes)

    def _split(self, spot: Spot) -> tuple[Tensor, list[Spot]]:
        """The evidence that the spot is elongated, and its two halves along that axis."""
        plus, cross = self.found.elongation
        noise = self.camera.variance(self.background + spot.height / (16 * spot.width**2))
        evidence = (plus**2 + cross**2) / (2 * torch.pi * spot.width**2 * noise)
        length = (plus**2 + cross**2).sqrt().clamp(min=1e-20)
        cosine = ((1 + plus / length) / 2).clamp(0, 1).sqrt()  # of half the angle
        step_x, step_y = (
            SPLIT * spot.width * u for u in (cosine, (1 - cosine**2).sqrt().copysign(cross))
        )
        width = self._allowed(0.9 * spot.width)
        return evidence, [
            Spot(spot.height / 2, width, spot.x + sign * step_x, spot.y + sign * step_y)
            for sign in (1, -1)
        ]

    def _merged(self, one: Spot, other: Spot) -> Spot:
        share = other.height / (one.height + other.height)
        width, x, y = (a + share * (b - a) for a, b in zip(one[1:], other[1:], strict=True))
        width = (width**2 + share * (1 - share) * _distance(one, other) ** 2 / 2).sqrt()
        return Spot(one.height + other.height, self._allowed(width), x, y)

    def _allowed(self, width: Tensor) -> Tensor:
        low, high = self.inputs.priors.width_limits
        return width.clamp(low + (high - low) / 50, high - (high - low) / 50)

    def _with(self, wanted: Tensor, changes: dict[int, Spot], size: float = 0.0) -> Proposal:
        """Copies of the wanted rows, with these slots begun again. `size` narrows their x and y."""
        rows = (wanted & self.usable).nonzero()[:, 0]
        guides, background = self.guide[rows], self.background[rows]
        for slot, spot in changes.items():
            picked = Spot(*(field[rows, None] for field in spot))
            fresh = spot_search.guide_of(
                background, background, picked, self.camera, self.inputs, size
            )
            places = torch.arange(len(rows), device=rows.device), self.order[rows, slot]
            by_spot(guides)[places] = by_spot(fresh)[:, 0]
        return Proposal(rows, guides)


def _distance(one: Spot, other: Spot) -> Tensor:
    return ((one.x - other.x) ** 2 + (one.y - other.y) ** 2).sqrt()
