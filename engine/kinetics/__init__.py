"""Rate constants from a fit, by hidden Markov models on each frame's likelihood ratio."""

from spotfuse.kinetics.analyses import (
    brightness,
    dwell_intervals,
    dwell_times,
    first_binding,
    joint_rates,
    rank_aois,
    rates,
    sample_paths,
    state_probabilities,
)
from spotfuse.kinetics.conditions import series
from spotfuse.kinetics.report import write_report

__all__ = [
    "brightness",
    "dwell_intervals",
    "dwell_times",
    "first_binding",
    "joint_rates",
    "rank_aois",
    "rates",
    "sample_paths",
    "series",
    "state_probabilities",
    "write_report",
]
