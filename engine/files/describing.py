"""A few lines on what a file holds."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from spotfuse.data import Dataset, fingerprint, screen
from spotfuse.data.camera.survey import Survey
from spotfuse.data.screening import COUNTS
from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike
from spotfuse.files.loading import DATA_NAMES, image_shape, is_netcdf, load
from spotfuse.files.netcdf import netcdf_kind, open_netcdf, reading
from spotfuse.files.torch_archive import check_archive, read_archive
from spotfuse.kernels import Offset
from spotfuse.kernels.blocks import spans
from spotfuse.model.variables import GLOBALS

_NAMES = (*DATA_NAMES, "fit.nc", "cosmos_params.tpqr")
_PIXELS_AT_ONCE = 1 << 27
_Rows = Iterator[tuple[str, str]]


def describe(path: PathLike) -> Iterator[str]:
    """Lines about a file, or about each in a folder."""
    path = Path(path)
    files = [path / name for name in _NAMES if (path / name).is_file()] if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: the folder holds none of {', '.join(_NAMES)}")
    for file in files:
        for number, (label, text) in enumerate(_rows(file)):
            line = f"  {label:<12} {text}" if number else f"{file}: {text}"
            yield "".join(c if c.isprintable() else "?" for c in line)


def _rows(path: Path) -> _Rows:
    if is_netcdf(path):
        return _fit(path) if netcdf_kind(path) == "fit" else _data(path, "spotfuse data")
    with reading(path, "Tapqir"):
        check_archive(path)
        stored = read_archive(path)
        if isinstance(stored, dict) and "z_probs" in stored:
            return iter(list(_tapqir_results(stored)))
    return _data(path, "Tapqir data")


def _data(path: Path, kind: str) -> _Rows:
    shape = image_shape(path)
    counts: Counter[str] = Counter()
    digests, flags = [], []
    for rows in spans(shape[0], _PIXELS_AT_ONCE // math.prod(shape[1:])):
        data = load(path, rows)
        if calibration := Survey(data).calibration(fixed_shares=False):
            screened = dict(zip(COUNTS, calibration.screened(data)[2], strict=True))
        else:
            screened = screen(data.images, data.offset).counts
        counts.update({name: int(count[data.mask].sum()) for name, count in screened.items()})
        counts["labelled"] += 0 if data.labels is None else int((data.labels >= 0).sum())
        digests += data.aoi_digests()
        flags.append(np.stack([data.on_target.numpy(), data.mask.numpy(), data.aoi_numbers]))
    offset = data.offset
    yield "", kind
    if data.name:
        yield "name", data.name
    on_target, mask, numbers = np.concatenate(flags, 1)
    yield from _layout(on_target, mask, numbers, data.frame_numbers, data.channels)
    pixel_type = str(data.images.dtype).removeprefix("torch.")
    yield "images", f"{math.prod(shape[:3]):,} of {data.side} x {data.side} pixels, {pixel_type}"
    if data.times is not None:
        yield "duration", f"{np.ptp(data.times):g} s"
    yield "offset", describe_offsets(data)
    if counts["labelled"]:
        yield "labels", f"{counts['labelled']:,} images"
    if data.truth is not None:
        truth = [(name, v.values) for name, v in data.truth.items() if "aoi" not in v.dims]
        yield "truth", ", ".join(f"{name} {_numbers(values)}" for name, values in truth)
    if data.priors:
        yield "priors", _settings(data.priors)
    kinds = ("below_offset", "stuck", "saturated", "extreme")
    found = ", ".join(f"{counts[name]:,} {name.replace('_', ' ')}" for name in kinds)
    yield "left out", f"pixels: {found}; images: {counts['blank']:,} blank"
    yield "fingerprint", fingerprint(digests, offset)


def describe_offsets(data: Dataset) -> str:
    def one(offset: Offset) -> str:
        if not offset.variance:
            source = "estimated from the movie" if data.offset_estimated else "constant"
            return f"{source}, {offset.lowest:.6g}"
        spread = f"{len(offset.values)} bins from {offset.lowest:g} to {offset.values[-1]:g}"
        return f"mean {offset.mean:.1f}, sd {math.sqrt(offset.variance):.1f}, {spread}"

    each = [one(offset) for offset in data.offsets]
    named = [f"{name}: {text}" for name, text in zip(data.channels, each, strict=True)]
    maps = [name.replace("_", " ") for name in data.MAPS if getattr(data, name) is not None]
    maps = [f"maps of {', '.join(maps)}"] if maps else []
    return "; ".join((named if len(set(each)) > 1 else each[:1]) + maps)


def _fit(path: Path) -> _Rows:
    with open_netcdf(path, "fit") as fit:
        attrs = fit.attrs
        rows = [("", f"spotfuse fit, from version {attrs.get('version', 'unknown')}")]
        rows += _layout(*(fit[n].values for n in ("on_target", "mask", "aoi", "frame", "channel")))
        for name in GLOBALS:
            if name in fit:
                ends = (fit[name + end].values for end in ("", "_lower", "_upper"))
                rows.append((name, _estimate(*ends)))
        if "spot" in fit.sizes:
            rows.append(("model", f"{attrs.get('model', 'cosmos')}, K = {fit.sizes['spot']}"))
        if "p_binding" in fit:
            for channel in fit["channel"].values[fit["p_binding"].values < 0.5]:
                rows.append(("binding", f"{channel}: no specific binding detected"))
        for doubt in json.loads(attrs.get("doubts", "[]")):
            rows.append(("doubt", ": ".join(filter(None, (doubt["channel"], doubt["headline"])))))
        if {"converged", "passes"} <= attrs.keys():
            state = "converged" if attrs["converged"] else "NOT converged"
            rows.append(("state", f"{state} after {attrs['passes']} passes"))
        for name in ("elbo", "seconds", "seed", "backend", "program", "data_path", "fingerprint"):
            if name in attrs:
                value = attrs[name]
                text = f"{value:,.1f}" if isinstance(value, float) else str(value)
                rows.append((name.replace("_", " "), text))
        if "settings" in attrs:
            settings = json.loads(attrs["settings"])
            given = settings.pop("priors", None) or {}
            rows.append(("priors", _settings(json.loads(attrs.get("priors_used", "{}")) or given)))
            rows.append(("settings", _settings(settings)))
    return iter(rows)


def _tapqir_results(params: dict[str, Any]) -> _Rows:
    yield "", "Tapqir results"
    yield "AOIs", f"{params['z_probs'].shape[0]:,}"
    yield "frames", f"{params['z_probs'].shape[1]:,}"
    for name in GLOBALS:
        if name in params:
            ends = [np.asarray(params[name][key]) for key in ("Mean", "LL", "UL")]
            bound = name == "pi" and ends[0].shape[-1:] == (2,)
            yield name, _estimate(*(end[..., 1] if bound else end for end in ends))


def _layout(on_target: Any, mask: Any, numbers: Any, frames: Any, channels: Any) -> _Rows:
    targets = int(np.count_nonzero(on_target))
    yield "AOIs", f"{targets:,} on target, {len(on_target) - targets:,} control"
    if len(masked := numbers[mask == 0]):
        listed = ", ".join(map(str, masked[:20])) + ", ..." * (len(masked) > 20)
        yield "masked", f"{len(masked):,}: AOI {listed}"
    yield "frames", f"{len(frames):,}, from {frames[0]} to {frames[-1]}"
    yield "channels", ", ".join(map(str, channels))


def _numbers(values: Any) -> str:
    return " / ".join(f"{value:.4g}" for value in np.ravel(values))


def _estimate(*ends: Any) -> str:
    rows = zip(*map(np.ravel, ends), strict=True)
    return " / ".join(f"{mean:.4g} ({lower:.4g} to {upper:.4g})" for mean, lower, upper in rows)


def _settings(settings: dict[str, Any]) -> str:
    shown = {n: float(f"{v:.4g}") if isinstance(v, float) else v for n, v in settings.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items() if value is not None)
