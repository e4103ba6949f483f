"""Proposals on their own: each kind of wrong explanation is mended, and a right one is kept."""

from dataclasses import replace

import pytest
import torch

from spotfuse import Dataset, Offset, fit, prepare, simulate
from spotfuse.kernels import ImageGuide
from spotfuse.kernels.guide import split_guide
from spotfuse.kernels.likelihood.reference import spot_images
from spotfuse.model import Camera
from spotfuse.model.cosmos.spot_search import Spot, guide_of
from spotfuse.model.cosmos.trials import try_proposals

IMAGES, CAMERA, NONE = 60, Camera(Offset(90), 7.0), (0, 1.4, -5, -5)
ABOVE = {"gain": 7, "proximity": 0.2, "pi": 0.2, "lamda": 0.3, "background_mean": 150}
# (height, width, x, y) of the spots that are there, and of those that the guide starts with
CASES = {
    "missed at the target": ([(2000, 1.4, 0, 0)], [NONE, NONE]),
    "missed elsewhere": ([(3000, 1.4, 0, 0), (2500, 1.4, 4, -3)], [(3000, 1.4, 0, 0), NONE]),
    "two fitted as one": ([(3000, 1.4, 0, 0), (3000, 1.4, 3, 0)], [(6200, 1.8, 1.5, 0), NONE]),
    "one fitted as two": ([(6000, 1.4, 3, 3)], [(3000, 1.4, 2.8, 3), (3000, 1.4, 3.2, 3)]),
    "already right": ([(3000, 1.4, 0, 0)], [(3000, 1.4, 0, 0), NONE]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_right_spots_come_out(name):
    true, start = (torch.tensor(spots, dtype=torch.float32).T for spots in CASES[name])
    light = 150 + spot_images(true[0], true[1], true[2] + 6.5, true[3] + 6.5, 14).sum(0)
    images = CAMERA.sample(light.expand(1, IMAGES, 1, 14, 14), torch.Generator().manual_seed(0))
    inputs = prepare(Dataset(images, torch.full((1, IMAGES, 1, 2), 6.5), [True], 90))
    inputs = replace(inputs, key=torch.tensor([0, 0]), index=torch.arange(IMAGES).view(1, -1, 1))
    background, spots = torch.full((IMAGES,), 150.0), Spot(*start[:, None].expand(-1, IMAGES, -1))
    guide = guide_of(background, background / 100, spots, CAMERA, inputs)[None, :, None]
    split_guide(guide)[1].presence.mul_(2)  # as sure as after some passes
    above = {name: inputs.number(value) for name, value in (ABOVE | {"background_sd": 1}).items()}
    try_proposals(inputs, guide, above, done=10)

    q = ImageGuide.unpack(guide[0, :, 0], 14, inputs.priors.width_limits)
    present = q.presence_logit > 0
    distance = torch.hypot(q.x_mean[..., None] - true[2], q.y_mean[..., None] - true[3])
    found = ((distance < 0.7) & present[..., None]).any(1).all(1)
    assert (found & (present.sum(1) == true.shape[1])).float().mean() > 0.9


@pytest.mark.parametrize("spots", [1, 3, 4])
def test_a_fit_with_another_number_of_spots(spots):
    data = simulate(5, 2, 150, spots=spots, lamda=0.6, pi=0.3, seed=spots)
    result = fit(data, "cpu", spots=spots, program="fused")
    assert result.converged and result.posterior.sizes["spot"] == spots
    assert result.summary()["mean"]["mcc"] > 0.93
    assert result.posterior["gain"].item() == pytest.approx(7, rel=0.02)
    assert result.posterior["lamda"].item() == pytest.approx(0.6, rel=0.2)
