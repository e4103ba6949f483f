"""Draw a data set from the cosmos model."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spotfuse.data.arrays import as_tensor, blocks, require_memory
from spotfuse.data.dataset import Dataset, as_offset, check_shape
from spotfuse.errors import InputError
from spotfuse.kernels import Offset
from spotfuse.kernels.blocks import block_pixels, spans
from spotfuse.kernels.elbo.reference import presence_rate
from spotfuse.kernels.guide import MOST_SPOTS, reach
from spotfuse.model.camera import Camera

_IMAGE = ("aoi", "frame", "channel")


def camera_offset() -> Offset:
    """An offset like an EMCCD's: a Gaussian core and a long tail, in 47 bins from 88 to 134."""
    values = np.arange(88.0, 200.0)
    core = np.exp(-0.5 * ((values - 101.4) / 2.43) ** 2)
    tail = np.exp(-(values - 101.4) / 8.72) / (1 + np.exp(101.4 - values))
    weights = 0.753 * core / core.sum() + 0.247 * tail / tail.sum()
    return Offset(np.minimum(values, 134), weights)


def simulate(
    aois: int = 5,
    controls: int = 5,
    frames: int = 500,
    channels: int = 1,
    side: int = 14,
    spots: int = 2,
    height: Any = 3000,
    height_cv: float = 0,
    width: Any = 1.4,
    background: Any = 150,
    gain: float = 7,
    offset: Offset | float = 90,
    pi: Any = 0.15,
    lamda: Any = 0.15,
    proximity: float = 0.2,
    kon: Any = None,
    koff: Any = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    z: Any = None,
) -> Dataset:
    """Simulate `aois` on-target AOIs followed by `controls`. The defaults are the paper's.

    `height`, `width` and `background` broadcast to (aoi, frame, channel), and `pi`, `lamda`, `kon`
    and `koff` to (channel,). Heights are Gamma with the relative sd `height_cv`. States are
    independent with probability `pi`, or a stationary Markov chain with per-frame probabilities
    `kon` and `koff`, or given as `z` (on-target aoi, frame[, channel]). Pixels are rounded to the
    nearest count and clipped to 16 bits. The result's `truth` holds everything drawn.
    """
    import xarray

    if min(aois, controls) < 0:
        raise InputError("aois and controls cannot be negative")
    shape = (aois + controls, frames, channels)
    check_shape((*shape, side, side))
    if not 1 <= spots <= MOST_SPOTS:
        raise InputError(f"spots must be 1 to {MOST_SPOTS}, not {spots}")
    if (kon is None) != (koff is None):
        raise InputError("give both kon and koff, or neither")
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("no CUDA GPU is available")
    require_memory(math.prod(shape) * (2 * side**2 + 17 * spots + 2), "the simulation", device)
    draw = _Draws(seed, device)
    camera = Camera(as_offset(offset), gain)
    draw.setting("gain", gain, (), positive=True)
    draw.setting("height_cv", height_cv, (), below=1e6)
    draw.setting("proximity", proximity, (), below=reach(side) / math.sqrt(3))
    height = draw.setting("height", height, shape)
    width = draw.setting("width", width, shape, positive=True)
    background = draw.setting("background", background, shape, positive=True)
    rates = {"pi": draw.setting("pi", pi, (channels,), at_most=1)}
    rates["lamda"] = draw.setting("lamda", lamda, (channels,))
    if kon is not None:
        rates["kon"] = draw.setting("kon", kon, (channels,), at_most=1)
        rates["koff"] = draw.setting("koff", koff, (channels,), at_most=1)
        if not (rates["kon"] + rates["koff"]).all():
            raise InputError("kon and koff cannot both be 0")
        rates["pi"] = rates["kon"] / (rates["kon"] + rates["koff"])
    states = torch.zeros(shape, dtype=torch.bool, device=device)
    if z is None:
        draw.states(states[:aois], rates)
    else:
        states[:aois] = _given_states(z, aois, shape)
        rates["pi"] = states[:aois].sum((0, 1)).double() / max(aois * frames, 1)
    # Presence of a nonspecific spot, without and with a specific one: (2, channel).
    presence = torch.stack([presence_rate(rates["lamda"], max(n, 1)) for n in (spots, spots - 1)])

    images = torch.empty((*shape, side, side), dtype=torch.uint16, device=device)
    truth = {"theta": np.empty(shape, np.int8), "m": np.empty((*shape, spots), np.int8)}
    truth |= {name: np.empty((*shape, spots), np.float32) for name in ("height", "width", "x", "y")}
    # On a CPU, spots are drawn for several cache-sized blocks of pixels at once.
    for block in blocks(images[..., 0, :] if images.is_cpu else images):
        drawn = draw.spots(states[block], spots, presence, reach(side), proximity)
        drawn["height"] = draw.heights(height[block], spots, height_cv)
        drawn["width"] = width[block][..., None].float().expand_as(drawn["x"])
        for part in blocks(images[block]):
            light = _light(background[block][part], {k: v[part] for k, v in drawn.items()}, side)
            images[block][part] = camera.sample(light, draw.generator).round_().clamp_(0, 65535)
        for name, values in drawn.items():
            truth[name][block] = values.cpu().numpy()

    labels = states.cpu().numpy().view(np.int8)
    variables: dict[str, Any] = {"z": (_IMAGE, labels)}
    variables |= {name: ((*_IMAGE, "spot")[: v.ndim], v) for name, v in truth.items()}
    variables["background"] = (_IMAGE, background.float().cpu().numpy())
    variables |= {name: ("channel", v.cpu().numpy().copy()) for name, v in rates.items()}
    variables |= {"gain": float(gain), "proximity": float(proximity)}
    xy = torch.full((*shape, 2), (side - 1) / 2, dtype=torch.float32, device=device)
    data = Dataset(
        images, xy, np.arange(shape[0]) < aois, camera.offset, labels=labels, name="simulated"
    )
    coordinates = {"aoi": data.aoi_numbers, "frame": data.frame_numbers}
    coordinates |= {"channel": np.array(data.channels), "spot": np.arange(1, spots + 1)}
    data.truth = xarray.Dataset(variables, coordinates)
    return data


