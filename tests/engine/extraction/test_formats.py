"""Movies in several files, with unusual axes, and in other makers' formats."""

import json
import struct
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from movie_files import aoiinfo, noise_movie, write_micro_manager
from pytest import approx

from harness.glimpse import write_glimpse
from spotfuse import InputError, extract
from spotfuse.extraction.frames import select_frames
from spotfuse.extraction.movies import open_movies
from spotfuse.extraction.stacks import Layout

SAMPLES = Path(__file__).parents[4] / "shared" / "data" / "formats"
needs_shared = pytest.mark.skipif(not SAMPLES.exists(), reason="the real data is not here")
MOVIE = noise_movie()
TWO = np.stack([MOVIE, noise_movie(seed=1)], 1)  # (frame, channel, row, column)
GREY = {"photometric": "minisblack"}


@pytest.fixture(autouse=True)
def awkward_folder(tmp_path, monkeypatch):
    (tmp_path / "[ATP] 1mM").mkdir()
    monkeypatch.chdir(tmp_path / "[ATP] 1mM")


def assert_reads(source, expected, last=None, **layout):
    movies = open_movies(source, Layout(**layout))
    frames = select_frames(movies, None, last)
    found = np.stack([[np.array(m.decode(f)) for f in m.read(frames)] for m in movies], 1)
    np.testing.assert_array_equal(found, expected if expected.ndim == 4 else expected[:, None])
    return movies


def assert_refused(source, cause, **layout):
    with pytest.raises(InputError, match=cause):
        select_frames(open_movies(source, Layout(**layout)), None, None)


def write_ome(names, companion=None, uuids=True):
    """TWO, split evenly among the files."""
    schema, each = 'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"', 6 // len(names)
    links = "".join(
        f'<TiffData FirstT="{each * n}" PlaneCount="{2 * each}"><UUID FileName="{name}">'
        f"urn:{n}</UUID></TiffData>"
        for n, name in enumerate(names)
    )
    image = (
        '<Image><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="56" SizeY="40" SizeZ="1" '
        f'SizeC="2" SizeT="6" TimeIncrement="2">{links}</Pixels></Image>'
    )
    if companion:
        Path(companion).write_text(f'<OME {schema} UUID="urn:all">{image}</OME>')
        image = f'<BinaryOnly MetadataFile="{companion}" UUID="urn:all"/>'
    for n, name in enumerate(names):
        uuid = f'UUID="urn:{n}"' if uuids else ""
        xml = f'<?xml version="1.0"?><OME {schema} {uuid}>{image}</OME>'
        pages = TWO[each * n : each * (n + 1)].reshape(-1, 40, 56)
        tifffile.imwrite(name, pages, description=xml, metadata=None, **GREY)


def test_ome_with_a_companion():
    write_ome(["a1.ome.tif", "a2.ome.tif"], "a.companion.ome")
    for source in ("a1.ome.tif", "a2.ome.tif", "a.companion.ome", "a*.tif", "."):
        assert assert_reads(source, TWO)[1].times.tolist() == [0, 2, 4, 6, 8, 10]
    Path("a.companion.ome").rename("b.companion.ome")
    assert_reads("a1.ome.tif", TWO)
    Path("b.companion.ome").unlink()
    assert_refused("a1.ome.tif", "companion file that is missing.*--axes")
    assert_reads("a1.ome.tif", TWO[:3].reshape(6, 40, 56), axes="TYX")


@pytest.mark.parametrize(
    ("names", "options"),
    [("a", {"uuids": False}), ("a", {}), ("ab", {}), ("ab", {"companion": "c.companion.ome"})],
)
def test_renamed_ome(names, options):
    write_ome([f"{name}.ome.tif" for name in names], **options)
    for name in names:
        Path(f"{name}.ome.tif").rename(f"new {name}.tif")
    assert_reads(f"new {names[-1]}.tif", TWO)


def test_ome_positions_in_one_file():
    with tifffile.TiffWriter("a.ome.tif") as writer:
        for position in (0, 1):
            writer.write(TWO + position, metadata={"axes": "TCYX"})
    assert_refused("a.ome.tif", "--position")
    assert_reads("a.ome.tif", TWO + 1, position=2)


