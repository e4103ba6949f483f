"""The fit loop."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spotfuse.api.fit import Fit
from spotfuse.data import Dataset
from spotfuse.errors import InputError
from spotfuse.inference import rivals
from spotfuse.inference.checkpoint import Checkpoints
from spotfuse.inference.memory import plan_chunks
from spotfuse.inference.objective import Objective
from spotfuse.inference.optimiser import Globals, adam_step, follow, step_chunk
from spotfuse.inference.outcome import earlier_globals, summarise
from spotfuse.inference.preparation import Workload
from spotfuse.inference.ranks import Ranks
from spotfuse.inference.replay import Replayed
from spotfuse.inference.schedule import CHECK_EVERY, Schedule
from spotfuse.inference.settings import (
    MAX_PASSES,
    Program,
    Settings,
    choose_device,
    describe_backend,
)
from spotfuse.kernels import Offset
from spotfuse.kernels.threads import cores_for_kernels
from spotfuse.model import Priors
from spotfuse.model.shared_sites import families
from spotfuse.model.start import global_start, local_start, tallies
from spotfuse.version import __version__

GAIN_CHANGE = 0.1  # the offset's rule is measured again when the log gain has moved this far


@contextmanager
def _own_modes() -> Iterator[None]:
    """A fit needs autograd and full precision, whatever mode its caller is in."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            # Not torch.device("cpu"), under which as_tensor would move CUDA tensors to the host.
            stack.enter_context(torch._C.DisableTorchFunction())
        yield


