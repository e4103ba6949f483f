import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from movie_files import aoiinfo, noise_movie, write_mat

import spotfuse
from harness.glimpse import TIME1, write_glimpse
from spotfuse import InputError, extract
from spotfuse.extraction import ExtractionWarning

pytestmark = pytest.mark.filterwarnings("error::spotfuse.extraction.ExtractionWarning")

SHARED = Path(__file__).parents[4] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real data is not here")
MOVIE = noise_movie()
XY = np.array([[20.3, 12.6], [41.8, 25.1], [30.4, 20.7]])
STEPS = np.array([[0, 0], [0.7, -0.2], [0.6, 0.9], [-0.1, 1.1], [1.2, 0.3], [0.4, -0.6]])
SHIFTS = STEPS.cumsum(0)
FRAMES = np.arange(1, 7)


def assert_follows(data, movie, targets, channel=0):
    """Against a plain loop. `targets` is (aoi, frame, 2), or broadcasts to it."""
    side = data.side
    targets = np.broadcast_to(targets, (*data.shape[:2], 2))
    for aoi, frame in np.ndindex(data.shape[:2]):
        left, top = (round(value - (side - 1) / 2) for value in targets[aoi, frame].tolist())
        crop = movie[frame][top : top + side, left : left + side]
        np.testing.assert_array_equal(data.images[aoi, frame, channel], crop)
        np.testing.assert_allclose(data.xy[aoi, frame, channel], targets[aoi, frame] - [left, top])


def drift_table(frames=FRAMES, shifts=SHIFTS):
    return {"frame": frames, "dx": shifts[: len(frames), 0], "dy": shifts[: len(frames), 1]}


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    x=st.integers(16 * 4, 47 * 4),
    y=st.integers(8 * 4, 31 * 4),
    side=st.integers(5, 15),
    dtype=st.sampled_from(["u2", ">u2", "i4", "f4", "f8"]),
)
def test_crops_match_a_plain_loop(x, y, side, dtype):
    xy = np.array([[x, y]]) / 4
    assert_follows(extract(MOVIE.astype(dtype), xy, offset=90, side=side), MOVIE, xy[:, None])


def test_whole_number_coordinates_round_to_even():
    data = extract(MOVIE, [(20, 21)], offset=90)
    assert data.xy[0, 0, 0].tolist() == [6, 7]
    np.testing.assert_array_equal(data.images[0, :, 0], MOVIE[:, 14:28, 14:28])


def test_csv_tables_with_a_frame_range(tmp_path):
    table = {"AOI": [7, 3, 12], "Y (px)": XY[:, 1], "X (px)": XY[:, 0], "On target": [0, 1, 1]}
    pandas.DataFrame(table).to_csv(tmp_path / "aois.csv", index=False)
    pandas.DataFrame(drift_table())[::-1].to_csv(tmp_path / "drift.csv", index=False)
    options = {"frame_start": 3, "frame_end": 5, "frame_interval": 0.5, "exclude": [12]}
    data = extract(MOVIE, tmp_path / "aois.csv", drift=tmp_path / "drift.csv", offset=90, **options)
    assert_follows(data, MOVIE[2:5], XY[:, None] + SHIFTS[2:5])
    assert data.aoi_numbers.tolist() == [7, 3, 12]
    assert data.on_target.tolist() == [False, True, True]
    assert data.mask.tolist() == [True, True, False]
    assert data.frame_numbers.tolist() == [3, 4, 5]
    assert data.times[:, 0].tolist() == [1, 1.5, 2]
    np.testing.assert_allclose(data.positions[:, 0], XY)


