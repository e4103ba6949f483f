"""What people decide about a fit's AOIs: which are rejected, and when their targets were lost."""

from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import xarray as xr

from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike, atomic_write
from spotfuse.files.fit_file import open_posterior
from spotfuse.files.folders import FIT, locked
from spotfuse.files.tables import Table, open_table, read_lines

REJECTED = "rejected.csv"
_ALIASES = dict.fromkeys(("aois", "aoi_number"), "aoi") | dict.fromkeys(
    ("frame", "lost_frame", "lost_at", "loss_frame"), "lost"
)
_STAYED = ("", "nan", "na", "n/a", "#n/a", "inf", "-")


def folder_of(posterior: xr.Dataset) -> Path | None:
    """Where the fit was last loaded from or saved to."""
    source = posterior.encoding.get("source")
    return Path(source).parent if source else None


def _open(path: PathLike, *columns: str) -> Table:
    return open_table(path, columns, lambda names: [_ALIASES.get(n, n) for n in names], True)


def _aois(table: Table) -> list[int]:
    numbers = table.numbers(["aoi"])["aoi"] if table.rows else np.empty(0)
    for number in numbers[numbers % 1 != 0]:
        raise InputError(f"{table.path}: {number:g} is not an AOI number")
    return [int(number) for number in numbers]


def read_rejected(folder: Path) -> list[int]:
    path = folder / REJECTED
    return _aois(_open(path, "aoi")) if path.exists() and any(read_lines(path)) else []


def set_rejected(folder: Path, aoi: int, rejected: bool) -> None:
    """Add or remove one line, so that the user's own columns and comments stay."""
    path = folder / REJECTED
    with locked(folder):
        lines, place = ["aoi"], ""
        if path.exists() and any(read_lines(path)):
            lines, table = read_lines(path), _open(path, "aoi")
            own = [line for line, n in zip(table.rows, _aois(table), strict=True) if n == aoi]
            lines = [text for line, text in enumerate(lines, 1) if line not in own]
            place = table.separator * table.names.index("aoi")
        text = "\n".join(lines).rstrip("\n") + f"\n{place}{aoi}" * rejected + "\n"
        with atomic_write(path, overwrite=True) as temporary:
            temporary.write_text(text, "utf-8")


def set_aside_rejected(folder: Path, new: xr.Dataset) -> None:
    """Before the fit `new` replaces one of other AOIs, whose numbers mean other molecules."""
    if not (path := folder / REJECTED).exists() or not (folder / FIT).exists():
        return
    with suppress(InputError), open_posterior(folder) as old:
        if any(old.attrs.get(n, "") == new.attrs.get(n) for n in ("fingerprint", "aoi_places")):
            return
    names = (path.with_suffix(f".earlier-{number}.csv") for number in count(1))
    path.rename(next(name for name in names if not name.exists()))


def read_losses(path: PathLike) -> dict[int, float]:
    """Each listed AOI's first frame without its target, or NaN if its cell is empty."""
    table = _open(path, "aoi", "lost")
    aois = _aois(table)
    if len(set(aois)) < len(aois):
        raise InputError(f"{path}: AOI {max(aois, key=aois.count)} is listed more than once")
    rows = {line: table.rows[line] for line, cell in table.cells("lost") if cell not in _STAYED}
    gone = replace(table, rows=rows)
    frames = gone.numbers(["lost"])["lost"] if rows else np.empty(0)
    return dict.fromkeys(aois, np.nan) | dict(zip(_aois(gone), frames, strict=True))
