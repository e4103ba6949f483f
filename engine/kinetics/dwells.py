"""Dwell times as mixtures of exponentials, fitted as hidden sub-states of the chain."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from spotfuse.errors import InputError
from spotfuse.kinetics.chains import DwellChain, Mixture
from spotfuse.kinetics.fitting import ChainFit, fit_chain
from spotfuse.kinetics.outliers import few
from spotfuse.kinetics.records import Records
from spotfuse.kinetics.tables import COLUMNS, annotate
from spotfuse.kinetics.two_state import CONSTANTS, STATES, fit_two_state, occurs, plain_answer

MAX_EXPONENTIALS = 3
DWELLS_PER_EXPONENTIAL = 10  # fewer ended dwells than this cannot support a mixture

Sizes = tuple[int, int]  # unbound and bound exponentials


class DwellFits:
    """The chains of one channel with up to `exponentials` components a state, fitted on demand."""

    def __init__(self, records: Records, exponentials: int = MAX_EXPONENTIALS) -> None:
        if exponentials not in range(1, MAX_EXPONENTIALS + 1):
            raise InputError(f"exponentials must be 1, 2 or 3, not {exponentials!r}")
        self.records = records
        self.exponentials = int(exponentials)
        self.two_state = fit_two_state(records)
        self._fits = {(1, 1): self.two_state}

    @cached_property
    def sizes(self) -> Sizes:
        """The numbers of exponentials that the BIC prefers, one state at a time."""
        sizes = (1, 1)
        for state in (1, 0, 1):
            shared = [each for each in self._candidates(sizes, state) if self._shared(each, state)]
            sizes = min(shared, key=lambda each: self._bic(each, state))
        return sizes

    @property
    def best(self) -> ChainFit:
        return self._fit(self.sizes)

    def table(self, level: float) -> pd.DataFrame:
        """Every component of every fit. The other state keeps its preferred size throughout."""
        rows, notes, fits = [], [], []
        for state in (1, 0):
            candidates = self._candidates(self.sizes, state)
            lowest = min(self._bic(sizes, state) for sizes in candidates)
            for sizes in candidates:
                fits.append(self._fit(sizes))
                estimates = _components(fits[-1], sizes, state, level)
                if sizes[state] == 1:
                    estimates["k1"], remarks = plain_answer(self.two_state, state, estimates["k1"])
                    notes += remarks
                verdict = (self._bic(sizes, state) - lowest, sizes == self.sizes)
                rows += [
                    (STATES[state], sizes[state], name, *estimate, *verdict)
                    for name, estimate in estimates.items()
                ]
            if self._bic(self.sizes, state) > lowest:
                notes.append(
                    f"More exponentials would fit the {STATES[state]} dwells of only a few AOIs, "
                    "so they are not preferred."
                )
            if len(candidates) < self.exponentials:
                notes.append(
                    f"Too few {STATES[state]} dwells end for a fit of {len(candidates) + 1} "
                    f"exponentials to {CONSTANTS[state]}."
                )
        index = ["state", "exponentials", "parameter"]
        table = pd.DataFrame(rows, columns=[*index, *COLUMNS, "delta_bic", "preferred"])
        return annotate(table.set_index(index).sort_index(), fits, notes)

    def survival(self, state: int, ticks: np.ndarray) -> dict[int, np.ndarray]:
        """By number of exponentials, the share of runs of frames that outlast whole `ticks`.

        Unlike the dwells themselves, runs miss whatever comes and goes between two frames.
        """
        clock, curves = replace(self.records.clock, steps=np.ones(1)), {}
        for sizes in self._candidates(self.sizes, state):
            fit = self._fit(sizes)
            layout, here = fit.chain.layout(fit.parameters), fit.chain.is_bound == state
            stay = clock.transitions(layout.leave, layout.jump)[0][here][:, here]
            entries = fit.mode.moves[~here][:, here].sum(axis=0)
            left = [(entries @ np.linalg.matrix_power(stay, int(n))).sum() for n in ticks]
            curves[sizes[state]] = np.array(left) / entries.sum()
        return curves

    def _candidates(self, sizes: Sizes, state: int) -> list[Sizes]:
        changes = occurs(self.two_state, 0) and occurs(self.two_state, 1)
        supported = int(self.two_state.exits(state) // DWELLS_PER_EXPONENTIAL) if changes else 1
        most = max(1, min(self.exponentials, supported))
        return [_resized(sizes, state, size) for size in range(1, most + 1)]

    def _shared(self, sizes: Sizes, state: int) -> bool:
        """Whether each further component still gains without the few AOIs that gain most."""
        if sizes[state] == 1:
            return True
        fewer = _resized(sizes, state, sizes[state] - 1)
        before = self._fit(fewer).mode.by_aoi
        gains = np.sort(self._fit(sizes).mode.by_aoi - before)
        spare = few(int(min(len(gains), self.two_state.exits(1))))
        return bool(gains[: len(gains) - spare].sum() > 0) and self._shared(fewer, state)

    def _bic(self, sizes: Sizes, state: int) -> float:
        mode = self._fit(sizes).mode
        dwells = self.two_state.exits(state) + len(self.records.aois)
        return len(mode.logits) * np.log(dwells) - 2 * mode.log_likelihood

    def _fit(self, sizes: Sizes) -> ChainFit:
        if sizes not in self._fits:
            starts = [start for state in (0, 1) for start in self._starts(sizes, state)]
            self._fits[sizes] = fit_chain(self.records, DwellChain(sizes), starts)
        return self._fits[sizes]

    def _starts(self, sizes: Sizes, state: int) -> Iterator[np.ndarray]:
        """Starts from the fits made so far that differ from `sizes` in this state alone."""
        for known, fit in self._fits.items():
            if known[1 - state] != sizes[1 - state]:
                continue
            mixtures = [DwellChain(known).mixture(fit.parameters, each) for each in (0, 1)]
            options = []
            if known[state] == sizes[state] - 1:
                options = list(_grown(mixtures[state]))
            elif known[state] > sizes[state]:  # keep the commonest components
                kept = np.argsort(-mixtures[state].weight)[: sizes[state]]
                options = [Mixture(*(field[kept] for field in mixtures[state]))]
            for mixtures[state] in options:
                yield DwellChain.pack(fit.parameters[0], mixtures)


def _resized(sizes: Sizes, state: int, size: int) -> Sizes:
    return (sizes[0], size) if state else (size, sizes[1])


def _grown(mixture: Mixture) -> Iterator[Mixture]:
    """Ways to add a component: split one in two, or add a rare one that is far slower."""
    leave, weight, initial = mixture
    for parent in range(len(leave)):
        for speeds, share, start in (
            ((2, 0.5), 0.35, 0.5),
            ((6, 0.8), 0.7, 0.8),
            ((1, 0.03), 0.02, 0.3),
        ):
            grown = Mixture(
                *(np.append(field, field[parent]) for field in (leave, weight, initial))
            )
            pair = [parent, -1]
            grown.leave[pair] = 1 - (1 - min(leave[parent], 0.8)) ** np.array(speeds)
            grown.weight[pair] *= (1 - share, share)
            grown.initial[pair] *= (1 - start, start)
            yield grown


def _components(fit: ChainFit, sizes: Sizes, state: int, level: float) -> dict[str, np.ndarray]:
    """Mean, lower and upper of each constant and weight, fastest first."""
    chain = DwellChain(sizes)
    order = np.argsort(-chain.mixture(fit.parameters, state).leave)
    leave = fit.intervals(lambda at: chain.mixture(at, state).leave[..., order], level)
    weight = fit.intervals(lambda at: chain.mixture(at, state).weight[..., order], level)
    estimates = {}
    for number, constant in enumerate(fit.records.clock.constant(leave), start=1):
        estimates[f"k{number}"] = constant
        estimates[f"weight{number}"] = weight[number - 1] if len(order) > 1 else np.ones(3)
    return estimates
