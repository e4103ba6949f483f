"""python -m bench.analyse [--quick] [--only accuracy picasso whole] [--write PAGE]

`picasso` needs the package picassosr, and `whole` 1.1 GB in the temporary folder.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tifffile
from scipy.spatial import KDTree

import spotfuse
from bench.tables import Study, table, verdict
from harness.places import compare, rms
from spotfuse import extraction, kinetics
from spotfuse.data.microscope import Film, optics
from spotfuse.results.summary import classification

SCENES = ("drifting", "misaligned")
# what is given beside the binder's movie -> the most that the MCC may lose
WAYS = {"target movie, beads": 0.005, "target movie": 0.02, "target picture": 0.02}
GRADIENTS, SEGMENTS = (5000, 10000), (10, 20)  # Picasso is given the best of these
CAMERA = {"Baseline": 500, "Sensitivity": 1, "Gain": 25, "Qe": 1, "Pixelsize": 130}


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def ours(path: Path) -> tuple[np.ndarray, np.ndarray]:
    targets = extraction.find_targets(path)
    return targets.xy[targets.usable], targets.drift


def picassos(path: Path, gradient: int, segment: int, threaded: bool) -> tuple[np.ndarray, ...]:
    """Localise and undrift. Only the scoring gathers the localisations into targets."""
    from picasso import io, localize, postprocess

    movie, info = io.load_movie(str(path))
    search = {"Min. Net Gradient": gradient, "Box Size": 7}
    locs, info = localize.localize(
        movie,
        camera_info=CAMERA,
        identification_parameters=search,
        movie_info=info,
        threaded=threaded,
    )
    movie.close()
    drift, locs = postprocess.undrift(locs, info, segment, display=False)
    return locs[["x", "y"]].to_numpy() + drift.to_numpy()[0], (drift - drift.iloc[0]).to_numpy()


def gathered(sightings: np.ndarray, frames: int) -> np.ndarray:
    """The mean of each cluster that has a sighting in a tenth of the frames."""
    tree, free, places = KDTree(sightings), np.ones(len(sightings), bool), []
    for row in np.argsort(-tree.query_ball_point(sightings, 0.5, return_length=True)):
        if free[row]:
            near = [each for each in tree.query_ball_point(sightings[row], 2) if free[each]]
            free[near] = False
            places += [sightings[near].mean(0)] * (len(near) > frames / 10)
    return np.array(places)


def in_target_view(film: Film, xy: np.ndarray, drift: np.ndarray) -> dict[str, float]:
    true = optics.in_target_view(film.scene, film.places[film.on_target, None] + film.drift)
    return compare(xy[:, None] + drift, true) | {"drift": rms(drift - (true[0] - true[0, 0]))}


def score(film: Film, path: Path, settings: Any = None, threaded: bool = False) -> dict[str, Any]:
    """Of Picasso with these settings, or else of spotfuse."""
    (xy, drift), seconds = timed(
        lambda: picassos(path, *settings, threaded) if settings else ours(path)
    )
    return in_target_view(film, gathered(xy, len(drift)) if settings else xy, drift) | {
        "time": seconds
    }


class Analyse(Study):
    """Targets, mapping and drift from the movies alone, and the time that it all takes."""

    def films(self, name: str) -> Iterator[Film]:
        for seed in range(1 if self.quick else 5):
            yield spotfuse.film(
                name, 10 * SCENES.index(name) + seed, frames=100 if self.quick else 400
            )

    def mcc(self, film: Film, data: spotfuse.Dataset) -> float:
        """Over the true targets, so that one that was missed counts as never bound."""
        states = kinetics.state_probabilities(self.fit(data, 0)).sel(
            aoi=data.aoi_numbers[data.on_target.numpy()]
        )
        distance, row = KDTree(data.positions[data.on_target, 0]).query(film.places[film.on_target])
        called = (states.values[row, :, 0] > 0.5) & (distance < 1)[:, None]
        return classification(called, film.bound[..., 0] >= 0.5)["mcc"]

    def runs(self, film: Film) -> Iterator[dict[str, Any]]:
        camera = {"movie": film.movie, "dark_movie": film.dark_movie}
        given = self.mcc(film, spotfuse.extract(**film.extraction, mapping="none"))
        sources = [
            {"targets": film.target_movie, "beads": film.beads},
            {"targets": film.target_movie},
            {"targets": film.target_movie[:10].mean(0)},
        ]
        for way, source in zip(WAYS, sources, strict=True):
            with tempfile.TemporaryDirectory() as folder:
                data = spotfuse.extract(**camera, **source, tables=Path(folder, "data"))
                drift = pd.read_csv(Path(folder, "data_drift.csv"))[["dx", "dy"]].to_numpy()
            true = film.places[film.on_target, None] + film.drift
            found = compare(data.positions[data.on_target] + drift, true)
            yield found | {
                "way": way,
                "drift": rms(drift - film.drift),
                "given": given,
                "mcc": self.mcc(film, data),
            }

    def accuracy(self) -> str:
        rows = []
        for name in SCENES:
            runs = pd.DataFrame([run for film in self.films(name) for run in self.runs(film)])
            for way, mean in runs.groupby("way", sort=False).mean().iterrows():
                met = mean["found"] >= 0.97 and mean["false"] < 0.01
                met &= mean[["position", "drift"]].max() <= 0.1
                met &= mean["mcc"] >= mean["given"] - WAYS[str(way)]
                shares = [f"{mean[each]:.1%}" for each in ("found", "false")]
                figures = [f"{mean[each]:.3f}" for each in ("position", "drift", "mcc", "given")]
                rows.append([name, way, *shares, *figures, verdict(met)])
        return table(
            f"Means over {len(runs) // len(WAYS)} seeds. Targets: 97% found, under 1% false, "
            "0.1 pixel rms, and an MCC within 0.005 of the true tables', or 0.02 with no beads",
            "scene | given | found | false | position | drift | MCC | with the true tables | met",
            rows,
        )

    def picasso(self) -> str | None:
        if not find_spec("picasso"):
            return None
        rows = []
        for name in SCENES:
            lines, best = [], None
            for film in self.films(name):
                with tempfile.TemporaryDirectory() as folder:
                    tifffile.imwrite(path := Path(folder, "targets.tif"), film.target_movie)
                    if best is None:  # which also compiles both programs' kernels
                        trials = {s: score(film, path, s) for s in product(GRADIENTS, SEGMENTS)}
                        best = min(trials, key=lambda s: (-trials[s]["found"], trials[s]["drift"]))
                        ours(path)
                    theirs = (score(film, path, best, threaded) for threaded in (False, True))
                    lines.append(score(film, path) | {"who": "spotfuse"})
                    lines.append(min(theirs, key=lambda each: each["time"]) | {"who": "Picasso"})
            means = pd.DataFrame(lines).groupby("who", sort=False).mean()
            us, them = means.loc["spotfuse"], means.loc["Picasso"]
            errors = ["false", "position", "drift"]
            met = (us[errors] <= them[errors]).all() and us["found"] >= them["found"]
            verdicts = [verdict(met and us["time"] <= them["time"] / 2), ""]
            for (who, mean), word in zip(means.iterrows(), verdicts, strict=True):
                shares = [f"{mean[each]:.1%}" for each in ("found", "false")]
                figures = [f"{mean[each]:.3f}" for each in ("position", "drift")]
                rows.append([name, who, *shares, *figures, f"{mean['time']:.2f} s", word])
        return table(
            "The targets' movie, beside Picasso's localise and undrift at the best of "
            f"{len(GRADIENTS) * len(SEGMENTS)} settings. Target: as accurate, in half the time",
            "scene | program | found | false | position | drift | time | met",
            rows,
        )

    def whole(self) -> str:
        size, frames, targets = (128, 100, 20) if self.quick else (512, 1000, 400)
        with tempfile.TemporaryDirectory() as folder:
            # Another process draws the movies, so that its memory is not counted.
            drawing = (
                f"from bench.analyse import draw; draw({folder!r}, {size}, {frames}, {targets})"
            )
            subprocess.run([sys.executable, "-c", drawing], check=True)
            command = [sys.executable, "-m", "spotfuse"]
            inputs = ["movie.tif", "--targets", "targets.tif", "--beads", "beads.tif"]

            def run(*arguments: str) -> list[str]:
                process = subprocess.Popen(
                    [*command, *arguments], cwd=folder, stdout=subprocess.DEVNULL
                )
                (_, status, usage), seconds = timed(lambda: os.wait4(process.pid, 0))
                assert not status
                return [
                    f"{seconds:.1f} s",
                    f"{usage.ru_maxrss / 1e6:.2f} GB",
                    verdict(seconds < 30),
                ]

            run("analyse", *inputs, "--frame-end", "40", "--out", "compiled")
            rows = [
                ["extract alone", *run("extract", *inputs)[:2], ""],
                ["analyse", *run("analyse", *inputs, "--out", "result")],
                ["the same again", *run("analyse", *inputs, "--out", "result")[:2], ""],
            ]
        return table(
            f"{size} x {size} x {frames:,} frames with {targets} targets, as two movies of "
            f"{2 * size**2 * frames / 1e9:.2f} GB each, once the kernels are compiled",
            "command | time | peak memory | under 30 s",
            rows,
        )


def draw(folder: str, size: int, frames: int, targets: int) -> None:
    film = spotfuse.film("misaligned", size=size, frames=frames, targets=targets, controls=0)
    tifffile.imwrite(Path(folder, "beads.tif"), film.beads)
    tifffile.imwrite(Path(folder, "movie.tif"), film.movie[:, 0])
    del film.movie
    tifffile.imwrite(Path(folder, "targets.tif"), film.target_movie)


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    Analyse.main("analyse", ("accuracy", "picasso", "whole"))
