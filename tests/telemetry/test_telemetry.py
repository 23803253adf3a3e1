"""The spans and metrics that docs/telemetry.md promises, on the manual clock."""

import asyncio
import re
from pathlib import Path

import pytest
from dramatiq.middleware import AsyncIO
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.trace import SpanKind, StatusCode

from dramatiq_recurring import current_pass, telemetry
from dramatiq_recurring.backends import MemoryBackend
from dramatiq_recurring.backends.store import Store
from tests.world import World

PREFIX = "dramatiq_recurring."
tracer = trace.get_tracer("app")


@pytest.fixture
def world(handoff):
    with World(MemoryBackend(), handoff) as world:
        yield world


@pytest.fixture(scope="session")
def _reader():
    reader = InMemoryMetricReader(dict.fromkeys([Counter, Histogram], AggregationTemporality.DELTA))
    metrics.set_meter_provider(MeterProvider(metric_readers=[reader]))
    return reader


@pytest.fixture
def collect(_reader, monkeypatch):
    """Gives what was measured since the last call. Gauges see through the workers that are passed."""

    def collect(*workers):
        monkeypatch.setattr(telemetry, "watchers", [worker.engine.announcer.watched for worker in workers])
        monkeypatch.setattr(telemetry, "stores", [Store(w.clock.backend, w.clock.source) for w in workers])
        return Measured(_reader.get_metrics_data())

    collect()
    return collect


class Measured(dict):
    def __init__(self, data):
        for resource in data.resource_metrics if data else ():
            for scope in resource.scope_metrics:
                if scope.scope.name == "dramatiq_recurring":
                    self.update({metric.name.removeprefix(PREFIX): metric for metric in scope.metrics})

    def points(self, name, **wanted):
        points = self[name].data.data_points if name in self else ()
        return [point for point in points if wanted.items() <= attributes(point).items()]

    def total(self, name, **wanted):
        return sum(point.value for point in self.points(name, **wanted))


def attributes(span_or_point):
    return {name.removeprefix(PREFIX): value for name, value in span_or_point.attributes.items()}


def links(span):
    return [(link.context.trace_id, link.context.span_id) for link in span.links]


def ids(span):
    return span.context.trace_id, span.context.span_id


def boot(world, body=lambda: None, schedule="every 1m", middleware=None, **options):
    app = world.app(middleware)
    app.actor(body, actor_name="job", recurring=schedule, **options)
    return world.boot(app)


def fail():
    raise ConnectionError("refused")


def test_each_pass_is_the_root_of_its_own_trace_and_links_to_the_one_before(world, spans):
    worker = boot(world)
    world.advance("61s")
    world.stop(worker)
    boot(world)
    world.advance("61s")
    first, second, third = passes = spans()
    assert {(span.name, span.kind, span.parent) for span in passes} == {("pass job", SpanKind.CONSUMER, None)}
    assert len({span.context.trace_id for span in passes}) == 3
    assert [links(span) for span in passes] == [[], [ids(first)], [ids(second)]]
    assert world.status("job").last.trace_id == f"{third.context.trace_id:032x}"


def test_a_pass_ignores_a_span_that_other_middleware_made_current(world, spans):
    worker = boot(world)
    with tracer.start_as_current_span("outer"):
        worker.step()
    assert [span.parent for span in spans("pass job")] == [None]


def test_a_pass_describes_itself(world, spans):
    tokens = []
    world.stop(boot(world))
    world.advance("2m 7s")
    boot(world, lambda: tokens.append(current_pass().token))
    world.advance()
    [span] = spans()
    assert span.status.status_code is StatusCode.UNSET
    assert attributes(span) == {
        "chain": "job",
        "actor": "job",
        "occurrence": "2027-01-04T00:02:00+00:00",
        "lateness": 7,
        "missed": 2,
        "attempt": 1,
        "token": tokens[0],
        "cause": "schedule",
        "worker": world.status("job").last.worker,
        "outcome": "succeeded",
    }


def query():
    tracer.start_span("query").end()


async def async_query():
    await asyncio.sleep(0)
    query()


@pytest.mark.parametrize("body", [query, async_query])
def test_the_pass_is_current_in_its_body_and_not_afterwards(world, spans, body):
    worker = boot(world, body, middleware=[AsyncIO()])
    worker.step()
    query()
    inside, outside = spans("query")
    assert inside.parent == spans("pass job")[0].context
    assert outside.parent is None


def test_each_failed_attempt_is_an_error_span(world, spans):
    boot(world, fail, "every 1h", max_retries=1)
    world.advance("10m")
    assert [attributes(span)["attempt"] for span in spans()] == [1, 2]
    for span in spans():
        assert span.status.status_code is StatusCode.ERROR
        assert (attributes(span)["outcome"], span.attributes["error.type"]) == ("failed", "ConnectionError")
        assert span.events[0].attributes["exception.message"] == "refused"


