"""Tables as people save them, and as spreadsheets can safely open them."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spotfuse.data import camera_offset
from spotfuse.data.dataset import as_offset
from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike, atomic_write
from spotfuse.kernels import Offset

if TYPE_CHECKING:
    import pandas

MAX_BYTES = 64 << 20
HEADER_SEARCH_LINES = 100
_SEPARATORS = ",;\t| "
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_COMMENT = re.compile(r"#(?!n/a$|[a-z/0]+[!?]$)")  # but not a spreadsheet's #DIV/0!
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 reads in two ways
_HEADINGS = {
    "value": ("values", "sample", "samples", "intensity", "offset", "offset_samples"),
    "weight": ("weights", "count", "counts", "frequency", "probability", "offset_weights"),
}
_ALIASES = {alias: name for name, others in _HEADINGS.items() for alias in others}


def read_table(
    path: PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    headless: bool = False,
) -> dict[str, np.ndarray]:
    """The named columns of a UTF-8 text table, as float64. Absent optional ones are left out.

    Names match in any case and order, with a space or hyphen for an underscore. `aliases` maps
    other headings to them. Cells may be separated by commas, semicolons, tabs, bars or spaces,
    and have decimal commas. True/false and yes/no read as 1 and 0. Lines above the header, empty
    rows and `#` comments are skipped. With `headless`, a table that lacks these names may instead
    hold just the required columns, in order.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: past the limit of {MAX_BYTES >> 20} MB for a table")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        header = _header(lines, required, aliases or {}, headless)
        return _columns(lines, (*required, *optional), *header)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from None
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None


def _split(lines: list[str], separator: str) -> Any:
    lines = [line.strip() for line in lines] if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _header(
    lines: list[str], required: Sequence[str], aliases: Mapping[str, str], headless: bool
) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its names."""
    for separator in _SEPARATORS:
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
            names = [_name(cell) for cell in next(_split([line.lstrip("# ")], separator), [])]
            names = [aliases.get(name, name) for name in names]
            if set(required) <= set(names):
                return number, separator, names
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES] if headless else []):
        for separator in _SEPARATORS:
            cells = [cell.strip().lower() for cell in next(_split([line], separator), [])]
            if len(cells) == len(required) and all(map(_NUMBER.fullmatch, cells)):
                return number, separator, list(required)
    raise InputError(f"no header row names the columns {', '.join(required)}")


def _name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def _columns(
    lines: list[str], wanted: Sequence[str], start: int, separator: str, names: list[str]
) -> dict[str, np.ndarray]:
    places = {name: names.index(name) for name in wanted if name in names}
    for name in places:
        if names.count(name) > 1:
            raise InputError(f"line {start} names the column {name} twice")
    cells: dict[str, list[tuple[int, str]]] = {name: [] for name in places}
    reader = _split(lines[start:], separator)
    for raw in reader:
        row, line = [cell.strip().lower() for cell in raw], start + reader.line_num
        if not any(row) or _COMMENT.match(row[0]):
            continue
        if any(row[len(names) :]):
            raise InputError(f"line {line} has {len(row)} cells, but the header has {len(names)}")
        for name, place in places.items():
            text = row[place] if place < len(row) else ""
            cells[name].append((line, text.replace("\N{MINUS SIGN}", "-")))
    if not cells[wanted[0]]:
        raise InputError("the table has no rows below its header")
    _check_decimal_marks([cell for column in cells.values() for cell in column], separator)
    return {name: np.array([_number(name, *cell) for cell in cells[name]]) for name in cells}


def _check_decimal_marks(cells: list[tuple[int, str]], separator: str) -> None:
    """Refuse 1,234 or 1.234 wherever the rest of the table leaves its meaning open."""
    marked = {m: [c for c in cells if m in c[1] and _NUMBER.fullmatch(c[1])] for m in ".,"}
    for mark, other in (".,", ",."):
        unclear = marked[mark] and all(_GROUPED.fullmatch(text) for _, text in marked[mark])
        # A point is decimal unless commas are; a comma is, if semicolons part the cells.
        if unclear and (marked[other] or (mark == "," and separator != ";")):
            line, text = marked[mark][0]
            raise InputError(
                f"line {line}: {text} may hold a decimal mark or a thousands separator; "
                "write numbers with a decimal point and no grouping"
            )


def _number(name: str, line: int, text: str) -> float:
    if text in _WORDS:
        return _WORDS[text]
    if _NUMBER.fullmatch(text) and abs(number := float(text.replace(",", "."))) < np.inf:
        return number
    problem = f"is {text[:40]!r}, not a number" if text else "is empty"
    raise InputError(f"line {line}: {name} {problem}")


def write_csv(
    frame: "pandas.DataFrame | Iterable[pandas.DataFrame]",
    path: PathLike,
    overwrite: bool = False,
    index: bool | None = None,
) -> None:
    """Write a table, or the parts of a long one, atomically.

    The index is written unless it only counts rows, or `index` says.
    """
    import pandas

    parts = [frame] if isinstance(frame, pandas.DataFrame) else frame
    with (
        atomic_write(path, overwrite) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        for number, part in enumerate(parts):
            if index is None:
                index = any(part.index.names) or part.index.dtype.kind != "i"
            _guarded(part, index).to_csv(file, index=index, header=not number, lineterminator="\n")


def _guarded(frame: "pandas.DataFrame", index: bool) -> "pandas.DataFrame":
    frame = frame.rename(columns=_as_text, index=_as_text if index else None)
    for place, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            frame.isetitem(place, frame.iloc[:, place].map(_as_text))
    return frame


def _as_text(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r", "\n")  # which is quoted, so that it cannot start another row
    risky = text.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if risky else text


def read_offset(text: str) -> Offset:
    """A number, the word `camera`, or the path of a histogram with the columns value and weight."""
    if text.lower() == "camera":
        return camera_offset()
    try:
        constant = float(text)
    except ValueError:
        return _read_histogram(text)
    return as_offset(constant)


def _read_histogram(path: str) -> Offset:
    try:
        table = read_table(path, tuple(_HEADINGS), aliases=_ALIASES)
    except InputError:
        table = read_table(path, tuple(_HEADINGS), aliases=_ALIASES, headless=True)
        if (table["value"][1:] <= table["value"][:-1]).any():  # the columns may be swapped
            raise
    return as_offset(table["value"], table["weight"])
