"""One picture that shows whether an extraction went right."""

import io
import zlib
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from spotfuse.extraction.cropping import FIELD_FRAMES
from spotfuse.extraction.finding.targets import Targets
from spotfuse.extraction.pipeline import Extraction
from spotfuse.files import atomic_write

TARGET, CONTROL, DARK, DROPPED, EXCLUDED = "#F0B400", "#56B4E9", "#009E73", "#FF3B30", "#E879D0"
SET_ASIDE = {"": TARGET, "too close": DROPPED, "elongated": EXCLUDED, "aggregate": CONTROL}
SET_ASIDE |= {"at the edge": DARK, "faint": "0.6"}
LINES = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")
MAX_NUMBERED = 60  # more numbers than this would hide the field
WIDTH, FIELD_WIDTH, FIELD_LEFT, PLOTS_HEIGHT = 12.0, 8.8, 0.75, 3.2  # inches
SEARCH_HEIGHT = 8.0


def render(extraction: Extraction, suffix: str) -> bytes:
    """The content of a picture file with this suffix."""
    figure, content, kind = draw(extraction), io.BytesIO(), suffix[1:].lower()
    # Camera noise barely compresses, so searching it for repeats only costs time.
    fast: dict[str, Any] = {"pil_kwargs": {"compress_type": zlib.Z_RLE}} if kind == "png" else {}
    figure.savefig(content, format=kind, dpi=figure.dpi, **fast)
    return content.getvalue()


def write_picture(content: bytes, path: Path, overwrite: bool) -> None:
    with atomic_write(path, overwrite) as temporary:
        temporary.write_bytes(content)


def draw(extraction: Extraction) -> Figure:
    """A row per channel, then a row of plots. Placed directly, as a layout pass is slow."""
    heights = [
        float(np.clip(FIELD_WIDTH * field.shape[0] / field.shape[1], 4.0, 7.5))
        for field in extraction.fields
    ]
    found = extraction.found
    searched = found.targets or any(channel.mapping.source for channel in found.channels)
    total = (
        sum(heights) + 1.0 * len(heights) + PLOTS_HEIGHT + 0.5 + (SEARCH_HEIGHT if searched else 0)
    )
    figure = Figure((WIDTH, total), dpi=110)
    FigureCanvasAgg(figure)

    def panel(left: float, bottom: float, width: float, height: float, title: str) -> Axes:
        axes = figure.add_axes((left / WIDTH, bottom / total, width / WIDTH, height / total))
        axes.set_title(title, fontsize=10, loc="left", y=1, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        return axes

    data = extraction.data
    frames = data.frame_numbers[:FIELD_FRAMES]
    top = total - 0.9
    for channel, height in enumerate(heights):
        title = f"{data.channels[channel]}: mean of frames {frames[0]} to {frames[-1]}"
        axes = panel(FIELD_LEFT, top - height, FIELD_WIDTH, height, title)
        legend = _draw_field(axes, extraction, channel)
        crops = _mean_crops(extraction, channel)
        for row, (name, crop) in enumerate(crops.items()):
            axes = panel(10.0, top - 1.7 - 2.2 * row, 1.7, 1.7, name)
            low, high = np.min(list(crops.values())), np.max(list(crops.values()))
            axes.imshow(crop, cmap="gray", vmin=low, vmax=high, interpolation="nearest")
            axes.plot(*[(data.side - 1) / 2] * 2, "+", color=DROPPED)
            axes.set(xticks=[], yticks=[])
            axes.set_xlabel(f"{crop.min():.5g} to {crop.max():.5g} counts", fontsize=8)
        top -= height + 1.0
    if searched:
        top -= SEARCH_HEIGHT - 1
        _draw_targets(panel(FIELD_LEFT, top, 7.2, SEARCH_HEIGHT - 1, ""), found.targets)
        _draw_mapping(panel(8.65, top + 3.95, 3.05, 3.05, "Mapping: each pair's miss"), extraction)
        _draw_losses(panel(8.65, top, 3.05, 3.0, "Target loss"), extraction)
    corner = (FIELD_LEFT / WIDTH, 1 - 0.1 / total)
    figure.legend(handles=legend, loc="upper left", bbox_to_anchor=corner, ncols=5, frameon=False)

    means = ", ".join(dict.fromkeys(f"{each.mean:.1f}" for each in data.offsets))
    title = f"Offset: {'estimated' if data.offset_estimated else 'mean'} {means}"
    _draw_histogram(panel(FIELD_LEFT, 0.6, 3.1, 2.4, title), extraction)
    _draw_dark_means(panel(4.7, 0.6, 3.1, 2.4, "Offset drift"), extraction)
    sources = " and ".join(sorted({channel.drift_source for channel in found.channels} - {""}))
    title = f"Stage drift, from {sources}" if sources else "Stage drift"
    _draw_shifts(panel(8.65, 0.6, 3.05, 2.4, title), extraction)
    return figure


def _show(axes: Axes, field: np.ndarray, corner: Any = (0, 0)) -> None:
    low, middle, high = np.percentile(np.nan_to_num(field[::3, ::3]), [1, 50, 99.8])
    high = max(high, low + 4 * (middle - low))  # outlines need a dark background
    # Coloured here, since matplotlib resamples bytes faster than it maps and resamples floats.
    levels = np.clip(np.nan_to_num((field - low) / (high - low or 1)), 0, 1) * 255
    (left, top), (height, width) = np.subtract(corner, 0.5), field.shape
    grey = np.repeat(levels.astype(np.uint8)[..., None], 3, -1)
    axes.imshow(grey, interpolation="nearest", extent=(left, left + width, top + height, top))
    axes.set_anchor("NW")
    axes.set_autoscale_on(False)
    _label(axes, "x (column)", "y (row)")


def _draw_targets(axes: Axes, targets: Targets | None) -> None:
    if not targets:
        _say(axes, "the targets were listed, not found")
        return
    _show(axes, targets.picture, targets.corner)
    for reason, colour in SET_ASIDE.items():
        if len(xy := targets.xy[targets.set_aside == reason]):
            label, marker = f"{reason or 'targets'} ({len(xy)})", "D" if reason else "o"
            axes.plot(*xy.T, marker, mfc="none", mec=colour, ms=9, mew=0.8, label=label)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, fontsize=9, frameon=False)


