import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import assert_same_bits, command, contents, printed, spawn
from scipy.io import loadmat

import spotfuse
from spotfuse import Fitter, fit, load_fit, save, simulate
from spotfuse.cli.parsing import parse_numbers, parse_size
from spotfuse.files import write_tapqir_data
from spotfuse.files.folders import locked

DATA = simulate(2, 2, 60, seed=6)
FIT = "fit data.nc --cpu --passes 12 --out out"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(DATA, "data.nc")


def test_the_command_matches_python_and_says_what_it_did(device, capsys):
    data = simulate(3, 2, 100, seed=7)
    data.images[1, 5], data.images[0, :, 0, 2, 2] = 200, 30000
    save(data, "data.nc", overwrite=True)
    options = "--seed 3 --exclude 4-5 --prior height_std=8000 --prior gain-std=20 --memory 1GB"
    assert command(f"fit . --out out --{device.type} {options} --matlab") == 0
    out, err = capsys.readouterr()
    assert {"cpu": "numba on", "cuda": "triton on"}[device.type] in out and not err
    assert "Left out: 100 stuck pixels, 1 blank image, 2 excluded AOIs." in out
    assert "proximity" in out and ": converged after" in out
    assert sorted(os.listdir("out")) == [
        ".spotfuse.json",
        "cosmos_params.mat",
        "fit.nc",
        "report.html",
        "summary.csv",
    ]
    saved = load_fit("out")
    assert saved.posterior.attrs.pop("data_path") == str(Path("data.nc").resolve())
    expected = fit(data.excluding([4, 5]), device, 3, priors={"height_std": 8e3, "gain_std": 20.0})
    assert_same_bits(saved, expected)
    gain = loadmat("out/cosmos_params.mat", simplify_cells=True)["gain"]["Mean"]
    assert gain == pytest.approx(float(expected.posterior["gain"]))


def test_a_tapqir_folder_is_fitted_with_its_priors_and_exported():
    os.makedirs("lab/.tapqir")
    write_tapqir_data(DATA, "lab/data.tpqr")
    Path("lab/.tapqir/config.yaml").write_text("priors:\n  height_std: 7000\n  gain_std: 30\n")
    assert command("fit lab --out results --cpu --k-max 1 --passes 4 --prior gain_std=40") == 0
    recorded = json.loads(load_fit("results").posterior.attrs["settings"])
    assert (recorded["priors"]["height_std"], recorded["priors"]["gain_std"]) == (7000, 40)
    assert recorded["spots"] == 1
    assert command("export results --matlab") == 0
    assert {"data.tpqr", "cosmos_params.mat"} <= set(os.listdir("results/tapqir"))


def test_quiet_prints_only_that_it_has_not_converged(capsys):
    assert command("fit data.nc --cpu --max-passes 12 --out out --quiet") == 0
    out, err = capsys.readouterr()
    assert not out and "not converged after 12 passes" in err and "--max-passes" in err


def test_a_finished_fit_is_skipped_only_if_it_is_the_same(capsys):
    assert command(FIT) == 0
    before = contents("out")
    assert command(FIT) == 0 and "already holds this fit" in capsys.readouterr().out
    for change, cause in [
        ("--seed 1", "another seed (0, not 1)"),
        ("--prior lamda_rate=2", "another lamda_rate"),
        ("--model cosmos", "another model (adaptive, not cosmos)"),
        ("-k 2", "another spots (the default, not 2)"),
        ("--exclude 1", "other AOIs excluded"),
        ("--start out", "another start"),
    ]:
        assert cause in command(f"{FIT} {change}")
    timed = simulate(2, 2, 60, seed=6)
    timed.times = np.arange(60.0)[:, None]
    for other in (timed, simulate(2, 2, 60, seed=7), simulate(2, 1, 60)):
        save(other, "data.nc", overwrite=True)
        assert "of other data" in command(FIT)
    assert contents("out") == before
    assert command(f"{FIT} --start out --overwrite") == 0
    assert load_fit("out").posterior.sizes["aoi"] == 3


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ("--height-prior learned -k 2", "adaptive"),
        ("--model cosmos --height-prior learned", "cosmos"),
        ("--height-prior paper", "cosmos"),
        ("--width-prior paper", "cosmos"),
        ("--program fused", "cosmos"),
    ],
)
def test_options_choose_the_model(options, model, capsys):
    assert command(f"fit data.nc --cpu --passes 3 --out out {options}") == 0
    assert f"{model} model with K = 2" in capsys.readouterr().out


def test_a_fit_from_before_there_was_a_choice_is_one_of_cosmos(capsys):
    assert command(f"{FIT} --model cosmos") == 0
    old = load_fit("out")
    stored = json.loads(old.posterior.attrs["settings"])
    del stored["model"], stored["width_prior"]
    for name in ("model", "spots", "priors_used", "doubts"):
        del old.posterior.attrs[name]
    old.posterior.attrs["settings"] = json.dumps(stored)
    old.save("out", DATA, overwrite=True)
    capsys.readouterr()
    assert command(f"{FIT} --model cosmos") == 0
    out, err = capsys.readouterr()
    assert "already holds this fit" in out and "not converged" in err
    assert "another model (cosmos, not adaptive)" in command(FIT)


