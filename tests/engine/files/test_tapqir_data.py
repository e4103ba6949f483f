import os
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spotfuse import InputError, load
from spotfuse.files import aoi_count
from spotfuse.files.tapqir_config import read_config

GLIMPSE_LABELS = [("aoi", int), ("frame", int), ("z", bool), ("spotpicker", float)]
SIMULATED_LABELS = [("aoi", int), ("frame", int), ("z", int)]
IMAGES = torch.randint(150, 60000, (3, 20, 1, 6, 6), generator=torch.Generator().manual_seed(0))
CLOCK = 1_270_000_000 + 250 * torch.arange(20)[:, None]


def write(folder, **changes):
    """Tapqir 1.0's layout, with later keys as changes."""
    content = {
        "images": IMAGES,
        "xy": torch.full((3, 20, 1, 2), 2.25, dtype=torch.float64),
        "is_ontarget": torch.tensor([True, True, False]),
        "labels": None,
        "offset_samples": torch.tensor([88, 90, 93], dtype=torch.int32),
        "offset_weights": torch.tensor([0.25, 0.5, 0.25]),
        "name": None,
    }
    torch.save(content | changes, folder / "data.tpqr")
    return folder / "data.tpqr"


def rewrite(path, suffix, change):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(name, change(content) if name.endswith(suffix) else content)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.uint16, torch.int32])
def test_the_first_layout(tmp_path, dtype):
    path = write(tmp_path, images=IMAGES.to(dtype).transpose(3, 4))
    data = load(tmp_path)
    path.write_bytes(b"")  # nothing may still depend on the file
    assert torch.equal(data.images.long(), IMAGES.transpose(3, 4))
    assert data.images.dtype == (torch.int32 if dtype == torch.int32 else torch.uint16)
    assert data.mask.all() and data.channels == ("channel0",) and data.offset.mean == 90.25
    assert data.times is data.labels is data.priors is None


def test_the_latest_layout_in_slices(tmp_path):
    mask, start = torch.tensor([True, False, True]), torch.tensor([3.6e9])
    path = write(tmp_path, mask=mask, time1=start, ttb=CLOCK, channels=("Cy3",), name="run")
    data = load(path, slice(1, 3))
    assert torch.equal(data.images.long(), IMAGES[1:]) and aoi_count(path) == 3
    assert (data.aoi_numbers.tolist(), data.mask.tolist()) == ([2, 3], [False, True])
    assert (data.channels, data.name, data.start_time.item()) == (("Cy3",), "run", 3.6e9)
    np.testing.assert_array_equal(data.times[:, 0], np.arange(20) / 4)


@pytest.mark.parametrize("clock", [CLOCK, CLOCK - CLOCK[0] + 1000])
def test_time_stamps_that_old_versions_summed_are_dropped(tmp_path, clock):
    assert load(write(tmp_path, ttb=clock.cumsum(0))).times is None


@pytest.mark.parametrize("handover", [0, 2])
def test_time_stamps_bunched_by_a_buffer_are_spread(tmp_path, handover):
    frame = torch.arange(20)[:, None]
    ttb = 10**9 + frame // 4 * 1000 + frame % 4 * handover + 60_000 * (frame >= 12)
    np.testing.assert_allclose(load(write(tmp_path, ttb=ttb)).times, frame / 4 + 60 * (frame >= 12))


def test_frames_at_growing_intervals_keep_their_times(tmp_path):
    times = 1.2 ** torch.arange(20.0, dtype=torch.float64)[:, None]
    np.testing.assert_allclose(load(write(tmp_path, ttb=1000 * times)).times, times - 1)


