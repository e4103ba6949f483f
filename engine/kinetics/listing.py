"""Tables of estimates for people to read, with each caution beside the number that it names."""

import re
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

import numpy as np
import pandas as pd


def flatten(table: pd.DataFrame) -> pd.DataFrame:
    """The index as columns, and each row's unit and cautions."""
    flat = table.reset_index()
    names = flat["parameter"]
    if "unit" not in flat:
        kinds = [names.str.endswith("ratio"), names.str.startswith("k")]
        units = np.select(kinds, ["ratio", table.attrs["unit"]], "fraction")
        flat.insert(flat.columns.get_loc("upper") + 1, "unit", units)
    notes = table.attrs["notes"]
    flat["caution"] = [" ".join(note for note in notes if _names(note, [name])) for name in names]
    return flat


def _names(note: str, parameters: Iterable[str]) -> bool:
    return not set(re.findall(r"\w+", note)).isdisjoint(parameters)


class Listing(NamedTuple):
    title: str
    cells: pd.DataFrame  # text, with a last column of cautions
    notes: list[str]  # about the whole table

    @classmethod
    def of(cls, title: str, table: pd.DataFrame, said: Iterable[str] = ()) -> "Listing":
        """Notes that were `said` under an earlier table are not repeated."""
        flat, said = flatten(table), set(said)
        for name in ("mean", "lower", "upper"):
            flat[name] = [f"{value:.4g}" if value == value else "unknown" for value in flat[name]]
        notes = [note for note in table.attrs["notes"] if not _names(note, flat["parameter"])]
        return cls(title, flat.astype(str), [note for note in notes if note not in said])

    def text(self) -> str:
        lines = [self.title]
        if len(self.cells):
            head, *rows = self.cells.drop(columns="caution").to_string(index=False).split("\n")
            lines.append(head)
            for row, caution in zip(rows, self.cells["caution"], strict=True):
                lines.append(row + f"  <- {caution}" * bool(caution))
        return "\n".join([*lines, *self.notes, ""])

    def html(self) -> str:
        cells = self.cells if self.cells["caution"].any() else self.cells.drop(columns="caution")
        table = cells.to_html(index=False, border=0, justify="left") if len(cells) else ""
        notes = "".join(f'<p class="note">{escape(note)}</p>' for note in self.notes)
        return f"<h3>{escape(self.title)}</h3>{table}{notes}"
