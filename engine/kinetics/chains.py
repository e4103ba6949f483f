"""The hidden chains. Every parameter is a probability with a Beta prior.

A chain turns parameters (..., P) into a `Layout`. Leading axes are a batch, so that one call
gives all the finite differences that the fit needs.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

JEFFREYS = (0.5, 0.5)


class Layout(NamedTuple):
    initial: np.ndarray  # (..., 2, state): for a target, and for a control
    leave: np.ndarray  # (..., state): chance of leaving within one tick
    jump: np.ndarray  # (..., state, next): where a molecule that leaves goes


class Chain(Protocol):
    @property
    def is_bound(self) -> np.ndarray:
        """(state,) 0 or 1; for a pair of dyes, the first's times 2 plus the second's."""

    @property
    def prior(self) -> np.ndarray:
        """(P, 2) Beta concentrations."""

    def layout(self, parameters: np.ndarray) -> Layout: ...

    def __hash__(self) -> int: ...


class Mixture(NamedTuple):
    """The dwell times of one state, bound or unbound. Each field is (..., component)."""

    leave: np.ndarray
    weight: np.ndarray  # share of the dwells that begin
    initial: np.ndarray  # share of the molecules found in this state in the first frame


@dataclass(frozen=True)
class DwellChain:
    """Unbound and bound dwells alternate, and each is a mixture of exponentials.

    `sizes` counts the unbound and the bound components: (1, 1) is the two-state chain. The first
    frame has its own distribution, so a record need not start at equilibrium.
    """

    sizes: tuple[int, int]

    @property
    def is_bound(self) -> np.ndarray:
        return np.repeat([0, 1], self.sizes)

    @property
    def prior(self) -> np.ndarray:
        rows = [JEFFREYS]
        for size in self.sizes:
            dirichlet = [(0.5, 0.5 * rest) for rest in range(size - 1, 0, -1)]
            rows += [JEFFREYS] * size + dirichlet * 2
        return np.array(rows)

    def mixture(self, parameters: np.ndarray, state: int) -> Mixture:
        size, first = self.sizes[state], 1 + state * (3 * self.sizes[0] - 2)
        own = parameters[..., first : first + 3 * size - 2]
        leave, weight, initial = np.split(own, [size, 2 * size - 1], axis=-1)
        return Mixture(leave, shares(weight), shares(initial))

    @staticmethod
    def pack(starts_bound: float, mixtures: list[Mixture]) -> np.ndarray:
        """The parameters that `mixture` reads back."""
        parts = [np.array([starts_bound])]
        for leave, weight, initial in mixtures:
            parts += [leave, _sticks(weight), _sticks(initial)]
        return np.concatenate(parts)

    def layout(self, parameters: np.ndarray) -> Layout:
        unbound, bound = self.mixture(parameters, 0), self.mixture(parameters, 1)
        starts_bound = parameters[..., :1]
        initial = np.concatenate(
            [(1 - starts_bound) * unbound.initial, starts_bound * bound.initial], axis=-1
        )
        weight = np.concatenate([unbound.weight, bound.weight], axis=-1)
        return Layout(
            np.stack([initial, initial], axis=-2),
            np.concatenate([unbound.leave, bound.leave], axis=-1),
            weight[..., None, :] * (self.is_bound[:, None] != self.is_bound),
        )


class ControlledChain:
    """The two-state chain, beside false events that targets and controls have alike.

    States 0 and 1 are a target's unbound and bound ones, and 2 its false event. A control has
    states 3 and 4. The parameters are those of the two-state chain, then the same for false events.
    """

    is_bound = np.array([0, 1, 1, 0, 1])
    prior = np.array([JEFFREYS] * 6)

    def layout(self, parameters: np.ndarray) -> Layout:
        starts_bound, kon, koff, starts_false, kns, ends = np.moveaxis(parameters, -1, 0)
        binding, false = np.log1p(-kon), np.log1p(-kns)
        jump, initial = np.zeros((*kon.shape, 5, 5)), np.zeros((*kon.shape, 2, 5))
        jump[..., [1, 2, 3, 4], [0, 0, 4, 3]] = 1
        jump[..., 0, 1:3] = shares((binding / (binding + false))[..., None])
        initial[..., 0, [1, 2, 0]] = shares(np.stack([starts_bound, starts_false], -1))
        initial[..., 1, [4, 3]] = shares(starts_false[..., None])
        return Layout(
            initial, np.stack([-np.expm1(binding + false), koff, ends, kns, ends], -1), jump
        )


@dataclass(frozen=True)
class FirstBindingChain:
    """Active and inactive molecules wait for their first binding; what follows is a nuisance.

    States 0 and 1 wait, at ka + kns and at kns. Later frames still say whether a doubtful event
    was real, so a molecule then joins one of two chains, states 2 to 4 or 5 to 7. Each has a
    brief and a long bound state, since with only one the brief first events would be discounted.
    """

    # True: active molecules join the first chain, and inactive ones the second, which binds at
    # kns. False: its rate, and the odds with which each kind joins either chain, are free.
    lasting: bool
    nonspecific: bool = True  # False fixes kns at 0

    @property
    def is_bound(self) -> np.ndarray:
        return np.array([0, 0, 1, 1, 0, 1, 1, 0])

    @property
    def prior(self) -> np.ndarray:
        # kns / (ka + kns) leans to 0: otherwise one exponential fits as well with none active.
        return np.array([JEFFREYS, (0.5, 4.0), *[JEFFREYS] * (8 if self.lasting else 11)])

    def start(self, first: float, active: float, kon: float, koff: float) -> np.ndarray:
        fast, slow = 1 - (1 - koff) ** 2, koff / 2
        values = [first, 0.1, active, 0.05, 0.9, fast, slow, 0.6, 0.6, kon, kon / 10, 0.9, 0.1]
        return np.array(values[: len(self.prior)])

    def reported(self, parameters: np.ndarray) -> np.ndarray:
        """(..., 4): ka and kns as chances per tick, active fraction, share bound at the start."""
        log_stay, share = np.log1p(-parameters[..., 0]), parameters[..., 1] * self.nonspecific
        ka, kns = -np.expm1(log_stay * (1 - share)), -np.expm1(log_stay * share)
        return np.stack([ka, kns, parameters[..., 2], parameters[..., 3]], axis=-1)

    def layout(self, parameters: np.ndarray) -> Layout:
        first, _, active, starts_bound, starts_in_first, *later = np.moveaxis(parameters, -1, 0)
        kns = self.reported(parameters)[..., 1]
        if self.lasting:
            later += [kns, np.ones_like(kns), np.zeros_like(kns)]
        fast, slow, brief_first, brief_second, kon_first, kon_second, *joins_first = later

        jump = np.zeros((*kns.shape, 8, 8))
        jump[..., [2, 3, 5, 6], [4, 4, 7, 7]] = 1
        jump[..., 4, 2:4] = shares(brief_first[..., None])
        jump[..., 7, 5:7] = shares(brief_second[..., None])

        def arrival(in_first: np.ndarray) -> np.ndarray:
            return (
                in_first[..., None] * jump[..., 4, :] + (1 - in_first[..., None]) * jump[..., 7, :]
            )

        jump[..., 0, :], jump[..., 1, :] = map(arrival, joins_first)

        target = starts_bound[..., None] * arrival(starts_in_first)
        target[..., :2] = (1 - starts_bound[..., None]) * shares(active[..., None])
        # A control starts bound as often as its own balance of binding and release says.
        balance = kns * (brief_second / fast + (1 - brief_second) / slow)
        control = (balance / (1 + balance))[..., None] * jump[..., 1, :]
        control[..., 1] = 1 / (1 + balance)
        leave = np.stack([first, kns, fast, slow, kon_first, fast, slow, kon_second], axis=-1)
        return Layout(np.stack([target, control], axis=-2), leave, jump)


def shares(sticks: np.ndarray) -> np.ndarray:
    """Stick-breaking: (..., n - 1) probabilities to (..., n) shares that sum to 1."""
    one = np.ones((*sticks.shape[:-1], 1))
    left = np.concatenate([one, np.cumprod(1 - sticks, axis=-1)], axis=-1)
    return left * np.concatenate([sticks, one], axis=-1)


def _sticks(shares: np.ndarray) -> np.ndarray:
    return (shares / shares[::-1].cumsum()[::-1])[:-1]
