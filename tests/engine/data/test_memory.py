import psutil
import pytest

from spotfuse.data.arrays import main_memory


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 5000}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 5000}),
    ],
    ids=["container", "cluster job", "version 1", "version 1 container"],
)
def test_a_cgroups_limit_is_the_memory_there_is(tmp_path, groups, files):
    assert main_memory(tmp_path) == psutil.virtual_memory().total
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert main_memory(tmp_path) == 5000
