"""Which files make up a movie, and in what order, going by their names."""

import glob
import re
from pathlib import Path

import numpy as np

from spotfuse.errors import InputError

# What comes before a later part's number, and the first such number.
_MARKS = {"_X": 2, "-file": 2, "_": 1}


def tiffs_in(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in (".tif", ".tiff") and not file.name.startswith(".")
    )


def matching(pattern: Path) -> list[Path]:
    """Brackets, as in `[ATP] 1mM`, are taken as written before they are taken as a wildcard."""
    folder = next(parent for parent in pattern.parents if parent.is_dir())
    rest = str(pattern.relative_to(folder))
    found = glob.glob(rest.replace("[", "[[]"), root_dir=folder) or glob.glob(rest, root_dir=folder)
    return [folder / name for name in found]


def split_parts(path: Path, numbered: bool = False) -> list[Path]:
    """All the files of a movie that was split as NAME, NAME_X2, ... or NAME, NAME_1, ...

    People number separate movies in the second way too, so it needs Micro-Manager's name or
    `numbered`.
    """
    stem, suffix = re.split(r"(?=(?:\.ome)?\.[^.]*$)|$", path.name, maxsplit=1)
    for mark, start in _MARKS.items():
        if mark == "_" and not (numbered or "MMStack" in stem):
            continue
        base = re.sub(rf"{mark}\d+$", "", stem)
        base = base if (path.parent / (base + suffix)).exists() else stem
        pattern = re.compile(rf"{re.escape(base)}{mark}(\d+){re.escape(suffix)}")
        found = (pattern.fullmatch(other.name) for other in path.parent.iterdir())
        later = sorted((int(match[1]), match[0]) for match in found if match)
        for expected, (number, _) in enumerate(later, start):
            if number > expected:
                missing = path.with_name(f"{base}{mark}{expected}{suffix}")
                raise InputError(f"{missing}, a part of the movie, is missing")
        if later:
            return [path.with_name(name) for name in (base + suffix, *(n for _, n in later))]
    return [path]


def in_order(files: list[Path], source: Path) -> list[Path]:
    """Sort by the one number in which the names differ, so that 10 follows 9."""
    if len(files) == 1:
        return files
    if len({re.sub(r"\d+", "0", str(file)) for file in files}) > 1:
        parts = split_parts(min(files, key=lambda file: len(file.name)), numbered=True)
        if set(parts) == set(files):
            return parts
        counters = []
    else:
        numbers = [[int(digits) for digits in re.findall(r"\d+", str(file))] for file in files]
        counters = [run for run in zip(*numbers, strict=True) if len(set(run)) > 1]
    if len(counters) != 1:
        raise InputError(
            f"the file names in {source} differ by more than a frame number: "
            "give each channel a pattern such as 'folder/img_channel000_*.tif'"
        )
    ordered = sorted(zip(counters[0], files, strict=True))
    steps = np.diff([number for number, _ in ordered])
    if (steps != steps.min()).any():
        before = ordered[np.argmax(steps != steps.min())][1]
        raise InputError(f"the numbering in {source} has a gap after {before.name}")
    return [file for _, file in ordered]
