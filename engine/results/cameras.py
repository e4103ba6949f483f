"""A calibration's part in the posterior, and the pixels that it gave the fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from spotfuse.data import Dataset
from spotfuse.data.camera.calibration import Calibration, cut
from spotfuse.data.dataset import Images
from spotfuse.files.netcdf import units
from spotfuse.kernels import PixelOffset
from spotfuse.model.camera import Camera
from spotfuse.results.factors import GlobalFactor


def in_own_counts(
    known: Calibration,
    arrays: dict[str, np.ndarray],
    factors: dict[str, GlobalFactor],
    traces: dict[str, np.ndarray],
    attrs: dict[str, Any],
) -> None:
    """Turn a fit's results from the first channel's counts into each channel's own, and add what
    the calibration measured."""
    scale = known.scale
    for name, values in arrays.items() if len(scale) > 1 else ():
        if units(name) == "counts" and name not in Dataset.MAPS:
            values *= scale[:, None] if values.ndim == 4 else scale
    factors |= {
        n: replace(f, mean=f.mean * scale) for n, f in factors.items() if units(n) == "counts"
    }
    traces |= {name: values * scale for name, values in traces.items() if units(name) == "counts"}
    factors["gain"] = GlobalFactor(*np.squeeze([known.gain, (known.gain / known.gain_error) ** 2]))
    arrays |= {"offset": known.offset, "read_noise": known.read_variance**0.5}
    if len(scale) > 1:
        errors = known.share_errors + np.diag(np.hypot.reduce(known.share_errors, 1))
        # A share that was taken for none still has an upper limit, of about two errors.
        mean = known.shares + (known.shares == 0) * (errors / 4 + 1e-9)
        mean = mean / mean.sum(1, keepdims=True)
        variance = (errors**2 / np.where(known.shares == 0, 3, 1)).clip(1e-19)
        size = (mean * (1 - mean) / variance).clip(2, 1e10)
        factors["crosstalk"] = GlobalFactor(mean, size, 0.0, 1.0)
    attrs["calibration"] = known.to_json()


def fitted_pixels(
    posterior: xr.Dataset, data: Images, aoi: np.ndarray, frame: np.ndarray, channel: np.ndarray
) -> tuple[Tensor, Tensor, Camera]:
    """Images (n, P, P) as the fit saw them but in their own counts, with targets and camera."""
    if "calibration" not in posterior.attrs:
        return *data.pick(aoi, frame, channel), Camera(data.offset, float(posterior["gain"]))
    known, maps = Calibration.from_json(posterior.attrs["calibration"]), None
    shape = len(aoi), len(known.gain)
    every = np.broadcast_arrays(aoi[:, None], frame[:, None], np.arange(shape[1]))
    pixels, xy = (each.unflatten(0, shape).float() for each in data.pick(*map(np.ravel, every)))
    if known.window:
        windows = torch.tensor(np.stack([posterior[name].values[aoi] for name in Dataset.MAPS]))
        places = torch.tensor(posterior["window_place"].values[aoi, frame])
        maps = cut(windows, places[:, None], data.side)[:, :, 0]
    light, variance = known.even(pixels, xy, maps)
    at, scale = (
        (np.arange(len(aoi)), channel.copy()),
        light.new_tensor(known.scale[channel])[:, None, None],
    )
    variance = variance.expand(*shape, -1, -1)[at] * scale**2
    offset = PixelOffset(0.0, variance, lowest=known.typical_offset.lowest * known.scale.max())
    return light[at] * scale, xy[at], Camera(offset, scale * float(known.gain[0]))
