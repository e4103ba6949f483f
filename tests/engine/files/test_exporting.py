import json

import numpy as np
import pandas as pd
import pytest
import torch
from fitted import tapqir_posterior
from scipy.io import loadmat

from harness.tapqir_fit import tapqir_data
from spotfuse import InputError, export, load, save
from spotfuse.files import save_posterior, write_tapqir_data

ORDER = [3, 0, 4, 1, 5, 2]  # controls interleaved with the targets


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    clock = {"times": np.arange(200.0)[:, None] / 2, "start_time": [3_600_000_001.0]}
    data = tapqir_data(mask=[1, 0, 1, 1, 1, 1], **clock)
    posterior = tapqir_posterior(data)
    arrays = {
        name: getattr(data, name).numpy()[ORDER] for name in ("images", "xy", "on_target", "mask")
    }
    mixed = tapqir_data(**arrays, labels=data.labels[ORDER], aoi_numbers=np.add(ORDER, 1), **clock)
    shuffled = posterior.isel(aoi=ORDER).assign_attrs(fingerprint=mixed.fingerprint())
    export(shuffled, folder, mixed, matlab=True)
    return folder, data, posterior


def test_data_comes_back_with_targets_first_and_an_exact_clock(exported):
    folder, data, _ = exported
    loaded = load(folder)
    assert loaded.fingerprint() == data.fingerprint()
    for name in ("labels", "times", "start_time"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(data, name))
    stored = torch.load(folder / "data.tpqr", weights_only=False)
    types = [stored[key].dtype for key in ("images", "xy", "offset_samples", "offset_weights")]
    assert types == [torch.int64, torch.float64, torch.int32, torch.float32]
    assert stored["labels"].shape == (3, 200, 1)


def test_parameters_have_the_keys_and_shapes_of_tapqir(exported):
    folder, _, posterior = exported
    params = torch.load(folder / "cosmos_params.tpqr", weights_only=True)
    image, spot = (6, 200, 1), (2, 6, 200, 1)
    shapes = {"gain": (), "proximity": (), "lamda": (1,), "pi": (1, 2), "background": image}
    for name, shape in (shapes | dict.fromkeys(["height", "width", "x", "y"], spot)).items():
        mean, lower, upper = (params[name][key] for key in ("Mean", "LL", "UL"))
        assert mean.shape == lower.shape == upper.shape == shape and mean.dtype == torch.float64
        assert not (lower > upper).any()
    assert params["m_probs"].shape == params["theta_probs"].shape == spot
    assert params["chi2"]["values"].shape == params["z_map"].shape == image
    np.testing.assert_array_equal(params["p_specific"], posterior["p_specific"])
    np.testing.assert_array_equal(params["x"]["LL"][1], posterior["x_lower"].sel(spot=2))
    np.testing.assert_allclose(params["z_probs"].sum(-1)[:, 0, 0], [1, 1, 1, 0, 0, 0])
    assert params["pi"]["Mean"][0, 1] == posterior["pi"].item()
    assert params["ttb"][3] == 1500 and params["time1"] == 3_600_000_001
    matlab = loadmat(folder / "cosmos_params.mat")
    assert set(params) <= set(matlab)
    np.testing.assert_array_equal(matlab["height"]["Mean"][0, 0], params["height"]["Mean"])


def test_a_masked_aoi_has_no_probabilities_and_enters_no_score(exported):
    folder, data, posterior = exported
    params = torch.load(folder / "cosmos_params.tpqr")
    assert params["p_specific"][1].isnan().all() and not params["z_map"][1].any()
    summary = pd.read_csv(folder / "cosmos_summary.csv", index_col=0)
    assert list(summary) == ["Mean", "95% LL", "95% UL"]
    assert list(summary.index[:6]) == ["gain", "proximity", "lamda", "pi", "SNR_0", "MCC"]
    assert json.loads(summary["Mean"]["pi"])[0][1] == posterior["pi"].item()
    counts = summary["Mean"][["TP", "FN", "TN", "FP"]].astype(int)
    assert counts.sum() == 400 and counts[:2].sum() == data.labels[[0, 2]].sum()


def test_the_tidy_table_has_a_row_for_each_image(exported):
    folder, _, posterior = exported
    table = pd.read_csv(folder / "p_specific.csv").set_index(["aoi", "frame"]).sort_index()
    assert list(table) == ["channel", "on_target", "time", "p_specific", "log_odds", "call"]
    expected = posterior["p_specific"].values.ravel()
    np.testing.assert_array_equal(table["p_specific"].astype("float32"), expected)
    assert table.loc[(3, 5), ["on_target", "time"]].tolist() == [1, 2.0]


def test_intervals_other_than_95_percent_are_named(tmp_path):
    export(tapqir_posterior(level=0.68), tmp_path)
    assert (tmp_path / "cosmos_summary.csv").read_text().startswith(",Mean,68% LL,68% UL\n")


def test_a_dead_pixel_gets_an_offset_bin_in_tapqir_only(tmp_path):
    data = tapqir_data()
    data.images.numpy()[0, 0, 0, 0, 0] = 40
    write_tapqir_data(data, tmp_path)
    offset = load(tmp_path).offset
    assert offset.values.tolist() == [39, 90] and offset.mean == pytest.approx(90, abs=1e-4)
    assert data.offset.values.tolist() == [90]


def test_a_fit_finds_its_data_and_refuses_any_other(tmp_path):
    data = tapqir_data()
    save(data, tmp_path / "movie.nc")
    posterior = tapqir_posterior(data.excluding([2]), data_path=str(tmp_path / "movie.nc"))
    save_posterior(posterior, tmp_path / "fit" / "fit.nc")
    export(tmp_path / "fit", tmp_path / "a")
    assert load(tmp_path / "a").mask.tolist() == [True, False, True, True, True, True]
    data.images.numpy()[0, 0, 0, 0, 0] += 1
    with pytest.raises(InputError, match="not the data that were fitted"):
        export(tmp_path / "fit", tmp_path / "b", data)
    assert not (tmp_path / "b").exists()


def test_a_tapqir_folder_keeps_its_own_data_and_results(tmp_path):
    write_tapqir_data(tapqir_data(), tmp_path)
    before, posterior = (tmp_path / "data.tpqr").read_bytes(), tapqir_posterior(load(tmp_path))
    (tmp_path / "cosmos_summary.csv").write_text("Tapqir's")
    with pytest.raises(InputError, match=r"cosmos_summary.csv already exists"):
        export(posterior, tmp_path, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert len(export(posterior, tmp_path, tmp_path, overwrite=True)) == 3
    with pytest.raises(InputError, match="replace itself"):
        export(tmp_path, tmp_path, overwrite=True)
    assert (tmp_path / "data.tpqr").read_bytes() == before
