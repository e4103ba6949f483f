"""One image's evidence, by matched filters.

Near the target the noise is taken as Gaussian, with one variance. A small change of a spot's place
adds a multiple of its derivative, so the log likelihood is quadratic in the multiples of a few
templates, and all but the heights integrate exactly. Every template is a function of x times one
of y, so overlaps are products of sums along each axis. Heights are in noise sd, and places in
widths.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

from spotfuse.kernels.compiler import (
    Array,
    Buffer,
    Cell,
    Lanes,
    Number,
    constant,
    exp,
    loop,
    maximum,
    minimum,
    rough_log,
    where,
)
from spotfuse.kernels.evidence import layout
from spotfuse.kernels.evidence.layout import CELLS, GRID, SHARES, Measurement, Parameters
from spotfuse.kernels.likelihood.maths import Spot

# The functions along an axis. The first six are fixed, and the last two move with the cell.
FLAT, OTHER, OTHER_SLOPE, OWN, OWN_SLOPE, OWN_CURVE, CELL, CELL_SLOPE = range(8)
FIXED = CELL
Template = tuple[int, int]  # its functions of x and of y
BACKGROUND = (FLAT, FLAT)
WIDENING = (OWN_CURVE, OWN), (OWN, OWN_CURVE)
Overlaps = dict[tuple[int, int], Lanes]  # of two functions along one axis, the lower first
TINY = 1e-6


def _spot(profile: int) -> list[Template]:
    """Its height, then its moves in x and in y."""
    return [(profile, profile), (profile + 1, profile), (profile, profile + 1)]


def _profile(pixel: Lanes, centre: Lanes, width: Lanes) -> list[Lanes]:
    """A Gaussian whose squares sum to 1, and its slopes in its centre and in its log width."""
    u = (pixel - centre) * (1.0 / width)
    value = exp(u * u * -0.5) * (1.0 / (width * math.sqrt(math.pi)).sqrt())
    return [value, value * u, value * (u * u - 0.5)]


class Dark(NamedTuple):
    lowest: Lanes
    mean: Lanes
    variance: Callable[[Lanes], Lanes]  # by a pixel's number
    counts: bool  # the pixels are Poisson
    per_pixel: bool


class Quadratic(NamedTuple):
    """log likelihood = value - log(spread) / 2 + sum_i pull_i t_i - sum_ij gram_ij t_i t_j / 2"""

    gram: dict[tuple[Template, Template], Lanes]
    pull: dict[Template, Lanes]
    value: Number = 0.0
    spread: Number = 1.0

    def integrate(self, name: Template, variance: Lanes, mean: Lanes | None = None) -> "Quadratic":
        """Over one template's multiple, under a Normal prior."""
        gram, pull, value = self.gram, self.pull, self.value
        if mean is not None:
            value = value + mean * (pull[name] - 0.5 * mean * gram[name, name])
            pull = {other: each - mean * gram[other, name] for other, each in pull.items()}
        spread = variance * maximum(gram[name, name], 0.0) + 1.0
        posterior, rest = variance / spread, [other for other in pull if other != name]
        reduced = {}
        for a, b in combinations_with_replacement(rest, 2):
            reduced[a, b] = reduced[b, a] = gram[a, b] - gram[a, name] * posterior * gram[b, name]
        pulls = {other: pull[other] - gram[other, name] * posterior * pull[name] for other in rest}
        value = value + pull[name] * posterior * pull[name] * 0.5
        return Quadratic(reduced, pulls, value, self.spread * spread)

    def along(self, name: Template) -> tuple[Lanes, Lanes]:
        return self.pull[name], maximum(self.gram[name, name], TINY)


