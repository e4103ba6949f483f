import os
import shutil
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from fitted import ideal_posterior

from spotfuse import Fit, kinetics, load_fit, plots, simulate
from spotfuse.plots.viewer.store import Store

NAME = "<i>$$x$$</i>"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
# The middle of the window, in pixels, of a point in a plot's own coordinates.
POINT = """([name, x, y]) => {
    const view = Bokeh.index.find_one(Bokeh.documents[0].get_model_by_name(name));
    const box = view.el.getBoundingClientRect();
    return [box.x + view.frame.x_scale.compute(x), box.y + view.frame.y_scale.compute(y)];
}"""


@pytest.fixture(scope="module")
def data():
    data = simulate(aois=4, controls=1, frames=60, side=7, kon=0.05, koff=0.2, channels=2)
    data.channels, data.positions = (NAME, "red"), np.arange(20.0).reshape(5, 2, 2)
    return data


@pytest.fixture
def viewer(data, tmp_path):
    Fit(ideal_posterior(data)).save(tmp_path)
    (tmp_path / "rejected.csv").write_text("why;AOI\ndust;4\n")
    viewer = plots.browse(load_fit(tmp_path), data, aoi=2, wait=False)
    yield viewer
    viewer.close()


@pytest.mark.skipif(
    not CHROMIUM and "SPOTFUSE_NEEDS_BROWSER" not in os.environ, reason="needs Chromium"
)
def test_a_session_in_a_real_browser(viewer, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet).new_page()
        page.set_viewport_size({"width": 1480, "height": 1200})
        hosts, errors = set(), []
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        page.on("pageerror", lambda error: errors.append(error))

        def shows(text):
            expect(page.get_by_text(text).first).to_be_visible()

        page.goto(viewer.url)
        shows(f"AOI 2 (on target), channel {NAME}")
        shows("excluded: AOI 4.")
        page.keyboard.press("r")
        shows("excluded: AOIs 2, 4.")
        assert (tmp_path / "rejected.csv").read_text() == "why;AOI\ndust;4\n;2\n"
        koff = kinetics.rates(tmp_path, channel="red")["mean"]["koff"]
        shows(f"{koff:.4g}")

        page.locator(".slick-header-column").first.dblclick(delay=50)  # the last AOI first
        expect(page.locator(".slick-row").first).to_contain_text("control")
        page.keyboard.press("ArrowDown")
        page.keyboard.press("c")
        shows("AOI 1 (on target), channel red")
        page.mouse.click(*page.evaluate(POINT, ["field", 18, 19]))
        shows("AOI 5 (control)")
        page.mouse.click(*page.evaluate(POINT, ["rastergram", 50, 3.5]))
        shows("AOI 4 (on target), channel red · rejected")
        page.keyboard.press("Shift+ArrowLeft")
        expect(page.locator("svg text").nth(1)).to_have_text("28")
        page.keyboard.press("r")
        shows("excluded: AOI 2.")
        expect(page.locator(".slick-row", has_text="rejected")).to_have_count(1)
        page.screenshot(path=tmp_path / "viewer.png")
    assert viewer.rejected == [2] and not errors
    assert hosts - {""} == {urlsplit(viewer.url).netloc}


def test_only_its_own_page_on_this_machine_is_served(viewer):
    def status(path, **headers):
        connection = HTTPConnection("127.0.0.1", viewer.port)
        connection.request("GET", path, headers=headers)
        code = connection.getresponse().status
        connection.close()
        return code

    socket = urlsplit(viewer.url).path + "ws"
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
    assert status("/") == status("/ws", **upgrade) == 404
    assert status(socket, Origin="http://localhost:1", **upgrade) == 403
    tunnel = {"Host": "localhost:1", "Origin": "http://localhost:1"}
    assert status(urlsplit(viewer.url).path, **tunnel) == 200
    process = psutil.Process()
    own = getattr(process, "net_connections", None) or process.connections
    assert {each.laddr.ip for each in own() if each.laddr.port == viewer.port} == {"127.0.0.1"}
    assert viewer.url in viewer._repr_html_()


def test_only_the_aois_shown_are_read_and_an_unsaved_fit_keeps_its_rejections(data):
    read = []
    store = Store(ideal_posterior(data), lambda rows: read.append(rows) or data.select(rows), None)
    store.record(3), store.record(3), store.toggle(2)
    assert read == [slice(0, 1), slice(3, 4)]
    assert store.rejected() == {2} and "excluded: AOI 2." in store.rates()
