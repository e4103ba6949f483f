"""The client's handling of workers that die or hang, with a script in the worker's place."""

import sys

import pytest

from bench.peer.environment import prepare
from bench.peer.tapqir import Setting, best, measure

# A setting's `aois` picks its fate.
WORKER = """
import json, os, sys, time
request, results = json.load(open(sys.argv[-2])), open(sys.argv[-1], "a", buffering=1)
if request["spots"] == 0:
    sys.exit("no such model")
print(json.dumps({"tapqir": "1.1.19"}), file=results)
for task in request["tasks"]:
    aois = task["setting"]["aois"]
    if aois == 9:
        os.kill(os.getpid(), 9)
    if aois == 60:
        time.sleep(60)
    seconds = {"step": 2.0, "likelihood": 0.5}[task["kind"]]
    print(json.dumps({"seconds": seconds, "images": aois}), file=results)
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Tapqir's side needs POSIX")


@pytest.fixture
def python(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{tmp_path}/worker.py" "$@"\n')
    launcher.chmod(0o755)
    return launcher


def test_a_killed_worker_costs_only_its_setting(python):
    steps = [Setting(aois=aois) for aois in (2, 9, 8, 4)]
    report = measure(python, "data.tpqr", steps=steps, likelihoods=steps[:1])
    assert [timing.images_per_second for timing in report.steps] == [1, None, 4, 2]
    assert "out of memory" in report.steps[1].error
    assert report.likelihoods[0].images_per_second == 4
    assert best(report.steps).setting == steps[2]


def test_a_timeout_keeps_what_was_finished(python):
    steps = [Setting(aois=aois) for aois in (2, 60, 4)]
    report = measure(python, "data.tpqr", steps=steps, timeout=3)
    assert [timing.error for timing in report.steps] == [None, *["not finished within 3 s"] * 2]


def test_a_worker_that_cannot_start_says_why(python):
    with pytest.raises(OSError, match="no such model"):
        measure(python, "data.tpqr", spots=0)


def test_the_install_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        prepare(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
