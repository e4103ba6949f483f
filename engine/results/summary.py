"""The one-page table of a fit."""

import math
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from spotfuse.results.posterior import fit_settings, global_names
from spotfuse.style import channel_label

SCORES = {
    "mcc": "Matthews correlation of the calls with the labels",
    "precision": "share of calls that are labelled bound",
    "recall": "share of images labelled bound that are called",
}


def summarise(posterior: xr.Dataset) -> pd.DataFrame:
    """Columns mean, lower and upper. With several channels, rows are named like `pi[green]`."""
    channels = posterior["channel"].values
    suffixes = [f"[{channel}]" for channel in channels] if len(channels) > 1 else [""]
    rows = {}
    for name in global_names(posterior):
        columns = [posterior.variables[name + end].values for end in ("", "_lower", "_upper")]
        if columns[0].ndim == 0:
            rows[name] = [float(column) for column in columns]
        elif columns[0].ndim == 2:
            for d, c in product(range(len(channels)), repeat=2):
                rows[f"{name}[{channels[d]} in {channels[c]}]"] = [each[d, c] for each in columns]
        else:
            rows |= {name + end: row for end, *row in zip(suffixes, *columns, strict=True)}
    statistics = [_statistics(posterior, channel) for channel in range(len(channels))]
    for name in dict.fromkeys(name for found in statistics for name in found):
        for suffix, found in zip(suffixes, statistics, strict=True):
            if name in found:
                rows[name + suffix] = [found[name], math.nan, math.nan]
    index = pd.Index(list(rows), name="quantity")
    table = pd.DataFrame(list(rows.values()), index, ["mean", "lower", "upper"], dtype=float)
    table.loc[abs(table["lower"]) < 1e-6 * table["upper"], "lower"] = 0
    return table


def describe_model(posterior: xr.Dataset) -> str:
    return f"{fit_settings(posterior)['model']} model with K = {posterior.sizes['spot']}"


def undetected(posterior: xr.Dataset) -> list[str]:
    """A sentence for each channel whose targets bind no more than chance or the controls."""
    if "p_binding" not in posterior:
        return []
    columns = (posterior[name].values for name in ("channel", "p_binding", "pi_upper"))
    return [
        f"{channel_label(channel, 'Channel') if posterior.sizes['channel'] > 1 else 'Result'}: "
        f"no specific binding detected; pi is below {upper:.2g}."
        for channel, chance, upper in zip(*columns, strict=True)
        if chance < 0.5
    ]


def classification(calls: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Scores of calls (1, 0, NaN) against labels (1, 0, -1). An undefined ratio is NaN."""
    tp, fp, fn, tn = (
        int(np.count_nonzero((calls == call) & (labels == label)))
        for call, label in ((1, 1), (1, 0), (0, 1), (0, 0))
    )
    if tp + fp + fn + tn == 0:
        return {}
    margins = math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    return {
        "mcc": _ratio(tp * tn - fp * fn, margins),
        "precision": _ratio(tp, tp + fp),
        "recall": _ratio(tp, tp + fn),
        "true_positives": tp,
        "false_positives": fp,
        "false_negatives": fn,
        "true_negatives": tn,
    }


def finite_mean(values: np.ndarray) -> float:
    """NaN, with no warning, when nothing is finite."""
    finite = np.isfinite(values)
    return _ratio(float(values.sum(where=finite, dtype=float)), int(finite.sum()))


def _statistics(posterior: xr.Dataset, channel: int) -> dict[str, float]:
    counted = posterior.variables["on_target"].values & posterior.variables["mask"].values

    def on_target(name: str) -> np.ndarray:
        return posterior.variables[name].values[counted, :, channel]

    shares = [
        name for name in ("p_binding", "false_pi", "offset", "read_noise") if name in posterior
    ]
    found = {name: float(posterior.variables[name].values[channel]) for name in shares}
    found |= {name: finite_mean(on_target(name)) for name in ("snr", "chi2")}
    if "label" in posterior:
        found |= classification(on_target("call"), on_target("label"))
    return found


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def format_number(value: float) -> str:
    """Four significant figures, whole numbers in full, and nothing for NaN."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
