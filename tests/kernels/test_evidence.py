"""`image_evidence`, against its reference and against the Gamma likelihood summed on a grid."""

from functools import partial

import pytest
import torch
from record_checks import (
    BACKGROUND,
    GAIN,
    OFFSET,
    WIDTH,
    check_evidence,
    evidence_problem,
    light_of,
)
from torch.distributions import Gamma, Normal

from spotfuse.kernels import image_evidence
from spotfuse.kernels.evidence import operator
from spotfuse.kernels.evidence.layout import FULL, NONE

CASES = {
    "bright": {},
    "dim": {"height": 400.0},
    "very-bright": {"height": 100_000.0},
    "dead-pixel": {"dead_pixel": True},
    "dead-among-noisy-pixels": {"dead_pixel": True, "read_variance": (9, 14, 14)},
    "noisy-images": {"read_variance": (9, 1, 1)},
    "no-fitted-spots": {"fitted": False, "count": 33},
}


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_agrees_with_the_reference(device, case):
    check_evidence(device, "auto", **CASES[case])


def test_a_dim_spots_evidence_is_the_gamma_likelihoods_integral():
    images, target, given = evidence_problem(40, height=400.0, spots=1, fitted=False)
    found = image_evidence(images, target, **given | {"background_sd": 1e-3})
    ratios = (found.likelihood[:, FULL, 0] / found.likelihood[:, NONE, 0]).log()

    steps = torch.linspace(-0.6, 0.6, 7)
    h, dx, dy = torch.cartesian_prod(torch.linspace(150, 800, 27), steps, steps).T
    prior = Gamma(20.0, 20 / 400).log_prob(h) + Normal(0, 0.2).log_prob(torch.stack([dx, dy])).sum(
        0
    )
    exact = []
    for image, (x, y) in zip(images.double() - OFFSET, target, strict=True):
        light = light_of(torch.stack([h, 0 * h + WIDTH, x + dx, y + dy], -1)[:, None], 14).double()
        lit, dark = (Gamma((BACKGROUND + each) / GAIN, 1 / GAIN) for each in (light, 0 * light[0]))
        gain = (lit.log_prob(image) - dark.log_prob(image)).sum((1, 2))
        exact.append((gain + prior.log_softmax(0)).logsumexp(0))
    exact = torch.stack(exact)
    assert exact.min() < -3 and exact.max() > 3
    assert (ratios - exact).square().mean().sqrt() < 0.15 * exact.std()


def test_the_cameras_units_do_not_matter():
    images, target, given = evidence_problem(fitted=False)
    scaled = {name: given[name] / 65535 for name in ("gain", "background_mean", "background_sd")}
    scaled |= {n: (given[n][0] / 65535, given[n][1]) for n in given if n.endswith("prior")}
    scaled["offset"] = type(given["offset"])(OFFSET / 65535)
    first = image_evidence(images, target, **given)
    second = image_evidence(images.float() / 65535, target, **given | scaled)
    torch.testing.assert_close(second.likelihood, first.likelihood, rtol=0.02, atol=1e-10)


def test_a_masked_image_favours_nothing_and_batch_axes_broadcast():
    images, target, given = evidence_problem()
    whole = image_evidence(images, target, **given)
    mask = torch.tensor([[True], [False]])
    both = image_evidence(images, target, **given, mask=mask)
    assert torch.equal(both.likelihood[0], whole.likelihood)
    assert (both.likelihood[1] == 1).all() and (both.log_scale[1] == 0).all()


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_no_images(backend):
    images, target, given = evidence_problem(fitted=False)
    found = image_evidence(images[:0], target[:0], **given, backend=backend)
    assert found.likelihood.shape == (0, 4, 82)


@pytest.mark.parametrize("wrong", [{"target": torch.ones(9, 3)}, {"spots": torch.ones(9, 2, 3)}])
def test_a_wrong_shape_is_named(wrong):
    images, target, given = evidence_problem()
    with pytest.raises(ValueError, match=next(iter(wrong))):
        image_evidence(images, **{"target": target} | given | wrong)


def test_it_is_a_registered_operator_that_compiles_as_one_graph(monkeypatch):
    images, target, given = evidence_problem()
    function = partial(image_evidence, images.float(), **given)
    traced = torch.compile(lambda t: function(t).likelihood, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(target), function(target).likelihood)
    calls, registered = [], operator.operator
    monkeypatch.setattr(operator, "operator", lambda *a: calls.append(a) or registered(*a))
    function(target)
    torch.library.opcheck(registered, calls[0])
