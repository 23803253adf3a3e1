"""One contender's processes, on fresh servers of their own."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

import psutil

from benchmarks import recorder
from benchmarks.collector import collector
from benchmarks.contenders import Command, Contender
from benchmarks.load import PROCESSES, VARIABLE, Load
from benchmarks.revisions import launch_options
from tests.proxy import Proxy
from tests.servers import HOST, Postgres, Redis, Server


class FleetError(RuntimeError):
    """A run that gives no figure. The text ends with what its processes logged."""


class Fleet:
    """Entering starts the servers only. Leaving kills everything, since a clean shutdown isn't being measured."""

    def __init__(self, contender: Contender, load: Load) -> None:
        self.contender = contender
        self.load = load
        self.backend: Server | None = None
        self.proxy: Proxy | None = None
        self._processes: list[subprocess.Popen] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="recurring-benchmark-"))
            broker = stack.enter_context(self.contender.broker())
            if self.contender.backend is Postgres:
                self.backend = stack.enter_context(Postgres(fsync=True))
            elif self.contender.backend is Redis:
                shared = isinstance(broker, Redis) and not self.load.backend_apart
                self.backend = broker if shared else stack.enter_context(Redis())
            if self.load.backend_latency is not None:
                self.proxy = stack.enter_context(Proxy(self.backend.port, self.load.backend_latency))
            self.load = replace(
                self.load,
                folder=self.folder,
                broker_url=broker.url,
                backend_url=self.backend.url if self.backend else "",
                collector_url=stack.enter_context(collector()) if self.load.spans else "",
            )
            stack.callback(self._kill_all)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @property
    def worker_pids(self) -> list[int]:
        return recorder.boots.pids(self.folder)

    def start(self) -> None:
        self.start_workers()
        self.start_chains()

    def start_workers(self, until: int = PROCESSES) -> None:
        """Start the contender's commands, and wait until the fleet has that many worker processes."""
        load = self.load
        if self.proxy:
            load = replace(load, backend_url=load.backend_url.replace(f":{self.backend.port}", f":{self.proxy.port}"))
        self._processes += [self._spawn(command, load) for command in self.contender.workers]
        if not self.wait_until(lambda: recorder.boots.count(self.folder) >= until, timeout=60):
            raise self.error("the workers did not boot")

    def start_chains(self) -> None:
        if self.contender.register:
            self.run(self.contender.register)
        if self.contender.scheduler:
            self._processes.append(self._spawn(self.contender.scheduler, self.load))

    def run(self, command: Command, *, timeout: float = 120) -> None:
        """Run a command to its end, and insist that it succeeds."""
        process = self._spawn(command, self.load, quiet=True)
        # Given a timeout, `wait` polls, and every command's time would be rounded up to 50 ms.
        alarm = threading.Timer(timeout, process.kill)
        alarm.start()
        try:
            if process.wait() != 0:
                what = f"took more than {timeout} s" if alarm.finished.is_set() else f"exited with {process.returncode}"
                raise self.error(f"`{' '.join(command)}` {what}")
        finally:
            alarm.cancel()
            _kill(process)

    def crash(self, worker_pid: int) -> None:
        """`kill -9` the whole command that this worker process belongs to."""
        group = os.getpgid(worker_pid)
        [process] = [process for process in self._processes if process.pid == group]
        self._processes.remove(process)
        _kill(process)

    def wait_until(self, condition: Callable[[], object], *, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not condition():
            self.check_alive()
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    def check_alive(self) -> None:
        for process in self._processes:
            if process.poll() is not None:
                raise self.error(f"`{' '.join(process.args)}` exited with {process.returncode}")

    def worker_cpu(self) -> float:
        """Seconds used so far by the workers and any scheduler."""
        return sum(_cpu_seconds(process.pid) for process in self._processes)

    def backend_cpu(self) -> float:
        return _cpu_seconds(self.backend.process.pid) if self.backend else 0.0

    def worker_memory(self) -> float:
        """The largest worker's resident MB."""
        return max(psutil.Process(pid).memory_info().rss for pid in self.worker_pids) / 1e6

    def log(self) -> str:
        return Path(self.folder, "log").read_text(errors="replace")

    def error(self, what: str) -> FleetError:
        return FleetError(f"{self.contender.label}: {what}.\n{self.log()[-3000:]}")

    def _spawn(self, command: Command, load: Load, *, quiet: bool = False) -> subprocess.Popen:
        options = launch_options(self.contender.revision, {VARIABLE: json.dumps(asdict(load)), "no_proxy": HOST})
        with open(Path(self.folder, "log"), "ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if quiet else log,
                stderr=log,
                start_new_session=True,
                **options,
            )

    def _kill_all(self) -> None:
        for process in self._processes:
            _kill(process)


def _kill(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _cpu_seconds(pid: int) -> float:
    parent = psutil.Process(pid)
    total = 0.0
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
