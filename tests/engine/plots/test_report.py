import base64
import io
import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import xarray as xr
from fitted import ideal_posterior, tapqir_posterior
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import spotfuse
from harness.tapqir_fit import tapqir_data
from spotfuse import Fit, InputError, plots, save, simulate
from spotfuse.plots import markup, selection
from spotfuse.plots.report import render_report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data + " "

    def pictures(self):
        encoded = [link.partition(",")[2] for link in self.links if "image/png" in link]
        return [np.array(Image.open(io.BytesIO(base64.b64decode(text)))) for text in encoded]


def test_the_page_holds_the_results_and_needs_no_network():
    fit = Fit(tapqir_posterior(converged=False, excluded_hot_pixels=12))
    page = Page(render_report(fit, tapqir_data()))
    for words in ("gain 7.144 7.098 7.19", "did not converge", "AOI 1 (on target): mean χ² 1.05"):
        assert words in page.text
    assert "excluded hot pixels 12" in page.text
    assert "script" not in page.tags and all(link.startswith("data:") for link in page.links)
    rastergram = page.pictures()[0] / 254
    np.testing.assert_allclose(rastergram, fit.posterior["p_specific"][:3, :, 0], atol=0.002)


def test_an_adaptive_fit_is_reported_with_what_was_checked():
    data = simulate(aois=3, controls=3, frames=60, pi=0)
    result = spotfuse.fit(data, "cpu")
    text = Page(render_report(result, data)).text
    for words in ("adaptive model with K = 2", "no specific binding detected", "spots 2"):
        assert words in text
    assert "the pixel noise; its correlation" in text and "None of these raised a doubt" in text
    assert "{" not in text.partition("This run")[2] and "positions" not in text
    for figure in (plots.plot_convergence(result), plots.plot_aoi(result, data, 1)):
        figure.savefig(io.BytesIO(), dpi=30)


def test_the_rates_stand_beside_the_controls_and_their_cautions():
    data = simulate(aois=6, controls=4, frames=80, side=7, kon=0.05, koff=0.2, channels=2)
    posterior = ideal_posterior(data)
    evidence = xr.where(data.truth["theta"] > 0, 20.0, -20.0).transpose(*posterior["call"].dims)
    evidence[..., 1] = -20
    posterior["evidence"] = posterior["call"].dims, evidence.values
    posterior["switch_evidence"] = 0 * posterior["evidence"]
    text = " ".join(Page(render_report(Fit(posterior), data)).text.split())
    assert re.search(r"koff 0\.[12]\d+ ", text) and "Controls, scored as targets are" in text
    assert "koff unknown unknown unknown probability per frame The targets bind no more" in text
    assert "controls 4 0 0 0" in text and "hannel channel" not in text


def test_users_text_stays_text():
    text = '<script>"$title</svg>&lt;'
    data = simulate(frames=30, channels=2, width=2.4, pi=0.9)
    data.name, data.channels = text, (text, "b")
    page = Page(render_report(Fit(ideal_posterior(data, data_path=text)), data))
    assert "script" not in page.tags
    for place in ("fit of", "Channel", "channel", "Channels: ", "data path"):
        assert f"{place} {text}" in page.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "shape",
    [
        {"aois": 1, "controls": 0, "frames": 1, "spots": 1, "side": 5},
        {"aois": 0, "controls": 2, "frames": 3},
        {"aois": 2, "controls": 1, "frames": 20, "channels": 9, "spots": 4},
    ],
)
@pytest.mark.parametrize("blank", [False, True])
def test_awkward_fits(shape, blank):
    data = simulate(**shape)
    posterior = ideal_posterior(data)
    if blank:
        for variable in posterior.drop_vars("label").data_vars.values():
            if "frame" in variable.dims:
                variable[:, :, 0] = np.nan
        posterior = posterior.isel(step=[0])
    html = re.sub(r'href="[^"]*"', "", render_report(Fit(posterior), data))
    assert not re.search(r"\b(nan|inf)\b", html)


def test_large_rastergrams_are_block_means_of_the_aois_in_use():
    data = simulate(aois=7, controls=1, frames=11, side=5, pi=0.5).excluding([2])
    posterior = ideal_posterior(data)
    posterior["p_specific"][0, 0] = np.nan
    posterior["p_specific"][5:7, 9:] = np.nan
    raster = selection.Raster.of(posterior, 0, (3, 4))
    used = posterior["p_specific"].reset_coords(drop=True).sel(aoi=[1, 3, 4, 5, 6, 7])[..., 0]
    expected = used.coarsen(aoi=2, frame=3, boundary="pad").mean()
    np.testing.assert_allclose(raster.values, expected, rtol=1e-6)
    assert (raster.aois.tolist(), raster.frames.tolist()) == ([1, 4, 6], [1, 4, 7, 10])


def test_the_page_is_bounded_for_the_largest_crops_and_many_channels():
    data = simulate(aois=2, controls=0, frames=20, channels=12, side=50)
    html = render_report(Fit(ideal_posterior(data)), data)
    # Even eight full rastergrams of pure noise, in base 64, leave it under the limit.
    assert len(html) + 8 * np.prod(markup.RASTER_LIMITS) * 4 / 3 < 10e6


def test_the_worst_aois_come_first():
    data = simulate(frames=20, channels=2).excluding([1])
    data.images.numpy()[[0, 6], :, 1, :7] += 60
    worst = selection.worst_aois(ideal_posterior(data), 100)
    assert worst[0][:2] == (6, 1) and worst[0][2] > 2 > worst[1][2] and len(worst) == 18


def test_other_data_are_refused_but_another_mask_is_not():
    fit = Fit(tapqir_posterior(tapqir_data().excluding([2])))
    assert "1 more excluded" in render_report(fit, tapqir_data())
    changed = tapqir_data()
    changed.images.numpy()[3, 5, 0, 1, 1] += 1
    for data in (changed, tapqir_data().select(slice(4)), tapqir_data(aoi_numbers=range(6))):
        with pytest.raises(InputError, match="not the data that were fitted"):
            render_report(fit, data)


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e7, 1e7), st.floats(0, 1e7))
def test_any_trace_gets_distinct_ticks(start, span):
    trace = selection.Trace("", np.arange(2), np.array([[start], [start + span]]), [""], [])
    values, labels = zip(*markup._ticks(*trace.limits()), strict=True)
    assert 2 <= len(set(labels)) == len(values) <= 6
    assert [float(label) for label in labels] == pytest.approx(values)


def test_a_report_loads_no_matplotlib(tmp_path):
    save(tapqir_data(), tmp_path / "data.nc")
    Fit(tapqir_posterior()).save(tmp_path)
    code = (
        "import sys, spotfuse as s; s.load_fit('.').save('again', s.load('data.nc'));"
        "assert not {'matplotlib', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "again" / "report.html").exists()
