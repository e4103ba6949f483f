"""Each step of the search by itself. A movie is what `spotfuse.extract` takes, or a picture."""

from typing import Any

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.finding import binder
from spotfuse.extraction.finding.controls import choose_controls
from spotfuse.extraction.finding.mapping import Mapping
from spotfuse.extraction.finding.sources import Filmed, cut, map_beads, open_channel
from spotfuse.extraction.finding.spots import sight
from spotfuse.extraction.finding.stage import follow
from spotfuse.extraction.finding.targets import Targets, time_losses
from spotfuse.extraction.request import DEFAULT_SIDE


def find_targets(movie: Any, channel: int | str | None = None, region: Any = None) -> Targets:
    """Every spot, with why it is set aside and the frame at which it is lost."""
    whole = open_channel(movie, channel, "the targets' picture")
    filmed = Filmed(*cut(whole, region), np.arange(whole.count), whole.count > 1)
    targets, track = filmed.search()
    if not track:
        return targets
    return targets._replace(lost=1 + time_losses(filmed.movie, filmed.positions, targets))


def place_controls(targets: Targets, side: int = DEFAULT_SIDE) -> np.ndarray:
    """(control, 2): in the targets' channel, clear of every spot and spread like the targets."""
    low = targets.corner + side / 2
    high = low + targets.picture.shape[::-1] - side - 1
    return choose_controls(targets, side, lambda xy: ((xy > low) & (xy < high)).all(1))


def find_drift(movie: Any, channel: int | str | None = None) -> np.ndarray:
    """(frame, 3): the rows of frame, dx and dy that `spotfuse.extract` takes as `drift`."""
    opened = open_channel(movie, channel, "the movie")
    track = follow(sight(opened, np.arange(opened.count)), opened.count)
    if not np.isfinite(track.error):
        raise InputError(f"too few molecules stay in {opened.name} to show its drift")
    return np.c_[1 : opened.count + 1, track.path]


def find_mapping(
    beads: Any = None,
    *,
    targets: Targets | None = None,
    movie: Any = None,
    channel: int | str | None = None,
) -> Mapping:
    """From the targets' channel to the binder's: by `beads`, or by the events in its `movie`."""
    if beads is not None:
        return map_beads(beads, 1, targets and targets.xy[targets.usable])[0]
    if targets is None or movie is None:
        raise InputError("a mapping needs beads, or the targets and the binder's movie")
    opened = open_channel(movie, channel, "the movie")
    seen, xy = sight(opened, np.arange(opened.count)), targets.xy[targets.usable]
    found = binder.map_events(seen, follow(seen, opened.count).path, xy, Mapping.affine()).mapping
    if not found:
        raise InputError(
            f"no mapping fits: the events in {opened.name} do not gather on the targets"
        )
    return found
