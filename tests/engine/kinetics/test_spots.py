"""What the fitted spots add: ranks, brightness and traces."""

import numpy as np
import pytest
from binding_records import chain_states, posterior

from spotfuse import InputError, fit, kinetics, simulate

AOIS, FRAMES, ONE_DYE = 60, 300, 1000


def with_spots(seed, two_dyes=0.0):
    """A posterior under uneven light, and each image's true number of dyes."""
    random, shape = np.random.default_rng(seed), (AOIS, FRAMES, 1, 2)
    bound = chain_states(random, AOIS, FRAMES, 0.02, 0.1)
    dwell = np.diff(bound, prepend=False).cumsum().reshape(bound.shape)
    dyes = bound * (1 + (random.random(dwell.max() + 1) < two_dyes)[dwell])
    light = np.geomspace(0.5, 2, AOIS)[:, None, None]
    specific, x, y = np.zeros(shape), *random.normal(0, 0.2, (2, *shape))
    specific[..., 0, 0], height = bound, np.full(shape, 1.0)
    x[..., 1], y[..., 1] = random.uniform(-7, 7, (2, *shape[:3]))
    height[..., 0] = light * random.gamma(50 * dyes.clip(1), ONE_DYE / 50)[..., None]
    present = specific + [0, 1] * (random.random(shape) < 0.2)
    spots = {"p_theta": specific, "p_present": present, "x": x, "y": y, "height": height}
    dims = ("aoi", "frame", "channel", "spot")
    source = posterior(np.where(bound, 20.0, -20.0)).assign(
        {n: (dims, v) for n, v in spots.items()}
    )
    source["width"] = dims, np.full(shape, 1.3)
    source["background"] = dims[:3], np.broadcast_to(100 * light, shape[:3])
    return source, dyes


@pytest.mark.parametrize("two_dyes", [0, 0.25, 0.7])
def test_dyes_are_counted_whatever_the_light(two_dyes):
    source, dyes = with_spots(0, two_dyes)
    table = kinetics.brightness(source)
    assert table.attrs["one_dye"] == pytest.approx(ONE_DYE, rel=0.05)
    assert table.attrs["two_dyes"] == pytest.approx(two_dyes, abs=0.06)
    assert (table["dyes"] == dyes[dyes > 0]).mean() > 0.97


def test_dyes_are_counted_from_a_real_fit():
    two = (np.random.default_rng(3).random((20, 6, 1)) < 0.3).repeat(40, 1)
    data = simulate(18, 2, 240, height=2500 * (1.0 + two), height_cv=0.15, kon=0.03, koff=0.1)
    table = kinetics.brightness(fit(data))
    true = two[table["aoi"] - 1, table["frame"] - 1, 0]
    assert table.attrs["two_dyes"] == pytest.approx(true.mean(), abs=0.05)
    assert (table["dyes"] == 1 + true).mean() > 0.93


def test_each_fault_is_ranked_and_named():
    source, _ = with_spots(1)
    source["x"][10, :, 0, 0] += 1.5
    source["y"][20, :, 0, 0] *= 5
    source["height"][30] *= 2
    for name, value in (("x", 3), ("y", 1), ("p_present", 1)):
        source[name][40, :100, 0, 1] = value
    source["log_odds"][50, ::4] = 20
    table = kinetics.rank_aois(source)
    faults = {11: "off centre", 21: "moves", 31: "bright", 41: "close neighbour"}
    assert table["fault"][:5].to_dict() == faults | {51: "many switches"}
    assert table.index[~table["counted"]].tolist() == [51]


def test_traces_are_written_as_tmaven_reads_them(tmp_path):
    source, dyes = with_spots(2)
    options = {"start_frame": 11, "exclude": [1], "lost": {3: 102}}
    kinetics.write_report(
        source.isel(aoi=slice(6)), tmp_path, exponentials=1, plots=False, **options
    )
    traces, limits = (
        np.load(tmp_path / "tmaven_traces.npy"),
        np.loadtxt(tmp_path / "tmaven_limits.txt"),
    )
    assert traces.shape == (5, FRAMES, 1) and limits[:2].tolist() == [
        [0, 10, 300, 2],
        [0, 10, 100, 3],
    ]
    np.testing.assert_array_equal(traces[0, 10:, 0] > 0, dyes[1, 10:])


def test_a_posterior_without_spots_is_refused():
    with pytest.raises(InputError, match="its spots are unknown"):
        kinetics.brightness(posterior(np.zeros((2, 5))))
