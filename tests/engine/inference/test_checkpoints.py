import os
import signal
from pathlib import Path

import pytest
from jobs import (
    BOTH_MODELS,
    always_due,
    assert_same_bits,
    command,
    contents,
    disk_with_room_for,
    printed,
    spawn,
    struck,
)

from spotfuse import Fitter, InputError, fit, load_fit, save, simulate

DATA = simulate(2, 2, 100, seed=4)
FIT = "fit data.nc --cpu --model cosmos --passes 36 --out"
RESULTS = [".spotfuse.json", "fit.nc", "report.html", "summary.csv"]
STEP = "spotfuse.api.fitter.Fitter.step"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(DATA, "data.nc")


def stopped_at(stop, device="cpu", **options):
    with always_due():
        fitter = Fitter(DATA, device, checkpoint="saved", **options)
        while fitter.passes < stop:
            fitter.step()
    return fitter


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (13, {"model": "cosmos"}),
        (75, {"model": "cosmos"}),
        (45, {"passes": 60, "height_prior": "learned", "model": "cosmos"}),
        (12, {"passes": 16, "program": "sites"}),
        (13, {}),
        (21, {"passes": 30}),
        (31, {"passes": 39}),
    ],
    ids=["early", "cooling", "learned", "sites", "adaptive", "before the rounds", "in the rounds"],
)
def test_a_fit_resumes_to_the_same_bits(stop, options):
    stopped_at(stop, **options)
    last = stop - stop % (10 if options.keys() - {"passes"} else 4)  # the model's `check_every`
    assert os.listdir("saved") == [f"pass-{last}-aois-0-4.pt"]
    seen = []
    resumed = fit(
        DATA, "cpu", checkpoint="saved", callback=lambda f: seen.append(f.passes), **options
    )
    assert seen[0] == last + 1
    assert_same_bits(resumed, fit(DATA, "cpu", **options))


def test_rounds_that_stop_by_themselves_resume_to_the_same_bits(device):
    with always_due():
        unbroken = fit(DATA, device, checkpoint="saved")
    resumed = Fitter(DATA, device, checkpoint="saved")
    assert resumed.loop.schedule.refine_from <= resumed.passes < unbroken.posterior.sizes["step"]
    assert_same_bits(fit(DATA, device, checkpoint="saved"), unbroken)


@pytest.mark.gpu
@BOTH_MODELS
def test_a_fit_on_the_gpu_resumes_to_the_same_bits(model):
    stopped_at(21, "cuda", model=model)
    options = {"model": model, "checkpoint": "saved"}
    assert Fitter(DATA, "cuda", **options).passes == 20
    assert_same_bits(fit(DATA, "cuda", **options), fit(DATA, "cuda", model=model))


@pytest.mark.parametrize(
    ("target", "call", "signal_number", "said"),
    [
        (STEP, 25, signal.SIGKILL, "checkpoint at pass 20"),
        (STEP, 25, signal.SIGINT, "checkpoint at pass 20"),
        ("os.replace", 2, signal.SIGKILL, "checkpoint at pass 10"),
        ("spotfuse.api.fit.write_csv", 1, signal.SIGKILL, "checkpoint at pass 30"),
        ("os.replace", 7, signal.SIGKILL, "checkpoint at pass 30"),
        ("spotfuse.cli.jobs.job.remove_checkpoints", 1, signal.SIGKILL, "already holds this fit"),
    ],
    ids=["fitting", "ctrl-c", "checkpointing", "saving", "before fit.nc is named", "tidying"],
)
def test_the_same_command_ends_with_the_same_bits(target, call, signal_number, said, capsys):
    status = spawn(struck, f"{FIT} job", target, call, signal_number)
    if signal_number == signal.SIGINT:
        assert status == [130] and printed() == "Interrupted. The same command resumes.\n"
    else:
        assert status == [-signal.SIGKILL]
    if (target, call) == ("os.replace", 7):
        assert Path("job/summary.csv").exists() and not Path("job/fit.nc").exists()
    assert command(f"{FIT} job") == 0
    assert said in capsys.readouterr().out
    assert sorted(os.listdir("job")) == RESULTS
    assert command(f"{FIT} unbroken") == 0
    assert_same_bits(load_fit("job"), load_fit("unbroken"))
    assert Path("job/summary.csv").read_bytes() == Path("unbroken/summary.csv").read_bytes()


def test_a_full_disk_leaves_the_last_checkpoint():
    fitter = stopped_at(19, passes=30)
    before = contents("saved")
    with always_due(), pytest.raises(OSError, match="pass-20"), disk_with_room_for(10_000):
        fitter.step()
    assert contents("saved") == before
    assert_same_bits(fit(DATA, "cpu", passes=30, checkpoint="saved"), fit(DATA, "cpu", passes=30))


def test_a_full_disk_leaves_the_last_results():
    assert command(f"{FIT} job") == 0
    before = contents("job")
    with disk_with_room_for(100_000):
        status = command(f"{FIT} job --seed 1 --overwrite --quiet")
    assert "job/fit.nc" in status and ".part" not in status
    assert contents("job").items() >= before.items()
    assert command(f"{FIT} job") == 0 and contents("job") == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": simulate(2, 2, 100, seed=5)}, "data set"),
        ({"data": simulate(3, 2, 100, seed=4)}, "data set"),
        ({"data": DATA.excluding([1])}, "data set"),
        ({"seed": 1}, "seed"),
        ({"priors": {"height_std": 5000}}, "priors"),
        ({"passes": 50}, "passes"),
        ({"model": "adaptive"}, "model"),
        ({"program": "sites"}, "program"),
    ],
)
def test_another_fits_checkpoint_is_refused_or_dropped_when_asked(change, named):
    stopped_at(10, model="cosmos")
    before = contents("saved")
    options = {"data": DATA, "device": "cpu", "model": "cosmos", "checkpoint": "saved"}
    with pytest.raises(InputError, match=f"other {named}; delete it"):
        Fitter(**options | change)
    assert contents("saved") == before
    assert Fitter(**options | change, overwrite=True).passes == 0
    assert not contents("saved")


def test_a_checkpoint_remembers_its_start():
    stopped_at(10, start=fit(DATA, "cpu", passes=2))
    with pytest.raises(InputError, match="another start"):
        Fitter(DATA, "cpu", checkpoint="saved")


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:5000], lambda b: b[:15000] + bytes(8) + b[15008:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_a_damaged_checkpoint_is_refused(damage):
    stopped_at(10)
    [(path, content)] = contents("saved").items()
    path.write_bytes(damage(content))
    with pytest.raises(InputError, match="damaged"):
        Fitter(DATA, "cpu", checkpoint="saved")
