"""The processes that share one data set. Alone, every exchange is the identity."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as distributed
from torch import Tensor

from spotfuse.data import fingerprint
from spotfuse.errors import InputError
from spotfuse.kernels import Offset


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise ConnectionError(f"lost contact with another rank ({cause})") from error


class Ranks:
    def __init__(self, sharded: bool) -> None:
        if sharded and not distributed.is_initialized():
            raise InputError("sharded=True needs torch.distributed.init_process_group() first")
        self.size = distributed.get_world_size() if sharded else 1
        self.rank = distributed.get_rank() if sharded else 0

    def add_up(self, tensor: Tensor) -> None:
        if self.size > 1:
            with _exchange():
                distributed.all_reduce(tensor)

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with _exchange():
                distributed.all_gather_object(values, value)
        return values

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and just its own on the others."""
        values = [value] * (self.size if self.rank == 0 else 1)
        if self.size > 1:
            with _exchange():
                distributed.gather_object(value, values if self.rank == 0 else None, dst=0)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for every rank. Bad input or a failed write on one is an InputError on them all."""
        cause = None
        try:
            yield
        except (InputError, OSError) as error:
            if self.size == 1 or isinstance(error, ConnectionError):
                raise
            cause = str(error)
        for found in self.share(cause):
            if found is not None:
                raise InputError(found)

    def fingerprint(self, digests: list[bytes], offset: Offset) -> str:
        """The whole data set's, from the digests of this rank's AOIs."""
        return fingerprint(self.share(b"".join(digests)), offset)
