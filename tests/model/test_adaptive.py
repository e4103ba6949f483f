"""The adaptive model, with no settings, on movies drawn from physics."""

import json

import numpy as np
import pytest
import torch

import spotfuse
from spotfuse import kinetics
from spotfuse.model.adaptive.exposure import Frame, transition
from spotfuse.results.diagnostics import compare
from spotfuse.results.summary import classification

SMALL = {"size": 112, "targets": 22, "controls": 8}


def fitted(scene, **changes):
    film = spotfuse.film(scene, 3, **SMALL | changes)
    return film, spotfuse.fit(spotfuse.extract(**film.extraction))


@pytest.mark.parametrize(("scene", "mcc"), [("faint", 0.9), ("sticky", 0.88), ("brief", 0.8)])
def test_states_and_rates(scene, mcc):
    film, fit = fitted(scene)
    states = kinetics.state_probabilities(fit).values[film.on_target] > 0.5
    assert fit.converged and classification(states, film.bound >= 0.5)["mcc"] > mcc
    np.testing.assert_allclose(
        kinetics.rates(fit, unit="second")["mean"], [*film.kon, *film.koff], rtol=0.15
    )


def test_each_targets_true_place_and_the_spots_width_are_learned():
    film, fit = fitted("bright", mapping_error=0.6, width=1.7, photons=800)
    shifts = np.hstack([fit.posterior[name].values for name in ("shift_x", "shift_y")])
    errors = (shifts - (film.places - film.listed))[film.on_target]
    assert np.median(abs(errors)) < 0.08
    assert fit.posterior["width_prior_mean"].item() == pytest.approx(1.72, rel=0.05)


def test_a_target_that_binds_a_few_times_off_its_listed_place_is_found():
    rare = {"kon": (0.01,), "koff": (0.1,), "nonspecific_dwell": 10, "mapping_error": 0.6}
    film, fit = fitted("bright", photons=2000, **rare)
    bound, found = film.bound[..., 0] >= 0.5, fit.posterior["p_specific"].values[film.on_target]
    often = (np.diff(bound) & bound[:, 1:]).sum(1) >= 3
    assert often.sum() > 10
    assert ((found[..., 0] > 0.5) & bound)[often].any(1).all()
    assert (found[..., 0][bound] < 0.001).mean() < 0.03


def test_bright_spots_on_a_dark_ground_do_not_raise_the_gain():
    film, fit = fitted("bright", photons=4000, background=15, width=1.5, frames=150)
    doubled = 2 * film.scene.gain  # by an EMCCD's excess noise
    assert fit.posterior["gain"].item() == pytest.approx(doubled, rel=0.04)


def test_a_tilted_background_is_part_of_the_fitted_image():
    data = spotfuse.simulate(aois=2, controls=1, frames=60, background=1000)
    tilted = data.images.float() + 12 * (torch.arange(14) - 6.5)
    data = spotfuse.Dataset(tilted, data.xy, data.on_target, 90)
    posterior = spotfuse.fit(data).posterior
    np.testing.assert_allclose(posterior["slope_x"], 12, rtol=0.1)
    squares = compare(posterior, data, 1, np.arange(60), 0).residual ** 2
    np.testing.assert_allclose(squares.mean((1, 2)), posterior["chi2"][1, :, 0], rtol=0.01)


def test_a_dense_field_takes_more_spots():
    film = spotfuse.film("neighbours", size=64, targets=25, controls=2, frames=20)
    assert spotfuse.Fitter(spotfuse.extract(**film.extraction)).workload.inputs.spots > 2


def test_nonspecific_spots_alone_are_not_binding():
    fit = spotfuse.fit(spotfuse.simulate(aois=12, controls=6, frames=500, pi=0, lamda=0.3))
    assert fit.posterior["p_binding"] < 0.5 and not (fit.posterior["p_specific"] > 0.5).any()
    assert fit.posterior["lamda"].item() == pytest.approx(0.3, rel=0.2)
    assert kinetics.rates(fit)["lower"]["kon"] == 0


def test_the_cameras_units_do_not_matter():
    data = spotfuse.simulate(aois=4, controls=2, frames=150, height=800, kon=0.02, koff=0.1)
    found = []
    for factor in (1, 1 / 65535, 60):
        scaled = spotfuse.Dataset(
            data.images.float() * factor, data.xy, data.on_target, 90 * factor
        )
        found.append(spotfuse.fit(scaled).posterior["p_specific"])
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=0.02)


def test_a_users_priors_are_kept():
    data = spotfuse.simulate(aois=3, controls=1, frames=60)
    posterior = spotfuse.fit(data, priors={"width_max": 1.2, "height_std": 5000}).posterior
    used = json.loads(posterior.attrs["priors_used"])
    assert (used["width_max"], used["height_std"]) == (1.2, 5000)
    assert posterior["width"].max() <= 1.2 and "height_prior_mean" not in posterior


@pytest.mark.parametrize("sizes", [(1, 0, 1), (1, 0, 50), (5, 5, 1), (0, 4, 40)], ids=str)
def test_the_smallest_data(sizes):
    data = spotfuse.simulate(**dict(zip(("aois", "controls", "frames"), sizes, strict=True)))
    np.testing.assert_array_equal(spotfuse.fit(data).posterior["p_specific"] > 0.5, data.labels)


def test_an_exposure_leaves_the_chains_transition_as_it_is():
    on, off = np.random.default_rng(0).uniform(0.001, 0.45, (2, 50))
    for frame in Frame.of(on, off):
        np.testing.assert_allclose(frame.sum((-3, -2)), transition(on, off, 1), atol=1e-12)
