"""python -m bench.scenes [--device cuda] [--quick] [--only accuracy ...] [--write PAGE]"""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

import spotfuse
from bench.paper import PROBABILITY_BINS, ROWS
from bench.tables import Study, table, verdict
from harness.scores import scores
from spotfuse import kinetics
from spotfuse.data.microscope import SCENES, Film
from spotfuse.results.summary import classification

# scene -> the least MCC, and the largest error of a rate
TARGETS = dict.fromkeys(("bright", "narrow", "wide"), (0.95, 0.07)) | {
    "dim": (0.92, 0.10),
    "faint": (0.90, 0.15),
    "sticky": (0.88, 0.10),
    "neighbours": (0.96, 0.15),
    "brief": (0.80, 0.15),
}
RATES = ("kon", "koff")
FACTORS = (1 / 65535, 1 / 7, 60)


def state_mcc(film: Film, fit: spotfuse.Fit) -> list[float]:
    """For each dye."""
    states = kinetics.state_probabilities(fit).values[film.on_target] > 0.5
    pairs = zip(states.T, film.bound.T >= 0.5, strict=True)
    return [classification(*pair)["mcc"] for pair in pairs]


def measure(film: Film, fit: spotfuse.Fit) -> dict[str, Any]:
    targets, posterior = film.on_target, fit.posterior
    z, p = film.bound[..., 0] >= 0.5, posterior["p_specific"].values[targets, :, 0]
    rates, dwells = kinetics.rates(fit, unit="second"), kinetics.dwell_times(fit)
    found = {
        "p": p.ravel(),
        "z": z.ravel(),
        "mcc": state_mcc(film, fit)[0],
        "called": (p > 0.5).mean(),
        "converged": fit.converged,
        "K": posterior.attrs["spots"],
        "one": dwells.loc["bound"].query("preferred").index[0][0] == 1,
        "active": kinetics.first_binding(fit)["upper"]["active_fraction"],
        "pi": posterior["pi"].item() / max(z.mean(), 1e-9) - 1,
        "lamda": posterior["lamda"].item() / film.scene.nonspecific - 1,
        "lowest kon": rates["lower"]["kon"],
        "highest kon": rates["upper"]["kon"],
    }
    for name in RATES:
        true, (mean, lower, upper) = (
            getattr(film, name)[0],
            rates.loc[name, ["mean", "lower", "upper"]],
        )
        found |= {name: mean / max(true, 1e-9) - 1, f"{name} covered": lower <= true <= upper}
    return found


class Filmed(Study):
    @property
    def seeds(self) -> range:
        return range(1 if self.quick else 5)

    def film(self, name: str, seed: int, **changes: Any) -> Film:
        frames = 100 if self.quick else SCENES[name].frames
        return spotfuse.film(name, seed, frames=frames, **changes)


