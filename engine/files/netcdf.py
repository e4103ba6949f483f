"""What data.nc and fit.nc share: a kind, a format version, units, and checks on opening."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike, atomic_write
from spotfuse.files.hdf5 import CheckedFile, PatientFile, append_checksums
from spotfuse.model.variables import VARIABLES
from spotfuse.version import __version__

if TYPE_CHECKING:
    import xarray

FORMAT_VERSIONS = {"data": 2, "fit": 2}
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
STAMP = ("spotfuse_file", "format_version")

# "s" and not "seconds", which xarray would turn into time deltas.
_DATA_UNITS = {
    **dict.fromkeys(("images", "offset_value", "channel_offset_value", "pixel_offset"), "counts"),
    **dict.fromkeys(("time", "start_time"), "s"),
    **dict.fromkeys(("kon", "koff"), "per frame"),
    **dict.fromkeys(("xy", "corner", "window_place"), "pixels"),
    "pixel_variance": "counts^2",
}
_UNIT_OF = {name: variable.units for name, variable in VARIABLES.items()} | _DATA_UNITS


def units(name: str) -> str:
    name = name.removeprefix("true_").removeprefix("trace_")
    return _UNIT_OF.get(name.removesuffix("_lower").removesuffix("_upper"), "1")


@contextmanager
def new_netcdf(
    content: "xarray.Dataset", path: PathLike, kind: str, overwrite: bool
) -> Iterator[Any]:
    """Write `content` atomically, yielding the open h5netcdf file for anything more."""
    import h5netcdf
    from xarray.backends import H5NetCDFStore

    content = content.drop_encoding().copy()
    content.attrs = {"version": __version__, **content.attrs}
    content.attrs |= dict(zip(STAMP, (kind, FORMAT_VERSIONS[kind]), strict=True))
    for name, variable in content.variables.items():
        if name in content.data_vars or name in _UNIT_OF:
            variable.attrs.setdefault("units", units(str(name)))
    # `to_netcdf` would close the file before the caller had added its images block by block.
    with atomic_write(path, overwrite) as temporary, PatientFile(temporary, "w+") as target:
        try:
            with h5netcdf.File(target, "w") as file:
                content.dump_to_store(H5NetCDFStore(file, mode="w"))
                yield file
        finally:
            if target.error:
                raise target.error
        append_checksums(temporary)


def signature(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with path.open("rb") as file:
        return file.read(len(HDF5_SIGNATURE))


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Name the file in every complaint, and make a library's failure on it a one-line cause."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (PermissionError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0][:120]
        raise InputError(
            f"{path}: not a whole {kind} file; truncated or damaged ({cause})"
        ) from error


def netcdf_kind(path: Path) -> str:
    """ "data" or "fit", after checking that this version can read all of the file."""
    import h5py

    if signature(path) != HDF5_SIGNATURE:
        raise InputError(f"{path}: not a NetCDF-4 file, so not a data.nc or fit.nc")
    with reading(path, "NetCDF-4"), CheckedFile(path) as raw, h5py.File(raw, "r") as file:
        if not all(name in file.attrs for name in STAMP):
            raise InputError("a NetCDF or HDF5 file, but not one that spotfuse wrote")
        kind, version = (_scalar(file.attrs[name]) for name in STAMP)
        if version > (newest := FORMAT_VERSIONS.get(kind, 1)):
            raise InputError(
                f"format version {version} is newer than spotfuse {__version__} reads "
                f"({newest}); upgrade spotfuse"
            )
        for name, array in file.items():
            is_dimension = b"not a netCDF variable" in bytes(array.attrs.get("NAME", b""))
            if isinstance(array, h5py.Dataset) and not is_dimension and not _is_stored(array):
                raise InputError(f"the header claims more of {name} than the file holds")
        return kind


def _scalar(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    return value.decode() if isinstance(value, bytes) else value


def _is_stored(array: Any) -> bool:
    """HDF5 would make up the values of an array that was declared but never written."""
    if array.external or array.is_virtual:
        return False
    if array.chunks:
        chunks = math.prod(-(-n // c) for n, c in zip(array.shape, array.chunks, strict=True))
        return array.id.get_num_chunks() >= chunks
    return array.id.get_storage_size() >= array.nbytes


@contextmanager
def open_netcdf(path: Path, kind: str) -> Iterator["xarray.Dataset"]:
    """The file's content, read only as it is used."""
    import xarray

    if (found := netcdf_kind(path)) != kind:
        raise InputError(f"{path}: a {found} file, where a {kind} file is needed")
    options: dict[str, Any] = {"decode_times": False, "decode_timedelta": False, "cache": False}
    with (
        reading(path, kind),
        CheckedFile(path) as raw,
        xarray.open_dataset(raw, engine="h5netcdf", **options) as content,
    ):
        yield content
