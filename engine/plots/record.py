"""One AOI's images above its traces, as a figure or in a window."""

from typing import TYPE_CHECKING, Any

import numpy as np

from spotfuse import style
from spotfuse.data import Dataset
from spotfuse.data.dataset import as_fitted
from spotfuse.errors import InputError
from spotfuse.plots import selection
from spotfuse.plots.figures import STRIP_FRAMES, draw_strip
from spotfuse.results import HasPosterior
from spotfuse.style import PLAIN, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SIZE = (12, 10)
TRACES = ("p_specific", "height", "width", "x", "y", "background", "chi2")
TITLES = {"p_specific": "p(specific)", "chi2": "χ²"}
# key: steps in (AOI, frame, channel)
KEYS = {
    "down": (1, 0, 0),
    "up": (-1, 0, 0),
    "right": (0, 1, 0),
    "left": (0, -1, 0),
    "pagedown": (0, STRIP_FRAMES, 0),
    "pageup": (0, -STRIP_FRAMES, 0),
    "shift+right": (0, STRIP_FRAMES, 0),
    "shift+left": (0, -STRIP_FRAMES, 0),
    "c": (0, 0, 1),
}
HELP = "↑ ↓ AOI    ← → frame (with shift: a page)    click a trace: go there    c channel    q quit"


class NoWindowError(InputError):
    """matplotlib has no display, or no toolkit to open a window with."""


def plot_aoi(
    fit: HasPosterior, data: Dataset, aoi: int, frame: int | None = None, channel: str | None = None
) -> "Figure":
    """The images around frame number `frame` (by default the first binding), and every trace."""
    return RecordView(new_figure(*SIZE), fit, data, aoi, frame, channel).figure