class Scenes(Filmed):
    """The default model, with no settings, on movies drawn from physics."""

    @cached_property
    def runs(self) -> pd.DataFrame:
        lines = []
        for number, name in enumerate([*TARGETS, "nothing"]):
            for seed in self.seeds:  # no two movies share a seed
                film = self.film(name, 100 * number + seed)
                fit = self.fit(spotfuse.extract(**film.extraction), seed)
                lines.append({"scene": name} | measure(film, fit))
        return pd.DataFrame(lines)

    @property
    def binding(self) -> pd.DataFrame:
        return self.runs.query("scene != 'nothing'")

    def accuracy(self) -> str:
        rows = []
        for name, runs in self.binding.groupby("scene", sort=False):
            (mcc, error), mean = TARGETS[name], runs.mean(numeric_only=True)
            met = mean["mcc"] >= mcc and mean[list(RATES)].abs().max() <= error
            rates = [f"{mean[rate]:+.1%}" for rate in RATES]
            shares = [f"{mean[each]:+.0%}" for each in ("pi", "lamda")]
            shares.append(verdict(abs(mean["pi"]) <= 0.1 and abs(mean["lamda"]) <= 0.2))
            target = f"{mcc:.2f}, {error:.0%}"
            rows.append(
                [name, runs["K"].max(), f"{mean['mcc']:.3f}", *rates, target, verdict(met), *shares]
            )
        return table(
            f"Means over {len(self.seeds)} seeds, and errors against the realised values. "
            f"{self.runs['converged'].sum()} of all {len(self.runs)} fits converged",
            "scene | K | MCC | kon | koff | target | met | pi | lamda | within 10%, 20%",
            rows,
        )

    def intervals(self) -> str:
        runs, nothing = self.binding, self.runs.query("scene == 'nothing'")
        shares = {
            "kon's 95% interval holds the truth": (runs["kon covered"], 0.85),
            "koff's 95% interval holds the truth": (runs["koff covered"], 0.85),
            "one bound exponential is preferred": (runs["one"], 0.9),
            "the active fraction's interval reaches 0.9": (runs["active"] >= 0.9, 1),
            "nothing: under 1% of frames are called": (nothing["called"] < 0.01, 1),
            "nothing: kon's interval reaches 0": (nothing["lowest kon"] == 0, 1),
        }
        rows = [
            [name, f"{hits.sum()} of {len(hits)}", f"{target:.0%}", verdict(hits.mean() >= target)]
            for name, (hits, target) in shares.items()
        ]
        limit = (
            f"With nothing bound, kon's upper limit is at most {nothing['highest kon'].max():.1g}"
        )
        return table(f"The same movies. {limit} per frame", "check | movies | target | met", rows)

    def calibration(self) -> str:
        rows = []
        for name, runs in self.runs.groupby("scene", sort=False):
            p, z = (np.concatenate(runs[each].tolist()).astype(float) for each in "pz")
            bound, expected = (np.histogram(p, PROBABILITY_BINS, weights=w)[0] for w in (z, p))
            ratios = bound[expected >= 20] / expected[expected >= 20]
            met = verdict(((ratios >= 1 / 1.5) & (ratios <= 1.5)).all())
            rows.append(
                [name, *(f"{b:,.0f} / {e:,.0f}" for b, e in zip(bound, expected, strict=True)), met]
            )
        return table(
            "Frames that are truly bound / the number that p(specific) predicts. "
            "Target: within a factor of 1.5 wherever 20 or more are predicted",
            " | ".join(["scene", *(f"{a} to {b}" for a, b in pairwise(PROBABILITY_BINS)), "met"]),
            rows,
        )

    def units(self) -> str:
        data = spotfuse.extract(**self.film("dim", 1000).extraction)
        calls, rows = self.fit(data, 0).posterior["p_specific"] > 0.5, []
        for factor in FACTORS:
            offset = spotfuse.Offset(np.asarray(data.offset.values) * factor, data.offset.weights)
            pixels = np.asarray(data.images, np.float32) * factor
            fit = self.fit(spotfuse.Dataset(pixels, data.xy, data.on_target, offset), 0)
            changed = ((fit.posterior["p_specific"] > 0.5) != calls)[data.on_target].mean().item()
            rows.append([f"{factor:.3g}", f"{changed:.3%}", verdict(changed < 0.005)])
        return table("The scene dim in other units", "factor | calls changed | under 0.5%", rows)

    def paper(self) -> str:
        ways = {"height_prior": "paper"}, {"model": "cosmos", "height_prior": "learned"}, {}
        rows = []
        for number, row in enumerate(ROWS):
            if row.file == 4:
                continue
            frames, seeds = 50 if self.quick else 500, [100 * number + s for s in self.seeds]
            movies = {seed: self.simulate(seed, frames=frames, **row.settings) for seed in seeds}
            mcc = [
                np.mean(
                    [scores(self.fit(data, seed, **way))["mcc"] for seed, data in movies.items()]
                )
                for way in ways
            ]
            met = verdict(mcc[2] >= max(mcc[:2]) - 0.003)
            rows.append([row.file, row.name, *(f"{each:.3f}" for each in mcc), met])
        return table(
            f"Mean MCC on the paper's simulations, over {len(self.seeds)} seeds. "
            "Target: at most 0.003 below cosmos with the better of its height priors",
            "file | setting | cosmos | cosmos, learned heights | adaptive | met",
            rows,
        )


if __name__ == "__main__":
    Scenes.main("scenes", ("accuracy", "intervals", "calibration", "units", "paper"))
