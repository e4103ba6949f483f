"""How a fit compares with the truth, or with another fit."""

from typing import NamedTuple

import numpy as np

from spotfuse.api.fit import Fit
from spotfuse.results.summary import classification

GLOBALS = ("gain", "proximity", "pi", "lamda")


def scores(fit: Fit) -> dict[str, float]:
    """MCC and counts of the on-target calls. As in the paper, an undefined MCC is 0."""
    targets = fit.posterior[["call", "label"]].isel(aoi=fit.posterior["on_target"].values)
    found = classification(targets["call"].values, targets["label"].values)
    return found | {"mcc": float(np.nan_to_num(found["mcc"]))}


def elbo_per_image(fit: Fit) -> float:
    return fit.elbo / fit.posterior.attrs["images"]


def interval(fit: Fit, name: str) -> tuple[np.ndarray, ...]:
    """A global's mean, lower limit and upper limit."""
    return tuple(fit.posterior[name + end].values for end in ("", "_lower", "_upper"))


def is_finite(fit: Fit) -> bool:
    """Throughout, but for a control's log-odds of -inf and the SNR where no spot is called."""
    posterior = fit.posterior.assign(
        log_odds=fit.posterior["log_odds"].clip(min=-1),
        snr=fit.posterior["snr"].where(fit.posterior["call"] == 1, 0),
    )
    return all(np.isfinite(variable.values).all() for variable in posterior.data_vars.values())


class Change(NamedTuple):
    elbo: float  # nats per image
    moves: dict[str, float]  # of each global, over half its 95% interval or 1% if that is more
    calls: float  # the share of on-target calls that differ


def change(first: Fit, second: Fit) -> Change:
    moves = {}
    for name in GLOBALS:
        mean, lower, upper = interval(first, name)
        # The guide's own interval, not the wider one that is reported for the proximity.
        half = (upper - lower) / 2 / first.posterior.attrs.get(f"{name}_widening", 1)
        allowed = np.maximum(half, 0.01 * mean)
        moves[name] = float((np.abs(second.posterior[name].values - mean) / allowed).max())
    on_target = first.posterior["on_target"].values
    before, after = (fit.posterior["call"].values[on_target] for fit in (first, second))
    differ = (before != after)[np.isfinite(before)]
    return Change(elbo_per_image(second) - elbo_per_image(first), moves, float(differ.mean()))
