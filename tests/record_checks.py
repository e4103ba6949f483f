"""The evidence and the chain against their references, on any back end."""

import math
from functools import partial

import torch

from spotfuse.kernels import Offset, PixelOffset, image_evidence
from spotfuse.kernels.chain import reference
from spotfuse.kernels.chain.maths import Edge
from spotfuse.kernels.chain.operator import forward_backward

BACKGROUND, GAIN, WIDTH, OFFSET = 150.0, 7.0, 1.4, 90
EDGES = [Edge(a, shows, b) for a in (0, 1) for shows in (0, 1, 2) for b in (0, 1)]


def light_of(spots, side):
    """(..., P, P) from (..., K, 4)."""
    h, w, x, y = spots[..., None, None].unbind(-3)
    at = torch.arange(side)
    squares = (at - x) ** 2 + (at[:, None] - y) ** 2
    return (h / (2 * math.pi * w**2) * (-squares / (2 * w**2)).exp()).sum(-3)


def evidence_problem(count=9, side=14, height=3000.0, spots=3, fitted=True, seed=0):
    """The images, and `image_evidence` with all but its target and its back end."""
    torch.manual_seed(seed)
    target = (side - 1) / 2 + torch.rand(count, 2) - 0.5
    at = torch.rand(count, spots, 2) * (side - 1)
    at[:, 0] = target + 0.2 * torch.randn(count, 2)
    heights = height * (torch.rand(count, spots, 1) < 0.6)
    true = torch.cat([heights, torch.full_like(heights, WIDTH), at], -1)
    mean = (BACKGROUND + light_of(true, side)) / GAIN
    images = (GAIN * torch.distributions.Gamma(mean, 1.0).sample() + OFFSET).round()
    given = {"gain": GAIN, "background_mean": BACKGROUND, "background_sd": 3.0, "width": WIDTH}
    given |= {
        "jitter": 0.2,
        "height_prior": (height, 20.0),
        "nonspecific_prior": (0.8 * height, 4.0),
    }
    given |= {"offset": Offset(OFFSET), "spots": true if fitted else None}
    return images.to(torch.uint16), target, given


def check_evidence(device, backend, dead_pixel=False, read_variance=None, **settings):
    images, target, given = evidence_problem(**settings)
    if dead_pixel:
        images[:, 2, 3] = 0
    if read_variance is not None:  # its shape
        variance = 3000 * torch.rand(read_variance) ** 8
        given["offset"] = PixelOffset(float(OFFSET), variance, lowest=-80.0)
    expected = image_evidence(images, target.double(), **given)
    if read_variance is not None:
        given["offset"] = given["offset"]._replace(variance=variance.to(device))
    given["spots"] = None if given["spots"] is None else given["spots"].to(device)
    found = image_evidence(images.to(device), target.to(device), **given, backend=backend)
    logs = [
        (each.likelihood.log().clamp(min=-20) + each.log_scale[:, None, None]).cpu().double()
        for each in (found, expected)
    ]
    torch.testing.assert_close(*logs, atol=0.02, rtol=2e-5)
    for name, got, wanted in zip(expected.measurement._fields, found[2], expected[2], strict=True):
        assert (got.cpu() - wanted).norm() < 2e-3 * wanted.norm(), name


def chain_problem(places, frames=9, records=5, dtype=torch.float32):
    torch.manual_seed(places)
    random = partial(torch.rand, dtype=dtype)
    spot = {}
    if places > 1:
        is_inner = (torch.arange(places - 1) % 2).to(dtype)
        stay, inner, outer = random(3, 2, records) * torch.tensor([1, 0.1, 0.05])[:, None, None]
        arrive = inner * is_inner.sum() + outer * (1 - is_inner).sum()
        spot = {"lingering": torch.stack([stay, inner, outer, arrive], 1), "is_inner": is_inner}
    kind = torch.randint(2, (frames,), dtype=torch.int32)
    return random(3, places, frames, records) ** 8, random(2, len(EDGES), records), kind, spot


def check_chain(device, backend, places, dtype=torch.float32):
    evidence, transition, kind, spot = chain_problem(places, dtype=dtype)
    shown, chances = (each.double().requires_grad_() for each in (evidence, transition))
    wide = {name: value.double() for name, value in spot.items()}
    scales = reference.log_scales(shown, EDGES, chances, kind, **wide)
    by_evidence, slopes = torch.autograd.grad(scales.sum(), [shown, chances])
    posterior = by_evidence * shown.detach()  # (shows, place, frame, record)

    evidence, transition, kind = (each.to(device) for each in (evidence, transition, kind))
    asked = {"slopes": True, "groups": [edge.shows for edge in EDGES], "backend": backend}
    paths = forward_backward(evidence, EDGES, transition, kind, **spot, **asked)
    pairs = [(paths.scale, scales.exp()), (paths.slopes, slopes), (paths.moves, posterior.sum(1))]
    if places > 1:
        inner = posterior[:, 1:][:, spot["is_inner"] > 0].sum((0, 1))
        pairs += [(paths.spots[:3], posterior[:, 0]), (paths.spots[3], inner)]
    for got, wanted in pairs:
        error = 200 * torch.finfo(dtype).eps
        torch.testing.assert_close(got.cpu().double(), wanted.detach(), rtol=error, atol=1e-25)
