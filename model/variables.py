"""The one table of variables. The programs, the optimiser, the posterior and the files read it."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from spotfuse.kernels.guide import reach

# A learned height prior's mean is at least this many standard errors of a dim spot's height,
# or it could explain noise as a crowd of invisible spots.
DIMMEST_MEAN_HEIGHT = 2.5
BRIGHTEST_MEAN_HEIGHT = 1e5
DIMENSIONS = {
    "global": (),
    "channel": ("channel",),
    "aoi": ("aoi", "channel"),
    "dye": ("dye", "channel"),
    "image": ("aoi", "frame", "channel"),
    "spot": ("aoi", "frame", "channel", "spot"),
}


class Variable(NamedTuple):
    """Functions here take `Inputs`. A global's guide is a Gamma or, with `limits`, an AffineBeta of
    size over `least_size`. An AOI's is a Delta, and an image's is `kernels.ImageGuide`."""

    scope: Literal["global", "channel", "dye", "aoi", "image", "spot"]
    meaning: str
    units: str = "1"
    # Above an image: a distribution's name, then numbers, functions or the names of `Priors`.
    prior: tuple[Any, ...] = ()
    limits: Callable[[Any], tuple[Any, Any]] | None = None
    least_size: float = 2.0
    concentration: str = ""  # within an image: the variable that holds its guide's shape or size
    learns: str = ""  # it exists only if this spot variable's prior is learned


def _mean_heights(inputs: Any) -> tuple[Any, Any]:
    return inputs.height_noise * DIMMEST_MEAN_HEIGHT, inputs.height_noise * BRIGHTEST_MEAN_HEIGHT


def spot_limits(side: int, widths: tuple[float, float]) -> dict[str, tuple[float, float]]:
    """Of the spot variables whose guide is an AffineBeta."""
    return {"width": widths} | dict.fromkeys("xy", (-reach(side), reach(side)))


VARIABLES = {
    "gain": Variable("global", "camera gain", "counts", ("HalfNormal", "gain_std")),
    "proximity": Variable(
        "global",
        "sd of specific spots about their target",
        "pixels",
        ("Exponential", "proximity_rate"),
        lambda inputs: (0.0, reach(inputs.side) / math.sqrt(3)),  # a uniform position's sd
    ),
    "pi": Variable(
        "channel",
        "share of on-target images with a specific spot",
        prior=("Beta", 0.5, 0.5),
        limits=lambda _: (0.0, 1.0),
        least_size=0.0,
    ),
    "lamda": Variable(
        "channel", "rate of nonspecific spots", "spots per image", ("Exponential", "lamda_rate")
    ),
    "height_prior_mean": Variable(
        "channel",
        "mean of the learned height prior",
        "counts",
        ("Pareto", lambda inputs: _mean_heights(inputs)[0], 0.5),
        _mean_heights,
        learns="height",
    ),
    "height_prior_shape": Variable(
        "channel",
        "shape of the learned height prior",
        prior=("Uniform", 1.0, 50.0),  # it would diverge when all heights are equal
        limits=lambda _: (1.0, 50.0),
        learns="height",
    ),
    "width_prior_mean": Variable(
        "channel",
        "mean of the learned width prior",
        "pixels",
        ("Uniform", "width_min", "width_max"),
        lambda inputs: inputs.priors.width_limits,
        learns="width",
    ),
    "width_prior_size": Variable(
        "channel",
        "Beta size of the learned width prior",
        prior=("Uniform", 2.0, 500.0),  # as would this when all widths are
        limits=lambda _: (2.0, 500.0),
        learns="width",
    ),
    "background_mean": Variable(
        "aoi", "mean background of the AOI", "counts", ("HalfNormal", "background_mean_std")
    ),
    "background_sd": Variable(
        "aoi",
        "sd of the AOI's background over frames",
        "counts",
        ("HalfNormal", "background_std_std"),
    ),
    "background": Variable(
        "image", "background above the offset", "counts", concentration="background_shape"
    ),
    "height": Variable("spot", "integrated spot intensity", "counts", concentration="height_shape"),
    "width": Variable("spot", "spot width (sd)", "pixels", concentration="width_size"),
    "x": Variable("spot", "spot column less the target's", "pixels", concentration="position_size"),
    "y": Variable("spot", "spot row less the target's", "pixels", concentration="position_size"),
    # The adaptive model's own. It learns these, and the globals but for the gain, in its rounds.
    "shift_sd": Variable(
        "channel", "sd of the targets' true places about their listed ones", "pixels"
    ),
    "nonspecific_stay": Variable("channel", "chance that a nonspecific spot stays a frame more"),
    "exposure": Variable("channel", "share of the time between frames that is exposed"),
    "p_binding": Variable("channel", "probability that the targets bind more than chance gives"),
    "false_pi": Variable("channel", "share of the controls' images that seem bound"),
    "shift_x": Variable("aoi", "the target's true column less its listed one", "pixels"),
    "shift_y": Variable("aoi", "the target's true row less its listed one", "pixels"),
    "slope_x": Variable("aoi", "the background's rise from one column to the next", "counts"),
    "slope_y": Variable("aoi", "the background's rise from one row to the next", "counts"),
    "specific_height": Variable("aoi", "mean height of the AOI's specific spot", "counts"),
    "evidence": Variable("image", "log likelihood ratio of being bound at mid-frame", "nats"),
    "switch_evidence": Variable(
        "image", "log likelihood ratio of a switch since the last frame", "nats"
    ),
    # What a calibration measures.
    "offset": Variable("channel", "the camera's offset, as given or estimated", "counts"),
    "read_noise": Variable("channel", "root mean square of the camera's read noise", "counts"),
    "crosstalk": Variable("dye", "share of a dye's photons that appear in a channel"),
    # What a fit derives from those.
    "p_specific": Variable("image", "probability of a target-specific spot"),
    "log_odds": Variable("image", "log-odds of a target-specific spot", "nats"),
    "prior_log_odds": Variable("image", "prior log-odds of a target-specific spot", "nats"),
    "call": Variable("image", "a target-specific spot is more likely than not"),
    "snr": Variable("image", "signal-to-noise ratio of the target-specific spot"),
    "chi2": Variable("image", "mean squared residual in units of the pixel noise"),
    "p_theta": Variable("spot", "probability that this spot is the target-specific one"),
    "p_present": Variable("spot", "probability that this spot exists"),
    "position": Variable("spot", "spot position", "pixels"),
    "elbo": Variable("global", "evidence lower bound", "nats per image"),
}
# Every fit has these, whatever its priors.
GLOBALS = tuple(n for n, v in VARIABLES.items() if v.prior and v.scope != "aoi" and not v.learns)
CONCENTRATIONS = {name: v.concentration for name, v in VARIABLES.items() if v.concentration}


def global_variables(learned: frozenset[str]) -> dict[str, Variable]:
    return {
        name: variable
        for name, variable in VARIABLES.items()
        if name in GLOBALS or variable.learns in learned
    }
