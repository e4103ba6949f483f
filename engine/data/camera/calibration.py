"""What is known of each channel's camera, and the even pixels that the adaptive model then fits.

Even pixels have lost their offset and the other dyes' light, and are in the first channel's counts.
"""

import json
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spotfuse.data.camera import crosstalk, pattern
from spotfuse.data.dataset import Dataset
from spotfuse.data.noise import Noise, Record
from spotfuse.data.screening import COUNTS, screen
from spotfuse.kernels import Offset, PixelOffset
from spotfuse.kernels.blocks import block_pixels, side_by_side, spans

BLANK = 0.2  # of a record's usual light
PATTERN_FRAMES = 2000


class Calibrated(NamedTuple):
    images: Tensor  # float32, with the pixels that are left out below `Calibration.lowest`
    usable: Tensor
    counts: dict[str, Tensor]  # as `Screened` has them
    read_variance: Tensor  # (aoi, frame, channel, P, P), or (aoi, 1, channel, 1, 1)
    maps: dict[str, np.ndarray]  # for the posterior, if the pixels differ


def cut(windows: Tensor, places: Tensor, side: int) -> Tensor:
    """Crops (..., aoi, frame, channel, P, P) of windows (..., aoi, channel, W, W), given their
    first pixels' `places` (aoi, frame, channel, 2)."""
    aoi, _, channel = (torch.arange(n, device=places.device) for n in places.shape[:3])
    every = windows.unfold(-2, side, 1).unfold(-2, side, 1)
    return every[..., aoi[:, None, None], channel, places[..., 1], places[..., 0], :, :]


