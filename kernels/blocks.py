"""Divide work: into blocks, and between torch's threads and the kernels' own."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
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


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """The caller's helpers. Not Numba's pool, whose OpenMP runtime changes torch's thread count."""

    def begin() -> None:
        torch.get_num_threads()  # a thread's first call sets its count, and would undo the limit
        _openmp().limit(limits=1)
        _LENT.set(threads)

    return ThreadPoolExecutor(threads - 1, "spotfuse", begin)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def share_out(work: Callable[[Item], Result], items: Iterable[Item], most: int = 0) -> list[Result]:
    """On at `most` so many of the kernels' threads, this one included. Calls may nest: nobody
    waits for a helper that has not begun."""
    jobs = deque(enumerate(partial(work, item) for item in items))
    results: list[Any] = [None] * len(jobs)

    def drain() -> None:
        try:
            while job := _take(jobs):
                results[job[0]] = job[1]()
        finally:
            jobs.clear()

    threads = kernel_threads()
    helpers = [_pool(threads).submit(drain) for _ in range(min(most or threads, len(jobs)) - 1)]
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def _take(jobs: deque) -> Any:
    try:
        return jobs.popleft()
    except IndexError:  # another thread may take the last one at any time
        return None


def side_by_side(
    work: Callable[[Item], Result], blocks: Iterable[Item], device: torch.device
) -> list[Result]:
    """`work` for each block. On a CPU each thread takes whole blocks, so that torch's small
    operations between the kernels leave no core idle."""
    if device.type != "cpu":
        return list(map(work, blocks))
    with cores_for_kernels():
        return share_out(torch.set_grad_enabled(torch.is_grad_enabled())(work), blocks)
