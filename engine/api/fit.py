"""A finished fit, and its folder of files."""

import os
from pathlib import Path

import pandas as pd
import torch
import xarray as xr

from spotfuse.data.dataset import Images
from spotfuse.files import load_posterior, save_posterior, write_csv
from spotfuse.files.aoi_lists import set_aside_rejected
from spotfuse.files.folders import replacing
from spotfuse.plots import write_report
from spotfuse.results.diagnostics import Finding, stored_doubts
from spotfuse.results.posterior import with_level
from spotfuse.results.summary import describe_model, format_number, summarise, undetected

RESULT_FILES = ("fit.nc", "report.html", "summary.csv")


class Fit:
    """The result of `spotfuse.fit`.

    `posterior` is an xarray.Dataset, and `extra` holds the `pyro.param` sites of a user's program.
    """

    def __init__(self, posterior: xr.Dataset, extra: dict[str, torch.Tensor] | None = None) -> None:
        self.posterior = posterior
        self.extra = dict(extra or {})

    @property
    def elbo(self) -> float:
        """The evidence lower bound of the whole data set, in nats. Adaptive's is of its spots."""
        return float(self.posterior.attrs["elbo"])

    @property
    def passes(self) -> int:
        return int(self.posterior.attrs["passes"])

    @property
    def converged(self) -> bool:
        return bool(self.posterior.attrs["converged"])

    @property
    def doubts(self) -> list[Finding]:
        """Each with a `kind`, `headline`, `advice` and `channel`."""
        return stored_doubts(self.posterior)

    @property
    def level(self) -> float:
        """The probability inside each interval."""
        return float(self.posterior.attrs["level"])

    def at_level(self, level: float) -> "Fit":
        """The same fit with every interval holding `level` of its posterior, such as 0.68."""
        return Fit(with_level(self.posterior, level), self.extra)

    def summary(self) -> pd.DataFrame:
        """The globals with their intervals, then statistics of the on-target AOIs in use."""
        return summarise(self.posterior)

    def save(
        self, folder: str | os.PathLike[str], data: Images | None = None, overwrite: bool = False
    ) -> None:
        """Write fit.nc, summary.csv and, given the data, report.html.

        `overwrite` replaces an earlier fit, and removes the results that were made from it.
        """
        source = self.posterior.attrs.get("data_path")
        with replacing(folder, "fit", RESULT_FILES, overwrite, source) as new:
            self._write(new, data)
            set_aside_rejected(Path(folder), self.posterior)
        self.posterior.encoding["source"] = str(Path(folder, "fit.nc").absolute())

    def _write(self, folder: Path, data: Images | None) -> None:
        posterior, report, summary = (folder / name for name in RESULT_FILES)
        save_posterior(self.posterior.assign(self._extra_variables()), posterior)
        write_csv(self.summary(), summary)
        if data is not None:
            write_report(self, data, report)

    def _extra_variables(self) -> dict[str, xr.Variable]:
        # Numbered, since a site's name need not be a legal NetCDF name.
        return {
            f"extra_{i}": xr.Variable(
                [f"extra_{i}_axis_{axis}" for axis in range(tensor.ndim)],
                tensor.detach().cpu().numpy(),
                {"site": site},
            )
            for i, (site, tensor) in enumerate(self.extra.items())
        }

    def __repr__(self) -> str:
        return "\n".join([self._estimates(), *(f"Doubt: {d.title}" for d in self.doubts)])

    def _estimates(self) -> str:
        sizes = " x ".join(
            f"{self.posterior.sizes[dim]} {word}{'s' * (self.posterior.sizes[dim] != 1)}"
            for dim, word in (("aoi", "AOI"), ("frame", "frame"), ("channel", "channel"))
        )
        state = "converged" if self.converged else "NOT converged"
        table = self.summary().map(format_number).rename_axis(None)
        table.columns = ["mean", *(f"{100 * self.level:g}% {end}" for end in ("lower", "upper"))]
        head = f"Fit of {sizes}, {describe_model(self.posterior)}: {state} after {self.passes}"
        lines = [f"{head} passes, ELBO {self.elbo:,.1f}", *table.to_string().splitlines()]
        return "\n".join([*map(str.rstrip, lines), *undetected(self.posterior)])


def load_fit(path: str | os.PathLike[str]) -> Fit:
    """Read fit.nc, or the folder that holds it."""
    posterior = load_posterior(path)
    sites = {name: v for name, v in posterior.data_vars.items() if "site" in v.attrs}
    extra = {variable.attrs["site"]: torch.tensor(variable.values) for variable in sites.values()}
    return Fit(posterior.drop_vars(list(sites)), extra)
