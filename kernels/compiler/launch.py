"""Choose a back end, and compile and run a kernel on it."""

import hashlib
import inspect
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels.compiler.recording import (
    ACTIVE,
    Argument,
    Buffer,
    Recording,
    Signature,
    Source,
    record,
)

BACKENDS = ("triton", "numba", "reference")
HAS_TRITON = torch.version.cuda is not None and find_spec("triton") is not None
CHECKED: set[torch.device] = set()  # cards whose kernels a fit has compared with the reference
_COMPILING = threading.Lock()


def _triton_supports(device: torch.device) -> bool:
    return HAS_TRITON and (torch.cuda.get_device_capability(device)[0] >= 8 or device in CHECKED)


def choose_backend(device: torch.device, requested: str = "auto") -> str:
    """The fastest back end for float32 tensors on this device, unless one is requested."""
    if requested == "numba" and device.type != "cpu":
        raise ValueError(f"the numba back end needs CPU tensors, not {device.type} ones")
    if requested in BACKENDS:
        return requested
    if requested != "auto":
        raise ValueError(f"backend must be auto or one of {', '.join(BACKENDS)}: {requested!r}")
    if device.type == "cpu":
        return "numba"
    return "triton" if device.type == "cuda" and _triton_supports(device) else "reference"


@cache
def _digest(package: str) -> str:
    files = sorted(Path(import_module(package).__path__[0]).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Kernel:
    """A function over `Lanes`, compiled once for each set of dtypes and keyword settings.

    Its positional arguments arrive as a `Buffer` for a contiguous tensor, `Lanes` for a Python
    float, and None for None.
    """

    def __init__(self, function: Callable[..., None], real: torch.dtype = torch.float32) -> None:
        self.function, self.real = function, real
        self._compiled: dict[Any, Callable[..., None]] = {}

    def record(self, backend: str, signature: Signature, **settings: Any) -> Recording:
        name, names = self.function.__name__, list(inspect.signature(self.function).parameters)
        recording = Recording(
            name, names, signature, has_special_units=backend == "triton", real=self.real
        )
        token = ACTIVE.set(recording)
        try:
            arguments: list[Any] = [None] * len(signature)
            for slot, dtype in enumerate(signature):
                if isinstance(dtype, torch.dtype):
                    arguments[slot] = Buffer(slot, names[slot], dtype)
                elif dtype is float:
                    arguments[slot] = record("scalar", "float", detail=(slot,))
            self.function(*arguments, **settings)
            recording.finish()
        finally:
            ACTIVE.reset(token)
        return recording

    def _identity(self, key: Any) -> str | None:
        """For spotfuse's own kernels, whose code their layer and this one decide."""
        module, name = self.function.__module__, self.function.__qualname__
        if not module.startswith(("spotfuse.kernels.", "spotfuse.model.")):
            return None
        layers = "spotfuse.kernels", ".".join(module.split(".")[:2])
        return repr(([*map(_digest, layers)], module, name, self.real, key))

    def __call__(
        self, backend: str, count: int, *arguments: Argument, work_each: int = 1, **settings: Any
    ) -> None:
        """Run on `count` lanes, each with the work of `work_each` images."""
        if count == 0:
            return
        if not all(value.is_contiguous() for value in arguments if isinstance(value, Tensor)):
            raise TypeError(f"{self.function.__name__} needs contiguous tensors")
        signature = tuple(
            value.dtype if isinstance(value, Tensor) else None if value is None else float
            for value in arguments
        )
        key = (backend, signature, *settings.items())
        if key not in self._compiled:
            self._compile(key, backend, signature, settings)
        self._compiled[key](count, arguments, work_each)

    def _compile(self, key: Any, backend: str, signature: Signature, settings: dict) -> None:
        with _COMPILING:
            if key not in self._compiled:  # another thread may have been first
                build = import_module(f"{__package__}.{backend}_backend").build
                recording = cache(partial(self.record, backend, signature, **settings))
                self._compiled[key] = build(Source(recording, self.real, self._identity(key)))
