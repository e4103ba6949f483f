"""The sum over the camera's offset at one pixel, relative to its term for the lowest node."""

from collections.abc import Callable
from typing import NamedTuple

from spotfuse.kernels.compiler import (
    Buffer,
    Cell,
    Lanes,
    Number,
    any_lane,
    constant,
    log,
    loop,
    maximum,
    rough_exp2,
    rough_log,
    when,
    where,
)
from spotfuse.kernels.compiler.elementary import LN2
from spotfuse.kernels.histogram import BINS_PER_TILE, NO_WEIGHT, TABLE_HEADER

Log = Callable[[Lanes], Lanes]
Node = tuple[Lanes, Lanes]  # its distance above the lowest offset, and log2 of its weight
# Powers of 2 by which a term may exceed the first. A shape below 1 can add 24 more; then nothing
# overflows yet, and a factor that underflows loses under 2^-22 of the sum.
WIDEST_RANGE = 80.0


class Shapes(NamedTuple):
    """A pixel's Gamma shape with no spot, and what each spot adds to it."""

    floor: Lanes
    rises: list[Lanes]

    def by_pattern(self) -> list[Lanes]:
        shapes = [self.floor]
        for rise in self.rises:
            shapes += [shape + rise for shape in shapes]
        return shapes


class _Term(NamedTuple):
    intercept: Lanes
    log_ratio: Lanes  # of the pixel's intensity above this node to that above the lowest
    gap: Lanes  # from the lowest node to this one

    @classmethod
    def of(cls, base: Lanes, gap: Lanes, weight: Lanes, per_gain: Lanes, log: Log) -> "_Term":
        rest = base - gap
        gap = base - rest  # as rounded: both terms must see one node, or bright pixels drift
        return cls(weight + gap * (per_gain * (1 / LN2)), log(rest * (1.0 / base)), gap)

    def exponent(self, shape: Lanes) -> Lanes:
        """log2 of the node's term."""
        return self.intercept + (shape * (1 / LN2) - 1 / LN2) * self.log_ratio


class OffsetSum(NamedTuple):
    """Sums over nodes of 2^(exponent - top), alone and times each node's log ratio and gap."""

    total: Number
    log_ratio: Number = 0.0
    gap: Number = 0.0
    top: Number = 0.0

    def plus(self, value: Lanes, term: _Term) -> "OffsetSum":
        log_ratio, gap = self.log_ratio + value * term.log_ratio, self.gap + value * term.gap
        return OffsetSum(self.total + value, log_ratio, gap, self.top)


def _add_factored(sums: list[OffsetSum], terms: list[_Term], shapes: Shapes) -> list[OffsetSum]:
    """A term is exponential in the shape, so each spot gives it one factor, and K + 1
    exponentials serve all 2^K patterns. Only where `OffsetTable.factors_fit`."""
    for term in terms:
        values = [rough_exp2(term.exponent(shapes.floor))]
        for rise in shapes.rises:
            factor = rough_exp2(rise * (1 / LN2) * term.log_ratio)
            values += [value * factor for value in values]
        sums = [so_far.plus(value, term) for so_far, value in zip(sums, values, strict=True)]
    return sums


def _add_rescaled(sums: list[OffsetSum], terms: list[_Term], shapes: Shapes) -> list[OffsetSum]:
    """For exponents of any size: each pattern's largest is taken out."""
    updated = []
    for so_far, shape in zip(sums, shapes.by_pattern(), strict=True):
        top = constant(so_far.top)
        for term in terms:
            top = maximum(term.exponent(shape), top)
        rescale = rough_exp2(so_far.top - top)
        total, log_ratio, gap = (
            rescale * part if isinstance(part, Lanes) or part else 0.0 for part in so_far[:3]
        )
        updated.append(OffsetSum(total, log_ratio, gap, top))
        for term in terms:
            updated[-1] = updated[-1].plus(rough_exp2(term.exponent(shape) - top), term)
    return updated


