"""Runs an app under real `dramatiq` commands, and reads what its actors note."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

from dramatiq_recurring.backends import backend_for_url
from dramatiq_recurring.backends.clock import Clock
from dramatiq_recurring.backends.store import Store
from dramatiq_recurring.operations.control import Control

ROOT = Path(__file__).parent.parent
PRELUDE = """\
import asyncio, os, signal, threading, time
import dramatiq
from dramatiq_recurring import *
from tests.appkit import *
"""


def wait_until(condition, timeout=60, explain=str):
    """Gives the first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {timeout} s.\n{explain()}"
        time.sleep(0.03)
    return result


class Command:
    """One `dramatiq` command and its worker processes."""

    def __init__(self, name, argv, folder, environment):
        self.name = name
        self._log = folder / f"{name}.log"
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(
                argv, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def log(self):
        return self._log.read_text()

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
            self.process.wait()

    def terminate(self):
        """Ask for a clean shutdown, and don't wait for it."""
        self.process.terminate()

    def wait(self):
        return self.process.wait(60)


class Fleet:
    def __init__(self, folder, namespace, broker_url, backend_url=None):
        self.folder, self.namespace = folder, namespace
        self.backend_url = backend_url or broker_url
        self.commands = {}
        self._events, self._bytes_read = [], 0
        # FLEET_CODE is a folder with another version of the package, to see a test fail on the code before a fix.
        path = os.environ.get("FLEET_CODE"), str(ROOT), os.environ.get("PYTHONPATH")
        self.environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "FLEET_FOLDER": str(folder),
            "FLEET_NAMESPACE": namespace,
            "FLEET_BROKER": broker_url,
            "FLEET_HANDOFF": "on",
            "DRAMATIQ_RECURRING_BACKEND": backend_url or "",
            "DRAMATIQ_RECURRING_NAMESPACE": namespace,
            "dramatiq_restart_delay": "300",
        }
        self.control = Control(Store(backend_for_url(self.backend_url, namespace), Clock()))

    def write(self, source, module="app"):
        """The source sees everything in `appkit` and `dramatiq_recurring`, and starts by calling `set_up()`."""
        (self.folder / f"{module}.py").write_text(PRELUDE + textwrap.dedent(source))

    def without_handoff(self):
        self.environment["FLEET_HANDOFF"] = "off"

    def start(self, *args, module="app", processes=1, threads=4, gevent=False, wait=True, **environment):
        name = f"w{len(self.commands) + 1}"
        program = [Path(sys.executable).with_name("dramatiq-gevent")] if gevent else ["-m", "dramatiq"]
        argv = [sys.executable, *program, module, "--processes", str(processes), "--threads", str(threads), *args]
        environment = os.environ | self.environment | {"FLEET_WORKER": name} | environment
        command = self.commands[name] = Command(name, argv, self.folder, environment)
        if wait:
            self.wait_until_ready(command, processes)
        return command

    def wait_until_ready(self, command, processes=1):
        self.wait_until(lambda: command.log.count("Worker process is ready") == processes)

    def run(self, source, module="app"):
        """Run code beside the app in a process of its own, as a web request would. Gives what it printed."""
        code = f"from {module} import *\n{textwrap.dedent(source)}"
        environment = os.environ | self.environment
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def set(self, flag):
        (self.folder / f"flag-{flag}").touch()

    def events(self, event=None, **fields):
        with suppress(FileNotFoundError), open(self.folder / "events", "rb") as file:
            file.seek(self._bytes_read)
            for line in file.read().split(b"\n")[:-1]:
                self._bytes_read += len(line) + 1
                self._events.append(SimpleNamespace(**json.loads(line)))
        found = self._events
        for name, value in (({"event": event} if event else {}) | fields).items():
            found = [one for one in found if getattr(one, name, None) == value]
        return list(found)

    def wait_for(self, event, count=1, timeout=60, **fields):
        """Gives all such events, once there are `count` of them."""
        self.wait_until(lambda: len(self.events(event, **fields)) >= count, timeout)
        return self.events(event, **fields)

    def wait_until(self, condition, timeout=60):
        return wait_until(condition, timeout, self.explain)

    def outcomes(self, name):
        return [past.outcome for past in reversed(self.control.history(name))]

    def close(self):
        for command in self.commands.values():
            command.kill()
        self.control.store.backend.close()

    def explain(self):
        logs = "".join(f"\n--- {name}\n{command.log[-3000:]}" for name, command in self.commands.items())
        return "\n".join(map(str, self.events()[-15:])) + logs


def assert_no_overlap(events):
    """`events` are the "start" and "end" notes of passes that share a lease."""
    assert events
    holder = None
    for event in sorted(events, key=lambda event: event.at):
        if event.event == "start":
            assert holder is None, f"{event} began during {holder}"
            holder = event
        elif event.event == "end":
            holder = None


def most_at_once(events):
    """The most bodies that were between their "start" and "end" notes at one time."""
    steps = {"start": 1, "end": -1}
    return max(accumulate(steps.get(event.event, 0) for event in sorted(events, key=lambda event: event.at)))
