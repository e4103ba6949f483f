"""Each channel's and each pixel's camera, from dark frames or from the movie alone."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spotfuse
from spotfuse import InputError
from spotfuse.data.camera.survey import Survey
from spotfuse.results.diagnostics import compare
from spotfuse.results.summary import classification

SMALL = {"size": 96, "targets": 14, "controls": 4, "frames": 160}


@cache
def filmed(scene, **changes):
    return spotfuse.film(scene, 1, **SMALL | changes)


def extracted(film, **changes):
    given = {k: v for k, v in film.extraction.items() if k not in ("offset_box", "dark_movie")}
    return spotfuse.extract(**given | changes)


def mcc(film, fit, channel=0):
    calls = fit.posterior["call"].values[film.on_target, :, channel]
    return classification(calls, film.bound[..., 0] >= 0.5)["mcc"]


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.floats(-3, 3), st.floats(-50, 500), st.floats(0, 2), st.integers(0, 99))
def test_the_line_gives_the_gain_and_the_offset_in_any_units(log_gain, offset, read, seed):
    random, gain = np.random.default_rng(seed), 10**log_gain
    photons = random.poisson(random.uniform(5, 50, (20, 1, 1, 1, 1)), (20, 40, 1, 14, 14))
    images = gain * (offset + photons + read * random.standard_normal(photons.shape))
    data = spotfuse.Dataset(images, np.full((20, 40, 1, 2), 6.5), np.ones(20))
    known = Survey(data).calibration()
    assert known.gain[0] == pytest.approx(gain, rel=0.06) and known.estimated[0]
    assert data.offset.mean / gain == pytest.approx(offset - read**2, abs=1.5)
    assert not known.window


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.floats(0.7, 1.5), st.floats(4, 5.3), st.integers(0, 99))
def test_very_bright_spots_are_not_taken_for_noise(width, log_height, seed):
    sizes = {"aois": 4, "controls": 2, "frames": 150, "pi": 0.3}
    data = spotfuse.simulate(**sizes, width=width, height=10**log_height, gain=7, seed=seed)
    (noise,) = Survey(data).noises()
    assert not noise.estimated and noise.gain == pytest.approx(7, rel=0.1)


def test_a_dark_movies_maps_follow_the_crops_and_survive_a_file(tmp_path):
    film = filmed("scmos", drift=3.0)
    data = extracted(film, dark_movie=film.dark_movie, gain_map=film._sensor.gain)
    (x, y), (i, j) = data.corners[5, -1, 0], data.window_places()[5, -1, 0]
    true = film._sensor.offset, film._sensor.read**2, film._sensor.gain / film.scene.gain
    for found, chip, error in zip(data.pixel_maps(), true, (0.01, 0.2, 0.01), strict=True):
        ratios = found[5, 0, j : j + 14, i : i + 14] / chip[y : y + 14, x : x + 14]
        assert np.quantile(abs(ratios - 1), 0.9) < error
    spotfuse.save(data, tmp_path)
    assert spotfuse.load(tmp_path).fingerprint() == data.fingerprint()
    np.testing.assert_array_equal(
        spotfuse.load(tmp_path, slice(4, 6)).pixel_gain, data.pixel_gain[4:6]
    )

    fit = spotfuse.fit(data)
    assert mcc(film, fit) > 0.88 and not fit.doubts and not fit.posterior.attrs["excluded_upset"]
    assert fit.posterior["gain"].item() == pytest.approx(2.1, rel=0.05)
    fit.save(tmp_path / "fit", data)
    seen = compare(spotfuse.load_fit(tmp_path / "fit").posterior, data, 5, np.arange(160), 0)
    assert np.nanstd(seen.residual) == pytest.approx(1, abs=0.05)
    streamed = spotfuse.fit(data, memory=12e6)
    np.testing.assert_allclose(
        streamed.posterior["p_specific"], fit.posterior["p_specific"], atol=0.02
    )


@pytest.mark.parametrize("source", ["none", "constant", "another chip"])
def test_the_fixed_pattern_comes_from_the_movie(source):
    film = filmed("scmos", drift=3.0)
    options = {
        "constant": {"offset": 100},
        "another chip": {"dark_movie": film.dark_movie[:, ::-1, ::-1]},
    }
    data = extracted(film, **options.get(source, {}))
    known = Survey(data).calibration()
    found, true = known.apply(data).maps, extracted(film, dark_movie=film.dark_movie)
    inner = (..., slice(3, -3), slice(3, -3))
    for name, least in (("pixel_offset", 0.7), ("pixel_variance", 0.9)):
        maps = [
            each[inner] - each[inner].mean((2, 3), keepdims=True)
            for each in (found[name], getattr(true, name))
        ]
        assert np.corrcoef(*map(np.ravel, maps))[0, 1] > least


def test_a_camera_whose_pixels_are_alike_keeps_its_histogram():
    film = filmed("bright")
    data = extracted(film, dark_movie=film.dark_movie)
    assert data.pixel_maps() is None and Survey(data).calibration() is None


def test_each_channel_has_its_own_offset_and_gain(tmp_path):
    cameras = [
        {"gain": 7, "offset": 500},
        {"gain": 60, "offset": 100, "background": 1500, "height": 3e4},
    ]
    parts = [spotfuse.simulate(4, 2, 100, seed=seed, **each) for seed, each in enumerate(cameras)]
    images, xy = (np.concatenate([getattr(p, name) for p in parts], 2) for name in ("images", "xy"))
    spotfuse.save(spotfuse.Dataset(images, xy, parts[0].on_target, [500, 100]), tmp_path)
    fit = spotfuse.fit(data := spotfuse.load(tmp_path))
    found = fit.posterior
    np.testing.assert_allclose(found["gain"], [7, 60], rtol=0.03)
    np.testing.assert_allclose(found["background"].mean(("aoi", "frame")), [150, 1500], rtol=0.02)
    np.testing.assert_allclose(found["height_prior_mean"], [3000, 3e4], rtol=0.05)
    assert (found["call"] == np.concatenate([p.labels for p in parts], 2)).mean() > 0.99
    assert not fit.doubts and fit.summary().loc["offset[channel1]", "mean"] == 100
    spotfuse.export(fit, tmp_path / "tapqir", data)
    with pytest.raises(InputError, match="cosmos has one offset, but the channels' are 500, 100"):
        spotfuse.fit(data, model="cosmos")


def photon_counts(film):
    return np.random.default_rng(0).poisson((film.movie.clip(500) - 500) / 25)


@pytest.mark.filterwarnings("ignore::spotfuse.extraction.ExtractionWarning")
@pytest.mark.parametrize(
    ("scene", "change", "offset", "doubts"),
    [
        (
            {"background": 4},
            lambda f: f.movie + np.random.default_rng(0).normal(0, 150, f.movie.shape),
            500,
            [],
        ),
        ({"background": 0.2, "photons": 40, "gain": 25.0}, photon_counts, 0, []),
        ({}, lambda f: f.movie - np.median(f.movie, 0), 0, None),
        ({}, lambda f: f.movie, 0, ["offset"]),
    ],
    ids=["noisy camera", "photon counts", "background subtracted", "offset too low"],
)
def test_pixels_that_one_histogram_cannot_explain(scene, change, offset, doubts):
    film = filmed("bright", **scene)
    fit = spotfuse.fit(extracted(film, movie=change(film), offset=offset))
    assert mcc(film, fit) > 0.9
    assert doubts is None or [doubt.kind for doubt in fit.doubts] == doubts


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pixel_offset": torch.ones(2, 1, 5, 5)}, r"needs \(2, 1, 14, 14\)"),
        ({"pixel_gain": torch.zeros(2, 1, 14, 14)}, "pixel_gain must be finite and positive"),
        ({"corners": torch.full((2, 3, 1, 2), 0.5)}, "corners must be whole"),
    ],
)
def test_bad_maps_are_refused(changes, cause):
    data = spotfuse.simulate(1, 1, 3)
    with pytest.raises(InputError, match=cause):
        spotfuse.Dataset(data.images, data.xy, data.on_target, 90, **changes)


def test_a_gain_map_of_another_size_is_refused():
    with pytest.raises(InputError, match="one picture of the movie's size"):
        extracted(filmed("bright"), gain_map=np.ones((20, 20)))
