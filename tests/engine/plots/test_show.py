import sys

import pytest
from fitted import tapqir_posterior
from PIL import Image

from harness.tapqir_fit import tapqir_data
from spotfuse import Fit, save
from spotfuse.cli import main


@pytest.fixture
def show(tmp_path, monkeypatch):
    """Runs the command on a fit that excluded an AOI, and returns its exit status or message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("spotfuse.plots.viewer.server.Viewer.wait", lambda self, _: self.close())
    save(tapqir_data(), "data.nc")
    path = tmp_path / "data.nc"
    Fit(tapqir_posterior(tapqir_data().excluding([5]), data_path=path)).save("fit")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["spotfuse", "show", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return run


def test_saves_a_picture_and_replaces_none_unasked(show, tmp_path):
    assert show("fit", "--aoi", "2", "--level", "0.68", "--out", "a.png") == 0
    assert Image.open("a.png").size == (1320, 1100)
    before = (tmp_path / "a.png").read_bytes()
    assert "already exists" in show("fit", "--aoi", "3", "--out", "a.png")
    assert (tmp_path / "a.png").read_bytes() == before


def test_it_follows_data_that_moved_with_the_fit(show, tmp_path):
    (tmp_path / "data.nc").rename(tmp_path / "fit" / "data.nc")
    assert show("fit/fit.nc", "--aoi", "4", "--level", "0.68") == 0


def test_refusals_name_their_cause(show, tmp_path):
    assert "no AOI 9" in show("fit", "--aoi", "9", "--out", "a.png")
    assert "no frame 0" in show("fit", "--frame", "0", "--out", "a.png")
    assert "must end in .png" in show("fit", "--out", "data.nc", "--overwrite")
    assert "no such file" in show("elsewhere", "--out", "a.png")
    save(tapqir_data(offset=80), "other.nc")
    assert "not the data that were fitted" in show("fit", "--data", "other.nc", "--out", "a.png")
    assert "not the data that were fitted" in show("fit", "--data", "other.nc")
    assert "cannot listen on port" in show("fit", "--port", "70000")
    (tmp_path / "data.nc").unlink()
    assert "give --data" in show("fit", "--out", "a.png")
    assert not (tmp_path / "a.png").exists()
