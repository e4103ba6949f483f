"""False events on the bare surface, which the controls measure."""

from pathlib import Path

import numpy as np
import pytest
from binding_records import chain_states, noisy_ratios, scored_posterior

import spotfuse
from spotfuse import kinetics

KON, KOFF, FALSE_RATE = 0.01, 0.1, 0.005
NOT_DETECTED = "no specific binding detected"


def surface(seed, kon, aois=100, controls=100, false_rate=FALSE_RATE):
    random = np.random.default_rng(seed)
    states = chain_states(random, aois + controls, 250, false_rate, KOFF)
    states[:aois] = chain_states(random, aois, 250, kon + false_rate, KOFF)
    on_target = np.arange(len(states)) < aois
    return scored_posterior(noisy_ratios(random, states), on_target=on_target)


def said(table, words):
    return any(words in note for note in table.attrs["notes"])


def assert_nothing_binds(table, limit):
    assert table.loc["kon", "mean"] == table.loc["kon", "lower"] == 0
    assert 0 < table.loc["kon", "upper"] < limit
    assert table.loc["koff"].isna().all()
    assert said(table, NOT_DETECTED)


def test_events_as_frequent_as_the_controls_are_not_binding():
    source = surface(0, KON)
    table = kinetics.rates(source)
    np.testing.assert_allclose(table["mean"], [KON, KOFF], rtol=0.15)
    assert table.attrs["notes"] == []

    alone = kinetics.rates(source.isel(aoi=slice(100)))
    assert alone.loc["kon", "mean"] == pytest.approx(KON + FALSE_RATE, rel=0.1)
    assert said(alone, "With no control AOIs")


def test_controls_give_kns_and_appear_in_no_other_result():
    source = surface(1, KON, aois=150, controls=350, false_rate=0.002)
    table = kinetics.first_binding(source)
    np.testing.assert_allclose(table["mean"].iloc[:2], [KON, 0.002], rtol=0.25)
    assert table.loc["active_fraction", "upper"] > 0.9
    few = source.isel(aoi=slice(140, 160))
    assert kinetics.state_probabilities(few, exponentials=1)[10:].isnull().all()
    assert kinetics.sample_paths(few, 1, exponentials=1).sizes["aoi"] == 10


@pytest.mark.parametrize("false_rate", [0, FALSE_RATE])
def test_targets_that_behave_as_the_controls_do_get_an_upper_limit(false_rate):
    source = surface(2, 0, aois=40, controls=40, false_rate=false_rate)
    assert_nothing_binds(kinetics.rates(source), limit=FALSE_RATE)
    dwells = kinetics.dwell_times(source).xs("k1", level="parameter")
    for table in (dwells, kinetics.first_binding(source).iloc[:3]):
        assert table["mean"].isna().all() and said(table, NOT_DETECTED)


def test_intervals_cover_beside_false_events():
    tables = [kinetics.rates(surface(seed, KON, 30, 30)) for seed in range(20)]
    hits = [(table["lower"] <= [KON, KOFF]) & (table["upper"] >= [KON, KOFF]) for table in tables]
    assert (np.mean(hits, axis=0) >= 0.85).all()


@pytest.mark.parametrize("controls", [0, 4])
def test_a_movie_in_which_nothing_binds_says_so(controls):
    fit = spotfuse.fit(spotfuse.simulate(6, controls, 200, pi=0, lamda=0.3), "cpu")
    table = kinetics.rates(fit)
    assert_nothing_binds(table, limit=0.05)
    assert said(table, "With no control AOIs") == (not controls)


def test_a_fit_of_format_1_gives_kinetics_and_says_what_they_include(tmp_path):
    kept = Path(__file__).parents[2] / "data" / "fit_v1.nc"
    tables = kinetics.write_report(kept, tmp_path, plots=False)
    assert tables["states"]["p_bound"].between(0, 1).sum() == 3
    assert said(kinetics.rates(kept), "include false events")
