"""From a fit to the evidence that a chain sees: one likelihood ratio per AOI and frame."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import xarray as xr

from spotfuse.errors import InputError
from spotfuse.kinetics.clock import Clock

if TYPE_CHECKING:
    from spotfuse.results import HasPosterior

Source: TypeAlias = "HasPosterior | xr.Dataset | str | os.PathLike[str]"

CERTAIN = 60.0  # nats; no transition is unlikely enough to outweigh more
MERGED_HEIGHT = 1.4  # times the specific spots' mean height
MERGED_DISTANCE = 1.5  # from the target, in the spot's own widths
BLOCK_AOIS = 64  # few enough that the beliefs of a block stay in cache


@dataclass(frozen=True)
class Records:
    """The AOIs of one channel that have something to say."""

    channel: str
    aois: np.ndarray  # (aoi,) numbers
    frames: np.ndarray  # (frame,) numbers
    times: np.ndarray | None  # (frame,) seconds
    log_ratio: np.ndarray  # (aoi, frame) bound over unbound; 0 where the image is unusable
    is_control: np.ndarray  # (aoi,) fitted as on-target, but known to hold no target
    clock: Clock

    def counted_in(self, unit: str) -> "Records":
        return (
            self
            if unit == self.clock.unit
            else replace(self, clock=Clock.of(unit, self.frames, self.times))
        )

    def targets(self) -> "Records":
        """Without the controls."""
        if not self.is_control.any():
            return self
        rows = ~self.is_control
        return replace(
            self,
            aois=self.aois[rows],
            log_ratio=self.log_ratio[rows],
            is_control=self.is_control[rows],
        )

    @cached_property
    def blocks(self) -> list[tuple[slice, np.ndarray]]:
        """Runs of AOIs, each with its two likelihoods scaled to sum to 1: (frame, 2, aoi)."""
        blocks = []
        for first in range(0, len(self.aois), BLOCK_AOIS):
            rows = slice(first, first + BLOCK_AOIS)
            signed = self.log_ratio[rows].T[:, None] * np.array([[1.0], [-1.0]])
            blocks.append((rows, np.ascontiguousarray(1 / (1 + np.exp(signed)))))
        return blocks

    @cached_property
    def never_bound(self) -> float:
        """The log likelihood, on the scale of `blocks`, that nothing is ever bound."""
        return float(-np.logaddexp(0, self.log_ratio).sum())


def posterior_of(source: Source) -> xr.Dataset:
    if isinstance(source, str | os.PathLike):
        from spotfuse.files import load_posterior

        source = load_posterior(source)
    posterior = source if isinstance(source, xr.Dataset) else getattr(source, "posterior", None)
    if not isinstance(posterior, xr.Dataset):
        kind = type(source).__name__
        raise InputError(f"kinetics needs a Fit, its posterior or a fit folder, not a {kind}")
    for name in ("log_odds", "prior_log_odds", "on_target"):
        if name not in posterior.variables:
            raise InputError(f"the posterior has no {name}, so it is not the result of a fit")
    if set(posterior["log_odds"].dims) != {"aoi", "frame", "channel"}:
        raise InputError("log_odds must keep its aoi, frame and channel dimensions")
    return posterior


def read_records(
    source: Source,
    channel: str | int | None = None,
    unit: str = "frame",
    controls: Iterable[int] = (),
) -> list[Records]:
    """One `Records` per channel, or only that of `channel` (a name, or a position from 0)."""
    posterior = posterior_of(source)
    names = [str(name) for name in posterior["channel"].values]
    if channel is None:
        chosen = list(range(len(names)))
    elif channel in names:
        chosen = [names.index(str(channel))]
    elif isinstance(channel, int | np.integer) and 0 <= channel < len(names):
        chosen = [int(channel)]
    else:
        raise InputError(f"there is no channel {channel!r}; the fit has {', '.join(names)}")

    in_use = posterior["on_target"].values.astype(bool)
    if "mask" in posterior.variables:
        in_use &= posterior["mask"].values.astype(bool)
    named = list(controls)
    unusable = np.setdiff1d(named, posterior["aoi"].values[posterior["on_target"].values != 0])
    if unusable.size:
        raise InputError(
            f"AOI {unusable[0]} was not fitted as on-target, so it has no likelihood ratios "
            "and cannot serve as a control here"
        )
    is_control = np.isin(posterior["aoi"].values, named)
    return [_channel(posterior.isel(channel=c), names[c], in_use, is_control, unit) for c in chosen]


def _channel(
    posterior: xr.Dataset, name: str, in_use: np.ndarray, is_control: np.ndarray, unit: str
) -> Records:
    log_odds, prior = (
        posterior[each].broadcast_like(posterior["log_odds"]).transpose("aoi", "frame").values
        for each in ("log_odds", "prior_log_odds")
    )
    if not posterior["prior_log_odds"].ndim and not np.isfinite(prior).all():
        raise InputError(f"prior_log_odds of channel {name} is not finite")
    rows = in_use & ~np.isnan(log_odds).all(axis=1)
    if not (rows & ~is_control).any():
        raise InputError(f"channel {name} has no usable on-target AOI, so it has no kinetics")
    with np.errstate(invalid="ignore"):  # a prior that is certain leaves no ratio
        log_ratio = log_odds[rows].astype(np.float64) - prior[rows]
    log_ratio = np.nan_to_num(log_ratio.clip(-CERTAIN, CERTAIN))
    if "height" in posterior.variables:
        log_ratio[_may_hide_a_spot(posterior.isel(aoi=rows)) & (log_ratio < 0)] = 0
    frames = posterior["frame"].values
    times = posterior["time"].values.astype(np.float64) if "time" in posterior.variables else None
    clock = Clock.of(unit, frames, times)
    aois = posterior["aoi"].values[rows]
    return Records(name, aois, frames, times, log_ratio, is_control[rows], clock)


def _may_hide_a_spot(posterior: xr.Dataset) -> np.ndarray:
    """(aoi, frame): a spot by the target is bright enough to be a specific and a nonspecific one.

    The fit holds one explanation of such an image, and is too sure that nothing is bound.
    """
    height, width, x, y, present, specific = (
        posterior[name].transpose("aoi", "frame", "spot").values
        for name in ("height", "width", "x", "y", "p_present", "p_theta")
    )
    bright = height * np.nansum(specific) > MERGED_HEIGHT * np.nansum(height * specific)
    return (bright & (np.hypot(x, y) < MERGED_DISTANCE * width) & (present > 0.5)).any(-1)
