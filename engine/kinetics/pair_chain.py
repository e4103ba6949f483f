"""The chain of two dyes on one target, and the evidence that it sees."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from spotfuse.kinetics.chains import JEFFREYS, Layout, shares
from spotfuse.kinetics.records import Records

# The scheme's states are numbered in binary: 0 empty, 2 the first dye, 1 the second, 3 both.
# Its steps, as (from, to): each dye's kon without and with the other, then its koff likewise.
STEPS = ((0, 2), (1, 3), (2, 0), (3, 1), (0, 1), (2, 3), (1, 0), (3, 2), (0, 3), (3, 0))
# False events follow the same scheme, but neither dye's depend on the other's.
FALSE_STEPS = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 5])


@dataclass(frozen=True)
class PairRecords(Records):
    """The first dye's records, beside the second's of the same AOIs and frames."""

    second: Records

    @classmethod
    def of(cls, first: Records, second: Records) -> "PairRecords":
        first, second = first.since(second.frames[0]), second.since(first.frames[0])
        first = first.only(np.isin(first.aois, second.aois))
        first = replace(first, clock=replace(first.clock, continuous=True), cautions=[])
        return cls(**vars(first), second=second.only(np.isin(second.aois, first.aois)))

    @cached_property
    def blocks(self) -> list[tuple[slice, np.ndarray]]:
        """The likelihoods (16, 1, frame, aoi) of the scheme's last state and this one."""
        blocks = []
        for (rows, one), (_, two) in zip(super().blocks, self.second.blocks, strict=True):
            both = one.reshape(2, 1, 2, 1, -1) * two.reshape(1, 2, 1, 2, -1)
            blocks.append((rows, both.reshape(16, *one.shape[1:])))
        return blocks


@dataclass(frozen=True)
class PairChain:
    """A state is (active, the scheme's state of specific binding, its state of false events).

    Controls and inactive targets have false events only. The parameters are each step's chance
    in one tick, 3 of the first frame's state and the active share. With controls there follow 6
    for the steps of false events and 3 for their first state.
    """

    controlled: bool

    @cached_property
    def states(self) -> list[tuple[int, int, int]]:
        every = product((1, 0), range(4), range(4 if self.controlled else 1))
        return [(a, true, false) for a, true, false in every if not true & (false if a else 3)]

    @property
    def is_bound(self) -> np.ndarray:
        return np.array([true | false for _, true, false in self.states])

    @property
    def prior(self) -> np.ndarray:
        return np.array([JEFFREYS] * (23 if self.controlled else 14))

    def start(self, first: np.ndarray, second: np.ndarray, active: float) -> np.ndarray:
        """Independent dyes, from the parameters of each one's `ControlledChain` or two states."""
        own, rare = np.r_[first[1:3], second[1:3]], [min(first[1], second[1]) / 20] * 2
        values = [*own.repeat(2), *rare, 0.5, 0.4, 0.5, active]
        if self.controlled:
            values += [*first[4:], *second[4:], min(first[4], second[4]) / 20, 0.02, 0.98, 0.5, 0.9]
        return np.array(values)

    def layout(self, parameters: np.ndarray) -> Layout:
        hazard, size = -np.log1p(-parameters), len(self.states)
        where = {state: number for number, state in enumerate(self.states)}
        flow = np.zeros((*parameters.shape[:-1], size, size))
        for (active, true, false), (step, (old, new)) in product(where, enumerate(STEPS)):
            here = where[active, true, false]
            if true == old and (to := where.get((active, new, false))) is not None:
                flow[..., here, to] = hazard[..., step]
            if false == old and (to := where.get((active, true, new))) is not None:
                flow[..., here, to] = hazard[..., 14 + FALSE_STEPS[step]]

        initial = np.zeros((*parameters.shape[:-1], 2, size))
        bound, unspecific = shares(parameters[..., 10:13]), shares(parameters[..., 20:23])
        for true, false in product(range(4), range(unspecific.shape[-1])):
            chance = parameters[..., 13] * bound[..., true] * unspecific[..., false]
            initial[..., 0, where[1, true, false & ~true]] += chance
            initial[..., 1, where[0, 0, false]] = unspecific[..., false]
        initial[..., 0, :] += (1 - parameters[..., 13:14]) * initial[..., 1, :]
        total = flow.sum(axis=-1).clip(1e-300)
        return Layout(initial, -np.expm1(-total.clip(max=30)), flow / total[..., None])
