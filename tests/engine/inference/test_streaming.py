import re

import numpy as np
import pytest
import torch
from jobs import BOTH_MODELS, always_due, assert_same_bits, assert_same_result

from spotfuse import Dataset, Fitter, InputError, fit, simulate


def needed_bytes(data, device, model):
    with pytest.raises(InputError, match=r"one AOI of .* needs .* but the budget is") as refusal:
        Fitter(data, device, memory=1000, model=model)
    return 1e6 * float(re.search(r"needs ([\d.]+) MB", str(refusal.value))[1])


@BOTH_MODELS
def test_streaming_gives_the_same_result(device, model):
    data = simulate(4, 3, 300, seed=1).excluding([2])
    data.images[4, :, 0, 3, 3] = 30000
    before, seen = data.images.clone(), []
    whole = fit(data, device, max_passes=40, model=model)
    budget = needed_bytes(data, device, model)
    streamed = fit(data, device, max_passes=40, memory=budget, callback=seen.append, model=model)
    assert seen[0].workload.streamed and len(seen[0].workload.chunks) == 7
    assert_same_result(whole, streamed)
    assert np.nanmean(abs(whole.posterior["p_specific"] - streamed.posterior["p_specific"])) < 1e-4
    assert streamed.posterior.attrs["excluded_stuck"] == whole.posterior.attrs["excluded_stuck"] > 0
    assert np.array_equal(data.images, before)


def test_data_that_fits_stays_on_the_device(device):
    fitter = Fitter(simulate(2, 2, 50), device, memory=1e9)
    assert not fitter.workload.streamed and len(fitter.workload.chunks) == 1
    assert fitter.workload.inputs.images.device.type == device.type


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "streamed"), [(18e6, True), (150e6, False)])
@BOTH_MODELS
def test_peak_device_memory_respects_the_budget(budget, streamed, model):
    data, seen = simulate(30, 30, 1000), []
    whole = fit(
        data, "cuda", passes=24, model=model
    )  # it also makes cuBLAS's workspace, which is not ours
    torch.cuda.synchronize()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    limited = fit(data, "cuda", passes=24, memory=budget, callback=seen.append, model=model)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert seen[0].workload.streamed == streamed and len(seen[0].workload.chunks) > 1
    assert peak <= budget
    assert_same_result(whole, limited)


@pytest.mark.parametrize(("model", "passes"), [("cosmos", 16), ("adaptive", 28)])
def test_a_streamed_fit_resumes_to_the_same_bits_or_under_another_budget(
    device, tmp_path, model, passes
):
    data = simulate(2, 2, 200, seed=2)
    options = {"passes": passes, "checkpoint": tmp_path}
    budget = needed_bytes(data, device, model)
    with always_due():
        unbroken = fit(data, device, memory=budget, model=model, **options)
    assert Fitter(data, device, model=model, **options).passes == {16: 10, 28: 24}[passes]
    assert_same_bits(unbroken, fit(data, device, memory=budget, model=model, **options))
    assert_same_result(unbroken, fit(data, device, model=model, **options))


def test_what_main_memory_cannot_hold_is_refused_with_its_size():
    small = simulate(1, 0, 1000)
    huge = Dataset(small.images, small.xy, small.on_target, small.offset)
    huge.images = small.images.expand(2_000_000, -1, -1, -1, -1)
    with pytest.raises(InputError, match=r"2,000,000,000 images needs 1,\d\d\d\.\d GB of main"):
        Fitter(huge, "cpu", model="cosmos")


@pytest.mark.parametrize("budget", [0, -1, float("nan"), "8GB"])
def test_a_budget_is_a_positive_number(budget):
    with pytest.raises(InputError, match="positive number of bytes"):
        Fitter(simulate(1, 0, 5), "cpu", memory=budget)
