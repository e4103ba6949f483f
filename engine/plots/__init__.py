"""Pictures of a fit. matplotlib loads with the first figure, and Bokeh with the viewer."""

from spotfuse.plots.browsing import browse
from spotfuse.plots.figures import plot_convergence, plot_images, plot_rastergram
from spotfuse.plots.record import plot_aoi
from spotfuse.plots.report import diagnose, write_report

__all__ = [
    "browse",
    "diagnose",
    "plot_aoi",
    "plot_convergence",
    "plot_images",
    "plot_rastergram",
    "write_report",
]
