"""The way into the viewer from Python. Bokeh loads only when it is taken."""

import sys
from typing import TYPE_CHECKING

from spotfuse.data import Dataset
from spotfuse.data.dataset import as_fitted
from spotfuse.plots.selection import first_place
from spotfuse.results import HasPosterior

if TYPE_CHECKING:
    from spotfuse.plots.viewer.server import Viewer


def browse(
    fit: HasPosterior,
    data: Dataset,
    aoi: int | None = None,
    frame: int | None = None,
    channel: str | None = None,
    *,
    port: int = 0,
    wait: bool | None = None,
) -> "Viewer":
    """Open the fit in a browser, and `wait` until it is closed, which by default Jupyter does not.

    Rejected AOIs are saved in the folder that the fit was loaded from or saved to.
    """
    from spotfuse.plots.viewer.server import Viewer
    from spotfuse.plots.viewer.store import Store

    as_fitted(data, fit.posterior, quick=True)
    place = first_place(fit.posterior, aoi, frame, channel)
    viewer = Viewer(Store(fit.posterior, data.select, data.positions), place, port)
    if "ipykernel" not in sys.modules if wait is None else wait:
        viewer.wait()
    return viewer
