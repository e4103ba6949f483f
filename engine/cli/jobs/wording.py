"""What the commands say about a fit."""

import json

import pandas as pd

from spotfuse.api.fit import Fit
from spotfuse.data import Dataset
from spotfuse.files.fit_file import GLOBALS
from spotfuse.results.summary import format_number

_LEFT_OUT = {
    "below_offset": "pixel{} at or below the lowest offset",
    "stuck": "stuck pixel{}",
    "saturated": "saturated pixel{}",
    "extreme": "extreme pixel{}",
    "blank": "blank image{}",
}


def left_out(fit: Fit) -> str:
    counts = {words: fit.posterior.attrs[f"excluded_{name}"] for name, words in _LEFT_OUT.items()}
    counts["excluded AOI{}"] = int((~fit.posterior["mask"].values).sum())
    found = [f"{n:,} {words.format('s' * int(n != 1))}" for words, n in counts.items() if n]
    return f"Left out: {', '.join(found) or 'nothing'}."


def effort(fit: Fit) -> str:
    attrs = fit.posterior.attrs
    return (
        f"{attrs['images']:,} images, {fit.passes:,} passes, "
        f"{attrs['seconds']:.1f} s with {attrs['backend']}."
    )


def unconverged(fit: Fit) -> str:
    fixed = json.loads(fit.posterior.attrs["settings"])["passes"]
    advice = "without --passes" if fixed else "with a larger --max-passes"
    return (
        f"The fit had not converged after {fit.passes:,} passes, so its estimates may still be "
        f"moving. Fit again {advice}."
    )


def truth_table(fit: Fit, data: Dataset) -> str:
    """For a simulation of one channel."""
    assert data.truth is not None
    summary, level = fit.summary(), f"{100 * fit.level:g}%"
    table = summary.loc[list(GLOBALS)].set_axis(
        ["estimate", f"{level} lower", f"{level} upper"], axis=1
    )
    table.insert(0, "truth", pd.Series({name: data.truth[name].item() for name in GLOBALS}))
    scores = summary["mean"]
    return (
        f"{table.map(format_number).rename_axis(None).to_string()}\n\n"
        f"Calls against the truth: MCC {scores['mcc']:.3f}, "
        f"precision {scores['precision']:.3f}, recall {scores['recall']:.3f}."
    )
