"""Two middlewares: OTLP export, and the tracing of sent messages. Only this module imports the OpenTelemetry SDK."""

import os
import uuid
from contextvars import ContextVar
from typing import Any

from dramatiq import Broker, Message, Middleware, Worker
from dramatiq.broker import MessageProxy
from opentelemetry import context, metrics, propagate, trace

from . import telemetry
from .backends.base import missing_extra
from .errors import DeclarationError, PassCancelled
from .gauges import PREFIX
from .middleware import Recurring
from .worker.adapter.messages import OPTION

try:
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
except ImportError as error:
    raise missing_extra("otel") from error

__all__ = ["MessageTracing", "OTLPExport"]

_PROTOCOL = "http/protobuf"
#: The message option that holds the sender's context, as the configured propagators write it.
_CARRIER = "trace_context"
#: The context of the message that this thread has just run. Other hooks may still send its pipeline and callbacks.
_finished: ContextVar[context.Context | None] = ContextVar("dramatiq_recurring.finished", default=None)


class MessageTracing(telemetry.Observer):
    """Runs each sent message in a span that continues its sender's trace. Senders and workers both need it."""

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        # Each pass has a trace of its own, and a retry stays beside its first attempt.
        if OPTION in message.options or (_CARRIER in message.options and "retries" in message.options):
            return
        carrier: dict[str, str] = {}
        propagate.inject(carrier, _finished.get())
        if carrier:
            message.options[_CARRIER] = carrier

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        _finished.set(None)
        if OPTION in message.options:
            return
        carrier = message.options.get(_CARRIER)
        sender = propagate.extract(carrier if isinstance(carrier, dict) else {})
        attributes = {
            "messaging.system": "dramatiq",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": message.queue_name,
            "messaging.message.id": message.message_id,
            PREFIX + "actor": message.actor_name,
            PREFIX + "attempt": message.options.get("retries", 0) + 1,
        }
        span = telemetry.tracer.start_span(f"process {message.queue_name}", sender, trace.SpanKind.CONSUMER, attributes)
        vars(message)["_tracing"] = span, context.attach(trace.set_span_in_context(span, sender))

    def after_process_message(
        self, broker: Broker, message: MessageProxy, *, result: object = None, exception: BaseException | None = None
    ) -> None:
        if "_tracing" in vars(message):
            span, token = vars(message).pop("_tracing")
            _finished.set(context.get_current())
            context.detach(token)
            if exception is not None and not isinstance(exception, PassCancelled):
                telemetry.record_failure(span, exception)
            span.end()

    def after_skip_message(self, broker: Broker, message: MessageProxy) -> None:
        if "_tracing" in vars(message):
            vars(message)["_tracing"][0].set_attribute(PREFIX + "outcome", "skipped")
        self.after_process_message(broker, message)

    def before_ack(self, broker: Broker, message: MessageProxy) -> None:
        _finished.set(None)

    before_nack = before_ack


class OTLPExport(Middleware):
    """Exports traces and metrics over OTLP/HTTP, as the standard `OTEL_*` variables say.

    It does nothing until a worker boots, and leaves alone a signal that has a provider by then.
    """

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        try:
            _install()
        except DeclarationError:
            raise
        except Exception as error:
            # Dramatiq would swallow it, and the worker would run unobserved.
            raise DeclarationError(f"OTLPExport can't start. Check the OTEL_* variables: {error}") from error

    def after_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        # `Recurring` flushes once its last outcomes are written. A second flush would wait for a dead collector again.
        if not any(isinstance(middleware, Recurring) for middleware in broker.middleware):
            telemetry.flush(broker)


def _install() -> None:
    if _setting("OTEL_SDK_DISABLED") == "true":
        return
    want_traces = telemetry.is_placeholder(trace.get_tracer_provider()) and _wanted("TRACES")
    want_metrics = telemetry.is_placeholder(metrics.get_meter_provider()) and _wanted("METRICS")
    # This overrides an id from the environment, which sibling processes would share, overwriting each other's counters.
    resource = Resource.create({"service.instance.id": str(uuid.uuid4())})
    # No exit hooks: `telemetry.flush` does their job, and unlike them soon gives up on a dead collector.
    if want_traces:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
    if want_metrics:
        reader = PeriodicExportingMetricReader(OTLPMetricExporter())
        metrics.set_meter_provider(MeterProvider(metric_readers=[reader], resource=resource, shutdown_on_exit=False))


def _wanted(signal: str) -> bool:
    """Whether the environment asks for this signal. Raises if it asks for something that isn't shipped."""
    name = f"OTEL_{signal}_EXPORTER"
    exporter = _setting(name) or "otlp"
    if exporter == "none":
        return False
    if exporter not in ("otlp", "otlp_proto_http"):
        raise _unsupported(name, "otlp or none")
    name = f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL"
    if not _setting(name):
        name = "OTEL_EXPORTER_OTLP_PROTOCOL"
    if _setting(name) not in ("", _PROTOCOL):
        raise _unsupported(name, f"{_PROTOCOL}, with the collector's HTTP port (usually 4318) in the endpoint")
    return True


def _unsupported(name: str, fix: str) -> DeclarationError:
    return DeclarationError(
        f"OTLPExport doesn't support {name}={os.environ[name]!r}. Set it to {fix}, "
        "or install that exporter and set up a provider of your own."
    )


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
