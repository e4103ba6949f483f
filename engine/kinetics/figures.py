"""Pictures of the kinetics. They belong to no window: save them with `savefig`."""

from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from spotfuse import style
from spotfuse.kinetics.dwells import DwellFits
from spotfuse.kinetics.paths import survival_curve
from spotfuse.kinetics.records import Records
from spotfuse.kinetics.two_state import STATES
from spotfuse.results.summary import format_number
from spotfuse.style import PLAIN, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_ROWS, MOST_COLUMNS = 1000, 2000  # of a rastergram; more than its pixels


def draw_states(
    records: Records, targets: np.ndarray, controls: np.ndarray, rates: pd.DataFrame
) -> "Figure":
    """Rastergrams of (aoi, frame) chances of being bound, the AOIs in order of first binding."""
    groups = {"targets": targets} | ({"controls": controls} if len(controls) else {})
    figure = _titled(records, 9, 3 + 1.5 * len(groups))
    heights = [max(len(bound), len(targets) / 4) for bound in groups.values()]
    column = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    # Each column shows the latest frame at its frame number, so gaps keep their width.
    first, last = records.frames[[0, -1]]
    numbers = np.linspace(first, last, min(int(last - first) + 1, MOST_COLUMNS)).round()
    for axes, (name, bound) in zip(column, groups.items(), strict=True):
        order = np.argsort(((bound > 0.5).cumsum(axis=1) == 0).sum(axis=1), kind="stable")
        rows = order[:: -(-len(order) // MOST_ROWS)]
        image = axes.imshow(
            bound[rows][:, np.searchsorted(records.frames, numbers, side="right") - 1],
            style.colour_map((style.GAP, style.BOUND), style.NO_VALUE),
            vmin=0,
            vmax=1,
            aspect="auto",
            interpolation="nearest",
            extent=(first - 0.5, last + 0.5, len(order) + 0.5, 0.5),
        )
        axes.set(ylabel=name)
        axes.locator_params(integer=True, min_n_ticks=1)
    column[-1].set(xlabel="frame" + " (sand: the target is lost)" * bool(np.isnan(targets).any()))
    title = f"{_estimates(rates, ',  ')}   ({rates.attrs['unit']})"
    column[0].set_title(title, fontsize="medium")
    figure.colorbar(image, ax=column, label="p(bound)", pad=0.02)
    return figure


def draw_brightness(records: Records, table: pd.DataFrame) -> "Figure":
    figure = _titled(records, 6.5, 4)
    axes, one = figure.subplots(), table.attrs["one_dye"]
    axes.set(xlabel="brightness in the median AOI's light (counts)", ylabel="bound frames")
    if not len(table):
        _say(axes, "no frame is bound")
        return figure
    kinds = np.where(table["whole_frame"], table["dyes"], 0)
    names = ("first or last frame of a dwell", "one dye", "two dyes")
    parts = [table["brightness"][kinds == kind].clip(upper=3.5 * one) for kind in range(3)]
    colours = (style.NONSPECIFIC, style.BOUND, style.MARK)
    axes.hist(parts, 70, range=(0, 3.5 * one), stacked=True, color=colours, label=names)
    summary = f"one dye {format_number(one)}; {table.attrs['two_dyes']:.0%} have two"
    axes.legend(title=summary, title_fontsize="small", fontsize="small", alignment="left")
    return figure


def draw_dwells(fits: DwellFits, intervals: pd.DataFrame) -> "Figure":
    """The share of dwells that outlast each duration, in sampled paths and in each fit."""
    records = fits.records
    figure, clock = _titled(records, 9, 4), records.clock
    for axes, state in zip(figure.subplots(1, 2), (1, 0), strict=True):
        axes.set(title=STATES[state], xlabel=f"dwell time ({clock.unit}s)")
        curve = survival_curve(intervals, records, state)
        curve = curve[(curve.index > 0) & (curve > 0)]
        if not (curve < 1).any():
            _say(axes, "too few complete dwells to draw")
            continue
        axes.plot(curve.index, curve, ".", color=style.NONSPECIFIC, label="sampled paths")
        ticks = np.unique(np.linspace(0, curve.index[-1] / clock.tick, 200).round())
        for size, fitted in fits.survival(state, ticks).items():
            preferred = size == fits.sizes[state]
            axes.plot(
                ticks * clock.tick,
                fitted,
                "-" if preferred else "--",
                color=style.LINE_COLOURS[size - 1],
                linewidth=2 if preferred else 1,
                label=f"{size} exponential{'s' * (size > 1)}{', preferred' * int(preferred)}",
            )
        # Plain tick labels: the default ones load the mathematics typesetter.
        lowest = min(curve.min() / 2, 0.09)
        axes.set(yscale="log", ylim=(lowest, 1.1), ylabel="share that last longer")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.legend(loc="upper right", fontsize="small")
    return figure


def draw_first_binding(records: Records, curve: pd.DataFrame, fit: pd.DataFrame) -> "Figure":
    figure, unit = _titled(records, 6.5, 4), records.clock.unit
    axes = figure.subplots()
    elapsed = curve[f"elapsed_{unit}s"]
    axes.step(elapsed, curve["observed"], where="post", color=style.NONSPECIFIC, label="observed")
    axes.set(xlabel=f"time ({unit}s)", ylabel="share bound at least once", ylim=(-0.02, 1.02))
    if curve["fitted"].isna().all():
        _say(axes, "no first binding was seen")
        return figure
    axes.plot(elapsed, curve["fitted"], color=style.BOUND, label="fitted")
    summary = _estimates(fit.iloc[:3], "\n") + f"\nka and kns: {fit.attrs['unit']}"
    axes.legend(
        loc="lower right" if curve["fitted"].iloc[-1] > 0.5 else "upper left",
        title=summary,
        title_fontsize="small",
        fontsize="small",
        alignment="left",
    )
    return figure


def draw_scheme(pair: pd.DataFrame) -> "Figure":
    """The four states of one pair of `joint_rates`, with each step's rate beside its arrow."""
    first, second = pair.index[0][:2]
    figure = new_figure(9, 6)
    figure.suptitle(f"{first} and {second}: {pair.attrs['unit']}", **PLAIN)
    axes = figure.subplots()
    axes.set(xlim=(-0.45, 1.45), ylim=(-0.22, 1.22))
    axes.set_axis_off()
    centred = {"ha": "center", "va": "center", **PLAIN}
    for place, name in {(0, 0): "empty", (1, 0): first, (0, 1): second, (1, 1): "both"}.items():
        box = {"boxstyle": "round,pad=0.6", "facecolor": "white"}
        axes.text(*place, name[:20], bbox=box, **centred)
    for axis, dye in enumerate((first, second)):
        own, colour = pair.xs(dye).droplevel("other"), style.LINE_COLOURS[axis]
        turn = (1, -1)[axis]  # the first dye's steps run across, and the second's up
        for side, suffix in enumerate(("without", "with")):
            for sign in (1, -1):
                x, y = [0.5 - 0.34 * sign, side + 0.015 * sign][::turn]
                dx, dy = [0.68 * sign, 0][::turn]
                arrow = {"arrowstyle": "-|>", "color": colour}
                axes.annotate("", (x + dx, y + dy), (x, y), arrowprops=arrow)
            steps = own.loc[[f"kon_{suffix}", f"koff_{suffix}"]].set_axis(["kon", "koff"])
            x, y = (0.5, side + (2 * side - 1) * (0.1, 0.25)[axis])[::turn]
            axes.text(x, y, _estimates(steps, "\n"), color=colour, size="small", **centred)
        rows = own.loc[["kon_ratio", "koff_ratio", "arrives_first", "leaves_first"]]
        text = dye[:20] + "\n" + _estimates(rows, "\n").replace("_", " ")
        axes.text(0.5, 0.75 - 0.27 * axis, text, color=colour, size="small", **centred)
    summary = _estimates(own.loc[["arrive_together", "leave_together", "co_occupancy"]], "\n")
    axes.text(0.5, 0.24, summary.replace("co_", "co-").replace("_", " "), size="small", **centred)
    return figure


def draw_series(fits: pd.DataFrame, result: pd.DataFrame, seen: Callable) -> "Figure":
    """Each fit's kon against the concentration and koff against the power, with the model."""
    figure, units = new_figure(10, 4.5), result["unit"]
    lines = [f"{_estimates(result.iloc[[row], :3], '')} {units.iloc[row]}" for row in range(3)]
    figure.suptitle("\n".join(lines), fontsize="medium", **PLAIN)
    left, right = figure.subplots(1, 2)
    left.set_xlabel(f"concentration ({units['Kd']})", **PLAIN)
    right.set_xlabel("laser power")
    amounts, powers = (np.linspace(1e-6, 1.05) * fits[x].max() for x in ("concentration", "power"))
    groups = fits.groupby(["power", "labelled_fraction"])
    for ((power, fraction), own), colour in zip(groups, cycle(style.LINE_COLOURS)):
        left.plot(amounts, seen(amounts, power, fraction)[0], color=colour, label=f"{power:g}")
        for axes, x, y in ((left, "concentration", "kon"), (right, "power", "koff")):
            bars = own[y] - own[f"{y}_lower"], own[f"{y}_upper"] - own[y]
            axes.errorbar(own[x], own[y], bars, fmt="o", color=colour, markersize=4)
    right.plot(powers, seen(1, powers, 1)[1], color=style.NEUTRAL)
    left.legend(title="laser power", fontsize="small", title_fontsize="small")
    for axes, name in ((left, "kon"), (right, "koff")):
        axes.set(ylabel=f"{name} as seen ({units['koff']})", xlim=(0, None), ylim=(0, None))
    return figure


def _titled(records: Records, width: float, height: float) -> "Figure":
    figure = new_figure(width, height)
    targets = int((~records.is_control).sum())
    figure.suptitle(
        f"{style.channel_label(records.channel)}: {targets} target{'s' * (targets > 1)}", **PLAIN
    )
    return figure


def _say(axes: "Axes", message: str) -> None:
    axes.text(0.5, 0.5, message, ha="center", transform=axes.transAxes, color=style.NEUTRAL)


def _estimates(table: pd.DataFrame, separator: str) -> str:
    return separator.join(
        f"{name} unknown" if np.isnan(mean) else f"{name} {mean:.3g} [{lower:.3g}, {upper:.3g}]"
        for name, mean, lower, upper in table.itertuples()
    )
