"""python -m bench.convergence [--device cuda] [--real DATA] [--only stopping ...] [--write PAGE]"""

from typing import Any

import spotfuse
from bench.tables import StudyWithRealData, table, verdict
from harness.movies import camera, decay
from harness.scores import GLOBALS, change, is_finite, scores
from harness.tapqir_fit import against_tapqir, tapqir_arrays
from spotfuse.data import Dataset
from spotfuse.model.cosmos.pacing import USUAL

# name -> the simulation's settings, the most passes, and the share of calls that may change
STOPPING = {
    "height 750": ({"height": 750}, 400, 0.02),
    "height 1000": ({"height": 1000}, 400, 0.005),
    "height 3000": ({}, 200, 0.005),
    "lamda 1": ({"lamda": 1}, 200, 0.005),
    "no binding": ({"pi": 0}, 200, 0.005),
}
SEEDS = 5
CAMERAS = [(1, 10), (5, 10), (1, 150), (75, 150), (1, 5000), (20, 5000), (200, 400), (200, 5000)]


class Convergence(StudyWithRealData):
    """Whether a fit that stops by itself has reached the optimum."""

    @property
    def frames(self) -> int:
        return 50 if self.quick else 500

    def stopping(self) -> str:
        rows = [
            self._tenfold(name, self.simulate(seed, frames=self.frames, **settings), *limits)
            for seed, (name, (settings, *limits)) in enumerate(STOPPING.items())
        ]
        if self.real:
            rows.append(self._tenfold("real data", spotfuse.load(self.real), 200, 0.005))
        return table(
            f"The worst of {SEEDS} seeds, against a tenfold fit with another seed",
            "data | passes | aim | met | ELBO gained (under 0.05) | largest move (at most 1)"
            " | calls changed | limit | met",
            rows,
        )

    def _tenfold(self, name: str, data: Dataset, most_passes: float, limit: float) -> list[Any]:
        fits = [self.fit(data, seed, model="cosmos") for seed in range(SEEDS)]
        passes = max(fit.passes for fit in fits)
        steps = max(
            USUAL.at_full_rate + USUAL.cool_down, *(f.posterior.sizes["step"] for f in fits)
        )
        longer = self.fit(data, SEEDS, passes=10 * steps, model="cosmos")
        changes = [change(fit, longer) for fit in fits]
        gained, calls = max(each.elbo for each in changes), max(each.calls for each in changes)
        move, furthest = max((each.moves[name], name) for each in changes for name in GLOBALS)
        met = all(fit.converged for fit in fits) and gained < 0.05 and move <= 1 and calls < limit
        row = [name, passes, most_passes, verdict(passes <= most_passes), f"{gained:.3f}"]
        return [*row, f"{move:.2f} ({furthest})", f"{calls:.2%}", f"{limit:.1%}", verdict(met)]

    def tapqir(self) -> str:
        runs = [against_tapqir(self.device, seed) for seed in range(SEEDS)]
        elbo, calls, ahead = (min(run[n] for run in runs) for n in ("elbo", "calls", "ahead"))
        beaten = max(run["beaten"] for run in runs)
        theirs = tapqir_arrays()["elbo"] / tapqir_arrays()["p_specific"].size
        lead = "images that {} fits better by over 2 nats".format
        return table(
            f"Beside Tapqir (ELBO {theirs:.2f} per image): the worst of {SEEDS} seeds",
            "quantity | found | target | met",
            [
                ["ELBO per image", f"{elbo:.2f}", "at least -964.55", verdict(elbo >= -964.55)],
                ["on-target calls agreeing", f"{calls:.2%}", "99%", verdict(calls >= 0.99)],
                [lead("Tapqir"), f"{beaten:.2%}", "at most 0.5%", verdict(beaten <= 0.005)],
                [lead("spotfuse"), f"{ahead:.2%}", "", ""],
            ],
        )

    def crowded(self) -> str:
        rows, settings = [], {"aois": 40, "frames": self.frames, "lamda": 1, "pi": 0.167}
        for seed in range(3):
            fit = self.fit(self.simulate(seed, **settings), seed, model="cosmos")
            mcc = scores(fit)["mcc"]
            rows.append([seed, fit.passes, f"{mcc:.4f}", 0.955, verdict(mcc >= 0.955)])
        title = f"Crowded images: lamda 1, pi 0.167, {40 * self.frames:,} on-target images"
        return table(title, "seed | passes | MCC | target | met", rows)

    def robustness(self) -> str:
        cases = {f"gain {gain}, background {b}": camera(gain, b) for gain, b in CAMERAS}
        cases |= {
            "background falling threefold": decay(self.frames),
            "1 AOI": {"aois": 1, "controls": 0},
            "1 frame": {"aois": 500, "controls": 500, "frames": 1},
            "1 image": {"aois": 1, "controls": 0, "frames": 1},
        }
        rows = []
        for seed, (name, settings) in enumerate(cases.items()):
            data = self.simulate(seed, **{"frames": self.frames} | settings)
            fit = self.fit(data, seed, model="cosmos")
            error = float(fit.posterior["gain"] / data.truth["gain"]) - 1
            mcc = f"{scores(fit)['mcc']:.3f}" if data.labels.size > 1 else ""
            met = verdict(fit.converged and is_finite(fit))
            rows.append([name, fit.passes, f"{error:+.1%}", mcc, met])
        return table(
            "Other cameras and shapes, with no settings. Heights are scaled with the noise",
            "data | passes | error of the gain | MCC | converged, no NaN",
            rows,
        )


if __name__ == "__main__":
    Convergence.main("convergence", ("stopping", "tapqir", "crowded", "robustness"))
