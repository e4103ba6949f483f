"""Tables as people save them, and as spreadsheets can safely open them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import webencodings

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
_SUMMARIES = {"total", "sum", "mean", "average", "sd", "min", "max"}  # as in ImageJ's Summarize
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 reads in two ways
_HEADINGS = {
    "value": ("values", "sample", "samples", "intensity", "offset", "offset_samples"),
    "weight": ("weights", "count", "counts", "frequency", "probability", "offset_weights"),
}
_ALIASES = {alias: name for name, others in _HEADINGS.items() for alias in others}


class NoHeaderError(InputError):
    """No line names the columns that are needed."""


@dataclass(frozen=True)
class Table:
    """A text table's cells, in lower case."""

    path: Path
    header: str  # the line as written
    separator: str
    headings: list[str]  # as written
    names: list[str]  # as matched
    rows: dict[int, list[str]]  # by line number

    def cells(self, name: str) -> list[tuple[int, str]]:
        if self.names.count(name) > 1:
            raise InputError(f"{self.path}: the header names the column {name} twice")
        place = self.names.index(name)
        return [(line, row[place]) for line, row in self.rows.items()]

    def texts(self, name: str) -> list[str]:
        """A column's cells as written, in their own case."""
        lines, place = read_lines(self.path), self.names.index(name)
        rows = (next(_split(lines[line - 1 :], self.separator)) for line in self.rows)
        return [row[place].strip() if place < len(row) else "" for row in rows]

    def numbers(self, wanted: Iterable[str]) -> dict[str, np.ndarray]:
        """Those of the columns that exist, as float64."""
        cells = {name: self.cells(name) for name in wanted if name in self.names}
        if not self.rows:
            raise InputError(f"{self.path}: the table has no rows below its header")
        for name, column in cells.items():
            if all(re.fullmatch(r"#\d+", text) for _, text in column):  # numbered as #1, #2, ...
                cells[name] = [(line, text[1:]) for line, text in column]
        try:
            _check_decimal_marks([c for column in cells.values() for c in column], self.separator)
            return {name: np.array([_number(name, *c) for c in cells[name]]) for name in cells}
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None


def read_table(
    path: PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, str] | None = None,
    headless: bool = False,
) -> dict[str, np.ndarray]:
    """The named columns of a text table, as float64. Absent optional ones are left out.

    Names match in any case and order, with a space or hyphen for an underscore. `aliases` maps
    other headings to them. Cells may be separated by commas, semicolons, tabs, bars or spaces,
    and have decimal commas. True/false and yes/no read as 1 and 0. Lines above the header, empty
    rows and `#` comments are skipped. With `headless`, a table that lacks these names may instead
    hold just the required columns, in order.
    """
    others = aliases or {}

    def rename(names: list[str]) -> list[str]:
        return [others.get(name, name) for name in names]

    return open_table(path, required, rename, headless).numbers((*required, *optional))


def read_lines(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: past the limit of {MAX_BYTES >> 20} MB for a table")
    # Names and numbers are ASCII, which survives being read from any code page as UTF-8.
    text, _ = webencodings.decode(path.read_bytes(), "utf-8")
    if "\0" in text:
        raise InputError(f"{path}: not a text table; save it as CSV")
    return re.split(r"\r\n?|\n", text)


def open_table(
    path: PathLike,
    required: Sequence[str],
    rename: Callable[[list[str]], list[str]],
    headless: bool = False,
) -> Table:
    """The table under the first line whose headings, once renamed, include the required ones."""
    lines = read_lines(Path(path))
    try:
        start, separator, headings = _header(lines, required, rename, headless)
        names = rename([column_name(heading) for heading in headings])
        places = [names.index(name) for name in required]
        rows = dict(_rows(lines, start, separator, len(names), places))
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except csv.Error as error:
        raise InputError(f"{path}: a quote is not closed, or a cell is huge ({error})") from None
    return Table(Path(path), lines[max(start - 1, 0)], separator, headings, names, rows)


def _split(lines: list[str], separator: str) -> Any:
    lines = [line.strip() for line in lines] if separator == " " else lines
    return csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)


def _header(
    lines: list[str],
    required: Sequence[str],
    rename: Callable[[list[str]], list[str]],
    headless: bool,
) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its headings."""
    for separator in _SEPARATORS:
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
            headings = [cell.strip() for cell in next(_split([line.lstrip("# ")], separator), [])]
            if set(required) <= set(rename([column_name(heading) for heading in headings])):
                return number, separator, headings
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES] if headless else []):
        for separator in _SEPARATORS:
            cells = [cell.strip().lower() for cell in next(_split([line], separator), [])]
            if len(cells) == len(required) and all(map(_NUMBER.fullmatch, cells)):
                return number, separator, list(required)
    raise NoHeaderError(f"no header row names the columns {', '.join(required)}")


def column_name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def _rows(
    lines: list[str], start: int, separator: str, width: int, required: list[int]
) -> Iterator[tuple[int, list[str]]]:
    reader, last = _split(lines[start:], separator), start
    for raw in reader:
        line, last = last + 1, start + reader.line_num
        row = [cell.strip().lower().replace("\N{MINUS SIGN}", "-") for cell in raw]
        # A note may run over lines, but one that holds numbers between separators has eaten rows.
        for cell in (cell for cell in raw if last > line and separator in cell and "\n" in cell):
            pieces = cell.replace("\n", separator).split(separator)
            if sum(is_number(piece.strip(' "')) for piece in pieces) >= len(required):
                raise InputError(f"line {line} opens a quote that takes in the rows below it")
        row += [""] * (width - len(row))
        if not any(row) or _is_comment(row, required) or _SUMMARIES.intersection(row[:2]):
            continue
        if any(row[width:]):
            raise InputError(f"line {line} has {len(row)} cells, but the header has {width}")
        yield line, row


def _is_comment(row: list[str], required: list[int]) -> bool:
    """`#3,40,20` is a row if its first cell can be a name; `# 3,40,20` never is."""
    named = re.match(r"#\S", row[0]) and 0 not in required
    return bool(_COMMENT.match(row[0])) and not (named and any(is_number(row[n]) for n in required))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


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
    hint = " (a comment starts with # and a space)" if _COMMENT.match(text) else ""
    raise InputError(f"line {line}: {name} {problem}{hint}")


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
