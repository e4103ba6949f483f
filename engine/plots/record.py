"""One AOI's images above its traces."""

from typing import TYPE_CHECKING

import numpy as np

from spotfuse import style
from spotfuse.data import Dataset
from spotfuse.data.dataset import as_fitted
from spotfuse.plots import selection
from spotfuse.plots.figures import STRIP_FRAMES, draw_strip
from spotfuse.results import HasPosterior
from spotfuse.style import PLAIN, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TRACES = ("p_specific", "height", "width", "x", "y", "background", "chi2")
COLOURS = {"specific": style.BOUND, "other": style.NONSPECIFIC, "image": style.NEUTRAL}


def trace_label(name: str) -> str:
    title = {"p_specific": "p(specific)", "chi2": "χ²"}.get(name, name)
    return selection.with_units(title, name).replace(" (", "\n(")


def plot_aoi(
    fit: HasPosterior, data: Dataset, aoi: int, frame: int | None = None, channel: str | None = None
) -> "Figure":
    """The images around frame number `frame` (by default the first binding), and every trace."""
    posterior, figure = fit.posterior, new_figure(12, 10)
    as_fitted(data, posterior, quick=True)
    row, centre, column = selection.first_place(posterior, aoi, frame, channel)
    centre = selection.first_binding(posterior, row, column) if centre is None else centre
    numbers = posterior["frame"].values
    frames = selection.frames_around(centre, STRIP_FRAMES, len(numbers))
    title = selection.describe_record(posterior, row, column)
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", **PLAIN)

    strip, *below = figure.subplots(1 + len(TRACES), height_ratios=[2.6] + [1] * len(TRACES))
    draw_strip(strip, posterior, data, row, frames, column)
    strip.get_xticklabels()[centre - frames[0]].set_backgroundcolor(style.NO_VALUE)
    traces, margin = dict(zip(TRACES, below, strict=True)), 0.5 + 0.005 * np.ptp(numbers)
    for name, axes in traces.items():
        for kind, *points in selection.trace_points(posterior, row, column, name):
            _draw_points(axes, name, COLOURS["specific" if name == "p_specific" else kind], *points)
        if "low" in (limits := posterior[name].attrs):
            room = 0.04 * (limits["high"] - limits["low"])
            axes.set_ylim(limits["low"] - room, limits["high"] + room)
        span = numbers[frames].min() - 0.5, numbers[frames].max() + 0.5
        axes.axvspan(*span, color=style.MARK, alpha=0.15, linewidth=0, zorder=0)
        axes.axvline(numbers[centre], color=style.MARK, linewidth=0.8, zorder=0)
        axes.set_xlim(numbers.min() - margin, numbers.max() + margin)
        axes.set_ylabel(trace_label(name), fontsize="small")
        axes.tick_params(labelsize="small", labelbottom=name == TRACES[-1])
        axes.locator_params("x", integer=True, min_n_ticks=1)
    traces["p_specific"].set_ylim(-0.08, 1.08)
    traces["height"].set_ylim(0, 1.08 * max(traces["height"].get_ylim()[1], 1))
    traces["chi2"].axhline(1, color=style.NONSPECIFIC, linewidth=0.6, zorder=0)
    below[-1].set_xlabel("frame")
    _draw_legend(figure, posterior.attrs["level"])
    figure.align_ylabels(below)
    return figure


def _draw_points(axes: "Axes", name: str, colour: str, *points: np.ndarray) -> None:
    frames, mean, lower, upper = points
    if name in ("p_specific", "chi2"):
        axes.plot(frames, mean, ".-", color=colour, linewidth=0.6, markersize=3)
        return
    # One line broken by NaN draws far faster than a collection of bars.
    bars = np.stack([lower, upper, np.full_like(lower, np.nan)], 1).ravel()
    axes.plot(frames.repeat(3), bars, color=colour, linewidth=0.8, alpha=0.5)
    axes.plot(frames, mean, ".", color=colour, markersize=3)


def _draw_legend(figure: "Figure", level: float) -> None:
    from matplotlib.lines import Line2D

    interval = f"{100 * level:g}% interval"
    entries = [
        Line2D([], [], color=style.BOUND, marker="o", linestyle="", label="specific spot"),
        Line2D([], [], color=style.NONSPECIFIC, marker="o", linestyle="", label="other spot"),
        Line2D([], [], color=style.NEUTRAL, marker="|", markersize=11, ls="", label=interval),
    ]
    figure.legend(handles=entries, loc="upper right", ncols=3, frameon=False, borderaxespad=0.2)
