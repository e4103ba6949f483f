"""Named columns of numbers, from a file or from a table in memory."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction import units
from spotfuse.files.tables import NoHeaderError, Table, column_name, is_number, open_table

# The headings that stand for each column. The first that a table has is the one that is read.
_HEADINGS = {
    "x": ("x", "position_x", "track_x_location", "xm"),
    "y": ("y", "position_y", "track_y_location", "ym"),
    "dx": ("dx",),
    "dy": ("dy",),
    "aoi": ("aoi", "aoi_number", "aoinumber", "aoi_no", "aoi_#", "aoi_id", "aoiid"),
    "on_target": ("on_target", "ontarget", "is_ontarget", "is_on_target"),
    "control": ("control", "controls", "is_control", "ctrl", "off_target", "offtarget"),
    "frame": ("frame", "frame_number", "framenumber", "frame_no", "frame_#", "slice"),
    "track": ("track_id", "track", "trajectory", "particle"),
}
_LENGTHS = ("x", "y", "dx", "dy")
_KINDS = ("type", "kind", "role", "class", "category", "group")  # columns that may say "control"
_CONTROL = re.compile(r"controls?|ctrl|off[ _-]?target")


class Columns(NamedTuple):
    values: dict[str, np.ndarray]
    headings: list[str]  # as written
    unit: str | None  # of the lengths, if the table states it
    header: str = ""  # the line as written


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def describe(source: Any, what: str) -> str:
    return str(source) if is_path(source) else f"the {what} table"


def _without_unit(name: str) -> tuple[str, str | None]:
    """x_(microns) -> x, um"""
    match = re.fullmatch(r"(.+?)(?:_?[(\[/]|_)([^_]+)", name)
    unit = units.symbol(match[2]) if match else None
    return (match[1], unit) if match and (unit == "px" or units.microns(unit)) else (name, None)


def _renamed(names: list[str]) -> list[str]:
    split = [_without_unit(name.rstrip("?")) for name in names]
    renamed = list(names)
    for column, headings in _HEADINGS.items():
        # Of x in pixels and x in microns, the pixels are read.
        ranks = {
            place: (headings.index(name), unit not in (None, "px"))
            for place, (name, unit) in enumerate(split)
            if name in headings
        }
        for place, rank in ranks.items():
            renamed[place] = column if rank == min(ranks.values()) else f"other_{names[place]}"
    return renamed


def _unit(headings: list[str], below: Sequence[str], name: str) -> str | None:
    """What the lengths' headings say, or the row below them."""
    names = [column_name(heading) for heading in headings]
    places = [place for place, column in enumerate(_renamed(names)) if column in _LENGTHS]
    found = {units.symbol(below[n]) if below else _without_unit(names[n])[1] for n in places}
    if len(found := found - {None}) > 1:
        raise InputError(f"the columns of {name} are in different units")
    return found.pop() if found else None


def read_columns(
    source: Any, what: str, required: Sequence[str], optional: Sequence[str] = ()
) -> Columns:
    """From a text file, a DataFrame, a dict, or an array whose columns are the required ones."""
    if is_path(source):
        try:
            return _read_text(open_table(source, required, _renamed), required, optional)
        except NoHeaderError as error:
            hint = "imscroll's text form is a .dat or .txt file of numbers alone, with no title"
            raise InputError(f"{error} ({hint})") from None
    keys = list(source.keys()) if hasattr(source, "keys") else []
    headings = [str(key) for key in keys]
    named = dict(zip(_renamed([column_name(each) for each in headings]), keys, strict=True))
    try:
        if keys:
            names = [*required, *(name for name in optional if name in named)]
            table = np.stack([np.asarray(source[named[name]], float) for name in names], -1)
        else:
            names, table = list(required), np.asarray(source, float)
    except (KeyError, TypeError, ValueError):
        names, table = [], np.empty(0)
    if table.shape[1:] != (len(names),) or not len(table):
        raise InputError(f"the {what} table needs rows of numbers for {', '.join(required)}")
    if not np.isfinite(table).all():
        raise InputError(f"the {what} table holds NaN or infinity")
    values = dict(zip(names, table.T, strict=True))
    if "control" in optional:
        values = _controls([source[named[kind]] for kind in _KINDS if kind in named]) | values
    return Columns(values, headings, _unit(headings, (), describe(source, what)))


def _read_text(table: Table, required: Sequence[str], optional: Sequence[str]) -> Columns:
    # TrackMate repeats its headings in two more rows, and puts the units in a third.
    rows, below = list(table.rows.items()), []
    for count, (_, text) in enumerate(table.cells(required[-1])[:3], 1):
        if is_number(text):
            break
        if re.fullmatch(r"[(\[].+[)\]]", text) or units.microns(text) or units.symbol(text) == "px":
            below, table = rows[count - 1][1], replace(table, rows=dict(rows[count:]))
            break
    for name in {"track", "frame", "area", "mapped"}.intersection(
        table.names
    ):  # of use only if whole
        if not all(is_number(text) for _, text in table.cells(name)):
            optional = [other for other in optional if other != name]
    values = table.numbers((*required, *optional))
    if "control" in optional:
        kinds = [[text for _, text in table.cells(kind)] for kind in _KINDS if kind in table.names]
        values = _controls(kinds) | values
    unit = _unit(table.headings, below, str(table.path))
    return Columns(values, table.headings, unit, table.header)


def _controls(columns: list[Any]) -> dict[str, np.ndarray]:
    """From the first of these columns that calls a row a control."""
    for column in columns:
        if any(marks := [bool(_CONTROL.fullmatch(str(cell).lower())) for cell in column]):
            return {"control": np.array(marks, float)}
    return {}
