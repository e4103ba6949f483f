"""The posterior as a labelled xarray.Dataset: what `Fit.posterior` and fit.nc hold."""

import json
from typing import Any

import numpy as np
import torch
import xarray as xr

from spotfuse.data import Dataset
from spotfuse.files.netcdf import units
from spotfuse.model.variables import CONCENTRATIONS, DIMENSIONS, VARIABLES, spot_limits
from spotfuse.results.factors import GlobalFactor
from spotfuse.results.images import blocks, intervals
from spotfuse.version import __version__

IMAGE_DIMS = DIMENSIONS["spot"]
MAP_DIMS: dict[str, tuple[str, ...]] = {"window_place": (*IMAGE_DIMS[:3], "axis")}
MAP_DIMS |= dict.fromkeys(Dataset.MAPS, ("aoi", "channel", "window_row", "window_column"))
COORDINATE_DIMS = {
    "aoi": ("aoi",),
    "frame": ("frame",),
    "channel": ("channel",),
    "on_target": ("aoi",),
    "mask": ("aoi",),
    "lost": ("aoi",),
    "time": ("frame", "channel"),
}
MEANINGS = {
    "aoi": "AOI number",
    "frame": "frame number",
    "spot": "spot number",
    "dye": "the dye, by its own channel",
    "pixel_offset": "each pixel's offset, in a window about the AOI",
    "pixel_variance": "each pixel's read variance",
    "pixel_gain": "each pixel's relative gain",
    "window_place": "column and row at which the crop starts in that window",
    "step": "passes over the data",
    "on_target": "the AOI holds a target molecule",
    "mask": "the AOI was used",
    "lost": "number of the first frame without the target",
    "label": "known state: 1 bound, 0 unbound, -1 unknown",
} | {name: variable.meaning for name, variable in VARIABLES.items()}
SUFFIXES = {
    "lower": "lower limit",
    "upper": "upper limit",
    "shape": "Gamma shape of its posterior",
    "size": "Beta size of its posterior",
}


def coordinates(data: Dataset) -> dict[str, Any]:
    """What the posterior keeps of its data. Small, and picklable."""
    found = {
        "aoi": np.array(data.aoi_numbers),
        "frame": np.array(data.frame_numbers),
        "channel": np.array(data.channels, dtype=object),
        "on_target": data.on_target.cpu().numpy().copy(),
        "mask": data.mask.cpu().numpy().copy(),
        "side": data.side,
    }
    optional = {"time": data.times, "label": data.labels, "lost": data.lost}
    return found | {name: np.array(v) for name, v in optional.items() if v is not None}


def join_coordinates(shards: list[dict[str, Any]]) -> dict[str, Any]:
    """The coordinates of consecutive runs of AOIs, as one."""
    return shards[0] | {
        name: np.concatenate([shard[name] for shard in shards])
        for name in ("aoi", "on_target", "mask", "label", "lost")
        if name in shards[0]
    }


def build_posterior(
    arrays: dict[str, np.ndarray],
    factors: dict[str, GlobalFactor],
    *,
    coords: dict[str, Any],
    traces: dict[str, np.ndarray],
    attrs: dict[str, Any],
    level: float = 0.95,
) -> xr.Dataset:
    """Label a fit's results, without copying the per-AOI and per-image `arrays`.

    `attrs["settings"]` is a mapping, or its JSON, whose "priors" are the fields of `Priors`.
    """
    attrs = {name: _storable(value) for name, value in attrs.items() if value is not None}
    variables: dict[str, Any] = {name: (_dimensions(name, v.ndim), v) for name, v in arrays.items()}
    if "label" in coords:
        variables["label"] = IMAGE_DIMS[:3], coords["label"]
    for name, factor in factors.items():
        variables |= {
            n: (DIMENSIONS["dye"][2 - v.ndim :], v)
            for n, v in factor.variables(name, level).items()
        }
    prior = arrays["prior_log_odds"]
    prior = prior[coords["on_target"]] if coords["on_target"].any() else prior
    if (prior == prior[0, 0]).all():  # as in cosmos, which has one prior for each channel
        variables["prior_log_odds"] = ("channel",), prior[0, 0].astype(float)
    for name, values in traces.items():
        if name != "step":
            variables[f"trace_{name}"] = ("step", "channel")[: np.ndim(values)], values
    labels = {
        name: (dims, coords[name]) for name, dims in COORDINATE_DIMS.items() if name in coords
    }
    labels["spot"] = ("spot",), np.arange(1, arrays["height"].shape[-1] + 1)
    if "crosstalk" in factors:
        labels["dye"] = ("dye",), coords["channel"]
    labels["step"] = ("step",), np.asarray(traces["step"])
    posterior = xr.Dataset(
        variables, labels, {"version": __version__, **attrs, "level": float(level)}
    )

    for key, variable in posterior.variables.items():
        variable.attrs["long_name"] = _long_name(str(key))
        if key in variables or key == "time":
            variable.attrs["units"] = units(str(key))
    priors = prior_settings(posterior)
    limits = spot_limits(coords["side"], (priors["width_min"], priors["width_max"]))
    limits |= {name: (f.low, f.high) for name, f in factors.items() if f.low is not None}
    for name, both in limits.items():
        low, high = (np.array(limit, float).squeeze()[()] for limit in both)
        posterior.variables[name].attrs.update(low=low, high=high)
    return posterior


