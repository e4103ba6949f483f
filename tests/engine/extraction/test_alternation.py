"""Lasers that take turns, and time stamps that come in bunches."""

import numpy as np
import pytest
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from movie_files import aoiinfo, write_mat
from pytest import approx

from harness.glimpse import write_glimpse
from spotfuse import InputError, extract
from spotfuse.files.stamps import unbunched

pytestmark = pytest.mark.filterwarnings("ignore::spotfuse.extraction.ExtractionWarning")
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
XY = [(8.5, 8.5), (28.5, 8.5)]


def film(levels, right=None, seed=0):
    """The light in each frame, and in its right half if that differs."""
    light = np.stack([levels, levels if right is None else right], 1).repeat(20, 1)[:, None]
    return np.random.default_rng(seed).poisson(light + 100, (len(light), 18, 40)).astype("u2")


def assert_holds(data, movie, positions):
    np.testing.assert_array_equal(data.images[0], movie[np.array(positions), 2:16, 2:16])


@seeded
@given(st.permutations([30, 90, 200, 400]), st.integers(2, 4), st.integers(32, 150))
def test_lasers_are_separated_by_their_brightness(levels, period, count):
    movie = film(np.resize(levels[:period], count) * np.linspace(1, 0.7, count))
    data = extract(movie, XY, offset=100, frame_interval=0.1)
    positions = np.arange(count // period * period).reshape(-1, period)
    assert_holds(data, movie, positions)
    assert data.frame_numbers.tolist() == list(range(1, len(positions) + 1))
    assert data.times == approx(positions / 10)


@seeded
@given(st.integers(8, 300), st.integers(0, 1000))
@example(300, 31)  # four lost frames lie a multiple of 34 apart
def test_noise_bleaching_washes_and_lost_frames_are_not_lasers(count, seed):
    rng = np.random.default_rng(seed)
    levels = np.geomspace(300, rng.uniform(20, 300), count) * rng.normal(1, 0.05, count)
    levels[rng.integers(count) :] *= rng.uniform(0.3, 3)
    levels[rng.integers(count, size=count // 20)] = 0
    assert extract(film(levels, seed=seed), XY, offset=100).shape[1:] == (count, 1)


def test_a_split_view_whose_halves_take_turns():
    movie = film(np.resize([200, 50], 40), np.resize([50, 200], 40))
    assert_holds(extract(movie, XY, offset=100), movie, np.arange(40).reshape(-1, 2))
    with pytest.raises(InputError, match="--stride 2"):
        extract(movie, [XY[:1], XY[1:]], offset=100)
    data = extract(movie, [XY[:1], XY[1:], XY[1:]], offset=100, stride=2, phases=[1, 1, 2])
    np.testing.assert_array_equal(data.images[0, :, 2], movie[1::2, 2:16, 22:36])


@pytest.mark.parametrize(
    ("levels", "cause"),
    [
        (np.delete(np.resize([200, 50], 200), 120), "but not near frame 12"),
        (np.append([200] * 60, np.resize([200, 50], 100)), "but not near frame 1:"),
        (np.resize([200, 50], 10), "every 2 frames: give --stride 2"),
        (np.resize([200, 188], 200), "every 2 frames: give --stride 2"),
        (np.resize([200] + [50] * 9, 200), "every 10 frames"),
        (np.resize([200] * 5 + [50] * 5, 200), "every 10 frames"),
    ],
)
def test_an_unclear_period_is_refused(levels, cause):
    with pytest.raises(InputError, match=cause):
        extract(film(levels), XY, offset=100)
    assert extract(film(levels), XY, offset=100, stride=1).shape[1:] == (len(levels), 1)


def test_ranges_drift_and_labels_count_the_frames_of_the_file(tmp_path):
    movie = film(np.full(9, 200))
    drift = {"frame": np.arange(1, 10), "dx": np.arange(9), "dy": np.zeros(9)}
    rows = {"CumulativeIntervalArray": [[-2, 1, 5, 0, 0, 0, 1], [3, 6, 9, 0, 0, 0, 1]]}
    labels = [write_mat(tmp_path / "labels.dat", Intervals=rows)] * 2
    aois = write_mat(tmp_path / "aois.dat", aoiinfo2=aoiinfo(XY[:1], "tiff"))
    options = {"offset": 100, "imscroll_axes": "tiff", "stride": 2}
    data = extract(movie, aois, drift=drift, labels=labels, frame_start=2, **options)
    assert data.frame_numbers.tolist() == [2, 3, 4]
    assert data.labels[0].tolist() == [[0, 0], [0, 1], [1, 1]]
    np.testing.assert_array_equal(data.images[0, 1, 1], movie[5, 2:16, 7:21])
    with pytest.raises(InputError, match="no whole cycle"):
        extract(movie, aois, frame_start=8, **options)


def test_glimpse_records_its_lasers_filters_and_fields(tmp_path):
    movie, turns = film(np.full(7, 200)), np.arange(7) % 2
    pairs = np.arange(6).reshape(3, 2)
    folder = write_glimpse(
        tmp_path / "a", movie, lasers=np.eye(2)[turns], laser_names=["532", "635"]
    )
    assert_holds(data := extract(folder, XY, offset=100), movie, pairs)
    assert (data.channels, data.times) == (("532", "635"), approx(pairs / 4))
    assert_holds(
        extract(write_glimpse(tmp_path / "b", movie, filters=turns), XY, offset=100), movie, pairs
    )
    folder = write_glimpse(tmp_path / "c", movie, field=turns)
    with pytest.raises(InputError, match="--position"):
        extract(folder, XY, offset=100)
    assert_holds(data := extract(folder, XY, offset=100, position=2), movie, pairs[:, 1:])
    assert data.frame_numbers.tolist() == [1, 2, 3]


def test_uneven_turns_keep_one_laser_and_its_gaps(tmp_path):
    movie = film(np.full(8, 200))
    folder = write_glimpse(tmp_path / "a", movie, lasers=np.eye(2)[[0, 1, 1, 1] * 2])
    with pytest.raises(InputError, match=r"2: laser 2 in 6 frames.*--phase"):
        extract(folder, XY, offset=100)
    assert extract(folder, XY, offset=100, phases=2).frame_numbers.tolist() == [2, 3, 4, 6, 7, 8]


def bunched(times, size, handover=0.001):
    """Each frame is stamped when its buffer is full."""
    frame = np.arange(len(times))
    return times[np.minimum(frame // size * size + size, len(times)) - 1] + frame % size * handover


@seeded
@given(st.integers(2, 12), st.integers(0, 11), st.sampled_from([0, 1e-3]), st.booleans())
def test_bunches_are_spread_and_a_real_gap_stays(size, spare, handover, stated):
    times = np.arange(10 * size + spare) * 0.2
    times[4 * size :] += 30
    mended = unbunched(bunched(times, size, handover), 0.2 if stated else None)
    assert np.diff(mended) == approx(np.diff(times), abs=0.012)
    assert unbunched(mended) is mended


@pytest.mark.parametrize(
    ("steps", "interval"),
    [
        ([0.1] * 4 + [10], None),
        ([0.1] * 4 + [10], 0.1),
        ([0.01] * 4 + [10], 0.01),
        ([0.01] * 200 + [10], None),
        ([0.1] * 99 + [60], 1),
        ([0.1] * 4 + [10], 1),
        ([0.016, 0.031, 0.016, 0.015], None),
    ],
)
def test_real_bursts_pauses_and_jitter_are_left_alone(steps, interval):
    times = np.cumsum(steps * 5)
    assert unbunched(times, interval) is times


@pytest.mark.parametrize("stamped", ["first", "last"])
def test_bunches_of_uneven_size(stamped):
    sizes = np.random.default_rng(0).integers(2, 12, 30)
    frames = sizes.cumsum() - (sizes if stamped == "first" else 1)
    assert np.diff(unbunched(np.repeat(frames / 10, sizes))) == approx(0.1)


def test_bunched_stamps_in_movies(tmp_path):
    movie, stamps = film(np.full(23, 200)), np.arange(23) // 5 * 0.5 + np.arange(23) % 5 * 0.002
    metadata = {"axes": "TYX", "TimeIncrement": 0.1, "Plane": {"DeltaT": stamps.tolist()}}
    tifffile.imwrite(tmp_path / "a.ome.tif", movie, metadata=metadata)
    for source in (tmp_path / "a.ome.tif", write_glimpse(tmp_path / "g", movie, ttb=1000 * stamps)):
        assert extract(source, XY, offset=100).times[:, 0] == approx(np.arange(23) / 10, abs=0.005)
