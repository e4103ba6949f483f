"""Open a data set in whichever format it comes."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spotfuse.data import Dataset
from spotfuse.data.dataset import Index
from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike
from spotfuse.files.data_file import data_shape, pick_data, read_data
from spotfuse.files.netcdf import HDF5_SIGNATURE, signature
from spotfuse.files.tapqir_config import read_config
from spotfuse.files.tapqir_data import pick_tapqir_data, read_tapqir_data, tapqir_data_shape
from spotfuse.files.torch_archive import ZIP_SIGNATURE

DATA_NAMES = ("data.nc", "data.tpqr")


def find_data(path: PathLike) -> Path:
    """The file itself, or a folder's data.nc, or else its data.tpqr."""
    path = Path(path)
    if not path.is_dir():
        return path
    for name in DATA_NAMES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"{path}: the folder holds no {' or '.join(DATA_NAMES)}")


def is_netcdf(path: Path) -> bool:
    """True for NetCDF-4 and False for Tapqir's format, whatever the file is called."""
    start = signature(path)
    if start != HDF5_SIGNATURE and not start.startswith(ZIP_SIGNATURE):
        cause = "not a data.nc, fit.nc or data.tpqr file" if start else "the file is empty"
        raise InputError(f"{path}: {cause}")
    return start == HDF5_SIGNATURE


def load(path: PathLike, aois: slice | None = None) -> Dataset:
    """Read data.nc, data.tpqr or a folder that holds one; with `aois`, only those rows.

    Tapqir's data takes its priors from `.tapqir/config.yaml` beside it.
    """
    path, aois = find_data(path), aois or slice(None)
    if is_netcdf(path):
        return read_data(path, aois)
    data = read_tapqir_data(path, aois)
    data.priors = (read_config(path.parent) or {}).get("priors") or None
    return data


def image_shape(path: PathLike) -> tuple[int, ...]:
    """(aoi, frame, channel, P, P), without reading the pixels."""
    path = find_data(path)
    return (data_shape if is_netcdf(path) else tapqir_data_shape)(path)


def aoi_count(path: PathLike) -> int:
    return image_shape(path)[0]


def pick_images(path: Path, aoi: Index, frame: Index, channel: Index) -> tuple[Tensor, Tensor]:
    """`Dataset.pick` at (n,) positions, reading no other pixels from the file."""
    read = pick_data if is_netcdf(path) else pick_tapqir_data
    images, xy = read(path, tuple(np.broadcast_arrays(aoi, frame, channel)))
    return torch.from_numpy(images.astype(np.float32)), torch.from_numpy(xy.astype(np.float32))