def _draw_mapping(axes: Axes, extraction: Extraction) -> None:
    for name, channel, colour in zip(
        extraction.data.channels, extraction.found.channels, cycle(LINES)
    ):
        if len((mapping := channel.mapping).pairs):
            label = f"{name}: {mapping.kind}, {mapping.residual:.2f} rms"
            axes.plot(*mapping.misses.T, ".", color=colour, ms=4, label=label)
    if not axes.lines:
        _say(axes, "no mapping was applied")
        return
    reach = max(1.0, *np.abs(axes.axis()))
    axes.set(xlim=(-reach, reach), ylim=(reach, -reach))
    _label(axes, "x (pixels)", "y (pixels)")
    _legend(axes)


def _draw_losses(axes: Axes, extraction: Extraction) -> None:
    if (data := extraction.data).lost is None:
        _say(axes, "no target was seen to leave")
        return
    left = int(data.on_target.sum()) - np.searchsorted(
        np.sort(data.lost), data.frame_numbers, "right"
    )
    axes.step(data.frame_numbers, left, color=LINES[0], where="post")
    axes.set_ylim(0)
    _label(axes, "frame", "targets that are left")


def _draw_field(axes: Axes, extraction: Extraction, channel: int) -> list[Line2D]:
    """Returns the legend's entries."""
    data, legend = extraction.data, []
    _show(axes, extraction.fields[channel])

    def squares(centres: np.ndarray, side: int, colour: str, label: str, width: float) -> None:
        unit = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * side / 2
        outlines = list(centres[:, None] + unit)
        axes.add_collection(PolyCollection(outlines, fc="none", ec=colour, lw=width))
        legend.append(Line2D([], [], ls="", marker="s", mfc="none", mec=colour, label=label))

    on_target, used = data.on_target.numpy(), data.mask.numpy()
    centres, numbers = extraction.centres[extraction.kept, channel], data.aoi_numbers
    groups = [
        (centres[rows], numbers[rows], colour, name)
        for rows, colour, name in [
            (on_target & used, TARGET, "on target"),
            (~on_target & used, CONTROL, "control"),
            (~used, EXCLUDED, "excluded"),
        ]
    ]
    lost = ~extraction.kept
    groups.append((extraction.centres[lost, channel], extraction.numbers[lost], DROPPED, "dropped"))
    few = len(numbers) <= MAX_NUMBERED
    for centres, numbers, colour, name in groups:
        if not len(numbers):
            continue
        squares(centres, data.side, colour, f"{name} ({len(numbers)})", 1.0 if few else 0.7)
        if colour == DROPPED:
            axes.plot(*centres.T, "x", color=colour)
        if len(numbers) <= MAX_NUMBERED and (few or colour in (EXCLUDED, DROPPED)):
            corner = np.array([-1 if few else 1, -1]) * data.side / 2  # beside small squares
            for (x, y), number in zip(centres + corner, numbers, strict=True):
                axes.text(x, y, f" {number}", color=colour, size=7, va="top", clip_on=True)
    if box := extraction.box:
        squares(np.array([[box.x, box.y]]) + (box.size - 1) / 2, box.size, DARK, "dark box", 2.0)
    return legend


