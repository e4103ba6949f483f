"""A stack of AOI crops, with what a fit needs to know about them."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spotfuse.data.arrays import as_pixels, as_tensor, row_checksums
from spotfuse.errors import InputError
from spotfuse.kernels import Offset
from spotfuse.kernels.blocks import signed

if TYPE_CHECKING:
    import xarray

Index = np.ndarray | int
SIDES = range(5, 51)
MAX_IMAGES = 2**31 - 1
_PER_AOI = ("images", "xy", "on_target", "mask", "labels", "aoi_numbers", "positions")
# Past this many pixels a checksum takes longer than a picture should.
QUICK_PIXELS = 2**30


class Dataset:
    """Crops of P x P pixels that follow each AOI through the frames of a movie.

    Args:
        images: (aoi, frame, channel, P, P) raw counts, offset included. An array, a tensor on any
            device or a DLPack object. uint8, uint16, int16, int32 and float32 are not copied.
        xy: (aoi, frame, channel, 2) column and row of the target in its crop, from 0.
        on_target: (aoi,) False for control AOIs. Any order will do.
        offset: the camera's offset, as an `Offset` or one number.
        mask: (aoi,) False leaves an AOI out of the fit.
        labels: (aoi, frame, channel) known states: 1, 0, or -1 for unknown.
        truth: what a simulation drew.
        aoi_numbers, frame_numbers: distinct integers that name the rows, by default from 1.
        positions: (aoi, channel, 2) column and row in the whole field.
        times: (frame, channel) seconds. start_time: (channel,) the movie's own clock, in seconds.
        channels: the channels' names.
        priors: settings of `Priors` that came with the data.
    """

    def __init__(
        self,
        images: Any,
        xy: Any,
        on_target: Any,
        offset: Offset | float,
        *,
        mask: Any = None,
        labels: Any = None,
        truth: "xarray.Dataset | None" = None,
        aoi_numbers: Any = None,
        frame_numbers: Any = None,
        positions: Any = None,
        times: Any = None,
        start_time: Any = None,
        channels: Sequence[str] | None = None,
        name: str | None = None,
        priors: Mapping[str, float] | None = None,
    ) -> None:
        images = as_tensor(images, "images")
        check_shape(tuple(images.shape))
        aois, frames, channel_count = shape = tuple(images.shape[:3])
        device = images.device
        self.xy = _targets(_shaped(xy, "xy", (*shape, 2)).to(device), images.shape[-1])
        self.on_target = _flags(on_target, "on_target", aois).to(device)
        self.mask = _flags(np.ones(aois) if mask is None else mask, "mask", aois).to(device)
        self.offset = as_offset(offset)
        self.labels = None if labels is None else _labels(_shaped(labels, "labels", shape))
        self.aoi_numbers = _numbers(aoi_numbers, "aoi_numbers", aois)
        self.frame_numbers = _numbers(frame_numbers, "frame_numbers", frames)
        self.positions = _reals(positions, "positions", (aois, channel_count, 2))
        self.times = _reals(times, "times", (frames, channel_count))
        self.start_time = _reals(start_time, "start_time", (channel_count,))
        self.channels = _channel_names(channels, channel_count)
        self.name = None if name is None else str(name)
        self.priors = dict(priors) if priors else None
        self.truth = truth
        self.images = as_pixels(images)
        self._refuse_offset_above_pixels()

    @property
    def shape(self) -> tuple[int, int, int]:
        """(aoi, frame, channel)"""
        return self.images.shape[0], self.images.shape[1], self.images.shape[2]

    @property
    def side(self) -> int:
        return self.images.shape[-1]

    def __repr__(self) -> str:
        aois, frames, channels = self.shape
        targets = int(self.on_target.sum())
        return (
            f"Dataset(aois={targets}, controls={aois - targets}, frames={frames}, "
            f"channels={channels}, side={self.side}, device='{self.images.device}')"
        )

    def excluding(self, aoi_numbers: Iterable[int]) -> "Dataset":
        """The same data with these AOIs masked too."""
        numbers = list(aoi_numbers)
        if unknown := set(numbers) - set(self.aoi_numbers.tolist()):
            raise InputError(f"cannot exclude AOI {min(unknown)}: the data has no such AOI")
        kept = torch.from_numpy(np.isin(self.aoi_numbers, numbers, invert=True))
        result = copy.copy(self)
        result.mask = self.mask & kept.to(self.mask.device)
        return result

    def select(self, rows: slice) -> "Dataset":
        """A run of AOI rows, sharing this data's memory."""
        result = copy.copy(self)
        for name in _PER_AOI:
            if (array := getattr(self, name)) is not None:
                setattr(result, name, array[rows])
        if self.truth is not None:
            result.truth = self.truth.isel(aoi=rows, missing_dims="ignore")
        return result

    def to(self, device: str | torch.device) -> "Dataset":
        """The same data with its tensors on `device`, copied only if they are elsewhere."""
        result = copy.copy(self)
        for name in ("images", "xy", "on_target", "mask"):
            setattr(result, name, getattr(self, name).to(device))
        return result

    def pick(self, aoi: Index, frame: Index, channel: Index) -> tuple[Tensor, Tensor]:
        """The images and targets at these positions, which broadcast, on the host."""
        index = tuple(torch.tensor(i, device=self.images.device) for i in (aoi, frame, channel))
        return signed(self.images)[index].cpu().view(self.images.dtype), self.xy[index].cpu()

    def aoi_digests(self) -> list[bytes]:
        """A checksum of each AOI's pixels, targets, flags and shape."""
        flags = self.on_target + 2 * self.mask
        columns = [row_checksums(self.images), row_checksums(self.xy.float()), flags]
        columns += [torch.full_like(flags, size) for size in self.images.shape[1:4]]
        return [row.tobytes() for row in torch.stack(columns, 1).cpu().numpy().astype("<i8")]

    def fingerprint(self) -> str:
        return fingerprint(self.aoi_digests(), self.offset)

    def _refuse_offset_above_pixels(self) -> None:
        """Catch the gross case from a sample; `check_offset` later applies the exact limit."""
        rows = self.mask.nonzero()[:, 0]
        rows = rows[:: max(len(rows) // 32, 1)]
        sample = signed(self.images)[:, :: max(self.shape[1] // 16, 1) | 1][rows]
        sample = sample.view(self.images.dtype).float().flatten(-2).flatten(0, 2)
        sample = sample[sample.amax(1) > sample.amin(1)]  # constant frames are merely blank
        if len(sample) and (sample <= self.offset.lowest).float().mean() > 0.9:
            raise InputError(
                f"the offset is above the pixels: its lowest value is {self.offset.lowest:g} and "
                f"the median pixel is {sample.median():g}; images must be raw, offset included"
            )


class ImageSource(NamedTuple):
    """As much of a fitted `Dataset` as a report needs, without its pixels in memory."""

    name: str | None
    side: int
    offset: Offset
    pick: Callable[[Index, Index, Index], tuple[Tensor, Tensor]]


Images = Dataset | ImageSource


def fingerprint(digests: Iterable[bytes], offset: Offset) -> str:
    """Names a data set, from its AOIs' digests in order, however they were shared out."""
    # float32 weights, because normalising them again on loading can move a float64's last bit.
    histogram = offset.values.astype("<f8").tobytes() + offset.weights.astype("<f4").tobytes()
    return hashlib.blake2b(b"".join(digests) + histogram, digest_size=16).hexdigest()


def check_shape(shape: tuple[int, ...]) -> None:
    """Refuse a shape of images that spotfuse cannot fit, before any memory is spent on it."""
    if len(shape) != 5 or shape[3] != shape[4]:
        raise InputError(f"images must have shape (aoi, frame, channel, P, P), not {shape}")
    if shape[4] not in SIDES:
        raise InputError(f"crops must be {SIDES[0]} to {SIDES[-1]} pixels a side, not {shape[4]}")
    if min(shape) < 1:
        raise InputError(f"there must be at least one AOI, frame and channel, not {shape[:3]}")
    if (count := math.prod(shape[:3])) > MAX_IMAGES:
        raise InputError(f"{count:,} images is past the limit of {MAX_IMAGES:,} in one data set")


def as_offset(offset: Any, weights: Any = None) -> Offset:
    if isinstance(offset, Offset):
        return offset
    values = as_tensor(offset, "offset").cpu().double().numpy()
    if weights is not None:
        weights = as_tensor(weights, "the offset's weights").cpu().double().numpy()
    elif values.size != 1:
        raise InputError("offset must be one number or an Offset(values, weights)")
    try:
        return Offset(values, weights)
    except ValueError as error:
        raise InputError(str(error)) from None


def _shaped(array: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = as_tensor(array, name)
    if tensor.shape != shape:
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, but the images need {shape}")
    return tensor


def _targets(xy: Tensor, side: int) -> Tensor:
    xy = xy if xy.dtype in (torch.float32, torch.float64) else xy.float()
    low, high = torch.stack([xy.amin(), xy.amax()]).tolist()
    if not -0.5 <= low <= high <= side - 0.5:
        place = (~((xy >= -0.5) & (xy <= side - 0.5)).all(-1)).nonzero()[0].tolist()
        x, y = xy[tuple(place)].tolist()
        raise InputError(
            f"a target lies outside its crop: xy{place} is ({x:g}, {y:g}), "
            f"and the crop spans -0.5 to {side - 0.5:g}"
        )
    return xy


def _flags(array: Any, name: str, count: int) -> Tensor:
    flags = _shaped(array, name, (count,))
    if flags.dtype != torch.bool and not torch.equal(flags.double(), flags.bool().double()):
        raise InputError(f"{name} must hold only True and False, or 1 and 0")
    return flags.bool()


def _labels(labels: Tensor) -> np.ndarray:
    given = labels.cpu().numpy()
    if given.dtype.kind == "f":
        given = np.where(np.isnan(given), -1, given)
    if not ((given == 0) | (given == 1) | (given == -1)).all():
        raise InputError("labels must be 1, 0, or -1 for unknown")
    return given.astype(np.int8, copy=False)


def _numbers(array: Any, name: str, count: int) -> np.ndarray:
    if array is None:
        return np.arange(1, count + 1)
    given = _shaped(array, name, (count,)).cpu().numpy()
    if not (np.isfinite(given).all() and (given == np.floor(given)).all()):
        raise InputError(f"{name} must be whole numbers")
    numbers, uses = np.unique(given, return_counts=True)
    if uses.max() > 1:
        raise InputError(f"{name} holds {int(numbers[uses.argmax()])} more than once")
    return given.astype(np.int64)


def _reals(array: Any, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    return None if array is None else _shaped(array, name, shape).cpu().double().numpy()


def _channel_names(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"channel{index}" for index in range(count))
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    if not len(names) == len(set(names)) == count:
        raise InputError(f"channels must be {count} distinct names, not {names}")
    return names


def as_fitted(data: Dataset, posterior: "xarray.Dataset", quick: bool = False) -> Dataset:
    """The data with the fit's mask. Any other data is refused.

    With `quick`, large data is known by its shape and AOI numbers alone.
    """
    refusal, shape = "these are not the data that were fitted", posterior["p_specific"].shape
    if data.shape != shape:
        raise InputError(
            f"{refusal}: they have {data.shape} AOIs, frames and channels, and the fit has {shape}"
        )
    fitted = copy.copy(data)
    fitted.mask = torch.tensor(posterior["mask"].values, device=data.mask.device).bool()
    known = posterior.attrs.get("fingerprint")
    same = np.array_equal(data.aoi_numbers, posterior["aoi"].values)
    if same and known and not (quick and math.prod(shape) * data.side**2 > QUICK_PIXELS):
        same = any(each.fingerprint() == known for each in (fitted, data))
    if not same:
        raise InputError(f"{refusal}: their pixels, targets, AOIs or offset differ")
    return fitted
