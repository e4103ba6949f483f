"""Measure the cameras on a sample that does not depend on how the AOIs are shared out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from spotfuse.data.camera import crosstalk, pattern
from spotfuse.data.camera.calibration import Calibration, cut
from spotfuse.data.dataset import Dataset
from spotfuse.data.noise import Line, Noise, Record, fit_line, read_line, sample_records
from spotfuse.errors import InputError
from spotfuse.kernels import Offset, PixelOffset

Share = Callable[[Any], list[Any]]  # gives every rank's value
CHECKING_PIXELS, MEASURING_PIXELS = 170_000, 1_500_000
PROBED_AOIS, PROBED_IMAGES = 256, 24_000
# The Gamma and its histogram suit a camera with this many photons in a pixel, this share of its
# variance from the offset, and this share of its pixels at or below the lowest offset.
FEWEST_PHOTONS, MOST_READ_NOISE, MOST_BELOW = 4.0, 0.4, 0.002
APART_OFFSETS = 6.0  # sd
APART = 0.2  # of the frame interval: channels whose stamps differ by more are separate exposures


class Survey:
    def __init__(self, data: Dataset, share: Share = lambda value: [value], rank: int = 0) -> None:
        self.data, self.share = data, share
        counts = share(int(data.mask.sum()))
        self.first, self.aois = sum(counts[:rank]), sum(counts)
        self.offsets, self.maps = share(data.offsets)[0], data.pixel_maps()
        self.gain: float | None = None  # the first channel's, once it has been measured
        self.gain_error = 0.0

    def _gather(self, each: list[Any]) -> list[Any]:
        return [value for rank in self.share(each) for value in rank]

    def _rows(self, most: int) -> list[int]:
        """This rank's, of at most so many AOIs in use."""
        every = -(-self.aois // most) or 1
        return np.flatnonzero(self.data.mask.cpu())[-self.first % every :: every].tolist()

    def _read(self, row: int, frames: np.ndarray) -> tuple[torch.Tensor, Any]:
        """Counts (n, channel, P, P) less what the given maps explain, and those maps' variance."""
        data, channels = self.data, np.arange(self.data.shape[2])
        pixels = data.pick(row, frames[:, None], channels)[0].float()
        if self.maps is None:
            return pixels, None
        places = torch.tensor(data.select(slice(row, row + 1)).window_places()[:, frames])
        maps = cut(torch.tensor(self.maps[:, row : row + 1]), places, data.side)[:, 0]
        return PixelOffset(*maps).even(pixels)

    def records(self, pixels: int) -> list[list[Record]]:
        """For each channel."""
        data = self.data
        most, frames = sample_records(self.aois, data.shape[1], data.side, pixels)
        found = []
        for row in self._rows(most):
            (counts, read), one = self._read(row, frames), data.select(slice(row, row + 1))
            places = one.window_places()[0, frames]
            reads = [0.0] * counts.shape[1] if read is None else read.transpose(0, 1).numpy()
            each = zip(counts.transpose(0, 1).numpy(), places.swapaxes(0, 1), reads, strict=True)
            found.append([Record.of(pixels, frames, at, known) for pixels, at, known in each])
        every = self._gather(found)
        return [[each[c] for each in every] for c in range(data.shape[2])]

    def noise(self, channel: int, line: Line | None) -> Noise:
        given = self.offsets[channel]
        if line is None:  # blank
            return Noise(given.mean, given.variance, math.nan, math.nan, False)
        if self.maps is None:
            return read_line(
                line, None if self.data.offset_estimated else given.mean, given.variance
            )
        found = read_line(line, 0.0)
        return found._replace(offset=given.mean + found.offset)

    def noises(self) -> list[Noise]:
        return [
            self.noise(c, fit_line(each)) for c, each in enumerate(self.records(CHECKING_PIXELS))
        ]

    def calibration(self, fixed_shares: Any = None) -> Calibration | None:
        """None where one gain and the given histogram suit the data. `fixed_shares` is a matrix
        (dye, channel), or False for no crosstalk."""
        data, channels = self.data, self.data.shape[2]
        may_suit = channels == 1 and self.maps is None and not data.offset_estimated
        shares = _checked_shares(fixed_shares, channels)
        for pixels in (CHECKING_PIXELS, MEASURING_PIXELS)[not may_suit :]:
            records = self.records(pixels)
            if not any(lines := [fit_line(each) for each in records]):
                return None  # the screen will say why
            noises = [self.noise(c, line) for c, line in enumerate(lines)]
            flags = [
                pattern.survey(each, noise, self.maps is not None) if line else (False, False)
                for each, noise, line in zip(records, noises, lines, strict=True)
            ]
            if self.maps is not None and np.any(flags):  # they are another chip's, or too noisy
                self.maps = None
                return self.calibration(fixed_shares)
            if may_suit and not any(flags[0]) and _suits(data.offset, noises[0], records[0]):
                self.gain, self.gain_error = noises[0].gain, noises[0].gain_error
                return None
            may_suit = False
        offset, read, gain, error, estimated = map(np.array, zip(*noises, strict=True))
        gain, error = (np.nan_to_num(each, nan=np.nanmean(each)) for each in (gain, error))
        self.gain, self.gain_error = float(gain[0]), float(error[0])
        read += [np.mean([np.mean(record.read_variance) for record in each]) for each in records]
        spread = np.sqrt([line.variance if line else 0 for line in lines] + read + gain**2 / 100)
        (rough, uneven), window, stretch = np.transpose(flags), 0, self._stretch()
        if self.maps is not None:
            window = self.maps.shape[-1]
        elif np.any(flags):
            window = data.side + max(self.share(int(data.window_places().max())))
        errors = np.zeros((channels, channels))
        if shares is None:
            shares, errors = crosstalk.learn(self._probes(gain, stretch), self._together())
        given = np.array([math.nan if data.offset_estimated else o.mean for o in self.offsets])
        found = offset, read, gain, error, estimated, given, spread, rough, uneven
        return Calibration(*found, np.array(window), shares, errors, stretch)

    def _together(self) -> np.ndarray:
        data = self.data
        together = np.ones((data.shape[2],) * 2, bool)
        if data.exposures is not None:
            together &= data.exposures[:, None] == data.exposures
        if data.times is not None and data.shape[1] > 1:
            lags = np.median(data.times[:, :, None] - data.times[:, None], 0)
            together &= abs(lags) <= APART * abs(np.median(np.diff(data.times, axis=0)))
        return together

    def _stretch(self) -> np.ndarray:
        """From the AOIs' places: a second camera may magnify or mirror the field."""
        stretch = np.ones((self.data.shape[2], 2))
        if self.data.positions is not None:
            places = np.concatenate(self.share(self.data.positions))
            places -= places.mean(0)
            with np.errstate(all="ignore"):
                slopes = (places * places[:, :1]).sum(0) / (places[:, :1] ** 2).sum(0)
            if len(places) > 3:
                stretch = np.where((abs(slopes) > 0.5) & (abs(slopes) < 2), slopes, 1)
        return stretch

    def _probes(self, gain: np.ndarray, stretch: np.ndarray) -> list[crosstalk.Probes]:
        data, found = self.data, []
        if self._together().sum() == data.shape[2]:
            return []
        every = -(-min(self.aois, PROBED_AOIS) * data.shape[1] // PROBED_IMAGES)
        frames = np.arange(0, data.shape[1], every)
        for row in self._rows(PROBED_AOIS):
            light = self._read(row, frames)[0] / torch.tensor(gain[:, None, None]).float()
            xy, on_target = data.xy[row, ::every].float().cpu(), bool(data.on_target[row])
            found.append(crosstalk.probe(light, xy, torch.tensor(stretch).float(), on_target))
        return self._gather(found)


def check_one_camera(data: Dataset) -> None:
    """For cosmos, whose pooled offset would blank the channel with the lower one."""
    means = [each.mean for each in data.offsets]
    if np.ptp(means) > max(
        APART_OFFSETS * max(each.variance for each in data.offsets) ** 0.5, 0.1 * abs(min(means))
    ):
        raise InputError(
            f"cosmos has one offset, but the channels' are {', '.join(f'{m:.4g}' for m in means)}: "
            "use the adaptive model, or extract and fit each channel alone"
        )


def _suits(given: Offset, noise: Noise, records: list[Record]) -> bool:
    pixels = np.concatenate([record.pixels.ravel() for record in records])
    shot = (np.nanmean(pixels) - noise.offset) * noise.gain
    return bool(
        not noise.estimated
        and shot > FEWEST_PHOTONS * noise.gain**2
        and max(noise.read_variance, given.variance) < MOST_READ_NOISE * (shot + given.variance)
        and noise.read_variance < given.variance + 0.1 * shot
        and (pixels <= given.lowest).mean() < MOST_BELOW
    )


def _checked_shares(given: Any, channels: int) -> np.ndarray | None:
    if given is None or given is False:
        return None if given is None else np.eye(channels)
    shares = np.array(given, float)
    if shares.shape != (channels, channels):
        raise InputError(
            f"crosstalk needs a row for each of the {channels} dyes and a column for each "
            f"channel, but it has the shape {shares.shape}"
        )
    return shares