@dataclass(frozen=True)
class Calibration:
    """The first five are those of `Noise`. All are (channel,) unless they say otherwise."""

    offset: np.ndarray
    read_variance: np.ndarray
    gain: np.ndarray
    gain_error: np.ndarray
    estimated: np.ndarray
    given: np.ndarray  # the offset's mean, or NaN
    spread: np.ndarray  # a typical pixel's sd
    rough: np.ndarray  # the movie shows that its pixels differ
    uneven: np.ndarray  # and that its AOIs do
    window: np.ndarray  # (): the side of the windows that maps cover; 0 if there are none
    shares: np.ndarray  # (dye, channel)
    share_errors: np.ndarray
    stretch: np.ndarray  # (channel, 2)

    def to_json(self) -> str:
        return json.dumps({name: value.tolist() for name, value in vars(self).items()})

    @classmethod
    def from_json(cls, text: str) -> "Calibration":
        stored = json.loads(text)
        return cls(*(np.array(stored[each.name]) for each in fields(cls)))

    @property
    def scale(self) -> np.ndarray:
        """Each channel's counts for one of the first's."""
        return self.gain / self.gain[0]

    @property
    def mixed(self) -> bool:
        return int(np.count_nonzero(self.shares)) > len(self.shares)

    @property
    def bytes_per_pixel(self) -> int:
        return 8 if self.window or self.mixed else 4

    @property
    def typical_offset(self) -> PixelOffset:
        """Of even pixels."""
        variance = float(np.mean(self.read_variance / self.scale**2))
        return PixelOffset(0.0, variance, lowest=-200 * float(np.max(self.spread / self.scale)))

    def even(self, pixels: Tensor, xy: Tensor, maps: Tensor | None) -> tuple[Tensor, Tensor]:
        """The light and its read variance, from counts (n, channel, P, P) with NaN for those left
        out. `maps` are (3, n, channel, P, P): each pixel's offset, variance and relative gain."""
        channels = pixels.new_tensor(np.stack([self.offset, self.read_variance, self.scale]))
        offset, variance, scale = channels[..., None, None]
        if maps is not None:
            offset, variance, scale = maps[0], maps[1], maps[2] * scale
        light, variance = PixelOffset(offset, variance, scale).even(pixels)
        if not self.mixed:
            return light, variance
        variance = variance.expand(*light.shape[:2], -1, -1)
        return crosstalk.unmix(light, variance, xy, self.shares, self.stretch, float(self.gain[0]))

    def apply(self, data: Dataset) -> Calibrated:
        """Screen and even out. An AOI's result depends on that AOI alone."""
        (aois, frames, channels), side = data.shape, data.side
        images = data.xy.new_empty(data.images.shape, dtype=torch.float32)
        shape = images.shape if self.bytes_per_pixel > 4 else (aois, 1, channels, 1, 1)
        variance, lowest = images.new_empty(shape), self.typical_offset.lowest

        def even_out(rows: slice) -> tuple[Tensor, Tensor, dict[str, Any]]:
            part, maps = data.select(rows), None
            pixels, usable, counts = self.screened(part)
            stored: dict[str, Any] = {}
            if self.window:
                places = part.window_places()
                windows = self._windows(part, pixels, usable, places)
                stored = dict(zip(Dataset.MAPS, windows, strict=True)) | {"window_place": places}
                at = torch.tensor(places, device=images.device)
                maps = cut(images.new_tensor(windows), at, side).flatten(1, 2)
            light, read = self.even(pixels.flatten(0, 1), part.xy.float().flatten(0, 1), maps)
            images[rows] = light.clamp_(min=lowest / 2).nan_to_num_(2 * lowest).view_as(pixels)
            variance[rows] = read.unflatten(0, (-1, frames)) if read.ndim > 3 else read
            return usable, counts, stored

        blocks = spans(aois, 2 * block_pixels(images.device) // images[0].numel())
        masks, tallies, kept = zip(*side_by_side(even_out, blocks, images.device), strict=True)
        totals = dict(zip(COUNTS, torch.cat(tallies, 1), strict=True))
        joined = {name: np.concatenate([each[name] for each in kept]) for name in kept[0]}
        return Calibrated(images, torch.cat(masks), totals, variance, joined)

    def screened(self, data: Dataset) -> tuple[Tensor, Tensor, Tensor]:
        """Counts with NaN for those left out, the usable images, and the rows of COUNTS."""
        pixels, usable, counts = [], [], []
        for c, (offset, spread) in enumerate(zip(self.offset, self.spread, strict=True)):
            # The screen's tests take roots, so their origin lies below all that noise can reach.
            origin = offset - (self.read_variance / self.gain + 4 * self.gain)[c] - 6 * spread
            found = screen(data.images[:, :, c : c + 1], Offset(origin))
            values = found.images.float()
            pixels.append(values.where(values > origin, torch.nan))
            light = pixels[-1].flatten(-2).nanmean(-1) - offset
            usual = light.where(found.usable, torch.nan).nanquantile(0.9, 1, keepdim=True)
            blank = found.usable & (light < BLANK * usual) & (usual > 12 * spread / data.side)
            blank &= light < 6 * (self.read_variance[c] ** 0.5 + spread / 10) / data.side
            usable.append(found.usable & ~blank)
            found.counts["blank"] += blank.sum((1, 2))
            counts.append(torch.stack(list(found.counts.values())))
        return torch.cat(pixels, 2), torch.cat(usable, 2), torch.stack(counts).sum(0)

    def _windows(
        self, data: Dataset, pixels: Tensor, usable: Tensor, places: np.ndarray
    ) -> np.ndarray:
        """float32 (3, aoi, channel, W, W), as `even` takes them."""
        size, (aois, frames, _) = int(self.window), data.shape
        levels = np.stack([self.offset, self.read_variance, np.ones_like(self.offset)])
        if not (self.rough | self.uneven).any() and (given := data.pixel_maps()) is not None:
            known = [(each.mean, 0.0, 1.0) for each in data.offsets]
            moved = levels * [[1], [0], [1]] - np.transpose(known)
            return (given + moved[:, None, :, None, None]).astype(np.float32)
        windows = np.tile(levels[:, None, :, None, None], (1, aois, 1, size, size))
        sampled = np.arange(frames) // 50 % -(-frames // PATTERN_FRAMES) == 0
        for c in np.flatnonzero(self.rough | self.uneven):
            noise = Noise(*(getattr(self, name)[c] for name in Noise._fields))
            records, used = pixels[:, :, c].cpu().numpy(), usable[..., c].cpu().numpy() & sampled
            for aoi in np.flatnonzero(used.any(1)):
                at = np.flatnonzero(used[aoi])
                record = Record.of(records[aoi, at], at, places[aoi, at, c])
                windows[:2, aoi, c] += pattern.measure(record, size, noise, self.rough[c])
        return windows.astype(np.float32)
