from functools import cache

import numpy as np
import pytest
import torch

import spotfuse
from harness.scores import GLOBALS, change, elbo_per_image, interval, is_finite, scores
from spotfuse import Fitter
from spotfuse.api.fit import Fit
from spotfuse.errors import InputError


@cache
def movie():
    return spotfuse.simulate(aois=4, controls=2, frames=200, seed=11)


@cache
def usual_fit():
    return spotfuse.fit(movie(), "cpu", model="cosmos")


def altered(rows=slice(None), **changes):
    data = movie()
    arrays = {"images": data.images.numpy(), "labels": data.labels, "aoi_numbers": data.aoi_numbers}
    arrays |= {"xy": data.xy.numpy(), "on_target": data.on_target.numpy()}
    arrays = {name: values[rows] for name, values in (arrays | changes).items()}
    return spotfuse.Dataset(offset=data.offset, **arrays)


def assert_recovers(fit, data, names=GLOBALS):
    """Within twice the 95% interval, which chance exceeds once in 10,000."""
    for name in names:
        mean, lower, upper = interval(fit, name)
        assert (np.abs(mean - data.truth[name].values) < upper - lower).all(), name


def assert_same_answer(first, second, calls=0.005):
    found = change(first, second)
    assert max(found.moves.values()) < 1, found
    assert found.calls < calls, found


def test_recovers_the_truth_at_the_papers_defaults(device):
    data = spotfuse.simulate(aois=20, seed=1)  # enough calls for MCC to vary by only 0.002
    fit = spotfuse.fit(data, device, model="cosmos")
    assert fit.converged and fit.passes <= 200
    assert fit.posterior.attrs["backend"].startswith("triton" if device.type == "cuda" else "numba")
    assert is_finite(fit)
    assert_recovers(fit, data)
    assert scores(fit)["mcc"] >= 0.98

    bound, slot = data.truth["z"].values > 0, fit.posterior["p_theta"].argmax("spot")
    for name, true in (("height", 3000), ("width", 1.4)):
        specific = fit.posterior[name].isel(spot=slot).values[bound]
        assert np.median(specific) == pytest.approx(true, rel=0.02)
    assert float(fit.posterior["background"].mean()) == pytest.approx(150, abs=0.2)
    assert (fit.posterior["p_specific"][20:] == 0).all()


@pytest.mark.gpu
def test_gpu_and_cpu_fits_agree():
    data = spotfuse.simulate(aois=20, seed=2)
    found = change(
        spotfuse.fit(data, "cpu", model="cosmos"), spotfuse.fit(data, "cuda", model="cosmos")
    )
    assert abs(found.elbo) < 0.01
    assert found.calls <= 0.002
    assert max(found.moves.values()) < 1


def test_faulty_pixels_and_a_blank_frame_change_nothing_else():
    images = movie().images.numpy().copy()
    images[0, :, 0, 2, 11], images[1, :, 0, 10, 3], images[:, 70] = 0, 65535, 0
    clean, faulty = usual_fit(), spotfuse.fit(altered(images=images), "cpu", model="cosmos")
    assert max(change(clean, faulty).moves.values()) < 0.3
    calls = [fit.posterior["call"].values for fit in (clean, faulty)]
    assert np.isnan(calls[1][:, 70]).all()
    np.testing.assert_array_equal(*(np.delete(each, 70, 1) for each in calls))
    assert faulty.posterior.attrs["excluded_blank"] == 6
    assert faulty.posterior.attrs["images"] == 6 * 199


@pytest.mark.parametrize(
    ("model", "frames", "length"),
    [("cosmos", 1001, {"max_passes": 34}), ("adaptive", 251, {"passes": 36})],
)
def test_one_seed_gives_the_same_bits_on_any_number_of_threads(model, frames, length):
    data = spotfuse.simulate(aois=40, controls=31, frames=frames, seed=3)
    posteriors, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            posteriors.append(spotfuse.fit(data, "cpu", 5, **length, model=model).posterior)
    finally:
        torch.set_num_threads(threads)
    first, *others = posteriors
    assert first.attrs["rival_passes"] > 0
    for other in others:
        assert other.attrs["elbo"] == first.attrs["elbo"]
        assert [n for n in first if first[n].values.tobytes() != other[n].values.tobytes()] == []


def test_the_seed_decides_the_noise():
    first, again, other = (
        spotfuse.fit(movie(), "cpu", seed, passes=6, model="cosmos") for seed in (1, 1, 2)
    )
    assert first.posterior.equals(again.posterior)
    assert first.elbo == again.elbo != other.elbo


def test_the_site_by_site_program_finds_the_same_posterior():
    data = movie().select(slice(2, 5))
    fused, sites = (spotfuse.fit(data, "cpu", program=name) for name in ("fused", "sites"))
    assert sites.converged and sites.posterior.attrs["program"] == "sites"
    assert elbo_per_image(sites) == pytest.approx(elbo_per_image(fused), abs=0.05)
    assert_same_answer(fused, sites)


