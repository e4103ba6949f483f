"""Extraction against its floor: reading the frames and writing the result.

    pytest bench/test_extraction.py

Needs 1.2 GB in the temporary folder. The movie is in the page cache, which favours the floor.
Imports are not timed, on either side.
"""

import shutil
import time

import numpy as np
import pytest
import tifffile

import spotfuse
from harness.glimpse import write_glimpse
from spotfuse.cli.extract import extract as command

AOIS, FRAMES, HEIGHT, WIDTH = 857, 790, 512, 1024
ROUNDS = 7
TARGET = 3


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def make_frames(rng):
    distinct = rng.gamma(20, 7.5, (8, HEIGHT, WIDTH))
    distinct[:, :48, :48] = 0
    distinct = (distinct + rng.normal(90, 5, distinct.shape)).astype(np.uint16)
    return [distinct[index % 8] for index in range(FRAMES)]


def read_glimpse(folder):
    for path in sorted(folder.glob("*.glimpse")):
        with open(path, "rb") as file:
            while np.fromfile(file, ">i2", HEIGHT * WIDTH).size:
                pass


def read_tiff(path):
    with tifffile.TiffFile(path) as file:
        for page in file.pages:
            page.asarray()


def seconds(job):
    start = time.perf_counter(), time.process_time()
    job()
    return time.perf_counter() - start[0], time.process_time() - start[1]


@pytest.mark.parametrize("kind", ["glimpse", "tiff"])
def test_extraction(kind, folder, benchmark, capsys):
    rng = np.random.default_rng(0)
    frames = make_frames(rng)
    if kind == "glimpse":
        movie, read = write_glimpse(folder / "movie", frames, per_file=400), read_glimpse
    else:
        movie, read = folder / "movie.tif", read_tiff
        tifffile.imwrite(movie, iter(frames), shape=(FRAMES, HEIGHT, WIDTH), dtype=np.uint16)
    aois, drift = folder / "aois.csv", folder / "drift.csv"
    xy = rng.uniform((70, 20), (WIDTH - 20, HEIGHT - 20), (AOIS, 2))
    path = np.column_stack([np.arange(FRAMES) + 1, rng.normal(0.003, 0.05, (FRAMES, 2)).cumsum(0)])
    np.savetxt(aois, xy, "%.4f", ",", header="x,y", comments="")
    np.savetxt(drift, path, "%.4f", ",", header="frame,dx,dy", comments="")

    def extract():
        data = spotfuse.extract(movie, aois, drift=drift, offset_box=(10, 10, 30))
        spotfuse.save(data, folder / "data.nc", overwrite=True)
        return data

    result = extract()
    assert result.shape == (AOIS, FRAMES, 1)
    left, top = np.rint(xy[-1] + path[-1, 1:] - 6.5).astype(int)
    crop = frames[-1][top : top + 14, left : left + 14]
    np.testing.assert_array_equal(result.images[-1, -1, 0], crop)

    def read_and_write():
        read(movie)
        spotfuse.save(result, folder / "data.nc", overwrite=True)

    def with_picture():
        output = {"out": folder / "data.nc", "overwrite": True}
        command([movie], [aois], drift=[drift], offset_box=(10, 10, 30), **output)

    jobs = {
        "read and write": read_and_write,
        "extract": extract,
        "command, with the picture": with_picture,
    }
    # Interleaved, so that a busy spell slows all alike. (job, clock)
    times = np.median([[seconds(job) for job in jobs.values()] for _ in range(ROUNDS)], 0)
    benchmark.pedantic(extract, rounds=1)
    with capsys.disabled():
        print(f"\n{kind}: {AOIS} AOIs, {FRAMES} frames of {WIDTH} x {HEIGHT}")
        for name, (wall, cpu), ratio in zip(jobs, times, times / times[0], strict=True):
            benchmark.extra_info[f"{name}: ratio"] = ratio[0]
            verdict = f"ratio {ratio[0]:.2f} (CPU {ratio[1]:.2f}), target at most {TARGET}"
            floor = jobs[name] is read_and_write
            print(f"  {name:25} {wall:5.2f} s (CPU {cpu:5.2f} s)  {'' if floor else verdict}")
