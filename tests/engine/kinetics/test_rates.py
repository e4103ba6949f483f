import itertools

import numpy as np
import pytest
from binding_records import certain_ratios, chain_states, noisy_ratios, posterior, scored_posterior
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.stats import beta

from spotfuse import InputError, kinetics
from spotfuse.kinetics.chains import ControlledChain, DwellChain, FirstBindingChain
from spotfuse.kinetics.fitting import ChainFit, evaluate
from spotfuse.kinetics.records import read_records


def covers(table, truth):
    return (table["lower"].to_numpy() <= truth) & (truth <= table["upper"].to_numpy())


@pytest.mark.parametrize("unit", ["frame", "second"])
@pytest.mark.parametrize(
    "chain",
    [DwellChain((1, 1)), DwellChain((2, 3)), FirstBindingChain(lasting=False), ControlledChain()],
    ids=lambda chain: f"{len(chain.prior)} parameters",
)
def test_recursion_equals_the_sum_over_every_path(chain, unit):
    random = np.random.default_rng(0)
    frames, times = np.array([1, 2, 5, 6, 8]), np.array([0, 1, 1.5, 2.5, 9])
    log_ratio = random.normal(0, 3, (2, 5))
    log_ratio[0, 2] = np.nan
    switch = np.float32(random.normal(0, 1, (2, 5))).astype(float)
    source = scored_posterior(log_ratio, switch, frames=frames, times=times)
    [records] = read_records(source, unit=unit)
    logits = random.normal(-0.5, 1, len(chain.prior))
    point = evaluate(records, chain, logits)
    fit = ChainFit(records, chain, point, converged=True)

    initial, leave, jump = chain.layout(fit.parameters)
    change = jump - np.eye(len(leave))
    if unit == "frame":
        step = np.eye(len(leave)) + leave[:, None] * change
        steps = [np.linalg.matrix_power(step, gap) for gap in np.diff(frames)]
    else:
        generator = -np.log1p(-leave)[:, None] * change / np.median(np.diff(times))
        steps = [expm(generator * gap) for gap in np.diff(times)]
    paths = np.array(list(itertools.product(range(len(leave)), repeat=5)))
    prior = initial[0, paths[:, 0]]
    for frame, step in enumerate(steps):
        prior = prior * step[paths[:, frame], paths[:, frame + 1]]
    bound = chain.is_bound[paths]
    joint = prior * np.exp(
        records.log_ratio @ bound.T + switch[:, 1:] @ (bound[:, 1:] != bound[:, :-1]).T
    )

    assert point.log_likelihood == pytest.approx(np.log(joint.sum(1)).sum(), abs=1e-9)
    expected = joint @ bound / joint.sum(1, keepdims=True)
    np.testing.assert_allclose(fit.bound_probability(), expected, atol=1e-9)
    nudges = 1e-5 * np.eye(len(logits))
    up, down = (
        np.array([evaluate(records, chain, logits + sign * row).log_density for row in nudges])
        for sign in (1, -1)
    )
    np.testing.assert_allclose(point.gradient, (up - down) / 2e-5, atol=1e-6)


def test_doubtful_frames_do_not_split_dwells():
    random = np.random.default_rng(1)
    states = chain_states(random, 200, 1000, 0.02, 0.2)
    table = kinetics.rates(posterior(noisy_ratios(random, states, separation=2)))
    assert list(table.index) == ["kon", "koff"]
    assert list(table.columns) == ["mean", "lower", "upper"]
    assert table.attrs == {"unit": "probability per frame", "notes": [], "start_frame": 1}
    np.testing.assert_allclose(table["mean"], [0.02, 0.2], rtol=0.08)


def test_certain_frames_give_the_jeffreys_interval():
    states = np.repeat([0, 1, 0, 1, 0], [10, 4, 20, 6, 11])[None] == 1
    table = kinetics.rates(posterior(certain_ratios(states)), level=0.9)
    for name, stays in (("kon", 38), ("koff", 8)):
        exact = beta(2.5, stays + 0.5)
        np.testing.assert_allclose(table.loc[name], [exact.mean(), *exact.interval(0.9)], rtol=5e-3)


@pytest.mark.parametrize("spread", [False, True], ids=["like molecules", "unlike molecules"])
def test_intervals_cover(spread):
    random = np.random.default_rng(2)
    hits = []
    for _ in range(100):
        kon = random.choice([0.01, 0.05], 12) if spread else 0.02
        states = chain_states(random, 12, 400, kon, 0.2)
        # Each molecule counts for as long as it is unbound.
        pooled = np.average([0.01, 0.05], weights=[1 / 0.21, 1 / 0.25]) if spread else 0.02
        hits.append(covers(kinetics.rates(posterior(noisy_ratios(random, states))), [pooled, 0.2]))
    assert (np.mean(hits, axis=0) >= 0.85).all()


