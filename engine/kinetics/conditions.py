"""Several fits at different concentrations and laser powers, as one set of constants."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.special import ndtri, stdtrit

from spotfuse.errors import InputError
from spotfuse.files import atomic_write, write_csv
from spotfuse.files.folders import refuse_earlier, replacing
from spotfuse.files.tables import column_name, open_table
from spotfuse.kinetics.figures import draw_series
from spotfuse.kinetics.listing import flatten
from spotfuse.kinetics.records import Records, read_records
from spotfuse.kinetics.tables import COLUMNS, check_level
from spotfuse.kinetics.two_state import CONSTANTS, Rates

FILES = ("series.csv", "series_fits.csv", "series.png")
SETTINGS = ["concentration", "power", "labelled_fraction"]
_HEADINGS = {
    "fit": r"fits?|folder|path|results?",
    "concentration": r"conc(entration)?\b.*|conc(entration)?_.*",
    "power": r"(laser_)?power.*|laser",
    "labelled_fraction": r"labell?(ed|ing).*|fraction_labell?ed",
}
NEEDS_ROOM = 4.0  # chi-squared by which the data must reject a single site


def series(
    table: Any,
    *,
    labelled_fraction: float | None = None,
    channel: str | int | None = None,
    unit: str | None = None,
    level: float = 0.95,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Rows kon (second order), koff (at zero bleaching), Kd and bleaching (per unit of power).

    `table` is a file, or anything that makes a DataFrame, with the columns fit, concentration and,
    if they vary, power and labelled_fraction. `out` is a folder for the tables and the plot.
    """
    check_level(level)
    if out is not None:
        refuse_earlier(Path(out), "series", FILES, overwrite)
    fits, amount = _read(table, labelled_fraction)
    fits, time, notes = _measure(fits, channel, unit, level)
    model, notes_of_model = _choose(fits)
    rows = pd.Index(["kon", "koff", "Kd", "bleaching"], name="parameter")
    result = pd.DataFrame(model.intervals(level), rows, COLUMNS)
    result["unit"] = [f"per {amount} per {time}", f"per {time}", amount, f"per power per {time}"]
    result.attrs = {"unit": f"rate per {time}", "notes": notes_of_model + notes}
    if out is not None:
        with replacing(out, "series", FILES, overwrite) as new:
            write_csv(flatten(result), new / FILES[0])
            write_csv(fits, new / FILES[1], index=False)
            with atomic_write(new / FILES[2]) as temporary:
                draw_series(fits, result, model.seen).savefig(temporary, dpi=120)
    return result


def _rename(names: list[str]) -> list[str]:
    return [next((k for k, v in _HEADINGS.items() if re.fullmatch(v, n)), n) for n in names]


def _read(table: Any, fraction: float | None) -> tuple[pd.DataFrame, str]:
    """The checked table, and the unit that its heading gives the concentration."""
    if isinstance(table, str | os.PathLike):
        text = open_table(table, ("fit", "concentration"), _rename)
        fits, headings = pd.DataFrame(text.numbers(SETTINGS)), text.headings
        if "" in (paths := text.texts("fit")):
            raise InputError(f"{table}: line {list(text.rows)[paths.index('')]} names no fit")
        fits.insert(0, "fit", [str(text.path.parent / path) for path in paths])
    else:
        fits = pd.DataFrame(table).reset_index(drop=True)
        headings = [str(heading) for heading in fits.columns]
        fits.columns = _rename([column_name(heading) for heading in headings])
        if not {"fit", "concentration"} <= set(fits.columns) or fits.columns.has_duplicates:
            raise InputError("the table needs one column fit and one column concentration")
    if fraction is not None and "labelled_fraction" in fits:
        raise InputError("the labelled fraction is given twice: in the table and as an option")
    for name, default in (("power", 0), ("labelled_fraction", 1 if fraction is None else fraction)):
        fits[name] = fits.get(name, default)
    for name in SETTINGS:
        fits[name] = pd.to_numeric(fits[name], errors="coerce").astype(float)
        if not (np.isfinite(fits[name]) & (fits[name] >= 0)).all():
            raise InputError(f"every {name} must be a number, and not negative")
    if not fits["labelled_fraction"].between(0, 1, "right").all():
        raise InputError("the labelled fraction must be above 0 and at most 1, such as 0.7")
    heading = headings[_rename([column_name(each) for each in headings]).index("concentration")]
    return fits, re.sub(r"^[a-zA-Z]+", "", heading).strip(" ._-,/()[]") or "concentration unit"


