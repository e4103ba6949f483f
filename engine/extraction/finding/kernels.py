"""The two loops that see every frame: a matched filter's peaks, and the fit of their spots."""

import math

import numba
import numpy as np

from spotfuse.extraction.finding.noise import TILE
from spotfuse.kernels.compiler.disk_cache import compile_cached

SWEEPS = 4
X, Y, PEAK, BACKGROUND, TILT_X, TILT_Y, NOISE, MISFIT, SPIKE, XX, YY, XY = COLUMNS = range(12)


@numba.njit(inline="always")
def _mirrored(index: int, length: int) -> int:
    return max(0, min(abs(index), 2 * length - 2 - index, length - 1))


def _peaks(
    image: np.ndarray,
    taps: np.ndarray,
    ring: np.ndarray,
    least: np.ndarray,
    spots: np.ndarray,
    found: np.ndarray,
) -> None:
    """Fill rows of `spots` with the maxima of the smoothed image, and `found` with their number.

    A maximum must rise by `least` (tile, tile) above its background. That is the median at the
    offsets `ring` (place, 2), which neither a neighbour nor the edge of the lit field moves.
    """
    (rows, columns), half, count = image.shape, len(taps) // 2, 0
    smooth = np.zeros((rows, columns), np.float32)
    line = np.zeros(columns + 2 * half, np.float32)
    for i in range(rows):
        inner, out = line[half:], smooth[i]
        for j in range(columns):
            inner[j] = 0
        for k in range(len(taps)):
            source, tap = image[_mirrored(i + k - half, rows)], taps[k]
            for j in range(columns):
                inner[j] += tap * source[j]
        for k in range(1, half + 1):
            line[half - k] = inner[_mirrored(-k, columns)]
            inner[columns - 1 + k] = inner[_mirrored(columns - 1 + k, columns)]
        for k in range(len(taps)):
            source, tap = line[k:], taps[k]
            for j in range(columns):
                out[j] += tap * source[j]

    around, ordered = np.zeros(len(ring), np.float32), np.zeros(len(ring), np.float32)
    is_top, moment = np.zeros(columns, np.bool_), (ring * ring).sum() / 2
    for i in range(1, rows - 1):
        above, here, below = smooth[i - 1], smooth[i], smooth[i + 1]
        for j in range(columns - 2):  # without branches, so that it runs as vector code
            before = max(max(above[j], above[j + 1]), max(above[j + 2], here[j]))
            after = max(max(below[j], below[j + 1]), max(below[j + 2], here[j + 2]))
            is_top[j + 1] = (here[j + 1] > before) & (here[j + 1] >= after)
        for j in range(1, columns - 1):
            if not is_top[j] or count == len(spots):
                continue
            level, lower = here[j] - least[i // TILE, j // TILE], 0
            for k in range(len(ring)):
                row, column = _mirrored(i + ring[k, 1], rows), _mirrored(j + ring[k, 0], columns)
                around[k] = smooth[row, column]
                lower += around[k] < level
            if 2 * lower <= len(ring):
                continue
            for k in range(len(ring)):  # an insertion sort compiles far sooner than np.median
                ordered[k] = around[k]
                while k and ordered[k] < ordered[k - 1]:
                    ordered[k], ordered[k - 1] = ordered[k - 1], ordered[k]
                    k -= 1
            background = (ordered[len(ring) // 2] + ordered[(len(ring) - 1) // 2]) / 2
            usual = 1.5 * min(background - ordered[1], ordered[-2] - background)
            for k in range(len(ring)):  # uneven light would pull a wide spot uphill
                rise = min(max(around[k] - background, -usual), usual) / moment
                spots[count, TILT_X] += rise * ring[k, 0]
                spots[count, TILT_Y] += rise * ring[k, 1]
            spots[count, X], spots[count, Y], spots[count, BACKGROUND] = j, i, background
            spots[count, PEAK] = 2 * (here[j] - background)  # smoothing halves a spot's peak
            count += 1
    found[0] = count


def _fit(image: np.ndarray, spots: np.ndarray, width: float, half: int) -> None:
    """Least squares for Gaussians of one width. Each is refitted in turn with the others removed.

    With g a spot's unit Gaussian, (u, v) the distance from it in widths, e the residual and
    m(f) = sum(f g e) / sum(g^2), a Gauss-Newton step adds m(1) to the peak and 2 m(u) / peak
    widths to x. XX and YY are 4 m(u^2 - 1/2) / peak and so on, and XY is 4 m(u v) / peak: to first
    order, the spot's covariance over the width squared, less the identity. MISFIT is the rms
    residual, and SPIKE the brightest central pixel. `image` is left with the spots removed.
    """
    rows, columns = image.shape
    g, u = np.zeros((2, 2 * half + 1)), np.zeros((2, 2 * half + 1))
    for sweep in range(SWEEPS + 2):  # the first only removes the spots; the last only measures
        for spot in spots:
            for sign in (1, -1):  # put it back and take a step, then remove it again
                x, y, peak = round(spot[X]), round(spot[Y]), spot[PEAK]
                if sign > 0 and not sweep:
                    continue
                for k in range(2 * half + 1):
                    for axis, centre in enumerate((x, y)):
                        u[axis, k] = (centre + k - half - spot[axis]) / width
                        g[axis, k] = math.exp(-0.5 * u[axis, k] ** 2)
                norm = m = mu = mv = muu = mvv = muv = squares = pixels = spike = 0.0
                for i in range(max(y - half, 0), min(y + half + 1, rows)):
                    gv, v = g[1, i - y + half], u[1, i - y + half]
                    for j in range(max(x - half, 0), min(x + half + 1, columns)):
                        weight, w = gv * g[0, j - x + half], u[0, j - x + half]
                        tilt = width * (w * spot[TILT_X] + v * spot[TILT_Y])
                        e = image[i, j] - spot[BACKGROUND] - tilt
                        image[i, j] += sign * peak * weight
                        if sign > 0:
                            norm, squares, pixels = norm + weight**2, squares + e**2, pixels + 1
                            if weight > 0.3:
                                spike = max(spike, e + peak * weight)
                            e *= weight
                            m, mu, mv = m + e, mu + e * w, mv + e * v
                            muu, mvv, muv = muu + e * w * w, mvv + e * v * v, muv + e * w * v
                if sign < 0 or norm < 1e-6:
                    continue
                scale = 1 / (norm * max(peak + m / norm, 1e-30))
                if sweep <= SWEEPS:
                    spot[PEAK] = max(peak + m / norm, 0.0)
                    spot[X] += width * min(max(2 * mu * scale, -0.5), 0.5)
                    spot[Y] += width * min(max(2 * mv * scale, -0.5), 0.5)
                spot[XX], spot[YY] = 4 * (muu - m / 2) * scale, 4 * (mvv - m / 2) * scale
                spot[XY], spot[SPIKE] = 4 * muv * scale, spike
                spot[MISFIT] = math.sqrt(squares / pixels)


peaks = compile_cached(
    _peaks, "void(f4[:, ::1], f4[::1], i8[:, ::1], f4[:, ::1], f8[:, ::1], i8[::1])"
)
fit = compile_cached(_fit, "void(f4[:, ::1], f8[:, ::1], f8, i8)")
