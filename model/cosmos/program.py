"""The model and its guide in Pyro: site by site, and with each image's sites fused."""

from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import InferDict
from torch import Tensor

from spotfuse.kernels import ImageGuide, image_elbo, sum_to
from spotfuse.kernels.blocks import signed
from spotfuse.kernels.elbo.reference import presence_rate
from spotfuse.model.distributions import AffineBeta, Gamma, HalfNormal, SpotImage
from spotfuse.model.inputs import Inputs
from spotfuse.model.optimiser import global_guide
from spotfuse.model.variables import VARIABLES, global_variables

ENUMERATE: InferDict = {"enumerate": "parallel"}
BACKGROUND_SD_FLOOR = 0.2  # in standard errors of one image's background
only_where: Any = poutine.mask  # whose annotation refuses a plain tensor


class Plates:
    """The plates `aois`, `frames` and `channels`, at dims -3, -2 and -1, and their minibatch."""

    def __init__(
        self, inputs: Inputs, aoi_batch: int | None = None, frame_batch: int | None = None
    ) -> None:
        aois, frames, channels = inputs.usable.shape
        self.aois = self._plate("aois", aois, aoi_batch, -3)
        self.frames = self._plate("frames", frames, frame_batch, -2)
        self.channels = self._plate("channels", channels, None, -1)

    @staticmethod
    def _plate(name: str, size: int, batch: int | None, dim: int) -> Any:
        if batch is not None and batch < 1:
            raise ValueError(f"a minibatch needs at least 1 of the {name}: {batch}")
        batch = batch and min(batch, size)
        return pyro.plate(name, size, subsample_size=batch, dim=dim, device="cpu")

    def of_aois(self, tensor: Tensor) -> Tensor:
        return _pick(tensor, self.aois, 0)

    def of_images(self, tensor: Tensor) -> Tensor:
        return _pick(self.of_aois(tensor), self.frames, 1)


def _pick(tensor: Tensor, plate: Any, axis: int) -> Tensor:
    if plate.subsample_size == plate.size:
        return tensor
    picked = signed(tensor).index_select(axis, plate.indices.to(tensor.device))
    return picked.view(torch.uint16) if tensor.dtype == torch.uint16 else picked


class Parents(NamedTuple):
    """Everything above an image. `heights` is a learned height prior's (mean, shape)."""

    gain: Tensor
    proximity: Tensor
    pi: Tensor
    lamda: Tensor
    heights: tuple[Tensor, ...] | None
    background_mean: Tensor
    background_sd: Tensor


def _learned(values: dict[str, Tensor], name: str) -> tuple[Tensor, ...] | None:
    return tuple(value for n, value in values.items() if VARIABLES[n].learns == name) or None


def prior_arguments(name: str, inputs: Inputs) -> list[Tensor]:
    def argument(given: Any) -> Tensor:
        if callable(given):
            return given(inputs)
        return inputs.number(getattr(inputs.priors, given) if isinstance(given, str) else given)

    return [*map(argument, VARIABLES[name].prior[1:])]


def _sample_parents(inputs: Inputs, plates: Plates) -> dict[str, Tensor]:
    def sample(name: str) -> Tensor:
        family, given = VARIABLES[name].prior[0], prior_arguments(name, inputs)
        if family == "HalfNormal":
            return pyro.sample(name, HalfNormal(*given))
        return pyro.sample(name, getattr(dist, family)(*given, validate_args=False))

    variables = global_variables(inputs.learned)
    values = {name: sample(name) for name, v in variables.items() if v.scope == "global"}
    with plates.channels:
        values |= {name: sample(name) for name, v in variables.items() if v.scope == "channel"}
        with plates.aois, only_where(mask=plates.of_aois(inputs.aoi_frames) > 0):
            return values | {name: sample(name) for name in ("background_mean", "background_sd")}


def parent_model(inputs: Inputs, plates: Plates) -> Parents:
    """The sites above an image, in float64.

    Global: `gain`, `proximity`. Each channel: `pi`, `lamda`, and those of any learned prior, such
    as `height_prior_mean` and `height_prior_shape`. Each AOI: `background_mean`, `background_sd`.
    """
    values: dict[str, Any] = _sample_parents(inputs, plates)
    values["heights"] = _learned(values, "height")
    return Parents(**{name: values[name] for name in Parents._fields})