def _measure(
    fits: pd.DataFrame, channel: str | int | None, unit: str | None, level: float
) -> tuple[pd.DataFrame, str, list[str]]:
    """The rows that show binding, each with its own kon and koff."""
    rows, notes, units = [], [], set()
    for number, row in enumerate(fits[["fit", *SETTINGS]].to_dict("records"), 1):
        name = str(row["fit"]) if isinstance(row["fit"], str | os.PathLike) else f"fit {number}"
        try:
            records = _continuous(read_records(row["fit"], channel, unit))
        except InputError as error:
            raise InputError(f"row {number} of the series: {error}") from None
        rates = Rates(records).table(level)
        units.add(records.clock.unit)
        notes += [f"{name}: {note}" for note in rates.attrs["notes"]]
        if not (row["concentration"] and (rates[COLUMNS] > 0).all(axis=None)):
            notes.append(f"{name} is left out: it has no binder, or too few events.")
            continue
        for constant, (mean, lower, upper) in rates.iterrows():
            row |= {constant: mean, f"{constant}_lower": lower, f"{constant}_upper": upper}
            row[f"{constant}_cv"] = np.log(upper / lower) / (2 * ndtri((1 + level) / 2))
        rows.append(row | {"fit": name})
    if len(units) > 1:
        raise InputError("only some of the fits have time stamps; choose the unit frame")
    if not rows:
        raise InputError("no fit of the series shows both binding and release")
    return pd.DataFrame(rows), units.pop(), notes


def _continuous(channels: list[Records]) -> Records:
    """Rates add, and chances per frame do not."""
    if len(channels) > 1:
        names = ", ".join(each.channel for each in channels)
        raise InputError(f"the fit has several channels; choose the binder's from {names}")
    return replace(channels[0], clock=replace(channels[0].clock, continuous=True))


class Model(NamedTuple):
    constants: np.ndarray  # kon, koff and, given several powers, the bleaching
    one_site: bool
    covariance: np.ndarray = np.empty(0)
    chi2: float = 0.0
    freedom: int = 0

    def seen(self, concentration: Any, power: Any, fraction: Any) -> np.ndarray:
        """The kon and koff that a movie would show.

        A binder without a live dye fills a single site unseen. One binding and release takes
        1 / (kon c) + 1 / koff, a share f of them is seen, and that for 1 / (koff + b p).
        """
        kon, koff, bleaching = [*self.constants, 0][:3]
        ends, wait = koff + bleaching * power, 1 / (kon * concentration * fraction)
        wait = wait + self.one_site * (1 / (koff * fraction) - 1 / ends)
        return np.array(np.broadcast_arrays(1 / wait, ends))

    def intervals(self, level: float) -> np.ndarray:
        """(4, 3). Scatter between fits beyond their own errors is added, at Student's t."""
        kon, koff, bleaching = [*self.constants, np.nan][:3]
        slopes = np.array([[1, 0, 0], [0, 1, 0], [-koff / kon**2, 1 / kon, 0], [0, 0, 1]])
        slopes, tail = slopes[:, : len(self.constants)], (1 + level) / 2
        reach = ndtri(tail) ** 2
        if self.freedom:
            reach += max(self.chi2 / self.freedom - 1, 0) * stdtrit(self.freedom, tail) ** 2
        half = np.sqrt(reach * ((slopes @ self.covariance) * slopes).sum(1))
        mean = np.array([kon, koff, koff / kon, bleaching])
        return np.stack([mean, (mean - half).clip(0), mean + half], axis=-1)


def _fit(fits: pd.DataFrame, one_site: bool) -> Model:
    """Weighted least squares on the logs of every fit's kon and koff."""
    settings, measured = fits[SETTINGS].to_numpy().T, fits[list(CONSTANTS)].to_numpy().T
    errors = fits[[f"{name}_cv" for name in CONSTANTS]].to_numpy().T
    scale = np.array([np.median(measured[0] / settings[0] / settings[2]), measured[1].min()])
    if np.ptp(settings[1]):
        scale = np.append(scale, scale[1] / settings[1].max())

    def residuals(at: np.ndarray) -> np.ndarray:
        return (np.log(Model(at * scale, one_site).seen(*settings) / measured) / errors).ravel()

    found = least_squares(residuals, np.ones(len(scale)), bounds=(1e-4, np.inf))
    covariance = np.linalg.pinv(found.jac.T @ found.jac) * scale * scale[:, None]
    return Model(found.x * scale, one_site, covariance, 2 * found.cost, errors.size - len(scale))


def _choose(fits: pd.DataFrame) -> tuple[Model, list[str]]:
    single, roomy, notes = _fit(fits, one_site=True), _fit(fits, one_site=False), []
    model = roomy if single.chi2 - roomy.chi2 > NEEDS_ROOM else single
    if model is roomy:
        notes.append("Dark binders do not seem to block the target, so kon does not allow for it.")
    if len(model.constants) < 3:
        notes.append("With one laser power, bleaching is unknown, and koff and Kd include it.")
    if model.freedom and model.chi2 > model.freedom + 4 * np.sqrt(2 * model.freedom):
        notes.append(
            "The fits differ more than simple binding allows, so kon, koff and Kd are rough."
        )
    return model, notes
