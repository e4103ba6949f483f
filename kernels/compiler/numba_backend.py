"""Compile a recording with Numba, keep it in Numba's disk cache, and run it on threads."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from spotfuse.kernels.blocks import kernel_threads, share_out
from spotfuse.kernels.compiler import vector_code
from spotfuse.kernels.compiler.disk_cache import compile_cached
from spotfuse.kernels.compiler.recording import Argument, Source

SMALLEST_SHARE = 512  # images; waking a thread for fewer takes longer than it saves
SHARES_PER_THREAD = 24  # at most; a thread waits for about half a share at the end
_PENDING: dict[str, Source] = {}


@intrinsic(prefer_literal=True)
def _recorded_code(typing: Any, digest: Any, addresses: Any, *bounds: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        recording = _PENDING[digest.literal_value].record()
        table = context.make_array(addresses)(context, builder, arguments[1]).data
        count, start, stop = (builder.extract_value(arguments[2], i) for i in range(3))
        vector_code.Translator(builder, recording, table, count).emit(start, stop)

    return numba.void(digest, addresses, numba.types.StarArgTuple.from_types(bounds)), generate


def _compile(source: Source) -> Callable[..., None]:
    # Numba watches only this file, so the name carries all else that decides the code.
    if (content := source.identity) is None:
        recording = source.record()
        content = repr((recording.steps, recording.signature, recording.scratch))
        content += Path(vector_code.__file__).read_text("utf-8")
    digest = hashlib.sha256(content.encode()).hexdigest()[:24]

    def run_images(addresses: Any, count: int, start: int, stop: int) -> None:
        _recorded_code(digest, addresses, count, start, stop)

    run_images.__qualname__ = f"kernel_{digest}"
    _PENDING[digest] = source
    try:
        return compile_cached(run_images, "void(i8[::1], i8, i8, i8)")
    finally:
        del _PENDING[digest]


def build(source: Source) -> Callable[..., None]:
    run_images = _compile(source)
    real = np.float64 if source.real == torch.float64 else np.float32

    def run(count: int, arguments: Sequence[Argument], work_each: int = 1) -> None:
        numbers = np.array([v if isinstance(v, float | int) else 0 for v in arguments], real)
        addresses = np.array(
            [
                value.data_ptr() if isinstance(value, torch.Tensor) else numbers[slot:].ctypes.data
                for slot, value in enumerate(arguments)
            ],
            np.int64,
        )
        threads = max(1, min(kernel_threads(), count * work_each // SMALLEST_SHARE))
        shares = min(threads * SHARES_PER_THREAD, 2 * count * work_each // SMALLEST_SHARE + 1)
        share = -(-count // (shares * vector_code.WIDTH)) * vector_code.WIDTH

        # The default holds the memory, which a Ctrl-C in the caller would free mid-kernel.
        def work(start: int, in_use: object = (arguments, numbers)) -> None:
            run_images(addresses, count, start, min(start + share, count))

        share_out(work, range(0, count, share), threads)

    return run
