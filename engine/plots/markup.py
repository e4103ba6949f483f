"""HTML and SVG pictures, made without matplotlib, whose import costs more than a small fit."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
import xarray as xr
from PIL import Image

from spotfuse.data.dataset import Images
from spotfuse.plots.selection import Raster, Trace, pictures, rings, tick_positions
from spotfuse.style import BOUND, GAP, LINE_COLOURS, NO_VALUE

RASTER_LIMITS = (400, 860)  # rows and columns: each keeps at least one pixel on the page


def table(header: Sequence[str], rows: Iterable[Sequence[str]], style: str = "") -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [line("th", header)] * bool(header) + [line("td", cells) for cells in rows]
    return f'<table class="{style}">{"".join(lines)}</table>'


def png(shares: np.ndarray, colours: Sequence[str], missing: str) -> str:
    """A data URI of `shares`, whose 0 to 1 runs evenly through `colours`."""
    *stops, gap = [list(bytes.fromhex(colour[1:])) for colour in (*colours, missing)]
    at, levels = np.linspace(0, 1, len(stops)), np.linspace(0, 1, 255)
    palette = np.stack([np.interp(levels, at, part) for part in np.transpose(stops)], 1)
    image = Image.fromarray(np.nan_to_num(shares.clip(0, 1) * 254, nan=255).round().astype("uint8"))
    image.putpalette(np.vstack([palette.round(), gap]).astype("uint8").tobytes())
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def strip(
    posterior: xr.Dataset,
    data: Images,
    aoi: int,
    frames: np.ndarray,
    channel: int,
    places: int,
    marked: int | None = None,
) -> str:
    """Rows of images under rows of text, with room for `places` frames. Rings mark fitted spots."""
    above = {"frame": [str(number) for number in posterior["frame"].values[frames]]}
    for label, name in (("p(specific)", "p_specific"), ("χ²", "chi2")):
        values = posterior.variables[name].values[aoi, frames, channel]
        above[label] = ["" if np.isnan(value) else f"{value:.2f}" for value in values]
    left, cell, top = 84, 860 / places, 16 * len(above) + 4
    tile = cell * data.side / (data.side + 1)
    parts = [
        f'<rect {_place(left + j * cell, 0, tile, top)} fill="{NO_VALUE}"/>'
        for j in np.flatnonzero(frames == marked)
    ]
    for i, (name, texts) in enumerate(above.items()):
        parts.append(_text(left - 8, 16 * i + 10, name, "end"))
        parts += [_text(left + j * cell + tile / 2, 16 * i + 10, t) for j, t in enumerate(texts)]
    rows = pictures(posterior, data, aoi, frames, channel)
    for i, (name, picture) in enumerate(rows.items()):
        parts.append(_text(left - 8, top + i * cell + tile / 2, name, "end"))
        width = (len(frames) - 1) * cell + tile
        parts.append(_image(left, top + i * cell, width, tile, png(*picture, GAP)))
    for colour, spots in rings(posterior, data, aoi, frames, channel).items():
        for x, y in spots.T * cell + (left, top + cell):
            parts.append(
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="11" fill="none" stroke="{colour}"/>'
            )
    return _svg(960, top + len(rows) * cell, "raw and fitted images", parts)


def raster_svg(raster: Raster, what: str = "p(specific)") -> str:
    rows, columns = raster.values.shape
    left, top, width = 84, 26, RASTER_LIMITS[1]
    height = rows * min(18, RASTER_LIMITS[0] // rows)
    scale = png(np.linspace(0, 1, 64)[None], (GAP, BOUND), NO_VALUE)
    parts = [
        _image(left, top, width, height, png(raster.values, (GAP, BOUND), NO_VALUE)),
        _box(left, top, width, height),
        _text(left + width / 2, top + height + 30, "frame"),
        _text(left - 8, 10, "AOI", "end"),
        _text(left + width - 120, 10, f"{what}  0", "end"),
        _image(left + width - 114, 5, 100, 10, scale),
        _box(left + width - 114, 5, 100, 10),
        _text(left + width, 10, "1", "end"),
    ]
    for i in tick_positions(raster.aois, max(1, height // 17)):
        parts.append(_text(left - 8, top + (i + 0.5) * height / rows, raster.aois[i], "end"))
    for j in tick_positions(raster.frames, 10):
        x = left + (j + 0.5) * width / columns
        parts.append(f'<path class="frame" d="M{x:.1f} {top + height}v4"/>')
        parts.append(_text(x, top + height + 14, raster.frames[j]))
    return _svg(960, top + height + 40, f"{what} by AOI and frame", parts)


def trace_svg(trace: Trace) -> str:
    left, top, width, height = 66, 24, 234, 120
    first, last = float(trace.steps[0]), float(max(trace.steps[-1], trace.steps[0] + 1))
    low, high = trace.limits()
    x = (trace.steps - first) / (last - first) * width
    y = ((high - trace.values) / (high - low)).clip(-10, 10) * height
    title = trace.title
    parts = [_text(left + width / 2, 11, title), _text(left + width / 2, top + height + 27, "pass")]
    for value, label in _ticks(low, high):
        level = top + (high - value) / (high - low) * height
        parts.append(f'<path class="grid" d="M{left} {level:.1f}h{width}"/>')
        parts.append(_text(left - 5, level, label, "end"))
    for value, label in _ticks(first, last):
        across = left + (value - first) / (last - first) * width
        parts.append(_text(across, top + height + 12, label))
    # A nested picture clips the early values that lie outside the limits.
    parts.append(f'<svg x="{left}" y="{top}" width="{width}" height="{height}">')
    bands = (high - trace.intervals) / (high - low) * height
    for (bottom, upper), colour in zip(bands, LINE_COLOURS, strict=False):
        place = _place(0, upper, width, bottom - upper)
        parts.append(f'<rect {place} fill="{colour}" opacity="0.12"/>')
    for line, colour in zip(y.T, LINE_COLOURS, strict=False):
        points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, line, strict=True) if b == b)
        parts.append(f'<polyline points="{points}" stroke="{colour}"/>')
    parts += ["</svg>", _box(left, top, width, height)]
    return _svg(316, top + height + 38, title, parts)


def _ticks(low: float, high: float) -> list[tuple[float, str]]:
    """Two to five round values within the limits, with their labels."""
    power = math.floor(math.log10((high - low) / 2.01))
    step = max(s for m in (1, 2, 5) if (s := m * 10.0**power) <= (high - low) / 2)
    values = [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return [(value, f"{value:.{max(0, -power)}f}") for value in values]


def _svg(width: float, height: float, title: str, parts: list[str]) -> str:
    size = f'width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg {size} role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'


def _text(x: float, y: float, text: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(str(text))}</text>'


def _place(x: float, y: float, width: float, height: float) -> str:
    return f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'


def _image(x: float, y: float, width: float, height: float, uri: str) -> str:
    return f'<image {_place(x, y, width, height)} preserveAspectRatio="none" href="{uri}"/>'


def _box(x: float, y: float, width: float, height: float) -> str:
    return f'<rect class="frame" {_place(x, y, width, height)}/>'
