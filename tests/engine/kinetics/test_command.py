import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from binding_records import chain_states, noisy_ratios, posterior

from spotfuse import kinetics
from spotfuse.api.fit import Fit
from spotfuse.cli import main
from spotfuse.files import save_posterior


@pytest.fixture
def run(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["spotfuse", "kinetics", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return run


def save(source, folder):
    save_posterior(source.assign(p_specific=source["log_odds"] > 0), folder / "fit.nc")


def binding(aois=8, channels=1, **options):
    random = np.random.default_rng(0)
    states = np.stack([chain_states(random, aois, 200, 0.03, 0.2) for _ in range(channels)], -1)
    return posterior(noisy_ratios(random, states), **options)


def test_the_command_writes_what_the_functions_return(run, tmp_path, capsys):
    source = binding(channels=2, times=np.arange(200) / 2).assign_coords(channel=["=1+1", "$^$/"])
    save(source, tmp_path)
    assert run(tmp_path, "--seed", 3) == 0
    printed = capsys.readouterr().out
    assert "rate per second" in printed and "per frame" not in printed

    def read(name):
        return pd.read_csv(tmp_path / "kinetics" / f"{name}.csv")

    rates, columns = read("rates"), ["mean", "lower", "upper"]
    assert rates["channel"].unique().tolist() == ["'=1+1", "$^$/"]
    for unit, meaning in (("frame", "probability per frame"), ("second", "rate per second")):
        for form in (tmp_path, tmp_path / "fit.nc", Fit(source)):
            expected = kinetics.rates(form, unit=unit)
            np.testing.assert_allclose(rates[rates["unit"] == meaning][columns], expected)
    for name in ("dwell_times", "first_binding"):
        expected = getattr(kinetics, name)(source, unit="second")
        np.testing.assert_allclose(read(name)[columns], expected[columns])
    smoothed = kinetics.state_probabilities(source, unit="second").transpose("channel", ...)
    np.testing.assert_allclose(read("states")["p_bound"], smoothed.values.ravel(), atol=1e-6)
    intervals = kinetics.dwell_intervals(source, seed=3, unit="second")
    np.testing.assert_array_equal(read("intervals").iloc[:, 1:], intervals.iloc[:, 1:])
    assert len(list((tmp_path / "kinetics").glob("*-[12].png"))) == 7


def test_earlier_results_are_replaced_only_when_asked(run, tmp_path):
    save(binding(), tmp_path)
    out = tmp_path / "out"
    out.mkdir()
    (out / "states.png").write_text("old")
    (out / "mine.png").write_text("mine")
    assert "--overwrite" in run(tmp_path, "--out", out)
    assert sorted(path.name for path in out.iterdir()) == ["mine.png", "states.png"]
    assert run(tmp_path, "--out", out, "--overwrite", "--no-plots", "--controls", "1, 7-8") == 0
    assert [path.name for path in out.glob("*.png")] == ["mine.png"]
    assert pd.read_csv(out / "states.csv")["aoi"].unique().tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("frames", [1, 50])
def test_no_events_and_a_stopped_clock_are_explained(run, tmp_path, capsys, frames):
    save(posterior(np.full((3, frames), -12.0), times=np.zeros(frames)), tmp_path)
    assert run(tmp_path) == 0
    printed = capsys.readouterr().out
    assert "No first binding was seen" in printed
    assert "per frame only" in printed


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--controls", "9-3", "such as"),
        ("--unit", "second", "time stamps"),
        ("--draws", 0, "draws"),
    ],
)
def test_bad_options_write_nothing(run, tmp_path, option, value, message):
    save(binding(), tmp_path)
    assert message in run(tmp_path, option, value)
    assert not (tmp_path / "kinetics").exists()


def test_importing_kinetics_leaves_matplotlib_alone():
    check = "import sys, spotfuse.kinetics; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
