import numpy as np
import pytest
from fields import filmed, moving, scattered, small

import spotfuse
from harness.places import rms
from spotfuse import InputError
from spotfuse.extraction import find_drift

TIME = np.arange(64.0)[:, None]


@pytest.mark.parametrize(
    "path",
    [
        0 * TIME * (1, 1),
        TIME * (0.15, -0.1),
        (TIME > 28) * (7.0, -4.0),
        np.sin(TIME / 6) * (1, 0.5),
    ],
    ids=["still", "steady", "jump", "swing"],
)
@pytest.mark.parametrize("count", [2, 16])
def test_the_stage_is_followed(path, count):
    movie = filmed(moving(scattered(0, count) + path[:, None], 20_000 / count), 64)
    drift = find_drift(movie)
    np.testing.assert_array_equal(drift[:, 0], np.arange(1, 65))
    assert rms(drift[:, 1:] - path) < 0.1


@pytest.mark.parametrize(("speed", "spread"), [(0.4, 0.0), (0.4, 0.3), (0.2, 0.3), (1.0, 0.1)])
@pytest.mark.parametrize("stage", [0.0, 0.03])
def test_molecules_that_move_are_not_followed_though_most_do(speed, spread, stage):
    xy, path = scattered(1, 36, 128), TIME * (stage, 0)
    speeds = speed * np.random.default_rng(0).normal(1, spread, 36) * (np.arange(36) >= 9)
    places = xy + path[:, None] + TIME[:, None] * np.outer(speeds, (0, 1))
    assert rms(find_drift(filmed(moving(places), 64, size=128))[:, 1:] - path) < 0.1


def test_binders_that_come_and_go_show_the_drift():
    assert rms(find_drift(small().movie)[:, 1:] - small().drift) < 0.1


@pytest.mark.parametrize(("scene", "drift"), [("faint", 0.0), ("dim", 0.0), ("dim", 6.0)])
def test_a_few_dim_binders_lead_the_drift_nowhere_by_chance(scene, drift):
    """Their likeliest path alone goes astray by pixels in about one such movie of five."""
    errors = []
    for seed in range(100, 110):
        film = spotfuse.film(scene, seed, size=96, targets=14, controls=0, frames=160, drift=drift)
        data = spotfuse.extract(film.movie, film.listed, axes="TCYX", offset=500)
        path = (data.corners + data.xy.numpy())[0, :, 0]
        errors.append(rms(path - path[0] - film.drift))
    assert max(errors) < (1.5 if drift else 0.01)


def test_warm_pixels_do_not_hold_dim_spots_back():
    path = TIME * (0.06, 0.03)
    spots = moving(scattered(2) + path[:, None], 70)
    movie = filmed(spots, 64, background=3, camera="scmos", gain=2.1)
    movie[:, 5:90:9, 5:90:9] += 60
    assert rms(find_drift(movie)[:, 1:] - path) < 0.2


def test_a_movie_of_noise_has_no_drift_to_show():
    with pytest.raises(InputError, match="too few molecules stay"):
        find_drift(filmed([], 20))
