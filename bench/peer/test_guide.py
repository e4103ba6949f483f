import numpy as np
import pytest
import xarray as xr

from bench.peer.guide import tapqir_guide
from harness.tapqir_fit import tapqir_arrays

IMAGE = ("aoi", "frame", "channel")


@pytest.fixture(scope="module")
def fitted():
    return tapqir_arrays()


@pytest.fixture
def posterior(fitted):
    guide = {name.removeprefix("guide/"): values for name, values in fitted.items()}
    spots = {
        "p_present": guide["m_probs"],
        "height": guide["h_loc"],
        "height_shape": guide["h_loc"] * guide["h_beta"],
        "width": guide["w_mean"],
        "width_size": guide["w_size"],
        "x": guide["x_mean"],
        "y": guide["y_mean"],
        "position_size": guide["size"],
    }
    variables = {name: ((*IMAGE, "spot"), np.moveaxis(v, 0, -1)) for name, v in spots.items()}
    variables |= {
        "background": (IMAGE, guide["b_loc"]),
        "background_shape": (IMAGE, guide["b_loc"] * guide["b_beta"]),
        "background_mean": (("aoi", "channel"), guide["background_mean_loc"][:, 0]),
        "background_sd": (("aoi", "channel"), guide["background_std_loc"][:, 0]),
        "gain": guide["gain_loc"],
        "gain_shape": guide["gain_loc"] * guide["gain_beta"],
        "lamda": ("channel", guide["lamda_loc"]),
        "lamda_shape": ("channel", guide["lamda_loc"] * guide["lamda_beta"]),
        "pi": ("channel", guide["pi_mean"][:, 1], {"low": 0, "high": 1}),
        "pi_size": ("channel", guide["pi_size"][:, 0]),
        "proximity": ((), guide["proximity_loc"], {"low": 0, "high": 15 / 12**0.5}),
        "proximity_size": guide["proximity_size"],
    }
    return xr.Dataset(variables, {"on_target": ("aoi", fitted["on_target"])}).copy(deep=True)


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4, 5], [3, 0, 4, 1, 5, 2]])
def test_tapqirs_own_fit_comes_back_with_on_target_aois_first(fitted, posterior, rows):
    guide = tapqir_guide(posterior.isel(aoi=rows))
    assert set(guide) == {name for name in fitted if name.startswith("guide/")}
    for name, values in guide.items():
        np.testing.assert_allclose(values, fitted[name], rtol=1e-12, strict=True, err_msg=name)


def test_a_masked_aoi_gets_valid_numbers_and_leaves_the_rest(fitted, posterior):
    for variable in posterior.data_vars.values():
        if "aoi" in variable.dims:
            variable[1] = np.nan
    guide = tapqir_guide(posterior)
    assert all(np.isfinite(values).all() for values in guide.values())
    assert (guide["guide/size"][:, 1] > 2).all()
    np.testing.assert_array_equal(guide["guide/h_loc"][:, 2:], fitted["guide/h_loc"][:, 2:])
