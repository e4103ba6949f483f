"""The kernel, its registration and the public function."""

from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels import arguments, pixel_offset
from spotfuse.kernels.compiler import Buffer, Kernel
from spotfuse.kernels.likelihood import reference
from spotfuse.kernels.likelihood.counts import pixel_loop
from spotfuse.kernels.likelihood.maths import Spot
from spotfuse.kernels.pixel_offset import AnyOffset
from spotfuse.kernels.registration import pull_back, register, save_jacobian, sum_to


@Kernel
def log_prob_kernel(
    images: Buffer,
    parameters: Buffer,  # background, gain, then K each of height, width, x and y
    table: Buffer,
    variances: Buffer | None,
    log_prob: Buffer,
    jacobian: Buffer | None,
    *,
    side: int,
    spots: int,
    nodes: int,
) -> None:
    loaded = [parameters.load(column) for column in range(2 + 4 * spots)]
    values, gradients = pixel_loop(images, table, variances, side, nodes)(
        loaded[0],
        [Spot(*loaded[2 + k :: spots]) for k in range(spots)],
        loaded[1],
        [{pattern: 1.0} for pattern in range(2**spots) if jacobian],
    ).evaluate()
    for pattern, value in enumerate(values):
        log_prob.store(pattern, value)
        if jacobian:
            by = gradients[pattern]
            fields = [
                by.spots[k][i] if k in by.spots else 0 for i in range(4) for k in range(spots)
            ]
            for column, slope in enumerate([by.background, by.gain, *fields]):
                jacobian.store(pattern * len(loaded) + column, slope)


def _outputs(images: Tensor, parameters: list[Tensor], gradient: bool) -> tuple[Tensor, Tensor]:
    spots, batch = parameters[2].shape[-1], images.shape[:-2]
    shapes = (2**spots, *batch), (2**spots if gradient else 0, 2 + 4 * spots, *batch)
    return tuple(images.new_empty(shape, dtype=torch.float32) for shape in shapes)  # type: ignore[return-value]


def _run(
    images: Tensor,  # (*batch, P, P)
    parameters: list[Tensor],  # background, gain, height, width, x, y
    table: Tensor,
    variances: Tensor | None,
    nodes: int,
    gradient: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:  # (2^K, *batch), and the Jacobian (2^K, 2 + 4K, *batch)
    log_prob, jacobian = _outputs(images, parameters, gradient)
    batch = images.shape[:-2]
    rows = [*parameters[:2], *(row for field in parameters[2:] for row in field.unbind(-1))]
    log_prob_kernel(
        backend,
        batch.numel(),
        arguments.pixels(images, batch),
        arguments.stacked(rows, batch),
        table,
        variances,
        log_prob,
        jacobian if gradient else None,
        side=images.shape[-1],
        spots=parameters[2].shape[-1],
        nodes=nodes,
    )
    return log_prob, jacobian


def _fake(images: Tensor, parameters: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    return _outputs(images, parameters, gradient=rest[-2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shapes = [parameter.shape for parameter in inputs[1]]
    save_jacobian(ctx, output[1], inputs[1], backend=inputs[-1])


def _backward(ctx: Any, cotangent: Tensor | None, _: None) -> tuple[Any, ...]:
    if cotangent is None:
        return None, [None] * len(ctx.shapes), *[None] * 5
    rows = pull_back(ctx, cotangent)
    gradients = [rows[0], rows[1], *rows[2:].unflatten(0, (4, -1)).movedim(1, -1)]
    return None, [*map(sum_to, gradients, ctx.shapes)], *[None] * 5


operator = register("image_log_prob", _run, _fake, _backward, _save)


def image_log_prob(
    images: Tensor,
    background: Tensor | float,
    height: Tensor,
    width: Tensor,
    x: Tensor,
    y: Tensor,
    gain: Tensor | float,
    offset: AnyOffset,
    *,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """log p(image | m) for all 2^K patterns, as (..., 2^K). Bit k of the last index is m_k.

    `images` are (..., P, P); `background`, `gain` and `mask` are (...); `height`, `width`, `x`
    and `y` are (..., K). Batch axes broadcast. x is the column and y the row, counted from 0.
    `offset` is an `Offset`, for Gamma pixels, or a `PixelOffset`, for Poisson ones.
    Pixels at or below the lowest offset are skipped, and an image whose mask is False gives 0.
    The result is float64 if the background or a spot parameter is, and float32 otherwise.
    """
    arguments.check_images(images)
    arguments.check_constant(images=images)
    given = {"height": height, "width": width, "x": x, "y": y}
    precise = any(getattr(p, "dtype", None) == torch.float64 for p in (background, *given.values()))
    background = arguments.on_device("background", background, images)
    gain = arguments.on_device("gain", gain, images)
    spot = [arguments.on_device(name, value, images) for name, value in given.items()]
    counts = {name: field.shape[-1:] for name, field in zip(given, spot, strict=True)}
    if len(set(counts.values())) != 1 or spot[0].ndim == 0:
        listed = ", ".join(f"{name} {tuple(p.shape)}" for name, p in zip(given, spot, strict=True))
        raise ValueError(f"spot parameters must all have shape (..., K): {listed}")
    arguments.check_spot_count(spot[0].shape[-1])
    batch = arguments.batch_shape(
        images=images.shape[:-2],
        background=background.shape,
        gain=gain.shape,
        mask=() if mask is None else mask.shape,
        **pixel_offset.batch_shapes(offset),
        **{name: field.shape[:-1] for name, field in zip(given, spot, strict=True)},
    )
    if mask is not None:  # harmless stand-ins, so that a NaN under the mask reaches no gradient
        background, gain = background.where(mask, 1.0), gain.where(mask, 1.0)
        spot = [field.where(mask[..., None], 1.0) for field in spot]

    parameters = [background, gain, *spot]
    backend = arguments.backend_for(backend, parameters, precise)
    if backend == "reference":
        single = not precise and images.device.type == "mps"  # which has no float64
        working = [p.to(torch.float32 if single else torch.float64) for p in parameters]
        background, gain = (arguments.flat(p, batch) for p in working[:2])
        height, width, x, y = (arguments.flat(field, batch, 1) for field in working[2:])
        pixels, camera = pixel_offset.for_reference(images, offset, batch)
        log_prob = reference.image_log_prob(pixels, background, height, width, x, y, gain, camera)
        log_prob = log_prob.reshape(*batch, log_prob.shape[-1])
        log_prob = log_prob if precise else log_prob.float()
    else:
        gradient = torch.is_grad_enabled() and any(p.requires_grad for p in parameters)
        pixels, *tables = pixel_offset.for_kernels(images, offset, batch)
        log_prob = operator(pixels.expand(*batch, -1, -1), parameters, *tables, gradient, backend)
        log_prob = log_prob[0].movedim(0, -1)
    if isinstance(jacobian := pixel_offset.log_jacobian(images, offset), Tensor):
        log_prob = log_prob + jacobian[..., None]
    return log_prob if mask is None else log_prob.where(mask[..., None], 0.0)
