"""Readings are shared, paced and taken only for someone who is looking."""

import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from dramatiq_recurring import BackendError
from dramatiq_recurring.web import shared
from tests.fleet import wait_until

from .conftest import client_for
from .test_pages import words


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(shared, "time", clock)
    return clock


def settle():
    for thread in threading.enumerate():
        if thread.name == "recurring-dashboard":
            thread.join()


def test_ten_tabs_make_the_calls_of_one(busy, clock, monkeypatch):
    calls = []
    for name in ("read", "scan", "history"):
        real = getattr(busy.backend, name)
        monkeypatch.setattr(busy.backend, name, lambda *args, real=real: calls.append(real) or real(*args))

    def cost(tabs):
        client = client_for(busy.control)
        calls.clear()
        for _ in range(2):
            for path in ("/", "/timeline", "/chain?name=report", "/leases", "/workers") * tabs:
                assert client.get(path, headers={"X-Refresh": "1"}).status_code == 200
                settle()
            clock.now += 2
        return len(calls)

    assert cost(10) <= 1.3 * cost(1)


def test_a_slow_reading_takes_a_tenth_of_the_time_and_holds_no_request_up(clock):
    readings, reads, go = shared.Shared(), [], threading.Semaphore(1)

    def read():
        go.acquire()
        clock.now += 3
        reads.append(clock.now)
        return len(reads)

    readings.get("key", read)
    settle()
    clock.now += 26
    assert readings.get("key", read).age.total_seconds() == 29
    clock.now += 1
    waiting = [readings.get("key", read) for _ in range(10)]
    assert {(reading.value, reading.outdated) for reading in waiting} == {(1, False)}
    go.release(10)
    settle()
    assert reads == [1003, 1033]


def test_slow_readings_share_that_tenth_while_they_are_watched(clock):
    readings, reads = shared.Shared(), []

    def watch(keys, seconds):
        """Gives the part of the time that went on reading, and how many answers were called outdated."""
        reads.clear()
        until, outdated = clock.now + seconds, 0
        while clock.now < until:
            for key in keys:
                outdated += readings.get(key, read).outdated
                settle()
            clock.now += 2
        return len(reads) * 0.5 / seconds, outdated

    def read():
        clock.now += 0.5
        return reads.append(clock.now) or True

    for keys in (range(1), range(5), range(1)):
        watch(keys, 30)
        share, outdated = watch(keys, 300)
        assert 0.07 < share < 0.11 and not outdated


def test_a_reading_that_nobody_asks_for_is_not_renewed_and_is_dropped(monkeypatch):
    monkeypatch.setattr(shared, "FRESH", 0)
    monkeypatch.setattr(shared, "KEPT", 0.05)
    reads, dropped = [], threading.Event()

    class Value:
        def __del__(self):
            dropped.set()

    readings = shared.Shared()
    readings.get("key", lambda: reads.append(time.time()) or Value())
    assert dropped.wait(30) and len(reads) == 1


def test_an_old_reading_is_never_passed_off_as_current(busy, clock, monkeypatch):
    client, go = client_for(busy.control), threading.Event()
    wait_until(lambda: "38 chains" in client.get("/").text)
    assert "how things stood" not in words(client.get("/"))

    def hang_then_fail(*args):
        go.wait()
        raise BackendError("redis://:sesame@localhost refused")

    with monkeypatch.context() as patch:
        patch.setattr(busy.backend, "read", hang_then_fail)
        patch.setattr(shared, "_COLD_PATIENCE", 0)
        clock.now += 60
        page = words(client.get("/"))
        go.set()
        assert ", 60s ago" in page and "This is how things stood" in page and "38 chains" in page
        settle()
        page = words(client.get("/"))
        assert "The backend can't be reached" in page and "38 chains" in page and "sesame" not in page
        assert client.get("/chain?name=report").status_code == 503
    clock.now += 2
    wait_until(lambda: "how things stood" not in client.get("/").text)


def test_a_slow_reading_that_failed_is_soon_tried_again(clock):
    readings, answers = shared.Shared(), [1, None, 3]

    def read():
        clock.now += 12
        return answers.pop(0) + 0

    for wait, expected in [(200, 1), (2, 1), (0, 3)]:
        readings.get("key", read)
        settle()
        assert readings.get("key", read).value == expected
        clock.now += wait


@pytest.mark.parametrize("slow", ["always", "as it comes back"])
def test_the_timeline_is_current_soon_after_an_outage(quick_world, clock, monkeypatch, slow):
    world, app, backend = quick_world, quick_world.app(), quick_world.backend
    app.actor(lambda: None, actor_name="sweep", recurring="every 1h")
    world.boot(app)
    world.advance("1s")
    client, read, drawn = client_for(world.control), backend.read, threading.Event()
    backend_is = SimpleNamespace(down=False, slow=slow == "always")

    def reading(*args):
        if threading.current_thread().name == "recurring-dashboard":
            if backend_is.down:
                raise BackendError("refused")
            if backend_is.slow:
                drawn.wait()
                clock.now += 0.3
        return read(*args)

    def watch(times):
        for _ in range(times):
            clock.now += 2
            drawn.clear()
            page = client.get("/timeline?window=1h")
            drawn.set()
            settle()
        return words(page)

    monkeypatch.setattr(backend, "read", reading)
    monkeypatch.setattr(shared, "_COLD_PATIENCE", 0)
    watch(3)
    backend_is.down = True
    clock.now += 200
    assert "can't be reached" in watch(2)
    world.control.pause("sweep")
    backend_is.down, backend_is.slow = False, True
    watch(1)
    backend_is.slow = slow == "always"
    page = watch(2)
    assert "sweep paused" in page and "how things stood" not in page


def test_a_slow_first_reading_gives_a_page_that_says_so(busy, monkeypatch):
    client, go, scan = client_for(busy.control), threading.Event(), busy.backend.scan
    monkeypatch.setattr(shared, "_COLD_PATIENCE", 0)
    monkeypatch.setattr(busy.backend, "scan", lambda prefix: go.wait() and scan(prefix))
    page = client.get("/").text
    go.set()
    assert "Reading the backend" in page and 'data-live="/"' in page
    wait_until(lambda: "38 chains" in client.get("/").text)


def test_a_process_forked_during_a_read_takes_its_own():
    source = """
import os, threading
from dramatiq_recurring.web import shared
shared._COLD_PATIENCE = 0
readings = shared.Shared()
readings.get("key", threading.Event().wait)
if os.fork() == 0:
    shared._COLD_PATIENCE = 30
    os._exit(readings.get("key", lambda: 7).value or 1)
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", source], timeout=60).returncode == 7
