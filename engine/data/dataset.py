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
from spotfuse.data.noise import Record, estimate_offset, sample_records
from spotfuse.errors import InputError
from spotfuse.kernels import Offset
from spotfuse.kernels.blocks import signed

if TYPE_CHECKING:
    import xarray

Index = np.ndarray | int
SIDES = range(5, 51)
MAX_IMAGES = 2**31 - 1
_PER_AOI = ("images", "xy", "on_target", "mask", "labels", "aoi_numbers", "positions", "lost")
_OFFSET_PIXELS = 1_500_000
# Past this many pixels a checksum takes longer than a picture should.
QUICK_PIXELS = 2**30


class Dataset:
    """Crops of P x P pixels that follow each AOI through the frames of a movie.

    Args:
        images: (aoi, frame, channel, P, P) raw counts, offset included. An array, a tensor on any
            device or a DLPack object. uint8, uint16, int16, int32 and float32 are not copied.
        xy: (aoi, frame, channel, 2) column and row of the target in its crop, from 0.
        on_target: (aoi,) False for control AOIs. Any order will do.
        offset: the camera's offset, as an `Offset` or one number, or a list with one for each
            channel. By default it is estimated from the images.
        mask: (aoi,) False leaves an AOI out of the fit.
        labels: (aoi, frame, channel) known states: 1, 0, or -1 for unknown.
        truth: what a simulation drew.
        aoi_numbers, frame_numbers: distinct integers that name the rows, by default from 1.
        positions: (aoi, channel, 2) column and row in the whole field.
        corners: (aoi, frame, channel, 2) column and row of each crop's first pixel in the field.
        pixel_offset, pixel_variance, pixel_gain: (aoi, channel, W, W) each pixel's own offset, read
            variance and relative gain, in a window that starts at the AOI's least `corners`. W is
            P if the crops do not move.
        lost: (aoi,) the number of the first frame without the target, or NaN if it stays.
        exposures: (channel,) the same integer for channels that were exposed together.
        times: (frame, channel) seconds. start_time: (channel,) the movie's own clock, in seconds.
        channels: the channels' names.
        priors: settings of `Priors` that came with the data.
    """

    MAPS = ("pixel_offset", "pixel_variance", "pixel_gain")

    def __init__(
        self,
        images: Any,
        xy: Any,
        on_target: Any,
        offset: Offset | float | Sequence[Offset | float] | None = None,
        *,
        mask: Any = None,
        labels: Any = None,
        truth: "xarray.Dataset | None" = None,
        aoi_numbers: Any = None,
        frame_numbers: Any = None,
        positions: Any = None,
        corners: Any = None,
        pixel_offset: Any = None,
        pixel_variance: Any = None,
        pixel_gain: Any = None,
        lost: Any = None,
        exposures: Any = None,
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
        self.labels = None if labels is None else _labels(_shaped(labels, "labels", shape))
        self.aoi_numbers = _numbers(aoi_numbers, "aoi_numbers", aois)
        self.frame_numbers = _numbers(frame_numbers, "frame_numbers", frames)
        self.positions = _reals(positions, "positions", (aois, channel_count, 2))
        self.corners = _integers(corners, "corners", (*shape, 2))
        self.lost = _reals(lost, "lost", (aois,))
        self.exposures = _integers(exposures, "exposures", (channel_count,))
        self.times = _reals(times, "times", (frames, channel_count))
        self.start_time = _reals(start_time, "start_time", (channel_count,))
        self.channels = _channel_names(channels, channel_count)
        self.name = None if name is None else str(name)
        self.priors = dict(priors) if priors else None
        self.truth = truth
        self.images = as_pixels(images)
        self.pixel_offset = self._map(pixel_offset, "pixel_offset")
        self.pixel_variance = self._map(pixel_variance, "pixel_variance")
        self.pixel_gain = self._map(pixel_gain, "pixel_gain")
        if offset is None and self.pixel_offset is not None:
            offset = self.pixel_offset.mean((0, 2, 3), float).tolist()
        self.offset_estimated = offset is None
        each = self._estimated_offsets() if offset is None else _offsets(offset, channel_count)
        self.offset, self.channel_offsets = each[0], None
        if any(other is not each[0] for other in each):
            self.offset = Offset(*np.concatenate([(o.values, o.weights) for o in each], 1))
            self.channel_offsets = each
        self._refuse_offset_above_pixels()

    @property
    def offsets(self) -> list[Offset]:
        """Each channel's. `offset` is the one that cosmos has, in which they are pooled."""
        return self.channel_offsets or [self.offset] * self.shape[2]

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
        for name in (*_PER_AOI, "corners", *self.MAPS):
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

    def window_places(self) -> np.ndarray:
        """(aoi, frame, channel, 2): each crop's corner, less its AOI's least. Without `corners`, a
        target that jumps by a whole pixel in its crop shows that the crop has moved."""
        corners = self.corners
        if corners is None:
            xy = self.xy.cpu().numpy()
            corners = -np.rint(np.diff(xy, axis=1, prepend=xy[:, :1])).astype(np.int32).cumsum(1)
        return (corners - corners.min(1, keepdims=True)).astype(np.int32)

    def pixel_maps(self) -> np.ndarray | None:
        """(3, aoi, channel, W, W), in which the channel's own stands in for one not given."""
        maps = [getattr(self, name) for name in self.MAPS]
        if all(each is None for each in maps):
            return None
        usual = np.array([(o.mean, o.variance, 1) for o in self.offsets], "f4").T[..., None, None]
        return np.stack(
            np.broadcast_arrays(*(u if m is None else m for m, u in zip(maps, usual, strict=True)))
        )

    def aoi_digests(self) -> list[bytes]:
        """A checksum of each AOI's pixels, targets, flags and shape."""
        flags = self.on_target + 2 * self.mask
        columns = [row_checksums(self.images), row_checksums(self.xy.float()), flags]
        columns += [torch.full_like(flags, size) for size in self.images.shape[1:4]]
        # Data that format 1 could hold keeps the fingerprint that it had then.
        if (maps := self.pixel_maps()) is not None:
            for each in (maps.swapaxes(0, 1), self.window_places()):
                columns.append(row_checksums(torch.tensor(each, device=flags.device)))
        return [row.tobytes() for row in torch.stack(columns, 1).cpu().numpy().astype("<i8")]

    def fingerprint(self) -> str:
        return fingerprint(self.aoi_digests(), self.offset)

    def _map(self, given: Any, name: str) -> np.ndarray | None:
        if given is None:
            return None
        values, (aois, _, channels) = as_tensor(given, name).cpu().float().numpy(), self.shape
        least = self.side + (0 if self.corners is None else int(self.window_places().max()))
        others = (getattr(self, each, None) for each in self.MAPS)
        size = next((each.shape[-1] for each in others if each is not None), 0)
        size = size or max([least, *values.shape[-1:]])
        if values.shape != (aois, channels, size, size):
            raise InputError(
                f"{name} has shape {values.shape}, but needs {(aois, channels, size, size)}"
            )
        if self.corners is None:
            self.corners = np.zeros((*self.shape, 2), np.int32)
        floor = {"pixel_offset": -np.inf, "pixel_variance": -1e-30, "pixel_gain": 0}[name]
        if not (np.isfinite(values) & (values > floor)).all():
            raise InputError(f"{name} must be finite{'' if floor < -1 else ' and positive'}")
        return values

    def _sample(self, most_aois: int, frames: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Some rows in use, and their images (aoi, n, channel, P, P)."""
        rows = np.flatnonzero(self.mask.cpu()) if self.mask.any() else np.arange(self.shape[0])
        rows = rows[:: -(-len(rows) // most_aois)]
        picked = self.pick(rows[:, None, None], frames[:, None], np.arange(self.shape[2]))
        return rows, picked[0].float()

    def _estimated_offsets(self) -> list[Offset]:
        most, frames = sample_records(*self.shape[:2], self.side, _OFFSET_PIXELS)
        rows, sample = self._sample(most, frames)
        places = self.window_places()[rows][:, frames]
        by_channel = zip(sample.movedim(2, 0).numpy(), np.moveaxis(places, 2, 0), strict=True)
        return [
            Offset(estimate_offset([Record.of(a, frames, at) for a, at in zip(*each, strict=True)]))
            for each in by_channel
        ]

    def _refuse_offset_above_pixels(self) -> None:
        """Catch the gross case from a sample. A fit checks the offset against the noise."""
        frames = np.arange(0, self.shape[1], max(self.shape[1] // 16, 1) | 1)
        for offset, each in zip(self.offsets, self._sample(32, frames)[1].unbind(2), strict=True):
            sample = each.flatten(-2).flatten(0, 1)
            sample = sample[sample.amax(1) > sample.amin(1)]  # constant frames are merely blank
            if self.mask.any() and len(sample) and (sample < offset.lowest).float().mean() > 0.9:
                raise InputError(
                    f"the offset is above the pixels: its lowest value is {offset.lowest:g} and "
                    f"the median pixel is {sample.median():g}; if the offset or the background "
                    "has been subtracted, give no offset"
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


def _offsets(offset: Any, channels: int) -> list[Offset]:
    if not isinstance(offset, list | tuple) or len(offset) == 1:
        return [as_offset(offset[0] if isinstance(offset, list | tuple) else offset)] * channels
    if len(offset) != channels:
        raise InputError(
            f"offset must be one number or an Offset, or one for each channel: got {len(offset)} "
            f"for {channels}"
        )
    return [as_offset(each) for each in offset]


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


def _integers(array: Any, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    if array is None:
        return None
    given = _shaped(array, name, shape).cpu().numpy()
    if not (abs(given) < 2**30).all() or (given % 1).any():
        raise InputError(f"{name} must be whole numbers")
    return given.astype(np.int32)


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
