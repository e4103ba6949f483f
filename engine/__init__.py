"""Fast Bayesian analysis of single-molecule colocalisation (CoSMoS) movies.

Names load on first use, so that `import spotfuse.kernels` and `spotfuse --help` stay light.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spotfuse.version import __version__ as __version__

if TYPE_CHECKING:
    from spotfuse.api.exporting import export as export
    from spotfuse.api.fit import Fit as Fit
    from spotfuse.api.fit import load_fit as load_fit
    from spotfuse.data import Dataset as Dataset
    from spotfuse.data import simulate as simulate
    from spotfuse.errors import InputError as InputError
    from spotfuse.extraction import extract as extract
    from spotfuse.files import load as load
    from spotfuse.files import save as save
    from spotfuse.inference import Fitter as Fitter
    from spotfuse.inference import fit as fit
    from spotfuse.inference import prepare as prepare
    from spotfuse.kernels import Offset as Offset
    from spotfuse.model import Priors as Priors

_HOMES = {
    "Fit": "api.fit",
    "load_fit": "api.fit",
    "Dataset": "data",
    "export": "api.exporting",
    "load": "files",
    "save": "files",
    "simulate": "data",
    "Fitter": "inference",
    "fit": "inference",
    "prepare": "inference",
    "InputError": "errors",
    "Offset": "kernels",
    "Priors": "model",
    "extract": "extraction",
}
_SUBPACKAGES = ("kernels", "kinetics", "model", "plots")
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"spotfuse.{name}")
    if name in _HOMES:
        return getattr(import_module(f"spotfuse.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'spotfuse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBPACKAGES, "__version__"])
