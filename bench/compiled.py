"""The Triton kernels' instructions, registers and time to compile. It needs no GPU.

python -m bench.compiled
"""

import os
import tempfile
import time
from contextlib import contextmanager
from unittest.mock import patch

from harness.compiled import compile_kernel, kernels, machine_code
from spotfuse.kernels.compiler import triton_backend

# Each thread takes one image. The shapes: images a program, warps, and a cap on registers.
# The first is `image_elbo`'s own.
LAUNCH_SHAPES = [(32, 1, 168), (32, 1, 255), (32, 1, 128), (64, 2, 168), (128, 4, 168)]
NOT_IN_A_FIT = {"image_log_prob", "pull_back of every pattern", "image_elbo without gradients"}


@contextmanager
def launching(lanes, warps, cap):
    """Compile and run with this launch shape. Gives its description."""
    with patch.dict(triton_backend.LAUNCH, LANES=lanes, num_warps=warps, maxnreg=cap):
        yield f"{lanes} images on {warps} warp{'s' * (warps > 1)}, at most {cap} registers"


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
