"""Which AOIs and frames of a fit count."""

import os
from collections.abc import Iterable, Mapping
from typing import TypedDict

import numpy as np
import xarray as xr

from spotfuse.errors import InputError
from spotfuse.files.aoi_lists import REJECTED, folder_of, read_losses, read_rejected

MOST_NAMED = 12  # AOIs in one note


class Selection(TypedDict, total=False):
    """The keywords that every analysis takes."""

    start_frame: int | None  # by default, the frame in which the binder arrives
    end_frame: int | None  # the last that counts
    exclude: Iterable[int]  # AOIs to leave out, beside those in the fit's rejected.csv
    lost: "Mapping[int, float] | str | os.PathLike[str] | None"  # AOI: first frame without target
    controls: Iterable[int]  # AOIs that hold no target, though they were fitted as on-target
    keep_outliers: bool  # count even the few AOIs that are far unlike the rest


def name_aois(numbers: np.ndarray) -> str:
    more = f" and {len(numbers) - MOST_NAMED} more" * (len(numbers) > MOST_NAMED)
    return f"AOI{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:MOST_NAMED]))}{more}"


def left_out(posterior: xr.Dataset, exclude: Iterable[int]) -> np.ndarray:
    """(aoi,) excluded or rejected."""
    aois, folder = posterior["aoi"].values, folder_of(posterior)
    # The posterior may be a part of the fit, so the saved list may name other AOIs too.
    rejected = read_rejected(folder) if folder else []
    return np.isin(aois, [*rejected, *_known(aois, exclude, "cannot exclude")])


def describe_left_out(posterior: xr.Dataset, rows: np.ndarray) -> list[str]:
    listed = f"excluded or listed in {REJECTED}" if folder_of(posterior) else "excluded"
    return [
        f"Left out, as {listed}: {name_aois(posterior['aoi'].values[rows])}."
    ] * rows.any().item()


def losses(posterior: xr.Dataset, selection: Selection) -> np.ndarray:
    """(aoi,) number of the first frame without the target; infinite if it stayed."""
    aois, given = posterior["aoi"].values, selection.get("lost")
    lost = posterior["lost"].values if "lost" in posterior.variables else np.full(len(aois), np.nan)
    listed = read_losses(given) if isinstance(given, str | os.PathLike) else given
    if listed is not None:
        _known(aois, dict(listed), "a loss is given for")
        lost = np.array([listed.get(aoi, own) for aoi, own in zip(aois, lost, strict=True)], float)
    return np.where(np.isnan(lost), np.inf, lost)


def frame_limits(frames: np.ndarray, selection: Selection) -> tuple[int | None, int]:
    start, end = selection.get("start_frame"), selection.get("end_frame")
    for name, number in (("start", start), ("end", end)):
        if number is not None and not frames[0] <= number <= frames[-1]:
            raise InputError(
                f"the {name} frame must be from {frames[0]} to {frames[-1]}, not {number}"
            )
    end = frames[-1] if end is None else end
    if start is not None and not ((frames >= start) & (frames <= end)).any():
        raise InputError(f"the fit has no frame from {start} to {end}")
    return start, end


def _known(aois: np.ndarray, numbers: Iterable[int], complaint: str) -> list[int]:
    numbers, known = list(numbers), set(aois.tolist())
    for number in numbers:
        if number not in known:
            raise InputError(f"{complaint} AOI {number}, but the fit has no such AOI")
    return numbers
