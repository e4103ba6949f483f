"""Other people's arrays as tensors, pixels in their narrowest type, and their checksums."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from spotfuse.errors import InputError
from spotfuse.kernels.blocks import block_pixels, signed, spans

PIXEL_TYPES = (torch.uint8, torch.uint16, torch.int16, torch.int32, torch.float32)


def blocks(images: Tensor) -> Iterator[tuple[slice, slice]]:
    """(AOI, frame) slices that cover `images` in storage order, each of bounded size."""
    frames = max(block_pixels(images.device) // math.prod(images.shape[2:]), 1)
    for rows in spans(len(images), frames // images.shape[1]):
        for columns in spans(images.shape[1], frames):
            yield rows, columns


def as_tensor(array: Any, name: str) -> Tensor:
    """A tensor that shares the array's memory wherever torch can."""
    try:
        if isinstance(array, Tensor):
            tensor = array.detach()
        elif hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            tensor = torch.from_dlpack(array)
        else:
            tensor = _from_numpy(np.asarray(array))
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers") from error
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise InputError(f"{name} must be a dense array of real numbers")
    return tensor


def _from_numpy(array: np.ndarray) -> Tensor:
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:  # torch would warn of writes, and nothing here writes
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def as_pixels(images: Tensor) -> Tensor:
    """(aoi, frame, ...) in one of PIXEL_TYPES: uint16 or int32 if that is exact, else float32."""
    if images.dtype == torch.bool:
        raise InputError("images must hold camera counts, not booleans")
    if images.dtype not in PIXEL_TYPES:
        images = _narrowed(images)
    if images.is_floating_point():
        finite = [torch.stack(images[block].aminmax()).isfinite() for block in blocks(images)]
        if not torch.stack(finite).all():
            raise InputError(f"the images hold NaN or infinite pixels, {_first_nan(images)}")
    return images


def _narrowed(images: Tensor) -> Tensor:
    for dtype in (torch.uint16, torch.int32):
        narrow = torch.empty(images.shape, dtype=dtype, device=images.device)
        for block in blocks(images):
            narrow[block] = images[block]
            if not torch.equal(narrow[block].double(), images[block].double()):
                break
        else:
            return narrow
        del narrow
    return images.float()


def _first_nan(images: Tensor) -> str:
    rows, frames = next(block for block in blocks(images) if not images[block].isfinite().all())
    row, frame = (~images[rows, frames].isfinite()).nonzero()[0, :2].tolist()
    return f"first at images[{rows.start + row}, {frames.start + frame}]"


def main_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or fewer where a cgroup limits this container or cluster job."""
    limits, groups = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 names no controllers. The limit of any enclosing group holds too.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group.lstrip("/")) / name).parents:
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                file = root / "sys/fs/cgroup" / controllers / folder / name
                limits.append(int(file.read_text()))
    return min(limits)


def require_memory(size: int, what: str, device: torch.device | None = None) -> None:
    if device is not None and device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = main_memory()
    if size > total:
        raise InputError(
            f"{what} needs {size / 1e9:,.1f} GB of memory; there are {total / 1e9:.1f}"
        )


def row_checksums(array: Tensor) -> Tensor:
    """int64 (aoi,) from (aoi, frame, ...), computed where the array lies and alike on any device.

    Each is a sum of the array's 16-bit words times fixed odd weights, in wrapping integers, so a
    change in any one word changes it. They detect accidents, not forgery.
    """
    sums = torch.zeros(len(array), dtype=torch.int64, device=array.device)
    frame_weights = _weights(array.shape[1], array.device)
    word_weights = None
    for rows, frames in blocks(array):
        words = signed(array)[rows, frames].flatten(2).contiguous()
        words = words.view(torch.int16) if words.element_size() > 2 else words
        if word_weights is None:
            word_weights = _weights(words.shape[2], array.device).int()
        per_frame = words.int().mul_(word_weights).sum(2, dtype=torch.int32)
        sums[rows] += (per_frame * frame_weights[frames]).sum(1)
    return sums


def _weights(count: int, device: torch.device) -> Tensor:
    """Odd and scattered. Fingerprints in saved fits depend on these constants."""
    weights = torch.arange(1, count + 1, device=device)
    for factor in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        weights = weights * factor
        weights ^= weights >> 31
    return weights | 1
