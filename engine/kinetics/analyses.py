"""The public analyses. Each takes a `Fit`, its posterior, or the folder it was saved in.

Shared arguments:
    channel: a name, or a position from 0. By default every channel is analysed, and with several
        a table gains an outer index of their names.
    unit: "frame" gives probabilities per frame, from a chain that steps once a frame. "second"
        gives rates per second, from a continuous-time chain on the time stamps.
    level: the probability that each interval holds.
    selection: which AOIs and frames count; see `Selection`.
    exponentials: the most components that bound, and unbound, dwell times may have.

A table's `attrs["unit"]` says what its constants are, and `attrs["notes"]` explains any gaps.
"""

from itertools import combinations
from typing import Unpack

import numpy as np
import pandas as pd
import xarray as xr

from spotfuse.errors import InputError
from spotfuse.kinetics.arrivals import FirstBinding
from spotfuse.kinetics.dwells import MAX_EXPONENTIALS, DwellFits
from spotfuse.kinetics.joint import JointRates, pairs_table
from spotfuse.kinetics.paths import check_draws, draw_paths, interval_table
from spotfuse.kinetics.ranking import VARIABLES, rank
from spotfuse.kinetics.records import Records, Source, posterior_of, read_records
from spotfuse.kinetics.selection import Selection
from spotfuse.kinetics.spots import Spots
from spotfuse.kinetics.tables import by_channel, check_level, stack_channels
from spotfuse.kinetics.two_state import Rates

Channel = str | int | None


def rates(
    fit: Source,
    *,
    channel: Channel = None,
    unit: str = "frame",
    level: float = 0.95,
    **selection: Unpack[Selection],
) -> pd.DataFrame:
    """Rows kon and koff, columns mean, lower and upper, from the two-state chain.

    Events as frequent as those of the controls are not counted. By default these are transition
    probabilities per frame; `unit="second"` gives rates.
    """
    check_level(level)
    channels = read_records(fit, channel, unit, **selection)
    return by_channel({each.channel: Rates(each).table(level) for each in channels})


def joint_rates(
    fit: Source, *, unit: str = "frame", level: float = 0.95, **selection: Unpack[Selection]
) -> pd.DataFrame:
    """How each dye binds with and without each other one. The index is (dye, other, parameter).

    `kon_ratio` is the dye's kon while the other is bound, over its kon while the other is not.
    The chain runs in continuous time in either unit, so the constants are always rates.
    """
    check_level(level)
    dyes = [Rates(records) for records in read_records(fit, None, unit, **selection)]
    if len(dyes) < 2:
        raise InputError("joint rates need two or more channels, and this fit has one")
    return pairs_table([JointRates(*pair).table(level) for pair in combinations(dyes, 2)])


def dwell_times(
    fit: Source,
    *,
    exponentials: int = MAX_EXPONENTIALS,
    channel: Channel = None,
    unit: str = "frame",
    level: float = 0.95,
    **selection: Unpack[Selection],
) -> pd.DataFrame:
    """Bound and unbound dwell times, each fitted by 1 to `exponentials` exponentials.

    The index is (state, exponentials, parameter), with k1 the fastest constant and weight1 its
    share of the dwells. `preferred` marks the fit with the lowest BIC.
    """
    check_level(level)
    channels = _targets(fit, channel, unit, **selection)
    return by_channel(
        {each.channel: DwellFits(each, exponentials).table(level) for each in channels}
    )


def first_binding(
    fit: Source,
    *,
    channel: Channel = None,
    unit: str = "frame",
    level: float = 0.95,
    **selection: Unpack[Selection],
) -> pd.DataFrame:
    """Rows ka, kns, active_fraction and initially_bound, from the time to first binding."""
    check_level(level)
    channels = map(Rates, read_records(fit, channel, unit, **selection))
    return by_channel(
        {r.records.channel: FirstBinding(r.records, r.targets).table(level) for r in channels}
    )


def rank_aois(
    fit: Source, *, channel: Channel = None, **selection: Unpack[Selection]
) -> pd.DataFrame:
    """The targets in order of what harms kinetics, the worst first, each with its `fault`."""
    posterior = _with_spots(fit)
    channels = read_records(posterior, channel, **selection)
    return by_channel({each.channel: rank(posterior, Rates(each)) for each in channels})


