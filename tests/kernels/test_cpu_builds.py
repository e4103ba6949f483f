"""What the CPU kernels are compiled from, and for."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spotfuse.kernels

TESTS = Path(__file__).parents[1]
DRAW = """
import torch
from copied.kernels import keyed_gamma
print(keyed_gamma(torch.tensor(3.0), torch.tensor([1, 2]), 0).item())
"""


def run(script, folder, cache, **environment):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | environment
    script = f"import sys; sys.path.insert(0, {str(folder)!r})\n{script}"
    return subprocess.check_output([sys.executable, "-B", "-c", script], env=environment, text=True)


def test_editing_a_formula_recompiles_and_nothing_else_does(tmp_path):
    copy, cache = tmp_path / "copied" / "kernels", tmp_path / "cache"
    shutil.copytree(Path(spotfuse.kernels.__file__).parent, copy, ignore=lambda *_: ["__pycache__"])
    for file in copy.rglob("*.py"):
        file.write_text(file.read_text().replace("spotfuse.kernels", "copied.kernels"))

    def compiled():
        return {file: file.stat().st_mtime_ns for file in cache.rglob("*.nbc")}

    first, built = float(run(DRAW, tmp_path, cache)), compiled()
    assert float(run(DRAW, tmp_path, cache)) == first and compiled() == built and len(built) == 1
    formulas = copy / "gamma" / "maths.py"
    formulas.write_text(formulas.read_text().replace("value = 3.0 *", "value = 1.0 + 3.0 *"))
    assert float(run(DRAW, tmp_path, cache)) == pytest.approx(first + 1, abs=1e-6)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 CPU")
def test_a_processor_without_avx_512(tmp_path):
    script = """
from scenes import assert_results_match, make_guided_scene, real_offset, tapqir_case
scene, expected = tapqir_case("p9_k1")
assert_results_match(scene.score(), expected)
scene = make_guided_scene(side=5, spots=1, offset=real_offset().with_nodes(3), background=60.0)
assert_results_match(scene.score(), scene.reference())
"""
    run(script, TESTS, tmp_path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="")