class Height(NamedTuple):
    """A Gamma prior. Heights are integrated by Laplace's method in their logs, which is exact
    where the image says nothing."""

    mean: Lanes
    shape: Lanes

    def mode(self, pull: Lanes, gram: Lanes) -> Lanes:
        """The positive root of gram h^2 - (pull - rate) h - shape."""
        slope = pull - self.shape / self.mean
        root = (slope * slope + gram * self.shape * 4.0).sqrt() + abs(slope)
        return where(slope > 0.0, root, self.shape * 2.0) / where(slope > 0.0, gram * 2.0, root)

    def peak(self, h: Lanes, pull: Lanes, gram: Lanes) -> tuple[Lanes, Lanes]:
        """The log integrand at h, and its curvature in log h over the prior's."""
        ratio = h * (1.0 / self.mean)
        value = h * (pull - 0.5 * h * gram) + self.shape * (rough_log(ratio) - ratio + 1.0)
        return value, gram * h * h * (1.0 / self.shape) + 1.0


def _one_spot(form: Quadratic, name: Template, prior: Height) -> Lanes:
    value, curvature = prior.peak(prior.mode(*form.along(name)), *form.along(name))
    return value + form.value - 0.5 * rough_log(curvature * form.spread)


def _two_spots(form: Quadratic, own: Height, other: Height) -> Lanes:
    """The mode is found from that under Normal priors, by one step in each height."""
    (pull, gram), (other_pull, other_gram) = form.along((OWN, OWN)), form.along((CELL, CELL))
    overlap = form.gram[(OWN, OWN), (CELL, CELL)]
    a, b = (g + p.shape / (p.mean * p.mean) for g, p in ((gram, own), (other_gram, other)))
    top = b * (pull + own.shape / own.mean) - overlap * (other_pull + other.shape / other.mean)
    h = maximum(top / maximum(a * b - overlap * overlap, TINY * TINY), 0.0)
    k = other.mode(other_pull - overlap * h, other_gram)
    h = own.mode(pull - overlap * k, gram)
    (first, curve), (second, other_curve) = (
        own.peak(h, pull, gram),
        other.peak(k, other_pull, other_gram),
    )
    shared = overlap * h * k
    curvature = curve * other_curve - shared * shared * (1.0 / (own.shape * other.shape))
    return (
        first
        + second
        - shared
        + form.value
        - 0.5 * rough_log(maximum(curvature, 1.0) * form.spread)
    )


