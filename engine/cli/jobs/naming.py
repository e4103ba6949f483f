"""A folder's name for each data set of a batch."""

import hashlib
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import h5py

from spotfuse.api.fit import RESULT_FILES
from spotfuse.cli.jobs.job import CHECKPOINT
from spotfuse.errors import InputError
from spotfuse.files.loading import find_data

TABLE = "fits.csv"
MOST_PARTS = 4
LONGEST_NAME = 60  # characters, of up to 4 bytes each


def folder_names(sources: list[Path], out: Path) -> dict[Path, str]:
    """The shortest ends of the paths that tell them apart, whatever their order.

    A data set that has been fitted into `out` keeps its folder. One given twice is named once.
    """
    files = {_file(source).resolve(): source for source in reversed(sources)}
    choices = {file: _choices(_file(source)) for file, source in reversed(files.items())}
    uses = Counter(name for each in choices.values() for name in {n.casefold() for n in each})
    uses.update((TABLE, CHECKPOINT, *RESULT_FILES))
    names = {}
    for file, each in choices.items():
        free = next(name for name in each if uses[name.casefold()] == 1)
        names[files[file]] = next((n for n in each if _fitted_path(out / n) == str(file)), free)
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


def _fitted_path(folder: Path) -> str | None:
    if (folder / "fit.nc").is_file():
        with suppress(OSError, KeyError), h5py.File(folder / "fit.nc", "r") as file:
            return os.fsdecode(file.attrs["data_path"])
    return None
