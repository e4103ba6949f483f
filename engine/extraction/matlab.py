"""Variables in MATLAB's MAT files."""

from pathlib import Path
from typing import Any

import numpy as np

from spotfuse.errors import InputError
from spotfuse.extraction.libraries import optional, read_as

MAX_BYTES = 1 << 30


def is_mat(path: Path) -> bool:
    """imscroll names its MAT files .dat, so the content decides."""
    with open(path, "rb") as file:
        return file.read(6) == b"MATLAB"


def read_mat(path: Path, *names: str) -> dict[str, Any]:
    """Those of the named variables that exist, with structures as dictionaries."""
    from scipy.io import loadmat

    if not is_mat(path):
        raise InputError(f"{path} is not a MAT file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a MAT file")
    try:
        with open(path, "rb") as file:
            found = loadmat(file, variable_names=names, simplify_cells=True)
    except NotImplementedError:
        with read_as(path, "a version 7.3 MAT file"):
            found = optional("pymatreader", path).read_mat(path, variable_names=names)
    except Exception as error:  # SciPy raises a dozen types on a damaged file
        raise InputError(f"{path} is a truncated or damaged MAT file ({error})") from None
    return {name: found[name] for name in names if name in found}


def read_matrix(path: Path, *names: str) -> np.ndarray:
    """The first that exists of the named matrices. `a.b` is field b of structure a."""
    variables = read_mat(path, *(name.partition(".")[0] for name in names))
    for name in names:
        value: Any = variables
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            matrix = np.atleast_2d(value)
            if matrix.dtype.kind not in "uif" or matrix.ndim != 2:
                raise InputError(f"{name} in {path} is not a matrix of numbers")
            return matrix.astype(float)
    raise InputError(f"{path} holds no variable {' or '.join(names)}, or is truncated")
