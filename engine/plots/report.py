"""report.html: one page that works offline, and stays small at any size of fit."""

import math
import os
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
import xarray as xr

from spotfuse import style
from spotfuse.data import Dataset
from spotfuse.data.dataset import Images, as_fitted
from spotfuse.files import atomic_write
from spotfuse.plots import markup, selection
from spotfuse.plots.binding import Binding
from spotfuse.results import HasPosterior
from spotfuse.results.diagnostics import Finding, checks, find_problems, stored_doubts
from spotfuse.results.posterior import MEANINGS, fit_settings, prior_settings
from spotfuse.results.summary import SCORES, describe_model, format_number, summarise, undetected

MOST_CHANNELS = len(style.LINE_COLOURS)
STRIP_FRAMES, WORST_AOIS, TRACE_STEPS = 14, 4, 240
HARMFUL_AOIS, CONTROL_LIMITS, MOST_KINETIC_IMAGES = 10, (150, markup.RASTER_LIMITS[1]), 2_000_000
FACTS_SHOWN_ELSEWHERE = (
    "converged",
    "level",
    "passes",
    "settings",
    "doubts",
    "priors_used",
    "upset_frames",
)


def diagnose(fit: HasPosterior, data: Images) -> list[Finding]:
    """The fit's doubts, which are worked out now if its file is too old to hold them."""
    if isinstance(data, Dataset):
        as_fitted(data, fit.posterior, quick=True)
    if "doubts" in fit.posterior.attrs:
        return stored_doubts(fit.posterior)
    return find_problems(fit.posterior, data)


def write_report(
    fit: HasPosterior, data: Images, path: str | os.PathLike[str], overwrite: bool = False
) -> None:
    with atomic_write(path, overwrite) as temporary:
        temporary.write_text(render_report(fit, data), encoding="utf-8")


def render_report(fit: HasPosterior, data: Images) -> str:
    posterior, findings = fit.posterior, diagnose(fit, data)
    channels = range(min(posterior.sizes["channel"], MOST_CHANNELS))
    page = Template(files("spotfuse.plots").joinpath("report.html").read_text(encoding="utf-8"))
    binding, sampled = _sampled_binding(posterior)
    body = page.substitute(
        overview=_overview(posterior, data.side),
        findings=_findings(posterior, findings),
        estimates=_estimates(posterior),
        sampled=sampled,
        rates=binding.rates_html(),
        harmful=_harmful(binding),
        rastergrams="".join(_rastergram(posterior, c) + _controls(binding, c) for c in channels),
        examples="".join(_example(posterior, data, channel) for channel in channels),
        chi2_sd=f"{math.sqrt(2) / data.side:.2f}",
        worst=_worst(posterior, data),
        rounds=_rounds(posterior),
        legend=_legend(posterior),
        traces="".join(map(markup.trace_svg, selection.traces(posterior, TRACE_STEPS))),
        facts=_facts(posterior),
    )
    return style.page(f"spotfuse fit of {data.name}" if data.name else "spotfuse fit", body)


def _overview(posterior: xr.Dataset, side: int) -> str:
    on_target, mask = (posterior[name].values for name in ("on_target", "mask"))
    sizes = posterior.sizes
    text = f"{(on_target & mask).sum():,} on-target and {(~on_target & mask).sum():,} control AOIs"
    if not mask.all():
        text += f" ({(~mask).sum():,} more excluded)"
    text += f" of {side} &times; {side} pixels, over {sizes['frame']:,} frames"
    if sizes["channel"] > 1:
        text += f" in {sizes['channel']} channels"
    if sizes["channel"] > MOST_CHANNELS:
        text += f", of which the first {MOST_CHANNELS} are pictured"
    state = "converged" if posterior.attrs["converged"] else "did not converge"
    text += (
        f". The {describe_model(posterior)} <b>{state}</b> in {posterior.attrs['passes']:,} passes."
    )
    return text + "".join(f" <b>{escape(line)}</b>" for line in undetected(posterior))


def _findings(posterior: xr.Dataset, findings: list[Finding]) -> str:
    problems = "".join(
        f'<div class="problem"><b>{escape(f.title)}</b> {escape(f.advice)}</div>' for f in findings
    )
    return (
        f'{problems}<p class="note">Checked, on a sample of the images: '
        f"{'; '.join(checks(posterior))}. {'' if findings else 'None of these raised a doubt. '}"
        "Nothing else was checked, so look at the pictures too.</p>"
    )


def _estimates(posterior: xr.Dataset) -> str:
    summary, rows = summarise(posterior), []
    for row, values in zip(summary.index, summary.to_numpy(), strict=True):
        name = row.partition("[")[0]
        meaning = selection.with_units((MEANINGS | SCORES).get(name, ""), name)
        values = np.where(abs(values) < 1e-4 * np.fmax.reduce(abs(values)), 0, values)
        rows.append(
            [row, format_number(values[0]) or "n/a", *map(format_number, values[1:]), meaning]
        )
    level = f"{100 * posterior.attrs['level']:g}%"
    return markup.table(["", "mean", f"{level} lower", f"{level} upper", ""], rows, "estimates")


