"""data.nc: a data set, stored uncompressed and AOI by AOI."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from spotfuse.data.arrays import blocks, require_memory
from spotfuse.data.dataset import Dataset, as_offset, check_shape
from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike
from spotfuse.files.hdf5 import CheckedFile
from spotfuse.files.netcdf import new_netcdf, open_netcdf, units
from spotfuse.kernels import Offset

if TYPE_CHECKING:
    import xarray

_IMAGE = ("aoi", "frame", "channel")
_PIXELS = (*_IMAGE, "row", "column")
# Dataset's attribute: (variable, dimensions)
_VARIABLES = {
    "xy": ("xy", (*_IMAGE, "axis")),
    "on_target": ("on_target", ("aoi",)),
    "mask": ("mask", ("aoi",)),
    "labels": ("label", _IMAGE),
    "aoi_numbers": ("aoi", ("aoi",)),
    "frame_numbers": ("frame", ("frame",)),
    "positions": ("position", ("aoi", "channel", "axis")),
    "corners": ("corner", (*_IMAGE, "axis")),
    **{name: (name, ("aoi", "channel", "window_row", "window_column")) for name in Dataset.MAPS},
    "lost": ("lost", ("aoi",)),
    "exposures": ("exposure_group", ("channel",)),
    "times": ("time", ("frame", "channel")),
    "start_time": ("start_time", ("channel",)),
}
_BINS = ("channel", "channel_offset_bin")
_TRUTH = "true_"


def save(data: Dataset, path: PathLike, overwrite: bool = False) -> None:
    """Write `data` as NetCDF-4. Given a folder, write its data.nc."""
    path = Path(path)
    if path.suffix.lower() == ".tpqr":
        raise InputError(f"{path}: data is saved as .nc; `spotfuse export` writes Tapqir's format")
    path = path / "data.nc" if path.is_dir() else path
    with new_netcdf(_without_images(data), path, "data", overwrite) as file:
        file.dimensions.update(row=data.side, column=data.side)
        images = file.create_variable("images", _PIXELS, data.images[:0].cpu().numpy().dtype)
        images.attrs["units"] = units("images")
        if data.images.is_cpu and data.images.is_contiguous():
            images[...] = data.images.numpy()
        else:
            for block in blocks(data.images):
                images[block] = data.images[block].cpu().numpy()


def _without_images(data: Dataset) -> "xarray.Dataset":
    import xarray

    variables: dict[str, Any] = {
        "channel": ("channel", list(data.channels)),
        "axis": ("axis", ["x", "y"]),
        "offset_value": ("offset_bin", data.offset.values),
        "offset_weight": ("offset_bin", data.offset.weights),
    }
    if offsets := data.channel_offsets:
        values = np.unique(np.concatenate([each.values for each in offsets]))
        weights = np.zeros((len(offsets), len(values)))
        for row, each in zip(weights, offsets, strict=True):
            row[np.searchsorted(values, each.values)] = each.weights
        variables["channel_offset_value"] = _BINS[1:], values
        variables["channel_offset_weight"] = _BINS, weights
    for attribute, (name, dimensions) in _VARIABLES.items():
        if (array := getattr(data, attribute)) is not None:
            variables[name] = (dimensions, array.cpu().numpy() if hasattr(array, "cpu") else array)
    if data.truth is not None:
        variables |= {f"{_TRUTH}{k}": (v.dims, v.values) for k, v in data.truth.data_vars.items()}
        if "spot" in data.truth.coords:
            variables["spot"] = ("spot", data.truth["spot"].values)
    priors = data.priors and json.dumps(data.priors, default=float)
    attributes = {"name": data.name, "priors": priors}
    attributes["offset_source"] = "movie" if data.offset_estimated else None
    return xarray.Dataset(variables, attrs={k: v for k, v in attributes.items() if v is not None})


def data_shape(path: Path) -> tuple[int, ...]:
    with open_netcdf(path, "data") as content:
        return _checked_shape(content)


def _checked_shape(content: "xarray.Dataset") -> tuple[int, ...]:
    shape = _variable(content, "images", _PIXELS).shape
    check_shape(shape)
    return shape


def read_data(path: Path, aois: slice) -> Dataset:
    with open_netcdf(path, "data") as whole:
        _checked_shape(whole)
        return rows_of(whole, aois)


def rows_of(whole: "xarray.Dataset", aois: slice) -> Dataset:
    """Some AOIs of an open data.nc."""
    content = whole.isel(aoi=aois)
    require_memory(content.nbytes, "the data")
    fields = {
        attribute: _variable(content, name, dimensions).values
        for attribute, (name, dimensions) in _VARIABLES.items()
        if name in content.variables or attribute in ("xy", "on_target")
    }
    bins = [_variable(content, f"offset_{n}", ("offset_bin",)) for n in ("value", "weight")]
    pooled = as_offset(*(part.values for part in bins))
    data = Dataset(
        _variable(content, "images", _PIXELS).values,
        offset=_channel_offsets(content) or pooled,
        truth=_truth(content),
        channels=content["channel"].values.tolist() if "channel" in content.coords else None,
        name=content.attrs.get("name"),
        priors=json.loads(content.attrs.get("priors", "null")),
        **fields,
    )
    data.offset, data.offset_estimated = pooled, content.attrs.get("offset_source") == "movie"
    return data


def _channel_offsets(content: "xarray.Dataset") -> list[Offset]:
    if "channel_offset_weight" not in content:
        return []
    values = _variable(content, "channel_offset_value", _BINS[1:]).values
    return [as_offset(values, w) for w in _variable(content, "channel_offset_weight", _BINS).values]


def pick_data(path: Path, index: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    """Images and targets, each through h5py, which has far less to do per read than xarray."""
    import h5py

    places, found = [dict(zip(_IMAGE, at, strict=True)) for at in zip(*index, strict=True)], []
    with open_netcdf(path, "data") as content, CheckedFile(path) as raw, h5py.File(raw) as file:
        for name, inner in (("images", _PIXELS[3:]), ("xy", ("axis",))):
            array, dims = file[name], content[name].dims  # a rewritten file may be transposed
            parts = [array[tuple(at.get(str(dim), slice(None)) for dim in dims)] for at in places]
            stack = np.reshape(parts, (-1, *(content.sizes[dim] for dim in inner)))
            in_order = tuple(dim for dim in dims if dim in inner) == inner
            found.append(stack if in_order else stack.mT)
    return found


def _truth(content: "xarray.Dataset") -> "xarray.Dataset | None":
    import xarray

    def bare(name: Any) -> tuple[Any, Any]:
        return content.variables[name].dims, content.variables[name].values

    found = {str(n).removeprefix(_TRUTH): bare(n) for n in content if str(n).startswith(_TRUTH)}
    used = [dim for dim in content.coords if any(dim in dims for dims, _ in found.values())]
    return xarray.Dataset(found, {dim: bare(dim) for dim in used}) if found else None


def _variable(content: "xarray.Dataset", name: str, dimensions: tuple[str, ...]) -> Any:
    if name not in content.variables:
        raise InputError(f"the variable {name} is missing")
    variable = content.variables[name]
    if set(variable.dims) != set(dimensions):
        raise InputError(f"{name} has dimensions {variable.dims}, not {dimensions}")
    return variable if variable.dims == dimensions else variable.transpose(*dimensions)
