"""Checks and layout that the operators share. None of it reads a tensor's values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from spotfuse.kernels.compiler import choose_backend
from spotfuse.kernels.guide import MOST_SPOTS, column_count, spot_count

LARGEST_SIDE = 64
PIXEL_DTYPES = (torch.uint8, torch.uint16, torch.int16, torch.int32, torch.int64, torch.float32)


def check_images(images: Tensor) -> None:
    if images.ndim < 2 or images.shape[-1] != images.shape[-2]:
        raise ValueError(f"images must have shape (..., P, P), not {tuple(images.shape)}")
    if not 1 <= images.shape[-1] <= LARGEST_SIDE:
        raise ValueError(f"images must be 1 to {LARGEST_SIDE} pixels wide: {images.shape[-1]}")


def check_spot_count(spots: int) -> None:
    if not 1 <= spots <= MOST_SPOTS:
        raise ValueError(f"K, the spots per image, must be 1 to {MOST_SPOTS}: {spots}")


def check_guide(guide: Tensor, key: Tensor) -> None:
    if guide.ndim == 0 or guide.shape[-1] != column_count(spot_count(guide)):
        raise ValueError(f"guide must have shape (..., 2 + 8K), not {tuple(guide.shape)}")
    check_spot_count(spot_count(guide))
    check_key(key, guide)


def check_key(key: Tensor, like: Tensor) -> None:
    if key.shape != (2,) or key.dtype != torch.int64 or key.device != like.device:
        raise ValueError(f"key must be an int64 tensor of (seed, step) on {like.device}")


def check_constant(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"there is no gradient for {name}, which are data: detach them")


def on_device(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float64, device=like.device)
    if value.device != like.device and not (value.ndim == 0 and value.device.type == "cpu"):
        raise ValueError(f"{name} is on {value.device}, but the other tensors on {like.device}")
    return value.to(like.device)


def batch_shape(**shapes: Sequence[int]) -> torch.Size:
    """What the arguments' batch axes broadcast to."""
    axes = max(len(shape) for shape in shapes.values())
    batch = [1] * axes
    for shape in shapes.values():
        for axis, size in enumerate(shape, axes - len(shape)):
            if size != 1 and batch[axis] not in (1, size):
                listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
                raise ValueError(f"the batch shapes do not broadcast: {listed}")
            batch[axis] = batch[axis] if size == 1 else size
    return torch.Size(batch)


def pi_logit(pi: Tensor, on_target: Tensor | None) -> Tensor:
    """The kernels take the logit, because 1 - pi can round to 0 in float32."""
    logit = pi.logit(eps=torch.finfo(pi.dtype).eps / 2).where(pi == pi.clamp(0, 1), math.nan)
    return logit if on_target is None else logit.where(on_target, -math.inf)


def backend_for(requested: str, parameters: Sequence[Tensor], precise: bool) -> str:
    """The kernels are float32 and reverse-mode. The reference does the rest."""
    chosen = choose_backend(parameters[0].device, requested)
    if precise and requested not in ("auto", "reference"):
        raise ValueError(f"the {requested} back end is float32, but the parameters are float64")
    forward_mode = not torch.compiler.is_compiling() and any(
        unpack_dual(parameter).tangent is not None for parameter in parameters
    )
    return "reference" if precise or forward_mode else chosen


def kernel_backend(requested: str, like: Tensor) -> str:
    """For the optimiser's kernels, which have no reference."""
    backend = choose_backend(like.device, requested)
    if backend == "reference":
        raise ValueError(f"this kernel needs a CPU, or a GPU that Triton supports: {like.device}")
    return backend


def flat(tensor: Tensor, batch: Sequence[int], event_axes: int = 0) -> Tensor:
    """(images, ...) from a tensor that broadcasts to (*batch, ...)."""
    event = tensor.shape[tensor.ndim - event_axes :]
    return tensor.expand((*batch, *event)).reshape(-1, *event)


def pixels(images: Tensor, batch: Sequence[int]) -> Tensor:
    """As the kernels read them. Contiguous camera counts are not copied."""
    return flat(images if images.dtype in PIXEL_DTYPES else images.float(), batch, 2).contiguous()


def columns(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    """float32 (c, *batch) from (..., c), without a copy if it is stored that way."""
    return tensor.float().expand((*batch, -1)).movedim(-1, 0).contiguous()


def writable_columns(tensor: Tensor) -> Tensor:
    """`columns`, for a kernel that works in place."""
    rows = tensor.detach().movedim(-1, 0)
    if rows.dtype != torch.float32 or not rows.is_contiguous():
        raise ValueError("to be changed in place, a guide must be float32, stored column by column")
    return rows


def stacked(tensors: Sequence[Tensor], batch: Sequence[int]) -> Tensor:
    """float32 (len(tensors), *batch)."""
    rows = tensors[0].new_empty((len(tensors), *batch), dtype=torch.float32)
    for row, tensor in zip(rows, tensors, strict=True):
        row.copy_(tensor)
    return rows


def image_indices(index: Tensor | None, batch: Sequence[int], device: torch.device) -> Tensor:
    if index is None:
        return torch.arange(torch.Size(batch).numel(), dtype=torch.int32, device=device)
    return flat(index, batch).int().contiguous()