def _dimensions(name: str, axes: int) -> tuple[str, ...]:
    if name in VARIABLES:
        return DIMENSIONS[VARIABLES[name].scope]
    return MAP_DIMS.get(name, IMAGE_DIMS[:axes])


def fit_settings(posterior: xr.Dataset) -> dict[str, Any]:
    """As the fit was asked for. Format 1 had no choice of model or of width prior."""
    stored = json.loads(posterior.attrs.get("settings", "{}"))
    return {"model": "cosmos", "width_prior": "paper"} | stored


def prior_settings(posterior: xr.Dataset) -> dict[str, float]:
    """As the fit used them. Format 1 has them among its settings."""
    used = json.loads(posterior.attrs.get("priors_used", "null"))
    return used or fit_settings(posterior)["priors"]


def global_names(posterior: xr.Dataset) -> list[str]:
    """The variables with an interval and no AOI dimension, the model's own first."""
    names = [
        str(name)
        for name, variable in posterior.data_vars.items()
        if "aoi" not in variable.dims and f"{name}_lower" in posterior
    ]
    return [name for name in MEANINGS if name in names] + [n for n in names if n not in MEANINGS]


def with_level(posterior: xr.Dataset, level: float) -> xr.Dataset:
    """The posterior with central intervals of another probability. The rest is shared."""
    changed: dict[str, np.ndarray] = {}
    for name in global_names(posterior):
        changed |= GlobalFactor.read(posterior, name).variables(name, level)
    limits = {
        name: (float(posterior[name].attrs["low"]), float(posterior[name].attrs["high"]))
        for name in CONCENTRATIONS
        if "low" in posterior[name].attrs
    }
    factors = {name: posterior[name].values for name in (*CONCENTRATIONS, *CONCENTRATIONS.values())}
    rows = len(factors["height"])
    for block in blocks(rows, 4 * factors["height"].size // max(rows, 1), torch.device("cpu")):
        part = {name: torch.tensor(values[block]) for name, values in factors.items()}
        for name, limit in intervals(part, limits, level).items():
            if name not in changed:
                changed[name] = np.empty(posterior[name].shape, np.float32)
            changed[name][block] = limit.numpy()
    replaced = {name: posterior.variables[name].copy(False, v) for name, v in changed.items()}
    return posterior.assign(replaced).assign_attrs(level=float(level))


def _storable(value: Any) -> Any:
    """NetCDF attributes are numbers, strings or arrays of numbers."""
    if isinstance(value, bool | np.bool_):
        return int(value)
    if isinstance(value, dict):
        return json.dumps(value)
    return value if isinstance(value, int | float | np.number | np.ndarray) else str(value)


def _long_name(name: str) -> str:
    stem, _, suffix = name.rpartition("_")
    if name.startswith("trace_"):
        return f"{_long_name(name.removeprefix('trace_'))}, during the fit"
    if name not in MEANINGS and suffix in SUFFIXES:
        return f"{_long_name(stem)}, {SUFFIXES[suffix]}"
    return MEANINGS.get(name, name)