@pytest.mark.parametrize("form", ["mat", "aoifits", "text"])
@pytest.mark.parametrize("kind", ["glimpse", "tiff"])
def test_imscroll_axes_and_reference_frames_without_aoi_1(tmp_path, kind, form):
    if kind == "glimpse":
        movie = write_glimpse(tmp_path / "movie", MOVIE)
    else:
        tifffile.imwrite(movie := tmp_path / "movie.tif", MOVIE)
    picked = np.array([1, 4, 6])
    table = aoiinfo(XY, kind, picked, numbers=[5, 9, 2])
    driftlist = np.column_stack([FRAMES, STEPS[:, :: -1 if kind == "glimpse" else 1], FRAMES])
    aois, drift = tmp_path / "aois.dat", tmp_path / "drift.dat"
    if form == "text":
        np.savetxt(aois, table)
        np.savetxt(drift, driftlist[:, :3], delimiter="\t")
    else:
        write_mat(
            aois, **{"aoifits": {"aoiinfo2": table}} if form != "mat" else {"aoiinfo2": table}
        )
        write_mat(drift, driftlist=driftlist)
    targets = XY[:, None] + SHIFTS - SHIFTS[picked - 1, None]
    data = extract(movie, aois, drift=drift, offset=90, frame_start=2)
    assert_follows(data, MOVIE[1:], targets[:, 1:])
    assert data.aoi_numbers.tolist() == [5, 9, 2]
    with pytest.raises(InputError, match="imscroll_axes"):
        extract(MOVIE, aois, offset=90)
    assert_follows(extract(MOVIE, aois, drift=drift, offset=90, imscroll_axes=kind), MOVIE, targets)


def test_glimpse_times_keep_their_precision_through_a_file(tmp_path):
    data = extract(write_glimpse(tmp_path / "g", MOVIE), XY, offset=90, frame_start=5)
    spotfuse.save(data, tmp_path / "data.nc")
    data = spotfuse.load(tmp_path / "data.nc")
    assert data.start_time.tolist() == [TIME1]
    np.testing.assert_allclose(data.times[:, 0], [1, 1.25])


def test_aois_that_leave_the_field_are_dropped_by_name():
    table = {
        "aoi": [11, 12, 13, 14, 15, 16],
        "x": [20.3, -20, 47.2, 30, 30, 1e300],
        "y": [12.6, 20, 20, 6.1, 39, 20],
    }
    with pytest.warns(ExtractionWarning) as caught:
        data = extract(MOVIE, table, drift=drift_table(), offset=90, exclude=[12])
    assert data.aoi_numbers.tolist() == [11]
    assert_follows(data, MOVIE, XY[0] + SHIFTS)
    edges = [(12, "left", 1), (13, "right", 5), (14, "top", 2), (15, "bottom", 1), (16, "right", 1)]
    for warning, (number, edge, frame) in zip(caught, edges, strict=True):
        assert str(warning.message).startswith(f"dropped AOI {number} ")
        assert str(warning.message).endswith(f"{edge} edge in frame {frame}")


def test_crops_may_touch_the_edges():
    corners = np.array([[6.5, 6.5], [48.5, 32.5]])
    assert_follows(extract(MOVIE, corners, offset=1), MOVIE, corners[:, None])


def test_channels_are_matched_by_aoi_number():
    other = noise_movie(seed=1)
    mapped = {"aoi": [3, 1, 2], "x": XY[[2, 0, 1], 0] + 2, "y": XY[[2, 0, 1], 1]}
    options = {"drift": [None, drift_table()], "offset": 90, "channels": ["green", "red"]}
    data = extract([MOVIE, other], [XY, mapped], **options)
    assert data.channels == ("green", "red")
    assert_follows(data, MOVIE, XY[:, None], 0)
    assert_follows(data, other, XY[:, None] + [2, 0] + SHIFTS, 1)
    assert_follows(extract(MOVIE, [XY, mapped], offset=90), MOVIE, XY[:, None] + [2, 0], 1)
    assert_follows(extract([MOVIE, other], XY, offset=90), other, XY[:, None], 1)


def test_controls_that_reuse_numbers_get_their_own_and_keep_their_labels(tmp_path):
    def intervals(name, rows):
        table = [[code, first, last, 0, 0, 0, aoi] for code, first, last, aoi in rows]
        return write_mat(tmp_path / name, Intervals={"CumulativeIntervalArray": table})

    on = intervals(
        "on.dat", [(-3, 1, 1, 2), (0, 2, 3, 2), (1, 4, 4, 2), (2, 5, 9, 2), (3, 1, 6, 8)]
    )
    off = intervals("off.dat", [(-2, 1, 4, 1)])
    with pytest.warns(ExtractionWarning, match="1000 was added"):
        data = extract(
            MOVIE, XY[:2], controls=XY[2:], offset=90, labels=on, control_labels=off, frame_start=3
        )
    assert data.aoi_numbers.tolist() == [1, 2, 1001]
    assert data.on_target.tolist() == [True, True, False]
    assert data.labels[..., 0].tolist() == [[-1] * 4, [0, 1, 0, 0], [0, 0, -1, -1]]


