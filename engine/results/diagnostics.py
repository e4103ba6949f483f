"""Plain words for the ways in which the model can suit the data badly.

Each check looks at a fixed random sample of one channel's images, so its cost is bounded. A check
speaks only when an effect is both large enough to matter and too large to be chance.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr

from spotfuse.data.camera.calibration import Calibration
from spotfuse.data.dataset import Images, Index
from spotfuse.kernels.guide import MOST_SPOTS
from spotfuse.model.adaptive.levelling import planes
from spotfuse.model.adaptive.survey import MOST_CROWDED
from spotfuse.results.cameras import fitted_pixels
from spotfuse.results.posterior import fit_settings, prior_settings
from spotfuse.results.residuals import SCENE_VARIABLES, Scene, residuals
from spotfuse.style import channel_label

SAMPLED_IMAGES, SAMPLED_PIXELS = 100_000, 400_000
FEWEST_SPOTS = 20
FEWEST_PHOTONS = 1.5  # in a pixel, for its residual to be judged as Normal
# Residuals past this many sds are faulty pixels or light that was not fitted, rather than noise.
OUTLIER = 6.0


class Finding(NamedTuple):
    kind: str
    headline: str
    advice: str
    channel: str | None = None

    @property
    def title(self) -> str:
        where = f"{channel_label(self.channel, 'Channel')}: " if self.channel else ""
        return where + self.headline


class Comparison(NamedTuple):
    """Images, (n, P, P), in counts above the mean offset. NaN where there is nothing to show."""

    raw: np.ndarray
    fitted: np.ndarray
    spots: np.ndarray  # the fitted image without its background
    noise: np.ndarray  # the sd that the model expects
    residual: np.ndarray  # in units of that sd


def compare(
    posterior: xr.Dataset, data: Images, aoi: Index, frame: Index, channel: Index
) -> Comparison:
    """Raw and fitted images at these positions, which broadcast to (n,)."""
    index = tuple(np.broadcast_arrays(aoi, frame, channel))
    means = {
        name: torch.tensor(posterior.variables[name].values[index]) for name in SCENE_VARIABLES
    }
    images, xy, camera = fitted_pixels(posterior, data, *index)
    scene = Scene.of(means, xy, data.side)
    spots = scene.spots()
    fitted = spots + scene.background[:, None, None]
    noise = camera.variance(fitted).sqrt()
    if "slope_x" in posterior:
        slopes = [posterior.variables[f"slope_{axis}"].values[index[::2]] for axis in "xy"]
        fitted = fitted + planes(np.stack(slopes, -1), data.side)
    residual, used = residuals(images, fitted, camera.offset)
    raw = images.float() - camera.offset.mean
    # A pixel that is not used gives 0 / 0.
    return Comparison(*(v.numpy() for v in (raw, fitted, spots, noise, residual / (noise * used))))


def find_problems(posterior: xr.Dataset, data: Images) -> list[Finding]:
    findings = list(_unconverged(posterior))
    channels = posterior["channel"].values
    for channel, name in enumerate(channels):
        found = list(_check_channel(posterior, data, channel))
        findings += [f._replace(channel=str(name)) if len(channels) > 1 else f for f in found]
    return findings


def checks(posterior: xr.Dataset) -> list[str]:
    """What `find_problems` looks at in this fit."""
    names = [
        "convergence",
        *["the offset against the noise"] * _is_adaptive(posterior),
        "spot widths against their limits",
    ]
    names += ["heights against their prior"] * _has_fixed_heights(posterior)
    names += ["specific spots' positions"] * (not _is_adaptive(posterior))
    return [*names, "the pixel noise", "its correlation", "light that no fitted spot explains"]


def _is_adaptive(posterior: xr.Dataset) -> bool:
    return fit_settings(posterior)["model"] == "adaptive"


def _has_fixed_heights(posterior: xr.Dataset) -> bool:
    fixed = fit_settings(posterior).get("height_prior") == "paper"
    return fixed or "height_prior_mean" not in posterior


def _unconverged(posterior: xr.Dataset) -> Iterator[Finding]:
    if posterior.attrs.get("converged", True):
        return
    passes, settings = posterior.attrs["passes"], fit_settings(posterior)
    if settings.get("passes"):
        remedy = "without --passes, or with more"
    elif _is_adaptive(posterior) and passes < settings["max_passes"] / 2:
        remedy = f"with --passes {3 * passes}"  # it ran out of rounds, not of passes
    else:
        remedy = "with a larger --max-passes"
    yield Finding(
        "convergence",
        f"The fit had not converged after {passes:,} passes.",
        f"Its estimates may still be moving. Fit again {remedy}.",
    )


def _check_channel(posterior: xr.Dataset, data: Images, channel: int) -> Iterator[Finding]:
    aoi, frame = _sample(posterior, channel)

    def sampled(name: str) -> np.ndarray:
        return posterior.variables[name].values[aoi, frame, channel]

    p_present = sampled("p_present")
    sure, specific = p_present > 0.9, sampled("p_theta") > 0.9
    yield from _offset(posterior, channel)
    widths = list(_widths(sampled("width")[sure], posterior["width"].attrs))
    yield from widths
    if _has_fixed_heights(posterior):
        yield from _heights(sampled("height")[sure], prior_settings(posterior)["height_std"])
    if not _is_adaptive(posterior):  # which learns where each target is
        yield from _shift(sampled("x")[specific], sampled("y")[specific])

    def pixels(chosen: np.ndarray) -> Comparison:
        first = np.flatnonzero(chosen)[: SAMPLED_PIXELS // data.side**2 // 2]
        return compare(posterior, data, aoi[first], frame[first], channel)

    count, most = (p_present > 0.5).sum(-1), p_present.shape[-1]
    empty = pixels(count == 0)
    gain = posterior["gain"].broadcast_like(posterior["channel"]).values[channel]
    if empty.noise.size and np.median(empty.noise) < FEWEST_PHOTONS**0.5 * gain:
        return
    # Spots of the wrong width leave residuals that would be taken for noise.
    yield from _noise(empty, pixels(count > 0), check_spots=not widths)
    yield from _correlation(empty)
    share = _unfitted_share(pixels(count == most), count == most)
    chose_k = _is_adaptive(posterior) and fit_settings(posterior)["spots"] is None
    if share > MOST_CROWDED * chose_k:
        more = f"Fit again with --spots {most + 1}, or extract" if most < MOST_SPOTS else "Extract"
        yield Finding(
            "crowding",
            f"About {share:.1%} of images seem to hold more than {most} "
            f"spot{'s' * (most > 1)}, the most that this fit allows.",
            "Light that is not fitted inflates the background and gain, and a specific spot can "
            f"be missed. {more} smaller AOIs.",
        )
    if share := _unfitted_share(pixels(count < most), count < most):
        yield Finding(
            "missed light",
            f"About {share:.1%} of images hold a patch of light that no fitted spot explains, "
            "although a spot was free.",
            "It may come from a molecule just outside the AOI, or from a spot that the fit "
            "did not find. The worst-fitted AOIs show which.",
        )


def _sample(posterior: xr.Dataset, channel: int) -> tuple[np.ndarray, np.ndarray]:
    """AOI and frame positions of fitted images, in random order."""
    rows, frames = np.flatnonzero(posterior["mask"].values), posterior.sizes["frame"]
    total = len(rows) * frames
    picked = np.random.default_rng(0).choice(total, min(total, SAMPLED_IMAGES), replace=False)
    aoi, frame = rows[picked // frames], picked % frames
    fitted = np.isfinite(posterior["background"].values[aoi, frame, channel])
    return aoi[fitted], frame[fitted]


def _offset(posterior: xr.Dataset, channel: int) -> Iterator[Finding]:
    if "calibration" not in posterior.attrs:
        return
    known = Calibration.from_json(posterior.attrs["calibration"])
    given, used = known.given[channel], known.offset[channel]
    if known.estimated[channel] and abs(given - used) > known.spread[channel] / 2:
        yield Finding(
            "offset",
            f"The noise contradicts the offset of {given:.4g}, so the fit used {used:.4g}.",
            "Backgrounds count from there. That is expected if a background was subtracted; "
            "otherwise check where the offset came from.",
        )


def _widths(widths: np.ndarray, limits: dict[str, float]) -> Iterator[Finding]:
    if len(widths) < FEWEST_SPOTS:
        return
    low, high = limits["low"], limits["high"]
    for limit, kind, comparison, remedy in (
        (low, "narrow spots", "narrower", "Lower the prior setting width_min"),
        (high, "wide spots", "wider", "Raise the prior setting width_max"),
    ):
        share = np.mean(np.abs(widths - limit) < 0.07 * (high - low))
        if share > 0.2:
            yield Finding(
                kind,
                f"Spot widths pile up at their limit: {share:.0%} lie next to {limit:g} pixels.",
                f"The spots are probably {comparison} than the model allows, which biases their "
                f"heights. {remedy} and fit again.",
            )


def _heights(heights: np.ndarray, scale: float) -> Iterator[Finding]:
    past = heights > 3 * scale
    if past.sum() >= 5 and (share := past.mean()) > 0.03:
        yield Finding(
            "bright spots",
            f"Heights lie far past their prior: {share:.0%} of spots exceed {3 * scale:,.0f} "
            "counts, where the prior expects 0.3%.",
            "The prior pulls such heights down, and can split one bright spot in two. Raise the "
            f"prior setting height_std from {scale:,.0f} to about "
            f"{float(f'{np.sqrt(np.mean(heights**2)):.2g}'):,.0f}, or learn the height prior.",
        )


def _shift(x: np.ndarray, y: np.ndarray) -> Iterator[Finding]:
    if len(x) < FEWEST_SPOTS:
        return
    error = np.sqrt((x.var() + y.var()) / len(x))
    if np.hypot(x.mean(), y.mean()) > max(0.3, 4 * error):
        yield Finding(
            "shift",
            f"Specific spots sit to one side of their targets, on average by {x.mean():+.2f} "
            f"pixels in x and {y.mean():+.2f} in y.",
            "That inflates proximity, so nonspecific spots are more easily called specific. "
            "Check the AOI positions, the mapping between channels and the drift correction.",
        )


def _noise(empty: Comparison, occupied: Comparison, check_spots: bool) -> Iterator[Finding]:
    """The gain is fitted, so a wrong offset shows as noise that grows wrongly with the light."""
    measured = {"the background": _excess_variance(empty, occupied, bright=False)}
    if check_spots:
        measured["the spots"] = _excess_variance(occupied, bright=True)
    for where, (ratio, error) in measured.items():
        if abs(np.log(ratio)) > max(np.log(1.25), 5 * error):
            yield Finding(
                "noise",
                f"The offset and gain do not explain the noise: in {where} its variance is "
                f"{ratio:.2f} times what they predict.",
                "Intervals and probabilities will be too "
                f"{'confident' if ratio > 1 else 'cautious'}. Check that the offset comes from a "
                "dark part of the same movie, and that the movie holds raw, unsaturated counts.",
            )
            return


def _excess_variance(*samples: Comparison, bright: bool) -> tuple[float, float]:
    """Measured over expected variance, with its relative standard error.

    It is measured on checkerboard differences of 2 x 2 pixels, to which smooth errors in the
    fitted image add almost nothing.
    """
    squares = []
    for sample in samples:
        z = np.where(np.abs(sample.residual) < OUTLIER, sample.residual, np.nan)
        across = z[:, :, 1:] - z[:, :, :-1]
        square = (across[:, 1:] - across[:, :-1]) ** 2 / 4
        lit = (sample.spots > 2 * sample.noise)[:, 1:, 1:]
        squares.append(square[(lit == bright) & np.isfinite(square)])
    square = np.concatenate(squares)
    if not len(square):
        return 1.0, np.inf
    # Overlapping cells are correlated, which makes the variance of their mean 4.5 / n.
    return max(float(square.mean()), 1e-9), float(np.sqrt(4.5 / len(square)))


def _correlation(empty: Comparison) -> Iterator[Finding]:
    z = np.where(np.abs(empty.residual) < OUTLIER, empty.residual, 0)
    if not z.any():
        return
    products = np.mean(z[:, 1:] * z[:, :-1]), np.mean(z[:, :, 1:] * z[:, :, :-1])
    correlation = max(products) / np.mean(z**2)
    if correlation > max(0.1, 5 / np.sqrt(z.size)):
        yield Finding(
            "correlation",
            "Neighbouring pixels are not independent: in images without spots their residuals "
            f"have a correlation of {correlation:.2f}.",
            "The model may take such patches for dim spots. The usual causes are an uneven or "
            "out-of-focus background, and a movie that was smoothed or interpolated.",
        )


def _unfitted_share(sample: Comparison, group: np.ndarray) -> float:
    """The share of all images that are in `group` and hold a further spot, or 0 if few do."""
    if not group.any():
        return 0.0
    z = np.nan_to_num(sample.residual).clip(-OUTLIER, OUTLIER)
    pixel = np.arange(z.shape[-1], dtype=z.dtype)
    blur = np.exp(-0.5 * ((pixel[:, None] - pixel) / 1.4) ** 2).round(6)
    blur /= np.linalg.norm(blur, axis=1, keepdims=True)  # so that pure noise keeps an sd of 1
    matched = blur @ z @ blur.T
    # Excess or correlated noise widens the dark side too, which unfitted spots leave alone.
    low, middle = np.quantile(matched[:200], [0.16, 0.5])
    # Clear of the fitted spots, since a bright one that is not quite Gaussian leaves light too.
    found = ((matched > 5.5 * max(1, middle - low)) & (sample.spots < sample.noise)).any((1, 2))
    share = float(group.mean() * found.mean()) if found.sum() >= 3 else 0.0
    return share if share > 0.005 else 0.0


def stored_doubts(posterior: xr.Dataset) -> list[Finding]:
    """Those that the fit recorded. A file of format 1 tells only whether it converged."""
    if "doubts" not in posterior.attrs:
        return list(_unconverged(posterior))
    return [Finding(**each) for each in json.loads(posterior.attrs["doubts"])]
