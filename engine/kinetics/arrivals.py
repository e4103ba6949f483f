"""Time to first binding: ka, kns and the active fraction."""

from dataclasses import replace

import numpy as np
import pandas as pd

from spotfuse.kinetics.chains import FirstBindingChain
from spotfuse.kinetics.fitting import ChainFit, fit_chain
from spotfuse.kinetics.records import Records
from spotfuse.kinetics.tables import COLUMNS, annotate
from spotfuse.kinetics.two_state import NOT_DETECTED, fit_two_state, occurs

PARAMETERS = ("ka", "kns", "active_fraction", "initially_bound")
WAITING = np.array([0, 1])
FREE = FirstBindingChain(lasting=False)
# Gains in nats that pass a likelihood-ratio test at 5%, with two and with three more parameters.
NEEDS_KNS, NEEDS_FREEDOM = 3.0, 3.9


class FirstBinding:
    """The fit of one channel, summed exactly over each molecule's time of first binding."""

    def __init__(self, records: Records, targets: Records) -> None:
        self.records = records
        self._two_state = fit_two_state(targets)
        self.chain = FirstBindingChain(lasting=True)
        self.fit = self._fit(self.chain)
        self._free = self._fit(FREE)
        if _gain(self._free, self.fit) > NEEDS_FREEDOM:
            self.chain, self.fit = FREE, self._free
        if not records.is_control.any():
            self._drop_kns_if_all_alike()

        # (aoi, frame) chance that a target has not been bound yet.
        self.waiting = self.fit.probability(WAITING)[~records.is_control]
        arrivals = (self.waiting[:, 0] - self.waiting[:, -1]).sum()
        self.seen = occurs(self._two_state, 0) and occurs(self._two_state, 1) and arrivals >= 0.5

    def table(self, level: float) -> pd.DataFrame:
        estimates = self.fit.intervals(self.chain.reported, level)
        # The free chain is never ruled out, so its intervals count too, unless all the frames
        # show one kind of molecule, in which case they would only repeat the prior.
        if self.chain.nonspecific or not self.chain.lasting:
            alternative = self._free.intervals(FREE.reported, level)
            estimates[:, 1] = np.minimum(estimates[:, 1], alternative[:, 1])
            estimates[:, 2] = np.maximum(estimates[:, 2], alternative[:, 2])
        estimates[:2] = self.records.clock.constant(estimates[:2])
        if not occurs(self._two_state, 1) or (1 - self.waiting[:, 0]).sum() < 0.5:
            estimates[3, :2] = 0  # none starts bound, so only the upper limit comes from the data
        notes = []
        if not self.seen:
            estimates[:3] = np.nan
            why = "No first binding was seen" if self._two_state.records.detected else NOT_DETECTED
            notes.append(f"{why}, so ka, kns and active_fraction are unknown.")
        elif not self.chain.nonspecific:
            estimates[1], estimates[2, 2] = np.nan, 1
            notes.append("All targets first bind alike, so kns is unknown and ka includes it.")
        elif estimates[2, 2] - estimates[2, 1] > 0.5:
            notes.append("The data barely separate ka, kns and active_fraction: all are rough.")
        table = pd.DataFrame(estimates, pd.Index(PARAMETERS, name="parameter"), COLUMNS)
        return annotate(table, [self.fit], notes)

    def curve(self) -> pd.DataFrame:
        """The share of targets bound at least once by each frame, as seen and as fitted."""
        clock = self.records.clock
        layout = self.chain.layout(self.fit.parameters)
        survival = (1 - layout.leave[WAITING]) ** (clock.elapsed[:, None] / clock.tick)
        fitted = 1 - survival @ layout.initial[0, WAITING]
        columns = {
            "frame": self.records.frames,
            f"elapsed_{clock.unit}s": clock.elapsed,
            "observed": 1 - self.waiting.mean(axis=0),
            "fitted": fitted if self.seen else np.nan,
        }
        return pd.DataFrame(columns)

    def _fit(self, chain: FirstBindingChain) -> ChainFit:
        _, kon, koff = self._two_state.parameters
        starts = [
            chain.start(1 - (1 - kon) ** (speed / active), active, kon / active**0.5, koff)
            for active in (0.15, 0.5, 0.95)
            for speed in (0.1, 1, 10)
        ]
        return fit_chain(self.records, chain, starts)

    def _drop_kns_if_all_alike(self) -> None:
        """When one exponential describes every target, only the prior would split ka from kns."""
        chain = replace(self.chain, nonspecific=False)
        fit = self._fit(chain)
        if _gain(self.fit, fit) > NEEDS_KNS:
            return
        active, _, upper = fit.intervals(chain.reported, 0.95)[2]
        if active > 0.9 and (upper > 0.99 or (1 - upper) * len(self.records.aois) < 1):
            self.chain, self.fit = chain, fit


def _gain(larger: ChainFit, smaller: ChainFit) -> float:
    return larger.mode.log_likelihood - smaller.mode.log_likelihood
