"""Lists of places from other programs. Each lists PLACES."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from movie_files import noise_movie
from pytest import approx
from roifile import ROI_TYPE, ImagejRoi, roiwrite

from spotfuse import InputError, extract

pytestmark = pytest.mark.filterwarnings("ignore::spotfuse.extraction.ExtractionWarning")
SAMPLES = Path(__file__).parents[4] / "shared" / "data" / "formats"
MOVIE = noise_movie()
PLACES = np.array([(20, 12), (40, 25), (30, 20)])
TRACKMATE = "LABEL,TRACK_ID,POSITION_X,POSITION_Y,FRAME\n" + "Label,Track ID,X,Y,Frame\n" * 2


@pytest.fixture
def listed(tmp_path):
    """Extracts from a movie with pixels of `microns`, and a table with this text."""

    def run(text, microns=None, encoding="utf-8", **options):
        scale = (
            {"resolution": (1 / microns,) * 2, "metadata": {"unit": "micron"}} if microns else {}
        )
        tifffile.imwrite(tmp_path / "a.tif", MOVIE, imagej=True, **scale)
        (tmp_path / "a.txt").write_text(text, encoding)
        return extract(tmp_path / "a.tif", tmp_path / "a.txt", offset=90, **options)

    return run


def table(header, row, places=PLACES):
    return header + "".join("\n" + row.format(x=x, y=y, n=n) for n, (x, y) in enumerate(places, 1))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("text", "microns", "options"),
    [
        (table(TRACKMATE + ",,(pixel),(pixel),", "ID{n},{n},{x},{y},0"), 0.2, {}),
        (table(TRACKMATE + ",,(µm),(µm),", "ID{n},,{x},{y},0", PLACES / 5), 0.2, {}),
        (table("ID,POSITION_X,POSITION_Y", "{n},{x},{y}", PLACES / 5), 0.2, {}),
        (
            table('"id","x [nm]","y [nm]"', "{n},{x},{y}", PLACES * 160 + 80),
            1,
            {"pixel_size": 0.16},
        ),
        (table("x [px],y [px],sigma [px]", "{x},{y},1", PLACES + 0.5), 0.2, {}),
        (table(" \tArea\tX\tY", "{n}\t0.36\t{x}\t{y}", PLACES / 5 + 0.1), 0.2, {}),
        (table("Area,Mean,XM,YM", "9,800,{x},{y}", PLACES + 0.5), None, {}),
        (table(" ,X,Y", "{n},{x},{y}"), 0.2, {}),  # Find Maxima
        (table(",X,Y", "{n},{x},{y}", PLACES + 0.001), 0.2, {}),  # pandas
        (table("x (µm);y (µm)", "{x};{y}", PLACES / 4), 0.25, {}),
        (table("x_um,y_um,x_px,y_px", "1,1,{x},{y}"), None, {}),
        (table("x,y\num,um", "{x},{y}", PLACES / 4), 0.25, {}),
        (table("x,y", "{x},{y}", (PLACES + 1) / 4), 0.25, {"aoi_unit": "um", "aoi_origin": 1}),
        (table(" ,Label,X,Y", "{n},,{x},{y}") + "\n4,Mean,30,19\n5,Max,40,25", None, {}),
        (table("aoi,x,y", "#{n},{x},{y}"), None, {}),
    ],
)
def test_units_and_origins(listed, text, microns, options, encoding):
    data = listed(text, microns, encoding, **options)
    assert data.positions[:, 0] == approx(PLACES, abs=0.002)


@pytest.mark.parametrize(
    ("text", "microns", "cause"),
    [
        (table("x [nm],y [nm]", "{x},{y}"), None, "--pixel-size"),
        (table(TRACKMATE + ",,(micron),(micron),", "a,{n},{x},{y},0"), None, "--pixel-size"),
        (table(" ,Area,X,Y", "{n},0.36,{x},{y}"), None, "--pixel-size"),
        (table(" ,Area,X,Y", "{n},9,{x},{y}"), 0.7, "--aoi-unit"),
        (table(" ,X,Y", "{n},{x},{y}", PLACES / 2 + 0.25), None, "corner.*--aoi-unit"),
        (table("x,y", "{x},{y}", PLACES / 2), 0.5, "corner.*--aoi-unit"),
        (table("x [um],y [px]", "{x},{y}"), 0.2, "different units"),
        (table("", "{n} 1 {x} {y} 1.3 900"), None, "not imscroll's"),
        (table("", "{x} {y} 14 14 {x} {n}"), None, "not imscroll's"),
        (table("x,y,control,on_target", "{x},{y},1,1"), None, "contradict"),
        ("x,y,control\n20,12,0\n20.1,12,1", None, "AOIs 1 and 2.*same place.*--exclude"),
        (table("track,frame,x,y", "1,{n},{x},{y}"), None, "move.*--drift"),
    ],
)
def test_unclear_lists_are_refused(listed, text, microns, cause):
    with pytest.raises(InputError, match=cause):
        listed(text, microns)


def test_drift_must_be_in_pixels():
    drift = {"frame": range(1, 7), "dx (nm)": [1] * 6, "dy (nm)": [1] * 6}
    with pytest.raises(InputError, match="is in nm"):
        extract(MOVIE, PLACES, drift=drift, offset=90)


@pytest.mark.parametrize(
    ("heading", "no", "yes"),
    [
        ("Control", 0, 1),
        ("Is control?", False, True),
        ("off-target", 0, 1),
        ("Type", "DNA", "Control"),
    ],
)
def test_controls_are_marked_in_several_ways(listed, heading, no, yes):
    text = f"x,y,{heading}\n20,12,{no}\n40,25,{yes}"
    columns = {"x": [20, 40], "y": [12, 25], heading: [no, yes]}
    for data in (listed(text), extract(MOVIE, columns, offset=90)):
        assert data.on_target.tolist() == [True, False]


def test_a_duplicate_counts_once():
    places = [*PLACES.tolist(), (40.2, 25.1), (31, 20)]
    assert extract(MOVIE, places, offset=90).mask.tolist() == [1, 1, 1, 0, 1]
    assert extract(MOVIE, places, offset=90, exclude=[2]).mask.tolist() == [1, 0, 1, 1, 1]


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(0, 1), st.sampled_from(["aoi", "particle", "ignored"]))
def test_a_row_for_each_frame_gives_each_molecules_mean(seed, first, label):
    rng = np.random.default_rng(seed)
    shifts = rng.normal(0, 0.7, (6, 2)).cumsum(0).clip(-4, 4)
    still = PLACES + rng.uniform(-0.3, 0.3, (6, 3, 2))
    x, y = (still + shifts[:, None]).reshape(-1, 2).T
    rows = {"frame": np.repeat(np.arange(6) + first, 3), "x": x, "y": y, label: [1, 2, 3] * 6}
    drift = {"frame": np.arange(1, 7), "dx": shifts[:, 0], "dy": shifts[:, 1]}
    assert extract(MOVIE, rows, drift=drift, offset=90).positions[:, 0] == approx(still.mean(0))


def test_picasso(tmp_path):
    rows = [(frame, x + (frame - 1) / 4, y) for frame in range(3) for x, y in PLACES]
    with h5py.File(tmp_path / "locs.hdf5", "w") as file:
        file["locs"] = np.array(rows, [("frame", "u4"), ("x", "f4"), ("y", "f4")])
    assert extract(MOVIE, tmp_path / "locs.hdf5", offset=90).positions[:, 0] == approx(PLACES)


def test_imagej_rois(tmp_path):
    point = ImagejRoi.frompoints([[30, 20]], name="c")
    point.roitype = ROI_TYPE.POINT
    rois = [
        ImagejRoi(roitype=kind, name=str(x), left=x - 3, right=x + 4, top=y - 2, bottom=y + 3)
        for kind, (x, y) in [(ROI_TYPE.RECT, (20, 12)), (ROI_TYPE.OVAL, (40, 25))]
    ]
    roiwrite(tmp_path / "RoiSet.zip", [*rois, point])
    assert extract(MOVIE, tmp_path / "RoiSet.zip", offset=90).positions[:, 0] == approx(PLACES)


@pytest.mark.skipif(not SAMPLES.exists(), reason="the real data is not here")
@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("RoiSet.zip", 3, (170, 166)),
        ("trackmate_tracks.csv", 20, (488.70, 249.13)),
        ("thunderstorm.csv", 3, (4.93, 127.14)),
        ("testdata_locs.hdf5", 9, (5.51, 5.51)),
    ],
)
def test_real_lists(name, count, first):
    field = np.full((1, 512, 512), 200, np.uint16)
    data = extract(field, SAMPLES / name, offset=90, side=5, pixel_size=0.16)
    assert (data.shape[0], data.positions[0, 0]) == (count, approx(first, abs=0.01))
