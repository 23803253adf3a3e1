"""Spans and counts, through the OpenTelemetry API alone. docs/telemetry.md lists them, and they are public."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from urllib.parse import unquote

from dramatiq import Broker, Middleware
from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags

from . import gauges
from .gauges import PREFIX, meter
from .rules import history
from .rules.chain_records import BADLY, Chain, Entry, Outcome
from .rules.records import LEASE_PREFIX, Hold
from .rules.units import MILLISECOND, SECOND, to_datetime
from .rules.waits import BACKEND, DELIVERY, THREAD

_CHAIN, _ACTOR, _OUTCOME = PREFIX + "chain", PREFIX + "actor", PREFIX + "outcome"
_LATENESS, _MISSED = PREFIX + "lateness", PREFIX + "missed"
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400)
_ROOT = Context()
#: A wait that is shorter than this is part of any pass's start, and is not reported.
_NOTICEABLE = 10 * MILLISECOND
_WAITS = ("lease", THREAD, BACKEND, DELIVERY, "backoff")
_INCIDENTS = (
    *("rollback", "clash", "clock_step", "eviction", "silent_holder", "rejected_write"),
    *("server_change", "no_persistence", "no_presence", "old_snapshot", "replica", "previous_release", "newer_record"),
)
#: Seconds that shutdown waits for the collector.
_FLUSH_TIMEOUT = 5.0

tracer = trace.get_tracer("dramatiq_recurring")
_histogram = partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_BUCKETS)

_duration = _histogram(PREFIX + "pass.duration", description="How long passes ran.")
_lateness = _histogram(PREFIX + "pass.lateness", description="How long after its due time each pass began.")
_lease_wait = _histogram(PREFIX + "lease.wait", description="How long each pass or message waited for shared leases.")
_wait_time = meter.create_counter(PREFIX + "wait.time", "s", "How long passes waited to start, by what for.")
_passes = meter.create_counter(PREFIX + "passes", "{pass}", "Passes that ended, by outcome.")
_warn_deadlines = meter.create_counter(PREFIX + "warn_deadlines", "{deadline}", "Warn deadlines that were crossed.")
_revivals = meter.create_counter(PREFIX + "revivals", "{revival}", "Successors sent again because one was overdue.")
_lost_leases = meter.create_counter(PREFIX + "lost_leases", "{lease}", "Passes interrupted by the loss of their lease.")
_missed = meter.create_counter(PREFIX + "missed_occurrences", "{occurrence}", "Occurrences that were passed over.")
_skipped = meter.create_counter(PREFIX + "lease.skips", "{message}", "Messages dropped because a lease was busy.")
_incidents = meter.create_counter(PREFIX + "incidents", "{incident}", "Rare events that need a look, by kind.")

#: `installed` is whether the app has set up tracing or metrics, and `_measured` whether metrics, as last checked.
#: Callers skip the API when it has no provider, since even its empty calls cost a twentieth of a pass.
installed = _measured = False


class Observer(Middleware):
    """One of this package's middlewares that only report, so a chain's own messages may skip its enqueue hooks."""

    def pass_recorded(self, before: Chain, after: Chain) -> None:
        """This worker has written a pass's outcome, which is `after.last`."""

    def chain_read(self, chain: Chain, now: int) -> None:
        """This worker has read a chain that it declares, as it does about twice a minute."""


def _tell_observers(broker: Broker, hook: str, *args: object) -> None:
    for middleware in broker.middleware:
        if isinstance(middleware, Observer):
            try:
                getattr(middleware, hook)(*args)
            except Exception:
                # The caller may have other passes' successors still to send.
                logging.getLogger("dramatiq_recurring").exception("%s has failed.", type(middleware).__name__)


def look_for_providers() -> None:
    global installed, _measured
    _measured = _measured or not is_placeholder(metrics.get_meter_provider())
    installed = installed or _measured or not is_placeholder(trace.get_tracer_provider())


def is_placeholder(provider: object) -> bool:
    """Whether this is the API's stand-in for a provider. Names are compared, since one of the classes is private."""
    return type(provider).__name__.lstrip("_") in ("ProxyTracerProvider", "ProxyMeterProvider")


def _labels(label: str, actor: str) -> dict[str, str]:
    return {_CHAIN: label, _ACTOR: actor}


