"""python -m bench.paper [--device cuda] [--quick] [--only accuracy ...] [--write PAGE]"""

from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from bench.tables import Study, table, verdict
from harness.scores import GLOBALS, elbo_per_image, interval, scores
from spotfuse import Fitter
from spotfuse.api.fit import Fit
from spotfuse.data import Dataset
from spotfuse.kernels import ImageGuide
from spotfuse.kernels.guide import by_spot
from spotfuse.model import Priors

# Settings and MCC from Ordabayev, Friedman, Gelles and Theobald, eLife 2022;11:e73860,
# supplementary files 1 to 4 and 6. Each is one movie, otherwise at `simulate`'s defaults.
REALISED_PI = 0.167  # in files 1 and 3, which share one draw of z at pi = 0.15
BY_LAMDA = {0.01: 0.9986, 0.05: 0.9943, 0.15: 0.9887, 0.5: 0.9706, 1: 0.9637}
BY_GAIN_PI_LAMDA_PROXIMITY = {
    (17.044, 0.1456, 0.5113, 0.362): 0.951,
    (3.5529, 0.1358, 0.4954, 0.3798): 0.9649,
    (19.1647, 0.1812, 0.6697, 0.3233): 0.9459,
    (5.5213, 0.0904, 0.6257, 0.2262): 0.9604,
    (5.4849, 0.0132, 0.0665, 0.3606): 0.9033,
    (12.8351, 0.0977, 0.7399, 0.5689): 0.8875,
    (16.0735, 0.1629, 0.0005, 0.4651): 0.997,
    (7.1528, 0.0154, 0.5359, 0.3463): 0.8959,
    (5.3074, 0.368, 0.0852, 0.299): 0.9949,
    (9.7971, 0.0748, 0.0064, 0.4011): 1.0,
    (11.8566, 0.0545, 0.8133, 0.5294): 0.8087,
    (9.5952, 0.083, 0.1847, 0.4048): 0.9517,
    (10.0168, 0.0914, 0.0109, 0.3499): 1.0,
    (5.9212, 0.0962, 0.1857, 0.2922): 0.9819,
    (3.0297, 0.1037, 0.2711, 0.3023): 0.988,
    (7.8689, 0.0732, 0.4095, 0.4631): 0.8996,
}
BY_HEIGHT = {300: 0, 500: 0.2723, 600: 0.5156, 750: 0.7927}
BY_HEIGHT |= {1000: 0.9515, 1500: 0.9787, 2000: 0.9845, 3000: 0.9887}
FALSE_CALLS_BY_LAMDA = {0.01: 13, 0.05: 0, 0.15: 0, 0.5: 0, 1: 0}  # in 2,500 images each
BY_PROXIMITY = {1: 0.9392, 1.5: 0.8904, 2: 0.8345}
COVERED_IN_FILE_2 = {"gain": 3, "proximity": 12, "pi": 13, "lamda": 14}  # of 16 intervals


class Row(NamedTuple):
    file: int
    settings: dict[str, float]
    paper: float  # MCC, or in file 4 the false calls

    @property
    def name(self) -> str:
        shown = {n: v for n, v in self.settings.items() if n != "pi" or self.file == 2}
        return ", ".join(f"{name} {round(value, 4):.4g}" for name, value in shown.items())

    @property
    def group(self) -> str:
        if self.file == 4:
            return "no binding"
        if self.settings.get("height", 3000) <= 1000:
            return "dim (height to 1000)"
        return "crowded (lamda from 0.4)" if self.settings.get("lamda", 0) >= 0.4 else "the rest"


ROWS = [
    *(Row(1, {"lamda": lamda, "pi": REALISED_PI}, mcc) for lamda, mcc in BY_LAMDA.items()),
    *(
        Row(2, dict(zip(("gain", "pi", "lamda", "proximity"), values, strict=True)), mcc)
        for values, mcc in BY_GAIN_PI_LAMDA_PROXIMITY.items()
    ),
    *(Row(3, {"height": height, "pi": REALISED_PI}, mcc) for height, mcc in BY_HEIGHT.items()),
    *(Row(4, {"lamda": lamda, "pi": 0}, calls) for lamda, calls in FALSE_CALLS_BY_LAMDA.items()),
    *(Row(6, {"proximity": proximity}, mcc) for proximity, mcc in BY_PROXIMITY.items()),
]
COUNTS = ["true_positives", "false_positives", "false_negatives", "true_negatives"]
PROBABILITY_BINS = [0, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 1]


