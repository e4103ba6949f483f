"""What is measured once the guide is fitted: the ELBO, and p(theta | image)."""

import math
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor

from spotfuse.inference.chunks import Chunk
from spotfuse.inference.objective import Objective, site_log_prob
from spotfuse.inference.optimiser import Globals
from spotfuse.inference.preparation import Workload
from spotfuse.kernels import keyed_gamma, theta_probs

STANDARD_ERROR = 0.004  # nats per image, as estimated; the promise is 0.005
IMAGES_PER_ROUND = 4000  # small data sets are repeated up to this many
# Only a million draws are safe whatever a few rounds' scatter says; fewer need more rounds.
FEWEST_ROUNDS, TRUSTED_ROUNDS, MOST_ROUNDS, AMPLE_DRAWS = 3, 12, 400, 1_000_000
THETA_DRAWS = 128
SITE_THETA_DRAWS = 64
# Steps of the noise that no pass reaches.
ELBO_STEPS, THETA_STEPS, GLOBAL_STEP = 1 << 30, 1 << 31, 3 << 30


def final_elbo(
    workload: Workload, objective: Objective, shared: dict[str, Tensor]
) -> tuple[float, float]:
    """The mean over fresh draws, and its standard error."""
    total_images = workload.aois * workload.images_per_aoi
    particles = 1 if objective.own else max(1, IMAGES_PER_ROUND // total_images)
    rounds: list[Tensor] = []

    def share(chunk: Chunk) -> Tensor:
        # Asking for a gradient picks the kernel that the passes ran: no second one is compiled.
        guide = chunk.state["q_images"].detach().requires_grad_()
        with torch.set_grad_enabled(objective.fused):
            parameters = shared | chunk.state | {"q_images": guide}
            return objective.elbo(chunk, parameters, particles).detach()

    while True:
        workload.key[1] = ELBO_STEPS + 2 * len(rounds)
        rounds.append(torch.stack([share(chunk) for chunk in workload]).sum())
        workload.ranks.add_up(rounds[-1])
        ample = len(rounds) * workload.counts["images"] >= AMPLE_DRAWS
        if len(rounds) >= (FEWEST_ROUNDS if ample else TRUSTED_ROUNDS):
            sd, mean = map(float, torch.std_mean(torch.stack(rounds)))
            error = sd / math.sqrt(len(rounds))
            if not error > STANDARD_ERROR * workload.counts["images"] or len(rounds) == MOST_ROUNDS:
                return mean, error


def global_draws(parameters: Globals, key: Tensor, count: int) -> dict[str, Tensor]:
    """(count, ...) of each global."""
    key, draws = torch.stack([key[0], key.new_tensor(GLOBAL_STEP)]), {}
    for number, (name, family) in enumerate(parameters.families.items()):
        value = parameters.named[f"q_{name}"]
        guide = family.guide(value.expand(count, *value.shape))
        noise = keyed_gamma(torch.stack(guide.gamma_shapes()), key, number)
        draws[name] = guide.from_unit_gammas(noise.unbind())
    return draws


def theta_posterior(chunk: Chunk, objective: Objective, parameters: Globals) -> Tensor:
    """log p(theta | image), as (aoi, frame, channel, K + 1)."""
    inputs = chunk.inputs
    assert inputs.key is not None
    if not objective.fused:
        total = inputs.number(0.0)
        for draw in range(SITE_THETA_DRAWS):
            inputs.key[1] = THETA_STEPS + draw
            with objective.supplying(chunk, parameters.named | chunk.state):
                probs = theta_from_sites(objective.model, objective.guide, inputs)
            if probs is None:  # a user's program over the fused kernel
                break
            total = total + probs
        else:
            return (total / SITE_THETA_DRAWS).log().float()
    inputs.key[1] = THETA_STEPS
    draws = global_draws(parameters, inputs.key, THETA_DRAWS)
    return theta_probs(
        chunk.state["q_images"],
        inputs.side,
        proximity=draws["proximity"],
        pi=draws["pi"],
        lamda=draws["lamda"],
        key=inputs.key,
        on_target=inputs.on_target[:, None, None],
        index=inputs.index,
    ).log()


def theta_from_sites(model: Any, guide: Any, inputs: Any) -> Tensor | None:
    """p(theta | image) for one draw from the guide, whatever the model's priors are."""
    with EnumMessenger(first_available_dim=-4):
        guide_trace = poutine.trace(guide).get_trace(inputs)
        trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(inputs)
    if "theta" not in trace.nodes:
        return None
    axis = trace.nodes["theta"]["infer"]["_enumerate_dim"]

    def follows_theta(name: str, site: Any) -> bool:
        shape = getattr(site.get("fn"), "batch_shape", ())
        return name == "theta" or (len(shape) >= -axis and shape[axis] > 1)

    joint = sum(
        site_log_prob(site) for name, site in trace.nodes.items() if follows_theta(name, site)
    )
    enumerated = [s for s in guide_trace.nodes.values() if "_enumerate_dim" in s.get("infer", ())]
    probs = (torch.as_tensor(joint).log_softmax(axis) + sum(map(site_log_prob, enumerated))).exp()
    probs = probs.movedim(axis, -1).flatten(0, -5).sum(0)
    probs[..., 1:] *= inputs.on_target[:, None, None, None]  # exactly 0, not merely 1e-300
    return probs
