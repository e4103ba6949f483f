"""One image's matched filters. The templates have mean 0, so the background does not matter."""

import math
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from spotfuse.kernels.compiler import Array, Buffer, Cell, Lanes, Number, exp, loop, maximum, where
from spotfuse.kernels.likelihood.maths import Spot

T = TypeVar("T")


class Match(NamedTuple, Generic[T]):
    """The least-squares spot at one place."""

    x: T
    y: T
    height: T  # never negative
    drop: T  # in the sum of squared residuals
    light: T  # its mean over the pixels


def _bell(at: Lanes, centre: Lanes, width: Lanes) -> tuple[Lanes, Lanes]:
    """exp(-u^2 / 2), and the distance u in widths."""
    u = (at.to("float") - centre) * (1.0 / width)
    return exp(u * u * -0.5), u


class Search:
    """Of what is left of an image without its mean and these `spots`."""

    def __init__(
        self, pixel: Callable[[Lanes], Lanes], side: int, lowest: Lanes, spots: Iterable[Spot]
    ) -> None:
        self.side, self.residual, self.along_x = side, Array(side * side, 1), Array(side, 3)
        total, count, taken = Cell(), Cell(), Cell()
        for at in loop(side * side):
            used = pixel(at) > lowest
            total.value += where(used, pixel(at), 0.0)
            count.value += where(used, 1.0, 0.0)
        self.mean = total.value / maximum(count.value, 1.0)
        for at in loop(side * side):  # a pixel that is skipped takes the mean
            self.residual[at] = [where(pixel(at) > lowest, pixel(at) - self.mean, 0.0)]
        for spot in spots:
            peak = spot.height / (spot.width * spot.width * (2 * math.pi))
            for i in loop(side):
                self.along_x[i] = [_bell(i, spot.x, spot.width)[0] * peak, 0.0, 0.0]
            for j in loop(side):
                down = _bell(j, spot.y, spot.width)[0]
                for i in loop(side):
                    light = down * self.along_x[i][0]
                    self.residual[j * side + i] = [self.residual[j * side + i][0] - light]
                    taken.value += light
        self.lift = taken.value * side**-2

    def likeliest_place(self, filters: Buffer) -> tuple[Lanes, Lanes]:
        """`filters` is (2, P, P): a profile about each pixel, and the templates' inverse norms."""
        side = self.side
        rows, scores = Array(side * side, 1), Array(side * (side + 2), 1)  # with a margin of a row

        def filtered(values: Array, line: Lanes, lift: Number) -> list[Lanes]:
            sums = [Cell() for _ in range(side)]
            for i in loop(side):
                here = values[line * side + i][0] + lift
                for centre, total in enumerate(sums):
                    total.value += here * filters.at(i * side, centre)
            return [total.value for total in sums]

        for j in loop(side):
            for column, value in enumerate(filtered(self.residual, j, self.lift)):
                rows[j + column * side] = [value]
            scores[j] = scores[j + side * (side + 1)] = [0.0]
        for i in loop(side):
            for row, value in enumerate(filtered(rows, i, 0.0)):
                scores[i + (row + 1) * side] = [value * filters.at(i, (side + row) * side)]

        best = [Cell(-math.inf), *(Cell() for _ in range(6))]
        for j in loop(side):
            for i in loop(side):
                around = [scores[j * side + i + (side + s)][0] for s in (0, -1, 1, -side, side)]
                better = around[0] > best[0].value
                for cell, value in zip(best, [*around, i.to("float"), j.to("float")], strict=True):
                    cell.value = where(better, value, cell.value)
        top, left, right, above, below, x, y = (cell.value for cell in best)

        def vertex(place: Lanes, before: Lanes, after: Lanes) -> Lanes:
            step = (after - before) / maximum((top * 2.0 - before - after) * 2.0, 1e-6)
            return place + where((place > 0.5) & (place < side - 1.5), step, 0.0)

        return vertex(x, left, right), vertex(y, above, below)

    def _overlaps(self, x: Lanes, y: Lanes, width: Lanes, powers: list[tuple[int, int]]) -> list:
        """With a bell times each pair of powers of the distances along x and y."""
        for i in loop(self.side):
            bell, u = _bell(i, x, width)
            self.along_x[i] = [bell, bell * u, bell * u * u]
        totals = [Cell() for _ in powers]
        for j in loop(self.side):
            sums = {power: Cell() for power, _ in powers}
            for i in loop(self.side):
                here = self.residual[j * self.side + i][0] + self.lift
                for power, total in sums.items():
                    total.value += here * self.along_x[i][power]
            bell, u = _bell(j, y, width)
            for (of_x, of_y), total in zip(powers, totals, strict=True):
                total.value += sums[of_x].value * (bell, bell * u, bell * u * u)[of_y]
        return [total.value for total in totals]

    def match(self, x: Lanes, y: Lanes, width: Lanes) -> Match:
        sums = [Cell() for _ in range(4)]
        for i in loop(self.side):
            across, down = (_bell(i, centre, width)[0] for centre in (x, y))
            for total, value in zip(
                sums, (across, down, across * across, down * down), strict=True
            ):
                total.value += value
        mass = sums[0].value * sums[1].value
        energy = sums[2].value * sums[3].value - mass * mass * self.side**-2
        overlap = maximum(self._overlaps(x, y, width, [(0, 0)])[0], 0.0)
        peak = overlap / maximum(energy, 1e-30)
        height = peak * width * width * (2 * math.pi)
        return Match(x, y, height, peak * overlap, peak * mass * self.side**-2)

    def elongation(self, spot: Spot) -> tuple[Lanes, Lanes]:
        """The overlaps with a bell times dx^2 - dy^2, and times 2 dx dy."""
        xx, yy, xy = self._overlaps(spot.x, spot.y, spot.width, [(2, 0), (0, 2), (1, 1)])
        return xx - yy, xy * 2.0
