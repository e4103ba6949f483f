"""What passes between the host, which learns, and a round's work on the records."""

from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray


class Tallies(NamedTuple):
    """Sums over each record's frames. u is a measurement's precision, and each is weighted by the
    chance that it is of that kind of spot. Heights h are over their prior's mean."""

    frames: Any
    bound: Any
    starts_bound: Any
    stays_unbound: Any
    binds: Any
    leaves: Any
    stays_bound: Any
    partial: Any  # frames that are bound for part of their exposure
    enters_bound: Any
    h_u: Any
    h_uh: Any
    h_uu: Any
    h_uuh: Any
    h_uu_excess: Any  # (h - 1)^2, less the measurement's variance
    n_u: Any  # the same five, for nonspecific spots
    n_uh: Any
    n_uu: Any
    n_uuh: Any
    n_uu_excess: Any
    x_u: Any
    x_ux: Any
    x_uy: Any
    x_uu: Any
    x_uux: Any
    x_uuy: Any
    x_uu_excess: Any
    w_u: Any
    w_uw: Any
    inner_spots: Any  # nonspecific, fitted ones included
    grid_spots: Any
    could_stay: Any
    stayed: Any
    hidden_light: Any  # per pixel: of spots that the guide has taken for background


class RecordPriors(NamedTuple):
    """What one round takes as given, each (..., record)."""

    gain: Any
    shift: Any  # (2, record)
    shift_variance: Any
    occam: Any
    jitter: Any
    width: Any
    cell: Any
    height: Any
    height_shape: Any
    frame_shape: Any  # the same for a frame by itself, with no allowance for a dwell
    nonspecific_height: Any
    nonspecific_shape: Any
    hidden_light: Any
    exposure: Any
    lingers: Any  # 0 to 1
    finding_shifts: Any  # 1 or 0
    transition: Any  # (kind, edge, record)
    middle: Any  # (2, edge, kind, record): the state at the frame's middle, given its edge
    lingering: Any  # (kind, 4, record)


class Known(NamedTuple):
    """What the fit of the spots has fixed."""

    on_target: Array  # (aoi,)
    clearance: Array  # (aoi,): the distance to the nearest other target
    gain: Array  # (channel,)
    log_light: Array  # the background's log, less its mean over the channel
    height_error: Array  # of one measurement of a dim spot of width 1
    steps: Array  # (kind - 1,): in frames. Kind 0 leads into the first frame
    side: int
    priors: Any
    width_limits: tuple[Array, float]
    learns_heights: bool