class _Axis:
    """The functions along x or y at each pixel, and their overlaps."""

    def __init__(
        self, side: int, given: Parameters, target: Lanes, own: Lanes, spots: list
    ) -> None:
        """`spots` are (centre, width) of the nearest fitted spot and of the others."""
        self.fixed, self.fitted = Array(side, FIXED), Array(side, len(spots))
        self.cells, self.cell_overlaps = Array(GRID * side, 2), Array(GRID, 2 * FIXED + 3)
        pairs = list(combinations_with_replacement(range(FIXED), 2))
        sums = [Cell() for _ in pairs]
        for i in loop(side):
            at = i.to("float")
            values = [
                constant(side**-0.5),
                *_profile(at, *spots[1])[:2],
                *_profile(at, own, given.width),
            ]
            self.fixed[i], self.fitted[i] = values, [_profile(at, *spot)[0] for spot in spots]
            for total, (a, b) in zip(sums, pairs, strict=True):
                total.value += values[a] * values[b]
        self.overlaps = {pair: total.value for pair, total in zip(pairs, sums, strict=True)}

        self.pairs = [(a, b) for b in (CELL, CELL_SLOPE) for a in range(b + 1)]
        for c in loop(GRID):
            centre, sums = (
                target + (c.to("float") - GRID // 2) * given.cell,
                [Cell() for _ in self.pairs],
            )
            for i in loop(side):
                values = [*self.fixed[i], *_profile(i.to("float"), centre, given.width)[:2]]
                self.cells[c * side + i] = values[FIXED:]
                for total, (a, b) in zip(sums, self.pairs, strict=True):
                    total.value += values[a] * values[b]
            self.cell_overlaps[c] = [total.value for total in sums]

    def at_cell(self, c: Lanes) -> Overlaps:
        return self.overlaps | dict(zip(self.pairs, self.cell_overlaps[c], strict=True))


class ImageEvidence:
    """`spots` were fitted to the image. The first is the one nearest the target, which is
    integrated afresh. The others stay as they are, but for some freedom in the second."""

    def __init__(
        self,
        images: Buffer,
        side: int,
        offset: Dark,
        given: Parameters,
        spots: list[Spot],
    ) -> None:
        self.side, self.given, nearest = side, given, spots[0]
        away = nearest.x - given.x, nearest.y - given.y
        near = away[0] * away[0] + away[1] * away[1] < given.jitter * given.jitter * layout.NEAR**2
        trust = 1.0 / (1.0 + given.width * given.width / (given.jitter * given.jitter * 16.0))
        self.moved = [each * where(near & (nearest.height > 0.0), trust, 0.0) for each in away]
        self.x, self.y = (
            _Axis(
                side, given, target, target + moved, [(spot[2 + i], spot.width) for spot in spots]
            )
            for i, (target, moved) in enumerate(zip((given.x, given.y), self.moved, strict=True))
        )
        read, weight = self._weights(offset)
        pulls, at_target = self._filter(images.pixels(side * side), offset, weight, spots)

        area = given.width * given.width * (4 * math.pi)
        error = (given.background_mean * given.gain + read) * (1 / side**2)
        doubt = given.background_sd * given.background_sd
        drift = pulls[BACKGROUND] * (1 / side) * (doubt / (doubt + error))
        light = maximum(given.background_mean + drift, given.background_mean * 0.1)
        excess = maximum(at_target - light, 0.0)
        dark, shot = light * given.gain + read, excess * given.gain
        least, share = layout.POISSON_SHOT if offset.counts else layout.GAMMA_SHOT
        variance = dark + maximum(excess * share, given.height_mean / area * least) * given.gain
        variance = variance + excess * excess * area * layout.HIGHEST_SNR**-2
        # A spot's own shot noise, as the filters for its height and for its place weigh it.
        self.true_noise = [(dark + shot * share) / variance for share in (4 / 3, 8 / 9)]
        self.per_noise = 1.0 / variance.sqrt()
        self.per_height = self.per_noise / area.sqrt()
        self.pulls = {name: pull * self.per_noise for name, pull in pulls.items()}
        other = (
            spots[1].height
            * self.per_noise
            / spots[1].width
            * (layout.FREEDOM / (4 * math.pi) ** 0.5)
        )
        self.nuisances = {BACKGROUND: doubt * side**2 / variance} | dict.fromkeys(
            _spot(OTHER), other * other
        )

    def _weights(self, offset: Dark) -> tuple[Lanes, Callable[[Lanes], Lanes] | None]:
        """The read variance at the target and, where pixels differ, each one's weight over the
        mean there. Weighted residuals make the target's filter that of weighted least squares."""
        if not offset.per_pixel:
            return offset.variance(constant(0, "word")), None
        shot, total, mass = (
            maximum(self.given.background_mean, TINY) * self.given.gain,
            Cell(),
            Cell(),
        )
        for j in loop(self.side):
            for i in loop(self.side):
                profile = self.x.fixed[i][OWN] * self.y.fixed[j][OWN]
                square = profile * profile + TINY
                mass.value += square
                total.value += square / (shot + offset.variance(j * self.side + i))
        usual = mass.value / total.value
        return usual - shot, lambda at: minimum(
            usual / (shot + offset.variance(at)), layout.HEAVIEST
        )

    def _filter(
        self,
        pixel: Callable[[Lanes], Lanes],
        offset: Dark,
        weight: Callable[[Lanes], Lanes] | None,
        spots: list[Spot],
    ) -> tuple[dict[Template, Lanes], Lanes]:
        """The residual's overlap with each fixed template, and the mean light at the target. Each
        row's overlaps with the cells' functions of x are kept."""
        side, (lowest, mean, *_) = self.side, offset
        names = [BACKGROUND, *_spot(OTHER), *_spot(OWN), *WIDENING]
        pulls, fitted_light = {name: Cell() for name in names}, Cell()
        self.rows = Array(side * GRID, 2)
        peaks = [spot.height / (spot.width * (2 * math.sqrt(math.pi))) for spot in spots]
        for j in loop(side):
            down, sums = self.y.fixed[j], [Cell() for _ in range(FIXED + 2 * GRID)]
            ridges = [peak * value for peak, value in zip(peaks, self.y.fitted[j], strict=True)]
            for i in loop(side):
                nearest, *others = (r * v for r, v in zip(ridges, self.x.fitted[i], strict=True))
                raw, across = pixel(j * side + i), self.x.fixed[i]
                # A pixel that is skipped takes its fitted value.
                residual = where(
                    raw > lowest, raw - (mean + self.given.background_mean) - sum(others), nearest
                )
                if weight:
                    residual = nearest + (residual - nearest) * weight(j * side + i)
                fitted_light.value += sum(others) * across[OWN] * down[OWN]
                functions = across + [f for c in range(GRID) for f in self.x.cells[i + c * side]]
                for total, function in zip(sums, functions, strict=True):
                    total.value += residual * function
            totals = [total.value for total in sums]
            for (of_x, of_y), pull in pulls.items():
                pull.value += totals[of_x] * down[of_y]
            for c in range(GRID):
                self.rows[j + c * side] = totals[FIXED + 2 * c : FIXED + 2 * c + 2]
        found = {name: pull.value for name, pull in pulls.items()}
        mass = self.x.overlaps[FLAT, OWN] * self.y.overlaps[FLAT, OWN] * side
        above = (found[OWN, OWN] + fitted_light.value) / maximum(mass, TINY)
        return found, self.given.background_mean + above

    def _form(self, pulls: dict[Template, Lanes], x: Overlaps, y: Overlaps) -> Quadratic:
        """With the background and the other spot integrated out. Relative to no spot at all."""
        gram = {}
        for a, b in combinations_with_replacement(pulls, 2):
            ends = [(min(pair), max(pair)) for pair in zip(a, b, strict=True)]
            gram[a, b] = gram[b, a] = x[ends[0]] * y[ends[1]]
        form = Quadratic(gram, pulls)
        for name, variance in self.nuisances.items():
            form = form.integrate(name, variance)
        return Quadratic(form.gram, form.pull)

    def evaluate(self, likelihood: Buffer) -> tuple[Lanes, Measurement]:
        """Stores (share, 1 + cell), over the best of them. Returns the log of that best."""
        given, side = self.given, self.side
        full = Height(given.height_mean * self.per_height, given.height_shape)
        square = 1.0 + 1.0 / full.shape
        priors = {
            share: Height(full.mean * mean, 1.0 / (square * (1 + spread) - 1.0))
            for share, (mean, spread) in layout.PARTIAL.items()
        } | {layout.FULL: full}
        nonspecific = Height(given.nonspecific_mean * self.per_height, given.nonspecific_shape)

        alone = self._form(self.pulls, self.x.overlaps, self.y.overlaps)
        own, *moves = _spot(OWN)
        per_pixel = full.mode(*alone.along(own)) / given.width  # a move's multiple

        def jittered(form: Quadratic) -> Quadratic:
            sd = per_pixel * given.jitter
            for move, moved in zip(moves, self.moved, strict=True):
                form = form.integrate(move, sd * sd, -moved * per_pixel)
            return form

        logs, heights = Array(1 + CELLS, len(SHARES)), Array(CELLS, 2)
        first: list[Number] = [0.0, *(_one_spot(jittered(alone), own, p) for p in priors.values())]
        logs[0] = first
        best = Cell(_largest(first))
        blur = given.cell / given.width * layout.CELL_BLUR
        for row in loop(GRID):
            y = self.y.at_cell(row)
            for column in loop(GRID):
                sums = [Cell() for _ in range(3)]
                for j in loop(side):
                    (plain, sloped), down = (
                        self.rows[column * side + j],
                        self.y.cells[row * side + j],
                    )
                    terms = plain * down[0], sloped * down[0], plain * down[1]
                    for total, term in zip(sums, terms, strict=True):
                        total.value += term
                pulls = {
                    n: s.value * self.per_noise for n, s in zip(_spot(CELL), sums, strict=True)
                }
                form = self._form(self.pulls | pulls, self.x.at_cell(column), y)
                # The noise already blurs a place by 2 / h^2, and the cell adds what is lacking.
                cell, *slopes = _spot(CELL)
                sd = nonspecific.mode(*form.along(cell)) * blur
                for slope in slopes:
                    form = form.integrate(slope, maximum(sd * sd - 2.0, 0.0))
                values = [_one_spot(form, cell, nonspecific)]
                like_specific = maximum(_one_spot(form, cell, full), values[0] - layout.UNLIKE)
                values = [where(_is_beside(row) & _is_beside(column), like_specific, values[0])]
                values += [_two_spots(jittered(form), p, nonspecific) for p in priors.values()]
                logs[row * GRID + column + 1] = values
                best.value = maximum(_largest(values), best.value)
                pull, gram = form.along(cell)
                gram = maximum(gram, 0.1)  # a cell outside the crop measures nothing
                heights[row * GRID + column] = [pull / gram, (pull * pull / gram - 1.0) / gram]

        top, moments = best.value, [Cell() for _ in range(3)]

        def store(place: Lanes | int) -> Lanes:
            relative = [exp(value - top) + layout.FLOOR for value in logs[place]]
            for share, value in enumerate(relative):
                likelihood.store(place + share * (1 + CELLS), value)
            return relative[layout.NONE]

        store(0)
        for c in loop(CELLS):
            weight = store(c + 1)
            moments[0].value += weight
            for total, value in zip(moments[1:], heights[c], strict=True):
                total.value += weight * value
        mean, square = (total.value / moments[0].value for total in moments[1:])
        return top, self._measure(alone, jittered(alone), per_pixel, mean, square)

    def _measure(
        self, alone: Quadratic, jittered: Quadratic, per_pixel: Lanes, mean: Lanes, square: Lanes
    ) -> Measurement:
        own, *moves = _spot(OWN)
        unit, h = 1.0 / self.per_height, per_pixel * self.given.width

        def measured(names: Sequence[Template], scale: Lanes) -> tuple[Lanes, Lanes]:
            """The multiple that these templates share, over `scale`, and its variance."""
            pull = sum(alone.pull[name] - alone.gram[name, own] * h for name in names)
            gram = maximum(constant(sum(alone.gram[a, b] for a in names for b in names)), TINY)
            return pull / (gram * scale), 1.0 / (gram * scale * scale)

        (x, x_variance), (y, y_variance) = (measured([move], per_pixel) for move in moves)
        pull, gram = jittered.along(own)
        return Measurement(
            pull / gram * unit,
            unit * unit * (1.0 / gram + (self.true_noise[0] - 1.0) / alone.along(own)[1]),
            x + self.moved[0],
            y + self.moved[1],
            (x_variance + y_variance) * 0.5 * self.true_noise[1],
            *measured(WIDENING, h),
            mean * unit,
            square * unit * unit,
        )


def _is_beside(index: Lanes) -> Lanes:
    return abs(index.to("float") - GRID // 2) < 1.5


def _largest(values: Sequence[Number]) -> Lanes:
    top = constant(values[-1])
    for value in values[:-1]:
        top = maximum(top, value)
    return top
