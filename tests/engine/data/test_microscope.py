"""Movies drawn from physics agree with their own truth."""

import numpy as np
import pytest

import spotfuse

SMALL = {"size": 80, "frames": 60, "targets": 8, "controls": 2}


def test_a_seed_gives_one_film():
    first, again, other = (spotfuse.film("dim", seed, **SMALL) for seed in (1, 1, 2))
    assert again.beads.shape == again.dark_movie[:2].shape == again.target_movie[:2].shape
    assert np.array_equal(first.movie, again.movie) and not np.array_equal(first.movie, other.movie)


@pytest.mark.parametrize("drift", [0.0, 4.0])
def test_a_bound_frame_holds_one_dyes_photons_at_the_target(drift):
    even = {"corner_light": 1.0, "nonspecific": 0.0, "molecule_cv": 0.0, "spacing": 14.0}
    film = spotfuse.film(**SMALL | even | {"size": 110}, kon=(0.1,), drift=drift)
    data = spotfuse.extract(**film.extraction)
    photons = (data.images.numpy()[:8].sum((-2, -1)) - 196 * data.offset.mean) / film.scene.gain
    slope, intercept = np.polyfit(film.bound.ravel(), photons.ravel(), 1)
    assert slope == pytest.approx(450, rel=0.08) and intercept == pytest.approx(196 * 40, rel=0.01)


def test_the_realised_rates_are_near_the_scenes():
    film = spotfuse.film()
    np.testing.assert_allclose([film.kon, film.koff], [[0.02], [0.1]], rtol=0.15)


@pytest.mark.parametrize(("asked", "cause"), [({"scene": "x"}, "bright"), ({"size": 40}, "fit")])
def test_an_impossible_scene_is_refused(asked, cause):
    with pytest.raises(spotfuse.InputError, match=cause):
        spotfuse.film(**asked)
