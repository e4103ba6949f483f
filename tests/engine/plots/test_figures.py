import io

import matplotlib
import numpy as np
import pytest
from fitted import ideal_posterior, tapqir_posterior

from harness.tapqir_fit import tapqir_data
from spotfuse import Fit, InputError, plots, simulate
from spotfuse.plots import selection

DATA = tapqir_data(aoi_numbers=[7, 3, 9, 20, 21, 22], frame_numbers=range(101, 301))
FIT = Fit(tapqir_posterior(DATA))


def test_an_aoi_is_drawn_by_its_number_with_its_intervals():
    strip, p_specific, height, *_ = plots.plot_aoi(FIT, DATA, aoi=3, frame=200).axes
    record = FIT.posterior.sel(aoi=3).isel(channel=0)
    assert [label.get_text() for label in strip.get_xticklabels()] == [*map(str, range(193, 208))]
    np.testing.assert_array_equal(p_specific.lines[0].get_ydata(), record["p_specific"])
    bound = record.sel(frame=record["call"] == 1)
    specific = bound.isel(spot=bound["p_theta"].argmax("spot"))
    bars, means = height.lines[2:4]
    np.testing.assert_array_equal(means.get_data(), [specific["frame"], specific["height"]])
    np.testing.assert_array_equal(bars.get_ydata()[0::3], specific["height_lower"])
    np.testing.assert_array_equal(bars.get_ydata()[1::3], specific["height_upper"])


def test_images_are_the_right_way_round_and_rings_sit_on_their_spots():
    data = simulate(aois=0, controls=1, frames=1, spots=1, lamda=20, height=1e5)
    data.truth["x"][:], data.truth["y"][:] = 3.5, -4.5  # column 10, row 2
    axes = plots.plot_images(Fit(ideal_posterior(data)), data, 1).axes[0]
    raw, fitted = (image.get_array() for image in axes.images[:2])
    assert np.corrcoef(raw.ravel(), data.images.numpy().ravel())[0, 1] == pytest.approx(1)
    assert np.unravel_index(fitted.argmax(), fitted.shape) == (2, 10)
    ring = axes.collections[1].get_offsets()[0]
    np.testing.assert_allclose(ring, [10.5 / 15, 1 + 2.5 / 15], atol=1e-5)


def test_residuals_are_those_of_chi2():
    residual = selection.compare(FIT.posterior, DATA, 1, np.arange(200), 0).residual
    np.testing.assert_allclose((residual**2).mean((1, 2)), FIT.posterior["chi2"][1, :, 0], 1e-5)


def test_rastergram_sorts_by_first_binding():
    z = np.zeros((3, 9))
    z[1, 6] = z[2, 2] = 1
    data = simulate(aois=3, controls=1, frames=9, z=z)
    axes = plots.plot_rastergram(Fit(ideal_posterior(data)), sort=True).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["3", "2", "1"]
    np.testing.assert_allclose(axes.images[0].get_array(), z[::-1], atol=1e-6)


def test_convergence_shows_every_trace():
    figure = plots.plot_convergence(FIT)
    for axes, name in zip(figure.axes, ("elbo", "gain", "proximity", "pi", "lamda"), strict=True):
        expected = FIT.posterior[f"trace_{name}"].squeeze()
        np.testing.assert_array_equal(axes.lines[0].get_ydata(), expected)


@pytest.mark.filterwarnings("error")
def test_odd_names_and_masked_aois_draw_and_leave_no_trace():
    before = dict.copy(matplotlib.rcParams)
    data = simulate(aois=2, controls=0, frames=1, channels=2).excluding([1])
    data.channels = (name := r"$\nonsense{$", "_b")
    fit = Fit(ideal_posterior(data))
    for figure in (
        plots.plot_aoi(fit, data, 1, channel=name),
        plots.plot_images(fit, data, 2, [1], channel=name),
        plots.plot_rastergram(fit, name),
        plots.plot_convergence(fit),
    ):
        figure.savefig(io.BytesIO(), dpi=30)
        assert figure.canvas.manager is None
    assert dict.copy(matplotlib.rcParams) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aoi": 1}, "no AOI 1; it has 7, 3, 9, 20, 21, 22"),
        ({"aoi": 7, "frames": [1]}, r"no frame 1; it has 101, 102, 103, \.\.\., 300"),
        ({"aoi": 7, "frames": []}, "1 to 60 frames"),
        ({"aoi": 7, "channel": "red"}, "no channel red; it has channel0"),
    ],
)
def test_unknown_labels_are_named(options, message):
    with pytest.raises(InputError, match=message):
        plots.plot_images(FIT, DATA, **options)
