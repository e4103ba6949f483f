"""At the parameters that Tapqir fitted, both programs give Tapqir's results."""

import numpy as np
import pytest
import torch
from fitted import tapqir_factors
from programs import PROGRAMS, estimator, inputs_of, set_parameters

from harness.tapqir_fit import tapqir_arrays, tapqir_data, tapqir_guide
from spotfuse.kernels import theta_probs
from spotfuse.model.cosmos.own_programs import Traced
from spotfuse.model.cosmos.program import background_sd_floor
from spotfuse.model.optimiser import global_guide, global_parameter


@pytest.fixture
def fitted(device):
    inputs, arrays = inputs_of(tapqir_data(), device), tapqir_arrays()
    parameters = {"q_images": tapqir_guide()}
    for name, factor in tapqir_factors().items():
        mean, concentration = torch.tensor(factor.mean), torch.tensor(factor.concentration)
        parameters[f"q_{name}"] = global_parameter(name, mean, concentration, inputs)
    mean, sd, gain = (
        torch.tensor(arrays[f"guide/{name}_loc"])
        for name in ("background_mean", "background_std", "gain")
    )
    excess = sd - background_sd_floor(mean, gain, inputs.side)
    parameters["q_aois"] = torch.stack([mean, excess], -1).log()
    return inputs, set_parameters({name: value.to(device) for name, value in parameters.items()})


@torch.no_grad()
def test_the_elbo(fitted, program):
    elbo = -estimator(program, 200).loss(*PROGRAMS[program], fitted[0])  # +- 0.0014 an image
    assert elbo / 1200 == pytest.approx(tapqir_arrays()["elbo"] / 1200, abs=0.01)


def assert_tapqirs_p_specific(probs):
    p_specific, expected = probs[:, :, 0, 1:].sum(-1).cpu().numpy(), tapqir_arrays()["p_specific"]
    assert not p_specific[3:].any()
    np.testing.assert_array_equal(p_specific > 0.5, expected > 0.5)
    assert abs(p_specific - expected).max() < 0.05 and abs(p_specific - expected).mean() < 5e-4


@torch.no_grad()
def test_p_specific_site_by_site(fitted):
    inputs, parameters = fitted
    draws = [Traced(PROGRAMS["sites"], inputs).theta(parameters["q_images"])[0] for _ in range(100)]
    assert_tapqirs_p_specific(torch.stack(draws).mean(0))


def test_p_specific_fused(fitted, device):
    inputs, parameters = fitted
    draws = {
        name: global_guide(name, parameters[f"q_{name}"], inputs).sample((500,))
        for name in ("proximity", "pi", "lamda")
    }
    key, on_target = torch.tensor([0, 0]).to(device), inputs.on_target[:, None, None]
    probs = theta_probs(parameters["q_images"], 14, **draws, key=key, on_target=on_target)
    assert_tapqirs_p_specific(probs)
