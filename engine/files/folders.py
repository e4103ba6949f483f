"""A folder holds the results of one fit. Commands replace them all at once, or not at all.

New files are written in STAGE. The renames that swap them for the old ones are listed there first,
so that they can be undone after an error, or by the next command after a kill. RECORD names the
files that we wrote, with their checksums, and no other file is ever deleted.
"""

import errno
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from spotfuse.errors import InputError
from spotfuse.files.atomic import (
    PathLike,
    atomic_write,
    refuse_existing,
    remove_partial,
    sync_folder,
)

LOCK, RECORD, STAGE = ".spotfuse.lock", ".spotfuse.json", ".spotfuse.part"
FIT, MATLAB = "fit.nc", "cosmos_params.mat"
_PLOTTED = ("states", "dwell_times", "first_binding", "brightness")
# How results are known where no record lists them. The first name of each kind is ours alone.
NAMES = {
    "fit": (FIT, "summary.csv", "report.html", MATLAB),
    "tapqir": ("p_specific.csv", "cosmos_params.tpqr", "cosmos_summary.csv", MATLAB, "data.tpqr"),
    "kinetics": (
        *("rates.csv", "first_binding_curve.csv", "intervals.csv", "notes.csv"),
        *("joint_rates.csv", "joint_rates-[0-9]-[0-9].png"),
        *("kinetics.html", "controls.csv", "ranking.csv", "tmaven_traces.npy", "tmaven_limits.txt"),
        *(name + end for name in _PLOTTED for end in (".csv", ".png", "-[0-9].png")),
    ),
}
DERIVED = ("kinetics", "tapqir")  # kinds with a folder of that name inside the fit's
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on some cluster file systems
_HELD: ContextVar[tuple[Path, ...]] = ContextVar("locked folders", default=())
_Record = dict[str, list[str]]  # name: [kind, checksum]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, hold it against other commands, and clear up after a killed one."""
    if Path(os.path.realpath(folder)) in _HELD.get():
        yield
        return
    new = not os.path.lexists(folder)
    # Never a soft lock: one that a killed job left would refuse the command that resumes it.
    lock = FileLock(folder / LOCK, blocking=False, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another spotfuse command is writing to {folder}") from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        if error.errno not in _NO_LOCKS:
            raise InputError(f"cannot write to {folder}: {cause}") from None
    token = _HELD.set((*_HELD.get(), Path(os.path.realpath(folder))))
    try:
        _unstage(folder)
        for name in itertools.chain(*NAMES.values()):
            remove_partial(folder, name)
        yield
    finally:
        _HELD.reset(token)
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
        if new:
            _remove_if_empty(folder)


@contextmanager
def replacing(
    folder: PathLike,
    kind: str,
    names: Sequence[str],
    overwrite: bool,
    data: PathLike | None = None,
) -> Iterator[Path]:
    """Yield an empty folder, whose files then take the place of `folder`'s results of this kind.

    A "fit" takes the place of every kind. `names` are patterns of the files to come, so that a
    refusal precedes the work. The file `data` is an input, which stays and is not recorded.
    """
    folder = Path(folder)
    new = folder / STAGE / "new"
    with locked(folder), ExitStack() as stack:
        refuse_earlier(folder, kind, names, overwrite, data)
        try:
            new.mkdir(parents=True)
            yield new
            for inner in _derived(folder, kind):
                stack.callback(_remove_if_empty, inner)
                stack.enter_context(locked(inner))
            _rename(folder, _moves(folder, kind, names, overwrite, data))
        except OSError as error:
            if error.filename and Path(error.filename).parent == new:
                error.filename = str(folder / Path(error.filename).name)
            raise
        finally:
            _unstage(folder)


def refuse_earlier(
    folder: Path, kind: str, names: Sequence[str], overwrite: bool, data: PathLike | None = None
) -> None:
    """What `replacing` would refuse. Call it before long work."""
    with locked(folder):
        for path in (*_found(folder, names), *_outdated(folder, kind, names, data)):
            refuse_existing(path, overwrite)


def _found(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _derived(folder: Path, kind: str) -> list[Path]:
    """One with a fit of its own belongs to a batch."""
    inner = [folder / name for name in DERIVED if kind == "fit"]
    return [each for each in inner if each.is_dir() and not (each / FIT).exists()]


def _record(folder: Path) -> _Record:
    try:
        entries = json.loads((folder / RECORD).read_bytes()).items()
        present = os.listdir(folder)
        return {name: [kind, checksum] for name, (kind, checksum) in entries if name in present}
    except (OSError, ValueError, TypeError, AttributeError):  # so nothing is known to be ours
        return {}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _outdated(
    folder: Path, kind: str, names: Sequence[str], data: PathLike | None
) -> dict[Path, str]:
    """The earlier results, each with the checksum that it was written with, if that is known."""
    places = [(folder, kind, names)]
    for inner in _derived(folder, kind):
        places.append((inner, inner.name, NAMES[inner.name][:1] * (folder / FIT).exists()))
    files: dict[Path, str] = {}
    for place, own, signs in places:
        record = _record(place)
        if any(path.name not in record for path in _found(place, signs)):
            files |= dict.fromkeys(_found(place, NAMES.get(own, ())), "")
        files |= {place / n: value for n, (k, value) in record.items() if kind in (k, "fit")}
    return {path: value for path, value in files.items() if path.is_file() and not _is(path, data)}


def _is(path: Path, other: PathLike | None) -> bool:
    return other is not None and os.path.realpath(path) == os.path.realpath(other)


def _moves(
    folder: Path, kind: str, names: Sequence[str], overwrite: bool, data: PathLike | None
) -> list[tuple[Path, Path]]:
    """Every old file goes before any new one comes, and fit.nc is first out and last in."""
    new, old = folder / STAGE / "new", folder / STAGE / "old"
    written = {path.name: [kind, _checksum(path)] for path in sorted(new.iterdir())}
    refuse_earlier(folder, kind, [*names, *written], overwrite, data)  # some may have appeared
    outdated = _outdated(folder, kind, names, data)
    record = {n: entry for n, entry in _record(folder).items() if folder / n not in outdated}
    record = {n: entry for n, entry in (record | written).items() if not _is(folder / n, data)}
    with atomic_write(new / RECORD) as path:
        path.write_text(json.dumps(record, indent=1))

    coming = sorted([RECORD, *written], key=lambda name: name == FIT)
    replaced = [folder / name for name in reversed(coming)]
    replaced += [inner / RECORD for inner in _derived(folder, kind)]
    going = {path: old for path in replaced if os.path.lexists(path)}
    asides = (folder / f"earlier-{number}" for number in itertools.count(1))
    aside = next(path for path in asides if not os.path.lexists(path))
    for path, checksum in outdated.items():
        if path not in going:
            going[path] = old if checksum == _checksum(path) else aside
    moves = [(path, place / path.relative_to(folder)) for path, place in going.items()]
    return moves + [(new / name, folder / name) for name in coming]


def _rename(folder: Path, moves: list[tuple[Path, Path]]) -> None:
    with atomic_write(journal := folder / STAGE / "moves.json") as path:
        path.write_text(json.dumps([[p.relative_to(folder).parts for p in move] for move in moves]))
    for source, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)
    sync_folder(folder)
    journal.unlink()  # from here on the new results stand


def _unstage(folder: Path) -> None:
    """Undo the renames of a swap that did not finish, and drop the stage."""
    if (journal := folder / STAGE / "moves.json").exists():
        for move in reversed(json.loads(journal.read_bytes())):
            source, target = (folder.joinpath(*parts) for parts in move)
            if any(Path(part).name != part or part == ".." for parts in move for part in parts):
                raise InputError(f"{journal} names a file outside its folder; delete it")
            if os.path.lexists(target) and not os.path.lexists(source):
                os.replace(target, source)
        journal.unlink()
    shutil.rmtree(folder / STAGE, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
