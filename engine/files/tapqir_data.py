"""Tapqir's data.tpqr, in every layout since its version 1.0."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spotfuse.data.arrays import PIXEL_TYPES, as_tensor, require_memory
from spotfuse.data.dataset import Dataset, as_offset, check_shape
from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike, atomic_write, refuse_existing
from spotfuse.files.netcdf import reading
from spotfuse.files.stamps import unbunched
from spotfuse.files.torch_archive import check_archive, read_archive
from spotfuse.kernels import Offset

_REQUIRED = ("images", "xy", "is_ontarget", "offset_samples", "offset_weights")


def _stored(path: Path) -> dict[str, Any]:
    stored = read_archive(path)
    if not isinstance(stored, dict):
        raise InputError("a PyTorch file, but not Tapqir's data")
    if "ontarget_data" in stored:
        raise InputError("written before Tapqir 1.0; extract it again from the movie")
    if "z_probs" in stored:
        raise InputError("Tapqir's results, where its data.tpqr is needed")
    for key in _REQUIRED:
        if not isinstance(stored.get(key), np.ndarray):
            raise InputError(f"not Tapqir's data: it has no array {key}")
    shape = stored["images"].shape
    check_shape(shape)
    if math.prod(shape) > path.stat().st_size:
        raise InputError("the header claims more than the file holds")
    for key in ("xy", "is_ontarget", "mask"):
        if stored.get(key) is not None and np.shape(stored[key])[:1] != shape[:1]:
            raise InputError(f"{key} has shape {np.shape(stored[key])}, but images has {shape}")
    return stored


def tapqir_data_shape(path: Path) -> tuple[int, ...]:
    with reading(path, "data.tpqr"):
        return _stored(path)["images"].shape


def read_tapqir_data(path: Path, aois: slice) -> Dataset:
    with reading(path, "data.tpqr"):
        stored = _stored(path)
        shape = stored["images"].shape[:3]
        images = as_tensor(stored["images"][aois], "images")
        require_memory(2 * images.numel(), "the data")
        if len(images) == shape[0]:
            check_archive(path)
        labels = _read_labels(stored.get("labels"), stored["is_ontarget"].astype(bool), shape)
        per_aoi = {
            "xy": stored["xy"],
            "on_target": stored["is_ontarget"],
            "mask": stored.get("mask"),
            "labels": labels,
            "aoi_numbers": np.arange(1, shape[0] + 1),
        }
        # Copies, so that nothing still depends on the mapped file afterwards.
        fields: dict[str, Any] = {k: np.array(v[aois]) for k, v in per_aoi.items() if v is not None}
        names, start = stored.get("channels"), stored.get("time1")
        named = names is not None and None not in names and len(set(names)) == shape[2]
        timed = start is not None and np.size(start) == shape[2]
        return Dataset(
            images.clone() if images.dtype in PIXEL_TYPES else images,
            offset=as_offset(stored["offset_samples"], stored["offset_weights"]),
            times=_read_times(stored.get("ttb"), shape),
            start_time=np.array(start, float).ravel() if timed else None,
            channels=names if named else None,
            name=stored.get("name"),
            **fields,
        )


def pick_tapqir_data(path: Path, index: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    with reading(path, "data.tpqr"):
        stored = _stored(path)
        return [stored[name][index] for name in ("images", "xy")]


def _read_labels(labels: Any, on_target: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Tapqir labels either every AOI or the on-target ones."""
    if labels is None:
        return None
    if not isinstance(labels, np.ndarray) or "z" not in (labels.dtype.names or ()):
        raise InputError("labels must be a record array with a field z")
    z = labels["z"][..., None] if labels.ndim == 2 else labels["z"]
    if z.shape not in (shape, (on_target.sum(), *shape[1:])):
        raise InputError(f"labels has shape {labels.shape}, but the images need {shape}")
    result = np.full(shape, -1, np.int8)
    result[slice(None) if z.shape == shape else on_target] = np.where(z >= 0, z > 0, -1)
    return result


