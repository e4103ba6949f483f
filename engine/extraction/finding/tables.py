"""What was found, as tables that a user can edit and pass back, and as lines to read."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spotfuse.extraction.finding.placement import Placement
from spotfuse.extraction.finding.sources import PAIR_COLUMNS
from spotfuse.extraction.request import TABLES, Request
from spotfuse.files import write_csv
from spotfuse.files.atomic import refuse_existing

if TYPE_CHECKING:
    from pandas import DataFrame


def _columns(found: Placement) -> dict[str, dict[str, Any]]:
    tables, listed = {}, found.listed
    for c, channel in enumerate(found.channels):
        number = f"_{c + 1}" * (len(found.channels) > 1)
        if found.placed:
            tables[f"aois{number}"] = {
                "aoi": listed.distinct_numbers()[0],
                **dict(zip("xy", found.origins[:, c].T, strict=True)),
                "on_target": listed.on_target.astype(int),
                "lost_at_frame": np.nan_to_num(listed.lost).astype(int),
                "mapped": 1,
            }
        if found.targets and (aside := ~found.targets.usable).any():
            x, y = (channel.mapping(found.targets.xy[aside]) - channel.shifts[0]).T
            tables[f"set_aside{number}"] = {"x": x, "y": y, "why": found.targets.set_aside[aside]}
        if channel.measured is not None:
            dx, dy = channel.measured.T
            tables[f"drift{number}"] = {"frame": channel.positions + 1, "dx": dx, "dy": dy}
        if len(pairs := channel.mapping.pairs):
            tables[f"mapping{number}"] = dict(
                zip(PAIR_COLUMNS, pairs.reshape(-1, 4).T, strict=True)
            )
    return tables


def tables_beside(
    found: Placement, data: Path, request: Request, overwrite: bool
) -> dict[Path, "DataFrame"]:
    """By their paths, such as data_aois.csv. One that would replace an input is left out."""
    from pandas import DataFrame

    tables, kept = {}, {path.resolve() for path in request.paths(*TABLES)}
    for name, columns in _columns(found).items():
        if (path := data.with_name(f"{data.stem}_{name}.csv")).resolve() not in kept:
            refuse_existing(path, overwrite)
            tables[path] = DataFrame(columns).round(4)
    return tables


def write_tables(tables: dict[Path, "DataFrame"], overwrite: bool) -> None:
    for path, table in tables.items():
        write_csv(table, path, overwrite)


def describe(found: Placement, names: tuple[str, ...]) -> list[str]:
    lines = [f"targets: {found.targets.tally()}"] if found.targets else []
    for name, channel in zip(names, found.channels, strict=True):
        whose = f" of {name}" * (len(names) > 1)
        if channel.mapping.source:
            lines.append(f"mapping{whose}: {channel.mapping}")
        if channel.measured is not None:
            reach = np.hypot(*channel.measured.T).max()
            amount = f"up to {reach:.2f} pixels" if reach else "none that stands out of the noise"
            lines.append(f"drift{whose}, from {channel.drift_source}: {amount}")
    if lost := np.isfinite(found.listed.lost).sum():
        lines.append(f"target loss: {lost} of {found.listed.on_target.sum()} bleached or left")
    return lines
