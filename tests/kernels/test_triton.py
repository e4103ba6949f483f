"""The Triton kernels without a GPU: run by the interpreter, and compiled for real cards."""

import os
import subprocess
import sys

import interpreted
import pytest

pytest.importorskip("triton")
compiled = pytest.importorskip("harness.compiled")

QUICK = [
    *("tapqir-p9_k1-compressed", "log_prob-low-pixels", "elbo", "theta_probs", "keyed_gamma"),
    *("forward_backward", "natural_step", "follow_proximity"),
]


def interpret(names):
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, interpreted.__file__, *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"passed {name}" for name in names], done.stderr


def test_every_kernel_in_the_interpreter():
    interpret(QUICK)


@pytest.mark.slow
def test_the_other_cases_in_the_interpreter():
    interpret([name for name in interpreted.CHECKS if name not in QUICK])


@pytest.mark.parametrize("name", ["image_log_prob", "image_elbo"])
def test_the_image_kernels_compile_with_no_spills(name):
    code = compiled.machine_code(name, 90)
    assert code.resident_warps >= 12 and code.spilled_bytes == 0


@pytest.mark.parametrize("name", compiled.kernels())
def test_every_kernel_compiles_for_the_oldest_card(name):
    """The PTX tests compile them for sm_90."""
    assert compiled.compile_kernel(name, 75).asm["cubin"].startswith(b"\x7fELF")
