"""Every analysis of a fit, written to one folder as tables, pictures and a page."""

import os
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from spotfuse import style
from spotfuse.errors import InputError
from spotfuse.files import atomic_write, write_csv
from spotfuse.files.folders import NAMES, refuse_earlier, replacing
from spotfuse.kinetics import figures
from spotfuse.kinetics.arrivals import FirstBinding
from spotfuse.kinetics.dwells import MAX_EXPONENTIALS, DwellFits
from spotfuse.kinetics.joint import JointRates, pairs_table
from spotfuse.kinetics.listing import Listing, flatten
from spotfuse.kinetics.paths import check_draws, draw_paths, interval_table
from spotfuse.kinetics.ranking import VARIABLES, rank
from spotfuse.kinetics.records import Records, Source, posterior_of, read_records
from spotfuse.kinetics.selection import Selection
from spotfuse.kinetics.spots import Spots
from spotfuse.kinetics.tables import check_level, stack_channels
from spotfuse.kinetics.two_state import Rates

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_report(
    fit: Source,
    folder: str | os.PathLike[str],
    *,
    draws: int = 10,
    seed: int = 0,
    exponentials: int = MAX_EXPONENTIALS,
    channel: str | int | None = None,
    unit: str | None = None,
    level: float = 0.95,
    plots: bool = True,
    overwrite: bool = False,
    verbose: bool = False,
    **selection: Unpack[Selection],
) -> dict[str, pd.DataFrame]:
    """Run every analysis, write its files to `folder`, and return the tables.

    `unit` defaults to "second" if the fit has usable time stamps; rates.csv then gives kon and koff
    per frame as well. `overwrite` replaces an earlier report, and `verbose` prints the estimates.
    """
    folder = Path(folder)
    refuse_earlier(folder, "kinetics", NAMES["kinetics"], overwrite)
    check_level(level)
    posterior = posterior_of(fit)
    names = [str(name) for name in posterior["channel"].values]
    records = read_records(posterior, channel, unit, **selection)
    for own in records:
        check_draws(own, draws, seed)
    channels = [_Channel(posterior, each, exponentials, level, draws, seed) for each in records]

    parts = {each.name: each.tables() for each in channels}
    tables = {
        kind: stack_channels({name: own[kind] for name, own in parts.items()})
        for kind in parts[channels[0].name]
    }
    listings, pictures = [], {}
    for each in channels:
        listings += each.listings(f" of {style.channel_label(each.name)}" * (len(names) > 1))
        # Numbered, because a channel's name may be no file name.
        suffix = f"-{names.index(each.name) + 1}" * (len(names) > 1)
        for name, figure in each.figures() if plots else ():
            pictures[f"{name}{suffix}.png"] = figure

    pairs = {
        f"joint_rates-{a}-{b}.png": JointRates(first.rates, second.rates).table(level)
        for (a, first), (b, second) in combinations(enumerate(channels, 1), 2)
    }
    for name, pair in pairs.items():
        both = " and ".join(pair.index[0][:2])
        listings.append(Listing.of(f"Joint rates of {both}", pair.dropna()))
        notes = pd.DataFrame({"channel": both, "note": pair.attrs["notes"]}, dtype=str)
        tables["notes"] = pd.concat([tables["notes"], notes], ignore_index=True)
        if plots and pair["mean"].notna().any():
            pictures[name] = figures.draw_scheme(pair)
    if pairs:
        tables["joint_rates"] = flatten(pairs_table(list(pairs.values())))

    intervals = f"The limits are those of {100 * level:g}% intervals."
    with replacing(folder, "kinetics", NAMES["kinetics"], overwrite) as new:
        for name, table in tables.items():
            write_csv(table, new / f"{name}.csv")
        for name, figure in pictures.items():
            with atomic_write(new / name) as temporary:
                figure.savefig(temporary, dpi=120)
        body = [f"<p>{intervals}</p>", *(each.html() for each in listings)]
        body += [f'<img src="{name}" alt="{name}">' for name in pictures]
        with atomic_write(new / "kinetics.html") as temporary:
            temporary.write_text(style.page("spotfuse kinetics", "\n".join(body)), "utf-8")
        _write_tmaven([each.spots for each in channels if each.spots], posterior, new)
    if verbose:
        print(*(each.text() for each in listings), intervals, sep="\n")
    return tables


