"""Each operator alone, under the name of its folder in kernels/, on 47,400 images like set A's.

pytest bench/test_operators.py
"""

import pytest
import torch

import spotfuse
from bench import workloads
from spotfuse.inference.device import choose_device
from spotfuse.kernels import image_evidence, keyed_gamma, theta_probs
from spotfuse.kernels.chain.operator import forward_backward
from spotfuse.kernels.search.operator import match_spots
from spotfuse.model.adaptive.exposure import EDGES
from spotfuse.model.cosmos.model import THETA_DRAWS

DEVICE = choose_device(None).device.type


@pytest.fixture(scope="module")
def data():
    return workloads.set_a(aois=30, controls=30)


@pytest.fixture
def key():
    return torch.tensor([0, 0], device=DEVICE)


def timed(benchmark, work):
    """What `work` returns. The warm-up compiles."""
    return benchmark.pedantic(
        lambda: (work(), workloads.wait(DEVICE))[0], rounds=5, warmup_rounds=1
    )


@pytest.mark.parametrize("summed", ["compressed", "exact"])
def test_likelihood(benchmark, data, summed):
    offset = data.offset if summed == "exact" else data.offset.compress(data.images, 6.6)
    gradients = timed(benchmark, workloads.likelihood(data, DEVICE, offset))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_elbo(benchmark, data):
    """Forward and backward."""
    inputs, elbo = workloads.elbo(data, DEVICE)
    guide = inputs.start["q_images"]
    (gradient,) = timed(benchmark, lambda: torch.autograd.grad(elbo().sum(), guide))
    assert gradient.isfinite().all()


def test_theta(benchmark, data, key):
    """With a fit's number of draws."""
    inputs = spotfuse.prepare(data, DEVICE)
    guide, on_target = inputs.start["q_images"], inputs.on_target[:, None, None]
    given = {
        name: guide.new_full((THETA_DRAWS,), workloads.SET_A[name])
        for name in ("proximity", "pi", "lamda")
    }
    given |= {"key": key, "on_target": on_target}
    probs = timed(benchmark, lambda: theta_probs(guide, inputs.side, **given))
    torch.testing.assert_close(probs.sum(-1), probs.new_ones(data.shape))


def test_gamma(benchmark, data, key):
    """One draw an image, forward and backward, at shapes from 0.1 to a million."""
    shape = torch.logspace(-1, 6, workloads.count(data), device=DEVICE, requires_grad=True)
    (slope,) = timed(
        benchmark, lambda: torch.autograd.grad(keyed_gamma(shape, key, 0).sum(), shape)
    )
    assert slope.isfinite().all()


def test_evidence(benchmark, data):
    inputs = spotfuse.prepare(data, DEVICE)
    given = {"gain": 6.6, "background_mean": 150.0, "background_sd": 5.0, "width": 1.4}
    given |= {"jitter": 0.4, "height_prior": (3000.0, 10.0)}
    found = timed(benchmark, lambda: image_evidence(inputs.images, inputs.xy, data.offset, **given))
    assert found.log_scale.isfinite().all()


def test_search(benchmark, data):
    images, xy = data.images.flatten(0, 2).to(DEVICE), data.xy.flatten(0, 2).float().to(DEVICE)
    found = timed(benchmark, lambda: match_spots(images, xy, None, 1.4))
    assert found.mean.isfinite().all()


def test_chain(benchmark, data):
    """With the adaptive model's edges and cells, forward and backward."""
    aois, frames, _ = data.shape
    evidence = torch.rand(4, 82, frames, aois, device=DEVICE)
    steps = evidence.new_full((1, len(EDGES), 1), 1 / 8), evidence.new_zeros(frames).int()
    spot = {
        "lingering": torch.tensor([[[0.5], [1e-3], [1e-3], [0.081]]]),
        "is_inner": torch.ones(81),
    }
    groups = range(len(EDGES))
    paths = timed(
        benchmark, lambda: forward_backward(evidence, EDGES, *steps, **spot, groups=groups)
    )
    assert paths.moves.isfinite().all()
