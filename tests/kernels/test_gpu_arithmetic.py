import os
import subprocess
import sys
from pathlib import Path


def test_the_tolerances_hold_with_a_gpus_approximate_logs(tmp_path):
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here.parent), *sys.path])
    done = subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "-q", "-p", "gpu_arithmetic", "-m", "not gpu"),
            *(here / "test_log_prob.py", "-k", "dim_to_bright or no_pixel_above or float32s_range"),
        ],
        env=os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
