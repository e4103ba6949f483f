import numba
import pytest
from jobs import contents, disk_with_room_for

from spotfuse.kernels.compiler.disk_cache import compile_cached


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def triple(x):
    return 3 * x


def came_from_cache():
    kernel = compile_cached(triple, "i8(i8)")
    assert kernel(14) == 42
    return bool(kernel.stats.cache_hits)


def in_the_code(content):
    start = max(content.find(b"ELF"), 0) + 64
    return content[:start] + bytes(8) + content[start + 8 :]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:99], in_the_code])
@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_damaged_cache_is_compiled_afresh_and_mended(tmp_path, suffix, damage):
    assert not came_from_cache() and came_from_cache()
    [(path, content)] = [each for each in contents(tmp_path).items() if each[0].suffix == suffix]
    path.write_bytes(damage(content))
    assert not came_from_cache() and came_from_cache()


def test_a_full_disk_costs_only_the_compilation():
    with disk_with_room_for(0):
        assert not came_from_cache()
    assert not came_from_cache() and came_from_cache()


def test_no_folder_need_be_writable(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr("os.makedirs", refuse)
    assert not came_from_cache() and not came_from_cache()