class Fitter:
    """A fit that its caller drives: `while not fitter.done: fitter.step()`, then `result()`.

    device      "cpu" or "cuda". The default is a GPU if there is one that Triton supports.
    seed        0 to 2^32 - 1. One seed gives the same bits on one machine.
    spots       K, the most spots in an image: 1 to 4.
    priors      `Priors`, or a mapping that changes some of the data's own.
    height_prior  "paper", or "learned", which finds dimmer spots.
    program     "fused", "sites", or your own (model, guide), each called with `Inputs`.
    passes      Run exactly this many, with the schedule stretched to suit.
    max_passes  Cool down and stop by this many, converged or not.
    start       An earlier `Fit` whose globals to start from.
    memory      The device's budget in bytes. Data that exceeds it streams through in chunks.
    checkpoint  A folder to save progress in, and to resume from.
    overwrite   Discard a checkpoint of other data or settings, which is otherwise an error.
    sharded     `data` is this rank's run of AOIs, in torch.distributed's default group.
    """

    @_own_modes()
    def __init__(
        self,
        data: Dataset,
        device: str | torch.device | None = None,
        seed: int = 0,
        *,
        spots: int = 2,
        priors: Priors | Mapping[str, float] | None = None,
        height_prior: str = "paper",
        program: str | Program = "fused",
        passes: int | None = None,
        max_passes: int = MAX_PASSES,
        start: Fit | None = None,
        memory: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        sharded: bool = False,
    ) -> None:
        self._started = time.perf_counter()
        if not isinstance(data, Dataset):
            raise InputError(f"data must be a Dataset, such as spotfuse.load gives: {type(data)}")
        self.settings = Settings.choose(
            data.priors,
            priors,
            start,
            seed=seed,
            spots=spots,
            height_prior=height_prior,
            program=program,
            passes=passes,
            max_passes=max_passes,
        )
        self.data, self.device, self.ranks = data, choose_device(device), Ranks(sharded)
        self.backend = describe_backend(self.device)
        if self.ranks.size > 1:
            self.backend += f" in each of {self.ranks.size} ranks"
        others = sum(self.ranks.collect(data.shape[0])[1:])
        with self.ranks.together():
            plan = plan_chunks(data, self.settings, self.device, memory, others)
        self.workload = Workload(data, self.settings, self.device, plan, self.ranks)
        self.fingerprint = self.ranks.fingerprint(self.workload.digests, data.offset)
        self.objective = Objective(program, self.workload.aois, self.device)
        self.schedule = Schedule.plan(self.settings.passes, self.settings.max_passes)

        self.passes = 0
        self.rival_visits = 0  # images evaluated outside the passes, on this rank
        self._pace = torch.zeros(2, dtype=torch.float32, device=self.device)
        # The ELBO, `follow`'s two counts and, once a pass has sized it, the shared gradients.
        self._totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        self._moments: dict[str, Tensor] = {}
        self._unread: list[Tensor] = []
        self._result: Fit | None = None
        means = self.settings.start
        inherited = earlier_globals(means, self.workload.inputs) if means else {}
        self._checkpoints, saved = None, None
        if checkpoint is not None:
            identity: dict[str, Any] = {"data set": self.fingerprint, "version": __version__}
            identity |= self.settings.record() | {"start": means}
            self._checkpoints = Checkpoints(
                Path(checkpoint), identity, self.workload.aois, self.ranks, overwrite
            )
            saved = self._checkpoints.restore(self.workload.chunks, self.device)
        if saved:
            self._resume(saved)
        else:
            self._start(inherited)

    @property
    def done(self) -> bool:
        return self.passes >= self.schedule.end

    @property
    def cooling(self) -> bool:
        return self.passes >= self.schedule.cool_from

    @property
    def elbo(self) -> float:
        """A recent pass's single draw of the ELBO, in nats per image. Reading it costs nothing."""
        return float(self.history[-1, 0]) if len(self.history) else float("nan")

    @property
    def held_spots(self) -> Tensor:
        """The last pass's `follow` counts, over all ranks."""
        return self._totals[1:3]

    @_own_modes()
    def step(self) -> None:
        """One pass: visit every image once, and move every parameter."""
        if self.done:
            raise RuntimeError("the fit has finished; call result()")
        self._result = None
        if self.schedule.tries_rivals(self.passes):
            for chunk in self.workload:
                self.rival_visits += rivals.challenge(chunk, self.globals, self.passes)
        self.workload.key[1].fill_(self.passes)
        rate, reach = self.schedule.pace(self.passes)
        self._pace[0].fill_(rate)
        # Only the fused kernel's gradient in the proximity is quiet enough for long steps.
        self._pace[1].fill_(reach if self.objective.fused else 1.0)
        mostly_kernels = self.objective.fused and self.device.type == "cpu"
        with cores_for_kernels() if mostly_kernels else nullcontext():
            self._visit_images()
        self.ranks.add_up(self._totals)
        self._move_globals()
        self._unread.append(torch.cat([self._totals[:1], self.globals.values.flatten()]))
        self.passes += 1
        if self.passes % CHECK_EVERY == 0 or self.done:
            self._review()

    @_own_modes()
    def result(self) -> Fit:
        """The posterior as it stands. When sharded, rank 0 gets all and the others their own."""
        if self._result is None:
            self._read_history()
            self._result = summarise(self, self._started)
        return self._result

    def _start(self, inherited: dict[str, Tensor]) -> None:
        workload, counts = self.workload, []
        gain = float(inherited["q_gain"][0].exp()) if inherited else workload.rough_gain
        for chunk in workload:
            chunk.state |= local_start(chunk.inputs, gain)
            counts.append(tallies(chunk.inputs, chunk.state["q_images"]).cpu())
        totals = torch.cat(self.ranks.share(torch.cat(counts))).sum(0).to(self.device)
        start = global_start(totals, gain, workload.inputs)
        for name, value in inherited.items():  # their widths belong to the earlier data
            start[name][..., 0] = value[..., 0]
        self.globals = Globals(families(workload.inputs), start)
        self.history = torch.empty(0, 1 + self.globals.values.numel(), dtype=torch.float64)
        self._checked_log_gain = float(start["q_gain"][0])
        self.use_offset(workload.rule_for(gain))

    def _shared_state(self) -> dict[str, Any]:
        offset = self.workload.inputs.offset
        return {
            "globals": {name: value.clone() for name, value in self.globals.named.items()},
            "last_step": self.globals.last_step,
            "history": self.history,
            "schedule": asdict(self.schedule),
            "offset": (offset.nodes, offset.error, self._checked_log_gain),
            "extra": self.objective.extra,
            "moments": self._moments,
            "rival_visits": sum(self.ranks.share(self.rival_visits)),
        }

    def _resume(self, saved: dict[str, Any]) -> None:
        start, self.objective.extra, self._moments = (
            {name: value.to(self.device, copy=True) for name, value in saved[part].items()}
            for part in ("globals", "extra", "moments")
        )
        self.globals = Globals(families(self.workload.inputs), start)
        self.globals.last_step.copy_(saved["last_step"])
        self.history, self.schedule = saved["history"].clone(), Schedule(**saved["schedule"])
        self.passes = len(self.history)
        self.rival_visits = saved["rival_visits"] if self.ranks.rank == 0 else 0
        nodes, error, self._checked_log_gain = saved["offset"]
        self.use_offset(self.data.offset.with_nodes(nodes, error))

    def use_offset(self, offset: Offset) -> None:
        """Sum the offset by this rule from now on, unless its error is found too large."""
        self.workload.use_offset(offset)
        self.offset_error = offset.error
        capturable = (
            self.device.type == "cuda" and self.objective.fused and not self.workload.streamed
        )
        # With no cycle through them, a finished fit's memory and graphs are freed at once.
        weak = weakref.proxy(self)
        self._visit_images = Replayed(lambda: weak._visit(), self.device if capturable else None)
        self._move_globals = Replayed(lambda: weak._move(), self.device if capturable else None)

    def _visit(self) -> None:
        """Step each chunk, and leave the ELBO and the shared parameters' gradients in `_totals`."""
        shared, shares = self.globals.named, []
        for chunk in self.workload:
            held = follow(chunk, self.globals)
            elbo, gradients = self.objective.gradients(chunk, shared)
            step_chunk(chunk, gradients, shared["q_gain"], self._pace)
            pieces = [elbo, held, *(gradients[name] for name in (*shared, *self.objective.extra))]
            shares.append(torch.cat([piece.flatten().double() for piece in pieces]))
            del gradients
        self._totals.resize_as_(shares[0]).copy_(sum(shares[1:], shares[0]))

    def _move(self) -> None:
        values = [self.globals.values, *self.objective.extra.values()]
        ours, *theirs = self._totals[3:].split([value.numel() for value in values])
        self.globals.step(ours.view(-1, 2), self.held_spots, self._pace)
        for (name, value), gradient in zip(self.objective.extra.items(), theirs, strict=True):
            moments = self._moments.setdefault(name, value.new_zeros(2, *value.shape))
            adam_step(
                value, gradient.view_as(value).to(value.dtype), moments, self.passes, self._pace
            )

    def _read_history(self) -> None:
        if self._unread:
            rows, self._unread = torch.stack(self._unread).cpu(), []
            rows[:, 0] /= self.workload.counts["images"]
            if not rows.isfinite().all():
                raise InputError(
                    f"the ELBO is not finite by pass {self.passes}: the model cannot explain these "
                    "images with this offset and these priors"
                )
            self.history = torch.cat([self.history, rows])

    def _review(self) -> None:
        """The only reads on the host: the stopping rule, the offset's error and checkpoints."""
        self._read_history()
        values = self.history[:, 1:].unflatten(1, (-1, 2))
        self.schedule.review(self.history[:, 0], values, self.held_spots, self.globals)
        log_gain = float(values[-1, 0, 0])
        cooling_starts = 0 <= self.passes - self.schedule.cool_from < CHECK_EVERY
        if abs(log_gain - self._checked_log_gain) > GAIN_CHANGE or cooling_starts or self.done:
            self._checked_log_gain = log_gain
            self._measure_offset(float(values[-1, 0, 0].exp()))
        if self._checkpoints and not self.done and self._checkpoints.due(self.workload.chunks):
            self._checkpoints.write(self.passes, self._shared_state(), self.workload.chunks)

    def _measure_offset(self, gain: float) -> None:
        """The rule only ever grows, since each change compiles a kernel."""
        current = self.workload.inputs.offset
        rule = self.workload.rule_for(gain, current.nodes)
        if rule.nodes != current.nodes:
            self.use_offset(rule)
        self.offset_error = rule.error


def fit(
    data: Dataset,
    device: str | torch.device | None = None,
    seed: int = 0,
    *,
    callback: Callable[[Fitter], object] | None = None,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Fit the cosmos model. It starts from the data, stops by itself and prints nothing.

    `callback(fitter)` runs after every pass, and `progress=True` shows a progress bar. `Fitter`
    lists the other options.
    """
    from spotfuse.inference.progress import progress_bar

    with progress_bar(progress) as show:
        fitter = Fitter(data, device, seed, **options)
        while not fitter.done:
            fitter.step()
            show(fitter)
            if callback:
                callback(fitter)
        return fitter.result()
