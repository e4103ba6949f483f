"""AOIs in order of what harms kinetics, most of which fits the images well and so escapes chi2."""

import numpy as np
import pandas as pd
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from spotfuse.kinetics.outliers import events_and_longest
from spotfuse.kinetics.spots import Spots, by_aoi
from spotfuse.kinetics.two_state import Rates

VARIABLES = ("p_theta", "p_present", "height", "width", "x", "y", "background")
NEAR = 4.0  # spot widths, within which another spot's light reaches the target's
FEWEST_FRAMES = 5  # bound, to say where a spot sits and how bright it is
UNUSUAL = 4.0
# column: its fault, the scale on which its scatter is even, and the least sd on that scale
FAULTS = {
    "events": ("many switches", np.sqrt, 0.5),
    "longest": ("long dwell", np.log1p, 0.6),
    "off_centre": ("off centre", np.positive, 0.15),
    "movement": ("moves", np.positive, 0.04),
    "neighbour": ("close neighbour", np.sqrt, 0.03),
    "brightness": ("bright", np.log, 0.08),
}


def rank(posterior: xr.Dataset, rates: Rates) -> pd.DataFrame:
    """One row for each target, the worst first. The score is its worst column, in robust sds."""
    records = rates.every.targets()
    spots = Spots(posterior, records)
    events, longest = events_and_longest(rates.bound(records) > 0.5)
    known = np.where(spots.bound.sum(1, keepdims=True) >= FEWEST_FRAMES, 1, np.nan)

    places = [spots.specific(axis) * known for axis in "xy"]
    centres = [by_aoi(each) for each in places]
    wander = np.hypot(*(at - centre[:, None] for at, centre in zip(places, centres, strict=True)))
    clarity = spots.height / np.sqrt(spots.read("background"))  # a place's error goes inversely
    brightness = by_aoi(np.where(spots.whole, spots.brightness * known, np.nan), 0.75)
    columns = {
        "events": events,
        "longest": longest,
        "off_centre": np.hypot(*(each - _median(each) for each in centres)),
        "movement": by_aoi(wander * (clarity / _median(clarity * known)).clip(max=1), 0.75),
        "neighbour": _frames_with_neighbour(spots) / records.ends,
        "brightness": brightness / _median(brightness),
    }
    # What differs from one molecule to the next scatters more in an AOI that saw few of them.
    scatter = np.sqrt(np.fmax(_median(events[events > 0]) / events.clip(1), 1))
    scores = []
    for name, (_, scale, least) in FAULTS.items():
        values = scale(columns[name].astype(float))
        usual = values[events > 0] if events.any() else values  # inactive targets set no standard
        spread = np.fmax(1.4826 * _median(abs(usual - _median(usual))), least)
        if name in ("movement", "brightness"):
            spread = spread * scatter
        scores.append(np.nan_to_num((values - _median(usual)) / spread))
    score, faults = np.max(scores, axis=0), np.array([fault for fault, *_ in FAULTS.values()])
    summary = {
        "score": score,
        "fault": np.where(score > UNUSUAL, faults[np.argmax(scores, axis=0)], ""),
        "counted": np.isin(records.aois, rates.records.aois),
    }
    table = pd.DataFrame(summary | columns, pd.Index(records.aois, name="aoi"))
    return table.sort_values("score", ascending=False, kind="stable")


def _frames_with_neighbour(spots: Spots) -> np.ndarray:
    """(aoi,) the most other spots in any one place near the target. Stray ones land anywhere."""
    present = spots.read("p_present")
    other = (present - spots.p_theta > 0.5) & spots.records.watched[..., None]
    width = _median(spots.read("width")[present > 0.5])
    samples = np.column_stack([other.nonzero()[0], *(spots.read(a)[other] / width for a in "xy")])
    cells = np.arange(-NEAR, NEAR + 0.1, 0.5)
    counts, _ = np.histogramdd(samples, (np.arange(len(other) + 1), cells, cells))
    return sliding_window_view(counts, (3, 3), (1, 2)).sum((3, 4)).max((1, 2))


def _median(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if known.size else np.nan
