"""The evidence with whole images as templates, and each Gaussian integral as one linear solve."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels.evidence import layout
from spotfuse.kernels.evidence.layout import GRID, Parameters
from spotfuse.kernels.pixel_offset import AnyOffset, PixelOffset

# The templates. Each spot has its profile, then its slopes in x and in y.
NUISANCES, OWN, MOVES, WIDENING, CELL, CELL_MOVES = [0, 1, 2, 3], 4, [5, 6], 7, 8, [9, 10]
IMAGES_AT_ONCE, TINY = 32, 1e-6
Prior = tuple[Tensor, Tensor]  # a Gamma's mean and shape


class Form(NamedTuple):
    """log likelihood = value + pull . t - t' gram t / 2, for the templates' multiples t."""

    gram: Tensor
    pull: Tensor
    value: Tensor

    def integrate(self, which: list[int], variance: Tensor, mean: Tensor | None = None) -> "Form":
        (gram, pull, value), across = self, self.gram[..., which]
        block = across[..., which, :]
        if mean is not None:
            value = value + (mean * (pull[..., which] - _times(block, mean) / 2)).sum(-1)
            pull = pull - _times(across, mean)
        prior = torch.diag_embed(variance.expand(*value.shape, len(which)))
        spread = prior @ block + torch.eye(len(which)).to(block)
        posterior = torch.linalg.solve(spread, prior)
        best = _times(posterior, pull[..., which])
        value = value + ((best * pull[..., which]).sum(-1) - spread.logdet()) / 2
        return Form(gram - across @ posterior @ across.mT, pull - _times(across, best), value)

    def along(self, which: int) -> tuple[Tensor, Tensor]:
        return self.pull[..., which], self.gram[..., which, which].clamp(min=TINY)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector[..., None, :]).sum(-1)


def _mode(prior: Prior, pull: Tensor, gram: Tensor) -> Tensor:
    slope = pull - prior[1] / prior[0]
    return 2 * prior[1] / ((slope**2 + 4 * gram * prior[1]).sqrt() - slope)


def _peak(prior: Prior, h: Tensor, pull: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    mean, shape = prior
    value = h * pull - gram * h**2 / 2 + shape * ((h / mean).log() - h / mean + 1)
    return value, 1 + gram * h**2 / shape


def _one_spot(form: Form, which: int, prior: Prior) -> Tensor:
    value, curvature = _peak(prior, _mode(prior, *form.along(which)), *form.along(which))
    return form.value + value - curvature.log() / 2


def _two_spots(form: Form, own: Prior, other: Prior) -> Tensor:
    (p, g), (q, f), overlap = form.along(OWN), form.along(CELL), form.gram[..., OWN, CELL]
    a, b = g + own[1] / own[0] ** 2, f + other[1] / other[0] ** 2
    h = (b * (p + own[1] / own[0]) - overlap * (q + other[1] / other[0])) / (a * b - overlap**2)
    k = _mode(other, q - overlap * h.clamp(min=0), f)
    h = _mode(own, p - overlap * k, g)
    (first, c), (second, d), shared = _peak(own, h, p, g), _peak(other, k, q, f), overlap * h * k
    curvature = (c * d - shared**2 / (own[1] * other[1])).clamp(min=1)
    return form.value + first + second - shared - curvature.log() / 2


def _templates(side: int, x: Tensor, y: Tensor, width: Tensor) -> Tensor:
    """(..., 4, pixel): a Gaussian whose squares sum to 1, and its slopes in x, y and log width."""
    pixel = torch.arange(side * side, device=x.device)
    u, v = (
        (at - c[..., None]) / width[..., None] for at, c in ((pixel % side, x), (pixel // side, y))
    )
    spot = (-(u**2 + v**2) / 2).exp() / (width[..., None] * math.pi**0.5)
    return torch.stack([spot, spot * u, spot * v, spot * (u**2 + v**2 - 1)], -2)


def _block(images: Tensor, read: Tensor, rows: Tensor, offset: AnyOffset) -> tuple[Tensor, Tensor]:
    """Tensors are (image, 1 or cell, ...)."""
    side, lowest, dark_mean = images.shape[-1], offset.lowest, offset.mean
    count, raw = len(Parameters._fields), images.double().flatten(1)[:, None]
    g, spots = Parameters(*rows[:count, :, None]), rows[count:, :, None].unflatten(0, (-1, 4))
    nearest, *others = (
        (h / w / (4 * math.pi) ** 0.5)[..., None] * _templates(side, x, y, w)[..., 0, :]
        for h, w, x, y in spots
    )
    away = torch.stack([spots[0, 2] - g.x, spots[0, 3] - g.y], -1)
    near = (away.norm(dim=-1) < layout.NEAR * g.jitter) & (spots[0, 0] > 0)
    moved = away * (near / (1 + (g.width / g.jitter / 4) ** 2))[..., None]
    steps = torch.arange(GRID, device=raw.device) - GRID // 2
    dy, dx = torch.cartesian_prod(steps, steps).T
    own = _templates(side, g.x + moved[..., 0], g.y + moved[..., 1], g.width)
    other = _templates(side, spots[1, 2], spots[1, 3], spots[1, 1])[..., :3, :]
    cells = _templates(side, g.x + dx * g.cell, g.y + dy * g.cell, g.width)[..., :3, :]
    fixed = torch.cat([torch.full_like(own[..., :1, :], 1 / side), other, own], -2)
    templates = torch.cat([fixed.expand(-1, layout.CELLS, -1, -1), cells], -2)

    rest, profile = sum(others), own[..., 0, :]
    residual = (raw - dark_mean - g.background_mean[..., None] - rest).where(raw > lowest, nearest)
    shot, square = (g.background_mean.clamp(min=TINY) * g.gain)[..., None], profile**2 + TINY
    precision = 1 / (shot + read.flatten(1)[:, None])
    usual = square.sum(-1, True) / (square * precision).sum(-1, True)
    residual = nearest + (residual - nearest) * (usual * precision).clamp(max=layout.HEAVIEST)
    dark_variance = (usual - shot)[..., 0]
    error, doubt = (g.background_mean * g.gain + dark_variance) / side**2, g.background_sd**2
    light = g.background_mean + residual.mean(-1) * doubt / (doubt + error)
    light, area = light.maximum(g.background_mean / 10), 4 * math.pi * g.width**2
    above = ((residual + rest) * profile).sum(-1) / profile.sum(-1).clamp(min=TINY)
    excess, dark = (g.background_mean + above - light).clamp(min=0), light * g.gain + dark_variance
    least, share = layout.POISSON_SHOT if isinstance(offset, PixelOffset) else layout.GAMMA_SHOT
    variance = dark + (excess * share).maximum(g.height_mean / area * least) * g.gain
    variance = variance + area * (excess / layout.HIGHEST_SNR) ** 2
    unit = (variance * area).sqrt()  # of height

    pull = _times(templates, residual) / variance.sqrt()[..., None]
    freedom = (layout.FREEDOM * spots[1, 0] / spots[1, 1]) ** 2 / (4 * math.pi)
    nuisances = torch.stack([doubt * side**2, *[freedom] * 3], -1) / variance[..., None]
    zero = torch.zeros_like(pull[..., 0])
    form = Form(templates @ templates.mT, pull, zero).integrate(NUISANCES, nuisances)
    form = form._replace(value=zero)
    alone = Form(*(each[:, :1] for each in form))

    full, nonspecific = (
        (g.height_mean / unit, g.height_shape),
        (g.nonspecific_mean / unit, g.nonspecific_shape),
    )
    priors = [
        (full[0] * mean, 1 / ((1 + 1 / full[1]) * (1 + spread) - 1))
        for mean, spread in layout.PARTIAL.values()
    ] + [full]
    h = _mode(full, *alone.along(OWN))
    per_pixel = (h / g.width)[..., None]
    jitter = MOVES, (per_pixel * g.jitter[..., None]) ** 2, -moved * per_pixel
    sd = _mode(nonspecific, *form.along(CELL)) * g.cell / g.width * layout.CELL_BLUR
    form = form.integrate(CELL_MOVES, (sd**2 - 2).clamp(min=0)[..., None])
    unbound = _one_spot(form, CELL, nonspecific)
    alike = _one_spot(form, CELL, full).maximum(unbound - layout.UNLIKE)
    jittered, both = alone.integrate(*jitter), form.integrate(*jitter)
    logs = [[zero[:, :1], alike.where(dx.abs().maximum(dy.abs()) < 2, unbound)]]
    logs += [[_one_spot(jittered, OWN, p), _two_spots(both, p, nonspecific)] for p in priors]
    joint = torch.stack([torch.cat(each, 1) for each in logs], 1)
    top = joint.amax((1, 2))[:, None]
    likelihood = (joint - top[..., None]).exp() + layout.FLOOR

    def measured(which: int, scale: Tensor) -> tuple[Tensor, Tensor]:
        pull, gram = alone.along(which)
        return (pull - alone.gram[..., which, OWN] * h) / (gram * scale), 1 / (gram * scale**2)

    (x, x_variance), (y, y_variance) = (measured(move, h / g.width) for move in MOVES)
    noise = [(dark + excess * g.gain * share) / variance for share in (4 / 3, 8 / 9)]
    (p, a), (q, b) = jittered.along(OWN), form.along(CELL)
    b, weights = b.clamp(min=0.1), likelihood[:, 0, 1:] / likelihood[:, 0, 1:].sum(1, True)
    found = [
        top,
        p / a * unit,
        unit**2 * (1 / a + (noise[0] - 1) / alone.along(OWN)[1]),
        x + moved[..., 0],
        y + moved[..., 1],
        (x_variance + y_variance) / 2 * noise[1],
        *measured(WIDENING, h),
        (weights * q / b).sum(1, True) * unit,
        (weights * (q**2 / b - 1) / b).sum(1, True) * unit**2,
    ]
    return likelihood.movedim(0, -1), torch.cat(found, 1).T


def image_evidence(images: Tensor, offset: AnyOffset, rows: Tensor) -> tuple[Tensor, Tensor]:
    """(share, place, n) and (1 + measurement, n), from (n, P, P) and the kernel's rows (..., n)."""
    read = torch.as_tensor(offset.variance, dtype=rows.dtype, device=rows.device).expand(
        images.shape
    )
    blocks = zip(
        images.split(IMAGES_AT_ONCE),
        read.split(IMAGES_AT_ONCE),
        rows.split(IMAGES_AT_ONCE, 1),
        strict=True,
    )
    likelihood, found = zip(*(_block(*each, offset) for each in blocks), strict=True)
    return torch.cat(likelihood, -1), torch.cat(found, -1)
