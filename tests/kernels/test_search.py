"""The matched filters, against their reference and against spots that are known."""

import pytest
import torch

from spotfuse.kernels.likelihood.reference import spot_images
from spotfuse.kernels.search.operator import match_spots

COUNT = 35


def scene(side, seed=0):
    """Noisy images of three spots each, and those spots (n, 3, 4)."""
    generator = torch.Generator().manual_seed(seed)
    low, high = torch.tensor([[2000, 1.3, 1, 1], [6000, 1.5, side - 2, side - 2]])
    spots = low + (high - low) * torch.rand(COUNT, 3, 4, generator=generator)
    light = 300 + spot_images(*spots.unbind(-1), side).sum(1)
    return (light + 10 * torch.randn(light.shape, generator=generator)).round(), spots


@pytest.mark.parametrize(("side", "known"), [(14, 0), (14, 2), (5, 1), (21, 1)], ids=str)
def test_the_search_agrees_with_its_reference(device, side, known):
    images, spots = scene(side)
    images[::3, 2, 1] = 0  # skipped
    given = images.to(torch.uint16), spots[:, 2, 2:], spots[:, :known]
    found = match_spots(*(each.to(device) for each in given), 1.4, 90.0)
    expected = match_spots(*given, 1.4, 90.0, "reference")
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0.05, check_device=False)


def test_the_spot_that_is_left_is_found():
    images, spots = scene(14, seed=1)
    found = match_spots(images, spots[:, 2, 2:], spots[:, :2], 1.4)
    for match in (found.anywhere, found.at_target):
        assert (torch.stack([match.x, match.y], 1) - spots[:, 2, 2:]).abs().max() < 0.3
        assert (match.height / spots[:, 2, 0] - 1).abs().max() < 0.15
