"""Light that leaks between channels is learned, and not taken for binding."""

from functools import cache

import numpy as np
import pytest

import spotfuse
from spotfuse import InputError, kinetics
from spotfuse.cli.parsing import parse_shares
from spotfuse.data.camera.survey import Survey

SMALL = {"size": 112, "targets": 24, "controls": 6, "frames": 200}


@cache
def filmed(scene="crosstalk", **changes):
    return spotfuse.film(scene, 2, **SMALL | changes)


def shares(film, **changes):
    return Survey(spotfuse.extract(**film.extraction | changes)).calibration().shares


def test_independent_binders_do_not_seem_to_recruit_each_other(tmp_path):
    film = filmed(recruitment=1.0, kon=(0.02, 0.02))
    data = spotfuse.extract(**film.extraction, channels=["green", "red"])
    spotfuse.fit(data).save(tmp_path, data)
    fit = spotfuse.load_fit(tmp_path)
    found = fit.posterior["crosstalk"]
    assert found.dims == ("dye", "channel")
    np.testing.assert_allclose(found, film.scene.bleed, atol=0.025)
    mean, lower, upper = fit.at_level(0.99).summary().loc["crosstalk[green in red]"]
    assert lower < mean < upper and lower < 0.25 < upper < lower + 0.1
    assert (fit.posterior["call"][film.on_target] == (film.bound >= 0.5)).mean() > 0.98
    ratio = kinetics.joint_rates(fit).loc["red", "green", "kon_ratio"]
    assert ratio["lower"] < 1 < ratio["upper"] < 2.5


def test_recruitment_is_not_taken_for_crosstalk():
    np.testing.assert_array_equal(shares(filmed("two-dyes")), np.eye(2))


def test_a_second_camera_may_be_mirrored_shifted_and_of_another_gain():
    film = filmed(recruitment=1.0, kon=(0.02, 0.02))
    given, size = film.extraction, film.scene.size
    second = (film.movie[:, 1, :, ::-1] - 400.0) / 5
    aois = [given["aois"], given["aois"] | {"x": size - 1 - given["aois"]["x"]}]
    changes = {"movie": [film.movie[:, 0], second], "aois": aois, "axes": "TYX", "offset_box": None}
    np.testing.assert_allclose(
        shares(film, **changes, offset=[500, 20]), film.scene.bleed, atol=0.025
    )


def test_separate_exposures_learn_none():
    film = filmed(recruitment=1.0, kon=(0.02, 0.02))
    in_turn = film.movie.reshape(-1, *film.movie.shape[2:])
    changes = {"movie": in_turn, "axes": "TYX", "stride": 2, "frame_interval": None}
    np.testing.assert_array_equal(shares(film, **changes), np.eye(2))


def test_three_dyes():
    bleed = ((0.8, 0.15, 0.05), (0.1, 0.7, 0.2), (0.0, 0.1, 0.9))
    film = filmed(kon=(0.02, 0.005, 0.01), koff=(0.05, 0.1, 0.1), bleed=bleed)
    np.testing.assert_allclose(shares(film), bleed, atol=0.03)


def test_a_user_can_fix_it_or_turn_it_off():
    data = spotfuse.simulate(2, 1, 20, channels=2)
    for text, expected in (("3,1/0,1", [[0.75, 0.25], [0, 1]]), ("None", np.eye(2))):
        found = spotfuse.fit(data, crosstalk=parse_shares(text, "--crosstalk"), passes=6).posterior
        np.testing.assert_allclose(
            [found["crosstalk_lower"], found["crosstalk_upper"]], [expected] * 2, atol=1e-4
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"crosstalk": [[1, 0]]}, "square table"),
        ({"crosstalk": [[1, -0.1], [0, 1]]}, "square table"),
        ({"crosstalk": [[0.5, 0.5], [0.5, 0.5]]}, "cannot be told apart"),
        ({"crosstalk": np.eye(3)}, "each of the 2 dyes"),
        ({"crosstalk": np.eye(2), "model": "cosmos"}, "belongs to the adaptive"),
    ],
)
def test_bad_shares_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        spotfuse.fit(spotfuse.simulate(1, 1, 5, channels=2), **options)
