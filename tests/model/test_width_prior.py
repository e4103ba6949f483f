import numpy as np
import pytest
import torch
from scenes import make_guided_scene

from spotfuse import fit, simulate


@pytest.mark.parametrize("size", [2.5, 30.0, 500.0])
def test_the_kernel_matches_the_reference(device, size):
    scene, results = make_guided_scene(20, 7), []
    for where, dtype in ((device, torch.float32), ("cpu", torch.float64)):
        leaves = scene.leaves(where, dtype)
        prior = torch.tensor([1.2, size], dtype=torch.float64, device=where, requires_grad=True)
        elbo = scene.function(where, width_prior=tuple(prior))(**leaves)
        results.append([elbo, *torch.autograd.grad(elbo.sum(), [prior, leaves["guide"]])])
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("program", ["fused", "sites"])
def test_each_channels_widths_are_learned(program):
    widths = np.random.default_rng(0).normal([1.1, 1.7], [0.12, 0.12], (3, 100, 2))
    data = simulate(3, 0, 100, 2, side=11, width=widths, height=8000, pi=0.7)
    passes = 90 if program == "sites" else None
    posterior = fit(data, "cpu", program=program, width_prior="learned", passes=passes).posterior
    mean, size = posterior["width_prior_mean"], posterior["width_prior_size"]
    np.testing.assert_allclose(mean, [1.1, 1.7], atol=0.04)
    np.testing.assert_allclose(((mean - 0.75) * (2.25 - mean) / (size + 1)) ** 0.5, 0.12, rtol=0.25)
