"""Rate constants from a fit, by hidden Markov models on each frame's likelihood ratio."""

from spotfuse.kinetics.analyses import (
    dwell_intervals,
    dwell_times,
    first_binding,
    joint_rates,
    rates,
    sample_paths,
    state_probabilities,
)
from spotfuse.kinetics.report import write_report

__all__ = [
    "dwell_intervals",
    "dwell_times",
    "first_binding",
    "joint_rates",
    "rates",
    "sample_paths",
    "state_probabilities",
    "write_report",
]
