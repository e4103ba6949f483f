import numpy as np
import pytest
from fields import filmed, moving, scattered
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from harness.places import compare
from spotfuse import InputError
from spotfuse.extraction import find_targets, place_controls


@pytest.mark.parametrize(
    "settings",
    [{"width": 0.6}, {"width": 1.25}, {"width": 2.4}, {"camera": "scmos", "gain": 2.1}],
    ids=str,
)
@pytest.mark.parametrize("seed", range(2))
def test_targets_of_any_width_are_found_in_any_unit(settings, seed):
    xy = scattered(seed)
    movie = filmed(moving(np.tile(xy, (24, 1, 1))), 24, seed, **settings)
    targets = find_targets(movie)
    score = compare(targets.xy[targets.usable, None], xy[:, None])
    assert (score["found"], score["false"]) == (1, 0)
    assert score["position"] < 0.06 * max(targets.width, 1.6)
    assert np.isnan(targets.lost[targets.usable]).all()
    rescaled = find_targets(movie / 65535 - 0.3)
    np.testing.assert_allclose(rescaled.xy[rescaled.usable], targets.xy[targets.usable], atol=0.01)


def test_spots_of_no_use_are_set_aside_with_their_reason():
    xy = scattered(0, 30, 128)
    photons = np.r_[8000, np.full(29, 8000.0), 8000, 8000, 8000]
    photons[[2, 3]] = 60_000, 1000
    xy = np.vstack([xy, xy[0] + (2.4, 0), xy[1] + (0, 3.7), (2.1, 60)])
    targets = find_targets(filmed(moving(xy[None], photons), size=128, corner_light=1.0)[0])
    why = targets.set_aside[KDTree(targets.xy).query(xy)[1]]
    assert {why[0], why[1]} <= {"elongated", "too close"}
    assert list(why[[2, 3, -1]]) == ["aggregate", "faint", "at the edge"]
    assert targets.usable.sum() == (why[4:30] == "").sum() == 26
    assert "1 aggregate, 1 at the edge" in targets.tally()


@pytest.mark.parametrize(
    "picture",
    [
        lambda: filmed([])[0],
        lambda: filmed([], background=1.5)[0],
        lambda: filmed([], dark_rows=30)[0],
        lambda: gaussian_filter(filmed([], size=160)[0].astype(float), 1.0),
        lambda: filmed([], 64, background=3, camera="scmos", gain=2.1),
        lambda: np.zeros((64, 64)),
        lambda: np.full((64, 64), np.nan),
        lambda: np.ones((3, 3)),
    ],
    ids=["noise", "few photons", "dark part", "smoothed", "sCMOS", "blank", "NaN", "tiny"],
)
def test_an_empty_picture_is_refused(picture):
    with pytest.raises(InputError, match="no targets were found in the targets' picture"):
        find_targets(picture())


def test_a_target_is_lost_at_its_last_step_and_not_at_a_blink():
    xy, light = scattered(1), np.ones((80, 16))
    light[20:, 0] = light[79:, 1] = light[30:50, 2] = light[10:60, 3] = light[70:, 3] = 0
    light[15:, 4], light[55:, 4] = 0.45, 0
    targets = find_targets(filmed(moving(np.tile(xy, (80, 1, 1)), 1200 * light.ravel()), 80))
    lost = targets.lost[KDTree(targets.xy).query(xy)[1]]
    np.testing.assert_array_equal(lost, [21, 80, np.nan, 71, 56, *[np.nan] * 11])


def test_controls_are_clear_of_the_spots_and_stay_among_them():
    xy = scattered(2, 100, 256, 23)
    xy = xy[xy[:, 0] < 150]
    targets = find_targets(filmed(moving(xy[None], 5000), size=256)[0])
    controls = place_controls(targets)
    assert len(controls) == 20
    assert KDTree(xy).query(controls)[0].min() > 9 < KDTree(controls).query(controls, [2])[0].min()
    assert controls[:, 0].max() < xy[:, 0].max()
    assert np.hypot(*(controls.mean(0) - xy.mean(0))) < 30
