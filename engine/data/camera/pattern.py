"""The pattern that is fixed to the chip, from a dark movie or from the movie itself.

A pixel's mean holds its offset and the spots' light. Only what no spot could give is taken for
offset: the part that its whole column or row shares, and the part that is sharper than a spot.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spotfuse.data.noise import CURVE, RUN, Noise, Record, Steps, filtered, mean_of

# A pattern matters past these shares of a pixel's variance: in its mean, and in that variance.
ROUGH_MEANS, ROUGH_VARIANCES, UNEVEN = 0.02, 0.25, 0.07
FEWEST_FRAMES, SURE = 8, 4.0
SPOT_DOUBT = 6.0  # times the smooth light about a pixel: how much of its own may be a narrow spot's


def _centred(pixels: np.ndarray) -> np.ndarray:
    return pixels - mean_of(pixels, (1, 2))[:, None, None]


def _exceeds(shares: list[float], least: float, chance: float) -> bool:
    """Whether the records' typical share is clearly past the least that matters. Noise alone
    gives each an sd of `chance`."""
    if not shares:
        return False
    root = len(shares) ** 0.5
    low, middle = np.quantile(shares, [max(0.5 - 1 / root, 0), 0.5])  # the median, less 2 errors
    return bool(low > least and middle > SURE * chance / root)


def survey(records: list[Record], noise: Noise, mapped: bool) -> tuple[bool, bool]:
    """Whether the pixels differ among themselves, and whether whole AOIs lie off the line, as they
    do once a background has been subtracted. Two halves of the frames share only what is fixed.

    Where maps have been applied, only the offsets that they leave are looked at.
    """
    means, variances, levels = [], [], []
    frames, side = max((each.pixels.shape[:2] for each in records), default=(1, 1))
    chance = 12 / frames / side
    for record in (each for each in records if each.follows.sum() >= FEWEST_FRAMES):
        steps, (pixels, places, follows, _) = Steps.of(record), record
        light, variance = steps.point()
        if not variance > 0:
            continue
        half, places = np.arange(len(pixels)) // (RUN // 2) % 2, places - places.min(0)
        pair = np.where(half[1:] == half[:-1], half[1:], -1)[follows]
        size = pixels.shape[-1] + places.max()
        m, v = (
            np.stack([_on_the_chip(values[of == h], at[of == h], size)[0] for h in (0, 1)])
            for values, at, of in (
                (_centred(pixels), places, half),
                (steps.square, places[1:][follows], pair),
            )
        )
        smooth = filtered(m[0] + m[1], np.ones(3) / 3)
        if not (seen := np.isfinite(smooth)).any():
            continue
        dark = smooth <= np.median(smooth[seen])  # clear of steady spots
        sharp = [mean_of((filtered(a, CURVE) * filtered(b, CURVE))[dark]) for a, b in (m, v)]
        clear = np.where(np.pad(smooth <= np.quantile(smooth[seen], 0.85), 1), m, np.nan)
        across, down = (np.diff(clear, 2, axis) for axis in (2, 1))
        stripes = [mean_of(a[0, :-4] * a[1, 4:], None) / 6 for a in (across, down.mT)]
        means.append((sharp[0] + 2 * sum(stripes)) / variance)
        variances.append(sharp[1] / variance**2)
        expected = noise.gain * (light - noise.offset) + noise.read_variance
        levels.append(np.log(max(expected / variance, 0.1)))
    if mapped:
        return _exceeds(means, 2 * ROUGH_MEANS, chance), False
    rough = _exceeds(means, ROUGH_MEANS, chance) or _exceeds(
        variances, ROUGH_VARIANCES**2, 3 * chance
    )
    return rough, len(levels) > 5 and _spread(levels - np.median(levels)) > 24 / frames / max(
        side - 2, 1
    ) ** 2 + UNEVEN**2


def _on_the_chip(values: np.ndarray, places: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """The mean and the count (W, W) of crops (n, P, P) whose first pixels are at `places`."""
    (total, count), side = np.zeros((2, size, size)), values.shape[-1]
    for x, y in np.unique(places, axis=0).tolist():
        there = values[(places == (x, y)).all(1)]
        total[y : y + side, x : x + side] += np.nansum(there, 0)
        count[y : y + side, x : x + side] += np.isfinite(there).sum(0)
    return np.where(count > 0, total / count.clip(1), np.nan), count.clip(1)


def _spread(values: np.ndarray) -> float:
    """A variance, which outliers leave alone."""
    return float(np.median(np.square(values))) / 0.455


def _stripes(mean: np.ndarray, seen: np.ndarray, error: float) -> np.ndarray:
    """(W,): each column's own offset, given the variance `error` of a pixel's mean."""
    rows = seen.sum(0)
    ranked = np.sort(np.where(seen, mean, np.inf), 0)
    low = (np.arange(len(mean))[:, None] < 0.7 * rows) & (ranked < np.inf)  # spots only add light
    found = (np.where(low, ranked, 0).sum(0) / low.sum(0).clip(1))[rows > 0]
    at, stripes = np.flatnonzero(rows), np.zeros(len(mean))
    found -= np.polyval(np.polyfit(at, found, 1), at)  # a slope is the light's
    power = max(_spread(np.diff(found, 2)) / 6, 1e-30)
    trust = max(1 - error / np.median(rows[at]) / power, 0)
    stripes[at] = trust * found.clip(-3 * power**0.5, 3 * power**0.5)
    return stripes


def _shrunk(values: np.ndarray, seen: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """Wiener's estimate, under a prior whose tails are as heavy as the values need."""
    power = np.maximum(np.maximum(_spread(values[seen]), values**2 / 3), doubt)
    return np.where(seen, values * (1 - doubt / power), 0)


