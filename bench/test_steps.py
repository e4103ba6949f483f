"""The SVI step over many shapes of data: none may fall off a cliff.

pytest bench/test_steps.py -s      SPOTFUSE_REAL_DATA=data.tpqr adds a real data set
"""

import os

import pytest

import spotfuse
from bench import workloads
from spotfuse.inference.device import choose_device

DEVICE = choose_device(None).device.type
PIXELS = 20e6 if DEVICE == "cpu" else 130e6
CASES = {
    "set A": {},
    "constant offset": {"offset": 90},
    "two channels": {"channels": 2},
    "dim: background 10, gain 5": {"background": 10, "gain": 5, "height": 500},
    "dim: background 40, gain 7": {"background": 40, "gain": 7, "height": 1000},
    "bright: background 5,000, gain 2": {"background": 5000, "gain": 2, "height": 8000},
    "P = 5": {"side": 5},
    "P = 9": {"side": 9},
    "P = 25": {"side": 25},
    "P = 50": {"side": 50},
    "K = 1": {"spots": 1},
    "K = 3": {"spots": 3},
    "K = 4": {"spots": 4},
}
# A term is one pixel, pattern and node. The draws weigh more on small images, as do the parts
# that no node shares on a constant offset.
CLIFF = 4


@pytest.fixture(scope="module")
def times():
    rows = {}
    yield rows
    print("\n\n| data | nodes | M images/s | ns per pixel, pattern and node |\n|---|--:|--:|--:|")
    for name, (nodes, rate, per_term) in rows.items():
        print(f"| {name} | {nodes} | {rate / 1e6:.2f} | {per_term * 1e9:.2f} |")


def measure(benchmark, times, name, data, spots):
    step = workloads.fit_step(data, DEVICE, spots=spots)
    benchmark.pedantic(lambda: (step(), workloads.wait(DEVICE)), rounds=9, warmup_rounds=2)
    nodes = step.__self__.workload.inputs.offset.nodes
    per_image = benchmark.stats["median"] / workloads.count(data)
    times[name] = nodes, 1 / per_image, per_image / (data.side**2 * 2**spots * nodes)
    assert times[name][2] < CLIFF * times.get("set A", times[name])[2]


@pytest.mark.parametrize("name", CASES)
def test_step(benchmark, times, name):
    case = {"side": 14, "spots": 2, "channels": 1} | CASES[name]
    aois = max(1, round(PIXELS / case["side"] ** 2 / case["channels"] / 790 / 2))
    data = workloads.set_a(aois=aois, controls=aois, **case)
    measure(benchmark, times, name, data, case["spots"])


@pytest.mark.skipif("SPOTFUSE_REAL_DATA" not in os.environ, reason="no real data set was named")
def test_step_on_real_data(benchmark, times):
    data = spotfuse.load(os.environ["SPOTFUSE_REAL_DATA"])
    # Repeated, so that Pyro's fixed cost weighs as it does in the other rows.
    copies = max(1, round(PIXELS / data.images.numel()))
    tensors = (
        each.repeat(copies, *[1] * (each.ndim - 1))
        for each in (data.images, data.xy, data.on_target)
    )
    measure(benchmark, times, "real data", spotfuse.Dataset(*tensors, data.offset), 2)
