"""A camera's variance is a line in its mean: gain x (mean - offset) + read variance.

Noise is measured on differences between frames, which cancel the fixed pattern, and between
neighbouring pixels, which cancel the spots.
"""

import math
from typing import Any, NamedTuple

import numpy as np

CURVE, MEAN = (
    np.array([1, -2, 1], "f4") / 6**0.5,
    np.array([1, 4, 1], "f4") / 6,
)  # MEAN is CURVE squared
BLUR = np.array([1, 4, 6, 4, 1], "f4") / 16
INNER = (..., slice(1, -1), slice(1, -1))
CHANGED = 4.0  # sd of a blurred difference, past which a spot has come or gone
GLARE = 10.0  # sd of the noise above the background; 3 pixels around such light are left out
HOT = 20.0  # times its neighbours' light and the noise
WILDEST = 40.0  # times its expected value, at which a squared difference is cut
USUAL_PHOTONS = 30.0  # in a pixel; it sets the gain where the light does not vary at all
FEWEST_GROUPS, MOST_RECORDS, RUN = 12, 128, 12  # a run is of consecutive frames
DISAGREES = (0.25, 4.0)  # a share of the gain, and standard errors


class Record(NamedTuple):
    """Some frames of one AOI in one channel, (n, P, P). NaN marks a pixel that says nothing."""

    pixels: np.ndarray
    places: np.ndarray  # (n, 2): where each crop starts on the chip
    follows: np.ndarray  # (n - 1,): the next frame is the movie's next, on the same pixels
    read_variance: np.ndarray | float = 0.0  # as far as a map gives it

    @classmethod
    def of(
        cls, pixels: np.ndarray, frames: np.ndarray, places: np.ndarray, read: Any = 0.0
    ) -> "Record":
        """Without blank frames, and saturated or hot pixels."""
        blank = (pixels.min((1, 2)) == pixels.max((1, 2)))[:, None, None]
        top = pixels == pixels.max()
        saturated = top & (top.sum() > 3) & (top.sum() > (pixels == pixels.max() - 1).sum())
        above = np.pad(pixels.mean(0) - np.median(pixels[0]), 1, "reflect")
        beside = np.max([np.roll(above, step, axis) for step in (1, -1) for axis in (0, 1)], 0)
        hot = (above > HOT * (beside.clip(0) + np.median(abs(np.diff(pixels[0])))))[1:-1, 1:-1]
        saturated |= hot & (np.count_nonzero(np.diff(pixels[0])) > pixels[0].size / 2)
        follows = (np.diff(frames) == 1) & (places[1:] == places[:-1]).all(1)
        return cls(np.where(blank | saturated, np.nan, pixels), places, follows, read)