def test_ndtiff():
    """Its pages are Micro-Manager's, and its header is its own."""
    places = list(np.ndindex(6, 2, 2))  # time, position, channel
    planes = {(c, 0, t, p): TWO[t, c] + p for t, p, c in places}
    path, index = write_micro_manager(Path("run_NDTiffStack.tif"), planes), b""
    raw = path.read_bytes()
    path.write_bytes(raw[:8] + struct.pack("<5I", 483729, 3, 3, 2355492, 2) + b"{}" + raw[30:])
    with tifffile.TiffFile(path) as file:
        for (t, p, c), page in zip(places, file.pages, strict=True):
            axes = json.dumps({"time": t, "position": f"well {p}", "channel": "gr"[c]})
            for text in (axes, path.name):
                index += struct.pack("<I", len(text)) + text.encode()
            where = page.dataoffsets[0], 56, 40, 1, 0, page.tags[51123].valueoffset, 64, 0
            index += struct.pack("<8I", *where)
    assert_refused(path, "no NDTiff.index")
    Path("NDTiff.index").write_bytes(index)
    assert_refused(path, "2 stage positions.*--position")
    for source in (path, ".", "NDTiff.index"):
        red = assert_reads(source, TWO + 1, position=2)[1]
    assert (red.channel, red.times) == ("r", approx(np.arange(6) / 10 + 0.007))
    Path("NDTiff.index").write_bytes(index[: len(index) // 2])
    assert_refused(path, "truncated NDTiff.index", position=1)


@pytest.mark.parametrize(
    "names",
    [("MMStack_Pos0.ome.tif", "MMStack_Pos0_1.ome.tif"), ("a.tif", "a_1.tif"), ("z.tif", "b.tif")],
)
def test_micro_manager_parts_are_found_whatever_their_names(names):
    contents = [((0, 1, 2), "9:00"), ((3, 4, 5), "9:00"), ((3,), "9:30")]  # the last is another run
    for name, (frames, start) in zip((*names, "c.tif"), contents, strict=True):
        planes = {(c, 0, t, 0): TWO[t, c] for t in frames for c in (0, 1)}
        write_micro_manager(Path(name), planes, Frames=6, Channels=2, Prefix="old", StartTime=start)
    for name in names:
        assert assert_reads(name, TWO)[0].times == approx(np.arange(6) / 10)
    Path(names[0]).write_bytes(Path(names[0]).read_bytes()[:-128])
    assert_refused(names[0], "lost its index.*--axes")


@pytest.mark.parametrize("tagged", [False, True])
def test_micro_manager_times_in_a_file_for_each_frame(tagged):
    for n, frame in enumerate(MOVIE):
        text = json.dumps({"ElapsedTime-ms": 40 + 500 * n**2})
        options = {"extratags": [(51123, "s", 0, text)]} if tagged else {"metadata": {"Info": text}}
        tifffile.imwrite(f"img_{n:09}_Cy5_000.tif", frame, imagej=True, **options)
    assert extract(".", [(20, 20)], offset=90).times[:, 0] == approx(np.arange(6) ** 2 / 2)


@pytest.mark.parametrize(
    ("unit", "seconds"),
    [("seconds", 1), ("us", 1e-6), (r"\u00B5s", 1e-6), ("hour", 3600), ("Minutes", 60)],
)
def test_imagej_time_units(unit, seconds):
    metadata = {"axes": "TYX", "finterval": 2, "tunit": unit}
    tifffile.imwrite("a.tif", MOVIE, imagej=True, metadata=metadata)
    assert extract("a.tif", [(20, 20)], offset=90).times[:, 0] == approx(np.arange(6) * 2 * seconds)


@pytest.mark.parametrize("style", ["pages", "shaped", "imagej", "one page", "ome", "zlib"])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.75])
def test_a_copy_that_ends_in_zeros_is_refused(style, share):
    if style == "pages":
        for frame in MOVIE:
            tifffile.imwrite("a.tif", frame, metadata=None, append=True)
    else:
        options = {
            "one page": {"imagej": True, "truncate": True},
            "zlib": {"compression": "zlib", "metadata": None},
        }
        tifffile.imwrite("a.tif", MOVIE, **options.get(style, {style: True}))
    raw = Path("a.tif").read_bytes()
    Path("a.tif").write_bytes(raw[: int(len(raw) * share)].ljust(len(raw), b"\0"))
    assert_refused("a.tif", "truncated")


