"""`fit`, `Fitter` and `prepare`: options in, a model and its loop put together."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from spotfuse.api.fit import Fit
from spotfuse.data import Dataset
from spotfuse.data.camera.survey import Survey, check_one_camera
from spotfuse.errors import InputError
from spotfuse.inference.checkpoint import Checkpoints
from spotfuse.inference.device import choose_device
from spotfuse.inference.loop import Loop
from spotfuse.inference.memory import Plan, plan_chunks
from spotfuse.inference.progress import progress_bar
from spotfuse.inference.ranks import Ranks
from spotfuse.inference.workload import Workload, shard_shapes
from spotfuse.model.adaptive.model import Adaptive
from spotfuse.model.cosmos.model import Cosmos
from spotfuse.model.cosmos.start import start_values
from spotfuse.model.inputs import Inputs
from spotfuse.model.settings import Priors, Settings
from spotfuse.results.outcome import posterior_of
from spotfuse.version import __version__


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

    device      "cpu" or "cuda". The default is a GPU, if its kernels agree with the reference.
    memory      The device's budget in bytes. Data that exceeds it streams through in chunks.
    checkpoint  A folder to save progress in, and to resume from.
    overwrite   Discard a checkpoint of other data or settings, which is otherwise an error.
    sharded     `data` is this rank's run of AOIs, in torch.distributed's default group.
    settings    Those of `spotfuse.model.settings.Settings`, such as `priors`, `spots`, `passes`.
    """

    @_own_modes()
    def __init__(
        self,
        data: Dataset,
        device: str | torch.device | None = None,
        seed: int = 0,
        *,
        memory: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        sharded: bool = False,
        **settings: Any,
    ) -> None:
        self._started = time.perf_counter()
        if not isinstance(data, Dataset):
            raise InputError(f"data must be a Dataset, such as spotfuse.load gives: {type(data)}")
        self.data, self.settings = data, Settings.choose(data.priors, seed=seed, **settings)
        model = {"adaptive": Adaptive, "cosmos": Cosmos}[self.settings.model]
        ranks = Ranks(sharded)
        self.choice = choose_device(device, ranks)
        device = self.choice.device
        others = sum(shape[0] for shape in shard_shapes(data, ranks)[1:]) * (ranks.rank == 0)
        calibration, gain = None, {}
        if model.calibrates:
            survey = Survey(data, ranks.share, ranks.rank)
            calibration = survey.calibration(self.settings.crosstalk)
            gain = {"known_gain": survey.gain, "known_gain_error": survey.gain_error}
        else:
            check_one_camera(data)
        with ranks.together():
            sizes = memory, others, calibration.bytes_per_pixel if calibration else 0
            plan = plan_chunks(data, model.footprint(self.settings), device, *sizes)
        self.workload = Workload(data, self.settings.seed, device, plan, ranks, calibration)
        self.workload.change(**gain)
        self.model, checkpoints = model(self.workload, self.settings), None
        if checkpoint is not None:
            identity: dict[str, Any] = {
                "data set": self.workload.fingerprint,
                "version": __version__,
            }
            identity |= {
                "start": None,
                "crosstalk": None,
                **self.settings.record(),
                **self.model.identity(),
            }
            checkpoints = Checkpoints(Path(checkpoint), identity, self.workload, overwrite)
        self.loop = Loop(self.model, self.workload, self.settings, checkpoints)
        self._result: Fit | None = None

    @property
    def done(self) -> bool:
        return self.loop.done

    @property
    def passes(self) -> int:
        return self.loop.passes

    @property
    def elbo(self) -> float:
        """A recent pass's single draw of the ELBO, in nats per image. Reading it costs nothing."""
        return self.loop.elbo

    @_own_modes()
    def step(self) -> None:
        """One pass: visit every image once, and move every parameter."""
        if self.done:
            raise RuntimeError("the fit has finished; call result()")
        self._result = None
        self.loop.step()

    @_own_modes()
    def result(self) -> Fit:
        """The posterior as it stands. When sharded, rank 0 gets all and the others their own."""
        if self._result is None:
            settings, workload = self.settings, self.workload
            attrs = {
                "seed": settings.seed,
                "model": settings.model,
                "program": settings.program_name,
            }
            attrs |= {"backend": self.choice.describe(workload.ranks.size)}
            posterior = posterior_of(self.loop, self.data, attrs | {"settings": settings.record()})
            posterior.attrs["seconds"] = time.perf_counter() - self._started
            self._result = Fit(posterior, self.model.objective.extra_values())
        return self._result


def fit(
    data: Dataset,
    device: str | torch.device | None = None,
    seed: int = 0,
    *,
    callback: Callable[[Fitter], object] | None = None,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Fit the adaptive model, or cosmos. It starts from the data, stops by itself and is silent.

    `callback(fitter)` runs after every pass, and `progress=True` shows a progress bar. `Fitter`
    lists the other options.
    """
    with progress_bar(progress) as show:
        fitter = Fitter(data, device, seed, **options)
        while not fitter.done:
            fitter.step()
            show(fitter.loop)
            if callback:
                callback(fitter)
        return fitter.result()


def prepare(
    data: Dataset,
    device: str | torch.device | None = None,
    *,
    priors: Priors | Mapping[str, float] | None = None,
    **settings: Any,
) -> Inputs:
    """Screened images and a compressed offset, to call a model and guide with under stock SVI.

    They stay on the data's device unless another is given. `settings` are `spots` and the choice
    of priors, as for `fit`.
    """
    device = choose_device(device or data.images.device).device
    plan = Plan(data.shape[0], streamed=False)
    workload = Workload(data, 0, device, plan, Ranks(sharded=False))
    Cosmos(workload, Settings.choose(data.priors, priors, model="cosmos", **settings))
    return replace(workload.inputs, key=None, index=None, find_start=start_values)
