"""The kernel, its registration and the public function."""

from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels import arguments
from spotfuse.kernels.compiler import Buffer, Dual, Kernel, Lanes, log
from spotfuse.kernels.gamma import reference
from spotfuse.kernels.gamma.maths import log_unit_gamma
from spotfuse.kernels.gamma.noise import Noise


@Kernel
def gamma_kernel(shape: Buffer, index: Buffer, key: Buffer, draw: Lanes, drawn: Buffer) -> None:
    noise = Noise(key.at(0), key.at(1), index.load())(draw.to("word"))
    given = shape.load()
    log_unit = log_unit_gamma(Dual(log(given), {"shape": 1.0 / given}), noise)
    drawn.store(0, log_unit.value)
    drawn.store(1, log_unit.partials["shape"])


class _KeyedGamma(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shape: Tensor, key: Tensor, index: Tensor, draw: int, backend: str
    ) -> Any:
        drawn = shape.new_empty((2, *shape.shape), dtype=torch.float32)
        gamma_kernel(
            backend, shape.numel(), shape.float().contiguous(), index, key, float(draw), drawn
        )
        log_unit, ctx.slope = drawn.to(shape.dtype)
        return log_unit.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return cotangent * ctx.slope, None, None, None, None


def keyed_gamma(
    shape: Tensor, key: Tensor, draw: int, index: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """The log of a reparameterised Gamma draw of mean 1, for each element of `shape`.

    The noise is a function of `key` = (seed, step), the element's `index` and the number `draw`,
    which is below 2^24. Its relative accuracy is float32's.
    """
    arguments.check_key(key, shape)
    index = arguments.image_indices(index, shape.shape, shape.device)
    backend = arguments.backend_for(backend, [shape], precise=False)
    if backend == "reference":
        return reference.log_unit_gamma(shape, key, index.long().reshape(shape.shape), draw)
    return _KeyedGamma.apply(shape, key.contiguous(), index, draw, backend)
