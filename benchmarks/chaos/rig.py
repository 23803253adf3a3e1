"""The servers and workers of one run, each worker with a link of its own to the backend."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import redis

from tests import servers
from tests.proxy import Proxy

from .evidence import read_notes

ROOT = Path(__file__).parents[2]
WORKERS = 3
THREADS = 16


class DurableRedis(servers.Redis):
    """Loses no acknowledged write when it is killed."""

    def __init__(self) -> None:
        super().__init__(persist=True)

    def _command(self) -> list[str]:
        return [*super()._command(), "--appendfsync", "always"]


class Worker:
    """One `dramatiq` command after another. Each is a process with a name of its own, such as `w2.7`."""

    def __init__(self, rig: "Rig", number: int) -> None:
        self._rig, self.number = rig, number
        self.link = Proxy(rig.backend.port)
        self._lives = 0
        self.start()

    def start(self) -> None:
        rig = self._rig
        self._lives += 1
        name = f"w{self.number}.{self._lives}"
        environment = {key: value for key, value in os.environ.items() if not key.startswith("DRAMATIQ_RECURRING_")}
        environment |= {
            "CHAOS_BROKER": rig.broker.url,
            "CHAOS_BACKEND": rig.backend.url.replace(f":{rig.backend.port}/", f":{self.link.port}/"),
            "CHAOS_PROCESS": name,
            "CHAOS_NOTES": str(rig.folder / f"{name}.notes"),
        }
        argv = [sys.executable, "-m", "dramatiq", "benchmarks.chaos.app", "--processes=1", f"--threads={THREADS}"]
        with open(rig.folder / f"{name}.log", "w") as log:
            self.command = subprocess.Popen(
                argv, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        self.name, self.born = name, time.time()

    @property
    def ready(self) -> bool:
        return "ready for action" in (self._rig.folder / f"{self.name}.log").read_text()

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.command.pid, number)

    def kill(self) -> None:
        if self.command.returncode is None:
            self.signal(signal.SIGKILL)
            self.command.wait()

    def memory(self) -> int | None:
        """Resident bytes of the process that runs the actors. None while there is none, or off Linux."""
        with suppress(OSError, ValueError):
            pid = int((self._rig.folder / f"{self.name}.notes.pid").read_text())
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") or None
        return None

    def close(self) -> None:
        self.kill()
        self.link.close()


class Rig(ExitStack):
    """The broker is a Redis of its own, so that it can fail apart from the backend."""

    def __init__(self, backend: str, folder: Path) -> None:
        super().__init__()
        self.kind, self.folder = backend, folder
        self.workers: list[Worker] = []

    def start(self) -> None:
        self.broker = self.enter_context(servers.Redis(persist=True))
        self.backend = self.enter_context(DurableRedis() if self.kind == "redis" else servers.Postgres(fsync=True))
        for number in range(1, WORKERS + 1):
            self.workers.append(Worker(self, number))
            self.callback(self.workers[-1].close)

    def notes(self):
        return read_notes(sorted(self.folder.glob("*.notes")))


def empty(server: servers.Redis) -> None:
    with redis.Redis.from_url(server.url, socket_timeout=10) as client:
        client.flushall()
