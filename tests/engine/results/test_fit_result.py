import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from fitted import tapqir_factors, tapqir_posterior
from scipy import special, stats

import spotfuse
from harness.tapqir_fit import tapqir_arrays, tapqir_data
from spotfuse import Fit, InputError, load_fit, simulate
from spotfuse.model.cosmos.model import THETA_DRAWS
from spotfuse.results import GlobalFactor, coordinates, join_coordinates
from spotfuse.results.summary import classification


@pytest.fixture(scope="module")
def fit():
    return Fit(tapqir_posterior())


@pytest.mark.parametrize("name", ["gain", "proximity", "pi", "lamda"])
def test_global_intervals_are_tapqirs(fit, name):
    np.testing.assert_allclose(fit.summary().loc[name], tapqir_arrays()[name], rtol=1e-6)
    stored, original = GlobalFactor.read(fit.posterior, name), tapqir_factors()[name]
    assert vars(stored) == vars(original)


def test_every_variable_is_described(fit):
    assert all("long_name" in v.attrs for v in fit.posterior.variables.values())
    assert fit.posterior["height_lower"].dims == ("aoi", "frame", "channel", "spot")
    assert fit.posterior["height_lower"].attrs["units"] == "counts"
    assert fit.posterior["gain"].dims == () and fit.posterior["pi"].dims == ("channel",)


def test_prior_log_odds_is_the_logit_of_the_mean_of_pis_draws():
    posterior = spotfuse.fit(tapqir_data(), "cpu", model="cosmos", passes=20).posterior
    pi = stats.beta(*np.ravel(GlobalFactor.read(posterior, "pi").beta_concentrations()))
    found = special.expit(posterior["prior_log_odds"].item())
    assert found == pytest.approx(pi.mean(), abs=4 * pi.std() / THETA_DRAWS**0.5)


def test_another_level_equals_a_summary_made_at_that_level():
    data = tapqir_data().excluding([2])
    fit = Fit(tapqir_posterior(data))
    before = fit.posterior.copy(deep=True)
    narrow = fit.at_level(0.68)
    xr.testing.assert_identical(narrow.posterior, tapqir_posterior(data, level=0.68))
    xr.testing.assert_identical(fit.posterior, before)
    assert np.shares_memory(narrow.posterior["height"].values, fit.posterior["height"].values)
    assert "68% lower" in repr(narrow)


def test_summary_scores_the_calls(fit):
    summary = fit.summary()["mean"]
    calls, truth = tapqir_arrays()["p_specific"][:3] > 0.5, tapqir_arrays()["true_z"]
    assert summary["mcc"] == pytest.approx(np.corrcoef(calls.ravel(), truth.ravel())[0, 1])
    assert summary["true_positives"] == (calls & truth).sum()
    assert summary["true_negatives"] == (~calls & ~truth).sum()
    # The paper's SNR for height 3000, width 1.4, background 150 and gain 7.
    assert summary["snr"] == pytest.approx(3.76, rel=0.03)
    assert summary["chi2"] == pytest.approx(1, abs=0.03)


def test_scores_by_hand():
    calls = np.array([1, 1, 1, 0, 0, 0, 0, 0, np.nan, 1])
    labels = np.array([1, 1, 0, 1, 1, 0, 0, 0, 1, -1])
    assert list(classification(calls, labels).values()) == pytest.approx(
        [4 / np.sqrt(3 * 4 * 4 * 5), 2 / 3, 1 / 2, 2, 1, 2, 3]
    )
    assert np.isnan(classification(np.zeros(3), np.zeros(3))["mcc"])
    assert classification(np.zeros(3), -np.ones(3)) == {}


def test_masked_aois_and_controls_enter_no_statistic():
    clean = tapqir_data().excluding([1])
    images, labels = clean.images.numpy().copy(), clean.labels.copy()
    images[[0, 4]] *= 3
    labels[[0, 4]] = 1
    posterior = tapqir_posterior(tapqir_data(images=images, labels=labels).excluding([1]))
    pd.testing.assert_frame_equal(Fit(posterior).summary(), Fit(tapqir_posterior(clean)).summary())
    for name, variable in posterior.drop_vars("label").data_vars.items():
        assert "aoi" not in variable.dims or variable.sel(aoi=1).isnull().all(), name


def test_channels_get_rows_of_their_own(fit):
    both = fit.posterior.isel(channel=[0, 0]).assign_coords(channel=["red", "green"])
    both["call"][:, :, 1] = 0
    summary = Fit(both).summary()["mean"]
    assert list(summary.index[:4]) == ["gain", "proximity", "pi[red]", "pi[green]"]
    assert summary["recall[red]"] > 0.98 and summary["recall[green]"] == 0


def test_shards_join_to_the_whole():
    data = tapqir_data(aoi_numbers=[9, 4, 7, 1, 2, 3], times=np.arange(200.0)[:, None])
    shards = [coordinates(data.select(rows)) for rows in (slice(0, 2), slice(2, 6))]
    np.testing.assert_equal(join_coordinates(pickle.loads(pickle.dumps(shards))), coordinates(data))


def test_save_and_load(tmp_path):
    data = tapqir_data(times=np.arange(200.0)[:, None] / 4).excluding([5])
    extra = {"my/scale": torch.tensor(2.5), "table": torch.arange(6.0).reshape(2, 3).double()}
    fit = Fit(tapqir_posterior(data), extra)
    fit.save(tmp_path / "out", data)
    assert {p.name for p in (tmp_path / "out").iterdir()} == {
        ".spotfuse.json",
        "fit.nc",
        "summary.csv",
        "report.html",
    }
    loaded = load_fit(tmp_path / "out")
    loaded.posterior.attrs.pop("format_version", None)
    xr.testing.assert_identical(loaded.posterior, fit.posterior)
    torch.testing.assert_close(loaded.extra, extra, rtol=0, atol=0)
    assert (loaded.elbo, loaded.passes, loaded.converged) == (fit.elbo, 300, True)
    assert repr(loaded.at_level(0.5)) == repr(fit.at_level(0.5))
    table = pd.read_csv(tmp_path / "out" / "summary.csv", index_col=0)
    pd.testing.assert_frame_equal(table, fit.summary())


def test_nothing_is_replaced_unasked_and_no_stale_report_stays(fit, tmp_path):
    fit.save(tmp_path, tapqir_data())
    with pytest.raises(InputError, match=r"fit\.nc already exists"):
        fit.at_level(0.5).save(tmp_path)
    assert load_fit(tmp_path).level == 0.95
    fit.at_level(0.5).save(tmp_path, overwrite=True)
    assert load_fit(tmp_path).level == 0.5 and not (tmp_path / "report.html").exists()


def test_a_failed_save_leaves_the_old_result(fit, tmp_path):
    fit.save(tmp_path, tapqir_data())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="not the data that were fitted"):
        fit.at_level(0.5).save(tmp_path, tapqir_data(offset=80), overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_limits_that_differ_by_channel_survive_a_file(tmp_path):
    data = simulate(aois=2, controls=1, frames=30, channels=2, background=[100, 900])
    fit = spotfuse.fit(data, device="cpu", model="cosmos", height_prior="learned", passes=5)
    fit.save(tmp_path, data)
    again = load_fit(tmp_path).at_level(0.5).at_level(0.95)
    assert "height_prior_mean[channel1]" in again.summary().index
    xr.testing.assert_equal(again.posterior, fit.posterior)
