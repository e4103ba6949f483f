"""A picture's noise, measured in the picture, since the camera's gain and offset are not known."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import median_filter, uniform_filter

TILE = 16  # pixels along the side of one entry of a noise map
_SAMPLE = 8000  # pixels
_BANDS = (4, 16), (25, 75), (84, 96)  # percentiles; single ones jump where photons are counted


def _pixel_noise(image: np.ndarray) -> np.ndarray:
    """A pixel's sd in each tile, from a second difference that is nearly blind to spots."""
    rows, columns = (length // 2 * 2 for length in image.shape)
    steps = image[:rows:2, :columns] - image[1:rows:2, :columns]
    rough = np.abs(steps[:, ::2] - steps[:, 1::2])  # twice a pixel's sd, times a half-normal
    for axis in (1, 0):
        starts = np.arange(0, rough.shape[axis], TILE // 2)
        counts = np.diff(starts, append=rough.shape[axis]).astype(np.float32)
        rough = np.add.reduceat(rough, starts, axis) / np.expand_dims(counts, 1 - axis)
    noise = uniform_filter(rough, 3) * math.sqrt(math.pi / 8)
    noise = np.pad(noise, (0, 1), "edge")  # for an odd last row or column
    return np.maximum(noise, 1e-5 * np.abs(image[::4, ::4]).max() + 1e-12)  # float32's own noise


def _graininess(image: np.ndarray, noise: np.ndarray, side: int) -> float:
    """The noise of blocks of this side, over what independent pixels would give them."""
    rows, columns = (length // side for length in image.shape)
    if min(rows, columns) < 8:
        return 1.0
    bands = image[: rows * side, : columns * side].reshape(rows, side, -1).sum(1)
    blocks = np.sum([bands[:, offset::side] for offset in range(side)], 0)
    tiles = np.ix_(*(np.arange(1, count) * side // TILE for count in (rows, columns)))
    return float(np.median(abs(np.diff(np.diff(blocks, axis=0))) / noise[tiles]) / (1.349 * side))


def noise_map(image: np.ndarray, width: float) -> np.ndarray:
    """(tile, tile): the sd of independent pixels that would be as noisy at a spot's scale."""
    noise = _pixel_noise(image)
    # Smoothing or resampling shows already between neighbours, while crowding does not.
    top, left = (max(length // 2 - 64, 0) // TILE for length in image.shape)
    middle = image[top * TILE :, left * TILE :][:128, :128]
    if _graininess(middle, noise[top:, left:], 2) > 1.25:
        noise *= max(_graininess(image, noise, round(3 * width)), 1.0)
    return noise


def skewed(threshold: float, image: np.ndarray, width: float) -> float:
    """What a matched filter passes as rarely as a normal passes `threshold`. Dim light skews it."""
    step = max(1, int(math.sqrt(image.size / _SAMPLE)))
    middle, before, after = slice(1, -1, step), slice(0, -2, step), slice(2, None, step)
    around = sum(image[middle, each] + image[each, middle] for each in (before, after)) / 4
    ordered = np.sort(image[middle, middle] - around, None)
    bands = np.array(_BANDS) * len(ordered) // 100
    low, centre, high = (ordered[start : stop + 1].mean() for start, stop in bands)
    # These bands give 0.205 of the skew, the difference keeps 0.67 of a pixel's, and a Gaussian
    # filter 0.376 / width. Then Wilson and Hilferty's quantile of a Gamma.
    skew = (high + low - 2 * centre) / (high - low + 1e-30) / (0.205 * 0.67) * 0.376 / width
    skew = float(np.clip(skew, 1e-3, 2))
    return 2 / skew * ((1 + skew * threshold / 6 - skew**2 / 36) ** 3 - 1)


def _stripes(mean: np.ndarray) -> np.ndarray:
    """(column,): each column's own offset, as an sCMOS has, or zeros if they have none."""
    steps = np.diff(mean, prepend=mean[:, :1])
    common = np.median(steps, 0)
    if np.median(abs(common)) < 3 * np.median(abs(steps - common)) / math.sqrt(len(mean)):
        return 0 * common
    levels = np.cumsum(common)
    return levels - median_filter(levels, 25, mode="nearest")


def fixed_pattern(mean: np.ndarray) -> np.ndarray:
    """What the chip adds to a mean of frames: stripes, and pixels too sharp to be a spot."""
    pattern = _stripes(mean) + _stripes(mean.T)[:, None]
    mean = mean - pattern
    padded = np.pad(mean, 2, "reflect")
    beside = (padded[1:-3, 2:-2] + padded[3:-1, 2:-2] + padded[2:-2, 1:-3] + padded[2:-2, 3:-1]) / 4
    noise = _pixel_noise(mean)[np.ix_(*(np.arange(length) // TILE for length in mean.shape))]
    index = np.nonzero(mean - beside > 4 * noise)
    background = np.median(sliding_window_view(padded, (5, 5))[index].reshape(-1, 25), 1)
    excess = (mean - beside)[index]
    pattern[index] += excess * (excess > 6 * (beside[index] - background))  # a spot has up to 4
    return pattern