def _heading(posterior: xr.Dataset, aoi: int | None, channel: int, remark: str = "") -> str:
    text = selection.describe_record(posterior, aoi, channel) + remark
    return f"<h3>{escape(text)}</h3>" if text else ""


def _rastergram(posterior: xr.Dataset, channel: int) -> str:
    raster = selection.Raster.of(posterior, channel, markup.RASTER_LIMITS)
    if not raster.values.size:
        return "<p>No on-target AOI is in use.</p>"
    note = f'<p class="note">{raster.note()}</p>' if raster.note() else ""
    return _heading(posterior, None, channel) + markup.raster_svg(raster) + note


def _example(posterior: xr.Dataset, data: Images, channel: int) -> str:
    """A typical record, not the best: the median of those with binding, at its first event."""
    rows = selection.target_rows(posterior)
    bound = (posterior["call"].values[:, :, channel] == 1).sum(1)
    if bound[rows].any():
        rows = rows[bound[rows] > 0]
    elif not len(rows):
        rows = np.flatnonzero(posterior["mask"].values)
    aoi = int(rows[np.argsort(bound[rows], kind="stable")[len(rows) // 2]])
    centre = selection.first_binding(posterior, aoi, channel)
    frames = selection.frames_around(centre, STRIP_FRAMES, posterior.sizes["frame"])
    return _heading(posterior, aoi, channel) + _strip(posterior, data, aoi, frames, channel)


def _worst(posterior: xr.Dataset, data: Images) -> str:
    parts = []
    for aoi, channel, mean in selection.worst_aois(posterior, WORST_AOIS):
        chi2 = posterior["chi2"].values[aoi, :, channel]
        frames = np.argsort(-chi2, kind="stable")[: min(STRIP_FRAMES, np.isfinite(chi2).sum())]
        parts.append(_heading(posterior, aoi, channel, f": mean χ² {mean:.2f}"))
        parts.append(_strip(posterior, data, aoi, frames, channel))
    return "".join(parts)


def _strip(posterior: xr.Dataset, data: Images, aoi: int, frames: np.ndarray, channel: int) -> str:
    return markup.strip(posterior, data, aoi, frames, channel, STRIP_FRAMES)


def _sampled_binding(posterior: xr.Dataset) -> tuple[Binding, str]:
    """Of every AOI, rejected or not, or of a regular sample if that would take too long."""
    step = -(-posterior["p_specific"].size // MOST_KINETIC_IMAGES)
    sample = posterior.isel(aoi=slice(None, None, step)).drop_encoding()
    return Binding(sample), f" These are from one AOI in {step}." * (step > 1)


def _controls(binding: Binding, channel: int) -> str:
    if (rates := binding.channels.get(channel)) is None or not rates.records.is_control.any():
        return ""
    counts = rates.beside_controls()
    rows = [[kind, *map(format_number, row)] for kind, *row in counts.itertuples()]
    header = ["", *(name.replace("_", " ").replace("aois", "AOIs") for name in counts)]
    controls = rates.every.only(rates.every.is_control)
    bound = xr.DataArray(rates.bound(controls), {"aoi": controls.aois, "frame": controls.frames})
    bound = bound.reindex(frame=binding.posterior["frame"].values).expand_dims("channel", 2)
    every = ("aoi", np.ones(len(controls.aois), bool))
    as_targets = xr.Dataset({"p_specific": bound, "on_target": every, "mask": every})
    picture = markup.raster_svg(selection.Raster.of(as_targets, 0, CONTROL_LIMITS), "p(bound)")
    return f"<h3>Controls, scored as targets are</h3>{picture}{markup.table(header, rows)}"


def _harmful(binding: Binding) -> str:
    odd = binding.ranking.query("fault != ''")[:HARMFUL_AOIS]
    if not len(odd):
        return "<p>No AOI stands out.</p>"
    rows = [
        [str(row.Index), f"{row.score:.1f}", row.fault, "yes" if row.counted else "no"]
        for row in odd.itertuples()
    ]
    return markup.table(["AOI", "score", "fault", "counts in the rates"], rows)


def _rounds(posterior: xr.Dataset) -> str:
    if not (rounds := posterior.attrs.get("rounds")):
        return ""
    return f" The last {rounds} passes decide what is specific; most traces are level until then."


def _legend(posterior: xr.Dataset) -> str:
    if posterior.sizes["channel"] == 1:
        return ""
    return " Channels: " + ", ".join(
        f'<b style="color: {colour}">{escape(str(name))}</b>'
        for name, colour in zip(posterior["channel"].values, style.LINE_COLOURS, strict=False)
    )


def _facts(posterior: xr.Dataset) -> str:
    settings = fit_settings(posterior) | {"spots": posterior.sizes["spot"]}
    priors = ", ".join(f"{name} {value:g}" for name, value in prior_settings(posterior).items())
    facts = {k: v for k, v in posterior.attrs.items() if k not in FACTS_SHOWN_ELSEWHERE}
    rows = [
        (name.replace("_", " "), format_number(value) if isinstance(value, float) else str(value))
        for name, value in (facts | settings | {"priors": priors}).items()
        if value is not None
    ]
    return markup.table([], rows, "facts")
