"""Test, time and tune on a GPU, offline.

python -m bench.gpu [--only PART ...] [--out FOLDER] [--rehearse]

Prints a table, and writes it to gpu.json. `bench.compare --cuda` sets the figures beside Tapqir's.
--rehearse runs every part on the CPU with little data, to find faults before a card is at hand.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import spotfuse
from bench import workloads
from bench.compiled import LAUNCH_SHAPES, launching
from bench.workloads import SET_A, count, seconds, set_a
from harness.compiled import machine_code

MINUTES = 8  # for all the parts together
INSTRUCTIONS_PER_CLOCK, SPECIAL_PER_CLOCK = 128, 16  # of one multiprocessor, over all threads
RUNS = {"runs", "pass", "clean", "same values"}  # the targets that a rehearsal must meet
MODELS = "cosmos", "adaptive"
# Without the caching allocator every tensor has bounds of its own. Graphs need the cache.
SANITIZED = """
import sys, spotfuse, spotfuse.inference.passes, bench.workloads as w
spotfuse.inference.passes.Replayed.__call__ = lambda self: self.function()
data, device = w.set_a(aois=3, controls=2, frames=37), sys.argv[1]
spotfuse.fit(data, device, max_passes=24, model="cosmos")
spotfuse.fit(data, device, passes=24)
spotfuse.fit(spotfuse.Dataset(data.images, data.xy, data.on_target), device, passes=24)
data = w.set_a(aois=1, controls=1, frames=19)
w.likelihood(data, device, data.offset)(), w.likelihood(data, device, data.offset.with_nodes(6))()
"""
FIRST_FIT = """
import sys, time, spotfuse, bench.workloads as w
data, started = w.set_a(aois=50, controls=50, frames=int(sys.argv[3])), time.perf_counter()
spotfuse.fit(data, sys.argv[1], model=sys.argv[2])
print(time.perf_counter() - started)
"""


class Stage(NamedTuple):
    """Where the parts run, and on how much."""

    device: str = "cuda"
    frames: int = SET_A["frames"]
    large: int = 74  # times set A, which makes 50 million images

    def set_a(self, times=1):
        counts = {name: SET_A[name] * times for name in ("aois", "controls")}
        return set_a(**counts, frames=self.frames, device=self.device)


REHEARSAL = Stage("cpu", frames=12, large=2)


def _run(command, **environment):
    """Whether it passed, and its last line. A failure's whole output goes to stderr."""
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    return done.returncode == 0, done.stdout.strip().rpartition("\n")[2].strip("= ")


def tests(stage):
    """Nothing is timed, so the sanitizer runs beside them."""
    workers, on_card = str(min(8, os.cpu_count() or 1)), stage.device == "cuda"
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", workers, "--tb=short"]
    sanitizer = ["compute-sanitizer", "--kernel-name", "kns=_kernel", "--error-exitcode", "1"]
    with ThreadPoolExecutor() as pool:
        runs = {("GPU tests", "pass"): pool.submit(_run, pytest)}
        if shutil.which(sanitizer[0]) or not on_card:
            runs["compute-sanitizer memcheck", "clean"] = pool.submit(
                _run,
                [*sanitizer * on_card, sys.executable, "-c", SANITIZED, stage.device],
                PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            )
        for (what, target), run in runs.items():
            passed, last_line = run.result()
            yield what, last_line, target, passed


def first_fit(stage):
    for model in MODELS:
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-c", FIRST_FIT, stage.device, model, str(stage.frames)]
            passed, last_line = _run(command, TRITON_CACHE_DIR=empty)
        elapsed = float(last_line) if passed else math.nan
        yield f"A first fit of {model}, nothing compiled", f"{elapsed:.0f} s", "30 s", elapsed <= 30


def _card(device):
    """Its compute capability, and its multiprocessors' clocks in a second."""
    if device != "cuda":
        return 90, math.nan
    card = torch.cuda.get_device_properties(0)
    return 10 * card.major + card.minor, card.multi_processor_count * card.clock_rate * 1e3


