"""Quick forms of what `python -m bench.dim_spots` measures."""

import numpy as np
import pytest

import spotfuse
from harness.movies import NO_LOSS, PRIORS, two_populations
from harness.scores import is_finite, scores


def learned_fit(device="cpu", **settings):
    return spotfuse.fit(
        spotfuse.simulate(**settings), device, height_prior="learned", model="cosmos"
    )


def mcc_of_both(**settings):
    data = spotfuse.simulate(pi=0.167, **settings)
    return [
        scores(spotfuse.fit(data, "cpu", height_prior=prior, model="cosmos"))["mcc"]
        for prior in PRIORS
    ]


def test_finds_spots_that_the_papers_prior_rejects():
    paper, learned = mcc_of_both(height=600, aois=10, controls=2, seed=1)
    assert paper < 0.6 and learned >= 0.8


@pytest.mark.slow
def test_loses_nothing_with_two_populations_of_brightness():
    """On average, since in one movie a single call moves the MCC by about the tolerance."""
    settings = two_populations(1000, 6000) | {"frames": 300}
    paper, learned = np.mean([mcc_of_both(**settings, seed=seed) for seed in range(8)], 0)
    assert learned >= paper - NO_LOSS


def test_learns_each_channels_mean_and_shape(device):
    settings = {"frames": 200, "channels": 2, "height": [2500, 8000], "height_cv": 0.3, "seed": 3}
    fit = learned_fit(device, **settings)
    assert fit.converged and is_finite(fit)
    # About 450 spots a channel: standard errors of 1.5% and 8%.
    np.testing.assert_allclose(fit.posterior["height_prior_mean"], [2500, 8000], rtol=0.06)
    np.testing.assert_allclose(fit.posterior["height_prior_shape"], 0.3**-2, rtol=0.3)


def test_the_shape_stays_bounded_when_all_heights_are_equal():
    fit = learned_fit(frames=100, seed=4)
    assert fit.converged
    assert fit.posterior["height_prior_mean"].item() == pytest.approx(3000, rel=0.03)
    assert 40 < fit.posterior["height_prior_shape"].item() <= 50
    assert scores(fit)["mcc"] > 0.95


@pytest.mark.parametrize("lamda", [0, 0.15])
def test_does_not_turn_noise_into_spots(lamda):
    data = spotfuse.simulate(frames=200, pi=0, lamda=lamda, seed=5)
    fit = spotfuse.fit(data, "cpu", height_prior="learned", model="cosmos")
    assert fit.converged and is_finite(fit)
    assert scores(fit)["false_positives"] <= 1
    empty = data.truth["m"].values.sum(-1) == 0
    # A spot beyond the outermost pixels is nearly invisible, so its presence is open to doubt.
    inside = (abs(fit.posterior["x"]) < 6.5) & (abs(fit.posterior["y"]) < 6.5)
    assert not ((fit.posterior["p_present"] > 0.5) & inside).values[empty].any()
    assert fit.posterior["lamda"].item() == pytest.approx(lamda, abs=0.03)
