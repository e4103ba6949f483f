"""Markdown tables with each figure beside its target, and the command line that prints them."""

import argparse
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import spotfuse
from spotfuse.api.fit import Fit
from spotfuse.data import Dataset
from spotfuse.files import atomic_write

AIMS = re.compile(r"target|met$|aim$|limit$|within |under \d")  # columns that the docs leave out


def verdict(met: object) -> str:
    return "yes" if met else "**no**"


def table(title: str, header: str, rows: Iterable[Sequence[Any]]) -> str:
    """`header` is the columns' names with " | " between them."""
    lines = [header, " | ".join("---" for _ in header.split("|"))]
    lines += [" | ".join(map(str, row)) for row in rows]
    return "\n".join([f"*{title}*", "", *(f"| {line} |" for line in lines)])


def for_users(text: str) -> str:
    """Without the targets and the verdicts, which belong to a benchmark's own output."""
    lines, kept = [], None
    for line in text.splitlines():
        if line.startswith("|"):
            cells = line.strip("| ").split(" | ")
            kept = kept or [not AIMS.match(cell) for cell in cells]
            line = f"| {' | '.join(compress(cells, kept))} |"
        else:
            line, kept = re.sub(r"\. Targets?: .*\*$", "*", line), None
        lines.append(line)
    return "\n".join(lines)


def between_markers(page: str, name: str, text: str) -> str:
    """The page, with `text` in place of what lies between <!-- name --> and <!-- /name -->."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.partition(opening)
    if closing not in rest:
        raise ValueError(f"the page has no {opening} followed by {closing}")
    return f"{before}{opening}\n{text}\n{rest[rest.index(closing) :]}"


@dataclass
class Study:
    """Each of a subclass's `parts` is a method that returns a table, or None to be skipped."""

    device: str = "cpu"
    quick: bool = False

    def simulate(self, seed: int, **settings: Any) -> Dataset:
        """On the CPU, so that every device is given the same movies."""
        return spotfuse.simulate(seed=seed, **settings)

    def fit(self, data: Dataset, seed: int, **options: Any) -> Fit:
        return spotfuse.fit(data, self.device, seed, **options)

    @classmethod
    def add_options(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--device", default="cpu", help="where to fit")
        parser.add_argument("--quick", action="store_true", help="sizes too small for the targets")

    @classmethod
    def main(cls, name: str, parts: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(f"python -m bench.{name}", description=cls.__doc__)
        cls.add_options(parser)
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
        parser.add_argument("--write", type=Path, metavar="PAGE", help="replace its tables too")
        options = vars(parser.parse_args())
        parts, page = options.pop("only"), options.pop("write")
        try:
            for part in parts if page else ():  # refuse now, not after minutes of fitting
                between_markers(page.read_text("utf-8"), f"{name}.{part}", "")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        study = cls(**options)
        for part in parts:
            if (text := getattr(study, part)()) is None:
                continue
            print(text, end="\n\n", flush=True)
            if page:
                updated = between_markers(
                    page.read_text("utf-8"), f"{name}.{part}", for_users(text)
                )
                with atomic_write(page, overwrite=True) as pending:
                    pending.write_text(updated, "utf-8")


@dataclass
class StudyWithRealData(Study):
    real: Path | None = None

    @classmethod
    def add_options(cls, parser: argparse.ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--real", type=Path, help="a data set of your own, to measure too")