def steps(stage):
    data, device = stage.set_a(), stage.device
    rate = count(data) / seconds(workloads.fit_step(data, device), device)
    yield "SVI step, set A", f"{rate / 1e6:.0f} M images/s", "200 M", rate >= 200e6
    small = seconds(workloads.fit_step(set_a(aois=5, controls=5, frames=500), device), device)
    yield "SVI step, 5,000 images", f"{small * 1e3:.2f} ms", "1 ms", small <= 1e-3

    (inputs, kernel), (capability, clocks) = workloads.elbo(data, device), _card(device)
    rate = count(data) / seconds(kernel, device)
    work = machine_code("image_elbo", capability, nodes=inputs.offset.nodes).per_image(inputs.side)
    limit = clocks / max(work.total() / INSTRUCTIONS_PER_CLOCK, work["MUFU"] / SPECIAL_PER_CLOCK)
    yield "`image_elbo` alone", f"{rate / 1e6:.0f} M images/s", "", True
    counts = f"{work.total():,} instructions, {work['MUFU']:,} special"
    reached = f"{rate / limit:.0%} of {limit / 1e6:.0f} M images/s ({counts})"
    yield "over its limit from instruction counts", reached, "75%", rate >= 0.75 * limit


def fits(stage):
    data, device = stage.set_a(), stage.device
    on_host = spotfuse.Dataset(data.images.cpu(), data.xy.cpu(), data.on_target.cpu(), data.offset)
    for model in MODELS:
        whole = seconds(partial(spotfuse.fit, on_host, device, model=model), device, warm_up=1)
        yield f"{model}: set A, warm, from host memory", f"{whole:.2f} s", "0.3 s", whole <= 0.3
        some = workloads.some_images(on_host, 100 * stage.frames)
        gpu, cpu = (spotfuse.fit(some, where, model=model).posterior for where in (device, "cpu"))
        gap = abs(gpu.attrs["elbo"] - cpu.attrs["elbo"]) / gpu.attrs["images"]
        equal = float((gpu["call"] == cpu["call"])[gpu["on_target"]].mean())
        yield f"{model}: ELBO against the CPU's", f"{gap:.5f} nats per image", "0.01", gap <= 0.01
        yield f"{model}: calls equal to the CPU's", f"{equal:.3%}", "99.8%", equal >= 0.998


def large(stage):
    data, on_card = stage.set_a(stage.large), stage.device == "cuda"
    for model in MODELS:
        if on_card:
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        fit = spotfuse.fit(data, stage.device, model=model)
        elapsed = time.perf_counter() - started
        each = torch.cuda.max_memory_allocated() / count(data) if on_card else math.nan
        result = f"{each:.0f} bytes each, {elapsed:.0f} s, {fit.passes} passes"
        met = each <= 1000 and fit.converged
        yield f"{model}: {count(data) / 1e6:.0f} M images", result, "1,000 bytes", met


def sweep(stage):
    """A shape counts only if it gives the usual one's values."""
    data = stage.set_a()
    _, kernel = workloads.elbo(data, stage.device)
    usual = kernel().detach()
    for shape in LAUNCH_SHAPES:
        with launching(*shape) as description:
            same = torch.allclose(kernel(), usual, rtol=2e-5, atol=0.02)
            rate = count(data) / seconds(kernel, stage.device, 0.3)
        yield f"`image_elbo`, {description}", f"{rate / 1e6:.0f} M images/s", "same values", same


# The quick timings come first, so that a run that is cut short still has them.
PARTS = {part.__name__: part for part in (first_fit, steps, sweep, fits, tests, large)}


def run_parts(names, stage):
    """One part's failure is a missed row, and costs the others nothing."""
    started = time.perf_counter()
    for name in names:
        try:
            yield from PARTS[name](stage)
        except Exception as error:
            traceback.print_exc()
            yield name, type(error).__name__, "runs", False
        torch.cuda.empty_cache()
    if set(names) == set(PARTS):
        minutes = (time.perf_counter() - started) / 60
        yield "All of the above", f"{minutes:.1f} min", f"{MINUTES} min", minutes < MINUTES


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("build/gpu"))
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("error: there is no CUDA GPU")
    stage, card = REHEARSAL, "A rehearsal on the CPU, whose figures mean nothing"
    if not options.rehearse:
        stage, card = Stage(), torch.cuda.get_device_name()
    options.out.mkdir(parents=True, exist_ok=True)
    results = {"card": card, "torch": torch.__version__, "rows": []}
    print(f"{card}, torch {results['torch']}\n\n| | measured | target |\n|---|---|---|")
    for what, measured, target, met in run_parts(options.only, stage):
        print(f"| {what} | {measured}{'' if met else ' (missed)'} | {target} |", flush=True)
        results["rows"].append({"what": what, "measured": measured, "target": target, "met": met})
        (options.out / "gpu.json").write_text(json.dumps(results, indent=1))
    missed = {row["target"] for row in results["rows"] if not row["met"]}
    sys.exit(bool(missed & RUNS if options.rehearse else missed))


if __name__ == "__main__":
    main()
