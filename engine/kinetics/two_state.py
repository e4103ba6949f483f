"""kon and koff from the two-state chain."""

import numpy as np
import pandas as pd

from spotfuse.kinetics.chains import DwellChain
from spotfuse.kinetics.fitting import ChainFit, fit_chain
from spotfuse.kinetics.records import Records
from spotfuse.kinetics.tables import COLUMNS, annotate

STATES = ("unbound", "bound")
CONSTANTS = ("kon", "koff")  # of leaving each state
SEEN = 4.0  # nats by which the chain must beat "this state never occurs"


def fit_two_state(records: Records) -> ChainFit:
    starts = [(0.1, 1e-3, 0.1), (0.1, 0.03, 0.3), (0.5, 0.01, 0.01), (0.9, 0.1, 1e-3)]
    return fit_chain(records, DwellChain((1, 1)), [np.array(start) for start in starts])


def occurs(fit: ChainFit, state: int) -> bool:
    """Whether the frames show this state (1 is bound) at all."""
    without = 0.0 if state else fit.records.log_ratio.sum()
    return bool(fit.mode.log_likelihood - without > SEEN)


def plain_answer(fit: ChainFit, state: int, estimate: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Mean, lower and upper of one state's constant, less whatever only the prior would say."""
    name, constant = STATES[state], CONSTANTS[state]
    if len(fit.records.frames) < 2:
        return np.full(3, np.nan), [f"One frame cannot give {constant}."]
    if not occurs(fit, state):
        return np.full(3, np.nan), [f"No {name} frame was seen, so {constant} is unknown."]
    if not occurs(fit, 1 - state) or fit.exits(state) < 0.5:
        note = f"No {name} dwell was seen to end, so {constant} has only an upper limit."
        return estimate * [0, 0, 1], [note]
    return estimate, []


def rate_table(fit: ChainFit, level: float) -> pd.DataFrame:
    clock = fit.records.clock
    chances = fit.intervals(lambda parameters: parameters[..., 1:], level)
    rows, notes = [], []
    for state, estimate in enumerate(clock.constant(chances)):
        row, remarks = plain_answer(fit, state, estimate)
        rows.append(row)
        notes += remarks
    # exp(-(kon + koff) tick) is how much of a frame's state survives to the next.
    if clock.unit == "second" and not notes and np.prod(1 - chances[:, 0]) < 0.1:
        notes.append("Dwells are shorter than a frame, so the rates per second may be far higher.")
    table = pd.DataFrame(rows, pd.Index(CONSTANTS, name="parameter"), COLUMNS)
    return annotate(table, [fit], notes)
