"""Each dye's rates with and without another, and the order in which the two come and go."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from spotfuse.kinetics.fitting import ChainFit, fit_chain
from spotfuse.kinetics.pair_chain import STEPS, PairChain, PairRecords
from spotfuse.kinetics.tables import COLUMNS, annotate
from spotfuse.kinetics.two_state import Rates, occurs

PARAMETERS = (
    *("kon_without", "kon_with", "kon_ratio", "koff_without", "koff_with", "koff_ratio"),
    *("occupancy", "co_occupancy", "arrives_first", "arrive_together"),
    *("leaves_first", "leave_together"),
)
CONSTANTS, RATIOS = [0, 1, 3, 4], [2, 5]
# The scheme's states that each parameter of the first dye needs to have been seen.
NEEDS = [[0], [1], [0, 1], [2], [3], [2, 3], [], [], [3], [3], [3], [3]]
SWAPPED = [0, 2, 1, 3]  # the states, as the second dye sees them
FEWEST_FRAMES = 2.0  # in a state, for it to count as seen


class JointRates:
    def __init__(self, first: Rates, second: Rates) -> None:
        self.names = first.records.channel, second.records.channel
        self.records = records = PairRecords.of(first.records, second.records)
        self.notes = [
            f"No specific binding was detected in {name}, so this pair has no joint rates."
            for name, dye in zip(self.names, (first, second), strict=True)
            if not occurs(dye.plain, 1) or not dye.targets.detected
        ]
        if records.is_control.all() or len(records.frames) < 2:
            self.notes.append("No target was seen in both channels for two frames.")
        self.chain, self.fit = PairChain(bool(records.is_control.any())), None
        if not self.notes:
            alone = first.fit.parameters, second.fit.parameters
            starts = [self.chain.start(*alone, active) for active in (0.5, 0.95)]
            self.fit = fit_chain(records, self.chain, starts)

    def table(self, level: float) -> pd.DataFrame:
        index = pd.MultiIndex.from_tuples(
            [(*dyes, name) for dyes in (self.names, self.names[::-1]) for name in PARAMETERS],
            names=["dye", "other", "parameter"],
        )
        table, clock = pd.DataFrame(np.nan, index, COLUMNS), self.records.clock
        if self.fit is None:
            table.attrs = {"unit": clock.meaning, "notes": self.notes}
            return table
        rows = self.fit.intervals(_reported, level).reshape(2, -1, 3)
        rows[:, CONSTANTS] = clock.constant(rows[:, CONSTANTS])
        with np.errstate(divide="ignore"):
            rows[:, RATIOS] /= 1 - rows[:, RATIOS]
        seen, notes = self._frames_by_state(self.fit) >= FEWEST_FRAMES, []
        for own, known in zip(rows, (seen, seen[SWAPPED]), strict=True):
            own[[not known[states].all() for states in NEEDS]] = np.nan
        if not seen[3]:
            rows[:, PARAMETERS.index("co_occupancy"), :2] = 0
        states = "neither dye", f"only {self.names[1]}", f"only {self.names[0]}", "both dyes"
        for state in np.array(states)[~seen]:
            notes.append(f"No target was seen with {state}, so the steps from there are unknown.")
        first, second = self.records.times, self.records.second.times
        if first is not None and second is not None and (lag := np.median(abs(first - second))):
            notes.append(
                f"The two channels are exposed {lag:.2g} s apart, so the order of steps that are "
                "closer than a frame is not reliable."
            )
        table[:] = rows.reshape(-1, 3)
        return annotate(table, [self.fit], notes)

    def _frames_by_state(self, fit: ChainFit) -> np.ndarray:
        active, true, _ = np.transpose(self.chain.states)
        return np.bincount(true, active * fit.mode.moves.sum(axis=1))


def _reported(parameters: np.ndarray) -> np.ndarray:
    """(..., 2 x PARAMETERS), all as probabilities: a ratio r is r / (1 + r)."""
    rate = np.zeros((4, 4, *parameters.shape[:-1]))
    rate[tuple(np.transpose(STEPS))] = -np.log1p(-np.moveaxis(parameters[..., :10], -1, 0))
    # The steady state balances the flows into three states and sums to 1.
    balance = (rate - np.einsum("ab,ac...->ab...", np.eye(4), rate)).T
    balance[..., 0, :] = 1
    steady = np.linalg.inv(balance)[..., 0].T
    rows = []
    for k, share in ((rate, steady), (rate[SWAPPED][:, SWAPPED], steady[SWAPPED])):
        for without, along in ((k[0, 2], k[1, 3]), (k[2, 0], k[3, 1])):
            rows += [-np.expm1(-without), -np.expm1(-along), along / (without + along)]
        into, out = share * k[:, 3], k[3]
        rows += [share[2] + share[3], share[3], *into[[2, 0]] / into.sum(0)]
        rows += [*out[[1, 0]] / out.sum(0)]
    return np.stack(rows, axis=-1)


def pairs_table(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Several pairs' tables as one. Each note says which pair it is about."""
    joined = pd.concat(tables).sort_index(level=["dye", "other"], sort_remaining=False)
    notes = [f"{' and '.join(t.index[0][:2])}: {note}" for t in tables for note in t.attrs["notes"]]
    joined.attrs = {"unit": tables[0].attrs["unit"], "notes": notes}
    return joined
