"""Serves the page on the loopback address, from a thread of its own.

Other users of the machine can reach that address, and so can any site in the browser. So the
page lies under a secret path, and a request that comes from another page is refused.
"""

import asyncio
import logging
import os
import secrets
import sys
import threading
import webbrowser
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from bokeh.resources import Resources
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop
from tornado.netutil import bind_sockets
from tornado.web import ErrorHandler

from spotfuse.errors import InputError
from spotfuse.plots.viewer.page import Page
from spotfuse.plots.viewer.store import Store

LOOPBACK = "127.0.0.1"


class _Application(BokehTornado):
    def find_handler(self, request: Any, **options: Any) -> Any:
        # Against the request's own host, since a tunnel may change the port.
        origin = request.headers.get("Origin")
        if origin is not None and urlsplit(origin).netloc.lower() != request.host.lower():
            return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})
        return super().find_handler(request, **options)

    def resources(self, absolute_url: Any = None) -> Resources:
        """Bokeh's own copy of its scripts, whatever its settings say, so no network is needed."""
        parts: Any = ["bokeh", "bokeh-widgets", "bokeh-tables"]
        return Resources(mode="server", root_url=f"{self.prefix}/", components=parts)

    def log_request(self, handler: Any) -> None:
        pass


class Viewer:
    """A running viewer, at `url`. In Jupyter it shows itself below the cell."""

    def __init__(self, store: Store, place: tuple[int, int | None, int], port: int = 0) -> None:
        self._store, self._place = store, place
        if not 0 <= port < 2**16:
            raise InputError(f"cannot listen on port {port}: ports run from 1 to 65535")
        try:
            sockets = bind_sockets(port, LOOPBACK)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error}") from None
        self.port, self._path = sockets[0].getsockname()[1], f"/{secrets.token_urlsafe(16)}"
        self.url = f"http://{LOOPBACK}:{self.port}{self._path}/"
        self._closed, started = threading.Event(), Future[None]()

        def run() -> None:
            try:
                asyncio.run(self._serve(sockets, started))
            except Exception as error:
                started.set_exception(error)

        self._thread = threading.Thread(target=run, name="spotfuse viewer", daemon=True)
        self._thread.start()
        started.result()

    async def _serve(self, sockets: list, started: Future) -> None:
        def build(document: Any) -> None:
            # A session's callbacks last only while something holds its page.
            document.spotfuse_page = Page(document, self._store, self._place, self._closed.set)

        logging.getLogger("bokeh.server.util").setLevel(logging.ERROR)  # it warns of the "*"
        application = _Application(build, prefix=self._path, extra_websocket_origins=["*"])
        http = HTTPServer(application)
        http.add_sockets(sockets)
        server = BaseServer(IOLoop.current(), application, http)
        server.start()
        started.set_result(None)
        while not self._closed.is_set():
            await asyncio.sleep(0.2)
        await asyncio.sleep(0.1)  # for the last words to reach the page
        http.stop()
        self._store.worker.shutdown(cancel_futures=True)
        application.stop(wait=False)

    @property
    def rejected(self) -> list[int]:
        return sorted(self._store.rejected())

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def wait(self, browser: bool = True) -> None:
        """Say where the page is, open it if there is a screen, and serve until q or Ctrl-C."""
        tunnel = f"ssh -L {self.port}:{LOOPBACK}:{self.port} THIS_MACHINE"
        print(f"The viewer is at {self.url}\nFrom another machine, first run: {tunnel}")
        print("Stop it with q on the page, or with Ctrl-C.", flush=True)
        screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
        if browser and screen and "SSH_CONNECTION" not in os.environ:
            webbrowser.open(self.url)
        with suppress(KeyboardInterrupt):
            while not self._closed.wait(0.5):
                pass
        self.close()

    def _repr_html_(self) -> str:
        link = f'<a href="{self.url}" target="_blank">Open the viewer in a tab of its own</a>'
        return f'{link}<iframe src="{self.url}" width="100%" height="950" frameborder="0"></iframe>'