class Steps(NamedTuple):
    """From frame to frame, each (pair, P, P) and NaN where more than noise has changed."""

    square: np.ndarray  # half the squared change
    fine: np.ndarray  # the same for a filter that spots hardly pass; without the edges
    light: np.ndarray  # the two frames' mean

    @classmethod
    def of(cls, record: Record) -> "Steps":
        x, follows = record.pixels, record.follows
        change, light = x * np.float32(2**0.5), x  # with no pair, a frame's own roughness must do
        if follows.any():
            change, light = np.diff(x, axis=0)[follows], (x[1:] + x[:-1])[follows] / 2
        change = change - mean_of(change, (1, 2))[:, None, None]
        change[~(abs(change) > 0).any((1, 2))] = np.nan  # a frame that was saved twice
        fine = filtered(change, CURVE) ** 2 / 2
        blurred = filtered(np.nan_to_num(change), BLUR, pad=True)
        # The mean, unless bright and narrow spots have raised it far above most of the pixels.
        most = np.quantile(np.nan_to_num(fine[:: len(fine) // 16 + 1]), 0.8) or np.inf
        variance = min(float(mean_of(fine, None)), 1.5 * float(most))
        calm = blurred**2 < (CHANGED * (BLUR**2).sum()) ** 2 * 2 * variance
        # A very bright spot's least move outweighs its noise, even where the blur sees no change.
        usual = np.median(np.nan_to_num(light[:, ::2, ::2], nan=np.inf), (1, 2), keepdims=True)
        glare = filtered(light, MEAN, pad=True) > usual + GLARE * variance**0.5
        if glare.any():
            clear = filtered(glare.astype("f4"), np.ones(7, "f4"), pad=True) == 0
            calm &= clear | (clear[INNER].mean() < 0.05)  # small crops may hold nothing else
        return cls(
            np.where(calm, change**2 / 2, np.nan), np.where(calm[INNER], fine, np.nan), light
        )

    def point(self) -> tuple[float, float]:
        """The mean light and the variance."""
        light = filtered(self.light, MEAN) + 0 * self.fine
        return float(mean_of(light, None)), float(mean_of(self.fine, None))


class Line(NamedTuple):
    """`mean` and `variance` are of the typical pixel. The errors are standard errors."""

    mean: float
    variance: float
    variance_error: float
    slope: float
    slope_error: float


class Noise(NamedTuple):
    """One channel's camera, in counts."""

    offset: float
    read_variance: float
    gain: float
    gain_error: float
    estimated: bool  # the offset is then the line's root, which takes in the read noise


def sample_records(aois: int, frames: int, side: int, pixels: int) -> tuple[int, np.ndarray]:
    """How many AOIs to read, and which of their frames, for about so many pixels."""
    images = pixels // side**2
    most = min(max(images // min(frames, 3 * RUN), 1), max(MOST_RECORDS, images // frames))
    runs = max(images // max(min(aois, most), 1) // RUN, 1)
    starts = np.linspace(0, max(frames - RUN, 0), runs).astype(int)
    return most, np.unique((starts[:, None] + np.arange(RUN)).clip(max=frames - 1))


def filtered(images: np.ndarray, taps: np.ndarray, pad: bool = False) -> np.ndarray:
    """Along both of the last two axes. Without `pad` the edges are lost."""
    if pad:
        images = np.pad(images, [(0, 0)] * (images.ndim - 2) + [(len(taps) // 2,) * 2] * 2)
    for _ in range(2):
        rows = images.shape[-2] - len(taps) + 1
        total = taps[0] * images[..., :rows, :]
        for i in range(1, len(taps)):
            total += taps[i] * images[..., i : i + rows, :]
        images = total.mT
    return images


def mean_of(values: np.ndarray, axis: Any = 0) -> np.ndarray:
    """Of those that are not NaN; 0 if all are."""
    known = values == values
    return np.where(known, values, 0).sum(axis) / known.sum(axis, np.float32).clip(1)


def _points(record: Record) -> np.ndarray:
    """(5, pair, place): noise squared, its known read variance, the light, a guess at the light
    from other pixels, and its mean. Noise would flatten a regression on the light itself."""
    x, follows, steps = record.pixels, record.follows, Steps.of(record)
    level = mean_of(steps.light, (1, 2))[:, None, None]
    own, read = np.nan_to_num(steps.light - level), np.broadcast_to(record.read_variance, x.shape)
    ring = filtered(own, np.ones(5, "f4"), True)[INNER] - filtered(own, np.ones(3, "f4"))
    guess = level + ring / 16
    if follows.any() and len(x) > 2:
        earlier = np.roll(x, 1, 0)[:-1][follows]
        guess = 0.75 * guess + 0.25 * filtered(np.where(np.isnan(earlier), level, earlier), MEAN)
        guess += guess.mean() - guess.mean(0)  # what is fixed to the chip may be offset
    read = filtered(read[1:][follows] if follows.any() else read, MEAN)
    points = steps.fine, read, filtered(steps.light, MEAN), guess, np.full_like(guess, guess.mean())
    return np.stack(points).reshape(5, len(guess), -1)


def fit_line(records: list[Record]) -> Line | None:
    """By weighted regression with an instrument. None if no pixel varies."""
    groups = [_points(record) for record in records if len(record.pixels)]
    if len(groups) < FEWEST_GROUPS:  # the errors come from the scatter between groups
        groups = [part for each in groups for part in np.array_split(each, FEWEST_GROUPS, 1)]
    groups = [each[:, np.isfinite(each).all(0)] for each in groups]
    if not (groups := [each for each in groups if each.size]):
        return None
    starts = np.cumsum([0] + [each.shape[1] for each in groups[:-1]])
    square, read, light, guess, usual = np.concatenate(groups, 1)
    centre = float(np.median(guess[::7]))
    light, guess = light - centre, guess - centre
    # Weights that are even in the guess's error cannot favour the noisiest pixels' low guesses.
    brightest = usual - centre + abs(guess + centre - usual)
    mean, slope, variance = 0.0, 0.0, float(np.median([each[0].mean() for each in groups]))
    if not variance > 0:
        return None

    def sums(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts, dtype=float)

    for _ in range(3):
        expected = (max(slope, 0) * (brightest - mean) / variance + 1).clip(0.5)
        expected = (expected + read / variance).clip(0.3)
        weight = expected**-2
        noise = np.minimum(square, WILDEST * variance * expected) - read
        total = sums(weight).sum()
        mean, level, middle = (float(sums(weight * v).sum() / total) for v in (light, noise, guess))
        variance, lever = max(level, variance / 10), weight * (guess - middle)
        leverage = sums(lever * (light - mean)).sum() or math.inf
        slope = float(sums(lever * (noise - level)).sum() / leverage)
    residual = noise - level - slope * (light - mean)
    errors = [np.hypot.reduce(sums(by * residual)) for by in (weight, lever)]
    least = variance * (8 / len(noise)) ** 0.5
    slope_error = errors[1] / leverage if 0 < leverage < math.inf else math.inf
    slope_error = max(slope_error, least / max(float(guess.std()), 1e-30))
    return Line(mean + centre, variance, max(errors[0] / total, least), slope, slope_error)


def _pooled(*estimates: tuple[float, float]) -> tuple[float, float]:
    weights = np.array([error**-2.0 for _, error in estimates])
    return float(weights @ [value for value, _ in estimates] / weights.sum()), weights.sum() ** -0.5


def read_line(line: Line, offset: float | None, read_variance: float = 0.0) -> Noise:
    """The camera, with the given offset unless the line contradicts it."""
    guess = (line.variance / USUAL_PHOTONS) ** 0.5
    free, free_error = _pooled((line.slope, line.slope_error), (guess, 2 * guess))
    free = max(free, guess / 30)
    light, shot = line.mean - (offset or 0), line.variance - read_variance
    if offset is not None and light > 0 and shot > 0:
        gain = shot / light
        error = math.hypot(line.variance_error, 0.02 * read_variance, 0.002 * shot) / light
        error = math.hypot(error, gain * 0.01 * read_variance**0.5 / light)
        allowed = max(DISAGREES[0] * gain, DISAGREES[1] * math.hypot(error, line.slope_error))
        if abs(line.slope - gain) < allowed and light > gain / 100:
            if error > 0.05 * gain:  # little light, beside the read noise
                gain, error = _pooled((gain, error), (free, free_error))
            return Noise(offset, max(line.variance - gain * light, 0.0), gain, error, False)
        if not read_variance and free / 10 < light < line.variance / free:  # a mean, with no noise
            return Noise(offset, line.variance - free * light, free, free_error, False)
    return Noise(line.mean - line.variance / free, 0.0, free, free_error, True)


def estimate_offset(records: list[Record]) -> float:
    line = fit_line(records)
    return read_line(line, None).offset if line else 0.0
