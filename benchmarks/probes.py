"""Messages sent at a steady pace during a window, to see how late each starts."""

import math
import threading
import time
from collections.abc import Iterator

from benchmarks import recorder
from benchmarks.brokers import send
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet

#: Seconds between probes.
PACE = 0.2


class Probes(threading.Thread):
    """`actor` is called with `args` and then the time of sending, which it adds to `stream`."""

    def __init__(self, fleet: Fleet, seconds: float, actor: str, stream: recorder.Stream, *args: object) -> None:
        super().__init__(daemon=True)
        self._fleet, self._count = fleet, round(seconds / PACE)
        self._actor, self._stream, self._arguments = actor, stream, args
        self.start()

    def run(self) -> None:
        send(self._fleet.load.broker_url, self._actor, self._paced())

    def figure(self, title: str) -> Figure:
        """The worst lateness, which is infinite if one hasn't run."""
        self.join()
        late = sorted((began - sent) * 1000 for sent, began in self._stream.read(self._fleet.folder))
        note = f"p50 {late[len(late) // 2]:,.1f} ms; " if late else ""
        worst = late[-1] if len(late) == self._count else math.inf
        measure = Measure(title, "ms", target=1000)
        return Figure(measure, self._fleet.contender.name, [worst], f"{note}{len(late)} of {self._count} ran")

    def _paced(self) -> Iterator[tuple]:
        for _ in range(self._count):
            yield *self._arguments, time.time()
            time.sleep(PACE)
