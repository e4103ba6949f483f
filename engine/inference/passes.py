"""One pass over the data. On a GPU it replays as two graphs, with the ranks' exchange between."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from spotfuse.inference.workload import Workload
from spotfuse.kernels.blocks import cores_for_kernels
from spotfuse.model.interface import Model
from spotfuse.model.objective import PYRO_LOCK


class Replayed:
    """Runs `function` plainly the first time, which compiles its kernels, and as a graph after.

    It must read and write only tensors that stay in place. With no `device`, or after a capture
    has failed, it always runs plainly.
    """

    def __init__(self, function: Callable[[], None], device: torch.device | None) -> None:
        self.function, self.device = function, device
        self.graph: torch.cuda.CUDAGraph | None = None
        self.warm = False

    def __call__(self) -> None:
        if self.device is None or not self.warm:
            self.warm = True
            self.function()
            return
        with torch.cuda.device(self.device):
            try:
                self.graph = self.graph or self._capture()
            except RuntimeError:  # a capture runs nothing, so the plain call can take its place
                self.device = None
                return self.function()
            self.graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which collects garbage and empties the caller's memory cache.
        graph = torch.cuda.CUDAGraph()
        with PYRO_LOCK, torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.function()
            finally:
                graph.capture_end()
        return graph


class Sums:
    """Named float64 sums over chunks, in one buffer that stays in place and takes one exchange."""

    def __init__(self, device: torch.device) -> None:
        self.flat = torch.zeros(0, dtype=torch.float64, device=device)
        self.named: dict[str, Tensor] = {}

    def add_up(self, model: Model, workload: Workload) -> None:
        shares = [model.update(chunk) for chunk in workload]
        first, *rest = (torch.cat([v.flatten() for v in s.values()]) for s in shares)
        self.flat.resize_as_(first).copy_(sum(rest, first))
        views = self.flat.split([value.numel() for value in shares[0].values()])
        for (name, value), view in zip(shares[0].items(), views, strict=True):
            self.named[name] = view.view_as(value)


class Pass:
    def __init__(self, model: Model, workload: Workload) -> None:
        device, self.ranks, self.sums = workload.device, workload.ranks, Sums(workload.device)
        self.lends_cores = model.replayable and device.type == "cpu"
        graphs = model.replayable and device.type == "cuda" and not workload.streamed
        self.visit, self.move = (
            Replayed(function, device if graphs else None)
            for function in (
                partial(self.sums.add_up, model, workload),
                partial(model.update_shared, self.sums.named),
            )
        )

    def __call__(self) -> dict[str, Tensor]:
        """Move the parameters. Returns the model's sums."""
        with cores_for_kernels() if self.lends_cores else nullcontext():
            self.visit()
        self.ranks.add_up(self.sums.flat)
        self.move()
        return self.sums.named
