"""The dashboard at 100,000 chains: how fast its pages answer, and what open tabs cost the backend and the passes."""

import re
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from threading import Event

import psutil

from benchmarks import recorder
from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS, python
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.revisions import launch_options
from tests.servers import HOST, free_port

CHAINS = 100_000
#: Seconds between a tab's updates, as in the dashboard's script.
UPDATES = 2
#: Seconds that a measured stretch lasts at least, so that it has the slower readings of a timeline in it.
STRETCH = 20
TABS = (
    "/",
    "/?actor=tick",
    "/?q=tick:7",
    "/?state=scheduled",
    "/timeline?window=1h",
    "/timeline?window=24h",
    "/chain?name=tick:1",
    "/chain?name=tick:2",
    "/leases",
    "/workers",
)


def ten_tabs(plan: Plan) -> Iterator[Figure]:
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES):
        runs = []
        for _ in range(plan.repeats):
            with Fleet(contender, Load(chains=plan.count or CHAINS, period=3600, backend_apart=True)) as fleet:
                runs.append(_measure(fleet))
        for measure in runs[0]:
            yield Figure(measure, contender.name, [readings[measure] for readings in runs])


def _measure(fleet: Fleet) -> dict[Measure, float]:
    fleet.start()
    # Passes that fell due during the registration are late for that reason.
    time.sleep(5)
    began = time.time()
    time.sleep(20)
    alone = _lateness(fleet, began)

    with _dashboard(fleet) as (port, process):
        with _open(port, TABS) as answers:
            _next_reading(fleet, answers)
            began, cpu = time.time(), sum(process.cpu_times()[:2])
            for times in answers.seconds.values():
                times.clear()
            _next_reading(fleet, answers, after=STRETCH)
            share = (sum(process.cpu_times()[:2]) - cpu) / (time.time() - began)
        watched, memory = _lateness(fleet, began), process.memory_info().rss / 1e6

        # With the workers gone, all that the backend does is for the dashboard.
        fleet.crash(fleet.worker_pids[0])
        one, ten = (_backend_share(fleet, port, tabs) for tabs in (TABS[:1], TABS))

    pages, prefix = answers.seconds.values(), f"Dashboard at {fleet.load.chains:,} chains"
    return {
        Measure(f"{prefix}: the slowest page's median", "ms", target=300): 1000 * max(map(statistics.median, pages)),
        Measure(f"{prefix}: the slowest answer to ten tabs", "ms", target=300): 1000 * max(map(max, pages)),
        Measure(f"{prefix}: the backend's CPU for one tab", "ms a second"): 1000 * one,
        # The aim is "about the same".
        Measure(f"{prefix}: the backend's CPU for ten tabs, over that for one", "times", target=1.5): ten / one,
        Measure(f"{prefix}: its own CPU for ten tabs", "ms a second"): 1000 * share,
        Measure(f"{prefix}: its resident memory", "MB"): memory,
        Measure(f"{prefix}: p99 start lateness with no tab", "ms"): alone,
        Measure(f"{prefix}: p99 start lateness with ten tabs", "ms", target=50): watched,
    }


class _Answers:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        #: The time of the reading that the overview shows.
        self.as_of = ""


@contextmanager
def _dashboard(fleet: Fleet) -> Iterator[tuple[int, psutil.Process]]:
    port, log = free_port(), Path(fleet.folder, "dashboard.log")
    command = python("dramatiq_recurring", "--backend", fleet.load.backend_url, "web", "--port", str(port))
    with open(log, "w") as file:
        server = subprocess.Popen(command, stderr=file, **launch_options(fleet.contender.revision, {}))
    try:
        if not fleet.wait_until(lambda: "is at" in log.read_text(), timeout=30):
            raise fleet.error(f"the dashboard did not start: {log.read_text()}")
        yield port, psutil.Process(server.pid)
    finally:
        server.kill()
        server.wait()


@contextmanager
def _open(port: int, paths: Sequence[str]) -> Iterator[_Answers]:
    answers, closed = _Answers(), Event()

    def tab(number: int, path: str) -> None:
        wait = UPDATES * number / len(paths)
        with closing(HTTPConnection(HOST, port, timeout=30)) as connection:
            while not closed.wait(wait):
                began = time.perf_counter()
                connection.request("GET", path, headers={"X-Refresh": "1"})
                response = connection.getresponse()
                page = response.read().decode()
                answers.seconds[path].append(time.perf_counter() - began)
                assert response.status == 200, page
                if path == "/" and (found := re.search(r"As of ([\d:]+)", page)):
                    answers.as_of = found[1]
                wait = UPDATES

    with ThreadPoolExecutor(len(paths)) as pool:
        tabs = [pool.submit(tab, number, path) for number, path in enumerate(paths)]
        try:
            yield answers
        finally:
            closed.set()
    for each in tabs:
        each.result()


def _next_reading(fleet: Fleet, answers: _Answers, *, after: float = 0) -> None:
    """Every stretch that is measured runs from one new reading to another, and so has a whole number of them."""
    time.sleep(after)
    for _ in range(1 if answers.as_of else 2):
        before = answers.as_of
        if not fleet.wait_until(lambda before=before: answers.as_of != before, timeout=300):
            raise fleet.error("the dashboard showed no new reading")


def _backend_share(fleet: Fleet, port: int, paths: Sequence[str]) -> float:
    with _open(port, paths) as answers:
        _next_reading(fleet, answers)
        began, cpu = time.time(), fleet.backend_cpu()
        _next_reading(fleet, answers, after=STRETCH)
        return (fleet.backend_cpu() - cpu) / (time.time() - began)


def _lateness(fleet: Fleet, since: float) -> float:
    """The p99, in milliseconds, of passes due from then until now."""
    until = time.time()
    time.sleep(1)
    late = [began - due for due, began in recorder.passes.read(fleet.folder) if since <= due < until]
    return 1000 * statistics.quantiles(late, n=100, method="inclusive")[-1]
