"""Injects faults, several at a time, and keeps the list that the checker reads."""

import random
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import Event

from dramatiq_recurring.errors import BackendError

from . import evidence as e
from .evidence import Fault
from .rig import Rig, Worker, empty
from .watcher import Watcher

#: Each kind's share of a deck, and the range of its length in seconds. Drawing from a deck leaves no kind out.
DECK = {
    e.KILL: (4, (0, 3)),
    e.TERMINATE: (2, (0, 1)),
    e.FREEZE: (3, (0.2, 5)),
    e.LONG_FREEZE: (2, (12, 25)),
    e.CUT: (3, (0.5, 14)),
    e.HANG: (3, (0.5, 14)),
    e.BACKEND_RESTART: (1, (0, 12)),
    e.BACKEND_CRASH: (1, (0, 3)),
    e.BROKER_RESTART: (2, (0, 6)),
    e.PURGE: (3, (0, 0)),
}
#: Seconds between faults, and before the first emptying of a Redis backend and between later ones.
GAP = (1.5, 6.5)
FIRST_EMPTYING, EMPTYING_PERIOD = 45, 420
#: Seconds that a thawed worker is left alone. The checker couldn't tell one freeze's end from the next's start.
_REST = 2.5
_SHUTDOWN_LIMIT = 90


class Injector:
    def __init__(self, rig: Rig, watcher: Watcher, seed: int) -> None:
        self._rig, self._watcher, self._random = rig, watcher, random.Random(seed)
        self.faults: list[Fault] = []
        #: What workers did that they shouldn't have.
        self.mishaps: list[str] = []
        self._deck: list[str] = []
        self._busy: dict[object, Future] = {}
        self._pool = ThreadPoolExecutor(16)
        self._aborted = Event()

    def run(self, seconds: float) -> None:
        """Return once the time is up and every fault has healed."""
        began = time.monotonic()
        empty_at = began + FIRST_EMPTYING
        try:
            while time.monotonic() < began + seconds:
                self._replace_the_dead()
                if self._rig.kind == "redis" and time.monotonic() > empty_at:
                    self._empty_backend()
                    empty_at += EMPTYING_PERIOD
                self._inject()
                time.sleep(self._random.uniform(*GAP))
            self._wait_for_calm()
            self._replace_the_dead()
        finally:
            self._aborted.set()
            self._pool.shutdown()

    def _inject(self) -> None:
        if len(self._deck) < len(DECK):
            fresh = [kind for kind, (share, _) in DECK.items() for _ in range(share)]
            self._deck += self._random.sample(fresh, len(fresh))
        for kind in self._deck:
            if free := [(target, act) for target, act in self._targets(kind) if self._is_free(target)]:
                target, act = self._random.choice(free)
                self._deck.remove(kind)
                self._busy[target] = self._pool.submit(act, kind, self._random.uniform(*DECK[kind][1]))
                return

    def _targets(self, kind: str) -> list[tuple[object, Callable[[str, float], None]]]:
        rig = self._rig
        if kind in (e.BACKEND_RESTART, e.BACKEND_CRASH):
            return [(rig.backend, lambda *args: self._restart(rig.backend, *args))]
        if kind == e.BROKER_RESTART:
            return [(rig.broker, lambda *args: self._restart(rig.broker, *args))]
        if kind == e.PURGE:
            return [(rig.broker, self._purge)]
        if kind in (e.CUT, e.HANG):
            return [(w.link, lambda *args, w=w: self._break_link(w, *args)) for w in rig.workers]
        if kind in (e.FREEZE, e.LONG_FREEZE):
            return [(w, lambda *args, w=w: self._freeze(w, *args)) for w in rig.workers if w.ready]
        # The first worker is never ended, so that one process is old enough to show a leak.
        return [(w, lambda *args, w=w: self._end(w, *args)) for w in rig.workers[1:] if w.ready]

    def _is_free(self, target: object) -> bool:
        future = self._busy.get(target)
        return future is None or (future.done() and future.result() is None)

    def _record(self, kind: str, start: float, process: str | None = None) -> None:
        self.faults.append(Fault(kind, start, time.time(), process))

    def _end(self, worker: Worker, kind: str, seconds: float) -> None:
        start = time.time()
        if kind == e.KILL:
            worker.signal(signal.SIGKILL)
            start = time.time()  # The checker takes it to be dead from here.
        else:
            worker.command.terminate()
            try:
                worker.command.wait(_SHUTDOWN_LIMIT)
            except subprocess.TimeoutExpired:
                self.mishaps.append(f"{worker.name} was still running {_SHUTDOWN_LIMIT} s after SIGTERM")
        worker.kill()
        self._record(kind, start, worker.name)
        self._aborted.wait(seconds)
        worker.start()

    def _freeze(self, worker: Worker, kind: str, seconds: float) -> None:
        start = time.time()
        worker.signal(signal.SIGSTOP)
        self._aborted.wait(seconds)
        worker.signal(signal.SIGCONT)
        self._record(kind, start, worker.name)
        self._aborted.wait(_REST)

    def _break_link(self, worker: Worker, kind: str, seconds: float) -> None:
        start = time.time()
        worker.link.cut() if kind == e.CUT else worker.link.hang()
        self._aborted.wait(seconds)
        worker.link.heal()
        # The link outlives its processes.
        self._record(kind, start, f"w{worker.number}")

    def _restart(self, server, kind: str, seconds: float) -> None:
        start = time.time()
        server.kill() if kind == e.BACKEND_CRASH else server.stop()
        self._aborted.wait(seconds)
        for _ in range(10):
            # Postgres won't start until the children of a killed server have noticed and gone.
            with suppress(RuntimeError):
                server.start()
                break
            time.sleep(0.5)
        server.start()
        self._record(kind, start)

    def _purge(self, kind: str, seconds: float) -> None:
        start = time.time()
        empty(self._rig.broker)
        self._record(kind, start)

    def _empty_backend(self) -> None:
        """Alone, since the promise rests on live workers: they restore what they knew, and a new one knows nothing."""
        self._wait_for_calm()
        time.sleep(5)
        with suppress(BackendError):
            self._watcher.read_history()
        start = time.time()
        empty(self._rig.backend)
        self._record(e.EMPTY, start)
        time.sleep(5)

    def _wait_for_calm(self) -> None:
        for future in self._busy.values():
            future.result()
        deadline = time.monotonic() + 60
        while not all(worker.ready for worker in self._rig.workers) and time.monotonic() < deadline:
            time.sleep(0.2)

    def _replace_the_dead(self) -> None:
        for worker in self._rig.workers:
            if self._is_free(worker) and (status := worker.command.poll()) is not None:
                self.mishaps.append(f"{worker.name} exited by itself, with status {status}")
                worker.start()
