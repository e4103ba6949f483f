"""The model's distributions against SciPy."""

import numpy as np
import pytest
import torch
from scenes import assert_values_match, make_scene, real_offset
from scipy import stats

from spotfuse.kernels import Offset
from spotfuse.kernels.elbo.reference import presence_rate
from spotfuse.model import AffineBeta, Gamma, SpotImage


def number(value):
    return torch.tensor(value, dtype=torch.float64)


def gamma_pair(mean, shape):
    return Gamma(number(mean), number(shape)), stats.gamma(shape, scale=mean / shape)


def beta_pair(mean, size, low, high):
    first, second = (size * distance / (high - low) for distance in (mean - low, high - mean))
    return AffineBeta(number(mean), number(size), low, high), stats.beta(
        first, second, low, high - low
    )


PAIRS = [gamma_pair(3.0, 0.4), gamma_pair(150.0, 30.0), gamma_pair(150.0, 1e8)]
PAIRS += [
    beta_pair(0.0, 2.0, -7.5, 7.5),
    beta_pair(0.9, 5.0, 0.75, 2.25),
    beta_pair(3.0, 1e6, -7.5, 7.5),
]


@pytest.mark.parametrize(("ours", "scipys"), PAIRS)
def test_density_mean_and_draws(ours, scipys):
    values = scipys.ppf(np.linspace(0.001, 0.999, 9))
    np.testing.assert_allclose(ours.log_prob(number(values)), scipys.logpdf(values), atol=1e-5)
    assert ours.mean.item() == pytest.approx(scipys.mean())
    draws = ours.expand((4, 5)).rsample((1000,))
    assert draws.shape == (1000, 4, 5) and ours.support.check(draws).all()
    assert stats.kstest(draws.flatten(), scipys.cdf).pvalue > 1e-3
    assert ours.expand((4, 5)).log_prob(ours.mean).shape == (4, 5)


@pytest.mark.parametrize("family", [Gamma, lambda mean, size: AffineBeta(mean, size, 0.0, 4.0)])
def test_draws_carry_the_gradient_of_the_mean(family):
    mean, concentration = number(1.5).requires_grad_(), number(6.0).requires_grad_()
    family(mean, concentration).rsample((100_000,)).mean().backward()
    assert mean.grad.item() == pytest.approx(1, abs=0.01) and abs(concentration.grad) < 1e-3


@pytest.mark.parametrize("slots", [1, 2, 3, 4])
def test_presence_rate_is_the_mean_of_a_capped_poisson(slots):
    lamda, counts = np.array([1e-8, 0.15, 1.0, 9.0]), np.arange(80)[:, None]
    expected = (np.minimum(counts, slots) * stats.poisson.pmf(counts, lamda)).sum(0) / slots
    np.testing.assert_allclose(presence_rate(number(lamda), slots), expected, rtol=1e-6)


def spot_image(scene, present, device="cpu"):
    return SpotImage(**scene.leaves(device), offset=scene.offset, present=present, side=14)


def test_spot_image_scores_the_pattern_that_is_present(device):
    scene = make_scene(8, offset=real_offset())
    patterns, images, rows = scene.reference()[0], scene.images.to(device), torch.arange(8)
    present = torch.stack([rows % 2, rows // 2 % 2], -1).to(device)
    distribution = spot_image(scene, present, device)
    assert distribution.shape() == (8, 14, 14)
    assert_values_match(distribution.log_prob(images), patterns[rows, rows % 4])
    assert distribution.expand((3, 8)).log_prob(images).shape == (3, 8)

    both = torch.tensor([0.0, 1.0], device=device)
    enumerated = spot_image(scene, [both[:, None], both[:, None, None]], device).log_prob(images)
    assert_values_match(enumerated, patterns.T.reshape(2, 2, 8))


def test_spot_image_draws_from_the_likelihood(device):
    offset = Offset([80, 90, 130], [1, 2, 1])
    spots = torch.tensor([[900.0, 5000], [1.2, 1.5], [3, 1], [1, 2]], device=device)
    background, gain = torch.tensor([30.0, 7.0], device=device)
    distribution = SpotImage(background, *spots, gain, offset, spots.new_tensor([1, 0]), 5)
    draws = distribution.sample((4000,)).cpu().numpy()
    assert draws.shape == (4000, 5, 5)
    for row, column in ((1, 3), (3, 1)):
        signal = 30 + 900 * stats.norm.pdf(column, 3, 1.2) * stats.norm.pdf(row, 1, 1.2)
        assert distribution.mean[row, column].item() == pytest.approx(signal + 97.5)
        levels = stats.gamma.cdf(draws[:, row, column, None] - offset.values, signal / 7, scale=7)
        assert stats.kstest(levels @ offset.weights, "uniform").pvalue > 1e-4


def test_spot_image_needs_a_flag_for_each_spot():
    with pytest.raises(ValueError, match="2 spots, but 3 presence flags"):
        spot_image(make_scene(1), torch.ones(3))
