"""imscroll's AOI lists, driftlists and intervals, as MAT files or as bare columns of numbers."""

import re
from itertools import filterfalse
from pathlib import Path

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.matlab import is_mat, read_matrix
from spotfuse.files.tables import read_lines

AXES = ("glimpse", "tiff")
MAX_NUMBER = 2**31 - 1
UNKNOWN = -1
_STATES = {-3: 1, 1: 1, 3: 1, -2: 0, 0: 0, 2: 0}  # the first, an interior and the last interval


def read_aoiinfo(path: Path) -> np.ndarray | None:
    """Columns: frame where picked, frames averaged, x, y, box size, AOI number."""
    table = _read(path, ("aoiinfo2", "aoifits.aoiinfo2"), (6,), "an imscroll AOI list")
    if table is not None and not is_mat(path):  # then nothing but the numbers says whose it is
        counts = table[:, [0, 1, 4, 5]]
        # A list is picked with one or a few settings of the frames averaged and the box.
        few = len(np.unique(table[:, [1, 4]], axis=0)) <= max(1, len(table) // 2)
        if (counts % 1).any() or (counts < [0, 1, 1, 0]).any() or not few or table[0, 4] > 100:
            raise InputError(
                f"the six unnamed columns in {path} are not imscroll's (frame, frames averaged, "
                "x, y, box size, AOI number): add a header row that names x and y"
            )
    return table


def read_driftlist(path: Path) -> np.ndarray | None:
    """Columns: frame, step in x, step in y, and perhaps a time stamp."""
    return _read(path, ("driftlist",), (3, 4), "an imscroll driftlist")


def to_column_row(pairs: np.ndarray, axes: str | None, path: Path) -> np.ndarray:
    """imscroll shows Glimpse movies transposed, so there its x is the row."""
    if axes not in AXES:
        raise InputError(
            f"the axes in {path} depend on the movie that imscroll showed: "
            "set imscroll_axes to 'glimpse' or 'tiff'"
        )
    return pairs[:, ::-1] if axes == "glimpse" else pairs


def whole_numbers(values: np.ndarray, what: str, source: object) -> np.ndarray:
    bad = ~((values == np.floor(values)) & (values >= 0) & (values <= MAX_NUMBER))
    if bad.any():
        raise InputError(
            f"{source} has the {what} {values[bad][0]:g}, "
            f"which is not a whole number from 0 to {MAX_NUMBER}"
        )
    return values.astype(np.int64)


def _read(
    path: Path, names: tuple[str, ...], widths: tuple[int, ...], what: str
) -> np.ndarray | None:
    """None if the file is not in one of imscroll's forms, and so should have named columns."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    table = read_matrix(path, *names) if is_mat(path) else _read_text(path)
    if table is None:
        return None
    if not table.size:
        raise InputError(f"{path} is empty")
    if table.shape[1] not in widths:
        expected = " or ".join(map(str, widths))
        raise InputError(f"{path} has {table.shape[1]} unnamed columns, but {what} has {expected}")
    unknown = ~np.isfinite(table[:, : widths[0]]).all(1)
    if unknown.any():
        raise InputError(f"row {np.argmax(unknown) + 1} of {path} holds NaN or infinity")
    return table


def _read_text(path: Path) -> np.ndarray | None:
    """A bare table starts with numbers. A heading would leave its conventions in doubt."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return None
    lines = [line.replace('"', "") for line in read_lines(path)]
    rows = {number: _cells(line) for number, line in enumerate(lines, 1) if line.strip(" \t,;")}
    first = next(iter(rows.values()), [])
    if first and sum(map(_is_number, first)) <= max(1, len(first) / 2):
        return None
    for number, cells in rows.items():
        if len(cells) != len(first):
            raise InputError(f"{path}: line {number} has {len(cells)} numbers, not {len(first)}")
        for cell in filterfalse(_is_number, cells):
            raise InputError(f"{path}: line {number} holds {cell[:40]!r}, which is not a number")
    return np.array(list(rows.values()), float)


def _cells(line: str) -> list[str]:
    """Parted by spaces, as MATLAB's save writes them, or by commas, as its dlmwrite does."""
    cells = re.split(r",?[\s;]+", line.strip().rstrip(",;"))
    return cells if len(cells) > 1 else cells[0].split(",")


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def read_labels(path: Path, numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(aoi, frame): 1 bound, 0 unbound, -1 where the file is silent."""
    table = read_matrix(path, "Intervals.CumulativeIntervalArray")
    if table.shape[1] < 7:
        raise InputError(f"the intervals in {path} have {table.shape[1]} columns, not 7")
    spans = whole_numbers(table[:, 1:3], "frame", path)
    aois = whole_numbers(table[:, 6], "AOI number", path)
    rows = {number: row for row, number in enumerate(numbers.tolist())}
    if not rows.keys() & aois.tolist():
        raise InputError(f"{path} labels none of the AOIs in its list")
    labels = np.full((len(numbers), len(positions)), UNKNOWN, np.int8)
    for code, (first, last), aoi in zip(table[:, 0], spans.tolist(), aois.tolist(), strict=True):
        if code not in _STATES:
            raise InputError(f"{path} has the interval code {code:g}, which imscroll does not use")
        if aoi in rows:
            span = slice(*np.searchsorted(positions, [first - 1, last]))
            labels[rows[aoi], span] = _STATES[code]
    return labels
