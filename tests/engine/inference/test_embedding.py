import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Barrier

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from jobs import BOTH_MODELS, always_due, assert_same_bits
from torch.distributions import constraints

from spotfuse import Dataset, Fitter, InputError, extract, film, fit, load_fit, simulate
from spotfuse import model as cosmos

PASSES = 24


@cache
def data(seed=0):
    return simulate(3, 2, 200, seed=seed)


@cache
def plain(device, model, seed=0):
    return fit(data(seed), device, seed, passes=PASSES, model=model)


class Foreign:
    """Another library's array, which offers only DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Foreign], ids=["tensor", "dlpack"])
def test_arrays_on_the_device_are_fitted_where_they_lie(device, wrap):
    images, xy = data().images.to(device, copy=True), data().xy.to(device)
    there = Dataset(wrap(images), wrap(xy), data().on_target, data().offset, labels=data().labels)
    assert there.images.data_ptr() == images.data_ptr() and there.xy.data_ptr() == xy.data_ptr()
    seen = []
    assert_same_bits(
        fit(there, device, passes=PASSES, callback=seen.append), plain(device, "adaptive")
    )
    assert seen[0].workload.inputs.images.data_ptr() == images.data_ptr()
    assert seen[0].workload.fingerprint == data().fingerprint()
    assert np.array_equal(images.cpu(), data().images)


@BOTH_MODELS
def test_a_callback_sees_every_pass_and_nothing_is_printed(capfd, recwarn, model):
    seen, options = [], {"passes": PASSES, "model": model}
    result = fit(data(), "cpu", callback=lambda f: seen.append((f.passes, f.elbo)), **options)
    assert [passes for passes, _ in seen] == list(range(1, PASSES + 1))
    assert seen[-1][1] == result.posterior["trace_elbo"][-1]
    assert capfd.readouterr() == ("", "") and not recwarn.list


def test_a_progress_bar_is_drawn_when_asked_for(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fit(data(), "cpu", passes=10, progress=True)
    out, err = capfd.readouterr()
    assert not out and "pass 10, ELBO" in err


@BOTH_MODELS
def test_stepping_and_looking_on_the_way_change_nothing(device, model):
    fitter, early = Fitter(data(), device, passes=PASSES, model=model), {}
    while not fitter.done:
        if fitter.passes in (0, 3, 10, 19):
            early[fitter.passes] = fitter.result()
        fitter.step()
    assert_same_bits(fitter.result(), plain(device, model))
    assert [(each.passes, each.converged) for each in early.values()] == [(n, False) for n in early]
    assert early[0].elbo < early[10].elbo < fitter.result().elbo
    with pytest.raises(RuntimeError, match="finished"):
        fitter.step()


def test_a_fit_starts_from_an_earlier_one(tmp_path):
    plain(torch.device("cpu"), "cosmos").save(tmp_path)
    earlier = load_fit(tmp_path)
    fitter = Fitter(data(1), "cpu", start=earlier, model="cosmos")
    for name, guide in fitter.model.globals.guides(fitter.workload.inputs).items():
        np.testing.assert_allclose(guide.mean, earlier.posterior[name], rtol=1e-9)
    while not fitter.done:
        fitter.step()
    warm, cold = fitter.result(), fit(data(1), "cpu", model="cosmos")
    assert warm.converged and abs(warm.elbo - cold.elbo) / 1000 < 0.02
    with pytest.raises(InputError, match="1 channels, but the data has 2"):
        Fitter(simulate(1, 0, 5, channels=2), "cpu", start=earlier)
    with pytest.raises(InputError, match="start must be a Fit"):
        Fitter(data(), "cpu", start=tmp_path)


@pytest.mark.parametrize(
    ("first", "second"), [("adaptive", "adaptive"), ("cosmos", "adaptive"), ("adaptive", "cosmos")]
)
def test_either_model_starts_from_the_other(first, second):
    earlier = plain(torch.device("cpu"), first)
    warm = fit(data(1), "cpu", passes=PASSES, model=second, start=earlier)
    assert warm.summary()["mean"]["mcc"] > 0.95
    assert warm.posterior["gain"] == pytest.approx(7, rel=0.03)


@BOTH_MODELS
def test_two_fits_in_two_threads_do_not_disturb_each_other(device, model):
    options = {"passes": PASSES, "model": model}
    alone, barrier = [plain(device, model, seed) for seed in (0, 1)], Barrier(2, timeout=120)

    def in_step(seed):
        try:
            return fit(data(seed), device, seed, callback=lambda _: barrier.wait(), **options)
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(in_step, seed) for seed in (0, 1)]
    assert [each.exception() for each in running] == [None, None]
    for each, expected in zip(running, alone, strict=True):
        assert_same_bits(each.result(), expected)


@BOTH_MODELS
def test_a_finished_fit_frees_its_memory_at_once(model):
    held = []

    def note(fitter):
        chunk = fitter.workload.chunks[0]
        held[:] = map(weakref.ref, (fitter, chunk.inputs, chunk.state["q_images"]))

    plain(torch.device("cpu"), model)  # loading a kernel leaves cycles of its own
    gc.disable()
    try:
        fit(data(), "cpu", passes=PASSES, model=model, callback=note)
        assert [each() is None for each in held] == [True] * 3
    finally:
        gc.enable()


def global_state(device):
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type),
        torch.get_rng_state().tolist(),
        torch.cuda.get_rng_state().tolist() if device.type == "cuda" else None,
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        {name: value.tolist() for name, value in pyro.get_param_store().items()},
    )


@contextmanager
def float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "float64": lambda device: float64_default(),
    "no_grad": lambda device: torch.no_grad(),
    "inference_mode": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device.type),
    "default_device": lambda device: torch.device("cuda" if device.type == "cuda" else "meta"),
}


@BOTH_MODELS
@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_and_the_fit_leave_each_other_alone(device, mode, model):
    expected, source = plain(device, model), data()
    with pyro.get_param_store().scope():
        pyro.param("q_gain", torch.tensor(3.0))
        with MODES[mode](device):
            before = global_state(device)
            copies = (each.to(device, copy=True) for each in (source.images, source.xy))
            made_here = Dataset(*copies, source.on_target, source.offset, labels=source.labels)
            result = fit(made_here, device, passes=PASSES, model=model)
            assert global_state(device) == before
    assert_same_bits(result, expected)


def test_the_default_dtype_does_not_reach_the_cameras_or_the_crosstalk():
    movie = film("crosstalk", size=96, frames=40, targets=8, controls=4, camera="scmos")
    source = extract(**movie.extraction)
    expected = fit(source, "cpu", passes=PASSES)
    with float64_default():
        result = fit(source, "cpu", passes=PASSES)
    assert_same_bits(result, expected)


READINGS = torch.tensor([1.0, 3.0, 2.5, 1.5])


def own_model(inputs):
    """cosmos, beside a quantity with a Normal(0, 1) prior that is read four times."""
    level = pyro.sample("level", dist.Normal(inputs.number(0.0), 1.0))
    with pyro.plate("readings", len(READINGS), dim=-1):
        pyro.sample("reading", dist.Normal(level, 1.0), obs=READINGS.to(level.device))
    cosmos.model(inputs)


def own_guide(inputs):
    mean = pyro.param("level_mean", torch.tensor(1.0))
    sd = pyro.param("level_sd", torch.tensor(0.8), constraint=constraints.positive)
    pyro.sample("level", dist.Normal(mean, sd))
    cosmos.guide(inputs)


def test_a_users_own_program_learns_its_own_parameters_and_resumes(device, tmp_path):
    small = simulate(2, 1, 60)
    options = {"program": (own_model, own_guide), "passes": 95, "checkpoint": tmp_path / "saved"}
    before = global_state(device)
    with always_due():
        result = fit(small, device, **options)
    assert global_state(device) == before
    assert result.extra["level_mean"] == pytest.approx(READINGS.sum() / 5, abs=0.25)
    assert result.extra["level_sd"] == pytest.approx(5**-0.5, abs=0.2)
    assert result.summary()["mean"]["mcc"] > 0.9
    assert result.posterior["gain"] == pytest.approx(7, rel=0.03)
    resumed = fit(small, device, **options)
    assert_same_bits(resumed, result)
    resumed.save(tmp_path)
    assert load_fit(tmp_path).extra == result.extra
