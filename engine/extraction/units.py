"""Units of time and length, as programs spell them."""

import re
import unicodedata

_PREFIXES = {"nano": "n", "micro": "u", "milli": "m", "centi": "c"}
# The micro sign: as the Greek letter, as ImageJ escapes it, and as a code page's byte in UTF-8.
_PREFIXES |= dict.fromkeys(["\u03bc", r"\u00b5", "\ufffd"], "u")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}
_MICRONS = {"nm": 1e-3, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25400}
_NAMES = {
    r"sec(ond)?s?$": "s",
    r"^min(ute)?s?$": "min",
    r"^(hour|hr)s?$": "h",
    r"^days?$": "d",
    r"met(er|re)s?$": "m",
    r"^uns?$": "um",  # what is left of "micron"
    r"^pix(el)?s?$": "px",
}


def symbol(unit: object) -> str:
    """microns -> um, msec -> ms, Pixels -> px"""
    text = unicodedata.normalize("NFKC", str(unit)).lower().strip(" ._()[]")
    for long, short in _PREFIXES.items():
        text = text.replace(long, short)
    for pattern, short in _NAMES.items():
        text = re.sub(pattern, short, text)
    return text


def seconds(unit: object) -> float | None:
    return _SECONDS.get(symbol(unit))


def microns(unit: object) -> float | None:
    return _MICRONS.get(symbol(unit))
