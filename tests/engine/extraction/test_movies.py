import numpy as np
import pytest
import tifffile
import torch
from movie_files import noise_movie, write_micro_manager

from harness.glimpse import TIME1, write_glimpse
from spotfuse import InputError
from spotfuse.extraction.frames import select_frames
from spotfuse.extraction.movies import open_movies

MOVIE = noise_movie()
TWO = np.stack([MOVIE, noise_movie(seed=1)], 1)  # (frame, channel, row, column)


def read(source, first=None, last=None):
    movies = open_movies(source)
    frames = select_frames(movies, first, last)
    return np.stack([[np.array(m.decode(f)) for f in m.read(frames)] for m in movies], 1)


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def test_glimpse_spans_files_and_keeps_its_clock(tmp_path):
    folder = write_glimpse(tmp_path / "g", MOVIE)
    for source in (folder, folder / "header.mat", str(folder / "0.glimpse")):
        np.testing.assert_array_equal(read(source)[:, 0], MOVIE)
    (movie,) = open_movies(folder)
    np.testing.assert_allclose(np.diff(movie.times), 0.25)
    assert movie.start_time == TIME1


def test_glimpse_with_old_names_a_spare_entry_and_a_wrapping_clock(tmp_path):
    clock = (2**31 - 500 + 250 * np.arange(6)).astype(np.int32)
    layout = {"filenumber": np.zeros(7), "offset": np.arange(7) * MOVIE[0].nbytes, "ttb": clock}
    folder = write_glimpse(
        tmp_path / "g", MOVIE, 6, width=None, height=None, wi=56, ht=40, **layout
    )
    np.testing.assert_array_equal(read(folder)[:, 0], MOVIE)
    np.testing.assert_allclose(np.diff(open_movies(folder)[0].times), 0.25)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nframes": 10**12}, "6 entries in filenumber"),
        ({"width": 60000, "height": 60000}, "closer than"),
        ({"width": -3}, "impossible value in width"),
        ({"offset": None}, "0 entries in offset"),
        ({"filenumber": [0, 0, 0, 0, 7, 7]}, "4 of the 6 frames.*7.glimpse is missing"),
    ],
)
def test_a_false_glimpse_header_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read(write_glimpse(tmp_path / "g", MOVIE, **changes))


def test_the_whole_frames_of_a_truncated_glimpse_movie_can_be_asked_for(tmp_path):
    folder = write_glimpse(tmp_path / "g", MOVIE)
    cut(folder / "1.glimpse", 0.9)
    with pytest.raises(InputError, match=r"1\.glimpse is truncated; --frame-end 5"):
        read(folder)
    np.testing.assert_array_equal(read(folder, 2, 5)[:, 0], MOVIE[1:5])
    cut(folder / "header.mat", 0.6)
    with pytest.raises(InputError, match="truncated or damaged MAT"):
        read(folder)