class OffsetTable:
    """The layout is `Histogram.table`'s. `nodes` is 0 where every bin is summed.

    `clear` promises that a pixel lies above the whole histogram, and that rough logs will do.
    """

    def __init__(self, table: Buffer, nodes: int) -> None:
        self.table, self.nodes = table, nodes
        header = map(table.at, range(TABLE_HEADER))
        self.lowest, self.span, self.rules_per_count, tiles, self.lightest_first = header
        self.tiles = tiles.to("word")

    def factors_fit(self, per_gain: Lanes, peak: Shapes, clear: bool) -> Lanes:
        """Whether float32 can hold an image's terms, and their factors, without rescaling."""
        span, first_weight = self.span, self.lightest_first
        if clear:
            rule = self._whole_rule()
            span, first_weight = rule[-1][0] - rule[0][0], rule[0][1]
        fit = (span * (per_gain * (1 / LN2)) - first_weight < WIDEST_RANGE) & (peak.floor > 0.0)
        for rise in peak.rises:
            fit &= ~(rise < 0.0)
        return fit

    def sums(
        self, count: Lanes, per_gain: Lanes, shapes: Shapes, clear: bool, rescaled: bool
    ) -> tuple[Lanes, list[OffsetSum]]:
        """For a pixel `count` above the lowest offset: its intensity above the lowest node, and
        a sum for each pattern."""
        patterns, add = 2 ** len(shapes.rises), _add_rescaled if rescaled else _add_factored
        if self.nodes == 1:
            return count, [OffsetSum(1.0)] * patterns
        if self.nodes:
            (lowest, weight), *others = self._whole_rule() if clear else self._rule_below(count)
            base, logarithm = count - lowest, rough_log if clear else log
            terms = [_Term.of(base, above - lowest, w, per_gain, logarithm) for above, w in others]
            first = OffsetSum(1.0, top=weight) if rescaled else OffsetSum(rough_exp2(weight))
            return base, add([first] * patterns, terms, shapes)

        start = (0.0, 0.0, 0.0, NO_WEIGHT / 2) if rescaled else (0.0, 0.0, 0.0)
        running = [[Cell(value) for value in start] for _ in range(patterns)]

        def so_far() -> list[OffsetSum]:
            return [OffsetSum(*(cell.value for cell in cells)) for cells in running]

        for tile in loop(self.tiles):
            terms = []
            for above, weight in self._row(self.table.at, tile, BINS_PER_TILE):
                below = above < count
                above, weight = where(below, above, 0.0), where(below, weight, NO_WEIGHT)
                terms.append(_Term.of(count, above, weight, per_gain, log))
            for cells, updated in zip(running, add(so_far(), terms, shapes), strict=True):
                for cell, value in zip(cells, updated, strict=False):
                    cell.value = value
        return count, so_far()

    def _row(self, read: Callable[[Lanes, int], Lanes], row: Lanes, nodes: int) -> list[Node]:
        first = row * (2 * nodes)
        starts = range(TABLE_HEADER, TABLE_HEADER + 2 * nodes, 2)
        return [(read(first, start), read(first, start + 1)) for start in starts]

    def _whole_rule(self) -> list[Node]:
        return self._row(self.table.at, constant(0, "word"), self.nodes)

    def _rule_below(self, count: Lanes) -> list[Node]:
        """The Gauss rule of the bins that lie below the pixel."""
        cells = [(Cell(above), Cell(weight)) for above, weight in self._whole_rule()]
        inside = ~(count > self.span)
        with when(any_lane(inside)):
            row = where(inside, (count * self.rules_per_count).ceil(), 0.0).to("word")
            nodes = self._row(self.table.gather, row, self.nodes)
            for (above, weight), node in zip(cells, nodes, strict=True):
                above.value, weight.value = node
        return [(above.value, weight.value) for above, weight in cells]
