"""fit.nc: a fit's posterior."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from spotfuse.data.arrays import require_memory
from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike
from spotfuse.files.netcdf import STAMP, new_netcdf, open_netcdf

if TYPE_CHECKING:
    import xarray


def save_posterior(posterior: "xarray.Dataset", path: PathLike, overwrite: bool = False) -> None:
    with new_netcdf(posterior, path, "fit", overwrite):
        pass


@contextmanager
def open_posterior(path: PathLike) -> Iterator["xarray.Dataset"]:
    """A fit.nc, or the one in a folder, read only as it is used."""
    path = Path(path, "fit.nc") if Path(path).is_dir() else Path(path)
    with open_netcdf(path, "fit") as content:
        if "p_specific" not in content:
            raise InputError("the fit has no p_specific")
        posterior = content.drop_encoding()
        posterior.attrs = {k: v for k, v in posterior.attrs.items() if k != STAMP[0]}
        posterior.encoding["source"] = str(path.absolute())  # rejected AOIs are listed beside it
        yield posterior


def load_posterior(path: PathLike) -> "xarray.Dataset":
    """Read a fit.nc, or the one in a folder, into memory."""
    with open_posterior(path) as posterior:
        require_memory(posterior.nbytes, "the fit")
        return posterior.load()