def test_gaps_in_frame_numbers_and_unusable_frames():
    random = np.random.default_rng(3)
    log_ratio = noisy_ratios(random, chain_states(random, 40, 600, 0.03, 0.1))
    kept = np.flatnonzero(random.random(600) < 0.5)
    kept = np.union1d(kept, [0])
    blanked = np.full_like(log_ratio, np.nan)
    blanked[:, kept] = log_ratio[:, kept]
    with_gaps = kinetics.rates(posterior(log_ratio[:, kept], frames=kept + 1))
    np.testing.assert_allclose(with_gaps, kinetics.rates(posterior(blanked)), rtol=1e-3)
    np.testing.assert_allclose(with_gaps["mean"], [0.03, 0.1], rtol=0.15)


def test_rates_per_second_follow_uneven_time_stamps():
    random = np.random.default_rng(4)
    kon, koff, tick = 0.2, 1.0, 0.02
    fine = chain_states(random, 150, 9000, kon * tick, koff * tick)
    seen = np.cumsum(np.r_[np.full(300, 5), np.full(150, 48)])  # 0.1 s, then about 1 s
    times = 1e9 + seen * tick + random.normal(0, 1e-4, len(seen))
    table = kinetics.rates(
        posterior(noisy_ratios(random, fine[:, seen]), times=times), unit="second"
    )
    assert table.attrs["unit"] == "rate per second"
    np.testing.assert_allclose(table["mean"], [kon, koff], rtol=0.08)


def test_controls_masked_aois_and_other_channels_are_left_out():
    random = np.random.default_rng(5)
    green, red = (noisy_ratios(random, chain_states(random, 9, 300, k, 0.2)) for k in (0.02, 0.1))
    both = np.stack([green, red], axis=-1)
    both[0] = -np.inf
    whole = posterior(both, on_target=np.arange(9) != 0, mask=np.arange(9) != 1)
    table = kinetics.rates(whole)
    np.testing.assert_array_equal(table.loc["green"], kinetics.rates(posterior(green[2:])))
    np.testing.assert_array_equal(table.loc["red"], kinetics.rates(posterior(red[2:])))
    np.testing.assert_array_equal(table.loc["red"], kinetics.rates(whole, channel="red"))
    np.testing.assert_array_equal(table.loc["red"], kinetics.rates(whole, channel=1))


@pytest.mark.parametrize(("bound", "zero", "unknown"), [(0, "kon", "koff"), (1, "koff", "kon")])
def test_one_level_throughout_gets_a_plain_answer(bound, zero, unknown):
    log_ratio = noisy_ratios(np.random.default_rng(6), np.full((20, 500), bound), separation=6)
    table = kinetics.rates(posterior(log_ratio))
    assert table.loc[unknown].isna().all()
    assert table.loc[zero, "mean"] == table.loc[zero, "lower"] == 0
    assert 1e-4 < table.loc[zero, "upper"] < 1e-3
    assert any(f"{unknown} is unknown" in note for note in table.attrs["notes"])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 3),
    st.lists(st.sampled_from([-np.inf, -8, -1, 0, 1, 8, np.inf, np.nan]), max_size=30),
    st.sampled_from(["frame", "second"]),
)
def test_any_short_record_gets_ordered_answers(aois, values, unit):
    log_ratio = np.tile([0.0, *values], (aois, 1))
    source = posterior(log_ratio, times=np.arange(log_ratio.shape[1]) * 0.5)
    unit = unit if values else "frame"
    for analysis in (kinetics.rates, kinetics.dwell_times, kinetics.first_binding):
        table = analysis(source, unit=unit).dropna()
        assert (table["lower"] >= 0).all()
        assert covers(table, table["mean"].to_numpy()).all()


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        ({}, {"unit": "second"}, "time stamps"),
        ({"times": np.array([0.0, 1, 1])}, {"unit": "second"}, "increase"),
        ({}, {"unit": "minute"}, "'frame' or 'second'"),
        ({}, {"level": 95}, "between 0 and 1"),
        ({}, {"channel": "blue"}, "the fit has green"),
        ({"frames": [3, 2, 1]}, {}, "increasing order"),
        ({"on_target": [False, False]}, {}, "no usable on-target"),
    ],
)
def test_bad_input_is_named(build, options, message):
    with pytest.raises(InputError, match=message):
        kinetics.rates(posterior(np.zeros((2, 3)), **build), **options)
