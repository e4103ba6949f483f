import numpy as np
import pandas as pd
import pytest
from binding_records import chain_states, noisy_ratios, posterior, scored_posterior

import spotfuse
from spotfuse import kinetics
from spotfuse.errors import InputError


def two_dyes(seed, targets=100, **changes):
    """(aoi, frame, dye) bool, from the microscope's molecules."""
    return spotfuse.film("two-dyes", seed, targets=targets, spacing=1, **changes).bound >= 0.5


def seen(states, seed=0):
    return noisy_ratios(np.random.default_rng(seed), states, 5.0)


def covers(row, truth):
    return row["lower"] <= truth <= row["upper"]


def test_recruitment_and_order():
    states = two_dyes(0)
    table = kinetics.joint_rates(posterior(seen(states)), level=0.99)
    red, green = table.xs(("red", "green")), table.xs(("green", "red"))
    truths = {"kon_without": 0.005, "kon_with": 0.05, "kon_ratio": 10, "koff_ratio": 1}
    assert all(covers(red.loc[name], truth) for name, truth in truths.items())
    assert covers(green.loc["kon_ratio"], 1) and covers(green.loc["leaves_first"], 1 / 3)
    assert covers(green.loc["co_occupancy"], states.all(-1).mean())
    assert green["mean"]["arrives_first"] > 0.85
    order = green["mean"][["arrives_first", "arrive_together"]].sum() + red["mean"]["arrives_first"]
    assert order == pytest.approx(1)
    assert table.attrs["unit"] == "rate per frame"


def test_the_order_of_the_channels_does_not_matter():
    source = posterior(seen(two_dyes(1, targets=30)))
    tables = [kinetics.joint_rates(each) for each in (source, source.isel(channel=[1, 0]))]
    np.testing.assert_allclose(*(table.sort_index() for table in tables), rtol=0.02, atol=1e-4)


def test_false_events_do_not_dilute_the_ratio():
    random, states = np.random.default_rng(2), two_dyes(2)
    false = np.stack([chain_states(random, 200, 400, 0.01, 0.3) for _ in range(2)], -1)
    ratios = seen(np.vstack([states, np.zeros_like(states)]) | false)
    source = scored_posterior(ratios, on_target=np.arange(200) < 100)
    ratio = ("red", "green", "kon_ratio")
    assert covers(kinetics.joint_rates(source).loc[ratio], 10)
    assert kinetics.joint_rates(source.isel(aoi=slice(100))).loc[ratio]["upper"] < 6


def test_inactive_targets_are_not_recruitment():
    states = two_dyes(3, recruitment=1.0, kon=(0.02, 0.02))
    states[40:] = False
    ratios = kinetics.joint_rates(posterior(seen(states))).xs("kon_ratio", level="parameter")
    assert all(covers(row, 1) for _, row in ratios.iterrows())


def test_a_complex_comes_and_goes_as_one():
    table = kinetics.joint_rates(posterior(seen(two_dyes(4, targets=20)[..., [0, 0]], 1)))
    assert (table.xs(("red", "green"))["mean"][["arrive_together", "leave_together"]] > 0.9).all()


def test_dyes_that_exclude_each_other_have_no_rates_out_of_both():
    taken = chain_states(np.random.default_rng(5), 30, 400, 0.04, 0.1)
    binding = np.diff(taken, prepend=False).cumsum() * 7 % 5  # a dye for each dwell
    states = taken[..., None] & ((binding.reshape(taken.shape) < 2)[..., None] == [True, False])
    table = kinetics.joint_rates(posterior(np.where(states, 30.0, -30.0)))
    red = table.xs(("red", "green"))
    assert red["upper"]["kon_ratio"] < 0.3 and red["mean"]["co_occupancy"] == 0
    assert np.isnan(red["mean"]["koff_with"]) and "both dyes" in table.attrs["notes"][0]


def test_the_report_has_every_pair_and_explains_a_dye_that_never_binds(tmp_path):
    states = np.dstack([two_dyes(6, targets=10), np.zeros((10, 400), bool)])
    tables = kinetics.write_report(posterior(seen(states)), tmp_path, exponentials=1)
    joint = pd.read_csv(tmp_path / "joint_rates.csv")
    with_blue = (joint[["dye", "other"]] == "blue").any(axis=1)
    assert with_blue.sum() == 2 * (~with_blue).sum()
    assert (joint["mean"].isna() == with_blue).all()
    assert tables["notes"]["note"].str.contains("detected in blue").sum() == 2
    assert [path.name for path in tmp_path.glob("joint*.png")] == ["joint_rates-1-2.png"]


def test_one_dye_is_refused():
    with pytest.raises(InputError, match="two or more channels"):
        kinetics.joint_rates(posterior(np.zeros((2, 5))))
