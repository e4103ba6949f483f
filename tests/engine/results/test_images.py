import numpy as np
import pytest
import torch
from fitted import tapqir_theta_log_probs
from scipy import stats

from harness.tapqir_fit import WIDTH_LIMITS, tapqir_arrays, tapqir_guide, tapqir_image_guide
from spotfuse.kernels import ImageGuide, Offset
from spotfuse.model import Camera
from spotfuse.results import summarise_images

GAIN = 7.14
OFFSET = Offset([90])


def inputs():
    return {
        "images": torch.tensor(tapqir_arrays()["images"]),
        "xy": torch.tensor(tapqir_arrays()["xy"]),
        "usable": torch.ones(6, 200, 1, dtype=torch.bool),
        "guide": tapqir_guide(),
        "theta_log_probs": tapqir_theta_log_probs(tapqir_image_guide()),
    }


def summarise(tensors, offset=OFFSET):
    return summarise_images(**tensors, camera=Camera(offset, GAIN), width_limits=WIDTH_LIMITS)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def test_probabilities_and_calls_are_tapqirs():
    found, expected = summarise(inputs()), tapqir_arrays()["p_specific"]
    assert np.abs(found["p_specific"][..., 0].numpy() - expected).mean() < 1e-3
    np.testing.assert_array_equal(found["call"][..., 0], expected > 0.5)
    np.testing.assert_allclose(found["p_theta"].sum(-1), found["p_specific"], atol=1e-6)
    present = np.moveaxis(tapqir_arrays()["guide/m_probs"], 0, -1)
    np.testing.assert_allclose(found["p_present"], present, rtol=1e-5, atol=1e-10)
    assert (found["log_odds"][3:] == -torch.inf).all() and (found["p_specific"][3:] == 0).all()
    assert {values.dtype for values in found.values()} == {torch.float32}
    assert sum(values.nbytes for values in found.values()) == 172 * 1200


def test_log_odds_outlast_saturated_probabilities():
    tensors = inputs()
    tensors["theta_log_probs"][0, :2, 0] = torch.tensor([[-300.0, 0, -400], [0, -200, -200]])
    found = summarise(tensors)
    assert found["log_odds"][0, :2, 0].tolist() == pytest.approx([300, -200 + np.log(2)])
    assert found["p_specific"][0, :2, 0].tolist() == [1, 0]


def test_each_interval_belongs_to_its_own_factor():
    found, guide = summarise(inputs()), ImageGuide(*(f.numpy() for f in tapqir_image_guide()))

    def beta(mean, size, low, high):
        share = (mean - low) / (high - low)
        return stats.beta(share * size, (1 - share) * size, low, high - low)

    def gamma(mean, shape):
        return stats.gamma(shape, scale=mean / shape)

    for name, exact in {
        "background": gamma(guide.background_mean, guide.background_shape),
        "height": gamma(guide.height_mean, guide.height_shape),
        "width": beta(guide.width_mean, guide.width_size, *WIDTH_LIMITS),
        "x": beta(guide.x_mean, guide.position_size, -7.5, 7.5),
        "y": beta(guide.y_mean, guide.position_size, -7.5, 7.5),
    }.items():
        ours = np.stack([found[name + end] for end in ("", "_lower", "_upper")])
        assert (np.abs(ours - [exact.mean(), *exact.interval(0.95)]) < 0.005 * exact.std()).all()


def test_chi2_and_snr_follow_their_definitions():
    tensors, offset = inputs(), Offset([70, 90, 104], [1, 2, 1])
    tensors["xy"] = tensors["xy"] + torch.tensor([0.2, -0.1])
    found = {name: v.double().numpy() for name, v in summarise(tensors, offset).items()}
    row, column = np.mgrid[:14, :14]
    x, y = (found[name] + tensors["xy"].numpy()[..., [i]] for i, name in enumerate("xy"))
    x, y, width = (values[..., None, None] for values in (x, y, found["width"]))
    gaussian = np.exp(-((column - x) ** 2 + (row - y) ** 2) / 2 / width**2) / (2 * np.pi * width**2)
    heights = (found["height"] * (found["p_present"] > 0.5))[..., None, None]
    background = found["background"][..., None, None]
    mean = background + (heights * gaussian).sum(-3)
    light = tensors["images"].numpy() - offset.mean
    chi2 = ((light - mean) ** 2 / (GAIN * mean + offset.variance)).mean((-1, -2))
    signal = (gaussian * (light - background)[..., None, :, :]).sum((-1, -2))
    signal = np.take_along_axis(signal, found["p_theta"].argmax(-1)[..., None], -1)[..., 0]
    snr = signal / np.sqrt(offset.variance + GAIN * found["background"])
    np.testing.assert_allclose(found["chi2"], chi2, rtol=1e-4)
    np.testing.assert_allclose(found["snr"], np.where(found["call"], snr, np.nan), rtol=1e-4)


def test_chi2_of_a_good_fit_is_near_one():
    chi2 = summarise(inputs())["chi2"]
    # Robust figures, since Tapqir leaves a few spots in the corners unfound.
    assert np.median(chi2) == pytest.approx(1, abs=0.05)
    assert stats.iqr(chi2, scale="normal") == pytest.approx((2 / 196) ** 0.5, rel=0.15)


@pytest.mark.parametrize("value", [0, 90, torch.nan, -torch.inf])
def test_pixels_at_or_below_the_offset_are_left_out(value):
    tensors = inputs()
    clean = summarise(tensors)
    tensors["images"] = tensors["images"].float()
    tensors["images"][..., 6, 7] = value
    before = tensors["images"].clone()
    found = summarise(tensors)
    assert found["chi2"].mean() == pytest.approx(clean["chi2"].mean().item(), abs=0.002)
    assert found["snr"].nanmean() == pytest.approx(clean["snr"].nanmean().item(), rel=0.005)
    np.testing.assert_array_equal(tensors["images"], before)


def test_unusable_images_are_nan_and_change_no_other():
    tensors = inputs()
    expected = summarise(tensors)
    tensors["usable"][4] = tensors["usable"][0, 7] = False
    tensors["guide"][4] = torch.nan
    for values in expected.values():
        values[4] = values[0, 7] = torch.nan
    assert_same_bits(summarise(tensors), expected)


def test_bits_depend_on_neither_threads_nor_chunks():
    small = inputs()
    large = {name: torch.cat([tensor] * 15)[:, :197] for name, tensor in small.items()}
    expected = {name: torch.cat([v] * 15)[:, :197] for name, v in summarise(small).items()}
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert_same_bits(summarise(large), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("spots", [1, 4])
def test_any_spot_count_and_no_host_reads(spots):
    # Tensors on the meta device have no values, so reading one on the host raises.
    shapes = {"images": (5, 5), "xy": (2,), "guide": (2 + 8 * spots,)}
    shapes |= {"theta_log_probs": (spots + 1,)}
    tensors = {name: torch.empty(3, 4, 2, *shape, device="meta") for name, shape in shapes.items()}
    found = summarise(tensors | {"usable": torch.empty(3, 4, 2, dtype=torch.bool, device="meta")})
    assert found["x_upper"].shape == (3, 4, 2, spots) and found["snr"].shape == (3, 4, 2)
