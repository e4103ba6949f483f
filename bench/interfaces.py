"""Time every command and public function, cold and warm, on small and large data.

python -m bench.interfaces [--only compile small large]

The settings are none that the code was tuned on. A command's time includes starting Python. A
function is timed on its first call in a new process (cold) and on its second (warm).
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

SETTINGS = {"height": 4200, "height_cv": 0.3, "width": 1.25, "background": 410, "gain": 11}
SETTINGS |= {"lamda": 0.4, "proximity": 0.35, "kon": 0.02, "koff": 0.12}
SIZES = {"small": {"aois": 5, "controls": 5, "frames": 100}}
SIZES["large"] = {"aois": 331, "controls": 526, "frames": 790}
COMMANDS = {
    "simulate": "simulate --out data.nc --offset camera {flags}",
    "extract": "extract movie.tif --aois aois.csv --offset-box 0 0 20 --out cut.nc",
    "info": "info data.nc",
    "fit": "fit data.nc --out fit",
    "fit, cosmos": "fit data.nc --out cosmos --model cosmos",
    "show": "show fit --aoi 2 --out aoi.png",
    "kinetics": "kinetics fit",
    "export": "export fit --out exported",
}
FUNCTIONS = {
    "simulate": "spotfuse.simulate(**settings, offset=camera_offset())",
    "extract": "spotfuse.extract('movie.tif', 'aois.csv', offset_box=(0, 0, 20))",
    "load": "data = spotfuse.load('data.nc')",
    "save": "spotfuse.save(data, 'copy.nc', overwrite=True)",
    "prepare": "spotfuse.prepare(data)",
    "fit": "fit = spotfuse.fit(data)",
    "fit, cosmos": "spotfuse.fit(data, model='cosmos')",
    "Fit.summary": "fit.summary()",
    "Fit.at_level": "fit.at_level(0.68)",
    "Fit.save": "fit.save('saved', data, overwrite=True)",
    "load_fit": "spotfuse.load_fit('saved')",
    "export": "spotfuse.export(fit, 'exported', data, overwrite=True)",
    "kinetics.rates": "spotfuse.kinetics.rates(fit)",
    "plots.plot_aoi": "spotfuse.plots.plot_aoi(fit, data, 2).savefig('aoi.png')",
}
CHILD = """
import json, sys, time, spotfuse
from spotfuse.data import camera_offset
settings, functions = map(json.loads, sys.argv[1:])
def timed(statement):
    started = time.perf_counter()
    exec(statement, globals())
    return time.perf_counter() - started
print(json.dumps({name: [timed(call), timed(call)] for name, call in functions.items()}))
"""


def command(text, folder, **environment):
    started = time.perf_counter()
    words = [sys.executable, "-m", "spotfuse", *text.split()]
    subprocess.run(words, cwd=folder, env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - started


def write_movie(folder, aois, frames):
    rng = np.random.default_rng(0)
    frame = rng.poisson(400, (512, 512)).astype(np.uint16)
    frame[:20, :20] = rng.poisson(100, (20, 20))
    tifffile.imwrite(folder / "movie.tif", np.broadcast_to(frame, (frames, 512, 512)))
    np.savetxt(
        folder / "aois.csv", rng.uniform(40, 490, (aois, 2)), "%.2f", ",", header="x,y", comments=""
    )


def time_size(size):
    settings = SETTINGS | SIZES[size]
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_movie(folder, settings["aois"] + settings["controls"], settings["frames"])
        commands = {
            name: command(text.format(flags=flags), folder) for name, text in COMMANDS.items()
        }
        words = [sys.executable, "-c", CHILD, json.dumps(settings), json.dumps(FUNCTIONS)]
        functions = json.loads(subprocess.check_output(words, cwd=folder))
    print(f"\n| {size}, in seconds | command | Python, cold | Python, warm |\n|---|--:|--:|--:|")
    for name in {**COMMANDS, **FUNCTIONS}:
        cells = [commands.get(name), *functions.get(name, [None, None])]
        print(f"| `{name}` |", " | ".join("" if s is None else f"{s:.2f}" for s in cells), "|")


def time_compiling():
    print("\n| | seconds | target |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        print(
            f"| `spotfuse --help` | {min(command('--help', folder) for _ in range(3)):.2f} | 0.5 |"
        )
        for spots, side, target in ((2, 14, 30), (4, 50, 120)):
            shape = f"--aois 1 --controls 1 --frames 16 --side {side} --offset camera"
            command(f"simulate --out {side}.nc --background 280 {shape}", folder)
            caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), f"{folder}/cache{side}")
            fit = f"fit {side}.nc --out fit --model cosmos -k {spots} --passes 12 --overwrite"
            first, later = (command(fit, folder, **caches) for _ in range(2))
            compiling = f"compiling on first use, K = {spots}, P = {side}"
            print(f"| {compiling} | {first - later:.1f} | {target} |")
            print(f"| `spotfuse fit` of 32 images after that | {later:.1f} | 5 |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=["compile", *SIZES], default=["compile", *SIZES]
    )
    for part in parser.parse_args().only:
        time_compiling() if part == "compile" else time_size(part)


if __name__ == "__main__":
    main()
