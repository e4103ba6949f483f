"""Escape local optima: fit proposals for some images briefly, and keep the best of each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spotfuse.kernels import image_elbo, natural_step
from spotfuse.kernels.blocks import cores_for_kernels, side_by_side, spans
from spotfuse.kernels.guide import empty_guide, spot_count
from spotfuse.model.camera import Camera
from spotfuse.model.cosmos.program import kernel_arguments
from spotfuse.model.cosmos.proposals import Block, Proposal, SpotPrior
from spotfuse.model.cosmos.start import block_images, search_images
from spotfuse.model.cosmos.visits import pick, pick_offset
from spotfuse.model.inputs import Inputs

COOL = 0.1  # the ELBO of the steps at this rate decides
RATES = (0.4,) * 10 + (0.25,) * 4 + (COOL,) * 8
CLEAR_RATES = (0.4,) * 6 + (0.25,) * 4 + (COOL,) * 6  # where a bar keeps out the close cases
TRIAL_STEPS = 1 << 29  # steps of the noise that no pass reaches
BLOCKS_AT_ONCE = {"cpu": 16, "cuda": 2}


@cores_for_kernels()
def try_proposals(
    inputs: Inputs,
    guide: Tensor,
    above: dict[str, Tensor],
    done: int,
    forced: bool = False,
    bar: float = 0.0,
) -> int:
    """Improve `guide` in place, given the variables `above` the images. With `forced`, an image
    takes its best proposal even if that is worse. Returns how many image evaluations it took."""
    guide, visits, rates = guide.flatten(0, 2), 0, CLEAR_RATES if bar else RATES
    for span in spans(len(guide), block_images(inputs) * BLOCKS_AT_ONCE[guide.device.type]):
        kinds = propose(inputs, guide, above, span, bar)
        tried = torch.cat([kind.rows for kind in kinds]).unique()
        if not len(tried):
            continue
        # An image has at most one proposal of each kind. Its present guide is the first kind.
        kinds = kinds if forced else [Proposal(tried, guide[tried]), *kinds]
        rows, start = map(torch.cat, zip(*kinds, strict=True))
        refined, scores = _refine(inputs, start, _fused_elbo(inputs, above, rows), done, rates)
        best = guide.new_full((span.stop - span.start,), -torch.inf)
        by_kind = (each.split([len(k.rows) for k in kinds]) for each in (rows, refined, scores))
        for places, guides, score in zip(*by_kind, strict=True):
            wins = (score > best[places - span.start]).nonzero()[:, 0]
            best[places[wins] - span.start], guide[places[wins]] = score[wins], guides[wins]
        visits += len(rows) * len(rates)
    return visits


def try_under(
    elbo: Callable[[Tensor], Tensor],
    inputs: Inputs,
    guide: Tensor,
    above: dict[str, Tensor],
    done: int,
) -> int:
    """`try_proposals` for a user's program, whose own `elbo` of each image refines and judges."""
    proposed, rates = guide.clone(), RATES[-10:]
    visits = try_proposals(inputs, proposed, above, done, forced=True)
    changed = (proposed != guide).any(-1)
    if not changed.any():
        return visits
    (new, score), (_, to_beat) = (_refine(inputs, g, elbo, done, rates) for g in (proposed, guide))
    guide.copy_(new.where((changed & (score > to_beat))[..., None], guide))
    return visits + 2 * len(rates) * changed.numel()


def propose(
    inputs: Inputs, guide: Tensor, above: dict[str, Tensor], span: slice, bar: float = 0.0
) -> list[Proposal]:
    """Each kind of proposal, for a span of the rows of `guide` (images, 2 + 8K)."""
    odds = (above["pi"] / (1 - above["pi"]), above["lamda"].expm1())
    specific, nonspecific = (float((each.max() / inputs.spots).log()) for each in odds)
    height = float(above.get("height_prior_mean", inputs.number(inputs.priors.height_std)).min())
    prior = SpotPrior(float(above["proximity"]), height, specific, nonspecific, bar)
    on_target = inputs.may_bind[:, None, None].expand_as(inputs.usable)
    tensors = [each.flatten(0, 2) for each in (inputs.images, inputs.xy, on_target, inputs.usable)]
    camera = Camera(inputs.offset, float(above["gain"]))

    def of_block(at: slice) -> list[tuple[Tensor, Tensor]]:
        images, xy, on_target, usable, guides = (each[span][at] for each in (*tensors, guide))
        found = Block(images, xy, on_target, usable, guides, camera, inputs).proposals(prior)
        return [(rows + span.start + at.start, guides) for rows, guides in found]

    blocks = spans(span.stop - span.start, search_images(inputs))
    kinds = zip(*side_by_side(of_block, blocks, guide.device), strict=True)
    return [Proposal(*map(torch.cat, zip(*kind, strict=True))) for kind in kinds]


def _fused_elbo(inputs: Inputs, above: dict[str, Tensor], rows: Tensor) -> Callable:
    """Of guides for the images in `rows`. An image's proposals share their noise."""
    assert inputs.key is not None and inputs.index is not None
    _, frames, channels = inputs.usable.shape
    places = rows // (frames * channels), rows // channels % frames, rows % channels

    def picked(value: Tensor) -> Tensor:
        return value.expand(inputs.usable.shape)[places]

    given = kernel_arguments(inputs, {name: picked(value) for name, value in above.items()})
    given |= {"on_target": picked(inputs.may_bind[:, None, None]), "index": picked(inputs.index)}
    given |= {"key": inputs.key}
    images, xy = pick(inputs.images, rows), pick(inputs.xy, rows)
    offset = pick_offset(inputs, rows)
    return lambda guide: image_elbo(images, xy, guide, offset, **given)


def _refine(
    inputs: Inputs, start: Tensor, elbo: Callable, done: int, rates: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Step a copy of these guides with all else fixed, and score each."""
    assert inputs.key is not None
    guide = empty_guide(start.shape[:-1], spot_count(start), start.device).copy_(start)
    score = guide.new_zeros(start.shape[:-1])
    for step, rate in enumerate(guide.new_tensor(rates)):
        inputs.key[1].fill_(TRIAL_STEPS + done * len(RATES) + step)
        with torch.enable_grad():
            values = elbo(guide.requires_grad_())
            (gradient,) = torch.autograd.grad(values.sum(), guide)
        natural_step(guide, gradient, rate, inputs.side)
        if rates[step] == COOL:
            score += values.detach()
    return guide.detach(), score
