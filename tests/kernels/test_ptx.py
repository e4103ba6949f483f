"""The kernels' own tests, on the code that a GPU would get. See `ptx_machine`."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

HERE = Path(__file__).parent
QUICK = {
    "test_likelihood.py": "(no_pixel_above and not exact) or (among_the_offsets_bins and gapped)",
    "test_elbo.py": "(every_gradient and nodes) or large_seeds or masked_image",
    "test_counts.py": "agrees and maps",
    "test_theta.py": "theta_probs",
    "test_evidence.py": "agrees and dead",
    "test_chain.py": "derivatives",
    "test_steps.py": "formula",
    "test_search.py": "agrees and 5",
    "test_compiler.py": "generated and (seed0 or seed1 or seed2)",
}
LONG = (
    "(dim_to_bright or float32s_range or dent) and not exact or every_pixel_type or signed_pixels"
)
MODEL_KERNELS = """
import gc, torch
from spotfuse.kernels.compiler import Kernel
from spotfuse.model.cosmos.self_check import results

def run():
    return [value.detach() for _, value in results(torch.device("cpu"), "numba")]

expected = run()
import tests.ptx_machine
for each in gc.get_objects():
    if type(each) is Kernel:
        each._compiled.clear()
torch.testing.assert_close(found := run(), expected, rtol=1e-3, atol=1e-4)
assert not all(map(torch.equal, found, expected))
"""
OVERRUN = """
import tests.ptx_machine, torch
from spotfuse.kernels.compiler import Kernel

@Kernel
def copy(source, target):
    target.store(0, source.load())

copy("numba", 5, torch.ones(5), target := torch.zeros(5))
print(target.tolist())
copy("numba", 5, torch.ones(4), target)
"""


def run(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("file", "cases"),
    [*QUICK.items(), pytest.param("test_likelihood.py", LONG, marks=pytest.mark.slow)],
    ids=[*QUICK, "long"],
)
def test_the_tolerances_hold_in_ptx(file, cases):
    chosen = "-m", "not gpu", "-k", cases, HERE / file
    done = run("-m", "pytest", "-qrs", "-p", "tests.ptx_machine", *chosen)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout and "skipped" not in done.stdout, done.stdout


def test_the_models_own_kernels_agree_in_ptx():
    done = run("-c", MODEL_KERNELS)
    assert done.returncode == 0, done.stderr


def test_an_unknown_instruction_is_a_failure():
    done = run(
        "-c", "from tests.ptx_machine import Warp; Warp(0, [], []).compute(['sin', 'f32'], '')"
    )
    assert "NotImplementedError" in done.stderr and "sin" in done.stderr


def test_a_read_past_a_tensor_is_caught():
    done = run("-c", OVERRUN)
    assert done.stdout == "[1.0, 1.0, 1.0, 1.0, 1.0]\n", done.stderr
    assert "outside every argument" in done.stderr