def dark_maps(mean: np.ndarray, variance: np.ndarray, frames: int) -> np.ndarray | None:
    """(2, row, column) from a dark movie's moments, or None if its pixels are alike."""
    typical, seen = max(float(variance.mean()), 1e-30), np.ones(mean.shape, bool)
    errors = typical / frames, 2 * np.mean(variance**2) / (frames + 1)
    chance = 1.2 + SURE * (2 / mean.size) ** 0.5
    means_differ = mean.var() > chance * errors[0] + 2 * ROUGH_MEANS * typical
    if not (means_differ or variance.var() > chance * errors[1] + (ROUGH_VARIANCES * typical) ** 2):
        return None
    level, usual = np.median(mean), np.median(variance) * (1 + 1 / frames)
    offset = level + _shrunk(mean - level, seen, variance.clip(usual / 2) / frames + 1e-30)
    own = _shrunk(variance - usual, seen, np.full_like(mean, 2 * usual**2 / (frames - 1) + 1e-30))
    return np.array([offset, (own + typical - own.mean()).clip(0)], "f4")


def measure(record: Record, size: int, noise: Noise, rough: bool) -> np.ndarray:
    """(2, W, W): each pixel's offset and read variance, less the channel's, in a window of this
    `size`, from whose corner the record's places count."""
    (pixels, places, follows, _), maps = record, np.zeros((2, size, size))
    if follows.sum() < FEWEST_FRAMES or not (typical := (steps := Steps.of(record)).point())[1]:
        return maps
    mean, frames = _on_the_chip(_centred(pixels), places, size)
    variance, pairs = _on_the_chip(steps.square, places[1:][follows], size)
    seen = np.isfinite(mean + variance)
    mean, own = np.where(seen, mean, np.median(mean[seen])), np.zeros_like(mean)
    if rough:
        for axes in ((0, 1), (1, 0)):
            light = (mean - maps[0]).transpose(axes)
            error = _spread(filtered(light, CURVE)[seen[1:-1, 1:-1].transpose(axes)])
            maps[0] += _stripes(light, seen.transpose(axes), error)[None].transpose(axes)
        light = mean - maps[0]
        smooth = np.median(sliding_window_view(np.pad(light, 1, "reflect"), (3, 3)), (2, 3))
        sharp = light - smooth
        spot = (smooth - np.median(smooth[seen]) - _spread(sharp[seen]) ** 0.5).clip(0)
        maps[0] += _shrunk(sharp, seen, typical[1] / frames + (SPOT_DOUBT * spot) ** 2)
        excess = np.where(seen, variance - noise.gain * (mean - maps[0]), 0)
        doubt = 3 * np.where(seen, variance, typical[1]) ** 2 / pairs + (2 * noise.gain * spot) ** 2
        own = _shrunk(excess - np.median(excess[seen]), seen, doubt + 1e-30)
    inner = seen * pairs * np.pad(np.ones((size - 2,) * 2), 1)  # as `typical` weighs them
    light_there = typical[0] - noise.offset - np.average(maps[0], weights=inner + 1e-9)
    read = own - np.average(own, weights=inner + 1e-9) + typical[1] - noise.gain * light_there
    # With no offset to go by, the quietest pixels' read noise is counted as light.
    maps[0] -= (lift := noise.estimated * np.quantile(read[seen], 0.05) / noise.gain)
    maps[1] = (read - lift * noise.gain).clip(0) - noise.read_variance
    return maps
