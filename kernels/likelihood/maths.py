"""The pixel loop: Gaussian spots, the Gamma likelihood and the offset sum, for every pattern.

Intensities are in units of the gain, so a pixel's Gamma has shape a = mu / gain and rate 1. At
y, with r = y / a, its log density is a (log r - r + 1) - log(2 pi r y) / 2 - lgamma_error(a),
in which no large terms cancel.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from spotfuse.kernels.compiler import (
    Array,
    Buffer,
    Cell,
    Lanes,
    Number,
    SumOfLogs,
    any_lane,
    constant,
    log,
    loop,
    minimum,
    rough_exp2,
    rough_log,
    when,
    where,
)
from spotfuse.kernels.compiler.elementary import LN2
from spotfuse.kernels.compiler.recording import has_special_units
from spotfuse.kernels.likelihood.offset_sum import OffsetSum, OffsetTable, Shapes
from spotfuse.kernels.special import (
    STIRLING_FROM,
    stirling_errors,
    stirling_series,
)

Mixture = dict[int, Number]  # a weight for each of some patterns
ROUGH_LOGS_UP_TO = 150.0  # a shape multiplies their error: at most 0.003 nats in 14 x 14 pixels
CLEARANCE = 3.5  # noise sd from the background down to the histogram, to expect no pixel in it


class Spot(NamedTuple):
    height: Lanes
    width: Lanes
    x: Lanes
    y: Lanes


class Gradient(NamedTuple):
    background: Lanes
    gain: Lanes
    spots: dict[int, Spot]  # for the spots that the mixture's patterns hold


class Place(NamedTuple):
    """A pixel as one spot sees it."""

    brightness: Lanes  # over the spot's peak
    dx: Lanes
    dy: Lanes
    square: Lanes  # of the distance


class _Version(NamedTuple):
    """Rare cases need more work, so the loop is compiled four times and each block picks one."""

    ordinary: bool = False  # every pixel clears the histogram, and rough logs will do
    dim: bool = False  # a shape may be too small for Stirling's series
    rescaled: bool = False  # the offset's terms may leave float32's range


def present(pattern: int) -> list[int]:
    return [k for k in range(pattern.bit_length()) if pattern >> k & 1]


class _GradientSums:
    """One mixture's slopes in the shape, summed over pixels against what each parameter moves."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture = mixture
        self.slope, self.surplus = Cell(), Cell()
        spots = sorted({k for pattern in mixture for k in present(pattern)})
        self.moments = {k: [Cell() for _ in Place._fields] for k in spots}
        self.cells = [self.slope, self.surplus, *(c for k in spots for c in self.moments[k])]

    def add(
        self, used: Number, slopes: list[Lanes], surpluses: list[Lanes], places: list[Place]
    ) -> None:
        weighted = {pattern: slopes[pattern] * weight for pattern, weight in self.mixture.items()}
        self.slope.value += used * sum(weighted.values())
        self.surplus.value += used * sum(surpluses[m] * w for m, w in self.mixture.items())
        for k, cells in self.moments.items():
            brightness = places[k].brightness
            factors: list[Number] = [1.0, *places[k][1:]]
            pull = used * brightness * sum(s for m, s in weighted.items() if k in present(m))
            for cell, factor in zip(cells, factors, strict=True):
                cell.value += pull * factor

    def gradient(self, image: "PixelLoop") -> Gradient:
        """The surplus is gain x d/d gain, at a fixed light / gain."""
        by_background = self.slope.value * image.per_gain
        by_scale = by_background * image.background  # a change of gain rescales every intensity
        by_spot = {}
        for k, cells in self.moments.items():
            total, dx, dy, square = (cell.value * image.peaks[k] for cell in cells)
            height, per_width = image.spots[k].height, 1.0 / image.spots[k].width
            per_variance = per_width * per_width
            by_width = (square * per_variance - 2.0 * total) * per_width * height
            by_spot[k] = Spot(total, by_width, *(d * per_variance * height for d in (dx, dy)))
            by_scale = by_scale + total * height
        return Gradient(by_background, (self.surplus.value - by_scale) * image.per_gain, by_spot)


class PixelLoop:
    """One image's log likelihood under each pattern, and the gradient of each mixture of them."""

    def __init__(
        self,
        images: Buffer,
        side: int,
        background: Lanes,
        spots: Sequence[Spot],
        gain: Lanes,
        mixtures: Sequence[Mixture],
    ) -> None:
        self.pixel, self.side = images.pixels(side * side), side
        self.background, self.spots, self.gain, self.per_gain = background, spots, gain, 1.0 / gain
        self.floor = background * self.per_gain  # the shape with no spot
        self.falloffs = [(-0.5 / LN2) / (spot.width * spot.width) for spot in spots]
        self.peaks = [falloff * self.per_gain * (-LN2 / math.pi) for falloff in self.falloffs]
        self.amplitudes = [peak * spot.height for peak, spot in zip(self.peaks, spots, strict=True)]
        self.along_x = Array(0 if has_special_units() else side, len(spots))
        self.values = [Cell() for _ in range(2 ** len(spots))]
        self.sums = [_GradientSums(mixture) for mixture in mixtures]

    def over_pixels(self, add: Callable[[Lanes, list[Place]], None]) -> None:
        def bell(k: int, square: Lanes) -> Lanes:
            return rough_exp2(square * self.falloffs[k])

        # A Gaussian separates, which saves a CPU its exponential. A GPU's costs less than a load.
        separate, spots = not has_special_units(), list(enumerate(self.spots))
        for column in loop(self.side) if separate else ():
            dxs = [column.to("float") - spot.x for spot in self.spots]
            self.along_x[column] = [bell(k, dx * dx) for k, dx in enumerate(dxs)]
        for row in loop(self.side):
            dys = [row.to("float") - spot.y for spot in self.spots]
            across, down = Cell(), [bell(k, dy * dy) for k, dy in enumerate(dys)]
            for column in loop(self.side):
                places = []
                for k, spot in spots:
                    dx = across.value - spot.x
                    square = dx * dx + dys[k] * dys[k]
                    light = self.along_x[column][k] * down[k] if separate else bell(k, square)
                    places.append(Place(light, dx, dys[k], square))
                add(row * self.side + column, places)
                across.value += 1.0

    def rises(self, places: list[Place]) -> list[Lanes]:
        return [a * place.brightness for a, place in zip(self.amplitudes, places, strict=True)]


