import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from fitted import tapqir_posterior

from spotfuse import Dataset, InputError, load, save, simulate
from spotfuse.data import camera_offset
from spotfuse.files import aoi_count, load_posterior, save_posterior, write_tapqir_data
from spotfuse.files.loading import pick_images

KEPT = Path(__file__).parents[2] / "data"
ARRAYS = "images xy on_target mask labels aoi_numbers frame_numbers positions times start_time"


def full_data(dtype="uint16"):
    rng = np.random.default_rng(0)
    return Dataset(
        rng.integers(150, 250, (3, 4, 2, 5, 5)).astype(dtype).transpose(0, 1, 2, 4, 3),
        rng.uniform(1.5, 2.5, (3, 4, 2, 2)),
        [False, True, True],
        camera_offset(),
        mask=[True, True, False],
        labels=rng.integers(-1, 2, (3, 4, 2)),
        aoi_numbers=[7, 3, 12],
        frame_numbers=[10, 11, 12, 20],
        positions=rng.uniform(0, 500, (3, 2, 2)),
        times=rng.uniform(0, 9, (4, 2)),
        start_time=[3_600_000_001.25, 3_600_000_002.5],
        channels=["grün", "=red"],
        name="Pol II",
        priors={"height_std": 5e4},
    )


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32", "float32"])
def test_everything_survives_saving(tmp_path, dtype):
    data = full_data(dtype)
    save(data, tmp_path)
    for rows in (None, slice(1, 3)):
        loaded, expected = load(tmp_path, rows), data.select(rows or slice(None))
        for name in ARRAYS.split():
            np.testing.assert_array_equal(
                getattr(loaded, name), getattr(expected, name), strict=True
            )
        assert (loaded.channels, loaded.name, loaded.priors) == (
            data.channels,
            data.name,
            data.priors,
        )
        assert loaded.fingerprint() == expected.fingerprint()
    assert aoi_count(tmp_path) == 3


def test_a_slice_brings_its_truth_and_reads_no_other_pixels(tmp_path):
    data = simulate(30, 10, 100, side=30, kon=0.1, koff=0.2)
    save(data, tmp_path)
    load(tmp_path, slice(1))
    tracemalloc.start()
    part = load(tmp_path, slice(5, 6))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.images.nbytes / 5
    xr.testing.assert_equal(part.truth, data.truth.isel(aoi=slice(5, 6)))


def test_xarray_sees_names_and_units_and_its_own_rewrite_loads(tmp_path):
    save(data := full_data(), tmp_path)
    content = xr.load_dataset(tmp_path / "data.nc")
    assert content["images"].dims == ("aoi", "frame", "channel", "row", "column")
    assert [content[name].units for name in ("images", "xy", "time")] == ["counts", "pixels", "s"]
    assert content.attrs["format_version"] == 2
    turned = content.transpose("frame", ...).drop_encoding()
    turned.to_netcdf(tmp_path / "b.nc", engine="h5netcdf", encoding={"images": {"zlib": True}})
    assert load(tmp_path / "b.nc").fingerprint() == data.fingerprint()


@pytest.mark.parametrize("name", ["data.nc", "turned.nc", "data.tpqr"])
@pytest.mark.parametrize("count", [0, 3])
def test_images_picked_from_a_file_are_those_of_its_data(tmp_path, name, count):
    save(data := full_data(), tmp_path)
    write_tapqir_data(data, tmp_path)
    xr.load_dataset(tmp_path / "data.nc").transpose().drop_encoding().to_netcdf(
        tmp_path / "turned.nc", engine="h5netcdf"
    )
    index = np.array([2, 0, 2])[:count], np.array([1, 3, 0])[:count], 1
    found, expected = pick_images(tmp_path / name, *index), load(tmp_path / name).pick(*index)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other.float(), strict=True)


def test_a_posterior_survives_saving(tmp_path):
    posterior = tapqir_posterior()
    save_posterior(posterior, tmp_path / "fit.nc")
    loaded = load_posterior(tmp_path)
    xr.testing.assert_equal(loaded, posterior)
    assert {name: loaded.attrs[name] for name in posterior.attrs} == posterior.attrs
    assert loaded["height_lower"].units == "counts"
    with h5py.File(tmp_path / "fit.nc") as file:
        assert file.attrs["format_version"] == 2


def test_files_of_version_1_stay_readable():
    data, posterior = load(KEPT / "data_v1.nc"), load_posterior(KEPT / "fit_v1.nc")
    assert data.shape == (2, 3, 1) and data.on_target.tolist() == [True, False]
    assert data.fingerprint() == posterior.attrs["fingerprint"]
    assert posterior["p_specific"].shape == data.shape
    assert posterior["gain"] == pytest.approx(7.144, abs=1e-3)


def set_version(file):
    file.attrs["format_version"] = 3


def declare_unwritten(file):
    file.create_dataset("more", (10**6, 10**6), "u2")


def declare_unwritten_chunks(file):
    file.create_dataset("more", (10**6, 10**6), "u2", chunks=(100, 100))


def negate_weights(file):
    file["offset_weight"][0] = -1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (set_version, "version 3 is newer.*upgrade"),
        (declare_unwritten, "claims more"),
        (declare_unwritten_chunks, "claims more"),
        (negate_weights, "negative weights"),
        (lambda file: file.pop("xy"), "xy is missing"),
        (lambda file: file.attrs.clear(), "not one that spotfuse wrote"),
    ],
)
def test_unsound_files_are_refused(tmp_path, change, cause):
    path = shutil.copy(KEPT / "data_v1.nc", tmp_path)
    with h5py.File(path, "r+") as file:
        change(file)
    with pytest.raises(InputError, match=f"data_v1.nc: .*{cause}"):
        load(path)


def test_missing_truncated_and_wrong_files_are_named(tmp_path):
    whole, path = (KEPT / "data_v1.nc").read_bytes(), tmp_path / "data.nc"
    for source, cause in ((path, "no such file"), (tmp_path, "holds no data.nc")):
        with pytest.raises(InputError, match=cause):
            load(source)
    for content, cause in ((b"", "empty"), (b"x,y\n", "not a data.nc"), (whole[:-1], "truncated")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            load(path)
    with pytest.raises(InputError, match="a fit file, where a data file"):
        load(KEPT / "fit_v1.nc")
    with pytest.raises(InputError, match="a data file, where a fit file"):
        load_posterior(KEPT / "data_v1.nc")
