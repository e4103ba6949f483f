"""python -m bench.cameras [--device cuda] [--quick] [--only cameras dyes] [--write PAGE]"""

import time
from typing import Any

import numpy as np
import pandas as pd

import spotfuse
from bench.scenes import RATES, Filmed, state_mcc
from bench.tables import table, verdict
from spotfuse import kinetics

THREE_DYES: dict[str, Any] = {"kon": (0.02, 0.005, 0.01), "koff": (0.05, 0.1, 0.1)}
THREE_DYES["bleed"] = ((0.8, 0.15, 0.05), (0.1, 0.7, 0.2), (0.0, 0.1, 0.9))


class Cameras(Filmed):
    """The default model, with no settings, on an sCMOS, with no offset and with several dyes."""

    def _camera(self, scene: str, first_seed: int) -> pd.DataFrame:
        lines = []
        for seed in self.seeds:
            film = self.film(scene, first_seed + seed)
            bare = film.extraction | {"offset_box": None, "dark_movie": None}
            for given, arguments in ((True, film.extraction), (False, bare)):
                fit = self.fit(spotfuse.extract(**arguments), seed)
                gain = film.scene.gain * (2 if film.scene.camera == "emccd" else 1)
                line = {"given": given, "mcc": state_mcc(film, fit)[0]}
                rates = kinetics.rates(fit, unit="second")["mean"]
                line |= {name: rates[name] / getattr(film, name)[0] - 1 for name in RATES}
                lines.append(line | {"gain": fit.posterior["gain"].item() / gain - 1})
        return pd.DataFrame(lines).groupby("given").mean()

    def cameras(self) -> str:
        scmos, bright = self._camera("scmos", 2000), self._camera("bright", 2100)
        cases = [
            ("scmos, with its dark movie", scmos.loc[True], 0.90, 0.10, 0.05),
            ("scmos, with no offset", scmos.loc[False], 0.85, 0.15, np.inf),
            ("bright, with its dark box", bright.loc[True], 0.95, 0.07, np.inf),
            (
                "bright, with no offset",
                bright.loc[False],
                bright["mcc"][True] - 0.005,
                0.07,
                np.inf,
            ),
        ]
        rows = []
        for name, found, mcc, rate, gain in cases:
            errors = found[[*RATES, "gain"]]
            met = found["mcc"] >= mcc and (errors.abs() <= [rate, rate, gain]).all()
            figures = [f"{found['mcc']:.3f}", *(f"{each:+.1%}" for each in errors)]
            rows.append([name, *figures, f"{mcc:.3f}, {rate:.0%}", verdict(met)])
        return table(
            f"Means over {len(self.seeds)} seeds. An EMCCD's gain counts its excess noise",
            "scene | MCC | kon | koff | gain | target | met",
            rows,
        )

    def _dyes(self, scene: str, **changes: Any) -> dict[str, np.ndarray]:
        runs = []
        for seed in self.seeds:  # the scenes share their molecules
            film = self.film(scene, 2200 + seed, **changes)
            data, started = spotfuse.extract(**film.extraction), time.perf_counter()
            fit = self.fit(data, seed)
            found = {"seconds": time.perf_counter() - started, "mcc": state_mcc(film, fit)}
            if len(names := data.channels) > 1:
                found["error"] = fit.posterior["crosstalk"].values - film.scene.bleed
                ratio = kinetics.joint_rates(fit, unit="second").loc[
                    names[1], names[0], "kon_ratio"
                ]
                found["ratio"] = ratio["mean"] / film.scene.recruitment - 1
                found["covered"] = ratio["lower"] <= film.scene.recruitment <= ratio["upper"]
            runs.append(found)
        means = {name: np.mean([run[name] for run in runs], 0) for name in runs[0]}
        return means | {"seconds": np.median([run["seconds"] for run in runs])}

    def dyes(self) -> str:
        apart, mixed = self._dyes("two-dyes"), self._dyes("crosstalk")
        unrelated = self._dyes("crosstalk", recruitment=1.0)
        three, one = self._dyes("crosstalk", **THREE_DYES), self._dyes("bright")
        times = three["seconds"] / one["seconds"]
        cases = [
            ("two-dyes", apart, 0.01, abs(apart["ratio"]) <= 0.2),
            (
                "crosstalk",
                mixed,
                0.02,
                abs(mixed["ratio"]) <= 0.25 and (mixed["mcc"] >= apart["mcc"] - 0.02).all(),
            ),
            ("crosstalk, no recruitment", unrelated, 0.02, unrelated["covered"] >= 0.8),
            ("three dyes", three, 0.02, times <= 5),
        ]
        rows = [
            [
                name,
                ", ".join(f"{each:.3f}" for each in found["mcc"]),
                f"{abs(found['error']).max():.3f}",
                f"{found['ratio']:+.0%}",
                f"{found['covered'] * len(self.seeds):.0f} of {len(self.seeds)}",
                verdict(met and abs(found["error"]).max() <= share),
            ]
            for name, found, share, met in cases
        ]
        return table(
            f"Means over {len(self.seeds)} seeds. Three dyes take {times:.1f} times as long as one",
            "scene | each dye's MCC | worst share's error | recruitment | covered | met",
            rows,
        )


if __name__ == "__main__":
    Cameras.main("cameras", ("cameras", "dyes"))
