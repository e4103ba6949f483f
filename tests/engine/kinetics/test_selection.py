"""Which frames and AOIs count."""

import numpy as np
import pytest
from binding_records import chain_states, noisy_ratios, posterior

import spotfuse
from spotfuse import Fit, InputError, kinetics, load_fit
from spotfuse.files import save_posterior
from spotfuse.files.aoi_lists import read_rejected, set_rejected
from spotfuse.kinetics.start import find_start


def seen(states, seed=0, **options):
    return posterior(noisy_ratios(np.random.default_rng(seed), states, 6.0), **options)


def states_of(seed, aois=60, frames=300, kon=0.02, koff=0.1, **options):
    return chain_states(np.random.default_rng(seed), aois, frames, kon, koff, **options)


def late(states, frames):
    return np.pad(states, ((0, 0), (frames, 0)))


def test_time_starts_when_the_binder_arrives():
    source = seen(late(states_of(0, 200), 80))
    table = kinetics.rates(source)
    assert abs(table.attrs["start_frame"] - 82) <= 1 and "Time starts" in table.attrs["notes"][0]
    assert table["mean"]["kon"] == pytest.approx(0.02, rel=0.08)
    given = kinetics.rates(source, start_frame=10, end_frame=200)
    assert given.attrs == given.attrs | {"start_frame": 10, "notes": []}
    np.testing.assert_allclose(
        given, kinetics.rates(source.sel(frame=slice(10, 200)), start_frame=10)
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_binder_that_was_there_all_along_gets_no_start(seed):
    random = np.random.default_rng(seed)
    kon, koff = 10 ** random.uniform(-3.5, -0.5, 2)
    aois, settled = random.integers(3, 300), seed % 2 * kon / (kon + koff)
    bound = states_of(seed, aois, 300, kon, koff, starts_bound=settled).astype(float)
    bound[0, 150:] = np.arange(150) % 2  # dirt that lands late, and flickers
    stray = random.random(bound.shape) < np.where(
        np.arange(300) < 100, 0.01, 0.01 + 0.2 * (kon > 0.01)
    )
    stray[:, 200] = True  # a flash
    assert find_start(bound, None) == 0
    assert find_start(bound, np.dstack([bound, stray])) == 0


def test_nonspecific_spots_place_the_start_even_if_binding_is_slow_or_soon_over():
    slow, stray = late(states_of(1, kon=5e-4), 40), late(states_of(2, kon=0.1, koff=0.3), 39)
    assert find_start(slow * 1.0, np.dstack([slow, np.pad(stray, ((0, 0), (0, 1)))]) * 1.0) == 40
    assert find_start(late(states_of(3, kon=0.3, koff=0), 5) * 1.0, None) == 6


def test_a_record_ends_when_its_target_is_lost(tmp_path):
    random = np.random.default_rng(4)
    lost = np.ceil(random.exponential(200, 300))
    source = seen(
        states_of(4, 300, kon=0.02, koff=0.01) & (np.arange(1, 301) < lost[:, None] - 0.5)
    )
    lost[lost > 300] = np.nan
    rows = "".join(f"{aoi};{frame:g}\n" for aoi, frame in enumerate(lost, 1)).replace("nan", "")
    (tmp_path / "lost.csv").write_text("AOI;Lost frame\n" + rows)
    found = source.assign_coords(lost=("aoi", lost))
    table = kinetics.rates(found)
    np.testing.assert_allclose(table["mean"], [0.02, 0.01], rtol=0.12)
    np.testing.assert_array_equal(table, kinetics.rates(source, lost=tmp_path / "lost.csv"))

    found, last = found.isel(aoi=slice(20)), np.nan_to_num(lost[:20] - 2, nan=300)
    bound = kinetics.state_probabilities(found, exponentials=1)
    np.testing.assert_array_equal(bound.count(["frame", "channel"]), last.clip(0))
    final = kinetics.dwell_intervals(found, 1, exponentials=1).groupby("aoi").last()
    assert final["last_frame"].tolist() == last[last > 0].tolist() and (final["code"] >= 2).all()


def test_excluded_and_rejected_aois_apply_without_a_refit(tmp_path):
    source = seen(states_of(5, 8))
    fit = Fit(source.assign(p_specific=source["log_odds"] > 0))
    save_posterior(fit.posterior, tmp_path / "fit.nc")
    for aoi, rejected in ((2, True), (5, True), (5, False), (2, True)):
        set_rejected(tmp_path, aoi, rejected)
    assert read_rejected(tmp_path) == [2]
    for form in (tmp_path, load_fit(tmp_path)):
        table = kinetics.rates(form, exclude=[7])
        np.testing.assert_array_equal(table, kinetics.rates(source.drop_sel(aoi=[2, 7])))
        assert "rejected.csv: AOIs 2, 7." in table.attrs["notes"][0]


def test_a_few_odd_aois_are_not_the_population():
    states = states_of(6, 70, 400)
    states[:3], states[3:5] = states_of(7, 3, 400, 0.5, 0.6), True
    source = seen(states)
    table, dwells = kinetics.rates(source), kinetics.dwell_times(source, exponentials=2)
    np.testing.assert_allclose(table["mean"], [0.02, 0.1], rtol=0.1)
    assert [note.partition(": ")[2] for note in table.attrs["notes"]] == [
        "AOIs 1, 2, 3.",
        "AOIs 4, 5.",
    ]
    assert kinetics.rates(source, keep_outliers=True)["mean"]["kon"] > 0.025
    assert kinetics.state_probabilities(source, exponentials=1).notnull().all()
    kept = kinetics.dwell_times(source.drop_sel(aoi=[4, 5]), exponentials=2, keep_outliers=True)
    for each in (dwells, kept):
        assert each.query("preferred").index.unique("exponentials").tolist() == [1]
    assert any("only a few AOIs" in note for note in kept.attrs["notes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_frame": 0}, "start frame must be from 1 to 9"),
        ({"start_frame": 6, "end_frame": 5}, "no frame from 6 to 5"),
        ({"exclude": [3]}, "cannot exclude AOI 3"),
        ({"exclude": [1, 2]}, "no usable on-target AOI"),
        ({"lost": {4: 2}}, "a loss is given for AOI 4"),
        ({"lost": {1: 2, 2: 3}, "start_frame": 5}, "no usable on-target AOI"),
    ],
)
def test_bad_selections_are_named(options, message):
    with pytest.raises(InputError, match=message):
        kinetics.rates(posterior(np.zeros((2, 9))), **options)


def test_rejections_outlast_a_refit_of_the_same_aois_only(tmp_path):
    data, other = (spotfuse.simulate(2, 1, 10, seed=seed) for seed in (0, 1))
    spotfuse.fit(data, passes=3).save(tmp_path)
    (tmp_path / "rejected.csv").write_text("aoi\n2\n")
    spotfuse.fit(data.excluding([1]), passes=3).save(tmp_path, overwrite=True)
    assert (tmp_path / "rejected.csv").exists()
    spotfuse.fit(other, passes=3).save(tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("rejected*")] == ["rejected.earlier-1.csv"]
