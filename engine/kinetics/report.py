"""Every analysis of a fit, written to one folder as tables and pictures."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from spotfuse.errors import InputError
from spotfuse.kinetics.arrivals import FirstBinding
from spotfuse.kinetics.dwells import MAX_EXPONENTIALS, DwellFits
from spotfuse.kinetics.joint import JointRates, pairs_table
from spotfuse.kinetics.paths import check_draws, draw_paths, interval_table
from spotfuse.kinetics.records import Records, Source, posterior_of, read_records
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
    controls: Iterable[int] = (),
    channel: str | int | None = None,
    unit: str | None = None,
    level: float = 0.95,
    plots: bool = True,
    overwrite: bool = False,
) -> dict[str, pd.DataFrame]:
    """Run every analysis, write its CSV files and plots to `folder`, and return the tables.

    `unit` defaults to "second" if the fit has usable time stamps; kon and koff are then given per
    frame as well. The table "notes" explains any gaps. `overwrite` replaces an earlier report.
    """
    from spotfuse.files import atomic_write, write_csv
    from spotfuse.files.folders import NAMES, refuse_earlier, replacing

    folder = Path(folder)
    refuse_earlier(folder, "kinetics", NAMES["kinetics"], overwrite)
    check_level(level)
    posterior = posterior_of(fit)
    channels = read_records(posterior, channel, unit or "frame", controls)
    for records in channels:
        check_draws(records, draws, seed)

    parts: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    pictures, dyes = {}, []
    for records in channels:
        analysis = _ChannelReport(records, unit, exponentials, level, draws, seed)
        dyes.append(analysis.fitted)
        for name, table in analysis.tables().items():
            parts[name][records.channel] = table
        # Numbered, because a channel's name may be no file name.
        names = [str(name) for name in posterior["channel"].values]
        suffix = f"-{names.index(records.channel) + 1}" if len(names) > 1 else ""
        for name, figure in analysis.figures().items() if plots else ():
            pictures[f"{name}{suffix}.png"] = figure

    tables = {name: stack_channels(by_name) for name, by_name in parts.items()}
    if len(dyes) > 1:
        common = "second" if unit != "frame" and all("second" in dye for dye in dyes) else "frame"
        pairs = {
            f"joint_rates-{a + 1}-{b + 1}.png": JointRates(dyes[a][common], dyes[b][common])
            for a, b in combinations(range(len(dyes)), 2)
        }
        found = {name: pair.table(level) for name, pair in pairs.items()}
        tables["joint_rates"] = _with_unit(pairs_table(list(found.values())))
        for name, table in found.items():
            notes = {"channel": " and ".join(table.index[0][:2]), "note": table.attrs["notes"]}
            tables["notes"] = pd.concat([tables["notes"], pd.DataFrame(notes, dtype=str)])
            if plots and table["mean"].notna().any():
                from spotfuse.kinetics.figures import draw_scheme

                pictures[name] = draw_scheme(table)
    with replacing(folder, "kinetics", NAMES["kinetics"], overwrite) as new:
        for name, table in tables.items():
            write_csv(table, new / f"{name}.csv")
        for name, figure in pictures.items():
            with atomic_write(new / name) as temporary:
                figure.savefig(temporary, dpi=120)
    return tables


class _ChannelReport:
    def __init__(
        self,
        records: Records,
        unit: str | None,
        exponentials: int,
        level: float,
        draws: int,
        seed: int,
    ) -> None:
        self.notes = []
        clocks = {"frame": records.counted_in("frame")}
        if records.times is not None:
            try:
                clocks["second"] = records.counted_in("second")
            except InputError as error:
                self.notes.append(f"Results are per frame only: {error}.")
        self.unit = unit or list(clocks)[-1]
        self.fitted = rates = {name: Rates(each) for name, each in clocks.items()}
        self.rates = {name: each.table(level) for name, each in rates.items()}
        self.records = rates[self.unit].targets
        self.fits = fits = DwellFits(self.records, exponentials)
        self.dwell_times = fits.table(level)
        self.bound = fits.bound_probability()
        self.intervals = interval_table(draw_paths(fits.best, draws, seed), self.records)
        arrivals = FirstBinding(clocks[self.unit], self.records)
        self.first_binding, self.curve = arrivals.table(level), arrivals.curve()
        if fits.sizes != (1, 1):
            self.notes.append(
                "Dwell times need more than one exponential, so kon and koff are averages."
            )

    def tables(self) -> dict[str, pd.DataFrame]:
        estimates = [*self.rates.values(), self.dwell_times, self.first_binding]
        notes = [note for table in estimates for note in table.attrs["notes"]] + self.notes
        aois, frames = self.records.aois, self.records.frames
        states = {
            "aoi": np.repeat(aois, len(frames)),
            "frame": np.tile(frames, len(aois)),
            "p_bound": self.bound.ravel().round(6),
        }
        return {
            "rates": pd.concat([_with_unit(table) for table in self.rates.values()]),
            "dwell_times": _with_unit(self.dwell_times),
            "first_binding": _with_unit(self.first_binding),
            "first_binding_curve": self.curve,
            "states": pd.DataFrame(states),
            "intervals": self.intervals,
            "notes": pd.DataFrame({"note": list(dict.fromkeys(notes))}, dtype=str),
        }

    def figures(self) -> dict[str, "Figure"]:
        from spotfuse.kinetics import figures

        records = self.records
        return {
            "states": figures.draw_states(records, self.bound, self.rates[self.unit]),
            "dwell_times": figures.draw_dwells(self.fits, self.intervals),
            "first_binding": figures.draw_first_binding(records, self.curve, self.first_binding),
        }


def _with_unit(table: pd.DataFrame) -> pd.DataFrame:
    flat = table.reset_index()
    is_constant = flat["parameter"].str.startswith("k")
    is_ratio = flat["parameter"].str.endswith("ratio")
    units = np.select([is_ratio, is_constant], ["ratio", table.attrs["unit"]], "fraction")
    flat.insert(flat.columns.get_loc("upper") + 1, "unit", units)
    return flat