def test_a_doubt_goes_wherever_the_numbers_do(capsys):
    save(simulate(3, 2, 100, width=1.0, kon=0.05, koff=0.1), "data.nc", overwrite=True)
    doubt = "Spot widths pile up at their limit"
    assert command("fit data.nc --cpu --out out --prior width_min=1.2 --quiet") == 0
    assert doubt in capsys.readouterr().err
    assert doubt in load_fit("out").posterior.attrs["doubts"]
    for line in ("info out", "kinetics out --no-plots --exponentials 1"):
        assert command(line) == 0 and doubt in capsys.readouterr().out
    for name in ("report.html", "kinetics/notes.csv"):
        assert doubt in Path("out", name).read_text(encoding="utf-8")


def test_a_doubt_about_another_ranks_aois_is_kept():
    width = np.array([1.4, 1.4, 0.6, 0.6])[:, None, None]
    save(simulate(4, 0, 60, pi=0.5, width=width), "data.nc", overwrite=True)
    line = "fit data.nc --cpu --model cosmos --out out"
    assert spawn(command, line, ranks=2) == [0, 0], printed()
    assert "narrow spots" in [doubt.kind for doubt in load_fit("out").doubts]


def test_it_says_when_nothing_binds(capsys):
    save(simulate(3, 3, 60, pi=0), "data.nc", overwrite=True)
    for line in ("fit data.nc --cpu --out out", "info out"):
        assert command(line) == 0
        assert "no specific binding detected" in capsys.readouterr().out


def test_matlab_can_be_asked_for_afterwards():
    assert command(FIT) == 0
    before = contents("out")
    del before[Path("out/.spotfuse.json")]
    assert command(f"{FIT} --matlab") == 0
    assert contents("out").items() > before.items() and Path("out/cosmos_params.mat").exists()


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "fit.nc", "cosmos_params.mat"])
def test_files_that_are_not_ours_stay(name, monkeypatch):
    os.mkdir("out")
    Path("out", name).write_text("mine")
    monkeypatch.delattr(Fitter, "step")
    assert "--overwrite" in command(f"{FIT} --matlab")
    assert contents("out") == {Path("out", name): b"mine"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--out data.nc", "cannot write to data.nc: it is not a folder"),
        ("--out data.nc/out", "cannot write to data.nc/out"),
        ("--memory 8", "such as 8GB"),
        ("--memory 1kB", "needs"),
        ("--prior height_std", "NAME=NUMBER"),
        ("--prior height=3", "no prior setting 'height'"),
        ("--prior height_std=nan", "positive number"),
        ("--exclude 9", "no such AOI"),
        ("--exclude 1-4", "every AOI is masked"),
        ("-k 5", "from 1 to 4"),
        ("--program fast", "'fused', 'sites'"),
        ("--model best", "'adaptive' or 'cosmos'"),
        ("--model adaptive --height-prior paper", "belongs to the cosmos model"),
        ("--start nowhere", "no such file"),
        *[("--cuda", "no CUDA GPU")] * (not torch.cuda.is_available()),
    ],
)
def test_bad_options_are_refused_in_a_line_before_the_fit(options, cause, monkeypatch):
    monkeypatch.delattr(Fitter, "step")
    status = command(f"{FIT} {options}")
    assert status.startswith("error: ") and cause in status and "\n" not in status
    assert os.listdir() == ["data.nc"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_still_written_to(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with locked(Path("out")):
        Path("out/result").touch()
    assert os.listdir("out") == ["result"]


def test_a_second_command_on_the_folder_is_refused():
    with locked(Path("out")):
        assert spawn(command, FIT) == [1]
    assert printed() == "error: another spotfuse command is writing to out\n"
    assert command(FIT) == 0


@pytest.mark.parametrize(
    "allocate", [lambda _: torch.empty(2**58, dtype=torch.uint8), lambda _: np.empty(2**58, "u1")]
)
def test_running_out_of_memory_is_one_line(allocate, monkeypatch):
    monkeypatch.setattr(Fitter, "step", allocate)
    assert command(FIT).startswith("error: out of memory; ")


def test_a_fault_of_ours_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(Fitter, "step", lambda _: np.ones(2) + np.ones(3))
    with pytest.raises(ValueError, match="broadcast"):
        command(FIT)


def test_the_demo_prints_truth_beside_estimate_and_can_keep_its_files(capsys):
    assert command("demo --cpu --out kept") == 0
    rows = {r[0]: r[1:] for r in map(str.split, capsys.readouterr().out.splitlines()) if r}
    for name, truth in {"gain": 7, "proximity": 0.2, "pi": 0.15, "lamda": 0.15}.items():
        assert float(rows[name][0]) == truth == pytest.approx(float(rows[name][1]), rel=0.1)
    assert pd.read_csv("kept/summary.csv", index_col=0)["mean"]["mcc"] >= 0.98
    assert "already exists" in command("demo --out kept")
    assert command("fit kept --cpu --out kept") == 0
    assert "already holds this fit" in capsys.readouterr().out


def test_version_and_help_load_no_heavy_library():
    line = [sys.executable, "-X", "importtime", "-m", "spotfuse", "--version"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert done.stdout == f"spotfuse {spotfuse.__version__}\n"
    assert "torch" not in done.stderr and "numpy" not in done.stderr


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 5))), st.sampled_from([",", ", ", " "])
)
def test_aoi_numbers_are_read_as_written(runs, separator):
    text = separator.join(f"{first}-{first + more}" if more else str(first) for first, more in runs)
    expected = [first + step for first, more in runs for step in range(more + 1)]
    assert parse_numbers([text], "--exclude") == expected


def test_sizes_are_read_with_their_units():
    sizes = {"8GB": 8e9, "1.5 gb": 1.5e9, "500M": 5e8, "2GiB": 2**31, "10B": 10}
    assert {text: parse_size(text, "--memory") for text in sizes} == sizes
