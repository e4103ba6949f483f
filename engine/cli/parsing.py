"""Options that are more than one plain number."""

import re
from collections.abc import Iterable

from spotfuse.errors import InputError

MOST_NUMBERS = 1_000_000


def parse_numbers(texts: Iterable[str], option: str) -> list[int]:
    """3,7,10-12 -> [3, 7, 10, 11, 12]"""
    numbers: list[int] = []
    spaced = " ".join(" ".join(texts).replace(",", " ").split())
    for part in re.sub(" ?- ?", "-", spaced).split():
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f"{option}: {part!r} is not an AOI number or a range such as 10-12")
        if len(numbers) + len(span) > MOST_NUMBERS:
            raise InputError(f"{option} takes at most {MOST_NUMBERS:,} AOIs")
        numbers += span
    return numbers


def parse_size(text: str, option: str) -> float:
    """8GB -> 8e9, and 8GiB -> 8 * 2**30"""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?)b?|b)", text.strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"{option} takes a size with its unit, such as 8GB or 500MB: {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")


def parse_settings(texts: Iterable[str], option: str) -> dict[str, float]:
    """["height-std=5000"] -> {"height_std": 5000.0}"""
    settings = {}
    for text in texts:
        name, _, value = text.partition("=")
        try:
            settings[name.strip().replace("-", "_")] = float(value)
        except ValueError:
            raise InputError(
                f"{option} takes NAME=NUMBER, such as height_std=5000: {text!r}"
            ) from None
    return settings


def parse_shares(text: str, option: str) -> list[list[float]] | bool:
    """0.9,0.1/0,1 -> [[0.9, 0.1], [0, 1]], none -> False and learned -> True"""
    if (word := text.strip().lower()) in ("none", "off", "learned"):
        return word == "learned"
    try:
        return [[*map(float, row.replace(",", " ").split())] for row in re.split("[/;]", text)]
    except ValueError:
        raise InputError(
            f"{option} takes none, or a row for each dye such as 0.75,0.25/0.08,0.92: {text!r}"
        ) from None
