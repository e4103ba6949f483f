"""python -m bench.experiments [--device cuda] [--quick] [--only flow ...] [--write PAGE]"""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

import spotfuse
from bench.kinetics import covered
from bench.tables import Study, table, verdict
from spotfuse import kinetics
from spotfuse.data.microscope import Film, optics

SERIES = {"kon": 0.004, "koff": 0.05, "Kd": 12.5}  # per nM per second, per second, nM
CONCENTRATIONS, POWERS = (2.5, 5, 10), (0.5, 1, 2)
BLEACHING, LABELLED = 0.03, 0.7
FAULTS = ("blinks", "off centre", "neighbour", "doubled", "moves")


class Experiments(Study):
    """Kinetics as a lab meets them, on movies drawn from physics, with no settings."""

    @property
    def seeds(self) -> range:
        return range(1 if self.quick else 5)

    def film(self, name: str, seed: int, **changes: Any) -> Film:
        return spotfuse.film(name, seed, frames=150 if self.quick else 400, **changes)

    def flow(self) -> str:
        lines = []
        for seed in self.seeds:
            film = self.film("flow", 2000 + seed)
            movies = {"movie": film.movie, "targets": film.target_movie}
            data = spotfuse.extract(**movies, axes="TCYX", frame_interval=1.0)
            rates = kinetics.rates(self.fit(data, seed), unit="second")
            late = rates.attrs["start_frame"] - (film.scene.start + 1)
            lines.append([*(rates["mean"] / np.r_[film.kon, film.koff] - 1), abs(late)])
        (kon, koff, _), worst = np.mean(lines, axis=0), np.max(lines, axis=0)[2]
        rows = [
            [f"mean error of {name}", f"{error:+.1%}", "12%", verdict(abs(error) <= 0.12)]
            for name, error in (("kon", kon), ("koff", koff))
        ]
        rows.append(["largest error of the start, in frames", f"{worst:g}", 2, verdict(worst <= 2)])
        title = f"The scene flow from its two movies alone, over {len(self.seeds)} seeds"
        return table(title, "quantity | measured | target | met", rows)

    def series(self) -> str:
        means, hits = [], []
        for seed in self.seeds:
            fits = []
            for number, (amount, power) in enumerate(product(CONCENTRATIONS, POWERS)):
                molecules = {"kon": (SERIES["kon"] * amount,), "koff": (SERIES["koff"],)}
                molecules |= {"labelled": LABELLED, "nonspecific": 0.06 * amount}
                light = {"photons": 450 * power, "background": 40 * power}
                light["bleaching"] = BLEACHING * power
                film = self.film("bright", 3000 + 10 * seed + number, **molecules, **light)
                fit = self.fit(spotfuse.extract(**film.extraction), seed)
                fits.append({"fit": fit, "concentration": amount, "power": power})
            found = kinetics.series(fits, labelled_fraction=LABELLED)
            means.append(found["mean"])
            hits.append(covered(found, SERIES))
        rows, counts = [], pd.DataFrame(hits).sum()
        for name, truth in SERIES.items():
            error = pd.DataFrame(means)[name].mean() / truth - 1
            met = verdict(abs(error) <= 0.15 and counts[name] >= 0.8 * len(hits))
            rows.append([name, truth, f"{error:+.1%}", f"{counts[name]} of {len(hits)}", met])
        return table(
            "Three concentrations at each of three powers, with bleaching and 70% labelling. "
            "Target: a mean within 15%, and the truth in 4 of 5 intervals",
            "quantity | truth | mean error | covered | met",
            rows,
        )

    def ranking(self) -> str:
        rows = []
        for seed in self.seeds:
            film = self.film("bright", 4000 + seed, size=384, targets=199)
            fit = self.fit(spotfuse.extract(**with_faults(film)), seed)
            order = kinetics.rank_aois(fit).index
            places = [order.get_loc(aoi) + 1 for aoi in (1, 2, 3, 4, 200)]
            rows.append([seed, *places, verdict(max(places) <= 10)])
        return table(
            "The ranks of five bad AOIs among 200. Target: all in the worst ten",
            " | ".join(["seed", *FAULTS, "met"]),
            rows,
        )


def with_faults(film: Film) -> dict[str, Any]:
    """Arguments for `extract`, with the `FAULTS` in four targets and one more at a blank place."""
    scene, random, spots = film.scene, np.random.default_rng(film.seed), []

    def add(target: int, light: np.ndarray, away: Any = 0.0) -> None:
        at = np.broadcast_to(film.places[target] + away, (scene.frames, 2))
        spots.append(np.c_[np.arange(scene.frames), at, scene.photons * light])

    others = spotfuse.film(scene, film.seed + 1).bound[..., 0]  # more molecules' records
    add(0, random.random(scene.frames) < 0.25)
    add(2, others[0], np.array([2.4, 1.8]))
    add(3, film.bound[3, :, 0])
    add(scene.targets, others[1], random.normal(0, 0.8, (scene.frames, 2)))
    photons = optics.draw(scene, np.vstack(spots), scene.frames) * film._sensor.lamp
    lit, given = photons > 1e-3, film.extraction
    counts = np.rint(random.gamma(random.poisson(photons[lit])) * scene.gain)
    given["movie"][:, 0, : scene.size][lit] += counts.astype(np.uint16)
    given["aois"]["x"][1] = film.places[1, 0] + 2
    given["aois"]["on_target"][scene.targets] = True
    return given


if __name__ == "__main__":
    Experiments.main("experiments", ("flow", "series", "ranking"))
