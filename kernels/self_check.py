"""Run the compiled kernels on a few images, and compare them with the reference on the CPU."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels.chain import reference as chain_reference
from spotfuse.kernels.chain.maths import Edge
from spotfuse.kernels.chain.operator import forward_backward
from spotfuse.kernels.elbo.operator import image_elbo
from spotfuse.kernels.evidence.operator import image_evidence
from spotfuse.kernels.gamma.operator import keyed_gamma
from spotfuse.kernels.guide import ImageGuide
from spotfuse.kernels.likelihood.reference import spot_images
from spotfuse.kernels.natural_step import natural_step
from spotfuse.kernels.offset import Offset
from spotfuse.kernels.pixel_offset import PixelOffset
from spotfuse.kernels.search.operator import match_spots
from spotfuse.kernels.theta.operator import theta_probs

IMAGES, SIDE = 33, 14  # one more than a warp
TOLERANCE = 2e-3  # of each result's norm
CPU = torch.device("cpu")


def _results(device: torch.device, backend: str) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def between(low: float, high: float, *shape: int) -> Tensor:
        drawn = torch.rand(*shape, generator=generator, dtype=torch.float32, device=CPU)
        return low + (high - low) * drawn

    def spots(low: float, high: float) -> Tensor:
        return between(low, high, IMAGES, 2)

    target, b, x, y = spots(6, 7), between(140, 160, IMAGES), spots(-1, 1), spots(-3, 3)
    h, w = spots(500, 3000), spots(1.2, 1.6)
    light = spot_images(h, w, x + target[:, :1], y + target[:, 1:], SIDE)[:, 0] + b[:, None, None]
    images = (90 + light + between(-50, 50, IMAGES, SIDE, SIDE)).to(torch.uint16).to(device)
    sizes = [spots(50, 200) for _ in range(3)]
    q = ImageGuide(b, 20 * b, spots(-2, 2), 0.8 * h, sizes[0], w, sizes[1], x, y, sizes[2])
    guide, target = q.pack(SIDE, (0.75, 2.25)).to(device), target.to(device)
    key, noise = torch.tensor([7, 3], device=device), between(0, 400, IMAGES, SIDE, SIDE).to(device)
    camera: dict[str, Any] = {"gain": 7.0, "background_mean": 150.0, "background_sd": 8.0}
    rates: dict[str, Any] = {"proximity": 0.4, "pi": 0.2, "lamda": 0.3}
    histogram = Offset(range(86, 95), [1, 2, 4, 7, 9, 7, 4, 2, 1]).with_nodes(4)

    for offset in (PixelOffset(90.0, noise), histogram):
        leaf = guide.detach().requires_grad_()
        elbo = image_elbo(images, target, leaf, offset, **camera, **rates, key=key, backend=backend)
        (slopes,) = torch.autograd.grad(elbo.sum(), leaf)
        yield from (("image_elbo", elbo - elbo.mean()), ("image_elbo's gradient", slopes))
    stepped, rate = guide.clone(), guide.new_tensor(0.3)
    natural_step(stepped, slopes, rate, SIDE, "numba" if backend == "reference" else backend)
    yield "natural_step", stepped - guide
    drawn = {name: guide.new_full((2, 1), value) for name, value in rates.items()}
    yield "theta_probs", theta_probs(guide, SIDE, **drawn, key=key, backend=backend)
    yield "keyed_gamma", keyed_gamma(sizes[0].to(device), key, 0, backend=backend)
    found = match_spots(images, target, None, 1.4, backend=backend)
    yield "match_spots", torch.stack([found.anywhere.height, found.at_target.height])
    camera |= {"width": 1.4, "jitter": 0.5, "height_prior": (1500.0, 5.0), "backend": backend}
    yield "image_evidence", image_evidence(images, target, histogram, **camera).likelihood

    edges = [Edge(a, b, b) for a in (0, 1) for b in (0, 1)]
    chain = between(0, 1, 2, 1, 9, IMAGES).to(device), edges, between(0, 1, 1, 4, IMAGES).to(device)
    kind = torch.zeros(9, dtype=torch.int32, device=device)
    if backend == "reference":
        yield "forward_backward", chain_reference.log_scales(*chain, kind).exp()
    else:
        yield "forward_backward", forward_backward(*chain, kind, backend=backend).scale


def find_fault(device: torch.device, backend: str, *more: Callable) -> str | None:
    """Why this back end cannot be trusted on this device, if it cannot. `more` give the results
    of other kernels, as `_results` does."""

    def results(*where: Any) -> Iterator[tuple[str, Tensor]]:
        return (each for source in (_results, *more) for each in source(*where))

    with torch.inference_mode(False), torch.enable_grad():
        expected = [value.detach() for _, value in results(CPU, "reference")]
        try:
            found = [(name, value.detach().cpu()) for name, value in results(device, backend)]
        except Exception as error:  # Triton's build and the driver raise all kinds
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            return f"its kernels could not be built or run, which needs a C compiler ({cause})"
    for (name, value), wanted in zip(found, expected, strict=True):
        if not (gap := float((value - wanted).norm() / wanted.norm())) < TOLERANCE:
            return f"its {name} differs from the reference by {gap:.2g} of its size"
    return None
