"""`OTLPExport` in real workers, over real OTLP/HTTP."""

import os
import subprocess
import sys
import textwrap
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.fleet import ROOT

AN_HOUR = "3600000"


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.spans, self.metrics = [], [], []
        #: Requests hang while this is clear.
        self.answering = threading.Event()
        self.answering.set()
        # Unless a test shortens the delays, only a flush exports anything.
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": AN_HOUR,
            "OTEL_METRIC_EXPORT_INTERVAL": AN_HOUR,
            "no_proxy": "127.0.0.1",
        }

    def named(self, name):
        return [each for each in self.spans + self.metrics if each.name == name]

    def receive(self, path, body):
        if path == "/v1/traces":
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.spans += [received(group, span) for scope in group.scope_spans for span in scope.spans]
        elif path == "/v1/metrics":
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.metrics += [received(group, metric) for scope in group.scope_metrics for metric in scope.metrics]


def received(group, message):
    resource = {pair.key: pair.value.string_value for pair in group.resource.attributes}
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return SimpleNamespace(resource=resource, **fields)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(self)
        self.server.answering.wait()
        self.server.receive(self.path, body)
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        yield collector
        collector.answering.set()
        collector.shutdown()


@pytest.fixture
def fleet(make_fleet, redis_server, collector):
    fleet = make_fleet(redis_server.url)
    fleet.environment |= collector.environment
    fleet.environment["PYTHONPATH"] += os.pathsep + str(ROOT / "examples")
    return fleet


def write(fleet, source):
    head = "from dramatiq_recurring.otel import OTLPExport\nset_up()[0].add_middleware(OTLPExport())\n"
    fleet.write(head + textwrap.dedent(source))


def test_each_process_exports_under_its_own_id_and_flushes_on_shutdown(fleet, collector):
    write(fleet, 'dramatiq.actor(lambda: note("pass"), actor_name="sweep", recurring="every 200ms")')
    command = fleet.start(
        processes=2,
        OTEL_SERVICE_NAME="shop",
        OTEL_RESOURCE_ATTRIBUTES="service.instance.id=pod,region=south",
        OTEL_EXPORTER_OTLP_HEADERS="x-team=ops",
    )
    fleet.wait_for("pass", 3)
    assert not collector.requests
    command.terminate()
    assert command.wait() == 0
    assert len(collector.named("pass sweep")) == len(fleet.events("pass"))
    points = [point for metric in collector.named("dramatiq_recurring.passes") for point in metric.sum.data_points]
    assert sum(point.as_int for point in points) == len(fleet.events("pass"))
    resources = [metric.resource for metric in collector.named("dramatiq_recurring.worker.count")]
    assert len({resource["service.instance.id"] for resource in resources}) == 2
    assert {(resource["service.name"], resource["region"]) for resource in resources} == {("shop", "south")}
    assert all(span.resource in resources for span in collector.spans)
    assert {request.headers["x-team"] for request in collector.requests} == {"ops"}


def test_the_reaction_polls_warn_deadline_arrives_while_the_pass_runs(fleet, collector):
    write(
        fleet,
        """
        import fake_github, reaction_poll

        class GitHub(fake_github.FakeGitHub):
            def reactions(self, comment_id):
                note("request")
                wait_for("answer")
                return super().reactions(comment_id)

        @dramatiq.actor(recurring="every 5m", warn_after="200ms", fan_out_limit=8)
        def poll_reactions():
            with GitHub(deleted=[20]) as github:
                reaction_poll.poll(github.url, reaction_poll.Comments(range(1, 41)))
        """,
    )
    fleet.start(OTEL_BSP_SCHEDULE_DELAY="50")
    fleet.wait_for("request", 8)
    [warning] = fleet.wait_until(lambda: collector.spans[:])
    assert warning.name == "warn_deadline poll_reactions"
    fleet.set("answer")
    [root] = fleet.wait_until(lambda: collector.named("pass poll_reactions"))
    [fan_out], items = collector.named("fan_out"), collector.named("fan_out.item")
    assert {span.trace_id for span in collector.spans} == {root.trace_id}
    assert (root.parent_span_id, warning.parent_span_id, fan_out.parent_span_id) == (b"", root.span_id, root.span_id)
    assert [item.parent_span_id for item in items] == [fan_out.span_id] * 40
    starts = [item.start_time_unix_nano for item in items]
    assert max(sum(item.start_time_unix_nano <= at < item.end_time_unix_nano for item in items) for at in starts) == 8


