import os
import re
import sys
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server
from werkzeug.test import Client

from dramatiq_recurring.backends import MemoryBackend
from dramatiq_recurring.web import Dashboard, shared
from tests.fleet import Command
from tests.servers import HOST, find_program
from tests.world import World

from . import scenes

expect.set_options(timeout=30_000)


@pytest.fixture(autouse=True)
def _first_reading_is_waited_for(monkeypatch):
    """However busy the machine."""
    monkeypatch.setattr(shared, "_COLD_PATIENCE", 30)


def client_for(control, access=("act", "sam"), **options):
    """Sends what a browser on the dashboard's own pages would."""
    client = Client(Dashboard(control, authorize=lambda request: access, **options))
    client.act = lambda action, name, **fields: client.post(
        f"/chain/{action}", query_string={"name": name}, data=fields, headers={"Sec-Fetch-Site": "same-origin"}
    )
    return client


def start(fleet, *argv, **environment):
    """Runs Python beside the fleet's app, until the fleet closes."""
    name = f"web{len(fleet.commands)}"
    environment = os.environ | fleet.environment | environment
    fleet.commands[name] = Command(name, [sys.executable, *argv], fleet.folder, environment)
    return fleet.commands[name]


def address_of(fleet, command):
    """The address that a server has printed."""
    return fleet.wait_until(lambda: re.search(rf"http://{HOST}:\d+(?=\D)", command.log))[0]


@pytest.fixture(scope="session")
def busy():
    """Shared, so no test may change it."""
    with World(MemoryBackend(), handoff=True) as world:
        scenes.busy(world)
        scenes.corrupt(world, "broken")
        yield world


# Not for the session: while Playwright is open, its event loop is this thread's, and `asyncio.run` would fail.
@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium", apt="chromium", brew="chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """In Tokyo. The test fails if a script throws or the Content-Security-Policy blocks anything."""
    context, faults = browser.new_context(timezone_id="Asia/Tokyo"), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    context.close()
    assert not faults


@pytest.fixture
def serve():
    """Gives `serve(control)`, which gives the address of a dashboard in this process."""

    def serve(control):
        server = make_server(HOST, 0, Dashboard(control, authorize=lambda request: ("act", "sam")), threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://{HOST}:{server.port}"

    with ExitStack() as stack:
        yield serve
