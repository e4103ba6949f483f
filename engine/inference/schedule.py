"""How fast to step at each pass, and when to stop.

Under a falling rate everything stops moving, converged or not. So convergence is judged at the
full rate, and a cool-down of fixed length then averages out the noise.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from spotfuse.model.interface import Model

CHECK_EVERY = 10  # passes between reads on the host
RATE = 1 / 3
WARM_UP = 6
FEWEST_AT_FULL_RATE = 70
COOL_DOWN = 110
COOL_DOWN_SHARE = 0.55  # of a fixed number of passes
FIRST_PROPOSALS = 10
# From one window of passes to the next, the ELBO may rise by this many nats per image.
WINDOW, ELBO_RISE = 20, 0.02


@dataclass
class Schedule:
    cool_from: int
    end: int
    open_ended: bool
    converged: bool = False

    @classmethod
    def plan(cls, passes: int | None, max_passes: int) -> "Schedule":
        end = passes or max_passes
        cool_from = int(end * (1 - COOL_DOWN_SHARE) + 0.5)
        if passes is None:
            cool_from = max(cool_from, end - COOL_DOWN)
        return cls(cool_from, end, open_ended=passes is None)

    def rate(self, done: int) -> float:
        pair = done // 2 * 2  # an antithetic pair cancels its noise only at one rate
        rate = RATE * min(1.0, (pair + 2) / WARM_UP)
        # Falling like 1 / t weighs the cool-down's draws about alike.
        cooled = max(pair - self.cool_from, 0) / (self.end - self.cool_from)
        return rate * (math.sqrt(1 - cooled) / (1 + 4 * cooled))

    def proposes(self, done: int) -> bool:
        """At 10, 30, 90... passes, and once more when the noise has begun to fall."""
        if done < self.cool_from:
            return any(done == FIRST_PROPOSALS * 3**power for power in range(14))
        return FIRST_PROPOSALS <= done == self.cool_from + (self.end - self.cool_from) // 10 * 2

    def review(self, history: Tensor, model: Model) -> None:
        """Given a row for every pass so far: its ELBO per image, then the model's trace."""
        done, patience = len(history), model.patience
        if self.converged or not patience * FEWEST_AT_FULL_RATE <= done <= self.cool_from:
            return
        earlier, later = history[-2 * WINDOW :].unflatten(0, (2, WINDOW))
        change, jitter = later.mean(0) - earlier.mean(0), (later[2:] - later[:-2]).std(0)
        flat = bool(change[0] < ELBO_RISE + jitter[0] / math.sqrt(WINDOW / 2))
        self.converged = flat and model.is_still(later.mean(0)[1:], change[1:], jitter[1:])
        if self.converged and self.open_ended:
            self.cool_from, self.end = done, min(done + patience * COOL_DOWN, self.end)