class _Channel:
    def __init__(
        self,
        posterior: xr.Dataset,
        records: Records,
        exponentials: int,
        level: float,
        draws: int,
        seed: int,
    ) -> None:
        self.name, self.rates = records.channel, Rates(records)
        self.targets = targets = self.rates.targets
        self.fits = DwellFits(targets, exponentials)
        self.bound = self.rates.bound(records.targets(), self.fits.best)
        self.intervals = interval_table(draw_paths(self.fits.best, draws, seed), targets)
        arrivals = FirstBinding(self.rates.records, targets)
        self.first_binding, self.curve = arrivals.table(level), arrivals.curve()
        self.dwell_times = self.fits.table(level)

        self.by_unit = {records.clock.unit: self.rates.table(level)}
        self.constants = self.by_unit[records.clock.unit]
        try:
            other = records.counted_in("frame" if "second" in self.by_unit else "second")
            self.by_unit[other.clock.unit] = Rates(other).table(level)
        except InputError as error:
            if records.times is not None:
                self.constants.attrs["notes"].append(f"Results are per frame only: {error}.")
        for table in self.by_unit.values() if self.fits.sizes != (1, 1) else ():
            note = "Dwell times need more than one exponential, so kon and koff are averages."
            table.attrs["notes"].append(note)

        self.spots = None
        if all(name in posterior for name in VARIABLES):
            self.spots, self.ranking = Spots(posterior, targets), rank(posterior, self.rates)
            self.brightness = self.spots.table()

    def tables(self) -> dict[str, pd.DataFrame]:
        estimates = [self.constants, self.dwell_times, self.first_binding]
        notes = [note for table in estimates for note in table.attrs["notes"]]
        aois, frames = self.rates.every.targets().aois, self.targets.frames
        states = {
            "aoi": np.repeat(aois, len(frames)),
            "frame": np.tile(frames, len(aois)),
            "p_bound": self.bound.ravel().round(6),
        }
        rates = pd.concat([flatten(self.by_unit[unit]) for unit in sorted(self.by_unit)])
        tables = {
            "rates": rates.assign(start_frame=frames[0], end_frame=frames[-1]),
            "dwell_times": flatten(self.dwell_times),
            "first_binding": flatten(self.first_binding),
            "first_binding_curve": self.curve,
            "states": pd.DataFrame(states).dropna(),
            "intervals": self.intervals,
            "controls": self.rates.beside_controls().reset_index(),
            "notes": pd.DataFrame({"note": list(dict.fromkeys(notes))}, dtype=str),
        }
        if self.spots:
            tables |= {"ranking": self.ranking.reset_index(), "brightness": self.brightness}
        return tables

    def listings(self, whose: str) -> list[Listing]:
        dwells, said = self.dwell_times, self.constants.attrs["notes"]
        preferred = dwells[dwells["preferred"]].drop(columns=["delta_bic", "preferred"])
        rates = Listing.of(f"Two-state rates{whose}", self.constants)
        if self.spots and len(odd := self.ranking.query("counted and fault != ''")[:5]):
            faults = ", ".join(f"{aoi} ({fault})" for aoi, fault in odd["fault"].items())
            rates.notes.append(f"AOIs that count, but deserve a look: {faults}.")
        return [
            rates,
            Listing.of(f"Dwell times{whose}", preferred, said),
            Listing.of(f"Time to first binding{whose}", self.first_binding, said),
        ]

    def figures(self) -> Iterator[tuple[str, "Figure"]]:
        every = self.rates.every
        controls = self.rates.bound(every.only(every.is_control), self.fits.best)
        counted = self.bound[np.isin(every.targets().aois, self.targets.aois)]
        yield "states", figures.draw_states(self.targets, counted, controls, self.constants)
        yield "dwell_times", figures.draw_dwells(self.fits, self.intervals)
        yield (
            "first_binding",
            figures.draw_first_binding(self.targets, self.curve, self.first_binding),
        )
        if self.spots:
            yield "brightness", figures.draw_brightness(self.targets, self.brightness)


def _write_tmaven(channels: list[Spots], posterior: xr.Dataset, folder: Path) -> None:
    """Its raw NumPy format, (molecule, frame, colour), and its list of classes and limits."""
    if not channels:
        return
    aois, frames = posterior["aoi"].values, posterior["frame"].values
    for spots in channels:
        aois = aois[np.isin(aois, spots.records.aois)]
    traces, limits = np.zeros((len(aois), len(frames), len(channels))), []
    for colour, spots in enumerate(channels):
        rows, first = (
            np.isin(spots.records.aois, aois),
            frames.searchsorted(spots.records.frames[0]),
        )
        traces[:, first : first + len(spots.records.frames), colour] = spots.trace()[rows]
        limits.append([0 * aois + first, first + spots.records.ends[rows]])
    columns = [0 * aois, np.max(limits, axis=0)[0], np.min(limits, axis=0)[1], aois]
    with atomic_write(folder / "tmaven_traces.npy") as temporary:
        np.save(temporary, traces)
    with atomic_write(folder / "tmaven_limits.txt") as temporary:
        np.savetxt(temporary, np.transpose(columns), "%d", header="class pre post aoi")
