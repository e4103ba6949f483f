"""Test, time and tune on a GPU, offline.

python -m bench.gpu [--only PART ...] [--out FOLDER]

Prints a table, and writes it to gpu.json. `bench.compare --cuda` sets the figures beside Tapqir's.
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
from pathlib import Path

import torch

import spotfuse
from bench import workloads
from bench.compiled import LAUNCH_SHAPES, launching
from bench.workloads import count, seconds, set_a
from harness.compiled import machine_code

MINUTES = 8  # for all the parts together
INSTRUCTIONS_PER_CLOCK, SPECIAL_PER_CLOCK = 128, 16  # of one multiprocessor, over all threads
# Without the caching allocator every tensor has bounds of its own. Graphs need the cache.
SANITIZED = """
import spotfuse, spotfuse.inference.passes, bench.workloads as w
spotfuse.inference.passes.Replayed.__call__ = lambda self: self.function()
spotfuse.fit(w.set_a(aois=3, controls=2, frames=37), "cuda", passes=24, model="cosmos")
spotfuse.fit(w.set_a(aois=3, controls=2, frames=37), "cuda", passes=24)
data = w.set_a(aois=1, controls=1, frames=19)
w.likelihood(data, "cuda", data.offset)(), w.likelihood(data, "cuda", data.offset.with_nodes(6))()
"""
FIRST_FIT = """
import time, spotfuse, bench.workloads as w
data, started = w.set_a(aois=50, controls=50), time.perf_counter()
spotfuse.fit(data, "cuda", model="cosmos")
print(time.perf_counter() - started)
"""


def _run(command, **environment):
    """Whether it passed, and its last line. A failure's whole output goes to stderr."""
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    return done.returncode == 0, done.stdout.strip().rpartition("\n")[2].strip("= ")


def tests():
    """Nothing is timed, so the sanitizer runs beside them."""
    workers = str(min(8, os.cpu_count() or 1))
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", workers, "--tb=short"]
    sanitizer = ["compute-sanitizer", "--kernel-name", "kns=_kernel", "--error-exitcode", "1"]
    with ThreadPoolExecutor() as pool:
        runs = {("GPU tests", "pass"): pool.submit(_run, pytest)}
        if shutil.which(sanitizer[0]):
            runs["compute-sanitizer memcheck", "clean"] = pool.submit(
                _run,
                [*sanitizer, sys.executable, "-c", SANITIZED],
                PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            )
        for (what, target), run in runs.items():
            passed, last_line = run.result()
            yield what, last_line, target, passed


def first_fit():
    with tempfile.TemporaryDirectory() as empty:
        passed, last_line = _run([sys.executable, "-c", FIRST_FIT], TRITON_CACHE_DIR=empty)
    elapsed = float(last_line) if passed else math.nan
    yield "A first `fit`, with nothing compiled", f"{elapsed:.0f} s", "30 s", elapsed <= 30


def steps():
    data = set_a(device="cuda")
    rate = count(data) / seconds(workloads.fit_step(data, "cuda"), "cuda")
    yield "SVI step, set A", f"{rate / 1e6:.0f} M images/s", "200 M", rate >= 200e6
    small = seconds(workloads.fit_step(set_a(aois=5, controls=5, frames=500), "cuda"), "cuda")
    yield "SVI step, 5,000 images", f"{small * 1e3:.2f} ms", "1 ms", small <= 1e-3

    inputs, kernel = workloads.elbo(data, "cuda")
    rate, card = count(data) / seconds(kernel, "cuda"), torch.cuda.get_device_properties(0)
    code = machine_code("image_elbo", 10 * card.major + card.minor, nodes=inputs.offset.nodes)
    clocks = card.multi_processor_count * card.clock_rate * 1e3
    work = code.per_image(inputs.side)
    limit = clocks / max(work.total() / INSTRUCTIONS_PER_CLOCK, work["MUFU"] / SPECIAL_PER_CLOCK)
    yield "`image_elbo` alone", f"{rate / 1e6:.0f} M images/s", "", True
    floor = (
        f"{limit / 1e6:.0f} M images/s ({work.total():,} instructions, {work['MUFU']:,} special)"
    )
    yield "its limit from instruction counts", f"{floor}: {rate / limit:.0%} reached", "", True


def fits():
    data = set_a(device="cuda")
    on_host = spotfuse.Dataset(data.images.cpu(), data.xy.cpu(), data.on_target.cpu(), data.offset)
    whole = seconds(lambda: spotfuse.fit(on_host, "cuda", model="cosmos"), "cuda", warm_up=1)
    yield "`fit`, set A, warm, from host memory", f"{whole:.2f} s", "3 s", whole <= 3
    adaptive = seconds(lambda: spotfuse.fit(on_host, "cuda"), "cuda", warm_up=1)
    yield "the same with the adaptive model", f"{adaptive:.2f} s", "", True
    gpu, cpu = (
        spotfuse.fit(workloads.some_images(on_host, 80_000), where, model="cosmos")
        for where in ("cuda", "cpu")
    )
    gap = abs(gpu.elbo - cpu.elbo) / gpu.posterior.attrs["images"]
    equal = float(
        (gpu.posterior["call"] == cpu.posterior["call"])[gpu.posterior["on_target"]].mean()
    )
    yield "GPU and CPU fits: ELBO", f"{gap:.5f} nats per image", "0.01", gap <= 0.01
    yield "GPU and CPU fits: calls equal", f"{equal:.3%}", "99.8%", equal >= 0.998


def large():
    data = set_a(aois=24_450, controls=38_850, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    fit = spotfuse.fit(data, "cuda", model="cosmos")
    elapsed, each = time.perf_counter() - started, torch.cuda.max_memory_allocated() / count(data)
    result = f"{each:.0f} bytes each, {elapsed:.0f} s, {fit.passes} passes"
    yield f"{count(data) / 1e6:.0f} M images", result, "1,000 bytes", each <= 1000 and fit.converged


def sweep():
    """A shape counts only if it gives the usual one's values."""
    data = set_a(device="cuda")
    _, kernel = workloads.elbo(data, "cuda")
    usual = kernel().detach()
    for shape in LAUNCH_SHAPES:
        with launching(*shape) as description:
            same = torch.allclose(kernel(), usual, rtol=2e-5, atol=0.02)
            rate = count(data) / seconds(kernel, "cuda", 0.3)
        yield f"`image_elbo`, {description}", f"{rate / 1e6:.0f} M images/s", "same values", same


# The quick timings come first, so that a run that is cut short still has them.
PARTS = {part.__name__: part for part in (first_fit, steps, sweep, fits, tests, large)}


def run_parts(names):
    """One part's failure is a missed row, and costs the others nothing."""
    started = time.perf_counter()
    for name in names:
        try:
            yield from PARTS[name]()
        except Exception as error:
            traceback.print_exc()
            yield name, type(error).__name__, "", False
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
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: there is no CUDA GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    results = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": []}
    print(f"{results['card']}, torch {results['torch']}\n\n| | measured | target |\n|---|---|---|")
    for what, measured, target, met in run_parts(options.only):
        print(f"| {what} | {measured}{'' if met else ' (missed)'} | {target} |", flush=True)
        results["rows"].append({"what": what, "measured": measured, "target": target, "met": met})
        (options.out / "gpu.json").write_text(json.dumps(results, indent=1))
    sys.exit(not all(row["met"] for row in results["rows"]))


if __name__ == "__main__":
    main()
