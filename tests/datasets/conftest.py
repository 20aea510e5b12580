"""Fixtures that replace the data sets' public URLs by a local server."""

import contextlib
import functools
import http.server
import threading

import pooch
import pytest

from keras_powersfa.datasets import (
    _alanine_dipeptide,
    _phone_sensors,
    _tennessee_eastman,
    smallnorb,
)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Isolates every test from the user's cache directory and from the real URLs."""
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    for module in (_alanine_dipeptide, _phone_sensors, _tennessee_eastman, smallnorb):
        monkeypatch.setattr(module, "URL", "unset://")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def start_server(monkeypatch):
    """A function that serves `directory` until the test ends, and points `module.URL` at it."""
    with contextlib.ExitStack() as stack:

        def serve_directory(directory, module):
            handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
            server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            monkeypatch.setattr(module, "URL", f"http://127.0.0.1:{server.server_port}/")
            return server

        yield serve_directory