def test_a_glimpse_copy_that_ends_in_zeros_keeps_its_whole_frames():
    path = write_glimpse(Path("g"), MOVIE, per_file=6) / "0.glimpse"
    path.write_bytes(path.read_bytes()[: MOVIE[:3].nbytes + 99].ljust(MOVIE.nbytes, b"\0"))
    assert_refused("g", "truncated; --frame-end 3")
    assert_reads("g", MOVIE[:3], last=3)


def test_spooled_parts():
    names = ["run.tif", "run_X2.tif", "run_X3.tif"]
    for name, part in zip(names, np.split(MOVIE, 3), strict=True):
        tifffile.imwrite(name, part, metadata=None)
    for source in (*names, "run*.tif", Path.cwd() / "run*.tif", Path.cwd()):
        assert_reads(source, MOVIE)
    assert_refused(names, "in quotes")
    Path(names[1]).unlink()
    for source in (names[0], "run*.tif"):
        assert_refused(source, r"run_X2\.tif, a part of the movie, is missing")


def test_patterns_with_brackets():
    for n, frame in enumerate(MOVIE):
        tifffile.imwrite(f"[Mg] {n}.tif", frame)
    assert_reads(Path.cwd() / "[Mg] *.tif", MOVIE)
    assert_reads(Path.cwd() / "*[0-4].tif", MOVIE[:5])
    assert_refused(sorted(Path().iterdir()), "in quotes")


def test_two_pages_need_their_axis_named():
    tifffile.imwrite("a.tif", TWO[0], imagej=True, metadata={"axes": "CYX", "mode": "grayscale"})
    tifffile.imwrite("b.tif", TWO[0], metadata=None)
    for name in ("a.tif", "b.tif"):
        assert_refused(name, "--axes")
        assert_reads(name, TWO[:1], axes="CYX")
        assert_reads(name, TWO[0], axes="TYX")
        assert_reads(name, TWO[0], pooled=True)
    tifffile.imwrite("c.tif", TWO[0], imagej=True, metadata={"axes": "CYX", "mode": "composite"})
    assert_reads("c.tif", TWO[:1])


def test_unlabelled_axes():
    three = TWO[:, [0, 1, 0]]
    as_colours = {"photometric": "rgb", "planarconfig": "separate"}  # tifffile's own guess
    for stored, options, expected in [
        (TWO, GREY, TWO),
        (TWO.swapaxes(0, 1), GREY, TWO),
        (MOVIE[:, None, ..., None], GREY, MOVIE),
        (three, as_colours, three),
    ]:
        tifffile.imwrite("a.tif", stored, **options)
        assert_reads("a.tif", expected)
    tifffile.imwrite("a.tif", TWO[:3], **GREY)
    assert_refused("a.tif", "--axes")
    for axes, cause in [("TYX", "does not match"), ("TTYX", "takes some of"), ("TC", "then YX")]:
        assert_refused("a.tif", cause, axes=axes)


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(st.permutations("TCZP"), st.lists(st.integers(1, 3), min_size=4, max_size=4))
def test_any_order_of_axes_can_be_named(tmp_path_factory, order, sizes):
    whole = np.arange(1, np.prod(sizes) * 30 + 1, dtype=np.uint16).reshape(*sizes, 5, 6)
    stored = whole.transpose(*map("TCZP".index, order), 4, 5)
    tifffile.imwrite(path := tmp_path_factory.mktemp("axes") / "a.tif", stored, **GREY)
    long = "".join(axis for axis in order if sizes["TCZP".index(axis)] > 1)
    for source, axes in [(stored, "".join(order)), (path, long)]:
        assert_reads(
            source, whole[:, :, -1, -1], axes=f"{axes}YX", z_slice=sizes[2], position=sizes[3]
        )


