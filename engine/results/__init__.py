"""From a fitted guide to a labelled posterior, its summary and its diagnostics."""

from typing import Protocol

import xarray as xr

from spotfuse.results.factors import GlobalFactor
from spotfuse.results.images import summarise_images
from spotfuse.results.posterior import build_posterior, coordinates, join_coordinates


class HasPosterior(Protocol):
    """A `Fit`, as the layers below it see one."""

    posterior: xr.Dataset