def test_a_masked_aoi_is_as_good_as_absent():
    images = movie().images.numpy().copy()
    images[5] = np.random.default_rng(0).integers(100, 30000, images[5].shape)
    masked = spotfuse.fit(altered(images=images, mask=np.arange(6) < 5), "cpu", model="cosmos")
    absent = spotfuse.fit(altered(slice(5)), "cpu", model="cosmos")
    for name in ("p_specific", "call", "height", "background", "background_mean"):
        assert masked.posterior[name][5].isnull().all()
    assert masked.posterior.attrs["images"] == 1000
    assert elbo_per_image(masked) == pytest.approx(elbo_per_image(absent), abs=0.02)
    assert_same_answer(absent, Fit(masked.posterior.isel(aoi=slice(5))))


def test_aois_may_come_in_any_order():
    fit = spotfuse.fit(altered([4, 2, 0, 5, 3, 1]), "cpu", model="cosmos")
    assert fit.posterior["aoi"].values.tolist() == [5, 3, 1, 6, 4, 2]
    assert elbo_per_image(fit) == pytest.approx(elbo_per_image(usual_fit()), abs=0.02)
    assert_same_answer(usual_fit(), Fit(fit.posterior.sortby("aoi")))


def test_controls_are_optional():
    data = spotfuse.simulate(controls=0, frames=300, seed=4)
    fit = spotfuse.fit(data, "cpu", model="cosmos")
    assert_recovers(fit, data)
    assert scores(fit)["mcc"] > 0.97


def test_each_channel_has_its_own_pi_lamda_and_background():
    settings = {"pi": [0.05, 0.5], "lamda": [0.4, 0.03], "background": [100, 400]}
    data = spotfuse.simulate(frames=150, channels=2, seed=5, **settings)
    fit = spotfuse.fit(data, "cpu", model="cosmos")
    assert_recovers(fit, data)
    np.testing.assert_allclose(fit.posterior["background_mean"], [[100, 400]] * 10, rtol=0.01)
    assert scores(fit)["mcc"] > 0.97


def test_the_elbos_standard_error_is_small_and_honest():
    """Only the seed of the final draws differs, so the ELBOs scatter by their standard error."""
    fitter = Fitter(movie(), "cpu", passes=60, model="cosmos")
    while not fitter.done:
        fitter.step()
    runs = []
    for seed in range(12):
        fitter.workload.key[0] = seed
        runs.append(fitter.loop.final_elbo())
    elbos, errors = np.array(runs).T / 1200
    assert elbos.std(ddof=1) < 0.005
    assert 0.5 < elbos.std(ddof=1) / np.sqrt(np.mean(errors**2)) < 2
    assert 0 < usual_fit().posterior.attrs["elbo_se"] / 1200 < 0.005


def test_priors_are_settings():
    fit = spotfuse.fit(
        movie(), "cpu", priors={"lamda_rate": 1200, "width_max": 1.3}, model="cosmos"
    )
    # 1,200 images and a prior that is worth as many, with no nonspecific spot in them.
    assert 0.4 < (fit.posterior["lamda"] / usual_fit().posterior["lamda"]).item() < 0.65
    assert fit.posterior["width_upper"].max() <= np.float32(1.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed must be a whole number"),
        ({"seed": 2**32}, "seed must be a whole number"),
        ({"spots": 0}, "spots must be a whole number from 1 to 4"),
        ({"spots": 5}, "spots must be a whole number from 1 to 4"),
        ({"passes": 0}, "passes must be a whole number"),
        ({"passes": 2.5}, "passes must be a whole number"),
        ({"max_passes": 0}, "max_passes must be a whole number"),
        ({"height_prior": "flat"}, "'paper' or 'learned'"),
        ({"program": "fast"}, "'fused', 'sites' or"),
        ({"priors": {"gain_sd": 1}}, "no prior setting 'gain_sd'"),
        ({"priors": {"gain_std": float("nan")}}, "gain_std must be a positive number"),
        ({"priors": {"width_min": 3}, "model": "cosmos"}, "not below width_max"),
        ({"priors": {"width_min": 3, "width_max": 2}}, "not below width_max"),
        ({"model": "hmm"}, "'adaptive' or 'cosmos'"),
        ({"model": "adaptive", "program": "sites"}, "belongs to the cosmos model"),
        ({"device": "abacus"}, "'cpu' or 'cuda'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        spotfuse.fit(movie(), **{"device": "cpu"} | options)


def test_refuses_what_cannot_be_fitted():
    with pytest.raises(InputError, match="must be a Dataset"):
        spotfuse.fit(movie().images, "cpu")
    with pytest.raises(InputError, match="masked"):
        spotfuse.fit(altered(mask=np.zeros(6, bool)), "cpu")


@pytest.mark.parametrize("height", [1500, 3000, 20000])
def test_the_proximitys_interval_allows_for_the_error_in_each_position(height):
    """With n spots measured to sd e, the sd of s is (s^2 + e^2) / (2 s sqrt(n))."""
    data = spotfuse.simulate(controls=0, pi=0.3, lamda=0, height=height, seed=7)
    posterior = spotfuse.fit(data, "cpu", model="cosmos").posterior
    error = ((7.5**2 / posterior["position_size"]) ** -1 - posterior["proximity"] ** -2) ** -0.5
    error, s = (
        float(error.where(posterior["p_theta"] > 0.9).median()),
        posterior["proximity"].item(),
    )
    expected = (s**2 + error**2) / (2 * s * float(posterior["p_specific"].sum()) ** 0.5)
    found = (posterior["proximity_upper"] - posterior["proximity_lower"]).item() / 2 / 1.96
    assert found == pytest.approx(expected, rel=0.15)