def _mean_crops(extraction: Extraction, channel: int) -> dict[str, np.ndarray]:
    """Wrong axes, mapping or drift show here, as a spot that is missing, smeared or off centre."""
    data = extraction.data
    sample = data.images.numpy()[:, :: max(1, data.shape[1] // 40), channel].mean(1)
    on_target, used = data.on_target.numpy(), data.mask.numpy()
    groups = {"Mean on-target AOI": on_target & used, "Mean control AOI": ~on_target & used}
    return {name: sample[rows].mean(0) for name, rows in groups.items() if rows.any()}


def _draw_histogram(axes: Axes, extraction: Extraction) -> None:
    values, weights = extraction.data.offset.values, extraction.data.offset.weights
    axes.vlines(values, 0, weights, color=DARK, lw=float(np.clip(180 / len(values), 0.7, 6)))
    margin = max(1.0, 0.03 * np.ptp(values))
    axes.set(xlim=(values[0] - margin, values[-1] + margin), ylim=(0, None))
    measured = bool(extraction.dark_means) and len(values) > 1
    _label(axes, "counts (the last bin holds the tail)" if measured else "counts", "probability")


def _draw_dark_means(axes: Axes, extraction: Extraction) -> None:
    if not extraction.dark_means:
        _say(axes, "no dark pixels were measured")
        return
    data = extraction.data
    for index, means in enumerate(extraction.dark_means):
        frames = data.frame_numbers if extraction.box else np.arange(1, len(means) + 1)
        name = data.channels[index] if extraction.box else f"dark movie {index + 1}"
        marker = "." if len(means) < 20 else ""
        axes.plot(frames, means, color=LINES[index % len(LINES)], lw=0.8, marker=marker, label=name)
    axes.ticklabel_format(useOffset=False)
    _label(axes, "frame" if extraction.box else "frame of the dark movie", "mean dark pixel")
    if len(extraction.dark_means) > 1:
        _legend(axes)


def _draw_shifts(axes: Axes, extraction: Extraction) -> None:
    if not (applied := extraction.found.shifts).any():
        _say(axes, "no drift was applied")
        return
    data, several = extraction.data, len(extraction.data.channels) > 1
    for channel, name in enumerate(data.channels):
        for axis, (label, style) in enumerate([("dx", "-"), ("dy", "--")]):
            colour = LINES[(channel if several else axis) % len(LINES)]
            shifts = applied[:, channel, axis]
            text = f"{label}, {name}" if several else label
            axes.plot(data.frame_numbers, shifts, style, color=colour, lw=1, label=text)
    _label(axes, "frame", "pixels")
    _legend(axes)


def _label(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)


def _legend(axes: Axes) -> None:
    lines = list(axes.lines)
    legend = axes.legend(lines, [str(line.get_label()) for line in lines], fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _say(axes: Axes, text: str) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, text, ha="center", va="center", color="0.4", transform=axes.transAxes)
