"""The program that `fit` steps, against the one with Pyro sites, and its partial visits."""

from dataclasses import replace

import pytest
import torch

import spotfuse
from spotfuse.model.cosmos import visits
from spotfuse.model.optimiser import LONGEST_STEP


def fitter_after(passes, device, **options):
    data = spotfuse.simulate(3, 2, 70, channels=2, side=9, seed=1).excluding([1])
    fitter = spotfuse.Fitter(data, device, model="cosmos", **options)
    for _ in range(passes):
        fitter.step()
    return fitter.model, fitter.workload.chunks[0]


def slopes_of(model, chunk, visit):
    given = {"q_globals": model.globals.values, "q_aois": chunk.state["q_aois"]}
    given["q_images"] = visit.guide
    return model.compact.gradients(chunk, given, [], visit, model.chunks.aois)


@pytest.mark.parametrize("priors", ["paper", "learned"])
def test_the_kernel_gives_the_sites_elbo_and_gradients(device, priors):
    model, chunk = fitter_after(1, device, height_prior=priors, width_prior=priors)
    elbo, found = slopes_of(model, chunk, visits.Visit(chunk))
    given = model.globals.named | {name: chunk.state[name] for name in ("q_aois", "q_images")}
    expected_elbo, expected = model.objective.gradients(chunk, given, [])
    assert elbo.item() == pytest.approx(expected_elbo.item(), abs=0.05)
    found |= model.globals.split(found.pop("q_globals"))
    for name, wanted in expected.items():
        assert (found[name] - wanted).norm() < 2e-3 * wanted.norm() + 1e-3, name


def test_a_chunk_has_its_share_of_the_globals_sites():
    model, chunk = fitter_after(1, "cpu")
    chunk.inputs = replace(chunk.inputs, usable=torch.zeros_like(chunk.inputs.usable))
    alone = slopes_of(model, chunk, visits.Visit(chunk))[0].item()
    model.chunks.aois *= 4
    assert 4 * slopes_of(model, chunk, visits.Visit(chunk))[0].item() == pytest.approx(
        alone, rel=1e-5
    )


def test_a_cycle_of_partial_visits_pulls_as_whole_ones_do(device):
    model, chunk = fitter_after(12, device)
    assert {*chunk.state["skips"].unique().tolist()} == {0, visits.STRAY - 1, visits.EMPTY - 1}
    elbo, whole = slopes_of(model, chunk, visits.Visit(chunk))
    parts, seen = [], 0
    for turn in range(visits.EMPTY):
        visit = visits.PartialVisit(chunk, model.turn.fill_(turn), model.sizes[0] + 5)
        parts.append(slopes_of(model, chunk, visit))
        assert parts[-1][0].item() == pytest.approx(elbo.item(), abs=0.01)
        seen += visit.finish()
    assert seen == (chunk.inputs.usable * visits.EMPTY / (chunk.state["skips"] + 1)).sum()
    assert seen < 0.4 * visits.EMPTY * chunk.inputs.usable.numel()
    for name in ("q_globals", "q_aois"):
        mean = torch.stack([slopes[name] for _, slopes in parts]).mean(0)
        assert (mean - whole[name]).norm() < 1e-3 * whole[name].norm()


def test_the_globals_step_by_their_formula(device):
    shared = fitter_after(0, device)[0].globals
    before, (is_beta, least) = shared.values.clone(), shared.kinds.double()
    p, size = before[:, 0].sigmoid() * is_beta, before[:, 1].exp() + least
    information, lean = size * (p * (1 - p) + 1 - is_beta), is_beta - 2 * p
    by_location, by_size = 0.05 * information, torch.linspace(-0.1, 0.1, len(p), device=device)
    by_location[0] *= 1000
    shared.pace[0] = 0.3
    shared.step(torch.stack([by_location, by_size], 1))
    location = 1.25 * (by_location - lean * by_size) / (information + 1)
    expected = torch.stack([location, 0.7 * by_size * size / (size - least) - lean * location], 1)
    expected = (0.3 * expected).clamp(-LONGEST_STEP, LONGEST_STEP)
    torch.testing.assert_close(shared.values - before, expected, rtol=1e-4, atol=1e-6)