def _read_times(ttb: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Seconds from the first frame, or None if the stamps cannot be a clock's."""
    if ttb is None or np.size(ttb) != shape[1] * shape[2]:
        return None
    stamps = np.array(ttb, float).reshape(shape[1:])
    if not np.isfinite(stamps).all() or _is_summed(np.diff(stamps, axis=0)):
        return None
    times = np.stack([unbunched(clock) for clock in (stamps - stamps.min()).T / 1000], 1)
    return times - times.min() if (np.diff(times, axis=0) > 0).all() else None


def _is_summed(steps: np.ndarray) -> bool:
    """Before 1.1.16 Tapqir summed the stamps like drift, so that the steps are the clock itself."""
    if steps.size and np.median(steps) > 3.6e6:  # no movie has an hour between frames
        return True
    ticks = np.diff(steps, axis=0)
    if len(ticks) < 16 or (ticks > 0).mean() < 0.9:
        return False
    early, late = map(np.median, np.array_split(ticks, 2))
    return bool(late < 1.2 * early)  # frames that were spaced out geometrically are real


def tapqir_order(on_target: np.ndarray) -> np.ndarray:
    """Rows with the on-target AOIs first, which Tapqir relies on."""
    return np.argsort(~on_target, kind="stable")


def tapqir_clock(times: Any, start_time: Any) -> dict[str, Any]:
    """Tapqir's `time1` in seconds and `ttb` in milliseconds, or None."""
    return {
        "time1": None if start_time is None else torch.tensor(start_time, dtype=torch.float64),
        "ttb": None if times is None else 1000 * torch.tensor(times, dtype=torch.float64),
    }


def write_archive(content: dict[str, Any], path: PathLike, overwrite: bool = False) -> None:
    # Through a Python file, so that a full disk is an OSError with its cause.
    with atomic_write(path, overwrite) as temporary, temporary.open("wb") as file:
        torch.save(content, file)


def write_tapqir_data(data: Dataset, path: PathLike, overwrite: bool = False) -> None:
    """Write a data.tpqr that Tapqir can fit. Given a folder, write the one in it."""
    path = Path(path) / "data.tpqr" if Path(path).is_dir() else Path(path)
    refuse_existing(path, overwrite)
    require_memory(8 * data.images.numel(), "Tapqir's 64-bit copy of the images")
    on_target = data.on_target.cpu().numpy()
    order = tapqir_order(on_target)
    dtype = torch.float64 if data.images.is_floating_point() else torch.int64
    images = torch.empty(data.images.shape, dtype=dtype, device="cpu")
    for row, source in enumerate(order):
        images[row] = data.images[source]
    content = {
        "images": images,
        "xy": data.xy.cpu()[order].double(),
        "is_ontarget": data.on_target.cpu()[order],
        "mask": data.mask.cpu()[order],
        "labels": _tapqir_labels(data, order[: on_target.sum()]),
        **_tapqir_offset(data.offset, images.min().item()),
        "name": data.name,
        **tapqir_clock(data.times, data.start_time),
        "channels": data.channels,
    }
    write_archive(content, path, overwrite)


def _tapqir_offset(offset: Offset, lowest_pixel: float) -> dict[str, torch.Tensor]:
    values, weights = offset.values, offset.weights
    if lowest_pixel <= offset.lowest:  # Tapqir's likelihood needs a bin below every pixel
        values = np.r_[math.floor(lowest_pixel) - 1, values]
        weights = np.r_[min(weights.min(), 1e-7), weights]
    whole = (values == values.round()).all()
    return {
        "offset_samples": torch.tensor(values, dtype=torch.int32 if whole else torch.float64),
        "offset_weights": torch.tensor(weights / weights.sum(), dtype=torch.float32),
    }


def _tapqir_labels(data: Dataset, rows: np.ndarray) -> np.ndarray | None:
    """Of the on-target rows, or None if any is unknown, which Tapqir cannot express."""
    if data.labels is None or not len(rows) or (data.labels[rows] < 0).any():
        return None
    fields = [("aoi", "i8"), ("frame", "i8"), ("z", "?"), ("spotpicker", "f8")]
    labels = np.zeros((len(rows), *data.shape[1:]), fields)
    labels["aoi"] = data.aoi_numbers[rows, None, None]
    labels["frame"] = data.frame_numbers[:, None]
    labels["z"] = labels["spotpicker"] = data.labels[rows]
    return labels
