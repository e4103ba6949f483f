"""From a fit to the evidence that a chain sees: one likelihood ratio per AOI and frame."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, Unpack

import numpy as np
import xarray as xr
from scipy.special import expit

from spotfuse.errors import InputError
from spotfuse.kernels.blocks import spans
from spotfuse.kinetics.clock import Clock
from spotfuse.kinetics.selection import Selection, describe_left_out, frame_limits, left_out, losses
from spotfuse.kinetics.start import find_start
from spotfuse.results import HasPosterior
from spotfuse.results.diagnostics import stored_doubts
from spotfuse.style import channel_label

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
    ends: np.ndarray  # (aoi,) frames until the target is lost; later ones carry no evidence
    clock: Clock
    cautions: list[str]  # that go with every result
    detected: bool | None  # whether the targets bind more than chance gives; None if unknown
    keep_outliers: bool

    @property
    def watched(self) -> np.ndarray:
        """(aoi, frame) whether the record has not ended."""
        return np.arange(len(self.frames)) < self.ends[:, None]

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
            ends=self.ends[rows],
        )

    def since(self, frame: int) -> "Records":
        """From this frame number on, less the AOIs that end before it."""
        if not (first := int(self.frames.searchsorted(frame))):
            return self
        frames, times = self.frames[first:], None if self.times is None else self.times[first:]
        return replace(
            self,
            frames=frames,
            times=times,
            log_ratio=self.log_ratio[:, first:],
            switch_ratio=self.switch_ratio[:, first:] * (frames > frames[0]),
            ends=self.ends - first,
            clock=Clock.of(self.clock.unit, frames, times),
        ).only(self.ends > first)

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
    unit: str | None = "frame",
    **selection: Unpack[Selection],
) -> list[Records]:
    """One `Records` per channel, or only that of `channel` (a name, or a position from 0).

    With no `unit` they count in seconds, if every one's time stamps allow it.
    """
    for name in selection.keys() - Selection.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")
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
    named = list(selection.get("controls", ()))
    for aoi in np.setdiff1d(named, posterior["aoi"].values[scored]):
        raise InputError(
            f"AOI {aoi} was not fitted as on-target, so it has no likelihood ratios "
            "and cannot serve as a control here"
        )
    in_use = scored & (
        posterior["mask"].values.astype(bool) if "mask" in posterior.variables else True
    )
    is_control = np.isin(posterior["aoi"].values, named) | ~on_target
    excluded = left_out(posterior, selection.get("exclude", ()))
    remarks = describe_left_out(posterior, excluded & in_use)

    frames = posterior["frame"].values
    Clock.of("frame", frames, None)  # which refuses frames out of order
    start, end = frame_limits(frames, selection)
    posterior = posterior.isel(frame=slice(frames.searchsorted(end, "right")))
    # A binder leaves with its target, perhaps in the last frame that shows it: drop that one too.
    last = frames.searchsorted(losses(posterior, selection))
    ends = np.minimum(last - (last < len(frames)), posterior.sizes["frame"])
    found = []
    for c in chosen:
        own, keep = posterior.isel(channel=c), selection.get("keep_outliers", False)
        records = _channel(own, names[c], in_use & ~excluded, is_control, ends, keep)
        first = _start(own, records) if start is None else start
        records = records.since(first)
        if records.is_control.all():
            raise InputError(
                f"{channel_label(names[c])} has no usable on-target AOI, so it has no kinetics"
            )
        records.cautions.extend(remarks)
        if start is None and first > frames[0]:
            records.cautions.append(f"Time starts at frame {first}, where the binder arrives.")
        if lost := (records.ends < len(records.frames)).sum():
            records.cautions.append(f"{lost} of the records end early, where the target is lost.")
        found.append(records)
    if unit is not None:
        return [records.counted_in(unit) for records in found]
    with suppress(InputError):
        return [records.counted_in("second") for records in found]
    return found


def _start(posterior: xr.Dataset, records: Records) -> int:
    def chances(name: str, own: Records) -> np.ndarray:
        values = posterior[name].sel(aoi=own.aois).transpose("aoi", "frame", ...).values
        return np.where(own.watched.T, values.T, np.nan).T

    spots = chances("p_present", records) if "p_present" in posterior else None
    return int(records.frames[find_start(expit(chances("log_odds", records.targets())), spots)])


def _channel(
    posterior: xr.Dataset,
    name: str,
    in_use: np.ndarray,
    is_control: np.ndarray,
    ends: np.ndarray,
    keep_outliers: bool,
) -> Records:
    def read(variable: str) -> np.ndarray:
        values = posterior[variable].broadcast_like(posterior["log_odds"])
        return values.transpose("aoi", "frame").values

    watched = np.arange(posterior.sizes["frame"]) < ends[:, None]
    rows = in_use & (watched & ~np.isnan(read("log_odds"))).any(axis=1)
    if "evidence" in posterior:
        log_ratio, switch = (
            read(each)[rows].astype(float) for each in ("evidence", "switch_evidence")
        )
        switch[:, 0] = 0  # the posterior may have been cut to start later
    else:
        if not posterior["prior_log_odds"].ndim and not np.isfinite(posterior["prior_log_odds"]):
            raise InputError(f"prior_log_odds of {channel_label(name)} is not finite")
        with np.errstate(invalid="ignore"):  # a prior that is certain leaves no ratio
            log_ratio = read("log_odds")[rows].astype(float) - read("prior_log_odds")[rows]
        log_ratio, switch = log_ratio.clip(-CERTAIN, CERTAIN), np.zeros(log_ratio.shape)
    frames, aois = posterior["frame"].values, posterior["aoi"].values[rows]
    times = posterior["time"].values.astype(np.float64) if "time" in posterior.variables else None
    cautions = [each.headline for each in stored_doubts(posterior) if each.channel in (None, name)]
    if not is_control[rows].any() and "settings" in posterior.attrs:
        cautions.append(NO_CONTROLS if "evidence" in posterior else UNSCORED_CONTROLS)
    log_ratio, switch = (np.nan_to_num(each) * watched[rows] for each in (log_ratio, switch))
    return Records(
        name,
        aois,
        frames,
        times,
        log_ratio,
        switch,
        is_control[rows],
        ends[rows],
        Clock.of("frame", frames, None),
        cautions,
        bool(posterior["p_binding"] > 0.5) if "p_binding" in posterior else None,
        keep_outliers,
    )
