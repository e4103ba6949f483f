"""Many data sets, each into a folder of its own, and one table of them all."""

import csv
import hashlib
import os
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from spotfuse.api.fit import RESULT_FILES, Fit
from spotfuse.cli.failures import one_line
from spotfuse.cli.jobs.job import CHECKPOINT, Job, doubts, effort, left_out
from spotfuse.data.dataset import as_fitted
from spotfuse.errors import InputError
from spotfuse.files import load, write_csv
from spotfuse.files.atomic import refuse_existing
from spotfuse.files.folders import DERIVED, locked
from spotfuse.files.loading import find_data
from spotfuse.files.netcdf import open_netcdf
from spotfuse.model.variables import GLOBALS
from spotfuse.results.posterior import fit_settings
from spotfuse.results.summary import describe_model, format_number, undetected

FIRST_COLUMNS = ["folder", "status", "converged", "images", "passes", "seconds"]
LAST_COLUMNS = ["doubts", "data", "error"]
TABLE = "fits.csv"
MOST_PARTS = 4
LONGEST_NAME = 60  # characters, of up to 4 bytes each


def fit_many(job: Job, sources: list[Path], out: Path) -> bool:
    """Returns whether every data set now has its fit."""
    with ExitStack() as stack:
        names: dict[Path, str] = {}
        with job.ranks.together():
            if job.leads:
                stack.enter_context(locked(out))
                refuse_existing(out / TABLE, job.overwrite or _is_our_table(out / TABLE))
                names = folder_names(sources, out, may_read=job.ranks.size == 1)
        names = job.ranks.share(names)[0]
        rows = [
            _attempt(job, source, out / name, f"[{number}/{len(names)}] {name}: ")
            for number, (source, name) in enumerate(names.items(), 1)
        ]
        with job.ranks.together():
            if job.leads:
                _conclude(job, rows, out)
    return all(row["status"] != "failed" for row in rows)


def _is_our_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return next(csv.reader([file.readline(200)]), [])[: len(FIRST_COLUMNS)] == FIRST_COLUMNS


def _attempt(job: Job, source: Path, folder: Path, label: str) -> dict[str, Any]:
    row = {"folder": folder.name, "data": str(source)}
    try:
        result, fitted = job.run(source, folder, label)
    except Exception as error:
        job.check_interrupt()
        if job.ranks.size > 1 and not isinstance(error, InputError):
            raise  # the other ranks do not know of it
        cause = one_line(error) or f"{type(error).__name__}: {error}".splitlines()[0]
        job.say(f"{label}error: {cause}", problem=True)
        return row | {"status": "failed", "error": cause}
    if result is not None:
        done = f"{describe_model(result.posterior)}: {effort(result)} {left_out(result)}"
        job.say(label + (done if fitted else "already fitted, so skipped."))
        for line in undetected(result.posterior):
            job.say(label + line)
        for doubt in doubts(result):
            job.say(label + doubt, problem=True)
        row |= _figures(result)
    return row | {"status": "fitted" if fitted else "skipped"}


def _figures(result: Fit) -> dict[str, Any]:
    figures = {name: result.posterior.attrs[name] for name in ("images", "passes", "seconds")}
    figures |= {"converged": "yes" if result.converged else "no", "elbo": result.elbo}
    figures |= {"model": fit_settings(result.posterior)["model"]}
    figures |= {"spots": result.posterior.sizes["spot"]}
    figures["doubts"] = " ".join(doubt.title for doubt in result.doubts)
    figures["kinds"] = ", ".join(dict.fromkeys(doubt.kind for doubt in result.doubts))
    for name, mean, lower, upper in result.summary().itertuples():
        figures[name] = mean
        if pd.notna(lower):
            figures |= {f"{name}_lower": lower, f"{name}_upper": upper}
    return figures


def _conclude(job: Job, rows: list[dict[str, Any]], out: Path) -> None:
    table = pd.DataFrame(rows).drop(columns="kinds", errors="ignore")
    first = [*FIRST_COLUMNS, "model", "spots"]
    figures = [name for name in table if name not in first + LAST_COLUMNS]
    table = table.reindex(columns=first + figures + LAST_COLUMNS)
    table = table.astype({"images": "Int64", "passes": "Int64", "spots": "Int64"})
    means = [n for n in figures if n.partition("[")[0] in GLOBALS and f"{n}_lower" in table]
    shown = table[FIRST_COLUMNS[:3]].fillna("")
    shown = shown.join(table[FIRST_COLUMNS[3:] + means].astype(float).map(format_number))
    shown["doubts"] = [row.get("kinds", "") for row in rows]
    job.say(f"\n{shown.to_string(index=False)}\n")
    write_csv(table, out / TABLE, overwrite=True)
    counts = table["status"].value_counts()
    tally = ", ".join(f"{counts.get(each, 0)} {each}" for each in ("fitted", "skipped", "failed"))
    job.say(f"{tally}. The table is in {out / TABLE}", problem="failed" in counts)


def folder_names(sources: list[Path], out: Path, may_read: bool = True) -> dict[Path, str]:
    """The shortest ends of the paths that tell them apart, whatever their order.

    A data set that has been fitted into `out` keeps its folder, and no other takes it. One given
    twice is named once. With `may_read`, data that have moved since are known by their pixels.
    """
    files = {_file(source).resolve(): source for source in reversed(sources)}
    choices = {file: _choices(_file(source)) for file, source in reversed(files.items())}
    uses = Counter(name for each in choices.values() for name in {n.casefold() for n in each})
    uses.update((TABLE, CHECKPOINT, *RESULT_FILES, *DERIVED))
    names: dict[Path, str] = {}
    for file, each in choices.items():
        own = [n for n in each if n not in names.values() and _is_fit_of(file, out / n, may_read)]
        free = [n for n in each if uses[n.casefold()] == 1 and not _is_taken(out / n)]
        names[files[file]] = [*own, *free, each[-1]][0]
    return dict(sorted(names.items(), key=lambda item: sources.index(item[0])))


def _file(source: Path) -> Path:
    with suppress(InputError, OSError):  # it fails in its turn
        source = find_data(source)
    return Path(os.path.abspath(source))


def _choices(file: Path) -> list[str]:
    """runs/day1/data.tpqr gives day1, runs-day1, ... and last a name that no other path has."""
    parts = [*file.parent.parts[1:], *[file.stem] * (file.stem != "data")] or ["data"]
    names = ["-".join(parts[-count:]) for count in range(1, MOST_PARTS + 1)]
    names = [name[-LONGEST_NAME:].lstrip(".") or "data" for name in names]
    return [*names, f"{names[0]}-{hashlib.blake2b(os.fsencode(file), digest_size=4).hexdigest()}"]


def _is_taken(folder: Path) -> bool:
    return folder.is_file() or (folder / "fit.nc").exists()


def _is_fit_of(file: Path, folder: Path, may_read: bool) -> bool:
    with suppress(InputError, OSError), open_netcdf(folder / "fit.nc", "fit") as fit:
        recorded = Path(fit.attrs.get("data_path", ""))
        if recorded.is_file() or not may_read:
            return recorded.samefile(file)
        return bool(as_fitted(load(file), fit))
    return False