def test_a_version_7_3_mat_file():
    with h5py.File("aois.dat", "w", userblock_size=512) as file:
        file["aoifits/aoiinfo2"] = aoiinfo([(20, 12), (30, 21.5)], "tiff").T
        file["aoifits"].attrs["MATLAB_class"] = np.bytes_("struct")
        file["aoifits/aoiinfo2"].attrs["MATLAB_class"] = np.bytes_("double")
    with open("aois.dat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    data = extract(MOVIE, "aois.dat", offset=90, imscroll_axes="tiff")
    assert data.positions[:, 0].tolist() == [[20, 12], [30, 21.5]]


@pytest.mark.parametrize("version", [2, 3])
def test_spe(version):
    """Version 3 has a time stamp after each frame."""
    body = b"".join(frame.tobytes() + b"\1" * 8 * (version - 2) for frame in MOVIE)
    header = bytearray(4100)
    fields = [("H", 42, 56), ("H", 656, 40), ("h", 108, 3), ("i", 1446, 6), ("f", 1992, version)]
    for code, start, value in [*fields, ("Q", 678, 4100 + len(body))]:
        struct.pack_into(f"<{code}", header, start, value)
    block = f'<DataBlock stride="{len(body) // 6}"><DataBlock/></DataBlock>'
    footer = f"<SpeFormat><DataFormat>{block}</DataFormat></SpeFormat>" * (version - 2)
    Path("a.spe").write_bytes(header + body + footer.encode())
    assert_reads("a.spe", MOVIE)
    Path("a.spe").write_bytes(header + body[:-100])
    assert_refused("a.spe", "5 of the 6 frames|cannot be read")


def test_czi():
    def segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    body, entries = b"", b""
    for t, c in reversed(list(np.ndindex(6, 2))):
        entry = struct.pack("<2siqiiB5xi", b"DV", 1, 544 + len(body), 0, 0, 0, 4)
        for axis, start, size in [(b"X", 0, 56), (b"Y", 0, 40), (b"C", c, 1), (b"T", t, 1)]:
            entry += struct.pack("<4siifi", axis, start, size, 0, size)
        head = (struct.pack("<iiq", 0, 0, TWO[t, c].nbytes) + entry).ljust(256, b"\0")
        body, entries = (
            body + segment(b"ZISRAWSUBBLOCK", head + TWO[t, c].tobytes()),
            entries + entry,
        )
    starts = [544 + len(body)]
    stamps = struct.pack("<ii6d", 56, 6, *(9 + np.arange(6) ** 2))
    for name, content in [
        (b"ZISRAWDIRECTORY", struct.pack("<i124x", 12) + entries),
        (b"ZISRAWMETADATA", struct.pack("<ii248x", 4, 0) + b"<a/>"),
    ]:
        body += segment(name, content)
        starts.append(544 + len(body))
    entry = struct.pack("<2s10xqi16x8s80s", b"A1", starts[2], 0, b"CZTIMS", b"TimeStamps")
    body += segment(
        b"ZISRAWATTACH", struct.pack("<i12x", len(stamps)) + entry + bytes(112) + stamps
    )
    header = struct.pack("<ii44xqqiq", 1, 0, *starts[:2], 0, 544 + len(body)).ljust(512, b"\0")
    body += segment(b"ZISRAWATTDIR", struct.pack("<i252x", 1) + entry)
    Path("a.czi").write_bytes(segment(b"ZISRAWFILE", header) + body)
    assert assert_reads("a.czi", TWO)[1].times.tolist() == [9, 10, 13, 18, 25, 34]


@pytest.mark.parametrize(
    ("suffix", "module"),
    [("nd2", "nd2"), ("sif", "sif_parser"), ("spe", "imageio.v3"), ("czi", "czifile")],
)
def test_a_bad_file_or_a_missing_reader_is_named(suffix, module, monkeypatch):
    Path(f"a.{suffix}").write_text("x,y\n1,2\n")
    assert_refused(f"a.{suffix}", "cannot be read")
    monkeypatch.setitem(sys.modules, module, None)
    assert_refused(f"a.{suffix}", r"spotfuse\[formats\]")


@needs_shared
@pytest.mark.filterwarnings("ignore:the brightness alternates")
def test_real_samples_match_their_libraries():
    import imageio.v3
    import nd2
    import sif_parser

    assert_refused(SAMPLES / "cluster.nd2", "10 slices.*--z-slice")
    whole = nd2.imread(SAMPLES / "cluster.nd2")
    movie = assert_reads(SAMPLES / "cluster.nd2", whole[:, 1], z_slice=2)[0]
    assert (movie.times[0], movie.scale.pixel) == approx((1.45935, 0.167809), 1e-5)
    assert_reads(SAMPLES / "image.sif", sif_parser.np_open(str(SAMPLES / "image.sif"))[0])
    assert_reads(SAMPLES / "pMHC.spe", imageio.v3.imread(SAMPLES / "pMHC.spe", index=...))
    assert_refused(SAMPLES / "two_channels.tif", "--axes")
    for name, axes, shape in [("two_channels", "CYX", (1, 2)), ("alternating", None, (10, 2))]:
        data = extract(SAMPLES / f"{name}.tif", [(114, 96), (104, 129)], offset=90, axes=axes)
        assert data.shape[1:] == shape
