"""From a fit loop, as it stands, to the posterior."""

import hashlib
import json
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from spotfuse.data import Dataset
from spotfuse.inference.loop import Loop
from spotfuse.inference.ranks import Ranks
from spotfuse.results.cameras import in_own_counts
from spotfuse.results.diagnostics import find_problems
from spotfuse.results.factors import GlobalFactor
from spotfuse.results.images import summarise_images
from spotfuse.results.posterior import build_posterior, coordinates, join_coordinates


def _per_aoi_results(loop: Loop, aois: int) -> dict[str, np.ndarray]:
    """Chunk by chunk, so that only the host holds them all. Rank 0 gets every rank's."""
    first, results = loop.workload.chunks[0].rows.start, {}
    for number, chunk in enumerate(loop.workload):
        inputs, (guide, theta_log_probs, others) = chunk.inputs, loop.model.summarise(chunk)
        tensors = inputs.images, inputs.xy, inputs.usable, guide, theta_log_probs
        camera = loop.model.camera._replace(offset=inputs.offset_of(lambda v: v.flatten(0, 2)))
        found = summarise_images(*tensors, camera, inputs.priors.width_limits)
        for maps in loop.workload.maps[number : number + 1]:
            found |= {name: torch.from_numpy(values) for name, values in maps.items()}
        for name, values in (found | others).items():
            if name not in results:
                results[name] = values.new_empty((aois, *values.shape[1:]), device="cpu")
            results[name][chunk.rows.start - first : chunk.rows.stop - first] = values
    shards = {name: loop.workload.ranks.collect(each.numpy()) for name, each in results.items()}
    return {
        name: np.concatenate(each) if len(each) > 1 else each[0] for name, each in shards.items()
    }


def _factor(guide: Any) -> GlobalFactor:
    values = (getattr(guide, name, None) for name in ("mean", "concentration", "low", "high"))
    return GlobalFactor(*(v.cpu().numpy() if isinstance(v, Tensor) else v for v in values))


def _doubts(posterior: xr.Dataset, data: Dataset, ranks: Ranks) -> str:
    """As JSON. Each rank checks its own AOIs, and the first to raise a doubt words it."""
    doubts: dict[tuple[str, str | None], dict[str, Any]] = {}
    for shard in ranks.share(find_problems(posterior.isel(aoi=slice(data.shape[0])), data)):
        for each in shard:
            doubts.setdefault((each.kind, each.channel), each._asdict())
    return json.dumps(list(doubts.values()))


def _aoi_places(data: Dataset, ranks: Ranks) -> str:
    """Names the molecules, whatever the mask, frames or offset: by their places or first images."""
    known = data.positions
    known = data.images[:, 0].cpu().numpy() if known is None else known.round(1)
    rows = [n.tobytes() + each.tobytes() for n, each in zip(data.aoi_numbers, known, strict=True)]
    return hashlib.blake2b(b"".join(ranks.share(b"".join(rows))), digest_size=16).hexdigest()


def _forget_blank_channels(posterior: xr.Dataset, names: list[str]) -> None:
    """With no image in use, a channel's estimates would only repeat their priors."""
    seen = posterior["p_specific"].notnull().any(("aoi", "frame"))
    for name, values in posterior.data_vars.items() if not seen.all() else ():
        if "channel" in values.dims and str(name).startswith(tuple(names)):
            posterior[name] = values.where(seen)


def posterior_of(loop: Loop, data: Dataset, attrs: dict[str, Any]) -> xr.Dataset:
    model, workload, history = loop.model, loop.workload, loop.read_history()
    counts, (elbo, elbo_se) = dict(workload.counts), loop.final_elbo()
    model.begin_summary()
    arrays = _per_aoi_results(loop, data.shape[0])
    coords = join_coordinates(workload.ranks.collect(coordinates(data)))
    specific = arrays["p_specific"][coords["on_target"]]
    tallies = [np.nansum(specific, (0, 1), float), np.isfinite(specific).sum((0, 1), float)]
    estimates = model.estimates(*map(torch.from_numpy, workload.ranks.share(tallies)[0]))
    traces = {"step": np.arange(1, loop.passes + 1), "elbo": history[:, 0].numpy().copy()}
    traces |= {name: each.cpu().numpy() for name, each in model.traces(history[:, 1:]).items()}
    images = counts.pop("images")
    rivals = loop.all_proposal_visits() / images
    found = {
        "elbo": elbo,
        "elbo_se": elbo_se,
        "images": images,
        "passes": round(float(loop.visits) / images + rivals * loop.schedule.open_ended),
        "rival_passes": rivals,  # the proposals' work
        "converged": loop.schedule.converged and loop.schedule.settled and loop.done,
        "fingerprint": workload.fingerprint,
        "aoi_places": _aoi_places(data, workload.ranks),
        "upset_frames": json.dumps(workload.upset_frames.tolist()),
    }
    found |= attrs | model.facts() | {f"excluded_{name}": count for name, count in counts.items()}
    arrays |= {n: value.numpy() for n, value in estimates.items() if isinstance(value, Tensor)}
    factors = {name: _factor(guide) for name, guide in estimates.items() if name not in arrays}
    if workload.calibration:
        in_own_counts(workload.calibration, arrays, factors, traces, found)
    posterior = build_posterior(arrays, factors, coords=coords, traces=traces, attrs=found)
    _forget_blank_channels(posterior, [*estimates])
    posterior.attrs["doubts"] = _doubts(posterior, data, workload.ranks)
    return posterior
