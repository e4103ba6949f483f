"""The shape of every result table, and the plain-language notes that travel with it."""

from collections.abc import Iterable, Sequence

import pandas as pd

from spotfuse.errors import InputError
from spotfuse.kinetics.fitting import ChainFit

COLUMNS = ["mean", "lower", "upper"]


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level}")


def annotate(table: pd.DataFrame, fits: Sequence[ChainFit], notes: Iterable[str]) -> pd.DataFrame:
    """Say in `attrs` what the constants are, and what the reader should know about them."""
    records = fits[0].records
    notes = [*notes, *records.cautions]
    if not all(fit.converged for fit in fits):
        notes.append("A chain did not converge, so treat its estimates as rough.")
    table.attrs = {
        "unit": records.clock.meaning,
        "notes": notes,
        "start_frame": int(records.frames[0]),
    }
    return table


def by_channel(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One channel's table as it is, or several under an outer index of channel names."""
    first = next(iter(tables.values()))
    if len(tables) == 1:
        return first
    joined = pd.concat(tables, names=["channel"])
    notes = [f"{n}: {note}" for n, t in tables.items() for note in t.attrs.get("notes", ())]
    joined.attrs = {key: {n: t.attrs[key] for n, t in tables.items()} for key in first.attrs}
    joined.attrs |= {"unit": first.attrs["unit"], "notes": notes} if "notes" in first.attrs else {}
    return joined


def stack_channels(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Flat tables one after another, with the channel as their first column."""
    return pd.concat(tables, names=["channel"]).reset_index("channel").reset_index(drop=True)
