"""How fast to step at each pass, and when to stop.

Under a falling rate everything stops moving, converged or not. So convergence is judged at the
full rate, and a cool-down of fixed length then averages out the noise.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from spotfuse.model.interface import Model, Pacing

RATE = 1 / 3
WARM_UP = 3
COOL_DOWN_SHARE = 0.55  # of a fixed number of passes
ROUNDS_SHARE = 1 / 3  # likewise, for a model that has rounds


@dataclass
class Schedule:
    cool_from: int
    refine_from: int  # the steps end here, and the model's rounds begin
    end: int
    open_ended: bool
    check_every: int
    whole: int | None
    closing: int
    converged: bool = False  # the steps
    settled: bool = True  # the rounds

    @classmethod
    def plan(cls, passes: int | None, max_passes: int, pacing: Pacing) -> "Schedule":
        end = passes or max_passes
        rounds = int(end * ROUNDS_SHARE) if pacing.rounds else 0
        steps = end - (rounds if passes else min(rounds, pacing.rounds))
        cool_from = int(steps * (1 - COOL_DOWN_SHARE) + 0.5)
        if passes is None:
            cool_from = max(cool_from, steps - pacing.cool_down)
        return cls(
            cool_from,
            steps,
            end,
            passes is None,
            pacing.check_every,
            pacing.whole,
            pacing.closing,
            settled=not pacing.rounds,
        )

    def note_round(self, done: int, settled: bool) -> None:
        self.settled = settled
        if settled and self.open_ended:
            self.end = done

    def rate(self, done: int) -> float:
        pair = done // 2 * 2  # an antithetic pair cancels its noise only at one rate
        rate = RATE * min(1.0, (pair + 2) / WARM_UP)
        # Falling like 1 / t weighs the cool-down's draws about alike.
        cooled = max(pair - self.cool_from, 0) / max(self.refine_from - self.cool_from, 1)
        return rate * (math.sqrt(1 - cooled) / (1 + 4 * cooled))

    def whole_in_a_row(self, done: int) -> int:
        """0 if a pass visits only some images. The first few visit all, one more pair, and the last
        few, which start with a pair."""
        if self.whole is None or done < self.whole:
            return done + 1
        closing = done - (self.refine_from + 1 - self.closing) // 2 * 2
        if closing >= 0:
            return closing + 1
        return done % 2 + 1 if done // 2 == self.check_every else 0

    def proposes(self, done: int) -> bool:
        """At the first check, at 3, 9... times that, and once the noise has begun to fall."""
        if done < self.cool_from:
            return any(done == self.check_every * 3**power for power in range(14))
        return (
            self.check_every
            <= done
            == self.cool_from + (self.refine_from - self.cool_from) // 10 * 2
        )

    def review(self, history: Tensor, model: Model) -> None:
        """Given a row for every pass so far: its ELBO per image, then the model's trace."""
        done = len(history)
        fewest, cool_down, window, elbo_rise, rounds, _, closing = model.pacing
        if self.converged or not fewest <= done <= self.cool_from:
            return
        earlier, later = history[-2 * window :].unflatten(0, (2, window))
        change, jitter = later.mean(0) - earlier.mean(0), (later[2:] - later[:-2]).std(0)
        flat = bool(change[0] < elbo_rise + jitter[0] / math.sqrt(window / 2))
        self.converged = flat and model.is_still(later.mean(0)[1:], change[1:], jitter[1:])
        if self.converged and self.open_ended:
            self.cool_from, self.refine_from = done, min(done + cool_down, self.refine_from)
            self.end, self.closing = min(self.refine_from + rounds, self.end), closing
