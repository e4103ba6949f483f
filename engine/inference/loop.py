"""The fit loop."""

import math
from dataclasses import asdict

import torch
from torch import Tensor

from spotfuse.errors import InputError
from spotfuse.inference.checkpoint import Checkpoints
from spotfuse.inference.memory import IMAGES_PER_ROUND
from spotfuse.inference.passes import Pass
from spotfuse.inference.schedule import Schedule
from spotfuse.inference.workload import Workload
from spotfuse.model.interface import Model
from spotfuse.model.settings import Settings

STANDARD_ERROR = 0.004  # nats per image, as estimated; the promise is 0.005
# Only a million draws are safe whatever a few rounds' scatter says; fewer need more rounds.
FEWEST_ROUNDS, TRUSTED_ROUNDS, MOST_ROUNDS, AMPLE_DRAWS = 2, 12, 400, 1_000_000
ELBO_STEPS = 1 << 30  # steps of the noise that no pass reaches


class Loop:
    def __init__(
        self, model: Model, workload: Workload, settings: Settings, checkpoints: Checkpoints | None
    ) -> None:
        self.model, self.workload, self.checkpoints = model, workload, checkpoints
        self.one_pass: dict[bool, Pass] = {}  # by whether it is whole
        self.visits = torch.zeros((), dtype=torch.float64, device=workload.device)  # of the passes
        self.proposal_visits = 0  # images evaluated outside the passes, on this rank
        self._unread: list[Tensor] = []
        if saved := checkpoints and checkpoints.restore():
            model.restore(saved["model"])
            self.history, self.schedule = saved["history"].clone(), Schedule(**saved["schedule"])
            self.visits += saved["visits"]
            self.proposal_visits = saved["proposal_visits"] * (workload.ranks.rank == 0)
        else:
            model.start()
            self.schedule = Schedule.plan(settings.passes, settings.max_passes, model.pacing)
            # A row for each pass: its ELBO per image, then the model's trace.
            self.history = torch.empty(0, 1 + len(model.trace()), dtype=torch.float64)

    @property
    def passes(self) -> int:
        return len(self.history) + len(self._unread)

    @property
    def done(self) -> bool:
        return self.passes >= self.schedule.end

    @property
    def elbo(self) -> float:
        return float(self.history[-1, 0]) if len(self.history) else math.nan

    def step(self) -> None:
        model, done = self.model, self.passes
        if done >= self.schedule.refine_from:
            self.schedule.note_round(done + 1, model.refine())
            self.visits += self.workload.counts["images"]
            row = torch.cat([self.history[-1, :1], model.trace().cpu()])  # the steps' last ELBO
            self.history = torch.cat([self.history, row[None]])
        else:
            if self.schedule.proposes(done):
                self.proposal_visits += sum(model.propose(chunk, done) for chunk in self.workload)
            self.workload.key[1].fill_(done)
            whole = (in_a_row := self.schedule.whole_in_a_row(done)) > 0
            if model.pace(done, self.schedule.rate(done), in_a_row):
                self.one_pass.pop(False, None)
            if whole not in self.one_pass:
                self.one_pass[whole] = Pass(model, self.workload)
            sums = self.one_pass[whole]()
            self.visits += sums["visits"]
            self._unread.append(torch.cat([sums["elbo"][None], model.trace()]))
        if self.passes % self.schedule.check_every == 0 or self.passes in (
            self.schedule.refine_from,
            self.schedule.end,
        ):
            self._review()

    def read_history(self) -> Tensor:
        if self._unread:
            rows = torch.stack(self._unread).cpu()
            rows[:, 0] /= self.workload.counts["images"]
            if not rows.isfinite().all():
                raise InputError(
                    f"the ELBO is not finite by pass {self.passes}: the model cannot explain these "
                    "images with these priors and this offset. Was that measured in the light?"
                )
            self.history, self._unread = torch.cat([self.history, rows]), []
        return self.history

    def _review(self) -> None:
        """The only reads on the host: the stopping rule, the model's checks and checkpoints."""
        self.schedule.review(self.read_history(), self.model)
        cooling_starts = 0 <= self.passes - self.schedule.cool_from < self.schedule.check_every
        if self.model.review(thorough=cooling_starts or self.passes == self.schedule.refine_from):
            self.one_pass.clear()
        if self.checkpoints and not self.done and self.checkpoints.due():
            state: dict[str, object] = {
                "model": self.model.state(),
                "schedule": asdict(self.schedule),
                "visits": float(self.visits),
            }
            state |= {"history": self.history, "proposal_visits": self.all_proposal_visits()}
            self.checkpoints.write(self.passes, state)

    def all_proposal_visits(self) -> int:
        return sum(self.workload.ranks.share(self.proposal_visits))

    def final_elbo(self) -> tuple[float, float]:
        """The mean over fresh draws, and its standard error."""
        workload, images = self.workload, self.workload.counts["images"]
        if self.model.pacing.rounds and (steps := min(self.passes, self.schedule.refine_from)) > 1:
            # The steps' ELBO is not then the whole model's, so their last two draws will do.
            last = self.read_history()[steps - 2 : steps, 0] * images
            return float(last.mean()), float(last.diff().abs() / 2)
        particles = max(1, IMAGES_PER_ROUND // (workload.aois * workload.images_per_aoi))
        rounds: list[Tensor] = []
        while True:
            workload.key[1] = ELBO_STEPS + 2 * len(rounds)
            rounds.append(torch.stack([self.model.elbo(c, particles) for c in workload]).sum())
            workload.ranks.add_up(rounds[-1])
            ample = len(rounds) * images >= AMPLE_DRAWS
            if len(rounds) >= (FEWEST_ROUNDS if ample else TRUSTED_ROUNDS):
                sd, mean = map(float, torch.std_mean(torch.stack(rounds)))
                error = sd / math.sqrt(len(rounds))
                if not error > STANDARD_ERROR * images or len(rounds) == MOST_ROUNDS:
                    return mean, error
