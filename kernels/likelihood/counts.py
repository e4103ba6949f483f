"""The pixel loop for a `PixelOffset`: a shifted Poisson, with no sum over offsets.

Read noise of variance q acts as q more photons (Huang et al., Nature Methods 10, 653). In units of
the gain, y = light + q is Poisson with the mean a = mu + q, and its log density is
y log a - a - lgamma(y + 1). That is linear in y, so the estimates are unbiased whatever the noise's
shape. It serves where y < 0 too, with lgamma held at 0. About n = max(y, 0) + 1 no terms cancel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from spotfuse.kernels.compiler import Buffer, Cell, Lanes, SumOfLogs, log, maximum, where
from spotfuse.kernels.likelihood.maths import Gradient, ImageLikelihood, PixelLoop, Place
from spotfuse.kernels.likelihood.offset_sum import OffsetTable, Shapes
from spotfuse.kernels.pixel_offset import PER_PIXEL
from spotfuse.kernels.special import HALF_LOG_2PI, stirling_errors


def read_variances(variances: Buffer, side: int, layout: int) -> Callable[[Lanes], Lanes]:
    """By a pixel's number, whether each pixel has its own or each image."""
    if layout == PER_PIXEL:
        return variances.pixels(side * side)
    variance = variances.load(0)
    return lambda _: variance


class CountLikelihood(PixelLoop):
    def __init__(self, lowest: Lanes, variances: Callable[[Lanes], Lanes], *image: Any) -> None:
        super().__init__(*image)
        self.lowest, self.read_variance = lowest, variances
        self.shared, self.log_n = Cell(), SumOfLogs()  # what every pattern has

    def evaluate(self) -> tuple[list[Lanes], list[Gradient]]:
        self.over_pixels(partial(self._add_pixel, log(self.gain) + HALF_LOG_2PI))
        shared = self.shared.value - 0.5 * self.log_n.total(self.side**2)
        return [v.value + shared for v in self.values], [s.gradient(self) for s in self.sums]

    def _add_pixel(self, constant: Lanes, index: Lanes, places: list[Place]) -> None:
        raw, q = self.pixel(index), self.read_variance(index) * (self.per_gain * self.per_gain)
        used = raw > self.lowest
        weight, y = where(used, 1.0, 0.0), where(used, raw * self.per_gain + q, 0.0)
        n = maximum(y, 0.0) + 1.0
        per_n, (lgamma_error, digamma_error) = 1.0 / n, stirling_errors(n)
        self.shared.value -= weight * (lgamma_error + constant)
        self.log_n.add_log_of(n)
        slopes, surpluses, shapes = [], [], Shapes(self.floor + q, self.rises(places))
        for cell, a in zip(self.values, shapes.by_pattern(), strict=True):
            log_ratio = where(a > 0.0, log(a * per_n), float("nan"))
            cell.value += weight * (y * log_ratio - (a - n))
            slopes.append(y / a - 1.0)
            by_y = log_ratio + where(y > 0.0, digamma_error, 0.0)
            surpluses.append(-(slopes[-1] * q * 2.0 + by_y * (y + q) + 1.0))  # see `gradient`
        for sums in self.sums:
            sums.add(weight, slopes, surpluses, places)


def pixel_loop(
    images: Buffer, table: Buffer, variances: Buffer | None, side: int, nodes: int
) -> Callable[..., ImageLikelihood | CountLikelihood]:
    """For what `pixel_offset.for_kernels` gives. It takes the background, spots, gain, mixtures."""
    if variances is None:
        return partial(ImageLikelihood, OffsetTable(table, nodes), images, side)
    read = read_variances(variances, side, nodes)
    return partial(CountLikelihood, table.at(0), read, images, side)
