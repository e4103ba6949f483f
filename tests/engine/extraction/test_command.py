import sys

import numpy as np
import pytest
import tifffile
import yaml
from matplotlib.image import imread
from matplotlib.text import Text
from movie_files import aoiinfo, noise_movie, write_mat

import spotfuse
from harness.glimpse import write_glimpse
from spotfuse.cli import main
from spotfuse.extraction.picture import draw
from spotfuse.extraction.pipeline import run
from spotfuse.extraction.request import Request

MOVIE = noise_movie()
BASIC = "movie.tif --aois aois.csv --offset-box 0 3 8"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs in a folder with a movie and its AOIs. Returns the exit status or message."""
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("movie.tif", MOVIE)
    (tmp_path / "aois.csv").write_text("aoi,x,y\n4,20.5,12.5\n5,40.5,25.5\n6,55,20\n7,30,20\n")

    def invoke(line):
        monkeypatch.setattr(sys, "argv", ["spotfuse", "extract", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return invoke


@pytest.fixture
def tapqir(tmp_path):
    """A Tapqir folder that has been copied from another computer."""
    folder = tmp_path / "project"
    (folder / ".tapqir").mkdir(parents=True)
    write_glimpse(folder / "garry01", MOVIE)
    write_mat(folder / "on.dat", aoiinfo2=aoiinfo([(20.5, 12.5), (40.5, 25.5)], "glimpse"))
    write_mat(folder / "off.dat", aoiinfo2=aoiinfo([(30.5, 20.5)], "glimpse", numbers=[3]))
    write_mat(folder / "drift.dat", driftlist=[[f, 0, f > 1] for f in range(1, 7)])
    write_mat(folder / "labels.dat", Intervals={"CumulativeIntervalArray": [[3, 3, 6, 4, 0, 0, 2]]})
    channel = {
        "name": "Rpb1",
        "glimpse-folder": "D:\\data\\garry01",
        "driftlist": "drift.dat",
        "ontarget-aoiinfo": folder / "on.dat",  # dumped with a Python tag, as Tapqir does
        "offtarget-aoiinfo": "/gone/off.dat",
        "ontarget-labels": "labels.dat",
        "offtarget-labels": None,
    }
    config = {
        **{"P": 10, "offset-x": 0, "offset-y": 3, "offset-P": 8, "bin-size": 3, "dataset": "run"},
        **{"frame-range": True, "frame-start": 2, "frame-end": 5, "use-offtarget": True},
        **{"labels": True, "num-channels": 1, "channels": [channel, {"name": "unused"}]},
        "priors": {"height_std": 5000},
    }
    (folder / ".tapqir" / "config.yaml").write_text(yaml.dump(config))
    return folder


def test_writes_the_data_and_a_picture_and_overwrites_only_on_request(command, tmp_path, capsys):
    assert command(f"{BASIC} --exclude 5-6 --out out/a.nc") == 0
    assert "dropped AOI 6 at x 55.0, y 20.0: its crop crosses the right" in capsys.readouterr().err
    data = spotfuse.load("out/a.nc")
    np.testing.assert_array_equal(data.images[0, :, 0], MOVIE[:, 6:20, 14:28])
    assert (data.aoi_numbers.tolist(), data.mask.tolist()) == ([4, 5, 7], [True, False, True])
    assert imread("out/a.png").shape[1] == 1320
    assert "a.nc already exists" in command(f"{BASIC} --out out/a.nc")
    assert "a.png already exists" in command(f"{BASIC} --out b.nc --picture out/a.png")
    assert not (tmp_path / "b.nc").exists()
    assert command(f"{BASIC} --out out/a.nc --overwrite --no-picture") == 0
    assert spotfuse.load("out/a.nc").mask.all()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name a movie"),
        ("none.tif --aois aois.csv --offset 90", "does not exist"),
        ("aois.csv --aois aois.csv --offset 90", "cannot be read as a TIFF"),
        ("movie.tif --aois movie.tif --offset 90", "movie.tif: not a text table"),
        ("movie.tif --aois aois.csv --offset 90 --offset-box 0 0 8", "only one of"),
        ("movie.tif --aois aois.csv --offset 70000", "above the pixels"),
        (f"{BASIC} --drift aois.csv", "frame, dx, dy"),
        (f"{BASIC} --offset-x 1", "not both"),
        (f"{BASIC} --exclude 5-4", "not an AOI number"),
        (f"{BASIC} -C 2", "2 channels"),
        (f"{BASIC} --out movie.tif", "must end in .nc"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(command, tmp_path, line, cause):
    (tmp_path / "data.nc").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    message = command(f"{line} --overwrite")
    assert message.startswith("error: ") and cause in message and "\n" not in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_tapqir_folder_supplies_everything(command, tapqir):
    assert command("project --no-picture") == 0
    for data in (spotfuse.load(tapqir / "data.nc"), spotfuse.extract(tapqir)):
        assert (data.name, data.channels, data.priors) == ("run", ("Rpb1",), {"height_std": 5000})
        assert data.frame_numbers.tolist() == [2, 3, 4, 5]
        assert data.on_target.tolist() == [True, True, False]
        np.testing.assert_array_equal(data.images[0, 1, 0], MOVIE[2, 8:18, 18:28])
        assert data.labels[..., 0].tolist() == [[-1] * 4, [-1, 1, 1, 1], [-1] * 4]


def test_options_override_the_config(command, tapqir, monkeypatch):
    monkeypatch.chdir(tapqir)
    assert command("-P 6 --no-frame-range --no-use-offtarget --offset 80 --no-picture") == 0
    data = spotfuse.load("data.nc")
    assert (data.images.shape, data.offset.mean) == ((2, 6, 1, 6, 6), 80)


def test_tapqirs_spellings(command, tapqir):
    line = (
        "--dataset run -P 10 --offset-x 0 --offset-y 3 --offset-P 8 --bin-size 3 --frame-range "
        "--frame-start 2 --frame-end 5 --use-offtarget -C 1 --name Rpb1 --no-input --no-picture "
        "--glimpse-folder project/garry01 --driftlist project/drift.dat "
        "--ontarget-aoiinfo project/on.dat --offtarget-aoiinfo project/off.dat"
    )
    assert command(line) == 0
    assert spotfuse.load("data.nc").fingerprint() == spotfuse.extract(tapqir).fingerprint()


def test_the_picture_outlines_each_aoi_and_keeps_names_as_text():
    table = {"x": [20, 40, 55], "y": [12, 25, 20], "on_target": [1, 0, 1]}
    drift = {"frame": range(1, 7), "dx": [1] * 6, "dy": [0] * 6}
    names = ["$\\bad{$", "_red"]
    figure = draw(run(Request([MOVIE] * 2, table, None, drift, (0, 3, 8), channels=names)))
    figure.canvas.draw()
    outlines = [each.get_paths()[0].get_extents().bounds for each in figure.axes[0].collections]
    assert outlines == [(14, 5, 14, 14), (34, 18, 14, 14), (49, 13, 14, 14), (-0.5, 2.5, 8, 8)]
    texts = {text.get_text() for text in figure.findobj(Text)}
    assert {"on target (1)", "control (1)", "dropped (1)", "dark box", *names} <= texts


def test_options_for_stacks_and_lists(command):
    tifffile.imwrite("deep.tif", np.stack([MOVIE // 2, MOVIE], 1), photometric="minisblack")
    layout = "--axes TZYX --z-slice 2 --position 1 --stride 3 --phase 3 --phase 1"
    units = "--aoi-unit um --pixel-size 1 --aoi-origin 1"
    assert command(f"deep.tif --aois aois.csv --offset 90 --no-picture {layout} {units}") == 0
    expected = MOVIE[np.array([[2, 0], [5, 3]]), 5:19, 13:27]
    np.testing.assert_array_equal(spotfuse.load("data.nc").images[0], expected)


def test_windows_does_not_expand_a_quoted_pattern(monkeypatch):
    options = {}
    monkeypatch.setattr("typer.Typer.__call__", lambda _, **given: options.update(given))
    main()
    assert options["windows_expand_args"] is False
