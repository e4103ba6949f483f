"""The two Pyro programs under Pyro's own estimators."""

from contextlib import contextmanager
from dataclasses import replace

import pyro
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO

from spotfuse import model
from spotfuse.data import simulate
from spotfuse.model import Inputs
from spotfuse.model.cosmos.start import start_values
from spotfuse.model.settings import Settings

PROGRAMS = {"sites": (model.model, model.guide), "fused": (model.fused_model, model.fused_guide)}


def estimator(program, particles=1):
    kind = TraceEnum_ELBO if program == "sites" else Trace_ELBO
    return kind(particles, max_plate_nesting=3, vectorize_particles=particles > 1)


@contextmanager
def own_pyro_state():
    """An empty parameter store and a seeded generator, both put back afterwards."""
    with pyro.get_param_store().scope(), torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(0)
        yield


def inputs_of(data, device="cpu", height_prior="paper", **settings):
    settings["learned"] = Settings.choose(None, model="cosmos", height_prior=height_prior).learned
    usable = data.mask[:, None, None].expand(data.shape)
    tensors = (data.images, data.xy.float(), data.on_target, usable)
    noise = torch.full(data.shape[2:], 160.0, dtype=torch.float64, device=device)
    settings |= {"height_noise": noise, "find_start": start_values}
    return Inputs(*(t.to(device) for t in tensors), data.offset, **settings)


def small_inputs(device="cpu", spots=2, side=14, channels=1, frames=2, offset=90, **settings):
    """Two AOIs on target and a control."""
    data = simulate(2, 1, frames, channels, side, height=1500, offset=offset, pi=0.5, lamda=0.5)
    return inputs_of(data, device, spots=spots, **settings)


def undecided(inputs):
    """The start values, but with every pattern of spots likely enough to count."""
    parameters = {name: value.clone() for name, value in inputs.start.items()}
    parameters["q_images"][..., 2::8].clamp_(-0.5, 1.5)
    parameters["q_aois"][..., 1] += 1
    for name in parameters.keys() - {"q_images", "q_aois", "q_gain"}:
        parameters[name][..., 1] += 3
    return parameters


def some_aois(inputs, rows, parameters):
    """The inputs and parameters of the AOIs in `rows`."""
    tensors = {name: getattr(inputs, name)[rows] for name in ("xy", "on_target", "usable")}
    images = inputs.images.view(torch.int16)[rows].view(torch.uint16)
    local = {name: parameters[name][rows] for name in ("q_aois", "q_images")}
    return replace(inputs, images=images, **tensors), parameters | local


def set_parameters(parameters):
    pyro.clear_param_store()
    return {name: pyro.param(name, value.detach().clone()) for name, value in parameters.items()}


def sample_elbo(program, inputs, parameters, rounds, particles, **batches):
    """The ELBO and its gradient in each parameter, each as (rounds, ...) means over particles."""
    leaves, results = set_parameters(parameters), []
    pair = PROGRAMS[program]
    for _ in range(rounds):
        elbo = -estimator(program, particles).differentiable_loss(*pair, inputs, **batches)
        slopes = torch.autograd.grad(elbo, list(leaves.values()), materialize_grads=True)
        results.append([elbo.detach(), *slopes])
    columns = zip(["elbo", *leaves], zip(*results, strict=True), strict=True)
    return {name: torch.stack(column).cpu().double() for name, column in columns}


def disagreement(first, second):
    """For each name, the largest difference between two samples' means, in standard errors."""

    def largest(a, b):
        error = (a.var(0) / len(a) + b.var(0) / len(b)).sqrt()
        rounding = 1e-5 * b.mean(0).abs() + 1e-12  # some gradients have no noise
        return ((a.mean(0) - b.mean(0)).abs() / (error + rounding)).max().item()

    return {name: largest(first[name], second[name]) for name in first}
