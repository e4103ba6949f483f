import shlex
import sys
from pathlib import Path

import pytest
import torch
from fitted import tapqir_posterior

from harness.tapqir_fit import tapqir_data
from spotfuse import load, save, simulate
from spotfuse.cli import main
from spotfuse.files import save_posterior


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Returns what a command printed, or the cause of its failure."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["spotfuse", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr().out
        return stop.value.code or printed

    return run


def test_simulate_matches_python_and_info_describes_it(run):
    run("simulate --aois 2 --controls 1 --frames 9 -P 8 --offset 100 --seed 3 --out a")
    data = simulate(2, 1, 9, side=8, offset=100, seed=3)
    printed = run("info a")
    for text in ("2 on target, 1 control", "27 of 8 x 8", "constant, 100", data.fingerprint()):
        assert text in printed
    assert "already exists" in run("simulate --out a")
    assert load("a").shape == (3, 9, 1)


def test_simulate_takes_each_kind_of_offset(run):
    Path("offset.csv").write_text("sample;weight\n90;0,75\n94;0,25\n")
    run("simulate --frames 2 --offset offset.csv")
    run("simulate --frames 2 --offset camera --out data.tpqr")
    assert load("data.nc").offset.mean == 91
    assert "47 bins from 88 to 134" in run("info data.tpqr")


def test_a_fit_is_described_and_exported(run):
    data = tapqir_data()
    save(data, "data.nc")
    save_posterior(tapqir_posterior(data), "fit.nc")
    assert "converged after 300 passes" in run("info fit.nc")
    assert run("export . --matlab").count("wrote") == 5
    assert "already exists" in run("export .")
    for path in ("fit.nc", "tapqir/cosmos_params.tpqr"):
        assert "0.2936 (0.2581 to 0.3304)" in run(f"info {path}")


def test_info_counts_what_a_fit_would_leave_out(run):
    data = simulate(2, 1, 20)
    data.images.numpy()[0, :, 0, 3, 3], data.images.numpy()[1, 4] = 700, 0
    save(data, "data.nc")
    assert "20 stuck, 0 saturated, 0 extreme; images: 1 blank" in run("info data.nc")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("info missing.nc", "no such file"),
        ("info .", "the folder holds none"),
        ("export missing.nc", "no such file"),
        ("simulate --offset missing.csv", "no such file"),
        ("simulate -P 4", "5 to 50"),
        ("simulate --cuda", "no CUDA GPU"),
    ],
)
def test_failures_have_a_cause_a_status_and_no_output(run, monkeypatch, line, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    message = run(line)
    assert message.startswith("error: ") and cause in message and "\n" not in message
    assert not list(Path().iterdir())