def test_a_hung_collector_holds_up_no_pass_renewal_or_shutdown(fleet, collector):
    write(
        fleet,
        """
        dramatiq.actor(lambda: note("pass"), actor_name="sweep", recurring="every 100ms")

        @dramatiq.actor(recurring="every 1h", warn_after="100ms", lease_ttl="10s")
        def long():
            note("long")
            wait_for("end")
        """,
    )
    collector.answering.clear()
    command = fleet.start(
        OTEL_BSP_SCHEDULE_DELAY="50", OTEL_METRIC_EXPORT_INTERVAL="50", OTEL_EXPORTER_OTLP_TIMEOUT="3600"
    )
    fleet.wait_for("long")
    fleet.wait_until(lambda: {request.path for request in collector.requests} == {"/v1/traces", "/v1/metrics"})

    def expiry():
        return fleet.control.status("long")[0].running.lease_expires_at

    before = expiry()
    fleet.wait_for("pass", len(fleet.events("pass")) + 5)
    fleet.wait_until(lambda: expiry() > before)
    fleet.set("end")
    command.terminate()
    assert command.wait() == 0
    assert fleet.outcomes("long") == ["succeeded"]


def test_an_unsupported_protocol_stops_the_command(fleet):
    write(fleet, "")
    command = fleet.start(wait=False, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert command.wait() != 0
    assert "doesn't support OTEL_EXPORTER_OTLP_PROTOCOL='grpc'. Set it to http/protobuf" in command.log


APP = """
import threading, dramatiq
from dramatiq.brokers.stub import StubBroker
from dramatiq_recurring import Recurring, fan_out
from dramatiq_recurring.otel import OTLPExport

broker, ran = StubBroker(), threading.Event()
broker.add_middleware(OTLPExport())

def work():
    worker = dramatiq.Worker(broker, worker_threads=1, worker_timeout=20)
    worker.start()
    assert ran.wait(60)
    worker.stop()
    ran.clear()
"""
CHAIN = """
broker.add_middleware(Recurring())
dramatiq.actor(ran.set, actor_name="sweep", broker=broker, recurring="every 1h")
"""


@pytest.fixture
def run(collector):
    """Runs a script in a process of its own, since providers can be set only once. Gives what it wrote to stderr."""

    def run(*parts, status=0, **environment):
        source = "\n".join(map(textwrap.dedent, parts))
        environment = os.environ | collector.environment | environment
        done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr

    return run


def test_nothing_starts_until_an_embedded_worker_boots(run, collector):
    before = """
        import sys
        connections = []
        sys.addaudithook(lambda event, _: event == "socket.connect" and connections.append(event))
    """
    assert run(before, APP, CHAIN, "assert threading.active_count() == 1 and not connections", "work()") == ""
    assert collector.named("pass sweep") and collector.named("dramatiq_recurring.passes")


def test_a_second_worker_exports_too_and_neither_needs_recurring(run, collector):
    twice = """
        @dramatiq.actor(broker=broker)
        def job():
            fan_out(str, [1])
            ran.set()

        for _ in range(2):
            job.send()
            work()
    """
    assert "Overriding" not in run(APP, twice)
    assert len(collector.named("fan_out")) == 2


def test_an_apps_own_provider_is_left_alone_and_flushed(run, collector):
    own = """
        import sys
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter(out=sys.stderr)))
        trace.set_tracer_provider(provider)
    """
    printed = run(APP, CHAIN, own, "work()", OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="grpc")
    assert printed.startswith("{") and '"name": "pass sweep"' in printed
    assert {request.path for request in collector.requests} == {"/v1/metrics"}


@pytest.mark.parametrize(
    ("environment", "paths"),
    [
        ({"OTEL_SDK_DISABLED": "true", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, set()),
        (
            {
                "OTEL_METRICS_EXPORTER": "none",
                "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
                "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            },
            {"/v1/traces"},
        ),
    ],
)
def test_the_environment_switches_signals_off(run, collector, environment, paths):
    assert run(APP, CHAIN, "work()", **environment) == ""
    assert {request.path for request in collector.requests} == paths


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER='zipkin'. Set it to otlp or none"),
        ({"OTEL_METRIC_EXPORT_INTERVAL": "-1"}, "OTLPExport can't start. Check the OTEL_* variables"),
    ],
)
def test_a_bad_setting_stops_the_boot(run, environment, message):
    assert message in run(APP, CHAIN, "work()", status=1, **environment)


def test_without_the_extra_only_the_export_fails_and_names_the_install_command(run):
    source = """
        import sys
        sys.modules["opentelemetry.sdk"] = sys.modules["opentelemetry.exporter"] = None
        import dramatiq_recurring
        import dramatiq_recurring.otel
    """
    assert run(source, status=1).endswith('pip install "dramatiq-recurring[otel]"\n')