def test_a_skipped_pass_is_no_error(world, spans):
    boot(world, only_if=lambda: False)
    world.advance()
    [span] = spans()
    assert (attributes(span)["outcome"], span.status.status_code) == ("skipped", StatusCode.UNSET)


def test_a_warn_deadline_is_reported_once_while_the_pass_goes_on(world, spans, collect, caplog):
    seen = []

    def slow():
        for duration in ("29s", "1s", "5m"):
            world.advance(duration)
            seen.append((len(spans()), collect().total("warn_deadlines", actor="job"), len(caplog.records)))

    boot(world, slow, "every 1h", warn_after="30s")
    world.advance()
    assert seen == [(0, 0, 0), (1, 1, 1), (1, 0, 1)]
    warning, span = spans()
    assert (warning.name, warning.parent, attributes(warning)["warn_after"]) == ("warn_deadline job", span.context, 30)
    assert attributes(span)["outcome"] == "succeeded"


def test_whoever_takes_over_reports_the_lost_pass_once(world, spans, collect):
    taken_over = []

    def die():
        world.advance("6s")
        world.kill(worker)
        boot(world, schedule="every 1h", lease_ttl="10s")
        boot(world, schedule="every 1h", lease_ttl="10s")
        world.advance("30s")
        taken_over.extend(spans())

    worker = boot(world, die, "every 1h", lease_ttl="10s", warn_after="2s")
    world.advance()
    warning, lost, made_up = taken_over
    assert (lost.name, attributes(lost)["outcome"], lost.status.status_code) == ("pass job", "lost", StatusCode.ERROR)
    assert attributes(lost)["token"] == attributes(warning)["token"] < attributes(made_up)["token"]
    assert lost.start_time == world.start.timestamp() * 1e9 < lost.end_time
    assert lost.context.trace_id == warning.context.trace_id == made_up.links[0].context.trace_id
    assert (made_up.parent, attributes(made_up)["attempt"]) == (None, 2)
    measured = collect()
    assert [measured.total("passes", outcome=outcome) for outcome in ("lost", "succeeded")] == [1, 1]


def test_the_span_of_a_killed_pass_ends_when_its_lease_ran_out(world, spans):
    def die():
        world.kill(worker)
        boot(world, schedule="after 10s")
        world.advance("15s")
        taken_over.extend(spans("pass job"))

    taken_over, worker = [], boot(world, die, "after 10s")
    world.advance()
    [lost] = [span for span in taken_over if attributes(span)["outcome"] == "lost"]
    assert lost.end_time == (world.start.timestamp() + 10) * 1e9


def test_a_holder_that_wakes_too_late_counts_a_lost_lease(world, spans, collect):
    def freeze():
        with world.frozen(worker):
            boot(world, schedule="every 1h", lease_ttl="10s")
            world.advance("20s")
        current_pass().save("late")

    worker = boot(world, freeze, "every 1h", lease_ttl="10s")
    world.advance()
    assert (attributes(spans()[-1])["outcome"], spans()[-1].attributes["error.type"]) == ("lost", "LeaseLost")
    measured = collect()
    assert measured.total("lost_leases", actor="job") == measured.total("passes", outcome="lost") == 1


def test_the_steps_of_a_run_share_a_trace_across_workers(world, spans, collect):
    for queue in ("a", "b"):
        app = world.app()
        steps = [
            app.actor(fail, actor_name="first", queue_name="a"),
            app.actor(query, actor_name="second", queue_name="b"),
        ]
        app.recurring.sequence("ops", "every 1h", steps)
        world.boot(app, queues=[queue])
    world.advance("61m")
    runs = spans("run ops")
    assert [run.parent for run in runs] == [None, None]
    assert runs[0].context.trace_id != runs[1].context.trace_id
    for step in ("first", "second"):
        assert [(span.parent.trace_id, span.parent.span_id) for span in spans(f"pass {step}")] == list(map(ids, runs))
    assert collect().total("passes", chain="ops", actor="first", outcome="failed") == 2


def test_a_message_sent_by_hand_is_a_pass_but_an_ordinary_singleton_is_not(world, spans):
    app = world.app()
    actors = [
        app.actor(query, actor_name="job", recurring="@yearly"),
        app.actor(query, actor_name="plain", singleton=True),
    ]
    world.boot(app)
    for actor in actors:
        actor.send()
    world.advance("1s")
    assert [span.name for span in spans()] == ["query", "pass job", "query"]
    assert attributes(spans("pass job")[0])["cause"] == "message"


def test_duration_and_lateness_have_buckets_that_reach_hours(world, collect):
    world.stop(boot(world, schedule="every 1d"))
    world.advance("90m")
    boot(world, lambda: world.advance("3h"), "every 1d")
    world.advance()
    measured = collect()
    for name, seconds in [("pass.duration", 3 * 3600), ("pass.lateness", 5400)]:
        [point] = measured.points(name, actor="job")
        assert (point.count, point.sum, measured[name].unit) == (1, seconds, "s")
        assert point.explicit_bounds[0] <= 0.001 and point.explicit_bounds[-1] > seconds


