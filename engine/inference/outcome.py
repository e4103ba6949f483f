"""From a fitter's parameters to a `Fit`, and from a `Fit` back to start values."""

import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from spotfuse.api.fit import Fit
from spotfuse.errors import InputError
from spotfuse.inference.evaluation import final_elbo, theta_posterior
from spotfuse.inference.optimiser import reach
from spotfuse.model import Inputs
from spotfuse.model.shared_sites import Family, background_point, families
from spotfuse.results import (
    GlobalFactor,
    build_posterior,
    coordinates,
    join_coordinates,
    summarise_images,
)

if TYPE_CHECKING:
    from spotfuse.inference.fitter import Fitter

# The guide's proximity is as narrow as exact positions would make it. Its variance is reported
# times the ratio of the spots to the exact measurements they are worth, up to this.
MOST_WIDENING = 200.0
EXCLUDED = ("below_offset", "stuck", "saturated", "extreme", "blank")


def earlier_globals(means: dict[str, Any], inputs: Inputs) -> dict[str, Tensor]:
    """The globals' parameters at an earlier fit's means."""
    found, channels = {}, inputs.usable.shape[2]
    if len(means["pi"]) != channels:
        raise InputError(f"the start has {len(means['pi'])} channels, but the data has {channels}")
    for name, value in means.items():
        family = families(inputs)[name]
        mean = torch.tensor(value, dtype=torch.float64)
        if family.limits:
            mean = mean.clamp(max=0.999 * family.limits[1])
        found[f"q_{name}"] = family.parameter(mean, torch.full_like(mean, 3))
    return found


def _factor(family: Family, parameter: Tensor) -> GlobalFactor:
    guide = family.guide(parameter)
    values = (guide.mean, guide.concentration, *(family.limits or ()))
    return GlobalFactor(*(v.cpu().numpy() if isinstance(v, Tensor) else v for v in values))


def _per_aoi_results(fitter: "Fitter") -> dict[str, np.ndarray]:
    """This rank's summaries, chunk by chunk, so that only the host holds them all."""
    q_gain, first = fitter.globals.named["q_gain"], fitter.workload.chunks[0].rows.start
    results: dict[str, Tensor] = {}
    for chunk in fitter.workload:
        inputs = chunk.inputs
        found = summarise_images(
            inputs.images,
            inputs.xy,
            inputs.usable,
            chunk.state["q_images"],
            theta_posterior(chunk, fitter.objective, fitter.globals),
            gain=float(q_gain[0].exp()),
            offset=inputs.offset,
            width_limits=inputs.priors.width_limits,
        )
        point = background_point(chunk.state["q_aois"], q_gain, inputs)
        for name, values in zip(("background_mean", "background_sd"), point, strict=True):
            found[name] = values.where(inputs.aoi_frames > 0, torch.nan)
        for name, values in found.items():
            if name not in results:
                shape = (fitter.data.shape[0], *values.shape[1:])
                results[name] = values.new_empty(shape, device="cpu")
            results[name][chunk.rows.start - first : chunk.rows.stop - first] = values
    return {name: values.numpy() for name, values in results.items()}


def summarise(fitter: "Fitter", started: float) -> Fit:
    workload, parameters, ranks = fitter.workload, fitter.globals, fitter.ranks
    elbo, elbo_se = final_elbo(workload, fitter.objective, parameters.named)
    images = {}
    for name, values in _per_aoi_results(fitter).items():
        shards = ranks.collect(values)
        images[name] = np.concatenate(shards) if len(shards) > 1 else values

    history = parameters.split(fitter.history[:, 1:].unflatten(1, (-1, 2)).to(fitter.device))
    traces = {"step": np.arange(1, fitter.passes + 1), "elbo": fitter.history[:, 0].numpy().copy()}
    factors = {}
    for name, family in parameters.families.items():
        factors[name] = _factor(family, parameters.named[f"q_{name}"])
        traces[name] = family.guide(history[f"q_{name}"]).mean.cpu().numpy()
    widening = float(reach(fitter.held_spots, MOST_WIDENING))
    narrow = factors["proximity"]
    factors["proximity"] = replace(narrow, concentration=2 + (narrow.concentration - 2) / widening)
    counts = workload.counts
    attrs = {
        "elbo": elbo,
        "elbo_se": elbo_se,
        "images": counts["images"],
        "passes": fitter.passes,
        "rival_passes": sum(ranks.share(fitter.rival_visits)) / counts["images"],
        "converged": fitter.schedule.converged and fitter.done,
        "seconds": time.perf_counter() - started,
        "seed": fitter.settings.seed,
        "backend": fitter.backend,
        "program": fitter.settings.program_name,
        "settings": fitter.settings.record(),
        "fingerprint": fitter.fingerprint,
        "proximity_widening": math.sqrt(widening),
        "offset_nodes": workload.inputs.offset.nodes,
        "offset_error": fitter.offset_error,
    }
    posterior = build_posterior(
        {name: v for name, v in images.items() if name not in ("background_mean", "background_sd")},
        factors,
        coords=join_coordinates(ranks.collect(coordinates(fitter.data))),
        background_mean=images["background_mean"],
        background_sd=images["background_sd"],
        traces=traces,
        attrs=attrs | {f"excluded_{name}": counts[name] for name in EXCLUDED},
    )
    transforms = fitter.objective.transforms.items()
    extra = {name: to(fitter.objective.extra[name]).cpu().clone() for name, to in transforms}
    return Fit(posterior, extra)