def parent_guide(inputs: Inputs, plates: Plates) -> None:
    """`parent_model`'s sites, from the parameters `q_NAME` for each global, and `q_aois`."""
    for name, variable in global_variables(inputs.learned).items():
        factor = global_guide(name, inputs.param(name), inputs)
        if variable.scope == "channel":
            with plates.channels:
                pyro.sample(name, factor)
        else:
            pyro.sample(name, factor)
    point = background_point(plates.of_aois(inputs.param("aois")), inputs.param("gain"), inputs)
    with plates.channels, plates.aois:
        for name, value in point.items():
            pyro.sample(name, dist.Delta(value, validate_args=False))


def background_sd_floor(mean: Any, gain: Any, side: Any) -> Any:
    """The best sd is 0 for a steady background, where the arithmetic breaks and b freezes."""
    return (mean * gain).sqrt() * (BACKGROUND_SD_FLOOR / side)


def background_point(q_aois: Tensor, q_gain: Tensor, inputs: Inputs) -> dict[str, Tensor]:
    """Each AOI's background, from the logs of its mean and of its sd less the floor."""
    mean, excess = q_aois.exp().unbind(-1)
    floor = background_sd_floor(mean.detach(), q_gain.detach()[0].exp(), inputs.side)
    return {"background_mean": mean, "background_sd": floor + excess}


def model(inputs: Inputs, aoi_batch: int | None = None, frame_batch: int | None = None) -> None:
    """cosmos, site by site, for `TraceEnum_ELBO(max_plate_nesting=3)`.

    After `parent_model`'s sites, each image has `background`, `theta` (0 with no specific spot, or
    else that spot's number), for k from 1 to K `m_k`, `height_k`, `width_k`, `x_k` and `y_k`, and
    the observed `image`.
    """
    plates, number = Plates(inputs, aoi_batch, frame_batch), inputs.number
    spots, reach, above = inputs.spots, inputs.reach, _sample_parents(inputs, plates)
    heights = _learned(above, "height")
    height_prior = Gamma(*heights) if heights else HalfNormal(number(inputs.priors.height_std))
    narrowest, widest = map(number, inputs.priors.width_limits)
    width_prior: Any = dist.Uniform(narrowest, widest, validate_args=False)
    if widths := _learned(above, "width"):
        width_prior = AffineBeta(widths[0], widths[1], narrowest, widest)

    usable = plates.of_images(inputs.usable)
    with plates.aois, plates.frames, plates.channels, only_where(mask=usable):
        mean, sd = above["background_mean"], above["background_sd"]
        background = pyro.sample("background", Gamma(mean, (mean / sd) ** 2))
        bound = above["pi"] * plates.of_aois(inputs.may_bind)[:, None, None]  # z is summed out
        chances = torch.stack([1 - bound, *[bound / spots] * spots], -1)
        prior = dist.Categorical(logits=chances.clamp(min=1e-300).log(), validate_args=False)
        theta = pyro.sample("theta", prior, infer=ENUMERATE)

        nonspecific = presence_rate(above["lamda"], spots)
        if spots > 1:
            nonspecific = nonspecific.where(theta == 0, presence_rate(above["lamda"], spots - 1))
        present, drawn = [], []
        for k in range(1, spots + 1):
            logit = torch.where(theta == k, 690.0, nonspecific.logit(1e-15))  # exp(-690) is 1e-300
            m = pyro.sample(f"m_{k}", dist.Bernoulli(logits=logit, validate_args=False))
            size = torch.where(theta == k, (reach / above["proximity"]) ** 2 - 1, 2.0)  # 2: uniform
            position = AffineBeta(number(0.0), size, -reach, reach)
            # An absent spot's guide is its prior, so its sites drop out.
            with only_where(mask=m > 0):
                height = pyro.sample(f"height_{k}", height_prior)
                width = pyro.sample(f"width_{k}", width_prior)
                x, y = pyro.sample(f"x_{k}", position), pyro.sample(f"y_{k}", position)
            present.append(m)
            drawn.append((height, width, x, y))

        height, width, x, y = (torch.stack(field, -1) for field in zip(*drawn, strict=True))
        target = plates.of_images(inputs.xy)
        x, y = x + target[..., :1], y + target[..., 1:]
        image = SpotImage(
            background, height, width, x, y, above["gain"], inputs.offset, present, inputs.side
        )
        pyro.sample("image", image, obs=plates.of_images(inputs.images))