@pytest.mark.parametrize(("rows", "fields"), [(2, SIMULATED_LABELS), (3, GLIMPSE_LABELS)])
@pytest.mark.parametrize("module", [b"numpy._core", b"numpy.core"])
def test_labels_load_without_touching_the_allow_list_of_torch(tmp_path, rows, fields, module):
    labels = np.zeros((rows, 20, 1), fields)
    labels["z"][1, 4] = 1
    path = write(tmp_path, labels=labels)
    rewrite(path, "data.pkl", lambda content: content.replace(b"numpy._core", module))
    allowed = torch.serialization.get_safe_globals()
    loaded = load(path).labels
    assert torch.serialization.get_safe_globals() == allowed
    np.testing.assert_array_equal(loaded[:rows], labels["z"])
    assert (loaded[rows:] == -1).all()


def test_tensors_saved_from_a_gpu_load(tmp_path):
    path = write(tmp_path)
    rewrite(
        path, "data.pkl", lambda content: content.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0")
    )
    assert load(path).offset.lowest == 88


def test_pickled_code_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"refused.*mkdir"):
        load(write(tmp_path, name=MakesFolder()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"labels": np.array([{}], object)}, "Python objects"),
        ({"labels": np.zeros((1, 20, 1), SIMULATED_LABELS)}, "labels has shape"),
        ({"images": IMAGES[:1, :1].expand(10**4, 10**4, 1, 6, 6)}, "claims more"),
        ({"images": None}, "no array images"),
        ({"images": IMAGES / 0 * 0}, "NaN"),
        ({"is_ontarget": torch.ones(4)}, "is_ontarget has shape"),
        ({"offset_weights": torch.tensor([1.0, -1, 1])}, "negative weights"),
        ({"offset_samples": torch.tensor([7e4, 8e4, 9e4])}, "offset is above the pixels"),
        ({"ontarget_data": IMAGES}, "before Tapqir 1.0"),
        ({"z_probs": IMAGES}, "Tapqir's results"),
    ],
)
def test_unsound_files_are_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=f"data.tpqr: .*{cause}"):
        load(write(tmp_path, **changes))


def test_a_short_record_or_file_is_refused(tmp_path):
    rewrite(path := write(tmp_path), "data/0", lambda content: content[:-8])
    with pytest.raises(InputError, match="claims more"):
        load(path)
    path.write_bytes(write(tmp_path).read_bytes()[:5000])
    with pytest.raises(InputError, match="truncated"):
        load(path)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(place=st.integers(0, 1200), byte=st.integers(0, 255))
def test_a_damaged_header_loads_or_has_a_one_line_cause(tmp_path_factory, place, byte):
    path = write(tmp_path_factory.mktemp("damaged"), labels=np.zeros((2, 20, 1), GLIMPSE_LABELS))
    content = bytearray(path.read_bytes())
    content[place] = byte
    path.write_bytes(content)
    try:
        assert load(path).shape == (3, 20, 1)
    except InputError as error:
        assert "\n" not in str(error)


def configure(folder, text):
    (folder / ".tapqir").mkdir()
    (folder / ".tapqir" / "config.yaml").write_text(text)
    return folder


def test_priors_and_paths_come_from_the_config(tmp_path):
    assert read_config(tmp_path) is None
    text = """
channels:
- driftlist: !!python/object/apply:pathlib.PosixPath [/, lab, drift.dat]
  glimpse-folder: !!python/object/apply:pathlib.WindowsPath ['D:\\', movies]
priors: {height_std: 5e4, width_max: 3}
"""
    assert load(write(configure(tmp_path, text))).priors == {"height_std": 5e4, "width_max": 3}
    paths = {"driftlist": "/lab/drift.dat", "glimpse-folder": "D:/movies"}
    assert read_config(tmp_path)["channels"] == [paths]


def test_an_old_config_reads_like_a_new_one(tmp_path):
    config = read_config(configure(tmp_path, "offset_P: 20\ngain_std: 80\n"))
    assert config == {"offset-P": 20, "priors": {"gain_std": 80}, "channels": []}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("P: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("P: [", "not valid YAML"),
        ("- 1", "not a mapping"),
        ("priors: {gain_std: -1}", "gain_std must be a positive"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_config(configure(tmp_path, text))