def test_missed_occurrences_are_counted(world, collect):
    world.stop(boot(world))
    world.advance("5m 30s")
    boot(world)
    world.advance("2m")
    assert collect().total("missed_occurrences", actor="job") == world.status("job").missed == 5


def test_only_an_overdue_successor_counts_as_a_revival(world, collect):
    worker = boot(world, schedule="every 5m")
    world.advance("9m 50s")
    assert collect().total("revivals") == 0
    world.kill(worker)
    boot(world, schedule="every 5m")
    world.advance("1m")
    assert collect().total("revivals", actor="job") == 1


def test_gauges_follow_a_chain_into_staleness_and_out(world, collect):
    broken = []
    worker = boot(world, lambda: broken and fail(), stale_after="5m", max_retries=0)

    def gauges(after):
        world.advance(after)
        measured = collect(worker)
        return [point.value for name in ("last_success.age", "stale") for point in measured.points(name, actor="job")]

    assert gauges("70s") == [10, 0]
    broken.append(True)
    assert gauges("4m") == [250, 0]
    assert gauges("1m") == [310, 1]
    broken.clear()
    assert gauges("1m") == [10, 0]


def test_gauges_sum_run_time_chains_by_actor_and_one_worker_counts_for_all(world, collect, monkeypatch):
    broken, app = {"a", "b"}, world.app()
    app.actor(lambda key: key in broken and fail(), actor_name="sync", stale_after="5m", max_retries=0)
    app.recurring.declare("sync", "every 1m", key="a", args=["a"])
    worker = world.boot(app)
    app.recurring.schedule_many("sync", {key: {"schedule": "every 1m", "args": [key]} for key in "bc"})
    scans, scan = [], world.backend.scan
    monkeypatch.setattr(world.backend, "scan", lambda prefix: scans.append(prefix) or scan(prefix))

    def gauges():
        measured = collect(worker)
        return [point.value for name in ("last_success.age", "stale") for point in measured.points(name, chain="sync")]

    world.advance("6m")
    assert gauges() == gauges() == [360, 2]
    assert len(scans) == 1
    broken.remove("a")
    world.advance("1m")
    assert gauges() == [420, 1]
    app.recurring.unschedule("sync", key="b")
    world.advance("1m")
    assert gauges() == [0, 0]


def test_counters_start_at_zero(world, collect):
    boot(world, schedule="@yearly")
    measured = collect()
    for name in ("warn_deadlines", "revivals", "lost_leases", "missed_occurrences"):
        assert [point.value for point in measured.points(name, actor="job")] == [0]
    assert [point.value for point in measured.points("passes", actor="job")] == [0] * 4


def test_a_worker_with_no_chain_is_counted_while_it_runs(world, collect):
    assert collect(world.boot(world.app())).total("worker.count") == 1
    assert "worker.count" not in collect()


@pytest.fixture
def tenants(world, spans, collect):
    """Every metric, from a declared keyed chain and a run-time one."""
    app = world.app()
    sync = app.actor(lambda shop: world.advance("2m"), actor_name="sync", singleton="shop:{shop}")
    app.recurring.declare(sync, "every 1m", key="acme", args=["acme"], warn_after="1s")
    worker = world.boot(app)
    app.recurring.schedule(sync, "every 1m", key="globex", args=["globex"], warn_after="1s")
    world.advance("10m")
    telemetry.incident("clash")
    return collect(worker)


def test_tenant_keys_go_on_spans_and_never_on_metrics(tenants, spans):
    assert {attributes(span)["chain"] for span in spans("pass sync")} == {"sync:acme", "sync:globex"}
    values = {value for name in tenants for point in tenants.points(name) for value in point.attributes.values()}
    assert values == {"sync", "succeeded", "failed", "lost", "skipped", "clash", "key:shop:{shop}"}


def test_metrics_are_the_documented_ones_and_follow_the_naming_rules(tenants):
    page = (Path(__file__).parents[2] / "docs/telemetry.md").read_text()
    documented = re.findall(r"^\| `([\w.]+)` \| [\w -]+ \| `(\S+)` \|", page.partition("## Metrics")[2], re.M)
    assert dict(documented) == {name: metric.unit for name, metric in tenants.items()}
    for name, metric in tenants.items():
        assert re.fullmatch(r"[a-z]+([._][a-z]+)*", name) and not name.endswith(("total", "seconds"))
        assert re.fullmatch(r"s|\{[a-z]+[^s]\}|\{pass\}", metric.unit) and metric.description
        assert not any(other.startswith(f"{name}.") for other in tenants)
        if getattr(metric.data, "is_monotonic", False):
            assert name.endswith("s")
