"""Kernels as torch operators: registration, and the backward pass from a saved Jacobian."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spotfuse.kernels.compiler import Buffer, Kernel

_LIBRARY = torch.library.Library("spotfuse", "DEF")


def register(
    name: str,
    body: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> Any:
    """Not `custom_op`, whose first call spends over a second importing torch's compiler."""
    schema = torch.library.infer_schema(body, mutates_args=(), op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"spotfuse::{name}", fake, lib=_LIBRARY)
    if backward:
        torch.library.register_autograd(
            f"spotfuse::{name}", backward, setup_context=save, lib=_LIBRARY
        )
    return getattr(torch.ops.spotfuse, name).default


@Kernel
def pull_back_kernel(
    cotangent: Buffer, jacobian: Buffer, gradient: Buffer, *, outputs: int, inputs: int
) -> None:
    weights = [cotangent.load(output) for output in range(outputs)]
    for i in range(inputs):
        gradient.store(i, sum(w * jacobian.load(o * inputs + i) for o, w in enumerate(weights)))


def _contract(cotangent: Tensor, jacobian: Tensor, backend: str) -> Tensor:
    outputs, inputs, *batch = jacobian.shape
    gradient = jacobian.new_empty((inputs, *batch))
    tensors = (cotangent.float().contiguous(), jacobian.contiguous(), gradient)
    pull_back_kernel(backend, gradient[0].numel(), *tensors, outputs=outputs, inputs=inputs)
    return gradient


_pull_back = register("pull_back", _contract, lambda _, jac, __: jac.new_empty(jac.shape[1:]))


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "spotfuse's kernels have no second derivative: pass backend='reference' for one"
        )


def save_jacobian(ctx: Any, jacobian: Tensor, inputs: Sequence[Tensor], backend: str) -> None:
    """The `inputs` are kept only so that a second derivative in any of them raises."""
    ctx.backend = backend
    ctx.mark_non_differentiable(jacobian)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(jacobian, *inputs)


def pull_back(ctx: Any, cotangent: Tensor) -> Tensor:
    """(inputs, ...) from the cotangent (outputs, ...) and the Jacobian (outputs, inputs, ...)."""
    jacobian, *inputs = ctx.saved_tensors
    gradient = _pull_back(cotangent.detach(), jacobian, ctx.backend)
    if torch.is_grad_enabled():  # create_graph=True
        return _NoSecondDerivative.apply(gradient, cotangent, *inputs)
    return gradient


def _sum(values: Tensor, axes: list[int]) -> Tensor:
    if values.device.type != "cpu":
        return values.sum(axes, keepdim=True, dtype=torch.float64).contiguous()
    # torch splits a sum between its threads, so its rounding depends on how many there are.
    total = values.detach().numpy().sum(tuple(axes), dtype=np.float64, keepdims=True)
    return torch.from_numpy(total).contiguous()


def _fake_sum(values: Tensor, axes: list[int]) -> Tensor:
    shape = [1 if axis in axes else size for axis, size in enumerate(values.shape)]
    return values.new_empty(shape, dtype=torch.float64)


def _keep_shape(ctx: Any, inputs: tuple[Tensor, list[int]], output: Tensor) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


def _spread(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return gradient.to(ctx.dtype).expand(ctx.shape), None


_ordered_sum = register("ordered_sum", _sum, _fake_sum, _spread, _keep_shape)


def sum_to(values: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Undo a broadcast from `shape`, in float64 and in an order that threads do not change."""
    padded = (1,) * (values.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(values.shape) if size != padded[axis]]
    return (_ordered_sum(values, axes) if axes else values).reshape(shape)