def test_drift_that_counts_from_zero():
    with pytest.warns(ExtractionWarning, match="counts from 0"):
        data = extract(MOVIE, XY, drift=drift_table(FRAMES - 1), offset=90)
    assert_follows(data, MOVIE, XY[:, None] + SHIFTS)


def test_a_short_driftlist_names_the_range_that_works(tmp_path):
    drift = write_mat(tmp_path / "drift.dat", driftlist=np.column_stack([FRAMES, STEPS])[:4])
    options = {"drift": drift, "offset": 90, "imscroll_axes": "tiff"}
    with pytest.raises(InputError, match=r"no row for frame 5.*--frame-end 4"):
        extract(MOVIE, XY, **options)
    assert_follows(extract(MOVIE, XY, frame_end=4, **options), MOVIE, XY[:, None] + SHIFTS[:4])
    aois = write_mat(tmp_path / "aois.dat", aoiinfo2=aoiinfo(XY, "tiff", picked_at=6))
    with pytest.raises(InputError, match="picked at frame 6"):
        extract(MOVIE, aois, frame_end=4, **options)


def test_memory_follows_the_aois_and_not_the_movie():
    class Camera:
        def __len__(self):
            return 400

        def __getitem__(self, index):
            return np.full((512, 512), 200 + index, np.uint16)

    tracemalloc.start()
    try:
        data = extract(Camera(), XY, offset=90)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.images[1, :, 0, 3, 3].tolist() == list(range(200, 600))
    assert peak < 400 * 512 * 512 * 2 / 20


def with_nan():
    movie = MOVIE.astype(np.float32)
    movie[3, 25, 42] = np.nan
    return movie


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"movie": with_nan()}, "AOI 2 has NaN or infinite pixels in frame 4"),
        ({"movie": np.broadcast_to(MOVIE[0], (10**9, 40, 56)), "side": 5}, "limit"),
        ({"aois": None}, "--aois"),
        ({"aois": XY * 100}, "every AOI leaves the field"),
        ({"aois": XY.T}, "rows of numbers for x, y"),
        ({"aois": {"x": [20]}}, "rows of numbers for x, y"),
        ({"aois": XY * np.nan}, "NaN"),
        ({"aois": {"x": [20, 30], "y": [20, 20], "aoi": [4, 4]}}, "AOI 4 more than once"),
        ({"aois": {"x": [20], "y": [20], "aoi": [1.5]}}, "AOI number 1.5"),
        ({"aois": {"x": [20], "y": [20], "on_target": [2]}}, "1 or 0"),
        ({"controls": {"x": [20], "y": [20], "on_target": [1]}}, "given as controls"),
        ({"aois": [XY, XY[:2]]}, "differ at AOI 3"),
        ({"movie": [MOVIE] * 3, "aois": [XY, XY]}, "2 AOI lists for 3 channels"),
        ({"channels": ["a", "b"]}, "distinct names"),
        ({"drift": drift_table([1, 2, 2, 3, 4, 5])}, "frame 2 more than once"),
        ({"drift": drift_table([1, 2, 4, 5, 6])}, "no row for frame 3"),
        ({"drift": drift_table([0, 1, 2, 3, 4, 6])}, "unclear"),
        ({"frame_start": 0}, "from 1 up"),
        ({"frame_end": 7}, "frames 1 to 6"),
        ({"frame_start": 4, "frame_end": 3}, "not a range"),
        ({"frame_interval": 0}, "positive"),
        ({"side": 4}, "5 to 50"),
        ({"exclude": [4]}, "cannot exclude AOI 4"),
        ({"exclude": [1, 2, 3]}, "every AOI is excluded"),
        ({"offset_box": (0, 0, 8)}, "give only one of"),
        ({"offset": np.nan}, "NaN"),
        ({"offset": 65000}, "offset is above the pixels"),
        ({"offset": [90, 90, 90]}, "3 offsets for 1 channels"),
        ({"picture": "check.doc"}, "must end in"),
    ],
)
def test_bad_requests(changes, cause):
    with pytest.raises(InputError, match=cause):
        extract(**{"movie": MOVIE, "aois": XY, "offset": 90} | changes)


