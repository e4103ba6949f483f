"""The model's own kernels on a few records, for `kernels.self_check`. A CPU is their reference."""

from collections.abc import Iterator

import torch
from torch import Tensor

from spotfuse.kernels import Offset
from spotfuse.kernels.guide import empty_guide
from spotfuse.model.cosmos import updates
from spotfuse.model.cosmos.compact import draw_parents
from spotfuse.model.inputs import Inputs
from spotfuse.model.interface import Chunk
from spotfuse.model.optimiser import Globals
from spotfuse.model.variables import GLOBALS, VARIABLES

AOIS = 33  # one more than a warp


def results(device: torch.device, backend: str) -> Iterator[tuple[str, Tensor]]:
    generator, shape = torch.Generator().manual_seed(0), (AOIS, 1, 1)
    backend = "numba" if backend == "reference" else backend

    def normal(*size: int) -> Tensor:
        return torch.randn(*size, generator=generator, dtype=torch.float64, device="cpu").to(device)

    usable, key = normal(*shape) > -1, torch.tensor([7, 3], device=device)
    pixels, xy = normal(*shape, 14, 14), normal(*shape, 2).float()
    inputs = Inputs(pixels, xy, normal(AOIS) > -9, usable, Offset(90), key=key)
    rows = {f"q_{n}": normal(*[1] * (VARIABLES[n].scope == "channel"), 2) for n in GLOBALS}
    shared, guide = Globals(inputs, rows), empty_guide(shape, 2, device).copy_(normal(*shape, 18))
    chunk = Chunk(range(AOIS), inputs, {"q_aois": normal(*shape, 2), "q_images": guide})

    leaves = [each.clone().requires_grad_() for each in (shared.values, chunk.state["q_aois"])]
    parents = draw_parents(leaves[0], leaves[1], inputs, AOIS, backend)
    slopes = torch.autograd.grad(parents, leaves, normal(*parents.shape).float())
    yield from (("draw_parents", each) for each in (parents, *slopes))
    shared.step(slopes[0] / 100, backend)
    yield "step of the globals", shared.last_step
    updates.step_backgrounds(chunk, slopes[1], rows["q_gain"], guide.new_tensor(0.3), backend)
    yield "step of the backgrounds", chunk.state["q_aois"] - leaves[1]
    logit, step = guide.new_tensor([[0.5], [0.1]])
    yield "follow_proximity", updates.follow_proximity(guide, logit, step, usable, backend)
