"""One open page: the whole fit on the left, and one AOI on the right."""

from collections.abc import Callable
from concurrent.futures import Future
from html import escape
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from bokeh import models, palettes
from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.plotting import figure
from bokeh.transform import linear_cmap

from spotfuse import style
from spotfuse.errors import InputError
from spotfuse.plots import markup, selection
from spotfuse.plots.figures import STRIP_FRAMES
from spotfuse.plots.record import TRACES, trace_label
from spotfuse.plots.viewer.store import Store

HELP = "↑ ↓ AOI · ← → frame (Shift: a page) · r reject or restore · c channel · q quit"
FRAME_KEYS = {"ArrowRight": 1, "ArrowLeft": -1, "PageDown": STRIP_FRAMES, "PageUp": -STRIP_FRAMES}
RASTER_LIMITS = (2000, 600)
LEFT, RIGHT = 540, 880  # widths, in pixels
_MARKS = ("frame", "mean", "lower", "upper", "colour")


class Page:
    """`aoi`, `frame` and `channel` are positions. Users' text goes only into escaped HTML."""

    def __init__(
        self,
        document: Document,
        store: Store,
        place: tuple[int, int | None, int],
        stop: Callable[[], None],
    ) -> None:
        self.document, self.store, self.posterior, self.stop = (
            document,
            store,
            store.posterior,
            stop,
        )
        self.aoi, frame, self.channel = place
        self.numbers, self.aois = self.posterior["frame"].values, self.posterior["aoi"].values
        self.frame = frame or 0
        self.ranks, self.pending = pd.DataFrame(index=self.aois), Future[Any]()
        self.heading, self.strips, self.problem = _div(RIGHT), _div(RIGHT), _div(RIGHT)
        self.heading.name = "heading"
        self.rates = _div(LEFT, "<p>Working out the rates…</p>")
        self.rows = models.ColumnDataSource(self._columns(), name="rows")
        self.rows.selected.indices = [self.aoi]
        self.rows.selected.on_change("indices", lambda attr, old, new: self._choose(new))

        table, keys = self._table(), models.Div(visible=False)
        keys.on_change("tags", lambda attr, old, new: self._press(new[0]))
        listen = Path(__file__).with_name("keys.js").read_text("utf-8")
        script = models.CustomJS(args={"keys": keys, "table": table}, code=listen)
        document.js_on_event("document_ready", script)
        maps = row(*self._field(), self._rastergram())
        left = column(maps, table, self.rates)
        right = column(self.heading, self.problem, self.strips, *self._traces(), keys)
        document.add_root(
            column(_div(LEFT + RIGHT, f'<p class="note">{HELP}</p>'), row(left, right))
        )
        document.title = "spotfuse"
        self._draw_channel()
        self._draw_aoi(follow=frame is None)
        document.on_event("document_ready", lambda event: self._start_kinetics())

    def _columns(self) -> dict[str, Any]:
        posterior, ranks = self.posterior, self.ranks.reindex(columns=["score", "fault", "counted"])
        rejected = np.isin(self.aois, list(self.store.rejected()))
        states = [rejected, ~posterior["mask"].values.astype(bool), ranks["counted"].eq(False)]
        status = np.select(states, ["rejected", "masked", "outlier"], "")
        on_target = posterior["on_target"].values.astype(bool)
        places = self.store.positions
        x, y = np.zeros((2, len(self.aois))) if places is None else places[:, self.channel].T
        return {
            "aoi": self.aois,
            "kind": np.where(on_target, "target", "control"),
            "bound": selection.mean_of_finite(posterior["p_specific"].values[..., self.channel], 1),
            "score": ranks["score"].fillna(0).to_numpy(float),
            "fault": ranks["fault"].astype(object).to_numpy(na_value="").astype(str),
            "status": status,
            "x": x.copy(),
            "y": y.copy(),
            "marker": np.select([status != "", on_target], ["x", "circle"], "square"),
        }

    def _table(self) -> models.DataTable:
        columns = []
        for name, width in dict(aoi=50, kind=70, bound=70, score=60, fault=130, status=80).items():
            title = {"aoi": "AOI", "bound": "share bound"}.get(name, name)
            columns.append(models.TableColumn(field=name, title=title, width=width))
            if name in ("bound", "score"):
                columns[-1].update(formatter=models.NumberFormatter(format="0.00", nan_format=""))
                columns[-1].update(default_sort="descending")
        table = models.DataTable(source=self.rows, columns=columns, width=LEFT, height=300)
        table.update(index_position=None, reorderable=False, scroll_to_selection=False)
        table.stylesheets = [f".slick-cell.selected {{ background: {style.NO_VALUE} }}"]
        return table

    def _field(self) -> list[figure]:
        if self.store.positions is None:
            return []
        plot = _plot(LEFT // 2, 290, "tap,wheel_zoom,pan,reset", title="field", name="field")
        plot.update(match_aspect=True, y_range=models.DataRange1d(flipped=True))
        plot.add_tools(models.HoverTool(tooltips="AOI @aoi, @kind @status"))
        shade = linear_cmap("bound", _blues(), 0, 1)
        look = {"fill_color": shade, "line_color": style.NEUTRAL, "nonselection_alpha": 1}
        chosen = {"selection_line_color": style.MARK, "selection_line_width": 4}
        size = float(np.clip(110 / len(self.aois) ** 0.5, 4, 10))
        plot.scatter("x", "y", size, marker="marker", source=self.rows, **look, **chosen)
        return [plot]

    def _rastergram(self) -> figure:
        self.targets = selection.target_rows(self.posterior)
        self.raster, self.pointer = models.ColumnDataSource({"image": []}), _mark("width")
        span, rows = np.ptp(self.numbers) + 1, max(len(self.targets), 1)
        width = LEFT if self.store.positions is None else LEFT // 2
        plot = _plot(width, 290, "wheel_zoom,pan,reset", title="p(specific)", name="rastergram")
        plot.x_range = models.Range1d(self.numbers.min() - 0.5, self.numbers.min() - 0.5 + span)
        plot.y_range, plot.yaxis.visible = models.Range1d(rows, 0), False
        colours = models.LinearColorMapper(_blues(), low=0, high=1, nan_color=style.NO_VALUE)
        corner = {"x": self.numbers.min() - 0.5, "y": 0, "dw": span, "dh": rows}
        plot.image("image", **corner, source=self.raster, color_mapper=colours)
        plot.add_layout(self.pointer)
        plot.on_event("tap", self._on_raster)
        return plot

    def _traces(self) -> list[figure]:
        self.marks = {n: models.ColumnDataSource({key: [] for key in _MARKS}) for n in TRACES}
        self.cursor, plots = _mark("height"), []
        frames = models.Range1d(self.numbers.min() - 1, self.numbers.max() + 1)
        for name, source in self.marks.items():
            last = name == TRACES[-1]
            plot = _plot(RIGHT, 78 + 22 * last, "xwheel_zoom,xpan,reset", name=name)
            plot.update(x_range=frames, min_border_left=100, min_border_top=4, min_border_bottom=4)
            plot.frame_align = False  # or each new scale would lay out all the plots again
            if name == "p_specific":
                plot.y_range = models.Range1d(-0.1, 1.1)
            plot.xaxis.visible, plot.yaxis.ticker.desired_num_ticks = last, 3
            plot.yaxis.update(axis_label=trace_label(name), axis_label_text_font_size="11px")
            plot.yaxis.update(axis_label_text_font_style="normal", minor_tick_line_color=None)
            look = {"color": "colour", "source": source}
            if f"{name}_lower" in self.posterior:
                plot.segment("frame", "lower", "frame", "upper", alpha=0.5, **look)
            plot.scatter("frame", "mean", 3, marker="square", line_color=None, **look)
            plot.add_layout(self.cursor)
            plot.on_event("tap", lambda event: self._go_to(self._nearest(event.x)))
            plots.append(plot)
        return plots

    def _nearest(self, number: float) -> int:
        return int(abs(self.numbers - number).argmin())

    def _on_raster(self, event: Any) -> None:
        if 0 <= event.y < len(self.targets):
            self.aoi, self.frame = int(self.targets[int(event.y)]), self._nearest(event.x)
            self.rows.selected.indices = [self.aoi]
            self._draw_aoi(follow=False)

    def _choose(self, rows: list[int]) -> None:
        if rows and rows[0] != self.aoi:
            self.aoi = rows[0]
            self._draw_aoi(follow=True)

    def _press(self, key: str) -> None:
        if key in FRAME_KEYS:
            self._go_to(self.frame + FRAME_KEYS[key])
        elif key == "c":
            self.channel = (self.channel + 1) % self.posterior.sizes["channel"]
            self._draw_channel()
            self._draw_aoi(follow=False)
        elif key == "r":
            self._reject()
        elif key == "q":
            self.heading.text = "<h3>The viewer has stopped. You can close this page.</h3>"
            self.stop()

    def _reject(self) -> None:
        try:
            self.store.toggle(int(self.aois[self.aoi]))
        except (InputError, OSError) as error:
            return self._complain(f"Nothing was changed: {error}")
        unsaved = "This fit has no folder, so rejections last only until the viewer stops."
        self._complain("" if self.store.folder else unsaved)
        self._draw_rows()
        self.rates.styles = {"opacity": "0.3"}
        self.pending.cancel()
        self.pending = self._later(self.store.rates, self._draw_rates)

    def _complain(self, text: str) -> None:
        self.problem.text = f'<p class="problem">{escape(text)}</p>' * bool(text)

    def _later(self, work: Callable[[], Any], draw: Callable[[Any], None]) -> Future:
        def finish() -> None:
            if error := future.exception():
                return self._complain(str(error))
            draw(future.result())

        future = self.store.worker.submit(work)
        future.add_done_callback(
            lambda _: future.cancelled() or self.document.add_next_tick_callback(finish)
        )
        return future

    def _start_kinetics(self) -> None:
        self.pending = self._later(self.store.rates, self._draw_rates)
        self._later(self.store.ranking, self._draw_rows)

    def _draw_rates(self, html: str) -> None:
        self.rates.update(text=html, styles={"opacity": "1" if self.pending.done() else "0.3"})

    def _draw_rows(self, ranks: pd.DataFrame | None = None) -> None:
        self.ranks = self.ranks if ranks is None else ranks
        self.rows.data = self._columns()
        self._draw_heading()

    def _draw_channel(self) -> None:
        values = selection.Raster.of(self.posterior, self.channel, RASTER_LIMITS).values
        self.raster.data = {"image": [values.astype(np.float32)] * bool(values.size)}
        self.rows.data = self._columns()

    def _draw_heading(self) -> None:
        remarks = [self.rows.data[name][self.aoi] for name in ("status", "fault")]
        title = selection.describe_record(self.posterior, self.aoi, self.channel)
        self.heading.text = f"<h3>{escape(' · '.join([title, *filter(None, remarks)]))}</h3>"

    def _draw_aoi(self, follow: bool) -> None:
        """With `follow`, go to its first binding."""
        own, _ = self.store.record(self.aoi)
        parts: dict[str, list[tuple]] = {name: [] for name in TRACES}
        channels = list(zip(range(own.sizes["channel"]), cycle(style.LINE_COLOURS)))
        for channel, colour in sorted(channels, key=lambda each: each[0] == self.channel):
            for name in TRACES:
                for kind, *values in selection.trace_points(own, 0, channel, name):
                    if kind != "other" or channel == self.channel:
                        shade = style.NONSPECIFIC if kind == "other" else colour
                        parts[name].append((*values, np.full(len(values[0]), shade, object)))
        for name, source in self.marks.items():
            columns = map(np.concatenate, zip(*parts[name], strict=True))
            source.data = dict(zip(_MARKS, columns, strict=True))
        row = np.flatnonzero(self.targets == self.aoi)
        self.pointer.update(visible=bool(row.size), location=float(row.sum()) + 0.5)
        self._go_to(selection.first_binding(own, 0, self.channel) if follow else self.frame)
        self._draw_heading()
        self.store.worker.submit(self.store.record, (self.aoi + 1) % len(self.aois))  # likely next

    def _go_to(self, frame: int) -> None:
        self.frame = int(np.clip(frame, 0, len(self.numbers) - 1))
        (own, data), parts = self.store.record(self.aoi), []
        frames = selection.frames_around(self.frame, STRIP_FRAMES, len(self.numbers))
        for channel, colour in zip(range(own.sizes["channel"]), cycle(style.LINE_COLOURS)):
            name = escape(selection.describe_record(own, None, channel))
            parts.append(f'<b style="color: {colour}">{name}</b>')
            parts.append(markup.strip(own, data, 0, frames, channel, STRIP_FRAMES, self.frame))
        self.strips.text, self.cursor.location = "".join(parts), float(self.numbers[self.frame])


def _div(width: int, html: str = "") -> models.Div:
    sheets = [style.css(), "h3 { margin: 0 } .bk-clearfix { width: 100% } svg { width: 100% }"]
    return models.Div(text=html, width=width, margin=(0, 8), disable_math=True, stylesheets=sheets)


def _plot(width: int, height: int, tools: str, **options: Any) -> figure:
    plot = figure(width=width, height=height, tools=tools, toolbar_location=None, **options)
    plot.grid.visible = False
    plot.toolbar.active_scroll = plot.select_one(models.WheelZoomTool)
    plot.toolbar.active_scroll.modifiers = {"ctrl": True}
    plot.js_on_event("doubletap", models.CustomJS(args={"plot": plot}, code="plot.reset.emit()"))
    return plot


def _mark(dimension: Any) -> models.Span:
    return models.Span(location=0, dimension=dimension, line_color=style.MARK, line_width=2)


def _blues() -> Any:
    return palettes.interp_palette((style.GAP, style.BOUND), 64)