def guide(inputs: Inputs, aoi_batch: int | None = None, frame_batch: int | None = None) -> None:
    """`parent_guide`'s sites, then from `q_images` each image's `background` and, for k from 1 to
    K, `m_k` (enumerated), `height_k`, `width_k`, `x_k` and `y_k`. The model sums out `theta`."""
    plates = Plates(inputs, aoi_batch, frame_batch)
    widths, reach = inputs.priors.width_limits, inputs.reach
    parent_guide(inputs, plates)
    q = ImageGuide.unpack(plates.of_images(inputs.param("images")).double(), inputs.side, widths)

    usable = plates.of_images(inputs.usable)
    with plates.aois, plates.frames, plates.channels, only_where(mask=usable):
        pyro.sample("background", Gamma(q.background_mean, q.background_shape))
        for k, spot in enumerate(q.spots(), 1):
            presence = dist.Bernoulli(logits=spot.presence_logit, validate_args=False)
            m = pyro.sample(f"m_{k}", presence, infer=ENUMERATE)
            with only_where(mask=m > 0):
                pyro.sample(f"height_{k}", Gamma(spot.height_mean, spot.height_shape))
                pyro.sample(f"width_{k}", AffineBeta(spot.width_mean, spot.width_size, *widths))
                pyro.sample(f"x_{k}", AffineBeta(spot.x_mean, spot.position_size, -reach, reach))
                pyro.sample(f"y_{k}", AffineBeta(spot.y_mean, spot.position_size, -reach, reach))


def kernel_arguments(inputs: Inputs, above: dict[str, Tensor]) -> dict[str, Any]:
    """`image_elbo`'s keywords for these values of the variables above an image."""
    named: dict[str, Any] = {n: value for n, value in above.items() if not VARIABLES[n].learns}
    named |= {"height_prior": inputs.priors.height_std, "width_limits": inputs.priors.width_limits}
    return named | {f"{name}_prior": _learned(above, name) for name in inputs.learned}


def fused_model(
    inputs: Inputs, aoi_batch: int | None = None, frame_batch: int | None = None
) -> None:
    """`model` for `Trace_ELBO`: `parent_model`'s sites, then one factor, `images`, in which
    `image_elbo` stands for all the sites of each image."""
    plates, key = Plates(inputs, aoi_batch, frame_batch), inputs.key
    given = kernel_arguments(inputs, _sample_parents(inputs, plates))
    elbo = image_elbo(
        plates.of_images(inputs.images),
        plates.of_images(inputs.xy),
        plates.of_images(inputs.param("images")),
        inputs.offset_of(plates.of_images),
        **given,
        on_target=plates.of_aois(inputs.may_bind)[:, None, None],
        mask=plates.of_images(inputs.usable),
        key=torch.randint(1 << 32, (2,), device=inputs.xy.device) if key is None else key,
        index=None if inputs.index is None else plates.of_images(inputs.index),
    )
    per_aoi = sum_to(elbo, (*elbo.shape[:-2], 1, elbo.shape[-1])).double()
    per_aoi = per_aoi * (plates.frames.size / plates.frames.subsample_size)
    with plates.aois, plates.channels:
        # This is pyro.factor, less a check that would read the value on the host.
        factor = dist.Unit(per_aoi, validate_args=False)
        notes: Any = {"is_auxiliary": True, "kernel": given | {"elbo": elbo}}
        pyro.sample("images", factor, obs=factor.sample(), infer=notes)


def fused_guide(
    inputs: Inputs, aoi_batch: int | None = None, frame_batch: int | None = None
) -> None:
    """`parent_guide`'s sites alone: `fused_model` reads `q_images` and draws in its kernel."""
    parent_guide(inputs, Plates(inputs, aoi_batch, frame_batch))
