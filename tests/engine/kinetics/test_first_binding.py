import numpy as np
import pytest
from binding_records import chain_states, noisy_ratios, posterior

from spotfuse import InputError, kinetics

KA, KNS, ACTIVE = 0.02, 0.001, 0.6


def binding_chance(is_active):
    return 1 - (1 - KA * is_active) * (1 - KNS)


def experiment(random, aois, koff=0.2, active=ACTIVE):
    kon = binding_chance(random.random(aois) < active)
    return noisy_ratios(random, chain_states(random, aois, 500, kon, koff))


@pytest.mark.parametrize(
    "koff", [0.2, pytest.param(0.0, marks=pytest.mark.slow)], ids=["rebinding", "irreversible"]
)
def test_active_fraction_is_recovered(koff):
    table = kinetics.first_binding(posterior(experiment(np.random.default_rng(0), 2000, koff)))
    assert table.loc["active_fraction", "mean"] == pytest.approx(ACTIVE, abs=0.04)
    assert table.loc["ka", "mean"] == pytest.approx(KA, rel=0.12)
    assert table.loc["kns", "mean"] == pytest.approx(KNS, rel=0.25)


def test_brief_first_events_count_when_there_are_two_lifetimes():
    random = np.random.default_rng(6)
    kon = binding_chance(random.random(2000) < ACTIVE)
    states = chain_states(random, 2000, 300, kon, [0.3, 0.03], [0.7, 0.3])
    table = kinetics.first_binding(posterior(noisy_ratios(random, states, separation=2)))
    assert table.loc["ka", "mean"] == pytest.approx(KA, rel=0.12)


@pytest.mark.slow
def test_what_follows_the_first_binding_need_not_resemble_it():
    random = np.random.default_rng(1)
    first = random.geometric(binding_chance(random.random(2000) < ACTIVE))
    later = chain_states(random, 2000, 500, 0.05, 0.2, starts_bound=1)
    since = np.arange(500) - first[:, None]
    states = (since >= 0) & np.take_along_axis(later, since.clip(0), axis=1)
    states[:200] = later[:200]  # bound from the start, and so no part of the wait
    table = kinetics.first_binding(posterior(noisy_ratios(random, states)))
    np.testing.assert_allclose(table["mean"], [KA, KNS, ACTIVE, 0.1], rtol=0.2)
    assert table.loc["active_fraction", "mean"] == pytest.approx(ACTIVE, abs=0.05)


@pytest.mark.slow
def test_intervals_cover():
    random, truth, hits = np.random.default_rng(2), [KA, KNS, ACTIVE], []
    for _ in range(50):
        table = kinetics.first_binding(posterior(experiment(random, 64))).iloc[:3]
        hits.append((table["lower"] <= truth) & (table["upper"] >= truth))
    assert (np.mean(hits, axis=0) >= 0.85).all()


@pytest.mark.slow
def test_only_controls_split_kns_from_ka_when_all_targets_are_active():
    random = np.random.default_rng(3)
    targets, controls = experiment(random, 500, active=1), experiment(random, 500, active=0)
    alone = kinetics.first_binding(posterior(targets))
    assert alone.loc["kns"].isna().all()
    assert alone.loc["ka", "mean"] == pytest.approx(KA + KNS, rel=0.15)
    assert "kns is unknown" in alone.attrs["notes"][0]

    both = posterior(np.vstack([targets, controls]))
    table = kinetics.first_binding(both, controls=range(501, 1001))
    np.testing.assert_allclose(table["mean"].iloc[:2], [KA, KNS], rtol=0.25)
    assert table.loc["active_fraction", "mean"] > 0.97


def test_rates_per_second_scale_with_the_clock():
    log_ratio = experiment(np.random.default_rng(4), 100)
    slow, fast = (
        kinetics.first_binding(posterior(log_ratio, times=np.arange(500) * step), unit="second")
        for step in (2.0, 0.5)
    )
    np.testing.assert_allclose(fast, slow.mul([4, 4, 1, 1], axis=0), rtol=1e-6)
    per_frame = kinetics.first_binding(posterior(log_ratio))
    # A little higher, for the events that come and go between two frames.
    assert 1 < 2 * slow.loc["ka", "mean"] / per_frame.loc["ka", "mean"] < 1.2


def test_no_events_gets_a_plain_answer():
    log_ratio = noisy_ratios(np.random.default_rng(5), np.zeros((20, 200)))
    table = kinetics.first_binding(posterior(log_ratio))
    assert table.iloc[:3].isna().all(axis=None)
    assert table.loc["initially_bound", "mean"] == 0
    assert table.attrs["notes"][0].startswith("No first binding was seen")


def test_a_control_without_likelihood_ratios_is_refused():
    with pytest.raises(InputError, match="AOI 2 was not fitted as on-target"):
        kinetics.first_binding(posterior(np.zeros((2, 5)), on_target=[True, False]), controls=[2])
