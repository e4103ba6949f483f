"""Fast Bayesian analysis of single-molecule colocalisation (CoSMoS) movies.

Names load on first use, so that `import spotfuse.kernels` and `spotfuse --help` stay light.
"""

from typing import TYPE_CHECKING

from spotfuse.lazy import lazy_names
from spotfuse.version import __version__ as __version__

if TYPE_CHECKING:
    from spotfuse.api.exporting import export as export
    from spotfuse.api.fit import Fit as Fit
    from spotfuse.api.fit import load_fit as load_fit
    from spotfuse.api.fitter import Fitter as Fitter
    from spotfuse.api.fitter import fit as fit
    from spotfuse.api.fitter import prepare as prepare
    from spotfuse.data import Dataset as Dataset
    from spotfuse.data import simulate as simulate
    from spotfuse.data.microscope import film as film
    from spotfuse.errors import InputError as InputError
    from spotfuse.extraction import extract as extract
    from spotfuse.files import load as load
    from spotfuse.files import save as save
    from spotfuse.kernels import Offset as Offset
    from spotfuse.kernels import PixelOffset as PixelOffset
    from spotfuse.model.settings import Priors as Priors

_HOMES = {
    **dict.fromkeys(("Fit", "load_fit"), "api.fit"),
    **dict.fromkeys(("Fitter", "fit", "prepare"), "api.fitter"),
    **dict.fromkeys(("Dataset", "simulate"), "data"),
    **dict.fromkeys(("load", "save"), "files"),
    "export": "api.exporting",
    "extract": "extraction",
    "film": "data.microscope",
    "InputError": "errors",
    **dict.fromkeys(("Offset", "PixelOffset"), "kernels"),
    "Priors": "model",
}
_SUBPACKAGES = ("extraction", "kernels", "kinetics", "model", "plots")
__all__ = [*_HOMES]
__getattr__ = lazy_names(__name__, _HOMES | dict.fromkeys(_SUBPACKAGES, ""))


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBPACKAGES, "__version__"])