STYLES = {
    "shaped": {},
    "bare": {"metadata": None},
    "big-endian": {"byteorder": ">"},
    "bigtiff": {"bigtiff": True},
    "deflate": {"compression": "zlib", "predictor": True},
    "bare deflate": {"compression": "zlib", "metadata": None, "byteorder": ">"},
    "strips": {"rowsperstrip": 7},
    "tiles": {"tile": (16, 16)},
    "imagej": {"imagej": True},
    "imagej with one page": {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
    "ome": {"ome": True, "metadata": {"axes": "TYX"}},
}


@pytest.mark.parametrize("style", STYLES)
def test_tiff_styles_read_alike_and_are_refused_when_truncated(tmp_path, style, caplog):
    path = tmp_path / "movie.tif"
    tifffile.imwrite(path, MOVIE, **STYLES[style])
    np.testing.assert_array_equal(read(path)[:, 0], MOVIE)
    np.testing.assert_array_equal(read(path, 3, 5)[:, 0], MOVIE[2:5])
    for share in (0.8, 0.5, 0.1, 0.002, 0):
        cut(path, share)
        with pytest.raises(InputError, match=r"truncated|cannot be read"):
            read(path)
    assert not caplog.records


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4"])
def test_a_tiff_written_a_frame_at_a_time(tmp_path, dtype):
    for frame in MOVIE.astype(dtype):
        tifffile.imwrite(tmp_path / "movie.tif", frame, append=True)
    np.testing.assert_array_equal(read(tmp_path / "movie.tif")[:, 0], MOVIE.astype(dtype))


def test_a_truncated_stack_is_read_in_part_only_if_its_axes_are_certain(tmp_path):
    path = tmp_path / "movie.tif"
    for style in ({"imagej": True}, {"ome": True}, {}):
        tifffile.imwrite(path, TWO, metadata={"axes": "TCYX"}, **style)
        cut(path, 0.6)
        with pytest.raises(InputError, match="truncated"):
            read(path, 1, 1)


def test_ome_across_files(tmp_path):
    parts = "".join(
        f'<TiffData FirstT="{3 * n}" PlaneCount="3"><UUID FileName="{name}.ome.tif">'
        f"urn:uuid:{name}</UUID></TiffData>"
        for n, name in enumerate("ab")
    )
    for n, name in enumerate("ab"):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{name}"><Image><Pixels DimensionOrder="XYZCT" Type="uint16" '
            'SizeX="56" SizeY="40" SizeZ="1" SizeC="1" SizeT="6" TimeIncrement="2">'
            f"{parts}</Pixels></Image></OME>"
        )
        options = {"description": xml, "metadata": None, "photometric": "minisblack"}
        tifffile.imwrite(tmp_path / f"{name}.ome.tif", MOVIE[3 * n : 3 * n + 3], **options)
    np.testing.assert_array_equal(read(tmp_path / "b.ome.tif")[:, 0], MOVIE)
    assert open_movies(tmp_path / "a.ome.tif")[0].times.tolist() == [0, 2, 4, 6, 8, 10]
    (tmp_path / "b.ome.tif").unlink()
    with pytest.raises(InputError, match="3 of the 6 frames"):
        read(tmp_path / "a.ome.tif")
    np.testing.assert_array_equal(read(tmp_path / "a.ome.tif", 1, 3)[:, 0], MOVIE[:3])


def test_imagej_channels_and_interval(tmp_path):
    metadata = {"axes": "TCYX", "finterval": 250, "tunit": "ms"}
    tifffile.imwrite(tmp_path / "a.tif", TWO, imagej=True, metadata=metadata)
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), TWO)
    np.testing.assert_allclose(open_movies(tmp_path / "a.tif")[1].times, np.arange(6) / 4)


def test_ome_channels_names_and_time_stamps(tmp_path):
    stamps = np.arange(12.0) ** 2
    metadata = {
        "axes": "CTYX",
        "Channel": {"Name": ["Cy3", "Cy5"]},
        "Plane": {"DeltaT": stamps.tolist(), "DeltaTUnit": ["ms"] * 12},
    }
    tifffile.imwrite(tmp_path / "a.ome.tif", TWO.swapaxes(0, 1), metadata=metadata)
    np.testing.assert_array_equal(read(tmp_path / "a.ome.tif"), TWO)
    movies = open_movies(tmp_path / "a.ome.tif")
    assert [movie.channel for movie in movies] == ["Cy3", "Cy5"]
    np.testing.assert_allclose([movie.times for movie in movies], stamps.reshape(2, 6) / 1000)


def micro_manager_files(folder, position=0, positions=1):
    summary = {"Frames": 6, "Channels": 2, "Positions": positions, "ChNames": ["Cy3", "Cy5"]}
    return [
        write_micro_manager(
            folder / f"run_MMStack_Pos{position}{part}.ome.tif",
            {(c, 0, t, position): TWO[t, c] + position for t in frames for c in (0, 1)},
            **summary,
        )
        for part, frames in [("", (0, 1)), ("_1", (2, 3)), ("_2", (4, 5))]
    ]


