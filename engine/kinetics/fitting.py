"""Fit a chain to likelihood ratios, with every path summed out, and put intervals on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import starmap
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import betaincinv, expit, logit, ndtri, stdtrit

from spotfuse.kernels.blocks import side_by_side
from spotfuse.kernels.chain.maths import Edge
from spotfuse.kernels.chain.operator import forward_backward
from spotfuse.kinetics.chains import Chain
from spotfuse.kinetics.records import Records

LOGIT_LIMIT = 25.0
MAX_ITERATIONS = 300
NEGLIGIBLE = 0.01  # a lower limit below this share of the mean only repeats the prior
TOLERANCE = 1e-3  # on the gradient, in nats per sd


class Sweep(NamedTuple):
    """The recursion's results for one block of AOIs."""

    rows: slice
    filtered: np.ndarray  # (frame, state, aoi): given the frames so far
    smoothed: np.ndarray  # (state, frame, aoi): given them all
    scale: np.ndarray  # (frame, aoi): each frame's likelihood, given the earlier ones
    by_initial: np.ndarray  # (state, aoi): the log likelihood's gradient
    by_transition: np.ndarray  # (kind, state, next, aoi): likewise


class Point(NamedTuple):
    """The log posterior density of the parameters' logits, and what comes with it."""

    logits: np.ndarray  # (P,)
    log_likelihood: float  # over that of nothing ever being bound
    by_aoi: np.ndarray  # (aoi,) each molecule's share of it, up to a constant
    log_density: float
    gradient: np.ndarray  # (P,)
    scores: np.ndarray  # (aoi, P) each molecule's share of the likelihood's gradient
    information: np.ndarray  # (P, P) as if the paths had been seen
    moves: np.ndarray  # (state, next) expected counts over all steps


@cache
def _possible(chain: Chain) -> np.ndarray:
    """(state, next) moves that a step of any length can make, or the first frame from state 0."""
    initial, _, jump = chain.layout(np.full(len(chain.prior), 0.5))
    possible = np.linalg.matrix_power(jump + np.eye(len(jump)), len(jump)) > 0
    possible[0] |= initial.any(axis=0)
    return possible


def _sweeper(
    records: Records, chain: Chain, initial: np.ndarray, transition: np.ndarray
) -> Callable[[slice, np.ndarray], Sweep]:
    """What sweeps each of `records.blocks`."""
    bound, states, possible = chain.is_bound.tolist(), len(chain.is_bound), _possible(chain)
    looks = max(bound) + 1
    edges = [Edge(a, looks * bound[a] + bound[b], b) for a, b in np.argwhere(possible).tolist()]
    kind = torch.tensor([0, *records.clock.kind + 1], dtype=torch.int32, device="cpu")

    def sweep(rows: slice, evidence: np.ndarray) -> Sweep:
        # The first frame has a kind of step to itself, out of state 0.
        chances = np.zeros((1 + len(transition), states, states, evidence.shape[-1]))
        chances[0, 0] = initial[records.is_control[rows].astype(int)].T
        chances[1:] = transition[..., None]
        given = torch.from_numpy(evidence), edges, torch.from_numpy(chances[:, possible]), kind
        paths = forward_backward(*given, slopes=True, groups=[edge.to for edge in edges])
        scale, belief, by_edge, smoothed = (each.numpy() for each in paths[:4])
        slopes = np.zeros(chances.shape)
        slopes[:, possible] = by_edge
        return Sweep(rows, belief[1:, 0], smoothed, scale, slopes[0, 0], slopes[1:])

    return sweep


