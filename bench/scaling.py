"""Time and peak memory of `fit` on the CPU, at set A's size and at ten times that.

python -m bench.scaling [--times 10] [--model cosmos]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import spotfuse
from bench.workloads import SET_A, count, set_a

# VmHWM, since getrusage would report the parent's peak. Linux only.
CHILD = """
import json, re, sys, time
import spotfuse.api.fitter, spotfuse.files, numba
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
imported = peak()
data = spotfuse.load(sys.argv[1])
started = time.perf_counter()
fit = spotfuse.fit(data, "cpu", model=sys.argv[2])
seconds = time.perf_counter() - started
print(json.dumps({"seconds": seconds, "bytes": peak() - imported, "passes": fit.passes}))
"""


def measure(times, model, **changes):
    data = set_a(aois=SET_A["aois"] * times, controls=SET_A["controls"] * times, **changes)
    data.truth = None
    with tempfile.TemporaryDirectory() as folder:
        path, images = Path(folder, "data.nc"), count(data)
        spotfuse.save(data, path)
        del data
        found = subprocess.check_output([sys.executable, "-c", CHILD, path, model])
    return json.loads(found) | {"images": images}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--model", default="adaptive")
    times, model = vars(parser.parse_args()).values()
    measure(1, model, frames=40)  # compiles, with the rule that set A's offset needs
    print("| images | passes | seconds | bytes per image above the import's |\n|--:|--:|--:|--:|")
    runs = []
    for size in (1, times):
        runs.append(run := measure(size, model))
        each = run["bytes"] / run["images"]
        print(
            f"| {run['images']:,} | {run['passes']} | {run['seconds']:.1f} | {each:,.0f} |",
            flush=True,
        )
    growth = {name: runs[1][name] / runs[0][name] for name in ("seconds", "bytes")}
    print(f"\nTime grows {growth['seconds']:.1f} times and memory {growth['bytes']:.1f}.")
    print(f"The targets are {1.1 * times:g} times, and 1,200 bytes per image.")
    sys.exit(max(growth.values()) > 1.1 * times or runs[0]["bytes"] > 1200 * runs[0]["images"])


if __name__ == "__main__":
    main()
