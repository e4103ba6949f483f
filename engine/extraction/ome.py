"""OME-XML: where it lies, which files it means, and what it says of time and scale."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from spotfuse.errors import InputError
from spotfuse.extraction import units
from spotfuse.extraction.frames import Scale
from spotfuse.extraction.parts import tiffs_in
from spotfuse.extraction.stacks import Stack

COMPANION = ".ome"


def _root(path: Path) -> Element:
    if path.suffix.lower() in (COMPANION, ".xml"):
        return ElementTree.parse(path).getroot()
    with tifffile.TiffFile(path) as file:
        return ElementTree.fromstring(file.ome_metadata or "")


def _by_uuid(folder: Path) -> dict[str | None, str]:
    """A file keeps its UUID when it is renamed."""
    names: dict[str | None, str] = {}
    for path in [*tiffs_in(folder), *folder.glob(f"*{COMPANION}")]:
        with suppress(ElementTree.ParseError, ValueError, OSError):
            names[_root(path).attrib.get("UUID", "")] = path.name
    return names


def first_file(companion: Path) -> Path:
    link = _root(companion).findall(".//{*}UUID")[0]
    path = companion.with_name(link.attrib["FileName"])
    return (
        path if path.exists() else path.with_name(_by_uuid(path.parent).get(link.text, path.name))
    )


def whole_xml(path: Path, xml: str) -> str | None:
    """The metadata for tifffile, which neither opens a companion nor follows a renamed file.

    None if the companion is missing.
    """
    root = ElementTree.fromstring(xml)
    own = root.get("UUID")
    if (stub := root.find("{*}BinaryOnly")) is not None:
        name = re.split(r"[/\\]", stub.attrib["MetadataFile"])[-1]
        if not path.with_name(name).exists():
            name = _by_uuid(path.parent).get(stub.get("UUID"), name)
        if not path.with_name(name).exists():
            return None
        root = _root(path.with_name(name))
        if own and own not in {link.text for link in root.findall(".//{*}UUID")}:
            raise InputError(f"{name} describes other files than {path}")
    links = root.findall(".//{*}TiffData/{*}UUID")
    if len({link.text for link in links}) == 1 and (own is None or own == links[0].text):
        own = links[0].text  # the only file is this one, whatever it was called
    others = {link.get("FileName", "") for link in links if link.text != own}
    if not all((path.parent / name).is_file() for name in others):
        renamed = _by_uuid(path.parent)
        for link in links:
            link.set("FileName", renamed.get(link.text, link.get("FileName", "")))
    root.attrib = {"UUID": own} if own else {}  # tifffile takes this for the open file's
    return ElementTree.tostring(root, "unicode")


def describe(stack: Stack, xml: str, image: int) -> None:
    """Add the channels' names, the scale and the times."""
    pixels = ElementTree.fromstring(xml).findall(".//{*}Pixels")[image]

    def seconds(element: Element, name: str) -> float:
        unit = units.seconds(element.get(f"{name}Unit", "s")) or np.nan
        return float(element.get(name, "nan")) * unit

    stack.channels = [name for each in pixels.findall("{*}Channel") if (name := each.get("Name"))]
    stack.certain = bool(stack.channels)
    unit = pixels.get("PhysicalSizeXUnit", "um")
    stack.scale = Scale.of(pixels.get("PhysicalSizeX"), pixels.get("PhysicalSizeY"), unit)
    stack.interval = step if (step := seconds(pixels, "TimeIncrement")) > 0 else None
    times = np.full(stack.sizes, np.nan)
    for plane in pixels.findall("{*}Plane"):
        place = tuple(int(plane.get(f"The{axis}", 0)) for axis in stack.axes)
        times[place] = seconds(plane, "DeltaT")
    if np.ptp(times) > 0 or not stack.interval:  # neither NaN nor one value throughout
        stack.times = times.ravel()