class ImageLikelihood(PixelLoop):
    """Of Gamma pixels on an offset's histogram."""

    def __init__(self, offset: OffsetTable, *image: Any) -> None:
        super().__init__(*image)
        self.offset = offset
        self.totals = [] if offset.nodes == 1 else [SumOfLogs() for _ in self.values]  # over nodes
        self.variances = SumOfLogs()  # of 2 pi y gain^2, which every pattern has
        self.darkest = Cell(-math.inf)  # count above the lowest offset, in an ordinary loop

    def evaluate(self) -> tuple[list[Lanes], list[Gradient]]:
        self._add_up()
        shared = self.variances.total(self.side**2) * -0.5
        values = [value.value + shared for value in self.values]
        for pattern, logs in enumerate(self.totals):
            values[pattern] += logs.total(self.side**2)
        return values, [sums.gradient(self) for sums in self.sums]

    def _add_up(self) -> None:
        smallest = sum((minimum(amplitude, 0.0) for amplitude in self.amplitudes), self.floor)
        dim = any_lane(~(smallest > STIRLING_FROM))
        if self.offset.nodes:
            with when(~dim & ~any_lane(self._looks_unusual())):
                self.darkest.value = math.inf
                self.over_pixels(partial(self._add_pixel, _Version(ordinary=True)))
        darkest = self.darkest.value + 0.0 * self.values[0].value  # NaN, if a pixel is
        unfinished = any_lane(~(darkest > self.offset.span))
        choices = {_Version(dim=True): dim, _Version(): ~dim}
        if self.offset.nodes != 1:
            wide = any_lane(~self._factors_fit(clear=False))
            choices = {version: flag & ~wide for version, flag in choices.items()}
            choices[_Version(dim=True, rescaled=True)] = wide
        for version, flag in choices.items():
            with when(unfinished & flag):
                for cell in (*self.values, *(c for s in self.sums for c in s.cells)):
                    cell.value = 0.0
                for logs in (self.variances, *self.totals):
                    logs.clear()
                self.over_pixels(partial(self._add_pixel, version))

    def _factors_fit(self, clear: bool) -> Lanes:
        return self.offset.factors_fit(self.per_gain, Shapes(self.floor, self.amplitudes), clear)

    def _looks_unusual(self) -> Lanes:
        noise = (self.background * self.gain).sqrt()
        unusual = self.background - CLEARANCE * noise < 0.5 * self.offset.span
        if self.offset.nodes > 1:
            unusual |= ~self._factors_fit(clear=True)
        if has_special_units():
            typical = sum((amplitude * (1 / 16) for amplitude in self.amplitudes), self.floor)
            return unusual | (typical > ROUGH_LOGS_UP_TO)
        return unusual

    def _add_pixel(self, version: _Version, index: Lanes, places: list[Place]) -> None:
        count, used = self.pixel(index) - self.offset.lowest, None
        if version.ordinary:
            self.darkest.value = minimum(count, self.darkest.value)
        else:
            used = count > 0.0
            count = where(used, count, self.offset.span + 1.0)
        weight = 1.0 if used is None else where(used, 1.0, 0.0)
        shapes = Shapes(self.floor, self.rises(places))
        base, sums = self.offset.sums(
            count, self.per_gain, shapes, version.ordinary, version.rescaled
        )
        pairs = zip(shapes.by_pattern(), sums, strict=True)
        terms = [self._term(base, shape, nodes, version) for shape, nodes in pairs]
        values, slopes, surpluses = map(list, zip(*terms, strict=True))
        for cell, value in zip(self.values, values, strict=True):
            cell.value += weight * value
        factors = [base * (self.gain * math.tau), *(constant(each.total) for each in sums)]
        for logs, factor in zip((self.variances, *self.totals), factors, strict=False):
            logs.add_log_of(factor if used is None else where(used, factor, 1.0))
        for gradient_sums in self.sums:
            gradient_sums.add(weight, slopes, surpluses, places)

    def _term(
        self, base: Lanes, shape: Lanes, nodes: OffsetSum, version: _Version
    ) -> tuple[Lanes, Lanes, Lanes]:
        """One pattern's value, its slope in the shape, and the mean of y - a over the nodes."""
        inverse = 1.0 / shape
        ratio = base * self.per_gain * inverse
        log_ratio = rough_log(ratio) if version.ordinary else log(ratio)
        surplus = shape * (ratio - 1.0)
        errors = stirling_errors(shape) if version.dim else stirling_series(inverse)
        value = (shape - 0.5) * log_ratio - surplus - errors[0] + nodes.top * LN2
        slope = log_ratio + errors[1]
        if isinstance(nodes.total, Lanes):
            share = 1.0 / nodes.total
            slope = slope + nodes.log_ratio * share
            surplus = surplus - nodes.gap * share * self.per_gain
        return where(shape > 0.0, value, math.nan) if version.dim else value, slope, surplus