def measure(data: Dataset, fit: Fit) -> dict[str, Any]:
    """What the tables need of one fit."""
    on_target = fit.posterior["on_target"].values
    found: dict[str, Any] = scores(fit) | {"elbo": elbo_per_image(fit), "converged": fit.converged}
    found["p"] = fit.posterior["p_specific"].values[on_target].ravel()
    found["z"] = data.labels[on_target].ravel()
    for name in GLOBALS:
        true, (mean, lower, upper) = data.truth[name].item(), np.ravel(interval(fit, name))
        # With no binding there is no proximity to find, and no interval can reach pi = 0.
        if data.truth["pi"].item() > 0 or name in ("gain", "lamda"):
            found |= {f"{name} covered": float(lower <= true <= upper)}
            found |= {f"{name} error": mean / true - 1, f"{name} sd": (upper - lower) / 3.92 / true}
    return found


def chance_spread(counts: np.ndarray, images: int) -> float:
    """The sd of MCC in one movie whose calls fall in these proportions."""
    tp, fp, fn, tn = np.random.default_rng(0).multinomial(images, counts / counts.sum(), 4000).T
    margins = np.sqrt((tp + fp) * 1.0 * (tp + fn) * (tn + fp) * (tn + fn))
    return float(np.std((tp * tn - fp * fn) / np.maximum(margins, 1)))


def bias(runs: pd.DataFrame, name: str) -> str:
    errors = runs[f"{name} error"]
    return f"{errors.mean():+.1%} ({errors.std() / runs[f'{name} sd'].mean():.1f})"


