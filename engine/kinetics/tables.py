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
    notes = [*notes, *fits[0].records.cautions]
    if not all(fit.converged for fit in fits):
        notes.append("A chain did not converge, so treat its estimates as rough.")
    table.attrs = {"unit": fits[0].records.clock.meaning, "notes": notes}
    return table


def by_channel(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One channel's table as it is, or several under an outer index of channel names."""
    first = next(iter(tables.values()))
    if len(tables) == 1:
        return first
    joined = pd.concat(tables, names=["channel"])
    notes = [f"{name}: {note}" for name, table in tables.items() for note in table.attrs["notes"]]
    joined.attrs = {**first.attrs, "notes": notes}
    return joined


def stack_channels(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Flat tables one after another, with the channel as their first column."""
    return pd.concat(tables, names=["channel"]).reset_index("channel").reset_index(drop=True)
