"""Many data sets, each into a folder of its own, and one table of them all."""

import csv
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from spotfuse.api.fit import Fit
from spotfuse.cli.failures import one_line
from spotfuse.cli.jobs import wording
from spotfuse.cli.jobs.job import Job
from spotfuse.cli.jobs.naming import TABLE, folder_names
from spotfuse.errors import InputError
from spotfuse.files import write_csv
from spotfuse.files.atomic import refuse_existing, remove_partial
from spotfuse.files.fit_file import GLOBALS
from spotfuse.files.locking import locked
from spotfuse.results.summary import format_number

FIRST_COLUMNS = ["folder", "status", "converged", "images", "passes", "seconds"]
LAST_COLUMNS = ["data", "error"]


def fit_many(job: Job, sources: list[Path], out: Path) -> bool:
    """Returns whether every data set now has its fit."""
    with ExitStack() as stack:
        names: dict[Path, str] = {}
        with job.ranks.together():
            if job.leads:
                stack.enter_context(locked(out))
                remove_partial(out, [TABLE])
                refuse_existing(out / TABLE, job.overwrite or _is_our_table(out / TABLE))
                names = folder_names(sources, out)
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
        done = f"{wording.effort(result)} {wording.left_out(result)}"
        job.say(label + (done if fitted else "already fitted, so skipped."))
        if not result.converged:
            job.say(label + wording.unconverged(result), problem=True)
        row |= _figures(result)
    return row | {"status": "fitted" if fitted else "skipped"}


def _figures(result: Fit) -> dict[str, Any]:
    figures = {name: result.posterior.attrs[name] for name in ("images", "passes", "seconds")}
    figures |= {"converged": "yes" if result.converged else "no", "elbo": result.elbo}
    for name, mean, lower, upper in result.summary().itertuples():
        figures[name] = mean
        if pd.notna(lower):
            figures |= {f"{name}_lower": lower, f"{name}_upper": upper}
    return figures


def _conclude(job: Job, rows: list[dict[str, Any]], out: Path) -> None:
    table = pd.DataFrame(rows)
    figures = [name for name in table if name not in FIRST_COLUMNS + LAST_COLUMNS]
    table = table.reindex(columns=FIRST_COLUMNS + figures + LAST_COLUMNS)
    table = table.astype({"images": "Int64", "passes": "Int64"})
    means = [n for n in figures if n.partition("[")[0] in GLOBALS and f"{n}_lower" in table]
    shown = table[FIRST_COLUMNS[:3]].fillna("")
    shown = shown.join(table[FIRST_COLUMNS[3:] + means].astype(float).map(format_number))
    job.say(f"\n{shown.to_string(index=False)}\n")
    write_csv(table, out / TABLE, overwrite=True)
    counts = table["status"].value_counts()
    tally = ", ".join(f"{counts.get(each, 0)} {each}" for each in ("fitted", "skipped", "failed"))
    job.say(f"{tally}. The table is in {out / TABLE}", problem="failed" in counts)