def evaluate(records: Records, chain: Chain, logits: np.ndarray) -> Point:
    layout = chain.layout(_neighbours(logits))
    initial, initial_slope = _value_and_slope(layout.initial)
    transition, slope = _value_and_slope(records.clock.transitions(layout.leave, layout.jump))
    slope = slope.reshape(len(logits), transition.size)

    by_aoi = np.empty(len(records.aois))
    scores = np.empty((len(records.aois), len(logits)))
    sweeper = _sweeper(records, chain, initial, transition)

    def add_up(block: tuple[slice, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        sweep = sweeper(*block)
        by_aoi[sweep.rows] = np.log(sweep.scale).sum(axis=0)
        is_control = records.is_control[sweep.rows]
        by_start = np.stack([~is_control, is_control])[:, None] * sweep.by_initial
        scores[sweep.rows] = (
            slope @ sweep.by_transition.reshape(transition.size, len(is_control))
            + np.tensordot(initial_slope, by_start, 2)
        ).T
        return by_start.sum(axis=-1), sweep.by_transition.sum(axis=-1)

    parts = side_by_side(add_up, records.blocks, torch.device("cpu"))
    by_initial, by_transition = (np.sum(each, axis=0) for each in zip(*parts, strict=True))

    a, b = chain.prior.T
    chance = expit(logits)
    log_prior = -a @ np.logaddexp(0, -logits) - b @ np.logaddexp(0, logits)
    gradient = scores.sum(axis=0) + a - (a + b) * chance
    # Sum over moves of count x (slope / chance)^2, where count = chance x gradient.
    slopes = np.hstack([initial_slope.reshape(len(logits), -1), slope])
    chances, gradients = np.append(initial, transition), np.append(by_initial, by_transition)
    weights = np.divide(gradients, chances, out=np.zeros_like(chances), where=chances > 0)
    information = (slopes * weights) @ slopes.T + np.diag((a + b) / 4)
    moves = (by_transition * transition).sum(axis=0)
    log_likelihood = by_aoi.sum() - records.never_bound
    log_density = log_likelihood + log_prior
    return Point(logits, log_likelihood, by_aoi, log_density, gradient, scores, information, moves)


def fit_chain(records: Records, chain: Chain, starts: Sequence[np.ndarray]) -> "ChainFit":
    """Climb from the best of `starts` by BFGS."""
    candidates = [evaluate(records, chain, logit(start.clip(1e-9, 1 - 1e-4))) for start in starts]
    first = max(candidates, key=lambda candidate: candidate.log_density)
    # logits = first + scale @ z, so that the curvature in z starts near the identity.
    scale = np.linalg.cholesky(np.linalg.inv(first.information))

    def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
        point = evaluate(records, chain, first.logits + scale @ z)
        return -point.log_density, -point.gradient @ scale

    options = {"gtol": TOLERANCE, "maxiter": MAX_ITERATIONS}
    found = minimize(loss, np.zeros(len(scale)), jac=True, method="BFGS", options=options)
    mode = evaluate(records, chain, first.logits + scale @ found.x)
    return ChainFit(records, chain, mode, found.success)


@dataclass(frozen=True)
class ChainFit:
    records: Records
    chain: Chain
    mode: Point
    converged: bool

    @property
    def parameters(self) -> np.ndarray:
        return _chances(self.mode.logits)

    @cached_property
    def transition(self) -> np.ndarray:
        """(kind of step, state, next)."""
        layout = self.chain.layout(self.parameters)
        return self.records.clock.transitions(layout.leave, layout.jump)

    @cached_property
    def covariance(self) -> np.ndarray:
        """Of the logits, from the curvature at the mode, so it counts doubt about the paths."""
        step = 1e-4
        shifted = self.mode.logits + step * np.eye(len(self.mode.logits))
        gradients = np.array([evaluate(self.records, self.chain, at).gradient for at in shifted])
        curvature = (self.mode.gradient - gradients) / step
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        return (vectors / values.clip(min=1e-2)) @ vectors.T

    def exits(self, state: int) -> float:
        """The expected number of dwells in this state (1 is bound) that are seen to end."""
        here = self.chain.is_bound == state
        return float(self.mode.moves[here][:, ~here].sum())

    def sweeps(self) -> Iterator[Sweep]:
        initial = self.chain.layout(self.parameters).initial
        return starmap(
            _sweeper(self.records, self.chain, initial, self.transition), self.records.blocks
        )

    def probability(self, states: np.ndarray) -> np.ndarray:
        """(aoi, frame) chance, given all frames, of being in one of `states`."""
        blocks = [sweep.smoothed[states].sum(axis=0).T for sweep in self.sweeps()]
        return np.concatenate(blocks).clip(0, 1)

    def bound_probability(self) -> np.ndarray:
        return self.probability(np.flatnonzero(self.chain.is_bound))

    def intervals(self, quantity: Callable[[np.ndarray], np.ndarray], level: float) -> np.ndarray:
        """(R, 3) mean, lower and upper of `quantity`, which maps (..., P) to R probabilities.

        Each is the Beta distribution whose logit has the fitted mode and variance. With certain
        frames and like molecules that is the exact posterior, however few the events.
        """
        values = quantity(_neighbours(self.mode.logits)).clip(1e-15, 1 - 1e-15)
        mean, (_, slope) = values[0], _value_and_slope(logit(values))
        response = self.covariance @ slope  # (P, R)
        variance = (slope * response).sum(axis=0).clip(min=1e-12)
        tail, molecules = (1 - level) / 2, len(self.mode.scores)
        if molecules > 1:
            # Molecules that differ more than chance allows add their excess, at Student's t.
            between = molecules * (self.mode.scores @ response).var(axis=0, ddof=1)
            widening = (stdtrit(molecules - 1, tail) / ndtri(tail)) ** 2
            variance += (between - variance).clip(min=0) * widening
        a, b = 1 / (variance * (1 - mean)), 1 / (variance * mean)
        lower, upper = betaincinv(a, b, tail), betaincinv(a, b, 1 - tail)
        lower[lower < NEGLIGIBLE * mean] = 0
        return np.stack([mean, np.minimum(lower, mean), np.maximum(upper, mean)], axis=-1)


_DIFFERENCE = 1e-4


def _chances(logits: np.ndarray) -> np.ndarray:
    return expit(logits.clip(-LOGIT_LIMIT, LOGIT_LIMIT))


def _neighbours(logits: np.ndarray) -> np.ndarray:
    """(2 P + 1, P) parameters: the point, then each logit nudged up, then each nudged down."""
    nudges = _DIFFERENCE * np.eye(len(logits))
    return _chances(np.vstack([logits, logits + nudges, logits - nudges]))


def _value_and_slope(at_neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    up, down = np.split(at_neighbours[1:], 2)
    return at_neighbours[0], (up - down) / (2 * _DIFFERENCE)
