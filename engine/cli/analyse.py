"""`spotfuse analyse`: extract, fit and kinetics in turn, each only if its inputs have changed."""

import hashlib
import inspect
import io
import json
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from spotfuse.cli.analysis import kinetics
from spotfuse.cli.extract import extract, request_of, write_extraction
from spotfuse.cli.fit import fit
from spotfuse.version import __version__

RECORD = ".analyse.json"  # for each step, a digest of its inputs and of each file that it wrote
_READ_WHOLE = 1 << 24  # bytes; a larger file is known by its size and the time of its last change
_TABLE = re.compile(r"data_(aois|set_aside|drift|mapping)(_\d+)?\.csv")
_OURS = (".nc", ".png", ".csv", ".html", ".json", ".lock")  # never part of a movie's folder


def _options(command: Callable[..., None], *but: str) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(command).parameters
    return {name: parameters[name] for name in parameters if name not in (*but, "out", "overwrite")}


EXTRACT = _options(extract, "picture", "no_picture")
FIT = _options(fit, "data", "quiet", *EXTRACT)
KINETICS = _options(kinetics, "fit", "channel", *EXTRACT, *FIT)


def _stamp(path: Path, whole: bool = False) -> str:
    if not path.is_file():
        return ""
    if (status := path.stat()).st_size > _READ_WHOLE and not whole:
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(source: Path) -> list[str]:
    """Of a file with its further parts, of a folder's files, or of those that match a pattern."""
    from spotfuse.extraction.parts import matching, split_parts

    if source.is_file():
        return [_stamp(path) for path in split_parts(source)]
    paths = source.iterdir() if source.is_dir() else matching(source)
    files = sorted(path for path in paths if path.is_file() and path.suffix not in _OURS)
    return [f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files]


class _Steps:
    def __init__(self, folder: Path, again: bool, quiet: bool) -> None:
        self.folder, self.again, self.quiet = folder, again, quiet
        try:
            entries = json.loads((folder / RECORD).read_bytes()).items()
            self.done = {step: (key, dict(files)) for step, (key, files) in entries}
        except (OSError, ValueError, TypeError, AttributeError):  # so nothing is known to be ours
            self.done = {}

    def written(self, step: str) -> dict[Path, str]:
        return {self.folder / name: s for name, s in self.done.get(step, ("", {}))[1].items()}

    def run(self, step: str, inputs: Any, work: Callable[[], Iterable[Path]]) -> None:
        """`work` returns the files that it wrote. An edited table is no reason to redo it."""
        from spotfuse.files import atomic_write

        key = hashlib.sha256(repr((__version__, inputs)).encode()).hexdigest()
        intact = (
            p.exists() and (p.suffix != ".nc" or _stamp(p) == s)
            for p, s in self.written(step).items()
        )
        fresh = not self.again and self.done.get(step, ("",))[0] == key and all(intact)
        if not self.quiet:
            echo(f"== {step}{': unchanged, so it was skipped' * fresh}")
        if not fresh:
            self.done[step] = key, {str(p.relative_to(self.folder)): _stamp(p) for p in work()}
            with atomic_write(self.folder / RECORD, overwrite=True) as path:
                path.write_text(json.dumps(self.done, indent=1))


def _keep_edited(tables: list[Path]) -> None:
    for path in tables:
        names = (path.with_suffix(f".edited-{number}.csv") for number in count(1))
        path.rename(copy := next(name for name in names if not name.exists()))
        echo(f"note: {path} was edited but not passed back, and is kept as {copy.name}", err=True)


def analyse(
    *,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="For all of the results.")],
    overwrite: Annotated[
        bool, Option("--overwrite", help="Redo every step, and replace other results.")
    ] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only problems.")] = False,
    **options: Any,
) -> None:
    """From a movie to rates: find the targets, extract, fit, and run the kinetics.

    Takes the options of extract, fit and kinetics. Given again, it redoes only the steps whose
    inputs have changed.
    """
    from spotfuse.extraction.request import MOVIES, TABLES
    from spotfuse.files.folders import locked, refuse_earlier

    request, _ = request_of({name: options[name] for name in EXTRACT})
    fitting, rates = ({name: options[name] for name in names} for names in (FIT, KINETICS))
    data, picture, result = out / "data.nc", out / "data.png", out / "fit.nc"

    def extracting() -> list[Path]:
        given = {path.resolve() for path in request.paths(*TABLES)}
        old = {
            p
            for p in out.iterdir()
            if ours and _TABLE.fullmatch(p.name) and p.resolve() not in given
        }
        _keep_edited([path for path in old if _stamp(path) != steps.written("extract").get(path)])
        tables = write_extraction(request, data, picture, ours, quiet)
        for path in old - {*tables}:
            path.unlink(missing_ok=True)
        return [data, picture, *tables]

    def fitting_data() -> list[Path]:
        fit([data], out, overwrite=True, quiet=quiet, **fitting)
        return [result, out / "report.html", out / "summary.csv"]

    def timing() -> list[Path]:
        with redirect_stdout(io.StringIO()) if quiet else nullcontext():
            kinetics(out, seed=fitting["seed"], overwrite=True, **rates)
        return list((out / "kinetics").glob("[!.]*"))

    with locked(out):
        steps = _Steps(out, overwrite, quiet)
        if not (ours := overwrite or bool(steps.done)):
            refuse_earlier(out, "fit", [result.name, "report.html", "summary.csv"], False)
        sources = [_stamps(path) for path in request.paths(*MOVIES, *TABLES)]
        steps.run("extract", (request, sources), extracting)
        start = fitting["start"] and [_stamp(fitting["start"] / name) for name in ("", result.name)]
        settings = {name: fitting[name] for name in fitting if name not in ("cuda", "memory")}
        steps.run("fit", (_stamp(data, whole=True), settings, start), fitting_data)
        files = [result, out / "rejected.csv", *(v for v in rates.values() if isinstance(v, Path))]
        steps.run("kinetics", ([*map(_stamp, files)], rates), timing)
    if not quiet:
        echo(f"Open {out / 'report.html'}, and check the AOIs in {picture}")


_OWN = [each for each in inspect.signature(analyse).parameters.values() if each.name != "options"]
_SHARED = [p.replace(kind=p.KEYWORD_ONLY) for p in (EXTRACT | FIT | KINETICS).values()]
analyse.__signature__ = inspect.Signature([*_OWN, *_SHARED])  # type: ignore[attr-defined]
