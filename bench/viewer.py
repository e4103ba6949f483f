"""python -m bench.viewer [--device cuda] [--quick] [--write PAGE]"""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import spotfuse
from bench.tables import Study, table, verdict
from bench.workloads import set_a

# Resolves once the heading names this AOI, and the browser has drawn a frame since.
SHOWN = """aoi => new Promise(done => {
    const heading = Bokeh.documents[0].get_model_by_name("heading");
    const check = () => heading.text.includes(`AOI ${aoi} `)
        ? requestAnimationFrame(() => setTimeout(done)) : setTimeout(check, 2);
    check();
})"""


class Viewer(Study):
    """`spotfuse show` on a simulation of the paper's data set A, in headless Chromium."""

    def speed(self) -> str:
        data = set_a(**{"aois": 30, "controls": 10} if self.quick else {})
        with tempfile.TemporaryDirectory() as scratch:
            spotfuse.save(data, scratch)
            self.fit(data, 0).save(Path(scratch, "fit"))
            times = measure(Path(scratch, "fit"), Path(scratch, "data.nc"))
        rows = [
            [name, f"{seconds:.2f} s", *((f"{most} s", verdict(seconds <= most)) if most else "  ")]
            for name, (seconds, most) in times.items()
        ]
        title = "The viewer on {} AOIs x {} frames, in headless Chromium".format(*data.shape)
        return table(title, "step | time | target | met", rows)


def measure(fit: Path, data: Path) -> dict[str, tuple[float, float | None]]:
    command = [sys.executable, "-m", "spotfuse", "show", fit, "--data", data, "--no-browser"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1480, "height": 1000})
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = re.findall(r"http\S+", server.stdout.readline())[0]
                listening = time.perf_counter() - began
                page.goto(url)
                page.get_by_text("AOI 1 ").wait_for()
                opened = time.perf_counter() - began
                page.get_by_text("koff", exact=True).wait_for()
                rates, changes = time.perf_counter() - began, []
                time.sleep(3)  # for the ranks
                for aoi in range(2, 22):
                    began = time.perf_counter()
                    page.keyboard.press("ArrowDown")
                    page.evaluate(SHOWN, aoi)
                    changes.append(time.perf_counter() - began)
            finally:
                server.terminate()
    return {
        "from the command to its address": (listening, None),
        "from the command to the drawn page": (opened, 3),
        "from the command to the rates": (rates, None),
        "to the next AOI, median": (statistics.median(changes), 0.2),
    }


if __name__ == "__main__":
    Viewer.main("viewer", ("speed",))
