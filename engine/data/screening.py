"""Leave out the pixels and frames that the model cannot explain.

One pass gives each image's darkest, brightest and mean pixel, and a few frames give each AOI's
noise. Only the images that these make suspect are inspected pixel by pixel.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotfuse.data import outliers
from spotfuse.data.outliers import Grain
from spotfuse.errors import InputError
from spotfuse.kernels import Offset
from spotfuse.kernels.blocks import block_pixels, signed, spans

MAX_SHARE_BELOW_OFFSET = 0.05
RUN = 16  # frames sampled from each AOI, and frames in a row that show a pixel to be stuck
SATURATION_LEVELS = (1023, 4095, 16383, 32767, 65535)
COUNTS = ("pixels", "below_offset", "stuck", "saturated", "extreme", "blank")

_Found = Iterator[tuple[Tensor, Tensor]]  # batches of (image numbers, pixel numbers)


class Screened(NamedTuple):
    """`images` has the left-out pixels at or below the lowest offset, where kernels skip them.

    `usable` (aoi, frame, channel) is False for blank frames. `counts` holds, per AOI, the `pixels`
    in use, those of them that are `below_offset`, `stuck`, `saturated` or `extreme`, and the
    `blank` images.
    """

    images: Tensor
    usable: Tensor
    counts: dict[str, Tensor]


def screen(images: Tensor, offset: Offset) -> Screened:
    """Screen (aoi, frame, channel, P, P). An AOI's result depends on that AOI alone."""
    aois, frames, channels, side, _ = images.shape
    usable = torch.empty(images.shape[:3], dtype=torch.bool, device=images.device)
    counts = torch.empty((len(COUNTS), aois), dtype=torch.int64, device=images.device)
    result = images
    # The sampled frames are held as floats, so they bound a block of short records.
    aoi_pixels = channels * side * side * max(frames, 16 * min(frames, RUN))
    budget = block_pixels(images.device) * (128 if images.is_cpu else 16)
    for rows in spans(aois, budget // aoi_pixels):
        block = _Block(images[rows], offset)
        usable[rows], counts[:, rows] = block.screen()
        if block.changed:
            if result is images:
                result = _writable_copy(images, offset)
            signed(result)[rows] = signed(block.images)
    return Screened(result, usable, dict(zip(COUNTS, counts, strict=True)))


def check_offset(counts: Mapping[str, Any]) -> None:
    """Refuse a wrong offset, given `Screened.counts` of the AOIs in use, summed or not."""
    pixels, below, blank = (
        int(torch.as_tensor(counts[name]).sum()) for name in ("pixels", "below_offset", "blank")
    )
    if below > MAX_SHARE_BELOW_OFFSET * pixels:
        raise InputError(
            f"the offset is too high: {below / pixels:.1%} of the pixels lie at or below its "
            f"lowest value, and cosmos allows {MAX_SHARE_BELOW_OFFSET:.0%}; use the adaptive model"
        )
    if blank and not pixels:
        raise InputError(
            "every image is blank: constant, or no brighter than the offset. "
            "Was the offset measured in the light?"
        )


def _writable_copy(images: Tensor, offset: Offset) -> Tensor:
    holds_fill = images.is_floating_point() or torch.iinfo(images.dtype).min <= offset.lowest
    dtype = images.dtype if holds_fill else torch.float32
    return images.to(dtype, copy=True, memory_format=torch.contiguous_format)


class _Block:
    """A run of whole AOIs. Images are numbered in storage order, and pixels within an image."""

    def __init__(self, images: Tensor, offset: Offset) -> None:
        self.images, self.offset = images.contiguous(), offset
        self.shape, self.side = images.shape[:3], images.shape[-1]
        self.area = self.side**2
        self.step = max(block_pixels(images.device) // self.area, 1)
        self.changed, self.raw = False, not images.is_floating_point()
        self.end = 255 if images.dtype == torch.uint8 else 65535
        self.numbers = torch.arange(self.shape.numel(), device=images.device).view(self.shape)
        # Per image, of the pixels above the lowest offset; `skipped` counts the others.
        self.summary = images.new_zeros((4, self.shape.numel()), dtype=torch.float32)
        self.low, self.high, self.total, self.skipped = self.summary
        for rows in spans(len(self.low), self.step):
            pixels = self.images.view(-1, self.area)[rows].float()
            torch.amin(pixels, 1, out=self.low[rows])
            torch.amax(pixels, 1, out=self.high[rows])
            torch.sum(pixels, 1, out=self.total[rows])
        self.varying = (self.high > self.low).view(self.shape)
        self.unit = outliers.least_gap(self._sample(self.varying)[0])  # (aoi, channel)
        self._summarise(self.low <= offset.lowest)

    def screen(self) -> tuple[Tensor, Tensor]:
        """`usable`, and the rows of COUNTS."""
        below = self.skipped.view(self.shape).long()
        lit = self._lit()
        sample, distinct = self._sample(lit)
        grain = Grain(outliers.noise(sample, distinct, self.offset), self.unit)  # (aoi, channel)
        image_grain = Grain(*(each[:, None].expand(self.shape).flatten() for each in grain))
        # In this order, since each test must not take an earlier one's pixels for neighbours.
        stuck = self._leave_out(self._stuck(sample, distinct, grain))
        saturated = self._leave_out(self._saturated(lit, grain))
        if self.changed:
            sample, _ = self._sample(lit)
        stuck += self._leave_out(self._hot(sample, distinct, grain))
        extreme = self._leave_out(self._holes(lit.flatten(), image_grain))
        extreme += self._leave_out(self._spikes(lit.flatten(), image_grain))
        usable = self._lit() if self.changed else lit

        # Blank frames are not in use, but an AOI sunk below the offset is evidence against it.
        sunk = self.varying & (4 * below > self.area)
        in_use = usable | (sunk & (sunk.sum(1, keepdim=True) > 3 * usable.sum(1, keepdim=True)))
        counts = [in_use * self.area, in_use * below]
        counts += [usable * stuck, usable * saturated, usable * extreme, (~usable).long()]
        return usable, torch.stack(counts).sum((2, 3))

    def _read(self, numbers: Tensor) -> Tensor:
        """float32 (len(numbers), P * P)"""
        rows = signed(self.images).view(-1, self.area).index_select(0, numbers)
        return rows.view(self.images.dtype).float()

    def _inspect(self, suspect: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The suspect images' numbers and pixels, a bounded batch at a time."""
        numbers = suspect.flatten().nonzero()[:, 0]
        for rows in spans(len(numbers), self.step):
            yield numbers[rows], self._read(numbers[rows])

    def _summarise(self, which: Tensor) -> None:
        for numbers, pixels in self._inspect(which):
            skip = pixels <= self.offset.lowest
            high = pixels.amax(1)
            low = torch.where(skip, high[:, None], pixels).amin(1)
            total = pixels.masked_fill(skip, 0).sum(1)
            self.summary[:, numbers] = torch.stack([low, high, total, skip.float().sum(1)])

    def _leave_out(self, found: _Found) -> Tensor:
        """Sink the pixels found, and count them in each image."""
        before = self.skipped.clone()
        touched = torch.zeros_like(before, dtype=torch.bool)
        for numbers, pixels in found:
            if len(numbers):
                if not self.changed:
                    self.images, self.changed = _writable_copy(self.images, self.offset), True
                fill = min(math.floor(self.offset.lowest), 0)
                signed(self.images).view(-1, self.area)[numbers, pixels] = fill
                touched[numbers] = True
        if self.changed:
            self._summarise(touched)
        return (self.skipped - before).view(self.shape).long()

    def _level(self) -> Tensor:
        return self.total / (self.area - self.skipped).clamp(min=1) - self.offset.mean

    def _lit(self) -> Tensor:
        """False for images that are constant, largely skipped, or the offset's noise alone."""
        level = self._level().view(self.shape)
        noise = self.unit[:, None] / 2 + 6 * math.sqrt(self.offset.variance) / self.side
        # Where an AOI's light is often about as faint as that noise, only the darkest are blank.
        faint = ((level > noise / 2) & (level < 2 * noise)).sum(1, keepdim=True)
        lit = level > torch.where(10 * faint > self.shape[1], noise / 3, noise)
        return lit & ((self.high > self.low) & (3 * self.skipped < self.area)).view(self.shape)

    def _sample(self, lit: Tensor) -> tuple[Tensor, Tensor]:
        """Evenly spread lit frames (aoi, channel, n, P, P), and how many of them are distinct."""
        size = min(self.shape[1], RUN)
        seen = lit.transpose(1, 2).cumsum(2).contiguous()
        count = seen[..., -1:]
        ranks = torch.arange(size, device=lit.device) * count // size + 1
        frames = torch.searchsorted(seen, ranks).clamp(max=self.shape[1] - 1)
        numbers = self.numbers.transpose(1, 2).gather(2, frames)
        sample = self._read(numbers.flatten()).view(*numbers.shape, self.side, self.side)
        return sample, count[..., 0].clamp(1, size)

    def _saturated(self, lit: Tensor, grain: Grain) -> _Found:
        """Pixels at their AOI's top value, if they pile up there or a converter ends there."""
        high = self.high.view(self.shape).where(lit, -math.inf)
        top, unit = high.amax(1, keepdim=True), grain.unit[:, None]
        suspect = lit & (high == top)
        # Raw counts have known ends, also where 10 to 14 bits fill the upper end of 16.
        certain = self.raw & (top <= self.end) & (top + unit > self.end)
        likely = self.raw & torch.isin(top, top.new_tensor(SATURATION_LEVELS))
        # A pile spans images that differ, unlike a ray's track or a frame that was saved twice.
        total = self.total.view(self.shape)
        spread = (suspect & (total < total.where(suspect, -math.inf).amax(1, keepdim=True))).any(1)
        sd = grain.noise[:, None] * (top - self.offset.lowest).clamp(min=0).sqrt()
        tops, floors = (each.expand(self.shape).flatten() for each in (top, top - sd))
        ties, near = tallies = self.high.new_zeros((2, len(self.high)))
        for numbers, pixels in self._inspect((high >= top - sd) & (likely | spread[:, None])):
            ties[numbers] = (pixels == tops[numbers, None]).float().sum(1)
            near[numbers] = (pixels >= floors[numbers, None]).float().sum(1)
        ties, near = tallies.view(2, *self.shape).double().sum(2, keepdim=True)
        piled = spread[:, None] & outliers.is_pile(ties, near - ties, sd / unit)
        # A 16-bit camera's brightest pixel may be 4095 by chance, but not three times over.
        clipped = certain | (likely & (ties >= 3)) | piled
        for numbers, pixels in self._inspect(suspect & clipped):
            rows, places = (pixels == self.high[numbers, None]).nonzero().T
            yield numbers[rows], places

    def _stuck(self, sample: Tensor, distinct: Tensor, grain: Grain) -> _Found:
        """Pixels that keep one value, in the sample or, as drift moves them, in RUN frames."""
        aois, frames, channels = self.shape
        if frames < 3:
            return
        sample = sample.flatten(3)
        light = sample[:, :, 0].median(2).values - self.offset.mean
        sd = grain.noise * light.clamp(min=0).sqrt() / grain.unit
        stuck = outliers.stuck_pixels(sample.transpose(1, 2)[:, None], distinct, sd)
        if frames >= 2 * RUN:
            runs = self.images[:, : frames - frames % RUN].view(aois, -1, RUN, channels, self.area)
            stuck = torch.cat([stuck, outliers.stuck_pixels(runs, torch.full_like(sd, RUN), sd)])
        stuck = stuck[stuck[:, 3] > self.offset.lowest]
        stuck = stuck.unique(dim=0) if len(stuck) else stuck
        for rows in spans(len(stuck), block_pixels(stuck.device) // frames):
            aoi, channel, place = stuck[rows, :3].long().T
            numbers = self.numbers[aoi, :, channel]  # (pixel, frame)
            values = signed(self.images).view(-1, self.area)[numbers, place[:, None]]
            pixel, frame = (values.view(self.images.dtype).float() == stuck[rows, 3:]).nonzero().T
            yield numbers[pixel, frame], place[pixel]

    def _hot(self, sample: Tensor, distinct: Tensor, grain: Grain) -> _Found:
        """Pixels too mild to stand out in one frame, but that do so in their AOI's mean."""
        _, frames, channels = self.shape
        if frames >= RUN // 2:
            records = sample.flatten(0, 1), distinct.flatten(), Grain(*map(torch.flatten, grain))
            rows, places = outliers.hot_pixels(*records, self.offset)
            numbers = self.numbers[rows // channels, :, rows % channels]
            yield numbers.flatten(), places.repeat_interleave(frames)

    def _holes(self, lit: Tensor, grain: Grain) -> _Found:
        """An image's darkest pixel, where it lies far below the next."""
        level = self._level() + self.offset.mean
        suspect = lit & outliers.is_hole(self.low, level, grain, self.offset)
        for numbers, pixels in self._inspect(suspect):
            low = self.low[numbers]
            others = torch.where(pixels > low[:, None], pixels, math.inf).amin(1)
            darkest = pixels == low[:, None]
            hole = outliers.is_hole(low, others, grain.at(numbers), self.offset)
            hole &= darkest.sum(1) < 3
            rows, places = (darkest & hole[:, None]).nonzero().T
            yield numbers[rows], places

    def _spikes(self, lit: Tensor, grain: Grain) -> _Found:
        suspect = lit & (self.high > outliers.lowest_spike(self.low, grain, self.offset))
        for numbers, pixels in self._inspect(suspect):
            rows, places = outliers.spikes(
                pixels, self.low[numbers], grain.at(numbers), self.offset, self.side
            )
            yield numbers[rows], places
