from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from movie_files import noise_movie

from harness.glimpse import write_glimpse
from spotfuse import InputError, Offset, extract
from spotfuse.extraction import ExtractionWarning

MOVIE = noise_movie()
XY = [(30.2, 20.4)]
BOX = (0, 3, 8)


def by_the_recipe(pixels, bin_size):
    entries = sorted(Counter(np.ravel(pixels).tolist()).items())
    kept, total = [], 0
    for value, count in entries:
        total += count
        if total / np.size(pixels) <= 0.995:
            kept.append([value, count])
        else:
            kept[-1][1] += count
    runs = [kept[:1]] + [kept[i : i + bin_size] for i in range(1, len(kept), bin_size)]
    weights = [sum(count for _, count in run) / np.size(pixels) for run in runs]
    return [run[len(run) // 2][0] for run in runs], weights


def assert_is(offset, values, weights):
    assert offset.values.tolist() == values
    np.testing.assert_allclose(offset.weights, weights)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    seed=st.integers(0, 99), bin_size=st.integers(1, 21), dtype=st.sampled_from(["u2", "i4", "f4"])
)
def test_a_box_gives_each_channel_and_their_pool_over_the_chosen_frames(seed, bin_size, dtype):
    movies = np.stack([MOVIE, noise_movie(seed=seed) + 3], 1).astype(dtype)
    data = extract(movies, XY, offset_box=BOX, bin_size=bin_size, frame_start=2)
    assert_is(data.offset, *by_the_recipe(movies[1:, :, 3:11, :8], bin_size))
    assert_is(data.offsets[1], *by_the_recipe(movies[1:, 1, 3:11, :8], bin_size))


def test_a_dark_movie_is_used_whole(tmp_path):
    dark = np.random.default_rng(1).normal(90, 6, (9, 200, 300)).astype(np.uint16)
    data = extract(MOVIE, XY, dark_movie=write_glimpse(tmp_path / "dark", dark), frame_end=2)
    assert_is(data.offset, *by_the_recipe(dark, 1))
    (tmp_path / "dark" / "2.glimpse").unlink()
    with pytest.raises(InputError, match=r"the dark movie .* holds 8 of the 9 frames"):
        extract(MOVIE, XY, dark_movie=tmp_path / "dark")


def test_fractional_pixels_give_a_bounded_histogram():
    dark = np.random.default_rng(1).normal(9, 0.2, (9, 200, 300))
    offset = extract(MOVIE, XY, dark_movie=dark).offset
    assert 50 < len(offset.values) < 400
    assert (offset.mean, offset.variance**0.5) == pytest.approx((9, 0.2), abs=0.003)


def test_a_given_offset_is_kept():
    assert_is(extract(MOVIE, XY, offset=0).offset, [0], [1])
    assert_is(extract(MOVIE, XY, offset=Offset([88, 92], [1, 3])).offset, [88, 92], [0.25, 0.75])


def test_a_dead_pixel_in_an_aoi_changes_neither_the_histogram_nor_the_raw_data():
    movie = MOVIE.copy()
    movie[:, 20, 30] = 0
    data = extract(movie, XY, offset_box=BOX, bin_size=3)
    assert_is(data.offset, *by_the_recipe(MOVIE[:, 3:11, :8], 3))
    assert data.images[0, :, 0, 6, 6].tolist() == [0] * 6


def test_a_constant_box_even_with_a_dead_pixel():
    movie = MOVIE.copy()
    movie[:, :, :8] = 100
    assert_is(extract(movie, XY, offset_box=BOX, bin_size=3).offset, [100], [1])
    movie[:, 5, 5] = 0
    assert_is(extract(movie, XY, offset_box=BOX).offset, [0, 100], [1 / 64, 63 / 64])


@pytest.mark.parametrize("box", [(-1, 0, 8), (0, -8, 8), (49, 0, 8), (0, 33, 8), (0, 0, 0), (0, 0)])
def test_a_box_must_lie_inside_the_frame(box):
    with pytest.raises(InputError, match="the dark box"):
        extract(MOVIE, XY, offset_box=box)


def test_nan_in_the_box():
    with pytest.raises(InputError, match="dark pixels hold NaN"):
        extract(np.where(MOVIE < 90, np.nan, MOVIE), XY, offset_box=BOX)


def test_a_box_in_the_light():
    movie = np.random.default_rng(0).normal(300, 20, MOVIE.shape).astype(np.uint16)
    with pytest.raises(InputError, match=r"measured in the light.*overlaps AOI 1"):
        extract(movie, XY, offset_box=(20, 10, 8))
    with pytest.warns(ExtractionWarning, match="may have been measured in the light"):
        extract(movie, XY, offset_box=BOX)
    half_dark = movie.copy()
    half_dark[:, :, :4] -= 200
    with pytest.raises(InputError, match=r"measured in the light.*its sd is"):
        extract(half_dark, XY, offset_box=BOX)
    movie[:, :, :8] += 25
    with pytest.raises(InputError, match="the offset is above the pixels"):
        extract(movie, XY, offset_box=BOX)