class Paper(Study):
    """The simulations of Ordabayev et al. 2022, beside the paper's figures."""

    @property
    def seeds(self) -> int:
        return 2 if self.quick else 5

    def fit(self, data: Dataset, seed: int, **options: Any) -> Fit:
        return super().fit(data, seed, **{"model": "cosmos"} | options)

    def movie(self, seed: int, **settings: Any) -> Dataset:
        return self.simulate(seed, frames=50 if self.quick else 500, **settings)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One line for each row and seed. No two share a seed, so they can be pooled."""
        lines = []
        for number, row in enumerate(ROWS):
            for seed in range(100 * number, 100 * number + self.seeds):
                data = self.movie(seed, **row.settings)
                place = {"row": number, "file": row.file, "group": row.group}
                lines.append(place | measure(data, self.fit(data, seed)))
        return pd.DataFrame(lines)

    def accuracy(self) -> str:
        lines = []
        for number, runs in self.runs.query("file != 4").groupby("row"):
            row, mcc = ROWS[number], runs["mcc"].mean()
            spread = chance_spread(runs[COUNTS].sum().to_numpy(), len(runs["z"].iloc[0]))
            error = 1.96 * spread * (1 + 1 / self.seeds) ** 0.5
            figures = (f"{value:.3f}" for value in (mcc, row.paper, error))
            lines.append([row.file, row.name, *figures, verdict(mcc >= row.paper - error)])
        return table(
            f"Mean MCC over {self.seeds} seeds. "
            f"{self.runs['converged'].sum()} of all {len(self.runs)} fits converged",
            "file | setting | MCC | paper's | sampling error | met",
            lines,
        )

    def false_calls(self) -> str:
        runs, lines = self.runs.query("file == 4"), []
        for number, each in [*runs.groupby("row"), (None, runs)]:
            false, images = each["false_positives"].sum(), each[COUNTS].sum().sum()
            theirs = [ROWS[row].paper for row in each["row"].unique()]
            met = false / images <= sum(theirs) / (2500 * len(theirs))
            figures = f"{false} in {images:,}", f"{sum(theirs)} in {2500 * len(theirs):,}"
            pooled = number is None
            lines.append(["all" if pooled else ROWS[number].name, *figures, verdict(met) * pooled])
        return table("False calls with no binding", "setting | ours | paper's | met", lines)

    def coverage(self) -> str:
        groups = [*self.runs.groupby("group"), ("file 2 alone", self.runs.query("file == 2"))]
        lines = []
        for name, runs in groups:
            shares = (runs[f"{each} covered"].mean() for each in GLOBALS)
            lines.append([name, len(runs), *("" if np.isnan(s) else f"{s:.0%}" for s in shares)])
        lines.append(
            ["file 2, the paper's", 16, *(f"{COVERED_IN_FILE_2[n] / 16:.0%}" for n in GLOBALS)]
        )
        title = "How often the 95% interval holds the truth"
        return table(title, " | ".join(["movies", "fits", *GLOBALS]), lines)

    def calibration(self) -> str:
        columns = {}
        for name, runs in self.runs.groupby("group"):
            p, z = (np.concatenate(runs[each].tolist()).astype(float) for each in "pz")
            bound, expected = (np.histogram(p, PROBABILITY_BINS, weights=w)[0] for w in (z, p))
            columns[name] = [f"{b:,.0f} / {e:,.0f}" for b, e in zip(bound, expected, strict=True)]
        bins = [f"{low} to {high}" for low, high in pairwise(PROBABILITY_BINS)]
        return table(
            "Images that are truly bound / the number that p(specific) predicts",
            " | ".join(["p(specific)", *columns]),
            zip(bins, *columns.values(), strict=True),
        )

    def causes(self) -> str:
        """A shortfall is the search's if a start at the truth mends it and has a higher ELBO."""
        ways = {
            "default": self.fit,
            "from the truth": self.fit_from_truth,
            "learned prior": partial(self.fit, height_prior="learned"),
        }
        seeds, lines = range(10_000, 10_000 + 2 * self.seeds), []
        for name, settings in {"lamda 1": {"lamda": 1}, "height 750": {"height": 750}}.items():
            movies = {seed: self.movie(seed, pi=REALISED_PI, **settings) for seed in seeds}
            found = {
                way: pd.DataFrame(measure(data, fit(data, seed)) for seed, data in movies.items())
                for way, fit in ways.items()
            }
            for way, runs in found.items():
                elbo = (runs["elbo"] - found["default"]["elbo"]).mean()
                p, z = (np.concatenate(runs[each].tolist()) for each in "pz")
                figures = f"{elbo:+.3f}", f"{runs['mcc'].mean():.3f}", z[p < 0.01].sum()
                lines.append([name, way, *figures, *(bias(runs, each) for each in GLOBALS)])
        return table(
            f"Three fits of the same {len(seeds)} movies. For each global: its mean error, and in "
            "brackets its scatter between movies over its posterior sd",
            "movies | fit | ELBO per image | MCC | bound, yet p < 0.01 | " + " | ".join(GLOBALS),
            lines,
        )

    def fit_from_truth(self, data: Dataset, seed: int) -> Fit:
        """The optimum nearest to the simulation's own spots: no search, and no proposals."""
        fitter = Fitter(data, self.device, seed, model="cosmos")
        (chunk,) = fitter.workload.chunks
        b, m, h, w, x, y = (
            torch.tensor(
                data.truth[name].values, dtype=torch.float32, device=fitter.workload.device
            )
            for name in ("background", "m", "height", "width", "x", "y")
        )
        size = torch.full_like(h, 100)
        true = ImageGuide(b, b, 10 * m - 5, h, size, w, size, 0.98 * x, 0.98 * y, 10 * size)
        spots = by_spot(true.pack(data.side, Priors().width_limits))
        lit = m.bool().any(-1)
        by_spot(chunk.state["q_images"])[lit] = spots[lit]
        with patch.object(fitter.loop.schedule, "proposes", return_value=False):
            while not fitter.done:
                fitter.step()
        return fitter.result()


if __name__ == "__main__":
    Paper.main("paper", ("accuracy", "false_calls", "coverage", "calibration", "causes"))
