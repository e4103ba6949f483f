"""Lists of places as each program writes them: its unit, its origin and its first frame."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction import imscroll, units
from spotfuse.extraction.columns import Columns, describe, is_path, read_columns
from spotfuse.extraction.frames import Movie
from spotfuse.extraction.libraries import read_as

_OPTIONAL = ("aoi", "on_target", "control", "frame", "track", "lost_at_frame", "mapped")
_IMAGEJ = {"Area", "Mean", "StdDev", "Min", "Max", "XM", "BX", "IntDen", "RawIntDen", "Slice"}
_THUNDERSTORM = re.compile(r"x \[nm\]|(sigma\d?|uncertainty\w*|bkgstd) \[\w+\]")


class Stated(NamedTuple):
    """What the user says of the lists, which wins over what their program implies."""

    unit: str | None = None
    origin: float | None = None
    pixel_size: float | None = None  # microns


@dataclass(frozen=True)
class Listing:
    name: str
    columns: dict[str, np.ndarray]  # x, y, and perhaps picked_at or any of `_OPTIONAL`
    program: str | None = None
    unit: str | None = "px"  # if None, a program used the movie's unit, and a person pixels
    origin: float = 0  # where the first pixel's centre is, in pixels
    first_frame: int | None = None  # None for 0 if there is a frame 0, else 1
    calibrated: bool = False  # known not to be in pixels

    def in_pixels(self, movie: Movie, stated: Stated, notes: list[str]) -> np.ndarray:
        """(row, 2): column and row from 0, with pixel centres on the integers."""
        size = stated.pixel_size or (movie.scale and movie.scale.pixel)
        shown = movie.scale.unit if movie.scale else "um" if size or self.calibrated else "px"
        unit = units.symbol(stated.unit or self.unit or (shown if self.program else "px"))
        origin = self.origin if stated.origin is None else stated.origin
        xy = np.stack([self.columns["x"], self.columns["y"]], -1)
        how = "pixels"
        if unit != "px":
            if not (microns := units.microns(unit)):
                raise InputError(f"{self.name} is in {unit!r}: give --aoi-unit as px, nm or um")
            if not size:
                raise InputError(
                    f"{self.name} is in {unit}, and {movie.name} is not calibrated: "
                    "give --pixel-size in microns"
                )
            xy, how = xy * (microns / size), f"{unit}, at {size:.4g} um to a pixel"
            guessed = not (stated.pixel_size and (stated.unit or self.unit))
            if guessed and (xy > np.add(movie.shape[::-1], 1)).any():
                raise InputError(
                    f"read in {how}, {self.name} reaches outside the field: "
                    "give --aoi-unit and --pixel-size"
                )
        # Microns, taken for pixels, crowd into the top left corner.
        doubted = unit == "px" and not (stated.unit or self.unit) and (size or self.program)
        corner = np.multiply(movie.shape[::-1], min(size or 0.5, 0.5))
        if doubted and len(xy) > 2 and (xy < corner).all():
            raise InputError(
                f"the places in {self.name} all lie near the top left corner, as microns would: "
                "give --aoi-unit px, or --aoi-unit um and --pixel-size"
            )
        if self.program not in (None, "imscroll") or unit != "px":
            whose = f" as {self.program}'s," if self.program else ""
            notes.append(f"{self.name} was read{whose} in {how}, with its origin at {origin:g}")
        return xy - origin


def read_listing(source: Any, imscroll_axes: str | None) -> Listing:
    name = describe(source, "AOI")
    if is_path(source):
        path = Path(source)
        if path.suffix.lower() in (".zip", ".roi"):
            return _imagej_rois(path)
        if path.suffix.lower() in (".hdf5", ".h5"):
            return _picasso(path)
        if (table := imscroll.read_aoiinfo(path)) is not None:
            x, y = imscroll.to_column_row(table[:, 2:4], imscroll_axes, path).T
            columns = {"x": x, "y": y, "aoi": table[:, 5], "picked_at": table[:, 0]}
            return Listing(name, columns, "imscroll", origin=1)
    found = read_columns(source, "AOI", ("x", "y"), _OPTIONAL)
    headings = {heading.lower() for heading in found.headings}
    if {"position_x", "track_x_location"} & headings:
        return Listing(name, found.values, "TrackMate", found.unit, 0, 0)
    if any(map(_THUNDERSTORM.fullmatch, headings)):
        return Listing(name, found.values, "ThunderSTORM", found.unit or "px", 0.5, 1)
    # ImageJ heads its row numbers with a space, and measures more than places.
    marks = len(_IMAGEJ.intersection(found.headings)) + (found.headings[:1] == [""])
    if re.match(r" [,;\t]", found.header) or (marks > 1 and {"X", "XM"} & set(found.headings)):
        return _imagej_results(source, name, found)
    return Listing(name, found.values, unit=found.unit)


def _imagej_results(source: Any, name: str, found: Columns) -> Listing:
    """The unit is not written down, but an area in pixels is a whole number."""
    areas = read_columns(source, "AOI", ("x", "y"), ["area"]).values.get("area", np.zeros(1))
    if not areas.any() and not (found.values["x"] % 1).any() and not (found.values["y"] % 1).any():
        return Listing(name, found.values, "ImageJ", "px", 0, 1)  # Find Maxima lists whole pixels
    return Listing(name, found.values, "ImageJ", found.unit, 0.5, 1, bool((areas % 1).any()))


def _imagej_rois(path: Path) -> Listing:
    """Each point, and the middle of each area. They are in pixels, whatever the calibration."""
    from roifile import ROI_TYPE, roiread

    rows = []  # x, y, frame
    with read_as(path, "ImageJ's ROIs"):
        rois = roiread(path)
        for roi in rois if isinstance(rois, list) else [rois]:
            if roi.roitype in (ROI_TYPE.LINE, ROI_TYPE.POLYLINE, ROI_TYPE.FREELINE, ROI_TYPE.ANGLE):
                raise InputError(f"the ROI {roi.name} in {path} is a line, not a point or an area")
            points: Any = roi.coordinates()
            if roi.roitype != ROI_TYPE.POINT:  # an outline runs along the pixels' edges
                middle = (roi.left + roi.right) / 2, (roi.top + roi.bottom) / 2
                if roi.subpixelrect:
                    middle = roi.xd + roi.widthd / 2, roi.yd + roi.heightd / 2
                points = [np.subtract(middle, 0.5)]
            rows += [(x, y, roi.t_position or roi.position or np.nan) for x, y in points]
    if not rows:
        raise InputError(f"{path} holds no ROIs")
    columns = dict(zip(("x", "y", "picked_at"), np.array(rows, float).T, strict=True))
    return Listing(str(path), columns, "ImageJ")


def _picasso(path: Path) -> Listing:
    import h5py

    with read_as(path, "Picasso's localisations"), open(path, "rb") as raw, h5py.File(raw) as file:
        table = {name: file["locs"][name] for name in ("x", "y", "frame")}
        if "group" in file["locs"].dtype.names:  # its picks
            table["track"] = file["locs"]["group"]
    columns = read_columns(table, f"{path}'s", ("x", "y"), _OPTIONAL).values
    return Listing(str(path), columns, "Picasso", first_frame=0)
