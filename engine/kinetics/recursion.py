"""The forward-backward recursion, for a block of AOIs that share one chain."""

import math

import numpy as np
from numba import njit

# Added to every message, so that a ruled-out state neither goes denormal nor overflows its partner.
FLOOR = 1e-100


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def forward_backward(
    evidence: np.ndarray,  # (frame, 2, aoi): likelihood of the image if unbound, and if bound
    bound: np.ndarray,  # (state,): 0 or 1
    initial: np.ndarray,  # (state, aoi)
    transition: np.ndarray,  # (kind of step, state, next state)
    kind: np.ndarray,  # (frame - 1,): the kind of each step
    smooth: bool,
    belief: np.ndarray,  # out (frame, state, aoi): given all frames if smooth, else those so far
    log_likelihood: np.ndarray,  # zeros in, out (aoi,)
    by_initial: np.ndarray,  # out (state, aoi): gradient of log_likelihood
    by_transition: np.ndarray,  # zeros in, out (kind, state, next state, aoi): likewise
    scratch: np.ndarray,  # (frame + state + 1, aoi); allocating here would slow compilation
) -> None:
    """AOIs are the innermost loop throughout, so that each loop is one vector operation."""
    frames, states, aois = belief.shape
    rescale, message, product = scratch[:frames], scratch[frames:-1], scratch[-1]

    for n in range(aois):
        product[n] = 1.0
    for f in range(frames):
        for n in range(aois):
            rescale[f, n] = 0.0
        for j in range(states):
            for n in range(aois):
                belief[f, j, n] = initial[j, n] if f == 0 else 0.0
            for i in range(states if f else 0):
                chance = transition[kind[f - 1], i, j]
                if chance > 0:
                    for n in range(aois):
                        belief[f, j, n] += chance * belief[f - 1, i, n]
            state = bound[j]
            for n in range(aois):
                belief[f, j, n] *= evidence[f, state, n]
                rescale[f, n] += belief[f, j, n]
        for n in range(aois):
            product[n] *= rescale[f, n]
            rescale[f, n] = 1.0 / rescale[f, n]
        for j in range(states):
            for n in range(aois):
                belief[f, j, n] = belief[f, j, n] * rescale[f, n] + FLOOR
        for n in range(aois):
            if product[n] < FLOOR or f == frames - 1:  # one logarithm serves many frames
                log_likelihood[n] += math.log(product[n])
                product[n] = 1.0

    for j in range(states):
        for n in range(aois):
            message[j, n] = 1.0
    ahead = by_initial  # evidence from frame f on; at f = 0 that is the gradient itself
    for f in range(frames - 1, -1, -1):
        for j in range(states):
            if smooth:
                for n in range(aois):
                    belief[f, j, n] *= message[j, n]
            state = bound[j]
            for n in range(aois):
                ahead[j, n] = message[j, n] * evidence[f, state, n] * rescale[f, n]
                message[j, n] = FLOOR
        for i in range(states if f else 0):
            step = kind[f - 1]
            for j in range(states):
                chance = transition[step, i, j]
                if chance > 0:
                    for n in range(aois):
                        message[i, n] += chance * ahead[j, n]
                        by_transition[step, i, j, n] += belief[f - 1, i, n] * ahead[j, n]