def brightness(
    fit: Source, *, channel: Channel = None, **selection: Unpack[Selection]
) -> pd.DataFrame:
    """One row for each bound frame: its height in the median AOI's light, and 1 or 2 `dyes`.

    `attrs["one_dye"]` is the mean height of one dye, and `attrs["two_dyes"]` the share with two.
    """
    posterior = _with_spots(fit)
    channels = _targets(posterior, channel, "frame", **selection)
    return by_channel({each.channel: Spots(posterior, each).table() for each in channels})


def state_probabilities(
    fit: Source,
    *,
    exponentials: int = MAX_EXPONENTIALS,
    channel: Channel = None,
    unit: str = "frame",
    **selection: Unpack[Selection],
) -> xr.DataArray:
    """(aoi, frame, channel) probability of being bound, given the AOI's whole record.

    It uses the chain that `dwell_times` prefers; `exponentials=1` is the two-state chain.
    Controls, masked or excluded AOIs, and frames outside a record are NaN.
    """
    posterior = posterior_of(fit)
    layers = []
    for each in map(Rates, read_records(posterior, channel, unit, **selection)):
        targets, chain = each.every.targets(), DwellFits(each.targets, exponentials).best
        layers.append(_labelled(each.bound(targets, chain), targets))
    return (
        xr.concat(layers, "channel", join="outer")
        .reindex(aoi=posterior["aoi"].values, frame=posterior["frame"].values)
        .rename("p_bound")
    )


def sample_paths(
    fit: Source,
    draws: int = 10,
    *,
    seed: int = 0,
    exponentials: int = MAX_EXPONENTIALS,
    channel: Channel = None,
    unit: str = "frame",
    **selection: Unpack[Selection],
) -> xr.DataArray:
    """(draw, aoi, frame, channel) int8 paths of the on-target AOIs in use: 1 bound, 0 unbound.

    They come from the chain of `state_probabilities`. Frames outside a record are -1, and so is
    an AOI that counts only in another channel.
    """
    layers = [
        _labelled(_paths(records, draws, seed, exponentials), records)
        for records in _targets(fit, channel, unit, **selection)
    ]
    paths = xr.concat(layers, "channel", join="outer", fill_value=np.int8(-1))
    return paths.assign_coords(draw=np.arange(1, draws + 1)).rename("bound")


def dwell_intervals(
    fit: Source,
    draws: int = 10,
    *,
    seed: int = 0,
    exponentials: int = MAX_EXPONENTIALS,
    channel: Channel = None,
    unit: str = "frame",
    **selection: Unpack[Selection],
) -> pd.DataFrame:
    """One row for each run in `sample_paths` with the same arguments.

    `code` is imscroll's: -3, 1 and 3 for a first, inner and last bound run, and -2, 0 and 2 for
    unbound ones. A run that fills the record counts as the last.
    """
    return stack_channels(
        {
            records.channel: interval_table(_paths(records, draws, seed, exponentials), records)
            for records in _targets(fit, channel, unit, **selection)
        }
    )


def _targets(
    fit: Source, channel: Channel, unit: str, **selection: Unpack[Selection]
) -> list[Records]:
    return [Rates(records).targets for records in read_records(fit, channel, unit, **selection)]


def _with_spots(fit: Source) -> xr.Dataset:
    posterior = posterior_of(fit)
    for name in set(VARIABLES) - set(posterior.variables):
        raise InputError(f"the posterior has no {name}, so its spots are unknown")
    return posterior


def _paths(records: Records, draws: int, seed: int, exponentials: int) -> np.ndarray:
    check_draws(records, draws, seed)
    return draw_paths(DwellFits(records, exponentials).best, draws, seed)


def _labelled(values: np.ndarray, records: Records) -> xr.DataArray:
    dims = ("draw", "aoi", "frame", "channel")[-values.ndim - 1 :]
    coords = {"aoi": records.aois, "frame": records.frames, "channel": [records.channel]}
    return xr.DataArray(values[..., None], dims=dims, coords=coords)
