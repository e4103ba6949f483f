"""What the figures and the report both draw, as small NumPy arrays at any size of fit."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from spotfuse.data.dataset import Images
from spotfuse.errors import InputError
from spotfuse.files.netcdf import units
from spotfuse.results.diagnostics import compare
from spotfuse.results.posterior import global_names
from spotfuse.style import (
    BOUND_RING,
    GREYS,
    NONSPECIFIC,
    RESIDUAL_COLOURS,
    RESIDUAL_LIMIT,
    channel_label,
)


def locate(posterior: xr.Dataset, dim: str, label: int | str | None) -> int:
    """The position of an AOI number, a frame number or a channel name; the first by default."""
    if label is None:
        return 0
    labels = posterior[dim].values
    found = np.flatnonzero(labels.astype(str) == str(label))
    if not found.size:
        shown = labels if len(labels) <= 8 else [*labels[:3], "...", labels[-1]]
        known = ", ".join(map(str, shown))
        raise InputError(f"the fit has no {dim.replace('aoi', 'AOI')} {label}; it has {known}")
    return int(found[0])


def first_place(
    posterior: xr.Dataset, aoi: int | None, frame: int | None, channel: str | None
) -> tuple[int, int | None, int]:
    position = None if frame is None else locate(posterior, "frame", frame)
    return locate(posterior, "aoi", aoi), position, locate(posterior, "channel", channel)


def pictures(
    posterior: xr.Dataset, data: Images, aoi: int, frames: np.ndarray, channel: int
) -> dict[str, tuple[np.ndarray, tuple[str, ...]]]:
    """Rows to draw: each a mosaic scaled from 0 to 1, and the colours that it runs through."""
    raw, fitted, _, noise, residual = compare(posterior, data, aoi, frames, channel)
    # One scale for raw and fitted images, which a hot or dead pixel cannot stretch.
    if np.isfinite(fitted).any():
        low = float(np.nanmin(fitted - 2 * noise))
        # Frames without spots stay dark, instead of stretching their noise to white.
        span = float(max(np.nanmax(fitted + 2 * noise) - low, 9 * np.nanmin(noise)))
    else:
        low, high = np.quantile(np.nan_to_num(raw), [0.005, 0.999]).tolist()
        span = max(high - low, 1)
    return {
        "raw": (mosaic((raw - low) / span), GREYS),
        "fitted": (mosaic((fitted - low) / span), GREYS),
        "residual": (mosaic(0.5 + residual / (2 * RESIDUAL_LIMIT)), RESIDUAL_COLOURS),
    }


def mosaic(images: np.ndarray) -> np.ndarray:
    """From (n, P, P) to one row of images, with a column of NaN between them."""
    return np.hstack(list(np.pad(images, ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)))[:, :-1]


def describe_record(posterior: xr.Dataset, aoi: int | None, channel: int) -> str:
    """Such as "AOI 7 (control), channel green". An only channel goes unnamed."""
    parts = []
    if aoi is not None:
        kind = "on target" if posterior["on_target"].values[aoi] else "control"
        kind += "" if posterior["mask"].values[aoi] else ", excluded from the fit"
        parts.append(f"AOI {posterior['aoi'].values[aoi]} ({kind})")
    if posterior.sizes["channel"] > 1:
        name = posterior["channel"].values[channel]
        parts.append(channel_label(name, "channel" if parts else "Channel"))
    return ", ".join(parts)


def rings(
    posterior: xr.Dataset, data: Images, aoi: int, frames: np.ndarray, channel: int
) -> dict[str, np.ndarray]:
    """By colour, the fitted spots' x and y (2, n) in a strip whose cell j starts at x = j."""
    target = data.pick(*np.broadcast_arrays(aoi, frames, channel))[1].detach().numpy().T[..., None]
    away = np.stack([posterior.variables[name].values[aoi, frames, channel] for name in "xy"])
    places = (target + away + 0.5) / (data.side + 1)
    places[0] += np.arange(len(frames))[:, None]
    kinds = zip((BOUND_RING, NONSPECIFIC), spot_kinds(posterior, aoi, channel), strict=True)
    return {colour: places[:, kind[frames]] for colour, kind in kinds}


def with_units(text: str, name: str) -> str:
    return text if units(name) == "1" else f"{text} ({units(name)})"