def dump_context(span: Span) -> str:
    context = span.get_span_context()
    return f"{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}" if context.is_valid else ""


def _load_context(text: str) -> SpanContext:
    trace_id, span_id, flags = text.split("-")
    return SpanContext(int(trace_id, 16), int(span_id, 16), True, TraceFlags(int(flags, 16)))


def _under(text: str) -> Context:
    return trace.set_span_in_context(NonRecordingSpan(_load_context(text)), _ROOT) if text else _ROOT


def _links(before: Entry | None) -> list[Link] | None:
    return [Link(_load_context(before.trace))] if before is not None and before.trace else None


def _describe(chain: str, hold: Hold, token: int) -> dict[str, Any]:
    # The names are written out, since joining them to the prefix would cost each pass more than the rest of this.
    return {
        "dramatiq_recurring.chain": chain,
        "dramatiq_recurring.actor": hold.step,
        "dramatiq_recurring.occurrence": to_datetime(hold.occurrence).isoformat(),
        "dramatiq_recurring.attempt": hold.attempt,
        "dramatiq_recurring.token": token,
        "dramatiq_recurring.cause": str(hold.cause),
        "dramatiq_recurring.worker": hold.worker,
    }


def record_failure(span: Span, error: BaseException) -> None:
    span.record_exception(error)
    span.set_attribute("error.type", history.error_type(error))
    span.set_status(StatusCode.ERROR, history.describe(error))


def opened_since(outer: Span) -> str:
    """The span that the app's middleware has opened for a message, or empty. `outer` was current before it came."""
    return "" if (span := trace.get_current_span()) is outer else dump_context(span)


def start_run(name: str, parent: str) -> str:
    """Open the trace that a sequence's steps share. Its root ends at once, since no one process sees the whole run."""
    span = tracer.start_span(f"run {name}", _under(parent), attributes={_CHAIN: name})
    span.end()
    return dump_context(span)


def in_run(run: str) -> AbstractContextManager[object]:
    """Spans that the app starts within this join a sequence's run, if one is given."""
    return trace.use_span(NonRecordingSpan(_load_context(run))) if run else nullcontext()


def start_pass(
    chain: str, label: str, hold: Hold, token: int, lateness: int, missed: int, before: Entry | None, parent: str
) -> Span:
    span = tracer.start_span(f"pass {hold.step}", _under(parent), SpanKind.CONSUMER, links=_links(before))
    if span.is_recording():
        attributes = _describe(chain, hold, token)
        attributes[_LATENESS], attributes[_MISSED] = lateness / SECOND, missed
        span.set_attributes(attributes)
    if _measured:
        _lateness.record(lateness / SECOND, _labels(label, hold.step))
    return span


def explain_start(span: Span, label: str, hold: Hold, spent: Mapping[str, int], due: int, before: Entry | None) -> None:
    """Report why a pass started late. `spent` is the time that this worker saw it wait since `due`, by cause."""
    if sum(spent.values()) < _NOTICEABLE and hold.attempt == 1:
        return
    waits = dict(spent)
    if before is not None and before.ended > due:
        # A successor is not sent until the pass before has ended, so this much was really the chain's own lease.
        waits["chain"] = min(before.ended - due, waits.get(DELIVERY, 0))
        waits[DELIVERY] = waits.get(DELIVERY, 0) - waits["chain"]
    elif before is not None and before.again and hold.attempt > 1:
        waits["backoff"] = due - before.ended
    if leases := {key: waits.pop(key) for key in waits.keys() - _WAITS}:
        waits["lease"] = sum(leases.values())
    for cause, duration in waits.items():
        if duration >= _NOTICEABLE:
            span.set_attribute(f"{PREFIX}wait.{cause}", duration / SECOND)
            _wait_time.add(duration / SECOND, _labels(label, hold.step) | {PREFIX + "waited_for": cause})
    if waits.get("lease", 0) >= _NOTICEABLE:
        longest = max(leases, key=leases.__getitem__)
        span.set_attribute(PREFIX + "lease", unquote(longest.removeprefix(LEASE_PREFIX)))


def end_pass(span: Span, outcome: Outcome, error: BaseException | None, at: int | None) -> None:
    span.set_attribute(_OUTCOME, str(outcome))
    if outcome in BADLY:
        if error is not None and span.is_recording():
            record_failure(span, error)
        else:
            span.set_attribute("error.type", outcome.value)
            span.set_status(StatusCode.ERROR)
    span.end(at)


