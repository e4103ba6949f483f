"""Divide work: into blocks, and between torch's threads and the kernels' own."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

_LENT: ContextVar[int] = ContextVar("threads lent to the kernels", default=0)

# A fork copies OpenMP's pool without its threads, for which torch would then wait for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
if multiprocessing.parent_process() and multiprocessing.get_start_method() == "fork":
    torch.set_num_threads(1)  # this module was first imported in the worker


def block_pixels(device: torch.device) -> int:
    """What stays in a CPU's cache, or keeps a GPU busy."""
    return 1 << 26 if device.type == "cuda" else 1 << 19


def spans(count: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def signed(images: torch.Tensor) -> torch.Tensor:
    """The same bits in a type that torch can index, fill and compare for equality."""
    return images.view(torch.int16) if images.dtype == torch.uint16 else images


def kernel_threads() -> int:
    return _LENT.get() or torch.get_num_threads()


@cache
def _openmp() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def cores_for_kernels() -> Iterator[None]:
    """Run torch's operations on this thread alone, for work that is nearly all kernels. After
    each parallel operation torch's threads would spin for milliseconds, on the kernels' cores."""
    token = _LENT.set(kernel_threads())
    try:
        with _openmp().limit(limits=1):  # unlike torch.set_num_threads, only for this thread
            yield
    finally:
        _LENT.reset(token)