def frames_around(centre: int, count: int, frames: int) -> np.ndarray:
    start = max(0, min(centre - count // 2, frames - count))
    return np.arange(start, min(start + count, frames))


def first_binding(posterior: xr.Dataset, aoi: int, channel: int) -> int:
    """The position of the first frame called bound, or 0."""
    return int(np.argmax(posterior.variables["call"].values[aoi, :, channel] == 1))


def spot_kinds(posterior: xr.Dataset, aoi: int, channel: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of a record's spots, (frame, spot), are called specific, and which others exist."""
    p_theta, p_present, call = (
        posterior.variables[name].values[aoi, :, channel]
        for name in ("p_theta", "p_present", "call")
    )
    likeliest = np.arange(p_theta.shape[1]) == p_theta.argmax(1)[:, None]
    specific = likeliest & (call == 1)[:, None]
    return specific, (p_present > 0.5) & ~specific


def trace_points(posterior: xr.Dataset, aoi: int, channel: int, name: str) -> list[tuple]:
    """(kind, frame numbers, mean, lower, upper) of the other spots and the specific ones, or of
    the image. A variable that has no interval repeats its value."""
    ends = ("", "_lower", "_upper") if f"{name}_lower" in posterior else ("",) * 3
    values = [posterior.variables[name + end].values[aoi, :, channel] for end in ends]
    shown = {"image": np.ones(len(values[0]), bool)}
    if values[0].ndim == 2:
        shown = dict(
            zip(("other", "specific"), spot_kinds(posterior, aoi, channel)[::-1], strict=True)
        )
    numbers = posterior["frame"].values
    return [
        (kind, numbers[at.nonzero()[0]], *(v[at] for v in values)) for kind, at in shown.items()
    ]


def target_rows(posterior: xr.Dataset) -> np.ndarray:
    return np.flatnonzero(posterior["on_target"].values & posterior["mask"].values)


def mean_of_finite(values: np.ndarray, axis: int) -> np.ndarray:
    finite = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return values.sum(axis, where=finite, dtype=float) / finite.sum(axis)


def worst_aois(posterior: xr.Dataset, count: int) -> list[tuple[int, int, float]]:
    """(AOI position, channel position, mean chi2) of the records with the highest mean chi2."""
    chi2 = mean_of_finite(posterior["chi2"].values, 1)
    order = np.argsort(-chi2, axis=None, kind="stable")[: min(count, np.isfinite(chi2).sum())]
    channels = chi2.shape[1]
    return [(i // channels, i % channels, float(chi2.flat[i])) for i in order.tolist()]


class Raster(NamedTuple):
    """p(specific) of the on-target AOIs in use. Large fits are averaged over blocks."""

    values: np.ndarray  # (row blocks, frame blocks)
    aois: np.ndarray  # the number of each block's first AOI
    frames: np.ndarray  # and frame
    block: tuple[int, int]  # AOIs and frames in a block

    @classmethod
    def of(
        cls, posterior: xr.Dataset, channel: int, limits: tuple[int, int], sort: bool = False
    ) -> "Raster":
        rows, frames = target_rows(posterior), posterior["frame"].values
        values = posterior["p_specific"].values[:, :, channel]
        if sort:
            bound = values[rows] > 0.5
            first = np.where(bound.any(1), bound.argmax(1), len(frames))
            rows = rows[np.argsort(first, kind="stable")]
        down, across = max(1, -(-len(rows) // limits[0])), -(-len(frames) // limits[1])
        starts = np.arange(0, len(frames), across)
        means = np.empty((len(rows[::down]), len(starts)))
        for i in range(len(means)):
            block = values[rows[i * down : (i + 1) * down]]
            total, count = (
                np.add.reduceat(part.sum(0), starts) for part in (np.fmax(block, 0), block >= 0)
            )
            means[i] = np.where(count > 0, total / count.clip(1), np.nan)
        return cls(means, posterior["aoi"].values[rows[::down]], frames[starts], (down, across))

    def note(self) -> str:
        if self.block == (1, 1):
            return ""
        spans = zip(self.block, ("AOIs", "frames"), strict=True)
        return f"Each cell is a mean over {' and '.join(f'{n} {of}' for n, of in spans if n > 1)}."


def tick_positions(numbers: np.ndarray, most: int) -> np.ndarray:
    """At most `most` evenly spaced positions, at round numbers if those run on without gaps."""
    step = next(s for n in range(12) for m in (1, 2, 5) if (s := m * 10**n) * most >= len(numbers))
    consecutive = (np.diff(numbers) == 1).all() and len(numbers) >= 2 * step
    return np.arange(-numbers[0] % step if consecutive else 0, len(numbers), step)


class Trace(NamedTuple):
    title: str
    steps: np.ndarray
    values: np.ndarray  # (step, line)
    lines: list[str]  # channel names, or one empty name
    intervals: np.ndarray  # (line, 2): the final ones, which tell a large move from a small

    def limits(self) -> tuple[float, float]:
        """The range after the first tenth of the fit, whose large moves would hide the rest."""
        late = np.append(self.values[len(self.values) // 10 :], self.intervals)
        late = late[np.isfinite(late)]
        low, high = (float(late.min()), float(late.max())) if late.size else (0.0, 1.0)
        margin = max(0.15 * (high - low), 1e-5 * abs(high), 1e-12)
        return low - margin, high + margin


def traces(posterior: xr.Dataset, most_steps: int) -> list[Trace]:
    """The ELBO and the globals during the fit, thinned but with the last step kept."""
    steps = posterior["step"].values
    places = np.linspace(0, len(steps) - 1, min(len(steps), most_steps))
    kept = np.unique(places.round()).astype(int)
    channels = [str(name) for name in posterior["channel"].values]
    found = []
    for name in ("elbo", *global_names(posterior)):
        if (variable := posterior.variables.get(f"trace_{name}")) is not None and len(kept):
            values = variable.values[kept].reshape(len(kept), -1).astype(float)
            lines = channels if values.shape[1] > 1 else [""]
            title = "ELBO" if name == "elbo" else name
            ends = [f"{name}_{end}" for end in ("lower", "upper") if name != "elbo"]
            intervals = np.reshape([posterior.variables[end].values for end in ends], (2, -1)).T
            found.append(Trace(with_units(title, name), steps[kept], values, lines, intervals))
    return found
