"""The kernel, its registration and the public function."""

from typing import Any

import torch
from torch import Tensor

from spotfuse.kernels import arguments, pixel_offset
from spotfuse.kernels.compiler import Buffer, Dual, Kernel, Lanes, limit_registers, where
from spotfuse.kernels.elbo import reference
from spotfuse.kernels.elbo.maths import Parents, elbo_of_image
from spotfuse.kernels.gamma.noise import Noise
from spotfuse.kernels.guide import column_count, spot_count, to_logit
from spotfuse.kernels.likelihood.counts import pixel_loop
from spotfuse.kernels.pixel_offset import AnyOffset
from spotfuse.kernels.registration import pull_back, register, save_jacobian, sum_to


@Kernel
def elbo_kernel(
    images: Buffer,
    target: Buffer,
    guide: Buffer,
    parents: Buffer,
    mask: Buffer,
    index: Buffer,
    key: Buffer,
    table: Buffer,
    variances: Buffer | None,
    height_std: Lanes,
    width_min: Lanes,
    width_max: Lanes,
    elbo: Buffer,
    jacobian: Buffer | None,
    *,
    side: int,
    spots: int,
    nodes: int,
    names: tuple[str, ...],  # of the parents
) -> None:
    if jacobian and spots == 2 and nodes <= 6:
        # Enough, and the most that fits 12 warps. Unasked, the assembler spills or takes 226.
        limit_registers(168)
    columns = column_count(spots)
    result = elbo_of_image(
        pixel_loop(images, table, variances, side, nodes),
        side,
        (target.load(0), target.load(1)),
        lambda column: Dual.input(column, guide.load(column)),
        spots,
        Parents(**{n: Dual.input(columns + i, parents.load(i)) for i, n in enumerate(names)}),
        Noise(key.at(0), key.at(1), index.load()),
        height_std,
        (width_min, width_max),
        gradient=jacobian is not None,
    )
    used = mask.load()
    elbo.store(0, where(used, result.value, 0.0))
    if jacobian:
        for column in range(columns + len(names)):
            jacobian.store(column, where(used, result.partials[column], 0.0))


def _outputs(guide: Tensor, parents: list[Tensor], gradient: bool) -> tuple[Tensor, Tensor]:
    *batch, columns = guide.shape
    jacobian = guide.new_empty((int(gradient), columns + len(parents), *batch), dtype=torch.float32)
    return jacobian.new_empty(batch), jacobian


