"""Runs the command in this process, on real backends."""

import io
import json
import re
import sys
from datetime import UTC, datetime, timedelta
from types import ModuleType, SimpleNamespace

import pytest

from dramatiq_recurring.backends import backend_for_url
from dramatiq_recurring.cli import main
from tests.world import World

HOSTILE = "[red]x[/] :smile: \x1b[2J\x9b31m\u202e\r\n\x07\x7f"
HOSTILE_SHOWN = r"[red]x[/] :smile: \x1b[2J\x9b31m\u202e\r\n\x07\x7f"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(monkeypatch):
    def run(*argv, terminal=False):
        out, err = Terminal() if terminal else io.StringIO(), io.StringIO()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            patch.setattr(sys, "stderr", err)
            patch.setattr(sys, "path", list(sys.path))
            patch.setenv("COLUMNS", "80")
            patch.setenv("TERM", "xterm")
            patch.setenv("FORCE_COLOR", "1")
            code = main(argv)
        return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())

    return run


@pytest.fixture
def make_site(backend_server, namespace, run):
    """A world whose worker stays announced for the length of a test, unless the world is set in the past."""
    backend = backend_for_url(backend_server.url, namespace)
    worlds = []

    def make(offset=timedelta(minutes=10)):
        site = World(backend, handoff=True, start=datetime.now(UTC) + offset)
        worlds.append(site)
        site.code = app = site.app()
        site.passes = []
        app.actor(lambda: site.passes.append("sweep"), actor_name="sweep", recurring="every 1h")
        app.actor(_fail, actor_name="alerts", recurring="every 1h", max_retries=0)
        app.actor(lambda tenant=None: None, actor_name="sync")
        for step in ("first", "second"):
            app.actor(lambda step=step: site.passes.append(step), actor_name=step)
        app.recurring.sequence("ops", "Mon..Fri 2090-*-* 10:00 Australia/Melbourne", ["first", "second"])
        site.boot(app)
        site.advance("1s")
        where = ["--backend", backend_server.url, "--namespace", namespace]
        site.run = lambda *argv, **options: run(*where, *argv, **options)
        site.json = lambda *argv: json.loads(site.run(*argv, "--json").out)
        return site

    yield make
    for world in worlds:
        world.__exit__()
    backend.close()


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def importable(monkeypatch, backend_server, namespace):
    """Puts an app on the test's backend where `--app shop:broker` finds it."""

    def make(**options):
        app = World(backend_for_url("memory://"), True).app(backend=backend_server.url, namespace=namespace, **options)
        module = ModuleType("shop")
        module.broker = app.broker
        monkeypatch.setitem(sys.modules, "shop", module)
        apps.append(app)
        return app

    apps = []
    yield make
    for app in apps:
        app.recurring.store.backend.close()


def _fail():
    raise ValueError(HOSTILE)


def without_colour(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def assert_error(result, *phrases):
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1), result
    for phrase in phrases:
        assert phrase in result.err