def browse(
    fit: HasPosterior,
    data: Dataset,
    aoi: int | None = None,
    frame: int | None = None,
    channel: str | None = None,
) -> "RecordView":
    """Open `plot_aoi` in a window where keys step through AOIs and frames, until it is closed."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=SIZE, dpi=85, layout="constrained")
    try:
        canvas = figure.canvas
        if not (canvas.required_interactive_framework or hasattr(canvas, "handle_event")):
            raise NoWindowError("matplotlib cannot open a window here; save a picture instead")
        view = RecordView(figure, fit, data, aoi, frame, channel)
    except InputError:
        pyplot.close(figure)
        raise
    view.listen()
    pyplot.show()
    return view


class RecordView:
    """Draws one AOI and channel on a figure. `aoi`, `frame` and `channel` are positions."""

    def __init__(
        self,
        figure: "Figure",
        fit: HasPosterior,
        data: Dataset,
        aoi: int | None,
        frame: int | None,
        channel: str | None,
    ) -> None:
        self.figure, self.posterior, self.data = figure, fit.posterior, data
        as_fitted(data, self.posterior, quick=True)
        self.aoi = selection.locate(self.posterior, "aoi", aoi)
        self.channel = selection.locate(self.posterior, "channel", channel)
        self.frame = (
            selection.first_binding(self.posterior, self.aoi, self.channel)
            if frame is None
            else selection.locate(self.posterior, "frame", frame)
        )
        self.numbers = self.posterior["frame"].values
        self.strip, *traces = figure.subplots(
            1 + len(TRACES), height_ratios=[2.6] + [1] * len(TRACES)
        )
        self.traces: dict[str, Axes] = dict(zip(TRACES, traces, strict=True))
        self._marks: list[Any] = []
        for axes in traces[:-1]:
            axes.sharex(traces[-1])
        self._draw_traces()
        self._draw_frames()
        self._draw_legend()
        figure.align_ylabels(traces)

    def listen(self) -> None:
        canvas = self.figure.canvas
        self.figure.supxlabel(HELP, fontsize="small")
        # matplotlib's own keys include the arrows and c; `_on_key` passes on only the others.
        if canvas.manager is not None and canvas.manager.key_press_handler_id is not None:
            canvas.mpl_disconnect(canvas.manager.key_press_handler_id)
        # A canvas holds bound methods weakly, so these lambdas are what keeps the view alive.
        canvas.mpl_connect("key_press_event", lambda event: self._on_key(event))
        canvas.mpl_connect("button_press_event", lambda event: self._on_click(event))

    def step(self, aois: int, frames: int, channels: int) -> None:
        aoi_count, frame_count, channel_count = self.data.shape
        self.aoi = int(np.clip(self.aoi + aois, 0, aoi_count - 1))
        self.frame = int(np.clip(self.frame + frames, 0, frame_count - 1))
        self.channel = (self.channel + channels) % channel_count
        if aois or channels:
            self._draw_traces()
        self._draw_frames()
        self.figure.canvas.draw_idle()

    def _on_key(self, event: Any) -> None:
        from matplotlib.backend_bases import key_press_handler

        if event.key in KEYS:
            self.step(*KEYS[event.key])
        else:
            key_press_handler(event)

    def _on_click(self, event: Any) -> None:
        zooming = event.canvas.widgetlock.locked()
        if event.inaxes in self.traces.values() and not zooming:
            self.step(0, int(np.abs(self.numbers - event.xdata).argmin()) - self.frame, 0)

    def _values(self, name: str) -> np.ndarray:
        return self.posterior.variables[name].values[self.aoi, :, self.channel]

    def _draw_traces(self) -> None:
        title = selection.describe_record(self.posterior, self.aoi, self.channel)
        self.figure.suptitle(title, x=0.01, ha="left", fontweight="bold", **PLAIN)
        self._marks = []
        specific, nonspecific = selection.spot_kinds(self.posterior, self.aoi, self.channel)
        for name, axes in self.traces.items():
            axes.clear()
            label = selection.with_units(TITLES.get(name, name), name)
            axes.set_ylabel(label.replace(" (", "\n("), fontsize="small")
            axes.tick_params(labelsize="small", labelbottom=name == TRACES[-1])
            values = self._values(name)
            if values.ndim == 2:
                self._draw_intervals(axes, name, nonspecific, style.NONSPECIFIC)
                self._draw_intervals(axes, name, specific, style.BOUND)
            elif name == "background":
                self._draw_intervals(axes, name, np.isfinite(values), style.NEUTRAL)
            else:
                colour = style.BOUND if name == "p_specific" else style.NEUTRAL
                axes.plot(self.numbers, values, ".-", color=colour, linewidth=0.6, markersize=3)
            if "low" in (limits := self.posterior[name].attrs):
                margin = 0.04 * (limits["high"] - limits["low"])
                axes.set_ylim(limits["low"] - margin, limits["high"] + margin)
        self.traces["p_specific"].set_ylim(-0.08, 1.08)
        self.traces["height"].set_ylim(0, 1.08 * max(self.traces["height"].get_ylim()[1], 1))
        self.traces["chi2"].axhline(1, color=style.NONSPECIFIC, linewidth=0.6, zorder=0)
        margin = 0.5 + 0.005 * np.ptp(self.numbers)
        axes.set(xlabel="frame", xlim=(self.numbers.min() - margin, self.numbers.max() + margin))
        axes.locator_params("x", integer=True, min_n_ticks=1)

    def _draw_intervals(self, axes: "Axes", name: str, shown: np.ndarray, colour: str) -> None:
        frames = self.numbers[np.nonzero(shown)[0]]
        mean, lower, upper = (self._values(name + end)[shown] for end in ("", "_lower", "_upper"))
        # One line broken by NaN draws far faster than a collection of bars.
        bars = np.stack([lower, upper, np.full_like(lower, np.nan)], 1).ravel()
        axes.plot(frames.repeat(3), bars, color=colour, linewidth=0.8, alpha=0.5)
        axes.plot(frames, mean, ".", color=colour, markersize=3)

    def _draw_frames(self) -> None:
        frames = selection.frames_around(self.frame, STRIP_FRAMES, len(self.numbers))
        self.strip.clear()
        draw_strip(self.strip, self.posterior, self.data, self.aoi, frames, self.channel)
        self.strip.get_xticklabels()[self.frame - frames[0]].set_backgroundcolor(style.NO_VALUE)
        for mark in self._marks:
            mark.remove()
        span = self.numbers[frames].min() - 0.5, self.numbers[frames].max() + 0.5
        self._marks = []
        for axes in self.traces.values():
            self._marks += [
                axes.axvspan(*span, color=style.MARK, alpha=0.15, linewidth=0, zorder=0),
                axes.axvline(self.numbers[self.frame], color=style.MARK, linewidth=0.8, zorder=0),
            ]

    def _draw_legend(self) -> None:
        from matplotlib.lines import Line2D

        level = f"{100 * self.posterior.attrs['level']:g}% interval"
        entries = [
            Line2D([], [], color=style.BOUND, marker="o", linestyle="", label="specific spot"),
            Line2D([], [], color=style.NONSPECIFIC, marker="o", linestyle="", label="other spot"),
            Line2D([], [], color=style.NEUTRAL, marker="|", markersize=11, ls="", label=level),
        ]
        self.figure.legend(
            handles=entries, loc="upper right", ncols=3, frameon=False, borderaxespad=0.2
        )