def _run(
    images: Tensor,
    target: Tensor,
    guide: Tensor,  # (*batch, 2 + 8K); all else broadcasts to its batch
    parents: list[Tensor],
    mask: Tensor,
    index: Tensor | None,
    key: Tensor,
    table: Tensor,
    variances: Tensor | None,
    nodes: int,
    settings: list[float],  # height_std, width_min, width_max
    names: str,
    gradient: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:  # (*batch), and the Jacobian (1, 2 + 8K + parents, *batch)
    elbo, jacobian = _outputs(guide, parents, gradient)
    batch = elbo.shape
    elbo_kernel(
        backend,
        batch.numel(),
        arguments.pixels(images, batch),
        arguments.columns(target, batch),
        arguments.columns(guide, batch),
        arguments.stacked(parents, batch),
        arguments.flat(mask, batch).contiguous(),
        arguments.image_indices(index, batch, guide.device),
        key.contiguous(),
        table,
        variances,
        *settings,
        elbo,
        jacobian if gradient else None,
        side=images.shape[-1],
        spots=spot_count(guide),
        nodes=nodes,
        names=tuple(names.split()),
    )
    return elbo, jacobian


def _fake(*inputs: Any) -> tuple[Tensor, Tensor]:
    return _outputs(inputs[2], inputs[3], gradient=inputs[-2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shapes = [parent.shape for parent in inputs[3]]
    save_jacobian(ctx, output[1], [inputs[2], *inputs[3]], backend=inputs[-1])


def _backward(ctx: Any, cotangent: Tensor | None, _: None) -> tuple[Any, ...]:
    if cotangent is None:
        return None, None, None, [None] * len(ctx.shapes), *[None] * 10
    rows = pull_back(ctx, cotangent[None])
    count = len(ctx.shapes)
    # One long sum for all the parents, then a short one for each.
    common = arguments.batch_shape(
        batch=(1,) * cotangent.ndim, **{str(i): shape for i, shape in enumerate(ctx.shapes)}
    )
    parents = [*map(sum_to, sum_to(rows[-count:], (count, *common)), ctx.shapes)]
    return None, None, rows[:-count].movedim(0, -1), parents, *[None] * 10


operator = register("image_elbo", _run, _fake, _backward, _save)


def image_elbo(
    images: Tensor,
    target: Tensor,
    guide: Tensor,
    offset: AnyOffset,
    *,
    gain: Tensor | float,
    proximity: Tensor | float,
    pi: Tensor | float,
    lamda: Tensor | float,
    background_mean: Tensor | float,
    background_sd: Tensor | float,
    key: Tensor,
    on_target: Tensor | None = None,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    height_prior: float | tuple[Tensor, Tensor] = 10000.0,
    width_limits: tuple[float, float] = (0.75, 2.25),
    width_prior: tuple[Tensor, Tensor] | None = None,
    backend: str = "auto",
) -> Tensor:
    """One unbiased draw of each image's ELBO, as (...), with theta and m summed out.

    `images` are (..., P, P), `target` (..., 2) is x and y, and `guide` (..., 2 + 8K) is packed as
    `ImageGuide.pack` does. The other tensors are (...). Batch axes broadcast.

    The noise is a function of `key`, an int64 (seed, step), and of each image's `index`, which
    defaults to its place in the batch. Steps 2n and 2n + 1 are an antithetic pair.
    `height_prior` is the scale of a HalfNormal, or a Gamma's (mean, shape). Widths are uniform
    within their limits, or with `width_prior` an AffineBeta's (mean, size).

    The gradient is unbiased too, but leaves out terms whose mean is zero, so it is not the
    derivative of this one draw. The result is float64 if `guide` is, and float32 otherwise.
    """
    arguments.check_images(images)
    arguments.check_constant(images=images, target=target)
    arguments.check_guide(guide, key)
    if target.shape[-1:] != (2,):
        raise ValueError(f"target must have shape (..., 2), not {tuple(target.shape)}")
    if not 0 < width_limits[0] < width_limits[1]:
        raise ValueError(f"width_limits must be positive and ascending: {width_limits}")
    if not isinstance(height_prior, tuple) and not height_prior > 0:
        raise ValueError(f"height_prior must be a positive scale or (mean, shape): {height_prior}")
    given = {"gain": gain, "proximity": proximity, "pi": pi, "lamda": lamda}
    given |= {"background_mean": background_mean, "background_sd": background_sd}
    learned: dict[str, Tensor] = {}
    if isinstance(height_prior, tuple):
        learned |= {"height_mean": height_prior[0], "height_shape": height_prior[1]}
    if width_prior:
        learned |= {"width_mean": width_prior[0], "width_size": width_prior[1]}
    given |= learned | {"guide": guide, "target": target, "key": key}
    flags = {"on_target": on_target, "mask": mask, "index": index}
    given |= {name: flag for name, flag in flags.items() if flag is not None}
    on = {name: arguments.on_device(name, value, images) for name, value in given.items()}
    shapes = {name: value.shape for name, value in on.items() if name != "key"}
    shapes |= {"images": images.shape[:-2], "guide": guide.shape[:-1], "target": target.shape[:-1]}
    batch = arguments.batch_shape(**shapes, **pixel_offset.batch_shapes(offset))

    log_mean = on["background_mean"].log()
    named = {
        "gain": on["gain"],
        "proximity": on["proximity"],
        "pi_logit": arguments.pi_logit(on["pi"], on_target),
        "lamda": on["lamda"],
        "background_log_mean": log_mean,
        "background_log_shape": 2 * (log_mean - on["background_sd"].log()),
    }
    named |= {
        name.replace("_", "_log_"): on[name].log() for name in learned if name != "width_mean"
    }
    if width_prior:
        named["width_logit"] = to_logit(on["width_mean"], *width_limits)
    height_std = 1.0 if isinstance(height_prior, tuple) else float(height_prior)
    mask = images.new_ones((), dtype=torch.bool) if mask is None else mask.bool()
    given_too = mask, index, key, height_std, width_limits, backend
    return elbo_given_parents(images, target, guide.expand(*batch, -1), offset, named, *given_too)


def elbo_given_parents(
    images: Tensor,
    target: Tensor,
    guide: Tensor,
    offset: AnyOffset,
    named: dict[str, Tensor],
    mask: Tensor,
    index: Tensor | None,
    key: Tensor,
    height_std: float,
    width_limits: tuple[float, float],
    backend: str = "auto",
) -> Tensor:
    """`image_elbo` with no checks, of `Parents` by name. All broadcasts to the guide's batch."""
    named = {name: named[name] for name in Parents._fields if name in named}  # for one build
    batch, parents = guide.shape[:-1], list(named.values())
    precise = guide.dtype == torch.float64
    backend = arguments.backend_for(backend, [guide, *parents], precise)
    if backend == "reference":
        used = arguments.flat(mask, batch)
        pixels, camera = pixel_offset.for_reference(images, offset, batch)
        elbo = reference.image_elbo(
            pixels,
            arguments.flat(target.double(), batch, 1),
            arguments.flat(guide.double(), batch, 1).where(used[:, None], 0.0),
            {n: arguments.flat(v.double(), batch).where(used, 1.0) for n, v in named.items()},
            arguments.image_indices(index, batch, images.device).long(),
            key,
            camera,
            height_std,
            width_limits,
        )
        elbo = elbo.where(used, 0.0).reshape(batch).to(torch.float64 if precise else torch.float32)
        return _of_counts(elbo, images, offset, mask)
    pixels, *tables = pixel_offset.for_kernels(images, offset, batch)
    elbo = operator(
        pixels,
        target,
        guide,
        parents,
        mask,
        index,
        key,
        *tables,
        [float(height_std), float(width_limits[0]), float(width_limits[1])],
        " ".join(named),
        torch.is_grad_enabled() and any(p.requires_grad for p in (guide, *parents)),
        backend,
    )[0]
    return _of_counts(elbo, images, offset, mask)


def _of_counts(elbo: Tensor, images: Tensor, offset: AnyOffset, mask: Tensor) -> Tensor:
    jacobian = pixel_offset.log_jacobian(images, offset)
    return elbo + jacobian * mask if isinstance(jacobian, Tensor) else elbo
