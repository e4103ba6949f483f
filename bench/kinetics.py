"""python -m bench.kinetics [--device cuda] [--quick] [--only rates ...] [--write PAGE]"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.tables import Study, table, verdict
from spotfuse import Dataset, kinetics
from spotfuse.api.fit import Fit
from spotfuse.results.summary import classification

# Ordabayev, Friedman, Gelles and Theobald, eLife 2022;11:e73860, supplementary file 5:
# (kon, lamda) -> their MCC and fitted koff. Each has 100 + 100 AOIs, 1,000 frames and koff 0.2.
PAPER = {
    (0.01, 0.01): (0.9981, 0.2192),
    (0.01, 0.15): (0.9781, 0.2584),
    (0.01, 0.5): (0.9449, 0.3330),
    (0.01, 1.0): (0.9154, 0.3964),
    (0.02, 0.01): (0.9987, 0.2177),
    (0.02, 0.15): (0.9870, 0.2401),
    (0.02, 0.5): (0.9643, 0.2852),
    (0.02, 1.0): (0.9446, 0.3262),
    (0.03, 0.01): (0.9990, 0.2127),
    (0.03, 0.15): (0.9905, 0.2273),
    (0.03, 0.5): (0.9739, 0.2572),
    (0.03, 1.0): (0.9587, 0.2872),
}
KOFF = 0.2
LIFETIMES = {"k1": 0.3, "k2": 0.03, "weight1": 0.7}
FIRST_BINDING = {"ka": 0.02, "kns": 0.001, "active_fraction": 0.6}


class Kinetics(Study):
    """Kinetics from simulated movies, through the whole fit."""

    def fit_movie(self, seed: int, **settings: Any) -> tuple[np.ndarray, Fit]:
        """The true (aoi, frame) states of the targets, and the fit of their movie."""
        data = self.simulate(seed, **settings)
        return data.labels[: settings["aois"], :, 0], self.fit(data, seed)

    def two_lifetimes(self, seed: int, aois: int, frames: int, controls: int) -> Fit:
        random = np.random.default_rng(seed)
        states = draw_states(random, np.full(aois, 0.03), frames, *LIFETIMES.values())
        sizes = {"aois": aois, "controls": controls, "frames": frames}
        return self.fit_movie(seed, **sizes, z=states, lamda=0.5)[1]

    def partly_active(self, seed: int, aois: int, frames: int, controls: int) -> Fit:
        random, (ka, kns, active) = np.random.default_rng(seed), FIRST_BINDING.values()
        kon = 1 - (1 - ka * (random.random(aois) < active)) * (1 - kns)
        # Controls bind at kns, as inactive targets do. `simulate` would leave them empty.
        states = draw_states(random, np.r_[kon, np.full(controls, kns)], frames, KOFF, KOFF, 1)
        data = self.simulate(seed, aois=len(states), controls=0, frames=frames, z=states, lamda=0.5)
        on_target = np.arange(len(states)) < aois
        return self.fit(Dataset(data.images, data.xy, on_target, data.offset), seed)

    def rates(self) -> str:
        aois, frames = (20, 500) if self.quick else (100, 1000)
        rows = []
        for seed, ((kon, lamda), (paper_mcc, paper_koff)) in enumerate(PAPER.items()):
            states, fit = self.fit_movie(
                seed, aois=aois, controls=aois, frames=frames, kon=kon, koff=KOFF, lamda=lamda
            )
            before, after = states[:, :-1], states[:, 1:]
            realised = np.array([(after[before == level] != level).mean() for level in (0, 1)])
            found = kinetics.rates(fit)["mean"].to_numpy()
            errors = found / realised - 1
            alone, smoothed = (
                classification(probability.values[:aois, :, 0] > 0.5, states)["mcc"]
                for probability in (fit.posterior["p_specific"], kinetics.state_probabilities(fit))
            )
            rates = [
                f"{true:.4f} | {value:.4f} ({error:+.1%})"
                for true, value, error in zip(realised, found, errors, strict=True)
            ]
            met = verdict(np.abs(errors).max() <= 0.05 and smoothed > paper_mcc)
            scores = f"{alone:.4f} | {smoothed:.4f} | {paper_mcc:.4f}"
            rows.append([kon, lamda, *rates, f"{paper_koff:.4f}", scores, met])
        return table(
            f"Rates on {aois} + {aois} AOIs x {frames} frames. "
            "Target: within 5% of the realised rates, and MCC above the paper's",
            "true kon | lamda | realised kon | kon | realised koff | koff | paper's koff"
            " | MCC of the fit | MCC | paper's MCC | met",
            rows,
        )

    def lifetimes(self) -> str:
        aois, frames = (40, 500) if self.quick else (200, 1000)
        dwells = kinetics.dwell_times(self.two_lifetimes(100, aois, frames, aois // 4))
        rows = []
        for state, true in (("unbound", 1), ("bound", 2)):
            chosen = dwells.loc[state].query("preferred").index[0][0]
            rows.append([f"{state} exponentials", true, chosen, "", verdict(chosen == true)])
        rows += recovery(dwells.loc["bound", 2], LIFETIMES)
        return table(f"Two bound lifetimes on {aois} AOIs x {frames} frames", RECOVERY, rows)

    def active(self) -> str:
        aois, frames = (60, 300) if self.quick else (400, 500)
        found = kinetics.first_binding(self.partly_active(200, aois, frames, aois // 4))
        title = f"Time to first binding on {aois} AOIs x {frames} frames"
        return table(title, RECOVERY, recovery(found, FIRST_BINDING))

    def coverage(self) -> str:
        repeats, hits = 3 if self.quick else 40, []
        for seed in range(1000, 1000 + repeats):
            _, plain = self.fit_movie(
                seed, aois=10, controls=5, frames=500, kon=0.02, koff=KOFF, lamda=0.5
            )
            dwells = kinetics.dwell_times(self.two_lifetimes(seed, 25, 500, 5), exponentials=2)
            hits.append(
                covered(kinetics.rates(plain), {"kon": 0.02, "koff": KOFF})
                | covered(dwells.loc["bound", 2], LIFETIMES)
                | covered(
                    kinetics.first_binding(self.partly_active(seed, 50, 300, 5)), FIRST_BINDING
                )
            )
        shares = pd.DataFrame(hits).mean()
        return table(
            f"Coverage of 95% intervals over {repeats} movies each",
            "quantity | covered | target | met",
            [
                [name, f"{share:.0%}", "85%", verdict(share >= 0.85)]
                for name, share in shares.items()
            ],
        )

    def speed(self) -> str:
        aois, controls, frames = (33, 52, 200) if self.quick else (331, 526, 790)
        rows = []
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "fit"
            self.partly_active(300, aois, frames, controls).save(folder)
            command = [sys.executable, "-m", "spotfuse", "kinetics", str(folder), "--overwrite"]
            environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(scratch) / "compiled")}
            for start in ("first run, compiling", "later runs"):
                began = time.perf_counter()
                subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)
                seconds = time.perf_counter() - began
                rows.append([start, f"{seconds:.1f} s", "10 s", verdict(seconds < 10)])
        title = f"`spotfuse kinetics` on {aois} + {controls} AOIs x {frames} frames, on the CPU"
        return table(title, "start | time | target | met", rows)


def draw_states(
    random: np.random.Generator,
    kon: np.ndarray,
    frames: int,
    fast: float,
    slow: float,
    share: float,
) -> np.ndarray:
    """(aoi, frame) states that start unbound. `share` of the bound dwells end at `fast`."""
    states = np.zeros((len(kon), frames), np.int8)
    for record, chance in zip(states, kon, strict=True):
        frame = random.geometric(chance)
        while frame < frames:
            length = random.geometric(fast if random.random() < share else slow)
            record[frame : frame + length] = 1
            frame += length + random.geometric(chance)
    return states


RECOVERY = "quantity | truth | estimate | 95% interval | holds the truth"


def covered(found: pd.DataFrame, truth: dict[str, float]) -> dict[str, bool]:
    return {name: found["lower"][name] <= x <= found["upper"][name] for name, x in truth.items()}


def recovery(found: pd.DataFrame, truth: dict[str, float]) -> list[list[Any]]:
    rows = []
    for name, hit in covered(found, truth).items():
        mean, lower, upper = found.loc[name, ["mean", "lower", "upper"]]
        rows.append([name, truth[name], f"{mean:.3g}", f"{lower:.3g} to {upper:.3g}", verdict(hit)])
    return rows


if __name__ == "__main__":
    Kinetics.main("kinetics", ("rates", "lifetimes", "active", "coverage", "speed"))