@pytest.mark.parametrize("separator", ["   ", "\t", ",", ", ", ";", '"\t"'])
def test_imscroll_text_as_people_save_it(tmp_path, separator):
    lines = [separator.join(map(str, row)) for row in aoiinfo(XY, "tiff")]
    path = tmp_path / "aois.txt"
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    data = extract(MOVIE, path, offset=90, imscroll_axes="tiff")
    np.testing.assert_allclose(data.positions[:, 0], XY)
    for text, cause in [
        ("\n".join(lines).replace("42.8", "n/a"), "line 2 holds 'n/a'"),
        ("\n".join(["Field 3", *lines]), "with no title"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            extract(MOVIE, path, offset=90, imscroll_axes="tiff")


def test_wrong_kinds_of_table(tmp_path):
    drift = write_mat(tmp_path / "drift.dat", driftlist=np.column_stack([FRAMES, STEPS]))
    (tmp_path / "cut.dat").write_bytes(drift.read_bytes()[:-20])
    np.savetxt(tmp_path / "xy.txt", XY)
    np.savetxt(tmp_path / "gap.txt", np.column_stack([FRAMES, STEPS])[[0, 1, 3]])
    np.savetxt(tmp_path / "bare.csv", np.column_stack([FRAMES, SHIFTS]), delimiter=",")
    (tmp_path / "empty.dat").touch()
    for role, name, cause in [
        ("aois", "drift.dat", "no variable aoiinfo2"),
        ("aois", "xy.txt", "2 unnamed columns"),
        ("aois", "empty.dat", "empty"),
        ("aois", "none.dat", "no such file"),
        ("drift", "cut.dat", "truncated"),
        ("drift", "gap.txt", "no step for frame 3"),
        ("drift", "bare.csv", "no header row"),
        ("labels", "drift.dat", "no variable Intervals"),
    ]:
        with pytest.raises(InputError, match=cause):
            extract(MOVIE, **{"aois": XY, role: tmp_path / name}, offset=90, imscroll_axes="tiff")


@needs_shared
def test_the_real_movie_gives_tapqirs_data():
    real = SHARED / "real"
    data = extract(real / "movie.tif", real / "aois.csv", offset_box=(161, 10, 30))
    expected = spotfuse.load(real / "data.tpqr")
    np.testing.assert_array_equal(data.images, expected.images)
    np.testing.assert_allclose(data.xy, expected.xy, atol=1e-12)
    np.testing.assert_array_equal(data.on_target, expected.on_target)
    np.testing.assert_array_equal(data.offset.values, expected.offset.values)
    np.testing.assert_allclose(data.offset.weights, expected.offset.weights, rtol=1e-6)


@needs_shared
@pytest.mark.filterwarnings("ignore::spotfuse.extraction.ExtractionWarning")
def test_real_imscroll_files(tmp_path):
    files = SHARED / "imscroll"
    (tmp_path / "header.mat").write_bytes((files / "header.mat").read_bytes())
    with open(tmp_path / "0.glimpse", "wb") as file:
        file.truncate(3 * 512 * 275 * 2)
    options = {"drift": files / "L2_driftlist.dat", "offset": 90, "frame_end": 3}
    data = extract(tmp_path, files / "L2_aoi.dat", **options)
    assert data.shape == (174, 3, 1)
    np.testing.assert_allclose(data.positions[0, 0], [410.79985161, 28.05549265])
    step = data.xy[0, 1, 0] - data.xy[0, 0, 0]
    np.testing.assert_allclose(step, [-2.73849439e-2, -1.51649362e-3])
    np.testing.assert_allclose(data.times[:, 0], [0, 1.247, 3.106])
    field = np.full((1, 1024, 1024), 200, np.uint16)
    options = {"offset": 90, "imscroll_axes": "glimpse"}
    assert extract(field, files / "field1.dat", **options).shape[0] == 409
    with pytest.warns(ExtractionWarning, match=r"73 \(on 70\)"):  # 0.04 pixels apart
        data = extract(field, files / "premapAOIs.dat", **options)
    assert (data.shape[0], int(data.mask.sum())) == (287, 286)
