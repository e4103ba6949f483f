"""matplotlib figures of a whole fit. They belong to no window: save them with `savefig`."""

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from spotfuse import style
from spotfuse.data import Dataset
from spotfuse.data.dataset import as_fitted
from spotfuse.errors import InputError
from spotfuse.plots import selection
from spotfuse.results import HasPosterior
from spotfuse.style import PLAIN, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

STRIP_FRAMES, MOST_STRIP_FRAMES = 15, 60


def plot_rastergram(fit: HasPosterior, channel: str | None = None, sort: bool = False) -> "Figure":
    """p(specific) of every on-target AOI in use. `sort` orders them by their first binding."""
    column = selection.locate(fit.posterior, "channel", channel)
    raster = selection.Raster.of(fit.posterior, column, (400, 800), sort)
    if not raster.values.size:
        raise InputError("there is no rastergram to draw: no on-target AOI is in use")
    figure = new_figure(10, min(5.5, 1.8 + 0.2 * len(raster.aois)))
    axes = figure.subplots()
    colours = style.colour_map((style.GAP, style.BOUND), style.NO_VALUE)
    image = axes.imshow(raster.values, colours, aspect="auto", interpolation="nearest")
    image.set_clim(0, 1)
    for axis, numbers, most in ((axes.xaxis, raster.frames, 10), (axes.yaxis, raster.aois, 20)):
        ticks = selection.tick_positions(numbers, most)
        axis.set_ticks(ticks, [str(number) for number in numbers[ticks]])
    axes.set(xlabel="frame", ylabel="AOI, by first binding" if sort else "AOI")
    axes.set_title(selection.describe_record(fit.posterior, None, column), loc="left", **PLAIN)
    axes.set_title(raster.note(), loc="right", fontsize="small")
    figure.colorbar(image, label="p(specific)", pad=0.02)
    return figure


def plot_convergence(fit: HasPosterior) -> "Figure":
    """The ELBO and the globals during the fit, scaled to leave out its first tenth."""
    traces = selection.traces(fit.posterior, 2000)
    rows = max(1, -(-len(traces) // 3))
    figure = new_figure(11, 0.4 + 2.5 * rows)
    state = "Converged" if fit.posterior.attrs["converged"] else "Not converged"
    figure.suptitle(f"{state} in {fit.posterior.attrs['passes']} passes")
    for place, trace in enumerate(traces, 1):
        axes = figure.add_subplot(rows, 3, place, xlabel="pass", ylim=trace.limits())
        axes.set_title(trace.title, fontsize="medium", **PLAIN)
        axes.ticklabel_format(useOffset=False)
        for band, colour in zip(trace.intervals, cycle(style.LINE_COLOURS)):
            axes.axhspan(*band, color=colour, alpha=0.12, linewidth=0)
        lines = [
            axes.plot(trace.steps, values, color=colour, linewidth=1.2)[0]
            for values, colour in zip(trace.values.T, cycle(style.LINE_COLOURS))
        ]
        if len(lines) > 1:
            for text in axes.legend(lines, trace.lines, fontsize="small").get_texts():
                text.update(PLAIN)
    return figure


def plot_images(
    fit: HasPosterior,
    data: Dataset,
    aoi: int,
    frames: Sequence[int] | None = None,
    channel: str | None = None,
) -> "Figure":
    """Raw, fitted and residual images of these frame numbers, by default the first binding's."""
    posterior = fit.posterior
    as_fitted(data, posterior, quick=True)
    row = selection.locate(posterior, "aoi", aoi)
    column = selection.locate(posterior, "channel", channel)
    if frames is None:
        centre = selection.first_binding(posterior, row, column)
        places = selection.frames_around(centre, STRIP_FRAMES, posterior.sizes["frame"])
    elif 1 <= len(frames) <= MOST_STRIP_FRAMES:
        places = np.array([selection.locate(posterior, "frame", frame) for frame in frames])
    else:
        raise InputError(f"give 1 to {MOST_STRIP_FRAMES} frames to draw, not {len(frames)}")
    figure = new_figure(max(3.5, 1.2 + 0.72 * len(places)), 3.1)
    figure.suptitle(selection.describe_record(posterior, row, column), **PLAIN)
    draw_strip(figure.subplots(), posterior, data, row, places, column)
    return figure


def draw_strip(
    axes: "Axes", posterior: xr.Dataset, data: Dataset, aoi: int, frames: np.ndarray, channel: int
) -> None:
    """Three rows of images in which cell (i, j) starts at x = j, y = i. Rings mark fitted spots."""
    side, cell = data.side, data.side + 1
    tile = side / cell
    pictures = selection.pictures(posterior, data, aoi, frames, channel)
    for row, (picture, colours) in enumerate(pictures.values()):
        extent = (0, len(frames) - 1 + tile, row + tile, row)
        colour_map = style.colour_map(colours, style.GAP)
        axes.imshow(picture, colour_map, vmin=0, vmax=1, extent=extent, interpolation="nearest")
    for colour, (x, y) in selection.rings(posterior, data, aoi, frames, channel).items():
        axes.scatter(x, 1 + y, s=300, facecolors="none", edgecolors=colour, linewidths=1)
    labels = [str(number) for number in posterior["frame"].values[frames]]
    axes.set_xticks(np.arange(len(frames)) + tile / 2, labels, fontsize="small")
    axes.set_yticks(np.arange(len(pictures)) + tile / 2, list(pictures))
    axes.set(xlim=(0, len(frames) - 1 + tile), ylim=(len(pictures) - 1 + tile, 0), frame_on=False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
