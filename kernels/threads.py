"""Share a CPU's cores between torch's threads and the kernels' own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

_LENT: ContextVar[int] = ContextVar("threads lent to the kernels", default=0)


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
