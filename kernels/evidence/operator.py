"""The kernel, its registration and the public function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotfuse.kernels import arguments, pixel_offset
from spotfuse.kernels.compiler import Buffer, Kernel, Lanes
from spotfuse.kernels.evidence import reference
from spotfuse.kernels.evidence.layout import CELLS, SHARES, Measurement, Parameters
from spotfuse.kernels.evidence.maths import Dark, ImageEvidence
from spotfuse.kernels.histogram import Histogram
from spotfuse.kernels.likelihood.counts import read_variances
from spotfuse.kernels.likelihood.maths import Spot
from spotfuse.kernels.pixel_offset import PER_PIXEL, AnyOffset
from spotfuse.kernels.registration import register

GIVEN, FOUND = len(Parameters._fields), 1 + len(Measurement._fields)


@Kernel
def evidence_kernel(
    images: Buffer,
    parameters: Buffer,  # `Parameters`, then each fitted spot's height, width, x and y
    lowest: Lanes,
    mean: Lanes,
    variance: Lanes,
    variances: Buffer | None,  # in its place
    likelihood: Buffer,
    found: Buffer,
    *,
    side: int,
    spots: int,
    layout: int,
) -> None:
    given = Parameters(*map(parameters.load, range(GIVEN)))
    fitted = [Spot(*(parameters.load(GIVEN + 4 * k + i) for i in range(4))) for k in range(spots)]
    read = read_variances(variances, side, layout) if variances else lambda _: variance
    evidence = ImageEvidence(
        images, side, Dark(lowest, mean, read, bool(variances), layout == PER_PIXEL), given, fitted
    )
    log_scale, measurement = evidence.evaluate(likelihood)
    for column, value in enumerate([log_scale, *measurement]):
        found.store(column, value)


def _outputs(images: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch = images.shape[:-2]
    likelihood = images.new_empty((len(SHARES), 1 + CELLS, *batch), dtype=torch.float32)
    return likelihood, likelihood.new_empty((FOUND, *batch))


def _run(
    images: Tensor,
    parameters: list[Tensor],
    offset: list[float],
    variances: Tensor | None,
    layout: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    outputs, batch = _outputs(images), images.shape[:-2]
    tensors = arguments.pixels(images, batch), arguments.stacked(parameters, batch)
    settings = {"side": images.shape[-1], "spots": (len(parameters) - GIVEN) // 4, "layout": layout}
    evidence_kernel(backend, batch.numel(), *tensors, *offset, variances, *outputs, **settings)
    return outputs


operator = register("image_evidence", _run, _outputs)


class Evidence(NamedTuple):
    likelihood: Tensor  # (..., 4, 1 + 81), over that of the image's best explanation
    log_scale: Tensor  # (...): the log of that best, over no spot near the target
    measurement: Measurement  # each (...)


@torch.no_grad()
def image_evidence(
    images: Tensor,
    target: Tensor,
    offset: AnyOffset,
    *,
    gain: Tensor | float,
    background_mean: Tensor | float,
    background_sd: Tensor | float,
    width: Tensor | float,
    jitter: Tensor | float,
    height_prior: tuple[Any, Any],
    nonspecific_prior: tuple[Any, Any] | None = None,
    cell: Tensor | float | None = None,
    spots: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> Evidence:
    """The likelihood of each image under 4 x 82 explanations, heights and places integrated out.

    Along the first of those axes, the target is bound for none, under half, over half or all of
    the exposure. Along the second there is no nonspecific spot, or one in a cell of a 9 x 9 grid
    about the target, row by row. A `cell`'s side is 0.55 widths unless it is given.

    `images` are (..., P, P) and `target` (..., 2). A specific spot lies about the target with the
    sd `jitter`. The priors are Gammas' (mean, shape), and by default the same for both kinds.
    `spots` (..., K, 4) are the height, width, x and y of spots that were fitted, nearest the target
    first. The first is integrated afresh, so give it the height 0 to keep them all. The other
    tensors are (...), and batch axes broadcast. Where `mask` is False all explanations are alike.

    There is no gradient. The result is float64 if `target` is, and float32 otherwise.
    """
    arguments.check_images(images)
    if target.shape[-1:] != (2,):
        raise ValueError(f"target must have shape (..., 2), not {tuple(target.shape)}")
    if spots is not None and (spots.ndim < 2 or spots.shape[-1] != 4):
        raise ValueError(f"spots must have shape (..., K, 4), not {tuple(spots.shape)}")
    values = [gain, background_mean, background_sd, *target.unbind(-1), jitter, width]
    values += [0.55 * width if cell is None else cell, *height_prior]
    named: dict[str, Any] = dict(
        zip(Parameters._fields, [*values, *(nonspecific_prior or height_prior)], strict=True)
    )
    fitted: list[Any] = [] if spots is None else [each.unbind(-1) for each in spots.unbind(-2)]
    for k, spot in enumerate(fitted + [(0.0, 1.0, 0.0, 0.0)] * (2 - len(fitted))):
        named |= {f"spots[{k}, {i}]": field for i, field in enumerate(spot)}
    named = {name: arguments.on_device(name, value, images) for name, value in named.items()}
    shapes = {name: value.shape for name, value in named.items()}
    shapes |= {"images": images.shape[:-2], "mask": () if mask is None else mask.shape}
    batch = arguments.batch_shape(**shapes, **pixel_offset.batch_shapes(offset))
    parameters = list(named.values())

    precise = target.dtype == torch.float64
    backend = arguments.backend_for(backend, parameters, precise)
    if backend == "reference":
        rows = torch.stack([arguments.flat(each.double(), batch) for each in parameters])
        outputs = reference.image_evidence(*pixel_offset.for_reference(images, offset, batch), rows)
        likelihood, found = (
            each.reshape(*each.shape[:-1], *batch).to(torch.float64 if precise else torch.float32)
            for each in outputs
        )
    else:
        camera: list[Any] = [[offset.lowest, offset.mean, offset.variance], None, 0]
        if not isinstance(offset, Histogram):
            images, _, *variances = pixel_offset.for_kernels(images, offset, batch)
            camera = [[offset.lowest, 0.0, 0.0], *variances]
        likelihood, found = operator(images.expand(*batch, -1, -1), parameters, *camera, backend)
    if mask is not None:
        likelihood.masked_fill_(~mask, 1.0)
        found.masked_fill_(~mask, 0.0)
    return Evidence(likelihood.movedim((0, 1), (-2, -1)), found[0], Measurement(*found[1:]))