def _given_states(z: Any, aois: int, shape: tuple[int, int, int]) -> Tensor:
    z = as_tensor(z, "z").double()
    states = z[..., None] if z.ndim == 2 else z
    rows, frames, channels = shape
    if states.shape not in [(n, frames, c) for n in (aois, rows) for c in (1, channels)]:
        raise InputError(f"z must have shape {(aois, frames, channels)}, not {tuple(z.shape)}")
    if not ((states == 0) | (states == 1)).all() or states[aois:].any():
        raise InputError("z must hold only 0 and 1, and only 0 in control AOIs")
    return states[:aois].bool()


def _light(background: Tensor, spots: dict[str, Tensor], side: int) -> Tensor:
    """The mean image (..., P, P), with the target at the crop's centre."""
    grid = torch.arange(side, dtype=torch.float32, device=background.device) - (side - 1) / 2
    width = spots["width"][..., None]
    # Floored, because exp is slow where it underflows.
    across, down = (
        (-0.5 * ((grid - spots[axis][..., None]) / width).square()).clamp(min=-40).exp()
        for axis in "xy"
    )
    down *= (spots["m"] * spots["height"])[..., None] / (2 * math.pi * width.square())
    light = background.float()[..., None, None]
    for rows, columns in zip(down.unbind(-2), across.unbind(-2), strict=True):
        light = light + rows[..., :, None] * columns[..., None, :]
    return light


class _Draws:
    """The model's random parts, from a generator of our own."""

    def __init__(self, seed: int, device: torch.device) -> None:
        if not 0 <= seed < 2**63:
            raise InputError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
        self.device = device
        self.generator = torch.Generator(device).manual_seed(int(seed))

    def setting(
        self,
        name: str,
        value: Any,
        shape: tuple[int, ...],
        positive: bool = False,
        at_most: float = math.inf,
        below: float = math.inf,
    ) -> Tensor:
        """A checked float64 view of `shape` on the device."""
        values = as_tensor(value, name).to(self.device, torch.float64)
        valid = (values > 0 if positive else values >= 0) & (values <= at_most) & (values < below)
        if not valid.all():
            limit = min(at_most, below)
            rule = f"from 0 to {limit:.3g}" if limit < math.inf else "0 or more"
            rule = "positive" if positive else rule
            raise InputError(f"{name} must be {rule}, not {values[~valid][0]:g}")
        try:
            return values.expand(shape)
        except RuntimeError:
            given = tuple(values.shape)
            raise InputError(f"{name} of shape {given} does not broadcast to {shape}") from None

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device=self.device)

    def gamma(self, shape: Tensor) -> Tensor:
        return torch._standard_gamma(shape.contiguous(), self.generator)

    def states(self, out: Tensor, rates: dict[str, Tensor]) -> None:
        """Fill (aoi, frame, channel)."""
        _, frames, channels = out.shape
        for rows in spans(len(out), 4 * block_pixels(out.device) // (frames * channels)):
            z = out[rows]
            chance = self.uniform(z.shape)
            z[:] = chance < rates["pi"]
            if "kon" in rates:
                starts, stays = chance < rates["kon"], chance >= rates["koff"]
                for frame in range(1, frames):
                    z[:, frame] = torch.where(z[:, frame - 1], stays[:, frame], starts[:, frame])

    def spots(
        self, z: Tensor, count: int, presence: Tensor, reach: float, proximity: float
    ) -> dict[str, Tensor]:
        shape = (*z.shape, count)
        theta = z * (1 + (self.uniform(z.shape) * count).long())
        specific = theta[..., None] == torch.arange(1, count + 1, device=self.device)
        chance = torch.where(z, presence[1], presence[0])[..., None]
        drawn = {"theta": theta, "m": specific | (self.uniform(shape) < chance)}
        for axis in "xy":
            near = torch.zeros(z.shape, dtype=torch.float32, device=self.device)
            if proximity > 0:
                size = (reach / proximity) ** 2 - 1
                half_size = torch.full_like(near, size / 2, dtype=torch.float64)
                up, down = self.gamma(half_size), self.gamma(half_size)
                near = ((up - down) / (up + down)).float()
            anywhere = 2 * self.uniform(shape) - 1
            drawn[axis] = reach * torch.where(specific, near[..., None], anywhere)
        return drawn

    def heights(self, mean: Tensor, count: int, cv: float) -> Tensor:
        mean = mean[..., None].expand(*mean.shape, count)
        return (mean * cv**2 * self.gamma(torch.full_like(mean, cv**-2)) if cv else mean).float()
