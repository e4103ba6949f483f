"""Real processes on loopback."""

import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from jobs import PATIENCE, assert_same_result, command, free_port, printed, spawn, struck
from sharded import first_gradients, fit_shard, read_rows, six_aois

from spotfuse import Fitter, InputError, fit, load_fit, save

FIT = "fit data.nc --cpu --passes 40 --exclude 2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(six_aois(), "data.nc")


@cache
def alone(model):
    return first_gradients(six_aois(), model=model), fit(six_aois(), "cpu", model=model)


@pytest.mark.parametrize(
    ("model", "bounds"),
    [("cosmos", (0, 4, 6)), ("cosmos", (0, 1, 4, 6)), ("adaptive", (0, 1, 4, 6))],
    ids=str,
)
def test_uneven_shards_match_one_process(model, bounds):
    ranks, (gradients, whole) = len(bounds) - 1, alone(model)
    assert not six_aois().on_target[bounds[-2] :].any()
    assert spawn(fit_shard, bounds, model, ranks=ranks) == [0] * ranks, printed()
    shards = [torch.load(f"gradients{rank}.pt") for rank in range(ranks)]
    for name, expected in gradients.items():
        found = [shard[name] for shard in shards]
        for each in [torch.cat(found)] if name in ("q_aois", "q_images") else found:
            assert (each - expected).norm() <= 1e-5 * expected.norm(), name
    assert_same_result(load_fit("fit0"), whole)
    assert load_fit("fit0").converged
    assert load_fit(f"fit{ranks - 1}").posterior["aoi"].values.tolist() == [5, 6]


def test_each_rank_reads_its_shard_and_only_the_first_speaks():
    assert spawn(read_rows, f"{FIT} --out three", ranks=3) == [0] * 3, printed()
    rows = [Path(f"rows{rank}.txt").read_text() for rank in range(3)]
    assert rows == ["[[1, 2]]", "[[3, 4]]", "[[5, 6]]"]
    assert "3 ranks" in printed() and printed(1) == printed(2) == ""
    assert sorted(os.listdir("three")) == [".spotfuse.json", "fit.nc", "report.html", "summary.csv"]
    assert command(f"{FIT} --out one") == 0
    assert_same_result(load_fit("three"), load_fit("one"))
    assert command(f"{FIT} --out three") == 0  # it is known for the same fit


def test_a_killed_rank_ends_the_job_which_resumes_on_other_ranks():
    line, step = f"{FIT} --out job", "spotfuse.api.fitter.Fitter.step"
    assert spawn(struck, line, step, 15, signal.SIGKILL, 1, ranks=3) == [1, -signal.SIGKILL, 1]
    assert printed().startswith("error: lost contact with another rank")
    assert printed().count("\n") == 1
    # Rank 0 dies with only rank 1's file of the checkpoint after pass 16's written.
    write = "spotfuse.inference.checkpoint.atomic_write"
    assert spawn(struck, line, write, 2, signal.SIGKILL, ranks=2) == [-signal.SIGKILL, 1]
    assert "checkpoint at pass 12" in printed()
    assert spawn(command, line) == [0]
    assert "checkpoint at pass 16" in printed()
    assert command(f"{FIT} --out unbroken") == 0
    assert_same_result(load_fit("job"), load_fit("unbroken"))
    assert sorted(os.listdir("job")) == [".spotfuse.json", "fit.nc", "report.html", "summary.csv"]


def test_the_rounds_resume_on_other_ranks():
    line, step = f"{FIT} --out job", "spotfuse.api.fitter.Fitter.step"
    assert spawn(struck, line, step, 33, signal.SIGKILL) == [-signal.SIGKILL]
    assert spawn(command, line, ranks=2) == [0, 0], printed()
    assert "checkpoint at pass 32" in printed()
    assert command(f"{FIT} --out unbroken") == 0
    assert_same_result(load_fit("job"), load_fit("unbroken"))


def test_ranks_agree_on_errors_and_go_on_with_a_batch():
    save(six_aois().select(slice(1)), "single.nc")
    os.mkdir("good")
    os.rename("data.nc", "good/data.nc")
    line = "fit missing.nc single.nc good --cpu --passes 4 --out many"
    assert spawn(command, line, ranks=2) == [1, 1]
    assert "1 fitted, 0 skipped, 2 failed" in printed() and "among 2 ranks" in printed()
    assert spawn(command, line, ranks=2) == [1, 1]
    assert "0 fitted, 1 skipped, 2 failed" in printed() and printed(1) == ""
    assert spawn(command, "fit good --cpu --seed 1 --out many/good", ranks=2) == [1, 1]
    assert "another seed" in printed() and printed().count("\n") == 1 and printed(1) == ""


def test_torchrun(device):
    """Two ranks on one card use gloo; on two cards, NCCL."""
    line = f"fit data.nc --{device.type} --passes 24 --out"
    assert command(f"{line} one") == 0
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} -m spotfuse"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *f"{launch} {line} two".split()],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1 and "2 ranks" in done.stdout
    assert_same_result(load_fit("two"), load_fit("one"))


def test_sharding_needs_a_process_group():
    with pytest.raises(InputError, match="init_process_group"):
        Fitter(six_aois(), "cpu", sharded=True)
