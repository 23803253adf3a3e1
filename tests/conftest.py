import os
import uuid
from itertools import islice

import pytest

from dramatiq_recurring.backends import MemoryBackend, backend_for_url
from tests.restartable import RestartableBackend

from . import servers
from .fleet import Fleet
from .world import World


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each process is dealt a run of tests, and the longest start each run. Left to the end, they idle the others."""
    processes = getattr(config, "workerinput", {}).get("workercount", 1)
    slow = {item: None for item in items if item.path.parent.name in ("model", "production", "simulation")}
    rest, runs = iter([item for item in items if item not in slow]), []
    for process in range(processes):
        first, size = list(slow)[process::processes], (len(items) - len(runs)) // (processes - process)
        runs += [*first, *islice(rest, max(size - len(first), 0))]
    items[:] = [*runs, *rest]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing server skips on a laptop. In CI any skip is a failure."""
    report = yield
    missing = call.excinfo is not None and call.excinfo.errisinstance(servers.MissingServer)
    if missing:
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], str(call.excinfo.value))
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DRAMATIQ_RECURRING_", "OTEL_")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def redis_server():
    """Shared, so a test that stops or empties its server starts another."""
    with servers.Redis() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with servers.Postgres() as server:
        yield server


@pytest.fixture
def namespace():
    return f"test{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["redis", "postgres"])
def backend_server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture(params=["memory", "redis", "postgres"])
def backend(request, namespace):
    if request.param == "memory":
        backend = MemoryBackend()
    else:
        backend = backend_for_url(request.getfixturevalue(f"{request.param}_server").url, namespace)
    yield backend
    backend.close()


@pytest.fixture(params=[True, False], ids=["handoff", "hooks"])
def handoff(request):
    return request.param


@pytest.fixture
def world(backend, handoff):
    """Workers on a manual clock: on each backend, with and without the hand-off."""
    with World(backend, handoff) as world:
        yield world


@pytest.fixture
def quick_world():
    """The same in memory alone, for long stretches of time and for what no backend affects."""
    with World(RestartableBackend(), handoff=True) as world:
        yield world


@pytest.fixture
def make_fleet(tmp_path, namespace):
    """Gives `make(broker_url, backend_url=None)`."""
    fleets = []

    def make(broker_url, backend_url=None):
        fleets.append(Fleet(tmp_path, namespace, broker_url, backend_url))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.close()


@pytest.fixture
def fleet(make_fleet, redis_server, backend_server):
    """Real `dramatiq` commands on a Redis broker, with each backend."""
    return make_fleet(redis_server.url, backend_server.url)


@pytest.fixture(scope="session")
def _span_exporter():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    if not isinstance(trace.get_tracer_provider(), TracerProvider):
        trace.set_tracer_provider(TracerProvider())
    exporter = InMemorySpanExporter()
    trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(exporter))
    return exporter


@pytest.fixture
def spans(_span_exporter):
    """Gives the spans of this process that have ended during the test, or those with one name."""
    _span_exporter.clear()
    return lambda name=None: [span for span in _span_exporter.get_finished_spans() if name in (None, span.name)]
