"""Compile the Triton kernels without a GPU, and read the machine code.

python -m bench.compiled
"""

import math
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import triton

from spotfuse.kernels.compiler import triton_backend
from spotfuse.kernels.elbo.maths import Parents
from spotfuse.kernels.elbo.operator import elbo_kernel
from spotfuse.kernels.gamma.operator import gamma_kernel
from spotfuse.kernels.likelihood.operator import log_prob_kernel
from spotfuse.kernels.natural_step import natural_step_kernel
from spotfuse.kernels.registration import pull_back_kernel
from spotfuse.kernels.theta.operator import theta_kernel
from spotfuse.model.cosmos.follow import follow_kernel

F32, U16, I32, I64 = torch.float32, torch.uint16, torch.int32, torch.int64
ELBO_ARGUMENTS = (U16, F32, F32, F32, torch.bool, I32, I64, F32, float, float, float, F32)
# Each thread takes one image. The shapes: images a program, warps, and a cap on registers.
# The first is `image_elbo`'s own.
LAUNCH_SHAPES = [(32, 1, 168), (32, 1, 255), (32, 1, 128), (64, 2, 168), (128, 4, 168)]
NOT_IN_A_FIT = {"image_log_prob", "pull_back of every pattern", "image_elbo without gradients"}
REGISTERS_PER_SCHEDULER, SCHEDULERS = 16384, 4  # of one multiprocessor, from sm_80 to sm_90


def kernels(side=14, spots=2, nodes=4):
    """Every kernel by name, with the argument types and settings that a fit gives it."""
    guide = {"side": side, "spots": spots}
    image = guide | {"nodes": nodes}
    elbo = image | {"names": Parents._fields[:6]}
    patterns = {"outputs": 2**spots, "inputs": 2 + 4 * spots}
    return {
        "image_log_prob": (log_prob_kernel, (U16, F32, F32, F32, F32), image),
        "image_elbo": (elbo_kernel, (*ELBO_ARGUMENTS, F32), elbo),
        "image_elbo without gradients": (elbo_kernel, (*ELBO_ARGUMENTS, None), elbo),
        "pull_back": (pull_back_kernel, (F32,) * 3, {"outputs": 1, "inputs": 8 + 8 * spots}),
        "pull_back of every pattern": (pull_back_kernel, (F32,) * 3, patterns),
        "theta_probs": (theta_kernel, (F32, F32, I32, I32, I64, float, float, F32), guide),
        "keyed_gamma": (gamma_kernel, (F32, I32, I64, float, F32), {}),
        "natural_step": (natural_step_kernel, (F32,) * 3, guide),
        "follow_proximity": (follow_kernel, (F32,) * 3, {"spots": spots}),
    }


@contextmanager
def launching(lanes, warps, cap):
    """Compile and run with this launch shape. Gives its description."""
    with patch.dict(triton_backend.LAUNCH, LANES=lanes, num_warps=warps, maxnreg=cap):
        yield f"{lanes} images on {warps} warp{'s' * (warps > 1)}, at most {cap} registers"


@dataclass
class MachineCode:
    registers: int
    spilled_bytes: int
    per_pixel: Counter  # instructions by opcode, for ordinary images that need no table row
    once: Counter  # outside the pixel loops

    @property
    def resident_warps(self):
        """On one multiprocessor. A thread's registers come in eights."""
        return REGISTERS_PER_SCHEDULER // (32 * 8 * math.ceil(self.registers / 8)) * SCHEDULERS

    def per_image(self, side):
        return self.once + Counter({op: n * side**2 for op, n in self.per_pixel.items()})


def _jumps(instructions):
    """(from, to) of every branch."""
    found = ((at, re.search(r"BRA.* (0x[0-9a-f]+)", text)) for at, text in instructions)
    return [(at, int(jump[1], 16)) for at, jump in found if jump]


def _split_at_loops(instructions):
    """The shortest pixel loop less what it can skip, and all that lies outside every loop."""
    loops = [range(to, at + 1) for at, to in _jumps(instructions) if to < at]
    reads = [at for at, text in instructions if "LDG.E.U16" in text]
    shortest = min((loop for loop in loops if any(at in loop for at in reads)), key=len)
    skipped = [range(at + 1, to) for at, to in _jumps(instructions) if at in shortest and to > at]

    def outside(spans):
        return [(at, text) for at, text in instructions if not any(at in span for span in spans)]

    inner = [text for at, text in outside(skipped) if at in shortest]
    return inner, [text for _, text in outside(loops)]


def _opcodes(texts):
    return Counter(re.sub(r"^@!?U?P\d+ +", "", text).split()[0].split(".")[0] for text in texts)


def compile_kernel(name, capability=90, **sizes):
    kernel, signature, settings = kernels(**sizes)[name]
    recording = kernel.record("triton", signature, **settings)
    return triton_backend.compile_for(capability, recording)


def machine_code(name, capability=90, **sizes):
    """Of a kernel that reads pixels."""
    compiled = compile_kernel(name, capability, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage, code = (
            subprocess.check_output([tool, flag, cubin], text=True)
            for flag in ("-res-usage", "-sass")
        )
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", code)
    instructions = [(int(address, 16), text) for address, text in lines]
    return MachineCode(
        int(re.search(r"REG:(\d+)", usage)[1]),
        int(re.search(r"STACK:(\d+)", usage)[1]),
        *map(_opcodes, _split_at_loops(instructions)),
    )


def seconds_to_compile_a_fit(**sizes):
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, TRITON_CACHE_DIR=empty):
        started = time.perf_counter()
        for name in kernels().keys() - NOT_IN_A_FIT:
            compile_kernel(name, **sizes)
        return time.perf_counter() - started


def main():
    def row(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def figures(code):
        counts = code.per_pixel.total(), code.per_pixel["MUFU"], code.once.total()
        return *counts, code.registers, code.spilled_bytes, code.resident_warps

    columns = "a pixel", "special", "once", "registers", "spilled bytes", "resident warps"
    row("", *columns)
    row("---", *["--:"] * len(columns))
    for name in ("image_log_prob", "image_elbo"):
        for nodes in (1, 3, 4, 6):
            row(
                f"`{name}`, {nodes} node{'s' * (nodes > 1)}",
                *figures(machine_code(name, nodes=nodes)),
            )
    for shape in LAUNCH_SHAPES[1:]:
        with launching(*shape) as description:
            row(f"`image_elbo`, 4 nodes, {description}", *figures(machine_code("image_elbo")))
    print()
    for side, spots in ((14, 2), (50, 4)):
        seconds = seconds_to_compile_a_fit(side=side, spots=spots)
        print(f"A fit's kernels compile in {seconds:.1f} s at K = {spots}, P = {side}.")


if __name__ == "__main__":
    main()
