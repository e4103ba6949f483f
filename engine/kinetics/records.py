"""From a fit to the evidence that a chain sees: one likelihood ratio per AOI and frame."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import xarray as xr

from spotfuse.errors import InputError
from spotfuse.kernels.blocks import spans
from spotfuse.kinetics.clock import Clock
from spotfuse.results import HasPosterior
from spotfuse.results.diagnostics import stored_doubts

Source: TypeAlias = "HasPosterior | xr.Dataset | str | os.PathLike[str]"

CERTAIN = 60.0  # nats; no transition is unlikely enough to outweigh more
BLOCK_AOIS = 80  # rows a power of two apart would share cache sets, at twice the time
NO_CONTROLS = (
    "With no control AOIs, false events on the bare surface cannot be told from binding to the "
    "target, so kon may include them."
)
UNSCORED_CONTROLS = (
    "The cosmos model does not score control AOIs and judges each frame alone, so these rates "
    "include false events and missed frames. The adaptive model allows for both."
)


@dataclass(frozen=True)
class Records:
    """The AOIs of one channel that have something to say."""

    channel: str
    aois: np.ndarray  # (aoi,) numbers
    frames: np.ndarray  # (frame,) numbers
    times: np.ndarray | None  # (frame,) seconds
    log_ratio: np.ndarray  # (aoi, frame) bound over unbound; 0 where the image is unusable
    switch_ratio: np.ndarray  # (aoi, frame) likewise, of a switch since the last frame over none
    is_control: np.ndarray  # (aoi,) known to hold no target
    clock: Clock
    cautions: list[str]  # that go with every result
    detected: bool | None  # whether the targets bind more than chance gives; None if unknown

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
        return self.only(~self.is_control)

    def only(self, rows: np.ndarray) -> "Records":
        return replace(
            self,
            aois=self.aois[rows],
            log_ratio=self.log_ratio[rows],
            switch_ratio=self.switch_ratio[rows],
            is_control=self.is_control[rows],
        )

    @cached_property
    def blocks(self) -> list[tuple[slice, np.ndarray]]:
        """Runs of AOIs, each with the likelihoods (4, 1, frame, aoi) of the state in the last frame
        and in this one, over the best of the four."""
        blocks = []
        for rows in spans(len(self.aois), BLOCK_AOIS):
            bound, switch = self.log_ratio[rows].T, self.switch_ratio[rows].T
            logs = np.stack([0 * bound, bound + switch, switch, bound])[:, None]
            blocks.append((rows, np.ascontiguousarray(np.exp(logs - logs.max(0)))))
        return blocks

    @cached_property
    def never_bound(self) -> float:
        """The log likelihood, on the scale of `blocks`, that nothing is ever bound."""
        return sum(float(np.log(evidence[0]).sum()) for _, evidence in self.blocks)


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

    # The adaptive model scores the controls as it does the targets. cosmos leaves them no evidence.
    on_target = posterior["on_target"].values.astype(bool)
    scored = on_target | ("evidence" in posterior)
    named = list(controls)
    for aoi in np.setdiff1d(named, posterior["aoi"].values[scored]):
        raise InputError(
            f"AOI {aoi} was not fitted as on-target, so it has no likelihood ratios "
            "and cannot serve as a control here"
        )
    in_use = scored & (
        posterior["mask"].values.astype(bool) if "mask" in posterior.variables else True
    )
    is_control = np.isin(posterior["aoi"].values, named) | ~on_target
    return [_channel(posterior.isel(channel=c), names[c], in_use, is_control, unit) for c in chosen]


def _channel(
    posterior: xr.Dataset, name: str, in_use: np.ndarray, is_control: np.ndarray, unit: str
) -> Records:
    def read(variable: str) -> np.ndarray:
        values = posterior[variable].broadcast_like(posterior["log_odds"])
        return values.transpose("aoi", "frame").values

    rows = in_use & ~np.isnan(read("log_odds")).all(axis=1)
    if not (rows & ~is_control).any():
        raise InputError(f"channel {name} has no usable on-target AOI, so it has no kinetics")
    if "evidence" in posterior:
        log_ratio, switch = (
            read(each)[rows].astype(float) for each in ("evidence", "switch_evidence")
        )
        switch[:, 0] = 0  # the posterior may have been cut to start later
    else:
        if not posterior["prior_log_odds"].ndim and not np.isfinite(posterior["prior_log_odds"]):
            raise InputError(f"prior_log_odds of channel {name} is not finite")
        with np.errstate(invalid="ignore"):  # a prior that is certain leaves no ratio
            log_ratio = read("log_odds")[rows].astype(float) - read("prior_log_odds")[rows]
        log_ratio, switch = log_ratio.clip(-CERTAIN, CERTAIN), np.zeros(log_ratio.shape)
    frames, aois = posterior["frame"].values, posterior["aoi"].values[rows]
    times = posterior["time"].values.astype(np.float64) if "time" in posterior.variables else None
    cautions = [each.headline for each in stored_doubts(posterior) if each.channel in (None, name)]
    if not is_control[rows].any() and "settings" in posterior.attrs:
        cautions.append(NO_CONTROLS if "evidence" in posterior else UNSCORED_CONTROLS)
    ratios, clock = map(np.nan_to_num, (log_ratio, switch)), Clock.of(unit, frames, times)
    detected = bool(posterior["p_binding"] > 0.5) if "p_binding" in posterior else None
    return Records(
        name,
        aois,
        frames,
        times,
        next(ratios),
        next(ratios),
        is_control[rows],
        clock,
        cautions,
        detected,
    )
