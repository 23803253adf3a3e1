"""Sets up OTLP export in each worker process. The only module that imports the OpenTelemetry SDK."""

from __future__ import annotations

import os
import uuid

from dramatiq import Broker, Middleware, Worker
from opentelemetry import metrics, trace

from . import telemetry
from .backends.base import missing_extra
from .errors import DeclarationError
from .middleware import Recurring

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

__all__ = ["OTLPExport"]

_PROTOCOL = "http/protobuf"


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
            telemetry.flush()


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
