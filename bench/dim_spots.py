"""python -m bench.dim_spots [--device cuda] [--quick] [--only accuracy noise] [--write PAGE]"""

from typing import Any

import numpy as np

from bench.tables import Study, table, verdict
from harness.movies import NO_LOSS, PRIORS, two_populations
from harness.scores import scores
from spotfuse.api.fit import Fit

# name -> the simulation's settings, and the learned prior's target (None: the paper's prior's MCC)
BRIGHTNESS: dict[str, tuple[dict[str, Any], float | None]] = {
    "500": ({"height": 500}, 0.65),
    "600": ({"height": 600}, 0.80),
    "750": ({"height": 750}, 0.91),
    "750, varying by 40%": ({"height": 750, "height_cv": 0.4}, 0.78),
    "3000": ({}, None),
    "3000, lamda 1": ({"lamda": 1}, None),
    "10000": ({"height": 10000}, None),
    "750 and 3000": (two_populations(750, 3000), None),
    "1500 and 6000": (two_populations(1500, 6000), None),
}
NOTHING_BOUND = {
    "no binding": {},
    "no binding, height 600": {"height": 600},
    "no spots": {"lamda": 0},
}


class DimSpots(Study):
    """The paper's height prior against the learned one, on the same movies."""

    def fit_both(self, case: int, **settings: Any) -> list[list[Fit]]:
        """[prior][seed]"""
        seeds = range(100 * case, 100 * case + (2 if self.quick else 5))
        frames = 100 if self.quick else 500
        movies = {seed: self.simulate(seed, frames=frames, **settings) for seed in seeds}
        return [
            [
                self.fit(data, seed, height_prior=prior, model="cosmos")
                for seed, data in movies.items()
            ]
            for prior in PRIORS
        ]

    def accuracy(self) -> str:
        rows = []
        for case, (name, (settings, target)) in enumerate(BRIGHTNESS.items()):
            fits = self.fit_both(case, pi=0.167, **settings)
            mcc = np.array([[scores(fit)["mcc"] for fit in each] for each in fits])
            paper, learned = mcc.mean(1)
            errors = mcc.std(1, ddof=1) / mcc.shape[1] ** 0.5
            met = verdict(learned >= (target or paper - NO_LOSS))
            found = [f"{m:.3f} ± {e:.3f}" for m, e in zip((paper, learned), errors, strict=True)]
            passes = ", ".join(str(max(fit.passes for fit in each)) for each in fits)
            rows.append([name, *found, f"{target:.2f}" if target else "no loss", met, passes])
        return table(
            f"Mean MCC ± its standard error over {mcc.shape[1]} seeds. "
            f"No loss means within {NO_LOSS} of the paper's prior, or above it",
            "height | paper's prior | learned prior | target | met | most passes of each",
            rows,
        )

    def noise(self) -> str:
        rows = []
        for case, (name, settings) in enumerate(NOTHING_BOUND.items(), len(BRIGHTNESS)):
            for prior, fits in zip(PRIORS, self.fit_both(case, pi=0, **settings), strict=True):
                false = sum(scores(fit)["false_positives"] for fit in fits)
                images = false + sum(scores(fit)["true_negatives"] for fit in fits)
                spots = np.mean([(fit.posterior["p_present"] > 0.5).sum("spot") for fit in fits])
                lamda = np.mean([fit.posterior["lamda"] for fit in fits])
                true = settings.get("lamda", 0.15)
                met = verdict(false / images <= 13 / 12500 and spots <= 1.1 * true + 0.001)
                rows.append([name, prior, false, true, f"{lamda:.4f}", f"{spots:.4f}", met])
        return table(
            f"Nothing bound, {images:,} on-target images each. "
            "Target: at most 13 false calls in 12,500, and no more spots than are there",
            "data | prior | false calls | true lamda | lamda | spots called per image | met",
            rows,
        )


if __name__ == "__main__":
    DimSpots.main("dim_spots", ("accuracy", "noise"))
