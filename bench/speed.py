"""python -m bench.speed [--quick] [--only answer scenes command] [--real DATA] [--write PAGE]

`answer` needs the clone's history, and installs Tapqir as `bench.compare` does.
"""

import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import spotfuse
from bench.peer import environment, tapqir
from bench.tables import StudyWithRealData, table, verdict
from bench.workloads import TAPQIR_STEPS, count, set_a
from spotfuse.data.microscope import SCENES
from spotfuse.files import write_tapqir_data
from spotfuse.model.settings import Settings

RELEASE = "8ea890a"  # version 0.1.0
TURNS = 3  # of each program, in rotation, since the host's speed wanders
TIMED_FIT = """
import json, sys, time, spotfuse
path, device, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
spotfuse.fit(spotfuse.load(path, slice(0, 3)), device, **options)  # compiles
data, started = spotfuse.load(path), time.perf_counter()
spotfuse.fit(data, device, **options)
print(time.perf_counter() - started)
"""


def unpack_release(folder: Path) -> Path:
    """A folder from which `import spotfuse` gives the release."""
    for part, place in (("engine", ""), ("kernels", "kernels"), ("model", "model")):
        archive = subprocess.check_output(["git", "archive", f"{RELEASE}:{part}"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder / "spotfuse" / place, filter="data")
    return folder


class Speed(StudyWithRealData):
    """The time to the answer, beside the first release and Tapqir, and on every scene."""

    def answer(self) -> str:
        data = set_a(frames=20) if self.quick else set_a()
        python = environment.prepare(Path(".venv-tapqir"), None)
        with tempfile.TemporaryDirectory() as folder:
            write_tapqir_data(data, path := Path(folder, "data.tpqr"))

            def timed(options: str, **variables: str) -> float:
                command = [sys.executable, "-c", TIMED_FIT, str(path), self.device, options]
                return float(subprocess.check_output(command, env=os.environ | variables))

            old = str(unpack_release(Path(folder)))
            turns = [
                (timed("{}"), timed('{"model": "cosmos"}'), timed("{}", PYTHONPATH=old))
                for _ in range(1 if self.quick else TURNS)
            ]
            default, cosmos, release = map(statistics.median, zip(*turns, strict=True))
            usual = tapqir.candidate_settings(self.device, data.shape, 47, data.side)[:1]
            priors = Settings.choose(None, model="cosmos").priors
            report = tapqir.measure(python, path, self.device, priors=priors, steps=usual)
        peer = TAPQIR_STEPS * report.steps[0].seconds
        rows = [
            [
                name,
                f"{s:.1f}",
                f"{release / s:.1f}",
                f"{peer / s:,.0f}",
                goal,
                verdict(release / s >= goal),
            ]
            for name, s, goal in (("adaptive", default, 4), ("cosmos", cosmos, 5))
        ]
        return table(
            f"Set A. Version 0.1.0 took {release:.0f} s, and Tapqir would take {peer / 3600:.0f} h",
            "model | seconds | times sooner than 0.1.0 | than Tapqir | target | met",
            rows,
        )

    def scenes(self) -> str:
        times = {}
        for name in [*SCENES, *["real data"] * bool(self.real)]:
            if name in SCENES:
                film = spotfuse.film(name, frames=50 if self.quick else 400)
                data = spotfuse.extract(**film.extraction)
            else:
                data = spotfuse.load(self.real)
            self.fit(data, 0, passes=12)  # compiles
            started = time.perf_counter()
            self.fit(data, 0)
            times[name] = (time.perf_counter() - started) / count(data)
        ratios = {name: each / times["bright"] for name, each in times.items()}
        return table(
            f"The default model's time for an image, over bright's {1e6 * times['bright']:.0f} µs. "
            "Target: at most 2",
            " | ".join([*ratios, "met"]),
            [[*(f"{each:.1f}" for each in ratios.values()), verdict(max(ratios.values()) <= 2)]],
        )

    def command(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            spotfuse.save(set_a(aois=5, controls=5, frames=500), folder)
            command = [sys.executable, "-m", "spotfuse", "fit", folder, "--out", f"{folder}/fit"]
            times = []
            for _ in range(4):
                started = time.perf_counter()
                subprocess.run([*command, "--overwrite", "--quiet"], check=True)
                times.append(time.perf_counter() - started)
        warm = sorted(times[1:])[1]
        rows = [["`spotfuse fit` of 5,000 images", f"{warm:.1f}", 2.5, verdict(warm <= 2.5)]]
        return table(
            "The whole command, with its kernels cached", "command | seconds | target | met", rows
        )


if __name__ == "__main__":
    Speed.main("speed", ("answer", "scenes", "command"))
