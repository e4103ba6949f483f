"""Quick forms of what `python -m bench.convergence` measures."""

import numpy as np
import pytest

import spotfuse
from harness.movies import camera, decay
from harness.scores import change, elbo_per_image, interval, is_finite, scores
from harness.tapqir_fit import against_tapqir
from spotfuse.kernels.natural_step import natural_step_kernel


def test_does_better_than_tapqir_on_its_own_fit(device):
    found = against_tapqir(device, seed=0)
    assert found["elbo"] >= -964.55
    assert found["calls"] >= 0.99
    assert found["beaten"] <= 0.005


@pytest.mark.slow
def test_ten_times_the_passes_change_nothing():
    data = spotfuse.simulate(aois=4, controls=1, frames=300, seed=1)
    fit = spotfuse.fit(data, "cpu", model="cosmos")
    assert fit.converged and fit.passes <= 200
    found = change(fit, spotfuse.fit(data, "cpu", 1, passes=1800, model="cosmos"))
    assert found.elbo < 0.05
    assert max(found.moves.values()) <= 1
    assert found.calls < 0.005


@pytest.mark.slow
def test_resolves_crowded_images():
    data = spotfuse.simulate(aois=40, lamda=1, pi=0.167, seed=2)
    assert scores(spotfuse.fit(data, "cpu", model="cosmos"))["mcc"] >= 0.955


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(camera(1, 10), id="dark"),
        pytest.param(camera(1, 5000), id="many photons"),
        pytest.param(camera(200, 400), id="few photons"),
        pytest.param(camera(200, 5000), id="high gain"),
        pytest.param(decay(100), id="decay"),
        pytest.param({"aois": 1, "controls": 0, "frames": 500}, id="1 AOI"),
        pytest.param({"aois": 500, "controls": 100, "frames": 1}, id="1 frame"),
    ],
)
def test_converges_with_no_tuning(settings):
    data = spotfuse.simulate(**{"frames": 100, "seed": 3} | settings)
    fit = spotfuse.fit(data, "cpu", model="cosmos")
    assert fit.converged and is_finite(fit)
    assert float(fit.posterior["gain"]) == pytest.approx(float(data.truth["gain"]), rel=0.02)
    assert float(abs(fit.posterior["background"] / data.truth["background"] - 1).mean()) < 0.02
    assert scores(fit)["mcc"] > 0.93


def test_one_image_is_enough():
    fit = spotfuse.fit(
        spotfuse.simulate(aois=1, controls=0, frames=1, pi=1, lamda=0), "cpu", model="cosmos"
    )
    assert fit.converged and is_finite(fit)
    assert fit.posterior["call"].item() == 1
    _, lower, upper = interval(fit, "gain")
    assert 4 < lower < upper < 11


def test_at_max_passes_it_cools_down_and_says_that_it_has_not_converged():
    data, cooling = spotfuse.simulate(frames=100, seed=4), []

    def note(fitter):
        cooling.append(fitter.passes >= fitter.loop.schedule.cool_from)

    fit = spotfuse.fit(data, "cpu", max_passes=40, callback=note, model="cosmos")
    assert fit.passes < len(cooling) == 40
    assert not cooling[0] and all(cooling[-10:])
    assert not fit.converged and "NOT converged" in repr(fit)
    assert 0 < elbo_per_image(spotfuse.fit(data, "cpu", model="cosmos")) - elbo_per_image(fit) < 0.5


def test_passes_counts_every_visit_to_an_image(monkeypatch):
    data, seen = spotfuse.simulate(frames=400, seed=6), []
    launch = type(natural_step_kernel).__call__

    def counting(kernel, backend, count, *others, **settings):
        seen.append(count * (kernel is natural_step_kernel))
        launch(kernel, backend, count, *others, **settings)

    monkeypatch.setattr(type(natural_step_kernel), "__call__", counting)
    fit = spotfuse.fit(data, "cpu", model="cosmos")
    work = sum(seen) / fit.posterior.attrs["images"]  # with the rows that pad a partial pass
    assert 0.85 * work < fit.passes <= work + 0.5 and fit.passes < fit.posterior.sizes["step"] / 2


def test_runs_exactly_the_passes_asked_for():
    data, elbos = spotfuse.simulate(aois=2, controls=1, frames=50, seed=5), []
    for passes in (1, 2, 3, 9, 10, 11, 23, 101):
        fit = spotfuse.fit(data, "cpu", passes=passes, model="cosmos")
        assert fit.passes == fit.posterior.sizes["step"] == passes
        assert is_finite(fit) and not fit.converged
        elbos.append(fit.elbo)
    assert (np.diff(np.array(elbos)[[0, 4, 7]]) > 0).all()


@pytest.mark.parametrize("lamda", [0.15, 0.6])
def test_the_gain_differs_between_seeds_by_far_less_than_its_interval(lamda):
    data = spotfuse.simulate(frames=200, lamda=lamda, seed=5)
    fits = [spotfuse.fit(data, "cpu", seed, model="cosmos").posterior for seed in range(5)]
    gains, sd = [float(f["gain"]) for f in fits], (fits[0].gain_upper - fits[0].gain_lower) / 3.92
    assert max(gains) - min(gains) < 0.6 * sd


def test_a_sparse_fit_closes_with_one_whole_pair():
    fitter = spotfuse.Fitter(spotfuse.simulate(), "cpu", model="cosmos")
    while not fitter.done:
        fitter.step()
    schedule = fitter.loop.schedule
    assert [schedule.whole_in_a_row(schedule.end - n) for n in (3, 2, 1)] == [0, 1, 2]
