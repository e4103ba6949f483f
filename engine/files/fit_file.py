"""fit.nc: a fit's posterior."""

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


def load_posterior(path: PathLike) -> "xarray.Dataset":
    """Read a fit.nc, or the one in a folder, into memory."""
    path = Path(path)
    with open_netcdf(path / "fit.nc" if path.is_dir() else path, "fit") as content:
        if "p_specific" not in content:
            raise InputError("the fit has no p_specific")
        require_memory(content.nbytes, "the fit")
        posterior = content.load().drop_encoding()
    posterior.attrs = {k: v for k, v in posterior.attrs.items() if k != STAMP[0]}
    return posterior
