"""The kernels with a `PixelOffset`, against their reference and against the Poisson itself."""

from dataclasses import replace

import pytest
import torch
from scenes import assert_results_match, make_guided_scene, make_scene
from torch.distributions import Poisson

from spotfuse.kernels import PixelOffset, image_log_prob
from spotfuse.kernels.likelihood.reference import spot_images
from spotfuse.model import SpotImage

LIGHT = {
    "maps": {"background": 6.0, "height": 100.0, "gain": 2.0},
    "under-a-photon": {"background": 0.2, "height": 20.0, "gain": 1.0},
    "bright": {"background": 12_000.0, "height": 1e6, "gain": 2.0},
}


def noisy(scene, shape):
    """With the camera's maps of this shape. Some pixels fall below their offset, and one is NaN."""
    torch.manual_seed(0)
    maps = 100 + torch.randn(shape), 4 * torch.randn(shape).exp(), 1 + torch.rand(shape) / 10
    light = scene.images.float() - 90
    images = maps[0] + maps[2] * light + maps[1].sqrt() * torch.randn(light.shape)
    images[0, 1, 2] = torch.nan
    return replace(scene, images=images, offset=PixelOffset(*maps))


def on(device, scene):
    return replace(scene, offset=PixelOffset(*(each.to(device) for each in scene.offset[:3])))


@pytest.mark.parametrize("make", [make_scene, make_guided_scene], ids=["log_prob", "elbo"])
@pytest.mark.parametrize(
    ("light", "shape"), zip(LIGHT, [(19, 9, 9), (19, 1, 1), (9, 9)], strict=True)
)
def test_the_kernel_agrees_with_the_reference(device, make, light, shape):
    scene = noisy(make(19, 9, **LIGHT[light]), shape)
    assert_results_match(on(device, scene).score(device), scene.reference())


def test_without_read_noise_it_is_the_poisson():
    torch.manual_seed(0)
    spot = [torch.full((5, 1), value) for value in (30.0, 1.3, 4.2, 3.7)]
    mean = 0.3 + spot_images(*spot, 9)[:, 0]
    photons = torch.poisson(mean)
    found = image_log_prob(photons + 7, 0.3, *spot, 1.0, PixelOffset(7))
    expected = [Poisson(rate).log_prob(photons).sum((1, 2)) for rate in (0.3 + 0 * mean, mean)]
    torch.testing.assert_close(found, torch.stack(expected, 1), atol=2e-3, rtol=0)


def test_a_spot_image_draws_each_pixels_noise_and_its_score_is_unbiased():
    torch.manual_seed(0)
    camera = PixelOffset(100 + torch.randn(7, 7), 1 + 30 * torch.rand(7, 7), 0.8 + torch.rand(7, 7))
    height = torch.tensor([80.0], requires_grad=True)
    others = [torch.tensor([value]) for value in (1.2, 3.0, 3.0)]
    image = SpotImage(
        torch.tensor(5.0), height, *others, torch.tensor(2.0), camera, torch.ones(1), 7
    )
    draws, mean = image.sample((20_000,)), image.mean.detach()
    torch.testing.assert_close(draws.mean(0), mean, atol=0.3, rtol=0)
    variance = 2 * camera.relative_gain * (mean - camera.mean) + camera.variance
    torch.testing.assert_close(draws.var(0), variance, atol=0, rtol=0.05)
    (slope,) = torch.autograd.grad(image.log_prob(draws).mean(), height)
    assert abs(slope) < 1.5e-3  # one image's has an sd of 0.04


def test_maps_must_broadcast_and_have_no_gradient():
    scene = make_scene(3, 5)
    with pytest.raises(ValueError, match=r"offset\.mean"):
        replace(scene, offset=PixelOffset(torch.ones(4, 5, 5))).score()
    with pytest.raises(ValueError, match="no gradient for variance"):
        replace(scene, offset=PixelOffset(0, torch.ones(5, 5, requires_grad=True))).score()
