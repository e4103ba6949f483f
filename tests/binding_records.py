"""Binding records with known kinetics, and posteriors that hold honest evidence about them."""

import numpy as np
import xarray as xr

PRIOR_LOG_ODDS = -2.0


def chain_states(random, aois, frames, kon, koff, weights=(1,), starts_bound=0.0):
    """(aoi, frame) bool. `kon` may differ by AOI; each bound dwell draws one of `koff`."""
    koff = np.atleast_1d(koff)
    bound = random.random(aois) < starts_bound
    release = random.choice(koff, aois, p=weights)
    states = np.empty((aois, frames), bool)
    for frame in range(frames):
        states[:, frame] = bound
        release = np.where(bound, release, random.choice(koff, aois, p=weights))
        bound = bound ^ (random.random(aois) < np.where(bound, release, kon))
    return states


def noisy_ratios(random, states, separation=3.0):
    """Exact log likelihood ratios of a signal that is `separation` noise widths high."""
    signal = separation * states + random.standard_normal(states.shape)
    return separation * signal - separation**2 / 2


def certain_ratios(states):
    return np.where(states, np.inf, -np.inf)


def posterior(log_ratio, frames=None, times=None, on_target=None, mask=None):
    """The part of a fit's posterior that kinetics reads, from (aoi, frame[, channel])."""
    log_ratio = np.atleast_3d(log_ratio)
    aois, length, channels = log_ratio.shape
    dataset = xr.Dataset(
        {
            "log_odds": (("aoi", "frame", "channel"), np.float32(log_ratio + PRIOR_LOG_ODDS)),
            "prior_log_odds": ("channel", np.full(channels, PRIOR_LOG_ODDS)),
        },
        {
            "aoi": np.arange(1, aois + 1),
            "frame": np.arange(1, length + 1) if frames is None else frames,
            "channel": ["green", "red", "blue"][:channels],
            "on_target": ("aoi", np.ones(aois, bool) if on_target is None else on_target),
            "mask": ("aoi", np.ones(aois, bool) if mask is None else mask),
        },
    )
    if times is not None:
        dataset.coords["time"] = (("frame", "channel"), np.tile(times[:, None], channels))
    return dataset


def scored_posterior(log_ratio, switch=0.0, **options):
    """As the adaptive model gives it, with evidence for the controls too."""
    dataset = posterior(log_ratio, **options).assign_attrs(model="adaptive", settings="{}")
    ratios = {"evidence": log_ratio, "switch_evidence": switch + np.zeros(log_ratio.shape)}
    dims = dataset["log_odds"].dims
    return dataset.assign({n: (dims, np.float32(np.atleast_3d(v))) for n, v in ratios.items()})
