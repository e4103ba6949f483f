"""How bright each bound frame is, had all AOIs been lit alike, and how many dyes that makes."""

from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import minimize
from scipy.special import expit, gammaln, log_expit

from spotfuse.kinetics.records import Records

FEWEST_DWELLS, MOST_FRAMES, MOST_AOIS = 10, 20_000, 1000  # for the fits below


class Spots:
    """The fitted spots of some records. Arrays are (aoi, frame), or (aoi, frame, spot)."""

    def __init__(self, posterior: xr.Dataset, records: Records) -> None:
        self.records = records
        names = [str(name) for name in posterior["channel"].values]
        self._own = posterior.isel(channel=names.index(records.channel))
        self.p_theta = np.nan_to_num(self.read("p_theta")) * records.watched[..., None]
        self.bound = self.p_theta.sum(-1) > 0.5
        # A dwell's first and last frames were bound for only part of their exposure.
        beside = np.pad(self.bound, ((0, 0), (1, 1)), "edge")
        self.whole = self.bound & beside[:, 2:] & beside[:, :-2]

    def read(self, name: str) -> np.ndarray:
        chosen = self._own[name].sel(aoi=self.records.aois, frame=self.records.frames)
        return chosen.transpose("aoi", "frame", ...).values

    def specific(self, name: str) -> np.ndarray:
        """Of the likeliest specific spot; NaN where none is bound."""
        values = np.take_along_axis(self.read(name), self.p_theta.argmax(-1)[..., None], -1)
        return np.where(self.bound, values[..., 0], np.nan)

    @cached_property
    def height(self) -> np.ndarray:
        """Of the specific spot and any other within its width: a bright one may be split in two."""
        x, y = (self.read(axis) - self.specific(axis)[..., None] for axis in "xy")
        same = np.hypot(x, y) < self.specific("width")[..., None]
        own = (self.read("p_present") > 0.5) & same | (x == 0) & (y == 0)
        return np.where(self.bound, self.read("height").sum(-1, where=own), np.nan)

    @cached_property
    def light(self) -> np.ndarray:
        """(aoi,) over the median AOI's. Heights follow a power, from 0 to 1, of the background."""
        level = np.log(by_aoi(self.read("background")).clip(1e-30))
        level = np.nan_to_num(level - np.nanmedian(level))
        height = np.log(by_aoi(np.where(self.whole, self.height, np.nan)))
        x, y = (each[np.isfinite(height)][:MOST_AOIS] for each in (level, height))
        run, rise = x - x[:, None], y - y[:, None]
        if not (run > 0).any():
            return np.ones(len(level))
        return np.exp(np.median(rise[run > 0] / run[run > 0]).clip(0, 1) * level)  # Theil-Sen

    @cached_property
    def brightness(self) -> np.ndarray:
        return self.height / self.light[:, None]

    def trace(self) -> np.ndarray:
        """The brightness where bound, and elsewhere its expected value, which is near 0."""
        doubtful = np.nansum(self.p_theta * self.read("height"), axis=-1)
        return np.where(self.bound, self.height, doubtful) / self.light[:, None]

    def table(self) -> pd.DataFrame:
        rows, frames = np.nonzero(self.bound)
        dwells = int((np.diff(self.whole, prepend=False) & self.whole).sum())
        sample = self.brightness[self.whole if self.whole.any() else self.bound]
        mixture = _fit_dyes(sample[:: len(sample) // MOST_FRAMES + 1], dwells)
        values = self.brightness[self.bound].astype(float)
        one, two = _log_densities(values, *mixture)
        columns = {
            "aoi": self.records.aois[rows],
            "frame": self.records.frames[frames],
            "brightness": values,
            "whole_frame": self.whole[self.bound],
            "dyes": 1 + (two > one),
        }
        table = pd.DataFrame(columns)
        table.attrs = {"one_dye": float(np.exp(mixture[0])), "two_dyes": float(expit(mixture[2]))}
        return table


def by_aoi(values: np.ndarray, quantile: float = 0.5) -> np.ndarray:
    """A quantile of each row's numbers, or NaN if it has none."""
    place = (np.isfinite(values).sum(1) - 1).clip(0) * quantile
    return np.sort(values, axis=1)[np.arange(len(values)), place.round().astype(int)]


def _log_densities(values: np.ndarray, mean: float, shape: float, odds: float) -> np.ndarray:
    """(2, n) from the parameters' logs. One dye is a Gamma, and two are the sum of two."""
    shapes, scaled = np.exp(shape) * np.array([[1], [2]]), values * np.exp(shape - mean)
    weights = log_expit([[-odds], [odds]])
    return weights + shapes * np.log(scaled) - scaled - gammaln(shapes)


def _fit_dyes(values: np.ndarray, dwells: int) -> np.ndarray:
    """A second dye must win on BIC, in which a dwell counts once: its frames share a molecule."""
    if dwells < FEWEST_DWELLS:
        return np.array([np.log(np.median(values)) if len(values) else np.nan, 0, -np.inf])

    def loss(at: np.ndarray) -> float:
        return -dwells * np.logaddexp(*_log_densities(values, *[*at, -np.inf][:3])).mean()

    values, middle = values.astype(float), np.log(float(np.median(values)))
    limits = [(middle - 3, middle + 3), (-2, 8), (-8, 3)]
    one = minimize(loss, [middle, 2], bounds=limits[:2])
    starts = ([middle, 3, -2], [middle - np.log(2), 3, 1])
    two = min((minimize(loss, start, bounds=limits) for start in starts), key=lambda r: r.fun)
    return two.x if one.fun - two.fun > np.log(dwells) else np.append(one.x, -np.inf)
