from dataclasses import asdict

import numpy as np
import pytest
import torch
from fitted import ideal_posterior, tapqir_posterior

from harness.tapqir_fit import tapqir_data
from spotfuse import Fit, Offset, fit, simulate
from spotfuse.data import camera_offset
from spotfuse.model import Priors
from spotfuse.plots import diagnose
from spotfuse.results.diagnostics import find_problems


def small(**settings):
    return simulate(**{"aois": 4, "controls": 2, "frames": 150, "pi": 0.3} | settings)


def findings(data, **options):
    return diagnose(Fit(ideal_posterior(data, **options)), data)


def kinds(data, **options):
    return [finding.kind for finding in findings(data, **options)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"offset": camera_offset(), "background": 25, "height": 1000},
        {"gain": 45, "background": 300, "height": 12000, "height_cv": 0.5},
        {"lamda": 2, "spots": 4, "side": 20},
        {"pi": 0, "lamda": 0},
        {"pi": 1, "controls": 0, "spots": 1, "side": 5, "width": 1.0},
        {"aois": 1, "controls": 0, "frames": 1},
        {"proximity": 1.5},
    ],
)
def test_clean_data_raise_no_alarm(settings):
    assert kinds(small(**settings)) == []


def test_stuck_and_dead_pixels_raise_no_alarm():
    data = small(lamda=1)
    data.images.numpy()[0, :, 0, 2, 3] = 65535
    data.images.numpy()[1, :, 0, 7, 7] = 0
    assert kinds(data) == []


def test_unconverged():
    assert kinds(small(), converged=False) == ["convergence"]


@pytest.mark.parametrize(
    ("width", "kind", "setting"), [(0.7, "narrow", "width_min"), (2.4, "wide", "width_max")]
)
def test_widths_at_a_limit(width, kind, setting):
    (finding,) = findings(small(width=width))
    assert finding.kind == f"{kind} spots" and setting in finding.advice


def test_heights_past_the_prior_unless_it_is_learned():
    data = small(height=50000)
    (finding,) = findings(data)
    assert finding.kind == "bright spots" and "about 50,000" in finding.advice
    learned = ideal_posterior(data).assign(height_prior_mean=("channel", [5e4]))
    assert diagnose(Fit(learned), data) == []


def test_targets_in_the_wrong_place():
    data = small()
    data.xy = data.xy + torch.tensor([0.6, 0.0])
    data.truth["x"] -= 0.6
    data.truth["x"] = data.truth["x"].clip(-7.49)
    (finding,) = findings(data)
    assert finding.kind == "shift" and "by -0.6" in finding.headline
    adaptive = {"model": "adaptive", "spots": None, "priors": asdict(Priors())}
    assert kinds(data, settings=adaptive) == []


def test_noise_that_the_gain_does_not_explain():
    data = small()
    data.truth["gain"] = 4.0
    (finding,) = findings(data)
    assert finding.kind == "noise" and "background its variance is 1.7" in finding.headline


def test_a_wrong_offset_shows_even_though_the_gain_absorbs_it():
    data = small(offset=240, height=9000)
    # With an offset 150 too low the background doubles, and half the gain gives it the same noise.
    data.offset = Offset([90])
    data.truth["background"] += 150
    data.truth["gain"] = 3.5
    (finding,) = findings(data)
    assert finding.kind == "noise" and "in the spots" in finding.headline


def test_an_interpolated_movie():
    data = small(pi=0, lamda=0)
    pixels = data.images.numpy()
    pixels[...] = 0.8 * pixels + 0.2 * np.roll(pixels, 1, -1)
    data.truth["gain"] = 7 * (0.8**2 + 0.2**2)
    assert "correlation" in kinds(data)


def test_more_spots_than_the_fit_allows():
    data = small(spots=3, lamda=1, pi=0)
    # A fit gives its slots to spots that exist, so put those first.
    order = np.argsort(-data.truth["m"].values, axis=-1)
    for name in ("m", "x", "y"):
        data.truth[name].values = np.take_along_axis(data.truth[name].values, order, -1)
    (finding,) = findings(data, spots=2)
    assert finding.kind == "crowding" and "more than 2 spots" in finding.headline
    share = float(finding.headline.split()[1].rstrip("%")) / 100
    assert share == pytest.approx(float(data.truth["m"][..., 2].mean()), rel=0.3)


def test_the_corner_spots_that_tapqir_missed():
    (finding,) = diagnose(Fit(tapqir_posterior()), tapqir_data())
    assert finding.kind == "missed light"


def test_a_finding_names_its_channel_and_ignores_masked_aois():
    width = np.full((6, 1, 2), 1.4)
    width[:3, :, 1] = 2.4
    data = small(channels=2, width=width)
    assert [(f.kind, f.channel) for f in findings(data)] == [("wide spots", "channel1")]
    assert kinds(data.excluding([1, 2, 3])) == []


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({}, {"model": "cosmos"}, []),
        ({"width": 0.6}, {"model": "cosmos"}, ["narrow spots"]),
        ({"spots": 4, "lamda": 1}, {"model": "cosmos"}, ["crowding"]),
        ({"width": 0.6, "height": 50000}, {}, []),
        ({"spots": 4, "lamda": 1}, {}, []),
        ({"spots": 4, "lamda": 1}, {"spots": 2}, ["crowding"]),
        ({}, {"priors": {"height_std": 500}}, ["bright spots"]),
    ],
)
def test_real_fits_record_their_doubts(settings, options, expected):
    data = small(**settings)
    result = fit(data, device="cpu", **options)
    assert [finding.kind for finding in result.doubts] == expected
    assert result.doubts == diagnose(result, data) == find_problems(result.posterior, data)
    assert all(finding.headline in repr(result) for finding in result.doubts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("excluded", [[], [1]], ids=["one image", "a shard with no AOI in use"])
def test_next_to_no_images_can_be_checked(excluded):
    data = small(aois=1, controls=1, frames=1, side=5).excluding(excluded)
    assert find_problems(ideal_posterior(data).isel(aoi=[0]), data) == []
