"""The posterior of a global variable."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import xarray as xr

from spotfuse.results.quantiles import tail_probabilities


@dataclass(frozen=True)
class GlobalFactor:
    """A Gamma with shape `concentration` or, given limits, an AffineBeta with that size.

    All four are scalars or (channel,).
    """

    mean: Any
    concentration: Any
    low: Any = None
    high: Any = None

    @classmethod
    def read(cls, posterior: xr.Dataset, name: str) -> "GlobalFactor":
        mean = posterior[name]
        if f"{name}_shape" in posterior:
            return cls(mean.values, posterior[f"{name}_shape"].values)
        limits = mean.attrs["low"], mean.attrs["high"]
        return cls(mean.values, posterior[f"{name}_size"].values, *limits)

    def beta_concentrations(self) -> tuple[np.ndarray, np.ndarray]:
        mean, size = self._arrays()
        per_unit = size / (self.high - self.low)
        return per_unit * (mean - self.low), per_unit * (self.high - mean)

    def quantile(self, probability: float) -> np.ndarray:
        if self.low is None:
            mean, shape = self._arrays()
            return np.asarray(mean / shape * scipy.special.gammaincinv(shape, probability))
        share = scipy.special.betaincinv(*self.beta_concentrations(), probability)
        return np.asarray(self.low + (self.high - self.low) * share)

    def variables(self, name: str, level: float) -> dict[str, np.ndarray]:
        """What the posterior stores under `name`."""
        mean, concentration = self._arrays()
        lower, upper = map(self.quantile, tail_probabilities(level))
        suffix = "shape" if self.low is None else "size"
        return {
            name: mean,
            f"{name}_lower": lower,
            f"{name}_upper": upper,
            f"{name}_{suffix}": concentration,
        }

    def _arrays(self) -> list[np.ndarray]:
        both = np.broadcast_arrays(self.mean, self.concentration)
        return [np.array(values, dtype=float) for values in both]
