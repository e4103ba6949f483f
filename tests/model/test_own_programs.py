"""A user's program decides the fit, wherever it differs from cosmos."""

from functools import cache

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from jobs import always_due
from pyro import poutine
from pyro.infer import TraceEnum_ELBO

from spotfuse import Fitter, InputError, fit, kinetics, model, prepare, simulate
from spotfuse.model import with_priors
from spotfuse.model.cosmos.own_programs import Traced


def theta_prior(bound):
    return dist.Categorical(torch.stack([1 - bound, bound / 2, bound / 2], -1))


@cache
def kinetic_data():
    return simulate(8, 1, 150, side=9, height=1100, kon=0.03, koff=0.15, seed=1)


def test_a_height_prior_that_matters_finds_dim_spots():
    data = simulate(4, 1, 120, side=10, height=600, pi=0.3, seed=2)
    own = fit(data, "cpu", program=with_priors(height=dist.LogNormal(6.4, 0.2)), passes=70)
    paper = fit(data, "cpu", program="fused")
    assert own.summary()["mean"]["mcc"] > paper.summary()["mean"]["mcc"] + 0.1
    heights = own.posterior["height"].where(own.posterior["p_theta"] > 0.9)
    assert float(heights.median()) == pytest.approx(600, rel=0.1)


def test_proposals_cannot_bring_back_a_spot_that_the_program_rules_out():
    """cosmos would put a spot of 3,000 in every bound image, and does so in its proposals."""
    data = simulate(2, 0, 60, side=9, pi=0.5, lamda=0, seed=3)
    program = with_priors(m=dist.Bernoulli(logits=torch.tensor(-500.0)))
    fitter = Fitter(data, "cpu", program=program, passes=70)
    for _ in range(31):  # the last of these follows a round of proposals
        fitter.step()
    posterior = fitter.result().posterior
    assert posterior.attrs["rival_passes"] > 0
    assert posterior["p_present"].max() < 0.01


def test_each_images_elbo_adds_up_to_pyros():
    inputs = prepare(simulate(2, 1, 5, side=7, pi=0.5))
    pair = with_priors(width=dist.Normal(1.4, 0.1))
    torch.manual_seed(0)
    traced = Traced(pair, inputs)
    torch.manual_seed(0)
    whole = -TraceEnum_ELBO(max_plate_nesting=3).loss(*pair, inputs)
    above = ("gain", "proximity", "pi", "lamda", "background_mean", "background_sd")
    sums = traced.log_probs()
    rest = sum(sums[f"model {name}"] - sums[f"guide {name}"] for name in above)
    assert traced.image_elbos().sum().item() + rest == pytest.approx(whole, rel=1e-9)


@pytest.mark.parametrize("varying", [False, True], ids=["constant", "by frame"])
def test_a_changed_theta_prior_is_not_counted_as_evidence(varying):
    data = kinetic_data()
    bound = torch.linspace(0.02, 0.6, 150)[:, None] if varying else torch.tensor(0.03)
    own = fit(data, "cpu", program=with_priors(theta=theta_prior(bound)), passes=60)
    posterior, usual = own.posterior, fit(data, "cpu", program="fused", passes=60)
    prior = posterior["prior_log_odds"].isel(aoi=0, missing_dims="ignore")
    np.testing.assert_allclose(prior.values.ravel(), bound.logit().ravel(), atol=1e-4)
    assert (posterior["p_specific"][-1] == 0).all()  # the control
    assert posterior["pi"].item() == pytest.approx(data.labels[:8].mean(), rel=0.1)
    np.testing.assert_allclose(kinetics.rates(own)["mean"], kinetics.rates(usual)["mean"], rtol=0.1)


def test_a_prior_above_the_images_keeps_the_fused_kernel_and_reaches_p_specific():
    program = with_priors(pi=dist.Beta(torch.tensor(1e3), torch.tensor(1e6)))
    assert program[1] is model.fused_guide
    posterior = fit(kinetic_data(), "cpu", program=program, passes=120).posterior
    assert posterior["pi"].item() < 0.002
    assert posterior["prior_log_odds"].item() == pytest.approx(np.log(posterior["pi"]), abs=0.1)


def test_a_program_with_no_theta_is_refused():
    class Renamed(poutine.messenger.Messenger):
        def _pyro_sample(self, msg):
            msg["name"] = msg["name"].replace("theta", "which")

    with pytest.raises(InputError, match="site named 'theta'"):
        Fitter(kinetic_data(), "cpu", program=(Renamed()(model.model), model.guide))
    with pytest.raises(InputError, match="no site 'hieght'"):
        Fitter(kinetic_data(), "cpu", program=with_priors(hieght=dist.HalfNormal(1.0)))


def test_an_edited_program_does_not_resume_the_old_fit(tmp_path):
    def start(scale, **options):
        program = with_priors(height=dist.HalfNormal(scale))
        data = simulate(2, 0, 20, side=7)
        return Fitter(data, "cpu", program=program, passes=20, checkpoint=tmp_path, **options)

    with always_due():
        fitter = start(5000.0)
        for _ in range(10):
            fitter.step()
    assert start(5000.0).passes == 10
    with pytest.raises(InputError, match="another model"):
        start(5100.0)
    assert start(5100.0, overwrite=True).passes == 0
