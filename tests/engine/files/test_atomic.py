import errno
import os

import pytest
from fitted import tapqir_posterior

from harness.tapqir_fit import tapqir_data
from spotfuse import InputError, export, save
from spotfuse.files import atomic_write, save_posterior, write_tapqir_data


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path, overwrite=True) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["a.txt"]


def test_nothing_is_replaced_unasked_even_if_it_appears_meanwhile(tmp_path):
    path = tmp_path / "new" / "a.txt"
    with pytest.raises(InputError, match="already exists"), atomic_write(path) as temporary:
        temporary.write_text("ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs"
    with atomic_write(path, overwrite=True) as temporary:
        temporary.write_text("ours")
    assert path.read_text() == "ours" and os.listdir(path.parent) == ["a.txt"]


def test_a_name_that_is_not_utf8_is_bad_input(tmp_path):
    data = tapqir_data().select(slice(1))
    data.name = "run\udcff"
    with pytest.raises(InputError, match="not UTF-8"):
        save(data, tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("room", [100, 20_000, 150_000])
def test_a_full_disk_is_a_plain_error_and_leaves_the_last_good_files(tmp_path, room):
    resource = pytest.importorskip("resource")
    data, posterior = tapqir_data(), tapqir_posterior()
    writers = [
        lambda: save(data, tmp_path, overwrite=True),
        lambda: save_posterior(posterior, tmp_path / "fit.nc", overwrite=True),
        lambda: write_tapqir_data(data, tmp_path, overwrite=True),
        lambda: export(posterior, tmp_path, data, matlab=True, overwrite=True),
    ]
    for write in writers:
        write()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for write in writers:
        with pytest.raises(OSError) as error:
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
                write()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert error.value.errno == errno.EFBIG and ".part" not in str(error.value)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
