"""Frames in which the whole field changes, on movies drawn from physics."""

from functools import cache

import numpy as np
import pytest
import torch

import spotfuse
from spotfuse import kinetics
from spotfuse.data.upsets import features, find_upsets
from spotfuse.kernels import Offset
from spotfuse.model.camera import Camera

SMALL = {"size": 112, "frames": 150, "targets": 24, "controls": 6}
SLOW = {"kon": (0.005,), "koff": (0.005,)}


@cache
def filmed(seed=0, **changes):
    return spotfuse.film("bright", seed, **SMALL | changes)


def extracted(film, movie):
    return spotfuse.extract(**film.extraction | {"movie": movie})


def upsets(film, movie, **options):
    frames = spotfuse.Fitter(
        extracted(film, movie), model="cosmos", **options
    ).workload.upset_frames
    return (np.asarray(frames) - 1).tolist()


def without_spots():
    return filmed(kon=(0.0,), nonspecific=0.0).movie


@pytest.mark.parametrize(
    "changes", [{}, SLOW, {"photons": 110}, {"koff": (0.6,)}, {"start": 50}], ids=str
)
def test_a_clean_movie_keeps_every_frame(changes):
    assert upsets(filmed(**changes), filmed(**changes).movie) == []


def test_spots_that_were_never_there_do_not_vanish():
    for seed in range(20):
        data = spotfuse.simulate(pi=0, lamda=0.01, seed=seed)
        usable, camera = torch.ones(500, 1, dtype=torch.bool), Camera(data.offset)
        aois = [features(each, usable, camera) for each in data.images]
        assert not find_upsets(aois, 500, 1).any()


@pytest.mark.parametrize("photons", [0.02, 0.1, 0.2, 0.5, 2])
def test_counted_photons_are_no_change_of_light(photons):
    images = np.random.default_rng(0).poisson(photons, (18 * 160, 1, 14, 14))
    camera, usable = Camera(Offset(-1e-3)), torch.ones(160, 1, dtype=torch.bool)
    aois = [features(each, usable, camera) for each in torch.tensor(images).split(160)]
    assert not find_upsets(aois, 160, 1).any()


@pytest.mark.parametrize("frames", [range(70, 80), range(20, 21), range(100, 125)], ids=str)
def test_lost_focus(frames):
    movie = filmed(**SLOW).movie.copy()
    movie[frames] = without_spots()[frames]
    assert upsets(filmed(**SLOW), movie) == list(frames)


@pytest.mark.parametrize("factor", [0.3, 1.6])
def test_a_change_of_light_is_left_out_unless_it_lasts(factor):
    movie = filmed().movie.copy()
    changed = (500 + factor * (movie - 500.0)).astype(movie.dtype)
    movie[40:44], movie[100:] = changed[40:44], changed[100:]
    assert upsets(filmed(), movie) == [40, 41, 42, 43]


@pytest.mark.parametrize("kon", [0.005, 0.05])
def test_a_wash_survives(kon):
    before, after = filmed(**SLOW), filmed(kon=(kon,), koff=(0.005,), start=75)
    assert upsets(before, np.concatenate([before.movie[:75], after.movie[75:]])) == []


def test_stray_frames_stay_out_of_the_offset():
    film = filmed()
    movie = film.movie.copy()
    movie[0], movie[40], movie[60:66] = 0, 0, movie[60:66] + 80
    clean, found = (extracted(film, each).offset for each in (film.movie, movie))
    assert found.mean == pytest.approx(clean.mean, abs=0.1)
    assert found.variance == pytest.approx(clean.variance, rel=0.02)


def test_lost_focus_ends_no_dwell():
    film = filmed(**SLOW)
    movie = film.movie.copy()
    movie[70:80] = without_spots()[70:80]
    fit = spotfuse.fit(extracted(film, movie))
    assert fit.posterior["p_specific"][:, 70:80].isnull().all()
    assert fit.posterior.attrs["excluded_upset"] == 10 * len(film.listed)
    assert kinetics.rates(fit)["mean"]["koff"] == pytest.approx(film.koff[0], rel=0.25)


@pytest.mark.parametrize("model", ["adaptive", "cosmos"])
def test_a_blank_channel_has_no_estimates(model, tmp_path):
    data = spotfuse.simulate(aois=3, controls=1, frames=50, channels=2)
    images = data.images.numpy().copy()
    images[:, :, 0] = 90
    fit = spotfuse.fit(spotfuse.Dataset(images, data.xy, data.on_target, 90), model=model)
    fit.save(tmp_path / "fit")
    for name in ("pi", "pi_lower", "lamda"):
        assert spotfuse.load_fit(tmp_path / "fit").posterior[name].isnull().values.tolist() == [
            1,
            0,
        ]
