import numpy as np
import pytest
from binding_records import certain_ratios, chain_states, noisy_ratios, posterior

from spotfuse import InputError, kinetics
from spotfuse.kinetics.dwells import DwellFits
from spotfuse.kinetics.paths import draw_paths, interval_table, survival_curve
from spotfuse.kinetics.records import read_records


def two_lifetimes(random, aois, frames):
    states = chain_states(random, aois, frames, 0.03, [0.3, 0.03], [0.7, 0.3])
    return posterior(noisy_ratios(random, states))


def preferred(table, state):
    rows = table.loc[state]
    return rows[rows["preferred"]].droplevel("exponentials")


def test_two_bound_lifetimes_are_found_and_recovered():
    table = kinetics.dwell_times(two_lifetimes(np.random.default_rng(0), 300, 1000))
    expected = {"k1": 0.3, "k2": 0.03, "weight1": 0.7, "weight2": 0.3}
    assert preferred(table, "bound")["mean"].to_dict() == pytest.approx(expected, rel=0.1)
    unbound = preferred(table, "unbound")["mean"].to_dict()
    assert unbound == pytest.approx({"k1": 0.03, "weight1": 1}, rel=0.05)
    assert table.loc[("bound", 1, "k1"), "delta_bic"] > 100


@pytest.mark.slow
def test_three_bound_lifetimes_are_found():
    random = np.random.default_rng(1)
    states = chain_states(random, 250, 2000, 0.1, [0.5, 0.07, 0.008], [0.55, 0.3, 0.15])
    fit = preferred(kinetics.dwell_times(posterior(noisy_ratios(random, states, 4))), "bound")
    np.testing.assert_allclose(fit["mean"], [0.5, 0.07, 0.008, 0.55, 0.3, 0.15], rtol=0.15)


@pytest.mark.slow
def test_intervals_of_two_lifetimes_cover():
    random, truth, hits = np.random.default_rng(2), [0.3, 0.03, 0.7, 0.3], []
    for _ in range(60):
        fit = kinetics.dwell_times(two_lifetimes(random, 32, 500), exponentials=2).loc["bound", 2]
        hits.append((fit["lower"] <= truth) & (fit["upper"] >= truth))
    assert (np.mean(hits, axis=0) >= 0.85).all()


def test_dwells_longer_than_the_record_are_not_shortened():
    random = np.random.default_rng(3)
    states = chain_states(random, 2000, 60, 0.02, 0.01, starts_bound=0.5)
    fit = preferred(kinetics.dwell_times(posterior(noisy_ratios(random, states))), "bound")
    assert fit["mean"].to_dict() == pytest.approx({"k1": 0.01, "weight1": 1}, rel=0.12)


def test_no_complete_dwell_gets_a_plain_answer():
    states = np.arange(50) >= np.array([10, 20, 30])[:, None]
    table = kinetics.dwell_times(posterior(certain_ratios(states)))
    assert table.loc[("bound", 1, "k1"), "mean"] == 0
    assert table.loc[("unbound", 1, "k1"), "mean"] == pytest.approx(3.5 / 61, rel=1e-2)
    assert (
        "No bound dwell was seen to end, so koff has only an upper limit." in table.attrs["notes"]
    )


def test_smoothing_beats_single_frames_and_paths_agree_with_it():
    random = np.random.default_rng(4)
    states = chain_states(random, 6, 400, 0.02, 0.1)
    log_ratio = noisy_ratios(random, states, separation=2)
    source = posterior(log_ratio, mask=np.arange(6) != 5)
    smoothed = kinetics.state_probabilities(source)
    assert smoothed.dims == ("aoi", "frame", "channel")
    assert smoothed.sel(aoi=6).isnull().all()
    smoothed = smoothed.values[:5, :, 0]
    alone = log_ratio[:5] + np.log(0.02 / 0.1) > 0
    assert ((smoothed > 0.5) != states[:5]).sum() < 0.6 * (alone != states[:5]).sum()

    paths = kinetics.sample_paths(source, 1000).values[..., 0]
    assert np.abs(paths.mean(axis=0) - smoothed).max() < 0.08
    releases = (paths[..., :-1] > paths[..., 1:]).sum() / paths[..., :-1].sum()
    assert releases == pytest.approx(kinetics.rates(source).loc["koff", "mean"], rel=0.03)


def test_paths_follow_the_seed():
    source = two_lifetimes(np.random.default_rng(5), 4, 200)
    first, again, other = (kinetics.sample_paths(source, 3, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)
    intervals = kinetics.dwell_intervals(source, 3, seed=1)
    np.testing.assert_array_equal(
        np.repeat(intervals.bound, intervals.frames), first.values.ravel()
    )


def test_intervals_carry_imscroll_codes():
    states = np.array([[0, 0, 1, 0, 1, 1], [1, 0, 0, 1, 1, 0], [0] * 6, [1] * 6]) == 1
    frames = np.array([11, 12, 13, 14, 17, 18])
    table = kinetics.dwell_intervals(posterior(certain_ratios(states), frames, frames / 2), 1)
    assert table["code"].tolist() == [-2, 1, 0, 3, -3, 0, 1, 2, 2, 3]
    assert table["aoi"].tolist() == [1, 1, 1, 1, 2, 2, 2, 2, 3, 4]
    assert table["first_frame"].tolist()[:4] == [11, 13, 14, 17]
    assert table["last_frame"].tolist()[:4] == [12, 13, 14, 18]
    assert table["frames"].tolist()[:4] == [2, 1, 3, 2]
    assert table["seconds"].tolist()[:4] == [1, 0.5, 1.5, 1]


@pytest.mark.parametrize("unit", ["frame", "second"])
def test_the_plotted_fit_follows_the_sampled_runs(unit):
    source = two_lifetimes(np.random.default_rng(6), 100, 400)
    source.coords["time"] = (("frame", "channel"), np.arange(400)[:, None] / 4)
    [records] = read_records(source, unit=unit)
    fits = DwellFits(records, 2)
    seen = survival_curve(interval_table(draw_paths(fits.best, 10, 0), records), records, 1)
    fitted = fits.survival(1, np.round(seen.index / records.clock.tick))[2]
    np.testing.assert_allclose(fitted, seen, atol=0.02)


@pytest.mark.parametrize(
    "options", [{"draws": 0}, {"draws": 10**9}, {"seed": -1}, {"exponentials": 4}], ids=str
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        kinetics.sample_paths(posterior(np.zeros((2, 3))), **options)
