"""Time batches, ranks and checkpoints beside their targets: `python -m bench.large_jobs`.

Needs a quiet machine with two cores or more.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as distributed

import spotfuse
from spotfuse.cli.jobs.shards import load_shard
from spotfuse.inference.checkpoint import Checkpoints
from spotfuse.inference.ranks import Ranks

FRAMES = 1000
FIT = "spotfuse", "fit", "--model", "cosmos", "-q"
# Assumed for the estimates: a small all-reduce within one machine, and across machines.
ALL_REDUCE_SECONDS = {8: 30e-6, 64: 150e-6}


def show(name: str, figure: str, target: str = "", met: bool = True) -> None:
    verdict = f"target {target}: {'met' if met else 'MISSED'}" if target else ""
    print(f"{name:<44}{figure:<52}{verdict}".rstrip(), flush=True)


def timed(function: Any, *arguments: Any, **keywords: Any) -> float:
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def python(*words: object, **environment: str) -> None:
    line = [sys.executable, "-m", *map(str, words)]
    subprocess.run(line, check=True, env=os.environ | environment)


def many_data_sets(folder: Path, count: int, device: str) -> None:
    spotfuse.fit(spotfuse.simulate(), device, model="cosmos")
    paths, warm = [folder / f"set{seed}.nc" for seed in range(count)], 0.0
    for seed, path in enumerate(paths):
        data = spotfuse.simulate(seed=seed)
        spotfuse.save(data, path)
        warm += timed(spotfuse.fit, data, device, model="cosmos")
    batch = timed(python, *FIT, *paths, "--out", folder / "many", f"--{device}")
    figure = f"{batch / warm:.2f} x: {batch:.1f} s, against {warm:.1f} s of warm fits"
    show(f"{count} data sets of 5,000 images, {device}", figure, "<= 1.3", batch <= 1.3 * warm)


def one_rank(path: Path) -> None:
    """Under torchrun: write the time of a warm fit beside the data."""
    distributed.init_process_group("gloo")
    ranks = Ranks(sharded=True)
    shard = load_shard(path, [], ranks)
    spotfuse.fit(shard.select(slice(1)), "cpu", passes=12, model="cosmos")
    ranks.share(None)
    seconds = timed(spotfuse.fit, shard, "cpu", model="cosmos", sharded=True)
    if ranks.rank == 0:
        path.with_suffix(".seconds").write_text(str(seconds))
    distributed.destroy_process_group()


def torchrun(ranks: int, *words: object) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]
    launch = "torch.distributed.run", "--nproc-per-node", ranks, *address, "-m"
    python(*launch, *words, OMP_NUM_THREADS="1")


def two_ranks(folder: Path, data: spotfuse.Dataset) -> None:
    path, fits, commands = folder / "large.nc", [], []
    spotfuse.save(data, path)
    for ranks in (1, 2):
        torchrun(ranks, "bench.large_jobs", "--rank-of", path)
        fits.append(float(path.with_suffix(".seconds").read_text()))
        line = *FIT, path, "--out", folder / f"ranks{ranks}", "--cpu"
        commands.append(timed(torchrun, ranks, *line))
    warm, whole = (f"{a / b:.2f} x: {b:.1f} s, against {a:.1f} s" for a, b in (fits, commands))
    name = f"2 ranks against 1, {data.shape[0] * FRAMES:,} images"
    show(name, warm, ">= 1.7", fits[0] >= 1.7 * fits[1])
    show("  the whole command, with its start-up", whole)


def checkpoints(folder: Path, data: spotfuse.Dataset, device: str) -> None:
    """Timed directly, since the difference between two fits is mostly noise."""
    writes, write = [], Checkpoints.write
    spotfuse.fit(data, device, passes=2, model="cosmos")
    with mock.patch.object(Checkpoints, "write", lambda *a: writes.append(timed(write, *a))):
        seconds = timed(
            spotfuse.fit, data, device, model="cosmos", checkpoint=folder / "checkpoint"
        )
    share = sum(writes) / seconds
    figure = f"{share:.1%}: {len(writes)} writes in {sum(writes):.2f} s, of {seconds:.1f} s"
    show(f"Checkpoints, {device}", figure, "< 5%", share < 0.05)


def traffic(device: str) -> None:
    fitter, sizes = spotfuse.Fitter(spotfuse.simulate(), device, model="cosmos"), []
    with mock.patch.object(
        fitter.workload.ranks, "add_up", lambda tensor: sizes.append(tensor.nbytes)
    ):
        fitter.step()
    show(
        "Exchanged per step", f"{sum(sizes)} bytes in {len(sizes)} all-reduce, at any size of data"
    )
    for gpus, seconds in ALL_REDUCE_SECONDS.items():
        figure = f"under 10% of a pass that takes over {9e3 * seconds:.2f} ms"
        show(f"  estimate, {gpus} GPUs at an assumed {1e6 * seconds:.0f} us", figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100, help="small data sets; 0 skips them")
    parser.add_argument("--images", type=int, default=200_000, help="for ranks and checkpoints")
    parser.add_argument("--cuda", action="store_true", help="on a GPU, and without the ranks")
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        one_rank(options.rank_of)
        return
    device, half = "cuda" if options.cuda else "cpu", max(options.images // FRAMES // 2, 1)
    large = spotfuse.simulate(half, half, FRAMES)
    with tempfile.TemporaryDirectory() as name:
        if options.sets:
            many_data_sets(Path(name), options.sets, device)
        checkpoints(Path(name), large, device)
        if not options.cuda:
            two_ranks(Path(name), large)
    traffic(device)


if __name__ == "__main__":
    main()
