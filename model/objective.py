"""Run a Pyro program on one chunk, without Pyro's parameter store or torch's generator."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import TraceEnum_ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import constraints, transform_to

from spotfuse.errors import InputError
from spotfuse.kernels import keyed_gamma, sum_to
from spotfuse.model.distributions import FromGammas
from spotfuse.model.inputs import Inputs
from spotfuse.model.interface import Chunk
from spotfuse.model.settings import Program

PYRO_LOCK = threading.RLock()  # Pyro's stack of handlers is process-wide
FIRST_SITE_DRAW = 1000  # the kernel numbers an image's draws from 0


class Supply(Messenger):
    """The outermost handler: it supplies parameters and draws, and shares out the global sites."""

    def __init__(
        self, objective: "Objective", chunk: Chunk, parameters: dict[str, Tensor], at_means: bool
    ) -> None:
        super().__init__()
        self.objective, self.chunk, self.parameters = objective, chunk, parameters
        self.draw, self.at_means = FIRST_SITE_DRAW, at_means

    def _process_message(self, msg: Any) -> None:
        msg["stop"] = True
        super()._process_message(msg)

    def _pyro_param(self, msg: Any) -> None:
        name = msg["name"]
        transform = transform_to(msg["kwargs"].get("constraint", constraints.real))
        if name not in self.parameters:
            self.parameters[name] = self.objective.add_extra(name, msg["args"][1:], transform)
        msg["value"] = transform(self.parameters[name])

    def _pyro_sample(self, msg: Any) -> None:
        rows = self.chunk.rows
        local = any(frame.name == "aois" for frame in msg["cond_indep_stack"])
        if not local and len(rows) < self.objective.aois:
            msg["scale"] = msg["scale"] * (len(rows) / self.objective.aois)
        distribution, key = msg["fn"], self.chunk.inputs.key
        if msg["value"] is None and isinstance(distribution, FromGammas) and key is not None:
            each = [shape.expand(distribution.batch_shape) for shape in distribution.gamma_shapes()]
            shapes = torch.stack(each, -1)
            index = None
            if local:
                first = rows.start * (shapes.numel() // len(rows))
                index = torch.arange(first, first + shapes.numel(), device=key.device).view_as(
                    shapes
                )
            draws = keyed_gamma(shapes, key, self.draw, index)
            msg["value"] = distribution.from_unit_gammas(draws.unbind(-1))
            # As in the kernel, the guide's density is differentiated through its draw alone.
            msg["fn"] = distribution.detached()
            self.draw += 1
        elif msg["value"] is None and self.at_means and distribution.has_rsample:
            with suppress(NotImplementedError):  # torch's draws would differ between devices
                msg["value"] = distribution.mean


class Objective:
    """The ELBO of a program. `extra` holds the parameters that a user's own program adds."""

    def __init__(
        self, program: Program, aois: int, device: torch.device, fused: bool, own: bool
    ) -> None:
        self.program, self.aois, self.device, self.fused, self.own = (
            program,
            aois,
            device,
            fused,
            own,
        )
        self.extra: dict[str, Tensor] = {}
        self.transforms: dict[str, Callable[[Tensor], Tensor]] = {}

    def add_extra(self, name: str, start: tuple[Any, ...], transform: Any) -> Tensor:
        if name not in self.extra:
            if not start:
                raise InputError(f"pyro.param({name!r}) needs a start value")
            value = start[0]() if callable(start[0]) else start[0]
            self.extra[name] = transform.inv(value.detach().to(self.device)).clone()
        self.transforms[name] = transform
        return self.extra[name].detach().requires_grad_(torch.is_grad_enabled())

    def extra_values(self) -> dict[str, Tensor]:
        return {name: to(self.extra[name]).cpu().clone() for name, to in self.transforms.items()}

    @contextmanager
    def supplying(
        self, chunk: Chunk, parameters: dict[str, Tensor], at_means: bool = False
    ) -> Iterator[None]:
        with PYRO_LOCK, Supply(self, chunk, parameters, at_means):
            if not self.own:
                yield
                return
            # A user's other distributions draw from torch's generator, which we borrow.
            assert chunk.inputs.key is not None
            cards = [self.device.index] if self.device.type == "cuda" else []
            seed = hash((*chunk.inputs.key.tolist(), chunk.rows.start)) % 2**63
            with torch.random.fork_rng(cards):
                for generator in (
                    torch.default_generator,
                    *(torch.cuda.default_generators[i] for i in cards),
                ):
                    generator.manual_seed(seed)
                yield

    def elbo(
        self,
        chunk: Chunk,
        parameters: dict[str, Tensor],
        particles: int = 1,
        extra: tuple[Any, ...] = (),
    ) -> Tensor:
        """The chunk's share of the ELBO. Parameters that the program adds join `parameters`.
        A fused program also takes the `extra` arguments."""
        program, inputs = self.program, chunk.inputs
        if particles > 1:
            assert inputs.index is not None
            turns = torch.arange(particles, device=self.device).view(-1, 1, 1, 1)
            inputs = replace(
                inputs, index=inputs.index + turns * self.aois * inputs.index[0].numel()
            )
            program = (_in_particles(program[0], particles), _in_particles(program[1], particles))
        with self.supplying(chunk, parameters):
            if self.fused:
                total = _trace_elbo(*program, inputs, *extra)
                return total / particles if particles > 1 else total
            estimator = TraceEnum_ELBO(max_plate_nesting=4, strict_enumeration_warning=False)
            if torch.is_grad_enabled():
                return -estimator.differentiable_loss(*program, inputs)
            return inputs.xy.new_tensor(
                -estimator.loss(*program, inputs) / particles, dtype=torch.float64
            )

    def gradients(
        self, chunk: Chunk, given: dict[str, Tensor], unused: list[str], *extra: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The ELBO and its slopes, which are 0 for the `unused` variables' parameters."""
        leaves = {name: value.detach().requires_grad_() for name, value in given.items()}
        with torch.enable_grad():
            elbo = self.elbo(chunk, leaves, extra=extra)
            found = torch.autograd.grad(elbo, list(leaves.values()), allow_unused=True)
        gradients = dict(zip(leaves, found, strict=True))
        for name, leaf in leaves.items():
            if name.removeprefix("q_") in unused or (gradients[name] is None and name not in given):
                gradients[name] = torch.zeros_like(leaf)
            if gradients[name] is None:
                raise InputError(
                    f"the program does not use the parameter {name}, from which the posterior is "
                    "read: build its guide on spotfuse.model.guide"
                )
            if name not in given and leaf.ndim >= 3 and len(chunk.rows) < self.aois:
                raise InputError(
                    f"the parameter {name} spans the AOIs, so this program needs all of them in "
                    "one process's memory at once"
                )
        return elbo.detach(), gradients


def _in_particles(function: Callable[..., Any], particles: int) -> Callable[..., Any]:
    def repeated(inputs: Inputs) -> None:
        with pyro.plate("particles", particles, dim=-4):
            function(inputs)

    return repeated


def sample_sites(trace: Any) -> dict[str, Any]:
    nodes: dict[str, Any] = poutine.util.prune_subsample_sites(trace).nodes
    return {name: site for name, site in nodes.items() if site["type"] == "sample"}


def site_log_prob(site: Any) -> Tensor:
    values = site["fn"].log_prob(site["value"])
    return scale_and_mask(values, mask=site["mask"])


def _trace_elbo(model: Any, guide: Any, *arguments: Any) -> Tensor:
    """Trace_ELBO for a reparameterised guide, less the host reads that would stop a CUDA graph."""
    guide_trace = poutine.trace(guide).get_trace(*arguments)
    model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(*arguments)
    terms = []
    for sign, trace in ((1, model_trace), (-1, guide_trace)):
        for site in sample_sites(trace).values():
            if not isinstance(site["fn"], pyro.distributions.Delta):
                term, weight = site_log_prob(site), sign * site["scale"]
                terms.append((term if weight == 1 else term * weight).flatten())
    return sum_to(torch.cat(terms))
