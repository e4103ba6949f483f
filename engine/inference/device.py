"""Where a fit runs, and why."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import torch

from spotfuse import kernels, model
from spotfuse.errors import InputError
from spotfuse.inference.ranks import Ranks
from spotfuse.kernels.compiler import launch

CPU = torch.device("cpu")
OLDEST = (7, 5)


class Choice(NamedTuple):
    device: torch.device
    doubt: str = ""  # why a GPU that is there is not used

    def describe(self, ranks: int = 1) -> str:
        threads, where = torch.get_num_threads(), f" in each of {ranks} ranks" * (ranks > 1)
        if self.device.type == "cuda":
            return f"triton on {torch.cuda.get_device_name(self.device)}{where}"
        why = f", not on the GPU: {self.doubt}" * bool(self.doubt)
        return f"numba on {threads} CPU thread{'s' * (threads > 1)}{where}{why}"


def choose_device(requested: str | torch.device | None, ranks: Ranks | None = None) -> Choice:
    """By default a GPU, if it can be trusted. The ranks go to their CPUs if any one must.

    Without Triton, the CPU's fused kernels are far faster than plain PyTorch on the card.
    """
    ranks = ranks or Ranks(sharded=False)
    with ranks.together():
        device = _named(requested)
        doubt = _unsupported(device) if device.type == "cuda" else ""
        if device.type == "cuda" and not doubt and (doubt := _fault(device)) and requested:
            raise InputError(f"GPU {device.index} cannot be used: {doubt}; fit on the CPU instead")
    doubt = next(filter(None, ranks.share(doubt)), "")
    return Choice(CPU, doubt) if doubt else Choice(device)


def _named(requested: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(requested or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"device must be 'cpu' or 'cuda': {requested!r}") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu' or 'cuda': {requested!r}")
    if device.type == "cpu":
        return CPU
    if not torch.cuda.is_available():
        raise InputError("no CUDA GPU is available to this build of torch; fit on the CPU instead")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
    return torch.device("cuda", index)


def _unsupported(device: torch.device) -> str:
    if not launch.HAS_TRITON:
        return "Triton is not installed, and it runs only on Linux"
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST:
        return "its compute capability is {}.{}, and {}.{} is needed".format(*capability, *OLDEST)
    return ""


@cache
def _fault(device: torch.device) -> str:
    """A card and a build that have passed once leave a mark in Triton's cache."""
    from spotfuse.kernels.self_check import find_fault
    from spotfuse.model.cosmos.self_check import results

    card = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    digest = hashlib.sha256(repr((card, _driver(), torch.__version__, _triton())).encode())
    folders = (Path(package.__file__ or "").parent for package in (kernels, model))
    for source in sorted(each for folder in folders for each in folder.rglob("*.py")):
        digest.update(source.read_bytes())
    marks = None
    with suppress(ImportError, OSError, RuntimeError):  # the check then says what is wrong
        from triton.runtime.cache import get_cache_manager

        marks = get_cache_manager(digest.hexdigest())
    if not (marks and marks.has_file("passed")):
        if fault := find_fault(device, "triton", results):
            return fault
        if marks:
            with suppress(OSError):
                marks.put(str(card), "passed", binary=False)
    launch.CHECKED.add(device)
    return ""


def _driver() -> str:
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return ""


def _triton() -> str:
    with suppress(PackageNotFoundError):
        return version("triton")
    return ""


def describe_machine() -> Iterator[str]:
    built = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    yield f"torch   {torch.__version__}, {built}"
    yield f"Triton  {_triton() or 'not installed'}"
    yield f"driver  {_driver() or 'no NVIDIA driver was found'}"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        verdict = _unsupported(device) or _fault(device) or "its kernels agree with the reference"
        yield f"GPU {index}   {torch.cuda.get_device_name(device)}: {verdict}"
    if _driver() and not torch.cuda.is_available():
        cause = "the driver is too old for this torch, or no card is visible"
        cause = cause if torch.version.cuda else "install a CUDA build of torch"
        yield f"GPU     not usable: {cause}"
    yield f"A fit will run with {choose_device(None).describe()}."
