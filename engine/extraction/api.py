"""`spotfuse.extract`."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spotfuse.data import Dataset
from spotfuse.errors import InputError
from spotfuse.extraction.finding.tables import tables_beside, write_tables
from spotfuse.extraction.pipeline import run
from spotfuse.extraction.request import Request, Switches, configured, tapqir_folder
from spotfuse.files.atomic import refuse_existing
from spotfuse.kernels import Offset

PICTURE_SUFFIXES = (".png", ".pdf", ".svg")


class ExtractionWarning(UserWarning):
    """Something was dropped, renumbered, converted or separated, or the offset is in doubt."""


def extract(
    movie: Any,
    aois: Any = None,
    *,
    targets: Any = None,
    target_channel: int | str | None = None,
    target_region: str | Sequence[int] | None = None,
    beads: Any = None,
    mapping: Any = None,
    controls: Any = None,
    drift: Any = None,
    offset_box: Sequence[int] | None = None,
    dark_movie: Any = None,
    offset: float | Offset | Sequence[float | Offset] | None = None,
    gain_map: Any = None,
    side: int | None = None,
    bin_size: int | None = None,
    frame_start: int | None = None,
    frame_end: int | None = None,
    frame_interval: float | None = None,
    axes: str | None = None,
    position: int | None = None,
    z_slice: int | None = None,
    stride: int | None = None,
    phases: int | Sequence[int] | None = None,
    pixel_size: float | None = None,
    aoi_unit: str | None = None,
    aoi_origin: float | None = None,
    channels: str | Sequence[str] | None = None,
    name: str | None = None,
    exclude: Iterable[int] = (),
    labels: Any = None,
    control_labels: Any = None,
    imscroll_axes: str | None = None,
    picture: str | os.PathLike[str] | None = None,
    tables: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Find or take the AOIs, and cut them out of a movie, one frame at a time.

    `movie`, `aois`, `controls` and `drift` each take one value for all channels, or a list with
    one for each. An AOI that leaves the field is dropped, with an `ExtractionWarning`.

    Args:
        movie: a Glimpse folder; a TIFF, ND2, SIF, SPE or CZI file or pattern; a folder of TIFFs;
            an array-like of frames, as (frame, row, column) or (frame, channel, row, column); or a
            Tapqir folder, whose config.yaml supplies the priors and any argument left out.
        aois: a file from imscroll, ImageJ, TrackMate, ThunderSTORM or Picasso, or a table (CSV,
            DataFrame, dict or array) with the columns x and y and perhaps aoi and on_target. In a
            table x is the column and y the row, from 0.
        targets: instead, a picture or a movie in which to find them. Controls are then placed too.
        target_channel: the targets' channel, from 1 or by name, of `targets` or else of `movie`.
        target_region: their part of a split view: "left", "right", "top", "bottom" or
            (x, y, width, height).
        beads: pictures of beads in the targets' channel and then each binder's, or a split view's.
        mapping: instead, imscroll's mapping file, a table of target_x, target_y, x, y, or a
            `Mapping`. With neither, the binder's events give it; "none" prevents that.
        controls: as `aois`, for off-target AOIs.
        drift: an imscroll driftlist, or a table of frame, dx, dy: the displacement at that frame.
            It is checked against the movie. Without one it is measured; "none" prevents that.
        offset_box: (x, y, size) of a square that gets no light. x, y are its top-left pixel.
        dark_movie: instead, a movie taken with the shutter closed, or one for each camera. If it
            has the movie's size, each pixel gets its own offset and read noise.
        offset: instead, a constant or an `Offset`, or one for each channel. With none of these
            three, the offset is estimated from the movie.
        gain_map: a picture of each pixel's counts per photoelectron, in any unit.
        side: pixels along the side of a crop; 14 by default.
        bin_size: entries of the offset's histogram to merge into one; 1 by default.
        frame_start, frame_end: the first and last frames to take, counted from 1.
        frame_interval: seconds between frames, in place of the movie's time stamps.
        axes: the stack's axes, such as "TCYX", from T (time), C (channel), Z and P (position).
        position, z_slice: the stage position and the slice to read, counted from 1.
        stride: frames in a cycle of alternating lasers, each of which becomes a channel. By
            default the header or the brightness decides; 1 takes the frames as they are.
        phases: which of a cycle's frames, or of the header's settings, to keep, counted from 1.
        pixel_size: microns, for a list that is not in pixels. By default the movie's calibration.
        aoi_unit, aoi_origin: the lists' unit ("px", "nm" or "um"), and the place in pixels that
            they give to the first pixel's centre (0, 0.5 or 1). By default their program's.
        channels, name: names for the channels and for the data set.
        exclude: numbers of AOIs to mask. They stay in the data, and a fit leaves them out.
        labels, control_labels: imscroll's interval files, one for each channel.
        imscroll_axes: "glimpse" or "tiff", the kind of movie on which imscroll's files were made.
            By default the kind of `movie`.
        picture: where to save the check picture, as .png, .pdf or .svg.
        tables: write what was found as CSV files; "data" gives data_aois.csv and so on.
        overwrite: replace the picture and the tables if they exist.
    """
    exclude = list(exclude)
    given = dict(locals())  # the arguments, which `Request` names alike
    del given["picture"], given["tables"], given["overwrite"]
    request = Request(**given)
    if folder := tapqir_folder(movie):
        request = configured(replace(request, movie=None), folder, Switches())
    if picture is not None:
        check_picture_path(Path(picture), overwrite)
    extraction = run(request)
    for note in extraction.notes:
        warnings.warn(note, ExtractionWarning, stacklevel=2)
    if tables is not None:
        write_tables(tables_beside(extraction.found, Path(tables), request, overwrite), overwrite)
    if picture is not None:
        from spotfuse.extraction.picture import render, write_picture

        write_picture(render(extraction, Path(picture).suffix), Path(picture), overwrite)
    return extraction.data


def check_picture_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise InputError(f"the picture's name must end in {', '.join(PICTURE_SUFFIXES)}: {path}")
    refuse_existing(path, overwrite)