def test_micro_manager_split_files(tmp_path):
    files = micro_manager_files(tmp_path)
    for source in (*files, tmp_path):
        np.testing.assert_array_equal(read(source), TWO)
    movie = open_movies(files[0])[1]
    assert movie.channel == "Cy5"
    np.testing.assert_allclose(movie.times, np.arange(6) / 10 + 0.007)
    files[2].unlink()
    with pytest.raises(InputError, match="4 of the 6 frames"):
        read(files[0])
    files[1].rename(files[2])
    with pytest.raises(InputError, match=r"Pos0_1\.ome\.tif, a part of the movie, is missing"):
        read(files[0])
    files[2].unlink()
    with pytest.raises(InputError, match="--frame-end 2"):
        read(files[0])


def test_micro_manager_positions_are_separate_movies(tmp_path):
    files = [micro_manager_files(tmp_path, position, 2)[0] for position in (0, 1)]
    np.testing.assert_array_equal(read(files[1]), TWO + 1)
    with pytest.raises(InputError):
        read(tmp_path)


def test_split_files_without_an_index_are_joined_by_name(tmp_path):
    tifffile.imwrite(tmp_path / "run_MMStack.ome.tif", MOVIE[:5], metadata={"axes": "TYX"})
    tifffile.imwrite(tmp_path / "run_MMStack_1.ome.tif", MOVIE[5:], metadata={"axes": "TYX"})
    np.testing.assert_array_equal(read(tmp_path / "run_MMStack.ome.tif")[:, 0], MOVIE)


def test_a_folder_of_single_frames(tmp_path):
    for index, frame in enumerate(MOVIE):
        tifffile.imwrite(tmp_path / f"cy5_{index + 7}.tif", frame)
    np.testing.assert_array_equal(read(tmp_path)[:, 0], MOVIE)
    tifffile.imwrite(tmp_path / "cy3_7.tif", MOVIE[0])
    with pytest.raises(InputError, match="more than a frame number"):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path / "cy5_*.tif")[:, 0], MOVIE)
    (tmp_path / "cy5_10.tif").unlink()
    with pytest.raises(InputError, match="gap after cy5_9"):
        read(tmp_path / "cy5_*.tif")


def test_stacks_are_joined_only_on_request(tmp_path):
    tifffile.imwrite(tmp_path / "part1.tif", MOVIE[:5])
    tifffile.imwrite(tmp_path / "part2.tif", MOVIE[5:])
    with pytest.raises(InputError, match="may be separate movies"):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path / "part*.tif")[:, 0], MOVIE)


def test_tiffs_that_are_not_movies(tmp_path):
    tifffile.imwrite(tmp_path / "rgb.tif", np.zeros((5, 20, 20, 3), np.uint8))
    tifffile.imwrite(tmp_path / "depth.tif", TWO, imagej=True, metadata={"axes": "TZYX"})
    (tmp_path / "text.tif").write_text("x,y\n1,2\n" * 9)
    causes = {"rgb": "colour", "depth": "TZYX", "text": "cannot be read", "no": "does not exist"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read(tmp_path / f"{name}.tif")


def test_array_likes():
    for source in (
        MOVIE,
        list(MOVIE),
        MOVIE.tolist(),
        torch.from_numpy(MOVIE),
        MOVIE.astype(">u2"),
    ):
        np.testing.assert_array_equal(read(source)[:, 0], MOVIE)
    for source in (TWO, [TWO[:, 0], TWO[:, 1]]):
        np.testing.assert_array_equal(read(source), TWO)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (MOVIE[0], "shape"),
        ([], "no frames"),
        (iter(MOVIE), "a path or an array"),
        (MOVIE > 0, "not camera counts"),
        ([MOVIE[0], MOVIE[1, 1:]], "frame 2"),
        ([MOVIE[0], MOVIE[1] + 0.5], "frame 2"),
        ([MOVIE, MOVIE[:4]], "differ in length"),
    ],
)
def test_arrays_that_are_not_movies(source, cause):
    with pytest.raises(InputError, match=cause):
        read(source)