def written(broker: Broker, before: Chain, after: Chain, error: str = "") -> None:
    """Count a pass. Only the worker that wrote its outcome calls this, so it counts once. `error` is a type name."""
    if _measured and (entry := after.last) is not None:
        labels = {_CHAIN: gauges.label(after), _ACTOR: entry.step, _OUTCOME: entry.outcome.value}
        _passes.add(1, labels)
        if entry.outcome in BADLY:
            labels = labels | {"error.type": error or entry.outcome.value}
        _duration.record((entry.ended - entry.started) / SECOND, labels)
    _tell_observers(broker, "pass_recorded", before, after)


def lost(chain: Chain, hold: Hold, token: int, before: Entry | None) -> None:
    """Stand in for the span of a pass whose process died. It joins that pass's trace, if that is known."""
    parent = _under(hold.run_trace or hold.trace)
    span = tracer.start_span(
        f"pass {hold.step}", parent, SpanKind.CONSUMER, links=_links(before), start_time=hold.started * 1000
    )
    span.set_attributes(_describe(chain.name, hold, token) | {_OUTCOME: "lost", "error.type": "lost"})
    span.set_status(StatusCode.ERROR, f"{hold.worker} stopped renewing its lease")
    span.end(hold.lapses * 1000)


def warn_deadline(parent: Span, chain: str, label: str, hold: Hold, token: int) -> None:
    span = tracer.start_span(f"warn_deadline {hold.step}", trace.set_span_in_context(parent, _ROOT))
    span.set_attributes(_describe(chain, hold, token) | {PREFIX + "warn_after": (hold.warn_at - hold.started) / SECOND})
    span.end()
    _warn_deadlines.add(1, _labels(label, hold.step))


def missed(chain: Chain, count: int) -> None:
    _missed.add(count, _labels(gauges.label(chain), chain.spec.steps[0].actor))


def revived(chain: Chain, actor: str) -> None:
    _revivals.add(1, _labels(gauges.label(chain), actor))


def lease_lost(label: str, actor: str) -> None:
    _lost_leases.add(1, _labels(label, actor))


def waited(actor: str, lease: str, duration: int) -> None:
    """`lease` is as declared, with no argument's value in it."""
    _lease_wait.record(duration / SECOND, {_ACTOR: actor, PREFIX + "lease": lease})


def message_skipped(actor: str, lease: str, when_busy: str) -> None:
    _skipped.add(1, {_ACTOR: actor, PREFIX + "lease": lease, PREFIX + "when_busy": when_busy})


def incident(kind: str) -> None:
    _incidents.add(1, {PREFIX + "kind": kind})


def declared(broker: Broker, chains: Iterable[Chain], now: int, *, first: bool) -> None:
    """A worker has read the chains that it declares."""
    for chain in chains:
        _tell_observers(broker, "chain_read", chain, now)
    if not first:
        return
    # Each counter starts at 0, since Prometheus sees no increase in one that first appears at 1.
    for kind in _INCIDENTS:
        _incidents.add(0, {PREFIX + "kind": kind})
    for label, actor in {(gauges.label(chain), step.actor) for chain in chains for step in chain.spec.steps}:
        labels = _labels(label, actor)
        for counter in (_warn_deadlines, _revivals, _lost_leases, _missed):
            counter.add(0, labels)
        for outcome in Outcome:
            _passes.add(0, labels | {_OUTCOME: outcome.value})
        for cause in _WAITS:
            _wait_time.add(0, labels | {PREFIX + "waited_for": cause})


def flush(broker: Broker) -> None:
    """Export what is buffered. Dramatiq's worker processes exit without running `atexit`, where the SDK would."""
    observers = [middleware for middleware in broker.middleware if isinstance(middleware, Observer)]
    providers = trace.get_tracer_provider(), metrics.get_meter_provider(), *observers
    # On threads, because exporters keep retrying a dead collector whatever timeout they are given.
    threads = [
        threading.Thread(target=force_flush, name="recurring-flush", daemon=True)
        for provider in providers
        if (force_flush := getattr(provider, "force_flush", None))
    ]
    deadline = time.monotonic() + _FLUSH_TIMEOUT
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
