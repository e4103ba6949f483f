import shutil
from pathlib import Path

import h5py
import pytest
import xarray as xr
from fitted import tapqir_posterior
from jobs import command, printed, spawn

from spotfuse import InputError, load, save, simulate
from spotfuse.files import load_posterior, save_posterior, torch_archive, write_tapqir_data

KEPT = Path(__file__).parents[2] / "data"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def zero(path, start, size=512):
    whole = Path(path).read_bytes()
    Path(path).write_bytes((whole[:start] + bytes(size) + whole[start + size :])[: len(whole)])
    return whole


def test_no_zeroed_sector_of_a_data_file_goes_unnoticed():
    save(simulate(2, 1, 60), "data.nc")
    for start in range(512, Path("data.nc").stat().st_size, 512):
        whole = zero("data.nc", start)
        if any(whole[start : start + 512]):
            with pytest.raises(InputError, match="damaged"):
                load("data.nc")
        Path("data.nc").write_bytes(whole)


def test_a_damaged_or_shortened_fit_is_refused():
    save_posterior(tapqir_posterior(), "fit.nc")
    whole = zero("fit.nc", Path("fit.nc").stat().st_size // 2)
    for content in (Path("fit.nc").read_bytes(), whole[:-1]):
        Path("fit.nc").write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            load_posterior("fit.nc")


def test_some_rows_are_checked_without_reading_the_others():
    save(data := simulate(4, 0, 600), "data.nc")
    zero("data.nc", Path("data.nc").read_bytes().index(data.images[2, 300].numpy().tobytes()))
    assert load("data.nc", slice(2)).fingerprint() == data.select(slice(2)).fingerprint()
    with pytest.raises(InputError, match="checksum"):
        load("data.nc", slice(2, 3))


def test_another_program_can_read_and_edit_our_file():
    save(data := simulate(2, 1, 5), "data.nc")
    assert (xr.load_dataset("data.nc")["images"].values == data.images.numpy()).all()
    with h5py.File("data.nc", "r+") as file:
        file["mask"][0] = 0
    assert load("data.nc").mask.tolist() == [False, True, True]


def load_with_each_heap_sector_zeroed():
    heap = Path(shutil.copy(KEPT / "data_v1.nc", "data.nc")).read_bytes().index(b"GCOL")
    for start in (heap + 16, heap + 256, heap + 512):
        whole = zero("data.nc", start)
        with pytest.raises(InputError, match="damaged"):
            load("data.nc")
        Path("data.nc").write_bytes(whole)


def test_damaged_strings_do_not_hang_a_file_without_checksums():
    assert spawn(load_with_each_heap_sector_zeroed) == [0], printed()


def test_a_file_is_read_without_a_lock():
    """HDF5 fails alike on a lock that is taken and on a drive that has none."""
    fcntl = pytest.importorskip("fcntl")
    save(simulate(2, 1, 20), "data.nc")
    with open("data.nc") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert command("fit data.nc --cpu --passes 2 --out r") == 0


def with_large_records(line):
    torch_archive.SMALL_RECORD = 10_000
    return command(line)


def test_damaged_pixels_of_tapqirs_data_are_refused(monkeypatch):
    write_tapqir_data(simulate(3, 1, 20), "data.tpqr")
    line = "fit data.tpqr --cpu --passes 2 --out r"
    assert spawn(with_large_records, line, ranks=2) == [0, 0], printed()
    zero("data.tpqr", 20_000)
    with pytest.raises(InputError, match="damaged"):
        load("data.tpqr", slice(1))
    assert spawn(with_large_records, line, ranks=2) == [1, 1] and "damaged" in printed()
    monkeypatch.setattr(torch_archive, "SMALL_RECORD", 10_000)
    assert "damaged" in command("info data.tpqr") and "damaged" in command(line)
