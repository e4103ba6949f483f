"""Compile the Triton kernels without a GPU, and read the machine code."""

import math
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

from spotfuse.kernels.chain.operator import KERNELS as CHAIN
from spotfuse.kernels.compiler import triton_backend
from spotfuse.kernels.elbo.maths import Parents
from spotfuse.kernels.elbo.operator import elbo_kernel
from spotfuse.kernels.evidence.layout import CELLS
from spotfuse.kernels.evidence.operator import evidence_kernel
from spotfuse.kernels.gamma.operator import gamma_kernel
from spotfuse.kernels.likelihood.operator import log_prob_kernel
from spotfuse.kernels.natural_step import natural_step_kernel
from spotfuse.kernels.pixel_offset import PER_IMAGE, PER_PIXEL
from spotfuse.kernels.registration import pull_back_kernel
from spotfuse.kernels.search.operator import search_kernel
from spotfuse.kernels.theta.operator import theta_kernel
from spotfuse.model.adaptive.exposure import EDGES
from spotfuse.model.cosmos.compact import parents_kernel
from spotfuse.model.cosmos.updates import background_step_kernel, follow_kernel
from spotfuse.model.optimiser import global_step_kernel
from spotfuse.model.variables import global_variables

F32, U16, I32, I64 = torch.float32, torch.uint16, torch.int32, torch.int64
ELBO_ARGUMENTS = (U16, F32, F32, F32, torch.bool, I32, I64, F32, None, float, float, float, F32)
REGISTERS_PER_SCHEDULER, SCHEDULERS = 16384, 4  # of one multiprocessor, from sm_80 to sm_90


def kernels(side=14, spots=2, nodes=4):
    """Every kernel by name, with the argument types and settings that a fit gives it."""
    guide = {"side": side, "spots": spots}
    image = guide | {"nodes": nodes}
    elbo = image | {"names": Parents._fields[:6]}
    patterns = {"outputs": 2**spots, "inputs": 2 + 4 * spots}
    counts = (F32, *ELBO_ARGUMENTS[1:8], F32, *ELBO_ARGUMENTS[9:], F32)
    parents = {"names": tuple(global_variables(frozenset({"height", "width"})))}
    chain = {"edges": EDGES, "cells": CELLS, "groups": tuple(range(len(EDGES)))}
    return {
        "image_log_prob": (log_prob_kernel, (U16, F32, F32, None, F32, F32), image),
        "image_log_prob of counts": (log_prob_kernel, (F32,) * 6, image | {"nodes": PER_IMAGE}),
        "image_elbo": (elbo_kernel, (*ELBO_ARGUMENTS, F32), elbo),
        "image_elbo without gradients": (elbo_kernel, (*ELBO_ARGUMENTS, None), elbo),
        "image_elbo of counts": (elbo_kernel, counts, elbo | {"nodes": PER_PIXEL}),
        "pull_back": (pull_back_kernel, (F32,) * 3, {"outputs": 1, "inputs": 8 + 8 * spots}),
        "pull_back of every pattern": (pull_back_kernel, (F32,) * 3, patterns),
        "theta_probs": (theta_kernel, (F32, F32, I32, I32, I64, float, float, F32), guide),
        "image_evidence": (
            evidence_kernel,
            (U16, F32, float, float, float, None, F32, F32),
            guide | {"spots": spots + 1, "layout": 0},
        ),
        "image_evidence of counts": (
            evidence_kernel,
            (F32, F32, float, float, float, F32, F32, F32),
            guide | {"spots": spots + 1, "layout": PER_PIXEL},
        ),
        "forward_backward": (CHAIN[F32], (F32, F32, I32, *[F32] * 4, float, None, F32, F32), chain),
        "keyed_gamma": (gamma_kernel, (F32, I32, I64, float, F32), {}),
        "natural_step": (natural_step_kernel, (F32,) * 3, guide),
        "follow_proximity": (follow_kernel, (F32, F32, F32, torch.bool, F32), {"spots": spots}),
        "match_spots": (search_kernel, (U16, *[F32] * 3, *[float] * 3, F32), {"side": side}),
        "draw_parents": (
            parents_kernel,
            (F32, F32, F32, I64, F32, *[float] * 3, F32, F32),
            parents,
        ),
        "step of the globals": (global_step_kernel, (F32,) * 5, {}),
        "step of the backgrounds": (
            background_step_kernel,
            (F32, F32, I64, F32, F32, float, float, F32),
            {},
        ),
    }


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
